"""Reaches the memory and the streams of the caller's arrays. Imports none of their libraries."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from quantd._arrays import Array, to_floats, to_mask, to_numpy
from quantd._errors import bad_value, invalid

Layout: TypeAlias = tuple[Any, Any, tuple[int, ...], tuple[int, ...] | None, int]
"""The device, dtype, shape and strides of an array, and the bytes in a unit of those.

The first two give their names to `str`, perhaps after "torch.". Strides of None mean row-major.
"""

View: TypeAlias = tuple[object, int, Layout]
"""What keeps the memory alive, the address of the first element, and the layout."""

_DLPACK_CPUS, _DLPACK_GPUS = (1, 3), (2, 13)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_E4M3 = 10
# What __dlpack__ takes for CUDA's default stream, and for no wait at all.
_DEFAULT_STREAM, _NO_STREAM = 1, -1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Framework:
    """Any with DLPack and the array API, such as JAX. Those give us no stream to run on.

    Attributes:
        has_streams: If not, a call uses CUDA's default stream, and waits for its result.
    """

    has_streams = False
    _export_stream = _DEFAULT_STREAM

    def view(self, name: str, array: Array) -> View:
        """Converts an array that the kernels cannot read as it is, such as one of float64."""
        owner, address, layout = self.view_as_it_is(name, array)
        if layout[1] != "float64":
            return owner, address, layout
        space = self._namespace(array)
        return self.view_as_it_is(name, space.asarray(array, dtype=space.float32))

    def view_integers(self, name: str, array: Array) -> View:
        return self.view_as_it_is(name, array)

    def pack_bits(self, bools: Array) -> Array:
        """Eight of the last axis to a byte, from the lowest bit. It stays on their device."""
        space, (*rows, n) = self._namespace(bools), bools.shape
        gap = space.zeros((*rows, -n % 8), dtype=bools.dtype, device=bools.device)
        octets = space.reshape(space.concat([bools, gap], axis=-1), (*rows, -(-n // 8), 8))
        powers = 1 << space.arange(8, dtype=space.uint8, device=bools.device)
        return space.sum(octets * powers, axis=-1, dtype=space.uint8)

    def view_to_write(self, name: str, array: Array) -> View:
        if type(array).__module__.startswith("jax"):
            raise invalid(f"{name} is a JAX array, which must not change; leave it out")
        return self.view_as_it_is(name, array)

    def view_as_it_is(self, name: str, array: Array) -> View:
        try:
            kind, number = array.__dlpack_device__()
            capsule = array.__dlpack__(stream=self._export_stream if kind in _DLPACK_GPUS else None)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise invalid(f"{name} is no array that DLPack can pass: {error}") from None
        tensor = _open_capsule(capsule, b"dltensor").contents
        device = f"cuda:{number}" if kind in _DLPACK_GPUS else f"DLPack's device {int(kind)}"
        dtype = f"{_DLPACK_KINDS.get(tensor.code, 'other')}{tensor.bits}"
        layout = (
            "cpu" if kind in _DLPACK_CPUS else device,
            "float8_e4m3fn" if tensor.code == _DLPACK_E4M3 else dtype,
            tuple(tensor.shape[: tensor.ndim]),
            tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
            tensor.bits // 8,
        )
        return (array, capsule), tensor.data + tensor.byte_offset, layout

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> tuple[Array, int]:
        """A new row-major array on the device of `like`, and its address."""
        space = self._namespace(like)
        array = space.empty(shape, dtype=getattr(space, dtype), device=like.device)
        return array, self.view_as_it_is("the result", array)[1]

    def index_type(self, like: Array) -> str:
        """JAX has no int64 by default."""
        found = self._namespace(like).__array_namespace_info__().default_dtypes()["indexing"]
        return "int32" if "32" in str(found) else "int64"

    def row_major(self, array: Array) -> Array:
        space = self._namespace(array)
        return space.reshape(space.reshape(array, (-1,), copy=True), array.shape)

    def stream(self, gpu: int) -> int:
        return 0

    def _namespace(self, array: Array) -> Any:
        if not hasattr(array, "__array_namespace__"):
            raise bad_value("x", array, "an array of NumPy, torch, CuPy, JAX or the array API")
        return array.__array_namespace__()


class _NumPy(Framework):
    """Its DLPack lacks the types of ml_dtypes."""

    def view(self, name: str, array: Array) -> View:
        array = to_floats(name, array)
        return self.view_as_it_is(name, array.astype(array.dtype.newbyteorder("="), copy=False))

    def view_integers(self, name: str, array: Array) -> View:
        array = to_numpy(name, array)
        return self.view_as_it_is(name, array.astype(array.dtype.newbyteorder("="), copy=False))

    def pack_bits(self, bools: Array) -> Array:
        return to_mask(bools, None)

    def view_to_write(self, name: str, array: Array) -> View:
        if not (isinstance(array, np.ndarray) and array.flags.writeable and array.dtype.isnative):
            raise bad_value(name, array, "a writable array in this machine's byte order")
        return self.view_as_it_is(name, array)

    def view_as_it_is(self, name: str, array: Array) -> View:
        return array, array.ctypes.data, ("cpu", array.dtype, array.shape, array.strides, 1)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> tuple[Array, int]:
        array = np.empty(shape, dtype)
        return array, array.ctypes.data

    def index_type(self, like: Array) -> str:
        return "int64"

    def row_major(self, array: Array) -> Array:
        return np.array(array, order="C")


class _CuPy(Framework):
    has_streams = True
    _export_stream = _NO_STREAM

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def pack_bits(self, bools: Array) -> Array:
        """Its `packbits` has no axis."""
        *rows, n = bools.shape
        with bools.device:
            padded = self._cupy.zeros((*rows, n + -n % 8), bool)
            padded[..., :n] = bools
            return self._cupy.packbits(padded, bitorder="little").reshape(*rows, -(-n // 8))

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> tuple[Array, int]:
        with like.device:
            array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr

    def index_type(self, like: Array) -> str:
        return "int64"

    def row_major(self, array: Array) -> Array:
        with array.device:
            return array.copy(order="C")

    def stream(self, gpu: int) -> int:
        with self._cupy.cuda.Device(gpu):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def _namespace(self, array: Array) -> Any:
        return self._cupy


class _Torch(Framework):
    """Asks a tensor directly what DLPack would say, which takes a fraction of the time."""

    has_streams = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def view(self, name: str, array: Array) -> View:
        if array.dtype is self._torch.float64:
            array = array.float()
        return self.view_as_it_is(name, array.resolve_neg() if array.is_neg() else array)

    def view_to_write(self, name: str, array: Array) -> View:
        if array.requires_grad or array.is_neg():
            raise invalid(f"{name} requires a gradient, or is a negated view; use a plain tensor")
        self._torch.autograd.graph.increment_version(array)
        return self.view_as_it_is(name, array)

    def view_as_it_is(self, name: str, array: Array) -> View:
        try:
            layout = array.device, array.dtype, array.shape, array.stride(), array.element_size()
            return array, array.data_ptr(), layout
        except RuntimeError as error:
            raise invalid(f"{name} is not a dense array: {error}") from None

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> tuple[Array, int]:
        # Torch parses the keyword faster than a tuple in its place.
        array = self._torch.empty(size=shape, dtype=getattr(self._torch, dtype), device=like.device)
        return array, array.data_ptr()

    def index_type(self, like: Array) -> str:
        return "int64"

    def row_major(self, array: Array) -> Array:
        return array.contiguous()

    def stream(self, gpu: int) -> int:
        return self._torch._C._cuda_getCurrentRawStream(gpu)  # type: ignore[no-any-return]

    def _namespace(self, array: Array) -> Any:
        return self._torch


def _find_framework(kind: type) -> Framework:
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _Torch()
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _CuPy()
    is_foreign = hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray)
    return Framework() if is_foreign else _NumPy()


framework_of: Callable[[type], Framework] = functools.cache(_find_framework)
