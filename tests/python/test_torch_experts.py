"""Small random Mixture-of-Experts models of transformers, through quantd.torch."""

import copy

import pytest

import quantd
from checks import fails
from test_torch_load import MODELS, SIZES, _no_gradients, checkpoint, error_of  # noqa: F401
from torch_checks import DEVICE, _fresh_torch, needs_cuda, torch  # noqa: F401

transformers = pytest.importorskip("transformers")

FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]


def only_experts(_, name):
    return ".experts." in name


def floats(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # Large enough to decide the logits, and to reach any clamp.
            parameter.normal_(std=0.3 if "up_proj" in name else 0.02)
    return model.to(DEVICE)


def experts_in(model):
    return [m for m in model.modules() if isinstance(m, quantd.torch.QuantizedExperts)]


def quantized(client, model, scheme="w4a16", **options):
    """Returns a quantized copy, and gives `model` the dequantized weights."""
    report = quantd.torch.quantize_(ours := copy.deepcopy(model), client, scheme, **options)
    for name, weight in report.weights.items():
        values = torch.from_numpy(client.dequantize(weight, "float32"))
        if values.ndim == 2:
            name += ".weight"
        elif model.config.model_type == "gpt_oss":
            if name.endswith("gate_up_proj"):
                values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
            values = values.mT
        model.get_parameter(name).copy_(values)
    return ours


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def calls_of(daemon):
    return sum(
        daemon.metric("quantd_calls_total", rpc=rpc) for rpc in ("Moe", "Gemm", "StreamGemm")
    )


@pytest.mark.parametrize("attach", [True, False])
@pytest.mark.parametrize("kind", FAMILIES)
def test_quantize_gives_the_logits_of_the_dequantized_weights(client, kind, attach):
    ours = quantized(client, model := floats(kind), attach=attach)
    assert len(experts_in(ours)) == 2
    assert all(each.activation and not list(each.parameters()) for each in experts_in(ours))
    assert error_of(ours, model) < 1e-3
    assert error_of(compiled(ours), model) < 1e-3


def test_a_layer_of_experts_is_one_call(client, daemon):
    ours = quantized(client, model := floats("mixtral"), attach=False, filter_fn=only_experts)
    before = calls_of(daemon)
    assert error_of(ours, model) < 1e-3
    assert calls_of(daemon) == before + 2


@pytest.mark.parametrize("attach", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings", "activation"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "gated_gelu"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "gated_gelu_tanh"),
        ("mixtral", {"hidden_act": "tanh"}, None),
        ("gpt_oss", {}, None),
    ],
)
def test_a_module_keeps_its_own_activation(client, kind, settings, activation, attach):
    model = floats(kind, **settings)
    for block in model.model.layers:
        block.mlp.experts.limit = 2.0
    ours = quantized(client, model, attach=attach, filter_fn=only_experts)
    assert [each.activation for each in experts_in(ours)] == [activation] * 2
    assert error_of(ours, model) < 1e-3
    assert error_of(compiled(ours), model) < 1e-3


def test_large_stacks_go_in_bands(client, monkeypatch):
    monkeypatch.setattr("quantd._torch_moe._BAND_BYTES", 300_000)
    ours = quantized(client, model := floats("gpt_oss"), "nvfp4a16", filter_fn=only_experts)
    assert error_of(ours, model) < 1e-3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"filter_fn": lambda layer, name: layer.in_features == 128}, "filter_fn"),
        ({"sparsity": "2:4"}, "sparse"),
    ],
)
def test_the_report_says_why_experts_stay(client, options, words):
    report = quantd.torch.quantize_(model := floats("mixtral"), client, "w4a16", **options)
    assert not experts_in(model)
    assert words in report.skipped["model.layers.1.mlp.experts.gate_up_proj"]


def test_experts_are_saved_restored_and_released_like_linear_layers(client):
    ours = quantized(client, model := floats("gpt_oss"))
    other = quantized(client, floats("gpt_oss"))
    other.load_state_dict(ours.state_dict())
    quantd.torch.release_(ours)
    assert error_of(other, model) < 1e-3
    x, ids = torch.ones(1, 128, device=DEVICE), torch.zeros(1, 1, dtype=int, device=DEVICE)
    with fails("FAILED_PRECONDITION", "released"):
        experts_in(ours)[0](x, ids, x[:, :1])
    with torch.enable_grad(), fails("UNIMPLEMENTED", "gradient"):
        experts_in(other)[0](x.requires_grad_(), ids, x[:, :1]).sum().backward()


@pytest.mark.parametrize(
    ("kind", "flags", "bound"),
    [
        *((kind, "w4a16", 2e-3) for kind in FAMILIES),
        ("gpt_oss", "mxfp4", 2e-3),
        ("mixtral", "w4a16 --layout awq", 4e-3),
        ("qwen3_moe", "nvfp4a16", 4e-3),
        ("qwen3_moe", "fp8 --layout fp8", 0.1),  # These round the activations too.
        ("qwen3_moe", "mxfp4afp8 --input-group-size 128", 0.1),
    ],
)
def test_load_joins_the_experts_of_a_checkpoint(daemon, client, tmp_path, kind, flags, bound):
    expected = checkpoint(daemon, tmp_path, kind, "--scheme", *flags.split())
    model = quantd.torch.load(tmp_path / "quantized", client, dtype=torch.float32, attach=True)
    assert [bool(each.activation) for each in experts_in(model)] == [True, True]
    stacks = [weight for weight in client.list_weights() if ".experts." in weight.name]
    assert [(len(each.shape), each.scheme) for each in stacks] == [(3, flags.split()[0])] * 4
    assert error_of(model, expected) < bound
    assert error_of(compiled(model), expected) < bound


@needs_cuda
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_block_of_experts_is_compiled_into_a_cuda_graph(kind):
    with quantd.local() as client:
        ours = quantized(client, floats(kind).bfloat16(), filter_fn=only_experts)
    (experts, _) = experts_in(ours)
    assert experts.down_proj.attached.shared
    torch._dynamo.utils.counters.clear()
    run = torch.compile(experts, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(5, SIZES["hidden_size"], device=DEVICE, dtype=torch.bfloat16)
        weights, ids = torch.rand(5, 4, device=DEVICE).topk(2)
        assert torch.equal(run(x, ids, weights), experts(x, ids, weights))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
