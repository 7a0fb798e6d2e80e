"""What quantctl writes, run by vLLM's CPU build. No registry has that, so it is optional."""

import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"

import pytest
import torch
from test_loaders import TOKENS, loaded, quantize

from models import write_statistics

vllm = pytest.importorskip("vllm")
if not pytest.importorskip("vllm.platforms").current_platform.is_cpu():
    pytest.skip("this vLLM is no CPU build", allow_module_level=True)


@pytest.fixture(autouse=True)
def _forget_the_last_engine():
    yield
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    destroy_model_parallel()
    destroy_distributed_environment()


def statistics_of(source, path):
    """Of the very inputs that the layers will meet."""
    model, inputs = loaded(source, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, n=name: inputs.update({n: x[0][0].numpy()})
            )
    with torch.no_grad():
        model(TOKENS)
    return write_statistics(path, inputs)


def logits_of(folder):
    """For each token of TOKENS but the last, less their mean."""
    engine = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=1,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 24,
    )
    options = vllm.SamplingParams(max_tokens=2, temperature=0, prompt_logprobs=-1, detokenize=False)
    (answer,) = engine.generate({"prompt_token_ids": TOKENS[0].tolist()}, options)
    engine.llm_engine.engine_core.shutdown()
    rows = torch.tensor(
        [[row[i].logprob for i in sorted(row)] for row in answer.prompt_logprobs[1:]]
    )
    return rows - rows.mean(-1, keepdim=True)


def distance(folder, floats):
    """Of vLLM's logits from those of transformers, relative to their size."""
    with torch.no_grad():
        expected = loaded(floats, dtype=torch.float32)(TOKENS).logits[0, :-1]
    expected -= expected.mean(-1, keepdim=True)
    return ((logits_of(folder) - expected).norm() / expected.norm()).item()


def limit(flags):
    """bfloat16 moves the logits by 1%, and 8-bit activations by several times that."""
    return 0.02 if flags.startswith("w4a16") else 0.1


def with_amx(flags):
    lacks = not torch.cpu._is_amx_tile_supported()
    return pytest.param(flags, marks=pytest.mark.skipif(lacks, reason="vLLM needs AMX for this"))


@pytest.mark.parametrize(
    "flags",
    [
        "w4a16",
        "w4a16 --asymmetric --group-size 32",
        "w4a16 --group-size -1",
        "w4a16 --include * --include lm_head --exclude layers.0.mlp",
        "w4a16 --layout awq --exclude layers.0.mlp",
        "w4a16 --layout gptq --method gptq --exclude layers.0.mlp",
        "w4a16 --layout gptq_v2",
        "w8a8",
        "w8a8 --static-inputs",
        "fp8",
        "fp8 --layout fp8 --group-size -2",
        with_amx("fp8 --group-size 128"),
        with_amx("fp8 --layout fp8"),
    ],
)
def test_vllm_runs_llama(tiny, tmp_path, flags):
    stats = statistics_of(tiny("llama"), tmp_path / "stats")
    assert distance(
        *quantize(tiny("llama"), tmp_path, flags, "--for=vllm", "--stats", stats)
    ) < limit(flags)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize(
    "flags",
    [
        "w4a16 --exclude experts",
        "w4a16 --layout awq --exclude experts",
        "w4a16 --layout gptq --exclude experts",
        with_amx("w4a16"),
        with_amx("w8a8"),
    ],
)
def test_vllm_runs_qwen_moe(tiny, tmp_path, model_type, flags):
    assert (
        distance(*quantize(tiny(model_type), tmp_path, flags, "--for=vllm")) < 0.1
    )  # A router may flip.
