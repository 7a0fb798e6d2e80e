"""A local caller who overwrites all its segments during its calls, until it is killed."""

import contextlib
import sys
import threading
import time

import numpy as np

import quantd


def main(address, local_socket, weight):
    client, rng = quantd.connect(address, local_socket=local_socket), np.random.default_rng()
    n, k = client.get(weight).shape
    w, x, y = client.empty((n, k)), client.empty((64, k)), client.empty((64, n))
    w[...] = x[...] = 1
    q = client.quantize(w, "w4a16", g_idx=rng.permutation(k).astype(np.int32) // 128)
    targets = [w, x, y, q.codes]
    originals = [target.copy() for target in targets]

    def scribble():
        while True:
            for target, original in zip(targets, originals, strict=True):
                target.view(np.uint8)[..., -8:] = rng.integers(256, dtype=np.uint8)
                time.sleep(0.001)
                target[...] = original

    threading.Thread(target=scribble, daemon=True).start()
    print(flush=True)
    while True:
        for call in (
            lambda: client.gemm(x, weight, out=y),
            lambda: client.gemm(x, q),
            lambda: client.quantize(w, "w4a16"),
            lambda: client.unpack(client.pack(q, "gptq"), "gptq"),
            lambda: client.dequantize(q, out=w),
        ):
            with contextlib.suppress(quantd.Error):
                call()


if __name__ == "__main__":
    main(*sys.argv[1:])
