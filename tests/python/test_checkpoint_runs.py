"""What a run of quantctl quantize shows as it goes, and how its cost grows."""

import json
import os
import pty
import re
import resource
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from models import llama, load, run, save, write_model


def test_only_a_terminal_gets_a_progress_bar(daemon, rng, tmp_path, out):
    model = write_model(tmp_path / "in", llama(rng), 3)
    command = ["quantctl", "--server", daemon.address, "quantize", model, out, "--scheme", "w4a16"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb") as terminal:
        subprocess.run(
            [*command, "--force"], stdout=subprocess.DEVNULL, stderr=terminal, check=True
        )
        assert b"100%" in screen.read(1 << 16)


def test_the_report_has_one_line_for_like_layers_with_their_worst_error(daemon, rng, tmp_path, out):
    model = write_model(tmp_path / "in", llama(rng, layers=3), model_type="llama")
    command = ["quantctl", "--server", daemon.address, "quantize", model, out, "--scheme", "w4a16"]
    command += ["--exclude", "layers.0.mlp", "--force"]
    rows = [row for row in json.loads(run(*command, "--json"))["tensors"] if "up_" in row["name"]]
    kept, changed = (line for line in run(*command).splitlines() if "up_proj" in line)
    assert kept.startswith("model.layers.0.mlp.up_proj.weight")
    assert changed.startswith("model.layers.*.mlp.up_proj.weight")
    assert f"{max(row.get('relative_rms_error', 0) for row in rows):.2%}" in changed


def peak_memory(daemon, model, out):
    """Of the client, which may take 1 GiB of addresses."""
    # Not preexec_fn: it makes a whole fork, in which this process's gRPC may abort.
    limited = ["sh", "-c", f'ulimit -v {1 << 20} && exec "$@"', "sh"]
    command = ["quantctl", "--server", daemon.address, "quantize", model, out, "--force"]
    with subprocess.Popen(
        [*limited, *command, "--scheme", "w4a16", "--method", "rtn", "--no-fsync"],
        stdout=subprocess.DEVNULL,
    ) as client:
        peak = 0
        while client.poll() is None:  # ru_maxrss would count this process, from before the exec.
            status = Path(f"/proc/{client.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
    assert client.returncode == 0
    return peak << 10


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_tensors(daemon, rng, tmp_path, out):
    w = np.resize(rng.normal(size=1_000_003).astype("f2"), (8192, 4096))
    peaks = []
    for count in (16, 64):
        source = save({f"l.{i}.weight": w for i in range(count)}, tmp_path / "in")
        peaks.append(peak_memory(daemon, source, out))
        source.unlink()
    assert out.stat().st_size > 64 * w.nbytes / 4
    out.unlink()
    assert peaks[1] < peaks[0] + 2 * w.nbytes


def limited(limit, *command, **options):
    return run("sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *command, **options)


def cpu_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def many_labels(folder, count):
    labels = {str(i): f"n{i}" for i in range(count)}
    return write_model(folder, {"up.weight": np.ones((8, 128), "f2")}, id2label=labels), []


def many_tensors(folder, count):
    tensors = {f"experts.{i}.up_proj.weight": np.ones((1, 1), "f2") for i in range(count)}
    model = write_model(folder, tensors | {"up.weight": np.ones((8, 128), "f2")})
    return model, ["--layout", "gptq", "--exclude", "experts"]


@pytest.mark.long
@pytest.mark.parametrize("make", [many_labels, many_tensors])
def test_time_grows_no_faster_than_the_model(tmp_path, out, make):
    seconds = []
    for count in (2000, 20_000):
        model, flags = make(tmp_path / str(count), count)
        command = ["quantctl", "quantize", model, out, "--scheme", "w4a16", "--dry-run", *flags]
        seconds.append(cpu_seconds(*command))
    assert seconds[1] < 20 * seconds[0]


def test_a_config_past_the_limit_is_refused_before_it_takes_memory(daemon, tmp_path, out):
    model = write_model(tmp_path / "in", {"up.weight": np.ones((8, 128), "f2")})
    command = ["quantctl", "--server", daemon.address, "quantize", model, out, "--scheme", "w8a8"]
    (model / "config.json").write_text('{"a": [' + "{}, " * 10**7 + "0]}")
    assert "limit of 1000000" in limited(f"-v {1 << 20}", *command, status=1)
    config = {"id2label": {str(i): f"label {i:30}" for i in range(100_000)}}
    (model / "config.json").write_text(json.dumps(config))
    limited(f"-v {1 << 20}", *command)
    assert json.loads((out / "config.json").read_text())["id2label"] == config["id2label"]


def test_a_model_may_have_more_shards_than_the_process_has_descriptors(daemon, tmp_path, out):
    tensors = {f"l.{i}.weight": np.ones((8, 32), "f2") for i in range(150)}
    model = write_model(tmp_path / "in", tensors, len(tensors))
    command = ["quantctl", "--server", daemon.address, "quantize", model, out, "--scheme", "w8a8"]
    limited("-n 100", *command, "--no-fsync", "--jobs", "4")
    assert len(load(out)) == 2 * len(tensors)
