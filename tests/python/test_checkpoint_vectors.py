"""quantctl on the golden files that other tools wrote, with their configs around them."""

import json

import numpy as np
import pytest

from models import load, run, save, write_model
from samples import vector


def foreign(name, parts, file="config.json", **config):
    return pytest.param(name, parts.split(), file, config, id=f"{name}-{file}")


GPTQ = "qweight qzeros scales g_idx"
FOREIGN = [
    foreign("awq_g32", "qweight qzeros scales", quant_method="awq", version="GEMM"),
    foreign("awq_g128", "qweight qzeros scales", "quant_config.json", w_bit=4, q_group_size=128),
    foreign("gptq4_asym_v1", GPTQ, "quantize_config.json", bits=4, group_size=32),
    foreign("gptq4_asym_v2", GPTQ, quant_method="gptq", checkpoint_format="gptq_v2"),
    foreign("gptq8_asym_v2", GPTQ, quant_method="gptq", format="gptq_v2", bits=8),
    foreign("marlin_g128", "B s", quant_method="gptq", is_marlin_format=True),
    foreign("qqq_g128", "B s_channel s_group", quant_method="qqq"),
    foreign("fp8_block", "weight weight_scale_inv", quant_method="fp8"),
    foreign("ct_fp8_block", "weight weight_scale", quant_method="compressed-tensors"),
    foreign("mxfp4_ct", "weight_packed weight_scale", quant_method="compressed-tensors"),
    foreign(
        "nvfp4_modelopt_bf16",
        "weight weight_scale weight_scale_2 input_scale",
        "hf_quant_config.json",
        quantization={"quant_algo": "NVFP4"},
    ),
]


@pytest.mark.parametrize(("name", "parts", "file", "config"), FOREIGN)
def test_the_checkpoints_of_other_tools_give_their_values(
    quantctl, tmp_path, out, name, parts, file, config
):
    golden = vector(name)
    settings = {"dtype": golden["dequant"].dtype.name}
    if file == "config.json":
        settings["quantization_config"] = config
    model = write_model(tmp_path / "in", {"up." + p: golden[p] for p in parts}, **settings)
    if file != "config.json":
        (model / file).write_text(json.dumps(config))
    quantctl("dequantize", model, out)
    assert load(out).keys() == {"up.weight"}
    np.testing.assert_array_equal(load(out)["up.weight"], golden["dequant"])
    assert {p.name for p in out.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}


def test_the_experts_of_gpt_oss_expand_as_transformers_has_them(quantctl, client, tmp_path, out):
    golden = vector("mxfp4_floor")
    n, k = golden["dequant"].shape
    name = "mlp.experts.down_proj"
    bias = np.arange(2 * n, dtype="f4").reshape(2, n)
    experts = {f"{name}_{p}": np.stack([golden[p], golden[p][::-1]]) for p in ("blocks", "scales")}
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    model = write_model(tmp_path / "in", experts | {name + "_bias": bias}, **config)
    quantctl("dequantize", model, out)
    expected = np.stack([golden["dequant"].T, golden["dequant"][::-1].T])
    np.testing.assert_array_equal(load(out)[name], expected)
    quantctl("put", model)
    y = client.gemm(np.zeros((1, k), "f4"), client.get(name + ".1"))
    np.testing.assert_array_equal(y[0], bias[1])


def test_a_lone_gptq_file_is_read_only_where_its_version_is_certain(quantctl, tmp_path, out):
    for name, flags in [("gptq4_sym_g128", []), ("gptq4_asym_v2", ["--from", "gptq_v2"])]:
        golden = vector(name)
        source = save({part: golden[part] for part in GPTQ.split()}, tmp_path / "in")
        quantctl("dequantize", source, out, "--force", *flags)
        np.testing.assert_array_equal(load(out)["weight"], golden["dequant"])
    assert "--from" in quantctl("dequantize", source, out, "--force", status=1)


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits"),
        ({"quant_method": "gptq", "checkpoint_format": "bitblas"}, "bitblas"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ("awq", "no object"),
    ],
)
def test_a_config_that_gives_the_tensors_another_meaning_is_refused(tmp_path, out, config, word):
    parts = {"up." + part: vector("awq_g32")[part] for part in ("qweight", "qzeros", "scales")}
    model = write_model(tmp_path / "in", parts, quantization_config=config)
    assert word in run("quantctl", "dequantize", model, out, status=1)
