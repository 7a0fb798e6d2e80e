"""Weights that stay in the daemon only while something in this process uses them."""

import atexit
import functools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable

import grpc

from quantd._cleaner import Cleaner
from quantd._connection import Options
from quantd._errors import Error
from quantd._values import Weight

_LOG = logging.getLogger("quantd")
_CREDENTIALS = ("token", "token_file", "tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name")


class OwnedWeights:
    """One client's weights of that kind. Each is deleted when its holder is collected, the client
    is closed or the process ends, whichever is first. Thread-safe.
    """

    def __init__(self, address: str, options: Options) -> None:
        self._address, self._options = address, options
        self._cleaner: Cleaner | None = None  # It runs while there are weights.
        self._owner = os.getpid()
        # Held across a delete, so that a client does not close under one that has begun.
        self._lock = threading.Lock()
        self._deletes: dict[str, Callable[[], None]] = {}  # By the weight's id.

    def add(self, weight: Weight, holder: object, delete: Callable[[Weight], None]) -> None:
        """Holds on to `delete`, and so to its client, until the weight is deleted."""
        with self._lock:
            self._deletes[weight.id] = functools.partial(delete, weight)
            if self._options.describe_end is None:  # A private daemon ends with this process.
                keywords = {name: getattr(self._options, name) for name in _CREDENTIALS}
                self._cleaner = self._cleaner or Cleaner(self._address, keywords)
                self._cleaner.add(weight.id)
        # The collector may interrupt any code, gRPC's too, so it only leaves word for a thread.
        ending = functools.partial(self._end_or_log, [weight.id])
        weakref.finalize(holder, _reaper(self._owner).put, ending)
        _OWNERS.add(self)

    def end(self, weight_id: str) -> None:
        """Deletes a weight now, unless it is gone already."""
        if os.getpid() != self._owner:
            return  # It is the parent's.
        with self._lock:
            if (delete := self._deletes.get(weight_id)) is None:
                return
            try:
                delete()
            except Error as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise
            self._forget(weight_id)

    def end_all(self) -> None:
        self._end_or_log(list(self._deletes))
        if os.getpid() == self._owner:
            with self._lock:
                for weight_id in list(self._deletes):
                    self._forget(weight_id)

    def _forget(self, weight_id: str) -> None:
        del self._deletes[weight_id]
        if self._cleaner and self._deletes:
            self._cleaner.remove(weight_id)
        elif self._cleaner:
            self._cleaner.stop()
            self._cleaner = None

    def _end_or_log(self, weight_ids: list[str]) -> None:
        """Stops at the first failure, since each further weight would wait for the same one."""
        try:
            for weight_id in weight_ids:
                self.end(weight_id)
        except Error as error:
            _LOG.warning("weights may be left in the daemon, such as %s: %s", weight_id, error)


_OWNERS: weakref.WeakSet[OwnedWeights] = weakref.WeakSet()


@functools.cache
def _reaper(_process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Starts this process's thread for deleting weights, and returns its queue."""
    endings: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def reap() -> None:
        while True:
            endings.get()()

    def end_all() -> None:
        for weights in list(_OWNERS):
            weights.end_all()

    threading.Thread(target=reap, name="quantd-reaper", daemon=True).start()
    atexit.register(end_all)
    return endings
