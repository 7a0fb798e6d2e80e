"""SmolLM2 and whisper-tiny in every scheme and layout that transformers is said to load."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from models import load, run, save
from quantd._hub import fetch

SMOLLM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
# GPTQModel has tests of its own for gptq, which transformers reads only with optimum.
FORMS = [
    "w4a16",
    "w8a16",
    "w8a8",
    "fp8",
    "nvfp4a16",
    "mxfp4",
    "fp8 --layout fp8",
    "w4a16 --layout awq",
]
FORMS += ["fp8 --group-size 128", "fp8 --group-size -2", "w4a16 --asymmetric"]
OTHERS = ["w4a8", "w4afp8", "nvfp4a16 --layout modelopt", "mxfp4 --layout mxfp4"]


@pytest.fixture
def quantize(address, tmp_path):
    def run_it(name, flags):
        words = ["quantize", name, tmp_path / "q", "--no-fsync", "--json", "--method", "rtn"]
        report = json.loads(
            run("quantctl", "--server", address, *words, "--scheme", *flags.split())
        )
        return tmp_path / "q", report["loaders"]["transformers"]["outcome"]

    return run_it


@pytest.mark.parametrize("flags", FORMS)
def test_smollm_answers_a_question(quantize, flags):
    folder, outcome = quantize(SMOLLM, flags)
    assert outcome == "loads"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    assert "Paris" in tokenizer.decode(
        model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    )


@pytest.fixture(scope="module")
def heard():
    """Five seconds of a chord, and the logits of whisper-tiny for the start of a transcript."""
    seconds = np.arange(80_000) / 16_000
    sound = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in (262, 330, 392)) / 4
    processor = transformers.AutoProcessor.from_pretrained(fetch(WHISPER))
    inputs = dict(processor(sound, sampling_rate=16_000, return_tensors="pt"))
    text = " The quick brown fox jumps over the lazy dog, and then it runs into the forest."
    inputs["decoder_input_ids"] = processor.tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(fetch(WHISPER))
        return inputs, model(**inputs).logits.log_softmax(-1)


@pytest.mark.parametrize("flags", [flags for flags in FORMS if "awq" not in flags])
def test_whisper_predicts_what_it_did(quantize, heard, flags):
    folder, outcome = quantize(WHISPER, flags)
    assert outcome == "loads"
    inputs, expected = heard
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    with torch.no_grad():
        logs = model(**inputs).logits.log_softmax(-1)
    assert (expected.exp() * (expected - logs)).sum(-1).mean() < (1 if "4" in flags else 0.1)


@pytest.mark.parametrize("flags", OTHERS)
def test_transformers_stops_at_the_other_layouts(quantize, flags):
    folder, outcome = quantize(WHISPER, flags)
    assert outcome == "rejects"
    with pytest.raises((ValueError, RuntimeError)):
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)


def evaluate(*words):
    done = subprocess.run(
        ["quantctl", "evaluate", "--json", *words], capture_output=True, check=False
    )
    return done.returncode, json.loads(done.stdout)


def test_evaluate_measures_a_real_model(quantize):
    text = Path(__file__).resolve().parents[2] / "LICENSE"
    flags = ["--data", text, "--samples", "2", "--length", "64"]
    status, report = evaluate(SMOLLM, quantize(SMOLLM, "w8a16")[0], *flags)
    assert (status, report["tokens"], report["faults"]) == (0, 128, [])
    assert 0 < report["kl_divergence"] < 0.01
    assert report["top_token_agreement"] > 0.9
    assert 1 < report["perplexity"] == pytest.approx(report["source_perplexity"], rel=0.05)


@pytest.mark.quick
def test_evaluate_fails_if_tensors_are_lost_or_misread(tiny, tmp_path):
    source, folder = tiny("llama"), tmp_path / "q"
    run("quantctl", "quantize", source, folder, "--scheme", "fp8")
    assert evaluate(source, folder)[0] == 0
    for file in folder.glob("*.safetensors"):
        tensors = {name: -t if "scale" in name else t for name, t in load(file).items()}
        save(
            {n.replace("model.norm", "lost"): t for n, t in tensors.items()}, file, {"format": "pt"}
        )
    status, report = evaluate(source, folder)
    assert (status, len(report["faults"])) == (1, 3)
    assert report["missing_tensors"] == ["model.norm.weight"]
    assert report["unexpected_tensors"] == ["lost.weight"]
