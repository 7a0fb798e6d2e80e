"""Top-k over lists of weights, and masks."""

import asyncio

import numpy as np
import pytest

import quantd
from checks import assert_identical, fails, refused
from daemons import Daemon
from frameworks import every_framework
from reference import F32

K = 128


def integers(rng, *shape):
    """Every device sums their products exactly, and many sums tie."""
    return rng.integers(-3, 4, shape).astype(np.float16)


def put(client, rows, *name, **options):
    return client.put(client.quantize(rows, "w16a16"), *name, **options)


def check_best(result, x, rows, k, allowed=True):
    scores = np.where(allowed, x.astype(F32) @ rows.astype(F32).T, -np.inf)
    scores = np.concatenate([scores, np.full((*scores.shape[:-1], k), -np.inf)], -1)
    order = np.argsort(-scores, kind="stable")[..., :k]
    best = np.take_along_axis(scores, order, -1)
    np.testing.assert_array_equal(result[1], np.where(np.isinf(best), -1, order))
    np.testing.assert_array_equal(result[0], best)


def masks(rng, queries, n):
    one_run = np.zeros(n, bool)
    one_run[n // 2 : n // 2 + 30] = True
    return {
        "half": rng.random(n) < 0.5,
        "one run": one_run,
        "the last row": np.arange(n) == n - 1,
        "nothing": np.zeros(n, bool),
        "each its own": rng.random((*queries, n)) < rng.random((*queries, 1)) ** 4,
    }


@pytest.mark.parametrize("k", [1, 10, 1024])
def test_indices_count_through_a_list_and_end_in_minus_one(client, rng, k):
    rows, x = integers(rng, 900, K), integers(rng, 2, 3, K)
    parts = [put(client, part, f"part{i}") for i, part in enumerate(np.split(rows, [3, 700]))]
    check_best(client.gemm(x, [parts[0], "part1", parts[2].id], top_k=k), x, rows, k)
    assert client.last_run.weight_ids == tuple(part.id for part in parts)
    check_best(client.gemm(x, parts[0], top_k=k), x, rows[:3], k)


def test_a_list_may_mix_schemes_and_keeps_each_bias(client, rng):
    rows, x, bias = integers(rng, 400, K), integers(rng, 3, K), 20 * integers(rng, 100)
    parts = [client.quantize_and_put(rows[:300], "w4a16")[0], put(client, rows[300:], bias=bias)]
    scores = np.hstack([client.gemm(x, part, out_dtype=F32) for part in parts])
    values, indices = client.gemm(x, parts, top_k=20, out_dtype=F32)
    np.testing.assert_allclose(values, np.sort(scores)[:, :-21:-1], rtol=1e-5)
    np.testing.assert_allclose(values, np.take_along_axis(scores, indices, 1), rtol=1e-5)


def test_the_parts_of_a_list_may_lie_on_different_devices(on_gpu, rng):
    rows, x = integers(rng, 1200, K), integers(rng, 4, K)
    devices = "0,0" if on_gpu else "cpu,cpu"
    with Daemon("--devices", devices) as daemon, quantd.connect(daemon.address) as client:
        parts = [put(client, part) for part in np.split(rows, [601])]
        # A GPU that is listed twice has less free memory the second time.
        assert on_gpu or parts[0].devices != parts[1].devices
        mask = rng.random(1200) < 0.5
        check_best(client.gemm(x, parts, top_k=50, mask=mask), x, rows, 50, mask)
        assert [client.get(part).devices for part in parts] == [part.devices for part in parts]


@pytest.mark.parametrize("queries", [(), (2, 3), (40,)])
@pytest.mark.parametrize("edges", [[], [5, 1283]], ids=["one weight", "a list"])
def test_excluded_rows_never_come_back(client, rng, queries, edges):
    rows, x = integers(rng, 3001, K), integers(rng, *queries, K)
    parts = [put(client, part) for part in np.split(rows, edges)]
    for mask in masks(rng, queries, len(rows)).values():
        for given in mask, np.packbits(mask, -1, bitorder="little"), quantd.Mask(mask):
            result = client.gemm(x, parts if edges else parts[0], top_k=40, mask=given)
            check_best(result, x, rows, 40, mask)


@every_framework
def test_an_attached_weight_takes_the_same_masks(client, rng, framework):
    rows, x = integers(rng, 3001, K), integers(rng, 2, 3, K)
    attached, make = client.attach(put(client, rows), framework.device), framework.make
    for mask in masks(rng, (2, 3), len(rows)).values():
        for given in mask, np.packbits(mask, -1, bitorder="little"):
            result = attached.gemm(make(x), top_k=40, mask=make(given))
            check_best([*map(framework.to_host, result)], x, rows, 40, mask)
    for words, wrong in ("mask.shape", mask[..., 1:]), ("mask.dtype", mask.astype(F32)):
        with refused(words):
            attached.gemm(make(x), top_k=4, mask=make(wrong))
    with refused("mask", "top_k"):
        attached.gemm(make(x), mask=make(mask))


def test_an_excluded_nan_does_not_count_as_the_largest(client, rng):
    rows, x, bias = integers(rng, 20, K), integers(rng, K), np.zeros(20, F32)
    bias[4] = np.nan
    weight, mask = put(client, rows), np.arange(20) != 4
    check_best(client.gemm(x, weight, bias=bias, top_k=20, mask=mask), x, rows, 20, mask)


def test_a_wrong_mask_is_refused(client, rng):
    weight, x = put(client, integers(rng, 100, K), "index"), integers(rng, 3, K)
    for matrix, mask in [
        (weight, np.ones(99, bool)),
        ([weight, weight], np.ones(100, bool)),
        ("index", np.ones(200, bool)),
        (weight, np.ones((2, 100), bool)),
        (weight, np.ones(100, np.uint8)),
        (weight, np.arange(100)),
        (weight, True),
        (weight, quantd.Mask(np.ones(99, bool))),
    ]:
        with refused("mask"):
            client.gemm(x, matrix, top_k=3, mask=mask)
    with refused("mask", "top_k"):
        client.gemm(x, weight, mask=np.ones(100, bool))


def test_an_index_grows_by_a_small_weight_that_is_replaced(client, daemon, rng):
    async def search():
        async with quantd.aio.connect(daemon.address) as other:
            return await other.gemm(x, ["base", "recent"], top_k=30, mask=alive)

    rows, x = integers(rng, 1030, K), integers(rng, 3, K)
    base, recent = put(client, rows[:1000], "base"), put(client, rows[1000:1010], "recent")
    for end in 1020, 1030:
        more = client.quantize(rows[end - 10 : end], "w16a16")
        old, recent = recent, client.put([recent, more], "recent", replaces=recent)
        alive = rng.random(end) < 0.9
        check_best(before := asyncio.run(search()), x, rows[:end], 30, alive)
    with fails("FAILED_PRECONDITION"):
        client.put([old, more], "recent", replaces=old)
    merged = client.put([base, recent], "base", replaces=base)
    assert_identical(client.gemm(x, merged, top_k=30, mask=alive)[1], before[1])
