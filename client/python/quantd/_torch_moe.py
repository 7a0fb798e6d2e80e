"""The module that stands in for transformers' modules of stacked experts.

Those that transformers can run by grouped products all have one interface, and say in attributes
how their stacks are arranged. Only the function between the two products is their own.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import gelu, relu, silu

from quantd._api import QuantizeOptions
from quantd._client import Client
from quantd._torch_linear import QuantizedLinear
from quantd._torch_ops import Handle, attached_moe, autocast
from quantd._values import Activation, Loss, Weight

_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
_BAND_BYTES = 1 << 30


def _gated(function: Callable[..., Any]) -> Callable[[torch.Tensor], Any]:
    return lambda y: function(*y.chunk(2, -1))


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], Any]] = {
    "relu": relu,
    "gelu": gelu,
    "silu": silu,
    "squared_relu": lambda y: relu(y) ** 2,
    "gated_silu": _gated(lambda gate, up: silu(gate) * up),
    "gated_gelu": _gated(lambda gate, up: gelu(gate) * up),
    "gated_gelu_tanh": _gated(lambda gate, up: gelu(gate, approximate="tanh") * up),
    "clamped_swiglu": _gated(_clamped_swiglu),
}


def stack_names(module: Any) -> tuple[str, str] | None:
    """The attributes with its up and down projections, if it is such a module."""
    if not all(hasattr(module, name) for name in _ATTRIBUTES) or "forward" in vars(module):
        return None
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    stacks = [module._parameters.get(name) for name in names]
    are_plain = all(type(each) is nn.Parameter and each.ndim == 3 for each in stacks)
    return names if are_plain and not getattr(module, "_is_expert_parallel", False) else None


def _is_interleaved(module: Any) -> bool:
    """Whether gates and up projections take turns, as in gpt-oss."""
    return module.has_gate and not getattr(module, "is_concatenated", True)


class FloatStack:
    """One projection of all of a module's experts, as quantd has it: [E, N, K], gates first."""

    def __init__(self, module: Any, name: str) -> None:
        self.parameter = getattr(module, name)
        self._weights = self.parameter.detach()
        self._weights = self._weights.mT if module.is_transposed else self._weights
        self._bias = getattr(module, f"{name}_bias").detach() if module.has_bias else None
        self._is_interleaved = name != "down_proj" and _is_interleaved(module)
        self.shape = tuple(self._weights.shape)

    def as_linear(self) -> nn.Linear:
        """An expert's shape and type, without memory."""
        _, n, k = self.shape
        return nn.Linear(k, n, self._bias is not None, "meta", self._weights.dtype)

    def put(
        self, client: Client, scheme: str, replicas: int, options: QuantizeOptions
    ) -> tuple[Weight, Loss]:
        """A large one goes in bands of experts, and has the loss of the worst."""
        bias = None if self._bias is None else self._gates_first(self._bias)
        count = max(_BAND_BYTES // max(self._weights[0].nbytes, 1), 1)
        bands = map(self._gates_first, self._weights.split(count))
        if count >= len(self._weights):
            return client.quantize_and_put(
                next(bands), scheme, bias=bias, replicas=replicas, **options
            )
        blocks: list[Any] = [client.quantize(band, scheme, **options) for band in bands]
        loss = max((block.loss for block in blocks), key=lambda loss: loss.relative_rms_error)
        return client.put(blocks, bias=bias, replicas=replicas), loss

    def _gates_first(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows[:, ::2], rows[:, 1::2]], 1) if self._is_interleaved else rows


class GroupedLinear(QuantizedLinear):
    """One projection of all experts. Its bias is a part of the daemon's weight."""

    def forward(self, input: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:  # type: ignore[override, unused-ignore]
        return self._multiply(input, None, expert_ids)


class QuantizedExperts(nn.Module):  # type: ignore[misc, unused-ignore]
    """A transformers module of experts whose stacks are a daemon's weights. It keeps its own class
    as a base, and each stack becomes a submodule of the same name.

    Attributes:
        activation: That of its one `moe` call; or None if it has a function that quantd lacks. It
            then runs that between two grouped products.
    """

    activation: Activation | None
    _up_name: str

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> torch.Tensor:
        up: Any = self._modules[self._up_name]
        down: Any = self._modules["down_proj"]
        x, ids, weights = autocast(hidden_states), top_k_index, top_k_weights
        if self.activation is None:
            routed = x.unsqueeze(-2).expand(*ids.shape, -1)
            ys = self._finish(down(self._activate(up(routed, ids)), ids))
            return (ys * weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)
        attachments = up._attachment_for(x), down._attachment_for(x)
        if attachments[0] is not None and attachments[1] is not None:
            y = attached_moe(x, *attachments, ids, weights, self.activation)
        else:
            y = torch.ops.quantd.moe.default(
                x, up._key, down._key, ids, weights, self.activation, down.out_features
            )
        return y.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    @classmethod
    def _take_over(
        cls, module: Any, handles: Mapping[str, Handle], example: torch.Tensor, attach: bool | None
    ) -> None:
        """Changes the class of a module. `handles` has its stacks by name, with up first."""
        module.__class__ = _quantized_class(module.__class__)
        for name, handle in handles.items():
            for attribute in (name, f"{name}_bias")[: 1 + module.has_bias]:
                delattr(module, attribute)
            layer = nn.Linear(1, 1, bias=False, device="meta")
            GroupedLinear._take_over(layer, handle, example, attach)
            module.add_module(name, layer)
        module._up_name = next(iter(handles))
        module.activation = module._find_activation(handles[module._up_name])

    def _activate(self: Any, y: torch.Tensor) -> Any:
        if _is_interleaved(self):
            y = torch.stack(y.chunk(2, -1), -1).flatten(-2)
        return self._apply_gate(y) if self.has_gate else self.act_fn(y)

    def _finish(self: Any, y: torch.Tensor) -> Any:
        return self.post_expert_norm(y) if getattr(self, "has_post_expert_norm", False) else y

    def _find_activation(self, up: Handle) -> Activation | None:
        """By what the module's function does, also to values that any limit would clamp."""
        has_more = next(self.parameters(), None) is not None
        has_more |= getattr(self, "has_post_expert_norm", False)
        if has_more or up.options.get("input_scale") is not None:
            return None
        scales = torch.logspace(-1, 4, 16, dtype=torch.float32, device="cpu")[:, None]
        y = scales * torch.arange(up.weight.shape[1], dtype=torch.float32, device="cpu").cos()
        try:
            own = self._activate(y.clone())
        except RuntimeError:  # It has tensors on another device.
            return None
        for name, function in _ACTIVATIONS.items():
            is_gated = name.startswith(("gated", "clamped"))
            if is_gated == self.has_gate and torch.allclose(own, function(y), 1e-5, 1e-5):
                return name
        return None


@functools.cache
def _quantized_class(original: type) -> type:
    return type(f"Quantized{original.__name__}", (QuantizedExperts, original), {})
