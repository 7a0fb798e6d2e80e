"""The clients behind a proxy that fails them."""

import asyncio
import subprocess

import numpy as np
import pytest

import quantd
from checks import fails
from daemons import Daemon
from proxies import proxy_of

BIG = np.ones((1100, 1024), np.float32)

blocking_only = pytest.mark.parametrize("proxy", ["blocking"], indirect=True)


class Awaited:
    """An asyncio client that looks like a blocking one. Each call has a loop of its own."""

    def __init__(self, address, **options):
        self.client = quantd.aio.connect(address, **options)

    def __getattr__(self, name):
        return lambda *args, **keywords: asyncio.run(getattr(self.client, name)(*args, **keywords))

    def __enter__(self):
        asyncio.run(self.client.__aenter__())
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture(params=["blocking", "asyncio"])
def proxy(daemon, request):
    """Has a `client` of its own, and the `connect` that made it."""
    with proxy_of(daemon) as proxy:
        proxy.connect = quantd.connect if request.param == "blocking" else Awaited
        with proxy.connect(proxy.address, retries=2) as proxy.client:
            proxy.routes.clear()
            yield proxy


def test_every_rpc_of_an_operation_takes_the_route_of_its_weight(client, proxy):
    weight = client.put(client.quantize(BIG, "w4a16"))
    proxy.client.gemm(BIG, weight)
    rpcs = ["CreateBuffer", "WriteBuffer", "Gemm", "DeleteBuffer", "ReadBuffer", "DeleteBuffer"]
    assert proxy.routes == [(rpc, weight.id) for rpc in rpcs]


def test_an_operation_without_a_weight_keeps_one_route(proxy):
    proxy.client.quantize(BIG, "w4a16")
    (route,) = {route for _, route in proxy.routes}
    assert route


@pytest.mark.parametrize("rpc", ["WriteBuffer", "Quantize", "ReadBuffer"])
def test_buffers_are_deleted_when_a_step_fails(proxy, rpc):
    proxy.faults[rpc] = ["RESOURCE_EXHAUSTED"]
    with fails("RESOURCE_EXHAUSTED", "injected"):
        proxy.client.quantize([BIG, BIG, BIG], "w16a16")


@pytest.mark.parametrize("rpc", ["WriteBuffer", "Quantize", "ReadBuffer"])
def test_an_operation_that_lost_a_buffer_starts_again_but_not_for_ever(proxy, rpc):
    proxy.faults[rpc] = ["ABORTED"] * 2
    assert all((q.codes == 1).all() for q in proxy.client.quantize([BIG, BIG], "w16a16"))
    proxy.faults[rpc] = ["ABORTED"] * 3
    with fails("ABORTED"):
        proxy.client.quantize([BIG, BIG], "w16a16")


def test_a_timeout_ends_a_stalled_call_and_frees_its_buffer(proxy):
    proxy.faults["Quantize"] = "stall"
    with proxy.connect(proxy.address, timeout=2) as client, fails("DEADLINE_EXCEEDED"):
        client.quantize(BIG, "w4a16")


@pytest.mark.parametrize("fault", ["UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED"])
def test_a_failure_of_the_proxy_is_retried_on_a_new_route(client, proxy, fault):
    weight = client.put(client.quantize([[3]], "w16a16"))
    proxy.faults["GetWeight"] = [fault]
    assert proxy.client.get(weight) == weight
    first, second = (route for _, route in proxy.routes)
    assert first == weight.id != second


def test_a_create_whose_reply_was_lost_makes_one_weight(client, proxy):
    q = client.quantize([[3]], "w16a16")
    proxy.lost_replies.add("CreateWeight")
    assert [proxy.client.put(q)] == client.list_weights()
    assert [rpc for rpc, _ in proxy.routes] == ["CreateWeight"] * 2


def test_a_quantize_and_put_whose_reply_was_lost_makes_one_weight(client, proxy):
    proxy.lost_replies.add("Quantize")
    weight, loss = proxy.client.quantize_and_put([[1, 0.3]], "w4a16", "w", bias=[5])
    assert [weight] == client.list_weights()
    assert proxy.routes[0] == ("Quantize", "w")
    q = client.quantize([[1, 0.3]], "w4a16")
    assert loss == q.loss
    assert client.gemm([1, 2], "w") == client.gemm([1, 2], q, bias=[5])


def test_a_delete_whose_reply_was_lost_succeeds(client, proxy):
    client.put(client.quantize([[3]], "w16a16"), name="w")
    proxy.lost_replies.add("DeleteWeight")
    proxy.client.delete("w")
    assert [rpc for rpc, _ in proxy.routes] == ["GetWeight", "DeleteWeight", "DeleteWeight"]
    assert client.list_weights() == []


@blocking_only
def test_a_stream_that_is_reset_costs_no_call_and_is_opened_again(client, proxy):
    weight = client.put(client.quantize([[3]], "w16a16"))
    proxy.faults["StreamGemm"] = ["INTERNAL"]
    assert [proxy.client.gemm([i], weight).item() for i in range(4)] == [0, 3, 6, 9]
    assert [rpc for rpc, _ in proxy.routes] == ["StreamGemm", "Gemm", "StreamGemm"]


@blocking_only
def test_a_timeout_ends_a_call_on_a_stalled_stream(proxy):
    proxy.faults["StreamGemm"] = "stall"
    with proxy.connect(proxy.address, timeout=0.3) as client, fails("DEADLINE_EXCEEDED"):
        client.gemm([1], "w")


@blocking_only
def test_the_cpp_client_retries_and_deletes_by_id(client, proxy):
    weight = client.put(client.quantize([[3]], "w16a16"), name="w")
    proxy.faults = {"GetServerInfo": ["UNAVAILABLE"], "GetWeight": ["INTERNAL", "UNAVAILABLE"]}
    proxy.lost_replies.add("DeleteWeight")
    subprocess.check_call(["quantctl", "--server", proxy.address, "rm", "w"])
    first, second = (route for rpc, route in proxy.routes if rpc == "DeleteWeight")
    assert first == weight.name != second
    assert client.list_weights() == []


def test_a_client_outlives_a_restart_of_its_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    flags = ["--devices", "cpu", "--store", folder / "store", "--local-socket", folder / "local"]
    address = f"unix:{folder}/grpc"
    with Daemon(*flags, listen=address):
        clients = [quantd.connect(address, local_socket=path) for path in (None, folder / "local")]
        weight = clients[0].put(clients[0].quantize([[3]], "w16a16"))
        assert [client.gemm([2], weight).item() for client in clients] == [6, 6]
    with Daemon(*flags, listen=address):
        for client in clients:
            with client:
                assert client.gemm([2], weight).item() == 6


def test_a_replacement_whose_reply_was_lost_succeeds_once(client, proxy):
    q = client.quantize([[3]], "w16a16")
    old = client.put(q, name="w")
    proxy.lost_replies.add("CreateWeight")
    assert [proxy.client.put(q, name="w", replaces=old)] == client.list_weights()


def test_every_call_on_a_named_weight_takes_one_route(client, proxy):
    q = client.quantize([[3]], "w16a16")
    proxy.client.put(q, name="é w")
    proxy.client.delete("é w")
    weight = client.put(q, name="é w")
    assert {route for _, route in proxy.routes} == {"___w"}
    for key in ("é w", weight, weight.id):
        if key == weight.id:
            proxy.client.get(key)  # Learns its name.
        proxy.routes.clear()
        proxy.client.gemm([2], key)
        proxy.client.gemm([2], [key, key])
        proxy.client.chain([2], [key])
        proxy.client.dequantize(key)
        proxy.client.fetch(key)
        assert {route for _, route in proxy.routes} == {"___w"}
    proxy.client.delete(weight)
    assert {route for _, route in proxy.routes} == {"___w"}
