"""Top-k over an index in w4a16, with float32 queries from NumPy."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

import quantd
from jobs.timing import DEVICE, ROUNDING, check_close, race, random, row, sized

_CHUNK_ROWS = 1 << 18


def small(client: quantd.Client) -> Iterator[str]:
    return _search(client, "1Mx384", sized(1_000_000), 384, beside_halves=True)


def large(client: quantd.Client) -> Iterator[str]:
    return _search(client, "4Mx1024", sized(4_000_000), sized(1024), beside_halves=False)


def _search(
    client: quantd.Client, title: str, count: int, width: int, *, beside_halves: bool
) -> Iterator[str]:
    def by_torch(x: Any, k: int) -> Any:
        return [part.cpu() for part in (torch.from_numpy(x).to(DEVICE).half() @ rows.T).topk(k)]

    def ours(queries: int, k: int = 10, **options: Any) -> Any:
        return partial(client.gemm, x[:queries], index, top_k=k, **options)

    chunks = (rows := random(count, width)).split(_CHUNK_ROWS)
    for chunk in chunks:
        chunk.copy_(normalize(chunk))
    # Float32 rows differ from these only by their scales, and would take twice as long to send.
    index = client.put_rows(chunks, "w4a16", scale_dtype="float32")
    x = rows[:1024].float().cpu().numpy()
    for queries, k in itertools.product((1, 16, 128, sized(1024)), (10, 100, 1024)):
        job = f"Top-{k} over {title} float32, {queries} queries"
        runs = ours(queries, k), partial(by_torch, x[:queries], k)
        check_close(job, runs[0]()[0], runs[1]()[0], ROUNDING)
        yield row(job, *race(*runs))

    places = np.arange(count)
    masks = {
        "half": np.random.default_rng(0).random(count) < 0.5,
        "a 1% run": (places >= count // 3) & (places < count // 3 + count // 100),
    }
    for queries, (share, mask) in itertools.product((1, 16, 128), masks.items()):
        forms = {"bits": np.packbits(mask, bitorder="little"), "a Mask": quantd.Mask(mask)}
        masked = [ours(queries, mask=form) for form in forms.values()]
        *times, unmasked = race(*masked, ours(queries))
        for form, run, seconds in zip(forms, masked, times, strict=True):
            job = f"  top-10 of {share} as {form}, {queries} queries, beside all"
            check_close(job, mask[run()[1]], np.ones((queries, 10)), 1e-9)
            yield row(job, seconds, unmasked)

    if beside_halves:
        halves = client.put_rows(chunks, "w4a16")
        for queries in (1, 16):
            in_halves = partial(client.gemm, x[:queries].astype("float16"), halves, top_k=10)
            job = f"  top-10, {queries} queries, beside quantd on float16"
            yield row(job, *race(ours(queries), in_halves))
        client.delete(halves)
    client.delete(index)
