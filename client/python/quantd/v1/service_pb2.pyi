import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from quantd.v1 import quantized_pb2 as _quantized_pb2
from quantd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InputScaling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INPUT_SCALING_UNSPECIFIED: _ClassVar[InputScaling]
    INPUT_SCALING_PER_TOKEN: _ClassVar[InputScaling]
    INPUT_SCALING_PER_TENSOR: _ClassVar[InputScaling]
    INPUT_SCALING_COMPRESSED_TENSORS: _ClassVar[InputScaling]
    INPUT_SCALING_TORCHAO: _ClassVar[InputScaling]

class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVATION_UNSPECIFIED: _ClassVar[Activation]
    ACTIVATION_RELU: _ClassVar[Activation]
    ACTIVATION_GELU: _ClassVar[Activation]
    ACTIVATION_SILU: _ClassVar[Activation]
    ACTIVATION_GATED_SILU: _ClassVar[Activation]
    ACTIVATION_GATED_GELU: _ClassVar[Activation]
    ACTIVATION_GATED_GELU_TANH: _ClassVar[Activation]
    ACTIVATION_SQUARED_RELU: _ClassVar[Activation]
    ACTIVATION_CLAMPED_SWIGLU: _ClassVar[Activation]
INPUT_SCALING_UNSPECIFIED: InputScaling
INPUT_SCALING_PER_TOKEN: InputScaling
INPUT_SCALING_PER_TENSOR: InputScaling
INPUT_SCALING_COMPRESSED_TENSORS: InputScaling
INPUT_SCALING_TORCHAO: InputScaling
ACTIVATION_UNSPECIFIED: Activation
ACTIVATION_RELU: Activation
ACTIVATION_GELU: Activation
ACTIVATION_SILU: Activation
ACTIVATION_GATED_SILU: Activation
ACTIVATION_GATED_GELU: Activation
ACTIVATION_GATED_GELU_TANH: Activation
ACTIVATION_SQUARED_RELU: Activation
ACTIVATION_CLAMPED_SWIGLU: Activation

class RunInfo(_message.Message):
    __slots__ = ("device", "kernel", "queue_seconds", "copy_in_seconds", "kernel_seconds", "copy_out_seconds", "total_seconds", "load_seconds", "batch_calls", "request_id", "weight_ids")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COPY_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COPY_OUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_CALLS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_IDS_FIELD_NUMBER: _ClassVar[int]
    device: str
    kernel: str
    queue_seconds: float
    copy_in_seconds: float
    kernel_seconds: float
    copy_out_seconds: float
    total_seconds: float
    load_seconds: float
    batch_calls: int
    request_id: str
    weight_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device: _Optional[str] = ..., kernel: _Optional[str] = ..., queue_seconds: _Optional[float] = ..., copy_in_seconds: _Optional[float] = ..., kernel_seconds: _Optional[float] = ..., copy_out_seconds: _Optional[float] = ..., total_seconds: _Optional[float] = ..., load_seconds: _Optional[float] = ..., batch_calls: _Optional[int] = ..., request_id: _Optional[str] = ..., weight_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class WeightRef(_message.Message):
    __slots__ = ("id", "name")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class Weight(_message.Message):
    __slots__ = ("id", "name", "scheme", "shape", "has_bias", "size_bytes", "devices", "create_time", "replicas")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    scheme: _quantized_pb2.Scheme
    shape: _containers.RepeatedScalarFieldContainer[int]
    has_bias: bool
    size_bytes: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    create_time: _timestamp_pb2.Timestamp
    replicas: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., scheme: _Optional[_Union[_quantized_pb2.Scheme, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., has_bias: _Optional[bool] = ..., size_bytes: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., create_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., replicas: _Optional[int] = ...) -> None: ...

class WeightOptions(_message.Message):
    __slots__ = ("name", "bias", "request_id", "replicas", "replaces")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    name: str
    bias: _tensor_pb2.Tensor
    request_id: str
    replicas: int
    replaces: str
    def __init__(self, name: _Optional[str] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., request_id: _Optional[str] = ..., replicas: _Optional[int] = ..., replaces: _Optional[str] = ...) -> None: ...

class QuantizeRequest(_message.Message):
    __slots__ = ("sources", "scheme", "rule", "method", "scale_dtype", "tensor_scale", "g_idx", "prune_share", "keep", "delivery", "hessian", "act_order", "damping", "input_absmax", "positive_scales")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SCALE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SCALE_FIELD_NUMBER: _ClassVar[int]
    G_IDX_FIELD_NUMBER: _ClassVar[int]
    PRUNE_SHARE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    HESSIAN_FIELD_NUMBER: _ClassVar[int]
    ACT_ORDER_FIELD_NUMBER: _ClassVar[int]
    DAMPING_FIELD_NUMBER: _ClassVar[int]
    INPUT_ABSMAX_FIELD_NUMBER: _ClassVar[int]
    POSITIVE_SCALES_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    scheme: _quantized_pb2.Scheme
    rule: str
    method: str
    scale_dtype: _tensor_pb2.DataType
    tensor_scale: float
    g_idx: _tensor_pb2.Tensor
    prune_share: float
    keep: WeightOptions
    delivery: _tensor_pb2.Delivery
    hessian: _tensor_pb2.Tensor
    act_order: bool
    damping: float
    input_absmax: float
    positive_scales: bool
    def __init__(self, sources: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., scheme: _Optional[_Union[_quantized_pb2.Scheme, _Mapping]] = ..., rule: _Optional[str] = ..., method: _Optional[str] = ..., scale_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., tensor_scale: _Optional[float] = ..., g_idx: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., prune_share: _Optional[float] = ..., keep: _Optional[_Union[WeightOptions, _Mapping]] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ..., hessian: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., act_order: _Optional[bool] = ..., damping: _Optional[float] = ..., input_absmax: _Optional[float] = ..., positive_scales: _Optional[bool] = ...) -> None: ...

class QuantizeLoss(_message.Message):
    __slots__ = ("relative_rms_error", "max_abs_error", "dropped_nonzeros", "source_norm")
    RELATIVE_RMS_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ABS_ERROR_FIELD_NUMBER: _ClassVar[int]
    DROPPED_NONZEROS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_NORM_FIELD_NUMBER: _ClassVar[int]
    relative_rms_error: float
    max_abs_error: float
    dropped_nonzeros: int
    source_norm: float
    def __init__(self, relative_rms_error: _Optional[float] = ..., max_abs_error: _Optional[float] = ..., dropped_nonzeros: _Optional[int] = ..., source_norm: _Optional[float] = ...) -> None: ...

class QuantizeResult(_message.Message):
    __slots__ = ("quantized", "loss")
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    quantized: _quantized_pb2.Quantized
    loss: QuantizeLoss
    def __init__(self, quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., loss: _Optional[_Union[QuantizeLoss, _Mapping]] = ...) -> None: ...

class QuantizeResponse(_message.Message):
    __slots__ = ("results", "weight", "run", "notes")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[QuantizeResult]
    weight: Weight
    run: RunInfo
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, results: _Optional[_Iterable[_Union[QuantizeResult, _Mapping]]] = ..., weight: _Optional[_Union[Weight, _Mapping]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class PackRequest(_message.Message):
    __slots__ = ("quantized", "weight", "layout", "delivery")
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    quantized: _quantized_pb2.Quantized
    weight: WeightRef
    layout: str
    delivery: _tensor_pb2.Delivery
    def __init__(self, quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., weight: _Optional[_Union[WeightRef, _Mapping]] = ..., layout: _Optional[str] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ...) -> None: ...

class PackResponse(_message.Message):
    __slots__ = ("tensors", "notes", "run")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.MessageMap[str, _tensor_pb2.Tensor]
    notes: _containers.RepeatedScalarFieldContainer[str]
    run: RunInfo
    def __init__(self, tensors: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., notes: _Optional[_Iterable[str]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ...) -> None: ...

class UnpackRequest(_message.Message):
    __slots__ = ("tensors", "layout", "shape", "scheme", "delivery")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.MessageMap[str, _tensor_pb2.Tensor]
    layout: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    scheme: _quantized_pb2.Scheme
    delivery: _tensor_pb2.Delivery
    def __init__(self, tensors: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., layout: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., scheme: _Optional[_Union[_quantized_pb2.Scheme, _Mapping]] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ...) -> None: ...

class UnpackResponse(_message.Message):
    __slots__ = ("quantized", "notes", "run")
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    quantized: _quantized_pb2.Quantized
    notes: _containers.RepeatedScalarFieldContainer[str]
    run: RunInfo
    def __init__(self, quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ...) -> None: ...

class DequantizeRequest(_message.Message):
    __slots__ = ("quantized", "weight", "dtype", "delivery")
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    quantized: _quantized_pb2.Quantized
    weight: WeightRef
    dtype: _tensor_pb2.DataType
    delivery: _tensor_pb2.Delivery
    def __init__(self, quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., weight: _Optional[_Union[WeightRef, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ...) -> None: ...

class DequantizeResponse(_message.Message):
    __slots__ = ("tensor", "run")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    run: RunInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("weights", "bias", "activation")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[WeightRef]
    bias: _tensor_pb2.Tensor
    activation: Activation
    def __init__(self, weights: _Optional[_Iterable[_Union[WeightRef, _Mapping]]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., activation: _Optional[_Union[Activation, str]] = ...) -> None: ...

class Chain(_message.Message):
    __slots__ = ("layers",)
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    def __init__(self, layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ...) -> None: ...

class GemmRequest(_message.Message):
    __slots__ = ("x", "quantized", "weight", "chain", "bias", "out_dtype", "input_scale", "input_scaling", "out_scale", "delivery", "top_k", "expert_ids", "mask")
    X_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALING_FIELD_NUMBER: _ClassVar[int]
    OUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    EXPERT_IDS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    x: _tensor_pb2.Tensor
    quantized: _quantized_pb2.Quantized
    weight: WeightRef
    chain: Chain
    bias: _tensor_pb2.Tensor
    out_dtype: _tensor_pb2.DataType
    input_scale: float
    input_scaling: InputScaling
    out_scale: float
    delivery: _tensor_pb2.Delivery
    top_k: int
    expert_ids: _tensor_pb2.Tensor
    mask: _tensor_pb2.Tensor
    def __init__(self, x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., weight: _Optional[_Union[WeightRef, _Mapping]] = ..., chain: _Optional[_Union[Chain, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., input_scale: _Optional[float] = ..., input_scaling: _Optional[_Union[InputScaling, str]] = ..., out_scale: _Optional[float] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ..., top_k: _Optional[int] = ..., expert_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class GemmResponse(_message.Message):
    __slots__ = ("y", "run", "indices")
    Y_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    y: _tensor_pb2.Tensor
    run: RunInfo
    indices: _tensor_pb2.Tensor
    def __init__(self, y: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ..., indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class MoeRequest(_message.Message):
    __slots__ = ("x", "up", "down", "expert_ids", "expert_weights", "activation", "out_dtype", "input_scaling", "delivery")
    X_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    EXPERT_IDS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALING_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    x: _tensor_pb2.Tensor
    up: WeightRef
    down: WeightRef
    expert_ids: _tensor_pb2.Tensor
    expert_weights: _tensor_pb2.Tensor
    activation: Activation
    out_dtype: _tensor_pb2.DataType
    input_scaling: InputScaling
    delivery: _tensor_pb2.Delivery
    def __init__(self, x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., up: _Optional[_Union[WeightRef, _Mapping]] = ..., down: _Optional[_Union[WeightRef, _Mapping]] = ..., expert_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., expert_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., activation: _Optional[_Union[Activation, str]] = ..., out_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., input_scaling: _Optional[_Union[InputScaling, str]] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ...) -> None: ...

class MoeResponse(_message.Message):
    __slots__ = ("y", "run")
    Y_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    y: _tensor_pb2.Tensor
    run: RunInfo
    def __init__(self, y: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ...) -> None: ...

class StreamGemmRequest(_message.Message):
    __slots__ = ("id", "gemm", "timeout_seconds", "request_id", "traceparent", "tracestate", "moe", "segments")
    ID_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    MOE_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    gemm: GemmRequest
    timeout_seconds: float
    request_id: str
    traceparent: str
    tracestate: str
    moe: MoeRequest
    segments: str
    def __init__(self, id: _Optional[int] = ..., gemm: _Optional[_Union[GemmRequest, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., moe: _Optional[_Union[MoeRequest, _Mapping]] = ..., segments: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "request_id")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    request_id: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class StreamGemmResponse(_message.Message):
    __slots__ = ("id", "gemm", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: int
    gemm: GemmResponse
    failure: Failure
    def __init__(self, id: _Optional[int] = ..., gemm: _Optional[_Union[GemmResponse, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class CreateWeightRequest(_message.Message):
    __slots__ = ("blocks", "options")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[_quantized_pb2.Quantized]
    options: WeightOptions
    def __init__(self, blocks: _Optional[_Iterable[_Union[_quantized_pb2.Quantized, _Mapping]]] = ..., options: _Optional[_Union[WeightOptions, _Mapping]] = ...) -> None: ...

class CreateWeightResponse(_message.Message):
    __slots__ = ("weight", "run")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    weight: Weight
    run: RunInfo
    def __init__(self, weight: _Optional[_Union[Weight, _Mapping]] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ...) -> None: ...

class GetWeightRequest(_message.Message):
    __slots__ = ("weight", "include_tensors", "delivery")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    weight: WeightRef
    include_tensors: bool
    delivery: _tensor_pb2.Delivery
    def __init__(self, weight: _Optional[_Union[WeightRef, _Mapping]] = ..., include_tensors: _Optional[bool] = ..., delivery: _Optional[_Union[_tensor_pb2.Delivery, str]] = ...) -> None: ...

class GetWeightResponse(_message.Message):
    __slots__ = ("weight", "quantized", "bias", "owner")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    weight: Weight
    quantized: _quantized_pb2.Quantized
    bias: _tensor_pb2.Tensor
    owner: str
    def __init__(self, weight: _Optional[_Union[Weight, _Mapping]] = ..., quantized: _Optional[_Union[_quantized_pb2.Quantized, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., owner: _Optional[str] = ...) -> None: ...

class ListWeightsRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListWeightsResponse(_message.Message):
    __slots__ = ("weights", "next_page_token")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[Weight]
    next_page_token: str
    def __init__(self, weights: _Optional[_Iterable[_Union[Weight, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteWeightRequest(_message.Message):
    __slots__ = ("weight",)
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    weight: WeightRef
    def __init__(self, weight: _Optional[_Union[WeightRef, _Mapping]] = ...) -> None: ...

class DeleteWeightResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CreateBufferRequest(_message.Message):
    __slots__ = ("size_bytes",)
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    def __init__(self, size_bytes: _Optional[int] = ...) -> None: ...

class CreateBufferResponse(_message.Message):
    __slots__ = ("id", "lease_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    lease_seconds: float
    def __init__(self, id: _Optional[str] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class WriteBufferRequest(_message.Message):
    __slots__ = ("id", "offset", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: str
    offset: int
    data: bytes
    def __init__(self, id: _Optional[str] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteBufferResponse(_message.Message):
    __slots__ = ("written_bytes",)
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    written_bytes: int
    def __init__(self, written_bytes: _Optional[int] = ...) -> None: ...

class ReadBufferRequest(_message.Message):
    __slots__ = ("id", "offset", "size_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    offset: int
    size_bytes: int
    def __init__(self, id: _Optional[str] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class ReadBufferResponse(_message.Message):
    __slots__ = ("offset", "data")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    offset: int
    data: bytes
    def __init__(self, offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class DeleteBufferRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteBufferResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "devices", "schemes", "kernels", "limits", "has_store", "instance_id")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SCHEMES_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    HAS_STORE_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    version: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    schemes: _containers.RepeatedCompositeFieldContainer[SchemeInfo]
    kernels: _containers.RepeatedCompositeFieldContainer[KernelSupport]
    limits: Limits
    has_store: bool
    instance_id: str
    def __init__(self, version: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., schemes: _Optional[_Iterable[_Union[SchemeInfo, _Mapping]]] = ..., kernels: _Optional[_Iterable[_Union[KernelSupport, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., has_store: _Optional[bool] = ..., instance_id: _Optional[str] = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ("name", "model", "compute_capability", "kernel_capability", "memory_total_bytes", "memory_used_bytes", "disabled_kernels", "memory_budget_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    KERNEL_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISABLED_KERNELS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    compute_capability: int
    kernel_capability: int
    memory_total_bytes: int
    memory_used_bytes: int
    disabled_kernels: _containers.RepeatedScalarFieldContainer[str]
    memory_budget_bytes: int
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., compute_capability: _Optional[int] = ..., kernel_capability: _Optional[int] = ..., memory_total_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., disabled_kernels: _Optional[_Iterable[str]] = ..., memory_budget_bytes: _Optional[int] = ...) -> None: ...

class SchemeInfo(_message.Message):
    __slots__ = ("name", "codes", "activations", "group_sizes", "sparsities", "rules", "layouts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZES_FIELD_NUMBER: _ClassVar[int]
    SPARSITIES_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    codes: str
    activations: str
    group_sizes: _containers.RepeatedScalarFieldContainer[int]
    sparsities: _containers.RepeatedScalarFieldContainer[_quantized_pb2.Sparsity]
    rules: _containers.RepeatedScalarFieldContainer[str]
    layouts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., codes: _Optional[str] = ..., activations: _Optional[str] = ..., group_sizes: _Optional[_Iterable[int]] = ..., sparsities: _Optional[_Iterable[_Union[_quantized_pb2.Sparsity, str]]] = ..., rules: _Optional[_Iterable[str]] = ..., layouts: _Optional[_Iterable[str]] = ...) -> None: ...

class KernelSupport(_message.Message):
    __slots__ = ("scheme", "sparsity", "compute_capability", "kernel", "native", "run_on_hardware")
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    SPARSITY_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FIELD_NUMBER: _ClassVar[int]
    RUN_ON_HARDWARE_FIELD_NUMBER: _ClassVar[int]
    scheme: str
    sparsity: _quantized_pb2.Sparsity
    compute_capability: int
    kernel: str
    native: bool
    run_on_hardware: bool
    def __init__(self, scheme: _Optional[str] = ..., sparsity: _Optional[_Union[_quantized_pb2.Sparsity, str]] = ..., compute_capability: _Optional[int] = ..., kernel: _Optional[str] = ..., native: _Optional[bool] = ..., run_on_hardware: _Optional[bool] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_tensor_bytes", "max_buffer_bytes", "max_name_bytes", "max_output_bytes", "buffer_lease_seconds")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_TENSOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_NAME_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_tensor_bytes: int
    max_buffer_bytes: int
    max_name_bytes: int
    max_output_bytes: int
    buffer_lease_seconds: float
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_tensor_bytes: _Optional[int] = ..., max_buffer_bytes: _Optional[int] = ..., max_name_bytes: _Optional[int] = ..., max_output_bytes: _Optional[int] = ..., buffer_lease_seconds: _Optional[float] = ...) -> None: ...
