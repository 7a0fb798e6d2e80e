"""Helpers for tests that use the stub and no client."""

import queue

import numpy as np

from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2

CHUNK = 1 << 20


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
