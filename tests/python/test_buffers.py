"""Buffers, and their misuse."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import raw
from checks import eventually, rpc_fails
from daemons import Daemon
from quantd.v1 import service_pb2 as api
from raw import gemm, in_buffer, read, write


@pytest.fixture
def buffer(stub):
    """4096 bytes. Whatever a test does to it, the daemon must still serve afterwards."""
    buffer_id = raw.create_buffer(stub, 4096)
    yield buffer_id
    raw.delete_buffer(stub, buffer_id)
    assert gemm(stub).y.floats == [12, 34, 56]


def test_parallel_streams_fill_one_buffer_in_any_order(stub, buffer, rng):
    data = rng.bytes(4096)
    with ThreadPoolExecutor(4) as pool:
        offsets = range(3584, -1, -512)
        assert sum(pool.map(lambda i: write(stub, buffer, i, data[i : i + 512]), offsets)) == 4096
    assert read(stub, buffer) == data
    assert read(stub, buffer, 100, 7) == data[100:107]


def test_later_chunks_of_a_stream_need_no_id(stub, buffer):
    first = api.WriteBufferRequest(id=buffer, data=b"ab")
    stub.WriteBuffer(iter([first, api.WriteBufferRequest(offset=2, data=b"cd")]))
    assert read(stub, buffer, size=4) == b"abcd"


def test_a_tensor_may_lie_anywhere_in_a_buffer(stub, buffer):
    write(stub, buffer, 4088, np.float32([10, 1]).tobytes())
    assert gemm(stub, x=in_buffer(buffer, [2], 4088)).y.data == np.float32([12, 34, 56]).tobytes()


@pytest.mark.parametrize("offset", [4090, 4096, 2**63, 2**64 - 8])
def test_a_range_past_the_end_is_refused(stub, buffer, offset):
    write(stub, buffer, 0, bytes(4096))
    with rpc_fails("INVALID_ARGUMENT", str(offset)):
        write(stub, buffer, offset, bytes(16))
    with rpc_fails("INVALID_ARGUMENT"):
        read(stub, buffer, offset, 16)
    with rpc_fails("INVALID_ARGUMENT", "offset"):
        gemm(stub, x=in_buffer(buffer, [2, 2], offset))


def test_a_misaligned_tensor_is_refused(stub, buffer):
    write(stub, buffer, 0, bytes(4096))
    with rpc_fails("INVALID_ARGUMENT", "offset"):
        gemm(stub, x=in_buffer(buffer, [2], 2))


def test_an_unwritten_range_can_be_neither_read_nor_used(stub, buffer):
    write(stub, buffer, 0, bytes(7))
    with rpc_fails("FAILED_PRECONDITION"):
        read(stub, buffer, 0, 8)
    with rpc_fails("FAILED_PRECONDITION"):
        gemm(stub, x=in_buffer(buffer, [2]))


def test_a_deleted_buffer_aborts_naming_the_route_header(stub, buffer):
    raw.delete_buffer(stub, buffer)
    with rpc_fails("ABORTED", "quantd-route"):
        write(stub, buffer, 0, b"a")
    with rpc_fails("ABORTED", "quantd-route"):
        read(stub, buffer)
    with rpc_fails("ABORTED", "quantd-route"):
        gemm(stub, x=in_buffer(buffer, [2]))


def test_calls_that_race_a_delete_are_right_or_aborted(stub, buffer):
    write(stub, buffer, 0, np.ones(1024, np.float32).tobytes())
    request = api.GemmRequest(x=in_buffer(buffer, [512, 2]), quantized=raw.small_matrix())
    calls = [stub.Gemm.future(request) for _ in range(50)]
    raw.delete_buffer(stub, buffer)
    for call in calls:
        if call.code() != grpc.StatusCode.ABORTED:
            assert call.result().y.data == np.float32([3, 7, 11]).tobytes() * 512


def test_a_buffer_past_the_limit_is_refused(stub, client):
    for size in (client.info().limits.max_buffer_bytes + 1, 2**64 - 1):
        with rpc_fails("RESOURCE_EXHAUSTED", "--max-buffer-bytes"):
            raw.create_buffer(stub, size)


def test_an_abandoned_buffer_goes_when_its_lease_ends():
    with Daemon("--devices", "cpu", "--buffer-lease", "0.05") as daemon:
        buffer_id = raw.create_buffer(daemon.stub, 4096)
        eventually(lambda: daemon.metric("quantd_buffer_bytes") == 0)
        with rpc_fails("ABORTED"):
            write(daemon.stub, buffer_id, 0, b"a")
