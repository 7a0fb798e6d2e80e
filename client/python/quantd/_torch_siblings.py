"""Runs layers that share an input, such as q, k and v, as one launch."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from quantd._attached import Attached
from quantd._errors import Error
from quantd._torch_ops import Attachment, autocast

MOST_SIBLINGS = 3
# Each layer's result is then copied out of the joint one. A compiler does away with those copies,
# and without one they cost more than they save beyond so many rows.
_MOST_EAGER_ROWS = 32


class _Pass:
    """One call of the parent.

    Attributes:
        biases: Those of the layers, from when the parent is called until one of them is.
        results: For the layers that are yet to be called with `x`, by their index.
    """

    def __init__(self) -> None:
        self.biases: list[Any] | None = None
        self.x: torch.Tensor | None = None
        self.version = 0
        self.results: dict[int, torch.Tensor] | None = None


class _PassOfThread(_Pass, threading.local):
    pass


class Siblings:
    """Some children of one module, of which it is a forward pre-hook. The first of them to be
    called does the work of all. A layer that is called from elsewhere does its own.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._parts: list[Attachment | None] = [None] * len(names)
        self._stack: Attachment | None = None
        self._widths: tuple[int, ...] = ()
        self._has_own_bias = False
        self._traced, self._eager = _Pass(), _PassOfThread()

    def __deepcopy__(self, _: object) -> "Siblings":
        other = Siblings(self.names)
        other._parts, other._stack = list(self._parts), self._stack
        other._widths, other._has_own_bias = self._widths, self._has_own_bias
        return other

    def set_part(self, index: int, attachment: Attachment | None) -> None:
        """Tells it where a layer's weight is now."""
        self._parts[index], self._stack = attachment, None
        parts = [part for part in self._parts if part is not None]
        if len(parts) < len(self._parts) or len({part.options for part in parts}) > 1:
            return
        with contextlib.suppress(Error):  # They are not alike enough.
            stack = Attached._stack([part.attached for part in parts])
            self._stack = Attachment(stack, parts[0].keywords)
            self._widths = tuple(part.out_features for part in parts)
            self._has_own_bias = any(part.attached.weight.has_bias for part in parts)

    def __call__(self, parent: Any, _: object) -> None:
        if self._stack is None:
            return
        state = self._traced if is_compiling() else self._eager
        state.x = state.results = state.biases = None
        biases = []
        for index, name in enumerate(self.names):
            layer = parent._modules.get(name)
            if getattr(layer, "_sibling_index", None) != index:
                return  # It has been replaced or wrapped.
            biases.append(layer.bias)
        # The bias of a call takes the place of all the weights' own.
        if not self._has_own_bias or len({bias is None for bias in biases}) == 1:
            state.biases = biases

    def result(self, index: int, x: torch.Tensor) -> torch.Tensor | None:
        """None if the layer must work by itself."""
        if (stack := self._stack) is None:
            return None
        is_traced = is_compiling()
        state = self._traced if is_traced else self._eager
        version = 0 if is_traced or x.is_inference() else x._version
        if (results := state.results) is None:
            biases, state.biases = state.biases, None
            if biases is None or x.device != stack.device:
                return None
            if not is_traced and x.numel() > _MOST_EAGER_ROWS * stack.attached.shape[1]:
                return None
            results = dict(enumerate(self._multiply(stack, x, biases, is_traced)))
            state.x, state.version, state.results = x, version, results
        elif state.x is not x or state.version != version or index not in results:
            return None
        y = results.pop(index)
        if not results:
            state.x = state.results = None
        return y

    def _multiply(
        self, stack: Attachment, x: torch.Tensor, biases: list[Any], is_traced: bool
    ) -> Sequence[torch.Tensor]:
        bias = None
        for each in biases:
            if each is not None:
                bias = self._joined(x, biases)
                break
        y = stack.multiply(autocast(x), bias)
        parts: Sequence[torch.Tensor]
        if not is_traced and not y.requires_grad and y.numel() == stack.out_features:
            parts = y.unsafe_split_with_sizes(self._widths, -1)  # One row needs no copies.
            return parts
        parts = y.split_with_sizes(self._widths, -1)
        # Autograd forbids changing one of several views in place.
        return [
            part.clone(memory_format=torch.contiguous_format)
            if y.requires_grad
            else part.contiguous()
            for part in parts
        ]

    def _joined(self, x: torch.Tensor, biases: list[Any]) -> torch.Tensor:
        widths = zip(biases, self._widths, strict=True)
        return torch.cat([x.new_zeros(n) if b is None else b.to(x.device) for b, n in widths])
