"""Times the CPU device, through a private daemon, beside NumPy's float32 product.

Run by ./dev bench --cpu. docs/performance.md has the method.
"""

import argparse
import importlib
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import quantd

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/python"))
reference = importlib.import_module("reference")

Matrix = NDArray[Any]

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "w4a16": ("w4a16", {}),
    "w4a16_zeros": ("w4a16", {"symmetric": False}),
    "w4a16_2of4": ("w4a16", {"sparsity": "2:4"}),
    "w4a8": ("w4a8", {}),
    "w4afp8": ("w4afp8", {}),
    "nvfp4": ("nvfp4", {}),
    "nvfp4a16": ("nvfp4a16", {}),
    "mxfp4": ("mxfp4", {}),
    "w8a16": ("w8a16", {}),
    "fp8": ("fp8", {}),
    "w8a8": ("w8a8", {}),
    "w8a8_2of4": ("w8a8", {"sparsity": "2:4"}),
    "w16a16": ("w16a16", {}),
    "w16a16_2of4": ("w16a16", {"sparsity": "2:4"}),
    "w16a16_block": ("w16a16", {"sparsity": "block", "prune_share": 0.5}),
}
# The two sides take turns, since a shared host's speed drifts within seconds.
ROUNDS = 7
# NumPy's threads spin for a while after a product, and must not take the daemon's cores.
SETTLE_SECONDS = 0.15


class Timing(NamedTuple):
    ratio: float
    numpy: float
    call: float


def median_seconds(work: Callable[[], object], seconds: float) -> float:
    samples: list[float] = []
    while not samples or sum(samples) < seconds:
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def gaussian(rows: int, k: int, deviation: float) -> Matrix:
    return np.random.default_rng(rows).standard_normal((rows, k), dtype=np.float32) * deviation


def check_weights(case: str, w: Matrix, q: quantd.Quantized) -> None:
    """Compares some rows with their source, and with the loss that the daemon reported."""
    assert q.loss
    rows = reference.sample(len(w), 256)
    source = w[rows].astype(np.float32)
    error = np.linalg.norm(reference.dequantize(q, rows) - source) / np.linalg.norm(source)
    most = 0.13 if q.sparsity is None else 0.75
    if not abs(error - q.loss.relative_rms_error) <= 0.15 * error or error > most:
        raise SystemExit(f"{case}: the weights are off by {error}, with a loss of {q.loss}")


def multiply(
    client: quantd.Client, x: Matrix, wide: Matrix, weight: quantd.Weight, seconds: float
) -> tuple[Matrix, Timing]:
    """Returns the result that every call gave, and the medians over the rounds."""
    wide_x = x.astype(np.float32)
    results = [client.gemm(x, weight)]
    rounds = []
    for _ in range(ROUNDS):
        call = median_seconds(lambda: results.append(client.gemm(x, weight)), seconds / ROUNDS)
        numpy = median_seconds(lambda: wide_x @ wide.T, seconds / ROUNDS)
        rounds.append(Timing(numpy / call, numpy, call))
        time.sleep(SETTLE_SECONDS)
    if any(y.tobytes() != results[0].tobytes() for y in results):
        raise SystemExit(f"{weight.scheme}: the same call gave other bits")
    return results[0], Timing(*map(statistics.median, zip(*rounds, strict=True)))


def measure(
    client: quantd.Client, case: str, wide: Matrix, inputs: list[Matrix], seconds: float
) -> str:
    """Returns a line of the table."""
    scheme, options = CASES[case]
    w = wide.astype(np.float16)
    kernels = []
    for _ in range(ROUNDS):
        q = client.quantize(w, scheme, **options)
        assert client.last_run
        kernels.append(client.last_run.kernel_seconds)
    rate = w.nbytes / statistics.median(kernels) / len(os.sched_getaffinity(0))
    weight = client.put(q)
    results = [multiply(client, x, wide, weight, seconds) for x in inputs]
    client.delete(weight)

    check_weights(case, w, q)
    line = f"{case:14}{1e-6 * rate:9.0f}"
    for x, (y, timing) in zip(inputs, results, strict=True):
        reference.check_gemm(y, x, q)
        line += f"{timing.ratio:8.2f} ({1e3 * timing.numpy:6.2f}, {1e3 * timing.call:6.2f})"
    return line


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else "an unknown processor"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(CASES), help="schemes to time")
    parser.add_argument("--shape", default="14336x4096", help="the weight, as NxK")
    parser.add_argument("--m", default="1,256", help="numbers of tokens")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    arguments = parser.parse_args()
    cases = arguments.cases.split(",")
    if unknown := set(cases) - set(CASES):
        parser.error(f"--cases holds {sorted(unknown)}; use some of {list(CASES)}")
    n, k = map(int, arguments.shape.split("x"))
    inputs = [gaussian(int(m), k, 1).astype(np.float16) for m in arguments.m.split(",")]
    wide = gaussian(n, k, 0.02)

    with quantd.local("cpu") as client:
        print(f"{processor()}; {client.info().devices[0].model}; {n} x {k}\n")
        print("quantize: MB of float16 a second and core")
        print("products: NumPy's time over the call's (ms of NumPy, and of the call)\n")
        print(f"{'':14}{'quantize':>9}" + "".join(f"{f'M = {len(x)}':>25}" for x in inputs))
        for case in cases:
            print(measure(client, case, wide, inputs, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
