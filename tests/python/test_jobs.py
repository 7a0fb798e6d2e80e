"""The benchmark of whole jobs, at the tiny sizes that it takes without a GPU."""

import os
import re
import subprocess
import sys

import pytest

from samples import ROOT


@pytest.mark.long
def test_every_job_without_a_model_runs_and_finds_its_results_right():
    pytest.importorskip("torch")
    paths = os.pathsep.join([str(ROOT / "bench"), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-m", "jobs"], env=variables, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    for words in "attached, 16 tokens", "NumPy, 16 tokens", "M = 64", "Unpack", "1024 over 4Mx1024":
        assert re.search(rf"{words}.* \d+\.\d+(x| GB/s)$", run.stdout, re.MULTILINE), words
