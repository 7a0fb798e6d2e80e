"""Calibration of tiny random models. Most of these need torch and transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import models
from quantd import calibrate

WORDS = [f"wörd{i}" for i in range(50)]
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GATED = {"intermediate_size": 512, "num_key_value_heads": 2}
MODELS = {
    "LlamaForCausalLM": GATED,
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 48},
    "Qwen3MoeForCausalLM": GATED
    | {"moe_intermediate_size": 16, "num_experts": 8, "num_experts_per_tok": 2},
}


def make_model(folder, name):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    tokenizers = pytest.importorskip("tokenizers")
    torch.manual_seed(1)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, **MODELS[name])).eval()
    model.save_pretrained(folder / "my model")
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        folder / "my model"
    )
    return model


def run(folder, tokens, *flags):
    text = "\r\n".join(WORDS[token] for token in tokens)
    (folder / "text").write_text(text, encoding="utf-8-sig", newline="")
    calibrate.main([*(str(folder / name) for name in ("my model", "text", "out")), *flags])
    return safetensors.numpy.load_file(folder / "out")


def inputs_of(model, layer, windows):
    import torch

    seen = []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        for window in windows:
            model(torch.tensor([list(window)]))
    return torch.cat([x.flatten(0, -2) for x in seen])


def assert_describes(stats, layer, inputs):
    x = inputs.detach().numpy().astype(float)
    # A float32 sum of this many products is off by at most as many roundoffs of their magnitudes.
    bound = (len(x) + 2) * 2.0**-24 * (abs(x).T @ abs(x)).max()
    np.testing.assert_allclose(stats[f"{layer}.hessian"], x.T @ x, rtol=0, atol=4 * bound)
    assert stats[f"{layer}.input_absmax"] == pytest.approx([abs(x).max()], rel=1e-5)
    typical = np.exp(np.log(abs(x).max(axis=1)).mean())
    assert stats[f"{layer}.input_typical"] == pytest.approx([typical], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "layer", "count"),
    [
        ("LlamaForCausalLM", "model.layers.1.self_attn.v_proj", 14),
        ("LlamaForCausalLM", "model.layers.1.mlp.down_proj", 14),
        ("GPT2LMHeadModel", "transformer.h.1.mlp.c_proj", 8),
        ("BertForMaskedLM", "bert.encoder.layer.1.output.dense", 12),
    ],
)
def test_every_layer_but_the_head_gets_the_statistics_of_its_inputs(tmp_path, name, layer, count):
    model = make_model(tmp_path, name)
    stats = run(tmp_path, range(40), "--samples", "2", "--length", "8")
    assert len(stats) == 3 * count
    assert_describes(stats, layer, inputs_of(model, layer, [range(8), range(20, 28)]))


def test_several_passes_write_the_same_bytes_and_hessians_can_be_left_out(tmp_path):
    make_model(tmp_path, "LlamaForCausalLM")
    stats = run(tmp_path, range(40))
    at_once = (tmp_path / "out").read_bytes()
    run(tmp_path, range(40), "--force", "--memory", "1")  # A block's Hessians take more.
    assert (tmp_path / "out").read_bytes() == at_once
    scales = {key: value for key, value in stats.items() if not key.endswith(".hessian")}
    assert run(tmp_path, range(40), "--force", "--no-hessians") == scales


def test_an_expert_sees_its_own_tokens_or_takes_the_scale_of_its_siblings(tmp_path, capsys):
    model = make_model(tmp_path, "Qwen3MoeForCausalLM")
    stats = run(tmp_path, [3, 17, 29])  # Six picks leave at least two of eight experts out.
    assert "no token reached" in capsys.readouterr().err
    block, x = model.model.layers[0].mlp, inputs_of(model, "model.layers.0.mlp", [[3, 17, 29]])
    picks = (x @ block.gate.weight.T).topk(2).indices
    for expert in range(8):
        name, own = f"model.layers.0.mlp.experts.{expert}", x[(picks == expert).any(dim=1)]
        if len(own):
            gate, up = (own @ block.experts.gate_up_proj[expert].T).chunk(2, dim=1)
            assert_describes(stats, f"{name}.up_proj", own)
            assert_describes(stats, f"{name}.down_proj", gate * gate.sigmoid() * up)
        else:
            assert not stats[f"{name}.gate_proj.hessian"].any()
            assert stats[f"{name}.gate_proj.input_absmax"] == pytest.approx([x.abs().max().item()])


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
def test_one_command_calibrates_on_a_gpu_if_there_is_one(tmp_path, name, daemon, rng, monkeypatch):
    model, source = make_model(tmp_path, name).bfloat16(), tmp_path / "my model"
    torch = pytest.importorskip("torch")
    model.save_pretrained(source)
    tokens = rng.integers(12, size=(16, 64))
    (tmp_path / "text").write_text(" ".join(WORDS[t] for t in tokens.flat), encoding="utf-8")
    monkeypatch.setenv("QUANTD_PYTHON", sys.executable)
    quantctl = ["quantctl", "--server", daemon.address]

    def logits(folder):
        loaded = type(model).from_pretrained(folder, dtype=torch.float32)
        return loaded(torch.tensor(tokens)).logits.detach()

    def error(*flags):
        words = [source, tmp_path / "q", "--scheme=w4a16", "--for=quantd", "--force", "--json"]
        report = json.loads(models.run(*quantctl, "quantize", *words, *flags))
        assert not [note for note in report["notes"] if "did not reach" in note]
        models.run(*quantctl, "dequantize", tmp_path / "q", tmp_path / "floats", "--force")
        return (logits(tmp_path / "floats") - logits(source)).norm()

    assert error("--calibrate", tmp_path / "text", "--length", "64") < 0.7 * error()


def test_bad_input_names_the_file_and_leaves_nothing_behind(tmp_path):
    make_model(tmp_path, "GPT2LMHeadModel")
    with pytest.raises(SystemExit, match="text holds no text"):
        run(tmp_path, [])
    (tmp_path / "text").write_bytes(b"\xff\xfe")
    with pytest.raises(SystemExit, match="text as UTF-8"):
        calibrate.main([str(tmp_path / name) for name in ("my model", "text", "out")])
    (tmp_path / "my model/model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"cannot load .*my model"):
        run(tmp_path, [1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my model", "text"]


def test_an_existing_file_is_kept_unless_forced(tmp_path):
    (tmp_path / "out").write_text("precious")
    with pytest.raises(SystemExit, match="--force"):
        run(tmp_path, [1])
    assert (tmp_path / "out").read_text() == "precious"


def test_without_torch_it_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from quantd import calibrate; calibrate.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "model", "text", tmp_path / "out"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (
        1,
        "error: torch is missing; pip install 'quantd[calibrate]'\n",
    )
    assert not list(tmp_path.iterdir())
