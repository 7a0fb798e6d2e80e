"""Runs a model's linear layers through Quantize, Pack, Dequantize and Gemm in a daemon."""

import argparse
import math
import os
import re
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import numpy as np
import safetensors
from numpy.typing import NDArray
from prometheus_client.parser import text_string_to_metric_families

import quantd

T = TypeVar("T")

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
GROUP_SIZE = 128
TOKENS = 16
GEMM_CALLS = 20
# Matrices that are looked up by row and not multiplied by.
TABLES = re.compile(r"embed|\bw[tp]e\b")


@dataclass
class Report:
    """What one layer gave. Times are the client's, but for that of the kernel."""

    float16_bytes: int
    packed_bytes: int
    weight_error: float
    output_error: float
    call_seconds: list[float]
    run: quantd.Run


def find_files(model: str) -> list[Path]:
    """Returns a model's .safetensors files, or none if the default one cannot be fetched."""
    if (path := Path(model)).is_file():
        return [path]
    if not path.is_dir():
        try:
            path = Path(huggingface_hub.snapshot_download(model, allow_patterns="*.safetensors"))
        except Exception as error:  # Its errors share no base class.
            reason = f"{model} cannot be fetched from Hugging Face ({type(error).__name__})"
            if model != DEFAULT_MODEL:
                raise SystemExit(f"demo: {reason}, and is no file or folder") from None
            print(f"Offline: {reason}. Using a generated layer.\n")
            return []
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise SystemExit(f"demo: {model} has no .safetensors file")


def find_layers(files: list[Path]) -> dict[str, Path]:
    """Returns the file of each linear layer that AWQ's layout can hold, in the model's order."""
    layers, skipped = {}, 0
    for file in files:
        with safetensors.safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118, as it is no dict
                entry = tensors.get_slice(name)
                shape, is_float = entry.get_shape(), entry.get_dtype() in ("F16", "BF16", "F32")
                if len(shape) != 2 or not name.endswith("weight") or TABLES.search(name):
                    continue
                if is_float and shape[0] % 8 == 0 and shape[1] % 32 == 0:
                    layers[name] = file
                else:
                    skipped += 1
    if skipped:
        print(f"Leaving out {skipped} matrices that are no floats, or fit no AWQ shape.\n")
    if files and not layers:
        raise SystemExit("demo: the model has no linear layer to quantize")
    order = sorted(layers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return {name: layers[name] for name in order}


def load(layers: dict[str, Path], rng: np.random.Generator) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields one layer at a time, in 16 bits as it would be served."""
    if not layers:
        yield "generated", rng.normal(0, 0.02, (4096, 4096)).astype(np.float16)
    for name, file in layers.items():
        with safetensors.safe_open(file, "numpy") as tensors:
            w = tensors.get_tensor(name)
        yield label(name), w if w.itemsize == 2 else w.astype(np.float16)


def label(name: str) -> str:
    return re.sub(r"^(\w+\.)?(layers?|h)\.|\.weight$", "", name).encode("unicode_escape").decode()


def relative_error(actual: NDArray[Any], exact: NDArray[Any]) -> float:
    exact = exact.astype(np.float32)
    return float(np.linalg.norm(actual.astype(np.float32) - exact) / (np.linalg.norm(exact) or 1))


def run_layer(client: quantd.Client, w: NDArray[Any], x: NDArray[Any]) -> Report:
    seconds: list[float] = []

    def timed(call: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        return result

    group_size = math.gcd(w.shape[1], GROUP_SIZE)
    q = timed(lambda: client.quantize(w, "w4a16", group_size=group_size, symmetric=False))
    packed = timed(lambda: client.pack(q, "awq"))
    # From here on only what an AWQ checkpoint would hold is used.
    weight = client.put(client.unpack(packed, "awq"))
    restored = timed(lambda: client.dequantize(weight))
    runs = []
    for _ in range(GEMM_CALLS):
        y = timed(lambda: client.gemm(x, weight))
        assert client.last_run
        runs.append(client.last_run)
    client.delete(weight)
    return Report(
        float16_bytes=w.nbytes,
        packed_bytes=sum(tensor.nbytes for tensor in packed.values()),
        weight_error=relative_error(restored, w),
        output_error=relative_error(y, x.astype(np.float32) @ w.astype(np.float32).T),
        call_seconds=[*seconds[:3], statistics.median(seconds[3:])],
        run=sorted(runs, key=lambda run: run.kernel_seconds)[GEMM_CALLS // 2],
    )


def duration(seconds: float) -> str:
    if round(seconds, 6) < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def size(count: int) -> str:
    return f"{count / 1e3:.0f} kB" if count < 1e6 else f"{count / 1e6:.1f} MB"


def row(name: str, width: int, *cells: str) -> str:
    return name.ljust(width) + "".join(f" {cell:>8}" for cell in cells)


def heading(text: str) -> None:
    styled = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\033[1m{text}\033[0m" if styled else text)


def show_layers(client: quantd.Client, layers: dict[str, Path]) -> None:
    width = max(map(len, ["generated", *map(label, layers)]))
    print(" " * (width + 22) + f"{' error ':─^16} {' round trip ':─^35}")
    columns = (
        "N x K".rjust(10),
        "packed",
        "weights",
        "outputs",
        "quantize",
        "pack",
        "dequant",
        "gemm",
    )
    heading(row("layer", width, *columns, "kernel"))
    rng, reports = np.random.default_rng(0), []
    for name, w in load(layers, rng):
        report = run_layer(client, w, rng.normal(size=(TOKENS, w.shape[1])).astype(w.dtype))
        reports.append(report)
        errors = f"{report.weight_error:.1%}", f"{report.output_error:.1%}"
        times = map(duration, [*report.call_seconds, report.run.kernel_seconds])
        shape = "x".join(map(str, w.shape)).rjust(10)
        print(row(name, width, shape, size(report.packed_bytes), *errors, *times), flush=True)

    before = sum(report.float16_bytes for report in reports)
    after = sum(report.packed_bytes for report in reports)
    ran = sorted({f"{report.run.kernel} on {report.run.device}" for report in reports})
    print(f"\n{size(before)} in 16 bits became {size(after)}, {before / after:.1f} times smaller.")
    print(f"Errors are relative RMS. Gemm ran {' and '.join(ran)}, with {TOKENS} random tokens.\n")


def show_metrics(address: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [sample for family in families for sample in family.samples]

    def show(title: str, metric: str, **labels: str) -> None:
        mine = [s for s in samples if labels.items() <= s.labels.items()]
        count, total = (
            sum(s.value for s in mine if s.name == f"{metric}_{part}") for part in ("count", "sum")
        )
        buckets = [(float(s.labels["le"]), s.value) for s in mine if s.name == f"{metric}_bucket"]
        bounds = [min(le for le, n in buckets if n >= share * count) for share in (0.5, 0.99)]
        print(row(title, 28, f"{count:.0f}", *map(duration, [total / count, *bounds])))

    heading(row("In the daemon, from /metrics", 28, "calls", "mean", "p50 ≤", "p99 ≤"))
    seen = {s.labels.get("rpc") for s in samples}
    gemm = next(rpc for rpc in ("LocalGemm", "StreamGemm", "Gemm") if rpc in seen)
    for rpc in ("Quantize", "Pack", "Unpack", "Dequantize", gemm):
        show("Gemm" if rpc == gemm else rpc, "quantd_rpc_duration_seconds", rpc=rpc)
    for stage in ("queue", "copy_in", "kernel", "copy_out"):
        show(f"  {stage}", "quantd_stage_duration_seconds", rpc=gemm, stage=stage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        help="a .safetensors file, a folder of them, or a name on Hugging Face (%(default)s)",
    )
    parser.add_argument("--server", help="a daemon's address; by default a private one is started")
    parser.add_argument("--metrics", help="the address of that daemon's metrics")
    arguments = parser.parse_args()
    model, server = arguments.model, arguments.server
    layers = find_layers(find_files(model))
    with quantd.connect(server) if server else quantd.local(metrics=True) as client:
        info = client.info()
        devices = ", ".join(f"{device.name} ({device.model})" for device in info.devices)
        heading(f"quantd {info.version} on {devices}")
        print(f"{model if layers else 'A generated layer'}, to w4a16 in AWQ's layout\n")
        show_layers(client, layers)
        if metrics := getattr(client, "metrics_address", arguments.metrics):
            show_metrics(metrics)


if __name__ == "__main__":
    try:
        main()
    except (quantd.Error, safetensors.SafetensorError) as error:
        raise SystemExit(f"demo: {error}") from None
