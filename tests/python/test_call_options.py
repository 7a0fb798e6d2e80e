"""The `timeout` and the `request_id` of a single call, on each way to the daemon."""

import asyncio
import contextlib
import inspect
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
from checks import eventually, fails, refused
from daemons import Daemon, Puppet
from quantd._api import Api

W = np.ones((8, 128), np.float16)
METHODS = [name for name, _ in inspect.getmembers(Api, inspect.iscoroutinefunction)]
METHODS = [name for name in METHODS if not name.startswith("_") and name != "empty"]


@contextlib.contextmanager
def frozen(daemon):
    """The daemon cannot end a call, so the client must."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def ends_in_time():
    start = time.monotonic()
    with fails("DEADLINE_EXCEEDED"):
        yield
    assert time.monotonic() - start < 4


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("o")
    flags = ["--log-level", "debug", "--log-format", "json", "--local-socket", folder / "local"]
    with Daemon("--devices", "cpu", *flags, log=folder / "log") as daemon:
        daemon.link = folder / "local"
        yield daemon


@pytest.fixture(params=["stream", "local"])
def caller(request, logged):
    link = logged.link if request.param == "local" else None
    with quantd.connect(logged.address, local_socket=link, timeout=600) as client:
        yield client


def arguments_of(method, client):
    q = client.quantize(W, "w4a16")
    weight_id = client.put(q).id
    if method == "moe":
        up, down = (client.put(client.quantize(np.ones((1, n, 1)), "w16a16")) for n in (2, 1))
        return [1], up, down, [0], [1]
    return {
        "quantize": (W, "w4a16"),
        "pack": (weight_id, "gptq"),
        "unpack": (client.pack(q, "gptq"), "gptq"),
        "gemm": (W, [weight_id, weight_id]),
        "chain": (W, [weight_id]),
        "put": ([weight_id, q],),
        "quantize_and_put": (W, "w4a16"),
        "put_rows": ([W, W], "w4a16"),
        "attach": (weight_id, "cpu"),
        "list_weights": (),
        "info": (),
    }.get(method, (weight_id,))


@pytest.mark.parametrize("method", METHODS)
def test_every_rpc_of_a_call_has_its_request_id_and_its_timeout(logged, caller, method):
    call, arguments = getattr(caller, method), arguments_of(method, caller)
    before = len(logged.events("call"))
    call(*arguments, request_id=f"my {method}", timeout=60)
    lines = [line for line in logged.events("call")[before:] if line["rpc"] != "LocalSegment"]
    assert {line["request_id"] for line in lines} == {f"my {method}"}
    with frozen(logged), ends_in_time():
        call(*arguments, timeout=0.02)
    caller.info()
    eventually(lambda: logged.metric("quantd_open_streams") <= (2 if caller.local_socket else 1))


def test_an_id_is_for_one_call_and_does_not_make_two_creates_one(caller):
    q = caller.quantize(W, "w4a16")
    first, second = (caller.put(q, request_id="same") for _ in range(2))
    assert first.id != second.id
    for request_id in ("a", "b"):
        caller.gemm(W, first, request_id=request_id)
        assert caller.last_run.request_id == request_id
    caller.gemm(W, first)
    assert not caller.last_run.request_id.startswith("b/")
    assert len(caller.last_run.request_id) > 1


def test_a_short_timeout_ends_its_call_beside_a_longer_one_that_waits(logged, caller):
    weight, _ = caller.quantize_and_put(W, "w4a16")
    expected = caller.gemm(W, weight)
    with ThreadPoolExecutor(1) as pool:
        with frozen(logged):
            patient = pool.submit(caller.gemm, W, weight)
            for _ in range(2):
                with ends_in_time():
                    caller.gemm(W, weight, timeout=0.1)
            assert not patient.done()
        assert (patient.result() == expected).all()
    with frozen(logged), ends_in_time():
        caller.gemm(W, weight, timeout=0.1)
    with frozen(logged), ends_in_time():
        caller.quantize(np.ones((2048, 1024), np.float16), "w4a16", timeout=0.1)


def test_a_call_may_take_longer_than_the_clients_timeout(tmp_path):
    with Puppet(tmp_path) as daemon, quantd.connect(daemon.address, timeout=0.05) as client:
        weight, _ = client.quantize_and_put(W, "w16a16", timeout=60)
        with ThreadPoolExecutor(1) as pool:
            with daemon.held():
                patient = pool.submit(client.gemm, W, weight, timeout=60)
                eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
                with ends_in_time():
                    client.gemm(W, weight)
            assert (patient.result() == 128).all()


def test_a_client_without_timeouts_has_no_thread_for_them_and_a_closed_one_keeps_none(logged):
    def watchdogs():
        return {each for each in threading.enumerate() if each.name == "quantd-watchdog"}

    before = watchdogs()
    with quantd.connect(logged.address) as client:
        weight, _ = client.quantize_and_put(W, "w4a16")
        client.gemm(W, weight)
        assert not watchdogs() - before
        client.gemm(W, weight, timeout=600)
        assert watchdogs() - before
    eventually(lambda: not watchdogs() - before)


@pytest.mark.parametrize("is_local", [False, True])
def test_tasks_have_their_own(logged, is_local):
    async def main():
        client = quantd.aio.connect(logged.address, local_socket=logged.link if is_local else None)
        with frozen(logged), fails("UNAVAILABLE", "no daemon answered"):
            await client.info(timeout=0.1)
        weight, _ = await client.quantize_and_put(W, "w4a16")

        async def multiply(request_id):
            await client.gemm(W, weight, request_id=request_id)
            return client.last_run.request_id

        assert await asyncio.gather(*map(multiply, "abc")) == list("abc")
        with frozen(logged), ends_in_time():
            await client.gemm(W, weight, timeout=0.1)
        await client.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("timeout", value) for value in (0, -1, float("nan"), "1")]
    + [("request_id", value) for value in ("", "é", "a\n", " a", "a" * 129, 7)],
    ids=lambda value: ascii(value)[:12],
)
def test_a_bad_value_is_refused_by_name(client, keyword, value):
    with refused(keyword):
        client.info(**{keyword: value})
