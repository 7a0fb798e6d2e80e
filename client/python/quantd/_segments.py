"""The memory that a client and a daemon on its machine both map; see wire/segments.h."""

import contextlib
import functools
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import grpc
import numpy as np
from numpy.typing import NDArray

from quantd import _local_link
from quantd._connection import Connection
from quantd._errors import Error, status_code
from quantd._payload import LARGE_BYTES
from quantd._scope import Scope
from quantd.v1 import service_pb2, tensor_pb2

Bytes: TypeAlias = NDArray[np.uint8]

# Arrays may hold this much. Beyond it, results are copied out of their segments.
MOST_HELD_BYTES = 2 << 30
MOST_HELD_SEGMENTS = 64
# A smaller result is copied, which is quick, and does not keep a whole segment.
LEAST_VIEW_BYTES = 256 << 10
_MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_SEGMENTS = 160
# Pinning gigabytes takes seconds.
_ANSWER_SECONDS = 60
_REOPEN_SECONDS = 1

_POOLS: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Segment:
    """At any time it is idle, lent to one call, or held by arrays.

    Attributes:
        id: As a buffer.
        as_x: The end of a StreamGemmRequest whose `x` starts here.
        as_mask: The same for its `mask`.
        as_moe_x: The same for the `x` of its `moe`.
        as_offer: The end of one whose results may go here.
        is_spoiled: Whether it must not be used again: a forked process may have arrays in it, or
            the daemon may still write to it.
    """

    def __init__(self, pool_id: str, number: str, memory: mmap.mmap) -> None:
        self.number = number
        self.id = f"{pool_id}.{number}"
        self.memory = memory
        self.size = len(memory)
        self.bytes: Bytes = np.ndarray(self.size, np.uint8, memory)
        self.address = self.bytes.ctypes.data
        here = tensor_pb2.Tensor(buffer=tensor_pb2.BufferSlice(id=self.id))
        request = service_pb2.StreamGemmRequest
        self.as_x = request(gemm=service_pb2.GemmRequest(x=here)).SerializeToString()
        self.as_mask = request(gemm=service_pb2.GemmRequest(mask=here)).SerializeToString()
        self.as_moe_x = request(moe=service_pb2.MoeRequest(x=here)).SerializeToString()
        self.as_offer = request(segments=f"{pool_id} {number}").SerializeToString()
        self.is_spoiled = False


class Pool:
    """The segments of one connection. Thread-safe.

    Segments change hands without a lock, by single steps on lists and dicts: they also come back
    in the garbage collector's callbacks.

    Attributes:
        last_use: By `time.monotonic`, and no later than the daemon's last use of it.
    """

    def __init__(self, connection: Connection, scope: Scope) -> None:
        """Blocks."""
        self._connection = connection
        self._lock = threading.Lock()  # For a request and its answer.
        self._adding = threading.Lock()
        self._all: dict[str, Segment] = {}
        self._idle: dict[int, list[Segment]] = {}  # By size, the smallest first.
        self._held: dict[Segment, weakref.ref[Bytes]] = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close)
        self.is_open = True
        self._socket.settimeout(scope.bound(connection.options.connect_timeout))
        self._socket.connect(os.fspath(connection.options.local_socket or ""))
        self.last_use = time.monotonic()
        self.id, _ = self._ask("quantd-pool-1", scope)
        _POOLS.add(self)

    def close(self) -> None:
        """Arrays stay valid. It also ends a wait on another thread."""
        if self.is_open:
            self.is_open = False
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._idle = {}
        self._all.clear()
        self._held.clear()

    def renew(self, scope: Scope) -> bool:
        """Blocks. Closes the pool unless the daemon still has it."""
        now = time.monotonic()
        with contextlib.suppress(Error):
            if self._ask("quantd-pool-1", scope)[0] == self.id:
                self.last_use = now
                return True
        self.close()
        return False

    def take(self, size: int, most: float = float("inf")) -> Segment | None:
        """The smallest idle segment of `size` to `most` bytes."""
        for each, idle in self._idle.items():
            if idle and size <= each <= most:
                try:
                    return idle.pop()
                except IndexError:
                    pass
        return None

    def take_one_of_each_size(self) -> list[Segment]:
        return [segment for size in self._idle if (segment := self.take(size, size))]

    def give_back(self, segment: Segment) -> None:
        if segment.is_spoiled:
            self.release([segment])
        elif (idle := self._idle.get(segment.size)) is not None and segment.id in self._all:
            idle.append(segment)

    def release(self, segments: Iterable[Segment]) -> None:
        """For good. The daemon may still be writing to them."""
        for segment in segments:
            if self._all.pop(segment.id, None) and self.is_open:
                try:
                    message = f"quantd-release-1 {segment.number}".encode()
                    self._socket.send(message, socket.MSG_NOSIGNAL)
                except OSError:
                    self.close()

    def release_unlent(self, scope: Scope) -> bool:
        """Blocks until the daemon has their room free. False if there were none."""
        segments = [*self._held]
        self._held.clear()
        while segment := self.take(0):
            segments.append(segment)
        self.release(segments)
        self.renew(scope)
        return bool(segments)

    def issue(self, size: int, scope: Scope) -> Segment | None:
        """Blocks. A new segment, or None if the daemon has no room for one."""
        for _ in range(2):
            try:
                return self._add(f"quantd-issue-1 {size}", scope)
            except Error as error:
                if error.code != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    self.close()
                    break
            if not (idle := list(iter(lambda: self.take(0), None))):
                break
            self.release(idle)
        return None

    def fetch(self, segment_id: str, scope: Scope) -> Segment:
        """Blocks. For one that the daemon has added for a result."""
        try:
            return self._add(f"quantd-fetch-1 {segment_id.removeprefix(self.id + '.')}", scope)
        except Error as error:
            self.close()
            late = grpc.StatusCode.DEADLINE_EXCEEDED
            raise Error(late if scope.is_over() else grpc.StatusCode.ABORTED, str(error)) from None

    def may_hold(self, segment: Segment) -> bool:
        held = [*self._held]
        size = segment.size + sum(each.size for each in held)
        return len(held) < MOST_HELD_SEGMENTS and size <= MOST_HELD_BYTES

    def hold(self, segment: Segment) -> Bytes:
        """All its bytes. It is idle again once they and every view of them have gone."""
        array: Bytes = np.ndarray(segment.size, np.uint8, segment.memory)
        if self.is_open:
            self._held[segment] = weakref.ref(array, functools.partial(self._let_go, segment))
        return array

    def holds(self, segment: Segment) -> bool:
        return segment in self._held

    def locate(self, array: Any) -> tuple[Segment, int] | None:
        """The held segment and the offset at which `array` lies as a tensor would."""
        if not self._held or not isinstance(array, np.ndarray) or array.base is None:
            return None
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            return None
        address = array.ctypes.data
        for segment in [*self._held]:
            if 0 <= (offset := address - segment.address) <= segment.size - array.nbytes:
                return segment, offset
        return None

    def _let_go(self, segment: Segment, _: object) -> None:
        self._held.pop(segment, None)
        self.give_back(segment)

    def _ask(self, request: str, scope: Scope) -> tuple[str, list[int]]:
        answer = b""
        if self._lock.acquire(timeout=scope.bound(_ANSWER_SECONDS)):
            try:
                self._socket.settimeout(scope.bound(_ANSWER_SECONDS))
                message = f"{request} {self._connection.token.get()}".encode()
                self._socket.send(message, socket.MSG_NOSIGNAL)
                answer, descriptors, _, _ = socket.recv_fds(self._socket, 4096, 1)
            except OSError:
                pass
            finally:
                if not answer:  # A late one would be taken for that of the next request.
                    self.close()
                self._lock.release()
        if not answer:
            raise Error(grpc.StatusCode.UNAVAILABLE, "the daemon's local socket gave no answer")
        if answer[0]:
            raise Error(status_code(answer[0]), answer[1:].decode(errors="replace"))
        return answer[1:].decode(), descriptors

    def _add(self, request: str, scope: Scope) -> Segment:
        number, descriptors = self._ask(request, scope)
        try:
            memory = mmap.mmap(descriptors[0], 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except (OSError, IndexError) as error:
            message = f"this process cannot map more shared memory: {error}"
            raise Error(grpc.StatusCode.UNAVAILABLE, message) from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        segment = Segment(self.id, number, memory)
        with self._adding:
            self._all[segment.id] = segment
            self._idle = dict(sorted(({segment.size: []} | self._idle).items()))
        self._trim()
        return segment

    def _trim(self) -> None:
        """Releases idle segments, the largest first, until few enough are left."""
        for size in reversed(self._idle):
            while self._has_too_much_idle() and (segment := self.take(size, size)):
                self.release([segment])

    def _has_too_much_idle(self) -> bool:
        counts = {size: len(idle) for size, idle in self._idle.items()}
        idle_bytes = sum(size * count for size, count in counts.items())
        return idle_bytes > _MOST_IDLE_BYTES or sum(counts.values()) > _MOST_IDLE_SEGMENTS

    def before_fork(self) -> None:
        for segment in [*self._held]:
            segment.is_spoiled = True

    def after_fork_in_child(self) -> None:
        self.is_open = False  # The socket is the parent's too.
        self.close()


def _tell_pools(event: Callable[[Pool], None]) -> None:
    for pool in list(_POOLS):
        event(pool)


if _local_link.SUPPORTED:
    os.register_at_fork(
        before=lambda: _tell_pools(Pool.before_fork),
        after_in_child=lambda: _tell_pools(Pool.after_fork_in_child),
    )


class Segments:
    """Keeps a client's pool open, if its daemon gives it one. Thread-safe.

    Attributes:
        lease_seconds: The daemon's.
    """

    def __init__(self, connection: Connection) -> None:
        self.lease_seconds = 0.0
        self._connection = connection
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        is_local = _local_link.SUPPORTED and connection.options.local_socket is not None
        self._next_try = 0.0 if is_local else float("inf")

    def close(self) -> None:
        self._next_try = float("inf")
        if pool := self._pool:
            pool.close()

    def ready(self) -> Pool | None:
        """The pool, if it can be used without asking the daemon."""
        pool = self._pool
        is_fresh = pool and time.monotonic() - pool.last_use < self.lease_seconds / 2
        return pool if pool and pool.is_open and is_fresh else None

    def may_open(self) -> bool:
        return time.monotonic() >= self._next_try

    def allocate(self, size: int, scope: Scope) -> Bytes | None:
        """Blocks. So many bytes of a segment, or None."""
        pool = self.open(scope) if LARGE_BYTES <= size <= MOST_HELD_BYTES else None
        segment = pool and (pool.take(size, 4 * max(size, 1 << 20)) or pool.issue(size, scope))
        if not pool or not segment:
            return None
        if pool.may_hold(segment):
            return pool.hold(segment)[:size]
        pool.give_back(segment)
        return None

    def open(self, scope: Scope) -> Pool | None:
        """Blocks."""
        with self._lock:
            if (pool := self._pool) and pool.is_open and (self.ready() or pool.renew(scope)):
                return pool
            if not self.may_open():
                return None
            try:
                self._pool = Pool(self._connection, scope)
            except (OSError, Error) as failure:
                has_none = getattr(failure, "code", None) == grpc.StatusCode.UNIMPLEMENTED
                pause = float("inf") if has_none else _REOPEN_SECONDS
                self._next_try = max(self._next_try, time.monotonic() + pause)
                return None
            if not self.may_open():  # The client was closed meanwhile.
                self._pool.close()
            return self._pool
