"""A weight inside this process, and its GEMM on the caller's own arrays."""

import contextlib
import itertools
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat

import grpc

from quantd import _library
from quantd._arrays import DTYPES, Array, DType
from quantd._calls import gemm_options
from quantd._errors import Error, bad_value, invalid
from quantd._frameworks import Framework, Layout, View, framework_of
from quantd._library import CPU, DTYPE_NUMBERS, GEMM_ARGS, OPTIONS, ROWS, LibraryWeight
from quantd._values import InputScaling, Weight

_MOST_PLANS = 512
_NO_ROWS = bytes(ROWS.size)
_NO_VIEW: Any = (None, 0, None)


class GemmOptions(NamedTuple):
    """The keywords of `gemm`, checked."""

    packed: bytes = bytes(OPTIONS.size)
    out_dtype: str | None = None
    top_k: int = 0

    @classmethod
    def read(cls, **keywords: Any) -> "GemmOptions":
        given = gemm_options(**keywords)
        scales = [(given.HasField(n), getattr(given, n)) for n in ("input_scale", "out_scale")]
        packed = OPTIONS.pack(given.top_k, given.input_scaling, *scales[0], *scales[1])
        return cls(packed, DTYPES[given.out_dtype].name if given.out_dtype else None, given.top_k)


class _Plan(NamedTuple):
    """What all calls with the same layouts and options share. Rows of None must be copied first."""

    x: bytes | None
    y: bytes | None
    bias: bytes | None
    indices: bytes
    y_shape: tuple[int, ...]
    y_dtype: str
    workspace_bytes: int = 0


_NO_OPTIONS = GemmOptions()


class Attached:
    """A weight inside this process, from `Client.attach`. Threads and streams may share one.

    It needs neither the client nor the daemon any more. It goes when it is closed or collected.

    Attributes:
        weight: The daemon's description of it.
        device: "cuda:0" and so on, or "cpu".
        shared: Whether it is the daemon's own memory, and no copy.
        kernel: The kernel that it is arranged for.
    """

    def __init__(self, handle: LibraryWeight, weight: Weight, device: int, *, shared: bool) -> None:
        self.weight, self.shared, self.kernel = weight, shared, handle.kernel()
        self.device = "cpu" if device == CPU else f"cuda:{device}"
        self.shape = weight.shape
        self._number = device
        self._handle: LibraryWeight | None = handle
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def __repr__(self) -> str:
        what = f"{self.weight.scheme} {list(self.shape)}"
        return f"Attached({what}, device={self.device!r}, shared={self.shared})"

    def __enter__(self) -> "Attached":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the queued calls, and lets go. A CUDA graph keeps what it has captured."""
        self._handle = None

    def gemm(
        self,
        x: Array,
        bias: Array = None,
        out: Array = None,
        *,
        out_dtype: DType = None,
        input_scale: SupportsFloat | None = None,
        input_scaling: InputScaling | None = None,
        out_scale: SupportsFloat | None = None,
        top_k: int | None = None,
    ) -> Array:
        """As `Client.gemm`, for arrays of torch, CuPy, JAX or NumPy on this device.

        On a GPU it runs on the current stream, and can be captured in a CUDA graph.

        Args:
            out: Gets the result, in its own type. It may have any strides, and overlap `x`.
        """
        has_no_scales = input_scale is None and input_scaling is None and out_scale is None
        if has_no_scales and out_dtype is None and top_k is None:
            return self._gemm(x, bias, out, _NO_OPTIONS)
        options = GemmOptions.read(
            out_dtype=out_dtype,
            input_scale=input_scale,
            input_scaling=input_scaling,
            out_scale=out_scale,
            top_k=top_k,
        )
        return self._gemm(x, bias, out, options)

    @classmethod
    def _stack(cls, parts: Sequence["Attached"]) -> "Attached":
        """Their rows as one weight, without a copy. Raises if they are not alike enough."""
        handle, first = LibraryWeight.stack([part._open_handle() for part in parts]), parts[0]
        stack = cls(handle, first.weight, first._number, shared=all(p.shared for p in parts))
        stack.shape = (sum(part.shape[0] for part in parts), first.shape[1])
        return stack

    def _open_handle(self) -> LibraryWeight:
        if (handle := self._handle) is None:
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION, "the weight is closed; attach it again"
            )
        return handle

    def _gemm(self, x: Array, bias: Array, out: Array, options: GemmOptions) -> Array:
        handle, arrays = self._handle or self._open_handle(), framework_of(type(x))
        of_x = arrays.view("x", x)
        of_bias = _NO_VIEW if bias is None else framework_of(type(bias)).view("bias", bias)
        of_out = _NO_VIEW if out is None else framework_of(type(out)).view_to_write("out", out)
        key = arrays, of_x[2], of_bias[2], of_out[2], options
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(arrays, x, of_x, of_bias, of_out, options)
        x_rows, y_rows, bias_rows, index_rows, y_shape, y_dtype, workspace_bytes = plan
        if x_rows is None or y_rows is None or bias_rows is None:
            return self._gemm_on_copies(x, bias, out, options, plan)

        y, y_address = arrays.empty(x, y_shape, y_dtype) if out is None else (out, of_out[1])
        indices = workspace = _NO_VIEW
        if options.top_k:
            indices = arrays.empty(x, y_shape, arrays.index_type(x))
        if workspace_bytes:
            workspace = arrays.empty(x, (workspace_bytes,), "uint8")
        is_on_gpu = self._number != CPU
        args = GEMM_ARGS.pack(
            of_x[1], x_rows, y_address, y_rows, of_bias[1], bias_rows, indices[1], index_rows,
            options.packed, workspace[1], workspace_bytes,
            arrays.stream(self._number) if is_on_gpu else 0,
        )  # fmt: skip
        if status := handle.gemm(handle.pointer, args):
            _library.check(status)
        if is_on_gpu and not arrays.has_streams:
            handle.wait()
        return (y, indices[0]) if options.top_k else y

    def _gemm_on_copies(
        self, x: Array, bias: Array, out: Array, options: GemmOptions, plan: _Plan
    ) -> Array:
        """For strides that no two pitches describe."""
        if plan.x is None:
            x = framework_of(type(x)).row_major(x)
        if plan.bias is None:
            bias = framework_of(type(bias)).row_major(bias)
        if plan.y is not None:
            return self._gemm(x, bias, out, options)
        result = self._gemm(x, bias, framework_of(type(out)).row_major(out), options)
        out[...] = result[0] if options.top_k else result
        return (out, result[1]) if options.top_k else out

    def _plan(
        self, arrays: Framework, x: Array, of_x: View, bias: View, out: View, options: GemmOptions
    ) -> _Plan:
        (n, k), (_, x_dtype, x_shape, *_) = self.shape, of_x[2]
        x_rows = self._rows("x", of_x[2], (*x_shape[:-1], k))
        y_shape = (*x_shape[:-1], options.top_k or n)
        own_dtype = _name_of(x_dtype).replace("float8_e4m3fn", "float16")
        y_dtype = options.out_dtype or (_name_of(out[2][1]) if out[2] else own_dtype)
        if out[2] and _name_of(out[2][1]) != y_dtype:
            raise bad_value("out.dtype", _name_of(out[2][1]), f"{y_dtype}, which out_dtype is")
        if out[2] and 0 not in y_shape and _is_broadcast(out[2]):
            raise invalid("out repeats its elements, as a broadcast does; use a copy of it")
        y_rows = self._rows("out", out[2] or (self.device, y_dtype, y_shape, None, 0), y_shape)
        bias_rows = self._rows("bias", bias[2], (n,)) if bias[2] else _NO_ROWS
        index_rows: bytes | None = _NO_ROWS
        if options.top_k:
            indices = self.device, arrays.index_type(x), y_shape, None, 0
            index_rows = self._rows("indices", indices, y_shape)
        plan = _Plan(x_rows, y_rows, bias_rows, index_rows or _NO_ROWS, y_shape, y_dtype)
        if x_rows is None or y_rows is None or bias_rows is None:
            return plan
        # A new array is aligned, and apart from the others.
        fresh = 1 << 62
        args = GEMM_ARGS.pack(
            *(of_x[1], x_rows, out[1] or fresh, y_rows, bias[1], bias_rows, fresh, index_rows),
            *(options.packed, 0, 0, 0),
        )
        size = self._open_handle().workspace_bytes(args)  # This also checks the call.
        return plan._replace(workspace_bytes=size if arrays.has_streams else 0)

    def _rows(self, name: str, layout: Layout, wanted: tuple[int, ...]) -> bytes | None:
        """The array as a matrix, or None if its strides do not make one."""
        device, dtype, shape, strides, unit = layout
        if str(device) != self.device:
            raise invalid(
                f"{name} is on {device}, but the weight is on {self.device}; move it there"
            )
        if _name_of(dtype) not in DTYPE_NUMBERS:
            raise bad_value(f"{name}.dtype", _name_of(dtype), "float16, bfloat16 or float32")
        if tuple(shape) != wanted:
            reason = f"{list(wanted)}, since the weight is {list(self.shape)}"
            raise bad_value(f"{name}.shape", list(shape), reason)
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
        number = DTYPE_NUMBERS[_name_of(dtype)]
        return ROWS.pack(number, math.prod(shape[:-1]), shape[-1], row_pitch, column_pitch)


def device_number(device: object) -> int:
    """The library's number for the argument `device` of `attach`."""
    if isinstance(device, int) and not isinstance(device, bool) and 0 <= device < 1 << 16:
        return device
    if str(device) == "cpu":
        return CPU
    if found := re.fullmatch(r"cuda:(\d{1,4})", str(device), re.ASCII):
        return int(found[1])
    if device is not None and str(device) != "cuda":
        raise bad_value("device", device, '"cpu", "cuda", or one such as "cuda:0"')
    with contextlib.suppress(KeyError):
        if sys.modules["torch"].cuda.is_initialized():
            return int(sys.modules["torch"].cuda.current_device())
    return CPU if device is None and not _library.library().quantd_gpu_count() else 0


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _is_broadcast(layout: Layout) -> bool:
    axes = zip(layout[3] or (), layout[2], strict=False)
    return any(step == 0 and size > 1 for step, size in axes)
