"""Masks that are sent once, and the places in a daemon where a client keeps them."""

import collections
import threading
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantd._arrays import Array, to_bools_or_bits, to_mask
from quantd._scope import Scope
from quantd._segments import Bytes, Pool, Segment, Segments


class Mask:
    """A `mask` to use in many calls, with any client. It is a copy of `allowed`, and never changes.

    A client sends it once, and keeps it in the daemon while it is in use.

    Attributes:
        bits: Read-only uint8, as from `np.packbits(allowed, -1, bitorder="little")`.
        rows: How many rows it is for; None if it was made from bits.
    """

    def __init__(self, allowed: Array) -> None:
        given = to_bools_or_bits(allowed)
        self.bits = np.array(to_mask(given, None), order="C")
        self.bits.flags.writeable = False
        self.rows: int | None = given.shape[-1] if given.dtype == np.bool_ else None


class InSegment(NamedTuple):
    """`bits` start the segment, and hold it."""

    segment: Segment
    bits: Bytes


@dataclass
class _InBuffer:
    """Calling `drop`, which the end of the mask does too, leaves the buffer to be deleted."""

    id: str
    drop: "weakref.finalize[[tuple[str, str]], Mask]"
    last_use: float


class KeptMasks:
    """Those of one client: in segments if it has any, and else in buffers. Thread-safe.

    A proxy may lead each route to another daemon, so each has buffers of its own.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._lock = threading.Lock()
        self._in_segments = weakref.WeakKeyDictionary[Mask, InSegment]()
        self._in_buffers = weakref.WeakKeyDictionary[Mask, dict[str, _InBuffer]]()
        # The collector may interrupt any code, gRPC's too, so it only leaves word here.
        self._dropped = collections.deque[tuple[str, str]]()

    def find_segment(self, mask: Mask, pool: Pool) -> InSegment | None:
        kept = self._in_segments.get(mask)
        return kept if kept and pool.holds(kept.segment) else None

    def keep_in_segment(self, mask: Mask, pool: Pool, scope: Scope) -> InSegment | None:
        """Blocks. None if it is small, or there is no room."""
        data = self._segments.allocate(mask.bits.nbytes, scope)
        if data is None or (place := pool.locate(data)) is None:
            return None
        bits = data.reshape(mask.bits.shape)
        bits[...] = mask.bits
        self._in_segments[mask] = kept = InSegment(place[0], bits)
        return kept

    def find_buffer(self, mask: Mask, route: str) -> str | None:
        """The id of one whose lease is far from over, for a call that will renew it."""
        now = time.monotonic()
        with self._lock:
            buffers = self._in_buffers.get(mask, {})
            if (kept := buffers.get(route)) is None:
                return None
            if now - kept.last_use > self._segments.lease_seconds / 2:
                buffers.pop(route).drop()
                return None
            kept.last_use = now
            return kept.id

    def keep_buffer(self, mask: Mask, route: str, buffer_id: str) -> bool:
        """False if another call was quicker."""
        with self._lock:
            if route in (buffers := self._in_buffers.setdefault(mask, {})):
                return False
            drop = weakref.finalize(mask, self._dropped.append, (route, buffer_id))
            buffers[route] = _InBuffer(buffer_id, drop, time.monotonic())
            return True

    def drop_buffers(self, mask: Mask) -> None:
        with self._lock:
            for kept in self._in_buffers.pop(mask, {}).values():
                kept.drop()

    def drop_all_buffers(self) -> None:
        with self._lock:
            masks = list(self._in_buffers)
        for mask in masks:
            self.drop_buffers(mask)

    def next_dropped(self) -> tuple[str, str] | None:
        """The route and the id of a buffer that is to be deleted."""
        try:
            return self._dropped.popleft() if self._dropped else None
        except IndexError:
            return None
