"""One attempt at an operation: uploads, the call itself, downloads, clean-up."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from quantd._calls import Call
from quantd._connection import Connection
from quantd._errors import Error, status_code
from quantd._lines import GemmLines
from quantd._payload import Download, Results, Upload, buffered_tensors
from quantd.v1 import service_pb2, tensor_pb2

T = TypeVar("T")

_CLEAN_UP_SECONDS = 5
# Less than this is not worth a thread and a connection.
_MIN_BYTES_PER_CONNECTION = 8 << 20


class Operation:
    """All its calls carry one `quantd-route`, so that a proxy sends them to the daemon that has its
    buffers. Those are deleted by `close`. A repeat keeps to unary calls on one connection, in case
    others lead to another daemon.
    """

    def __init__(
        self,
        connection: Connection,
        lines: GemmLines,
        route: str,
        deadline: float | None,
        is_repeat: bool,
    ) -> None:
        self.is_repeat = is_repeat
        self._connection = connection
        self._lines = lines
        self._route = route
        self._deadline = deadline
        self._results: list[tensor_pb2.Tensor] = []

    def close(self) -> None:
        for buffer_id in {tensor.buffer.id for tensor in self._results}:
            self._delete(buffer_id)

    def run(self, call: Call[T]) -> tuple[Message, T]:
        """Returns the reply and its decoded value."""
        reply = self.send(call)
        results = Results(self._results)
        for download in results.downloads:
            self._download(download)
        return reply, call.decode(reply, results)

    def send(self, call: Call[Any]) -> Any:
        """Returns the reply, and leaves its buffers unread."""
        if call.upload.size_bytes:
            request = service_pb2.CreateBufferRequest(size_bytes=call.upload.size_bytes)
            buffer_id = self._invoke("CreateBuffer", request).id
            try:
                self._upload(call.upload, buffer_id)
                reply = self._adopt(self._invoke(call.rpc, call.request))
            finally:
                self._delete(buffer_id)
            return reply
        return self._adopt(self._over_line(call.request) or self._invoke(call.rpc, call.request))

    def renew_results(self) -> None:
        """Keeps the buffers of its replies from expiring."""
        for tensor in self._results:
            request = service_pb2.ReadBufferRequest(id=tensor.buffer.id, size_bytes=1)
            list(self._invoke("ReadBuffer", request))

    def _adopt(self, reply: Any) -> Any:
        self._results += buffered_tensors(reply)
        return reply

    def _invoke(self, rpc: str, request: object, lane: int = 0) -> Any:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        method = getattr(self._connection.stubs[lane], rpc)
        return method(request, metadata=self._connection.metadata(self._route), timeout=timeout)

    def _over_line(self, request: Message) -> Message | None:
        if not isinstance(request, service_pb2.GemmRequest):
            return None
        if self.is_repeat or request.HasField("quantized"):
            return None
        reply = self._lines.exchange(self._route, request, self._deadline)
        if reply is not None and reply.HasField("failure"):
            raise Error(status_code(reply.failure.code), reply.failure.message)
        return None if reply is None else reply.gemm

    def _delete(self, buffer_id: str) -> None:
        # Should this fail too, the buffer goes when its lease runs out.
        with contextlib.suppress(grpc.RpcError):
            self._connection.stubs[0].DeleteBuffer(
                service_pb2.DeleteBufferRequest(id=buffer_id),
                metadata=self._connection.metadata(self._route),
                timeout=_CLEAN_UP_SECONDS,
            )

    def _in_parallel(self, size: int, move: Callable[[int, int], object]) -> None:
        """Calls move(lane, lanes) for as many connections as `size` bytes are worth."""
        most = 1 if self.is_repeat else len(self._connection.stubs)
        lanes = max(1, min(size // _MIN_BYTES_PER_CONNECTION, most))
        if lanes == 1:
            move(0, 1)
            return
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(move, range(lanes), [lanes] * lanes))

    def _upload(self, upload: Upload, buffer_id: str) -> None:
        upload.bind(buffer_id)
        chunks, lock = upload.chunks(), threading.Lock()
        self._in_parallel(
            upload.size_bytes,
            lambda lane, _: self._invoke("WriteBuffer", _sharing(chunks, lock), lane),
        )

    def _download(self, download: Download) -> None:
        def read(lane: int, lanes: int) -> None:
            stream = self._invoke("ReadBuffer", download.request(lane, lanes), lane)
            try:
                download.take(stream)
            finally:
                stream.cancel()

        self._in_parallel(download.size_bytes, read)


def _sharing(items: Iterator[T], lock: threading.Lock) -> Iterable[T]:
    """Yields those of `items` that no other holder of `lock` takes first."""
    while True:
        with lock:
            item = next(items, None)
        if item is None:
            return
        yield item
