"""The programs of client/examples."""

import os
import re
import subprocess
import sys

import pytest
import safetensors.numpy

from reference import BF16, F32
from samples import ROOT, normal


def demo(*arguments, **variables):
    command = [sys.executable, ROOT / "client/examples/demo.py", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_demo_reports_each_linear_layer_of_a_file(tmp_path, rng, on_gpu):
    tensors = {
        "model.layers.10.up.weight": normal(rng, 64, 256, dtype=BF16),
        "model.layers.9.up.weight": normal(rng, 128, 96, dtype=F32),
        "model.embed_tokens.weight": normal(rng, 64, 128),
        "model.norm.weight": normal(rng, 128),
        "odd.weight": normal(rng, 3, 128),
    }
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    run = demo(tmp_path)
    assert run.returncode == 0, run.stderr
    rows = re.findall(r"^(\S+) +(\d+x\d+) .*? ([\d.]+)% +([\d.]+)%", run.stdout, re.MULTILINE)
    assert [row[:2] for row in rows] == [("9.up", "128x96"), ("10.up", "64x256")]
    # Sixteen steps over four to five standard deviations leave an error of 8 to 10%.
    assert all(6 < float(error) < 12 for row in rows for error in row[2:])
    assert re.search(
        r"Gemm ran sm\d+_w4a16 on cuda" if on_gpu else "Gemm ran cpu_w4a16", run.stdout
    )
    assert re.search(r"^Gemm +40 ", run.stdout, re.MULTILINE)
    assert "Leaving out 1 " in run.stdout


def test_offline_the_demo_says_so_and_generates_a_layer(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    run = demo(**offline)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("Offline")
    assert re.search(r"^generated +4096x4096", run.stdout, re.MULTILINE)
    mistyped = demo(tmp_path / "missing", **offline)
    assert mistyped.returncode == 1
    assert "no file or folder" in mistyped.stderr


def test_experts_that_are_split_over_two_daemons_give_the_whole_layer():
    command = [sys.executable, ROOT / "client/examples/split_experts.py"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    routes = [int(count) for count in re.findall(r"held 8 experts, and ran (\d+)", run.stdout)]
    assert (len(routes), sum(routes), all(routes)) == (2, 32, True)
    assert float(re.search(r"within (\S+)", run.stdout)[1]) < 1e-5


@pytest.mark.slow
def test_the_search_example_finds_by_meaning_and_loses_more_with_fewer_bits():
    pytest.importorskip("tokenizers")
    search = [sys.executable, ROOT / "client/examples/search.py", "--most", "600"]
    run = subprocess.run([*search, "network connection"], capture_output=True, text=True)
    if "cannot be fetched" in run.stderr:
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stderr
    rows = re.findall(r"^(\w.*?) +\d+ +([\d.]+) +[\d.]+$", run.stdout, re.MULTILINE)
    recall = {scheme: float(value) for scheme, value in rows}
    assert recall["w16a16"] >= recall["w8a8"] > recall["w4a16 g128"] > recall["w4a16 2:4"] > 0.5
    assert recall["w16a16"] > 0.99
    assert re.search("connect|socket", run.stdout.partition("in w4a16)")[2], re.IGNORECASE)
