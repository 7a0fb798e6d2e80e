"""A weight from chunks of rows: each is quantized into buffers, and the buffers are stacked."""

import time
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from quantd._calls import Call
from quantd._errors import invalid
from quantd._messages import read_weight
from quantd._operation import Operation
from quantd._values import Weight
from quantd.v1 import tensor_pb2


def put_rows(
    operation: Operation,
    chunks: Iterable[Call[Any]],
    create: Call[Weight],
    lease_seconds: float,
    notes: list[str],
) -> tuple[Message, Weight]:
    """`chunks` are Quantize calls, and `create` gets their results as its blocks.

    `notes` gets their notes, which are alike.
    """
    request: Any = create.request
    request.ClearField("blocks")
    renewed = time.monotonic()
    for chunk in chunks:
        chunk.request.MergeFrom(type(chunk.request)(delivery=tensor_pb2.DELIVERY_BUFFER))
        quantized: Any = operation.send(chunk)
        request.blocks.extend(result.quantized for result in quantized.results)
        notes[:] = quantized.notes
        if request.blocks[-1].tensor_scale != request.blocks[0].tensor_scale:
            raise invalid("tensor_scale is not given, so each chunk got its own; give one for all")
        if time.monotonic() - renewed > lease_seconds / 3:
            renewed = time.monotonic()
            operation.renew_results()
    reply = operation.send(create)
    return reply, read_weight(reply.weight)
