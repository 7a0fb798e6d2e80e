"""The segments that one RPC uses for its tensors."""

import time
from collections.abc import Iterable
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from quantd._arrays import Source
from quantd._copying import SHARE_BYTES, fill
from quantd._payload import Part, lay_out, place_of, size_of
from quantd._scope import Scope
from quantd._segments import LEAST_VIEW_BYTES, Bytes, Pool, Segment
from quantd._waiters import Waiter
from quantd.v1 import tensor_pb2

# The daemon gives these only when it has finished with the call.
REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)
# The pool may have gone with the daemon, or with its lease.
_LOSSES = (grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE)


def is_shared(tensor: tensor_pb2.Tensor) -> bool:
    """Whether a tensor that is in a buffer is in a segment."""
    return "." in tensor.buffer.id


class Loan:
    """Takes segments from a pool. It ends with `finish` or `fail`.

    Attributes:
        offer: Room for the results, as the request names it.
    """

    def __init__(self, pool: Pool, waiter: Waiter, scope: Scope) -> None:
        self.offer = ""
        self._pool = pool
        self._waiter = waiter
        self._scope = scope
        self._start = time.monotonic()
        self._segments: list[Segment] = []
        self._names_pool = False  # Whether the daemon is sure to have looked the pool up.
        self._kept: list[Segment] = []  # Those that its results hold.
        self._inputs: list[Source] = []  # Those that are used where they are.
        self._out: tuple[Segment, int] | None = None

    async def place(self, parts: list[Part]) -> list[Part]:
        """Points the tensors at segments that hold their arrays. Returns those that found none."""
        rest = []
        for tensor, array in parts:
            if found := self._pool.locate(array):
                tensor.ClearField("data")
                tensor.buffer.id, tensor.buffer.offset = found[0].id, found[1]
                self._inputs.append(array)
            else:
                rest.append((tensor, array))
        self._names_pool = len(rest) < len(parts)
        if not rest:
            return []
        offsets, size = lay_out(rest)
        segment = self._pool.take(size) or await self._waiter.offload(
            lambda: self._pool.issue(size, self._scope)
        )
        if segment is None:
            return rest
        self._segments.append(segment)
        self._names_pool = True

        def copy() -> None:
            for (_, array), offset in zip(rest, offsets, strict=True):
                fill(segment.bytes[offset:], array)

        for (tensor, _), offset in zip(rest, offsets, strict=True):
            tensor.ClearField("data")
            tensor.buffer.id, tensor.buffer.offset = segment.id, offset
        await self._waiter.offload(copy) if size > SHARE_BYTES else copy()
        return []

    def make_offer(self, out: NDArray[Any] | None) -> None:
        """`out` is where the caller wants a result."""
        offered = self._pool.take_one_of_each_size()
        self._segments += offered
        words = [self._pool.id, *(segment.number for segment in offered)]
        if out is not None and not any(np.may_share_memory(out, x) for x in self._inputs):
            self._out = self._pool.locate(out)
            if self._out:
                words.append(f"{self._out[0].number}:{self._out[1]}:{out.nbytes}")
        self.offer = " ".join(words)

    def withdraw_offer(self) -> None:
        """For a request that was given up: the daemon may still write its results."""
        self.offer = ""
        for segment in self._segments + ([self._out[0]] if self._out else []):
            segment.is_spoiled = True

    async def finish(
        self, tensors: Iterable[tensor_pb2.Tensor], out: NDArray[Any] | None
    ) -> dict[tuple[str, int], Bytes]:
        """Returns the bytes of the reply's tensors that are in segments, by `place_of`."""
        pool, results = self._pool, {}
        held: dict[Segment, Bytes] = {}
        for tensor in tensors:
            segment = await self._segment_of(tensor.buffer.id)
            start = tensor.buffer.offset
            end = start + size_of(tensor)
            if self._out and segment is self._out[0]:
                data = segment.bytes[start:end]
            elif end - start >= LEAST_VIEW_BYTES and (
                segment in held or out is not None or pool.may_hold(segment)
            ):
                if segment not in held:
                    held[segment] = pool.hold(segment)
                    self._kept.append(segment)
                    self._segments.remove(segment)
                data = held[segment][start:end]
            else:
                data = await self._copy_of(segment.bytes[start:end])
            results[place_of(tensor)] = data
        if results or self._names_pool:
            pool.last_use = max(pool.last_use, self._start)
        self._give_back()
        return results

    def fail(self, failure: BaseException) -> None:
        code = failure.code() if isinstance(failure, grpc.RpcError) else getattr(failure, "code", 0)
        if code in _LOSSES:
            self._pool.close()
        elif code not in REFUSALS:
            self.withdraw_offer()
        self._give_back()

    async def _segment_of(self, segment_id: str) -> Segment:
        for segment in self._segments + self._kept + ([self._out[0]] if self._out else []):
            if segment.id == segment_id:
                return segment
        self._segments.append(
            await self._waiter.offload(lambda: self._pool.fetch(segment_id, self._scope))
        )
        return self._segments[-1]

    async def _copy_of(self, data: Bytes) -> Bytes:
        if data.nbytes <= SHARE_BYTES:
            return data.copy()
        copy = np.empty_like(data)
        await self._waiter.offload(lambda: fill(copy, data))
        return copy

    def _give_back(self) -> None:
        while self._segments:
            self._pool.give_back(self._segments.pop())
