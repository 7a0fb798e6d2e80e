"""The workloads that torchao, TensorRT-LLM and FastDeploy test their own kernels by.

Their tolerances are loose, so each layer is also held to the reference. The largest run at full
size on a GPU only.
"""

import numpy as np
import pytest

import reference
from checks import assert_same_matrix, assert_same_values
from reference import BF16, E4M3, F16, F32, checked_gemm, sample
from samples import normal, uniform
from workloads import (
    assert_within,
    float_forward,
    half_of_the_blocks,
    linear_layers,
    relu,
    two_of_four,
)


def forward(client, x, layers, relu_after=None, **scheme):
    for i, (w, bias) in enumerate(layers):
        x = checked_gemm(client, x, client.quantize(w, **scheme), bias=bias)
        if i == relu_after:
            x = relu(x)
    return x.reshape(-1, x.shape[-1])


@pytest.mark.long
@pytest.mark.parametrize("group_size", [-1, 128])
def test_a_w4a8_model_stays_near_the_float16_one(client, rng, on_gpu, group_size):
    batch, narrow, wide = (64, 8192, 21504) if on_gpu else (2, 512, 1408)
    layers = linear_layers(rng, narrow, wide, narrow, wide, narrow)
    x = normal(rng, batch, 32, narrow)
    y = forward(client, x, layers, 1, scheme="w4a8", group_size=group_size, rule="qqq")
    rows = sample(len(y), 16)
    expected = float_forward(x.reshape(-1, narrow)[rows], layers, 1).astype(F32)
    assert abs(y[rows] - expected).max() <= 0.1
    # Each layer adds at most about 8% of noise; zeros would pass the line above.
    assert np.linalg.norm(y[rows] - expected) <= 0.25 * np.linalg.norm(expected)


@pytest.mark.parametrize("group_size", [-1, 128])
def test_qqq_pack_then_unpack_keeps_codes_and_both_scales(client, rng, on_gpu, group_size):
    w = uniform(rng, *((11008, 4096) if on_gpu else (1408, 1024)))
    q = client.quantize(w, "w4a8", group_size=group_size, rule="qqq")
    assert_same_matrix(client.unpack(client.pack(q, "qqq"), "qqq"), q)
    rows = sample(len(w), 64)
    # Half a step of 1/7, and the roundings of the scales.
    assert abs(reference.dequantize(q, rows) - w[rows]).max() <= 0.5 / 7 + 2**-9


@pytest.mark.parametrize("k", [512, 1024, 2048])
@pytest.mark.parametrize("m", [1, 4, 32, 128, 1023])
def test_nvfp4_quantize_then_dequantize_is_modelopts_rule(client, rng, m, k):
    x = uniform(rng, m, k, low=-1)
    scale = F32(abs(x).max()) / F32(2688)
    q = client.quantize(x, "nvfp4", rule="modelopt", tensor_scale=scale)
    codes, scales = reference.modelopt(x, scale)
    assert_same_values(q.scales, scales[..., 0])
    expected = (codes * (scales * scale)).astype(F16).reshape(m, k)
    assert_same_values(client.dequantize(q, "float16"), expected)


@pytest.mark.parametrize("n", [256, 2048])
@pytest.mark.parametrize("k", [512, 1024])
def test_an_nvfp4_linear_is_the_linear_on_dequantized_operands(client, rng, k, n):
    q, bias = client.quantize(normal(rng, n, k), "nvfp4", rule="modelopt"), normal(rng, n)
    weight, w = client.put(q), reference.dequantize(q).astype(float)
    for m in (1, 16, 128, 1023):
        x = normal(rng, m, k)
        scale = float(F32(abs(x).max()) / F32(2688))
        y = checked_gemm(client, x, q, weight, bias=bias, input_scale=scale)
        rows = sample(m, 64)
        codes, scales = reference.modelopt(x[rows], scale)
        assert_within(y[rows], (codes * scales).reshape(-1, k) @ w.T * scale + bias, 1e-3)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_w4afp8_of_ones_is_the_number_of_inputs(client, dtype):
    x, w = np.full((4, 128), 448, E4M3), np.full((512, 128), 448, F32)
    q = client.quantize(w, "w4afp8", group_size=-1, rule="fastdeploy")
    q = client.unpack(client.pack(q, "fastdeploy"), "fastdeploy")
    y = checked_gemm(client, x, q, out_dtype=dtype, out_scale=448.0**-2)
    assert y.dtype == dtype
    assert abs(y.astype(F32) - 128).max() <= 1e-4


def test_two_of_four_w16a16_matches_dense_float16(client, rng):
    layers, x = two_of_four(linear_layers(rng, 128, 256, 128)), uniform(rng, 128, 128)
    y = forward(client, x, layers, scheme="w16a16", sparsity="2:4")
    assert_within(y, float_forward(x, layers), 1e-3)


@pytest.mark.parametrize(
    ("scheme", "widths", "tolerance"),
    [("w8a8", (128, 256, 128), 1e-2), ("w4a16", (256, 1024, 256), 0.3)],
)
def test_two_of_four_integers_match_their_dense_scheme(client, rng, scheme, widths, tolerance):
    layers, x = two_of_four(linear_layers(rng, *widths)), uniform(rng, widths[0], widths[0])
    y = forward(client, x, layers, scheme=scheme, sparsity="2:4", rule="torchao")
    assert_within(y, forward(client, x, layers, scheme=scheme, rule="torchao"), tolerance)


@pytest.mark.parametrize("m", [1, 1024])
def test_block_sparse_float16_matches_dense(client, rng, m):
    layers, x = half_of_the_blocks(rng, linear_layers(rng, 1024, 2048, 1024)), uniform(rng, m, 1024)
    y = forward(client, x, layers, scheme="w16a16", sparsity="block", block_size=64)
    rows = sample(m, 128)
    assert_within(y[rows], float_forward(x[rows], layers), 1e-3)


def test_block_sparse_w8a8_matches_dense_w8a8(client, rng):
    layers = half_of_the_blocks(rng, linear_layers(rng, 128, 256, 128, dtype=BF16))
    x = uniform(rng, 256, 128, dtype=BF16)
    y = forward(client, x, layers, scheme="w8a8", sparsity="block", block_size=64)
    assert_within(y, forward(client, x, layers, scheme="w8a8"), 0.1)
