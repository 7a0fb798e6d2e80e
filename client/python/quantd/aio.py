"""The client for asyncio. Its calls are those of `quantd.Client`, to be awaited.

>>> async with quantd.aio.connect("127.0.0.1:50051") as client:
...     ys = await asyncio.gather(*(client.gemm(x, "up") for x in xs))
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any, ParamSpec, TypeVar

from quantd import _client, _local
from quantd._api import Api
from quantd._connection import Options, address_or_default
from quantd._operation import CLEAN_UP_SECONDS
from quantd._waiters import AsyncioWaiter

__all__ = ["Client", "LocalClient", "connect", "local"]

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="Client")


class Client(Api):
    """A connection to a daemon, made by `connect` or `local`. Tasks may share one, on any loops and
    threads.

    Cancelling a call cancels it in the daemon, and its buffers are deleted in the background.
    """

    _waiter: AsyncioWaiter

    def __init__(self, address: str, *, _options: Options | None = None) -> None:
        super().__init__(address, _options or Options(), AsyncioWaiter())

    def __await__(self: C) -> Generator[Any, None, C]:
        return self.__aenter__().__await__()

    async def __aenter__(self: C) -> C:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Lets cancelled calls finish cleaning up, cancels those in flight and disconnects."""
        try:
            self._transport.delete_masks()
            await self._waiter.drain(CLEAN_UP_SECONDS)
        finally:
            self._transport.close()


def _with_parameters_of(model: Callable[P, Any]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    def decorate(function: Any) -> Any:
        result = inspect.signature(function).return_annotation
        function.__signature__ = inspect.signature(model).replace(return_annotation=result)
        return function

    return decorate


@_with_parameters_of(_client.connect)
def connect(address: str | None = None, **options: Any) -> Client:
    """Returns a client of a running daemon. `quantd.connect` documents the arguments.

    Awaiting or entering the client waits for the daemon's first answer; else its first call does.
    """
    return Client(address_or_default(address), _options=Options(**options))


class LocalClient(Client):
    """A client with a daemon of its own, made by `local`.

    Attributes:
        metrics_address: The "HOST:PORT" that serves /metrics, or None.
    """

    def __init__(self, owner: _local.LocalClient) -> None:
        super().__init__(owner.address, _options=owner._options)
        self.metrics_address = owner.metrics_address


@contextlib.asynccontextmanager
async def local(
    devices: str | Sequence[int] | None = None,
    *,
    metrics: bool = False,
    timeout: float | None = None,
) -> AsyncIterator[LocalClient]:
    """Runs a private daemon for the length of an `async with` block, as `quantd.local` does."""
    waiter = AsyncioWaiter()
    start = functools.partial(_local.local, devices, metrics=metrics, timeout=timeout)
    owner = await waiter.offload(start)  # If this is cancelled, the daemon ends with its `owner`.
    try:
        async with LocalClient(owner) as client:
            yield client
    finally:
        await waiter.offload(owner.close)
