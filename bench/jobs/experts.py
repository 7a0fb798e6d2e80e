"""A layer of Qwen3-30B-A3B: 128 experts, of which each token takes 8."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import torch
from torch.nn.functional import silu

import quantd
from jobs.timing import DEVICE, ROUNDING, check_close, race, random, row, sized

_EXPERTS, _TOP, _HIDDEN, _INNER = 128, 8, sized(2048), sized(768)


class _Layer:
    def __init__(self, client: quantd.Client) -> None:
        shapes = (2 * _INNER, _HIDDEN), (_HIDDEN, _INNER)
        self._stacks = [random(_EXPERTS, n, k, dtype=torch.bfloat16) / 32 for n, k in shapes]
        self._every = torch.arange(_EXPERTS, device=DEVICE)
        self.up, self.down = (client.quantize_and_put(w, "w4a16")[0] for w in self._stacks)

    def by_torch(self, x: Any, ids: Any, weights: Any) -> Any:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, self._every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // _TOP], self._stacks[0].mT, ends).chunk(2, -1)
        ys = torch._grouped_mm(silu(gate) * up, self._stacks[1].mT, ends)
        return (weights[:, None] @ ys[order.argsort()].view(len(x), _TOP, -1))[:, 0]


def _inputs(tokens: int) -> tuple[Any, Any, Any]:
    scores, ids = random(tokens, _EXPERTS, dtype=torch.float32).topk(_TOP)
    return random(tokens, _HIDDEN, dtype=torch.bfloat16), ids, scores.softmax(-1).bfloat16()


def attached(client: quantd.Client) -> Iterator[str]:
    layer = _Layer(client)
    with client.attach(layer.up, DEVICE) as up, client.attach(layer.down, DEVICE) as down:
        for tokens in (1, 16, 128, sized(1024)):
            job = f"An expert layer of Qwen3-30B-A3B, attached, {tokens} tokens"
            x, *routes = _inputs(tokens)
            runs = partial(quantd.moe, x, up, down, *routes), partial(layer.by_torch, x, *routes)
            check_close(job, runs[0](), runs[1](), 2 * ROUNDING)
            yield row(job, *race(*runs))
    for weight in (layer.up, layer.down):
        client.delete(weight)


def from_the_host(client: quantd.Client) -> Iterator[str]:
    def by_torch(*inputs: Any) -> Any:
        return layer.by_torch(*(each.to(DEVICE) for each in inputs)).cpu()

    def to_numpy(floats: Any) -> Any:
        return floats.view(torch.int16).numpy().view(ml_dtypes.bfloat16)

    layer = _Layer(client)
    for tokens in (1, 16, 128):
        job = f"An expert layer of Qwen3-30B-A3B from NumPy, {tokens} tokens"
        x, ids, weights = (each.cpu() for each in _inputs(tokens))
        ours = partial(
            client.moe, to_numpy(x), layer.up, layer.down, ids.numpy(), to_numpy(weights)
        )
        check_close(job, ours().astype("float32"), by_torch(x, ids, weights), 2 * ROUNDING)
        yield row(job, *race(ours, partial(by_torch, x, ids, weights)))
    for weight in (layer.up, layer.down):
        client.delete(weight)
