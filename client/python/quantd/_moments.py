"""What is summed over the inputs of a layer."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import torch

from quantd._models import CommandError

FLOAT_BYTES = 4
# A Hessian is symmetric, so each strip of its rows is summed only from the diagonal on.
_STRIP_ROWS = 2048
REMEDY_FOR_OVERFLOW = "if the model is whole and finite, try --device cpu, which is in float32"

_T = TypeVar("_T")


def as_rows(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1]).float()


class Moments:
    """The number of rows, their largest magnitude and, if it is wanted, their `x.T @ x`."""

    def __init__(self, width: int, device: Any, *, with_hessian: bool) -> None:
        self.count, self._width = 0, width
        self._peaks = [torch.zeros(1, device=device)]  # The largest magnitude of each row.
        self._upper = torch.zeros(width, width, device=device) if with_hessian else None

    def add(self, rows: Any, weighted: Any = None) -> None:
        """`weighted` are the rows as they count in the Hessian, if not all alike."""
        if len(rows) == 0:
            return
        self.count += len(rows)
        self._peaks.append(torch.linalg.vector_norm(rows, torch.inf, dim=1))
        if self._upper is not None:
            weighted = rows if weighted is None else weighted
            for first in range(0, rows.shape[1], _STRIP_ROWS):
                rest = weighted[:, first:]
                self._upper[first : first + _STRIP_ROWS, first:].addmm_(
                    rest[:, :_STRIP_ROWS].T, rest
                )

    @cached_property
    def hessian(self) -> Any:
        """None if it is not wanted. No rows may be added after it is read."""
        if self._upper is None:
            return None
        self._upper.triu_()
        for first in range(0, self._width, _STRIP_ROWS):
            strip = slice(first, first + _STRIP_ROWS)
            self._upper[first:, strip].add_(self._upper[strip, first:].triu(1).T)
        return self._upper

    @cached_property
    def largest(self) -> Any:
        """No rows may be added after it is read."""
        return torch.cat(self._peaks).amax(dim=0, keepdim=True)

    @property
    def scarcity(self) -> float:
        """The inputs for each row. The more there are, the more of any fit is chance."""
        return self._width / max(self.count, 1)

    def ridged(self) -> Any:
        """A copy of the Hessian that relies less on how the inputs happened to go together."""
        hessian = self.hessian.clone()
        hessian.diagonal().mul_(1 + self.scarcity)
        return hessian

    @property
    def typical(self) -> Any:
        """The geometric mean of the largest magnitudes of the rows that are not zero."""
        peaks = torch.cat(self._peaks)
        logs = peaks.log().nan_to_num(neginf=0).sum(dim=0, keepdim=True)
        return (logs / peaks.count_nonzero()).exp().nan_to_num()

    def check(self, layer: str) -> None:
        sums = self.largest if self._upper is None else self._upper.diagonal()
        if not torch.cat([self.largest, sums]).isfinite().all():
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
