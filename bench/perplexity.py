"""Measures a causal language model's perplexity as it is, and with its weights quantized.

    python bench/perplexity.py MODEL TEXT [--stats FILE] [--also FOLDER]...

It needs torch and transformers, and quantd on PATH. docs/quantizing.md has the method and results.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import safetensors
import torch

import quantd
from quantd.calibrate import load_model, read_windows


def losses_of(model: Any, windows: list[list[int]]) -> list[float]:
    """The mean negative log-likelihood of each window."""
    with torch.inference_mode():
        batches = (torch.tensor([window]) for window in windows)
        return [model(ids, labels=ids, use_cache=False).loss.item() for ids in batches]


def quantize_layers(
    client: quantd.Client,
    model: Any,
    weights: dict[str, Any],
    method: str,
    options: argparse.Namespace,
) -> float:
    """Replaces each layer by its weight after a round trip. Returns the daemon's seconds."""
    seconds = 0.0
    for name, weight in weights.items():
        hessian = None
        if method == "gptq":
            with safetensors.safe_open(options.stats, "pt") as stats:
                hessian = stats.get_tensor(f"{name}.hessian")
        q = client.quantize(
            weight, options.scheme, group_size=options.group_size, method=method, hessian=hessian
        )
        assert client.last_run is not None
        seconds += client.last_run.total_seconds
        model.get_submodule(name).weight.data = client.dequantize(q, "float32")
    return seconds


def report(label: str, losses: list[float], original: list[float], note: str = "") -> None:
    """The standard error is that of the rise, over the windows."""
    rises = [loss - base for loss, base in zip(losses, original, strict=True)]
    error = statistics.stdev(rises) / math.sqrt(len(rises))
    perplexity, rise = math.exp(statistics.mean(losses)), math.exp(statistics.mean(rises))
    print(f"{label:24} {perplexity:8.2f} {rise - 1:+8.1%} ± {rise * error:.1%}  {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--stats", help="from python -m quantd.calibrate; adds gptq")
    parser.add_argument("--method", action="append", help="only these; by default all")
    parser.add_argument("--scheme", default="w4a16", help="only its weights are quantized")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--samples", type=int, default=32, help="windows of text, at least 2")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument(
        "--also", action="append", default=[], help="another checkpoint of the model to measure"
    )
    options = parser.parse_args()
    methods = options.method or (["rtn", "mse", "gptq"] if options.stats else ["rtn", "mse"])
    if "gptq" in methods and not options.stats:
        parser.error("--method gptq needs --stats")

    model, tokenizer = load_model(options.model, "cpu")
    windows = read_windows(options.text, tokenizer, options.samples, options.length)
    if len(windows) < 2:
        parser.error(f"{options.text} and --samples give fewer than two windows")
    weights = {
        name: module.weight.data
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }
    if not weights:
        parser.error(f"{options.model} has no torch.nn.Linear layers")
    print(f"{len(weights)} layers, {len(windows)} windows of {len(windows[0])} tokens")
    original = losses_of(model, windows)
    report("original", original, original)
    with quantd.local() as client:
        for method in methods:
            seconds = quantize_layers(client, model, weights, method, options)
            report(method, losses_of(model, windows), original, f"{seconds:.1f} s in the daemon")
    for folder in options.also:
        report(Path(folder).name, losses_of(load_model(folder, "cpu")[0], windows), original)


if __name__ == "__main__":
    main()
