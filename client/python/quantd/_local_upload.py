"""Fills a buffer of a daemon on this machine through shared memory; see wire/packets.h."""

import contextlib
import ctypes
import mmap
import os
import socket
import time
from typing import BinaryIO

import numpy as np

from quantd import _local_link
from quantd._arrays import copy_bytes
from quantd._connection import Connection
from quantd._payload import Upload

# While the daemon reads one half of a window, the client fills the other.
_HALF_BYTES = 16 << 20
KEPT_WINDOWS = 4
_UNIMPLEMENTED = 12
_CLOSE_ON_EXEC = 1


class _RefusedError(Exception):
    """Its argument is the status code."""


def memory_file() -> BinaryIO:
    """Many builds of Python, conda's among them, lack os.memfd_create."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (descriptor := create(b"quantd-upload", _CLOSE_ON_EXEC)) < 0:
        raise OSError("cannot make a memfd")
    return os.fdopen(descriptor, "r+b")


class _Window:
    """A memfd, and a connection over which the daemon is told to read it."""

    def __init__(self, path: str) -> None:
        with contextlib.ExitStack() as undo:
            self.link = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self.link.setblocking(False)  # A daemon that takes no connection must not hold us up.
            self.link.connect(path)
            self._file = undo.enter_context(memory_file())
            self._file.truncate(2 * _HALF_BYTES)
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)
            self.close = undo.pop_all().close

    def __del__(self) -> None:
        getattr(self, "close", lambda: None)()

    def write(self, upload: Upload, buffer_id: str, token: str, deadline: float | None) -> None:
        count = 0
        for offset, piece in upload.pieces(_HALF_BYTES):
            if count >= 2:
                self._await_answer(deadline)
            start = count % 2 * _HALF_BYTES
            copy_bytes(piece, self._bytes[start : start + piece.nbytes])
            request = f"quantd-write-1 {buffer_id} {offset} {start} {piece.nbytes} {token}"
            socket.send_fds(self.link, [request.encode()], [self._file.fileno()])
            count += 1
        for _ in range(min(count, 2)):
            self._await_answer(deadline)

    def _await_answer(self, deadline: float | None) -> None:
        self.link.settimeout(None if deadline is None else max(deadline - time.monotonic(), 0))
        if (answer := self.link.recv(4096)) != b"\0":
            raise _RefusedError(answer[0] if answer else 0)


class Windows:
    """Those of one client. It keeps a few between uploads, since fresh pages are slow. Thread-safe.

    Attributes:
        can_be_used: False without a local socket, or once its daemon has proved too old.
    """

    def __init__(self, connection: Connection) -> None:
        self.can_be_used = _local_link.SUPPORTED and connection.options.local_socket is not None
        self._connection = connection
        self._idle: list[_Window] = []
        self._open: set[_Window] = set()

    def close(self) -> None:
        """Also ends the uploads of other threads."""
        self.can_be_used = False
        self._idle.clear()
        for window in list(self._open):
            with contextlib.suppress(OSError):
                window.link.shutdown(socket.SHUT_RDWR)

    def write(self, upload: Upload, buffer_id: str, deadline: float | None) -> bool:
        """Blocks. False if it failed: gRPC then does the work, or says what is wrong."""
        window = None
        try:
            with contextlib.suppress(IndexError):
                window = self._idle.pop()
            window = window or _Window(os.fspath(self._connection.options.local_socket or ""))
            self._open.add(window)
            window.write(upload, buffer_id, self._connection.token.get(), deadline)
        except (OSError, _RefusedError) as failure:
            if failure.args == (_UNIMPLEMENTED,):
                self.can_be_used = False
            return False
        finally:
            self._open.discard(window)
        if self.can_be_used and len(self._idle) < KEPT_WINDOWS:
            self._idle.append(window)
        return True
