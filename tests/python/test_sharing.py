"""Requests on the local socket: mapping weights."""

import contextlib
import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quantd
from checks import assert_identical, eventually, fails
from daemons import Daemon, refusal_to_start
from quantd import _programs
from raw import ask
from samples import ROOT, SCHEMES, every_scheme, normal

WRITER, READER = "w" * 32, "r" * 32


@contextlib.contextmanager
def sharing(folder, *flags, token=None):
    with (
        Daemon("--local-socket", link := folder / "local", *flags) as daemon,
        quantd.connect(daemon.address, local_socket=link, token=token) as daemon.client,
    ):
        daemon.link, daemon.idle_bytes = link, daemon.metric("quantd_device_memory_used_bytes")
        yield daemon


@pytest.fixture(scope="module")
def _sharer(tmp_path_factory):
    with sharing(tmp_path_factory.mktemp("s"), "--share-weights") as daemon:
        yield daemon


@pytest.fixture
def sharer(_sharer):
    yield _sharer
    for weight in _sharer.client.list_weights():
        _sharer.client.delete(weight)
    gc.collect()
    eventually(lambda: used(_sharer) == 0)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("g")
    (folder / "tokens").write_text(f"read-write {WRITER}\nread-only {READER}\n")
    flags = "--share-weights", "--token-file", folder / "tokens"
    with sharing(folder, *flags, token=WRITER) as daemon:
        yield daemon


@pytest.fixture
def torch(on_gpu):
    module = pytest.importorskip("torch")
    if not (on_gpu and module.cuda.is_available()):
        pytest.skip("needs a GPU")
    return module


def used(daemon):
    return daemon.metric("quantd_device_memory_used_bytes") - daemon.idle_bytes


def test_only_a_writer_on_a_daemon_that_shares_may_ask_for_a_mapping(guarded, tmp_path):
    weight = guarded.client.put(guarded.client.quantize([[3]], "w16a16"))
    request = f"quantd-map-1 another-gpu {weight.id} "
    (code, words), again = ask(guarded, request + "a-stranger", request + WRITER)
    assert (code, again) == (16, None)
    (denied, words), (unfit, reason) = ask(guarded, request + READER, request + WRITER)
    assert (denied, unfit) == (7, 9)
    assert "read-only" in words
    assert "the caller's GPU" in reason
    with sharing(tmp_path, "--devices", "cpu") as plain:
        ((code, words),) = ask(plain, request)
    assert code == 9
    assert "--share-weights" in words
    assert "--local-socket" in refusal_to_start("--share-weights")


def test_a_tensor_on_a_gpu_is_quantized_as_on_the_host(sharer, torch):
    w = torch.randn(4096, 4200, device="cuda", dtype=torch.bfloat16)
    with quantd.connect(sharer.address) as remote:
        for view in (w, w.T, w[:8], w[:, :256].float()):
            expected = remote.quantize(view.cpu(), "w4a16")
            for client in (sharer.client, remote):
                assert torch.equal(client.quantize(view, "w4a16").codes.cpu(), expected.codes)


@every_scheme
@pytest.mark.parametrize("framework", ["torch", "cupy"], indirect=True)
def test_a_mapped_weight_has_the_daemons_bits(sharer, torch, framework, rng, scheme):
    client, x = sharer.client, normal(rng, 32, 512)
    weight = client.put(client.quantize(normal(rng, 320, 512), **scheme), bias=normal(rng, 320))
    expected = client.gemm(x, weight)
    with client.attach(weight) as attached:
        assert (attached.shared, attached.device) == (True, "cuda:0")
        assert_identical(framework.to_host(attached.gemm(framework.make(x))), expected)
    assert_identical(client.gemm(x, weight), expected)


def test_a_c_program_maps_every_scheme_and_gets_the_daemons_bits(sharer, on_gpu, rng, tmp_path):
    if not (on_gpu and shutil.which("nvcc")):
        pytest.skip("needs a GPU and nvcc")
    library, program = Path(_programs.kernel_library()), tmp_path / "caller"
    sources = [Path(__file__).with_name("caller.c"), f"-I{ROOT}/library/include"]
    linking = [f"-L{library.parent}", "-lquantd_kernels", f"-Xlinker=-rpath={library.parent}"]
    subprocess.check_call(["nvcc", *sources, *linking, "-o", program])
    client, x = sharer.client, normal(rng, 7, 512)
    for scheme in {options["scheme"] for options in SCHEMES.values()}:
        weight, _ = client.quantize_and_put(normal(rng, 320, 512), scheme)
        command = [program, sharer.link, weight.id, "7", "320", "512"]
        assert (
            subprocess.check_output(command, input=x.tobytes()) == client.gemm(x, weight).tobytes()
        )


def test_a_read_only_caller_gets_a_copy(guarded, torch, rng):
    weight, _ = guarded.client.quantize_and_put(normal(rng, 64, 128), "w4a16")
    with quantd.connect(guarded.address, local_socket=guarded.link, token=READER) as reader:
        copy, mapped = reader.attach(weight), guarded.client.attach(weight)
    assert (copy.shared, mapped.shared) == (False, True)
    x = torch.randn(3, 128, device="cuda").half()
    assert torch.equal(copy.gemm(x), mapped.gemm(x))


def test_a_deleted_weight_counts_until_its_last_user_closes_it_or_is_killed(sharer, torch, rng):
    weight, _ = sharer.client.quantize_and_put(normal(rng, 2048, 4096), "w4a16")
    program = (
        "import quantd, sys; c = quantd.connect(sys.argv[1], local_socket=sys.argv[2])\n"
        "a = c.attach(sys.argv[3]); print(a.shared, flush=True); input()"
    )
    command = [sys.executable, "-c", program, sharer.address, sharer.link, weight.id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"True\n"
        x = torch.randn(3, 4096, device="cuda").half()
        with sharer.client.attach(weight) as attached:
            expected = sharer.client.gemm(x, weight)
            sharer.client.delete(weight)
            sharer.client.delete(
                sharer.client.quantize_and_put(normal(rng, 2048, 4096), "w4a16")[0]
            )
            assert torch.equal(attached.gemm(x), expected)
        assert weight.size_bytes <= used(sharer) < 2 * weight.size_bytes
        caller.kill()
    eventually(lambda: used(sharer) == 0)


def test_a_graph_keeps_a_weight_mapped_until_it_is_destroyed(sharer, torch, rng):
    weight, _ = sharer.client.quantize_and_put(normal(rng, 512, 1024), "w4a8")
    attached, graph = sharer.client.attach(weight), torch.cuda.CUDAGraph()
    x, bias = torch.zeros(5, 1024, device="cuda").half(), torch.randn(512, device="cuda").half()
    with torch.cuda.graph(graph):
        y = attached.gemm(x * 2, bias)
    expected = sharer.client.gemm(x.normal_() * 2, weight, bias=bias)
    del attached
    sharer.client.delete(weight)
    graph.replay()
    assert torch.equal(y, expected)
    assert used(sharer) > 0
    del graph
    eventually(lambda: used(sharer) == 0)


def test_a_call_runs_on_the_current_stream(sharer, torch, rng):
    weight, _ = sharer.client.quantize_and_put(normal(rng, 512, 1024), "w4a16")
    attached, x = sharer.client.attach(weight), torch.zeros(5, 1024, device="cuda").half()
    expected = attached.gemm(x + 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = attached.gemm(x.add_(1))
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, expected)


def test_an_attached_model_goes_on_after_its_daemon_is_killed(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(512, 64)).cuda().half()
    x = torch.randn(4, 256, device="cuda").half()
    with sharing(tmp_path, "--share-weights") as daemon, torch.no_grad():
        quantd.torch.quantize_(model, daemon.client, "w4a16")
        assert all(layer.attached.shared for layer in model)
        expected = model(x)
        daemon.process.kill()
        daemon.exit_status = daemon.process.wait()
        with fails("UNAVAILABLE"):
            daemon.client.info()
        litter = torch.full((1 << 28,), 7, device="cuda")
        assert torch.equal(model(x), expected)
        del litter
