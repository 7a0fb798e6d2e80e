"""Stands in for the stacked weights of a transformers module of experts.

Such a module's eager code takes one expert's matrix at a time and multiplies by it, or gives them
all to `torch.bmm`. Those uses become calls of linear layers, and the gating stays the module's own.
"""

from collections.abc import Sequence
from typing import Any

import grpc
import torch

from quantd._errors import Error
from quantd._torch_linear import QuantizedLinear


class Expert:
    """One expert's matrix, made of layers side by side, such as gate and up.

    With `rows`, it has only those rows of them, in that order.
    """

    def __init__(self, parts: Sequence[QuantizedLinear], rows: Sequence[slice] = ()) -> None:
        self.parts, self._rows = parts, rows

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        ys = [part(x) for part in self.parts]
        y = ys[0] if len(ys) == 1 else torch.cat(ys, -1)
        if self._rows:
            y = torch.cat([y[..., rows] for rows in self._rows], -1)
        return y if bias is None else y + bias

    __rmatmul__ = multiply

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> torch.Tensor:
        name = getattr(function, "__name__", "this function")
        if name not in ("linear", "matmul", "__matmul__") or not isinstance(args[1], Expert):
            raise _unsupported(name)
        return args[1].multiply(args[0], *args[2:], **(keywords or {}))


class ExpertStack:
    """In the place of a parameter of three axes, with its `shape`."""

    ndim = 3
    requires_grad = False

    def __init__(self, experts: Sequence[Expert], example: torch.Tensor) -> None:
        self._experts = experts
        self.shape, self.dtype = example.shape, example.dtype

    def __len__(self) -> int:
        return len(self._experts)

    def __getitem__(self, expert: Any) -> Expert:
        return self._experts[int(expert)]

    def transpose(self, *axes: int) -> "ExpertStack":
        """Swaps the last two axes. Only the shape changes, since a product always takes x first."""
        if sorted(axis % 3 for axis in axes) != [1, 2]:
            raise _unsupported("transpose")
        return ExpertStack(
            self._experts, torch.empty(self.shape, dtype=self.dtype, device="meta").mT
        )

    def release(self) -> None:
        for expert in self._experts:
            for part in expert.parts:
                part._release()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> torch.Tensor:
        if function is not torch.bmm or not isinstance(args[1], ExpertStack):
            raise _unsupported(getattr(function, "__name__", "this function"))
        return torch.stack([args[1][i].multiply(x) for i, x in enumerate(args[0])])


def _unsupported(use: str) -> Error:
    return Error(
        grpc.StatusCode.UNIMPLEMENTED,
        f"the experts' weights live in quantd, and cannot serve {use}; keep the model's "
        'experts_implementation "eager"',
    )
