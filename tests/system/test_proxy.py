"""Calls through the chart's nginx, while its replicas come and go."""

import contextlib
import functools
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import quantd
import raw
from checks import assert_identical, assert_same_matrix, assert_serves, eventually, fails
from quantd.v1.service_pb2_grpc import QuantServiceStub
from samples import normal
from tools import certificate, kill, needs
from workload import Load, Workload

pytestmark = needs("helm", "nginx", "openssl")

SERVICE = "quantd.test.svc"


@contextlib.contextmanager
def under_load(cluster):
    """Yields a function that waits for some more operations to succeed."""
    with cluster.connect() as client:
        workload = Workload(client)
    with Load(workload, cluster.connect, seeds=range(8)) as load:

        def go_on():
            goal = load.counts().total() + 200
            eventually(lambda: load.counts().total() > goal)

        go_on()
        yield go_on
        go_on()
    print(f"{load.counts().total()} operations, none failed or wrong")


def test_no_call_fails_or_is_wrong_when_a_replica_is_killed_under_load(cluster):
    cluster.start()
    with under_load(cluster) as go_on:
        assert all(cluster.counts("quantd_calls_total", status="OK").values())
        for host in list(cluster.replicas):
            kill(cluster.replicas.pop(host))
            go_on()
            cluster.add(host)
            eventually(lambda host=host: cluster.replicas[host].metric("quantd_calls_total") > 0)


def test_no_call_fails_while_the_replicas_are_replaced_one_by_one(cluster):
    cluster.start()
    with under_load(cluster):
        for old, new in zip(list(cluster.replicas), ("127.0.0.5", "127.0.0.6"), strict=False):
            with cluster.replicas.pop(old) as daemon:
                daemon.process.terminate()
                cluster.ready.remove(old)
            cluster.add(new)
            eventually(lambda new=new: cluster.replicas[new].metric("quantd_calls_total") > 0)


@pytest.mark.parametrize("rpc", ["WriteBuffer", "ReadBuffer"])
def test_a_chunked_transfer_survives_the_death_of_its_replica(cluster, rpc):
    cluster.start()
    w = normal(np.random.default_rng(0), 16384, 8192)
    with cluster.connect() as client:
        q = client.quantize(w, "w4a16")
        weight = client.put(q)
        restored = client.dequantize(weight)

        def transfer():
            if rpc == "WriteBuffer":
                assert_same_matrix(client.quantize(w, "w4a16"), q)
            else:
                assert_identical(client.dequantize(weight), restored)

        def survives_a_kill():
            """False if the transfer was over before the kill, and so was not made again."""
            before, victim = cluster.counts("quantd_calls_total", rpc=rpc), None
            with ThreadPoolExecutor() as pool:
                call = pool.submit(transfer)
                while not victim and not call.done():
                    streams = cluster.counts("quantd_open_streams")
                    victim = next((host for host in streams if streams[host]), None)
                if victim:
                    kill(cluster.replicas.pop(victim))
                call.result()
            after = cluster.counts("quantd_calls_total", rpc=rpc)
            if victim:
                cluster.add(victim)
            return victim and any(after[host] > before[host] for host in after)

        eventually(survives_a_kill)


def test_a_weight_stays_with_one_replica_even_when_another_leaves(cluster):
    cluster.start()
    with cluster.connect() as client:
        weights = [client.put(client.quantize([[3]], "w16a16")) for _ in range(30)]

    def replica_of(weight):
        before = cluster.counts("quantd_kernel_calls_total")
        with cluster.connect() as client:
            assert client.gemm([2], weight).tolist() == [6]
        (host,) = dict(cluster.counts("quantd_kernel_calls_total").items() - before.items())
        return host

    homes = [replica_of(weight) for weight in weights]
    assert len(set(homes)) > 1
    cluster.ready.remove(homes[0])
    eventually(lambda: replica_of(weights[0]) != homes[0])
    for weight, home in zip(weights, homes, strict=True):
        assert (replica_of(weight) == home) == (home != homes[0])


def test_a_client_that_sends_no_route_finds_its_buffers(cluster):
    cluster.start()
    cluster.connect().close()
    token = [("authorization", f"Bearer {cluster.token}")]
    with grpc.insecure_channel(f"127.0.0.1:{cluster.proxy_port}") as channel:
        stub = QuantServiceStub(channel)
        for name, method in vars(stub).items():
            setattr(stub, name, functools.partial(method, metadata=token))
        for _ in range(10):
            buffer_id = raw.create_buffer(stub, 2)
            raw.write(stub, buffer_id, 0, b"ab")
            assert raw.read(stub, buffer_id) == b"ab"


def test_mutual_tls_and_tokens_hold_through_the_proxy_and_a_renewal_needs_no_restart(cluster):
    folder = cluster.folder
    certificate(folder, SERVICE)
    cluster.start(tls={"secret": "tls", "requireClientCertificate": True})
    trust = {"tls_ca": folder / "ca.crt", "tls_server_name": SERVICE}
    identity = {"tls_cert": folder / "tls.crt", "tls_key": folder / "tls.key"}
    with cluster.connect(**trust, **identity) as client:
        assert_serves(client)
    with fails("UNAUTHENTICATED"):
        cluster.connect(**trust, **identity, token="x" * 32)
    with pytest.raises(quantd.Error):
        cluster.connect(**trust, retries=0, connect_timeout=3)

    certificate(folder, SERVICE)
    renewed = (folder / "tls.crt").read_text()
    eventually(lambda: ssl.get_server_certificate(("127.0.0.1", cluster.proxy_port)) == renewed)
    with cluster.connect(**trust, **identity) as client:
        assert_serves(client)
