"""A weight from chunks of rows or experts: each is quantized into buffers, and those are joined."""

import time
from typing import Any

from google.protobuf.message import Message

from quantd._calls import Call
from quantd._errors import invalid
from quantd._messages import read_weight
from quantd._operation import Operation
from quantd._values import Weight
from quantd.v1 import tensor_pb2


class RowStack:
    """Gives `create`, a CreateWeight call, its blocks in one attempt.

    Attributes:
        notes: Those of the last chunk. All chunks have the same.
    """

    def __init__(self, operation: Operation, create: Call[Weight], lease_seconds: float) -> None:
        self.notes: list[str] = []
        self._operation = operation
        self._create = create
        self._lease_seconds = lease_seconds
        self._renewed = time.monotonic()
        create.request.ClearField("blocks")

    async def add(self, chunk: Call[Any]) -> None:
        """`chunk` is a Quantize call."""
        chunk.request.delivery = tensor_pb2.DELIVERY_BUFFER
        reply, blocks = await self._operation.send(chunk), self._create.request.blocks
        blocks.extend(result.quantized for result in reply.results)
        self.notes = list(reply.notes)
        has_experts = len(blocks[0].shape) > 2  # Each of those keeps its own.
        if not has_experts and blocks[-1].tensor_scale != blocks[0].tensor_scale:
            raise invalid("tensor_scale is not given, so each chunk got its own; give one for all")
        if time.monotonic() - self._renewed > self._lease_seconds / 3:
            self._renewed = time.monotonic()
            await self._operation.renew_results()

    async def finish(self) -> tuple[Message, Weight]:
        reply = await self._operation.send(self._create)
        return reply, read_weight(reply.weight)
