"""Prints the median seconds of a bare upload to one address, and of Quantize at another."""

import statistics
import sys
import time
from collections.abc import Iterator

import grpc
import numpy as np

import quantd
from quantd.v1 import service_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub

ROUNDS, CONNECTIONS, CHUNK_BYTES = 5, 4, 1 << 20


def main(n: str, k: str, echo: str, daemon: str) -> None:
    rows = np.random.default_rng(0).normal(size=(64, int(k))).astype(np.float16)
    w = np.resize(rows, (int(n), int(k)))
    data = w.reshape(-1).view(np.uint8)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    stubs = [QuantServiceStub(grpc.insecure_channel(echo, options)) for _ in range(CONNECTIONS)]

    def chunks(part: int) -> Iterator[service_pb2.WriteBufferRequest]:
        for at in range(part * CHUNK_BYTES, data.size, CONNECTIONS * CHUNK_BYTES):
            yield service_pb2.WriteBufferRequest(data=data[at : at + CHUNK_BYTES].tobytes())

    bare, whole = [], []
    with quantd.connect(daemon) as client:
        expected = client.quantize(rows, "w4a16").codes
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for write in [stub.WriteBuffer.future(chunks(i)) for i, stub in enumerate(stubs)]:
                write.result()
            middle = time.perf_counter()
            codes = client.quantize(w, "w4a16").codes
            bare.append(middle - start)
            whole.append(time.perf_counter() - middle)
            if not np.array_equal(codes, np.resize(expected, codes.shape)):
                raise SystemExit("the codes are wrong")
    print(statistics.median(bare), statistics.median(whole), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
