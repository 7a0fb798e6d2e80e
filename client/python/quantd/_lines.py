"""The open streams and local links that carry a client's Gemm calls."""

import os
import queue
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from quantd import _local_link
from quantd._connection import Connection, Metadata
from quantd._credentials import File
from quantd._diagnosis import from_rpc
from quantd._errors import Error, invalid
from quantd._waiters import Waiter
from quantd.v1 import service_pb2

# Proxies allow 100 or 128 streams on a connection, and other calls need some.
_MAX_LINES = 80
# Only a line that has been idle this long makes way for another route's. A client that goes round
# more weights than there are lines would otherwise reopen one for every call.
_IDLE_SECONDS = 10
# A daemon that stops, or that has withdrawn the line's token, ends the line.
_ENDING_CODES = (grpc.StatusCode.UNAVAILABLE.value[0], grpc.StatusCode.UNAUTHENTICATED.value[0])


class _Carrier(Protocol):
    async def exchange(self, request: bytes) -> bytes: ...
    def close(self) -> None: ...


class _Stream:
    def __init__(self, method: Any, metadata: Metadata) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = method(iter(self._requests.get, None), metadata=metadata)
        weakref.finalize(self, self._requests.put, None)  # gRPC has a thread that waits on it.

    async def exchange(self, request: bytes) -> bytes:
        self._requests.put(request)
        reply: bytes | None = next(self._replies, None)
        if reply is None:
            raise ConnectionResetError
        return reply

    def close(self) -> None:
        self._replies.cancel()
        self._requests.put(None)


@dataclass(eq=False)
class _Line:
    route: str
    carrier: _Carrier | None = None  # Until its first call has connected it.
    last_use: float = 0
    deadline: float | None = None  # Of the call that is on it.

    def close(self) -> None:
        if self.carrier:
            self.carrier.close()


class GemmLines:
    """A caller has a line to itself until its reply has come. Thread-safe.

    Attributes:
        keep_routes_apart: A proxy ties a stream to one daemon. Set this if there may be several
            that share a store: each stream then serves one route.
    """

    def __init__(self, connection: Connection, waiter: Waiter) -> None:
        self.keep_routes_apart = False
        self._connection = connection
        self._waiter = waiter
        self._socket = connection.options.local_socket if _local_link.SUPPORTED else None
        self._lock = threading.Lock()
        self._open: set[_Line] = set()
        self._idle: list[_Line] = []  # The longest idle first.
        self._closed = threading.Event()
        if timeout := connection.options.timeout:
            arguments = (self._open, timeout, self._closed)
            threading.Thread(target=_end_late_calls, args=arguments, daemon=True).start()
            weakref.finalize(self, self._closed.set)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            lines = list(self._open)
        for line in lines:
            self._drop(line)

    async def check_local_socket(self) -> None:
        """Raises what a call would pass over in silence."""
        if self._socket and (line := self._take("")):
            await self._connect(line)
            self._put_back(line)

    async def exchange(
        self, route: str, gemm: service_pb2.GemmRequest, deadline: float | None
    ) -> service_pb2.StreamGemmResponse | None:
        """Returns None if no line could carry the request, or the one that did broke."""
        if (line := self._take(route)) is None:
            return None
        reply = None
        try:
            carrier = line.carrier or await self._connect(line)
            line.deadline = deadline
            timeout = 0 if deadline is None else deadline - time.monotonic()
            if deadline is not None and timeout <= 0:
                return None
            request = service_pb2.StreamGemmRequest(gemm=gemm, timeout_seconds=timeout)
            answer = await carrier.exchange(request.SerializeToString())
            reply = service_pb2.StreamGemmResponse.FromString(answer)
            if reply.failure.code in _ENDING_CODES:
                reply = None
        except (grpc.RpcError, Error, OSError):
            pass
        finally:
            if reply is None:
                self._drop(line)
            else:
                self._put_back(line)
        return reply

    def _take(self, route: str) -> _Line | None:
        # Only a thread can wait on one of gRPC's streams, so tasks make unary calls.
        if not (self._socket or self._waiter.blocks):
            return None
        any_will_do = self._socket or not self.keep_routes_apart
        with self._lock:
            if self._closed.is_set():
                return None
            for i in reversed(range(len(self._idle))):
                if any_will_do or self._idle[i].route == route:
                    return self._idle.pop(i)
            if len(self._open) >= _MAX_LINES:
                if not self._idle or time.monotonic() - self._idle[0].last_use < _IDLE_SECONDS:
                    return None
                self._drop(self._idle.pop(0))
            line = _Line(route)
            self._open.add(line)
            return line

    def _put_back(self, line: _Line) -> None:
        line.deadline, line.last_use = None, time.monotonic()
        with self._lock:
            self._idle.append(line)

    async def _connect(self, line: _Line) -> _Carrier:
        """Gives a line its carrier, or else drops it."""
        try:
            line.carrier = line.carrier or await self._new_carrier(line.route)
            return line.carrier
        finally:
            if line.carrier is None or self._closed.is_set():
                self._drop(line)

    async def _new_carrier(self, route: str) -> _Carrier:
        connection, path = self._connection, self._socket
        if not path:
            return _Stream(connection.stream_gemm, connection.metadata(route))
        return await self._waiter.offload(lambda: self._open_link(path))

    def _open_link(self, path: File) -> _Carrier:
        """Blocks. Refuses a link to another daemon than the one at the address."""
        connection = self._connection
        seconds = min(connection.options.connect_timeout, connection.options.timeout or 1e9)
        link = _local_link.LocalLink(path, connection.token.get(), seconds, self._waiter)
        if link.instance_id != connection.instance_id:  # The daemon may have started again.
            try:
                connection.instance_id = (
                    connection.stubs[0]
                    .GetServerInfo(
                        service_pb2.GetServerInfoRequest(),
                        metadata=connection.metadata(link.instance_id),
                        timeout=seconds,
                    )
                    .instance_id
                )
            except grpc.RpcError as failure:
                raise from_rpc(failure, connection) from None
        if link.instance_id != connection.instance_id:
            link.close()
            raise invalid(
                f"local_socket is {os.fspath(path)!r}, which belongs to another daemon than the "
                f"one at {connection.address}; give the --local-socket of that one, or none"
            )
        return link

    def _drop(self, line: _Line) -> None:
        self._open.discard(line)
        line.close()


def _end_late_calls(lines: set[_Line], timeout: float, closed: threading.Event) -> None:
    """Every call has the same timeout, so one that starts meanwhile ends after the pause."""
    pause = timeout
    while not closed.wait(pause):
        now, pause = time.monotonic(), timeout
        for line in list(lines):
            if (deadline := line.deadline) is None:
                continue
            if deadline <= now:
                line.close()
            else:
                pause = min(pause, deadline - now)
