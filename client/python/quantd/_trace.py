"""Finds out how the layers of a block hang together, by running it once."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from quantd._sites import Feed, Rows, Site, watching
from quantd._walk import Call


class Residual(NamedTuple):
    """What a layer's output is added to."""

    module: Any  # The input of this, which is the residual stream,
    beside: Any = None  # and in a block with two branches side by side the output of this layer.


@dataclass
class Trace:
    calls: Counter[Feed] = field(default_factory=Counter)
    """How often each feed was used, in the order of their first uses."""
    leaders: dict[Feed, Feed] = field(default_factory=dict)
    """For each feed, the first that takes the very same tensor."""
    residuals: dict[Feed, Residual] = field(default_factory=dict)
    """For the layers whose outputs are added to the residual stream."""


def _find_residual(
    output: Any, before: list[tuple[Any, Any]], earlier: dict[Any, Any], after: list[Any]
) -> Residual | None:
    """Its sum with `output` is in `after`. `before` are inputs, and `earlier` outputs."""

    def comes(total: Any) -> bool:
        return any(torch.equal(total, later) for later in after if later.dtype == total.dtype)

    streams = [(module, x) for module, x in before if x.shape == output.shape]
    for module, stream in streams:
        if comes(stream + output):
            return Residual(module)
    for (module, stream), (layer, other) in itertools.product(streams, earlier.items()):
        if other.shape != output.shape:
            continue
        if comes(output + other + stream) or comes(stream + other + output):
            return Residual(module, layer)
    return None


def trace(call: Call, sites: Mapping[Feed, Site], feeds: list[Feed]) -> Trace:
    found = Trace()
    firsts: dict[Feed, Any] = {}
    inputs: list[tuple[Any, Any]] = []  # Of all modules, in order.
    outputs: dict[Any, tuple[int, Any]] = {}  # Each with the number of inputs before it.

    def see(feed: Feed, rows: Rows) -> None:
        found.calls[feed] += 1
        if feed.expert is None:
            firsts.setdefault(feed, rows.x)

    def see_input(module: Any, args: Any) -> None:
        if args and torch.is_tensor(args[0]):
            inputs.append((module, args[0].clone()))

    def see_output(module: Any, _: Any, output: Any) -> None:
        outputs[module] = len(inputs), output.clone()

    with watching(sites, feeds, see), contextlib.ExitStack() as hooks:
        for module in call.module.modules():
            hooks.enter_context(module.register_forward_pre_hook(see_input))
        for feed in (feed for feed in feeds if feed.expert is None):
            hooks.enter_context(sites[feed].module.register_forward_hook(see_output))
        result = call.copy().run()

    results = [
        one for one in (result if isinstance(result, tuple) else [result]) if one is not None
    ]
    uses = Counter(module for module, _ in inputs)
    once = {feed: x for feed, x in firsts.items() if found.calls[feed] == 1}
    for feed in feeds:
        found.leaders[feed] = next((one for one, x in once.items() if x is once.get(feed)), feed)
    for feed in once:
        count, output = outputs[sites[feed].module]
        before = [(module, x) for module, x in inputs[:count] if uses[module] == 1]
        after = [*(x for _, x in inputs[count:]), *filter(torch.is_tensor, results)]
        earlier = {m: y for m, (place, y) in outputs.items() if place < count and uses[m] == 1}
        if output.any() and (residual := _find_residual(output, before, earlier, after)):
            found.residuals[feed] = residual
    return found
