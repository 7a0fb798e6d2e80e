"""The module that stands in for `nn.Linear`."""

from typing import Any, NoReturn, SupportsFloat

import grpc
import torch
from torch import nn

from quantd import _torch_state as state
from quantd._attached import Attached
from quantd._client import Client
from quantd._errors import Error, bad_value, invalid
from quantd._torch_inputs import sharing_an_input
from quantd._torch_ops import Attachment, Handle, autocast
from quantd._torch_siblings import MOST_SIBLINGS, Siblings
from quantd._values import InputScaling, Matrix, Quantized


class QuantizedLinear(nn.Module):  # type: ignore[misc, unused-ignore]
    """`x @ weight.T + bias`, with a daemon's weight. The result has the type and the device of `x`,
    and no gradient.

    Attributes:
        bias: An ordinary parameter, which travels with each call; or None.
    """

    def __init__(
        self,
        client: Client,
        weight: Matrix,
        bias: torch.Tensor | None = None,
        *,
        input_scale: SupportsFloat | None = None,
        input_scaling: InputScaling | None = None,
        attach: bool | None = None,
    ) -> None:
        """A `Quantized` is kept in the daemon for as long as the layer needs it. A `Weight` or a
        name stays the caller's to delete. The keywords are those of `quantize_`.
        """
        super().__init__()
        check_arguments(client, attach)
        if not isinstance(bias, torch.Tensor | None):
            raise bad_value("bias", bias, "a tensor, or None")
        options = {"input_scale": input_scale, "input_scaling": input_scaling}
        if isinstance(weight, Quantized):
            handle = Handle(client, client.put(weight), options, owns_weight=True)
        else:
            handle = Handle(client, client.get(weight), options, owns_weight=False)
        handle.check_options()
        if len(handle.weight.shape) != 2:
            raise bad_value("weight.shape", handle.weight.shape, "a matrix without experts")
        self.out_features, self.in_features = handle.weight.shape
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        self._start(handle, torch.empty(0) if bias is None else bias, attach)

    @property
    def attached(self) -> Attached | None:
        """The weight inside this process, or None if the layer calls the daemon."""
        return None if self._attachment is None else self._attachment.attached

    @property
    def weight(self) -> "RemoteWeight":
        return RemoteWeight(self)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        siblings = self._siblings
        y = None if siblings is None else siblings.result(self._sibling_index, input)
        return self._multiply(input, self.bias) if y is None else y

    def extra_repr(self) -> str:
        weight = self._handle.weight
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={weight.scheme}"
            + (f", sparsity={weight.sparsity}" if weight.sparsity else "")
        )

    @classmethod
    def _take_over(
        cls, layer: Any, handle: Handle, example: torch.Tensor, attach: bool | None
    ) -> None:
        """Changes the class of a linear layer, so that its parents and its hooks keep it."""
        del layer.weight
        layer.__class__ = cls
        layer.out_features, layer.in_features = handle.weight.shape[-2:]
        layer._start(handle, example, attach)

    def _start(self, handle: Handle, example: torch.Tensor, attach: bool | None) -> None:
        self._attach = attach
        self._siblings: Siblings | None = None
        self._sibling_index = -1
        self.register_buffer("_like_weight", example.new_empty(0), persistent=False)
        self._use(handle, example.device)

    def _use(self, handle: Handle, device: torch.device) -> None:
        self._attachment: Attachment | None = handle.attach(device, self._attach)
        self._handle, self._device = handle, device
        self._key = handle.key  # No buffer, so that it stays on the CPU.
        if self._siblings is not None:
            self._siblings.set_part(self._sibling_index, self._attachment)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """An attached weight moves with the layer."""
        before = self._like_weight.device
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call, unused-ignore]
        if self._like_weight.device not in (before, self._device):
            self._use(self._handle, self._like_weight.device)
        return self

    def _release(self) -> None:
        self._handle.release()
        self._use(self._handle, self._device)

    def _attachment_for(self, x: torch.Tensor) -> Attachment | None:
        """None if the daemon is to multiply `x`."""
        device = x.device
        if device != self._device and x.is_cuda and not torch.compiler.is_compiling():
            self._use(self._handle, device)  # A layer without a bias is in no place of its own.
        return self._attachment if device == self._device else None

    def _multiply(self, x: torch.Tensor, bias: Any, expert_ids: Any = None) -> torch.Tensor:
        x = autocast(x)
        if (attachment := self._attachment_for(x)) is not None:
            if bias is not None and bias.device != self._device:
                bias = bias.to(self._device)
            return attachment.multiply(x, bias, expert_ids)
        y: torch.Tensor = torch.ops.quantd.linear.default(
            x, self._key, bias, self.out_features, expert_ids
        )
        return y

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        q = self._handle.client.fetch(self._handle.weight)
        for name, tensor in state.to_entries(q).items():
            destination[f"{prefix}weight_{name}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call, unused-ignore]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {f"{prefix}weight_{name}": name for name in state.ENTRIES}
        if entries := {name: state_dict[key] for key, name in keys.items() if key in state_dict}:
            try:
                self._replace_weight(state.from_entries(entries))
            except Error as error:
                error_msgs.append(f"{prefix}weight: {error}")
        elif f"{prefix}weight" in state_dict:  # With strict=False it would be dropped in silence.
            error_msgs.append(f"{prefix}weight is not quantized; load it before quantize_")
        else:
            missing_keys.append(f"{prefix}weight_{state.DESCRIPTION}")
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(  # type: ignore[no-untyped-call, unused-ignore]
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _replace_weight(self, q: Quantized) -> None:
        old = self._handle
        if q.shape != old.weight.shape:
            raise invalid(f"its shape is {list(q.shape)}, and the layer's {list(old.weight.shape)}")
        weight = old.client.put(q, replicas=old.weight.replicas)
        handle = Handle(old.client, weight, old.options, owns_weight=True)
        handle.check_options()
        self._use(handle, self._device)


class RemoteWeight:
    """The `weight` of a `QuantizedLinear`: what a parent module may ask of it, but no tensor.

    `F.linear` and `weight @ x` work, and other functions of torch raise. Fused paths, such as
    that of `nn.TransformerEncoderLayer`, see its `__torch_function__` and call the layer instead.
    """

    requires_grad = False

    def __init__(self, layer: QuantizedLinear) -> None:
        self._layer = layer
        self.shape = torch.Size(layer._handle.weight.shape)
        self.ndim = len(self.shape)
        self.dtype = layer._like_weight.dtype
        self.device = layer._like_weight.device

    def __repr__(self) -> str:
        return f"RemoteWeight({self._layer._handle.weight!r})"

    def dequantize(self) -> torch.Tensor:
        """Reads the values from the daemon, as a tensor of this type on this device."""
        handle = self._layer._handle
        values = torch.from_numpy(handle.client.dequantize(handle.weight, "float32"))
        return values.to(self.device, self.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> torch.Tensor:
        if function is nn.functional.linear:
            return _linear(*args, **(keywords or {}))
        raise _not_a_tensor(getattr(function, "__name__", "this function"))

    def __matmul__(self, columns: torch.Tensor) -> torch.Tensor:
        """As Mamba's layers use their weight."""
        if columns.ndim == 1:
            return self._layer._multiply(columns, None)
        return self._layer._multiply(columns.mT, None).mT

    def _refuse(self, *_: object) -> NoReturn:
        raise _not_a_tensor("an operator")

    __getitem__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __radd__ = _refuse

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_not_a_tensor(f".{name}").message)


def _linear(input: torch.Tensor, weight: Any, bias: Any = None) -> torch.Tensor:
    if not isinstance(weight, RemoteWeight):
        raise _not_a_tensor("the input or bias of linear")
    return weight._layer._multiply(input, bias)


def _not_a_tensor(use: str) -> Error:
    return Error(
        grpc.StatusCode.UNIMPLEMENTED,
        f"the weight of a QuantizedLinear lives in quantd, and cannot serve {use}; use its "
        "dequantize(), or leave the layer out of quantize_ with filter_fn",
    )


def find_siblings(model: nn.Module) -> None:
    """Lets the model's layers that share an input run as one launch whenever they are attached."""
    parents: dict[nn.Module, int] = {}
    for module in model.modules():
        for child in module._modules.values():
            parents[child] = parents.get(child, 0) + 1
    for parent in model.modules():
        linear = {
            name: child
            for name, child in parent._modules.items()
            if type(child) in (nn.Linear, QuantizedLinear)
        }
        free = {
            name
            for name, child in linear.items()
            if isinstance(child, QuantizedLinear)
            and child._siblings is None
            and child._attach is not False
            and parents[child] == 1
        }
        if len(free) < 2 or "forward" in vars(parent):
            continue
        for group in sharing_an_input(type(parent).forward, frozenset(linear)):
            if len(names := [name for name in group if name in free]) < 2:
                continue
            count = -(-len(names) // MOST_SIBLINGS)
            for i in range(count):
                siblings = Siblings(names[i * len(names) // count : (i + 1) * len(names) // count])
                parent.register_forward_pre_hook(siblings)
                for index, name in enumerate(siblings.names):
                    layer = parent._modules[name]
                    layer._siblings, layer._sibling_index = siblings, index
                    siblings.set_part(index, layer._attachment)


def check_arguments(client: object, attach: object) -> None:
    if not isinstance(attach, bool | None):
        raise bad_value("attach", attach, "True, False or None")
    if not isinstance(client, Client):
        raise bad_value("client", client, "a blocking one, from quantd.connect() or quantd.local()")
