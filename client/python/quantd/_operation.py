"""One attempt at an operation: uploads, the call itself, downloads, clean-up."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from quantd._calls import Call
from quantd._connection import Connection
from quantd._errors import Error, status_code
from quantd._masks import KeptMasks
from quantd._payload import (
    Download,
    Part,
    Results,
    buffered_tensors,
    chunks,
    lay_out,
    write_request,
)
from quantd._scope import Scope
from quantd._segments import Bytes, Pool, Segments
from quantd._sharing import Loan, is_shared
from quantd._streams import Streamed, StreamPool
from quantd._values import Weight
from quantd._waiters import Waiter, start_thread
from quantd.v1 import service_pb2, tensor_pb2

T = TypeVar("T")

CLEAN_UP_SECONDS = 5
# Less than this is not worth a thread and a connection.
_MIN_BYTES_PER_CONNECTION = 8 << 20


class Operation:
    """All its calls carry one `quantd-route`, so that a proxy sends them to the daemon that has its
    buffers. A repeat keeps to unary calls on one connection, in case others lead to another daemon.

    Attributes:
        buffers: The ids of those that it has yet to delete. Should that fail, a buffer goes when
            its lease runs out.
    """

    def __init__(
        self,
        connection: Connection,
        streams: StreamPool,
        segments: Segments,
        masks: KeptMasks,
        waiter: Waiter,
        route: str,
        scope: Scope,
        is_repeat: bool,
    ) -> None:
        self.is_repeat = is_repeat
        self.buffers: set[str] = set()
        self._connection = connection
        self._stub = connection.stubs[0]
        self._only: int | None = 0 if is_repeat else None
        self._streams = streams
        self._segments = segments
        self._masks = masks
        self._waiter = waiter
        self._route = route
        self._scope = scope
        self._results: list[tensor_pb2.Tensor] = []  # Those in buffers.
        self._shared: dict[tuple[str, int], Bytes] = {}  # Those in segments.

    def keep_to(self, index: int) -> None:
        """Makes it use one connection alone. Call it before anything else."""
        if not self.is_repeat:
            self._only = index % len(self._connection.stubs)
            self._stub = self._connection.stubs[self._only]

    async def delete_buffers(self) -> None:
        """Waits for it, so that the caller's next operation finds their room free."""
        for buffer_id in list(self.buffers):
            await self._delete(buffer_id)

    def abandon(self, buffers: Iterable[str]) -> None:
        """Deletes buffers without suspending, as one must after a cancellation."""
        for buffer_id in buffers:
            with contextlib.suppress(ValueError):  # The channel is closed.
                self._waiter.send_off(
                    self._stub.DeleteBuffer,
                    service_pb2.DeleteBufferRequest(id=buffer_id),
                    **self._clean_up_options(),
                )

    async def run(self, call: Call[T]) -> tuple[Message, T]:
        """Returns the reply and its decoded value."""
        reply = await self.send(call)
        results = Results(self._results, self._shared)
        for download in results.downloads:
            await self._download(download)
        return reply, call.decode(reply, results)

    async def send(self, call: Call[Any]) -> Any:
        """Returns the reply, and leaves its buffers unread."""
        if call.has_condition and not self._connection.instance_id:
            address = self._connection.address
            message = f"replaces is given, but the daemon at {address} is too old; upgrade it"
            raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
        pool = await self._pool_for(call)
        try:
            parts = await self._use_kept_mask(call, pool)
            return await (self._send_shared(call, parts, pool) if pool else self._send(call, parts))
        except (grpc.RpcError, Error) as failure:
            # Segments count as buffers, so this client's own may be what is in the way.
            if not pool or "max-buffer-bytes" not in str(failure):
                raise
            if not await self._waiter.offload(lambda: pool.release_unlent(self._scope)):
                raise
        return await self._send(call, call.upload.large)

    async def renew_results(self) -> None:
        """Keeps the buffers of its replies from expiring."""
        for tensor in self._results:
            request = service_pb2.ReadBufferRequest(id=tensor.buffer.id, size_bytes=1)
            stream = self._stub.ReadBuffer(request, **self._options())
            await self._waiter.offload(functools.partial(list, stream))

    async def _pool_for(self, call: Call[Any]) -> Pool | None:
        if self.is_repeat or not (call.upload.large or call.has_tensors_in_reply()):
            return None
        if (pool := self._segments.ready()) or not self._segments.may_open():
            return pool
        return await self._waiter.offload(lambda: self._segments.open(self._scope))

    async def _use_kept_mask(self, call: Call[Any], pool: Pool | None) -> list[Part]:
        """Returns the large tensors that have no place yet."""
        parts, mask = call.upload.large, call.mask
        if mask is None:
            return parts
        if self.is_repeat:  # Its buffer may be what the daemon has lost.
            self._masks.drop_buffers(mask)
            return parts
        others = [part for part in parts if part[1] is not mask.bits]
        if len(others) == len(parts):
            return parts
        tensor = call.request.mask
        if pool:
            kept = self._masks.find_segment(mask, pool) or await self._waiter.offload(
                lambda: self._masks.keep_in_segment(mask, pool, self._scope)
            )
            return [*others, (tensor, kept.bits)] if kept else parts
        if not isinstance(call.weight, Weight | str):  # Its route is new each time.
            return parts
        if buffer_id := self._masks.find_buffer(mask, self._route):
            tensor.ClearField("data")
            tensor.buffer.id, tensor.buffer.offset = buffer_id, 0
            return others
        try:
            buffer_id = await self._fill_buffer([(tensor, mask.bits)])
        except grpc.RpcError as failure:
            if failure.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            return parts
        if self._masks.keep_buffer(mask, self._route, buffer_id):
            self.buffers.remove(buffer_id)
        return others

    async def _send_shared(self, call: Call[Any], parts: list[Part], pool: Pool) -> Any:
        loan = Loan(pool, self._waiter, self._scope)
        try:
            rest = await loan.place(parts)
            if call.has_tensors_in_reply():
                loan.make_offer(call.destination)
            reply = await self._send(call, rest, loan)
            tensors = filter(is_shared, buffered_tensors(reply))
            self._shared = await loan.finish(tensors, call.destination)
        except BaseException as failure:
            loan.fail(failure)
            raise
        return reply

    async def _send(self, call: Call[Any], parts: list[Part], loan: Loan | None = None) -> Any:
        """`parts` are the large tensors that have no place yet."""
        if not (parts := call.upload.inline(parts)):
            reply = await self._over_stream(call.request, loan)
            return self._adopt(reply or await self._invoke(call.rpc, call.request, loan))
        before = set(self.buffers)
        try:
            buffer_id = await self._fill_buffer(parts)
            reply = self._adopt(await self._invoke(call.rpc, call.request, loan))
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                for buffer_id in self.buffers - before:
                    await self._delete(buffer_id)
            raise
        await self._delete(buffer_id)
        return reply

    async def _fill_buffer(self, parts: list[Part]) -> str:
        """Points the tensors at a new buffer that holds their arrays, and returns its id."""
        offsets, size = lay_out(parts)
        request = service_pb2.CreateBufferRequest(size_bytes=size)
        buffer_id: str = (await self._invoke("CreateBuffer", request)).id
        self.buffers.add(buffer_id)
        for (tensor, _), offset in zip(parts, offsets, strict=True):
            tensor.ClearField("data")
            tensor.buffer.id, tensor.buffer.offset = buffer_id, offset
        await self._upload(parts, size)
        return buffer_id

    def _adopt(self, reply: Any) -> Any:
        for tensor in buffered_tensors(reply):
            if not is_shared(tensor):
                self._results.append(tensor)
                self.buffers.add(tensor.buffer.id)
        return reply

    def _options(self) -> dict[str, Any]:
        metadata = self._connection.metadata(self._route) + self._scope.metadata()
        return {"metadata": metadata, "timeout": self._scope.seconds_left()}

    def _clean_up_options(self) -> dict[str, Any]:
        return self._options() | {"timeout": CLEAN_UP_SECONDS}

    async def _invoke(self, rpc: str, request: object, loan: Loan | None = None) -> Any:
        def give_up(call: grpc.Future) -> None:
            if rpc != "CreateBuffer":  # Only its reply says what to delete.
                call.cancel()
            call.add_done_callback(self._discard_reply)

        method = getattr(self._stub, rpc)
        options = self._options()
        if loan and loan.offer:
            options["metadata"] += (("quantd-segments", loan.offer),)
        return await self._waiter.call(method, request, give_up, **options)

    def _discard_reply(self, call: grpc.Future) -> None:
        if call.cancelled() or call.exception() is not None:
            return
        if isinstance(reply := call.result(), service_pb2.CreateBufferResponse):
            self.abandon([reply.id])
        else:
            self.abandon(
                {tensor.buffer.id for tensor in buffered_tensors(reply) if not is_shared(tensor)}
            )

    async def _over_stream(self, request: Message, loan: Loan | None) -> Message | None:
        if self.is_repeat or not isinstance(request, Streamed):
            return None
        if isinstance(request, service_pb2.GemmRequest) and request.HasField("quantized"):
            return None
        reply = await self._streams.exchange(self._route, request, loan, self._scope)
        if reply is not None and reply.HasField("failure"):
            raise Error(status_code(reply.failure.code), reply.failure.message)
        if reply is None and self._scope.is_over():
            raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, "no reply came within the timeout")
        return None if reply is None else reply.gemm

    async def _delete(self, buffer_id: str) -> None:
        rpc = self._stub.DeleteBuffer
        request = service_pb2.DeleteBufferRequest(id=buffer_id)
        self.buffers.remove(buffer_id)
        with contextlib.suppress(grpc.RpcError):
            await self._waiter.call(rpc, request, lambda _: None, **self._clean_up_options())

    def _connections_for(self, size_bytes: int) -> slice:
        """As many as a transfer is worth."""
        if self._only is not None:
            return slice(self._only, self._only + 1)
        return slice(max(size_bytes // _MIN_BYTES_PER_CONNECTION, 1))

    async def _upload(self, parts: list[Part], size_bytes: int) -> None:
        pieces, lock = chunks(parts), threading.Lock()
        with contextlib.ExitStack() as streams:
            writes = []
            for writer in self._connection.writers[self._connections_for(size_bytes)]:
                requests = itertools.starmap(write_request, _sharing(pieces, lock))
                writes.append(writer.future(requests, **self._options()))
                streams.callback(writes[-1].cancel)
            for write in writes:
                await self._waiter.result(write)

    async def _download(self, download: Download) -> None:
        readers = self._connection.readers[self._connections_for(download.size_bytes)]
        with contextlib.ExitStack() as streams:
            reads = []
            for part, reader in enumerate(readers):
                stream = reader(download.request(part, len(readers)), **self._options())
                streams.callback(stream.cancel)
                reads.append(functools.partial(download.take, stream))
            others = [start_thread(read) for read in reads[1:]]
            await self._waiter.offload(reads[0])
            for other in others:
                await self._waiter.result(other)


def _sharing(items: Iterator[T], lock: threading.Lock) -> Iterable[T]:
    """Yields those of `items` that no other holder of `lock` takes first."""
    while True:
        with lock:
            item = next(items, None)
        if item is None:
            return
        yield item
