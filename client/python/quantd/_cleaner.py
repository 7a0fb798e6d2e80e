"""A small process that deletes a client's weights after the client's own process was killed.

It runs this file, and reads the weights' ids from a pipe. The pipe ends when the process that wrote
to it has died, and so have its forked children. Until then it imports only the standard library.
"""

import contextlib
import json
import os
import subprocess
import sys
from typing import Any

_DELETE_SECONDS = 30


class Cleaner:
    """Does nothing where no Python can be started, as in a frozen program. Not thread-safe."""

    def __init__(self, address: str, keywords: dict[str, Any]) -> None:
        """Takes the arguments of `connect`. They go through the pipe, so a token stays secret."""
        self._process: subprocess.Popen[bytes] | None = None
        if not sys.executable or getattr(sys, "frozen", False):
            return
        with contextlib.suppress(OSError):
            # In its own session, it outlives a signal to the whole process group.
            self._process = subprocess.Popen(
                [sys.executable, "-I", __file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._send(json.dumps([sys.path, address, keywords], default=os.fspath))

    def add(self, weight_id: str) -> None:
        self._send(f"+{weight_id}")

    def remove(self, weight_id: str) -> None:
        self._send(f"-{weight_id}")

    def stop(self) -> None:
        """Ends the process, which then deletes nothing."""
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _send(self, line: str) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(f"{line}\n".encode())


def _main() -> None:
    sys.path[:], address, keywords = json.loads(sys.stdin.readline())
    ids: set[str] = set()
    for line in sys.stdin:
        (ids.add if line.startswith("+") else ids.discard)(line[1:].strip())

    import quantd

    with quantd.connect(address, timeout=_DELETE_SECONDS, **keywords) as client:
        for weight in client.list_weights():
            if weight.id in ids:
                with contextlib.suppress(quantd.Error):
                    client.delete(weight)


if __name__ == "__main__":
    _main()
