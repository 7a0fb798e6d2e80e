"""Turns the caller's arrays into the bytes of the wire, and back. Never imports torch."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantd._errors import bad_value, invalid
from quantd.v1 import tensor_pb2

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""

DType: TypeAlias = Any
"""A name such as "bfloat16", or a dtype of NumPy, ml_dtypes or torch."""

DTYPES: dict[tensor_pb2.DataType, np.dtype[Any]] = {
    tensor_pb2.DATA_TYPE_FLOAT32: np.dtype(np.float32),
    tensor_pb2.DATA_TYPE_FLOAT16: np.dtype(np.float16),
    tensor_pb2.DATA_TYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    tensor_pb2.DATA_TYPE_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    tensor_pb2.DATA_TYPE_INT8: np.dtype(np.int8),
    tensor_pb2.DATA_TYPE_UINT8: np.dtype(np.uint8),
    tensor_pb2.DATA_TYPE_INT16: np.dtype(np.int16),
    tensor_pb2.DATA_TYPE_INT32: np.dtype(np.int32),
    tensor_pb2.DATA_TYPE_INT64: np.dtype(np.int64),
}
_DATA_TYPES = {dtype: data_type for data_type, dtype in DTYPES.items()}
_NAMES = {dtype: dtype.name for dtype in DTYPES.values()}  # NumPy works `name` out on each use.
_BY_NAME = {dtype.name: data_type for data_type, dtype in DTYPES.items()}
# NumPy and torch exchange these types only as integers of the same width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}


def parse_dtype(name: str, dtype: DType) -> tensor_pb2.DataType:
    """Returns the wire type for the argument `name`, which may be None."""
    if dtype is None:
        return tensor_pb2.DATA_TYPE_UNSPECIFIED
    try:
        is_torch = str(dtype).startswith("torch.")
        return _BY_NAME[str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError):
        raise bad_value(name, dtype, "float16, bfloat16 or float32") from None


def data_type_of(array: "Source") -> "tensor_pb2.DataType | None":
    dtype = array.dtype
    return _DATA_TYPES.get(dtype if dtype.isnative else dtype.newbyteorder())


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_torch(tensor: Array) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _CARRIERS:
        return tensor.numpy(force=True)
    carrier = getattr(sys.modules["torch"], _CARRIERS[name])
    return tensor.detach().resolve_neg().view(carrier).numpy(force=True).view(name)


def to_numpy(name: str, value: Array) -> NDArray[Any]:
    """Returns `value` in a type that the wire has, without a copy if it is in one already.

    float64 is rounded to float32, the widest type that the daemon computes in, and uint32 is taken
    as the bit patterns of int32 words.
    """
    if isinstance(value, np.ma.MaskedArray):
        raise invalid(f"{name} is a masked array; say what the gaps hold with .filled()")
    try:
        array = np.asarray(_from_torch(value) if _is_torch(value) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(f"{name} is not a dense array: {error}") from None
    if array.dtype.type is np.float64:
        try:
            with np.errstate(over="raise", under="ignore"):
                return array.astype(np.float32)
        except FloatingPointError:
            raise invalid(f"{name} holds a float64 beyond float32's range; scale it down") from None
    if array.dtype.kind == "u" and array.itemsize == 4:
        return array.view(array.dtype.str.replace("u", "i"))
    if array.dtype == object:
        raise bad_value(name, value, "an array of numbers")
    if data_type_of(array) is None:
        raise invalid(f"{name} has dtype {array.dtype}; use one of {', '.join(_BY_NAME)}")
    return array


def to_floats(name: str, value: Array) -> NDArray[Any]:
    """`to_numpy` for an argument that holds real numbers, where a list may spell them as ints."""
    array = to_numpy(name, value)
    is_int_list = isinstance(value, list | tuple) and array.dtype == np.int64
    return array.astype(np.float32) if is_int_list else array


class GpuTensor:
    """A torch tensor that leaves its GPU piece by piece, and looks like NumPy's array till then."""

    def __init__(self, tensor: Array) -> None:
        self._tensor = tensor
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        self.shape = tuple(tensor.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: int | slice) -> "GpuTensor":
        return GpuTensor(self._tensor[rows])

    def copy_to(self, target: NDArray[np.uint8]) -> None:
        on_host = sys.modules["torch"].from_numpy(target)
        on_host.view(self._tensor.dtype).view(self.shape).copy_(self._tensor)


Source: TypeAlias = NDArray[Any] | GpuTensor


def to_source(name: str, value: Array) -> Source:
    """`to_floats` for a matrix that may be large."""
    if not (_is_torch(value) and value.is_cuda and value.ndim in (2, 3)):
        return to_floats(name, value)
    torch = sys.modules["torch"]
    is_float = value.dtype in (torch.float16, torch.bfloat16, torch.float32)
    if not is_float or value.layout != torch.strided or value.numel() == 0:
        return to_floats(name, value)
    torch.cuda.current_stream(value.device).synchronize()  # Another thread may do the copying.
    return GpuTensor(value.detach())


def to_indices(name: str, value: Array) -> NDArray[Any]:
    """`to_numpy` for int32 indices, which NumPy and torch make as int64."""
    array = to_numpy(name, value)
    if array.dtype.name != "int64":
        return array
    narrow = array.astype(np.int32)
    if not np.array_equal(narrow, array):
        raise bad_value(f"an element of {name}", int(array[narrow != array][0]), "an int32")
    return narrow


def to_bools_or_bits(value: Array) -> NDArray[Any]:
    """For a mask."""
    try:
        array = np.asarray(_from_torch(value) if _is_torch(value) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(f"mask is not a dense array: {error}") from None
    if array.dtype not in (np.bool_, np.uint8):
        raise bad_value("mask.dtype", str(array.dtype), "bool, or uint8 for packed bits")
    return array


def check_mask_shape(shape: tuple[int, ...], rows: int | None) -> None:
    """For bools, and a weight's `rows` if those are known."""
    if not shape or rows not in (None, shape[-1]):
        raise bad_value("mask.shape", list(shape), f"[..., {rows or 'N'}], a bool a row")


def to_mask(value: Array, rows: int | None) -> NDArray[np.uint8]:
    """Packs a bool for each of a weight's `rows`, if those are known. uint8 is packed already."""
    if (array := to_bools_or_bits(value)).dtype == np.uint8:
        return array
    check_mask_shape(array.shape, rows)
    return np.packbits(array, axis=-1, bitorder="little")


def like(example: Array) -> Callable[[NDArray[Any]], Array]:
    """Returns what makes a result the same kind of array as `example`, on the same device."""
    if not _is_torch(example):
        return lambda array: array
    torch, device = sys.modules["torch"], example.device

    def to_torch(array: NDArray[Any]) -> Array:
        name = _NAMES[array.dtype]
        carrier = torch.from_numpy(array.view(_CARRIERS.get(name, name)))
        return carrier.view(getattr(torch, name)).to(device)

    return to_torch


def pieces_of(array: Source, max_bytes: int) -> Iterator[Source]:
    """Cuts `array` into views that follow one another in row-major order."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.nbytes <= max_bytes:
        yield array
    elif rows := max_bytes // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in range(len(array)):
            yield from pieces_of(array[row], max_bytes)


def _bits_of(array: NDArray[Any]) -> NDArray[Any]:
    """As plain integers, which NumPy gathers and swaps faster than extension types."""
    return array.view(f"{'=' if array.dtype.isnative else '>'}u{array.itemsize}")


def copy_bytes(piece: Source, target: NDArray[np.uint8]) -> None:
    """Fills `target` with the row-major little-endian bytes of `piece`."""
    if isinstance(piece, GpuTensor):
        piece.copy_to(target)
    else:
        target.view(f"<u{piece.itemsize}").reshape(piece.shape)[...] = _bits_of(piece)


def bytes_of(piece: Source) -> memoryview:
    """Those bytes, without a copy if `piece` has them as they are."""
    if isinstance(piece, GpuTensor):
        piece.copy_to(on_host := np.empty(piece.nbytes, np.uint8))
        return on_host.data
    return np.ascontiguousarray(_bits_of(piece), dtype=f"<u{piece.itemsize}").data


def to_destination(out: Array) -> NDArray[Any]:
    """The memory of an `out` argument."""
    array = _from_torch(out) if _is_torch(out) and out.is_cpu and not out.requires_grad else out
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise bad_value("out", type(out).__name__, "a writable array in this process's memory")
    return array
