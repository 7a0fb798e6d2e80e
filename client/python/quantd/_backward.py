"""Runs a model forward and backward, for the gradients of labels drawn from its own predictions.

Each block is loaded once on the way forward, and again on the way back.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from quantd._shards import ShardedModel
from quantd._walk import Call, Walk

_MOST_TOKENS = 8192
_LOGIT_ROWS = 256


@contextlib.contextmanager
def repeatable_gradients() -> Iterator[None]:
    """On a GPU, those of attention are otherwise summed in any order."""
    torch.use_deterministic_algorithms(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def batch_for_backward(windows: list[list[int]]) -> list[list[int]]:
    count = min(max(_MOST_TOKENS // len(windows[0]), 1), len(windows))
    return [windows[i * len(windows) // count] for i in range(count)]


def _gradient_over(logits: Any) -> Any:
    """Of the labels' negative log-likelihood, in the logits' memory. None if one is not finite."""
    gradient = logits.detach().contiguous()
    generator = torch.Generator(logits.device).manual_seed(0)
    for rows in gradient.flatten(0, -2).split(_LOGIT_ROWS):
        p = rows.float().softmax(dim=-1)
        if not p.isfinite().all():
            return None
        p[range(len(p)), torch.multinomial(p, 1, generator=generator)[:, 0]] -= 1
        rows.copy_(p)
    return gradient


class _Streamer:
    """Has one block in memory at a time, and keeps only its inputs for the way back."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded = sharded
        self._loaded: list[str] = []

    def drop(self) -> None:
        self._sharded.drop(self._loaded)

    def call(self, block: str, forward: Any, *args: Any, **keywords: Any) -> Any:
        names = self._sharded.names_in(block)
        if not names:  # Such as one that encodes positions, whose output has no gradient.
            return forward(*args, **keywords)
        given = dict(enumerate(args)) | keywords
        floats = [k for k, v in given.items() if torch.is_tensor(v) and v.is_floating_point()]
        if floats and not given[floats[0]].requires_grad:  # The hidden states of the first block.
            states = given[floats[0]]
            given |= {k: v.detach().requires_grad_() for k, v in given.items() if v is states}
        places = [place for place in floats if given[place].requires_grad]
        structure = None

        def run(*tensors: Any) -> tuple[Any, ...]:
            """A checkpoint sees only a flat tuple, and forbids changing a view in it."""
            nonlocal structure
            self.drop()
            self._loaded = names
            self._sharded.use(self._sharded.read(names))
            values = given | dict(zip(places, tensors, strict=True))
            named = {name: values[name] for name in keywords}
            call = Call(block, forward, tuple(values[i] for i in range(len(args))), named)
            if torch.is_grad_enabled():
                return tuple(tree_flatten(call.copy().run())[0])
            outputs, structure = tree_flatten(call.run())
            return tuple(one.data if torch.is_tensor(one) else one for one in outputs)

        outputs = checkpoint(run, *(given[place] for place in places), use_reentrant=True)
        return tree_unflatten(outputs, structure)


def run_backward(
    sharded: ShardedModel, walk: Walk, batch: list[list[int]], *, repeatably: bool = False
) -> bool:
    """The caller's hooks take the gradients. False if the model's outputs are not finite."""
    streamer = _Streamer(sharded)
    with contextlib.ExitStack() as stack:
        stack.callback(streamer.drop)
        stack.enter_context(torch.enable_grad())
        for block in walk.names:
            module = sharded.model.get_submodule(block)
            stack.callback(setattr, module, "forward", module.forward)
            module.forward = partial(streamer.call, block, module.forward)
        logits = walk.forward(batch)["logits"]
        if (gradient := _gradient_over(logits)) is None:
            return False
        if repeatably:
            stack.enter_context(repeatable_gradients())
        logits.backward(gradient)
    return True
