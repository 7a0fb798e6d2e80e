"""The examples in the README and the manual, as they are written there.

Those that install, build or deploy are run by the slow checks `packages`, `image` and `system`.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import models
import quantd
from checks import assert_same_matrix
from daemons import Daemon
from manual import broken_links, code_blocks, text_of
from samples import ROOT, normal

PAGES = [path.relative_to(ROOT) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
needs_grpcurl = pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def shell(script, daemon, folder=None):
    script = script.replace("./dev run ", "").replace("127.0.0.1:50051", daemon.address)
    environment = os.environ | {"QUANTD_SERVER": daemon.address}
    return subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )


def curl(script):
    with Daemon("--devices", "cpu", "--http-listen", "127.0.0.1:0") as daemon:
        script = script.replace("127.0.0.1:8080", daemon.http_address)
        run = shell(f"export no_proxy=127.0.0.1\n{script}", daemon)
    return list(map(json.loads, run.stdout.splitlines()))


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "python")], ids=str)
def test_python_examples_run_in_order_and_give_finite_arrays(page, client, rng):
    # What a page may take for granted.
    names = {"client": client, "w": normal(rng, 64, 256), "x": normal(rng, 512, 256)}
    given = set(map(id, names.values()))
    for block in code_blocks(page, "python"):
        if "import torch" in block and not importlib.util.find_spec("torch"):
            pytest.skip("needs torch")
        exec(block, names)
        results = [getattr(v, "scales", v) for v in names.values() if id(v) not in given]
        arrays = [result for result in results if isinstance(result, np.ndarray)]
        assert arrays
        assert all(np.isfinite(array).all() for array in arrays)


@needs_curl
def test_the_readmes_curl_call_answers_what_the_readme_says():
    (command,) = (block for block in code_blocks("README.md", "sh") if "curl" in block)
    (answer,) = curl(command)
    assert f'`"floats":{answer["y"]["floats"]}`'.replace(" ", "") in text_of("README.md")


@needs_grpcurl
def test_the_walk_with_grpcurl_answers_and_refuses_as_it_says(daemon, client):
    script = "".join(code_blocks("docs/api.md", "sh"))
    run = shell(script, daemon)
    replies = [json.loads(text) for text in re.findall(r"^\{.*?^\}|^\{\}", run.stdout, re.S | re.M)]
    (product,) = (reply["y"]["floats"] for reply in replies if "y" in reply)
    said = re.search(r'"floats": (\[.*?\])', code_blocks("docs/api.md", "json")[0])[1]
    assert product == pytest.approx(json.loads(said), rel=1e-6)
    assert " ".join(re.findall(r"^# +(.*)", script, re.MULTILINE)) in run.stderr
    assert run.stderr.count("ERROR") == 1
    assert not client.list_weights()


@needs_curl
def test_the_walk_with_curl_answers_as_it_says():
    kept, product, deleted = curl(*code_blocks("docs/http.md", "sh"))
    said = json.loads(code_blocks("docs/http.md", "json")[0].replace("…", "0"))["y"]
    assert product["y"] == said | {"floats": pytest.approx(said["floats"], rel=1e-6)}
    assert (kept["weight"]["name"], deleted) == ("up", {})


def test_the_backup_and_the_restore_bring_back_every_weight(client, daemon, rng, tmp_path):
    (backup, restore, repair) = (b for b in code_blocks("docs/store.md", "sh") if "quantctl" in b)
    weight, _ = client.quantize_and_put(normal(rng, 8, 128), "w4a16", "team-a/up")
    expected = client.fetch(weight)
    assert shell(f"set -e\n{backup}", daemon, tmp_path).returncode == 0
    with Daemon("--store", tmp_path / "store") as other, quantd.connect(other.address) as reader:
        assert shell(f"set -e\n{restore}", other, tmp_path).returncode == 0
        assert_same_matrix(reader.fetch(weight.name), expected)
    shutil.rmtree(tmp_path / "store/names")
    assert "restored" in shell(repair.replace("/var/lib/quantd", "store"), daemon, tmp_path).stdout


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_guide_to_deploying_works_step_by_step(daemon, rng, tmp_path):
    tokens, start, *calls = code_blocks("docs/deploy-a-daemon.md", "sh")
    models.write_model(tmp_path / "in", models.llama(rng), model_type="llama")
    prepare = f"set -e\n{tokens}quantctl quantize in smol-int4 --scheme w4a16"
    assert shell(prepare, daemon, tmp_path).returncode == 0
    flags = [word if word.startswith("--") else tmp_path / word for word in start.split()[1:]]
    with Daemon(*flags) as guarded:
        script = "".join(calls).replace("--concurrency", "--seconds 0.05 --concurrency")
        run = shell(f"set -e\n{script}", guarded, tmp_path)
    assert run.returncode == 0, run.stderr
    kept, saved = (list(tmp_path.glob(f"{name}/weights/*")) for name in ("weights", "backup"))
    assert len(kept) == len(saved) == 14


@pytest.mark.long
def test_quantctls_examples_succeed_one_after_another(daemon, client, rng, tmp_path):
    tensors = models.llama(rng)
    for name in ("Llama-3-8B", "in"):
        models.write_model(tmp_path / name, tensors, model_type="llama")
    models.save(tensors, tmp_path / "model.safetensors")
    blocks = code_blocks("docs/checkpoints.md", "sh") + code_blocks("docs/quantctl.md", "sh")
    commands = re.findall(r"^quantctl .*", "".join(blocks), re.MULTILINE)
    for command in commands:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        if command.startswith("quantctl bench"):
            command = re.sub(r" --seconds \d+|$", " --seconds 0.05", command, count=1)
        run = shell(command, daemon, tmp_path)
        assert run.returncode == 0, f"{command}: {run.stderr}"
    assert models.load(tmp_path / "llama-bf16").keys() == tensors.keys()
    assert "up" in [weight.name for weight in client.list_weights()]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"], ids=str)
def test_every_link_leads_somewhere(page):
    assert broken_links(ROOT / page) == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []
