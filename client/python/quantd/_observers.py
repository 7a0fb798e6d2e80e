"""Watches what the linear layers of a torch model are multiplied by."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantd._architectures import Architecture

Inputs = Iterator[tuple[str, Any]]
"""Layers by name, each with some rows of its input."""


@dataclass(frozen=True)
class Site:
    """A module, and the layers whose inputs follow from its arguments."""

    module: Any
    widths: Mapping[str, int]  # K, by the name of the layer.
    inputs: Callable[..., Inputs]


def _linear_site(name: str, module: Any, width: int) -> Site:
    def inputs(x: Any) -> Inputs:
        yield name, x

    return Site(module, {name: width}, inputs)


def _experts_site(name: str, module: Any, architecture: Architecture) -> Site:
    """transformers keeps all of a layer's experts in two stacks. Each sees its own tokens."""
    has_gate, is_transposed = module.has_gate, module.is_transposed
    up = "gate_up_proj" if has_gate else "up_proj"
    up_parts, down_parts = (architecture.parts(f"{name}.{own}") for own in (up, "down_proj"))
    count, width, inner = (module.down_proj.mT if is_transposed else module.down_proj).shape

    def inputs(hidden_states: Any, *routing: Any, **named: Any) -> Inputs:
        picks = next(
            value for value in (*routing, *named.values()) if not value.is_floating_point()
        )
        for expert in range(count):
            x = hidden_states[(picks == expert).any(dim=-1)]
            weight = getattr(module, up)[expert]
            y = x @ (weight if is_transposed else weight.T)
            if module.has_bias:
                y += getattr(module, f"{up}_bias")[expert]
            yield from ((f"{name}.{expert}.{part}", x) for part in up_parts)
            hidden = module._apply_gate(y) if has_gate else module.act_fn(y)
            yield f"{name}.{expert}.{down_parts[0]}", hidden

    projections = dict.fromkeys(up_parts, width) | {down_parts[0]: inner}
    widths = {f"{name}.{e}.{key}": k for e in range(count) for key, k in projections.items()}
    return Site(module, widths, inputs)


def find_sites(model: Any) -> tuple[list[Site], list[str]]:
    """Returns the sites of the layers that quantctl takes, and experts of a form that we lack."""
    architecture, body = Architecture.of(model.config), set(model.base_model.modules())
    sites, unknown = [], []
    for name, module in model.named_modules():
        if module not in body or architecture.role(name) not in (None, "linear", "transposed"):
            continue
        if isinstance(module, torch.nn.Linear):
            sites.append(_linear_site(name, module, module.in_features))
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer, which is [K, N].
            sites.append(_linear_site(name, module, module.weight.shape[0]))
        elif hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
            sites.append(_experts_site(name, module, architecture))
        elif name.endswith("experts") and list(module.parameters(recurse=False)):
            unknown.append(name)
    return sites, unknown


class Observer:
    """Sums `x.T @ x`, and keeps the largest magnitude, for some sites while it is entered."""

    def __init__(self, sites: list[Site], device: Any, *, with_hessians: bool) -> None:
        widths = {name: k for site in sites for name, k in site.widths.items()}
        self.rows = dict.fromkeys(widths, 0)
        self.largest = {name: torch.zeros(1, device=device) for name in widths}
        self.hessians = {
            name: torch.zeros(k, k, device=device) for name, k in widths.items() if with_hessians
        }
        self._sites = sites
        self._hooks: list[Any] = []
        self._last: tuple[Any, Any] = (None, None)  # An input and its product.

    def __enter__(self) -> "Observer":
        for site in self._sites:

            def hook(_: Any, args: Any, keywords: Any, site: Site = site) -> None:
                for name, x in site.inputs(*args, **keywords):
                    self._add(name, x)

            self._hooks.append(site.module.register_forward_pre_hook(hook, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _add(self, name: str, x: Any) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        if len(rows) == 0:
            return
        self.rows[name] += len(rows)
        self.largest[name] = torch.maximum(self.largest[name], rows.abs().max())
        if name not in self.hessians:
            return
        if self._last[0] is not x:  # Neighbours such as q, k and v take the same tensor.
            self._last = x, rows.T @ rows
        self.hessians[name] += self._last[1]
