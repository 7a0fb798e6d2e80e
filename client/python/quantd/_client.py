"""The blocking client."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from quantd._api import Api, QuantizeOptions
from quantd._arrays import Array
from quantd._connection import Options, address_or_default
from quantd._credentials import File
from quantd._owned_weights import OwnedWeights
from quantd._repeats import Repeats
from quantd._values import Quantized, Run
from quantd._waiters import BlockingWaiter, run_blocking

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="Client")


def _blocking(
    method: Callable[Concatenate[Api, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(method(self._api, *args, **keywords))

    return call


def _or_repeated(
    method: Callable[Concatenate["Client", P], T],
    count: int,
    repeat: Callable[[Repeats, Sequence[Any], dict[str, Any]], Any],
    learn: Callable[[Repeats, Sequence[Any], dict[str, Any], Any], None],
) -> Callable[Concatenate["Client", P], T]:
    """Takes the short way where it is open, if a call has `count` positional arguments."""

    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **keywords: P.kwargs) -> T:
        if (repeats := self._repeats) is None or len(args) != count:
            return method(self, *args, **keywords)
        result: T | None = repeat(repeats, args, keywords)
        if result is None:
            result = method(self, *args, **keywords)
            learn(repeats, args, keywords, result)
        return result

    return call


class Client:
    """A connection to a daemon, made by `connect` or `local`. Threads may share one.

    Arrays are NumPy's or torch's, with any strides, and a result is of the same kind as the call's
    first array. Every failure raises `Error`. Every call also takes `timeout`, the most seconds for
    it in place of the client's, and `request_id`, by which the daemon's log and `last_run` know it.

    Attributes:
        address: With `local_socket`, what another process gives to `connect`.
    """

    def __init__(
        self,
        address: str,
        timeout: float | None = None,
        connect_timeout: float = 5,
        *,
        _options: Options | None = None,
    ) -> None:
        self.address = address
        self._options = _options or Options(timeout=timeout, connect_timeout=connect_timeout)
        self.local_socket = self._options.local_socket
        self._api = Api(address, self._options, BlockingWaiter())
        self._owned_weights = OwnedWeights(address, self._options)
        has_short_way = self.local_socket is not None and self._options.timeout is None
        self._repeats = Repeats(self._api._transport, self._api._runs) if has_short_way else None
        run_blocking(self._api._transport.open())

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deletes the weights of `quantd.torch`, cancels the calls in flight and disconnects."""
        try:
            self._owned_weights.end_all()
        finally:
            self._api._transport.close()

    @property
    def last_run(self) -> Run | None:
        """The device, kernel, weights and times of this thread's last computing call."""
        return self._api.last_run

    if TYPE_CHECKING:  # Overloads do not pass through a decorator.

        @overload
        def quantize(
            self,
            w: list[Array] | tuple[Array, ...],
            scheme: str,
            *,
            timeout: float | None = None,
            request_id: str | None = None,
            **options: Unpack[QuantizeOptions],
        ) -> list[Quantized]: ...
        @overload
        def quantize(
            self,
            w: Array,
            scheme: str,
            *,
            timeout: float | None = None,
            request_id: str | None = None,
            **options: Unpack[QuantizeOptions],
        ) -> Quantized: ...
        def quantize(self, w: Array, scheme: str, **options: Any) -> Any: ...

    else:
        quantize = _blocking(Api.quantize)

    pack = _blocking(Api.pack)
    unpack = _blocking(Api.unpack)
    dequantize = _blocking(Api.dequantize)
    gemm = _or_repeated(_blocking(Api.gemm), 2, Repeats.gemm, Repeats.learn_gemm)
    chain = _blocking(Api.chain)
    moe = _or_repeated(_blocking(Api.moe), 5, Repeats.moe, Repeats.learn_moe)
    empty = _blocking(Api.empty)
    put = _blocking(Api.put)
    quantize_and_put = _blocking(Api.quantize_and_put)
    put_rows = _blocking(Api.put_rows)
    get = _blocking(Api.get)
    fetch = _blocking(Api.fetch)
    attach = _blocking(Api.attach)
    delete = _blocking(Api.delete)
    list_weights = _blocking(Api.list_weights)
    info = _blocking(Api.info)


def connect(
    address: str | None = None,
    *,
    timeout: float | None = None,
    connect_timeout: float = 5,
    retries: int = 8,
    token: str | None = None,
    token_file: File | None = None,
    tls: bool = False,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_server_name: str | None = None,
    local_socket: File | None = None,
) -> Client:
    """Connects to a running daemon.

    Args:
        address: "HOST:PORT" or "unix:PATH"; by default $QUANTD_SERVER, or else 127.0.0.1:50051.
        timeout: The most seconds that one call may take, transfers and retries included, unless
            it has a `timeout` of its own.
        connect_timeout: How many seconds to wait for the daemon's first answer.
        retries: How often a call starts again when its daemon is unavailable or has lost its
            buffers. The pauses double from 25 ms to 1 s.
        token: A bearer token.
        token_file: A file that holds one, and is read again as it changes.
        tls: Whether to use TLS. Each of the next four turns it on too.
        tls_ca: A PEM file of the authorities to trust; by default gRPC's own list.
        tls_cert: A PEM file of this client's certificate, for mutual TLS.
        tls_key: A PEM file of its key.
        tls_server_name: What the daemon's certificate names, if not the address's host.
        local_socket: The daemon's --local-socket. On x86 Linux, `gemm`, `chain` and `moe` on
            weights and all large tensors then pass through shared memory, and `attach` can map.
            That of another daemon than the one at `address` is refused.
    """
    options = Options(
        timeout=timeout,
        connect_timeout=connect_timeout,
        retries=retries,
        token=token,
        token_file=token_file,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
        local_socket=local_socket,
    )
    return Client(address_or_default(address), _options=options)
