"""Times `quantctl quantize --calibrate` on a random model, and watches its memory.

Run by ./dev bench --calibration. It needs no network. docs/calibration.md has the method.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from checkpoint import resident_peaks

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 8,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
CONFIGS: dict[str, dict[str, Any]] = {"llama-3-8b": LLAMA, "qwen3-30b-a3b": QWEN}
SHRUNK = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")
PERIOD_SECONDS = 0.1
WRITERS = 8

Shapes = dict[str, tuple[int, ...]]


def block_of(config: dict[str, Any]) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    if experts := config.get("num_experts", 0):
        shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        shapes["mlp.gate"] = experts, hidden
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{i}" for i in range(experts)] or ["mlp"]:
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = inner, hidden
        shapes[f"{mlp}.down_proj"] = hidden, inner
    return shapes


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """Gaussian bfloat16 weights, with a shard for each block."""
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def weights(name: str, shape: tuple[int, ...], generator: Any) -> Any:
        values = torch.ones(shape, dtype=torch.bfloat16, device=device)
        # With a small embedding, all tokens would soon look alike and go to the same experts.
        spread = 1 if name.endswith("embed_tokens") else 0.02
        return (values if len(shape) == 1 else values.normal_(0, spread, generator=generator)).cpu()

    table = config["vocab_size"], config["hidden_size"]
    shards: list[Shapes] = [{"model.embed_tokens": table}]
    for i in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{i}.{own}": shape for own, shape in block_of(config).items()})
    shards.append({"model.norm": table[1:], "lm_head": table})
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]

    def write(seed: int, file: str, shapes: Shapes) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        tensors = {f"{n}.weight": weights(n, shape, generator) for n, shape in shapes.items()}
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(write, itertools.count(), files, shards))
    weight_map = {
        f"{name}.weight": file for file, own in zip(files, shards, strict=True) for name in own
    }
    torch.cuda.empty_cache()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    fixed = {"dtype": "bfloat16", "tie_word_embeddings": False, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config | fixed))


def write_text(path: Path, folder: Path, vocabulary: int, tokens: int) -> None:
    """Random words, and in `folder` a tokenizer that has a token for each."""
    import tokenizers
    import transformers

    words = {f"w{i}": i for i in range(vocabulary)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    path.write_text(" ".join(random.Random(0).choices(list(words), k=tokens)))


def used_gpu_bytes() -> int:
    """By all processes."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return int(total - free)


def measure(command: list[str | Path], output: Any) -> tuple[float, int, int]:
    """Its seconds, and the most memory that it took on the host and on the GPU."""
    peaks: dict[int, int] = {}
    idle = most = used_gpu_bytes()
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            for pid, size in resident_peaks(process.pid).items():
                peaks[pid] = max(peaks.get(pid, 0), size)
            most = max(most, used_gpu_bytes())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PERIOD_SECONDS)
    if process.returncode:
        sys.exit("quantctl failed")
    return time.perf_counter() - start, sum(peaks.values()), most - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to quantctl.")
    parser.add_argument("--shapes", choices=CONFIGS, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="by default 32 of Llama's, or 8 of Qwen's")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, for a CPU")
    parser.add_argument("--scratch", type=Path, help="where to write; it needs 26 GB")
    arguments, flags = parser.parse_known_args()
    if "--scheme" not in flags:
        flags += ["--scheme", "w4a16"]
    flags += ["--samples", str(arguments.samples), "--length", str(arguments.length)]
    whole = CONFIGS[arguments.shapes]
    config = whole | {key: whole[key] // arguments.shrink for key in SHRUNK if key in whole}
    config["num_hidden_layers"] = layers = arguments.layers or whole["num_hidden_layers"]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cores = len(os.sched_getaffinity(0))
    print(f"{layers} layers of {arguments.shapes}, {device}, {cores} cores, {' '.join(flags)}")
    sys.stdout.flush()

    os.environ["QUANTD_PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source, target, text, report = (Path(scratch, n) for n in ("in", "out", "a.txt", "report"))
        source.mkdir()
        write_model(source, config)
        write_text(text, source, config["vocab_size"], (arguments.samples + 4) * arguments.length)
        os.sync()
        with report.open("w") as output:
            command: list[str | Path] = [
                "quantctl",
                "quantize",
                source,
                target,
                "--calibrate",
                text,
            ]
            seconds, host_bytes, gpu_bytes = measure([*command, "--json", *flags], output)
        found = json.loads(report.read_text())["calibration"]
    print(f"{found['tokens']} tokens, {seconds:.1f} s")
    print(
        f"Peak memory: {host_bytes / 1e9:.1f} GB on the host, {gpu_bytes / 1e9:.1f} GB on the GPU"
    )


if __name__ == "__main__":
    main()
