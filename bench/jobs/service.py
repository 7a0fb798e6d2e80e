"""Jobs on single matrices. All but the experts go from the host and back to it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import normalize, silu

import quantd
from jobs.timing import check_close, note, race, row

# Rounding Gaussian weights to 4 bits moves a product by about a tenth.
_ROUNDING = 0.15


def _random(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def gemm(client: quantd.Client) -> Iterator[str]:
    def by_torch(x: Any) -> Any:
        return (torch.from_numpy(x).cuda() @ w.T).cpu()

    weight, _ = client.quantize_and_put(w := _random(14336, 4096) / 64, "w4a16")
    for rows in (1, 64, 256):
        job, x = f"Gemm on 14336x4096 from NumPy, M = {rows}", _random(rows, 4096).cpu().numpy()
        check_close(job, torch.from_numpy(client.gemm(x, weight)), by_torch(x), _ROUNDING)
        runs = functools.partial(client.gemm, x, weight), functools.partial(by_torch, x)
        yield row(job, *race(*runs))
    client.delete(weight)


def quantize(client: quantd.Client) -> Iterator[str]:
    job, w = "Quantize 14336x4096 from NumPy", _random(14336, 4096).cpu().numpy()
    again = client.dequantize(client.quantize(w, "w4a16"))
    check_close(job, torch.from_numpy(again), torch.from_numpy(w), _ROUNDING)
    (seconds,) = race(lambda: client.quantize(w, "w4a16"))
    yield note(job, f"{w.nbytes / seconds / 1e9:.2f} GB/s")


def search(client: quantd.Client) -> Iterator[str]:
    def by_torch(x: Any) -> Any:
        return [part.cpu() for part in (torch.from_numpy(x).cuda().half() @ halves.T).topk(10)]

    rows = normalize(_random(1_000_000, 384, dtype=torch.float32))
    weight, halves = client.quantize_and_put(rows, "w4a16")[0], rows.half()
    of_halves = client.quantize_and_put(halves, "w4a16")[0]
    for count in (1, 16, 128):
        job, x = f"Top-10 over 1Mx384 float32, {count} queries", rows[:count].cpu().numpy()
        ours = functools.partial(client.gemm, x, weight, top_k=10)
        check_close(job, torch.from_numpy(ours()[0]), by_torch(x)[0], _ROUNDING)
        in_halves = functools.partial(client.gemm, x.astype("float16"), of_halves, top_k=10)
        times = race(ours, functools.partial(by_torch, x), in_halves)
        yield row(job, times[0], times[1])
        yield row("  beside quantd on float16 rows and queries", times[0], times[2])
    for each in (weight, of_halves):
        client.delete(each)


def experts(client: quantd.Client) -> Iterator[str]:
    """A layer of Qwen3-30B-A3B: 128 experts, of which each token takes 8."""

    def layer(multiply: Any, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, every, right=True).int()
        gate, up = multiply(x[order // 8], 0, ends).chunk(2, -1)
        ys = multiply(silu(gate) * up, 1, ends)
        return ys[order.argsort()].view(len(x), 8, -1).mean(1)

    def grouped(x: torch.Tensor, step: int, ends: torch.Tensor) -> Any:
        return torch._grouped_mm(x, stacks[step].mT, ends)

    def one_by_one(x: torch.Tensor, step: int, ends: torch.Tensor) -> torch.Tensor:
        y, edges = x.new_empty(len(x), stacks[step].shape[1]), [0, *ends.tolist()]
        for expert, begin, end in zip(attached[step], edges, edges[1:], strict=False):
            if begin < end:
                expert.gemm(x[begin:end], out=y[begin:end])
        return y

    every = torch.arange(128, device="cuda")
    stacks = [_random(128, n, k, dtype=torch.bfloat16) / 32 for n, k in ((1536, 2048), (2048, 768))]
    weights = [[client.quantize_and_put(w, "w4a16")[0] for w in stack] for stack in stacks]
    attached = [[client.attach(weight) for weight in stack] for stack in weights]
    for tokens in (1, 128, 1024):
        job = f"An expert layer of Qwen3-30B-A3B, {tokens} tokens"
        x, ids = _random(tokens, 2048, dtype=torch.bfloat16), _random(tokens, 128).topk(8).indices
        runs = [functools.partial(layer, multiply, x, ids) for multiply in (one_by_one, grouped)]
        check_close(job, runs[0](), runs[1](), 2 * _ROUNDING)
        yield row(job, *race(*runs))
    for weight in (*weights[0], *weights[1]):
        client.delete(weight)
