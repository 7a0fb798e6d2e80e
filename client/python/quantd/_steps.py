"""What the calls of `Api` are made of: looking weights up, sending, and noting the reply."""

import dataclasses
import functools
import math
import weakref
from collections.abc import (
    Awaitable,
    Callable,
    Sequence,
)
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from quantd import _calls as calls
from quantd._attached import Attached
from quantd._connection import Options
from quantd._errors import Error, warn
from quantd._ids import Ids
from quantd._library import CPU, LibraryWeight
from quantd._messages import read_record
from quantd._operation import Operation
from quantd._scope import Scope
from quantd._transport import Transport
from quantd._values import (
    Layer,
    Quantized,
    Run,
    Weight,
)
from quantd._waiters import Waiter
from quantd.v1.service_pb2 import CreateWeightResponse, QuantizeResponse, RunInfo

T = TypeVar("T")


class Steps:
    """The state of one client. Thread-safe."""

    def __init__(self, address: str, options: Options, waiter: Waiter) -> None:
        self.address = address
        self._transport = Transport(address, options, waiter)
        self._waiter = waiter
        self._ids = Ids()
        self._runs: weakref.WeakKeyDictionary[object, Run | RunInfo] = weakref.WeakKeyDictionary()

    async def _map(self, weight: Weight, device: int, scope: Scope | None = None) -> Attached:
        scope = scope or await self._transport.begin(None, None)
        connection = self._transport.usable_connection()
        socket = connection.options.local_socket
        timeout = None if scope.deadline is None else scope.bound(math.inf)
        if socket is None or device == CPU:
            message = "mapping a weight takes a GPU, and the daemon's local_socket"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        handle = await self._waiter.offload(
            lambda: LibraryWeight.map(socket, connection.token.get(), weight.id, device, timeout)
        )
        return Attached(handle, weight, device, shared=True)

    async def _get(self, scope: Scope, weight: Weight | str) -> Weight:
        return await self._send(scope, calls.get(weight))

    async def _find(self, scope: Scope, key: Weight | str) -> Weight:
        return await self._get(scope, await self._resolve(scope, key))

    async def _fetch(self, scope: Scope, weight: Weight | str) -> Quantized:
        return await self._send(scope, calls.fetch(await self._resolve(scope, weight)))

    async def _resolve(self, scope: Scope, weight: T) -> T | Weight | str:
        return await self._ids.resolve(weight, functools.partial(self._get, scope))

    async def _resolve_layer(self, scope: Scope, layer: Layer | Weight | str) -> Layer:
        layer = layer if isinstance(layer, Layer) else Layer(layer)
        weights = [await self._resolve(scope, weight) for weight in calls.weights_of(layer)]
        return dataclasses.replace(layer, weights=weights)

    async def _with_holders(
        self,
        scope: Scope,
        weights: Sequence[Weight | str],
        use: Callable[[list[Weight]], Awaitable[T]],
    ) -> T:
        """Looks names up for `use`, and again if one has changed hands before it was used."""

        async def look_up() -> list[Weight]:
            return [
                await self._find(scope, each) if isinstance(each, str) else each for each in weights
            ]

        holders = await look_up()
        while True:
            try:
                return await use(holders)
            except Error as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise
                tried, holders = holders, await look_up()
                if all(old.id == new.id for old, new in zip(tried, holders, strict=True)):
                    raise

    async def _fetch_block(
        self, scope: Scope, block: Weight | str, options: calls.WeightOptions
    ) -> Quantized:
        try:
            return await self._fetch(scope, block)
        except Error as error:
            key = block.id if isinstance(block, Weight) else block
            if error.code != grpc.StatusCode.NOT_FOUND or key != options.replaced_id:
                raise
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"replaces is {key!r}, which no longer has the name {options.name!r}; get the name "
            "again, and make the change to what it holds",
        )

    async def _delete(self, scope: Scope, weight: Weight | str) -> None:
        call = calls.delete(weight)

        async def attempt(operation: Operation) -> None:
            try:
                await operation.send(call)
            except grpc.RpcError as failure:
                # The attempt whose reply was lost may have done it.
                if not operation.is_repeat or failure.code() != grpc.StatusCode.NOT_FOUND:
                    raise

        # A name may have a new holder by the time of a retry.
        await self._transport.run(
            call.route(), attempt, scope, repeatable=bool(call.request.weight.id)
        )

    async def _send(self, scope: Scope, call: calls.Call[T]) -> T:
        return self._finish(
            *await self._transport.run(call.route(), lambda step: step.run(call), scope)
        )

    def _finish(self, reply: Message, value: T) -> T:
        if isinstance(reply, CreateWeightResponse | QuantizeResponse):
            self._ids.forget(reply.weight.name)
        if run := getattr(reply, "run", None):
            self._runs[self._waiter.caller()] = read_record(Run, run)
        for note in getattr(reply, "notes", ()):
            warn(note)
        return value
