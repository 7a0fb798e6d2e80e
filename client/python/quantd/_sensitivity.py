"""Estimates what rounding each layer would add to a model's KL divergence, for --bits.

With labels drawn from the model's own predictions, half the mean square of the change in their
log-likelihood is that divergence. The change is the gradient of a layer's output times its error.
"""

import contextlib
import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from quantd._backward import batch_for_backward, run_backward
from quantd._matrices import Matrix
from quantd._models import CommandError
from quantd._moments import as_rows
from quantd._row_feedback import all_feed_attention
from quantd._shards import ShardedModel
from quantd._sites import Feed, find_sites
from quantd._walk import Walk, say

_GROUP_SIZE = 32  # As in client/checkpoint/budget.cc.
_DAMPING = 0.01
_RIDGE = 0.1  # Times the inputs for each token. Few tokens make errors seem easy to make up for.


def _remainders(x: Any, weights: Any) -> Any:
    """For each column, the weighted sum of squares of what the smaller ones cannot make up for."""
    even = x * x.square().mean(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()
    order = even.square().sum(dim=0).argsort()
    even = even[:, order]
    hessian = even.T @ even
    diagonal = hessian.diagonal()
    diagonal += _RIDGE * len(order) / len(x) * diagonal + _DAMPING * diagonal.mean() + 1e-12
    factor = torch.linalg.cholesky(hessian)
    left = torch.linalg.solve_triangular(factor, x[:, order].T, upper=False)
    remainders = torch.empty_like(diagonal)
    remainders[order] = left.square_() @ weights * factor.diagonal().square()
    return remainders


def _variances(weight: Any) -> Any:
    """Of the error of rounding to 4 bits, for each group of [N, K] weights."""
    size = math.gcd(weight.shape[1], _GROUP_SIZE)
    steps = weight.unflatten(1, (-1, size)).abs().amax(dim=-1).float() / 8
    return steps.square() / 12


def _divergence(variances: Any, x: Any, gradient: Any, *, with_row_feedback: bool) -> float:
    """Summed over the tokens."""
    squares = gradient.square()
    if not squares.any():
        return 0.0
    remainders = _remainders(x, squares.sum(dim=1) / squares.sum())
    of_groups = remainders.view(variances.shape[1], -1).sum(dim=1)
    # Attention heeds few directions of its inputs, so rows can make up for most of their errors.
    of_rows = _remainders(gradient, x.new_ones(len(x))) if with_row_feedback else squares.sum(dim=0)
    return float(of_rows @ variances @ of_groups) / 2


def measure(
    sharded: ShardedModel, matrices: list[Matrix], windows: list[list[int]], *, corrects: bool
) -> dict[str, float]:
    """By layer, for 4-bit codes. Experts are left out."""
    sites, users = find_sites(sharded.model), defaultdict(list)
    for matrix in matrices:
        feed = matrix.feed_in(sharded, sites)
        if feed is not None and feed.expert is None and feed.kind == feed.parameter:
            users[feed].append(matrix.layer)
    batch = batch_for_backward(windows)
    sums: dict[Feed, float] = defaultdict(float)
    takers = WeakIdKeyDictionary()  # Of each input.

    def watch(feed: Feed, module: Any, args: Any, output: Any) -> None:
        if not output.requires_grad:
            return
        is_linear = isinstance(module, torch.nn.Linear)
        siblings = takers.setdefault(args[0], [])
        siblings.append(feed)
        variances = _variances(module.weight if is_linear else module.weight.T)

        def add(gradient: Any) -> None:
            # A window's first token draws most attention and would dominate. It is much the same
            # in all windows, so calibration makes up for its error.
            rows = as_rows(gradient).clone()
            rows[:: len(batch[0])] = 0
            feeds_back = corrects and all_feed_attention(sharded, siblings)
            sums[feed] += _divergence(
                variances, as_rows(args[0].detach()), rows, with_row_feedback=feeds_back
            )

        output.register_hook(add)

    say("measuring which layers matter most")
    with Walk(sharded, {feed.module for feed in users}) as walk, contextlib.ExitStack() as hooks:
        if walk.head is None:
            raise CommandError(
                f"--bits is set, but {sharded.folder} predicts no tokens; leave it out"
            )
        for feed in users:
            hooks.enter_context(sites[feed].module.register_forward_hook(partial(watch, feed)))
        if not run_backward(sharded, walk, batch):
            raise CommandError("the model's outputs are not finite; leave --bits out to see why")
    if not math.isfinite(sum(sums.values())):
        raise CommandError("the model's gradients are not finite; try --device cpu, or no --bits")
    tokens = sum(map(len, batch))
    return {layer: sums[f] / len(own) / tokens for f, own in users.items() for layer in own}
