"""Registers a layer's call to the daemon as the operator `torch.ops.quantd.linear`.

An operator takes only tensors and numbers, so a graph names its weight by a key. The key is a
tensor: a number would be compiled in, and each of a model's like blocks would be compiled anew.
"""

import secrets
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import grpc
import numpy as np
import torch

from quantd._client import Client
from quantd._errors import Error
from quantd._values import Weight

_HANDLES: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()
# A CUDA graph cannot record a call to another process. The tag is new in torch 2.8.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


class Handle:
    """A weight, the client that reaches it, and the keywords of `gemm` to use it with.

    Immutable, so copies of a layer share it. A weight that it owns is deleted when it is collected.
    """

    def __init__(
        self, client: Client, weight: Weight, options: Mapping[str, Any], *, owns_weight: bool
    ) -> None:
        self.client, self.weight, self.options = client, weight, options
        self._owns_weight = owns_weight
        if owns_weight:
            client._owned_weights.add(weight, self, client.delete)
        # Random, so that a graph that was saved by another process finds nothing.
        self._number = secrets.randbits(63)
        _HANDLES[self._number] = self
        with torch.inference_mode(False):
            self.key = torch.tensor([self._number], device="cpu")

    def check_options(self) -> None:
        """Raises now what the first call would, by multiplying no rows."""
        if any(value is not None for value in self.options.values()):
            x = np.empty((0, self.weight.shape[1]), np.float32)
            self.client.gemm(x, self.weight, **self.options)

    def release(self) -> None:
        _HANDLES.pop(self._number, None)
        if self._owns_weight:
            self.client._owned_weights.end(self.weight.id)

    def __deepcopy__(self, _: object) -> "Handle":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer that runs in quantd cannot be pickled; save its state_dict()")


def _output_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float8_e4m3fn else x.dtype


def _linear(
    x: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None, out_features: int
) -> torch.Tensor:
    if (handle := _HANDLES.get(int(key))) is None:
        message = "the layer's weight has been released; quantize the model again"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
    y: torch.Tensor = handle.client.gemm(x, handle.weight, bias=bias, **handle.options)
    return y.to(_output_dtype(x))  # The daemon takes float64 as float32.


def _fake_linear(
    x: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None, out_features: int
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=_output_dtype(x))


def _refuse_gradient(grad: torch.Tensor, shape: list[int]) -> NoReturn:
    raise Error(
        grpc.StatusCode.UNIMPLEMENTED,
        "a layer that runs in quantd has no gradient; run it under torch.no_grad(), or leave it "
        "out of quantize_ with filter_fn",
    )


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.x_shape = inputs[0].shape


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Fails inside an operator, since torch.compile traces this even if nobody will run it."""
    shapes = (ctx.x_shape, None, grad.shape[-1:], None)
    return tuple(
        torch.ops.quantd.refuse_gradient(grad, shape) if needed else None
        for shape, needed in zip(shapes, ctx.needs_input_grad, strict=True)
    )


torch.library.define(
    "quantd::linear", "(Tensor x, Tensor key, Tensor? bias, int out_features) -> Tensor", tags=_TAGS
)
torch.library.impl("quantd::linear", "default", _linear)
torch.library.register_fake("quantd::linear", _fake_linear)
torch.library.register_autograd("quantd::linear", _backward, setup_context=_remember_inputs)

torch.library.define("quantd::refuse_gradient", "(Tensor grad, SymInt[] shape) -> Tensor")
torch.library.impl("quantd::refuse_gradient", "default", _refuse_gradient)
torch.library.register_fake("quantd::refuse_gradient", lambda grad, shape: grad.new_empty(shape))
