"""Carries calls over a blocking gRPC channel."""

import contextlib
import time
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from quantd._calls import Call
from quantd._errors import Error, from_rpc
from quantd._payload import Results, buffered_tensors
from quantd.v1 import service_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub

T = TypeVar("T")

_CHANNEL_OPTIONS = [
    # Notice a daemon that vanished in the middle of a call, and one that has come back.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Otherwise clients of one address share a connection, and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
_ATTEMPTS = 3
_CLEAN_UP_SECONDS = 5


class Transport:
    """One connection. Thread-safe."""

    def __init__(self, address: str, timeout: float | None) -> None:
        self._address = address
        self._timeout = timeout
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = QuantServiceStub(self._channel)
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def wait_until_served(self, seconds: float) -> None:
        request = service_pb2.GetServerInfoRequest()
        try:
            self._stub.GetServerInfo(request, timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as failure:
            if failure.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise from_rpc(failure, self._address) from None
            raise Error(
                grpc.StatusCode.UNAVAILABLE,
                f"no daemon answered at {self._address} within {seconds:g} s; start quantd there, "
                "or use quantd.local()",
            ) from None

    def send(self, call: Call[T]) -> tuple[Message, T]:
        """Returns the reply and its decoded value. Starts again if the daemon lost a buffer."""
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        attempts_left = _ATTEMPTS
        while True:
            try:
                return self._attempt(call, deadline)
            except grpc.RpcError as failure:
                attempts_left -= 1
                if failure.code() != grpc.StatusCode.ABORTED or not attempts_left:
                    raise from_rpc(failure, self._address) from None
            except ValueError:
                if not self._closed:
                    raise
                raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed") from None

    def _attempt(self, call: Call[T], deadline: float | None) -> tuple[Message, T]:
        metadata = call.new_metadata()

        def invoke(rpc: str, request: object) -> Any:
            timeout = None if deadline is None else deadline - time.monotonic()
            return getattr(self._stub, rpc)(request, metadata=metadata, timeout=timeout)

        def delete_buffer(buffer_id: str) -> None:
            # Should this fail too, the buffer goes when its lease runs out.
            with contextlib.suppress(grpc.RpcError):
                request = service_pb2.DeleteBufferRequest(id=buffer_id)
                self._stub.DeleteBuffer(request, metadata=metadata, timeout=_CLEAN_UP_SECONDS)

        with contextlib.ExitStack() as inputs, contextlib.ExitStack() as outputs:
            if size := call.upload.size_bytes:
                buffer = invoke("CreateBuffer", service_pb2.CreateBufferRequest(size_bytes=size))
                inputs.callback(delete_buffer, buffer.id)
                call.upload.bind(buffer.id)
                invoke("WriteBuffer", call.upload.chunks())
            reply = invoke(call.rpc, call.request)
            tensors = list(buffered_tensors(reply))
            for buffer_id in {tensor.buffer.id for tensor in tensors}:
                outputs.callback(delete_buffer, buffer_id)
            inputs.close()

            results = Results(tensors)
            for download in results.downloads:
                stream = invoke("ReadBuffer", download.request)
                outputs.callback(stream.cancel)
                for chunk in stream:
                    download.take(chunk)
        return reply, call.decode(reply, results)
