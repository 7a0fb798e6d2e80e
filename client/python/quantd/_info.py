"""What a daemon says of itself. proto/quantd/v1/service.proto documents each field."""

from dataclasses import dataclass

from quantd._values import Sparsity


@dataclass(frozen=True)
class DeviceInfo:
    """One device of the pool."""

    name: str
    model: str
    compute_capability: int
    kernel_capability: int
    memory_total_bytes: int
    memory_used_bytes: int
    disabled_kernels: tuple[str, ...]
    memory_budget_bytes: int


@dataclass(frozen=True)
class SchemeInfo:
    """What a scheme means, and what can be done with it."""

    name: str
    codes: str
    activations: str
    group_sizes: tuple[int, ...]
    sparsities: tuple[Sparsity, ...]
    rules: tuple[str, ...]
    layouts: tuple[str, ...]


@dataclass(frozen=True)
class KernelSupport:
    """How one GPU architecture multiplies by one scheme."""

    scheme: str
    sparsity: Sparsity | None
    compute_capability: int
    kernel: str
    native: bool
    run_on_hardware: bool


@dataclass(frozen=True)
class Limits:
    """What the daemon refuses with RESOURCE_EXHAUSTED."""

    max_message_bytes: int
    max_tensor_bytes: int
    max_buffer_bytes: int
    max_name_bytes: int
    max_output_bytes: int
    buffer_lease_seconds: float


@dataclass(frozen=True)
class ServerInfo:
    """The daemon's version, devices, schemes, kernels and limits."""

    version: str
    devices: tuple[DeviceInfo, ...]
    schemes: tuple[SchemeInfo, ...]
    kernels: tuple[KernelSupport, ...]
    limits: Limits
    has_store: bool
