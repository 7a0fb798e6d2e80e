"""quantctl and the flags of quantd, as a shell runs them."""

import contextlib
import queue
import shutil
import socket

import grpc
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from daemons import Daemon
from models import load, run
from quantd.v1 import service_pb2 as pb


def line_of(report, name):
    (line,) = (line for line in report.splitlines() if line.startswith(name + " "))
    return line


@pytest.fixture
def model(tmp_path, rng):
    shapes = {
        "embed_tokens.weight": (10, 256),
        "up.weight": (256, 256),
        "up.bias": (256,),
        "mlp.gate.weight": (8, 256),
        "norm.weight": (256,),
        "lm_head.weight": (10, 256),
    }
    tensors = {name: rng.normal(0, 0.05, shape).astype("f2") for name, shape in shapes.items()}
    tensors["mask"] = np.array([True, False])
    path = tmp_path / "modèle 1.safetensors"
    save_file(tensors, path, metadata={"format": "pt"})
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


def read(path, name):
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def test_quantize_needs_no_server_and_copies_what_it_leaves_alone(model, target, tmp_path):
    report = run("quantctl", "quantize", model, target, "--scheme", "w4a16", QUANTD_LISTEN="x")
    assert "w4a16 g128" in line_of(report, "up.weight")
    reasons = {
        "embed_tokens.weight": "embedding",
        "mlp.gate.weight": "router",
        "norm.weight": "norm",
        "lm_head.weight": "output head",
        "up.bias": "bias",
        "mask": "not named *.weight",
    }
    for name, reason in reasons.items():
        assert line_of(report, name).endswith(reason)
        assert read(target, name).tobytes() == read(model, name).tobytes()
    with safetensors.safe_open(target, "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        made = set(file.keys()) - set(reasons)
    assert made == {"up.weight_packed", "up.weight_scale", "up.weight_shape"}
    assert set(tmp_path.iterdir()) == {model, target}


@pytest.mark.parametrize(
    ("flags", "layout", "options"),
    [
        ("w4a16 --asymmetric", "compressed_tensors", {"symmetric": False}),
        ("w4a16 --layout awq --group-size 32", "awq", {"symmetric": False, "group_size": 32}),
        ("w4a16 --layout awq --rule autoawq", "awq", {"rule": "autoawq"}),
        ("w4a16 --layout gptq --group-size -1", "gptq", {"group_size": -1}),
        ("w4a16 --sparsity 2:4", "marlin_24", {"sparsity": "2:4"}),
        ("w4a8", "qqq", {}),
        ("w4afp8", "fastdeploy", {}),
        ("nvfp4a16 --layout modelopt", "modelopt", {}),
        ("w8a8 --sparsity block --block-size 32", "bsr", {"sparsity": "block", "block_size": 32}),
    ],
)
def test_quantize_writes_what_the_calls_give(
    quantctl, client, rng, tmp_path, target, flags, layout, options
):
    w = rng.normal(0, 0.05, (256, 256)).astype("f2")
    save_file({"up.weight": w}, tmp_path / "in")
    quantctl("quantize", tmp_path / "in", target, "--scheme", *flags.split())
    method = "rtn" if "rule" in options else "mse"
    q = client.quantize(w, flags.split()[0], method=method, positive_scales=True, **options)
    expected = client.pack(q, layout)
    assert {name: tensor.tobytes() for name, tensor in load(target).items()} == {
        "up." + name: tensor.tobytes() for name, tensor in expected.items()
    }


def test_a_target_is_replaced_only_with_force_and_the_source_never(quantctl, model, target):
    target.write_text("precious")
    command = ["quantize", model, target, "--scheme", "w4a16"]
    assert "--force" in quantctl(*command, status=1)
    assert target.read_text() == "precious"
    quantctl(*command, "--force")
    assert read(target, "up.weight_shape").tolist() == [256, 256]
    assert "itself" in quantctl("quantize", model, model, "--scheme", "w4a16", "--force", status=1)


def test_a_failure_half_way_names_the_tensor_and_writes_nothing(quantctl, tmp_path, target):
    bad = np.ones((8, 128), "f2")
    bad[5, 77] = np.nan
    source = tmp_path / "in"
    save_file({"a.weight": np.ones((8, 128), "f2"), "b.weight": bad}, source)
    error = quantctl("quantize", source, target, "--scheme", "w4a16", status=1)
    assert "b.weight" in error
    assert "[5, 77]" in error
    assert list(tmp_path.iterdir()) == [source]


def test_names_from_a_file_cannot_steer_the_terminal(quantctl, tmp_path, target):
    save_file({"a\x1b[2J\n\x9bé.weight": np.ones((8, 128), "f2")}, tmp_path / "in")
    report = quantctl("quantize", tmp_path / "in", target, "--scheme", "w4a16")
    assert r"a\x1b[2J\x0a\u009bé.weight" in report


def test_put_ls_gemm_and_rm_work_on_one_weight(quantctl, client, model, target, tmp_path, rng):
    quantctl("put", model, "--scheme", "w4a16")
    weight = client.get("up")
    assert weight.id in line_of(quantctl("ls"), "up")

    x = rng.normal(size=(3, 256)).astype("f2")
    save_file({"x": x}, tmp_path / "x")
    assert "float16 [3, 256]" in quantctl("gemm", weight.id, tmp_path / "x")
    quantctl("gemm", "up", tmp_path / "x", "--output", target, "--out-dtype", "float32")
    q = client.quantize(read(model, "up.weight"), "w4a16")
    expected = client.gemm(x, q, bias=read(model, "up.bias"), out_dtype="float32")
    np.testing.assert_array_equal(read(target, "y"), expected)

    assert "absent" in quantctl("rm", "up", "absent", status=1)
    quantctl("rm", "up")
    assert weight.id not in quantctl("ls")


SAVED_AS = {
    "float32": lambda a: a,
    "float16": lambda a: a.astype("f2"),
    "float64": lambda a: a.astype("f8"),
    "transposed": np.asfortranarray,
    "big-endian": lambda a: np.asfortranarray(a, ">f8"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_search_of_npy_files_finds_what_the_client_does(quantctl, client, tmp_path, rng, save):
    rows, queries = (save(rng.normal(size=(n, 96)).astype("f4")) for n in (700, 3))
    np.save(tmp_path / "my rows.npy", rows)
    with (tmp_path / "queries.NPY").open("wb") as file:
        np.lib.format.write_array(file, queries, version=(2, 0))
    quantctl("put", tmp_path / "my rows.npy", "--scheme", "w8a16")
    values, indices = client.gemm(queries, client.quantize(rows, "w8a16"), top_k=4)

    search = ["gemm", "my rows", tmp_path / "queries.NPY", "--top-k", "4"]
    lines = quantctl(*search).splitlines()[1:]
    assert [
        [int(pair.split(":")[0]) for pair in line.split()] for line in lines
    ] == indices.tolist()
    quantctl(*search, "-o", tmp_path / "best")
    np.testing.assert_array_equal(read(tmp_path / "best", "y"), values)
    np.testing.assert_array_equal(read(tmp_path / "best", "indices"), indices)


def test_gemm_takes_a_list_a_mask_and_expert_ids(quantctl, client, tmp_path, rng):
    x = rng.normal(size=(2, 64)).astype("f4")
    ids, allowed = np.array([2, 0], "i4"), np.arange(12) % 5 == 1
    bits = np.packbits(allowed, bitorder="little")
    save_file({"x": x, "ids": ids, "bits": bits}, tmp_path / "in.safetensors")
    base, added, experts = (
        client.quantize_and_put(rng.normal(size=shape).astype("f4"), "w8a16")[0]
        for shape in [(7, 64), (5, 64), (3, 4, 64)]
    )
    common = [tmp_path / "in.safetensors", "--tensor", "x", "--force", "-o", tmp_path / "out"]

    quantctl("gemm", base.id, "--and", added.id, *common, "--top-k", "4", "--mask", "bits")
    _, indices = client.gemm(x, [base, added], top_k=4, mask=allowed)
    assert sorted(indices[0]) == [-1, 1, 6, 11]
    np.testing.assert_array_equal(read(tmp_path / "out", "indices"), indices)
    quantctl("gemm", experts.id, *common, "--expert-ids", "ids")
    expected = client.gemm(x, experts, expert_ids=ids)
    np.testing.assert_array_equal(read(tmp_path / "out", "y"), expected)
    assert "[3, 4, 64]" in quantctl("ls")


@pytest.mark.parametrize(
    ("array", "spoil", "words"),
    [
        (np.ones((4, 32), "i8"), bytes, "astype"),
        (np.array([{}], object), bytes, "astype"),
        (np.ones((4, 32)), lambda data: data[:-1], "1023 bytes"),
        (np.ones((4, 32)), lambda data: data * 2, "one whole array"),
        (
            np.ones((4, 32)),
            lambda data: data.replace(b"(4, 32), }     ", b"(40000000000,),"),
            "takes",
        ),
        (np.ones((4, 32)), lambda _: b"1,2,3\n", "numpy.save"),
        (np.ones(32), bytes, "[32]"),
    ],
)
def test_an_npy_file_that_is_no_matrix_is_refused(quantctl, client, tmp_path, array, spoil, words):
    np.save(path := tmp_path / "rows.npy", array)
    assert "--scheme" in quantctl("put", path, status=1)
    path.write_bytes(spoil(path.read_bytes()))
    assert words in quantctl("put", path, "--scheme", "w4a16", status=1)
    assert not client.list_weights()


def test_info_finds_the_server_in_the_environment(daemon, client):
    report = run("quantctl", "info", QUANTD_SERVER=daemon.address)
    for word in (client.info().version, client.info().devices[0].name, "nvfp4", "awq", "sm100"):
        assert word in report


def test_an_absent_server_is_named(tmp_path):
    address = f"unix:{tmp_path}/none"
    assert address in run("quantctl", "--server", address, "ls", status=1)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("MAX_TENSOR_BYTES", "lots"), ("BUFFER_LEASE", "nan"), ("FORCE_ARCH", "sm75")],
)
def test_a_bad_variable_stops_the_daemon_and_is_not_ignored(variable, value):
    flags = ["--listen", "127.0.0.1:0", "--metrics-listen", "off", "--exit-with-stdin"]
    error = run("quantd", *flags, status=2, **{"QUANTD_" + variable: value})
    assert "--" + variable.lower().replace("_", "-") in error


def test_a_unix_socket_is_taken_from_the_dead_but_not_from_the_living(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with Daemon(listen=f"unix:{path}") as first:
        flags = ["--listen", first.address, "--metrics-listen", "off", "--exit-with-stdin"]
        assert "already in use" in run("quantd", *flags, status=1)
        assert "NAME" in run("quantctl", "--server", first.address, "ls")
    assert not path.exists()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_reflection_describes_the_health_service(daemon):
    assert "SERVING" in run("grpcurl", "-plaintext", daemon.address, "grpc.health.v1.Health/Check")


def test_a_stopping_daemon_refuses_new_calls_and_finishes_running_ones():
    with Daemon() as daemon:
        buffer = daemon.stub.CreateBuffer(pb.CreateBufferRequest(size_bytes=2)).id
        chunks = queue.SimpleQueue()
        writing = daemon.stub.WriteBuffer.future(iter(chunks.get, None))
        chunks.put(pb.WriteBufferRequest(id=buffer, data=b"a"))
        while True:  # Until the stream has reached the daemon.
            with contextlib.suppress(grpc.RpcError):
                list(daemon.stub.ReadBuffer(pb.ReadBufferRequest(id=buffer, size_bytes=1)))
                break
        health = daemon.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
        assert next(health) == b"\x08\x01"  # SERVING
        daemon.process.terminate()
        assert next(health) == b"\x08\x02"  # NOT_SERVING
        with pytest.raises(grpc.RpcError, match="shutting down"):
            daemon.stub.ListWeights(pb.ListWeightsRequest())
        chunks.put(pb.WriteBufferRequest(offset=1, data=b"b"))
        chunks.put(None)
        assert writing.result().written_bytes == 2


def test_a_compressed_request_is_refused(stub):
    request = pb.DeleteBufferRequest(id="a" * 10000)
    stub.DeleteBuffer(request)
    with pytest.raises(grpc.RpcError) as refusal:
        stub.DeleteBuffer(request, compression=grpc.Compression.Gzip)
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
