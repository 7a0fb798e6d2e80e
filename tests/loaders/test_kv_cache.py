"""quantctl quantize --kv-cache."""

import json

import pytest
import torch
from architectures.tiny import tiny_model
from calibrating import WINDOWS, Job, llama, tensors_in

import quantd.torch
from quantd._evaluate import load

CACHE = ("--kv-cache", "fp8")
W4 = ("--scheme", "w4a16")


def scales_in(folder):
    return {
        k: v.item() for k, v in tensors_in(folder).items() if k[-8:] in (".k_scale", ".v_scale")
    }


def scheme_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("quantization_config", {}).get("kv_cache_scheme")


@torch.no_grad()
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        pytest.param("llama", "w4a16", marks=pytest.mark.quick),
        ("phi3", "w8a16 --method rtn"),
        ("qwen3_moe", "w4a16"),
    ],
)
def test_the_scales_fit_what_is_cached_and_transformers_rounds_by_them(
    model_type, flags, tmp_path, address
):
    job = Job(tiny_model(model_type), tmp_path, address)
    job.calibrate("out", "--scheme", *flags.split(), *CACHE)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    assert scheme_in(tmp_path / "out") == scheme | {"symmetric": True, "dynamic": False}

    ids = torch.tensor(job.tokens[:512] + job.tokens[576:]).view(-1, 64)
    floats, faults = load(str(job.dequantized("out")))
    assert not any(faults.values())
    expected = {}
    for i, layer in enumerate(floats.float()(ids, use_cache=True).past_key_values.layers):
        for part, cached in ("k", layer.keys), ("v", layer.values):
            expected[f"model.layers.{i}.self_attn.{part}_scale"] = cached.abs().max().item() / 448
    written = scales_in(tmp_path / "out")
    assert written == pytest.approx(expected, rel=1e-3)

    model, faults = load(str(tmp_path / "out"))
    assert not any(faults.values())
    for i, layer in enumerate(model(ids, use_cache=True).past_key_values.layers):
        for part, cached in ("k", layer.keys), ("v", layer.values):
            scale = torch.tensor(written[f"model.layers.{i}.self_attn.{part}_scale"]).bfloat16()
            assert torch.equal(cached, (cached / scale).to(torch.float8_e4m3fn).bfloat16() * scale)


def test_a_further_run_replaces_the_scales_or_drops_them(tmp_path, address):
    job = Job(llama(), tmp_path, address)
    job.calibrate("first", "--scheme", "w8a16", *CACHE)
    job.source = tmp_path / "first"
    job.calibrate("again", *W4, *CACHE)
    first, again = scales_in(job.source), scales_in(tmp_path / "again")
    assert first != again == pytest.approx(first, rel=0.2)
    report = job.quantize("plain", *W4)
    assert any("key-value cache" in note for note in report["notes"])
    assert (scales_in(tmp_path / "plain"), scheme_in(tmp_path / "plain")) == ({}, None)


@torch.no_grad()
def test_our_own_loader_leaves_the_cache_as_it_is(tmp_path, address):
    job = Job(llama(), tmp_path, address)
    job.calibrate("with", *W4, *CACHE)
    job.calibrate("without", *W4)
    with quantd.Client(address) as client:
        models = [quantd.torch.load(tmp_path / out, client) for out in ("with", "without")]
        assert torch.equal(*(model(torch.tensor([job.tokens[:16]])).logits for model in models))


@pytest.mark.parametrize(
    ("model_type", "flags", "message"),
    [
        ("llama", "--kv-cache int8", "--kv-cache: int8 not in {fp8}"),
        ("llama", "--kv-cache fp8 --layout gptq", "only with --layout compressed_tensors"),
        ("gpt2", "--kv-cache fp8", "has no attention whose cache loaders can scale; leave it out"),
        ("deepseek_v3", "--kv-cache fp8", "layers.0.self_attn come from no k_proj or qkv_proj"),
    ],
)
def test_a_cache_that_cannot_be_scaled_is_refused_before_the_work(
    model_type, flags, message, tmp_path, address
):
    job = Job(tiny_model(model_type), tmp_path, address)
    done = job.run("out", *W4, "--for", "quantd", "--calibrate", job.text, *WINDOWS, *flags.split())
    assert done.returncode != 0
    assert message in done.stderr
    assert "block 1" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"my model", "a text.txt"}
    assert "--kv-cache requires --calibrate" in job.run("out", *W4, *CACHE).stderr
