"""The models of the workloads, as lists of (weight, bias), and their float results."""

import itertools

import numpy as np

from reference import F16, F32
from samples import uniform


def linear_layers(rng, *widths, dtype=F16):
    """Returns (weight, bias) pairs as torch.nn.Linear initialises them."""
    layers = []
    for k, n in itertools.pairwise(widths):
        bounds = {"low": -(k**-0.5), "high": k**-0.5, "dtype": dtype}
        layers.append((uniform(rng, n, k, **bounds), uniform(rng, n, **bounds)))
    return layers


def float_forward(x, layers, relu_after=None):
    """The unquantized model, with float32 sums."""
    for i, (w, bias) in enumerate(layers):
        slabs = np.array_split(w, 1 + w.size // 2**20)
        sums = np.concatenate([slab.astype(F32) @ x.astype(F32).T for slab in slabs]).T
        x = (sums + bias.astype(F32)).astype(x.dtype)
        if i == relu_after:
            x = relu(x)
    return x


def relu(x):
    """A 16-bit float is negative where its bits are as an integer, which NumPy compares faster."""
    return np.maximum(x.view(np.int16), 0).view(x.dtype)


def two_of_four(layers):
    pruned = []
    for w, bias in layers:
        quads = w.reshape(-1, 4).copy()
        np.put_along_axis(quads, np.argsort(abs(quads), axis=1, kind="stable")[:, :2], 0, axis=1)
        pruned.append((quads.reshape(w.shape), bias))
    return pruned


def half_of_the_blocks(rng, layers):
    pruned = []
    for w, bias in layers:
        blocks = np.arange(w.size // 64**2) % 2 == 0
        kept = rng.permutation(blocks).reshape(len(w) // 64, -1).repeat(64, 0).repeat(64, 1)
        pruned.append((np.where(kept, w, w.dtype.type(0)), bias))
    return pruned


def assert_within(actual, expected, tolerance):
    assert np.isfinite(expected.astype(F32)).all()
    np.testing.assert_allclose(actual.astype(F32), expected.astype(F32), tolerance, tolerance)
