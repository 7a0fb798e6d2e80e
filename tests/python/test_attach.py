"""Attached weights: with NumPy on the CPU, and with torch, CuPy and JAX wherever those run."""

import asyncio
import contextlib
import dataclasses
import gc
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import quantd
from checks import assert_identical, fails, refused
from frameworks import every_framework
from quantd import _programs
from reference import BF16, E4M3, F32, check_gemm
from samples import ROOT, every_scheme, normal

LIBRARY = Path(_programs.kernel_library())


def put(client, rng, scheme="w4a16", n=96, k=256, bias=None, **options):
    q = client.quantize(normal(rng, n, k), scheme, **options)
    return q, client.put(q, bias=bias)


@every_framework
@every_scheme
def test_every_scheme_is_right_and_few_rows_have_the_daemons_bits(
    client, on_gpu, rng, framework, scheme
):
    bias = normal(rng, 96)
    q, weight = put(client, rng, bias=bias, **scheme)
    attached = client.attach(weight, framework.device)
    assert (attached.weight, attached.device, attached.shared) == (weight, framework.device, False)
    for rows in (1, 32, 70):
        x = normal(rng, rows, 256)
        y = framework.to_host(attached.gemm(framework.make(x)))
        check_gemm(y, x, q, bias, kernel=attached.kernel)
        if rows <= 32 and on_gpu == (framework.device != "cpu"):
            assert_identical(y, client.gemm(x, weight))


VIEWS = {
    "a vector": lambda x: x[0, 0, :256],
    "rows with gaps": lambda x: x[1, :, 3:259],
    "every other column": lambda x: x[1, :, ::2],
    "axes that make no matrix": lambda x: x[::2, 1:4, :256],
    "axes that make one": lambda x: x[:, :, :256],
    "transposed": lambda x: x.reshape(-1)[: 256 * 5].reshape(256, 5).T,
    "no rows": lambda x: x[:, :0, :256],
}


@every_framework
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_give_the_bits_of_a_copy(client, rng, framework, view):
    attached = client.attach(put(client, rng)[1], framework.device)
    x, bias = normal(rng, 3, 6, 512), normal(rng, 192, dtype=F32)
    expected = attached.gemm(framework.make(view(x).copy()), framework.make(bias[::2].copy()))
    y = attached.gemm(view(framework.make(x)), framework.make(bias)[::2])
    assert type(y) is type(expected)
    assert y.shape == (*view(x).shape[:-1], 96)
    assert_identical(framework.to_host(y), framework.to_host(expected))


@every_framework
def test_out_may_have_gaps_or_be_the_input(client, rng, framework):
    attached, x = (
        client.attach(put(client, rng, n=256)[1], framework.device),
        normal(rng, 2, 3, 256),
    )
    if framework.name == "jax":
        with refused("out", "JAX"):
            attached.gemm(framework.make(x), out=framework.make(x))
        return
    expected = framework.to_host(attached.gemm(framework.make(x), out_dtype="float32"))
    for place in (np.s_[:, :, 1:513:2], np.s_[:, :3, :256]):
        whole = np.zeros((2, 3 + (place[1] != slice(None)), 600), F32)
        out = (target := framework.make(whole))[place]
        assert attached.gemm(framework.make(x), out=out) is out
        whole = np.zeros_like(whole)
        whole[place] = expected
        assert_identical(framework.to_host(target), whole)
    both = framework.make(x)
    assert_identical(framework.to_host(attached.gemm(both, out=both)), expected.astype(x.dtype))


@every_framework
def test_the_keywords_are_those_of_the_clients_gemm(client, rng, framework):
    q, weight = put(client, rng, "w8a8")
    attached, x = client.attach(weight, framework.device), normal(rng, 5, 256)
    for options in ({"input_scale": 0.03}, {"input_scaling": "per_tensor"}, {"out_scale": -2}):
        y = framework.to_host(attached.gemm(framework.make(x), out_dtype=F32, **options))
        assert y.dtype == F32
        check_gemm(y, x, q, **options)
    values, indices = map(framework.to_host, attached.gemm(framework.make(x), top_k=4))
    expected = client.gemm(x, weight, top_k=4)
    assert_identical(values, expected[0])
    assert indices.tolist() == expected[1].tolist()


@every_framework
def test_a_wrong_array_raises_an_error_that_names_it(client, rng, framework):
    attached, make = client.attach(put(client, rng)[1], framework.device), framework.make
    x = make(normal(rng, 2, 256))
    mistakes = {
        "x.shape is [2, 5]": lambda: attached.gemm(x[:, :5]),
        "x.shape is []": lambda: attached.gemm(make(np.ones((), F32))),
        "x.dtype is": lambda: attached.gemm(make(np.ones((2, 256), np.int32))),
        "bias.shape is [256]": lambda: attached.gemm(x, x[0]),
        "top_k is 1025": lambda: attached.gemm(x, top_k=1025),
        "input_scale is set": lambda: attached.gemm(x, input_scale=2),
        "out_dtype is": lambda: attached.gemm(x, out_dtype="int8"),
    }
    if framework.name != "jax":
        out = make(normal(rng, 2, 96))
        mistakes["out.shape is [2, 256]"] = lambda: attached.gemm(x, out=x)
        mistakes["out.dtype is"] = lambda: attached.gemm(x, out=out, out_dtype=F32)
    if framework.device != "cpu":
        mistakes["x is on cpu"] = lambda: attached.gemm(normal(rng, 2, 256))
        mistakes["bias is on cpu"] = lambda: attached.gemm(x, normal(rng, 96))
    for words, mistake in mistakes.items():
        with refused(words):
            mistake()


def test_numpy_may_bring_ml_dtypes_lists_broadcasts_and_any_byte_order(client, rng):
    q, weight = put(client, rng, "fp8")
    attached, x = client.attach(weight, "cpu"), normal(rng, 4, 256, dtype=F32)
    for dtype in (BF16, E4M3):
        check_gemm(attached.gemm(x.astype(dtype)), x.astype(dtype), q)
    unaligned = np.frombuffer(b"?" + x.tobytes(), F32, offset=1).reshape(x.shape)
    for other in (x.tolist(), x.astype(">f4"), x.astype(float), unaligned, x[::-1].copy()[::-1]):
        assert_identical(attached.gemm(other), attached.gemm(x))
    rows, half = np.broadcast_to(x[0], (3, 256)), np.broadcast_to(F32(0.5), 96)
    assert_identical(attached.gemm(rows, half), attached.gemm(rows.copy(), half.copy()))
    with refused("out", "writable"):
        attached.gemm(x, out=np.broadcast_to(F32(0), (4, 96)))


def test_act_order_and_a_static_scale_come_along(client, rng):
    g_idx = rng.permutation(256) // 32
    q, weight = put(client, rng, group_size=32, g_idx=g_idx, symmetric=False)
    static = dataclasses.replace(put(client, rng, "w8a8")[0], input_scale=0.01)
    for matrix, held in ((q, weight), (static, client.put(static))):
        check_gemm(client.attach(held, "cpu").gemm(x := normal(rng, 3, 256)), x, matrix)


def test_it_outlives_its_weight_and_its_client_and_ends_when_closed(daemon, client):
    with quantd.connect(daemon.address) as other:
        other.put(other.quantize([[3]], "w16a16"), name="w")
        attached = other.attach("w", "cpu")
        other.delete("w")
    gc.collect()
    with attached:
        assert attached.gemm([2]) == 6
    attached.close()
    with fails("FAILED_PRECONDITION", "closed"):
        attached.gemm([2])
    with fails("NOT_FOUND", "w"):
        client.attach("w")


def test_a_wrong_argument_of_attach_is_named(client, rng):
    q, weight = put(client, rng)
    for device in ("tpu", "cuda:x", -1, 1.0):
        with refused("device is"):
            client.attach(weight, device)
    with refused("weight is"):
        client.attach(q)
    with pytest.raises(quantd.Error, match="GPU 99"):
        client.attach(weight, "cuda:99")


def test_threads_share_one_also_while_it_is_closed(client, rng):
    attached, xs = client.attach(put(client, rng)[1], "cpu"), normal(rng, 200, 3, 256)
    expected = [attached.gemm(x) for x in xs]

    def multiply(i):
        if i == 150:
            attached.close()
        with contextlib.suppress(quantd.Error):
            assert_identical(attached.gemm(xs[i]), expected[i])
            return True

    with ThreadPoolExecutor(4) as pool:
        assert 100 < list(pool.map(multiply, range(200))).count(True) < 200


def test_the_asyncio_client_attaches(daemon, client):
    async def attach():
        async with quantd.aio.connect(daemon.address) as other:
            return await other.attach("w", "cpu")

    client.put(client.quantize([[3]], "w16a16"), name="w")
    assert asyncio.run(attach()).gemm([2]) == 6


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
def test_the_library_exports_what_its_header_declares_and_needs_no_grpc_or_cuda():
    header = (ROOT / "library/include/quantd/kernels.h").read_text()
    declared = set(re.findall(r"^\w[\w *]+ (quantd_\w+)\(", header, re.MULTILINE))
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    assert {line.split()[-1] for line in symbols.splitlines()} == declared
    needed = subprocess.check_output(["ldd", LIBRARY], text=True)
    assert not re.search(r"lib(grpc|protobuf|cuda)", needed)


def test_the_manuals_c_program_prints_what_the_manual_says(tmp_path):
    if not (compiler := shutil.which(os.environ.get("CC", "cc"))):
        pytest.skip("needs a C compiler")
    manual = (ROOT / "docs/library.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
    places = [f"-I{ROOT}/library/include", f"-Wl,-rpath,{LIBRARY.parent}"]
    places += os.environ.get("LDFLAGS", "").split()
    subprocess.check_call([compiler, *strict, "main.c", LIBRARY, *places], cwd=tmp_path)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert f"prints `{printed.strip()}`" in manual
