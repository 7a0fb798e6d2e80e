"""Ends waits that have no timeout of their own, such as one for a reply on a stream."""

import math
import threading
import time
from collections.abc import Collection
from typing import Protocol


class Watched(Protocol):
    deadline: float | None

    def close(self) -> None: ...


class Watchdog:
    """Closes each of `watched` whose deadline passes. Thread-safe.

    Its thread starts with the first deadline. Calls that all have one timeout wake it once in that
    time, however many they are.
    """

    def __init__(self, watched: Collection[Watched]) -> None:
        self._watched = watched
        self._changed = threading.Condition()
        self._next_look = math.inf
        self._started = self._stopped = False

    def expect(self, deadline: float) -> None:
        """Call it after giving that deadline to one of the watched."""
        if deadline >= self._next_look:
            return
        with self._changed:
            self._next_look = min(self._next_look, deadline)
            self._changed.notify()
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="quantd-watchdog", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _run(self) -> None:
        while self._await_look():
            now = time.monotonic()
            for each in list(self._watched):
                if (deadline := each.deadline) is None:
                    continue
                if deadline <= now:
                    each.close()
                else:
                    self.expect(deadline)

    def _await_look(self) -> bool:
        with self._changed:
            while not self._stopped and (pause := self._next_look - time.monotonic()) > 0:
                self._changed.wait(None if pause == math.inf else pause)
            # Before the look: a deadline that it misses is then too early for `expect` to skip.
            self._next_look = math.inf
            return not self._stopped
