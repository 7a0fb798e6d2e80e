"""The methods mse and gptq, through the client."""

import numpy as np
import pytest

import quantd
import reference
from checks import assert_same_matrix, refused
from reference import F32, checked_gemm
from samples import every_scheme, normal


@pytest.fixture
def inputs(rng):
    """1024 rows that lie mostly in a quarter of their 256 dimensions."""
    spread = np.where(np.arange(256) < 64, 1, 0.1)[:, None] * rng.normal(size=(256, 256))
    return (rng.normal(size=(1024, 256)) @ spread).astype(F32)


def output_error(x, w, q):
    return np.linalg.norm(x @ (reference.dequantize(q) - w).T)


@every_scheme
def test_each_method_improves_on_the_one_before(client, rng, inputs, scheme):
    w = normal(rng, 64, 256, dtype=F32)
    rtn, mse = (client.quantize(w, **scheme, method=method) for method in ("rtn", "mse"))
    gptq = client.quantize(w, **scheme, method="gptq", hessian=inputs.T @ inputs)
    assert mse.loss.relative_rms_error <= rtn.loss.relative_rms_error
    assert output_error(inputs, w, gptq) < 0.9 * output_error(inputs, w, mse)
    error = np.linalg.norm(reference.multiplied(gptq) - w) / np.linalg.norm(w)
    assert gptq.loss.relative_rms_error == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"group_size": 32}, {"symmetric": False}], ids=str)
def test_mse_does_not_shrink_the_weights(client, rng, options):
    """The least squared error would shrink them by its own square, about 1%."""
    w = normal(rng, 256, 1024, dtype=F32)
    decoded = reference.dequantize(client.quantize(w, "w4a16", **options, method="mse"))
    assert np.vdot(decoded, w) / np.vdot(w, w) == pytest.approx(1, abs=0.003)


def test_mse_gives_the_eighth_step_to_the_side_that_needs_it(client):
    w = np.resize(np.arange(-7, 9, dtype=F32), (1, 64)) * np.array([[1], [-1]], F32)
    q = client.quantize(w, "w4a16", group_size=32, method="mse")
    assert q.scales[:, 0] == pytest.approx([-1, 1], rel=0.015)  # Half the distance between trials.
    assert (client.quantize(w, "w4a16", group_size=32).scales > 0).all()


def test_act_order_makes_a_g_idx_that_packs_and_multiplies(client, rng, inputs):
    hessian = inputs.T @ inputs
    options = {"group_size": 32, "method": "gptq", "hessian": hessian, "act_order": True}
    q = client.quantize(normal(rng, 64, 256), "w4a16", **options)
    assert np.array_equal(q.g_idx[np.argsort(-hessian.diagonal())], np.arange(256) // 32)
    assert_same_matrix(client.unpack(client.pack(q, "gptq"), "gptq"), q)
    checked_gemm(client, normal(rng, 3, 256), q)


def test_a_rows_codes_do_not_depend_on_the_rows_sent_with_it(client, rng):
    x, w = normal(rng, 64, 1200, dtype=F32), normal(rng, 100, 1200)
    options = {"method": "gptq", "hessian": x.T @ x}  # It travels in a buffer.
    weight = client.put_rows([w[:7], w[7:]], "w4a16", **options)
    assert_same_matrix(client.fetch(weight), client.quantize(w, "w4a16", **options))


def test_the_fall_back_to_mse_is_a_warning(client, rng):
    w, x = normal(rng, 8, 256), np.zeros((0, 256), F32)
    with pytest.warns(quantd.Note, match="mse was used"):
        q = client.quantize(w, "w4a16", method="gptq", hessian=x.T @ x)
    assert_same_matrix(q, client.quantize(w, "w4a16", method="mse"))
    with pytest.warns(quantd.Note, match="mse was used"):
        client.put_rows([w], "w4a16", method="gptq", hessian=x.T @ x)
    with refused("hessian is missing"):
        client.quantize(w, "w4a16", method="gptq")


def test_more_damping_stays_closer_to_the_source(client, rng, inputs):
    w, options = normal(rng, 64, 256), {"method": "gptq", "hessian": inputs.T @ inputs}
    light, heavy = (client.quantize(w, "w4a16", damping=d, **options) for d in (0.001, 1))
    assert heavy.loss.relative_rms_error < 0.9 * light.loss.relative_rms_error


def test_the_largest_input_becomes_a_static_scale(client, rng):
    x = normal(rng, 5, 256)
    q = client.quantize(normal(rng, 8, 256), "nvfp4", input_absmax=abs(x).max())
    assert q.input_scale == quantd.TensorScale(F32(abs(x).max()) / F32(2688))
    checked_gemm(client, x, q)
