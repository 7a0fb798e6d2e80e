"""The clients behind a proxy that fails them."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import quantd
from checks import eventually, fails
from daemons import Daemon

BIG = np.ones((1100, 1024), np.float32)


class Proxy(grpc.GenericRpcHandler):
    """Stands between a client and the daemon. Records routes, fails the RPCs in `faults` before
    they reach the daemon, and those in `lost_replies` once, afterwards.
    """

    def __init__(self, channel):
        self.channel, self.routes, self.faults, self.lost_replies = channel, [], {}, set()

    def service(self, details):
        def forward(requests, context):
            rpc = details.method.rsplit("/", 1)[1]
            self.routes.append((rpc, dict(details.invocation_metadata).get("quantd-route")))
            if self.faults.get(rpc) == "stall":
                eventually(lambda: not context.is_active())
                return
            if self.faults.get(rpc):
                context.abort(grpc.StatusCode[self.faults[rpc].pop()], "injected")
            try:
                for reply in self.channel.stream_stream(details.method)(requests):
                    if rpc in self.lost_replies:
                        self.lost_replies.remove(rpc)
                        context.abort(grpc.StatusCode.UNAVAILABLE, "injected")
                    yield reply
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@pytest.fixture
def proxy(daemon):
    """Has a `client` of its own. No test may leave a buffer behind."""
    proxy, buffers = Proxy(daemon.channel), daemon.metric("quantd_buffers")
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [proxy])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with quantd.connect(f"127.0.0.1:{port}", retries=2) as proxy.client:
            proxy.routes.clear()
            yield proxy
        server.stop(None)
    assert daemon.metric("quantd_buffers") == buffers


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
    with quantd.connect(proxy.client.address, timeout=2) as client, fails("DEADLINE_EXCEEDED"):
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


def test_a_delete_whose_reply_was_lost_succeeds(client, proxy):
    client.put(client.quantize([[3]], "w16a16"), name="w")
    proxy.lost_replies.add("DeleteWeight")
    proxy.client.delete("w")
    assert [rpc for rpc, _ in proxy.routes] == ["GetWeight", "DeleteWeight", "DeleteWeight"]
    assert client.list_weights() == []


def test_a_stream_that_is_reset_costs_no_call_and_is_opened_again(client, proxy):
    weight = client.put(client.quantize([[3]], "w16a16"))
    proxy.faults["StreamGemm"] = ["INTERNAL"]
    assert [proxy.client.gemm([i], weight).item() for i in range(4)] == [0, 3, 6, 9]
    assert [rpc for rpc, _ in proxy.routes] == ["StreamGemm", "Gemm", "StreamGemm"]


def test_a_timeout_ends_a_call_on_a_stalled_stream(proxy):
    proxy.faults["StreamGemm"] = "stall"
    with quantd.connect(proxy.client.address, timeout=0.3) as client, fails("DEADLINE_EXCEEDED"):
        client.gemm([1], "w")


def test_the_cpp_client_retries_and_deletes_by_id(client, proxy):
    weight = client.put(client.quantize([[3]], "w16a16"), name="w")
    proxy.faults = {"GetServerInfo": ["UNAVAILABLE"], "GetWeight": ["INTERNAL", "UNAVAILABLE"]}
    proxy.lost_replies.add("DeleteWeight")
    subprocess.check_call(["quantctl", "--server", proxy.client.address, "rm", "w"])
    first, second = (route for rpc, route in proxy.routes if rpc == "DeleteWeight")
    assert first == weight.id != second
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


def test_every_call_on_a_name_takes_one_route(client, proxy):
    q = client.quantize([[3]], "w16a16")
    proxy.client.put(q, name="é w")
    proxy.client.delete("é w")
    client.put(q, name="é w")
    proxy.client.gemm([2], "é w")
    assert {route for _, route in proxy.routes} == {"___w"}
