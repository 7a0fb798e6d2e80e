"""Layers of experts for tests, and their reference."""

import dataclasses
import math

import numpy as np
import pytest

import quantd
import reference
from reference import F16, F32, rounded
from samples import SCHEMES, normal

DENSE = {name: scheme for name, scheme in SCHEMES.items() if "sparsity" not in scheme}
every_dense_scheme = pytest.mark.parametrize("scheme", DENSE.values(), ids=DENSE)
EXPERTS, HIDDEN, INNER = 5, 256, 128


def _sigmoid(v):
    return 0.5 + 0.5 * np.tanh(v / 2)


def _gelu(v):
    return 0.5 * v * np.vectorize(math.erfc)(-v / math.sqrt(2))


def _clamped_swiglu(gate, up):
    return np.minimum(gate, 7) * _sigmoid(1.702 * np.minimum(gate, 7)) * (np.clip(up, -7, 7) + 1)


GATED = {
    "gated_silu": lambda gate, up: gate * _sigmoid(gate) * up,
    "gated_gelu": lambda gate, up: _gelu(gate) * up,
    "gated_gelu_tanh": lambda g, up: g * _sigmoid(1.59576912 * (g + 0.044715 * g**3)) * up,
    "clamped_swiglu": _clamped_swiglu,
}
PLAIN = {"squared_relu": lambda v: np.maximum(v, 0) ** 2, "gelu": _gelu}
ROUTINGS = {
    "all to one expert": np.full((40, 2), 3),
    "most experts empty": np.tile([4, 0], (40, 1)),
    "a repeated id": np.array([[1, 1, 2], [0, 2, 0]]),
    "some routes to nowhere": np.array([[-1, 2], [-1, -1], [4, -1]]),
    "all routes to nowhere": np.full((3, 2), -1),
    "no tokens": np.zeros((0, 2), int),
}


def expert_of(q, expert):
    arrays = {name: value[expert] for name, value in vars(q).items() if np.ndim(value) > 1}
    if q.expert_scales is not None:
        scale = dataclasses.replace(q.tensor_scale, value=float(q.expert_scales[expert]))
        arrays |= {"tensor_scale": scale, "expert_scales": None}
    return dataclasses.replace(q, shape=q.shape[1:], **arrays)


def random_experts(rng, n, k, experts=EXPERTS):
    """They differ in size, so that none can pass with another's scales."""
    sizes = np.linspace(0.5, 2, experts)[:, None, None] / math.sqrt(k)
    return (normal(rng, experts, n, k) * sizes).astype(F16)


def routes(rng, *shape, top=2):
    ids = rng.random((*shape, EXPERTS)).argsort()[..., :top]
    return np.ascontiguousarray(ids), rng.uniform(0.2, 1, ids.shape).astype(F32)


def check_grouped(y, x, q, ids, kernel):
    """`q` comes from `fetch`."""
    options = {"input_scaling": "per_token"} if q.scheme == "nvfp4" else {}
    assert y.shape == (*ids.shape, q.shape[1])
    assert not y[ids == -1].any()
    for expert in np.unique(ids[ids >= 0]):
        own, rows = expert_of(q, expert), ids == expert
        reference.check_gemm(y[rows], x[rows], own, own.bias, kernel=kernel, **options)


@dataclasses.dataclass
class ExpertLayer:
    up: quantd.Weight
    down: quantd.Weight
    activation: str
    matrices: list

    @classmethod
    def put(cls, client, rng, scheme="w4a16", activation="gated_silu", **options):
        weights = []
        for n, k in (INNER * (1 + (activation in GATED)), HIDDEN), (HIDDEN, INNER):
            w, bias = random_experts(rng, n, k), normal(rng, EXPERTS, n, sigma=0.3)
            weights.append(client.quantize_and_put(w, scheme, bias=bias, **options)[0])
        return cls(*weights, activation, [client.fetch(weight) for weight in weights])

    def run(self, client, x, ids, weights, **options):
        return client.moe(
            x, self.up, self.down, ids, weights, activation=self.activation, **options
        )

    def check(self, y, x, ids, weights):
        """Holds each token to the formula. A sum's last bit may move a later rounding by a step."""
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        exact, size = np.zeros(y.shape), np.zeros(y.shape[:-1])
        for expert in np.unique(ids[ids >= 0]):
            *tokens, _ = where = np.nonzero(ids == expert)
            ys = self._expert(x[tuple(tokens)], expert) * weights[where][:, None]
            np.add.at(exact, tuple(tokens), ys)
            np.add.at(size, tuple(tokens), np.linalg.norm(ys, axis=-1))
        scheme = self.up.scheme
        bound = 0.02 if x.dtype == reference.BF16 else 0.003
        if not scheme.endswith("a16") and scheme != "mxfp4":
            bound = 0.1 if scheme == "nvfp4" else 0.04
        assert (np.linalg.norm(y.astype(float) - exact, axis=-1) <= bound * size).all()

    def _expert(self, x, expert):
        up, down = (expert_of(q, expert) for q in self.matrices)
        y = rounded(reference.product(x, up) + up.bias, x.dtype.type).astype(float)
        gated = GATED.get(self.activation)
        y = gated(*np.split(y, 2, -1)) if gated else PLAIN[self.activation](y)
        return reference.product(y.astype(x.dtype), down) + down.bias
