"""Builds the Go example from the proto, and runs it through nginx and three replicas.

With QUANTD_GO_SOURCES, a GOPATH, it takes gRPC from there and fetches no modules.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import grpc
import pytest

from checks import eventually
from quantd.v1.service_pb2 import GetServerInfoRequest
from quantd.v1.service_pb2_grpc import QuantServiceStub
from samples import ROOT
from tools import kill, needs, run

pytestmark = needs("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc", "helm", "nginx")

REPORT = re.compile(
    r"small call: y = \[5 -8\] on cpu\n"
    r"sent 350 MB: .* (\S+)\nreceived 350 MB: .* (\S+)\nmultiplied: 21376 outputs .* (\S+)\n"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    top = tmp_path_factory.mktemp("go")
    source = top / "go/src/quantd"  # As far below the protos as in the checkout.
    generated = shutil.ignore_patterns("v1", "go.sum", "quantd")
    shutil.copytree(ROOT / "client/examples/go", source, ignore=generated)
    shutil.copytree(ROOT / "proto/quantd", top / "proto/quantd")
    assert run("gofmt", "-l", source) == ""

    variables = os.environ | {"CGO_ENABLED": "0"}
    steps = [["generate"], ["mod", "tidy"], ["vet"], ["build", "-o", top / "example"]]
    if sources := os.environ.get("QUANTD_GO_SOURCES"):
        variables |= {"GO111MODULE": "off", "GOPATH": f"{top}/go:{sources}"}
        steps.remove(["mod", "tidy"])
    for step in steps:
        run("go", *step, cwd=source, env=variables)
    return top / "example"


@contextlib.contextmanager
def started(program, cluster, token=None):
    cluster.start()
    cluster.connect().close()
    with subprocess.Popen(
        [program, "-server", f"127.0.0.1:{cluster.proxy_port}"],
        env=os.environ | {"QUANTD_CLIENT_TOKEN": token or cluster.token},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as example:
        try:
            yield example
        finally:
            example.kill()


def finish(example, cluster):
    """Checks the example's results, and that it left no weight. Returns its log."""
    report, log = example.communicate(timeout=600)
    assert example.returncode == 0, log
    print(report + log)
    told, found, gemm_error = map(float, REPORT.fullmatch(report).groups())
    # Steps are 1/8 to 1/7 wide. A chunk in the wrong place would be off by nearly 2.
    assert 1 / 17 < found <= 1 / 8
    assert found == pytest.approx(told, abs=2e-6)
    # A float32 sum of K products up to 1 is off by about K * sqrt(K) * 2^-24 at the most. The
    # outputs are near 20, so another row's would be far beyond that.
    assert gemm_error < 4096 * 64 * 2**-24
    with cluster.connect() as client:
        assert not client.list_weights()
    return log


def pause_in_upload(example, cluster):
    """Stops the example while it writes to a replica's buffer, and returns that replica's host."""
    while example.poll() is None:
        # It runs in steps that are too short for the whole upload, however slow the look is.
        example.send_signal(signal.SIGCONT)
        time.sleep(0.05)
        example.send_signal(signal.SIGSTOP)
        for host, daemon in cluster.replicas.items():
            if daemon.metric("quantd_open_streams") and daemon.metric("quantd_buffers"):
                return host
    pytest.fail(f"the example ended with no upload: {example.stderr.read()}")


def test_350_mb_go_there_and_back_and_each_operation_stays_with_one_replica(program, cluster):
    with started(program, cluster) as example:
        assert finish(example, cluster) == ""
    for rpcs in (("CreateBuffer", "WriteBuffer", "Quantize"), ("Dequantize", "ReadBuffer")):
        first, *others = (cluster.counts("quantd_calls_total", rpc=rpc) for rpc in rpcs)
        assert sorted(first.values()) == [0, 0, 1]
        assert all(counts == first for counts in others)
    assert not any(cluster.counts("quantd_buffers").values())


def test_it_starts_again_when_its_route_moves_to_another_replica(program, cluster):
    with (
        started(program, cluster) as example,
        grpc.insecure_channel(f"127.0.0.1:{cluster.proxy_port}") as channel,
    ):
        host = pause_in_upload(example, cluster)
        cluster.ready.remove(host)

        def gets_no_calls():
            before = cluster.counts("quantd_calls_total", rpc="GetServerInfo")[host]
            for route in map(str, range(50)):
                headers = [("authorization", f"Bearer {cluster.token}"), ("quantd-route", route)]
                QuantServiceStub(channel).GetServerInfo(GetServerInfoRequest(), metadata=headers)
            return cluster.counts("quantd_calls_total", rpc="GetServerInfo")[host] == before

        eventually(gets_no_calls)
        example.send_signal(signal.SIGCONT)
        assert "starting again after rpc error: code = Aborted" in finish(example, cluster)


def test_it_starts_again_when_its_replica_dies(program, cluster):
    with started(program, cluster) as example:
        kill(cluster.replicas.pop(pause_in_upload(example, cluster)))
        example.send_signal(signal.SIGCONT)
        assert "starting again" in finish(example, cluster)


def test_it_does_not_repeat_a_call_that_the_daemon_refused(program, cluster):
    with started(program, cluster, token="x" * 32) as example:
        _, log = example.communicate(timeout=60)
    assert example.returncode == 1
    assert log.startswith("rpc error: code = Unauthenticated")
