"""The stub of quantd.v1.QuantService."""

from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from quantd.v1 import service_pb2


class QuantServiceStub:
    """Has one callable for each RPC. Takes a channel of `grpc` or of `grpc.aio`."""

    def __init__(self, channel: grpc.Channel) -> None:
        service = service_pb2.DESCRIPTOR.services_by_name["QuantService"]
        for method in service.methods:
            sides = (method.client_streaming, method.server_streaming)
            kind = "_".join("stream" if streams else "unary" for streams in sides)
            rpc = getattr(channel, kind)(
                f"/{service.full_name}/{method.name}",
                request_serializer=GetMessageClass(method.input_type).SerializeToString,
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            setattr(self, method.name, rpc)

    if TYPE_CHECKING:

        def __getattr__(self, rpc: str) -> Any: ...
