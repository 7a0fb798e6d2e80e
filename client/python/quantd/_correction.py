"""Moves a layer's weights so that they make up for what the quantized layers before it lost.

Let X be the layer's inputs in the original model, and Z those in the quantized one. Where the
layer's output is added to the residual stream, let D be what the quantized model's stream lacks.
With a ridge R, the target T minimises

    |X W^T + D - Z T^T|^2 + |(T - W) R|^2,

so T = W + (W (X - Z)^T Z + D^T Z) (Z^T Z + R^2)^-1. For any rounded Q in place of T, the first
term is |Z (Q - T)^T|^2, up to a constant and R's pull. So GPTQ on T, with the Hessian of Z, rounds
towards the original model's outputs.
"""

from typing import Any

import torch

from quantd._moments import Moments

# Of the Hessian's diagonal, times the inputs for each row of data; and of its mean.
_RIDGE = 0.5
_DAMPING = 0.01


class Correction(Moments):
    def __init__(self, width: int, device: Any) -> None:
        super().__init__(width, device, with_hessian=True)
        self._drift = torch.zeros(width, width, device=device)
        self._gap: Any = None

    def add_pair(self, original: Any, rows: Any, streams: tuple[Any, Any, Any] | None) -> None:
        """`streams` are the original's residual before and after the layer, and ours before it."""
        drift, weighted = original - rows, rows
        if streams is not None:
            before, after, ours = streams
            # A norm comes next, so an error counts by its size beside the token's stream.
            weights = after.square().mean(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()
            drift, weighted = drift * weights, rows * weights
            gap = ((before - ours) * weights).T @ weighted
            self._gap = gap if self._gap is None else self._gap.add_(gap)
        self.add(rows, weighted)
        self._drift.addmm_(drift.T, weighted)

    def targets(self, matrices: list[Any]) -> list[Any]:
        assert self.hessian is not None
        diagonal = self.hessian.diagonal()
        if not diagonal.any():
            return matrices
        # The fewer rows there are for each input, the more of a fit is chance.
        share = _RIDGE * len(diagonal) / self.count
        damped = self.hessian.clone()
        damped.diagonal().add_(share * diagonal + _DAMPING * diagonal.mean())
        factor = torch.linalg.cholesky(damped)
        pulls = (w @ self._drift + (0 if self._gap is None else self._gap) for w in matrices)
        return [
            w + torch.cholesky_solve(pull.T, factor).T
            for w, pull in zip(matrices, pulls, strict=True)
        ]
