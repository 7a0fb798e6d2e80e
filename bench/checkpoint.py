"""Times `quantctl quantize` on a whole checkpoint, beside cp or beside llm-compressor.

Run by ./dev bench --checkpoint. docs/checkpoints.md has the method.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HIDDEN, INTERMEDIATE, KEYS, VOCABULARY = 4096, 14336, 1024, 128256
SHARD_BYTES = 5 * 10**9
# A prime, so that no two rows are alike.
PERIOD = 10_000_019

# Its route without a model definition, which is its fastest. It prints the time after imports.
PEER = """
import sys, time
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = int(sys.argv[3])
start = time.perf_counter()
model_free_ptq(sys.argv[1], sys.argv[2], scheme, ignore=["lm_head", "re:.*embed.*"], device="cpu")
print(time.perf_counter() - start)
"""

Shapes = dict[str, tuple[int, ...]]


def llama_3_8b(layers: int) -> Shapes:
    block: Shapes = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (KEYS, HIDDEN),
        "self_attn.v_proj": (KEYS, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    for i in range(layers):
        shapes |= {f"model.layers.{i}.{name}.weight": shape for name, shape in block.items()}
    return shapes | {"model.norm.weight": (HIDDEN,), "lm_head.weight": (VOCABULARY, HIDDEN)}


def write_shard(path: Path, shapes: Shapes, values: memoryview) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, end, len(values)):
            file.write(values[: end - done])


def generate(folder: Path, layers: int) -> None:
    """Writes Gaussian bfloat16 weights, in shards as transformers would."""
    floats = np.random.default_rng(0).normal(0, 0.02, PERIOD).astype("<f4")
    values = memoryview((floats.view("<u4") >> 16).astype("<u2").tobytes())
    shards: list[Shapes] = [{}]
    for name, shape in llama_3_8b(layers).items():
        if 2 * sum(map(math.prod, [shape, *shards[-1].values()])) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    folder.mkdir()
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    with ThreadPoolExecutor() as threads:
        paths = [folder / file for file in files]
        list(threads.map(functools.partial(write_shard, values=values), paths, shards))
    weight_map = {name: file for file, shapes in zip(files, shards, strict=True) for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    own_bytes: int  # The peak of the command's resident memory,
    children_bytes: int  # and the sum of those of its children, such as a private daemon.
    output: str


def resident_peaks(pid: int) -> dict[int, int]:
    """Of a process and its children. A sandbox may offer only the present size."""
    pids, peaks = [pid], {}
    with contextlib.suppress(OSError):
        pids += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    for one in pids:
        with contextlib.suppress(OSError):
            sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{one}/status").read_text())
            peaks[one] = max(map(int, sizes), default=0) << 10
    return peaks


def measure(command: list[str | Path]) -> Run:
    peaks: dict[int, int] = {}
    before, start = os.times(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            time.sleep(0.01)
            for pid, size in resident_peaks(process.pid).items():
                peaks[pid] = max(peaks.get(pid, 0), size)
        seconds, after = time.perf_counter() - start, os.times()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{command[0]} failed: {errors.read()}")
        cpu_seconds = sum(after[2:4]) - sum(before[2:4])
        own = peaks.pop(process.pid, 0)
        return Run(seconds, cpu_seconds, own, sum(peaks.values()), output.read())


def median_seconds(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def report(name: str, command: list[str | Path], target: Path, repeats: int) -> list[Run]:
    runs = []
    for _ in range(repeats):
        os.sync()
        runs.append(measure(command))
        shutil.rmtree(target)
    times = sorted(run.seconds for run in runs)
    print(
        f"{name:22} {median_seconds(runs):7.2f} {times[0]:7.2f} {times[-1]:7.2f}"
        f" {statistics.median(run.cpu_seconds for run in runs):7.2f}"
        f" {max(run.own_bytes for run in runs) / 1e6:7.0f}"
        f" {max(run.children_bytes for run in runs) / 1e6:10.0f}",
        flush=True,
    )
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to quantctl.")
    parser.add_argument("--model", type=Path, help="a folder; by default Llama-3-8B's shapes")
    parser.add_argument("--layers", type=int, default=32, help="of the generated model")
    parser.add_argument("--scratch", type=Path, help="where to write; it needs 33 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-fsync", action="store_true", help="time no wait for the disk")
    parser.add_argument("--peer", metavar="PYTHON", help="one that has llmcompressor, to time too")
    arguments, flags = parser.parse_known_args()
    if "--scheme" not in flags:
        flags += ["--scheme", "w4a16"]

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source, target = arguments.model or Path(scratch) / "model", Path(scratch) / "out"
        if not arguments.model:
            generate(source, arguments.layers)
        size = sum(path.stat().st_size for path in source.glob("*.safetensors"))
        print(f"{size / 1e9:.2f} GB, {len(os.sched_getaffinity(0))} cores, {' '.join(flags)}")
        print(f"{'':22} {'seconds':>7} {'least':>7} {'most':>7} {'CPU':>7} {'MB':>7} daemon's MB")

        copy = 'cp -rL --reflink=never -- "$0" "$1"'
        quantize = ["quantctl", "quantize", source, target, "--json", *flags]
        commands: dict[str, list[str | Path]] = {
            "cp": ["sh", "-c", "exec " + copy, source, target],
            "cp, then sync": ["sh", "-c", copy + ' && sync -- "$1"/*', source, target],
            "quantctl --no-fsync": [*quantize, "--no-fsync"],
            "quantctl": quantize,
        }
        if arguments.no_fsync:
            del commands["cp, then sync"], commands["quantctl"]
        results = {
            name: report(name, each, target, arguments.repeats) for name, each in commands.items()
        }
        runs = results["quantctl --no-fsync"]
        ratio = median_seconds(runs) / median_seconds(results["cp"])
        print(f"Without waiting for the disk, quantctl takes {ratio:.2f} of the time of cp.")
        if arguments.peer:
            rows = json.loads(runs[0].output)["tensors"]
            scheme = next(row["scheme"] for row in rows if "scheme" in row)
            if not scheme.startswith("w4a16 g"):
                sys.exit(f"--peer compares w4a16 in groups, not {scheme}")
            peer = [arguments.peer, "-c", PEER, source, target, scheme.split()[1][1:]]
            runs = report("llm-compressor", peer, target, arguments.repeats)
            seconds = statistics.median(float(run.output.split()[-1]) for run in runs)
            print(f"{'  after its imports':22} {seconds:7.2f}")


if __name__ == "__main__":
    main()
