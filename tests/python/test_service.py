"""Weights, metrics, and the daemon as a process."""

import dataclasses
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import grpc
import numpy as np
import pytest

import quantd
import raw
from checks import assert_serves, eventually, fails, refused
from daemons import Daemon
from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2
from quantd.v1.service_pb2_grpc import QuantServiceStub
from reference import BF16
from samples import normal


def constant(client, value):
    return client.quantize([[value]], "w16a16")


@pytest.mark.parametrize("name", ["up", "../layers.0/q proj", 'é"%s{}\\'])
def test_a_name_finds_its_weight_until_that_is_deleted(client, name):
    weight = client.put(constant(client, 3), name=name)
    assert client.get(name) == weight
    assert abs(datetime.now(timezone.utc) - weight.create_time) < timedelta(hours=1)
    assert client.gemm([2], name).tolist() == [6]
    client.delete(weight)
    for operation in (client.get, client.delete, client.dequantize):
        for reference in (name, weight):
            with fails("NOT_FOUND"):
                operation(reference)


def test_giving_a_name_to_a_new_weight_retires_the_old_one(client):
    old, new = client.put(constant(client, 1), name="w"), client.put(constant(client, 2), name="w")
    assert client.list_weights() == [new]
    with fails("NOT_FOUND"):
        client.delete(old)


def test_a_calls_bias_replaces_the_weights(client):
    weight = client.put(constant(client, 3), bias=[10])
    assert weight.has_bias
    assert client.gemm([2], weight).tolist() == [16]
    assert client.gemm([2], weight, bias=[100]).tolist() == [106]


def test_weights_stack_with_their_biases(client):
    stacked = client.put([constant(client, 1), client.put(constant(client, 3), bias=[10])])
    assert client.gemm([2], stacked).tolist() == [2, 16]


def test_listing_goes_past_the_first_page(client):
    q = constant(client, 1)
    ids = sorted(client.put(q).id for _ in range(1001))
    assert [weight.id for weight in client.list_weights()] == ids


def test_calls_queued_behind_a_delete_are_right_or_not_found(client, stub, rng):
    weight, x = client.put(client.quantize(normal(rng, 1024, 1024), "w4a16")), normal(rng, 1, 1024)
    expected = client.gemm(x, weight).tobytes()
    tensor = {"dtype": tensor_pb2.DATA_TYPE_FLOAT16, "shape": x.shape, "data": x.tobytes()}
    request = api.GemmRequest(x=tensor, weight={"id": weight.id})
    calls = [stub.Gemm.future(request) for _ in range(100)]
    client.delete(weight)
    for call in calls:
        assert call.code() == grpc.StatusCode.NOT_FOUND or call.result().y.data == expected


@pytest.mark.parametrize("cycles", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_returns_after_weights_are_created_and_deleted(client, daemon, stub, rng, cycles):
    source = client.put(client.quantize(normal(rng, 4096, 8192), "w4a16"))
    request = api.GetWeightRequest(
        weight={"id": source.id}, include_tensors=True, delivery=tensor_pb2.DELIVERY_BUFFER
    )
    matrix = stub.GetWeight(request).quantized

    def cycle(count):
        for _ in range(count):
            weight = stub.CreateWeight(api.CreateWeightRequest(blocks=[matrix])).weight
            stub.DeleteWeight(api.DeleteWeightRequest(weight={"id": weight.id}))
        return daemon.metric("quantd_device_memory_used_bytes"), daemon.resident_bytes()

    device_before, host_before = cycle(2)
    device_after, _ = cycle(cycles)
    for tensor in (matrix.codes, matrix.scales):
        raw.delete_buffer(stub, tensor.buffer.id)
    assert device_after == device_before
    # The daemon gives freed memory back every few seconds.
    eventually(lambda: daemon.resident_bytes() < host_before + 8 * source.size_bytes)


def test_memory_returns_after_many_threads_have_held_large_results(rng):
    # The variable gives any machine the arenas that glibc allows on 16 cores.
    with Daemon(MALLOC_ARENA_MAX="128") as daemon, quantd.connect(daemon.address) as client:
        weight = client.put(client.quantize(normal(rng, 2048, 2048), "w4a16"))
        client.dequantize(weight)
        before = daemon.resident_bytes()
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda _: client.dequantize(weight).shape, range(256)))
        eventually(lambda: daemon.resident_bytes() < before + (64 << 20))


def test_metrics_count_calls_by_status_stage_and_kernel(client, daemon):
    q = constant(client, 1)
    client.gemm([1], q)
    run = client.last_run

    def counts():
        stages = ("queue", "copy_in", "kernel", "copy_out")
        return np.array(
            [
                daemon.metric("quantd_calls_total", rpc="Gemm", status="OK"),
                daemon.metric("quantd_calls_total", rpc="Gemm", status="INVALID_ARGUMENT"),
                daemon.metric("quantd_rpc_duration_seconds_count", rpc="Gemm"),
                daemon.metric("quantd_kernel_calls_total", device=run.device, kernel=run.kernel),
                *(
                    daemon.metric("quantd_stage_duration_seconds_count", rpc="Gemm", stage=s)
                    for s in stages
                ),
            ]
        )

    before = counts()
    for _ in range(3):
        client.gemm([1], q)
    with refused():
        client.gemm([1, 2], q)
    assert (counts() - before).tolist() == [3, 1, 4, 3, 3, 3, 3, 3]


def test_metrics_resolve_microseconds_and_hold_no_callers_text(client, daemon, rng):
    used = daemon.metric("quantd_device_memory_used_bytes")
    weight = client.put(client.quantize(normal(rng, 1024, 1024), "w4a16"), name="secret")
    assert daemon.metric("quantd_device_memory_used_bytes") >= used + 1024 * 1024 // 2
    samples = daemon.scrape()
    assert min(float(s.labels["le"]) for s in samples if "le" in s.labels) == pytest.approx(5e-6)
    assert {s.value for s in samples if s.name == "quantd_queue_depth"} == {0}
    assert not {weight.name, weight.id} & {value for s in samples for value in s.labels.values()}


@pytest.mark.parametrize("taken", ["--listen", "--metrics-listen"])
def test_a_second_daemon_on_the_same_port_fails_and_says_why(client, daemon, taken):
    address = daemon.address if taken == "--listen" else daemon.metrics_address
    ports = {"--listen": "127.0.0.1:0", "--metrics-listen": "off", taken: address}
    flags = [f"{flag}={value}" for flag, value in ports.items()]
    second = subprocess.run(
        ["quantd", "--devices", "cpu", *flags], capture_output=True, text=True, timeout=60
    )
    assert second.returncode != 0
    assert address in second.stderr
    assert_serves(client)


@pytest.mark.long
def test_a_stream_outlives_a_client_that_keeps_pinging(daemon):
    """gRPC's default server hangs up at the third ping, were they 30 seconds apart or one."""
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(daemon.address, options) as channel:
        stub = QuantServiceStub(channel)
        buffer_id = raw.create_buffer(stub, 2)

        def slow_upload():
            yield api.WriteBufferRequest(id=buffer_id, data=b"a")
            time.sleep(6)
            yield api.WriteBufferRequest(offset=1, data=b"b")

        assert stub.WriteBuffer(slow_upload()).written_bytes == 2
        raw.delete_buffer(stub, buffer_id)


def test_sigterm_ends_the_daemon_cleanly():
    with Daemon("--devices", "cpu") as daemon:
        daemon.process.terminate()
        eventually(lambda: daemon.process.poll() == 0)


def test_a_call_that_outlasts_the_drain_timeout_does_not_hold_up_the_exit(rng):
    with (
        Daemon("--devices", "reference", "--drain-timeout", "0") as daemon,
        quantd.connect(daemon.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        weight = client.put(client.quantize(normal(rng, 8192, 2048), "w16a16"))
        endless = pool.submit(client.gemm, np.zeros((8192, 2048), np.float16), weight)  # Minutes.
        while daemon.metric("quantd_queue_depth") == 0:
            assert not endless.done(), endless.exception()
        daemon.process.terminate()
        assert daemon.process.wait(timeout=30) == 0
        assert endless.exception().code == grpc.StatusCode.UNAVAILABLE


def test_an_empty_block_sparse_matrix_too_large_to_expand_is_refused_without_a_scan(client):
    zeros = np.zeros((128, 128), BF16)
    q = client.quantize(zeros, "w16a16", sparsity="block", block_size=128)
    q = dataclasses.replace(q, shape=(2**17, 2**24), block_row_starts=np.zeros(1025, np.int64))
    with pytest.raises(quantd.Error) as refusal:
        client.dequantize(q, "float16")
    assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_with_quantize_only_a_gpu_converts_matrices_and_refuses_to_multiply(client, on_gpu, rng):
    w, x = normal(rng, 64, 256), normal(rng, 2, 256)
    with Daemon("--quantize-only") as daemon, quantd.connect(daemon.address) as other:
        q = other.quantize(w, "w4a16")
        np.testing.assert_array_equal(
            other.dequantize(q), client.dequantize(client.quantize(w, "w4a16"))
        )
        if not on_gpu:
            np.testing.assert_array_equal(other.gemm(x, q), client.gemm(x, q))
            return
        for call in lambda: other.put(q), lambda: other.gemm(x, q):
            with fails("FAILED_PRECONDITION", "--quantize-only"):
                call()
