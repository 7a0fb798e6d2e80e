"""Each operation as a request and a way to decode its reply. Does no I/O.

`Api` documents the arguments.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, get_args

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from quantd import _messages as messages
from quantd._arrays import (
    Array,
    DType,
    check_mask_shape,
    like,
    parse_dtype,
    to_destination,
    to_floats,
    to_indices,
    to_mask,
    to_numpy,
    to_source,
)
from quantd._copying import fill
from quantd._errors import bad_value, invalid
from quantd._info import ServerInfo
from quantd._masks import Mask
from quantd._messages import Reader, assign
from quantd._payload import Results, Upload
from quantd._values import Activation, Layer, Loss, Matrix, Quantized, Sparsity, TensorScale, Weight
from quantd.v1 import service_pb2, tensor_pb2

T = TypeVar("T")

_PRINTABLE = bytes(byte if ord("!") <= byte <= ord("~") else ord("_") for byte in range(256))
_DIVIDING_RULES = ("compressed_tensors", "trtllm")
_INPUT_SCALINGS = {
    None: service_pb2.INPUT_SCALING_UNSPECIFIED,
    "per_token": service_pb2.INPUT_SCALING_PER_TOKEN,
    "per_tensor": service_pb2.INPUT_SCALING_PER_TENSOR,
    "compressed_tensors": service_pb2.INPUT_SCALING_COMPRESSED_TENSORS,
    "torchao": service_pb2.INPUT_SCALING_TORCHAO,
}
_ACTIVATIONS = {None: service_pb2.ACTIVATION_UNSPECIFIED} | {
    name: getattr(service_pb2, f"ACTIVATION_{name.upper()}") for name in get_args(Activation)
}
_EXPERT_ACTIVATIONS = {name: number for name, number in _ACTIVATIONS.items() if name}


def random_id() -> str:
    """For a route or a request."""
    return secrets.token_hex(16)


@dataclass
class Call(Generic[T]):
    """One operation.

    Attributes:
        example: Its results are the same kind of array.
        weight: The matrix that it is about, or the name of the weight that it creates.
        has_condition: Whether it is a create with `replaces`.
        out: The caller's array for its one result, and `destination` the same as NumPy's.
        mask: One that the daemon is to keep. Its bits are in `upload`.
    """

    request: Any
    decoder: Callable[[Any, Reader], T]
    upload: Upload = field(default_factory=Upload)
    example: Array = None
    weight: Matrix | None = None
    has_condition: bool = False
    out: Array = None
    destination: NDArray[Any] | None = None
    mask: Mask | None = None

    @property
    def rpc(self) -> str:
        return type(self.request).__name__.removesuffix("Request")

    def route(self) -> str:
        """Returns what keeps this operation's RPCs on one replica behind a proxy."""
        # A weight's name, also where the call gives its id: callers by name know nothing else.
        weight = self.weight
        key = (weight.name or weight.id) if isinstance(weight, Weight) else weight
        if not isinstance(key, str) or not key:
            return random_id()
        # Metadata must be short and printable. The C++ client has the same rule.
        return key.encode()[:128].translate(_PRINTABLE).decode()

    def has_tensors_in_reply(self) -> bool:
        request = self.request
        if isinstance(request, service_pb2.GetWeightRequest):
            return request.include_tensors
        if isinstance(request, service_pb2.QuantizeRequest) and request.HasField("keep"):
            return False
        return getattr(request, "delivery", None) == tensor_pb2.DELIVERY_UNSPECIFIED

    def into(self, out: Array) -> "Call[T]":
        """Makes `out`, unless it is None, take the result."""
        if out is not None:
            if getattr(self.request, "top_k", 0):
                raise invalid("out is given, but top_k has two results; leave it out")
            self.out, self.destination = out, to_destination(out)
        return self

    def decode(self, reply: Message, results: Results) -> T:
        convert = like(self.example) if self.out is None else self._fill_out
        return self.decoder(reply, lambda tensor: convert(results.array(tensor)))

    def _fill_out(self, result: NDArray[Any]) -> Array:
        out = self.destination
        assert out is not None
        if (out.dtype, out.shape) != (result.dtype, result.shape):
            wanted = f"{result.dtype}{list(result.shape)}, as the result is"
            raise bad_value("out", f"{out.dtype}{list(out.shape)}", wanted)
        if not out.flags.c_contiguous:
            out[...] = result
        elif out.ctypes.data != result.ctypes.data:
            fill(out.reshape(-1).view(np.uint8), result)
        return self.out


def _write_matrix(
    request: service_pb2.PackRequest | service_pb2.DequantizeRequest | service_pb2.GemmRequest,
    matrix: Matrix,
    upload: Upload,
) -> None:
    if isinstance(matrix, Quantized):
        messages.write_quantized(request.quantized, matrix, upload)
    elif isinstance(matrix, Weight | str):
        messages.write_reference(request.weight, matrix)
    else:
        raise bad_value("the matrix", matrix, "a Quantized, a Weight, or a weight's name or id")


def _is_list_of_matrices(value: object) -> bool:
    """Tells a list of matrices from one matrix that is written as a list of rows."""
    depth, item = 0, value
    while isinstance(item, list | tuple) and item and depth < 3:
        depth, item = depth + 1, item[0]
    return depth > 0 and depth + getattr(item, "ndim", 0) > 2


def quantize(
    w: Array,
    scheme: str,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    sparsity: Sparsity | None = None,
    block_size: int | None = None,
    input_group_size: int | None = None,
    scale_dtype: DType = None,
    g_idx: Array = None,
    hessian: Array = None,
    tensor_scale: float | TensorScale | None = None,
    **scalars: object,
) -> Call[Quantized | list[Quantized]]:
    request = service_pb2.QuantizeRequest(scale_dtype=parse_dtype("scale_dtype", scale_dtype))
    upload = Upload()
    assign(request, **scalars)
    if isinstance(tensor_scale, TensorScale):  # The request wants it in the rule's convention.
        same = tensor_scale.divides == (request.rule in _DIVIDING_RULES)
        tensor_scale = tensor_scale.value if same else 1 / (tensor_scale.value or math.nan)
    assign(request, tensor_scale=tensor_scale)
    messages.write_scheme(
        request.scheme,
        scheme,
        sparsity,
        group_size=group_size,
        symmetric=symmetric,
        block_size=block_size,
        input_group_size=input_group_size,
    )
    many = _is_list_of_matrices(w)
    for i, source in enumerate(w if many else [w]):
        upload.add(request.sources.add(), to_source(f"w[{i}]" if many else "w", source))
    if g_idx is not None:
        upload.add(request.g_idx, to_indices("g_idx", g_idx))
    if hessian is not None:
        upload.add(request.hessian, to_floats("hessian", hessian))

    def decode(reply: service_pb2.QuantizeResponse, read: Reader) -> Quantized | list[Quantized]:
        matrices = []
        for result in reply.results:
            matrices.append(messages.read_quantized(result.quantized, read))
            matrices[-1].loss = messages.read_record(Loss, result.loss)
        return matrices if many else matrices[0]

    return Call(request, decode, upload, w[0] if many else w)


def pack(matrix: Matrix, layout: str) -> Call[dict[str, Array]]:
    request, upload = service_pb2.PackRequest(), Upload()
    assign(request, layout=layout)
    _write_matrix(request, matrix, upload)

    def decode(reply: service_pb2.PackResponse, read: Reader) -> dict[str, Array]:
        return {name: read(reply.tensors[name]) for name in sorted(reply.tensors)}

    return Call(request, decode, upload, getattr(matrix, "codes", None), matrix)


def unpack(
    tensors: Mapping[str, Array],
    layout: str,
    shape: Sequence[int] | None,
    scheme: str | None,
    group_size: int | None,
    input_group_size: int | None,
) -> Call[Quantized]:
    request, upload = service_pb2.UnpackRequest(), Upload()
    assign(request, layout=layout)
    if shape is not None:
        messages.write_shape(request, shape)
    if (scheme, group_size, input_group_size) != (None, None, None):
        sizes = {"group_size": group_size, "input_group_size": input_group_size}
        messages.write_scheme(request.scheme, scheme or "", None, **sizes)
    if not isinstance(tensors, Mapping):
        raise bad_value("tensors", tensors, "a dict of arrays by name")
    given = {name: value for name, value in tensors.items() if value is not None}
    for name, value in given.items():
        if not isinstance(name, str) or not name.isprintable():
            raise bad_value("a key of tensors", name, "a printable string")
        upload.add(request.tensors[name], to_numpy(f"tensors[{name!r}]", value))

    def decode(reply: service_pb2.UnpackResponse, read: Reader) -> Quantized:
        return messages.read_quantized(reply.quantized, read)

    example = next((value for value in given.values() if getattr(value, "ndim", 0)), None)
    return Call(request, decode, upload, example)


def dequantize(matrix: Matrix, dtype: DType) -> Call[Array]:
    request, upload = service_pb2.DequantizeRequest(dtype=parse_dtype("dtype", dtype)), Upload()
    _write_matrix(request, matrix, upload)
    example = getattr(matrix, "codes", None)
    return Call(request, lambda reply, read: read(reply.tensor), upload, example, matrix)


def weights_of(layer: Layer) -> list[Any]:
    return list(layer.weights) if isinstance(layer.weights, list | tuple) else [layer.weights]


def _write_layer(message: service_pb2.Layer, layer: Layer, upload: Upload) -> None:
    for weight in weights_of(layer):
        messages.write_reference(message.weights.add(), weight)
    message.activation = messages.choose("activation", layer.activation, _ACTIVATIONS)
    if layer.bias is not None:
        upload.add(message.bias, to_floats("a layer's bias", layer.bias))


def gemm_options(
    *,
    out_dtype: DType = None,
    input_scaling: str | None = None,
    top_k: int | None = None,
    **scalars: object,
) -> service_pb2.GemmRequest:
    """A request that lacks only its tensors and weights."""
    request = service_pb2.GemmRequest(
        out_dtype=parse_dtype("out_dtype", out_dtype),
        input_scaling=messages.choose("input_scaling", input_scaling, _INPUT_SCALINGS),
    )
    assign(request, top_k=top_k, **scalars)
    if top_k is not None and request.top_k < 1:
        raise bad_value("top_k", top_k, "at least 1, or None")
    return request


def _output_count(matrix: Matrix | list[Layer]) -> int | None:
    """None unless the call's arguments say."""
    parts = weights_of(matrix[-1]) if isinstance(matrix, list) and matrix else [matrix]
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts]
    return sum(shape[-2] for shape in shapes) if all(len(s) > 1 for s in shapes) else None


def gemm(
    x: Array,
    matrix: Matrix | list[Layer],
    *,
    bias: Array,
    expert_ids: Array = None,
    mask: Array = None,
    **options: Any,
) -> Call[Any]:
    """A list in place of a matrix is a chain."""
    request, upload = gemm_options(**options), Upload()
    upload.add(request.x, to_floats("x", x))
    if bias is None and isinstance(matrix, Quantized):
        bias = matrix.bias
    if bias is not None:
        upload.add(request.bias, to_floats("bias", bias))
    if isinstance(matrix, list):
        request.chain.SetInParent()
        for layer in matrix:
            _write_layer(request.chain.layers.add(), layer, upload)
        first = next((weight for layer in matrix for weight in weights_of(layer)), None)
    else:
        _write_matrix(request, matrix, upload)
        first = matrix
    if expert_ids is not None:
        upload.add(request.expert_ids, to_numpy("expert_ids", expert_ids))
    if kept := mask if isinstance(mask, Mask) else None:
        if kept.rows is not None:
            check_mask_shape((*kept.bits.shape[:-1], kept.rows), _output_count(matrix))
        upload.add(request.mask, kept.bits)
    elif mask is not None:
        upload.add(request.mask, to_mask(mask, _output_count(matrix)))

    def decode(reply: service_pb2.GemmResponse, read: Reader) -> Any:
        return (read(reply.y), read(reply.indices)) if request.top_k else read(reply.y)

    return Call(request, decode, upload, x, first, mask=kept)


def moe_options(
    activation: Activation = "gated_silu", out_dtype: DType = None, input_scaling: str | None = None
) -> service_pb2.MoeRequest:
    """A request that lacks only its tensors and weights."""
    return service_pb2.MoeRequest(
        activation=messages.choose("activation", activation, _EXPERT_ACTIVATIONS),
        out_dtype=parse_dtype("out_dtype", out_dtype),
        input_scaling=messages.choose("input_scaling", input_scaling, _INPUT_SCALINGS),
    )


def moe(
    request: service_pb2.MoeRequest,
    x: Array,
    up: Weight | str,
    down: Weight | str,
    expert_ids: Array,
    expert_weights: Array,
) -> Call[Array]:
    """`request` comes from `moe_options`."""
    upload = Upload()
    messages.write_reference(request.up, up)
    messages.write_reference(request.down, down)
    upload.add(request.expert_ids, to_numpy("expert_ids", expert_ids))
    upload.add(request.expert_weights, to_floats("expert_weights", expert_weights))
    upload.add(request.x, to_floats("x", x))
    return Call(request, lambda reply, read: read(reply.y), upload, x, up)


@dataclass(frozen=True)
class WeightOptions:
    """What a new weight has besides its matrix."""

    name: str | None
    bias: Array
    replicas: int
    replaces: Weight | str | None

    @property
    def replaced_id(self) -> str | None:
        return self.replaces.id if isinstance(self.replaces, Weight) else self.replaces


def _create(call: Call[T], message: service_pb2.WeightOptions, options: WeightOptions) -> Call[T]:
    """Writes `options` to `message`, a part of the call's request."""
    if not isinstance(options.replaced_id, str | None):
        raise bad_value("replaces", options.replaces, 'a Weight, its id, or "" for a free name')
    assign(message, name=options.name, replicas=options.replicas, replaces=options.replaced_id)
    message.request_id = random_id()
    if options.bias is not None:
        call.upload.add(message.bias, to_floats("bias", options.bias))
    # The daemon that serves the name learns of its new holder at once.
    call.weight, call.has_condition = message.name, options.replaces is not None
    return call


def _stack_biases(blocks: Sequence[Quantized]) -> Array:
    """A block without one has zeros."""
    if len(blocks) == 1 or all(block.bias is None for block in blocks):
        return blocks[0].bias if blocks else None
    parts = []
    for i, block in enumerate(blocks):
        name, shape = f"q[{i}].bias", tuple(block.shape[:-1])
        parts.append(np.zeros(shape) if block.bias is None else to_floats(name, block.bias))
        if parts[-1].shape != shape:
            raise bad_value(f"the shape of {name}", parts[-1].shape, str(shape))
        if shape[1:] != parts[0].shape[1:]:
            raise bad_value(f"q[{i}].shape", block.shape, "blocks whose experts are all alike")
    return np.concatenate([part.astype(np.float32) for part in parts])


def put(blocks: Sequence[Quantized], options: WeightOptions) -> Call[Weight]:
    """The blocks' own biases count unless `options` has one."""
    request, upload = service_pb2.CreateWeightRequest(), Upload()
    for block in blocks:
        messages.write_quantized(request.blocks.add(), block, upload)
    if options.bias is None:
        options = replace(options, bias=_stack_biases(blocks))
    call = Call(request, lambda reply, _: messages.read_weight(reply.weight), upload)
    return _create(call, request.options, options)


def keep(call: Call[Any], options: WeightOptions) -> Call[tuple[Weight, Loss]]:
    """Makes the result of a Quantize call of one matrix a weight."""
    if len(call.request.sources) != 1:
        raise invalid("w is a list of matrices; give one, or use quantize and then put")

    def decode(reply: service_pb2.QuantizeResponse, _: Reader) -> tuple[Weight, Loss]:
        return messages.read_weight(reply.weight), messages.read_record(Loss, reply.results[0].loss)

    return _create(Call(call.request, decode, call.upload), call.request.keep, options)


def get(weight: Weight | str) -> Call[Weight]:
    request = service_pb2.GetWeightRequest()
    messages.write_reference(request.weight, weight)
    return Call(request, lambda reply, _: messages.read_weight(reply.weight), weight=weight)


def fetch(weight: Weight | str) -> Call[Quantized]:
    request = service_pb2.GetWeightRequest(include_tensors=True)
    messages.write_reference(request.weight, weight)

    def decode(reply: service_pb2.GetWeightResponse, read: Reader) -> Quantized:
        matrix = messages.read_quantized(reply.quantized, read)
        matrix.bias = read(reply.bias) if reply.HasField("bias") else None
        return matrix

    return Call(request, decode, weight=weight)


def delete(weight: Weight | str) -> Call[None]:
    request = service_pb2.DeleteWeightRequest()
    messages.write_reference(request.weight, weight)
    return Call(request, lambda *_: None, weight=weight)


def list_weights(page_token: str) -> Call[tuple[list[Weight], str]]:
    """Reads one page, and the token of the next."""
    return Call(
        service_pb2.ListWeightsRequest(page_token=page_token),
        lambda reply, _: (list(map(messages.read_weight, reply.weights)), reply.next_page_token),
    )


def info() -> Call[ServerInfo]:
    return Call(service_pb2.GetServerInfoRequest(), lambda reply, _: messages.read_info(reply))
