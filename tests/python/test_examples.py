"""The demo, and the examples in the documents, as they are written there."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from reference import BF16, F32
from samples import ROOT, normal


def code_blocks(document, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / document).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("document", "shape"), [("README.md", (8, 1024)), ("docs/python.md", (3, 256))]
)
def test_the_python_example_runs(document, shape):
    (example,), names = code_blocks(document, "python"), {}
    exec(example, names)
    assert names["y"].shape == shape
    assert np.isfinite(names["y"]).all()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_the_readmes_grpcurl_call_answers_what_the_readme_says(daemon):
    (command,) = (block for block in code_blocks("README.md", "sh") if "grpcurl" in block)
    arguments = shlex.split(command.removeprefix("./dev run "))
    arguments[arguments.index("127.0.0.1:50051")] = daemon.address
    reply = json.loads(subprocess.check_output(arguments))
    assert f'`"floats": {reply["y"]["floats"]}`' in (ROOT / "README.md").read_text()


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
