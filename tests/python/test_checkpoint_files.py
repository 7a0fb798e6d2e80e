"""Model folders as users have them, and what becomes of the target when something goes wrong."""

import json
import shutil
import signal
import subprocess
import time
from functools import partial

import numpy as np
import pytest

from checks import eventually
from daemons import Daemon
from models import INDEX, contents, files_of, llama, load, run, save, write_model, write_statistics
from proxies import proxy_of

SHARD = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def quantize(quantctl):
    return partial(quantctl, "quantize", "--scheme", "w4a16")


@pytest.fixture
def model(tmp_path, rng):
    return write_model(tmp_path / "in", llama(rng, layers=1), 3, model_type="llama")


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


def test_a_checkpoint_is_replaced_only_on_request_and_then_whole(quantize, model, out, rng):
    (model / "README.md").write_text("A model card")
    out.mkdir()
    quantize(model, out)
    (out / "vocab.txt").write_text("of another model")
    before = files_of(out)
    assert "--force" in quantize(model, out, status=1)
    whole = write_model(model.parent / "whole", llama(rng, layers=1), model_type="llama")
    shutil.copy(model / "README.md", whole)
    report = json.loads(quantize(whole, out, "--force", "--dry-run", "--json"))
    assert sorted(report["replaced"]) == sorted(before)
    assert f"Would replace {', '.join(sorted(before))}." in quantize(
        whole, out, "--force", "--dry-run"
    )
    assert files_of(out) == before
    quantize(whole, out, "--force")
    assert files_of(out).keys() == files_of(whole).keys()
    assert set(out.parent.iterdir()) == {model, whole, out}


@pytest.mark.parametrize(
    "name", [".git/HEAD", "evals/run.json", "other.safetensors", "thesis.tex", "README.md", ".env"]
)
def test_force_erases_nothing_but_a_checkpoint(quantize, model, out, name):
    (model / "README.md").write_text("card")
    quantize(model, out)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = files_of(out)
    for flags in ([], ["--dry-run"]):
        assert name.split("/")[0] in quantize(model, out, "--force", *flags, status=1)
    assert files_of(out) == before


def test_not_even_force_replaces_the_input_or_a_folder_without_a_model(quantize, model, out):
    out.mkdir()
    (out / "config.json").write_text("of some program")
    (model.parent / "link").symlink_to(model)
    for target, cause in [
        (model.parent / "link", "itself"),
        (model.parent, "holds the input"),
        (out, "config.json"),
        (model / "config.json", "no folder"),
    ]:
        assert cause in quantize(model, target, "--force", status=1)
    assert files_of(out) == {"config.json": b"of some program"}


def link_files(folder, to):
    folder.mkdir()
    for file in to.iterdir():
        (folder / file.name).symlink_to(f"../{to.name}/{file.name}")
    return folder


def test_force_spares_what_the_input_links_to(quantize, model, tmp_path):
    middle = link_files(tmp_path / "middle", model)
    links = link_files(tmp_path / "links", middle)
    before = files_of(model)
    for target in (model, middle):
        assert "links there" in quantize(links, target, "--force", status=1)
    assert files_of(links) == before


def test_force_spares_the_statistics(quantize, model, tmp_path):
    stats = write_statistics(tmp_path / "stats", {})
    assert "stats" in quantize(model / SHARD, stats, "--stats", stats, "--force", status=1)


def test_weights_beside_the_model_are_carried_over(quantize, model, out, tmp_path):
    extra = {"mtp.fc.weight": np.ones((8, 128), "f2")}
    save(extra, model / "model_mtp.safetensors")
    (model / "codec").mkdir()
    parts = [save(extra, model / "codec/model.safetensors"), model / "sparse_linear.pt"]
    parts[1].write_text("a second head")
    quantize(model, out)
    quantize(model, out, "--force")
    run("quantctl", "dequantize", out, tmp_path / "floats")
    for folder in (out, tmp_path / "floats"):
        assert contents(load(folder / "model_mtp.safetensors")) == contents(extra)
        assert "mtp" not in (folder / INDEX).read_text()
        for part in parts:
            assert (folder / part.relative_to(model)).read_bytes() == part.read_bytes()


def test_a_whole_second_copy_is_left_out_and_named(quantize, model, out):
    save(load(model), model / "model.fp16.safetensors")
    save({"layers.0.wq.weight": np.ones((8, 128), "f2")}, model / "consolidated.safetensors")
    assert '"consolidated.safetensors", "model.fp16.safetensors"' in quantize(model, out)
    assert len(list(out.glob("*.safetensors"))) == 3


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("model-00004-of-00003.safetensors", lambda _: {"late.weight": np.ones(2, "f2")}),
        ("model.safetensors", lambda all: all),
        ("patch.safetensors", lambda all: {"model.norm.weight": all["model.norm.weight"]}),
    ],
)
def test_weights_that_may_or_may_not_belong_are_refused(quantize, model, out, name, tensors):
    save(tensors(load(model)), model / name)
    assert name in quantize(model, out, status=1)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}


def test_no_file_becomes_more_readable(quantize, model, out, tmp_path):
    out.mkdir(0o700)
    (model / SHARD).chmod(0o600)
    (model / "config.json").chmod(0o640)
    (model / "tokenizer.json").chmod(0o604)
    quantize(model, out)
    first = modes(out)
    assert {first[name] for name in first if name.endswith(".safetensors")} == {0o600}
    assert first["out"] == 0o700
    assert not first["config.json"] & 0o037
    assert not first["tokenizer.json"] & 0o073
    for path in model.iterdir():
        path.chmod(0o644)
    quantize(model, out, "--force")
    assert modes(out) == first

    model.chmod(0o700)
    quantize(model, tmp_path / "new")
    (model / SHARD).chmod(0o600)
    quantize(model / SHARD, tmp_path / "file")
    assert (modes(tmp_path)["new"], modes(tmp_path)["file"]) == (0o700, 0o600)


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


@pytest.mark.parametrize("rpc", ["GetServerInfo", "Quantize"])
def test_ctrl_c_stops_a_run_whose_daemon_hangs(daemon, model, out, rpc):
    with proxy_of(daemon) as proxy:
        proxy.held.add(rpc)
        command = ["quantctl", "--server", proxy.address, "quantize", "--scheme", "w8a8"]
        # A shell that runs the tests in the background has them ignore SIGINT.
        with subprocess.Popen(["env", "--default-signal=INT", *command, model, out]) as client:
            try:
                eventually(lambda: rpc in dict(proxy.routes))
                client.send_signal(signal.SIGINT)
                assert client.wait(timeout=15) == -signal.SIGINT
            finally:
                client.kill()
    assert list(out.parent.iterdir()) == [model]
