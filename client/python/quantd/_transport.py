"""Carries operations to a daemon, and repeats those that a failure left undone."""

import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from quantd._calls import random_id
from quantd._connection import Connection, Options
from quantd._diagnosis import cause_of, from_rpc
from quantd._errors import Error
from quantd._masks import KeptMasks
from quantd._operation import Operation
from quantd._scope import Scope
from quantd._segments import Segments
from quantd._streams import StreamPool
from quantd._waiters import Waiter
from quantd.v1 import service_pb2

T = TypeVar("T")

_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED)
_FIRST_PAUSE_SECONDS = 0.025
_LONGEST_PAUSE_SECONDS = 1
# Not the module's own, whose sequence belongs to the program.
_RANDOM = random.SystemRandom()


class Transport:
    """One client's way to its daemon. Thread-safe.

    Attributes:
        buffer_lease_seconds: The daemon's; 0 until it has answered.
    """

    def __init__(self, address: str, options: Options, waiter: Waiter) -> None:
        self.buffer_lease_seconds = 0.0
        self._connection = Connection(address, options)
        self.streams = StreamPool(self._connection, waiter)
        self.segments = Segments(self._connection)
        self.masks = KeptMasks(self.segments)
        self._waiter = waiter
        self._greeted = self._closed = False
        self._owner = os.getpid()

    async def open(self) -> None:
        """Waits for the daemon's first answer, and closes if there is none."""
        try:
            self._check_usable()
            if not self._greeted:
                await self._greet(Scope())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.delete_masks()
        self._closed = True
        if os.getpid() != self._owner:
            return  # The sockets are the parent's too.
        self.streams.close()
        self.segments.close()
        self._connection.close()

    async def begin(self, timeout: float | None, request_id: str | None) -> Scope:
        """For one of the client's calls, with its keywords."""
        scope = Scope.of(timeout, request_id)
        self._check_usable()
        if not self._greeted:
            await self._greet(scope)
        if timeout is None and (timeout := self._connection.options.timeout):
            scope.deadline = time.monotonic() + timeout
        return scope

    async def run(
        self,
        route: str,
        body: Callable[[Operation], Awaitable[T]],
        scope: Scope,
        *,
        repeatable: bool = True,
    ) -> T:
        """Returns body(operation), and tries again while that is UNAVAILABLE or ABORTED."""
        self._check_usable()
        self._delete_dropped_masks()
        options = self._connection.options
        retry = 0
        while True:
            try:
                return await self._attempt(body, route, scope, is_repeat=retry > 0)
            except Error as error:
                pause = _pause_before(retry)
                may_retry = repeatable and retry < options.retries and not scope.is_over(pause)
                if error.code not in _RETRIED_CODES or not may_retry:
                    raise
            await self._waiter.sleep(pause)
            # A new route leads past a daemon that is stopping, which a proxy still takes for sound.
            retry, route = retry + 1, random_id()

    def discard_buffer(self, buffer_id: str) -> None:
        self._operation(random_id(), Scope(), is_repeat=False).abandon([buffer_id])

    def delete_masks(self) -> None:
        """For a client that is about to close."""
        if not self._closed and os.getpid() == self._owner:
            self.masks.drop_all_buffers()
            self._delete_dropped_masks()

    def usable_connection(self) -> Connection:
        self._check_usable()
        return self._connection

    def _delete_dropped_masks(self) -> None:
        while dropped := self.masks.next_dropped():
            route, buffer_id = dropped
            self._operation(route, Scope(), is_repeat=False).abandon([buffer_id])

    def _check_usable(self) -> None:
        if self._closed:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed") from None
        if os.getpid() != self._owner:  # Two processes on one stream would swap replies.
            message = "the client was made before a fork; connect in the child"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)

    def _operation(self, route: str, scope: Scope, is_repeat: bool) -> Operation:
        return Operation(
            self._connection,
            self.streams,
            self.segments,
            self.masks,
            self._waiter,
            route,
            scope,
            is_repeat,
        )

    async def _attempt(
        self,
        body: Callable[[Operation], Awaitable[T]],
        route: str,
        scope: Scope,
        is_repeat: bool,
    ) -> T:
        operation = self._operation(route, scope, is_repeat)
        try:
            value = await body(operation)
            if operation.buffers:
                await operation.delete_buffers()
            return value
        except (grpc.RpcError, ValueError) as failure:  # A closed channel raises either.
            self._check_usable()
            if isinstance(failure, ValueError):
                raise
            raise from_rpc(failure, self._connection) from None
        finally:
            operation.abandon(operation.buffers)

    async def _greet(self, scope: Scope) -> None:
        info = await self._first_answer(scope)
        self.buffer_lease_seconds = self.segments.lease_seconds = info.limits.buffer_lease_seconds
        self._connection.instance_id = info.instance_id
        self.streams.keep_routes_apart = info.has_store
        await self.streams.check_local_socket(scope)
        self._greeted = True

    async def _first_answer(self, scope: Scope) -> service_pb2.GetServerInfoResponse:
        connection, reason = self._connection, "it is silent"
        seconds = scope.bound(connection.options.connect_timeout)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._check_usable()
            try:
                reply: service_pb2.GetServerInfoResponse = await self._waiter.call(
                    connection.stubs[0].GetServerInfo,
                    service_pb2.GetServerInfoRequest(),
                    lambda call: call.cancel(),
                    metadata=connection.metadata(random_id()),
                    timeout=left,
                )
                return reply
            except grpc.RpcError as failure:
                error = from_rpc(failure, connection)
                if error.code == grpc.StatusCode.UNAVAILABLE:
                    reason = failure.details() or "no details"
                elif error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise error from None
            await self._waiter.sleep(_pause_before(1))
        if cause := cause_of(reason, connection):
            message = f"cannot connect to the server at {connection.address}: {cause}"
        else:
            message = (
                f"no daemon answered at {connection.address} within {round(seconds, 2):g} s; start "
                "quantd there, or use quantd.local()"
            )
        raise Error(grpc.StatusCode.UNAVAILABLE, f"{message} ({reason})")


def _pause_before(retry: int) -> float:
    """Shortened at random, so that the clients of a failed daemon do not come back all at once."""
    longest = min(_FIRST_PAUSE_SECONDS * (1 << min(retry, 30)), _LONGEST_PAUSE_SECONDS)
    return longest * _RANDOM.uniform(0.75, 1)
