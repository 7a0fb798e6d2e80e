"""Checkpoints as their makers publish them, made small. NumPy works out what each means."""

import json

import ml_dtypes
import numpy as np
import pytest

from models import config_of, load, write_model

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
A, B = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def words(codes, bits=4):
    each = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype("u4")
    return (each << np.arange(0, 32, bits, dtype="u4")).sum(-1, dtype="u4").view("i4")


def powers(rng, *shape):
    """As scales, they leave nothing to round."""
    return np.exp2(rng.integers(-9, -3, shape)).astype("f4")


def gptq(rng, bits=4, group=64, offset=1):
    q, zeros = rng.integers(0, 1 << bits, (64, 256)), rng.integers(1, 16, (64, 256 // group))
    scales = powers(rng, *zeros.shape).astype("f2")
    parts = {"qweight": words(q, bits).T, "qzeros": words(zeros.T.copy() - offset, bits)}
    return parts | {"scales": scales.T}, (q - zeros.repeat(group, 1)) * scales.repeat(group, 1)


def awq(rng, n=64, k=256):
    q, zeros = rng.integers(0, 16, (n, k)), rng.integers(0, 16, (n, k // 64))
    scales = powers(rng, *zeros.shape).astype("f2")
    order = np.arange(n).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    parts = {"qweight": words(q[order].T.copy()), "qzeros": words(zeros[order].T.copy())}
    return parts | {"scales": scales.T}, (q - zeros.repeat(64, 1)) * scales.repeat(64, 1)


def fp8(rng, name, scale_shape, dtype="f4", shape=(256, 384), **more):
    codes, scales = rng.uniform(-448, 448, shape).astype(E4M3), powers(rng, *scale_shape)
    grid = scales.reshape(
        scales.shape[:1] + (-1,) * (len(shape) - 1) if scales.ndim == 1 else scales.shape
    )
    grid = grid.squeeze((1, 3)) if grid.ndim == 4 else grid
    for axis in range(grid.ndim):
        grid = grid.repeat(shape[axis] // grid.shape[axis], axis)
    return {"weight": codes, name: np.asarray(scales, dtype), **more}, codes.astype("f8") * grid


def fp4(rng, group):
    q = rng.integers(0, 16, (64, 256), dtype="u1")
    scales = powers(rng, 64, 256 // group)
    return q[:, ::2] | q[:, 1::2] << 4, scales, E2M1[q] * scales.repeat(group, 1)


def mxfp4(rng):
    codes, scales, weights = fp4(rng, 32)
    return {"weight": codes.view("i1"), "scale": scales.astype(E8M0)}, weights


def nvfp4(rng):
    codes, scales, weights = fp4(rng, 16)
    parts = {"weight": codes, "weight_scale": scales.astype(E4M3)}
    return parts | {
        "weight_scale_2": np.array(0.5, "f4"),
        "input_scale": np.ones((), "f4"),
    }, weights / 2


def int4_in_bytes(rng):
    q, scales = rng.integers(-8, 8, (64, 256), dtype="i1"), powers(rng, 64, 2)
    return {"weight": q, "weight_scale": scales}, q * scales.repeat(128, 1)


def int4_packed(rng):
    parts, weights = int4_in_bytes(rng)
    shape = np.array(weights.shape, "i4")
    return {"weight_packed": words(parts.pop("weight") + 8), "weight_shape": shape} | parts, weights


def compressed(format_, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format_, "config_groups": {"g": group}}


def auto_round(packing):
    return {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128}


INT4 = {"num_bits": 4, "type": "int", "group_size": 128}
STATIC = {"activation_scale": np.array(0.25, BF16)}
MIXED = {A: {"quant_algo": "FP8"}, B: {"quant_algo": "NVFP4"}}
RELEASES = {
    "DeepSeek-V3, Qwen3 and Kimi K2": (FP8_BLOCKS, lambda r: [fp8(r, "weight_scale_inv", (2, 3))]),
    "DeepSeek-V4": (FP8_BLOCKS, lambda r: [fp8(r, "scale", (2, 3), E8M0), mxfp4(r)]),
    "DeepSeek-V4 by NVIDIA": (FP8_BLOCKS, lambda r: [fp8(r, "scale", (2, 3), E8M0), nvfp4(r)]),
    "Ministral 3": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda r: [fp8(r, "weight_scale_inv", (), BF16, **STATIC)],
    ),
    "Mistral's own names": (None, lambda r: [fp8(r, "qscale_weight", (), BF16)]),
    "Kimi K2 Thinking": (compressed("pack-quantized", **INT4), lambda r: [int4_packed(r)]),
    "GLM": (
        compressed("float-quantized", num_bits=8, type="float"),
        lambda r: [fp8(r, "weight_scale", (256, 1))],
    ),
    "Red Hat's w4a8": (compressed("int-quantized", **INT4), lambda r: [int4_in_bytes(r)]),
    "Meta's FP8": ({"quant_method": "fbgemm_fp8"}, lambda r: [fp8(r, "weight_scale", (256, 1))]),
    "NVIDIA's mixtures": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
        lambda r: [fp8(r, "weight_scale", ()), nvfp4(r)],
    ),
    "NVIDIA's blocks": (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        lambda r: [fp8(r, "weight_scale", (2, 1, 3, 1))],
    ),
    "Intel's mixtures": (
        auto_round("auto_round:auto_gptq"),
        lambda r: [gptq(r, 8), gptq(r, 4, 32)],
    ),
    "Intel's AWQ": (auto_round("auto_round:auto_awq"), lambda r: [awq(r), gptq(r, 8)]),
    "Intel's own": (auto_round("auto_round"), lambda r: [gptq(r, offset=0)]),
}


def write(tmp_path, layers, **config):
    tensors = {f"{name}.{part}": t for name, parts in layers.items() for part, t in parts.items()}
    return write_model(tmp_path / "in", tensors, **config)


def assert_expands_to(quantctl, source, weights):
    floats = source.with_name(source.name + "-floats")
    quantctl("dequantize", source, floats, "--dtype", "float32")
    assert load(floats).keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_array_equal(load(floats)[name], weight)
    assert "quantization" not in (floats / "config.json").read_text()


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_reads_a_release(quantctl, client, rng, tmp_path, release):
    config, make = RELEASES[release]
    layers = dict(zip((A, B), make(rng), strict=False))
    settings = {"quantization_config": config} if config else {}
    source = write(tmp_path, {name: parts for name, (parts, _) in layers.items()}, **settings)
    weights = {name + ".weight": weight for name, (_, weight) in layers.items()}

    found = json.loads(quantctl("inspect", source, "--json"))
    assert found["quantized_parameters"] == sum(weight.size for weight in weights.values())
    assert_expands_to(quantctl, source, weights)
    quantctl("convert", source, tmp_path / "out", "--layout", "compressed_tensors")
    assert len(config_of(tmp_path / "out")["config_groups"]) == len(layers)
    assert_expands_to(quantctl, tmp_path / "out", weights)
    if "activation_scale" in layers[A][0]:
        assert load(tmp_path / "out")[A + ".input_scale"] == 0.25
    quantctl("put", source)
    for name, (_, weight) in layers.items():
        np.testing.assert_array_equal(client.dequantize(client.get(name), dtype="float32"), weight)


@pytest.mark.parametrize(
    ("model_type", "ending", "grid", "transposed"),
    [
        ("qwen3_vl_moe", "_scale_inv", 128, True),
        ("qwen3_5_moe", "_scale_inv", 128, False),
        ("mistral4", "_scale_inv", None, False),
        ("llama4_text", "_weight_scale", None, True),
    ],
)
def test_experts_that_are_stored_stacked_are_read(
    quantctl, client, rng, tmp_path, model_type, ending, grid, transposed
):
    tensors, weights = {}, {}
    for own, shape in {"gate_up_proj": (512, 128), "down_proj": (128, 256)}.items():
        n, k = shape[::-1] if transposed else shape
        scale_shape = (3, n // grid, k // grid) if grid else (3, 1, 1)
        parts, weights[f"{EXPERTS}.{own}"] = fp8(rng, "scale", scale_shape, shape=(3, n, k))
        tensors |= {f"{EXPERTS}.{own}": parts["weight"], f"{EXPERTS}.{own}{ending}": parts["scale"]}
    config = {"model_type": model_type, "quantization_config": {"quant_method": "fp8"}}
    source = write_model(tmp_path / "in", tensors, 2, **config)
    assert_expands_to(quantctl, source, weights)
    quantctl("convert", source, tmp_path / "out", "--layout=compressed_tensors", "--for=quantd")
    assert load(tmp_path / "out")[f"{EXPERTS}.2.up_proj.weight"].shape == (256, 128)
    assert_expands_to(quantctl, tmp_path / "out", weights)
    quantctl("put", source)
    expected = weights[f"{EXPERTS}.down_proj"][2]
    kept = client.dequantize(client.get(f"{EXPERTS}.down_proj.2"), dtype="float32")
    np.testing.assert_array_equal(kept, expected.T if transposed else expected)


def test_others_split_experts_are_stacked_as_the_architecture_has_them(quantctl, rng, tmp_path):
    experts = "language_model.model.layers.0.feed_forward.experts"
    names = [f"{experts}.{e}.{part}_proj" for e in range(2) for part in ("gate", "up")]
    layers = {name: fp8(rng, "weight_scale", (256, 1)) for name in names}
    source = write(
        tmp_path, {name: parts for name, (parts, _) in layers.items()}, model_type="llama4"
    )
    stack = np.stack([weight for _, weight in layers.values()]).reshape(2, 512, 384).swapaxes(1, 2)
    assert_expands_to(quantctl, source, {f"{experts}.gate_up_proj": stack})


def test_awqs_scaled_activation_is_folded_in_or_refused(quantctl, rng, tmp_path):
    (up, up_weights), (down, stored) = awq(rng, 256, 64), awq(rng)
    divisors = powers(rng, 256).astype("f2")
    layers = {"h.0.mlp.up": up, "h.0.mlp.down": down, "h.0.mlp.act": {"scales": divisors}}
    source = write(tmp_path, layers, quantization_config={"quant_method": "awq"})
    weights = {"h.0.mlp.up.weight": up_weights, "h.0.mlp.down.weight": stored / divisors}
    assert_expands_to(quantctl, source, weights)
    assert "act.scales" in quantctl("convert", source, tmp_path / "q", "--layout=gptq_v2", status=1)
    assert "act.scales" in quantctl("put", source, status=1)


def test_a_blank_g_idx_means_groups_in_order_unless_the_config_denies_that(quantctl, rng, tmp_path):
    parts, weights = gptq(rng)
    layers = {A: parts | {"g_idx": np.zeros(256, "i4")}}
    config = {"quant_method": "gptq", "desc_act": False}
    assert_expands_to(
        quantctl, write(tmp_path, layers, quantization_config=config), {A + ".weight": weights}
    )
    source = write(tmp_path / "other", layers, quantization_config=config | {"desc_act": True})
    assert "g_idx" in quantctl("inspect", source, status=1)


@pytest.mark.parametrize(
    "settings",
    [{"extra_config": {A: {"bits": 2}}}, {"quant_method": "gptq", "dynamic": {A: {"bits": 2}}}],
)
def test_one_layer_of_two_bits_in_a_mixture_is_refused(quantctl, rng, tmp_path, settings):
    parts = {"qweight": np.zeros((16, 64), "i4"), "qzeros": np.zeros((4, 4), "i4")}
    layers = {A: parts | {"scales": np.ones((4, 64), "f2")}, B: gptq(rng)[0]}
    source = write(tmp_path, layers, quantization_config=auto_round("auto_round") | settings)
    assert "only 4 or 8" in quantctl("dequantize", source, tmp_path / "out", status=1)


def test_settings_may_be_only_those_of_the_language_model(quantctl, rng, tmp_path):
    parts, weights = gptq(rng, offset=0)
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    source = write(
        tmp_path, {A: parts}, text_config={"quantization_config": config, "dtype": "float32"}
    )
    quantctl("dequantize", source, tmp_path / "out")
    assert load(tmp_path / "out")[A + ".weight"].dtype == "f4"
    assert_expands_to(quantctl, source, {A + ".weight": weights})


BYTES, HALVES = np.zeros((64, 128), "u1"), np.ones((64, 4), "f2")


@pytest.mark.parametrize(
    ("name", "parts", "config"),
    [
        ("MLX", {"weight": BYTES.view("u4"), "scales": HALVES, "biases": HALVES}, {}),
        ("MLX", {}, {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}),
        ("bitsandbytes", {"weight": BYTES, "weight.absmax": HALVES}, {}),
        ("bitsandbytes", {}, {"quantization_config": {"load_in_8bit": True}}),
        ("EXL3", {"trellis": BYTES}, {}),
        ("HQQ", {"W_q": BYTES}, {}),
        ("quark", {}, {"quantization_config": {"quant_method": "quark"}}),
        ("MXFP8", {"weight": BYTES.view(E4M3), "weight_scale": BYTES[:, :4]}, {}),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_its_name(quantctl, tmp_path, name, parts, config):
    source = write(tmp_path, {A: parts, B: {"weight": BYTES.astype("f2")}}, **config)
    assert name in quantctl("inspect", source, status=1)
    assert name in quantctl("dequantize", source, tmp_path / "out", status=1)
    assert name in quantctl("quantize", source, tmp_path / "out", "--scheme=w8a8", status=1)
