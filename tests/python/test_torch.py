"""quantd.torch, on small models."""

import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import quantd
import reference
from checks import assert_identical, assert_same_matrix, eventually, fails, refused
from daemons import Daemon
from samples import every_scheme
from torch_checks import (
    DEVICE,
    _fresh_torch,  # noqa: F401
    array,
    checked_layers,
    needs_cuda,
    nn,
    tensor,
    torch,
)

quantize_, QuantizedLinear = quantd.torch.quantize_, quantd.torch.QuantizedLinear
eager_and_compiled = pytest.mark.parametrize("mode", ["eager", "compiled"])


def mlp(dtype=torch.float16):
    layers = nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64, bias=False)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def inputs(*shape, dtype=torch.float16):
    return torch.randn(shape).to(DEVICE, dtype)


def traced(model, backend="aot_eager", **options):
    """All of torch.compile but the generation of code, which takes seconds."""
    return torch.compile(model, fullgraph=True, backend=backend, **options)


@every_scheme
def test_every_scheme_runs_as_its_reference_also_compiled_and_restored(client, scheme):
    model, x = mlp(), inputs(2, 3, 128)
    expected = client.quantize(array(model[0].weight), **scheme)
    report = quantize_(model, client, **scheme)
    assert_same_matrix(client.fetch(report.weights["0"]), expected)
    assert report.losses["0"].relative_rms_error == pytest.approx(expected.loss.relative_rms_error)
    with checked_layers(client, model, report):
        y = model(x)
    assert torch.equal(traced(model)(x), y)

    other = mlp()
    quantize_(other, client, "w8a16")
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_inputs_of_any_shape_and_strides_keep_their_type_and_device(client, dtype):
    layer = nn.Linear(128, 64).to(DEVICE, dtype)
    report, x = quantize_(layer, client, "w4a16"), inputs(4, 3, 256, dtype=dtype)[..., ::2]
    with checked_layers(client, layer, report):
        for view in (x, x[0, 0], x[None], x.transpose(0, 1), x[0, :1].expand(5, 128)):
            y = layer(view)
            assert (y.dtype, y.device, y.is_contiguous()) == (dtype, x.device, True)
    assert layer(x[:0]).shape == (0, 3, 64)
    assert layer(input=x[:, :0]).shape == (4, 0, 64)
    with refused("x.shape"):
        layer(x[..., :5])


def test_the_type_of_the_result_follows_casts_and_autocast(client):
    model, x = mlp(torch.float32), inputs(3, 128, dtype=torch.float32)
    quantize_(model, client, "w4a16")
    with torch.autocast(DEVICE, torch.bfloat16):
        results = model(x), traced(model)(x)
    for y in results:
        assert_identical(array(y), array(model(x.bfloat16())))
    y = model(x)
    assert torch.equal(model.double()(x.double()), y.double())
    assert model(x.double()).dtype == model[2].weight.dtype == torch.float64


@needs_cuda
def test_a_model_moves_between_the_cpu_and_a_gpu_and_stays_out_of_cuda_graphs(client):
    model, x = mlp().cpu(), inputs(3, 128)
    quantize_(model, client, "w4a16")
    y = model(x.cpu())
    assert model.cuda()[2].weight.device == x.device
    assert torch.equal(model(x), y.cuda())
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for i in range(4):
            assert torch.equal(compiled(x * i), model(x * i))


@pytest.mark.parametrize("dtype", ["float16", "float64", "float8_e4m3fn"])
def test_the_operator_passes_torchs_own_checks(client, dtype):
    layer = nn.Linear(128, 64, bias=False)
    quantize_(layer, client, "fp8")
    arguments = (inputs(2, 3, 128, dtype=getattr(torch, dtype)), layer._key, inputs(64), 64)
    # The others compare values, which torch cannot do in 8 bits.
    only = {"test_utils": "test_faketensor"} if "float8" in dtype else {}
    torch.library.opcheck(torch.ops.quantd.linear.default, arguments, **only)


def test_one_graph_serves_all_like_blocks_and_all_batch_sizes(client):
    def count(graph, _):
        graphs.append(graph)
        return graph

    blocks, graphs = nn.ModuleList(mlp() for _ in range(3)), []
    quantize_(blocks, client, "w4a16")
    for rows, block in enumerate(blocks, 2):
        x = inputs(rows, 128)
        assert torch.equal(traced(block, count, dynamic=True)(x), block(x))
    (graph,) = graphs
    assert graph.code.count("torch.ops.quantd.linear") == 2


def test_the_report_says_what_was_left_alone_and_why(client):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("plain", "head", "wrapped", "odd")})
    model.update({"scaled": Scaled(32, 32), "attention": nn.MultiheadAttention(32, 2)})
    model["wrapped"].forward = torch.relu
    torch.nn.utils.spectral_norm(model["odd"])
    report = quantize_(model, client, "w8a8", filter_fn=lambda _, name: name != "head")
    assert [report.weights["plain"]] == client.list_weights()
    reasons = {"head": "filter_fn", "wrapped": "forward", "odd": "Parameter", "scaled": "Scaled"}
    reasons["attention.out_proj"] = "MultiheadAttention"
    reasons["attention.in_proj_weight"] = "[96, 32] of MultiheadAttention"
    assert report.skipped.keys() == {*reasons, "attention.in_proj_bias"}
    for name, word in reasons.items():
        assert word in report.skipped[name]
        assert f"{name!r}, which {report.skipped[name]}" in str(report)
    assert [type(model[name]) for name in ("head", "wrapped", "odd")] == [nn.Linear] * 3

    again = quantize_(model, client, "w4a16")
    assert (list(again.weights), again.skipped["plain"]) == (["head"], "is in quantd already")
    assert "scheme=w8a8" in repr(model["plain"])


def test_a_state_dict_keeps_the_bias_that_lives_with_a_weight(client):
    q = client.quantize([[3]], "w16a16")
    layer, other = QuantizedLinear(client, client.put(q, bias=[10])), QuantizedLinear(client, q)
    other.load_state_dict(layer.state_dict())
    assert other(torch.ones(1)).item() == 13


def test_shared_and_tied_layers_have_one_weight_and_an_embedding_keeps_its_own(client):
    shared, tied, embedding = nn.Linear(32, 32), nn.Linear(32, 32), nn.Embedding(32, 32)
    tied.weight = embedding.weight = shared.weight
    values, model = shared.weight.clone(), nn.Sequential(embedding, shared, tied, shared)
    assert not quantize_(model, client, "w8a8", filter_fn=lambda _, name: name == "1").weights
    report = quantize_(model, client, "w4a16")
    assert [report.weights["1"]] == [report.weights["2"]] == client.list_weights()
    assert model[1] is model[3]
    assert torch.equal(embedding.weight, values)
    with checked_layers(client, model, report):  # Each with its own bias.
        model(torch.arange(5))


def test_hooks_and_the_bias_stay_and_the_float_weight_goes(client):
    layer, seen = nn.Linear(32, 8), []
    bias, x = layer.bias, torch.zeros(32)
    layer.register_forward_hook(lambda *call: seen.append(call[2]))
    quantize_(layer, client, "w4a16")
    assert [id(parameter) for parameter in layer.parameters()] == [id(bias)]
    assert sum(buffer.numel() for buffer in layer.buffers()) == 0
    nn.init.constant_(bias, 7)
    assert layer(x).tolist() == seen[0].tolist() == [7] * 8


@eager_and_compiled
def test_a_transformer_encoder_leaves_its_fused_path_and_calls_the_layers(client, daemon, mode):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    expected = copy.deepcopy(model)
    for name, weight in quantize_(model, client, "w4a16").weights.items():
        values = tensor(reference.dequantize(client.fetch(weight))).cpu()
        assert torch.equal(model.get_submodule(name).weight.dequantize(), values)
        expected.get_submodule(name).weight.data = values
    before = daemon.metric("quantd_calls_total", rpc="StreamGemm")
    with torch.no_grad():
        y = (traced(model) if mode == "compiled" else model)(x)
        torch.testing.assert_close(y, expected(x))
    assert daemon.metric("quantd_calls_total", rpc="StreamGemm") == before + 4


def test_a_parent_may_ask_about_the_weight_and_pass_it_to_linear_but_no_more(client):
    class Parent(nn.Sequential):
        def forward(self, x):
            weight = self[0].weight
            x = x.to(weight.device, weight.dtype).reshape(-1, weight.shape[1])
            return nn.functional.linear(x, weight, self[0].bias)

    model, x = Parent(mlp()[0]), inputs(256)
    quantize_(model, client, "w4a16")
    for run in (model, traced(model)):
        assert torch.equal(run(x.float().cpu()), model[0](x.reshape(2, 128)))
    weight, rows = model[0].weight, x.reshape(1, 2, 128)
    assert torch.equal(weight @ rows.mT, nn.functional.linear(rows, weight).mT)
    assert torch.equal(weight @ x[:128], nn.functional.linear(x[:128], weight))
    for use in (lambda w: torch.matmul(w, x), lambda w: x @ w, lambda w: w[0]):
        with fails("UNIMPLEMENTED", "filter_fn"):
            use(model[0].weight)
    with pytest.raises(AttributeError, match="filter_fn"):
        _ = model[0].weight.T


@eager_and_compiled
def test_forward_works_with_gradients_on_and_backward_says_why_it_cannot(client, mode):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 1))
    quantize_(model, client, "w4a16", filter_fn=lambda _, name: name == "1")
    run = traced(model) if mode == "compiled" else model
    with fails("UNIMPLEMENTED", "no gradient", "no_grad"):
        run(torch.ones(32)).backward()
    model[0].requires_grad_(False)
    model.zero_grad()
    torch.compiler.reset()  # torch 2.6 would not notice.
    run(torch.ones(32)).backward()  # What comes after the layer can be trained.
    assert torch.equal(model[2].weight.grad[0], model[:2](torch.ones(32)))


def test_a_model_quantized_in_inference_mode_runs_outside_it(client):
    model, x = mlp(), inputs(3, 128)
    with torch.inference_mode():
        quantize_(model, client, "w4a16")
        y = model(x)
    assert torch.equal(model.half()(x), y)


def test_a_failure_midway_names_the_layer_and_changes_nothing(client):
    model = nn.Sequential(nn.Linear(32, 24), nn.Linear(24, 8))
    before = copy.deepcopy(model.state_dict())
    with refused("layer '1'", "24", "filter_fn"):
        quantize_(model, client, "nvfp4")
    with refused("input_scale"):
        quantize_(model, client, "w8a8", input_scale=-1)
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert client.list_weights() == []


def test_layers_that_fit_the_daemon_only_one_at_a_time_are_all_quantized():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).half()
    with (
        Daemon("--devices", "cpu", "--max-buffer-bytes", "12MiB") as daemon,
        quantd.connect(daemon.address) as client,
    ):
        assert list(quantize_(model, client, "w4a16").weights) == list("012345")
        assert len(client.list_weights()) == 6


MISTAKES = {
    "model is": lambda c: quantize_([], c, "w4a16"),
    "client is": lambda c: quantize_(mlp(), quantd.aio.connect(c.address), "w4a16"),
    "filter_fn is": lambda c: quantize_(mlp(), c, "w4a16", filter_fn="head"),
    "a keyword is 'bits'": lambda c: quantize_(mlp(), c, "w4a16", bits=4),
    "w5a5": lambda c: quantize_(mlp(), c, "w5a5"),
    "meta": lambda c: quantize_(mlp().to("meta"), c, "w4a16"),
    "bias is": lambda c: QuantizedLinear(c, "w", [1]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_an_error_that_names_it(client, words):
    with refused(words):
        MISTAKES[words](client)


def test_a_copy_shares_the_weights_which_go_with_the_last_layer(client):
    model, x = mlp(), inputs(3, 128)
    report = quantize_(model, client, "w4a16")
    first = copy.deepcopy(model)[0]
    expected = model[0](x)
    assert first.bias is not model[0].bias
    del model
    gc.collect()
    eventually(lambda: client.list_weights() == [report.weights["0"]])
    assert torch.equal(first(x), expected)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(first)


def test_release_deletes_the_weights_at_once_but_not_the_callers_own(client):
    kept, _ = client.quantize_and_put([[3]], "w16a16", "w", bias=[1])
    layers = (
        QuantizedLinear(client, "w"),
        QuantizedLinear(client, client.fetch(kept), torch.ones(1)),
    )
    model = nn.Sequential(*layers, nn.Linear(1, 1))
    assert model[:2](torch.tensor([2.0])).item() == 22
    quantize_(model, client, "w4a16")
    for _ in range(2):
        quantd.torch.release_(model)
        assert client.list_weights() == [kept]
    with fails("FAILED_PRECONDITION", "released"):
        model(torch.ones(1))


def test_closing_the_client_deletes_the_weights(client):
    with quantd.connect(client.address) as other:
        quantize_(model := mlp(), other, "w4a16")
    assert client.list_weights() == []
    with fails("FAILED_PRECONDITION", "closed"):
        model(inputs(128))


@pytest.mark.long
def test_the_weights_go_when_the_process_exits_but_not_with_a_forked_child(client):
    program = """if True:
        import os, sys, torch, quantd
        client, layer = quantd.connect(sys.argv[1]), torch.nn.Linear(4, 4)
        quantd.torch.quantize_(layer, client, "w4a16")
        if os.fork() == 0:
            quantd.torch.release_(layer)
            client.close()
            os._exit(0)
        os.wait()
        print(len(client.list_weights()))
    """
    command = ["env", "GRPC_ENABLE_FORK_SUPPORT=0", sys.executable, "-c", program, client.address]
    assert subprocess.check_output(command, text=True, timeout=300) == "1\n"
    assert client.list_weights() == []


def test_a_state_dict_passes_through_safetensors_and_replaces_the_weights(client, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    saved, model, x = mlp(), mlp(), inputs(3, 128)
    quantize_(saved, client, "nvfp4", input_absmax=2)
    old = quantize_(model, client, "w4a16").weights.values()
    compiled = traced(model)
    compiled(x)
    files.save_file(saved.state_dict(), tmp_path / "state")
    model.load_state_dict(files.load_file(tmp_path / "state"))
    assert torch.equal(compiled(x), saved(x))
    eventually(lambda: not set(old) & set(client.list_weights()))


def test_a_state_dict_that_does_not_fit_is_refused(client):
    model, wider, x = nn.Linear(32, 8), nn.Linear(64, 8), torch.ones(32)
    floats = model.state_dict()
    quantize_(nn.ModuleList([model, wider]), client, "w4a16")
    state, y = model.state_dict(), model(x)
    misfits = {
        "not quantized": floats,
        "its shape is": wider.state_dict() | {"bias": model.bias},
        "Missing key.*weight_description": {"bias": model.bias},
        "Unexpected key.*weight_spare": state | {"weight_spare": x},
        "not those that": state | {"weight_description": x},
        "scales": state | {"weight_scales": x},
    }
    for words, misfit in misfits.items():
        with pytest.raises(RuntimeError, match=words):
            model.load_state_dict(misfit)
        assert torch.equal(model(x), y)


def test_threads_share_a_model(client):
    model, xs = mlp(), inputs(32, 1, 128)
    quantize_(model, client, "w4a16")
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(model, xs), map(model, xs)))
