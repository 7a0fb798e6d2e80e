"""Models for the tests that other tools take part in. Run by ./dev test --full loaders."""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiling a tiny model takes longer than running it.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import functools
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import quantd

os.environ["QUANTD_PYTHON"] = sys.executable

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    "llama": {"num_key_value_heads": 2},
    "qwen2_moe": {"num_key_value_heads": 2, "shared_expert_intermediate_size": 128, **EXPERTS},
    "qwen3_moe": {"num_key_value_heads": 2, **EXPERTS},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "bert": {"is_decoder": True},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
}


@pytest.fixture(scope="session")
def address():
    with quantd.local() as client:
        yield client.address


@pytest.fixture(scope="session")
def smollm():
    """The files are fetched by name, since not every mirror of the hub can list a repository."""
    settings = ["config", "generation_config", "tokenizer", "tokenizer_config"]
    files = ["model.safetensors", *(f"{name}.json" for name in settings)]
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file) for file in files]
    return str(Path(paths[0]).parent)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a random model, as transformers saves it in several shards."""

    @functools.cache
    def make(model_type, dtype=torch.bfloat16, **options):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SIZES, **CONFIGS[model_type])
        folder = tmp_path_factory.mktemp(model_type)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.save_pretrained(folder, max_shard_size="1MB", **options)
        return folder

    return make
