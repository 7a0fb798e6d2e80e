"""How jobs are timed, checked and printed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Rounding Gaussian weights to 4 bits moves a product by about a tenth.
ROUNDING = 0.15
HEADING = f"{'Job':<58}{'quantd':>11}{'Rival':>11}{'Speed':>8}"
_ROUNDS = 7 if DEVICE == "cuda" else 1
_ROUND_SECONDS = 0.02 if DEVICE == "cuda" else 0
_SETTLING_SECONDS = 0.3


def sized(extent: int) -> int:
    """The same on a GPU, and otherwise a small multiple of 128."""
    return extent if DEVICE == "cuda" else 128 * min(extent // 8192 + 1, 16)


def random(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def once(run: Callable[[], object], count: int = 1) -> float:
    """The seconds until the GPU has finished, for each of `count` runs."""
    (device := torch.get_device_module(DEVICE)).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    device.synchronize()
    return (time.perf_counter() - start) / count


def race(*runs: Callable[[], object]) -> list[float]:
    """The median seconds of each. They take turns, so that heat and neighbours slow all alike."""
    for run in runs:
        once(run, 2)
    counts = [int(_ROUND_SECONDS / once(run)) + 1 for run in runs]
    return _medians(
        [[once(*each) for each in zip(runs, counts, strict=True)] for _ in range(_ROUNDS)]
    )


def race_at_power_limit(*runs: Callable[[], object]) -> list[float]:
    """The same for jobs that make the GPU lower its clock. A turn begins with untimed runs, or it
    would get the clock that the one before it has left.
    """
    counts = [int(_SETTLING_SECONDS / once(run, 2)) + 1 for run in runs]

    def turn(run: Callable[[], object], count: int) -> float:
        once(run, count)
        return once(run, count)

    return _medians([[turn(*each) for each in zip(runs, counts, strict=True)] for _ in range(3)])


def race_from_rest(*runs: Callable[[], object]) -> list[float]:
    """The same for single runs of such jobs, each on a GPU that has been idle."""

    def turn(run: Callable[[], object]) -> float:
        once(run)
        time.sleep(_SETTLING_SECONDS)
        return once(run)

    return _medians([[turn(run) for run in runs] for _ in range(3)])


def _medians(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def row(job: str, ours: float, rival: float) -> str:
    return f"{job:<58}{1e3 * ours:>8.3f} ms {1e3 * rival:>7.3f} ms {rival / ours:>6.2f}x"


def note(job: str, result: str) -> str:
    return f"{job:<58}{result:>11}"


def check_close(job: str, actual: Any, expected: Any, bound: float) -> None:
    """A job with a wrong result has no time."""
    actual, expected = (torch.as_tensor(each, device=DEVICE).float() for each in (actual, expected))
    if not (error := float((actual - expected).norm() / expected.norm())) < bound:
        raise RuntimeError(f"{job}: the result is {error:.1%} off")
