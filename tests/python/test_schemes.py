"""Every scheme through every operation, against the NumPy reference."""

import dataclasses

import numpy as np
import pytest

import quantd
import reference
from checks import assert_identical, assert_same_matrix, assert_same_values, refused
from daemons import Daemon
from reference import BF16, E4M3, F16, F32, check_gemm, checked_gemm
from samples import SCHEMES, every_scheme, normal


@every_scheme
def test_dequantize_is_the_formula_and_the_loss_is_that_of_gemms_weights(client, rng, scheme):
    w = normal(rng, 96, 384)
    q = client.quantize(w, **scheme)
    assert_same_values(client.dequantize(q, "float32"), reference.dequantize(q))
    error = reference.multiplied(q).astype(float) - w
    assert q.loss.max_abs_error == pytest.approx(abs(error).max(), rel=1e-5)
    rms = np.linalg.norm(error) / np.linalg.norm(w.astype(float))
    assert q.loss.relative_rms_error == pytest.approx(rms, rel=1e-5)
    assert (q.loss.dropped_nonzeros > 0) == ("sparsity" in scheme)


@every_scheme
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_gemm_is_the_formula(client, rng, scheme, dtype):
    q = client.quantize(normal(rng, 96, 384, dtype=dtype), **scheme)
    x, bias = normal(rng, 2, 9, 384, dtype=dtype), normal(rng, 96, dtype=dtype)
    assert checked_gemm(client, x, q, bias=bias).dtype == dtype
    assert checked_gemm(client, x, q, out_dtype="float32", out_scale=-0.375).dtype == F32


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_the_negative_scales_of_a_search_decode_and_multiply(client, rng, dtype, group_size):
    w = normal(rng, 128, 256, dtype=dtype)
    q = client.quantize(w, "w4a16", group_size=group_size, method="mse")
    assert 0.25 < (q.scales < 0).mean() < 0.75
    assert_same_values(client.dequantize(q, "float32"), reference.dequantize(q))
    for rows in (1, 200):
        checked_gemm(client, normal(rng, rows, 256, dtype=dtype), q)


@pytest.mark.parametrize("name", ["w4a8", "w8a8", "w4afp8", "nvfp4", "fp8"])
@pytest.mark.parametrize(
    "option",
    [{"input_scaling": "per_token"}, {"input_scaling": "per_tensor"}, {"input_scale": 0.0123}],
    ids=str,
)
def test_activations_are_scaled_as_asked(client, rng, name, option):
    x = normal(rng, 7, 256) * np.arange(1, 8, dtype=F16)[:, None]
    checked_gemm(client, x, client.quantize(normal(rng, 64, 256), name), **option)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_activations_can_be_rounded_as_compressed_tensors_rounds_them(client, rng, dtype):
    w, x = normal(rng, 64, 256), normal(rng, 7, 256, dtype=dtype)
    x[3] = 0
    for name in ("w8a8", "fp8"):
        checked_gemm(client, x, client.quantize(w, name), input_scaling="compressed_tensors")
    with refused("input_scaling", "nvfp4"):
        client.gemm(x, client.quantize(w, "nvfp4"), input_scaling="compressed_tensors")


@pytest.mark.parametrize("name", ["w4afp8", "fp8"])
def test_an_e4m3_input_is_used_as_it_is(client, rng, name):
    q, x = (
        client.quantize(normal(rng, 64, 256), name, group_size=128),
        normal(rng, 5, 256, dtype=E4M3),
    )
    assert checked_gemm(client, x, q).dtype == F16


def test_a_matrix_brings_its_own_input_scale(client, rng):
    q, x = client.quantize(normal(rng, 64, 256), "nvfp4"), normal(rng, 5, 256)
    expected = checked_gemm(client, x, q, input_scale=0.25)
    for scale in (0.25, quantd.TensorScale(4, divides=True)):
        assert_identical(client.gemm(x, dataclasses.replace(q, input_scale=scale)), expected)


@every_scheme
def test_a_weight_serves_wherever_its_matrix_does(client, rng, scheme):
    q, x = client.quantize(normal(rng, 64, 256), **scheme), normal(rng, 3, 256)
    weight = client.put(q)
    assert (weight.scheme, weight.shape, weight.group_size) == (q.scheme, q.shape, q.group_size)
    assert (weight.symmetric, weight.sparsity) == (q.symmetric, q.sparsity)
    assert_same_matrix(client.fetch(weight), q)
    assert_identical(client.gemm(x, weight), client.gemm(x, q))
    assert_identical(client.dequantize(weight), client.dequantize(q))


def test_a_stored_weight_of_every_scheme_is_the_same_after_a_restart(rng, tmp_path):
    w, x = normal(rng, 160, 256), normal(rng, 3, 256)
    before = {}
    with Daemon("--store", tmp_path) as daemon, quantd.connect(daemon.address) as client:
        for name, scheme in SCHEMES.items():
            q = client.quantize(w, **scheme, method="mse")
            before[name] = q, client.gemm(x, client.put(q, name=name.replace(":", "-")))
    with Daemon("--store", tmp_path) as daemon, quantd.connect(daemon.address) as client:
        for name, (q, y) in before.items():
            weight = client.get(name.replace(":", "-"))
            assert_identical(client.gemm(x, weight), y)
            assert_same_matrix(client.fetch(weight), q)


@every_scheme
def test_row_blocks_stack_into_one_weight(client, rng, scheme):
    blocks = client.quantize([normal(rng, 128, 256), normal(rng, 64, 256, sigma=3)], **scheme)
    weight = client.put(blocks)
    expected = np.concatenate([reference.dequantize(block) for block in blocks])
    assert_same_values(client.dequantize(weight, "float32"), expected)
    x = normal(rng, 3, 256)
    y = client.gemm(x, weight)
    check_gemm(y[:, 128:], x, blocks[1], kernel=client.last_run.kernel)


def test_fp8_blocks_that_would_split_or_mix_a_scale_do_not_stack(client, rng):
    w = normal(rng, 64, 256)
    with refused("N is 64 in block 0", "128 rows"):
        client.put(client.quantize([w, w], "fp8", group_size=128))
    with refused("scales is", "in one call"):
        client.put([client.quantize(each, "fp8", group_size=-2) for each in (w, 2 * w)])


def test_a_list_of_matrices_shares_one_tensor_scale(client):
    matrices = client.quantize([np.full((16, 32), v, F16) for v in (0.01, 1, 0.5)], "nvfp4")
    alone = client.quantize(np.ones((16, 32), F16), "nvfp4")
    assert [q.tensor_scale for q in matrices] == [alone.tensor_scale] * 3


def test_two_of_four_counts_the_nonzeros_that_it_drops(client):
    q = client.quantize([[1, -4, 2, 3, 0, 5, 0, 0, 0, 7, 1, 6]], "w16a16", sparsity="2:4")
    assert client.dequantize(q).tolist() == [[0, -4, 0, 3, 0, 5, 0, 0, 0, 7, 0, 6]]
    assert q.loss.dropped_nonzeros == 3


def test_block_sparsity_drops_only_zero_blocks_unless_asked(client):
    w = np.kron([[0, 3], [1e-3, 2]], np.ones((16, 16))).astype(F16)
    kept = client.quantize(w, "w16a16", sparsity="block", block_size=16)
    assert (kept.block_columns.tolist(), kept.loss.dropped_nonzeros) == ([1, 0, 1], 0)
    pruned = client.quantize(w, "w16a16", sparsity="block", block_size=16, prune_share=0.5)
    assert (pruned.block_columns.tolist(), pruned.loss.dropped_nonzeros) == ([1, 1], 256)


@every_scheme
def test_the_reply_names_the_kernel_that_the_daemon_advertises(client, rng, scheme, on_gpu):
    q, info = client.quantize(normal(rng, 128, 256), **scheme), client.info()
    client.gemm(normal(rng, 4, 256), q)
    device = next(device for device in info.devices if device.name == client.last_run.device)
    assert not device.disabled_kernels
    if on_gpu:
        case = (q.scheme, q.sparsity, device.kernel_capability)
        rows = [k for k in info.kernels if (k.scheme, k.sparsity, k.compute_capability) == case]
        assert client.last_run.kernel in [row.kernel for row in rows]
    else:
        assert client.last_run.kernel.startswith(device.name)


@pytest.mark.parametrize("first", ["modelopt", "compressed_tensors"])
@pytest.mark.parametrize("second", ["quantd", "modelopt", "compressed_tensors", "trtllm"])
def test_one_matrixs_tensor_scale_serves_another_under_any_rule(client, rng, first, second):
    w = normal(rng, 8, 64)
    scale = client.quantize(w, "nvfp4", rule=first).tensor_scale
    q = client.quantize(w, "nvfp4", rule=second, tensor_scale=scale)
    assert float(q.tensor_scale) == pytest.approx(float(scale), rel=2**-23)
    assert q.loss.relative_rms_error < 0.12


def test_a_static_input_scale_is_not_rounded_to_bfloat16(client, rng):
    q, x = client.quantize(normal(rng, 8, 128), "w8a8"), normal(rng, 4, 128, dtype=BF16)
    options = {"input_scale": 1 / 129.45, "out_dtype": "float32"}
    assert_identical(client.gemm(x, q, **options), client.gemm(x.astype("float32"), q, **options))
