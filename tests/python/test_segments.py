"""Large tensors of a local caller travel in memory that both ends map."""

import asyncio
import contextlib
import gc
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
import raw
from checks import assert_identical, assert_same_matrix, eventually, fails, refused, rpc_fails
from daemons import Daemon, Puppet
from quantd import _copying, _local_link, _segments
from quantd.v1 import service_pb2
from samples import normal

N, K = 2048, 256
A, B = "a" * 32, "b" * 32


@contextlib.contextmanager
def serving(folder, *flags, kind=Daemon, **options):
    """`client` is a local caller, and `remote` is not."""
    arguments = [folder] if kind is Puppet else []
    with (
        kind(*arguments, "--local-socket", link := folder / "local", *flags) as daemon,
        quantd.connect(daemon.address, local_socket=link, **options) as daemon.client,
        quantd.connect(daemon.address, **options) as daemon.remote,
    ):
        daemon.link = link
        yield daemon


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("segments")) as daemon:
        daemon.weight = put(daemon, np.random.default_rng(0))
        yield daemon


@pytest.fixture
def local(_shared, monkeypatch):
    """With a new client, which spins and copies as on a machine with many cores."""
    monkeypatch.setattr(_local_link, "SPIN_SECONDS", 0.01)
    monkeypatch.setattr(_copying, "_THREADS", 3)
    with quantd.connect(_shared.address, local_socket=_shared.link) as _shared.client:
        yield _shared
    eventually(lambda: mapped(_shared) == 0)


def put(daemon, rng, name=None, n=N):
    return daemon.remote.quantize_and_put(normal(rng, n, K), "w4a16", name)[0]


def mapped(daemon):
    return daemon.metric("quantd_segment_bytes")


def transfers(daemon):
    return sum(
        daemon.metric("quantd_calls_total", rpc=rpc) for rpc in ("WriteBuffer", "ReadBuffer")
    )


def is_view(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


class RawPool:
    """A caller who speaks the protocol of wire/packets.h itself."""

    def __init__(self, daemon, token=""):
        self.token = token
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(str(daemon.link))
        self.id = self.ask("quantd-pool-1")[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def ask(self, request):
        self.socket.send(f"{request} {self.token}".encode())
        answer, descriptors, _, _ = socket.recv_fds(self.socket, 4096, 1)
        return answer[0], answer[1:].decode(), descriptors

    def issue(self, size):
        _, number, (descriptor,) = self.ask(f"quantd-issue-1 {size}")
        with os.fdopen(descriptor, "r+b") as file:
            with pytest.raises(PermissionError):
                file.truncate(0)
            return f"{self.id}.{number}", np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def test_every_call_gives_the_bits_of_a_remote_one_without_a_transfer(local, rng, on_gpu):
    w, x = normal(rng, 4100 + 60, 2048), normal(rng, 40, 2048)

    def everything(client):
        q = client.quantize(w, "w4a16", symmetric=False)
        packed = client.pack(q, "awq")
        weight = client.put(q)
        matrices = [q, client.unpack(packed, "awq"), client.fetch(weight)]
        arrays = [client.dequantize(q), client.gemm(x, weight), client.gemm(x[:3], q)]
        arrays += [*packed.values(), *client.gemm(x, weight, top_k=1000)]
        client.delete(weight)
        return matrices, arrays

    expected = everything(local.remote)
    before = transfers(local)
    for _ in range(2):
        matrices, arrays = everything(local.client)
        for actual, wanted in zip(matrices, expected[0], strict=True):
            assert_same_matrix(actual, wanted)
            assert is_view(actual.codes)
        for actual, wanted in zip(arrays, expected[1], strict=True):
            assert_identical(actual, wanted)
    assert transfers(local) == before
    assert local.metric("quantd_segment_pinned_bytes") == (mapped(local) if on_gpu else 0)


def test_matrices_of_several_bands_come_back_whole(local, rng):
    w = normal(rng, 3 * 4096 + 256, 4096)
    expected = local.remote.quantize(w, "w4a16")
    for same in (w, np.asfortranarray(w), w.astype(">f2")):
        assert_same_matrix(local.client.quantize(same, "w4a16"), expected)
    assert_identical(local.client.dequantize(expected), local.remote.dequantize(expected))


@pytest.mark.parametrize("rows", [1, 3, 4, 16, 100, 700, 5000])
def test_a_repeated_gemm_follows_its_input_and_takes_no_more_memory(local, rng, rows):
    def check():
        x = normal(rng, rows, K)
        assert_identical(local.client.gemm(x, local.weight), local.remote.gemm(x, local.weight))
        assert local.client.last_run.weight_ids == (local.weight.id,)

    for _ in range(3):
        check()
    issued = local.metric("quantd_calls_total", rpc="LocalSegment")
    for _ in range(6):
        check()
    assert local.metric("quantd_calls_total", rpc="LocalSegment") == issued


def test_repeats_are_told_apart_by_their_options_and_follow_a_name(local, rng):
    x, client = normal(rng, 2, 20, K)[:, ::2], local.client
    for n in (N, N, 64, 4 * N):
        weight = put(local, rng, "changing", n)
        for options in 3 * [{}, {"out_dtype": "float32"}, {"out_scale": 2}, {"out_scale": 3}]:
            expected = local.remote.gemm(x, weight, **options)
            assert_identical(client.gemm(x, "changing", **options), expected)
        for k in 3 * [1, 60, 1000]:
            expected = local.remote.gemm(x, weight, top_k=k)
            for actual, wanted in zip(client.gemm(x, "changing", top_k=k), expected, strict=True):
                assert_identical(actual, wanted)
    client.delete("changing")
    with fails("NOT_FOUND"):
        client.gemm(x, "changing", top_k=1000)
    assert local.metric("quantd_buffers") == 0


def test_a_repeated_search_follows_its_mask(local, rng):
    x = normal(rng, 3, K)
    for shape in 4 * [(N,), (3, N)]:
        allowed = rng.random(shape) < 0.1
        mask = np.packbits(allowed, axis=-1, bitorder="little")
        _, indices = local.client.gemm(x, local.weight, top_k=20, mask=mask)
        assert_identical(indices, local.remote.gemm(x, local.weight, top_k=20, mask=allowed)[1])


def test_a_result_keeps_its_segment_for_as_long_as_any_view_of_it_lives(local, rng):
    xs = normal(rng, 6, 100, K)
    corners = [local.client.gemm(x, local.weight)[-2:, ::7].T for x in xs]
    assert all(map(is_view, corners))
    for x, corner in zip(xs, corners, strict=True):
        assert_identical(corner, local.remote.gemm(x, local.weight)[-2:, ::7].T)


def test_past_the_cap_results_are_copied(local, rng, monkeypatch):
    monkeypatch.setattr(_segments, "MOST_HELD_SEGMENTS", 2)
    for rows in (100, 2000):
        xs = normal(rng, 8, rows, K)
        ys = [local.client.gemm(x, local.weight) for x in xs]
        assert [is_view(y) for y in ys] == [True, True] + [False] * 6
        for x, y in zip(xs, ys, strict=True):
            assert_identical(y, local.remote.gemm(x, local.weight))
        del ys, y
    assert mapped(local) <= 32 << 20


@pytest.mark.parametrize("end", ["lease", "close", "death"])
def test_a_result_stays_valid_and_writable(tmp_path, rng, end):
    with serving(tmp_path, "--buffer-lease", "0.5" if end == "lease" else "300") as daemon:
        weight, x = put(daemon, rng), normal(rng, 100, K)
        y, expected = daemon.client.gemm(x, weight), daemon.remote.gemm(x, weight)
        assert is_view(y)
        if end == "death":
            daemon.process.kill()
            daemon.exit_status = daemon.process.wait()
        elif end == "close":
            daemon.client.close()
        if end != "death":
            eventually(lambda: mapped(daemon) == 0)
        if end == "lease":
            assert is_view(daemon.client.gemm(x * 2, weight))
            assert daemon.metric("quantd_calls_total", status="ABORTED") == 0
        assert_identical(y, expected)
        y += 1
        assert_identical(y, expected + 1)


def test_a_result_that_a_forked_child_has_is_not_overwritten(local):
    program = """if True:
        import os, sys, numpy as np, quantd
        client = quantd.connect(sys.argv[1], local_socket=sys.argv[2])
        x = np.ones((100, int(sys.argv[4])), "float16")
        y = client.gemm(x, sys.argv[3])
        expected = y.tobytes()
        assert y.any() and not y.flags.owndata
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            os._exit(int(y.tobytes() != expected))
        del y
        for _ in range(3):
            client.gemm(x * 2, sys.argv[3])
        os.write(writer, b"!")
        assert os.waitpid(child, 0)[1] == 0
        client.close()
    """
    command = [sys.executable, "-c", program, local.address, local.link, local.weight.id, str(K)]
    # gRPC's own handlers may abort the child.
    subprocess.check_call(command, timeout=60, env=os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"})


def test_out_and_empty_need_no_further_segment(local, rng):
    client, weight = local.client, local.weight
    x, out = client.empty((2, 300, K)), client.empty((2, 300, N), "float16")
    assert is_view(x)
    x[...], out[0], before = normal(rng, 2, 300, K), 7, mapped(local)
    expected = local.remote.gemm(x[1], weight)
    for _ in range(6):
        (part := out[1])[...] = 0
        assert client.gemm(x[1], weight, out=part) is part
        assert_identical(part, expected)
    assert (out[0] == 7).all()
    assert mapped(local) == before


def test_out_may_be_any_array_of_the_results_form(local, rng):
    x, weight = normal(rng, 300, K), local.weight
    expected = local.remote.gemm(x, weight)
    for client in (local.client, local.remote):
        for out in (np.empty_like(expected), np.empty((N, 300), "float16").T):
            assert client.gemm(x, weight, out=out) is out
            assert_identical(out, expected)
        both = client.empty((300, N))
        (overlapping := both.reshape(-1)[: x.size].reshape(x.shape))[...] = x
        assert_identical(client.chain(overlapping, [weight], out=both), expected)
        whole = client.dequantize(weight, out=client.empty((N, K)))
        assert_identical(whole, local.remote.dequantize(weight))
        with refused("out", "float32[300, 2048]", "float16[300, 2048]"):
            client.gemm(x, weight, out=np.empty((300, N), "float32"))
        with refused("out", "writable"):
            client.gemm(x, weight, out=np.broadcast_to(x[0, 0], (300, N)))
        with refused("out", "top_k"):
            client.gemm(x, weight, out=expected, top_k=3)
        with refused("shape"):
            client.empty((-1, 3))


def test_threads_and_tasks_get_their_own_results(local, rng):
    xs = [normal(rng, rows, K) for rows in 8 * [1, 5, 20, 32]]
    expected = [local.remote.gemm(x, local.weight) for x in xs]

    async def by_tasks():
        async with quantd.aio.connect(local.address, local_socket=local.link) as client:
            return await asyncio.gather(*(client.gemm(x, local.weight) for x in xs))

    with ThreadPoolExecutor(8) as threads:
        by_threads = list(threads.map(lambda x: local.client.gemm(x, local.weight), xs))
    for results in (by_threads, asyncio.run(by_tasks())):
        for actual, wanted in zip(results, expected, strict=True):
            assert_identical(actual, wanted)


def test_a_call_that_timed_out_cannot_write_into_a_later_result(tmp_path, rng):
    with serving(tmp_path, kind=Puppet) as daemon:
        weight, x = put(daemon, rng), normal(rng, 100, K)
        daemon.client.gemm(x, weight)
        with daemon.held():
            with fails("DEADLINE_EXCEEDED"):
                daemon.client.gemm(x, weight, timeout=0.2)
            (mine := daemon.client.empty((100, N)))[...] = 5
        eventually(lambda: daemon.metric("quantd_running_calls") == 0)
        assert (mine == 5).all()


def test_the_out_of_a_call_that_timed_out_does_not_become_another_array(tmp_path, rng):
    with serving(tmp_path, kind=Puppet) as daemon:
        weight, x = put(daemon, rng), normal(rng, 100, K)
        with daemon.held():
            with fails("DEADLINE_EXCEEDED"):
                daemon.client.gemm(x, weight, out=daemon.client.empty((100, N)), timeout=0.2)
            gc.collect()
            mine = [daemon.client.empty((100, N)) for _ in range(3)]
            for array in mine:
                array[...] = 5
        eventually(lambda: daemon.metric("quantd_running_calls") == 0)
        assert all((array == 5).all() for array in mine)


@pytest.mark.parametrize("limit", ["0", "2MiB"])
def test_without_room_for_segments_buffers_do_the_work(tmp_path, rng, limit):
    with serving(tmp_path, "--max-segment-bytes", limit) as daemon:
        weight, x = put(daemon, rng), normal(rng, 8000, K)
        for rows in 2 * [8000, 100]:
            expected = daemon.remote.gemm(x[:rows], weight)
            assert_identical(daemon.client.gemm(x[:rows], weight), expected)
        assert mapped(daemon) <= (2 << 20 if limit != "0" else 0)


def test_segments_count_against_a_tenants_limit_and_give_way_to_its_buffers(tmp_path, rng):
    (tmp_path / "tokens").write_text(f"read-write {A} name=a max-buffer-bytes=8MiB\n")
    with serving(tmp_path, "--token-file", tmp_path / "tokens", token=A) as daemon:
        weight, xs = put(daemon, rng), normal(rng, 6, 1000, K)
        expected = [daemon.remote.gemm(x, weight) for x in xs]
        ys = []
        for x in xs:
            ys.append(daemon.client.gemm(x, weight))
            assert mapped(daemon) == daemon.metric("quantd_caller_buffer_bytes") <= 8 << 20
        assert is_view(ys[0])
        for actual, wanted in zip(ys, expected, strict=True):
            assert_identical(actual, wanted)
        with fails("RESOURCE_EXHAUSTED", "max-buffer-bytes"):
            daemon.client.gemm(xs, weight)


def test_a_segment_is_of_no_use_to_another_caller(tmp_path):
    (tmp_path / "tokens").write_text(f"read-write {A} name=a\nread-write {B} name=b\n")
    with (
        serving(tmp_path, "--token-file", tmp_path / "tokens", token=A) as daemon,
        RawPool(daemon, A) as mine,
        RawPool(daemon, A) as other,
    ):
        segment, data = mine.issue(8)
        data[:8] = np.float32([10, 1]).view(np.uint8)
        request = service_pb2.GemmRequest(
            x=raw.in_buffer(segment, [1, 2]), quantized=raw.small_matrix()
        )
        assert daemon.stub.Gemm(request, metadata=[("authorization", f"Bearer {A}")]).y.data
        with rpc_fails("ABORTED"):
            daemon.stub.Gemm(request, metadata=[("authorization", f"Bearer {B}")])
        assert other.ask("quantd-fetch-1 1")[::2] == (3, [])
        assert mine.ask("quantd-fetch-1 1")[::2] == (3, [])


def test_bad_requests_are_refused_and_leak_nothing(local):
    with RawPool(local) as pool:
        segment, data = pool.issue(1)
        for request, code in {
            "quantd-issue-1 -1": 3,
            "quantd-issue-1": 3,
            f"quantd-issue-1 {1 << 63}": 3,
            f"quantd-issue-1 {1 << 50}": 8,
            "quantd-fetch-1 9": 3,
        }.items():
            assert pool.ask(request)[::2] == (code, [])
        with rpc_fails("INVALID_ARGUMENT", "x.buffer.offset", "end of the segment"):
            raw.gemm(local.stub, x=raw.in_buffer(segment, [1, 2], data.size - 4))
        with rpc_fails("ABORTED"):
            raw.gemm(local.stub, x=raw.in_buffer(segment + "0", [1, 2]))
        request = service_pb2.DequantizeRequest(weight={"id": local.weight.id})
        for offer, code in {
            f"{pool.id} one": "INVALID_ARGUMENT",
            f"{pool.id} 1:{data.size}:1": "INVALID_ARGUMENT",
            f"{pool.id} 1:1:{(1 << 64) - 1}": "INVALID_ARGUMENT",
            f"{pool.id} 7": "ABORTED",
            "nobody": "ABORTED",
        }.items():
            with rpc_fails(code):
                local.stub.Dequantize(request, metadata=[("quantd-segments", offer)])
        assert mapped(local) == data.size


def test_a_scribbling_caller_spoils_only_its_own_results(local, rng):
    client, x, stop = local.client, normal(rng, 4, 8192), threading.Event()
    g_idx = rng.permutation(8192).astype(np.int32) // 128
    ordered = local.remote.quantize(normal(rng, 64, 8192), "w4a16", g_idx=g_idx)
    fp8 = local.remote.quantize(normal(rng, 64, 8192), "fp8")
    w = client.empty((128, 8192))
    originals = [ordered.g_idx, fp8.codes, normal(rng, 128, 8192)]
    ordered.g_idx, fp8.codes = (
        client.empty(8192, "int32"),
        client.empty((64, 8192), fp8.codes.dtype),
    )

    def scribble():
        while not stop.is_set():
            for target, original in zip((ordered.g_idx, fp8.codes, w), originals, strict=True):
                target.view(np.uint8).reshape(-1)[-64:] = 0x7F  # NaN, or an index far too large.
                time.sleep(0)
                target[...] = original
            time.sleep(0.001)

    calls = [
        lambda: client.gemm(x, ordered),
        lambda: client.pack(ordered, "gptq"),
        lambda: client.put(ordered),
        lambda: client.put(fp8),
        lambda: client.quantize(w, "w8a8", sparsity="block", prune_share=0.5),
        lambda: client.quantize_and_put(w, "w4a16", method="mse")[0],
    ]
    results = []
    with ThreadPoolExecutor(1) as thread:
        scribbling = thread.submit(scribble)
        try:
            for call in 15 * calls:
                try:
                    results.append(call())
                except quantd.Error as error:
                    results.append(error)
        finally:
            stop.set()
        scribbling.result()
    assert {r.code.name for r in results if isinstance(r, quantd.Error)} <= {"INVALID_ARGUMENT"}
    weights = [r for r in results if isinstance(r, quantd.Weight)]
    assert weights
    for weight in weights:
        assert np.isfinite(local.remote.gemm(x, local.remote.fetch(weight))).all()
        client.delete(weight)


@pytest.mark.parametrize("method", ["rtn", "mse"])
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "w4a8", "fp8", "mxfp4", "w16a16"])
def test_a_source_that_is_not_finite_is_refused_wherever_it_is_noticed(local, rng, scheme, method):
    for bad in (np.nan, -np.inf):
        (w := normal(rng, 64, 1024))[37, 555] = bad
        with refused("[37, 555]", "finite"):
            local.client.quantize(w, scheme, method=method)


def test_the_segments_of_a_caller_who_dies_are_freed(local):
    program = (
        "import quantd, sys; c = quantd.connect(sys.argv[1], local_socket=sys.argv[2])\n"
        "w = c.dequantize(sys.argv[3]); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, local.address, local.link, local.weight.id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        assert mapped(local) >= 2 * N * K
        caller.kill()
    eventually(lambda: mapped(local) == local.metric("quantd_buffer_bytes") == 0)


def test_a_private_daemon_shares_memory_too(rng):
    with quantd.local() as client:
        assert is_view(client.quantize(normal(rng, 1024, 1024), "w4a16").codes)
