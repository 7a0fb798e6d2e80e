"""Several layers or weights in one call, top-k, and weights from chunks of rows."""

import math
import time

import numpy as np
import pytest

import quantd
import raw
from checks import assert_identical, assert_same_matrix, eventually, refused
from daemons import Daemon
from quantd import Layer
from reference import BF16, F16
from samples import normal


def silu(v):
    return v / (1 + np.exp(-v))


ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "gelu": lambda v: v * (1 + np.vectorize(math.erf)(v / math.sqrt(2))) / 2,
    "silu": silu,
    "gated_silu": lambda v: silu(v[..., :32]) * v[..., 32:],
}


def kept(client, rng, n, k, **options):
    return client.put(client.quantize(normal(rng, n, k), "w4a16"), **options)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_layer_applies_its_bias_and_then_its_activation(client, rng, name):
    weight, bias = kept(client, rng, 64, 128), normal(rng, 64)
    x = normal(rng, 2, 3, 128).astype(np.float32)
    y = client.chain(x, [Layer(weight, bias=bias, activation=name)])
    expected = ACTIVATIONS[name](client.gemm(x, weight, bias=bias).astype(np.float64))
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


def test_a_chain_gives_the_bits_of_its_layers_called_one_by_one(client, rng):
    gate, up = kept(client, rng, 256, 128), kept(client, rng, 256, 128, name="up")
    down, x = kept(client, rng, 128, 256, bias=normal(rng, 128)), normal(rng, 5, 128)
    first, last = Layer([gate, "up"], activation="gated_silu"), {"out_dtype": "float32"}
    hidden = client.chain(x, [Layer([gate, up], activation="gated_silu")])
    y = client.chain(x, [first, down], out_scale=2, **last)
    assert_identical(y, client.gemm(hidden, down, out_scale=2, **last))
    with refused("layers[1]"):
        client.chain(x, [first, up])
    with refused("activation", "gelu"):
        client.chain(x, [Layer(up, activation="tanh")])


def test_a_list_of_weights_gives_a_list_of_results(client, rng):
    weights = [kept(client, rng, n, 128, name=f"w{n}") for n in (64, 8, 24)]
    x = normal(rng, 3, 128)
    for y, weight in zip(client.gemm(x, [weights[0], "w8", "w24"]), weights, strict=True):
        assert_identical(y, client.gemm(x, weight))


@pytest.mark.parametrize("k", [1, 10, 1024])
def test_top_k_is_the_start_of_a_stable_sort(client, rng, k):
    q = client.quantize(np.tile(normal(rng, 700, 128), (2, 1)), "w4a16")  # Every score twice.
    x = normal(rng, 2, 3, 128)
    for matrix in (q, client.put(q)):
        scores = client.gemm(x, matrix, out_dtype="float32")
        values, indices = client.gemm(x, matrix, top_k=k)
        assert_identical(indices, np.argsort(-scores, axis=-1, kind="stable")[..., :k])
        assert_identical(values, np.take_along_axis(scores, indices, -1).astype(x.dtype))
    for bad in (0, 1025):
        with refused("top_k"):
            client.gemm(x, q, top_k=bad)


def test_top_k_ranks_sums_that_overflow_the_type_of_x(client):
    rows = np.arange(128, dtype=F16)[:, None] * np.ones(256, F16)
    x = np.full((1, 256), 127, F16)
    _, indices = client.gemm(x, client.quantize(rows, "w16a16"), top_k=3)
    assert indices.tolist() == [[127, 126, 125]]


def test_top_k_tells_apart_rows_whose_scores_are_one_bfloat16(client, rng):
    rows = 1 + normal(rng, 500, 384, sigma=0.05, dtype=np.float32)
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(BF16)
    x = rows[:64]
    _, indices = client.gemm(x, client.quantize(rows, "w16a16"), top_k=1)
    scores = x.astype(float) @ rows.astype(float).T
    assert np.take_along_axis(scores, indices, 1)[:, 0] == pytest.approx(scores.max(1), abs=1e-5)


def test_top_k_answers_floats_in_floats(stub):
    reply = raw.gemm(stub, top_k=2)
    assert (reply.y.floats, reply.indices.floats) == ([56, 34], [2, 1])


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8", "w8a8", "nvfp4"])
def test_a_weight_from_chunks_is_that_of_the_whole(client, daemon, rng, scheme):
    w, buffers = normal(rng, 200, 256), daemon.metric("quantd_buffers")
    whole = client.quantize(w, scheme)
    options = {"tensor_scale": whole.tensor_scale}
    chunks = (w[start : start + 64] for start in range(0, 200, 64))
    weight = client.put_rows(chunks, scheme, "w", bias=np.ones(200), **options)
    assert (weight.name, weight.has_bias) == ("w", True)
    assert_same_matrix(client.fetch(weight), whole)
    assert daemon.metric("quantd_buffers") == buffers


def test_w4afp8_is_built_from_chunks_under_one_tensor_scale(client, rng):
    w = normal(rng, 48, 256)
    whole = client.quantize(w, "w4afp8")
    weight = client.put_rows(np.split(w, 3), "w4afp8", tensor_scale=whole.tensor_scale)
    assert_same_matrix(client.fetch(weight), whole)


def test_chunks_that_make_no_weight_are_refused_and_leave_nothing(client, daemon, rng):
    buffers = daemon.metric("quantd_buffers")
    with refused("tensor_scale"):
        client.put_rows([normal(rng, 8, 32), normal(rng, 8, 32) * 2], "nvfp4")
    with refused("block 1"):
        client.put_rows([normal(rng, 8, 32), normal(rng, 8, 64)], "w8a8")
    with refused("blocks"):
        client.put_rows([], "w8a8")
    assert (client.list_weights(), daemon.metric("quantd_buffers")) == ([], buffers)


@pytest.mark.long
def test_a_slow_source_of_chunks_outlasts_the_buffers_lease(rng):
    def slowly():
        for _ in range(14):
            time.sleep(0.25)
            yield normal(rng, 1, 32)

    flags = ["--devices", "cpu", "--buffer-lease", "3"]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        assert client.put_rows(slowly(), "w8a8").shape == (14, 32)
        eventually(lambda: daemon.metric("quantd_buffers") == 0)


def test_replicas_put_a_weight_on_several_devices():
    with quantd.local("cpu,cpu") as client:
        weight = client.put(client.quantize([[3]], "w16a16"), replicas=2)
        assert (weight.replicas, sorted(weight.devices)) == (2, ["cpu", "cpu#2"])
