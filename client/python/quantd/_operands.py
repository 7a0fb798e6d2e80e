"""Describes the caller's arrays to the library as matrices, and checks them on the way."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from quantd._arrays import Array
from quantd._errors import bad_value, invalid
from quantd._frameworks import Layout, framework_of
from quantd._library import DTYPE_NUMBERS, ROWS

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int64", "int32")
NO_ROWS = bytes(ROWS.size)
# For asking the library about an array that is yet to be made: aligned, and apart from the others.
FRESH_ADDRESS = 1 << 62


class Operands(NamedTuple):
    """Of one call: where they must be, and what their shapes follow from."""

    device: str
    reason: str

    def rows(
        self, name: str, layout: Layout, wanted: tuple[int, ...], dtypes: Sequence[str] = FLOATS
    ) -> bytes | None:
        """The array as a matrix, or None if its strides do not make one."""
        self.check(name, layout, wanted, dtypes)
        _, dtype, shape, strides, unit = layout
        row_pitch = column_pitch = 0
        if strides is not None and 0 not in shape:
            axes = [
                (step, size) for step, size in zip(strides, shape[:-1], strict=False) if size > 1
            ]
            if _is_broadcast(layout) or any(
                outer != step * size for (outer, _), (step, size) in itertools.pairwise(axes)
            ):
                return None
            row_pitch = axes[-1][0] * unit if axes else 0
            column_pitch = strides[-1] * unit if shape[-1] > 1 else 0
        number = DTYPE_NUMBERS[name_of(dtype)]
        return ROWS.pack(number, math.prod(shape[:-1]), shape[-1], row_pitch, column_pitch)

    def input(self, layout: Layout, k: int) -> bytes | None:
        return self.rows("x", layout, (*layout[2][:-1], k), (*FLOATS, "float8_e4m3fn"))

    def column(self, name: str, layout: Layout, wanted: tuple[int, ...]) -> bytes | None:
        """Indices, as a matrix with one in each row."""
        self.check(name, layout, wanted, INDICES)
        device, dtype, _, strides, unit = layout
        upright = device, dtype, (*wanted, 1), None if strides is None else (*strides, 1), unit
        return self.rows(name, upright, (*wanted, 1), INDICES)

    def result(
        self, x: Layout, out: Layout | None, shape: tuple[int, ...], out_dtype: str | None
    ) -> tuple[bytes | None, str]:
        """The rows and the type of `out`, or of a new array."""
        own_dtype = name_of(x[1]).replace("float8_e4m3fn", "float16")
        dtype = out_dtype or (name_of(out[1]) if out else own_dtype)
        if out and name_of(out[1]) != dtype:
            raise bad_value("out.dtype", name_of(out[1]), f"{dtype}, which out_dtype is")
        if out and 0 not in shape and _is_broadcast(out):
            raise invalid("out repeats its elements, as a broadcast does; use a copy of it")
        if not out and dtype not in FLOATS:
            raise bad_value("out_dtype", dtype, "float16, bfloat16 or float32")
        return self.rows("out", out or (self.device, dtype, shape, None, 0), shape), dtype

    def check(
        self, name: str, layout: Layout, wanted: tuple[int, ...], dtypes: Sequence[str]
    ) -> None:
        device, dtype, shape, *_ = layout
        if str(device) != self.device:
            raise invalid(
                f"{name} is on {device}, but the weight is on {self.device}; move it there"
            )
        if name_of(dtype) not in dtypes:
            raise bad_value(f"{name}.dtype", name_of(dtype), f"one of {', '.join(dtypes)}")
        if tuple(shape) != wanted:
            raise bad_value(f"{name}.shape", list(shape), f"{list(wanted)}, since {self.reason}")


def row_major_where_needed(arrays: Sequence[Array], rows: Sequence[bytes | None]) -> list[Array]:
    """Copies those whose rows are None."""
    return [
        framework_of(type(array)).row_major(array) if own is None else array
        for array, own in zip(arrays, rows, strict=True)
    ]


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _is_broadcast(layout: Layout) -> bool:
    axes = zip(layout[3] or (), layout[2], strict=False)
    return any(step == 0 and size > 1 for step, size in axes)
