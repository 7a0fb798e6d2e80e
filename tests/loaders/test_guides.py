"""The guides to quantizing and running a real model, and the README's short form of them."""

import shutil
import subprocess

from manual import code_blocks
from samples import ROOT


def test_the_guides_make_a_model_that_knows_paris(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "LICENSE", "sample.txt")
    script = "".join(code_blocks("docs/quantize-a-model.md", "sh"))
    subprocess.run(["bash", "-ec", script], check=True)
    assert (tmp_path / "smol-gptq/quantize_config.json").exists()
    capsys.readouterr()
    for page in ("README.md", "docs/run-a-model.md"):
        exec("".join(code_blocks(page, "py")), {})
        assert "Paris" in capsys.readouterr().out
