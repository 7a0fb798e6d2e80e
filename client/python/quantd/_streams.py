"""The open streams and local links that carry a client's Gemm and Moe calls."""

import os
import queue
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import grpc

from quantd import _local_link
from quantd._connection import Connection, Metadata
from quantd._credentials import File
from quantd._diagnosis import from_rpc
from quantd._errors import Error, invalid
from quantd._scope import Scope
from quantd._sharing import Loan
from quantd._waiters import Waiter, run_blocking
from quantd._watchdog import Watchdog
from quantd.v1 import service_pb2

Streamed: TypeAlias = service_pb2.GemmRequest | service_pb2.MoeRequest

# Proxies allow 100 or 128 streams on a connection, and other calls need some.
_MAX_STREAMS = 80
# Only a stream that has been idle this long makes way for another route's. A client that goes round
# more weights than there are streams would otherwise reopen one for every call.
_IDLE_SECONDS = 10
# A daemon that stops, or that has withdrawn the stream's token, ends the stream.
_ENDING_CODES = (grpc.StatusCode.UNAVAILABLE.value[0], grpc.StatusCode.UNAUTHENTICATED.value[0])


def _read_reply(answer: bytes) -> service_pb2.StreamGemmResponse | None:
    """None if it ends the stream."""
    reply = service_pb2.StreamGemmResponse.FromString(answer)
    return None if reply.HasField("failure") and reply.failure.code in _ENDING_CODES else reply


class _Carrier(Protocol):
    async def exchange(self, request: bytes) -> bytes: ...
    def close(self) -> None: ...


class _GrpcStream:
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
class _PooledStream:
    route: str
    carrier: _Carrier | None = None  # Until its first call has connected it.
    last_use: float = 0
    deadline: float | None = None  # Of the call that is on it.

    def close(self) -> None:
        if self.carrier:
            self.carrier.close()


class StreamPool:
    """A caller has a stream to itself until its reply has come. Thread-safe.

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
        self._open: set[_PooledStream] = set()
        self._idle: list[_PooledStream] = []  # The longest idle first.
        self._closed = threading.Event()
        self._crowd = _local_link.Crowd()
        self._watchdog = Watchdog(self._open)
        weakref.finalize(self, self._watchdog.stop)

    def close(self) -> None:
        self._closed.set()
        self._watchdog.stop()
        with self._lock:
            streams = list(self._open)
        for stream in streams:
            self._drop(stream)

    async def check_local_socket(self, scope: Scope) -> None:
        """Raises what a call would pass over in silence."""
        if self._socket and (stream := self._take("")):
            await self._connect(stream, scope)
            self._put_back(stream)

    async def exchange(
        self, route: str, call: Streamed, loan: Loan | None, scope: Scope
    ) -> service_pb2.StreamGemmResponse | None:
        """Returns None if no stream could carry the request, or the one that did broke."""
        if (stream := self._take(route)) is None:
            return None
        reply = None
        try:
            carrier = stream.carrier or await self._connect(stream, scope)
            if isinstance(call, service_pb2.GemmRequest):
                request = service_pb2.StreamGemmRequest(gemm=call, request_id=scope.request_id)
            else:
                request = service_pb2.StreamGemmRequest(moe=call, request_id=scope.request_id)
            request.segments = loan.offer if loan else ""
            for field, value in scope.trace:
                setattr(request, field, value)
            if (deadline := scope.deadline) is not None:
                request.timeout_seconds = deadline - time.monotonic()
                if request.timeout_seconds <= 0:
                    return None
                stream.deadline = deadline
                self._watchdog.expect(deadline)
            reply = _read_reply(await carrier.exchange(request.SerializeToString()))
        except (grpc.RpcError, Error, OSError):
            pass
        finally:
            self._end_exchange(stream, answered=reply is not None)
        if reply is None and loan:
            loan.withdraw_offer()
        return reply

    def exchange_at_once(self, request: bytes) -> service_pb2.StreamGemmResponse | None:
        """The same for a blocking client and a serialized request, on a local link that is idle."""
        if not self._idle or (stream := self._take("")) is None:
            return None
        reply = None
        try:
            if stream.carrier:
                reply = _read_reply(run_blocking(stream.carrier.exchange(request)))
        except OSError:
            pass
        finally:
            self._end_exchange(stream, answered=reply is not None)
        return reply

    def _take(self, route: str) -> _PooledStream | None:
        # Only a thread can wait on one of gRPC's streams, so tasks make unary calls.
        if not (self._socket or self._waiter.blocks):
            return None
        any_will_do = self._socket or not self.keep_routes_apart
        with self._lock:
            if self._closed.is_set():
                return None
            if len(self._open) > len(self._idle):
                self._crowd.last_seen = time.monotonic()
            if any_will_do and self._idle:
                return self._idle.pop()
            for i in reversed(range(len(self._idle))):
                if self._idle[i].route == route:
                    return self._idle.pop(i)
            if len(self._open) >= _MAX_STREAMS:
                if not self._idle or time.monotonic() - self._idle[0].last_use < _IDLE_SECONDS:
                    return None
                self._drop(self._idle.pop(0))
            stream = _PooledStream(route)
            self._open.add(stream)
            return stream

    def _end_exchange(self, stream: _PooledStream, *, answered: bool) -> None:
        if answered:
            self._put_back(stream)
        else:
            self._drop(stream)

    def _put_back(self, stream: _PooledStream) -> None:
        stream.deadline, stream.last_use = None, time.monotonic()
        with self._lock:
            self._idle.append(stream)

    async def _connect(self, stream: _PooledStream, scope: Scope) -> _Carrier:
        """Gives a stream its carrier, or else drops it."""
        try:
            stream.carrier = stream.carrier or await self._new_carrier(stream.route, scope)
            return stream.carrier
        finally:
            if stream.carrier is None or self._closed.is_set():
                self._drop(stream)

    async def _new_carrier(self, route: str, scope: Scope) -> _Carrier:
        connection, path = self._connection, self._socket
        if not path:
            return _GrpcStream(connection.stream_gemm, connection.metadata(route))
        return await self._waiter.offload(lambda: self._open_link(path, scope))

    def _open_link(self, path: File, scope: Scope) -> _Carrier:
        """Blocks. Refuses a link to another daemon than the one at the address."""
        connection = self._connection
        seconds = scope.bound(connection.options.connect_timeout)
        link = _local_link.LocalLink(
            path, connection.token.get(), seconds, self._waiter, self._crowd
        )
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

    def _drop(self, stream: _PooledStream) -> None:
        self._open.discard(stream)
        stream.close()
