"""Language models of transformers, with their linear layers in quantd.

The real ones are Pythia-14M and $QUANTD_TEST_MODEL, a folder or a name; by default
SmolLM2-135M-Instruct.
"""

import contextlib
import copy
import dataclasses
import os

import pytest

import quantd
import reference
from torch_checks import (
    DEVICE,
    _fresh_torch,  # noqa: F401
    checked_layers,
    torch,
)

transformers = pytest.importorskip("transformers")

TEXT = "A lighthouse keeper counts the ships that pass at night, and writes each name in a book."
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def tiny_llama(dtype, device="cpu"):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    return model.to(device, dtype).eval(), torch.randint(256, (2, 12), device=device)


def pretrained(source, dtype):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    except OSError as error:
        pytest.skip(f"{source} cannot be fetched: {error}")
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")
    return model.eval(), tokens["input_ids"]


def pythia(dtype):
    return pretrained("EleutherAI/pythia-14m", dtype)


def real_model(dtype):
    source = os.environ.get("QUANTD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    return pretrained(source, dtype)


def logits_of(model, tokens):
    return model(tokens, use_cache=False).logits.float()


def distance(a, b):
    """The largest, over the tokens, of the RMS difference of their logits."""
    return (a - b).square().mean(dim=-1).sqrt().max().item()


def rounding_bound(model, names, tokens):
    """How far rounding in the named layers of a float model can move its logits.

    A float32 sum of k products is off by up to sqrt(k) roundoffs of the sum of their magnitudes,
    and by one more of the model's type when it is narrowed. The worst case of that through dozens
    of layers bounds nothing, so this runs the model with every output off by all of it, up or down
    at random. Both models of a comparison round, hence the factor of two.
    """

    def disturb(layer, inputs, y):
        x, w = inputs[0].double(), layer.weight.double()
        exact = x @ w.T + (0 if layer.bias is None else layer.bias)
        tolerance = layer.in_features**0.5 * reference.ROUNDOFF * (x.abs() @ w.abs().T)
        tolerance += torch.finfo(y.dtype).eps / 2 * exact.abs()
        return (exact + tolerance * torch.randn_like(exact).sign()).to(y.dtype)

    undisturbed = logits_of(model, tokens)
    with contextlib.ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(disturb))
        return 2 * distance(logits_of(model, tokens), undisturbed)


def with_one_wrong_scale(q):
    scales = q.scales.copy()
    scales[0, 0] *= 2
    return dataclasses.replace(q, scales=scales)


def with_swapped_nibbles(q):
    return dataclasses.replace(q, codes=q.codes << 4 | q.codes >> 4)


@pytest.mark.long
@pytest.mark.parametrize("make", [tiny_llama, pythia, real_model])
@pytest.mark.parametrize(
    ("dtype", "damage"),
    # On a GPU float16 runs on tensor cores, but its rounding hides a single scale.
    [(torch.float32, with_one_wrong_scale), (torch.float16, with_swapped_nibbles)],
    ids=["float32", "float16"],
)
def test_logits_are_those_of_the_dequantized_model_unless_a_layer_is_wrong(
    client, make, dtype, damage
):
    """The models stay on the CPU, since on a GPU torch may take float32 as TF32."""
    model, tokens = make(dtype)
    dequantized = copy.deepcopy(model)
    linear = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)]
    report = quantd.torch.quantize_(model, client, "w4a16", group_size=64)
    assert not report.skipped.keys() & linear
    assert list(report.weights) == linear
    for name, weight in report.weights.items():
        values = torch.from_numpy(reference.dequantize(client.fetch(weight))).to(dtype)
        dequantized.get_submodule(name).weight = torch.nn.Parameter(values)
    expected = logits_of(dequantized, tokens)
    bound = rounding_bound(dequantized, report.weights, tokens)
    right = distance(logits_of(model, tokens), expected)

    # The last layer of the middle block, which is the way down from its MLP.
    name = [name for name in linear if f".{model.config.num_hidden_layers // 2}." in name][-1]
    damaged, bias = damage(client.fetch(report.weights[name])), dequantized.get_submodule(name).bias
    model.set_submodule(name, quantd.torch.QuantizedLinear(client, damaged, bias))
    wrong = distance(logits_of(model, tokens), expected)
    print(f"right {right:.2g}, bound {bound:.2g}, wrong {wrong:.2g}")
    assert right <= bound < wrong


@pytest.mark.parametrize("scheme", ["w4a8", "w4afp8", "nvfp4", "w8a8", "fp8"])
def test_with_quantized_activations_each_layer_of_a_llama_is_its_reference(client, scheme):
    model, tokens = tiny_llama(torch.bfloat16, DEVICE)
    with checked_layers(client, model, quantd.torch.quantize_(model, client, scheme)):
        assert logits_of(model, tokens).isfinite().all()


@pytest.mark.long
def test_a_llama_compiles_to_one_graph_and_generates_with_its_cache(client):
    model, tokens = tiny_llama(torch.float32, DEVICE)
    quantd.torch.quantize_(model, client, "w4a16")
    compiled = torch.compile(model, fullgraph=True)
    # Fused kernels round the rest of the model differently, at worst as TF32.
    expected = logits_of(model, tokens)
    assert distance(logits_of(compiled, tokens), expected) <= 2**-10 * expected.std()
    more = model.generate(tokens, do_sample=False, max_new_tokens=4, eos_token_id=None)
    assert torch.equal(more[:, -4:], logits_of(model, more).argmax(dim=-1)[:, -5:-1])


def test_t5_which_reads_its_layers_weights_runs_and_gpt2s_layers_are_reported(client):
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    with checked_layers(client, model, quantd.torch.quantize_(model, client, "w8a16")):
        model(torch.arange(5)[None], decoder_input_ids=torch.arange(3)[None])

    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    report = quantd.torch.quantize_(transformers.GPT2LMHeadModel(config), client, "w8a16")
    assert list(report.weights) == ["lm_head"]
    assert "Conv1D" in report.skipped["transformer.h.0.mlp.c_fc"]


def test_the_report_of_a_mixture_of_experts_names_every_parameter_that_is_left(client):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.Qwen3MoeConfig(**SIZES, **experts, num_attention_heads=4)
    model = transformers.Qwen3MoeForCausalLM(config)
    total = model.num_parameters()
    report = quantd.torch.quantize_(model, client, "w8a16")
    assert report.skipped.keys() == dict(model.named_parameters()).keys()
    assert report.share == pytest.approx(1 - model.num_parameters() / total)
    assert all(name in str(report) for name, each in model.named_parameters() if each.ndim > 1)
