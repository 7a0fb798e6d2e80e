"""Registers a layer's work as operators: `torch.ops.quantd.linear` and `moe` call the daemon, and
`attached_linear` and `attached_moe` run the kernels here.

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
from quantd._attached_moe import moe
from quantd._client import Client
from quantd._errors import Error
from quantd._values import Activation, Weight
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

    def __init__(self, attached: Attached, options: Mapping[str, Any]) -> None:
        self.attached, self.keywords, self.options = attached, options, GemmOptions.read(**options)
        self.device, self.out_features = torch.device(attached.device), attached.shape[-2]
        number = -1 - secrets.randbits(62)
        with torch.inference_mode(False):
            key = torch.tensor([number], device=self.device)
            self.key = torch.nn.Parameter(key, requires_grad=False)
        _ATTACHMENTS[number] = _ATTACHMENTS[self.key.data_ptr()] = self

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, expert_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Passes by torch's dispatcher where that has nothing to add, which halves the overhead."""
        if is_compiling() or _is_watched(x, bias):
            y: torch.Tensor = torch.ops.quantd.attached_linear.default(
                x, self.key, bias, self.out_features, expert_ids
            )
            return y
        return self.run(x, bias, expert_ids)

    def run(
        self, x: torch.Tensor, bias: torch.Tensor | None, expert_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.attached._handle is None:
            raise _released()
        y: torch.Tensor = self.attached._gemm(x, bias, None, self.options, expert_ids)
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
            x = np.empty((0, self.weight.shape[-1]), np.float32)
            ids = np.empty(0, np.int32) if len(self.weight.shape) > 2 else None
            self.client.gemm(x, self.weight, expert_ids=ids, **self.options)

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
        made = self._attachments[device] = Attachment(attached, self.options)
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


def attached_moe(
    x: torch.Tensor,
    up: Attachment,
    down: Attachment,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: Activation,
) -> Any:
    """Passes by torch's dispatcher as `Attachment.multiply` does."""
    if is_compiling() or _is_watched(x, weights):
        return torch.ops.quantd.attached_moe.default(
            x, up.key, down.key, ids, weights, activation, down.out_features
        )
    return _run_moe(x, up, down, ids, weights, activation)


def _run_moe(
    x: torch.Tensor,
    up: Attachment,
    down: Attachment,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: Activation,
) -> Any:
    if up.attached._handle is None or down.attached._handle is None:
        raise _released()
    scaling = up.keywords.get("input_scaling")
    y = moe(
        x, up.attached, down.attached, ids, weights, activation=activation, input_scaling=scaling
    )
    return y.double() if x.dtype is torch.float64 else y


def _is_watched(x: torch.Tensor, other: torch.Tensor | None) -> bool:
    """Whether autograd, a subclass, a mode or a tracer would miss a call that is no operator."""
    return bool(
        type(x) is not torch.Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(other, "requires_grad", False)))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _released() -> Error:
    message = "the layer's weight has been released; quantize the model again"
    return Error(grpc.StatusCode.FAILED_PRECONDITION, message)


def _output_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float8_e4m3fn else x.dtype


def _handle_of(key: torch.Tensor) -> Handle:
    if (handle := _HANDLES.get(int(key))) is None:
        raise _released()
    return handle


def _attachment_of(key: torch.Tensor) -> Attachment:
    if (attachment := _ATTACHMENTS.get(key.data_ptr()) or _ATTACHMENTS.get(int(key))) is None:
        raise _released()
    return attachment


def _linear(x: Any, key: Any, bias: Any, out_features: int, expert_ids: Any = None) -> Any:
    handle = _handle_of(key)
    y = handle.client.gemm(x, handle.weight, bias=bias, expert_ids=expert_ids, **handle.options)
    return y.to(_output_dtype(x))  # The daemon takes float64 as float32.


def _attached_linear(x: Any, key: Any, bias: Any, out_features: int, expert_ids: Any = None) -> Any:
    return _attachment_of(key).run(x, bias, expert_ids)


def _fake_linear(x: Any, key: Any, bias: Any, out_features: int, expert_ids: Any = None) -> Any:
    return x.new_empty((*x.shape[:-1], out_features), dtype=_output_dtype(x))


def _moe(x: Any, up: Any, down: Any, ids: Any, weights: Any, activation: Any, _: int) -> Any:
    first, second = _handle_of(up), _handle_of(down)
    options = {"activation": activation, "input_scaling": first.options.get("input_scaling")}
    y = first.client.moe(x, first.weight, second.weight, ids, weights, **options)
    return y.to(_output_dtype(x))


def _attached_moe(
    x: Any, up: Any, down: Any, ids: Any, weights: Any, activation: Any, _: int
) -> Any:
    return _run_moe(x, _attachment_of(up), _attachment_of(down), ids, weights, activation)


def _fake_moe(x: Any, up: Any, down: Any, ids: Any, weights: Any, activation: Any, n: int) -> Any:
    return _fake_linear(x, down, None, n)


def _refuse_gradient(grad: torch.Tensor, shape: list[int]) -> NoReturn:
    raise Error(
        grpc.StatusCode.UNIMPLEMENTED,
        "a layer that runs in quantd has no gradient; run it under torch.no_grad(), or leave it "
        "out of quantize_ with filter_fn",
    )


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [getattr(each, "shape", None) for each in inputs]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Fails inside an operator, since torch.compile traces this even if nobody will run it."""
    return tuple(
        torch.ops.quantd.refuse_gradient(grad, shape) if needed else None
        for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=False)
    )


def _register(name: str, parameters: str, remote: Any, attached: Any, fake: Any) -> None:
    for own, function, tags in (name, remote, _TAGS), (f"attached_{name}", attached, ()):
        whole = f"quantd::{own}"
        torch.library.define(whole, f"({parameters}) -> Tensor", tags=tags)
        torch.library.impl(whole, "default", function)
        torch.library.register_fake(whole, fake)
        torch.library.register_autograd(whole, _backward, setup_context=_remember_inputs)


_register(
    "linear",
    "Tensor x, Tensor key, Tensor? bias, int out_features, Tensor? expert_ids=None",
    _linear,
    _attached_linear,
    _fake_linear,
)
_register(
    "moe",
    "Tensor x, Tensor up, Tensor down, Tensor ids, Tensor weights, str activation, int n",
    _moe,
    _attached_moe,
    _fake_moe,
)

torch.library.define("quantd::refuse_gradient", "(Tensor grad, SymInt[] shape) -> Tensor")
torch.library.impl("quantd::refuse_gradient", "default", _refuse_gradient)
torch.library.register_fake("quantd::refuse_gradient", lambda grad, shape: grad.new_empty(shape))
