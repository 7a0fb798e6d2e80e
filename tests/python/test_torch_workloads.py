"""The model workloads of test_workloads.py through quantd.torch, eager and compiled.

Their tolerances are loose, so each layer is also held to the reference. The largest runs at full
size on a GPU only.
"""

import copy

import numpy as np
import pytest

import quantd
import reference
from reference import BF16, F16, F32, sample
from samples import normal, uniform
from torch_checks import (
    DEVICE,
    _fresh_torch,  # noqa: F401
    array,
    checked_layers,
    nn,
    tensor,
    torch,
)
from workloads import assert_within, float_forward, half_of_the_blocks, linear_layers, two_of_four


def sequential(layers, relu_after=None):
    model = nn.Sequential()
    for i, (w, bias) in enumerate(layers):
        model.append(nn.Linear(*w.shape[::-1], device="meta"))
        model[-1].weight, model[-1].bias = nn.Parameter(tensor(w)), nn.Parameter(tensor(bias))
        if i == relu_after:
            model.append(nn.ReLU())
    return model


@torch.no_grad()
def forward(client, model, *xs, **options):
    """Returns a quantized copy's result for each x, which is the same eager and compiled."""
    model, ys = copy.deepcopy(model), []
    report = quantd.torch.quantize_(model, client, **options)
    compiled = torch.compile(model, fullgraph=True)
    for x in map(tensor, xs):
        with checked_layers(client, model, report, input_scale=options.get("input_scale")):
            y = model(x)
        assert torch.equal(compiled(x), y)
        ys.append(array(y))
    quantd.torch.release_(model)
    return ys if len(ys) > 1 else ys[0]


@pytest.mark.long
@pytest.mark.parametrize("group_size", [-1, 128])
def test_a_w4a8_model_stays_near_the_float16_one(client, rng, on_gpu, group_size):
    batch, narrow, wide = (64, 8192, 21504) if on_gpu else (2, 512, 1408)
    layers = linear_layers(rng, narrow, wide, narrow, wide, narrow)
    x, model = normal(rng, batch, 32, narrow), sequential(layers, 1)
    y = forward(client, model, x, scheme="w4a8", group_size=group_size, rule="qqq")
    with torch.no_grad():
        # Most CPUs emulate 16-bit products slowly.
        dtype = torch.float16 if DEVICE == "cuda" else torch.float32
        expected = model.to(dtype)(tensor(x).to(dtype)).float()
    error = tensor(y) - expected
    assert error.abs().max() <= 0.1
    # Each layer adds at most about 8% of noise; zeros would pass the line above.
    assert error.norm() <= 0.25 * expected.norm()


@pytest.mark.parametrize("n", [256, 2048])
@pytest.mark.parametrize("k", [512, 1024])
def test_an_nvfp4_linear_is_the_linear_on_dequantized_operands(client, rng, k, n):
    w, bias = normal(rng, n, k), normal(rng, n)
    xs = [normal(rng, m, k) for m in (1, 16, 128, 1023)]
    scale = float(F32(abs(xs[-1]).max()) / F32(2688))
    scheme = {"scheme": "nvfp4", "rule": "modelopt"}
    ys = forward(client, sequential([(w, bias)]), *xs, input_scale=scale, **scheme)
    w = reference.dequantize(client.quantize(w, **scheme)).astype(float)
    for x, y in zip(xs, ys, strict=True):
        rows = sample(len(x), 64)
        codes, scales = reference.modelopt(x[rows], scale)
        assert_within(y[rows], (codes * scales).reshape(-1, k) @ w.T * scale + bias, 1e-3)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_w4afp8_of_ones_is_the_number_of_inputs(client, dtype):
    model = sequential([(np.ones((512, 128), dtype), np.zeros(512, dtype))])
    y = forward(client, model, np.ones((4, 128), dtype), scheme="w4afp8", group_size=-1)
    assert y.dtype == dtype
    assert abs(y.astype(F32) - 128).max() <= 1e-4


def test_two_of_four_w16a16_matches_dense_float16(client, rng):
    layers, x = two_of_four(linear_layers(rng, 128, 256, 128)), uniform(rng, 128, 128)
    y = forward(client, sequential(layers), x, scheme="w16a16", sparsity="2:4")
    assert_within(y, float_forward(x, layers), 1e-3)


@pytest.mark.parametrize(
    ("scheme", "widths", "tolerance"),
    [("w8a8", (128, 256, 128), 1e-2), ("w4a16", (256, 1024, 256), 0.3)],
)
def test_two_of_four_integers_match_their_dense_scheme(client, rng, scheme, widths, tolerance):
    model = sequential(two_of_four(linear_layers(rng, *widths)))
    x = uniform(rng, widths[0], widths[0])
    y = forward(client, model, x, scheme=scheme, sparsity="2:4", rule="torchao")
    assert_within(y, forward(client, model, x, scheme=scheme, rule="torchao"), tolerance)


def test_block_sparse_float16_matches_dense(client, rng):
    layers = half_of_the_blocks(rng, linear_layers(rng, 1024, 2048, 1024))
    xs = [uniform(rng, m, 1024) for m in (1, 1024)]
    ys = forward(client, sequential(layers), *xs, scheme="w16a16", sparsity="block", block_size=64)
    for x, y in zip(xs, ys, strict=True):
        rows = sample(len(x), 128)
        assert_within(y[rows], float_forward(x[rows], layers), 1e-3)


def test_block_sparse_w8a8_matches_dense_w8a8(client, rng):
    model = sequential(half_of_the_blocks(rng, linear_layers(rng, 128, 256, 128, dtype=BF16)))
    x = uniform(rng, 256, 128, dtype=BF16)
    y = forward(client, model, x, scheme="w8a8", sparsity="block", block_size=64)
    assert_within(y, forward(client, model, x, scheme="w8a8"), 0.1)
