"""What is summed over the inputs of a layer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from quantd._models import CommandError

FLOAT_BYTES = 4
REMEDY_FOR_OVERFLOW = "if the model is whole and finite, try --device cpu, which is in float32"

_T = TypeVar("_T")


def as_rows(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1]).float()


class Moments:
    """The number of rows, their largest magnitude and, if it is wanted, their `x.T @ x`."""

    def __init__(self, width: int, device: Any, *, with_hessian: bool) -> None:
        self.count = 0
        self.largest = torch.zeros(1, device=device)
        self._logs = torch.zeros(2, device=device)  # Their sum, and their number.
        self.hessian = torch.zeros(width, width, device=device) if with_hessian else None

    def add(self, rows: Any, weighted: Any = None) -> None:
        """`weighted` are the rows as they count in the Hessian, if not all alike."""
        if len(rows) == 0:
            return
        self.count += len(rows)
        peaks = torch.linalg.vector_norm(rows, torch.inf, dim=1)
        self.largest = torch.maximum(self.largest, peaks.max())
        self._logs += torch.stack([peaks.log().nan_to_num(neginf=0).sum(), (peaks > 0).sum()])
        if self.hessian is not None:
            weighted = rows if weighted is None else weighted
            self.hessian.addmm_(weighted.T, weighted)

    @property
    def typical(self) -> Any:
        """The geometric mean of the largest magnitudes of the rows that are not zero."""
        return (self._logs[:1] / self._logs[1:]).exp().nan_to_num()

    def check(self, layer: str) -> None:
        sums = self.largest if self.hessian is None else self.hessian.diagonal()
        if not (self.largest.isfinite().all() and sums.isfinite().all()):
            raise CommandError(f"the inputs of {layer} are not finite; {REMEDY_FOR_OVERFLOW}")


def passes(items: Iterable[_T], size_of: Callable[[_T], int], most: float) -> Iterator[list[_T]]:
    """Splits the items into runs whose sums fit in memory together."""
    run: list[_T] = []
    size = 0
    for item in items:
        if run and size + size_of(item) > most:
            yield run
            run, size = [], 0
        run.append(item)
        size += size_of(item)
    yield run
