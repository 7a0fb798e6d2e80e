"""How jobs are timed, checked and printed."""

import statistics
import time
from collections.abc import Callable

import torch

HEADING = f"{'Job':<58}{'quantd':>11}{'Rival':>11}{'Speed':>8}"
_ROUNDS = 7
_ROUND_SECONDS = 0.05


def once(run: Callable[[], object], count: int = 1) -> float:
    """The seconds until the GPU has finished, for each of `count` runs."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def race(*runs: Callable[[], object]) -> list[float]:
    """The median seconds of each. They take turns, so that heat and neighbours slow all alike."""
    for run in runs:
        once(run, 2)
    counts = [int(_ROUND_SECONDS / once(run)) + 1 for run in runs]
    rounds = [[once(*each) for each in zip(runs, counts, strict=True)] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def row(job: str, ours: float, rival: float) -> str:
    return f"{job:<58}{1e3 * ours:>8.3f} ms{1e3 * rival:>8.3f} ms{rival / ours:>7.2f}x"


def note(job: str, result: str) -> str:
    return f"{job:<58}{result:>11}"


def check_close(job: str, actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    """A job with a wrong result has no time."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    if not (error := float((actual - expected).norm() / expected.norm())) < bound:
        raise SystemExit(f"{job}: the result is {error:.1%} off")
