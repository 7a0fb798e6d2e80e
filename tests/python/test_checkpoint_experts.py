"""`quantctl put --join-experts`, and the scheme of MoE releases, mxfp4afp8, in checkpoints."""

import json

import numpy as np
import pytest

from models import config_of, load, random_tensors, save, write_model, write_statistics
from reference import F32
from samples import vector

BLOCK = "model.layers.0"
EXPERTS = f"{BLOCK}.mlp.experts"
QUERY = f"{BLOCK}.self_attn.q_proj"


def apart(*parts):
    shapes = dict(zip(parts, [(256, 128), (256, 128), (128, 256)][-len(parts) :], strict=True))
    return {f"{EXPERTS}.{i}.{part}.weight": shapes[part] for i in range(3) for part in parts}


def joined(tensors):
    """Returns up and down as Moe takes them, with their biases."""
    if f"{EXPERTS}.down_proj_bias" in tensors:
        order = np.r_[0:512:2, 1:512:2]
        up, down = (tensors[f"{EXPERTS}.{own}_proj"].swapaxes(1, 2) for own in ("gate_up", "down"))
        biases = [tensors[f"{EXPERTS}.{own}_proj_bias"] for own in ("gate_up", "down")]
        return [(up[:, order], biases[0][:, order]), (down, biases[1])]
    if f"{EXPERTS}.down_proj" in tensors:
        return [(tensors[f"{EXPERTS}.{own}_proj"], None) for own in ("gate_up", "down")]

    def stack(*parts):
        names = [[f"{EXPERTS}.{i}.{part}.weight" for part in parts] for i in range(3)]
        return np.stack([np.vstack([tensors[n] for n in own if n in tensors]) for own in names])

    return [(stack("gate_proj", "w1", "up_proj", "w3"), None), (stack("down_proj", "w2"), None)]


GPT_OSS = {f"{EXPERTS}.gate_up_proj": (3, 128, 512), f"{EXPERTS}.gate_up_proj_bias": (3, 512)}
GPT_OSS |= {f"{EXPERTS}.down_proj": (3, 256, 128), f"{EXPERTS}.down_proj_bias": (3, 128)}
FAMILIES = {
    "qwen3_moe": apart("gate_proj", "up_proj", "down_proj"),
    "mixtral": apart("w1", "w3", "w2"),
    "nemotron_h": apart("up_proj", "down_proj"),
    "mistral4": {f"{EXPERTS}.gate_up_proj": (3, 512, 128), f"{EXPERTS}.down_proj": (3, 128, 256)},
    "gpt_oss": GPT_OSS,
}


def model_of(rng, folder, family):
    tensors = random_tensors(rng, FAMILIES[family] | {QUERY + ".weight": (128, 128)})
    return tensors, write_model(folder / "in", tensors, model_type=family)


def put_joined(quantctl, client, *words):
    """Returns the report, and the weights of up and down."""
    report = json.loads(quantctl("put", *words, "--join-experts", "--json"))
    down, up = (each for each in report["weights"] if "experts" in each)
    assert (down["name"], down["experts"], down["part"]) == (f"{EXPERTS}.down_proj", 3, "down_proj")
    return report, [client.get(each["name"]) for each in (up, down)]


def assert_bias(client, weight, bias):
    assert weight.has_bias == (bias is not None)
    if weight.has_bias:
        np.testing.assert_array_equal(client.fetch(weight).bias, bias.astype(F32))


@pytest.mark.parametrize("family", FAMILIES)
def test_float_experts_become_two_weights_with_the_gates_first(
    quantctl, client, rng, tmp_path, family
):
    tensors, model = model_of(rng, tmp_path, family)
    _, weights = put_joined(quantctl, client, model, "--scheme", "nvfp4a16")
    assert len(client.list_weights()) == 3
    for weight, (floats, bias) in zip(weights, joined(tensors), strict=True):
        expected = client.dequantize(client.quantize(floats, "nvfp4a16"))
        np.testing.assert_array_equal(client.dequantize(weight), expected)
        assert_bias(client, weight, bias)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, "w4a16 --asymmetric") for family in FAMILIES),
        ("qwen3_moe", "nvfp4"),
        ("qwen3_moe", "fp8 --layout fp8"),
        ("qwen3_moe", "fp8 --group-size -2 --static-inputs"),
        ("mixtral", "w4a16 --layout gptq"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "mxfp4afp8"),
    ],
)
def test_quantized_experts_are_joined_without_a_change(
    quantctl, client, rng, tmp_path, family, flags
):
    tensors, model = model_of(rng, tmp_path, family)
    out, words = tmp_path / "out", ["--for=quantd", "--scheme", *flags.split()]
    if is_static := flags == "nvfp4" or "static" in flags:
        layers = {name.removesuffix(".weight"): w for name, w in tensors.items()}
        inputs = {name: np.full((1, w.shape[1]), 1 + (".1." in name)) for name, w in layers.items()}
        words += ["--method=rtn", "--stats", write_statistics(tmp_path / "stats", inputs)]
    quantctl("quantize", model, out, *words)
    quantctl("dequantize", out, tmp_path / "floats", "--dtype", "float32")
    report, weights = put_joined(quantctl, client, out)
    for weight, (floats, bias) in zip(weights, joined(load(tmp_path / "floats")), strict=True):
        assert weight.scheme == flags.split()[0]
        np.testing.assert_array_equal(client.dequantize(weight, "float32"), floats)
        assert_bias(client, weight, bias)
    if is_static:
        assert "largest of their input scales" in report["notes"][-1]
        top = 448 * (6 if flags == "nvfp4" else 1)
        assert float(client.fetch(weights[0]).input_scale) == pytest.approx(2 / top, rel=0.01)


@pytest.mark.parametrize(
    ("change", "words"), [("weight_global_scale", "tensor scale"), ("", "no whole")]
)
def test_experts_that_cannot_be_joined_stay_apart(quantctl, client, rng, tmp_path, change, words):
    _, model = model_of(rng, tmp_path, "qwen3_moe")
    quantctl("quantize", model, out := tmp_path / "out", "--scheme", "nvfp4a16", "--for=vllm")
    tensors, layer = load(out), f"{EXPERTS}.2.up_proj."
    if change:
        tensors[layer + change] = 2 * tensors[layer + change]
    else:
        tensors = {name: each for name, each in tensors.items() if not name.startswith(layer)}
    save(tensors, out / "model.safetensors")
    assert words in quantctl("put", out, "--join-experts")
    assert client.get(f"{EXPERTS}.2.gate_proj").shape == (256, 128)
    assert all(len(weight.shape) == 2 for weight in client.list_weights())


def schemes_in(quantctl, checkpoint):
    rows = json.loads(quantctl("inspect", checkpoint, "--json"))["tensors"]
    return {row["name"]: row.get("scheme") for row in rows}


@pytest.mark.parametrize(
    ("inputs", "scheme", "size"),
    [
        ({"strategy": "token"}, "mxfp4afp8", None),
        ({"strategy": "group", "group_size": 128}, "mxfp4afp8", 128),
        ({"strategy": "group", "group_size": 32}, "mxfp4", None),
        ({"strategy": "tensor", "dynamic": False}, "mxfp4", None),
    ],
)
def test_a_config_says_how_the_inputs_of_mxfp4_are_rounded(
    quantctl, client, tmp_path, inputs, scheme, size
):
    parts = {f"up.{part}": vector("mxfp4_ct")[part] for part in ("weight_packed", "weight_scale")}
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
        "input_activations": {"num_bits": 8, "type": "float", "dynamic": True} | inputs,
    }
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    said = quantctl("put", write_model(tmp_path / "in", parts, quantization_config=config))
    assert (client.get("up").scheme, client.get("up").input_group_size) == (scheme, size)
    assert ("as no scheme of quantd does" in said) == (scheme == "mxfp4")


def test_mxfp4_with_and_without_rounded_inputs_share_a_checkpoint(quantctl, rng, tmp_path):
    _, model = model_of(rng, tmp_path, "qwen3_moe")
    flags = ["--scheme=mxfp4afp8", "--input-group-size=128", "--override=q_proj=mxfp4"]
    quantctl("quantize", model, out := tmp_path / "out", *flags, "--for=vllm")
    inputs = [group["input_activations"] for group in config_of(out)["config_groups"].values()]
    wanted = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    assert inputs == [wanted | {"strategy": "group", "group_size": 128}, None]
    quantctl("convert", out, tmp_path / "again", "--layout=compressed_tensors", "--for=vllm")
    schemes = schemes_in(quantctl, tmp_path / "again")
    assert (schemes.pop(QUERY), {*schemes.values()}) == ("mxfp4", {"mxfp4afp8 inputs g128"})


@pytest.mark.parametrize("flags", ["", "--input-group-size=128"])
def test_a_file_without_a_config_remembers_mxfp4afp8(quantctl, rng, tmp_path, flags):
    source = save(random_tensors(rng, {"up.weight": (8, 128)}), tmp_path / "in")
    quantctl("quantize", source, tmp_path / "out", "--scheme=mxfp4afp8", *flags.split())
    assert schemes_in(quantctl, tmp_path / "out") == {
        "up": "mxfp4afp8" + " inputs g128" * bool(flags)
    }
