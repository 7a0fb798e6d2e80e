"""Tensors far beyond one message, and beyond 32-bit indices, with gRPC's default limits."""

import asyncio
import dataclasses
import zlib

import grpc
import numpy as np
import pytest

import quantd
import raw
import reference
from checks import assert_same_matrix, assert_same_values, eventually, refused
from quantd import _bands
from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2
from reference import F16, check_gemm, checked_gemm, sample
from samples import normal


@pytest.mark.long
def test_a_352_mb_tensor_passes_through_every_operation(client, daemon, rng):
    w = normal(rng, 21504, 8192, sigma=0.02)
    rows, buffers = sample(len(w), 64), daemon.metric("quantd_buffers")
    q = client.quantize(w, "w4a16", symmetric=False)
    expected = reference.dequantize(q, rows)
    assert abs(expected - w[rows]).max() <= 0.51 * float(q.scales[rows].max())
    assert_same_matrix(client.unpack(client.pack(q, "awq"), "awq"), q)
    weight = client.put(q)
    assert_same_values(client.dequantize(weight)[rows], expected)
    checked_gemm(client, normal(rng, 2, 8192), q, weight)
    checked_gemm(client, w, client.quantize(normal(rng, 8, 8192), "w4a16"))
    assert daemon.metric("quantd_buffers") == buffers


@pytest.mark.slow
def test_the_last_row_of_a_weight_past_2_to_the_31_elements_is_right(client, rng):
    n, k = 2**16 + 8, 2**15
    ends = client.quantize(normal(rng, 2, k), "w4a16")
    codes, scales = np.tile(ends.codes[0], (n, 1)), np.tile(ends.scales[0], (n, 1))
    codes[-1], scales[-1] = ends.codes[1], ends.scales[1]
    q = dataclasses.replace(ends, shape=(n, k), codes=codes, scales=scales)
    y = checked_gemm(client, normal(rng, 1, k), q)
    assert y[0, -1] != y[0, 0]


@pytest.mark.slow
def test_the_last_row_of_a_result_past_2_to_the_31_elements_is_right(client, stub, rng):
    m, n, k = 2**15 + 1, 2**16, 16
    q, x = client.quantize(normal(rng, n, k), "w4a16"), normal(rng, m, k)
    request = api.GemmRequest(
        x={"dtype": tensor_pb2.DATA_TYPE_FLOAT16, "shape": x.shape, "data": x.tobytes()},
        weight={"id": client.put(q).id},
    )
    y = stub.Gemm(request).y
    assert y.shape == [m, n]
    for row in (0, m // 2, m - 1):
        data = raw.read(stub, y.buffer.id, y.buffer.offset + row * n * 2, n * 2)
        check_gemm(np.frombuffer(data, F16), x[row], q)
    raw.delete_buffer(stub, y.buffer.id)


def numbered_chunks(rng, buffer_id, count):
    filler = rng.bytes(raw.CHUNK - 8)
    for i in range(count):
        data = i.to_bytes(8, "little") + filler
        yield api.WriteBufferRequest(id=buffer_id, offset=i * raw.CHUNK, data=data)


@pytest.mark.slow
def test_two_and_a_half_gib_go_up_and_down_unchanged(stub, rng):
    buffer_id, sent = raw.create_buffer(stub, 2560 * raw.CHUNK), []

    def upload():
        for chunk in numbered_chunks(rng, buffer_id, 2560):
            sent.append(zlib.crc32(chunk.data))
            yield chunk

    assert stub.WriteBuffer(upload()).written_bytes == 2560 * raw.CHUNK
    received = [zlib.crc32(chunk.data) for chunk in raw.chunks(stub, buffer_id)]
    raw.delete_buffer(stub, buffer_id)
    assert received == sent


@pytest.mark.slow
def test_transfers_cancelled_half_way_leave_nothing(daemon, stub, rng):
    held, resident = daemon.metric("quantd_buffer_bytes"), daemon.resident_bytes()
    buffer_id = raw.create_buffer(stub, 2560 * raw.CHUNK)

    def upload():
        yield from numbered_chunks(rng, buffer_id, 1280)
        raise OSError("makes gRPC cancel the stream")

    with pytest.raises(grpc.RpcError):
        stub.WriteBuffer(upload())
    download = raw.chunks(stub, buffer_id, size=1024 * raw.CHUNK)
    next(download)
    download.cancel()
    raw.delete_buffer(stub, buffer_id)
    eventually(lambda: daemon.metric("quantd_buffer_bytes") == held)
    eventually(lambda: daemon.resident_bytes() < resident + 256 * raw.CHUNK)


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w4a16", "symmetric": False},
        {"scheme": "w4a8", "method": "mse"},
        {"scheme": "w8a8", "sparsity": "2:4", "input_absmax": 3},
        {"scheme": "fp8", "group_size": 128},
        {"scheme": "mxfp4"},
        {"scheme": "fp8", "group_size": -2},
        {"scheme": "nvfp4"},
    ],
    ids=str,
)
def test_a_remote_quantize_in_bands_gives_the_same_matrix(
    daemon, client, rng, monkeypatch, options
):
    async def by_task():
        async with quantd.aio.connect(daemon.address) as other:
            return await other.quantize(w, **options)

    w = normal(rng, 1400, 256) * np.linspace(0.5, 2, 1400, dtype=np.float16)[:, None]
    expected = client.quantize(w, **options)
    monkeypatch.setattr(_bands, "BAND_BYTES", 64 << 10)
    before = daemon.metric("quantd_calls_total", rpc="Quantize")
    for q in (client.quantize(w, **options), asyncio.run(by_task())):
        assert_same_matrix(q, expected)
        assert dataclasses.astuple(q.loss) == pytest.approx(dataclasses.astuple(expected.loss))
    is_whole = options in ({"scheme": "nvfp4"}, {"scheme": "fp8", "group_size": -2})
    assert daemon.metric("quantd_calls_total", rpc="Quantize") - before == (2 if is_whole else 22)
    w[1300, 7] = np.nan
    with refused("[1300, 7]"):
        client.quantize(w, **options)
