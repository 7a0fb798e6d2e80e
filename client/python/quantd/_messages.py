"""Converts between the package's values and protobuf messages."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from datetime import timezone
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import Message

from quantd._arrays import Array, to_indices, to_numpy
from quantd._errors import bad_value
from quantd._info import DeviceInfo, KernelSupport, Limits, SchemeInfo, ServerInfo
from quantd._payload import Upload
from quantd._values import Id, Quantized, Sparsity, TensorScale, Weight
from quantd.v1 import quantized_pb2, service_pb2, tensor_pb2

T = TypeVar("T")
Reader: TypeAlias = Callable[[tensor_pb2.Tensor], Array]

_SPARSITIES: dict[Sparsity | None, quantized_pb2.Sparsity] = {
    None: quantized_pb2.SPARSITY_UNSPECIFIED,
    "2:4": quantized_pb2.SPARSITY_TWO_OF_FOUR,
    "block": quantized_pb2.SPARSITY_BLOCK,
}
_SCALARS = (str, int, float)
_SPARSITY_NAMES = {number: name for name, number in _SPARSITIES.items()}


def _fields_of_type(name: str) -> list[str]:
    fields = quantized_pb2.Quantized.DESCRIPTOR.fields
    return [f.name for f in fields if f.message_type and f.message_type.name == name]


TENSOR_FIELDS = _fields_of_type("Tensor")
SCALE_FIELDS = _fields_of_type("TensorScale")


def assign(message: Message, **fields: Any) -> None:
    """Sets the scalar fields that are not None. An array of one element stands for it."""
    for name, value in fields.items():
        if value is None:
            continue
        try:
            if isinstance(value, TensorScale):
                value = float(value)
            setattr(message, name, value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, ArithmeticError, RuntimeError):
            wanted = {str: "a string", bool: "True or False", int: "an integer", float: "a number"}
            raise bad_value(name, value, wanted[type(getattr(message, name))]) from None


def choose(name: str, value: object, choices: Mapping[Any, T]) -> T:
    if isinstance(value, str | None) and value in choices:
        return choices[value]
    raise bad_value(name, value, "one of " + ", ".join(map(repr, choices)))


def write_shape(message: quantized_pb2.Quantized | service_pb2.UnpackRequest, shape: Any) -> None:
    try:
        message.shape.extend([operator.index(extent) for extent in shape])
    except (TypeError, ValueError):
        raise bad_value("shape", shape, "two integers, (N, K), or three with experts") from None


def write_scheme(
    message: quantized_pb2.Scheme, name: str, sparsity: Sparsity | None, **fields: object
) -> None:
    if not isinstance(name, str):
        raise bad_value("scheme", name, 'a name such as "w4a16"')
    assign(message, name=name, sparsity=choose("sparsity", sparsity, _SPARSITIES), **fields)


def write_quantized(message: quantized_pb2.Quantized, q: Quantized, upload: Upload) -> None:
    write_scheme(
        message.scheme,
        q.scheme,
        q.sparsity,
        group_size=q.group_size,
        block_size=q.block_size,
        input_group_size=q.input_group_size,
    )
    write_shape(message, q.shape)
    for name in TENSOR_FIELDS:
        if (value := getattr(q, name)) is not None:
            convert = to_indices if name == "g_idx" else to_numpy
            upload.add(getattr(message, name), convert(name, value))
    for name in SCALE_FIELDS:
        if (value := getattr(q, name)) is not None:
            scale = value if isinstance(value, TensorScale) else TensorScale(value)
            if not hasattr(scale.value, "__float__"):
                raise bad_value(name, value, "a number or a TensorScale")
            assign(getattr(message, name), value=scale.value, divides=scale.divides)


def write_reference(message: service_pb2.WeightRef, weight: object) -> None:
    if isinstance(weight, Weight):
        assign(message, id=weight.id)
    elif isinstance(weight, Id):
        assign(message, id=str(weight))
    elif isinstance(weight, str):
        assign(message, name=weight)
    else:
        raise bad_value("weight", weight, "a Weight, or a weight's name or id")


def read_record(kind: type[T], message: Message, **given: object) -> T:
    """Makes a dataclass from the fields of `message` that have the same names, and from `given`."""
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in given:
            value = getattr(message, field.name)
            given[field.name] = value if isinstance(value, _SCALARS) else tuple(value)
    return kind(**given)


def _read_scheme(scheme: quantized_pb2.Scheme) -> dict[str, Any]:
    return {
        "scheme": scheme.name,
        "group_size": scheme.group_size,
        "sparsity": _SPARSITY_NAMES[scheme.sparsity],
        "block_size": scheme.block_size or None,
        "input_group_size": scheme.input_group_size or None,
    }


def read_quantized(message: quantized_pb2.Quantized, read: Reader) -> Quantized:
    fields = _read_scheme(message.scheme)
    for descriptor, value in message.ListFields():
        if descriptor.name in TENSOR_FIELDS:
            fields[descriptor.name] = read(value)
        elif descriptor.name in SCALE_FIELDS:
            fields[descriptor.name] = read_record(TensorScale, value)
    return Quantized(shape=tuple(message.shape), **fields)


def read_weight(message: service_pb2.Weight) -> Weight:
    return read_record(
        Weight,
        message,
        symmetric=message.scheme.symmetric,
        create_time=message.create_time.ToDatetime(timezone.utc),
        **_read_scheme(message.scheme),
    )


def read_info(reply: service_pb2.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        version=reply.version,
        devices=tuple(read_record(DeviceInfo, device) for device in reply.devices),
        schemes=tuple(
            read_record(SchemeInfo, s, sparsities=tuple(map(_SPARSITY_NAMES.get, s.sparsities)))
            for s in reply.schemes
        ),
        kernels=tuple(
            read_record(KernelSupport, kernel, sparsity=_SPARSITY_NAMES.get(kernel.sparsity))
            for kernel in reply.kernels
        ),
        limits=read_record(Limits, reply.limits),
        has_store=reply.has_store,
    )
