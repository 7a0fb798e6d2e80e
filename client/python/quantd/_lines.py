"""The open streams and local links that carry a client's Gemm calls."""

import queue
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from quantd import _local_link
from quantd._connection import Connection, Metadata
from quantd._errors import Error
from quantd.v1 import service_pb2

# Proxies allow 100 or 128 streams on a connection, and other calls need some.
_MAX_LINES = 80
# Only a line that has been idle this long makes way for another route's. A client that goes round
# more weights than there are lines would otherwise reopen one for every call.
_IDLE_SECONDS = 10
# A daemon that stops, or that has withdrawn the line's token, ends the line.
_ENDING_CODES = (grpc.StatusCode.UNAVAILABLE.value[0], grpc.StatusCode.UNAUTHENTICATED.value[0])


class _Carrier(Protocol):
    def exchange(self, request: bytes) -> bytes: ...
    def close(self) -> None: ...


class _Stream:
    def __init__(self, method: Any, metadata: Metadata) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = method(iter(self._requests.get, None), metadata=metadata)
        weakref.finalize(self, self._requests.put, None)  # gRPC has a thread that waits on it.

    def exchange(self, request: bytes) -> bytes:
        self._requests.put(request)
        reply: bytes = next(self._replies)
        return reply

    def close(self) -> None:
        self._replies.cancel()
        self._requests.put(None)


@dataclass(eq=False)
class _Line:
    route: str
    carrier: _Carrier
    last_use: float = 0
    deadline: float | None = None  # Of the call that is on it.


class GemmLines:
    """A calling thread has a line to itself until its reply has come. Thread-safe.

    Attributes:
        keep_routes_apart: A proxy ties a stream to one daemon. Set this if there may be several
            that share a store: each stream then serves one route.
    """

    def __init__(self, connection: Connection) -> None:
        self.keep_routes_apart = False
        self._connection = connection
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
        for line in list(self._open):
            self._drop(line)

    def check_local_socket(self) -> None:
        """Raises what a call would pass over in silence."""
        if self._socket and (line := self._take("")):
            self._idle.append(line)

    def exchange(
        self, route: str, gemm: service_pb2.GemmRequest, deadline: float | None
    ) -> service_pb2.StreamGemmResponse | None:
        """Returns None if no line could carry the request, or the one that did broke."""
        try:
            line = self._take(route)
        except Error:
            return None
        if line is None:
            return None
        reply = None
        try:
            line.deadline = deadline
            timeout = 0 if deadline is None else max(deadline - time.monotonic(), 1e-9)
            request = service_pb2.StreamGemmRequest(gemm=gemm, timeout_seconds=timeout)
            answer = line.carrier.exchange(request.SerializeToString())
            reply = service_pb2.StreamGemmResponse.FromString(answer)
            if reply.failure.code in _ENDING_CODES:
                reply = None
        except (grpc.RpcError, StopIteration, OSError):
            pass
        finally:
            if reply is None:
                self._drop(line)
            else:
                line.deadline, line.last_use = None, time.monotonic()
                with self._lock:
                    self._idle.append(line)
        return reply

    def _take(self, route: str) -> _Line | None:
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
            line = _Line(route, self._new_carrier(route))
            self._open.add(line)
            return line

    def _new_carrier(self, route: str) -> _Carrier:
        connection = self._connection
        if not self._socket:
            return _Stream(connection.stream_gemm, connection.metadata(route))
        seconds = min(connection.options.connect_timeout, connection.options.timeout or 1e9)
        return _local_link.LocalLink(self._socket, connection.token(), seconds)

    def _drop(self, line: _Line) -> None:
        self._open.discard(line)
        line.carrier.close()


def _end_late_calls(lines: set[_Line], timeout: float, closed: threading.Event) -> None:
    """Every call has the same timeout, so one that starts meanwhile ends after the pause."""
    pause = timeout
    while not closed.wait(pause):
        now, pause = time.monotonic(), timeout
        for line in list(lines):
            if (deadline := line.deadline) is None:
                continue
            if deadline <= now:
                line.carrier.close()
            else:
                pause = min(pause, deadline - now)
