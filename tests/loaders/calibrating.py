"""Tiny models with a tokenizer and a text, and quantctl on them."""

import json
import random
import subprocess

import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from trials import SAME, Model, distance

from quantd._evaluate import load
from quantd._shards import ShardedModel

WORDS = [f"wörd{i}" for i in range(200)]
TEMPLATE = "{% for m in messages %}wörd{{ m.role | length }} {{ m.content }} {% endfor %}"
W4 = ("--scheme", "w4a16")
WINDOWS = ("--samples", "16", "--length", "64")


def make_tokenizer(template=TEMPLATE):
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def llama(layers=2, hidden=128, inner=256, seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.06,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="200KB")
    make_tokenizer().save_pretrained(folder)
    return ShardedModel(str(folder), torch.device("cpu"))


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def quantized(report):
    return [row for row in report["tensors"] if "scheme" in row]


def assert_loads_as_dequantized(job, out):
    runner = Model(load(str(job.source))[0], job.folder, job.address)
    assert distance(runner.run(job.folder / out)[2], runner.run(job.dequantized(out))[2]) < SAME


class Job:
    """A folder with the model `my model` and the file `a text.txt`."""

    def __init__(self, model, folder, address):
        self.folder, self.address = folder, address
        self.source, self.text = folder / "my model", folder / "a text.txt"
        model.save_pretrained(self.source, max_shard_size="2MB")
        make_tokenizer().save_pretrained(self.source)
        self.tokens = random.Random(0).choices(range(5, 45), k=17 * 64)
        self.text.write_text(" ".join(WORDS[token] for token in self.tokens), encoding="utf-8")

    def command(self, out, *flags):
        words = ["quantize", self.source, self.folder / out, "--no-fsync", *flags]
        return ["quantctl", "--server", self.address, *map(str, words)]

    def run(self, out, *flags):
        return subprocess.run(self.command(out, *flags), capture_output=True, text=True)

    def quantize(self, out, *flags):
        done = self.run(out, *flags, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def calibrate(self, out, *flags):
        return self.quantize(out, "--calibrate", self.text, *WINDOWS, *flags)

    def dequantized(self, out):
        floats = self.folder / f"{out} floats"
        words = ["dequantize", self.folder / out, floats, "--no-fsync", "--force"]
        subprocess.run(["quantctl", "--server", self.address, *words], check=True, stdout=-1)
        return floats

    @torch.no_grad()
    def divergence(self, out, tokens=None):
        """Of what `dequantize` gives, in float32; by default on the text."""
        ids = torch.tensor(tokens or self.tokens).view(-1, 64)
        log_p, log_q = (
            load(str(folder))[0].float()(input_ids=ids, use_cache=False).logits.log_softmax(-1)
            for folder in (self.source, self.dequantized(out))
        )
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
