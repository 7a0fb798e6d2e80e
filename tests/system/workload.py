"""A mix of every operation, in which every result is checked.

Each expected result is first held to the NumPy reference. The daemon promises the same bits for
the same call, whatever it is batched with, so under load they are compared exactly.
"""

import collections
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import quantd
import reference
from checks import assert_identical, assert_same_matrix, assert_same_values, refused
from samples import SCHEMES, normal

TOP_K = 10


@dataclass
class Case:
    """A matrix, and what each operation must give for it."""

    options: dict
    source: np.ndarray
    q: quantd.Quantized
    weight: quantd.Weight
    restored: np.ndarray
    products: list  # Pairs of x and y.


def _case(client, rng, name, options, shape, rows):
    source = normal(rng, *shape, sigma=shape[1] ** -0.5)
    q = client.quantize(source, **options)
    weight = client.put(q, name=name)
    restored, some = client.dequantize(weight), reference.sample(shape[0], 64)
    assert_same_values(restored[some], reference.dequantize(q, some).astype(restored.dtype))
    inputs = [normal(rng, m, shape[1]) for m in rows]
    products = [(x, reference.checked_gemm(client, x, q, weight)) for x in inputs]
    return Case(options, source, q, weight, restored, products)


class Workload:
    """Creates its weights through `client`. It can be pickled, and used from any thread."""

    def __init__(self, client, width=256):
        rng = np.random.default_rng(0)
        self.cases = [
            _case(client, rng, name, options, (width, width), rows=(1, 1, 3, 16, 70))
            for name, options in SCHEMES.items()
        ]
        # Too large for one message, in either direction.
        self.large = _case(client, rng, "large", SCHEMES["w4a16"], (1024, 2048), rows=(1,))

    def run(self, client, rng):
        """Does one operation, and returns its name."""
        shares = np.array(list(self._MIX.values()))
        operation = rng.choice(list(self._MIX), p=shares / shares.sum())
        case = self.cases[rng.integers(len(self.cases))]
        operation(self, client, case, *case.products[rng.integers(len(case.products))])
        return operation.__name__.removeprefix("_")

    def delete(self, client):
        for case in [*self.cases, self.large]:
            client.delete(case.weight)

    def _gemm(self, client, case, x, y):
        assert_identical(client.gemm(x, case.weight), y)

    def _gemm_by_name(self, client, case, x, y):
        assert_identical(client.gemm(x, case.weight.name), y)

    def _gemm_inline(self, client, case, x, y):
        assert_identical(client.gemm(x, case.q), y)

    def _chain(self, client, case, x, y):
        layers = [quantd.Layer(case.weight, activation="relu"), case.weight]
        assert_same_values(client.chain(x, layers), client.gemm(np.maximum(y, 0), case.weight))

    def _top_k(self, client, case, x, y):
        values, indices = client.gemm(x, case.weight, top_k=TOP_K)
        sums = client.gemm(x, case.weight, out_dtype="float32")
        best = np.argsort(-sums, kind="stable")[:, :TOP_K]
        assert np.array_equal(indices, best)
        assert_same_values(values, np.take_along_axis(y, best, axis=1))

    def _quantize(self, client, case, *_):
        assert_same_matrix(client.quantize(case.source, **case.options), case.q)

    def _dequantize(self, client, case, *_):
        assert_identical(client.dequantize(case.weight), case.restored)

    def _pack(self, client, *_):
        case = self.cases[0]
        assert_same_matrix(client.unpack(client.pack(case.weight, "gptq"), "gptq"), case.q)

    def _replace(self, client, case, x, y):
        name = secrets.token_hex(8)
        client.put(self.cases[0].q, name=name)
        weight = client.put(case.q, name=name)
        assert_identical(client.gemm(x, weight), y)
        client.delete(weight)

    def _transfer(self, client, *_):
        self._quantize(client, self.large)
        self._dequantize(client, self.large)

    def _refusal(self, client, case, x, _):
        with refused("x"):
            client.gemm(x[:, 1:], case.weight)

    _MIX = {  # noqa: RUF012
        _gemm: 60,
        _gemm_by_name: 10,
        _gemm_inline: 4,
        _chain: 5,
        _top_k: 5,
        _quantize: 4,
        _dequantize: 3,
        _pack: 2,
        _replace: 3,
        _transfer: 1,
        _refusal: 3,
    }


class Load:
    """Runs a workload from one thread for each seed, each with a connection from `connect`.

    Leaving the `with` block stops them, and raises the first failure or wrong result.
    """

    def __init__(self, workload, connect, seeds):
        self._stop = threading.Event()
        self._counts = [collections.Counter() for _ in seeds]
        self._pool = ThreadPoolExecutor(len(seeds))
        self._callers = [
            self._pool.submit(self._call, workload, connect, np.random.default_rng(seed), counts)
            for seed, counts in zip(seeds, self._counts, strict=True)
        ]

    def _call(self, workload, connect, rng, counts):
        while not self._stop.is_set():
            # Clients come and go, so that what a connection leaves behind adds up.
            with connect() as client:
                for _ in range(500):
                    if not self._stop.is_set():
                        counts[workload.run(client, rng)] += 1

    def counts(self):
        """Returns how often each operation was done so far, or raises a caller's failure."""
        for caller in self._callers:
            if caller.done():
                caller.result()
        return sum((collections.Counter(dict(c)) for c in self._counts), collections.Counter())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self.counts()
