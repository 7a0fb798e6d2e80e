"""Jobs on one matrix of Llama-3-8B, from NumPy and back to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import quantd
from jobs.timing import DEVICE, ROUNDING, check_close, note, race, random, row, sized

_N, _K = sized(14336), sized(4096)


def gemm(client: quantd.Client) -> Iterator[str]:
    def by_torch(x: Any) -> Any:
        return (torch.from_numpy(x).to(DEVICE) @ w.T).cpu()

    weight, _ = client.quantize_and_put(w := random(_N, _K) / 64, "w4a16")
    for rows in (1, 16, 64, 256, sized(4096)):
        job, x = f"Gemm on 14336x4096 from NumPy, M = {rows}", random(rows, _K).cpu().numpy()
        check_close(job, client.gemm(x, weight), by_torch(x), ROUNDING)
        yield row(job, *race(partial(client.gemm, x, weight), partial(by_torch, x)))
    client.delete(weight)


def quantize(client: quantd.Client) -> Iterator[str]:
    """Every rate counts the bytes of the matrix in float16."""
    w = random(_N, _K).cpu().numpy()
    packed = client.pack(q := client.quantize(w, "w4a16"), "gptq")
    weight = client.put(client.unpack(packed, "gptq"), "timed")
    check_close("Quantize, Pack, Unpack, put, Dequantize", client.dequantize(weight), w, ROUNDING)
    jobs: dict[str, Callable[[], object]] = {
        "Quantize 14336x4096 from NumPy": partial(client.quantize, w, "w4a16"),
        "  Dequantize": partial(client.dequantize, q),
        "  Pack as gptq": partial(client.pack, q, "gptq"),
        "  Unpack": partial(client.unpack, packed, "gptq"),
        "  put": partial(client.put, q, weight.name),
    }
    for job, run in jobs.items():
        yield note(job, f"{w.nbytes / race(run)[0] / 1e9:.2f} GB/s")
    client.delete(weight.name)
