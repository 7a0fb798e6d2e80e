"""SmolLM2 and whisper-tiny in every dense scheme and layout, and `quantctl evaluate`."""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from architectures.tiny import tiny_config

import quantd
from models import load, run, save
from quantd import _evaluate
from quantd._hub import fetch
from quantd._models import CommandError

SMOLLM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
# Pruning ruins a model that was not trained for it.
SPARSE_LAYOUTS = {"marlin_24", "cutlass_24", "bsr"}
LAYOUTS = {
    "w4a16": "compressed_tensors awq gptq gptq_v2 marlin gptq_marlin awq_marlin",
    "w8a16": "compressed_tensors gptq gptq_v2 gptq_marlin",
    "w8a8": "compressed_tensors",
    "w4a8": "qqq",
    "w4afp8": "fastdeploy",
    "fp8": "compressed_tensors fp8 modelopt",
    "nvfp4": "compressed_tensors modelopt trtllm",
    "nvfp4a16": "compressed_tensors modelopt trtllm",
    "mxfp4": "compressed_tensors mxfp4",
    "mxfp4afp8": "compressed_tensors mxfp4",
}
FORMS = [f"{scheme} --layout {one}" for scheme, some in LAYOUTS.items() for one in some.split()]
FORMS += ["w4a16 --asymmetric", "fp8 --group-size 128", "fp8 --group-size -2 --static-inputs"]


# Their kernels need multiples that most layers of these models do not have.
MISFITS = {
    WHISPER: ["w4a16 --layout marlin"],
    SMOLLM: [flags for flags in FORMS if "marlin" in flags or "fastdeploy" in flags],
}


def test_the_forms_are_all_that_the_daemon_has(address):
    with quantd.Client(address) as client:
        found = {s.name: set(s.layouts) - SPARSE_LAYOUTS for s in client.info().schemes}
    listed = {scheme: set(layouts.split()) for scheme, layouts in LAYOUTS.items()}
    assert {scheme: layouts for scheme, layouts in found.items() if layouts} == listed


class Subject:
    """A real model, its predictions for some inputs, and the largest input of each layer."""

    def __init__(self, name, inputs, folder):
        self.source, self.inputs, largest = fetch(name), inputs, {}
        model, _ = _evaluate.load(self.source)
        for layer, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                key = layer + ".input_absmax"
                module.register_forward_pre_hook(
                    lambda _, x, key=key: largest.update({key: x[0].abs().max().float()[None]})
                )
        self.expected = self.predictions(model)
        tensors = {key: value.numpy() for key, value in largest.items()}
        self.stats = save(tensors, folder / "stats", {"format": "quantd-stats", "version": "1"})

    @torch.no_grad()
    def predictions(self, model):
        inputs = {
            n: t.to(model.dtype) if t.is_floating_point() else t for n, t in self.inputs.items()
        }
        return model(**inputs).logits.float().log_softmax(-1)

    def divergence(self, model):
        return (self.expected.exp() * (self.expected - self.predictions(model))).sum(-1).mean()

    def quantized(self, address, folder, flags):
        """As transformers loads it. If the report says that it will not, as `dequantize` has it."""
        quantctl = ["quantctl", "--server", address]
        words = [self.source, folder / "q", "--no-fsync", "--json", "--stats", self.stats]
        report = json.loads(run(*quantctl, "quantize", *words, "--scheme", *flags.split()))
        name, outcome = "q", report["loaders"]["transformers"]["outcome"]
        if outcome != "loads":
            assert outcome == "rejects"
            with pytest.raises((CommandError, RuntimeError)):
                self.predictions(_evaluate.load(str(folder / "q"))[0])
            run(*quantctl, "dequantize", folder / "q", folder / (name := "floats"), "--no-fsync")
        model, faults = _evaluate.load(str(folder / name))
        assert not any(faults.values())
        return model


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(fetch(SMOLLM))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    return Subject(SMOLLM, dict(prompt), tmp_path_factory.mktemp("smollm")), tokenizer


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    """It hears five seconds of a chord, and is given the start of a transcript."""
    seconds = np.arange(80_000) / 16_000
    sound = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in (262, 330, 392)) / 4
    processor = transformers.AutoProcessor.from_pretrained(fetch(WHISPER))
    inputs = dict(processor(sound, sampling_rate=16_000, return_tensors="pt"))
    text = " The quick brown fox jumps over the lazy dog, and then it runs into the forest."
    inputs["decoder_input_ids"] = processor.tokenizer(text, return_tensors="pt").input_ids
    return Subject(WHISPER, inputs, tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", MISFITS)
def test_a_layout_that_cannot_hold_most_layers_is_refused(name, tmp_path):
    for flags in MISFITS[name]:
        words = [fetch(name), tmp_path / "q", "--scheme", *flags.split()]
        assert "cannot hold it" in run("quantctl", "quantize", *words, status=1)


@pytest.mark.parametrize("flags", [flags for flags in FORMS if flags not in MISFITS[SMOLLM]])
def test_smollm_answers_a_question(reader, address, folder, flags):
    subject, tokenizer = reader
    model = subject.quantized(address, folder, flags)
    answer = model.generate(**subject.inputs, max_new_tokens=12, do_sample=False)
    assert re.search("Paris|City of Light", tokenizer.decode(answer[0]))


@pytest.mark.parametrize("flags", [flags for flags in FORMS if flags not in MISFITS[WHISPER]])
def test_whisper_predicts_what_it_did(listener, address, folder, flags):
    model = listener.quantized(address, folder, flags)
    # As users call it, the encoder runs before the whole model ever has.
    model.generate(listener.inputs["input_features"].to(model.dtype), max_new_tokens=1)
    assert listener.divergence(model) < (1 if "4" in flags.split()[0] else 0.1)


def evaluate(*words):
    done = subprocess.run(
        ["quantctl", "evaluate", "--json", *words], capture_output=True, check=False
    )
    return done.returncode, json.loads(done.stdout)


def test_evaluate_measures_a_real_model(folder):
    text = Path(__file__).resolve().parents[2] / "LICENSE"
    flags = ["--data", text, "--samples", "2", "--length", "64"]
    run("quantctl", "quantize", SMOLLM, folder / "q", "--scheme", "w8a16")
    status, report = evaluate(SMOLLM, folder / "q", *flags)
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


def evaluated(source, target):
    options = {"device": "cpu", "data": None, "samples": 1, "length": 16}
    return _evaluate.evaluate(argparse.Namespace(src=str(source), dst=str(target), **options))


def test_evaluate_gives_both_the_same_head_if_the_source_lacks_its_own(tmp_path):
    source = tmp_path / "source"
    transformers.MPNetModel(tiny_config("mpnet")).save_pretrained(source)
    config = source / "config.json"
    config.write_text(config.read_text().replace("MPNetModel", "MPNetForMaskedLM"))
    run("quantctl", "quantize", source, tmp_path / "q", "--scheme", "w8a16")
    assert 0 < evaluated(source, tmp_path / "q").logit_error < 0.02


def test_evaluate_sees_a_fault_in_a_model_with_one_output(tmp_path):
    config = tiny_config("bert")
    config.num_labels = 1
    model = transformers.BertForSequenceClassification(config)
    model.save_pretrained(tmp_path / "source")
    model.classifier.weight.data.neg_()
    model.save_pretrained(tmp_path / "broken")
    assert evaluated(tmp_path / "source", tmp_path / "broken").logit_error == pytest.approx(2)
