"""Registers a layer's work as operators: `torch.ops.quantd.linear` calls the daemon, and
`attached_linear` runs the kernel here.

An operator takes only tensors and numbers, so a graph names its weight by a key. The key is a
tensor: a number would be compiled in, and each of a model's like blocks would be compiled anew.
"""

import contextlib
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import grpc
import numpy as np
import torch
from torch.compiler import is_compiling

from quantd._attached import Attached, GemmOptions, device_number
from quantd._client import Client
from quantd._errors import Error
from quantd._values import Weight
from quantd._waiters import run_blocking

_HANDLES: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()
# By the address of their keys, and by the number in those.
_ATTACHMENTS: weakref.WeakValueDictionary[int, "Attachment"] = weakref.WeakValueDictionary()
# A CUDA graph cannot record a call to another process. The tag is new in torch 2.8.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


class Attachment:
    """A weight inside this process, and the options to use it with. Copies of a layer share it.

    Attributes:
        key: On the weight's device, since a tensor on the CPU would keep a model out of CUDA
            graphs. Reading it would wait for the GPU, so its address names the weight. Graphs leave
            a Parameter at its address.
    """

    def __init__(self, attached: Attached, options: GemmOptions) -> None:
        self.attached, self.options = attached, options
        self.device, self.out_features = torch.device(attached.device), attached.shape[0]
        number = -1 - secrets.randbits(62)
        with torch.inference_mode(False):
            key = torch.tensor([number], device=self.device)
            self.key = torch.nn.Parameter(key, requires_grad=False)
        _ATTACHMENTS[number] = _ATTACHMENTS[self.key.data_ptr()] = self

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Passes by torch's dispatcher where that has nothing to add, which halves the overhead."""
        if is_compiling() or _is_watched(x, bias):
            y: torch.Tensor = torch.ops.quantd.attached_linear.default(
                x, self.key, bias, self.out_features
            )
            return y
        return self.run(x, bias)

    def run(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.attached._handle is None:
            raise _released()
        y: torch.Tensor = self.attached._gemm(x, bias, None, self.options)
        return y.double() if x.dtype is torch.float64 else y

    def __deepcopy__(self, _: object) -> "Attachment":
        return self


class Handle:
    """A weight, the client that reaches it, and the keywords of `gemm` to use it with.

    Immutable, so copies of a layer share it. A weight that it owns is deleted when it is collected.
    """

    def __init__(
        self, client: Client, weight: Weight, options: Mapping[str, Any], *, owns_weight: bool
    ) -> None:
        self.client, self.weight, self.options = client, weight, options
        self._owns_weight = owns_weight
        self._attachments: weakref.WeakValueDictionary[torch.device, Attachment]
        self._attachments = weakref.WeakValueDictionary()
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

    def attach(self, device: torch.device, wanted: bool | None) -> Attachment | None:
        """`wanted` is the argument `attach` of `quantize_`. None leaves the work to the daemon."""
        kinds = {None: ["cuda"], True: ["cuda", "cpu"], False: []}[wanted]
        if device.type not in kinds or self._number not in _HANDLES:
            return None
        if (known := self._attachments.get(device)) and (wanted or known.attached.shared):
            return known
        attached = None
        if wanted:
            attached = self.client.attach(self.weight, device)
        else:
            with contextlib.suppress(Error):
                attached = run_blocking(self.client._api._map(self.weight, device_number(device)))
        if attached is None:
            return None
        made = self._attachments[device] = Attachment(attached, GemmOptions.read(**self.options))
        return made

    def release(self) -> None:
        _HANDLES.pop(self._number, None)
        for attachment in list(self._attachments.values()):
            attachment.attached.close()
        if self._owns_weight:
            self.client._owned_weights.end(self.weight.id)

    def __deepcopy__(self, _: object) -> "Handle":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer that runs in quantd cannot be pickled; save its state_dict()")


def autocast(x: torch.Tensor) -> torch.Tensor:
    """What `nn.Linear` would make of its input."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if kind and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _is_watched(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether autograd, a subclass, a mode or a tracer would miss a call that is no operator."""
    return bool(
        type(x) is not torch.Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _released() -> Error:
    message = "the layer's weight has been released; quantize the model again"
    return Error(grpc.StatusCode.FAILED_PRECONDITION, message)


def _output_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float8_e4m3fn else x.dtype


def _linear(
    x: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None, out_features: int
) -> torch.Tensor:
    if (handle := _HANDLES.get(int(key))) is None:
        raise _released()
    y: torch.Tensor = handle.client.gemm(x, handle.weight, bias=bias, **handle.options)
    return y.to(_output_dtype(x))  # The daemon takes float64 as float32.


def _attached_linear(
    x: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None, out_features: int
) -> torch.Tensor:
    if (attachment := _ATTACHMENTS.get(key.data_ptr()) or _ATTACHMENTS.get(int(key))) is None:
        raise _released()
    return attachment.run(x, bias)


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


def _register(name: str, function: Any, tags: tuple[Any, ...] = ()) -> None:
    schema = "(Tensor x, Tensor key, Tensor? bias, int out_features) -> Tensor"
    torch.library.define(name, schema, tags=tags)
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, _fake_linear)
    torch.library.register_autograd(name, _backward, setup_context=_remember_inputs)


_register("quantd::linear", _linear, _TAGS)
_register("quantd::attached_linear", _attached_linear)

torch.library.define("quantd::refuse_gradient", "(Tensor grad, SymInt[] shape) -> Tensor")
torch.library.impl("quantd::refuse_gradient", "default", _refuse_gradient)
torch.library.register_fake("quantd::refuse_gradient", lambda grad, shape: grad.new_empty(shape))
