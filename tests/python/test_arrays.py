"""What the client makes of the arrays and arguments that it is given."""

import dataclasses
import pickle
import subprocess
import sys
import tracemalloc

import grpc
import numpy as np
import pytest

import quantd
from checks import assert_identical, assert_same_matrix, assert_serves, refused
from reference import BF16, E4M3, F16, F32
from samples import normal


def read_only(a):
    return np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape)


def misaligned(a):
    return np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


def big_endian(a):
    return a.view(f"u{a.itemsize}").byteswap().view(a.dtype.newbyteorder())


DISGUISES = {
    "transposed": np.asfortranarray,
    "every other column": lambda a: a.repeat(2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": big_endian,
    "big-endian and transposed": lambda a: big_endian(np.asfortranarray(a)),
    "read-only": read_only,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
@pytest.mark.parametrize("shape", [(6, 10), (1500, 1100), (3, 600_001)], ids=str)
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_any_memory_layout_arrives_as_its_values(client, rng, disguise, shape, dtype):
    w = normal(rng, *shape, dtype=dtype)
    w[w == 0] = 1
    assert_identical(client.quantize(disguise(w), "w16a16").codes, w)


def test_a_large_strided_array_is_sent_without_a_whole_copy(client, rng):
    q = client.quantize(np.eye(1, 4096, dtype=F16), "w16a16")
    x = np.broadcast_to(normal(rng, 8192, 1), (8192, 4096))
    tracemalloc.start()
    y = client.gemm(x, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(y, x[:, :1])
    assert peak < x.nbytes / 4


def test_many_tensors_that_each_fit_a_message_but_not_together_arrive(client, rng):
    sources = [normal(rng, 509, 1001 + i) + F16(9) for i in range(9)]
    for q, source in zip(client.quantize(sources, "w16a16"), sources, strict=True):
        assert_identical(q.codes, source)


@pytest.mark.parametrize("rows", [2, 2000])
def test_results_are_writable(client, rng, rows):
    assert client.quantize(normal(rng, rows, 1024), "w16a16").codes.flags.writeable


def test_float64_and_lists_are_rounded_to_float32(client, rng):
    w = rng.normal(size=(4, 32))
    expected = client.quantize(w.astype(F32), "w4a16")
    for same in (w, w.tolist(), list(w)):
        assert_same_matrix(client.quantize(same, "w4a16"), expected)
    assert client.gemm([1] * 32, expected).dtype == F32


def test_a_list_of_one_matrix_gives_a_list(client):
    assert [q.shape for q in client.quantize([[[1, 2]]], "w16a16")] == [(1, 2)]


def test_a_dtype_may_be_a_name_or_a_type_and_a_scalar_may_be_an_array(client):
    q = client.quantize([[2]], "w16a16", group_size=np.int64(-1), symmetric=np.True_)
    for dtype in ("bfloat16", BF16, np.dtype(BF16)):
        assert client.dequantize(q, dtype).dtype == BF16
    for scale in (F16(3), np.array(3.0), np.array([3]), quantd.TensorScale(3)):
        assert client.gemm([1], q, out_scale=scale).tolist() == [6]


ONES = np.ones((8, 32), F16)
MISTAKES = {
    "w has dtype complex64": lambda c, q: c.quantize(ONES.astype("c8"), "w4a16"),
    "w has dtype bool": lambda c, q: c.quantize(ONES > 0, "w4a16"),
    "w is None": lambda c, q: c.quantize(None, "w4a16"),
    "w is not a dense array": lambda c, q: c.quantize([[1, 2], [3]], "w4a16"),
    "w is a masked array": lambda c, q: c.quantize(np.ma.masked_array(ONES), "w4a16"),
    "w[1] holds a float64 beyond": lambda c, q: c.quantize([ONES, np.array([[1e300]])], "w4a16"),
    "scheme is 4": lambda c, q: c.quantize(ONES, 4),
    "group_size is 'all'": lambda c, q: c.quantize(ONES, "w4a16", group_size="all"),
    "group_size is 1.5": lambda c, q: c.quantize(ONES, "w4a16", group_size=1.5),
    "block_size is 4294967296": lambda c, q: c.quantize(ONES, "w4a16", block_size=2**32),
    "sparsity is '1:2'": lambda c, q: c.quantize(ONES, "w4a16", sparsity="1:2"),
    "g_idx is 4294967296": lambda c, q: c.quantize(ONES, "w4a16", g_idx=[2**32] * 32),
    "dtype is 'float64'": lambda c, q: c.dequantize(q, "float64"),
    "out_dtype is 'wide'": lambda c, q: c.gemm(ONES, q, out_dtype="wide"),
    "out_scale is array": lambda c, q: c.gemm(ONES, q, out_scale=np.ones(2)),
    "input_scaling is 'row'": lambda c, q: c.gemm(ONES, q, input_scaling="row"),
    "the matrix is array": lambda c, q: c.gemm(ONES, ONES),
    "x.shape is []": lambda c, q: c.gemm(np.array(1, F16), q),
    "layout is 3": lambda c, q: c.pack(q, 3),
    "tensors is [": lambda c, q: c.unpack([ONES], "awq"),
    "a key of tensors is 0": lambda c, q: c.unpack({0: ONES}, "awq"),
    "shape is 5": lambda c, q: c.unpack({}, "awq", shape=5),
    "q is array": lambda c, q: c.put(ONES),
    "w is a list of matrices": lambda c, q: c.quantize_and_put([ONES, ONES], "w4a16"),
    "a keyword is 'bits'": lambda c, q: c.quantize_and_put(ONES, "w4a16", bits=4),
    "name is 7": lambda c, q: c.put(q, name=7),
    "name is '\\udc80'": lambda c, q: c.put(q, name="\udc80"),
    "weight is None": lambda c, q: c.delete(None),
    "tensor_scale is 'x'": lambda c, q: c.put(dataclasses.replace(q, tensor_scale="x")),
    "codes": lambda c, q: c.put(dataclasses.replace(q, codes=q.codes[1:])),
    "scales": lambda c, q: c.put(dataclasses.replace(q, scales=None)),
    "zeros": lambda c, q: c.put(dataclasses.replace(q, zeros=np.full((8, 1), 16, np.uint8))),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_an_error_that_names_it(client, words):
    q = client.quantize(ONES, "w4a16")
    with refused(words):
        MISTAKES[words](client, q)
    assert_serves(client)


def test_errors_and_matrices_cross_process_boundaries(client):
    error = pickle.loads(pickle.dumps(quantd.Error(grpc.StatusCode.NOT_FOUND, "gone")))
    assert (error.code, str(error)) == (grpc.StatusCode.NOT_FOUND, "NOT_FOUND: gone")
    q = client.quantize(ONES, "nvfp4")
    assert_same_matrix(pickle.loads(pickle.dumps(q)), q)


def test_the_package_does_not_import_torch():
    subprocess.check_call(
        [sys.executable, "-c", "import quantd, sys; exit('torch' in sys.modules)"]
    )


@pytest.mark.long
def test_torch_in_gives_torch_out_with_the_same_bits(client, rng):
    """One test for all types, so that only one worker pays for the import."""
    torch = pytest.importorskip("torch")

    def tensor(array):
        return torch.from_numpy(array.astype(F32)).to(getattr(torch, array.dtype.name))

    def assert_same(actual, expected):
        assert actual.dtype == getattr(torch, expected.dtype.name)
        assert actual.reshape(-1).view(torch.uint8).numpy().tobytes() == expected.tobytes()

    for dtype in (F16, BF16, F32):
        w, x = normal(rng, 64, 128, dtype=dtype), normal(rng, 3, 128, dtype=dtype)
        expected = client.quantize(w, "nvfp4")
        q = client.quantize(torch.nn.Parameter(tensor(w.T.copy())).T, "nvfp4")
        assert_same(q.scales, expected.scales)
        assert_same(client.gemm(tensor(x), q), client.gemm(x, expected))
        assert client.gemm(tensor(x)[:0], client.put(q)).shape == (0, 64)
        again = client.unpack(client.pack(q, "modelopt"), "modelopt")
        assert_same(client.dequantize(again, tensor(w).dtype), client.dequantize(expected, dtype))

    q, x = client.quantize(w, "w4afp8"), normal(rng, 3, 128, dtype=E4M3)
    assert_same(client.gemm(tensor(x), q, out_scale=torch.tensor(1.0)), client.gemm(x, q))
    with refused("x is not a dense array"):
        client.gemm(torch.eye(128).to_sparse(), q)
