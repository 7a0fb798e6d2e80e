"""Every language architecture of transformers, quantized and loaded again.

docs/families.md is made of the results. QUANTD_WRITE_DOCS=1 rewrites it.
"""

import gc
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from architectures.tiny import language_types, tiny_config, tiny_model
from trials import Model

from quantd._architectures import Architecture

PAGE = Path(__file__).resolve().parents[2] / "docs/families.md"
SCHEMES = ("w4a16", "fp8", "nvfp4a16")
SERVERS = ("vllm", "sglang")
# One for each way in which architectures differ.
QUICK = "llama llava whisper t5 modernbert mamba gpt2 mixtral llama4_text gpt_oss olmo_hybrid"
ENOUGH = 0.9
GATED = {"feed_forward_proj": "gated-gelu", "is_gated_act": True}

RESULTS = {}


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
    model = Model(tiny_model(model_type), tmp_path, address)
    assert Architecture(model_type).rows
    trials = {scheme: model.trial(scheme) for scheme in SCHEMES}
    model.trial(f"w4a16 --exclude {model.first_block()}")
    for scheme, trial in trials.items():
        if trial.outcome == "refused":
            trial.loaders = {server: model.verdict_for(server, scheme) for server in SERVERS}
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
    elif works(trial) and trial.unpacked:
        text = f"Yes, with {trial.unpacked}"
    return text + (", or yes with `--for`" if works(trial.alone) else "")


def server_cell(trials, server):
    words = {"loads": "Yes", "unknown": "Not known", "rejects": "Rejects", "misreads": "Misreads"}
    verdicts = [trial.loaders[server] for trial in trials.values()]
    found = [words[verdict["outcome"]] if verdict else "Refused" for verdict in verdicts]
    return found[0] if len(set(found)) == 1 else " / ".join(found)


def page():
    groups, causes = defaultdict(list), defaultdict(set)
    for name, (trials, _) in sorted(RESULTS.items()):
        cells = [*map(cell, trials.values()), *(server_cell(trials, s) for s in SERVERS)]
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
    return "\n".join([*lines, ""])


@pytest.fixture
def _all_have_run():
    if len(RESULTS) < len(language_types()):
        pytest.skip("it sums up the test of every architecture")


@pytest.mark.usefixtures("_all_have_run")
def test_the_docs_have_these_results():
    start, title, table = PAGE.read_text().partition("## Results\n\n")
    if os.environ.get("QUANTD_WRITE_DOCS"):
        PAGE.write_text(start + title + (table := page()))
    assert table == page()


@pytest.mark.usefixtures("_all_have_run")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_nine_in_ten_work_by_default(scheme):
    usual, _, count = counts(scheme)
    assert len(RESULTS) >= 109
    assert usual >= ENOUGH * count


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
        ("mamba", "w8a16", "works"),
        ("mamba", "w4a16 --asymmetric", "works"),
        ("mamba", "mxfp4", "works"),
        ("mamba", "w4a16 --for transformers", "works"),
        ("falcon", "w4a16 --for vllm", "rejected"),
        ("unlimited_ocr", "fp8 --exclude q_proj", "rejected"),
        ("hrm_text", "fp8 --exclude mlp", "rejected"),
        ("llama", "w4afp8", "rejected"),
        ("llama", "nvfp4a16 --layout modelopt", "rejected"),
    ],
)
def test_the_rules_on_transformers_hold(address, tmp_path, model_type, flags, outcome):
    assert Model(tiny_model(model_type), tmp_path, address).trial(flags).outcome == outcome


@pytest.mark.parametrize(
    ("model_type", "dtype", "flags", "outcome"),
    [
        ("llama", "float16", "nvfp4a16", "works"),
        ("llama", "float16", "nvfp4a16 --for vllm", "rejected"),
        ("llama", "float32", "mxfp4", "works"),
        ("llama", "float32", "mxfp4 --for vllm", "rejected"),
        ("ctrl", "float32", "w4a16", "works"),
        ("ctrl", "bfloat16", "w4a16 --for quantd", "rejected"),
        ("ctrl", "float32", "nvfp4a16", "rejected"),
    ],
)
def test_the_rules_on_a_models_type_hold(address, tmp_path, model_type, dtype, flags, outcome):
    built = tiny_model(model_type).to(getattr(torch, dtype))
    assert Model(built, tmp_path, address).trial(flags).outcome == outcome


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("qwen3_5_moe", "w4a16"),
        ("llama4", "w4a16"),
        ("phimoe", "w4a16"),
        ("gpt_oss", "w4a16 --for vllm"),
        ("qwen3_vl_moe", "w4a16 --for vllm"),
        ("granitemoe", "w4a16 --for vllm"),
        ("gemma4", "w4a16 --for sglang"),
        ("mistral4", "fp8 --for vllm"),
        ("minimax_m3_vl", "fp8"),
        ("kimi_linear", "fp8"),
    ],
)
def test_nine_tenths_of_a_mixture_of_experts_are_quantized(address, tmp_path, model_type, flags):
    model = Model(tiny_model(model_type), tmp_path, address)
    assert model.has_experts()
    assert model.trial(flags).share >= ENOUGH


def test_settings_may_give_layers_that_the_table_lacks(address, tmp_path):
    config = transformers.T5Config(**tiny_config("t5").to_diff_dict() | GATED)
    built = tiny_model("t5", config)
    assert any("wi_0" in name for name in built.state_dict())
    assert works(Model(built, tmp_path, address).trial("w4a16"))


@pytest.mark.parametrize(
    ("model_type", "parts", "outcome"),
    [
        ("vision-encoder-decoder", {"encoder": "deit", "decoder": "trocr"}, "works"),
        ("vision-encoder-decoder", {"encoder": "vit", "decoder": "gpt2"}, "refused"),
        ("encoder-decoder", {"encoder": "modernbert", "decoder": "bart"}, "works"),
        ("blip-2", {"text_config": "t5"}, "works"),
        ("llava", {"text_config": "qwen3_moe"}, "works"),
        ("internvl", {"text_config": "gpt_oss"}, "refused"),
    ],
)
def test_a_model_may_hold_others_than_its_defaults(address, tmp_path, model_type, parts, outcome):
    settings = tiny_config(model_type).to_dict()
    settings |= {key: tiny_config(part).to_dict() for key, part in parts.items()}
    if "decoder" in parts:
        settings["decoder"] |= {"is_decoder": True, "add_cross_attention": True}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    assert (
        Model(tiny_model(model_type, config), tmp_path, address).trial("w4a16").outcome == outcome
    )
