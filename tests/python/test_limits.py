"""Each limit refuses by the name of its flag, and the daemon lives on."""

import collections
import contextlib
import queue
import re
import subprocess

import grpc
import numpy as np
import pytest

import quantd
import raw
from checks import assert_serves, eventually, fails, rpc_fails
from daemons import Daemon, Puppet
from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub
from samples import ROOT

MIB = 1 << 20
# Without this, gRPC reads far ahead of a caller that does not.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]


def ones(*shape):
    return np.ones(shape, np.float16)


def kept(client, *shape, name=None):
    codes = ones(*shape)
    return client.put(quantd.Quantized(scheme="w16a16", shape=shape, codes=codes), name)


@pytest.mark.parametrize(
    ("flag", "value", "too_much"),
    [
        ("--max-tensor-bytes", "1KiB", lambda c: c.quantize(ones(1, 1024), "w4a16")),
        ("--max-output-bytes", "1KiB", lambda c: c.gemm(ones(32, 1), kept(c, 32, 1))),
        ("--max-buffer-bytes", "1MiB", lambda c: c.quantize(ones(2048, 1024), "w4a16")),
        ("--max-buffers", "1", lambda c: c.gemm(ones(2048, 1024), kept(c, 1024, 1024))),
        ("--max-weight-bytes", "1MiB", lambda c: kept(c, 1024, 1024)),
        ("--max-weights", "1", lambda c: [kept(c, 1, 1), kept(c, 1, 1)]),
        ("--max-name-bytes", "2", lambda c: kept(c, 1, 1, name="abc")),
    ],
)
def test_a_size_or_count_past_its_limit_is_refused(flag, value, too_much):
    with (
        Daemon("--devices", "cpu", flag, value) as daemon,
        quantd.connect(daemon.address) as client,
    ):
        with fails("RESOURCE_EXHAUSTED", flag):
            too_much(client)
        assert_serves(client)
        assert 0 < daemon.metric("quantd_limit", limit=flag[2:].replace("-", "_")) <= MIB


def test_weights_past_the_budget_are_refused_and_the_earlier_ones_stay():
    flags = ["--devices", "cpu", "--device-budget", "64MiB"]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        weights = [kept(client, 4096, 2048) for _ in range(4)]
        with fails("RESOURCE_EXHAUSTED", "--device-budget"):
            kept(client, 4096, 2048)
        assert client.info().devices[0].memory_budget_bytes == 64 * MIB
        assert all((client.gemm(ones(2048), weight) == 2048).all() for weight in weights)


def test_the_default_limits_leave_room_in_the_machines_memory():
    with Daemon("--devices", "cpu") as daemon:
        names = ["max_buffer_bytes", "max_weight_bytes", "max_request_bytes", "max_unsent_bytes"]
        total = sum(daemon.metric("quantd_limit", limit=name) for name in names)
        assert total < 0.85 * daemon.metric("quantd_device_memory_total_bytes")


@pytest.mark.skipif(not (ROOT / "docs").exists(), reason="needs a checkout")
def test_the_manual_lists_every_flag_and_metric(client, daemon):
    manual = (ROOT / "docs/daemon.md").read_text()
    flags = re.findall(r"^ +(--[a-z-]+)", subprocess.getoutput("quantd --help"), re.MULTILINE)
    client.gemm([1], kept(client, 1, 1))
    metrics = re.findall(r"^# TYPE (\w+)", daemon.get("/metrics")[1], re.MULTILINE)
    assert len(flags) > 30
    assert [name for name in flags + metrics if f"`{name}`" not in manual] == []


def test_a_message_of_empty_parts_is_refused_before_it_grows():
    with Daemon("--devices", "cpu") as daemon:
        quantize = daemon.channel.unary_unary("/quantd.v1.QuantService/Quantize")
        long_shape = api.QuantizeRequest(sources=[{"shape": [1] * 4 * MIB}]).SerializeToString()
        before = daemon.resident_bytes()
        for request in (b"\n\0" * 2 * MIB, b"\xf8\x7f\0" * MIB, long_shape):
            with rpc_fails("RESOURCE_EXHAUSTED", "fields"):
                quantize(request)
        assert daemon.resident_bytes() < before + 64 * MIB
        assert raw.gemm(daemon.stub).y.floats == [12, 34, 56]


def test_a_full_queue_refuses_at_once_and_calls_that_gave_up_never_run(tmp_path):
    with Puppet(tmp_path, "--max-queue", "8", "--log-level", "error") as daemon:
        request = raw.on_weight(raw.create_weight(daemon.stub))
        with daemon.held():
            patient = [daemon.stub.Gemm.future(request) for _ in range(9)]
            eventually(lambda: daemon.metric("quantd_queue_depth") == 9)
            with rpc_fails("RESOURCE_EXHAUSTED", "--max-queue"):
                daemon.stub.Gemm(request)
            for call in patient:
                call.cancel()
            before = daemon.resident_bytes()
            hasty = [daemon.stub.Gemm.future(request, timeout=0.05) for _ in range(500)]
            codes = collections.Counter(call.code().name for call in hasty)
            assert set(codes) <= {"RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"}
            eventually(lambda: daemon.metric("quantd_running_calls") == 1)
            assert daemon.resident_bytes() < before + 64 * MIB
        assert daemon.stub.Gemm(request).y.floats == [12, 34, 56]
        assert daemon.metric("quantd_calls_total", rpc="Gemm", status="OK") <= 2


@pytest.mark.parametrize(
    "flag", ["--max-calls=1", "--max-streams=1", "--max-request-bytes=1KiB"], ids=str
)
def test_a_call_beside_one_that_fills_a_limit_is_refused_but_health_answers(tmp_path, flag):
    with Puppet(tmp_path, flag) as daemon:
        request = api.GemmRequest(x=raw.floats([[10, 1]]), quantized=raw.small_matrix())
        watch = daemon.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        with daemon.held():
            first = daemon.stub.Gemm.future(request)
            eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
            with rpc_fails("RESOURCE_EXHAUSTED", flag.split("=")[0]):
                daemon.stub.Gemm(request)
            assert daemon.is_serving()
        assert first.result().y.floats == [12, 34, 56]
        eventually(lambda: daemon.metric("quantd_open_streams") == 0)
        assert daemon.stub.Gemm(request).y.floats == [12, 34, 56]


def test_unread_downloads_hold_neither_threads_nor_memory():
    with Daemon("--devices", "cpu") as daemon:
        buffer_id = raw.create_buffer(daemon.stub, 16 * MIB)
        raw.write(daemon.stub, buffer_id, 0, bytes(16 * MIB))
        before = daemon.resident_bytes()
        with grpc.insecure_channel(daemon.address, SMALL_WINDOW) as channel:
            unread = [raw.chunks(QuantServiceStub(channel), buffer_id) for _ in range(200)]
            eventually(lambda: daemon.metric("quantd_running_calls") == len(unread))
            assert daemon.resident_bytes() < before + 64 * MIB
            assert daemon.thread_count() < 100
            assert raw.gemm(daemon.stub).y.floats == [12, 34, 56]


def test_callers_that_stall_in_either_direction_are_cut_off():
    with (
        Daemon("--devices", "cpu", "--stall-timeout", "1") as daemon,
        grpc.insecure_channel(daemon.address, SMALL_WINDOW) as channel,
        raw.GemmStream(daemon.stub) as idle,
    ):
        request = raw.on_weight(raw.create_weight(daemon.stub))
        assert idle.call(request).HasField("gemm")
        buffer_id, nothing = raw.create_buffer(daemon.stub, 4 * MIB), queue.SimpleQueue()
        raw.write(daemon.stub, buffer_id, 0, bytes(4 * MIB))
        unread = raw.chunks(QuantServiceStub(channel), buffer_id)
        unwritten = daemon.stub.WriteBuffer.future(iter(nothing.get, None))
        eventually(lambda: daemon.metric("quantd_stalled_streams_total") == 2)
        with rpc_fails("CANCELLED"):
            list(unread)
        assert unwritten.code() == grpc.StatusCode.CANCELLED
        nothing.put(None)
        assert idle.call(request).HasField("gemm")


def test_unread_replies_are_capped_and_their_callers_go_first():
    with (
        Daemon("--devices", "cpu", "--max-unsent-bytes", "2MiB", "--log-level", "error") as daemon,
        quantd.connect(daemon.address) as client,
        grpc.insecure_channel(daemon.address, SMALL_WINDOW) as channel,
        contextlib.ExitStack() as streams,
    ):
        x = {"dtype": tensor_pb2.DATA_TYPE_FLOAT16, "shape": [512, 1], "data": bytes(1024)}
        request = api.GemmRequest(x=x, weight={"id": kept(client, 1024, 1).id})  # For 1 MiB.
        deaf = [streams.enter_context(raw.GemmStream(QuantServiceStub(channel))) for _ in range(4)]
        for stream in deaf * 200:
            stream.send(request)
        eventually(lambda: daemon.metric("quantd_stalled_streams_total") > 0)
        assert daemon.metric("quantd_calls_total", rpc="StreamGemm", status="OK") < 300
        eventually(lambda: daemon.metric("quantd_unsent_bytes") <= 2 * MIB)
        assert_serves(client)
