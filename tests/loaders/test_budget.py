"""quantctl quantize --bits."""

import math
import re

import pytest
import torch
from architectures.tiny import tiny_model
from calibrating import W4, Job, assert_loads_as_dequantized, llama, quantized, tensors_in

from quantd._evaluate import load
from quantd._matrices import Matrix
from quantd._sensitivity import _divergence, measure
from quantd._shards import ShardedModel


@pytest.mark.parametrize(("scheme", "bits"), [("w4a16", 4.6), ("nvfp4a16", 5)])
def test_a_budget_goes_to_the_layer_that_matters_most(scheme, bits, tmp_path, address):
    model = llama()
    with torch.no_grad():  # A few large weights make all steps of this layer coarse.
        attention = model.model.layers[1].self_attn
        attention.o_proj.weight[:, ::16] *= 30
        attention.v_proj.weight[::16] /= 30
    job = Job(model, tmp_path, address)
    report = job.calibrate("out", "--scheme", scheme, "--bits", bits)
    rows = {row["name"]: row for row in quantized(report)}
    assert rows["model.layers.1.self_attn.o_proj.weight"]["scheme"].startswith("w8a16")
    stored = tensors_in(job.folder / "out")
    parts = "_packed", "weight_scale", "zero_point"
    size = sum(t.nbytes for name, t in stored.items() if name.endswith(parts))
    spent = 8 * size / sum(math.prod(row["shape"]) for row in rows.values())
    assert bits - 0.25 < spent <= bits
    assert report["calibration"]["bits_per_weight"] == pytest.approx(spent)
    assert {one["outcome"] for one in report["loaders"].values()} == {"loads"}
    assert_loads_as_dequantized(job, "out")


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.bfloat16, "nvfp4a16"), (torch.float16, "asymmetric")]
)
def test_a_budget_beats_small_groups_and_keeps_the_models_type(dtype, kind, tmp_path, address):
    job = Job(llama().to(dtype), tmp_path, address)
    report = job.calibrate("out", *W4, "--bits", 4.5)
    schemes = " ".join(row["scheme"] for row in quantized(report))
    assert kind in schemes
    assert {one["outcome"] for one in report["loaders"].values()} == {"loads"}
    assert load(str(job.folder / "out"))[0].dtype == dtype
    assert_loads_as_dequantized(job, "out")
    job.calibrate("small", *W4, "--group-size", 32)
    assert job.divergence("out") < job.divergence("small")


@pytest.mark.parametrize(("shared", "least", "most"), [(0, 0.8, 1.1), (30, 0, 0.1)])
def test_a_budget_discounts_the_errors_that_other_rows_make_up_for(shared, least, most):
    torch.manual_seed(0)
    x, variances = torch.randn(2048, 64), torch.ones(64, 2)
    gradient = torch.randn(2048, 64) + shared * torch.randn(2048, 1) * torch.randn(64)
    fed_back, plain = (
        _divergence(variances, x, gradient, with_row_feedback=given) for given in (True, False)
    )
    assert least < fed_back / plain < most


@pytest.mark.quick
@pytest.mark.parametrize(("model_type", "is_discounted"), [("llama", True), ("phi", False)])
def test_a_budget_counts_on_attentions_rows_only_where_they_make_up_for_each_other(
    model_type, is_discounted, tmp_path, address
):
    job = Job(tiny_model(model_type), tmp_path, address)
    matrices = [
        Matrix(name, name, "bfloat16", *weight.shape, 0, 0, transposed=False, bits=4)
        for name, weight in tensors_in(job.source).items()
        if ".layers." in name and weight.ndim == 2
    ]
    windows = torch.tensor(job.tokens).view(-1, 64).tolist()
    fed_back, plain = (
        measure(ShardedModel(str(job.source), torch.device("cpu")), matrices, windows, corrects=c)
        for c in (True, False)
    )
    # In Phi the MLP has attention's input.
    attention = {name for name in plain if re.search(r"\.[qkv]_proj", name)}
    assert attention
    assert {name for name in plain if fed_back[name] != plain[name]} == (
        attention if is_discounted else set()
    )


@pytest.mark.parametrize("model_type", ["mixtral", "gemma3n_text", "opt"])
def test_a_budget_lowers_the_divergence_of_other_architectures(model_type, tmp_path, address):
    job = Job(tiny_model(model_type), tmp_path, address)
    plain, wide = (job.calibrate("out", *W4, "--force", *more) for more in ([], ["--bits", 5.5]))
    assert plain["calibration"]["bits_per_weight"] < wide["calibration"]["bits_per_weight"] <= 5.5
    assert wide["calibration"]["kl_divergence"] < 0.8 * plain["calibration"]["kl_divergence"]
    assert_loads_as_dequantized(job, "out")
