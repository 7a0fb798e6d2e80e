"""AWQ at the sizes that vLLM tests its own kernels by, against a decoder written here."""

import numpy as np
import pytest

from checks import assert_same_values
from reference import F16, F32, ROUNDOFF, sample
from samples import uniform, words

SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)
every_group_size = pytest.mark.parametrize("group_size", [32, 64, 128, -1])


def random_tensors(rng, k, n, group_size, dtype):
    groups = 1 if group_size == -1 else k // group_size
    return {
        "qweight": words(rng, k, n // 8),
        "qzeros": words(rng, groups, n // 8),
        "scales": uniform(rng, groups, n, dtype=dtype),
    }


def decode(tensors, rows):
    """Returns these rows of W, [len(rows), K]."""

    def fields(packed):
        return (packed[:, rows // 8].view(np.uint32) >> SHIFTS[rows % 8] & 15).astype(F32)

    codes, scales = fields(tensors["qweight"]), tensors["scales"]
    group = np.arange(len(codes)) // (len(codes) // len(scales))
    steps = codes - fields(tensors["qzeros"])[group]
    return (steps * scales[:, rows].astype(F32)[group]).astype(scales.dtype).T


@every_group_size
@pytest.mark.parametrize(
    ("k", "n"),
    [
        (128, 128),
        (256, 1024),
        (512, 3584),
        (1024, 256),
        (3584, 512),
        (18944, 128),
        (128, 37888),
        pytest.param(3584, 4608, marks=pytest.mark.slow),
        pytest.param(18944, 37888, marks=pytest.mark.slow),
    ],
)
def test_dequantize_of_random_words_is_exact(client, rng, k, n, group_size):
    tensors = random_tensors(rng, k, n, group_size, F16)
    w = client.dequantize(client.unpack(tensors, "awq"))
    assert (w.shape, w.dtype) == ((n, k), F16)
    rows = sample(n, 5_000_000 // k)
    assert_same_values(w[rows], decode(tensors, rows))


@every_group_size
@pytest.mark.parametrize("n", [16, 24, 32])
def test_gemm_with_float32_activations_and_scales_is_right(client, rng, n, group_size):
    k = 128
    tensors = random_tensors(rng, k, n, group_size, F32)
    w = decode(tensors, np.arange(n)).astype(float)
    tensors["qweight"] = tensors["qweight"].view(np.uint32).astype(np.int64)
    q = client.unpack(tensors, "awq")
    for m in (1, 2, 4, 8, 14, 17, 23, 32):
        x = uniform(rng, m, k, dtype=F32)
        y = client.gemm(x, q)
        assert (y.shape, y.dtype) == ((m, n), F32)
        assert (abs(y - x @ w.T) <= k * ROUNDOFF * (x @ abs(w).T)).all()
