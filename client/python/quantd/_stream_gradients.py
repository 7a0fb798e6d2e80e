"""Finds which directions of the residual stream the model's predictions heed, after each layer.

That is the G of _row_feedback.py for the layers that write to the stream. It takes a pass backward
through the whole model, so each G is kept as a diagonal and a part of low rank.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantd._backward import batch_for_backward, run_backward
from quantd._models import first_line
from quantd._moments import as_rows
from quantd._row_feedback import evened
from quantd._shards import ShardedModel
from quantd._walk import Walk, say

_RANK = 256
_POWER_STEPS = 3
_LEAST_EIGENVALUE = 0.01  # Of correlations, whose mean is 1.
_RIDGE = 3  # Times the rows for each token.


@dataclass(frozen=True)
class Sketch:
    """A G, in the host's memory."""

    norms: Any  # [N]: the roots of its diagonal.
    factor: Any  # [rank, N]: times itself, it gives the correlations off the diagonal.
    tokens: int

    @staticmethod
    def of(gradients: Any) -> "Sketch":
        """By Nystrom's method, on a basis from power iteration."""
        rows = evened(as_rows(gradients))
        norms = torch.linalg.vector_norm(rows, dim=0).clamp(min=1e-10)
        rows /= norms
        image = rows[:: max(len(rows) // _RANK, 1)][:_RANK].T
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(image).Q
            projected = rows @ basis
            image = rows.T @ projected
        core = projected.T @ projected
        core.diagonal().add_(_LEAST_EIGENVALUE)
        root, failed = torch.linalg.cholesky_ex(core)
        factor = torch.linalg.solve_triangular(root, image.T, upper=False) * (failed == 0)
        return Sketch(norms.cpu(), factor.bfloat16().cpu(), len(rows))

    def expand(self, device: Any) -> Any:
        """With a ridge."""
        norms, factor = self.norms.to(device), self.factor.to(device).float()
        sums = (factor.T @ factor).fill_diagonal_(1 + _RIDGE * len(norms) / self.tokens)
        return sums.mul_(norms).mul_(norms[:, None])


def gather(
    sharded: ShardedModel, walk: Walk, layers: list[Any], windows: list[list[int]]
) -> dict[Any, Sketch]:
    """By layer, for those that get gradients."""
    sketches: dict[Any, Sketch] = {}

    def keep(layer: Any, gradients: Any) -> None:
        sketches[layer] = Sketch.of(gradients)

    def watch(layer: Any, _: Any, output: Any) -> None:
        if output.requires_grad:
            output.register_hook(partial(keep, layer))

    if not layers or walk.head is None:
        return {}
    say("measuring which outputs matter most")
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        try:
            run_backward(sharded, walk, batch_for_backward(windows), repeatably=True)
        except Exception as error:  # If it cannot run forward either, the walk will say so.
            say(f"going on without that, at some loss of accuracy: {first_line(error)}")
    torch.cuda.empty_cache()
    return sketches
