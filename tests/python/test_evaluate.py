"""How quantctl evaluate starts Python. tests/loaders checks its figures."""

import os
import sys

from models import run


def test_evaluate_says_what_to_install(model, tmp_path):
    (tmp_path / "accelerate.py").write_text("raise ModuleNotFoundError(name='accelerate')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    python = {"QUANTD_PYTHON": sys.executable, "PYTHONPATH": path}
    assert "quantd[calibrate]" in run("quantctl", "evaluate", model, model, status=1, **python)
    error = run("quantctl", "evaluate", model, model, status=1, QUANTD_PYTHON=tmp_path / "none")
    assert "QUANTD_PYTHON" in error


def test_the_python_that_runs_a_model_gets_no_settings_of_our_grpc(model, tmp_path):
    (tmp_path / "accelerate.py").write_text(
        "import os; raise SystemExit(f'experiments: {os.getenv(\"GRPC_EXPERIMENTS\")}')"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    python = {"QUANTD_PYTHON": sys.executable, "PYTHONPATH": path}
    assert "experiments: None" in run("quantctl", "evaluate", model, model, status=1, **python)
