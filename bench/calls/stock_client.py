"""Prints the median seconds of a unary Gemm to each address, from grpcio with its defaults."""

import statistics
import sys
import time

import grpc
import numpy as np

from quantd.v1 import service_pb2, tensor_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub

ROUNDS, CALLS = 10, 200


def main(weight_id: str, k: str, *addresses: str) -> None:
    values = np.random.default_rng(0).normal(size=(1, int(k))).astype(np.float16)
    x = tensor_pb2.Tensor(
        dtype=tensor_pb2.DATA_TYPE_FLOAT16, shape=values.shape, data=values.tobytes()
    )
    request = service_pb2.GemmRequest(x=x, weight=service_pb2.WeightRef(id=weight_id))
    stubs = [QuantServiceStub(grpc.insecure_channel(address)) for address in addresses]
    times: list[list[float]] = [[] for _ in stubs]
    for _ in range(ROUNDS):
        for stub, seconds in zip(stubs, times, strict=True):
            for _ in range(CALLS):
                start = time.perf_counter()
                stub.Gemm(request)
                seconds.append(time.perf_counter() - start)
    print(*map(statistics.median, times), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
