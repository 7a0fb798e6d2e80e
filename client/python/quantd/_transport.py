"""Carries operations to a daemon, and repeats those that a failure left undone."""

import os
import random
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from quantd._connection import Connection, Options
from quantd._errors import Error, from_rpc
from quantd._lines import GemmLines
from quantd._operation import Operation
from quantd.v1 import service_pb2

T = TypeVar("T")

_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED)
_FIRST_PAUSE_SECONDS = 0.025
_LONGEST_PAUSE_SECONDS = 1
# Not the module's own, whose sequence belongs to the program.
_RANDOM = random.SystemRandom()


class Transport:
    """One client's way to its daemon, which has answered once. Thread-safe."""

    def __init__(self, address: str, options: Options) -> None:
        self._connection = Connection(address, options)
        self._lines = GemmLines(self._connection)
        self._closed = False
        self._owner = os.getpid()
        try:
            info = self._greet()
            self._lines.keep_routes_apart = info.has_store
            self._lines.check_local_socket()
        except BaseException:
            self.close()
            raise
        self.buffer_lease_seconds = info.limits.buffer_lease_seconds

    def close(self) -> None:
        self._closed = True
        if os.getpid() != self._owner:
            return  # The sockets are the parent's too.
        self._lines.close()
        self._connection.close()

    def run(self, route: str, body: Callable[[Operation], T], *, repeatable: bool = True) -> T:
        """Returns body(operation), and tries again while that is UNAVAILABLE or ABORTED."""
        if os.getpid() != self._owner:  # Two processes on one line would swap replies.
            message = "the client was made before a fork; connect in the child"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        options = self._connection.options
        deadline = None if options.timeout is None else time.monotonic() + options.timeout
        retry = 0
        while True:
            try:
                return self._attempt(body, route, deadline, is_repeat=retry > 0)
            except Error as error:
                pause = _pause_before(retry)
                in_time = deadline is None or time.monotonic() + pause < deadline
                may_retry = repeatable and retry < options.retries and in_time
                if error.code not in _RETRIED_CODES or not may_retry:
                    raise
            time.sleep(pause)
            # A new route leads past a daemon that is stopping, which a proxy still takes for sound.
            retry, route = retry + 1, secrets.token_hex(16)

    def _attempt(
        self, body: Callable[[Operation], T], route: str, deadline: float | None, is_repeat: bool
    ) -> T:
        operation = Operation(self._connection, self._lines, route, deadline, is_repeat)
        try:
            try:
                return body(operation)
            finally:
                operation.close()
        except (grpc.RpcError, ValueError) as failure:
            if self._closed:
                raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed") from None
            if isinstance(failure, ValueError):
                raise
            raise from_rpc(failure, self._connection.address) from None

    def _greet(self) -> service_pb2.GetServerInfoResponse:
        connection, reason = self._connection, "it is silent"
        seconds = connection.options.connect_timeout
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply: service_pb2.GetServerInfoResponse = connection.stubs[0].GetServerInfo(
                    service_pb2.GetServerInfoRequest(),
                    metadata=connection.metadata(secrets.token_hex(16)),
                    timeout=left,
                )
                return reply
            except grpc.RpcError as failure:
                error = from_rpc(failure, connection.address)
                if error.code == grpc.StatusCode.UNAVAILABLE:
                    reason = failure.details()
                elif error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise error from None
            time.sleep(_pause_before(1))
        raise Error(
            grpc.StatusCode.UNAVAILABLE,
            f"no daemon answered at {connection.address} within {seconds:g} s; start quantd there, "
            f"or use quantd.local() ({reason})",
        )


def _pause_before(retry: int) -> float:
    """Shortened at random, so that the clients of a failed daemon do not come back all at once."""
    longest = min(_FIRST_PAUSE_SECONDS * (1 << min(retry, 30)), _LONGEST_PAUSE_SECONDS)
    return longest * _RANDOM.uniform(0.75, 1)
