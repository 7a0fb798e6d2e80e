"""quantctl store: checking and repairing a store, and copying weights out of and into a daemon."""

import contextlib
import itertools
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
from checks import assert_identical, assert_same_matrix, fails
from daemons import Daemon
from models import run
from samples import ROOT, SCHEMES, normal


@contextlib.contextmanager
def serving(*flags, token=None):
    with (
        Daemon("--devices", "cpu", *flags) as daemon,
        quantd.connect(daemon.address, token=token) as client,
    ):
        yield client


def check(store, *flags, status=0):
    """Returns all that it printed."""
    command = ["quantctl", "store", "check", store, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy(client, *words, **options):
    return run("quantctl", "--server", client.address, "store", *words, **options)


def filled(value):
    codes = np.full((8, 32), value, np.float16)
    return quantd.Quantized(scheme="w16a16", shape=codes.shape, codes=codes)


def contents(client):
    """By name, the one value that each weight is filled with."""
    weights = client.list_weights()
    return {weight.name: np.unique(client.fetch(weight).codes).item() for weight in weights}


def file_of(store, weight):
    return store / "weights" / f"{weight.id}.safetensors"


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def lose_empty_files(store):
    """As a copy through an object store does, which has no empty folders either."""
    for path in store.iterdir():
        if path.name != "weights":
            assert not any(part.is_file() and part.stat().st_size for part in path.rglob("*"))
            shutil.rmtree(path)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


VALUES = {"a/one": 1, "b/two é\u202e": 2, "": 3}


@pytest.fixture
def stored(tmp_path):
    """A store that holds VALUES, and its weights."""
    with serving("--store", store := tmp_path / "a store") as client:
        return store, [client.put(filled(value), name or None) for name, value in VALUES.items()]


def test_a_sound_store_passes_and_is_left_as_it_is(stored):
    before = snapshot(store := stored[0])
    for flags in ([], ["--repair"]):
        assert "Checked 3 weights (1.5 KiB), and found 0 faults" in check(store, *flags)
    assert snapshot(store) == before


def test_repair_recovers_a_store_that_lost_its_empty_files(stored):
    store, weights = stored
    lose_empty_files(store)
    before = snapshot(store)
    said = check(store, status=1)
    assert all(weight.id in said for weight in weights)
    assert "add --repair to mend 3 faults" in said
    assert snapshot(store) == before
    assert check(store, "--repair").count("restored") == 3
    assert "0 faults" in check(store)
    with serving("--store", store) as client:
        assert contents(client) == VALUES
        assert {w.id for w in client.list_weights()} == {w.id for w in weights}


def test_a_running_daemon_serves_what_a_repair_restores(stored):
    lose_empty_files(store := stored[0])
    with serving("--store", store) as client:
        assert not client.list_weights()
        client.put(filled(4), "a/one")
        assert "lost+found" in check(store, "--repair")
        assert contents(client) == VALUES | {"a/one": 4}
    assert [path.name for path in (store / "lost+found").iterdir()] == [
        file_of(store, stored[1][0]).name
    ]


def test_of_two_files_for_one_name_the_newer_gets_it(stored):
    store, (old, *_) = stored
    data = file_of(store, old).read_bytes()
    with serving("--store", store) as client:
        client.put(filled(4), old.name)
    file_of(store, old).write_bytes(data)
    lose_empty_files(store)
    check(store, "--repair")
    assert (store / "lost+found" / file_of(store, old).name).read_bytes() == data
    with serving("--store", store) as client:
        assert contents(client) == VALUES | {old.name: 4}


def test_repair_takes_a_name_from_a_weight_that_has_another(stored):
    store = stored[0]
    first, second = (store / "names").iterdir()
    first.rename(spare := store / "spare")
    second.rename(first)
    spare.rename(second)
    assert check(store, status=1).count("not its own") == 2
    check(store, "--repair")
    with serving("--store", store) as client:
        assert contents(client) == VALUES
        assert client.fetch("a/one").codes[0, 0] == 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_last_byte, "checksum"),
        (lambda path: os.truncate(path, 100), ".safetensors"),
        (os.unlink, "missing"),
    ],
    ids=["a bit", "torn", "gone"],
)
def test_a_damaged_weight_is_named_and_keeps_no_other_from_being_imported(stored, damage, words):
    store, (weight, *_) = stored
    damage(file_of(store, weight))
    with serving() as client:
        assert "1 weight could not be read" in copy(client, "import", store, status=1)
        assert sorted(contents(client).values()) == [2, 3]
    files = snapshot(store / "weights")
    for flags in ([], ["--repair"]):
        said = check(store, *flags, status=1)
        assert all(part in said for part in (weight.id, words, "no repair brings back 1 weight"))
    assert snapshot(store / "weights") == files


def test_a_folder_that_is_no_store_is_refused_and_not_made_one(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        assert "is no store" in check(folder, "--repair", status=1)
    assert not snapshot(tmp_path)


def test_a_store_of_the_first_release_is_checked_repaired_and_exported(tmp_path):
    store = shutil.copytree(ROOT / "tests/data/store_v1", tmp_path / "store")
    assert "Checked 8 weights" in check(store)
    with serving("--store", store) as client:
        expected = {w.id: (w.name, client.dequantize(w)) for w in client.list_weights()}
        copy(client, "export", tmp_path / "export")
    lose_empty_files(store)
    check(store, "--repair")
    for folder in (store, tmp_path / "export"):
        with serving("--store", folder) as client:
            assert {w.id for w in client.list_weights()} == expected.keys()
            for weight_id, (name, values) in expected.items():
                assert_identical(client.dequantize(name or weight_id), values)


def test_every_scheme_survives_an_export_and_an_import_bit_for_bit(tmp_path, rng):
    with serving() as source, serving() as target:
        for name, options in SCHEMES.items():
            q = source.quantize(normal(rng, 128, 256), **options)
            source.put(q, f"../{name}", bias=normal(rng, 128))
        source.put(source.quantize(normal(rng, 2048, 2048), "w16a16"), "through a buffer")
        count = len(SCHEMES) + 1
        assert f"Exported {count} weights" in copy(source, "export", tmp_path / "new/export")
        assert f"Checked {count} weights" in check(tmp_path / "new/export")
        assert f"Imported {count} weights" in copy(target, "import", tmp_path / "new/export")
        assert len(target.list_weights()) == count
        for weight in source.list_weights():
            assert_same_matrix(target.fetch(weight.name), source.fetch(weight))


@pytest.mark.long
@pytest.mark.parametrize("has_store", [False, True], ids=["memory", "store"])
def test_an_export_under_a_load_of_writes_has_every_name_that_lasted(tmp_path, has_store):
    store, names, stop = tmp_path / "store", [f"w{i}" for i in range(12)], threading.Event()
    writes = []

    def write(number):
        """Gives `names[i]` values that are i modulo 12, and lets other names come and go."""
        for step in itertools.count(number):
            source.put(filled(step % 2040), names[step % 12])
            source.delete(source.put(filled(0), f"passing {number}"))
            writes.append(step)
            if stop.is_set():
                return

    with serving(*["--store", store] * has_store) as source, ThreadPoolExecutor(3) as pool:
        for i, name in enumerate(names):
            source.put(filled(i), name)
        writers = [pool.submit(write, number) for number in range(3)]
        exports = []
        try:
            while len(exports) < 3 or len(writes) < 100:
                assert not any(writer.done() for writer in writers)
                exports.append(tmp_path / f"export {len(exports)}")
                copy(source, "export", exports[-1])
                if has_store:
                    assert "0 faults" in check(store, "--repair")
                    with serving() as target:
                        copy(target, "import", store)
                        assert contents(target).keys() >= set(names)
        finally:
            stop.set()
    with serving() as target:
        for export in exports:
            copy(target, "import", export)
            found = contents(target)
            assert [found[name] % 12 for name in names] == list(range(12))
            for name in found:
                target.delete(name)


def test_an_import_replaces_nothing_unless_it_is_told_to(stored):
    with serving() as client:
        client.put(filled(9), "a/one")
        assert "--keep-existing" in copy(client, "import", stored[0], status=1)
        assert contents(client) == {"a/one": 9}
        said = copy(client, "import", stored[0], "--keep-existing")
        assert contents(client) == VALUES | {"a/one": 9}
        (unnamed,) = (weight for weight in client.list_weights() if not weight.name)
        assert f"{stored[1][2].id} is now {unnamed.id}" in said
        copy(client, "import", stored[0], "--force", "--prefix", "a/")
        assert contents(client) == VALUES
        assert len(client.list_weights()) == 3


def test_a_token_exports_and_imports_only_within_its_prefix(stored, tmp_path):
    token = {"QUANTD_CLIENT_TOKEN": "0123456789abcdef"}
    (tokens := tmp_path / "tokens").write_text("read-write 0123456789abcdef name=a prefix=a/")
    with serving("--store", stored[0], "--token-file", tokens, token="0123456789abcdef") as client:
        assert "Exported 1 weight " in copy(client, "export", tmp_path / "export", **token)
        said = copy(client, "import", stored[0], "--force", "--prefix", "b/", status=1, **token)
        assert "may use only names" in said
        assert "again with --force" in said


def test_an_export_keeps_whose_each_weight_is(tmp_path):
    team, operator = "team-0123456789abcdef", "operator-0123456789abcdef"
    (tokens := tmp_path / "tokens").write_text(
        f"read-write {team} name=a prefix=a/ max-weight-bytes=600\nread-write {operator}"
    )
    with serving("--token-file", tokens, token=team) as client:
        weight = client.put(filled(1))
        copy(client, "export", tmp_path / "all", QUANTD_CLIENT_TOKEN=operator)
        said = copy(client, "export", tmp_path / "a", "--prefix=a/", QUANTD_CLIENT_TOKEN=team)
        assert "skips 1 weight without a name" in said
    with serving("--token-file", tokens, "--store", tmp_path / "all", token=team) as client:
        assert_identical(client.fetch(weight).codes, filled(1).codes)
        with fails("RESOURCE_EXHAUSTED", "max-weight-bytes"):
            client.put(filled(2))


def test_an_export_overwrites_nothing_and_passes_over_a_damaged_weight(stored, tmp_path):
    store, (weight, *_) = stored
    flip_last_byte(file_of(store, weight))
    with serving("--store", store) as client:
        assert "not empty" in copy(client, "export", store, status=1)
        assert "Left out a/one" in copy(client, "export", tmp_path / "export", status=1)
        assert "Exported 1 weight " in copy(client, "export", tmp_path / "b", "--prefix", "b/")
        with fails("DATA_LOSS"):
            client.fetch(weight)
    assert "Checked 2 weights" in check(tmp_path / "export")


def test_an_export_that_broke_off_is_not_taken_for_a_whole_one(tmp_path, rng):
    with serving() as client:
        client.quantize_and_put(normal(rng, 256, 1024), "w16a16", "large")
        limited = ["bash", "-c", 'ulimit -f 100; trap "" XFSZ; exec "$@"', "-", "quantctl"]
        said = run(*limited, "--server", client.address, "store", "export", tmp_path, status=1)
        assert "cannot export large" in said
        assert "did not finish" in check(tmp_path, status=1)
        assert "did not finish" in copy(client, "import", tmp_path, "--force", status=1)
