"""The API as a caller sees it who has only the proto."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import raw
from checks import rpc_fails
from quantd.v1 import service_pb2 as api
from quantd.v1 import tensor_pb2
from quantd.v1.tensor_pb2 import DATA_TYPE_FLOAT16, DATA_TYPE_FLOAT32, DATA_TYPE_INT8
from raw import create_weight, floats, gemm, small_matrix


def test_a_first_call_needs_only_lists_of_floats(stub):
    reply = gemm(stub, bias=floats([0.5, 0, 0]))
    assert (reply.y.shape, reply.y.floats) == ([1, 3], [12.5, 34, 56])
    assert reply.run.device
    assert reply.run.kernel
    assert 0 < reply.run.kernel_seconds <= reply.run.total_seconds


def test_bytes_are_answered_in_bytes_unless_floats_are_asked_for(stub):
    x = {"dtype": DATA_TYPE_FLOAT16, "shape": [2], "data": np.float16([10, 1]).tobytes()}
    assert gemm(stub, x=x).y.data == np.float16([12, 34, 56]).tobytes()
    assert gemm(stub, x=x, delivery=tensor_pb2.DELIVERY_FLOATS).y.floats == [12, 34, 56]


def test_a_reply_in_floats_can_be_sent_back(stub):
    as_floats = {"delivery": tensor_pb2.DELIVERY_FLOATS}
    w = [[-7, 0, 3, 7]]
    request = api.QuantizeRequest(sources=[floats(w)], scheme={"name": "w4a16"}, **as_floats)
    result = stub.Quantize(request).results[0]
    reply = stub.Dequantize(api.DequantizeRequest(quantized=result.quantized, **as_floats))
    assert abs(np.array(reply.tensor.floats) - w).max() == pytest.approx(result.loss.max_abs_error)
    assert result.loss.max_abs_error <= 0.5


def test_a_result_in_a_buffer_feeds_the_next_call(stub):
    y = gemm(stub, delivery=tensor_pb2.DELIVERY_BUFFER).y
    assert not y.data
    ones = {"dtype": DATA_TYPE_FLOAT16, **floats([[1, 1, 1]])}
    total = gemm(stub, x=y, quantized=small_matrix(shape=[1, 3], codes=ones)).y
    assert np.frombuffer(total.data, np.float32).tolist() == [102]
    raw.delete_buffer(stub, y.buffer.id)


def test_a_large_result_comes_in_a_buffer_and_never_as_floats(stub):
    x = {
        "dtype": DATA_TYPE_FLOAT32,
        "shape": [400_000, 2],
        "data": np.ones(800_000, "f4").tobytes(),
    }
    y = gemm(stub, x=x).y
    chunks = list(raw.chunks(stub, y.buffer.id, y.buffer.offset))
    raw.delete_buffer(stub, y.buffer.id)
    assert max(len(chunk.data) for chunk in chunks) <= raw.CHUNK
    assert b"".join(chunk.data for chunk in chunks) == np.float32([3, 7, 11]).tobytes() * 400_000
    with rpc_fails("INVALID_ARGUMENT", "delivery"):
        gemm(stub, x=x, delivery=tensor_pb2.DELIVERY_FLOATS)


def test_quantize_can_keep_its_results_as_one_weight(stub, client):
    request = api.QuantizeRequest(
        sources=[floats([[1, 2]]), floats([[3, 4]])],
        scheme={"name": "w16a16"},
        keep={"name": "kept", "bias": floats([100, 200])},
    )
    reply = stub.Quantize(request)
    assert not reply.results[0].HasField("quantized")
    assert client.get("kept").id == reply.weight.id
    assert client.gemm([10, 1], "kept").tolist() == [112, 234]


def test_a_repeated_request_id_changes_nothing(stub, client):
    first = create_weight(stub, name="a", request_id="once")
    assert create_weight(stub, name="a", request_id="once") == first
    assert [weight.id for weight in client.list_weights()] == [first.id]


def test_pages_hold_every_weight_once_in_order(stub, client):
    ids, listed, token = sorted(create_weight(stub).id for _ in range(5)), [], ""
    for size in (2, 2, 1):
        page = stub.ListWeights(api.ListWeightsRequest(page_size=2, page_token=token))
        assert len(page.weights) == size
        listed += [weight.id for weight in page.weights]
        token = page.next_page_token
    assert (listed, token) == (ids, "")


def x_with(**fields):
    return {"x": {"dtype": DATA_TYPE_FLOAT32, "shape": [1, 2], **fields}}


def quantize(**changes):
    return {"sources": [floats([[1, 2]])], "scheme": {"name": "w4a16"}, **changes}


BAD_GEMMS = {
    "no x": ({"x": None}, "x"),
    "no matrix": ({"quantized": None}, "matrix"),
    "an empty reference": ({"quantized": None, "weight": {}}, "weight"),
    "too few bytes": (x_with(data=b"1234"), "x.data"),
    "too many floats": (x_with(floats=[1, 2, 3]), "x.floats"),
    "no elements": (x_with(), "x"),
    "bytes and floats": (x_with(data=bytes(8), floats=[1, 2]), "x"),
    "bytes of no type": (x_with(dtype=0, data=bytes(8)), "x.dtype"),
    "an unknown type": (x_with(dtype=99, data=bytes(8)), "99"),
    "integer activations": (x_with(dtype=DATA_TYPE_INT8, data=bytes(2)), "int8"),
    "a fraction as an integer": (x_with(dtype=DATA_TYPE_INT8, floats=[1, 0.5]), "0.5"),
    "a negative extent": (x_with(shape=[-1, 2]), "x.shape"),
    "an overflowing shape": (x_with(shape=[2**32, 2**32]), "x.shape"),
    "nine axes": (x_with(shape=[1] * 8 + [2], floats=[1, 2]), "x.shape"),
    "a scalar": (x_with(shape=[], floats=[1]), "x.shape"),
    "the wrong K": ({"x": floats([[1, 2, 3]])}, "[1, 3]"),
    "a short bias": ({"bias": floats([1])}, "bias"),
    "an integer result": ({"out_dtype": DATA_TYPE_INT8}, "out_dtype"),
    "an unknown delivery": ({"delivery": 99}, "delivery"),
    "an unknown scaling": ({"input_scaling": 99}, "input_scaling"),
    "a needless input scale": ({"input_scale": 2}, "input_scale"),
    "a NaN out scale": ({"out_scale": np.nan}, "out_scale"),
    "codes of another shape": ({"quantized": small_matrix(shape=[4, 2])}, "codes"),
    "a vast matrix": ({"quantized": small_matrix(shape=[2**32, 2**32])}, "shape"),
    "no codes": ({"quantized": small_matrix(codes=None)}, "codes"),
    "a top-k past the limit": ({"top_k": 1025}, "top_k"),
    "a negative top-k": ({"top_k": -1}, "top_k"),
    "an empty chain": ({"quantized": None, "chain": {}}, "chain.layers"),
    "a layer without weights": ({"quantized": None, "chain": {"layers": [{}]}}, "weights"),
    "a nameless weight in a layer": (
        {"quantized": None, "chain": {"layers": [{"weights": [{}]}]}},
        "chain.layers[0].weights",
    ),
    "an unknown activation": (
        {"quantized": None, "chain": {"layers": [{"activation": 99}]}},
        "chain.layers[0].activation",
    ),
    "a bias beside a chain": (
        {"quantized": None, "chain": {"layers": [{}]}, "bias": floats([1])},
        "bias",
    ),
    "stray scales": ({"quantized": small_matrix(scales=floats([[1]] * 3))}, "scales"),
}
BAD_REQUESTS = {
    **{
        f"Gemm: {name}": ({"x": floats([[1, 2]]), "quantized": small_matrix(), **changes}, word)
        for name, (changes, word) in BAD_GEMMS.items()
    },
    "Quantize: no sources": (quantize(sources=[]), "sources"),
    "Quantize: a vector": (quantize(sources=[floats([1, 2])]), "sources[0]"),
    "Quantize: no rows": (quantize(sources=[floats(np.zeros((0, 4)))]), "shape"),
    "Quantize: no scheme": (quantize(scheme=None), "scheme"),
    "Quantize: an unknown scheme": (quantize(scheme={"name": "w3a3"}), "w3a3"),
    "Quantize: an unknown sparsity": (
        quantize(scheme={"name": "w4a16", "sparsity": 9}),
        "sparsity",
    ),
    "Quantize: a negative group": (quantize(scheme={"name": "w4a16", "group_size": -2}), "-2"),
    "Quantize: an unknown rule": (quantize(rule="guess"), "guess"),
    "Quantize: an unknown method": (quantize(method="guess"), "guess"),
    "Quantize: a share above one": (quantize(prune_share=2), "prune_share"),
    "Pack: an unknown layout": ({"quantized": small_matrix(), "layout": "zip"}, "zip"),
    "Pack: the wrong layout": ({"quantized": small_matrix(), "layout": "awq"}, "awq"),
    "Unpack: a missing tensor": ({"layout": "awq"}, "qweight"),
    "Dequantize: to integers": ({"quantized": small_matrix(), "dtype": DATA_TYPE_INT8}, "dtype"),
    "CreateWeight: no blocks": ({}, "blocks"),
    "CreateWeight: a control character": (
        {"blocks": [small_matrix()], "options": {"name": "a\nb"}},
        "name",
    ),
    "CreateWeight: too many replicas": (
        {"blocks": [small_matrix()], "options": {"replicas": 99}},
        "replicas",
    ),
    "GetWeight: no key": ({}, "weight"),
    "ListWeights: a negative page": ({"page_size": -1}, "page_size"),
    "ListWeights: a made-up token": ({"page_token": "?"}, "page_token"),
    "CreateBuffer: no bytes": ({}, "size_bytes"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_bad_input_is_refused_by_name_and_the_next_call_succeeds(stub, case):
    rpc, (fields, word) = case.split(":")[0], BAD_REQUESTS[case]
    with rpc_fails("INVALID_ARGUMENT", word):
        getattr(stub, rpc)(getattr(api, f"{rpc}Request")(**fields))
    assert gemm(stub).y.floats == [12, 34, 56]


def test_bytes_that_are_no_message_are_refused(daemon, stub):
    with rpc_fails("INTERNAL"):
        daemon.channel.unary_unary("/quantd.v1.QuantService/Gemm")(b"\xff\xff\xff")
    assert gemm(stub).y.floats == [12, 34, 56]


def test_health_is_serving_for_the_daemon_and_its_service_only(daemon):
    def check(service):
        request = b"\n" + bytes([len(service)]) + service
        return daemon.channel.unary_unary("/grpc.health.v1.Health/Check")(request)

    serving = b"\x08\x01"
    assert check(b"") == check(b"quantd.v1.QuantService") == serving
    with rpc_fails("NOT_FOUND"):
        check(b"other")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_reflection_lets_grpcurl_call_without_the_proto(daemon, client):
    def grpcurl(argument):
        return subprocess.check_output(
            ["grpcurl", "-plaintext", daemon.address, argument], text=True
        )

    assert {"quantd.v1.QuantService", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    info = json.loads(grpcurl("quantd.v1.QuantService/GetServerInfo"))
    assert info["version"] == client.info().version
