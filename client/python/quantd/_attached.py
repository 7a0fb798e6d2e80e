"""A weight inside this process, and its GEMM on the caller's own arrays."""

import contextlib
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeVar

import grpc
import numpy as np

from quantd import _library
from quantd._arrays import DTYPES, Array, DType, check_mask_shape
from quantd._calls import gemm_options
from quantd._errors import Error, bad_value, invalid
from quantd._frameworks import Framework, View, framework_of
from quantd._library import CPU, GEMM_ARGS, OPTIONS, LibraryWeight
from quantd._masks import Mask
from quantd._operands import (
    FRESH_ADDRESS,
    INDICES,
    NO_ROWS,
    Operands,
    name_of,
    row_major_where_needed,
)
from quantd._values import InputScaling, Weight

T = TypeVar("T")

NO_VIEW: Any = (None, 0, None)
_MOST_PLANS = 512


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

    rows: tuple[Any, ...]  # Of x, the bias, the ids, the mask and y.
    indices: bytes | None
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
        self._plans: dict[tuple[object, ...], Any] = {}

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
        mask: Array = None,
        expert_ids: Array = None,
    ) -> Array:
        """As `Client.gemm`, for arrays of torch, CuPy, JAX or NumPy on this device.

        On a GPU it runs on the current stream, and can be captured in a CUDA graph.

        Args:
            out: Gets the result, in its own type. It may have any strides, and overlap `x`.
            expert_ids: One that is neither -1 nor an expert's makes its row NaN.
        """
        if mask is not None:
            mask = self._packed(mask)
        has_no_scales = input_scale is None and input_scaling is None and out_scale is None
        if has_no_scales and out_dtype is None and top_k is None:
            return self._gemm(x, bias, out, _NO_OPTIONS, expert_ids, mask)
        options = GemmOptions.read(
            out_dtype=out_dtype,
            input_scale=input_scale,
            input_scaling=input_scaling,
            out_scale=out_scale,
            top_k=top_k,
        )
        return self._gemm(x, bias, out, options, expert_ids, mask)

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

    def _remember(self, key: tuple[object, ...], plan: T) -> T:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _packed(self, mask: Array) -> Array:
        if isinstance(mask, Mask):
            raise invalid("mask is a Mask, which is for a client; give an array on this device")
        mask = np.asarray(mask) if isinstance(mask, list | tuple) else mask
        if name_of(getattr(mask, "dtype", None)) != "bool":
            return mask
        check_mask_shape(tuple(mask.shape), self.shape[-2])
        return framework_of(type(mask)).pack_bits(mask)

    def _gemm(
        self,
        x: Array,
        bias: Array,
        out: Array,
        options: GemmOptions,
        ids: Array = None,
        mask: Array = None,
    ) -> Array:
        handle, arrays = self._handle or self._open_handle(), framework_of(type(x))
        of_x = arrays.view("x", x)
        of_bias = NO_VIEW if bias is None else framework_of(type(bias)).view("bias", bias)
        of_ids = (
            NO_VIEW if ids is None else framework_of(type(ids)).view_integers("expert_ids", ids)
        )
        of_mask = NO_VIEW if mask is None else framework_of(type(mask)).view_integers("mask", mask)
        of_out = NO_VIEW if out is None else framework_of(type(out)).view_to_write("out", out)
        key = arrays, of_x[2], of_bias[2], of_ids[2], of_mask[2], of_out[2], options
        if (plan := self._plans.get(key)) is None:
            views = of_x, of_bias, of_ids, of_mask, of_out
            plan = self._remember(key, self._plan(arrays, x, views, options))
        rows, index_rows, y_shape, y_dtype, workspace_bytes = plan
        if None in rows:
            return self._gemm_on_copies((x, bias, ids, mask, out), rows, options)

        y, y_address = arrays.empty(x, y_shape, y_dtype) if out is None else (out, of_out[1])
        indices = workspace = NO_VIEW
        if options.top_k:
            indices = arrays.empty(x, y_shape, arrays.index_type(x))
        if workspace_bytes:
            workspace = arrays.empty(x, (workspace_bytes,), "uint8")
        is_on_gpu = self._number != CPU
        args = GEMM_ARGS.pack(
            of_x[1], rows[0], y_address, rows[4], of_bias[1], rows[1], indices[1], index_rows,
            options.packed, workspace[1], workspace_bytes,
            arrays.stream(self._number) if is_on_gpu else 0,
            of_ids[1], rows[2], of_mask[1], rows[3],
        )  # fmt: skip
        if status := handle.gemm(handle.pointer, args):
            _library.check(status)
        if is_on_gpu and not arrays.has_streams:
            handle.wait()
        return (y, indices[0]) if options.top_k else y

    def _gemm_on_copies(
        self, given: tuple[Array, ...], rows: tuple[Any, ...], options: GemmOptions
    ) -> Array:
        """For strides that no two pitches describe."""
        x, bias, ids, mask, y = row_major_where_needed(given, rows)
        result, out = self._gemm(x, bias, y, options, ids, mask), given[-1]
        if y is out:
            return result
        out[...] = y
        return (out, result[1]) if options.top_k else out

    def _plan(
        self, arrays: Framework, like: Array, views: tuple[View, ...], options: GemmOptions
    ) -> _Plan:
        (x, bias, ids, mask, out), (*experts, n, k) = views, self.shape
        operands = Operands(self.device, f"the weight is {list(self.shape)} and x {list(x[2][2])}")
        tokens = tuple(x[2][2][:-1])
        y_shape = (*tokens, options.top_k or n)
        mask_shape = (*(tokens if mask[2] and len(mask[2][2]) > 1 else ()), -(-n // 8))
        rows: Any = (
            operands.input(x[2], k),
            operands.rows("bias", bias[2], (*experts, n)) if bias[2] else NO_ROWS,
            operands.column("expert_ids", ids[2], tokens) if ids[2] else NO_ROWS,
            operands.rows("mask", mask[2], mask_shape, ("bool", "uint8")) if mask[2] else NO_ROWS,
        )
        y_rows, y_dtype = operands.result(x[2], out[2], y_shape, options.out_dtype)
        index_rows: bytes | None = NO_ROWS
        if options.top_k:
            indices = self.device, arrays.index_type(like), y_shape, None, 0
            index_rows = operands.rows("indices", indices, y_shape, INDICES)
        plan = _Plan((*rows, y_rows), index_rows, y_shape, y_dtype)
        if None in plan.rows:
            return plan
        args = GEMM_ARGS.pack(
            x[1], rows[0], out[1] or FRESH_ADDRESS, y_rows, bias[1], rows[1],
            FRESH_ADDRESS, index_rows, options.packed, 0, 0, 0, ids[1], rows[2], mask[1], rows[3],
        )  # fmt: skip
        size = self._open_handle().workspace_bytes(args)  # This also checks the call.
        return plan._replace(workspace_bytes=size if arrays.has_streams else 0)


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
