"""What a run of quantctl quantize shows as it goes, and how much memory it takes."""

import os
import pty
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from models import llama, save, write_model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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
