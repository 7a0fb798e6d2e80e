"""The values that calls take and return."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal, TypeAlias

from quantd._arrays import Array

Sparsity: TypeAlias = Literal["2:4", "block"]
InputScaling: TypeAlias = Literal["per_token", "per_tensor", "compressed_tensors", "torchao"]
Activation: TypeAlias = Literal[
    "relu",
    "gelu",
    "silu",
    "squared_relu",
    "gated_silu",
    "gated_gelu",
    "gated_gelu_tanh",
    "clamped_swiglu",
]


@dataclass(frozen=True)
class TensorScale:
    """One factor for a whole tensor, with its convention. `float()` gives it as a multiplier."""

    value: float
    divides: bool = False

    def __float__(self) -> float:
        return 1 / self.value if self.divides else float(self.value)


@dataclass(frozen=True)
class Loss:
    """How far a quantized matrix is from its source, pruning included."""

    relative_rms_error: float
    max_abs_error: float
    dropped_nonzeros: int


@dataclass(eq=False, repr=False, kw_only=True)
class Quantized:
    """A quantized matrix [N, K] in the plain form, as proto/quantd/v1/quantized.proto defines it.

    With experts it is [E, N, K], and each of its arrays has that leading axis.

    Build one, or change one with `dataclasses.replace`; the daemon checks it when it is used.
    """

    scheme: str
    shape: tuple[int, ...]
    codes: Array
    scales: Array | None = None
    zeros: Array | None = None
    offsets: Array | None = None
    g_idx: Array | None = None
    channel_scales: Array | None = None
    kept_positions: Array | None = None
    block_row_starts: Array | None = None
    block_columns: Array | None = None
    expert_scales: Array | None = None
    tensor_scale: TensorScale | float | None = None
    input_scale: TensorScale | float | None = None
    group_size: int | None = None
    sparsity: Sparsity | None = None
    block_size: int | None = None
    input_group_size: int | None = None
    if TYPE_CHECKING:
        bias: Array | None = None
        """[N] or [E, N], from `fetch`. `put` keeps it and `gemm` adds it, unless given another."""
    else:  # `dataclasses.replace` keeps it, though it is no field of the plain form.
        bias: dataclasses.InitVar[Array | None] = None

        def __post_init__(self, bias: Array | None) -> None:
            self.bias = bias

    loss: Loss | None = dataclasses.field(default=None, init=False)
    """Set by `Client.quantize`. `dataclasses.replace` drops it, as it may no longer hold."""

    @property
    def symmetric(self) -> bool:
        return self.zeros is None and self.offsets is None

    def __repr__(self) -> str:
        def brief(value: Array) -> str:
            return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)

        parts = (f"{key}={brief(value)}" for key, value in vars(self).items() if value is not None)
        return f"Quantized({', '.join(parts)})"


@dataclass(frozen=True)
class Weight:
    """Describes an immutable matrix that lives in the daemon. Calls refer to it by its id."""

    id: str
    name: str
    scheme: str
    shape: tuple[int, ...]
    group_size: int
    symmetric: bool
    sparsity: Sparsity | None
    block_size: int | None
    has_bias: bool
    size_bytes: int
    devices: tuple[str, ...]
    create_time: datetime
    replicas: int
    input_group_size: int | None = None


class Id(str):
    """A string that is known to be a weight's id, and so is not taken for a name."""

    __slots__ = ()


@dataclass(frozen=True)
class Run:
    """Where a call ran, which weights answered, and the time of each stage inside the daemon."""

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
    weight_ids: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Layer:
    """One step of `Client.chain`.

    Attributes:
        weights: A weight, its name or its id; or a list of them that take the same input, and
            whose outputs lie side by side.
        bias: One value for each output, in place of the weights' own biases.
        activation: "gated_silu" is the SiLU of the first half of each row times its second half.
            The other gated ones and gpt-oss's "clamped_swiglu" halve the width too.
    """

    weights: Weight | str | Sequence[Weight | str]
    _: dataclasses.KW_ONLY
    bias: Array = None
    activation: Activation | None = None


Matrix: TypeAlias = Quantized | Weight | str
"""A matrix in hand, a weight in the daemon, or a weight's name or id."""
