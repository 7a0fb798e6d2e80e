"""The channels to one daemon, and their options."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import grpc

from quantd._credentials import File, Token, tls_credentials
from quantd._errors import bad_value, invalid
from quantd.v1.service_pb2 import ReadBufferRequest
from quantd.v1.service_pb2_grpc import QuantServiceStub

Metadata: TypeAlias = tuple[tuple[str, str], ...]

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    # Notice a daemon that vanished in the middle of a call, and one that has come back.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Otherwise channels to one address share a connection, and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # We retry whole operations, so gRPC need keep no copy of a message.
    ("grpc.enable_retries", 0),
]
# The interpreter copies each chunk, so more than this would only wait for it.
_CONNECTIONS = 4


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `connect`.

    Attributes:
        describe_end: For a private daemon: says how it ended, or None while it runs.
    """

    timeout: float | None = None
    connect_timeout: float = 5
    retries: int = 8
    token: str | None = field(default=None, repr=False)
    token_file: File | None = None
    tls: bool = False
    tls_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    tls_server_name: str | None = None
    local_socket: File | None = None
    describe_end: Callable[[], str | None] | None = None

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert or self.tls_server_name)

    def __post_init__(self) -> None:
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        check_seconds("connect_timeout", self.connect_timeout)
        if not isinstance(self.retries, int) or self.retries < 0:
            raise bad_value("retries", self.retries, "a whole number from 0")
        if self.token is not None and self.token_file is not None:
            raise invalid("token and token_file are both given; use one")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise invalid("tls_cert and tls_key go together; give both")
        if not isinstance(self.local_socket, str | os.PathLike | None):
            raise bad_value("local_socket", self.local_socket, "a path")


class Connection:
    """Thread-safe. Each of `stubs` has a socket of its own, opened on first use.

    Attributes:
        writers: WriteBuffer on each of those sockets, for serialized requests.
        readers: ReadBuffer on each, with serialized replies.
        instance_id: What the daemon at the address last gave as its own.
    """

    def __init__(self, address: str, options: Options) -> None:
        if not isinstance(address, str) or not address or not address.isprintable():
            raise bad_value("address", address, '"HOST:PORT" or "unix:PATH"')
        self.address = address
        self.options = options
        self.instance_id = ""
        self.token = Token(options.token, options.token_file)
        self._channels = [self._open_channel() for _ in range(_CONNECTIONS)]
        self.stubs = [QuantServiceStub(channel) for channel in self._channels]
        self.writers = [
            channel.stream_unary("/quantd.v1.QuantService/WriteBuffer")
            for channel in self._channels
        ]
        self.readers = [
            channel.unary_stream(
                "/quantd.v1.QuantService/ReadBuffer", ReadBufferRequest.SerializeToString
            )
            for channel in self._channels
        ]
        # Of bytes, as the local path is.
        self.stream_gemm = self._channels[0].stream_stream("/quantd.v1.QuantService/StreamGemm")

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def metadata(self, route: str) -> Metadata:
        token = self.token.get()
        return (("quantd-route", route), *([("authorization", f"Bearer {token}")] if token else []))

    def _open_channel(self) -> grpc.Channel:
        options, settings = self.options, list(_CHANNEL_OPTIONS)
        # gRPC would send even these through the proxy that http_proxy names.
        if self.address.startswith(("127.", "localhost:", "[::1]:")):
            settings.append(("grpc.enable_http_proxy", 0))
        if not options.uses_tls:
            return grpc.insecure_channel(self.address, settings)
        if options.tls_server_name:
            settings.append(("grpc.ssl_target_name_override", str(options.tls_server_name)))
        credentials = tls_credentials(options.tls_ca, options.tls_key, options.tls_cert)
        return grpc.secure_channel(self.address, credentials, settings)


def address_or_default(address: str | None) -> str:
    return (os.environ.get("QUANTD_SERVER") or _DEFAULT_ADDRESS) if address is None else address


def check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < 1e9:
        raise bad_value(name, value, "a positive number of seconds")
