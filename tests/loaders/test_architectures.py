"""Every language architecture of transformers, quantized and loaded again.

docs/families.md is made of the results. QUANTD_WRITE_DOCS=1 rewrites it.
"""

import gc
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from architectures.tiny import language_types
from trials import Model

from quantd._architectures import Architecture

PAGE = Path(__file__).resolve().parents[2] / "docs/families.md"
SCHEMES = ("w4a16", "fp8", "nvfp4a16")
# One for each way in which architectures differ.
QUICK = "llama llava whisper t5 modernbert mamba gpt2 mixtral llama4_text gpt_oss olmo_hybrid"
ENOUGH = 0.9

RESULTS = {}
UNBUILT = {}


def marked(model_type):
    return pytest.param(model_type, marks=[pytest.mark.quick] * (model_type in QUICK.split()))


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """transformers collects garbage as it loads, and would walk all of its modules each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("model_type", map(marked, language_types()))
def test_a_result_is_right_or_refused_or_said_to_be_rejected(model_type, address, tmp_path):
    try:
        model = Model(model_type, tmp_path, address)
    except Exception as error:
        if model_type in QUICK.split():
            raise
        UNBUILT[model_type] = error
        shutil.rmtree(tmp_path)
        pytest.skip(f"no small model of it runs on tokens: {error!r:.100}")
    assert Architecture(model_type).rows
    trials = {scheme: model.trial(scheme) for scheme in SCHEMES}
    model.trial(f"w4a16 --exclude {model.first_block()}")
    for scheme, trial in trials.items():
        if not works(trial):
            trial.alone = model.trial(f"{scheme} --for transformers")
    RESULTS[model_type] = trials, model.has_experts()
    shutil.rmtree(tmp_path)


def works(trial):
    return trial is not None and trial.outcome == "works" and trial.share >= ENOUGH


def counts(scheme):
    """How many work by default, how many with --for transformers, and of how many."""
    trials = [
        t[scheme] for t, has_experts in RESULTS.values() if scheme != "nvfp4a16" or not has_experts
    ]
    return sum(map(works, trials)), sum(works(t) or works(t.alone) for t in trials), len(trials)


def cell(trial):
    text = {"works": "Yes", "rejected": "Rejects", "refused": "Refused"}[trial.outcome]
    if trial.outcome == "works" and not works(trial):
        text = "In part"
    return text + (", or yes with `--for`" if works(trial.alone) else "")


def server_cell(trials, server):
    words = {"loads": "Yes", "unknown": "Not known", "rejects": "Rejects", "misreads": "Misreads"}
    found = [
        words[t.loaders[server]["outcome"]] if t.loaders else "Refused" for t in trials.values()
    ]
    return found[0] if len(set(found)) == 1 else " / ".join(found)


def page():
    groups, causes = defaultdict(list), defaultdict(set)
    for name, (trials, _) in RESULTS.items():
        cells = [*map(cell, trials.values()), *(server_cell(trials, s) for s in ("vllm", "sglang"))]
        groups[" | ".join(cells)].append(f"`{name}`")
        for trial in trials.values():
            if not works(trial):
                causes[trial.cause()].add(f"`{name}`")
    lines = [
        "| Scheme | Architectures | Work by default | Work with `--for transformers` |",
        "|---|---|---|---|",
    ]
    for scheme in SCHEMES:
        usual, alone, count = counts(scheme)
        kind = " without experts" if scheme == "nvfp4a16" else ""
        shares = " | ".join(f"{some} ({some / count:.1%})" for some in (usual, alone))
        lines.append(f"| `{scheme}` | {count}{kind} | {shares} |")
    titles = [f"`{scheme}` (run)" for scheme in SCHEMES] + ["vLLM (read)", "SGLang (read)"]
    lines += ["", f"| {' | '.join(titles)} | `model_type` |", "|---" * 6 + "|"]
    for cells, names in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        lines.append(f"| {cells} | {', '.join(names)} |")
    lines += ["", "| Why not all is well in transformers | `model_type` |", "|---|---|"]
    lines += [
        f"| {cause} | {', '.join(sorted(names))} |" for cause, names in sorted(causes.items())
    ]
    untried = ", ".join(f"`{name}`" for name in UNBUILT)
    return "\n".join(
        [*lines, "", f"Not tried, since no small model of them ran on tokens: {untried}.", ""]
    )


@pytest.fixture
def _all_have_run():
    if len(RESULTS) + len(UNBUILT) < len(language_types()):
        pytest.skip("it sums up the test of every architecture")


@pytest.mark.usefixtures("_all_have_run")
def test_the_docs_have_these_results():
    start, title, table = PAGE.read_text().partition("## Results\n\n")
    if os.environ.get("QUANTD_WRITE_DOCS"):
        PAGE.write_text(start + title + (table := page()))
    assert table == page()


@pytest.mark.usefixtures("_all_have_run")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_nine_in_ten_work(scheme):
    _, alone, count = counts(scheme)
    assert len(RESULTS) >= 109
    assert alone >= ENOUGH * count


@pytest.mark.parametrize(
    ("model_type", "flags", "outcome"),
    [
        ("qwen3_moe", "w4a16 --asymmetric", "rejected"),
        ("qwen3_moe", "w8a8", "refused"),
        ("qwen3_moe", "mxfp4 --for transformers", "works"),
        ("qwen3_moe", "fp8 --group-size 128", "rejected"),
        ("qwen3_moe", "fp8 --layout fp8", "works"),
        ("qwen3_moe", "fp8 --layout fp8 --group-size -2 --for transformers", "works"),
        ("qwen3_moe", "fp8 --exclude layers.0", "works"),
        ("qwen3_moe", "w4a16 --exclude experts", "works"),
        ("qwen3_moe", "w4a16 --exclude layers.0 --for transformers", "works"),
        ("deepseek_v3", "fp8 --layout fp8", "works"),
        ("minicpm3", "fp8 --group-size 128", "works"),
        ("gpt_oss", "mxfp4", "works"),
        ("llama", "w4a16 --include * --include lm_head", "works"),
        ("llama", "w4a16 --include * --include embed_tokens", "refused"),
        ("llama", "w4afp8", "rejected"),
        ("llama", "nvfp4a16 --layout modelopt", "rejected"),
    ],
)
def test_the_rules_on_transformers_hold(address, tmp_path, model_type, flags, outcome):
    assert Model(model_type, tmp_path, address).trial(flags).outcome == outcome
