"""libquantd_kernels.so, through ctypes. library/include/quantd/kernels.h documents it."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from quantd import _programs
from quantd._arrays import DTYPES
from quantd._credentials import File
from quantd._errors import Error, status_code
from quantd._values import Quantized, TensorScale

CPU = -1
DTYPE_NUMBERS = {dtype.name: number for number, dtype in enumerate(DTYPES.values(), 1)}

# A call's quantd_gemm_args is packed from parts that a like call has left, which is several times
# as fast as filling a Structure.
ROWS = struct.Struct("=i4xqqqq")
"""A quantd_rows without its address."""
OPTIONS = struct.Struct("=iiifif")
"""From top_k to out_scale."""
_OPERAND = f"Q{ROWS.size}s"
GEMM_ARGS = struct.Struct(f"={4 * _OPERAND}{OPTIONS.size}sQQQ{2 * _OPERAND}")
MOE_ARGS = struct.Struct(f"={4 * _OPERAND}iiQQQ")

_TENSORS = [
    "codes",
    "scales",
    "zeros",
    "offsets",
    "g_idx",
    "channel_scales",
    "kept_positions",
    "block_row_starts",
    "block_columns",
]
_SPARSITIES = {None: 0, "2:4": 1, "block": 2}


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("shape", c_int64 * 3))


class _Scale(ctypes.Structure):
    _fields_ = (("value", c_float), ("divides", c_int32))


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("scheme", c_char_p),
        *((name, c_int64) for name in ("n", "k")),
        *((name, c_int32) for name in ("group_size", "sparsity", "block_size")),
        *((name, _Tensor) for name in _TENSORS),
        *((name, _Scale) for name in ("tensor_scale", "input_scale")),
        ("bias", _Tensor),
        *((name, c_int32) for name in ("experts", "input_group_size")),
        ("expert_scales", _Tensor),
    )


_RESULT = POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "gpu_count": (c_int32,),
    "weight_load": (c_int32, POINTER(_Matrix), c_int32, _RESULT),
    "weight_map": (c_int32, c_char_p, c_char_p, c_char_p, c_int32, c_double, _RESULT),
    "weight_stack": (c_int32, POINTER(c_void_p), c_int32, _RESULT),
    "weight_kernel": (c_char_p, c_void_p),
    "weight_wait": (c_int32, c_void_p),
    "weight_close": (None, c_void_p),
    "gemm_workspace": (c_int32, c_void_p, c_char_p, POINTER(c_size_t)),
    "moe_workspace": (c_int32, c_void_p, c_void_p, c_char_p, POINTER(c_size_t)),
    "moe": (c_int32, c_void_p, c_void_p, c_char_p),
    "gemm": (c_int32, c_void_p, c_char_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(_programs.kernel_library())
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(loaded, f"quantd_{name}")
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"attaching needs libquantd_kernels.so ({error}); install quantd's Linux wheel, or put "
            "the bin folder of its archive on PATH",
        ) from None
    return loaded


def check(status: int) -> None:
    if status:
        raise Error(status_code(status), library().quantd_last_error().decode(errors="replace"))


class LibraryWeight:
    """A quantd_weight. It is closed when this is collected, so never under a call that holds it."""

    def __init__(self, function: str, *arguments: object) -> None:
        self.pointer = c_void_p()
        self._close: Callable[[object], None] = lambda _: None
        check(getattr(library(), function)(*arguments, byref(self.pointer)))
        self._close = library().quantd_weight_close
        self.gemm, self.moe = library().quantd_gemm, library().quantd_moe

    def __del__(self) -> None:
        self._close(self.pointer)

    @classmethod
    def load(cls, q: Quantized, device: int) -> "LibraryWeight":
        """`q` comes from `fetch`."""
        *experts, n, k = q.shape
        matrix = _Matrix(q.scheme.encode(), n, k, q.group_size or 0, _SPARSITIES[q.sparsity])
        matrix.block_size, matrix.input_group_size = q.block_size or 0, q.input_group_size or 0
        matrix.experts = experts[0] if experts else 0
        arrays: list[NDArray[Any]] = []
        for name in (*_TENSORS, "bias", "expert_scales"):
            if (value := getattr(q, name)) is not None:
                arrays.append(array := np.ascontiguousarray(value))
                dtype = DTYPE_NUMBERS[array.dtype.name]
                setattr(matrix, name, _Tensor(array.ctypes.data, dtype, array.ndim, array.shape))
        for name in ("tensor_scale", "input_scale"):
            if isinstance(scale := getattr(q, name), TensorScale):
                setattr(matrix, name, _Scale(scale.value, scale.divides))
        return cls("quantd_weight_load", matrix, device)

    @classmethod
    def map(
        cls, socket: File, token: str, weight_id: str, device: int, timeout: float | None
    ) -> "LibraryWeight":
        words = os.fsencode(socket), token.encode(), weight_id.encode()
        return cls("quantd_weight_map", *words, device, timeout or 0)

    @classmethod
    def stack(cls, parts: Sequence["LibraryWeight"]) -> "LibraryWeight":
        pointers = (c_void_p * len(parts))(*(part.pointer for part in parts))
        return cls("quantd_weight_stack", pointers, len(parts))

    def kernel(self) -> str:
        return str(library().quantd_weight_kernel(self.pointer).decode())

    def workspace_bytes(self, args: bytes) -> int:
        size = c_size_t()
        check(library().quantd_gemm_workspace(self.pointer, args, byref(size)))
        return size.value

    def moe_workspace_bytes(self, down: "LibraryWeight", args: bytes) -> int:
        size = c_size_t()
        check(library().quantd_moe_workspace(self.pointer, down.pointer, args, byref(size)))
        return size.value

    def wait(self) -> None:
        check(library().quantd_weight_wait(self.pointer))
