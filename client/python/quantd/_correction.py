"""Moves a layer's weights so that they make up for what the quantized layers before it lost.

Let X be the layer's inputs in the original model, and Z those in the quantized one. Where the
layer's output is added to the residual stream, let D be what the quantized model's stream lacks.
With a ridge R, the target T minimises

    |X W^T + D - Z T^T|^2 + |(T - W) R|^2,

so T = W + (W (X - Z)^T Z + D^T Z) (Z^T Z + R^2)^-1. For any rounded Q in place of T, that sum is
|Z (Q - T)^T|^2 + |(Q - T) R|^2, up to a constant. So GPTQ on T, with the Hessian Z^T Z + R^2,
rounds towards the original model's outputs.
"""

from typing import Any

import torch

from quantd._moments import Moments

_DAMPING = 0.01  # Of the mean of the Hessian's diagonal, as the daemon's is by default.
# Each layer fits the stream's whole error anew, and what each gets wrong by chance stays in the
# stream. So with few rows a layer goes only part of the way.
_CAUTION = 6


class Correction(Moments):
    """It takes either pairs or streams."""

    def __init__(self, width: int, device: Any) -> None:
        super().__init__(width, device, with_hessian=True)
        self._products: Any = None  # (X - Z)^T Z of pairs; W times that, plus D^T Z, of streams.
        self._has_streams = False

    def add_pair(self, original: Any, rows: Any) -> None:
        self.add(rows)
        self._add_product(original - rows, rows)

    def add_streams(self, original: Any, ours: Any, rows: Any) -> None:
        """Those are the residual streams after the layer, if its weights stayed as they are."""
        # A norm comes next, so an error counts by its size beside the token's stream.
        weights = original.square().mean(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()
        self.add(rows, weighted := rows * weights)
        self._add_product((original - ours) * weights, weighted)
        self._has_streams = True

    def _add_product(self, gaps: Any, rows: Any) -> None:
        if self._products is None:
            self._products = rows.new_zeros(gaps.shape[1], rows.shape[1])
        self._products.addmm_(gaps.T, rows)

    def targets(self, matrices: list[Any]) -> list[Any]:
        if not self.hessian.diagonal().any():
            return matrices
        # Column by column in memory, it is factored in place, and no solver copies it.
        factor = self.ridged().T
        factor.diagonal().add_(_DAMPING * self.hessian.diagonal().mean())
        torch.linalg.cholesky(factor, out=factor)
        weights = torch.cat(matrices)
        pulls = self._products if self._has_streams else weights @ self._products
        share = 1 / (1 + _CAUTION * self.scarcity) if self._has_streams else 1
        pulls = torch.linalg.solve_triangular(factor.T, pulls, upper=True, left=False)
        pulls = torch.linalg.solve_triangular(factor, pulls, upper=False, left=False)
        weights.add_(pulls, alpha=share)
        return list(weights.split([len(w) for w in matrices]))
