"""The golden vectors, which other tools made, through the client."""

import numpy as np
import pytest

import quantd
from checks import assert_identical, assert_same_values
from reference import BF16, F32, checked_gemm
from samples import vector

AWQ = "qweight qzeros scales"
GPTQ = "qweight qzeros scales g_idx"
CT = "weight_packed weight_scale weight_shape"
BSR = "crow_indices col_indices values"
MODELOPT = "weight weight_scale weight_scale_2"


def case(name, layout, tensors, scheme, rule=None, **options):
    """Without a rule, the file is only read."""
    return pytest.param(name, layout, tensors.split(), scheme, rule, options, id=name)


def int4(name, layout, tensors, rule, group_size, **options):
    return case(name, layout, tensors, "w4a16", rule, group_size=group_size, **options)


def ct(name, tensors, scheme, **options):
    return case(name, "compressed_tensors", tensors, scheme, "compressed_tensors", **options)


CASES = [
    int4("awq_g32", "awq", AWQ, "autoawq", 32),
    int4("awq_g128", "awq", AWQ, "autoawq", 128),
    int4("awq_channel", "awq", AWQ, "autoawq", -1),
    case("awq_raw_f32", "awq", AWQ, "w4a16"),
    int4("gptq4_sym_g128", "gptq", GPTQ, "autogptq", 128),
    int4("gptq4_sym_actorder", "gptq", GPTQ, "autogptq", 64),
    int4("gptq4_asym_v1", "gptq", GPTQ, "autogptq", 32, symmetric=False),
    int4("gptq4_asym_v2", "gptq_v2", GPTQ, "autogptq", 32, symmetric=False),
    case("gptq4_asym_v1_wrap", "gptq", GPTQ, "w4a16"),
    int4("marlin_g128", "marlin", "B s", "marlin", 128),
    int4("marlin_channel", "marlin", "B s", "marlin", -1),
    int4("marlin24_g128", "marlin_24", "B_24 B_meta s", "torchao", 128, sparsity="2:4"),
    int4("marlin24_channel", "marlin_24", "B_24 B_meta s", "torchao", -1, sparsity="2:4"),
    int4("ct_int4_sym_g128", "compressed_tensors", CT, "compressed_tensors", 128),
    int4(
        "ct_int4_asym_actorder",
        "compressed_tensors",
        f"{CT} weight_zero_point weight_g_idx",
        "compressed_tensors",
        32,
        symmetric=False,
    ),
    ct("ct_int8_w8a8", "weight weight_scale", "w8a8"),
    case("qqq_channel", "qqq", "B s_channel", "w4a8", "qqq", group_size=-1),
    case("qqq_g128", "qqq", "B s_channel s_group", "w4a8", "qqq", group_size=128),
    case("f8i4_channel", "fastdeploy", "qweight scale", "w4afp8", "fastdeploy", group_size=-1),
    case("f8i4_g128", "fastdeploy", "qweight scale zero_points", "w4afp8"),
    case("nvfp4_modelopt_f16", "modelopt", MODELOPT, "nvfp4", "modelopt"),
    case("nvfp4_modelopt_bf16", "modelopt", MODELOPT, "nvfp4", "modelopt"),
    case("nvfp4_trtllm", "trtllm", "weight weight_scale_swizzled global_scale", "nvfp4", "trtllm"),
    case(
        "nvfp4_ct",
        "compressed_tensors",
        "weight_packed weight_scale weight_global_scale",
        "nvfp4a16",
        "compressed_tensors",
    ),
    case("sparse24_f16", "cutlass_24", "values meta", "w16a16", "torchao", sparsity="2:4"),
    case("sparse24_int8", "cutlass_24", "values meta scale", "w8a8", "torchao", sparsity="2:4"),
    case("bsr_f16", "bsr", BSR, "w16a16", "torchao", sparsity="block"),
    case("bsr_int8", "bsr", f"{BSR} scale", "w8a8", "torchao", sparsity="block"),
    case("gptq8_sym_channel", "gptq", GPTQ, "w8a16", "autogptq", group_size=-1),
    case("gptq8_asym_v2", "gptq_v2", GPTQ, "w8a16", "autogptq", group_size=64, symmetric=False),
    case("marlin24_8bit_g128", "marlin_24", "B_24 B_meta s", "w8a16", "torchao", sparsity="2:4"),
    ct("ct_int8_packed_channel", CT, "w8a16", group_size=-1),
    ct("ct_fp8_channel", "weight weight_scale", "fp8"),
    ct("ct_fp8_tensor", "weight weight_scale", "fp8", group_size=-2),
    ct("ct_fp8_block", "weight weight_scale", "fp8", group_size=128),
    ct("mxfp4_ct", "weight_packed weight_scale", "mxfp4"),
    case("fp8_block", "fp8", "weight weight_scale_inv", "fp8", "vllm", group_size=128),
    case("mxfp4_floor", "mxfp4", "blocks scales", "mxfp4", "torchao"),
]
PARAMETERS = ("name", "layout", "tensors", "scheme", "rule", "options")


@pytest.mark.parametrize(PARAMETERS, [c for c in CASES if c.values[4]])
def test_quantize_and_pack_give_the_other_tools_bytes(
    client, name, layout, tensors, scheme, rule, options
):
    golden = vector(name)
    g_idx = golden.get("g_idx", golden.get("weight_g_idx"))
    q = client.quantize(golden["w"], scheme, rule=rule, g_idx=g_idx, **options)
    packed = client.pack(q, layout)
    for key in tensors:
        assert_identical(packed[key], golden[key], key)


@pytest.mark.parametrize(PARAMETERS, CASES)
def test_the_other_tools_bytes_give_its_weights_and_products(
    client, name, layout, tensors, scheme, rule, options
):
    golden = vector(name)
    shape = golden["w" if "w" in golden else "dequant"].shape
    q = client.unpack({key: golden[key] for key in tensors}, layout, shape=shape, scheme=scheme)
    if "dequant" in golden:
        assert_same_values(client.dequantize(q, golden["dequant"].dtype), golden["dequant"])
    if "y" not in golden:
        return
    extras = {key: golden[key].item() for key in ("input_scale", "out_scale") if key in golden}
    if name.startswith("ct_") and "x_q" in golden:
        extras["input_scaling"] = "compressed_tensors"
    y = checked_gemm(client, golden["x"], q, out_dtype=F32, bias=golden.get("bias"), **extras)
    # These files' y comes from activations as they are, and from weights rounded to bfloat16.
    if name not in ("ct_fp8_tensor", "ct_fp8_block", "nvfp4_ct"):
        roundoff = 2.0**-8 if golden["x"].dtype == BF16 else 2.0**-11
        np.testing.assert_allclose(y, golden["y"], rtol=0, atol=roundoff * abs(golden["y"]).max())


@pytest.mark.parametrize(
    ("name", "source", "layout"),
    [
        ("awq_g128", "awq", "awq_marlin"),
        ("awq_channel", "awq", "awq_marlin"),
        ("gptq4_sym_g128", "gptq", "gptq_marlin"),
        ("gptq8_sym_channel", "gptq", "gptq_marlin"),
    ],
)
def test_a_checkpoint_converts_to_vllms_run_time_layout(client, name, source, layout):
    golden = vector(name)
    weight = client.put(client.unpack({key: golden[key] for key in AWQ.split()}, source))
    packed = client.pack(weight, layout)
    for key in AWQ.split() if source == "awq" else ("qweight", "scales"):
        assert_identical(packed[key], golden[f"marlin_{key}"], key)


def test_pruning_to_two_of_four_is_torchaos(client):
    golden = vector("prune24")
    q = client.quantize(golden["w"], "w16a16", sparsity="2:4")
    assert_same_values(client.dequantize(q), golden["w_pruned"])


def test_tensors_that_unpack_did_not_use_are_a_warning_at_the_callers_line(client):
    golden = vector("awq_g32")
    with pytest.warns(quantd.Note, match="dequant") as caught:
        client.unpack(golden, "awq")
    assert caught[0].filename == __file__


def test_pack_says_when_it_inverts_the_tensor_scale(client):
    q = client.quantize(vector("nvfp4_ct")["w"], "nvfp4", rule="modelopt")
    with pytest.warns(quantd.Note):
        packed = client.pack(q, "compressed_tensors")
    assert packed["weight_global_scale"].item() == F32(1) / F32(q.tensor_scale.value)
