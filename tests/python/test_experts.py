"""Matrices with experts, and Moe, through the daemon."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
from checks import assert_identical, assert_same_matrix, eventually, refused
from daemons import Daemon, Puppet
from experts import (
    EXPERTS,
    GATED,
    HIDDEN,
    PLAIN,
    ROUTINGS,
    ExpertLayer,
    check_grouped,
    every_dense_scheme,
    expert_of,
    random_experts,
    routes,
)
from reference import BF16, F32
from samples import normal


@every_dense_scheme
def test_each_expert_is_quantized_and_expanded_as_it_would_be_alone(client, rng, scheme):
    w = random_experts(rng, 64, 128)
    q = client.quantize(w, **scheme)
    floats = client.dequantize(q)
    assert q.shape == floats.shape == w.shape
    for expert in range(EXPERTS):
        alone = client.quantize(w[expert], **scheme)
        assert_identical(expert_of(q, expert).codes, alone.codes)
        assert_identical(floats[expert], client.dequantize(alone))


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("w4a16", "gptq"), ("w4a16", "compressed_tensors"), ("mxfp4", "mxfp4"), ("nvfp4", "modelopt")],
)
def test_experts_are_packed_along_a_leading_axis_and_come_back(client, rng, scheme, layout):
    q = client.quantize(random_experts(rng, 64, 128), scheme)
    packed = client.pack(q, layout)
    for name, alone in client.pack(expert_of(q, 3), layout).items():
        if alone.ndim == 2:
            assert_identical(packed[name][3], alone, name)
    again = client.unpack(packed, layout, q.shape, scheme=scheme)
    assert_identical(client.dequantize(again), client.dequantize(q))


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4"])
def test_bands_of_experts_make_the_weight_that_all_at_once_do(client, rng, scheme):
    w, bias = random_experts(rng, 64, 128), normal(rng, EXPERTS, 64, dtype=F32)
    whole, _ = client.quantize_and_put(w, scheme, bias=bias)
    assert (whole.shape, whole.has_bias) == (w.shape, True)
    bands = [np.s_[:2], np.s_[2:3], np.s_[3:]]
    blocks = [dataclasses.replace(client.quantize(w[b], scheme), bias=bias[b]) for b in bands]
    for weight in client.put(blocks), client.put_rows((w[b] for b in bands), scheme, bias=bias):
        assert_identical(client.dequantize(weight), client.dequantize(whole))
        assert_identical(client.fetch(weight).bias, bias)


def test_experts_are_the_same_after_a_restart(rng, tmp_path):
    with Daemon("--store", tmp_path) as daemon, quantd.connect(daemon.address) as client:
        layer = ExpertLayer.put(client, rng, "nvfp4")
    x, (ids, weights) = normal(rng, 3, HIDDEN), routes(rng, 3)
    with Daemon("--store", tmp_path) as daemon, quantd.connect(daemon.address) as client:
        assert_same_matrix(client.fetch(layer.up), layer.matrices[0])
        layer.check(layer.run(client, x, ids, weights), x, ids, weights)


@every_dense_scheme
def test_each_row_meets_its_own_expert(client, rng, scheme):
    w, bias = random_experts(rng, 96, 256), normal(rng, EXPERTS, 96)
    weight, _ = client.quantize_and_put(w, bias=bias, **scheme)
    q = client.fetch(weight)
    for shape, matrix in ((1,), weight), ((2, 9), q), ((150,), weight):
        x, ids = normal(rng, *shape, 256), rng.integers(-1, EXPERTS, shape)
        y = client.gemm(x, matrix, expert_ids=ids)
        check_grouped(y, x, q, ids, client.last_run.kernel)


@every_dense_scheme
def test_a_layer_is_the_weighted_sum_of_its_experts(client, rng, scheme):
    layer = ExpertLayer.put(client, rng, **scheme)
    for shape in (1,), (2, 9), (150,):
        x, (ids, weights) = normal(rng, *shape, HIDDEN), routes(rng, *shape)
        layer.check(layer.run(client, x, ids, weights), x, ids, weights)
    assert client.last_run.weight_ids == (layer.up.id, layer.down.id)


@pytest.mark.parametrize("tokens", [1, 700])
def test_repeated_local_calls_take_the_short_way_with_their_own_routes(rng, tokens):
    with quantd.local() as client:
        layer = ExpertLayer.put(client, rng)
        for turn in range(4):
            x, (ids, weights) = normal(rng, tokens, HIDDEN), routes(rng, tokens)
            arguments = x, layer.up, layer.down, np.asfortranarray(ids), weights[:, ::-1]
            expected = client.moe(*arguments, timeout=60)
            assert_identical(client.moe(*arguments), expected)
            if turn > 0:
                assert_identical(client._repeats.moe(arguments, {}), expected)
        other = client.moe(*arguments, activation="gated_gelu")
        assert_identical(other, client.moe(*arguments, activation="gated_gelu", timeout=60))
        with refused("expert_ids"):
            client.moe(*arguments[:3], np.full_like(ids, EXPERTS), weights)


@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_every_activation_has_its_formula_in_every_type(client, rng, activation):
    layer = ExpertLayer.put(client, rng, activation=activation)
    for dtype in np.float16, BF16, F32:
        x, (ids, weights) = normal(rng, 6, HIDDEN, sigma=3, dtype=dtype), routes(rng, 6, top=3)
        y = layer.run(client, x, ids.astype(np.int32), weights.astype(dtype))
        layer.check(y, x, ids, weights.astype(dtype).astype(F32))


@pytest.mark.parametrize("ids", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_any_routing_is_right(client, rng, scheme, ids):
    layer = ExpertLayer.put(client, rng, scheme)
    x, weights = rng.normal(size=(len(ids), HIDDEN)).astype("f2"), rng.uniform(0.2, 1, ids.shape)
    layer.check(layer.run(client, x, ids, weights), x, ids, weights)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8", "nvfp4", "mxfp4afp8"])
def test_a_tokens_bits_depend_neither_on_the_others_nor_on_a_nan_among_them(client, rng, scheme):
    layer = ExpertLayer.put(client, rng, scheme)
    x, (ids, weights) = normal(rng, 32, HIDDEN), routes(rng, 32)
    x[7, 100] = np.nan
    y = layer.run(client, x, ids, weights)
    assert np.isnan(y[7]).all()
    assert np.isfinite(np.delete(y, 7, 0)).all()
    for token in 0, 8, 31:
        assert_identical(layer.run(client, x[token], ids[token], weights[token]), y[token])


def test_a_mistake_is_refused_by_its_name(client, rng):
    layer = ExpertLayer.put(client, rng)
    up, down, x, (ids, weights) = layer.up, layer.down, normal(rng, 3, HIDDEN), routes(rng, 3)
    plain, _ = client.quantize_and_put(normal(rng, 256, HIDDEN), "w4a16")
    mistakes = [
        ("expert_ids", lambda: layer.run(client, x, np.full_like(ids, EXPERTS), weights)),
        ("-2", lambda: layer.run(client, x, np.full_like(ids, -2), weights)),
        (str(2**32), lambda: layer.run(client, x, np.full_like(ids, 2**32), weights)),
        ("expert_ids", lambda: layer.run(client, x, ids[:2], weights[:2])),
        ("expert_ids", lambda: layer.run(client, x, weights, weights)),
        ("expert_ids", lambda: layer.run(client, x, None, weights)),
        ("expert_weights", lambda: layer.run(client, x, ids, weights[:, :1])),
        ("activation", lambda: client.moe(x, up, down, ids, weights, activation="tanh")),
        ("down", lambda: client.moe(x, up, down, ids, weights, activation="relu")),
        ("experts", lambda: client.moe(x, plain, down, ids, weights)),
        ("expert_ids", lambda: client.gemm(x, up)),
        ("expert_ids", lambda: client.gemm(x, up, expert_ids=[0, 1, EXPERTS])),
        ("expert_ids", lambda: client.gemm(x, plain, expert_ids=[0, 0, 0])),
        ("spars", lambda: client.quantize(random_experts(rng, 64, 128), "w4a16", sparsity="2:4")),
    ]
    for word, mistake in mistakes:
        with refused(word):
            mistake()
    layer.check(layer.run(client, x, ids, weights), x, ids, weights)


def test_streams_the_local_path_and_asyncio_give_the_same_bits(rng, tmp_path):
    socket = tmp_path / "local"

    async def by_name(address, **options):
        async with quantd.aio.connect(address, **options) as client:
            return await client.moe(x, "up", "down", ids, weights)

    with Daemon("--local-socket", socket) as daemon, quantd.connect(daemon.address) as client:
        layer = ExpertLayer.put(client, rng)
        client.put(layer.up, "up"), client.put(layer.down, "down")
        x, (ids, weights) = normal(rng, 4, HIDDEN), routes(rng, 4)
        layer.check(y := layer.run(client, x, ids, weights), x, ids, weights)
        with quantd.connect(daemon.address, local_socket=socket) as near:
            assert_identical(layer.run(near, x, ids, weights), y)
        assert_identical(asyncio.run(by_name(daemon.address, local_socket=socket)), y)
        assert not daemon.metric("quantd_calls_total", rpc="Moe")
        assert_identical(asyncio.run(by_name(daemon.address)), y)
        assert daemon.metric("quantd_calls_total", rpc="Moe", status="OK") == 1


def test_many_tokens_travel_in_a_buffer(client, rng):
    layer = ExpertLayer.put(client, rng)
    x, (ids, weights) = normal(rng, 4200, HIDDEN, dtype=F32), routes(rng, 4200, top=1)
    layer.check(layer.run(client, x, ids, weights), x, ids, weights)


def test_waiting_callers_run_as_one_and_keep_their_bits(rng, tmp_path):
    def call(arguments):
        return layer.run(client, *arguments), client.last_run.batch_calls

    with Puppet(tmp_path) as daemon, quantd.connect(daemon.address) as client:
        layer = ExpertLayer.put(client, rng)
        calls = [(normal(rng, 2, HIDDEN), *routes(rng, 2)) for _ in range(5)]
        other = ExpertLayer.put(client, rng)
        with ThreadPoolExecutor(1 + len(calls)) as pool:
            with daemon.held():
                # Of other weights, or it might take some of them along as it starts.
                pool.submit(other.run, client, *calls[0])
                eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
                results = pool.map(call, calls)
                eventually(lambda: daemon.metric("quantd_queue_depth") == 1 + len(calls))
            ys, sizes = zip(*results, strict=True)
        assert sizes == (5, 5, 5, 5, 5)
        for y, arguments in zip(ys, calls, strict=True):
            assert_identical(y, layer.run(client, *arguments))
