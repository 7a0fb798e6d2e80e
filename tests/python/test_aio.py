"""The asyncio client. test_retries.py runs on it too."""

import asyncio
import contextlib
import functools
import inspect
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import quantd
from checks import assert_identical, assert_same_matrix, eventually, fails, refused
from daemons import Daemon, Puppet
from proxies import proxy_of
from quantd import _local_link, aio
from samples import normal

BIG = np.ones((1100, 1024), np.float32)

needs_link = pytest.mark.skipif(not _local_link.SUPPORTED, reason="needs x86 Linux")


def on_a_loop(test):
    """Runs an async test, in which no callback or background task may fail."""

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, info: failures.append(info))
            await asyncio.wait_for(test(**fixtures), 120)

        failures = []
        asyncio.run(main(), debug=True)
        assert not failures

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.fixture(scope="module")
def _puppet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with Puppet(folder, "--local-socket", folder / "local") as daemon:
        with quantd.connect(daemon.address) as client:
            client.quantize_and_put([[3]], "w16a16", "w")
        yield daemon


@pytest.fixture(params=["grpc", pytest.param("local", marks=needs_link)])
def puppet(_puppet, request):
    """Has the weight "w" of [[3]], and a `connect` by gRPC or by the local path."""
    link = _puppet.folder / "local" if request.param == "local" else None
    _puppet.connect = functools.partial(aio.connect, _puppet.address, local_socket=link)
    _puppet.rpc = "LocalGemm" if link else "Gemm"
    _puppet.queued = lambda: _puppet.metric("quantd_queue_depth")
    # An earlier test may have abandoned a call.
    eventually(lambda: _puppet.metric("quantd_running_calls") == 0)
    return _puppet


def test_both_clients_have_the_same_calls_and_arguments():
    def calls(kind):
        functions = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(each) for name, each in functions if name[0] != "_"}

    assert calls(aio.Client) == calls(quantd.Client)
    assert all(inspect.iscoroutinefunction(getattr(aio.Client, n)) for n in calls(aio.Client))
    for name in ("connect", "local"):
        ours, theirs = (inspect.signature(getattr(module, name)) for module in (aio, quantd))
        assert ours.parameters == theirs.parameters


@on_a_loop
async def test_each_call_gives_what_the_blocking_client_gives(client, rng):
    w, x = normal(rng, 128, 128), normal(rng, 3, 128)
    async with aio.connect(client.address) as other:
        q = await other.quantize(w, "w4a16")
        assert_same_matrix(q, client.quantize(w, "w4a16"))
        assert_same_matrix(await other.unpack(await other.pack(q, "gptq"), "gptq"), q)
        assert_identical(await other.dequantize(q), client.dequantize(q))
        weight = await other.put(q, name="w")
        assert await other.list_weights() == [await other.get("w")] == [weight]
        assert_same_matrix(await other.fetch("w"), q)
        for y in await other.gemm(x, ["w", weight]):
            assert_identical(y, client.gemm(x, weight))
        assert_identical(await other.chain(x, ["w", "w"]), client.chain(x, ["w", "w"]))
        assert (await other.info()).schemes == client.info().schemes
        with refused("x.shape"):
            await other.gemm(x[:, :5], weight)
        with pytest.warns(quantd.Note, match="spare") as notes:
            await other.unpack(client.pack(q, "awq") | {"spare": x}, "awq")
        assert [note.filename for note in notes] == [__file__]
        await other.delete("w")
        with fails("NOT_FOUND"):
            await other.get("w")


@on_a_loop
async def test_a_large_tensor_travels_in_parallel_parts_and_arrives_whole(daemon, rng):
    w, before = normal(rng, 3301, 4099), daemon.metric("quantd_calls_total", rpc="ReadBuffer")
    async with aio.connect(daemon.address) as client:
        assert_identical((await client.quantize(w, "w16a16")).codes, w)
    assert daemon.metric("quantd_calls_total", rpc="ReadBuffer") == before + 3


@on_a_loop
async def test_rows_may_come_from_an_asynchronous_generator(client, rng):
    async def chunks():
        for chunk in np.split(w, 4):
            await asyncio.sleep(0)
            yield chunk

    w = normal(rng, 64, 128)
    async with aio.connect(client.address) as other:
        for rows in (chunks(), np.split(w, 2)):
            weight = await other.put_rows(rows, "w4a16")
            assert_same_matrix(client.fetch(weight), client.quantize(w, "w4a16"))
    with refused("chunks"):
        client.put_rows(chunks(), "w4a16")


@on_a_loop
async def test_waiting_calls_take_no_threads_and_each_task_gets_its_own_result(puppet):
    async def call(i):
        y = await client.gemm([i], "w")
        await asyncio.sleep(0)
        return y.item(), client.last_run.request_id

    threads, before = threading.active_count(), puppet.metric("quantd_calls_total", rpc=puppet.rpc)
    async with puppet.connect() as client:
        with puppet.held():
            calls = asyncio.gather(*map(call, range(40)))
            await until(lambda: puppet.queued() == 40)
            assert threading.active_count() <= threads + 2
        values, request_ids = zip(*await calls, strict=True)
        assert client.last_run is None
    assert values == tuple(range(0, 120, 3))
    assert len(set(request_ids)) == 40
    assert puppet.metric("quantd_calls_total", rpc=puppet.rpc) == before + 40


@on_a_loop
async def test_a_task_that_calls_without_pause_lets_others_run(puppet):
    async with puppet.connect() as client:
        for i in range(50):
            turn = asyncio.create_task(asyncio.sleep(0))
            assert await client.gemm([i], "w") == 3 * i
            assert inspect.getcoroutinestate(turn.get_coro()) != inspect.CORO_CREATED


def test_one_client_serves_loops_on_several_threads(puppet):
    async def work(base):
        ys = await asyncio.gather(*(client.gemm([base + i], "w") for i in range(25)))
        return [y.item() for y in ys]

    client = puppet.connect()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda base: asyncio.run(work(base)), range(0, 200, 25)))
    asyncio.run(client.close())
    assert np.ravel(results).tolist() == list(range(0, 600, 3))


@on_a_loop
async def test_a_cancelled_call_leaves_the_daemons_queue_and_no_reply_for_the_next(puppet):
    async with puppet.connect() as client:
        with puppet.held():
            running = asyncio.create_task(client.gemm([1], "w"))
            await until(lambda: puppet.queued() == 1)
            waiting = asyncio.create_task(client.gemm([2], "w"))
            await until(lambda: puppet.queued() == 2)
            await cancel(waiting)
            await until(lambda: puppet.queued() == 1)
            await cancel(running)
        assert [await client.gemm([i], "w") for i in (5, 6)] == [15, 18]


@on_a_loop
async def test_a_deadline_ends_a_call_that_the_daemon_sits_on(puppet):
    async with puppet.connect(timeout=1) as hasty, puppet.connect() as patient:
        with puppet.held():
            with fails("DEADLINE_EXCEEDED"):
                await hasty.gemm([1], "w")
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(patient.gemm([1], "w"), 0.05)
        assert await patient.gemm([2], "w") == 6


@on_a_loop
async def test_closing_a_client_ends_its_calls_with_an_error(puppet):
    client = await puppet.connect()
    with puppet.held():
        call = asyncio.create_task(client.gemm([1], "w"))
        await until(lambda: puppet.queued() == 1)
        await client.close()
        with fails("FAILED_PRECONDITION", "closed"):
            await call
    with fails("FAILED_PRECONDITION", "closed"):
        await client.info()


@pytest.mark.parametrize(
    "rpc", ["CreateBuffer", "WriteBuffer", "Quantize", "DeleteBuffer", "ReadBuffer"]
)
@on_a_loop
async def test_a_call_cancelled_at_any_step_ends_at_once_and_leaves_no_buffer(daemon, rpc):
    with proxy_of(daemon) as proxy:
        async with aio.connect(proxy.address) as client:
            if rpc == "Quantize":
                proxy.faults[rpc] = "stall"
            proxy.held |= {rpc, "DeleteBuffer"} if rpc != "ReadBuffer" else {rpc}
            call = asyncio.create_task(client.quantize([BIG, BIG], "w16a16"))
            await until(lambda: rpc in dict(proxy.routes))
            start = time.monotonic()
            await cancel(call)
            assert time.monotonic() - start < 4  # A delete that is waited for takes 5 s.
            proxy.held.clear()


@on_a_loop
async def test_a_reply_that_has_come_when_its_call_is_cancelled_leaves_no_buffer(client, daemon):
    weight, _ = client.quantize_and_put(BIG, "w16a16")
    buffers = daemon.metric("quantd_buffers")
    async with aio.connect(daemon.address) as other:
        call = asyncio.create_task(other.dequantize(weight, "float32"))
        await asyncio.sleep(0)
        while daemon.metric("quantd_buffers") == buffers:  # The loop stands still meanwhile.
            time.sleep(0.01)
        time.sleep(0.5)
        await cancel(call)
    assert daemon.metric("quantd_buffers") == buffers


@on_a_loop
async def test_an_address_where_nothing_answers_is_an_error_that_stops_no_other_task(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        for address in (f"127.0.0.1:{silent.getsockname()[1]}", f"unix:{tmp_path}/none"):
            other = asyncio.create_task(asyncio.sleep(0.01))
            with fails("UNAVAILABLE", address, "start quantd"):
                await aio.connect(address, connect_timeout=0.3)
            assert other.done()
    with refused("timeout"):
        aio.connect(timeout=-1)


@on_a_loop
async def test_a_client_made_before_its_daemon_connects_when_it_is_used(tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/grpc"
    client = aio.connect(address, connect_timeout=1, retries=0)
    with fails("UNAVAILABLE", "start quantd"):
        await client.info()
    with Daemon("--devices", "cpu", listen=address):
        while True:  # A busy machine may take longer than the connect_timeout.
            with contextlib.suppress(quantd.Error):
                assert (await client.info()).devices[0].name == "cpu"
                break
    with fails("UNAVAILABLE", address):
        await client.info()
    await client.close()


@on_a_loop
async def test_a_private_daemon_lasts_as_long_as_its_block():
    async with aio.local("cpu", metrics=True) as client:
        folder = Path(client.address.removeprefix("unix:")).parent
        weight, _ = await client.quantize_and_put(BIG, "w16a16")
        assert (await client.gemm(BIG[:200], weight) == 1024).all()  # More than the rings hold.
        assert client.metrics_address.startswith("127.0.0.1:")
    assert not folder.exists()
    with fails("UNAVAILABLE", "abacus"):
        async with aio.local("abacus"):
            pass
