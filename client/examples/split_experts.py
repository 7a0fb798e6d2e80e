"""Splits a layer's experts over two daemons, so that neither has to hold them all.

Each daemon gets every token, with the id -1 for the routes that lead to the other. The two results
add up to the layer's. Give the addresses of any number of daemons, or none to start two.
"""

import argparse
import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

import quantd.aio

EXPERTS, HIDDEN, INNER, TOP, TOKENS = 16, 256, 128, 4, 8


@dataclass
class Share:
    """The experts from `first` on that one daemon holds."""

    client: quantd.aio.Client
    first: int
    up: quantd.Weight
    down: quantd.Weight

    async def run(self, x: Any, ids: Any, weights: Any) -> Any:
        own = ids - self.first
        own[(own < 0) | (own >= self.up.shape[0])] = -1
        return await self.client.moe(x, self.up, self.down, own, weights, out_dtype="float32")


async def put(
    stack: contextlib.AsyncExitStack, client: quantd.aio.Client, experts: Any, *matrices: Any
) -> Share:
    weights = []
    for matrix in matrices:
        weights.append((await client.quantize_and_put(matrix[experts], "w4a16"))[0])
        stack.push_async_callback(client.delete, weights[-1])
    return Share(client, int(experts[0]), *weights)


async def main(addresses: list[str]) -> None:
    rng = np.random.default_rng(0)
    up = rng.normal(0, HIDDEN**-0.5, (EXPERTS, 2 * INNER, HIDDEN)).astype("float16")
    down = rng.normal(0, INNER**-0.5, (EXPERTS, HIDDEN, INNER)).astype("float16")
    x = rng.normal(size=(TOKENS, HIDDEN)).astype("float16")
    scores = rng.random((TOKENS, EXPERTS))  # They stand for the router's.
    ids = np.argsort(-scores)[:, :TOP]
    weights = np.take_along_axis(scores, ids, 1)

    async with contextlib.AsyncExitStack() as stack:
        ways: list[Any] = [quantd.aio.connect(address) for address in addresses]
        ways = ways or [quantd.aio.local(), quantd.aio.local()]
        clients = [await stack.enter_async_context(way) for way in ways]
        parts = np.array_split(np.arange(EXPERTS), len(clients))
        shares = [await put(stack, *each, up, down) for each in zip(clients, parts, strict=True)]
        y = sum(await asyncio.gather(*(share.run(x, ids, weights) for share in shares)))

        whole = await put(stack, clients[0], np.arange(EXPERTS), up, down)
        expected = await whole.run(x, ids, weights)
    for number, part in enumerate(parts):
        print(
            f"Daemon {number} held {len(part)} experts, and ran {np.isin(ids, part).sum()} routes"
        )
    print(f"The sum is within {abs(y - expected).max():.1e} of one daemon's result")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("addresses", nargs="*", metavar="HOST:PORT")
    asyncio.run(main(parser.parse_args().addresses))
