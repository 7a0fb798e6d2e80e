"""quantd.torch.load, on small random models of transformers."""

import math

import pytest

import quantd
from checks import fails, refused
from models import run
from torch_checks import DEVICE, _fresh_torch, needs_cuda, torch  # noqa: F401

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 2}
DEEPSEEK |= {"q_lora_rank": 128, "kv_lora_rank": 128}
MODELS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "qwen2": SIZES,
    "phi3": SIZES | {"eos_token_id": 1},
    "gpt2": {"vocab_size": 256, "n_embd": 128, "n_layer": 2, "n_head": 2, "eos_token_id": 1},
    "mixtral": SIZES | EXPERTS,
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "deepseek_v3": SIZES | DEEPSEEK,
    "gpt_oss": SIZES | EXPERTS,
    "llama4_text": SIZES | EXPERTS | {"intermediate_size_mlp": 256},
}


def quantctl(daemon, *words):
    run("quantctl", "--server", daemon.address, *words)


def checkpoint(daemon, folder, kind="llama", *flags, dtype=torch.float32):
    """Writes folder/quantized, and returns the model of its dequantized weights."""
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.05)
    model.save_pretrained(folder / "floats")
    flags = flags or ("--scheme", "w4a16")
    quantctl(daemon, "quantize", folder / "floats", folder / "quantized", *flags, "--for", "vllm")
    quantctl(daemon, "dequantize", folder / "quantized", folder / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(folder / "again", dtype=torch.float32)
    return again.to(DEVICE)


def error_of(model, expected):
    tokens = torch.randint(2, 256, (2, 9), device=DEVICE)
    logits, exact = model(tokens).logits.float(), expected(tokens).logits
    return ((logits - exact).norm() / exact.norm()).item()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_has_the_logits_of_its_dequantized_weights_and_none_of_them(
    daemon, client, tmp_path, kind
):
    expected = checkpoint(daemon, tmp_path, kind)
    model = quantd.torch.load(tmp_path / "quantized", client, dtype=torch.float32, attach=True)
    assert type(model) is type(expected)
    assert error_of(model, expected) < 2e-3  # Some layouts round the scales to 16 bits.
    gone = sum(math.prod(weight.shape) for weight in client.list_weights())
    gone += sum(each.numel() for name, each in expected.named_parameters() if "proj_bias" in name)
    assert model.num_parameters() == expected.num_parameters() - gone < gone


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_that_are_not_joined_give_the_same_logits(
    daemon, client, tmp_path, kind, monkeypatch
):
    monkeypatch.setattr("quantd._torch_load.can_join_experts", lambda _: False)
    expected = checkpoint(daemon, tmp_path, kind)
    model = quantd.torch.load(tmp_path / "quantized", client, dtype=torch.float32)
    assert {len(weight.shape) for weight in client.list_weights()} == {2}
    assert error_of(model, expected) < 2e-3


@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        ("--scheme w4a16 --layout awq --asymmetric", 4e-3),
        ("--scheme w4a16 --layout gptq", 4e-3),
        ("--scheme nvfp4a16", 4e-3),
        ("--scheme w8a8", 0.03),  # These two round the activations too.
        ("--scheme fp8 --layout fp8", 0.08),
    ],
)
def test_every_layout_loads_and_generates(daemon, client, tmp_path, flags, bound):
    expected = checkpoint(daemon, tmp_path, "qwen2", *flags.split(), dtype=torch.float16)
    model = quantd.torch.load(str(tmp_path / "quantized"), client)
    assert (model.dtype, model.device.type, model.training) == (torch.float16, DEVICE, False)
    assert error_of(model, expected) < bound
    prompt = torch.tensor([[5, 6]], device=DEVICE)
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_a_bfloat16_model_keeps_its_range_under_float16_scales(daemon, client, tmp_path):
    flags = ("--scheme", "w4a16", "--layout", "gptq", "--scale-dtype", "float16")
    expected = checkpoint(daemon, tmp_path, "llama", *flags, dtype=torch.bfloat16)
    model = quantd.torch.load(tmp_path / "quantized", client)
    assert model.dtype == torch.bfloat16
    assert error_of(model, expected) < 0.03


def test_a_second_load_uses_the_same_weights_unless_the_files_have_changed(
    daemon, client, tmp_path
):
    checkpoint(daemon, tmp_path)
    quantd.torch.load(tmp_path / "quantized", client)
    first = client.list_weights()
    quantd.torch.load(tmp_path / "floats/../quantized", client)
    assert client.list_weights() == first

    expected = checkpoint(daemon, other := tmp_path / "other")
    (shard,) = (tmp_path / "quantized").glob("*.safetensors")
    shard.write_bytes((other / "quantized" / shard.name).read_bytes())
    assert error_of(quantd.torch.load(tmp_path / "quantized", client), expected) < 2e-3


def test_a_folder_that_is_no_whole_quantized_checkpoint_is_refused(daemon, client, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    checkpoint(daemon, tmp_path)
    with fails("NOT_FOUND", "config.json"):
        quantd.torch.load(tmp_path, client)
    with refused("no quantized layer"):
        quantd.torch.load(tmp_path / "floats", client)
    (shard,) = (tmp_path / "quantized").glob("*.safetensors")
    tensors = {k: v.clone() for k, v in files.load_file(shard).items() if k != "model.norm.weight"}
    files.save_file(tensors, shard)
    with refused("lacks", "model.norm.weight"):
        quantd.torch.load(tmp_path / "quantized", client)


@needs_cuda
def test_generate_runs_compiled_in_cuda_graphs_on_mapped_weights(daemon, tmp_path):
    checkpoint(daemon, tmp_path, dtype=torch.bfloat16)
    with quantd.local() as client:
        model = quantd.torch.load(tmp_path / "quantized", client)
    assert model.model.layers[0].mlp.up_proj.attached.shared
    prompt = torch.tensor([[5, 6, 7]], device=DEVICE)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    torch._dynamo.utils.counters.clear()
    config = transformers.CompileConfig(fullgraph=True)
    run = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    logits, eager = torch.stack(run.logits, 1), model(run.sequences).logits[:, 2:-1].float()
    assert (logits - eager).norm() < 0.03 * eager.norm()
