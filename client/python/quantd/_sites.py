"""Where the linear layers of a torch model are, and what each is multiplied by."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Feed(NamedTuple):
    """The input of a parameter, or of one expert's part of it."""

    parameter: str
    expert: int | None = None

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def kind(self) -> str:
        """The same for one projection of all the experts of a layer."""
        return re.sub(r"(?<=experts\.)(expert_)?\d+", "*", self.parameter)


def expert_in(name: str) -> int | None:
    """The number of the expert in the name of a layer or a tensor."""
    found = re.search(r"experts\.(\d+)\.", name)
    return int(found[1]) if found else None


class Rows(NamedTuple):
    x: Any  # [..., K]
    tokens: Any = None  # For an expert: which of its module's tokens these are, in rising order.


@dataclass(frozen=True)
class Site:
    """A module, and the feeds that follow from its arguments."""

    module: Any
    widths: Mapping[Feed, int]  # K
    rows: Callable[..., Iterator[tuple[Feed, Rows]]]  # Takes the wanted feeds, and its arguments.


def _linear_site(name: str, module: Any, width: int) -> Site:
    feed = Feed(f"{name}.weight")

    def rows(_: Collection[Feed], x: Any, *__: Any, **___: Any) -> Iterator[tuple[Feed, Rows]]:
        yield feed, Rows(x)

    return Site(module, {feed: width}, rows)


def _tokens_of_each(has_token: Any) -> Any:
    """From a mask [experts, tokens]."""
    return has_token.nonzero()[:, 1].contiguous().split(has_token.sum(dim=1).tolist())


def _routed(count: int, hidden_states: Any, *routing: Any, **named: Any) -> Callable[[int], Rows]:
    picks = next(value for value in (*routing, *named.values()) if not value.is_floating_point())
    experts = torch.arange(count, device=picks.device)
    tokens = _tokens_of_each((picks == experts[:, None, None]).any(dim=-1))
    return lambda expert: Rows(hidden_states.index_select(0, tokens[expert]), tokens[expert])


def _repeated(count: int, hidden_states: Any) -> Callable[[int], Rows]:
    """Llama 4 gives every expert all tokens, times a score that is 0 for those of other experts."""
    copies = hidden_states.view(count, -1, hidden_states.shape[-1])
    tokens = _tokens_of_each(copies.any(dim=-1))
    return lambda expert: Rows(copies[expert, tokens[expert]], tokens[expert])


def _experts_site(name: str, module: Any, *, is_llama4: bool) -> Site:
    """transformers keeps all of a layer's experts in two stacks. Each sees its own tokens."""
    has_gate, is_transposed = (True, True) if is_llama4 else (module.has_gate, module.is_transposed)
    up = "gate_up_proj" if has_gate else "up_proj"
    count, width, inner = (module.down_proj.mT if is_transposed else module.down_proj).shape
    ups, downs = ([Feed(f"{name}.{own}", e) for e in range(count)] for own in (up, "down_proj"))

    def hidden(expert: int, x: Any) -> Any:
        weight = getattr(module, up)[expert]
        y = x @ (weight if is_transposed else weight.T)
        if is_llama4:
            return module.act_fn(y[:, :inner]) * y[:, inner:]
        if module.has_bias:
            y += getattr(module, f"{up}_bias")[expert]
        return module._apply_gate(y) if has_gate else module.act_fn(y)

    def rows(wanted: Collection[Feed], *args: Any, **named: Any) -> Iterator[tuple[Feed, Rows]]:
        rows_of = (_repeated if is_llama4 else _routed)(count, *args, **named)
        for expert, (first, second) in enumerate(zip(ups, downs, strict=True)):
            if first in wanted or second in wanted:
                own = rows_of(expert)
                if first in wanted:
                    yield first, own
                if second in wanted:
                    yield second, Rows(hidden(expert, own.x), own.tokens)

    return Site(module, dict.fromkeys(ups, width) | dict.fromkeys(downs, inner), rows)


def find_sites(model: Any) -> dict[Feed, Site]:
    sites = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, torch.nn.Linear):
            sites.append(_linear_site(name, module, module.in_features))
        elif kind == "Conv1D":  # GPT-2's linear layer, which is [K, N].
            sites.append(_linear_site(name, module, module.weight.shape[0]))
        elif kind == "Llama4TextExperts" or {"is_transposed", "down_proj"} <= set(dir(module)):
            sites.append(_experts_site(name, module, is_llama4=kind == "Llama4TextExperts"))
    return {feed: site for site in sites for feed in site.widths}


@contextlib.contextmanager
def watching(
    sites: Mapping[Feed, Site], feeds: Iterable[Feed], see: Callable[[Feed, Rows], None]
) -> Iterator[None]:
    """Shows `see` the rows of these feeds whenever their modules are called."""
    wanted = dict.fromkeys(feeds)
    with contextlib.ExitStack() as hooks:
        for site in {id(sites[feed]): sites[feed] for feed in wanted}.values():

            def hook(_: Any, args: Any, keywords: Any, site: Site = site) -> None:
                for feed, rows in site.rows(wanted, *args, **keywords):
                    see(feed, rows)

            hooks.enter_context(site.module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
