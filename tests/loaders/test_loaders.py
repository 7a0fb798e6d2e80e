"""What quantctl writes, read by the tools whose formats they are; and the reverse."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures.tiny import tiny_model
from compressed_tensors.offload import remove_dispatch
from inputs import logits_of
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trials import Model, row_error

import quantd
from models import load, run, write_statistics
from quantd import _evaluate
from quantd._models import CommandError

TOKENS = torch.arange(1, 33).reshape(1, 32)


def quantize(source, folder, flags, *more):
    """Returns the quantized folder, and the floats that quantd takes it to hold."""
    run("quantctl", "quantize", source, folder / "q", "--scheme", *flags.split(), *more)
    run("quantctl", "dequantize", folder / "q", folder / "floats")
    return folder / "q", folder / "floats"


def loaded(folder, **options):
    """The model after a forward pass, in which compressed-tensors expands its weights."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    with torch.no_grad():
        model(TOKENS[:, :2])
    return model


def tensors_of(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def assert_same_weights(model, floats):
    ours = dict(loaded(floats).named_parameters())
    theirs = model.state_dict()
    for name, weight in ours.items():
        assert torch.equal(theirs[name].to(weight.dtype), weight), name


@pytest.fixture(scope="module")
def smollm_statistics(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("statistics") / "file"
    text = Path(__file__).resolve().parents[2] / "LICENSE"
    flags = ["--no-hessians", "--samples", "2", "--length", "256"]
    run(sys.executable, "-m", "quantd.calibrate", smollm, text, path, *flags)
    return path


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4"])
def test_transformers_generates_text_with_a_real_model(smollm, tmp_path, request, scheme):
    more = ["--stats", request.getfixturevalue("smollm_statistics")] if scheme == "nvfp4" else []
    folder, floats = quantize(smollm, tmp_path, scheme, *more)
    model, tokenizer = loaded(folder), AutoTokenizer.from_pretrained(folder)
    assert_same_weights(model, floats)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", "w4a16 --asymmetric"),
        ("llama", "w4a16 --group-size -1"),
        ("llama", "w4a16 --include * --include lm_head --exclude layers.0.mlp"),
        ("llama", "fp8 --group-size 128"),
        ("llama", "fp8 --group-size -2"),
        ("llama", "fp8 --layout fp8"),
        ("llama", "mxfp4"),
        ("llama", "mxfp4afp8"),
        ("llama", "mxfp4afp8 --input-group-size 128"),
        ("qwen2_moe", "w4a16"),
        ("qwen3_moe", "w4a16"),
        ("qwen3_moe", "fp8"),
        ("mixtral", "w4a16"),
        ("bert", "w8a8"),
    ],
)
def test_transformers_reads_the_weights_that_quantd_does(tiny, tmp_path, model_type, flags):
    folder, floats = quantize(tiny(model_type), tmp_path, flags)
    assert_same_weights(loaded(folder), floats)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_experts_that_were_saved_fused_load_in_their_places(tiny, tmp_path, model_type):
    source = tiny(model_type, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load(source))
    folder, _ = quantize(source, tmp_path, "w8a16")
    weights = loaded(folder).state_dict()
    for name, weight in loaded(source).named_parameters():
        # Half a step of 255, and as much again for rounding to bfloat16 and for clipping.
        assert (weights[name] - weight).abs().max() <= weight.abs().max() / 64, name


def test_gpt2_comes_back_as_transformers_stores_it(tiny, tmp_path):
    _, floats = quantize(tiny("gpt2"), tmp_path, "w8a16 --for vllm")
    weights = loaded(floats).state_dict()
    for name, weight in loaded(tiny("gpt2")).named_parameters():
        assert (weights[name] - weight).abs().max() <= weight.abs().max() / 64, name


@pytest.mark.parametrize("model_type", ["bart", "t5", "t5gemma", "blip-2"])
def test_generate_may_be_the_first_call_although_it_starts_with_a_part(tmp_path, model_type):
    tiny_model(model_type).save_pretrained(tmp_path / "source")
    inputs = {"input_ids": TOKENS[:, 4:], "max_new_tokens": 2}
    if model_type == "blip-2":
        inputs["pixel_values"] = torch.zeros(1, 3, 224, 224, dtype=torch.bfloat16)
    if model_type == "t5":
        inputs["decoder_start_token_id"] = 0
    folders = quantize(tmp_path / "source", tmp_path, "w4a16")
    models = [_evaluate.load(str(folder))[0] for folder in folders]
    report = run(
        "quantctl", "quantize", tmp_path / "source", tmp_path / "x", "--scheme=w4a16", "--dry-run"
    )
    assert ("remove_dispatch" in report) == (model_type == "bart")
    if model_type == "bart":
        remove_dispatch(models[0])
    results = [
        m.generate(**inputs, output_logits=True, return_dict_in_generate=True) for m in models
    ]
    ours, expected = (torch.cat(result.logits) for result in results)
    assert row_error(ours, expected) < 0.01


def statistics_for(source, path):
    rng = np.random.default_rng(0)
    inputs = {k: rng.normal(size=(600, k)) * rng.uniform(0.1, 2, k) for k in (256, 512)}
    weights = {n: t for n, t in load(source).items() if n.endswith("_proj.weight")}
    return write_statistics(path, {n[:-7]: inputs[t.shape[1]] for n, t in weights.items()})


@pytest.mark.parametrize("flags", ["w8a8 --static-inputs", "fp8 --static-inputs"])
def test_transformers_takes_static_input_scales(tiny, tmp_path, flags):
    stats = statistics_for(tiny("llama"), tmp_path / "stats")
    folder, floats = quantize(tiny("llama"), tmp_path, flags, "--stats", stats)
    model, name = loaded(folder), "model.layers.1.mlp.down_proj.input_scale"
    assert_same_weights(model, floats)
    expected = load(folder)[name].item()
    assert model.state_dict()[name].item() == pytest.approx(expected, rel=2**-8)


@pytest.mark.parametrize(
    "flags",
    [
        "w4a16 --layout awq",
        "w4a16 --layout gptq --exclude layers.0.mlp",
        "w4a16 --layout gptq --method gptq --act-order",
        "w4a16 --layout gptq_v2 --asymmetric",
        "w8a16 --layout gptq",
    ],
)
def test_gptqmodel_multiplies_by_the_weights_that_quantd_reads(tiny, smollm, tmp_path, flags):
    from gptqmodel import BACKEND, GPTQModel

    source = tiny("llama", torch.float16)
    stats = statistics_for(source, tmp_path / "stats")
    folder, floats = quantize(source, tmp_path, flags, "--stats", stats)
    AutoTokenizer.from_pretrained(smollm).save_pretrained(folder)  # It insists on one.
    backend = BACKEND.AWQ_TORCH if "awq" in flags else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16).model
    for name, weight in tensors_of(floats).items():
        if name.endswith("_proj.weight"):
            layer = model.get_submodule(name.removesuffix(".weight"))
            with torch.no_grad():
                assert torch.equal(layer(torch.eye(weight.shape[1], dtype=torch.float16)), weight.T)


@pytest.mark.parametrize("layout", ["awq", "gptq"])
@pytest.mark.parametrize(
    ("model_type", "flags", "outcomes"),
    [
        ("llama", "--exclude layers.0.mlp", "loads loads"),
        ("llava", "--exclude layers.1", "loads loads"),
        ("qwen2_vl", "", "loads loads"),
        ("qwen2_moe", "--exclude experts", "loads loads"),
        ("bert", "", "loads loads"),
        ("bart", "", "loads loads"),
        ("gte", "", "refused refused"),
        ("t5", "", "rejects rejects"),
        ("whisper", "", "loads rejects"),
        ("gpt2", "", "refused rejects"),
        ("gpt_neox", "", "refused loads"),
        ("falcon", "", "refused refused"),
    ],
)
def test_transformers_does_with_awq_and_gptq_what_the_report_says(
    address, tmp_path, layout, model_type, flags, outcomes
):
    model = Model(tiny_model(model_type), tmp_path, address)
    words = ["--scheme", "w4a16", "--layout", layout, *flags.split()]
    done = model.quantctl("quantize", model.source, tmp_path / "q", *words)
    outcome = outcomes.split()[layout == "gptq"]
    if outcome == "refused":
        assert "transformers 5.21.0 would misread" in done.stderr
        return
    assert json.loads(done.stdout)["loaders"]["transformers"]["outcome"] == outcome
    if outcome == "rejects":
        with pytest.raises(CommandError):
            _evaluate.load(str(tmp_path / "q"))
        return
    model.quantctl("dequantize", tmp_path / "q", tmp_path / "floats")
    (ours, faults), (floats, _) = (_evaluate.load(str(tmp_path / name)) for name in ("q", "floats"))
    assert faults == model.usual_faults
    assert row_error(logits_of(ours), logits_of(floats)) < 0.02  # Their kernels work in 16 bits.


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8"])
def test_modelopt_reads_the_weights_and_the_config(tiny, tmp_path, scheme):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    source = tiny("llama", torch.float32)
    stats = statistics_for(source, tmp_path / "stats")
    folder, floats = quantize(source, tmp_path, scheme + " --layout modelopt", "--stats", stats)
    stored = tensors_of(folder)
    for name, weight in tensors_of(floats).items():
        if not name.endswith("_proj.weight"):
            continue
        options = {"scale": stored[name + "_scale"]}
        if scheme == "nvfp4":
            options |= {"double_scale": stored[name + "_scale_2"], "block_sizes": {-1: 16}}
        kind = NVFP4QTensor if scheme == "nvfp4" else FP8QTensor
        theirs = kind(weight.shape, weight.dtype, stored[name]).dequantize(**options)
        assert torch.equal(theirs, weight), name
    older = json.loads((folder / "hf_quant_config.json").read_text())
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert convert_hf_quant_config_format(older) == config


@pytest.mark.parametrize(
    "scheme",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"],
)
def test_a_checkpoint_of_llmcompressor_loads_with_equal_values(tiny, tmp_path, scheme):
    from llmcompressor import model_free_ptq

    folder = tmp_path / "q"
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(tiny("llama"), folder, scheme, ignore=ignore, device="cpu")
    run("quantctl", "dequantize", folder, tmp_path / "floats")
    model = loaded(folder)
    assert_same_weights(model, tmp_path / "floats")
    with quantd.local() as client:
        run("quantctl", "--server", client.address, "put", folder)
        assert len(client.list_weights()) == 14
        layer = "model.layers.1.mlp.down_proj"
        ours = client.dequantize(client.get(layer), dtype="bfloat16").astype("f4")
        np.testing.assert_array_equal(ours, model.state_dict()[layer + ".weight"].float())
