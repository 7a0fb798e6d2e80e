"""The NumPy reference must fail a wrong kernel, or the tests that rest on it show nothing."""

import dataclasses

import numpy as np
import pytest

from reference import F32, check_gemm, checked_gemm
from samples import every_scheme, normal


@every_scheme
def test_one_swapped_pair_of_codes_is_noticed(client, rng, scheme):
    q, x = client.quantize(normal(rng, 64, 4096), **scheme), normal(rng, 16, 4096)
    codes = q.codes.copy()
    flat = codes.reshape(-1)
    if codes.dtype == np.uint8 and q.scheme != "w8a16":
        at = np.flatnonzero(flat >> 4 != flat & 15)[0]
        flat[at] = flat[at] >> 4 | flat[at] << 4
    else:
        flat[:2] = flat[1], flat[0]
    checked_gemm(client, x, q)
    with pytest.raises(AssertionError, match=r"y\["):
        check_gemm(client.gemm(x, dataclasses.replace(q, codes=codes), out_dtype=F32), x, q)


def test_one_scale_that_is_one_percent_off_is_noticed(client, rng):
    q, x = client.quantize(normal(rng, 64, 4096), "w4a16"), normal(rng, 16, 4096)
    scales = q.scales.copy()
    scales[-1, 7] *= 1.01
    with pytest.raises(AssertionError, match=r", 63\]"):
        check_gemm(client.gemm(x, dataclasses.replace(q, scales=scales), out_dtype=F32), x, q)
