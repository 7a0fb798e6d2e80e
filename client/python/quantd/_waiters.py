"""The two ways to wait: by blocking the thread, and by yielding to asyncio's loop.

The client's logic is written once, as coroutines that await nothing but a `Waiter`. The blocking
one never suspends, so `run_blocking` takes such a coroutine to its end in one step, with no loop.

Both use gRPC's plain channels, since those of `grpc.aio` would tie a client to one loop.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import grpc

T = TypeVar("T")


class Future(Protocol):
    """What the futures of gRPC and of `concurrent.futures` have in common."""

    def result(self) -> Any: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class Waiter(Protocol):
    """Thread-safe."""

    blocks: bool

    def caller(self) -> object:
        """Returns the thread or the task that is running."""

    async def sleep(self, seconds: float) -> None: ...

    async def let_others_run(self) -> None: ...

    async def result(self, future: Future) -> Any:
        """Leaves `future` running if the wait is cancelled."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Runs a function that blocks. Leaves it running if the wait is cancelled."""

    async def together(self, works: list[Coroutine[Any, Any, None]]) -> None:
        """Runs them side by side, to their ends, and raises the first one's failure."""

    async def receive_byte(self, link: socket.socket) -> bytes:
        """`link` must block if this waiter does, and only then."""

    async def call(
        self, rpc: Any, request: object, give_up: Callable[[grpc.Future], None], **options: Any
    ) -> Any:
        """Makes a unary call. If the wait is cancelled, `give_up` gets the call in flight."""

    def send_off(self, rpc: Any, request: object, **options: Any) -> None:
        """Makes a unary call whose outcome is of no interest."""


class BlockingWaiter:
    blocks = True

    def caller(self) -> object:
        return threading.current_thread()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def let_others_run(self) -> None:
        pass

    async def result(self, future: Future) -> Any:
        return future.result()

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def together(self, works: list[Coroutine[Any, Any, None]]) -> None:
        others = [start_thread(functools.partial(run_blocking, work)) for work in works[1:]]
        try:
            await works[0]
        finally:
            concurrent.futures.wait(others)
        for other in others:
            other.result()

    async def receive_byte(self, link: socket.socket) -> bytes:
        return link.recv(1)

    async def call(
        self, rpc: Any, request: object, give_up: Callable[[grpc.Future], None], **options: Any
    ) -> Any:
        return rpc(request, **options)

    def send_off(self, rpc: Any, request: object, **options: Any) -> None:
        with contextlib.suppress(grpc.RpcError):
            rpc(request, **options)


class AsyncioWaiter:
    """Serves whichever loop is running."""

    blocks = False

    def __init__(self) -> None:
        self._unawaited: set[grpc.Future] = set()

    def caller(self) -> object:
        with contextlib.suppress(RuntimeError):
            if task := asyncio.current_task():
                return task
        return threading.current_thread()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def let_others_run(self) -> None:
        await asyncio.sleep(0)

    async def result(self, future: Future) -> Any:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        await done.wait()
        return future.result()

    async def offload(self, work: Callable[[], T]) -> T:
        # Not on the loop's executor, where it would queue behind the program's own work.
        value: T = await self.result(start_thread(work))
        return value

    async def together(self, works: list[Coroutine[Any, Any, None]]) -> None:
        for outcome in await asyncio.gather(*works, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def receive_byte(self, link: socket.socket) -> bytes:
        return await asyncio.get_running_loop().sock_recv(link, 1)

    async def call(
        self, rpc: Any, request: object, give_up: Callable[[grpc.Future], None], **options: Any
    ) -> Any:
        future = rpc.future(request, **options)
        try:
            return await self.result(future)
        except asyncio.CancelledError:
            give_up(future)
            self._keep(future)
            raise

    def send_off(self, rpc: Any, request: object, **options: Any) -> None:
        self._keep(rpc.future(request, **options))

    async def drain(self, seconds: float) -> None:
        """Waits at most so long for the calls that were given up or sent off."""
        deadline = time.monotonic() + seconds
        while self._unawaited and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def _keep(self, future: grpc.Future) -> None:
        self._unawaited.add(future)
        future.add_done_callback(self._unawaited.discard)


def run_blocking(steps: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits only a `BlockingWaiter`."""
    try:
        steps.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise AssertionError("a blocking call suspended")


def start_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, name="quantd", daemon=True).start()
    return future
