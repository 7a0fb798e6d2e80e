"""Health, stopping, faults and the log."""

import json
import os
import subprocess
import time

import grpc
import numpy as np
import pytest

import quantd
import raw
from checks import eventually, fails, rpc_fails
from daemons import Daemon, Puppet, refusal_to_start
from quantd.v1 import service_pb2 as api


def probe(address):
    variables = os.environ | {"QUANTD_METRICS_LISTEN": address}
    return subprocess.run(["quantd", "--probe"], env=variables, capture_output=True).returncode


def test_probes_pass_while_the_daemon_serves(daemon):
    assert daemon.get("/healthz") == daemon.get("/readyz") == (200, "serving\n")
    assert daemon.get("/other")[0] == 404
    assert daemon.metric("quantd_serving") == 1
    assert probe(daemon.metrics_address) == 0
    assert probe(daemon.metrics_address.replace("127.0.0.1", "0.0.0.0")) == 0
    assert probe("off") == 1


def test_a_daemon_that_must_have_a_gpu_does_not_fall_back():
    assert "--require-gpu" in refusal_to_start("--require-gpu")


def test_a_lost_device_fails_health_and_ends_the_daemon_and_its_weights_survive(tmp_path):
    store = ["--store", tmp_path / "store"]
    with Puppet(tmp_path, *store) as daemon:
        request = raw.on_weight(raw.create_weight(daemon.stub, name="w"))
        daemon.lose_device()
        with rpc_fails("UNAVAILABLE"):
            daemon.stub.Gemm(request)
        assert not daemon.is_serving()
        assert daemon.get("/healthz") == daemon.get("/readyz") == (503, "faulted\n")
        assert daemon.metric("quantd_device_healthy") == 0
        assert daemon.process.wait(timeout=30) == 3
    with Daemon(*store, "--devices", "cpu") as daemon:
        reply = daemon.stub.Gemm(request)
        assert reply.y.floats == [12, 34, 56]
        assert reply.run.load_seconds > 0
        assert daemon.metric("quantd_weight_misses_total") == 1
        assert daemon.metric("quantd_stage_duration_seconds_count", stage="load") == 1
    with Daemon(*store, "--devices", "cpu", "--preload", "w") as daemon:
        assert daemon.stub.GetWeight(api.GetWeightRequest(weight={"name": "w"})).weight.devices
    assert "absent" in refusal_to_start(*store, "--preload", "w,absent")


def test_a_daemon_that_is_leaving_is_not_ready_but_still_serves():
    with Daemon("--devices", "cpu", "--drain-delay", "1000") as daemon:
        daemon.process.terminate()
        eventually(lambda: not daemon.is_serving())
        assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)
        assert probe(daemon.metrics_address) == 1
        assert raw.gemm(daemon.stub).y.floats == [12, 34, 56]
        daemon.process.kill()
        daemon.exit_status = -9


def test_a_drain_answers_what_a_stream_has_sent_and_then_ends_it(tmp_path):
    with Puppet(tmp_path) as daemon, raw.GemmStream(daemon.stub) as busy:
        request = raw.on_weight(raw.create_weight(daemon.stub))
        with raw.GemmStream(daemon.stub) as idle:
            idle.call(request)
            with daemon.held():
                busy.send(request)
                eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
                daemon.process.terminate()
                assert idle.replies.code() == grpc.StatusCode.UNAVAILABLE
        assert next(busy.replies).gemm.y.floats == [12, 34, 56]
        assert busy.replies.code() == grpc.StatusCode.UNAVAILABLE


def test_an_idle_daemon_uses_under_a_hundredth_of_a_core(tmp_path_factory):
    link = tmp_path_factory.mktemp("s") / "local"
    with (
        Daemon("--devices", "cpu", "--local-socket", link) as daemon,
        quantd.connect(daemon.address) as remote,
        quantd.connect(daemon.address, local_socket=link) as local,
    ):
        weight = remote.put(remote.quantize([[3]], "w16a16"))
        assert remote.gemm([2], weight) == local.gemm([2], weight) == 6
        time.sleep(0.2)
        before = daemon.cpu_seconds()
        time.sleep(3)
        assert daemon.cpu_seconds() - before < 0.03


def test_a_slow_or_failed_call_is_one_json_line_with_its_request_id(tmp_path):
    log = tmp_path / "log"
    with Puppet(tmp_path, "--log-format", "json", "--slow-call", "0.05", log=log) as daemon:
        request = raw.on_weight(raw.create_weight(daemon.stub))
        with daemon.held():
            slow = daemon.stub.Gemm.future(request, metadata=[("x-request-id", 'my "id"')])
            eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
            time.sleep(0.05)
        assert slow.result().run.request_id == 'my "id"'
        assert daemon.metric("quantd_slow_calls_total", rpc="Gemm") == 1
        with pytest.raises(grpc.RpcError) as failure:
            daemon.stub.GetWeight(api.GetWeightRequest(weight={"name": 'a\nb"é\\'}))
    events = [json.loads(line) for line in log.read_text().splitlines()]
    by_id = {event.get("request_id"): event for event in events}
    expected = {"event": "slow_call", "rpc": "Gemm", "device": "puppet", "scheme": "w16a16"}
    assert expected.items() <= by_id['my "id"'].items()
    assert by_id['my "id"']["seconds"] >= 0.05
    failed = by_id[dict(failure.value.trailing_metadata())["quantd-request-id"]]
    assert (failed["status"], failed["message"]) == ("NOT_FOUND", failure.value.details())


def test_a_flood_of_failures_does_not_flood_the_log(tmp_path):
    with Daemon("--devices", "cpu", log=tmp_path / "log") as daemon:
        start, request = time.monotonic(), api.GemmRequest()
        with raw.GemmStream(daemon.stub) as stream:
            for _ in range(2000):
                stream.send(request)
            assert all(next(stream.replies).HasField("failure") for _ in range(2000))
        seconds = time.monotonic() - start
    assert 100 <= (tmp_path / "log").read_text().count(" call ") <= 100 * (seconds + 1)


def test_times_are_kept_by_device_scheme_and_size(client, daemon):
    weight = client.put(client.quantize(np.ones((1024, 1024), np.float16), "w8a8"))

    def counts():
        name = "quantd_operation_duration_seconds_count"
        labels = {"rpc": "StreamGemm", "device": weight.devices[0], "scheme": "w8a8"}
        return np.array([daemon.metric(name, size=size, **labels) for size in ("small", "medium")])

    before = counts()
    for rows in (1, 32, 33):
        client.gemm(np.ones((rows, 1024), np.float16), weight)
    with fails("INVALID_ARGUMENT"):
        client.gemm([1], weight)
    assert (counts() - before).tolist() == [2, 1]
