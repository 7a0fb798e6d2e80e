"""StreamGemm, the local path, and transfers over several connections."""

import contextlib
import mmap
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import quantd
import raw
from checks import assert_identical, eventually, fails, refused
from daemons import Daemon, Puppet
from quantd import _local_link
from quantd.v1 import service_pb2 as api
from samples import normal

needs_link = pytest.mark.skipif(not _local_link.SUPPORTED, reason="needs x86 Linux")


def code_of(reply):
    return next(code.name for code in grpc.StatusCode if code.value[0] == reply.failure.code)


def test_pipelined_requests_are_answered_by_id_and_a_bad_one_ends_nothing(stub, client):
    weight = raw.create_weight(stub)
    requests = [
        api.StreamGemmRequest(id=i, gemm=raw.on_weight(weight, [[i, 0]] if i % 7 else [[1]]))
        for i in range(300)
    ]
    replies = {reply.id: reply for reply in stub.StreamGemm(iter(requests))}
    for i in range(300):
        if i % 7:
            assert replies[i].gemm.y.floats == [i, 3 * i, 5 * i]
        else:
            assert code_of(replies[i]) == "INVALID_ARGUMENT"
            assert replies[i].failure.request_id


def test_a_request_that_cannot_be_parsed_is_answered_under_its_id(daemon, client):
    good = api.StreamGemmRequest(id=6, gemm=raw.on_weight(raw.create_weight(daemon.stub)))
    call = daemon.channel.stream_stream("/quantd.v1.QuantService/StreamGemm")
    replies = call(iter([b"\x08\x05\xff", good.SerializeToString()]))
    codes = {r.id: code_of(r) for r in map(api.StreamGemmResponse.FromString, replies)}
    assert codes == {5: "INTERNAL", 6: "OK"}


def test_requests_of_one_stream_wait_side_by_side_and_run_as_one(tmp_path):
    with Puppet(tmp_path) as daemon, raw.GemmStream(daemon.stub) as stream:
        # The first is of another weight, or it might take others along as it starts.
        first, request = (raw.on_weight(raw.create_weight(daemon.stub)) for _ in range(2))
        with daemon.held():
            stream.send(first, id=0)
            eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
            for i in range(1, 5):
                stream.send(request, id=i)
            eventually(lambda: daemon.metric("quantd_queue_depth") == 5)
            hasty = stream.call(request, id=5, timeout_seconds=0.01)
            assert (hasty.id, code_of(hasty)) == (5, "DEADLINE_EXCEEDED")
            assert code_of(stream.call(request, timeout_seconds=-1)) == "INVALID_ARGUMENT"
        replies = [next(stream.replies).gemm for _ in range(5)]
        assert all(reply.y.floats == [12, 34, 56] for reply in replies)
        assert sorted(reply.run.batch_calls for reply in replies) == [1, 4, 4, 4, 4]
        assert daemon.metric("quantd_batch_calls_sum") == 17


def test_threads_of_one_client_stream_unasked_and_get_their_own_results(client, daemon):
    weight = client.put(client.quantize([[3]], "w16a16"))
    before = daemon.metric("quantd_calls_total", rpc="StreamGemm", status="OK")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: client.gemm([i], weight).item(), range(200)))
    assert results == [3 * i for i in range(200)]
    assert daemon.metric("quantd_calls_total", rpc="StreamGemm", status="OK") == before + 200


def test_a_client_that_goes_round_many_stored_weights_keeps_few_streams(tmp_path):
    flags = ["--devices", "cpu", "--store", tmp_path]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        for i in range(90):
            assert client.gemm([2], client.put(client.quantize([[i]], "w16a16"))) == 2 * i
        eventually(lambda: daemon.metric("quantd_open_streams") == 80)


def test_a_large_tensor_travels_in_parallel_parts_and_arrives_whole(client, daemon, rng):
    def counts():
        rpcs = ("WriteBuffer", "ReadBuffer")
        return np.array([daemon.metric("quantd_calls_total", rpc=rpc) for rpc in rpcs])

    w, before = normal(rng, 3301, 4099), counts()
    assert_identical(client.quantize(w, "w16a16").codes, w)
    assert (counts() - before).tolist() == [3, 3]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A daemon with a `link`, a `client` that uses it, and a `weight` of [[3]]."""
    link = tmp_path_factory.mktemp("s") / "local"
    with (
        Daemon("--local-socket", link, "--stall-timeout", "2") as daemon,
        quantd.connect(daemon.address, local_socket=link) as client,
    ):
        daemon.client, daemon.link = client, link
        daemon.weight = client.put(client.quantize([[3]], "w16a16"), name="w")
        yield daemon
    assert not link.exists()


@needs_link
@pytest.mark.parametrize("rows", [0, 1, 127, 128, 1000, 1530])
def test_the_local_path_gives_what_grpc_gives_at_sizes_around_the_rings(host, rng, rows):
    weight = host.client.put(host.client.quantize(normal(rng, 1024 + rows // 8, 1024), "w4a16"))
    x, before = normal(rng, rows, 1024), host.metric("quantd_calls_total", rpc="LocalGemm")
    with quantd.connect(host.address) as remote:
        assert_identical(host.client.gemm(x, weight), remote.gemm(x, weight))
    with refused("x.shape"):
        host.client.gemm(x[:, :5], weight)
    assert host.metric("quantd_calls_total", rpc="LocalGemm") == before + 2


@needs_link
def test_a_wrong_local_socket_is_an_error(daemon, tmp_path):
    with fails("UNAVAILABLE", "--local-socket"):
        quantd.connect(daemon.address, local_socket=tmp_path / "absent")


def open_link(host):
    """Returns the socket and the descriptor of its memory."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(60)
    link.connect(str(host.link))
    link.send(b"quantd-local-1 ")
    answer, (memory,), _, _ = socket.recv_fds(link, 100, 1)
    assert answer == b"\0"
    return link, memory


def test_a_links_memory_cannot_be_resized_and_strangers_cannot_connect(host):
    link, memory = open_link(host)
    with link, os.fdopen(memory, "rb"):
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                os.ftruncate(memory, size)
    assert stat.S_IMODE(host.link.stat().st_mode) == 0o660


@pytest.mark.parametrize("scribble", ["everything", "a vast frame", "half a frame", "its replies"])
def test_a_client_that_scribbles_on_its_ring_loses_only_its_own_link(host, rng, scribble):
    link, descriptor = open_link(host)
    with link, os.fdopen(descriptor, "rb"), mmap.mmap(descriptor, 0) as memory:
        if scribble == "everything":
            memory[:] = rng.bytes(len(memory))
        else:
            size = {"a vast frame": 2**32 - 1, "half a frame": 100, "its replies": 0}[scribble]
            memory[4096:4100] = size.to_bytes(4, "little")
            memory[256:264] = (12345).to_bytes(8, "little")  # More replies read than written.
            memory[0:8] = (4).to_bytes(8, "little")
        with contextlib.suppress(ConnectionError):
            link.send(b"!")
            while link.recv(1):
                pass
    assert host.client.gemm([2], host.weight) == 6


@needs_link
def test_a_killed_client_leaves_no_link_behind(host):
    program = (
        "import quantd, sys; c = quantd.connect(sys.argv[1], local_socket=sys.argv[2]); print()\n"
        "while True: c.gemm([[1]] * 100000, 'w'); sys.stdout.flush()"
    )
    assert host.client.gemm([2], host.weight) == 6
    eventually(lambda: host.metric("quantd_open_streams") == 2)  # A link, and a pool of segments.
    command = [sys.executable, "-c", program, host.address, host.link]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        assert host.metric("quantd_open_streams") >= 3
        caller.kill()
    eventually(lambda: host.metric("quantd_open_streams") == 2)
    assert host.client.gemm([2], host.weight) == 6


def test_idle_streams_leave_room_for_other_calls(tmp_path):
    flags = ["--devices", "cpu", "--store", tmp_path, "--max-streams", "16"]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        for i in range(20):
            assert client.gemm([2], client.put(client.quantize([[i]], "w16a16"))) == 2 * i
        assert client.info().has_store


def test_a_forked_child_is_refused_and_the_parent_keeps_its_own_results(host):
    program = """if True:
        import os, sys, quantd
        client = quantd.connect(sys.argv[1], local_socket=sys.argv[2])
        if os.fork() == 0:
            try:
                client.gemm([7], "w")
            except quantd.Error as error:
                print(error.code.name, flush=True)
            client.close()
            os._exit(0)
        os.wait()
        print(client.gemm([2], "w").item())
    """
    command = [sys.executable, "-c", program, host.address, host.link]
    quiet = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    said = subprocess.check_output(command, text=True, timeout=60, env=quiet)
    assert said.split() == ["FAILED_PRECONDITION", "6.0"]
