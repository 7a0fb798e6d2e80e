"""Lets the rows of a layer make up for each other's rounding errors.

A model heeds some directions of a layer's outputs far more than others. With G the sum of g g^T
over the gradients g of those outputs, errors E of the weights cost tr(E^T G E H). GPTQ lowers that
within each row, by the Hessian H. Here the rows are settled in parts, and each part is moved by G
to make up for those before it. The daemon rounds each row on its own, so a row that was tried with
its part gets the same codes again with the whole matrix.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from quantd._backward import repeatable_gradients
from quantd._moments import as_rows
from quantd._shards import ShardedModel
from quantd._sites import Feed
from quantd._walk import Call

_PROJECTION = re.compile(r"(q|k|v|qkv|q_b|kv_b)_proj|query|key|value|query_key_value|c_attn|W?qkv")
_TOKENS_FOR_EACH_ROW = 2.5
_RIDGE = 0.25  # Times the rows for each token.
# A head may be idle on the data, and wake on other text or once its rows move. So every row is
# taken to matter at least this much, beside the median one.
_LEAST_LOSS = 0.01
_MOST_WEIGHT = 4  # Of a token, beside the median.
# Rows go together within a head, so each run of rows has some in each part. Those that lose most
# come first.
_RUN = 64
# The daemon factors the Hessian anew for each trial, so a layer with many inputs gets few.
_INPUTS_OF_ALL_TRIALS = 12288
_MOST_TRIALS = 7
_TAPER = 1.4  # Later parts are smaller, since fewer rows are left to make up for them.


def feeds_attention(layer: str) -> bool:
    return bool(_PROJECTION.fullmatch(layer.rpartition(".")[2]))


def has_own_rows(sharded: ShardedModel, feed: Feed) -> bool:
    """Whether the gradients of its module's output belong to the stored rows, in their order."""
    return feed.kind == feed.parameter and sharded.is_as_stored(feed.parameter)


def all_feed_attention(sharded: ShardedModel, feeds: Iterable[Feed]) -> bool:
    """Whether layers that share an input, and so a Hessian, get gradients through attention."""
    return all(feeds_attention(feed.module) and has_own_rows(sharded, feed) for feed in feeds)


class _Reached(BaseException):
    """Stops a block, with the output of a layer."""


def evened(gradients: Any) -> Any:
    """A copy of [tokens, N] gradients in which a few tokens do not outweigh the rest."""
    squares = gradients.square().sum(dim=1, keepdim=True)
    return gradients * (squares + _MOST_WEIGHT * squares.median()).clamp(min=1e-30).rsqrt()


def _gradients(call: Call, layers: list[Any], others: Iterable[Any], seed: int) -> Any:
    """At the outputs of `layers`, of a random sum of those of the first other that they reach."""
    outputs: dict[Any, Any] = {}

    def cut(layer: Any, _: Any, output: Any) -> Any:
        outputs[layer] = output.detach().requires_grad_()
        return outputs[layer].clone()

    def stop(_: Any, __: Any, output: Any) -> None:
        if output.requires_grad:
            raise _Reached(output)

    with contextlib.ExitStack() as hooks, repeatable_gradients():
        for layer in {*layers, *others}:
            hooks.enter_context(layer.register_forward_hook(cut if layer in layers else stop))
        try:
            call.copy().run()
            return None
        except _Reached as reached:
            (end,) = reached.args
        if len(outputs) < len(layers):
            return None
        probe = torch.empty_like(end).normal_(
            generator=torch.Generator(end.device).manual_seed(seed)
        )
        found = torch.autograd.grad(end, [outputs[layer] for layer in layers], probe)
    return torch.cat([as_rows(one) for one in found], dim=1)


def gather(calls: Iterable[Call], layers: list[Any], others: list[Any], rows: int) -> Any:
    """Attention's G with a ridge, from as many calls as it needs. None without gradients."""
    sums: Any = 0
    tokens = 0
    for seed, call in enumerate(calls):
        try:
            gradients = _gradients(call, layers, others, seed)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # An operation has no derivative, or none that can be repeated.
            return None
        if gradients is None or gradients.shape[1] != rows:
            return None
        gradients = evened(gradients)
        sums, tokens = sums + gradients.T @ gradients, tokens + len(gradients)
        if tokens >= _TOKENS_FOR_EACH_ROW * rows:
            break
    return sums + torch.diag(sums.diagonal() * (_RIDGE * rows / tokens) + 1e-20)


def feed_back(
    targets: list[Any], sums: Any, round_rows: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """Returns what to round in place of the targets, whose rows are those of `sums` in turn.

    `round_rows` is given some rows of each target.
    """
    whole, sizes = torch.cat(targets), [len(one) for one in targets]
    powers = whole.square().mean(dim=1)
    losses = sums.diagonal() * powers
    runs = torch.nn.functional.pad(losses, (0, -len(losses) % _RUN), value=torch.inf)
    ranks = runs.view(-1, _RUN).argsort(stable=True).argsort().flatten()[: len(losses)]
    order = ranks.argsort(stable=True)
    ordered = sums[order][:, order]
    least = _LEAST_LOSS * losses.median() / powers[order].clamp(min=1e-20)
    ordered.diagonal().clamp_(min=least)
    factor, failed = torch.linalg.cholesky_ex(ordered)
    if failed or not factor.isfinite().all():
        return targets
    # A scale of all rows may depend on a matrix's largest magnitude. So that stays as it is, and
    # its row is in every trial.
    tops = [one.abs().amax(dim=1) for one in targets]
    peaks = torch.cat([top.max().expand(len(top), 1) for top in tops])
    has_peak = torch.cat([torch.arange(len(t), device=t.device) == t.argmax() for t in tops])
    count = 1 + min(max(_INPUTS_OF_ALL_TRIALS // whole.shape[1], 1), _MOST_TRIALS)
    cuts = [int(_RUN * (number / count) ** _TAPER) for number in range(1, count)]
    parts = (ranks[:, None] >= ranks.new_tensor(cuts)).sum(dim=1)
    starts = [0, *parts.bincount().cumsum(0).tolist()]
    moved, errors = whole.clone(), torch.zeros_like(whole)
    for number in range(len(starts) - 2, 0, -1):
        start, end = starts[number - 1 : number + 1]
        tried = (parts == number) | has_peak
        some = [one[rows] for one, rows in zip(moved.split(sizes), tried.split(sizes), strict=True)]
        errors[tried] = whole[tried] - torch.cat(round_rows(some))
        pulls = factor[end:, start:end].T @ errors[order[end:]]
        moves = torch.linalg.solve_triangular(factor[start:end, start:end].T, pulls, upper=True)
        part = order[start:end]
        own, peak = whole[part], peaks[part]
        moved[part] = torch.where(own.abs() == peak, own, (own + moves).clamp(-peak, peak))
    return list(moved.split(sizes))
