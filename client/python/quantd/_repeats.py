"""The short way for a local Gemm or Moe that is like an earlier one but for its arrays' numbers.

Making a request and reading its reply take Python longer than a GPU takes for a small Gemm. So the
request is kept serialized, and only the routes, and the segments of `x`, a mask and the results,
are appended.
"""

import itertools
import threading
import time
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantd import _calls as calls
from quantd._arrays import Array, data_type_of
from quantd._copying import SHARE_BYTES
from quantd._errors import Error, status_code
from quantd._ids import may_be_id
from quantd._masks import Mask
from quantd._payload import LARGE_BYTES, buffered_tensors
from quantd._scope import Scope
from quantd._segments import LEAST_VIEW_BYTES, Pool, Segment
from quantd._sharing import REFUSALS, is_shared
from quantd._tracing import trace_context
from quantd._transport import Transport
from quantd._values import Weight
from quantd.v1 import service_pb2

_MOST_KINDS = 4096
# Beside the copies of more than this, the long way costs nothing.
_MOST_X_BYTES = SHARE_BYTES
_MOST_RESULT_BYTES = 16 << 20
_PLAIN_OPTIONS = {"out_dtype", "input_scale", "input_scaling", "out_scale", "top_k", "activation"}
_PLAIN_VALUES = (int, float, str, type, np.dtype, type(None))


@dataclass(slots=True)
class _Kind:
    """What calls of one kind have in common.

    Attributes:
        room: The size of the results together; 0 if they come inside the reply.
        forms: The shape and type of each result.
    """

    request: bytes
    room: int
    forms: list[tuple[tuple[int, ...], np.dtype[Any]]]


class Repeats:
    """Those of a blocking client with a local socket and no timeout. Thread-safe."""

    def __init__(self, transport: Transport, runs: MutableMapping[object, Any]) -> None:
        self._transport = transport
        self._segments = transport.segments
        self._streams = transport.streams
        self._runs = runs
        self._kinds: dict[object, _Kind] = {}

    def learn_gemm(self, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        """From a call that has succeeded the long way."""
        x, weight = arguments
        plain = {name: value for name, value in options.items() if name != "mask"}
        mask = options.get("mask")
        bits = mask.bits if type(mask) is Mask else mask
        if bits is not None and not (_is_small_array(bits) and bits.dtype == np.uint8):
            return

        def make_request() -> service_pb2.StreamGemmRequest:
            request = calls.gemm(x, weight, bias=None, **options).request
            request.x.ClearField("data")
            if mask is not None:
                request.mask.ClearField("data")
            return service_pb2.StreamGemmRequest(gemm=request)

        if _is_plain(x, [weight], plain):
            self._learn(_key_of(x, weight, options), make_request, result)

    def learn_moe(self, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        """From a call that has succeeded the long way."""
        x, up, down, ids, weights = arguments

        def make_request() -> service_pb2.StreamGemmRequest:
            request = calls.moe(calls.moe_options(**options), *arguments).request
            for tensor in request.x, request.expert_ids, request.expert_weights:
                tensor.ClearField("data")
            return service_pb2.StreamGemmRequest(moe=request)

        fit_inside = all(_is_small_array(a) and a.nbytes < LARGE_BYTES for a in (ids, weights))
        if fit_inside and _is_plain(x, [up, down], options):
            self._learn(_key_of_moe(arguments, options), make_request, result)

    def _learn(
        self, key: object, make_request: Callable[[], service_pb2.StreamGemmRequest], result: Any
    ) -> None:
        arrays = result if isinstance(result, tuple) else (result,)
        size = sum(array.nbytes for array in arrays)
        forms = [(array.shape, array.dtype) for array in arrays]
        if size > _MOST_RESULT_BYTES or ((known := self._kinds.get(key)) and known.forms == forms):
            return
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        room = size + 256 * (len(arrays) - 1) if size >= LARGE_BYTES else 0
        self._kinds[key] = _Kind(make_request().SerializeToString(), room, forms)

    def moe(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Returns None if the call must take the long way."""
        x, _, _, ids, weights = arguments
        if not type(x) is type(ids) is type(weights) is np.ndarray:
            return None
        if (found := self._find(_key_of_moe(arguments, options))) is None:
            return None
        kind, pool = found
        if (source := _holding(x, pool)) is None:
            return None
        try:
            routes = service_pb2.StreamGemmRequest()
            routes.moe.expert_ids.data = ids.tobytes()
            routes.moe.expert_weights.data = weights.tobytes()
            request = kind.request + source.as_moe_x + routes.SerializeToString()
            return self._exchange(request, kind, pool)
        finally:
            pool.give_back(source)

    def gemm(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Returns None if the call must take the long way."""
        x, weight = arguments
        if type(x) is not np.ndarray or (found := self._find(_key_of(x, weight, options))) is None:
            return None
        kind, pool = found
        request, mask = kind.request, options.get("mask")
        if type(mask) is Mask:
            masks = self._transport.masks
            if kept := masks.find_segment(mask, pool) or masks.keep_in_segment(mask, pool, Scope()):
                request += kept.segment.as_mask
            mask = None if kept else mask.bits
        source = _holding(x, pool)
        bits = None if mask is None else _holding(mask, pool)
        try:
            if source is None or (bits is None and mask is not None):
                return None
            request += source.as_x
            return self._exchange(request + bits.as_mask if bits else request, kind, pool)
        finally:  # The daemon only reads these, so it may do that late.
            if source:
                pool.give_back(source)
            if bits:
                pool.give_back(bits)

    def _find(self, key: object) -> tuple[_Kind, Pool] | None:
        try:
            kind = self._kinds.get(key)
        except TypeError:  # An array among the arguments has no hash.
            return None
        if kind is None or (pool := self._segments.ready()) is None or trace_context():
            return None
        return kind, pool

    def _exchange(self, request: bytes, kind: _Kind, pool: Pool) -> Any:
        room = None
        if size := kind.room:
            room = pool.take(size, max(4 * size, 4 << 20)) or pool.issue(size, Scope())
            if room is None:
                return None
            request += room.as_offer
        now, reply = time.monotonic(), None
        try:
            reply = self._streams.exchange_at_once(request)
        finally:
            if reply is None and room:
                pool.release([room])
        if reply is None:
            return None
        if not reply.HasField("gemm"):
            if room:
                pool.give_back(room)
            code, message = status_code(reply.failure.code), reply.failure.message
            if code in REFUSALS and "max-buffer-bytes" not in message:
                raise Error(code, message)
            return None
        pool.last_use = now
        gemm = reply.gemm
        if (results := _read(gemm, kind, pool, room)) is None:
            # A name has a holder of another shape now, and the results may be anywhere.
            self._kinds.clear()
            pool.close()
            for tensor in itertools.filterfalse(is_shared, buffered_tensors(gemm)):
                self._transport.discard_buffer(tensor.buffer.id)
            return None
        self._runs[threading.current_thread()] = gemm.run
        return results[0] if len(results) == 1 else tuple(results)


def _is_small_array(value: Array) -> bool:
    if type(value) is not np.ndarray or not 0 < value.nbytes <= _MOST_X_BYTES:
        return False
    return data_type_of(value) is not None and value.dtype.isnative


def _is_plain(x: Array, weights: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether calls with an equal key mean the same."""
    return (
        _is_small_array(x)
        and all(type(w) is Weight or (type(w) is str and not may_be_id(w)) for w in weights)
        and options.keys() <= _PLAIN_OPTIONS
        and all(isinstance(value, _PLAIN_VALUES) for value in options.values())
    )


def _holding(array: Array, pool: Pool) -> Segment | None:
    if segment := pool.take(array.nbytes) or pool.issue(array.nbytes, Scope()):
        np.ndarray(array.shape, array.dtype, segment.memory)[...] = array
    return segment


def _read(
    reply: service_pb2.GemmResponse, kind: _Kind, pool: Pool, room: Segment | None
) -> list[Array] | None:
    """None unless the results are as expected. It gives `room` back, or to the results."""
    results = []
    memory: Any = room and room.memory
    if is_held := room is not None and kind.room >= LEAST_VIEW_BYTES and pool.may_hold(room):
        memory = pool.hold(room)
    for tensor, (shape, dtype) in zip((reply.y, reply.indices), kind.forms, strict=False):
        if tensor.shape[-1] != shape[-1]:
            return None
        if room is None and not tensor.HasField("buffer"):
            results.append(np.ndarray(shape, dtype, tensor.data).copy())
        elif room is not None and (place := tensor.buffer).id == room.id:
            array: Array = np.ndarray(shape, dtype, memory, place.offset)
            results.append(array if is_held else array.copy())
        else:
            return None
    if room and not is_held:
        pool.give_back(room)
    return results


def _key_of(x: Array, weight: Any, options: dict[str, Any]) -> object:
    kind, mask = type(weight), options.get("mask")
    if type(mask) is np.ndarray:
        options = options | {"mask": (np.ndarray, mask.dtype, mask.shape)}
    elif type(mask) is Mask:
        options = options | {"mask": (Mask, mask.rows, mask.bits.shape)}
    return (weight.id if kind is Weight else weight, kind, x.dtype, x.shape, *options.items())


def _key_of_moe(arguments: Sequence[Any], options: dict[str, Any]) -> object:
    x, up, down, ids, weights = arguments
    return _key_of(x, up, options), _key_of(ids, down, {}), weights.dtype, weights.shape
