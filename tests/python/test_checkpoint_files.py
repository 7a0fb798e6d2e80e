"""Model folders as users have them, and what becomes of the target when something goes wrong."""

import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from daemons import Daemon
from models import INDEX, files_of, llama, load, run, write_model

SHARD = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def quantize(daemon):
    command = ["quantctl", "--server", daemon.address, "quantize", "--scheme", "w4a16"]
    return lambda *words, **options: run(*command, *words, **options)


@pytest.fixture
def model(tmp_path, rng):
    return write_model(tmp_path / "in", llama(rng, layers=1), 3, model_type="llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_snapshot_in_the_cache_of_a_windows_user_gives_the_same_bytes(quantize, model, tmp_path):
    blobs, snapshot = tmp_path / "modèle à moi/blobs", tmp_path / "modèle à moi/snapshots/1 2"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for i, (name, data) in enumerate(files_of(model).items()):
        is_edited = name in ("config.json", INDEX)
        edited = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n"
        (blobs / str(i)).write_bytes(edited if is_edited else data)
        (snapshot / name).symlink_to(f"../../blobs/{i}")
    target = tmp_path / "neu/größe $1"
    quantize(model, tmp_path / "plain")
    quantize(f"{snapshot}/", f"{target}/")
    assert files_of(target) == files_of(tmp_path / "plain")
    assert not any(path.is_symlink() for path in target.iterdir())


def test_a_config_keeps_what_python_wrote_in_it(quantize, model, out):
    config = {
        "limit": [0.0, float("inf")],
        "low": float("-inf"),
        'é "NaN"': "Infinity\\",
        "e": 1e-6,
    }
    (model / "config.json").write_text(json.dumps(config))
    quantize(model, out)
    assert config.items() < json.loads((out / "config.json").read_text()).items()


def test_other_weights_stay_behind_and_all_else_is_copied(quantize, model, out):
    copied = ["README.md", "1_Pooling/config.json", "tokenizer.model"]
    for name in [*copied, "pytorch_model.bin", "onnx/model.onnx", "onnx/a.json", ".git/HEAD"]:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    assert '"onnx/", "pytorch_model.bin"' in quantize(model, out)
    others = {name for name in files_of(out) if not name.startswith("model")}
    assert others == {*copied, "config.json", "tokenizer.json"}


def point(model, shard):
    index = json.loads((model / INDEX).read_text())
    index["weight_map"]["model.norm.weight"] = shard
    (model / INDEX).write_text(json.dumps(index))


def leave_only(model, name):
    for path in model.glob("model*"):
        path.unlink()
    (model / name).write_bytes(b"PK\x03\x04")


def break_link(path):
    path.unlink()
    path.symlink_to("gone")


def damage(do, name, cause):
    return pytest.param(do, name, cause, id=f"{cause}-{name}")


@pytest.mark.parametrize(
    ("do", "name", "cause"),
    [
        damage(
            lambda m: (m / SHARD).write_bytes((m / SHARD).read_bytes()[:-9]), SHARD, "truncated"
        ),
        damage(lambda m: (m / SHARD).write_bytes(POINTER), SHARD, "Git LFS"),
        damage(lambda m: (m / "tokenizer.json").write_bytes(POINTER), "tokenizer.json", "Git LFS"),
        damage(lambda m: (m / SHARD).unlink(), SHARD, "missing"),
        damage(lambda m: break_link(m / SHARD), SHARD, "broken link"),
        damage(lambda m: (m / INDEX).unlink(), INDEX, "missing"),
        damage(lambda m: (m / INDEX).write_text("{}"), INDEX, "weight_map"),
        damage(lambda m: leave_only(m, "pytorch_model.bin"), "pytorch_model.bin", "pickle"),
        damage(lambda m: leave_only(m, "q4.gguf"), "q4.gguf", "GGUF"),
        damage(lambda m: point(m, f"../in/{SHARD}"), INDEX, "outside"),
        damage(lambda m: point(m, str(m / SHARD)), SHARD, "outside"),
        damage(lambda m: point(m, SHARD.replace("2", "1")), "model.norm.weight", "lacks"),
        damage(lambda m: (m / "config.json").write_text('{"a": 1,\n}'), "config.json", "line 2"),
        damage(lambda m: (m / "config.json").write_text("{}", "utf-16"), "config.json", "UTF-16"),
        damage(lambda m: (m / "config.json").write_text("[" * 10**6), "config.json", "nests"),
    ],
)
def test_a_damaged_folder_gets_the_file_and_the_cause(quantize, model, out, do, name, cause):
    do(model)
    error = quantize(model, out, status=1).replace(str(model), "")
    assert name in error
    assert cause in error
    assert list(model.parent.iterdir()) == [model]


def test_a_folder_is_replaced_only_on_request_and_then_whole(quantize, model, out):
    out.mkdir()
    quantize(model, out)
    (out / "stale").write_text("precious")
    before = files_of(out)
    assert "--force" in quantize(model, out, status=1)
    assert files_of(out) == before
    quantize(model, out, "--force")
    assert files_of(out).keys() == before.keys() - {"stale"}
    assert set(out.parent.iterdir()) == {model, out}


def test_not_even_force_replaces_the_input_or_a_tree_of_other_things(quantize, model, out):
    (out / "photos").mkdir(parents=True)
    (model.parent / "link").symlink_to(model)
    for target, cause in [
        (model.parent / "link", "itself"),
        (model.parent, "holds the input"),
        (out, "no model"),
        (model / "config.json", "no folder"),
    ]:
        assert cause in quantize(model, target, "--force", status=1)
    assert (out / "photos").exists()


def test_a_failure_in_the_last_shard_leaves_the_old_target(quantize, model, out, rng):
    quantize(model, out)
    before = files_of(out)
    tensors = load(model) | {"z.weight": np.full((8, 128), np.nan, "f2")}
    shutil.rmtree(model)
    write_model(model, tensors, len(tensors))
    assert "z.weight" in quantize(model, out, "--force", status=1)
    assert files_of(out) == before
    assert set(out.parent.iterdir()) == {model, out}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_run_that_is_stopped_leaves_no_target(quantize, model, out, number):
    draft = out.with_name(".out.quantd-draft")
    with Daemon() as daemon:
        daemon.process.send_signal(signal.SIGSTOP)  # The run cannot finish.
        command = [
            "quantctl",
            "--server",
            daemon.address,
            "quantize",
            model,
            out,
            "--scheme",
            "w8a8",
        ]
        with subprocess.Popen(command) as client:
            try:
                while not (draft / "out/tokenizer.json").exists() and client.poll() is None:
                    time.sleep(0.01)
                assert "another quantctl" in quantize(model, out, status=1)
                client.send_signal(number)
            finally:
                daemon.process.send_signal(signal.SIGCONT)
    assert client.returncode == -number
    assert not out.exists()
    assert draft.exists() == (number == signal.SIGKILL)
    quantize(model, out)
    assert set(out.parent.iterdir()) == {model, out}
