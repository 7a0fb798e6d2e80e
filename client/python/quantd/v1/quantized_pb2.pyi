from quantd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Sparsity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SPARSITY_UNSPECIFIED: _ClassVar[Sparsity]
    SPARSITY_TWO_OF_FOUR: _ClassVar[Sparsity]
    SPARSITY_BLOCK: _ClassVar[Sparsity]
SPARSITY_UNSPECIFIED: Sparsity
SPARSITY_TWO_OF_FOUR: Sparsity
SPARSITY_BLOCK: Sparsity

class Scheme(_message.Message):
    __slots__ = ("name", "group_size", "symmetric", "sparsity", "block_size", "input_group_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SYMMETRIC_FIELD_NUMBER: _ClassVar[int]
    SPARSITY_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    INPUT_GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    group_size: int
    symmetric: bool
    sparsity: Sparsity
    block_size: int
    input_group_size: int
    def __init__(self, name: _Optional[str] = ..., group_size: _Optional[int] = ..., symmetric: _Optional[bool] = ..., sparsity: _Optional[_Union[Sparsity, str]] = ..., block_size: _Optional[int] = ..., input_group_size: _Optional[int] = ...) -> None: ...

class TensorScale(_message.Message):
    __slots__ = ("value", "divides")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DIVIDES_FIELD_NUMBER: _ClassVar[int]
    value: float
    divides: bool
    def __init__(self, value: _Optional[float] = ..., divides: _Optional[bool] = ...) -> None: ...

class Quantized(_message.Message):
    __slots__ = ("scheme", "shape", "codes", "scales", "zeros", "offsets", "g_idx", "channel_scales", "tensor_scale", "input_scale", "kept_positions", "block_row_starts", "block_columns", "expert_scales")
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    G_IDX_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_SCALES_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SCALE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    KEPT_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ROW_STARTS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_SCALES_FIELD_NUMBER: _ClassVar[int]
    scheme: Scheme
    shape: _containers.RepeatedScalarFieldContainer[int]
    codes: _tensor_pb2.Tensor
    scales: _tensor_pb2.Tensor
    zeros: _tensor_pb2.Tensor
    offsets: _tensor_pb2.Tensor
    g_idx: _tensor_pb2.Tensor
    channel_scales: _tensor_pb2.Tensor
    tensor_scale: TensorScale
    input_scale: TensorScale
    kept_positions: _tensor_pb2.Tensor
    block_row_starts: _tensor_pb2.Tensor
    block_columns: _tensor_pb2.Tensor
    expert_scales: _tensor_pb2.Tensor
    def __init__(self, scheme: _Optional[_Union[Scheme, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., codes: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., scales: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., zeros: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., offsets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., g_idx: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., channel_scales: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., tensor_scale: _Optional[_Union[TensorScale, _Mapping]] = ..., input_scale: _Optional[_Union[TensorScale, _Mapping]] = ..., kept_positions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., block_row_starts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., block_columns: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., expert_scales: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
