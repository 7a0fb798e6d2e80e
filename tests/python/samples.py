"""Inputs for tests: random arrays, one case of each scheme, and the golden vectors."""

import math
from pathlib import Path

import numpy as np
import pytest
import safetensors

from reference import BF16, E4M3, F16, F32

ROOT = Path(__file__).resolve().parents[2]

# Keywords of Client.quantize. Each suits a matrix whose extents are multiples of 32.
SCHEMES = {
    "w4a16": {"scheme": "w4a16"},
    "w4a16-g32-zeros": {"scheme": "w4a16", "group_size": 32, "symmetric": False},
    "w4a16-channel": {"scheme": "w4a16", "group_size": -1},
    "w4a16-2:4": {"scheme": "w4a16", "sparsity": "2:4"},
    "w4a8": {"scheme": "w4a8"},
    "w4a8-channel": {"scheme": "w4a8", "group_size": -1},
    "w4afp8-offsets": {"scheme": "w4afp8", "symmetric": False},
    "w4afp8-channel": {"scheme": "w4afp8", "group_size": -1},
    "nvfp4": {"scheme": "nvfp4"},
    "nvfp4a16": {"scheme": "nvfp4a16"},
    "w8a8": {"scheme": "w8a8"},
    "w8a8-2:4": {"scheme": "w8a8", "sparsity": "2:4"},
    "w8a8-block": {"scheme": "w8a8", "sparsity": "block", "block_size": 32, "prune_share": 0.5},
    "w8a16": {"scheme": "w8a16"},
    "w8a16-g32-zeros": {"scheme": "w8a16", "group_size": 32, "symmetric": False},
    "w8a16-2:4": {"scheme": "w8a16", "sparsity": "2:4"},
    "fp8": {"scheme": "fp8"},
    "fp8-tensor": {"scheme": "fp8", "group_size": -2},
    "fp8-blocks": {"scheme": "fp8", "group_size": 128},
    "mxfp4": {"scheme": "mxfp4"},
    "mxfp4afp8": {"scheme": "mxfp4afp8"},
    "mxfp4afp8-g128": {"scheme": "mxfp4afp8", "input_group_size": 128},
    "w16a16": {"scheme": "w16a16"},
    "w16a16-2:4": {"scheme": "w16a16", "sparsity": "2:4"},
    "w16a16-block": {"scheme": "w16a16", "sparsity": "block", "block_size": 16, "prune_share": 0.5},
}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)

# Large arrays repeat this many random values. It is a prime, so no two rows or tiles are alike.
_PERIOD = 1_000_003


def _repeated(draw, shape):
    return np.resize(draw(min(math.prod(shape), _PERIOD)), shape)


def normal(rng, *shape, sigma=1.0, dtype=F16):
    return _repeated(lambda size: rng.normal(0, sigma, size).astype(dtype), shape)


def uniform(rng, *shape, low=0.0, high=1.0, dtype=F16):
    return _repeated(lambda size: rng.uniform(low, high, size).astype(dtype), shape)


def words(rng, *shape):
    return _repeated(lambda size: rng.integers(-(2**31), 2**31, size, np.int32), shape)


def vector(name):
    """Returns the tensors of a file in tests/data."""
    dtypes = {"F32": F32, "F16": F16, "BF16": BF16, "F8_E4M3": E4M3, "U8": "u1"}
    dtypes |= {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
    entries = safetensors.deserialize((ROOT / f"tests/data/{name}.safetensors").read_bytes())
    return {
        key: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in entries
    }
