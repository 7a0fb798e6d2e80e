"""The client's end of the local path, which wire/local_link.h describes.

Python has no memory fences, so this end runs only on x86, which keeps loads in order and stores in
order. It can still miss that the daemon has just gone to sleep. So it always wakes the daemon
before it sleeps itself, and that system call is the fence.
"""

import contextlib
import mmap
import os
import platform
import socket
import sys
import time

import grpc

from quantd._copying import CORES
from quantd._credentials import File
from quantd._errors import Error, status_code
from quantd._waiters import Waiter

SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

_GREETING = b"quantd-local-1 "
_RING_BYTES = 256 << 10
_REQUESTS, _REPLIES = 4096, 4096 + _RING_BYTES
_INSTANCE_ID = slice(384, 448)
# The header, as indices of uint64.
_REQUESTS_WRITTEN, _REQUESTS_READ, _DAEMON_ASLEEP = 0, 8, 16
_REPLIES_WRITTEN, _REPLIES_READ, _CLIENT_ASLEEP = 24, 32, 40
# Being woken takes as long as a small Gemm, so a thread looks out for its reply for a while.
SPIN_SECONDS = 500e-6 if CORES >= 4 else 0
_CROWD_SECONDS = 1


class Crowd:
    """A thread that spins holds the interpreter's lock, so none does while others make calls.

    Attributes:
        last_seen: When two calls last overlapped, by `time.monotonic`.
    """

    last_seen = -float("inf")


class LocalLink:
    """For one caller at a time, but for `close`. A link that breaks raises OSError.

    Attributes:
        instance_id: That of the daemon at the other end.
    """

    def __init__(
        self, path: File, token: str, seconds: float, waiter: Waiter, crowd: Crowd
    ) -> None:
        """Blocks for up to `seconds`, whatever the waiter."""
        self._waiter = waiter
        self._crowd = crowd
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._memory = self._shake_hands(os.fspath(path), token, seconds)
        except BaseException:
            self._socket.close()
            raise
        self.instance_id = self._memory[_INSTANCE_ID].rstrip(b"\0").decode(errors="replace")
        self._socket.setblocking(waiter.blocks)
        self._counters = memoryview(self._memory).cast("Q")
        self._written = self._read = 0

    def __del__(self) -> None:
        self._socket.close()

    def close(self) -> None:
        """Also ends a wait on another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def exchange(self, request: bytes) -> bytes:
        frame = len(request).to_bytes(4, "little") + request
        is_sent = self._post(frame)
        if is_sent and self._waiter.blocks and (reply := self._spin_for_reply()) is not None:
            return reply
        self._counters[_CLIENT_ASLEEP] = 1
        self._wake()
        if not is_sent:
            await self._send(frame)
        # A daemon that always answers at once would otherwise let one task keep the loop.
        await self._waiter.let_others_run()
        reply = await self._receive(int.from_bytes(await self._receive(4), "little"))
        self._counters[_CLIENT_ASLEEP] = 0
        return reply

    def _post(self, frame: bytes) -> bool:
        """Sends a frame if it fits before the end of the ring, which is empty between calls."""
        start = _REQUESTS + self._written % _RING_BYTES
        if (end := start + len(frame)) > _REPLIES:
            return False
        self._memory[start:end] = frame
        self._written += len(frame)
        self._counters[_REQUESTS_WRITTEN] = self._written
        return True

    def _spin_for_reply(self) -> bytes | None:
        """Takes the reply if it comes soon, and in one piece."""
        counters, read, now = self._counters, self._read, time.monotonic
        if not SPIN_SECONDS or (begin := now()) - self._crowd.last_seen < _CROWD_SECONDS:
            return None
        if counters[_DAEMON_ASLEEP]:
            self._wake()
        limit = begin + SPIN_SECONDS
        while (written := counters[_REPLIES_WRITTEN]) == read:
            if now() > limit:
                return None
        start = _REPLIES + read % _RING_BYTES
        frame = self._memory[start : start + written - read]
        if len(frame) >= _RING_BYTES or len(frame) != 4 + int.from_bytes(frame[:4], "little"):
            return None
        counters[_REPLIES_READ] = self._read = read + len(frame)
        return frame[4:]

    def _shake_hands(self, path: str, token: str, seconds: float) -> mmap.mmap:
        try:
            self._socket.settimeout(seconds)
            self._socket.connect(path)
            self._socket.send(_GREETING + token.encode())
            answer, descriptors, _, _ = socket.recv_fds(self._socket, 4096, 1)
        except OSError as error:
            message = f"no daemon has {path!r} as its --local-socket: {error}"
            raise Error(grpc.StatusCode.UNAVAILABLE, message) from None
        if not descriptors:
            code = status_code(answer[0]) if answer.strip(b"\0") else grpc.StatusCode.UNAVAILABLE
            raise Error(code, answer[1:].decode(errors="replace") or f"{path!r} gave no memory")
        try:
            return mmap.mmap(descriptors[0], _REPLIES + _RING_BYTES)
        finally:
            os.close(descriptors[0])

    async def _send(self, frame: bytes) -> None:
        rest = memoryview(frame)
        while rest:
            while not (room := _RING_BYTES - self._written + self._counters[_REQUESTS_READ]):
                await self._sleep()
            start = self._written % _RING_BYTES
            size = min(len(rest), room, _RING_BYTES - start)
            self._memory[_REQUESTS + start : _REQUESTS + start + size] = rest[:size]
            rest = rest[size:]
            self._written += size
            self._counters[_REQUESTS_WRITTEN] = self._written
            self._wake()

    async def _receive(self, size: int) -> bytes:
        pieces, may_fill_ring = [], size + 4 >= _RING_BYTES
        while size:
            while not (unread := self._counters[_REPLIES_WRITTEN] - self._read):
                await self._sleep()
            start = self._read % _RING_BYTES
            count = min(size, unread, _RING_BYTES - start)
            pieces.append(self._memory[_REPLIES + start : _REPLIES + start + count])
            size -= count
            self._read += count
            self._counters[_REPLIES_READ] = self._read
            if may_fill_ring:
                self._wake()
        return b"".join(pieces)

    async def _sleep(self) -> None:
        if not await self._waiter.receive_byte(self._socket):
            raise ConnectionResetError

    def _wake(self) -> None:
        # If the socket is full, the daemon has bytes enough to wake it.
        with contextlib.suppress(BlockingIOError):
            self._socket.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
