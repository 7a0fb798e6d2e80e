"""Helpers for tests that use the stub and no client."""

import contextlib
import functools
import queue
import socket

import grpc
import numpy as np

from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub

CHUNK = 1 << 20


class StubWithToken:
    """A stub whose calls all carry one token."""

    def __init__(self, channel: grpc.Channel, token: str):
        self._stub = QuantServiceStub(channel)
        self._metadata = [("authorization", f"Bearer {token}")]

    def __getattr__(self, name):
        method = getattr(self._stub, name)
        call = functools.partial(method, metadata=self._metadata)
        if hasattr(method, "future"):
            call.future = functools.partial(method.future, metadata=self._metadata)
        return call


def floats(values):
    return {"shape": np.shape(values), "floats": np.ravel(values)}


def in_buffer(buffer_id, shape, offset=0, dtype=tensor_pb2.DATA_TYPE_FLOAT32):
    return {"dtype": dtype, "shape": shape, "buffer": {"id": buffer_id, "offset": offset}}


def small_matrix(**changes):
    """[[1, 2], [3, 4], [5, 6]]."""
    codes = {"dtype": tensor_pb2.DATA_TYPE_FLOAT16, **floats([[1, 2], [3, 4], [5, 6]])}
    return {"scheme": {"name": "w16a16"}, "shape": [3, 2], "codes": codes, **changes}


def gemm(stub, **changes):
    request = {"x": floats([[10, 1]]), "quantized": small_matrix(), **changes}
    return stub.Gemm(api.GemmRequest(**request))


def create_buffer(stub, size):
    return stub.CreateBuffer(api.CreateBufferRequest(size_bytes=size)).id


def write(stub, buffer_id, offset, data):
    chunk = api.WriteBufferRequest(id=buffer_id, offset=offset, data=data)
    return stub.WriteBuffer(iter([chunk])).written_bytes


def chunks(stub, buffer_id, offset=0, size=0):
    return stub.ReadBuffer(api.ReadBufferRequest(id=buffer_id, offset=offset, size_bytes=size))


def read(stub, buffer_id, offset=0, size=0):
    return b"".join(chunk.data for chunk in chunks(stub, buffer_id, offset, size))


def delete_buffer(stub, buffer_id):
    stub.DeleteBuffer(api.DeleteBufferRequest(id=buffer_id))


def create_weight(stub, **options):
    request = api.CreateWeightRequest(blocks=[small_matrix()], options=options)
    return stub.CreateWeight(request).weight


def on_weight(weight, x=((10, 1),)):
    """A request whose y is [12, 34, 56] by default, for a weight from `create_weight`."""
    return api.GemmRequest(x=floats(x), weight={"id": weight.id})


class GemmStream:
    """An open StreamGemm."""

    def __init__(self, stub, **options):
        self.requests = queue.SimpleQueue()
        self.replies = stub.StreamGemm(iter(self.requests.get, None), **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.requests.put(None)
        self.replies.cancel()

    def send(self, gemm, **fields):
        self.requests.put(api.StreamGemmRequest(gemm=gemm, **fields))

    def call(self, gemm, **fields):
        self.send(gemm, **fields)
        return next(self.replies)


def ask(daemon, *requests):
    """Sends packets to the local socket `daemon.link`.

    Returns the status and the text of the answer to each, or None once the daemon hangs up.
    """
    answers = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(60)
        link.connect(str(daemon.link))
        for request in requests:
            answer = attached = None
            with contextlib.suppress(ConnectionError):
                link.send(request.encode())
                answer, attached, _, _ = socket.recv_fds(link, 4096, 1)
            assert not attached
            answers.append((answer[0], answer[1:].decode()) if answer else None)
    return answers
