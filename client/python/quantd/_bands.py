"""Quantizes a large matrix on a remote daemon in bands of rows, several at a time.

One band is then rounded and comes back while others are on their way there.
"""

import dataclasses
import math
import threading
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from quantd import _messages as messages
from quantd._arrays import like
from quantd._calls import Call, random_id
from quantd._errors import Error
from quantd._operation import Operation
from quantd._payload import Upload
from quantd._scope import Scope
from quantd._transport import Transport
from quantd._values import Loss, Quantized
from quantd._waiters import Waiter
from quantd.v1 import quantized_pb2, service_pb2

# Small enough for 4-bit results to come back inline.
BAND_BYTES = 8 << 20
_LEAST_BANDS = 4
# Two for each connection, so that it carries one band while the other is rounded.
_AT_ONCE = 8
# The rows of a block of fp8 share their scales.
_ROW_MULTIPLE = 128
# Each row of these is rounded by itself. The others have one scale for the whole matrix.
_SCHEMES = ("w4a16", "w8a16", "w4a8", "w8a8", "fp8", "mxfp4", "mxfp4afp8", "w16a16")
_PER_TENSOR = -2
# Only the whole matrix gets a refusal with the right position, and it takes fewer buffers.
_TRY_WHOLE = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
_TIMES = ("copy_in_seconds", "kernel_seconds", "copy_out_seconds")


def rows_per_band(call: Call[Any]) -> int | None:
    """None unless the Quantize call is worth bands, and they give the same matrix."""
    request, scheme = call.request, call.request.scheme
    if len(request.sources) != 1 or len(shape := request.sources[0].shape) != 2:
        return None
    if request.HasField("hessian") or request.HasField("g_idx") or not call.upload.large:
        return None
    if scheme.name not in _SCHEMES or scheme.group_size == _PER_TENSOR:
        return None
    size = call.upload.large[0][1].nbytes
    if scheme.sparsity == quantized_pb2.SPARSITY_BLOCK or size < _LEAST_BANDS * BAND_BYTES:
        return None
    rows: int = max(BAND_BYTES * shape[0] // size // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    return rows if rows < shape[0] else None


class Bands:
    """One Quantize call. Each band is copied into the whole matrix as it arrives."""

    def __init__(self, call: Call[Any], rows: int) -> None:
        self._call = call
        self._source = call.upload.large[0][1]
        self._rows = rows
        self._firsts = list(range(0, len(self._source), rows))[::-1]
        self._lock = threading.Lock()
        self._whole: dict[str, NDArray[Any]] = {}
        self._form: Quantized | None = None
        self._replies: dict[int, service_pb2.QuantizeResponse] = {}  # Without their matrices.

    async def run(
        self, transport: Transport, waiter: Waiter, scope: Scope
    ) -> tuple[service_pb2.QuantizeResponse, Quantized] | None:
        """Returns None if the call is to be made for the whole matrix instead."""

        async def work(connection: int) -> None:
            try:
                while (first := self._next()) is not None:
                    await self._quantize(first, transport, scope, connection)
            except BaseException:
                self._firsts = []
                raise

        try:
            await waiter.together([work(index) for index in range(_AT_ONCE)])
        except Error as error:
            if error.code in _TRY_WHOLE:
                return None
            raise
        return self._merged_reply(), self._matrix()

    def _next(self) -> int | None:
        with self._lock:
            return self._firsts.pop() if self._firsts else None

    async def _quantize(self, first: int, transport: Transport, scope: Scope, index: int) -> None:
        request, upload = service_pb2.QuantizeRequest(), Upload()
        request.CopyFrom(self._call.request)
        request.ClearField("sources")
        upload.add(request.sources.add(), self._source[first : first + self._rows])
        band: Call[Quantized] = Call(
            request,
            lambda reply, read: messages.read_quantized(reply.results[0].quantized, read),
            upload,
        )

        async def attempt(operation: Operation) -> tuple[Any, Quantized]:
            operation.keep_to(index)
            return await operation.run(band)

        reply, matrix = await transport.run(random_id(), attempt, scope)
        self._place(matrix, first)
        self._replies[first] = service_pb2.QuantizeResponse(
            results=[service_pb2.QuantizeResult(loss=reply.results[0].loss)],
            run=reply.run,
            notes=reply.notes,
        )

    def _place(self, band: Quantized, first: int) -> None:
        shares_scales = band.scheme == "fp8" and band.group_size == _ROW_MULTIPLE
        for name in messages.TENSOR_FIELDS:
            if (part := getattr(band, name, None)) is None:
                continue
            step = _ROW_MULTIPLE if shares_scales and name == "scales" else 1
            with self._lock:
                if name not in self._whole:
                    shape = (-(-len(self._source) // step), *part.shape[1:])
                    self._whole[name], self._form = np.empty(shape, part.dtype), band
            self._whole[name][first // step :][: len(part)] = part

    def _matrix(self) -> Quantized:
        assert self._form is not None
        convert = like(self._call.example)
        arrays = {name: convert(array) for name, array in self._whole.items()}
        matrix = dataclasses.replace(self._form, shape=tuple(self._source.shape), **arrays)
        losses = [reply.results[0].loss for _, reply in sorted(self._replies.items())]
        norm = math.hypot(*(loss.source_norm for loss in losses))
        error = math.hypot(*(loss.relative_rms_error * loss.source_norm for loss in losses))
        matrix.loss = Loss(
            relative_rms_error=error / norm if norm else 0.0,
            max_abs_error=max(loss.max_abs_error for loss in losses),
            dropped_nonzeros=sum(loss.dropped_nonzeros for loss in losses),
        )
        return matrix

    def _merged_reply(self) -> service_pb2.QuantizeResponse:
        """Bands wait for one another, so only the time of the device counts as the daemon's."""
        replies = [reply for _, reply in sorted(self._replies.items())]
        times = {name: sum(getattr(reply.run, name) for reply in replies) for name in _TIMES}
        run = replies[0].run
        return service_pb2.QuantizeResponse(
            run=service_pb2.RunInfo(
                device=run.device,
                kernel=run.kernel,
                request_id=run.request_id,
                total_seconds=sum(times.values()),
                **times,
            ),
            notes=next((reply.notes for reply in replies if reply.notes), ()),
        )
