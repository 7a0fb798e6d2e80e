"""Shapes and numbers that have broken other tools of this kind."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
import reference
from checks import assert_identical, assert_same_values, assert_serves, refused
from daemons import Daemon
from reference import BF16, F16, F32, check_gemm, checked_gemm
from samples import every_scheme, normal


@pytest.mark.parametrize("group_size", [128, 32])
def test_a_short_last_group_is_right(client, rng, group_size):
    w = normal(rng, 64, 7392)
    q = client.quantize(w, "w4a16", group_size=group_size)
    # Half a step, of a range that has seven on either side.
    assert abs(reference.dequantize(q) - w).max() <= abs(w).max() / 7 * 0.51
    checked_gemm(client, normal(rng, 5, 7392), q)


def test_a_layout_without_short_groups_refuses_naming_k_and_g(client, rng):
    q = client.quantize(normal(rng, 64, 7392), "w4a16", group_size=128)
    with refused("7392", "128"):
        client.pack(q, "awq")
    again = client.unpack(client.pack(q, "gptq"), "gptq", group_size=128)
    assert_identical(client.dequantize(again), client.dequantize(q))


def test_an_accepted_weight_works_for_every_m(client, rng):
    q = client.quantize(normal(rng, 2880, 2880), "w4a16", group_size=32)
    weight = client.put(q)
    for m in (1, 17, 65, 1025):
        checked_gemm(client, normal(rng, m, 2880), q, weight)


@pytest.mark.parametrize("name", ["w4a16", "w8a8", "w16a16"])
@pytest.mark.parametrize("n", [1152, 72])
def test_two_of_four_takes_shapes_that_foreign_layouts_do_not(client, rng, name, n):
    q = client.quantize(normal(rng, n, 256), name, sparsity="2:4")
    checked_gemm(client, normal(rng, 9, 256), q)


@every_scheme
def test_no_rows_in_gives_no_rows_out(client, rng, scheme):
    weight = client.put(client.quantize(normal(rng, 32, 2048), **scheme))
    assert client.gemm(np.zeros((0, 2048), F16), weight).shape == (0, 32)
    assert client.gemm(np.zeros((3, 0, 2048), F16), weight).shape == (3, 0, 32)


def act_order_matrix(rng):
    return quantd.Quantized(
        scheme="w4a16",
        shape=(64, 256),
        group_size=32,
        codes=rng.integers(0, 256, (64, 128), np.uint8),
        scales=np.tile(0.5 ** np.arange(8), (64, 1)).astype(F16),
        g_idx=rng.permutation(256) // 32,
    )


def test_act_order_times_the_identity_is_the_transpose(client, rng):
    q = act_order_matrix(rng)
    expected = (reference.nibbles(q.codes) - 8.0) * 0.5**q.g_idx
    assert_same_values(client.dequantize(q), expected)
    assert_same_values(client.gemm(np.eye(256, dtype=F16), q), expected.T)


@pytest.mark.parametrize("group", [8, -1])
def test_a_group_index_out_of_range_is_refused(client, rng, group):
    q = act_order_matrix(rng)
    q.g_idx[200] = group
    with refused("g_idx", "200", str(group)):
        client.gemm(np.eye(256, dtype=F16), q)
    with refused("g_idx", "200", str(group)):
        client.quantize(normal(rng, 64, 256), "w4a16", group_size=32, g_idx=q.g_idx)
    assert_serves(client)


@pytest.mark.parametrize(("layout", "word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_each_gptq_version_has_its_own_zero_point(client, layout, word):
    tensors = {
        "qweight": np.full((16, 32), 0x88888888, np.uint32),
        "qzeros": np.full((1, 4), word, np.uint32),
        "scales": np.ones((1, 32), F16),
    }
    assert_same_values(client.dequantize(client.unpack(tensors, layout)), np.zeros((32, 128)))


def test_both_conventions_of_nvfp4s_tensor_scale_give_the_same_values(client, rng):
    q = client.quantize(normal(rng, 32, 64), "nvfp4")
    multiplying = {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": 0.25}
    dividing = {"weight_packed": q.codes, "weight_scale": q.scales, "weight_global_scale": [4.0]}
    expected = reference.dequantize(dataclasses.replace(q, tensor_scale=None)) / 4
    for tensors, layout in [(multiplying, "modelopt"), (dividing, "compressed_tensors")]:
        assert_same_values(client.dequantize(client.unpack(tensors, layout)), expected)


@pytest.mark.parametrize("x_dtype", [F16, BF16, F32])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(F16, 1e-7), (F16, 1e3), (BF16, 1e-8), (BF16, 1e5), (F32, 1e-8)]
)
def test_scales_of_any_type_and_size_serve_any_input(client, rng, x_dtype, dtype, scale):
    q = client.quantize(normal(rng, 64, 256), "w4a16")
    q = dataclasses.replace(q, scales=np.full((64, 2), scale, dtype))
    y = checked_gemm(client, normal(rng, 4, 256, dtype=x_dtype), q, out_dtype=F32)
    assert np.isfinite(y).all()
    assert abs(y).max() > scale


def test_weights_that_would_overflow_the_asked_type_are_refused(client, rng):
    q = client.quantize(normal(rng, 8, 128, sigma=1e5, dtype=BF16), "w4a16")
    with refused("float16"):
        client.dequantize(q, "float16")


@pytest.mark.parametrize("sigma", [2e-4, 1e3])
def test_w4afp8_is_as_accurate_at_any_magnitude(client, rng, sigma):
    w, x = normal(rng, 128, 512, dtype=F32), normal(rng, 16, 512)

    def error(w):
        exact = x.astype(float) @ w.T
        y = client.gemm(x, client.quantize(w, "w4afp8"), out_dtype=F32)
        return np.linalg.norm(y - exact) / np.linalg.norm(exact)

    assert error(w * F32(sigma)) == pytest.approx(error(w), rel=0.02)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_loss_tells_of_weights_that_one_outlier_pushes_out_of_e4m3(client, rng, symmetric):
    w = normal(rng, 64, 256, dtype=F32)
    w[0, 0] = 1e6
    with pytest.warns(quantd.Note, match="of 64 rows.*more than 50% off"):
        q = client.quantize(w, "w4afp8", symmetric=symmetric)
    error = client.gemm(np.eye(256, dtype=F32), q).T.astype(float) - w
    assert q.loss.relative_rms_error == pytest.approx(np.linalg.norm(error) / 1e6, rel=0.01)


@pytest.mark.parametrize("scheme", ["w4a8", "w8a8"])
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("sigma", [1e-5, 1e-6])
def test_small_activations_lose_no_more_than_large_ones(client, rng, scheme, dtype, sigma):
    q, x = (
        client.quantize(normal(rng, 64, 256), scheme),
        normal(rng, 4, 256, sigma=sigma, dtype=dtype),
    )
    exact = x.astype(float) @ reference.multiplied(q).T
    y = checked_gemm(client, x, q, out_dtype=F32)
    assert np.linalg.norm(y - exact) < 0.012 * np.linalg.norm(exact)


@every_scheme
def test_zeros_stay_exact_zeros_with_finite_scales(client, rng, scheme):
    w, x = normal(rng, 64, 256), normal(rng, 3, 256)
    w[:32, :128], x[1] = 0, 0
    for matrix in (w, np.zeros_like(w)):
        q = client.quantize(matrix, **scheme)
        for scales in (q.scales, q.channel_scales):
            assert scales is None or np.isfinite(scales.astype(F32)).all()
        assert not client.dequantize(q)[matrix == 0][: 32 * 128].any()
        assert not checked_gemm(client, x, q)[1].any()
    assert not client.gemm(x, q).any()


@every_scheme
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused_with_its_position(client, rng, scheme, value):
    w = normal(rng, 32, 128)
    w[5, 77] = value
    with refused("[5, 77]"):
        client.quantize(w, **scheme)
    assert_serves(client)


@every_scheme
def test_a_nan_in_x_fills_its_own_row_and_no_other(client, rng, scheme):
    weight, x = client.put(client.quantize(normal(rng, 64, 256), **scheme)), normal(rng, 4, 256)
    x[2] = 0
    clean = client.gemm(x, weight)
    poisoned = x.copy()
    poisoned[2, 77] = np.nan
    y = client.gemm(poisoned, weight)
    assert np.isnan(y[2]).all()
    assert_identical(y[[0, 1, 3]], clean[[0, 1, 3]])
    assert_identical(client.gemm(x, weight), clean)


def test_results_do_not_depend_on_what_scratch_memory_held(client, rng):
    w, x = normal(rng, 136, 96), normal(rng, 3, 96)

    def run(client):
        q = client.quantize(w, "nvfp4", rule="trtllm")
        return checked_gemm(client, x, q), client.pack(q, "trtllm")["weight_scale_swizzled"]

    with Daemon() as fresh, quantd.connect(fresh.address) as first_caller:
        expected = run(first_caller)
    dirt = np.full((512, 512), 0x7F7F, np.uint16).view(BF16)
    client.gemm(dirt, client.quantize(dirt, "w16a16"))
    client.gemm(dirt.view(F16), client.quantize(normal(rng, 512, 512), "nvfp4"))
    y, swizzled = run(client)
    assert_identical(y, expected[0])
    assert_identical(swizzled, expected[1])
    assert np.count_nonzero(swizzled.view(np.uint8)) == 136 * 96 // 16


def test_a_long_sum_gives_the_same_bytes_under_load(client, rng):
    q, x = client.quantize(normal(rng, 256, 16384), "w4a16"), normal(rng, 1, 16384)
    weight, other = client.put(q), normal(rng, 40, 16384)

    def call(i):
        if i % 10 == 0:
            client.gemm(other, weight)
        return client.gemm(x, weight, out_dtype=F32).tobytes()

    with ThreadPoolExecutor(8) as pool:
        (result,) = set(pool.map(call, range(200)))
    check_gemm(np.frombuffer(result, F32).reshape(1, 256), x, q)


def test_kernels_fit_the_smallest_shared_memory(rng, on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")
    with Daemon("--force-arch", "sm86") as daemon, quantd.connect(daemon.address) as client:
        q = client.quantize(normal(rng, 1024, 2048), "w4a16")
        for m in (1, 64, 256):
            checked_gemm(client, normal(rng, m, 2048), q)
            assert client.last_run.kernel.startswith("sm80")
