"""Writes the statistics of the layers' inputs in the original model, one block at a time."""

import hashlib
import json
import math
from collections import defaultdict
from typing import Any, BinaryIO

import torch

from quantd._architectures import Architecture
from quantd._models import CommandError
from quantd._moments import FLOAT_BYTES, Moments, as_rows, passes
from quantd._shards import ShardedModel
from quantd._sites import Feed, Rows, Site, expert_in, find_sites, watching
from quantd._trace import trace
from quantd._walk import Run, Walk, batches_of, say

# As in client/checkpoint/digest.h.
_DIGESTED_BYTES = 4096
_DIGEST_DIGITS = 16


class _Writer:
    """A safetensors file. The library would need every tensor in memory at once."""

    def __init__(self, file: BinaryIO, names: list[str], metadata: dict[str, str]) -> None:
        """It may end up with only some of the names, and of the metadata."""
        self._file, self._entries = file, dict[str, object]()
        longest = {"dtype": "F32", "shape": [2**31] * 2, "data_offsets": [2**63] * 2}
        size = len(json.dumps({"__metadata__": metadata, **dict.fromkeys(names, longest)}))
        self._room = size + -size % 8
        self._start = file.seek(8 + self._room)

    def add(self, name: str, tensor: Any) -> None:
        first = self._file.tell() - self._start
        self._file.write(tensor.cpu().numpy().astype("<f4", copy=False).data)
        offsets = [first, self._file.tell() - self._start]
        self._entries[name] = {"dtype": "F32", "shape": [*tensor.shape], "data_offsets": offsets}

    def finish(self, metadata: dict[str, str]) -> None:
        header = json.dumps({"__metadata__": metadata, **self._entries}).ljust(self._room)
        self._file.seek(0)
        self._file.write(self._room.to_bytes(8, "little") + header.encode())


def _layers_of(sharded: ShardedModel, sites: dict[Feed, Site]) -> dict[Feed, list[str]]:
    """The names in the file, for the feeds of the layers that quantctl takes by default."""
    architecture = Architecture.of(sharded.model.config)
    body, layers = set(sharded.model.base_model.modules()), {}
    for feed, site in sites.items():
        if site.module not in body:
            continue
        if feed.expert is not None:
            parts = architecture.parts(feed.parameter)
            layers[feed] = [f"{feed.module}.{feed.expert}.{part}" for part in parts]
        elif architecture.role(feed.module) in (None, "linear", "transposed"):
            layers[feed] = [feed.module]
    if not layers:
        raise CommandError("the model has no linear layers that this command knows")
    return layers


def _origins(sharded: ShardedModel, layers: dict[Feed, list[str]]) -> dict[str, tuple[Feed, str]]:
    """For each stored tensor a feed, and an entry that ties it to its statistics."""
    origins = {}
    for tensor, parameter in sharded.parameter_of.items():
        number = expert_in(tensor)
        feeds = Feed(parameter), Feed(parameter, number or 0)
        if (feed := next((one for one in feeds if one in layers), None)) is None:
            continue
        layer = layers[feed][0]
        if feed.expert is not None and number is None:  # A stack.
            layer = f"{feed.module}.*.{layer.rpartition('.')[2]}"
        start = sharded.stored(tensor).flatten().view(torch.uint8)[:_DIGESTED_BYTES].numpy()
        digest = hashlib.sha256(start).hexdigest()[:_DIGEST_DIGITS]
        origins[f"origin.{tensor}"] = feed, f"{digest} {layer}"
    sharded.drop([])
    return origins


class _Gatherer:
    def __init__(self, sharded: ShardedModel, most_bytes: int | None) -> None:
        self._device, self._most_bytes = sharded.device, most_bytes
        self._sites = find_sites(sharded.model)
        self.layers = _layers_of(sharded, self._sites)
        self.largest: dict[Feed, Any] = {}
        self.reached: set[Feed] = set()

    def _width(self, feed: Feed) -> int:
        return self._sites[feed].widths[feed]

    def _sums(self, feeds: list[Feed], runs: list[Run]) -> dict[Feed, Moments]:
        with_hessian = self._most_bytes is not None
        sums = {f: Moments(self._width(f), self._device, with_hessian=with_hessian) for f in feeds}

        def see(feed: Feed, rows: Rows) -> None:
            sums[feed].add(as_rows(rows.x))

        with watching(self._sites, feeds, see):
            for run in runs:
                run.next.copy().run()
        return sums

    def add_block(self, feeds: list[Feed], runs: list[Run], writer: _Writer) -> None:
        """Of a block that the model runs several times, the first run gives the Hessians."""
        found = trace(runs[0].next, self._sites, feeds)
        kinds = {feed.kind for feed in found.calls}
        followers = defaultdict(list)
        for feed in (feed for feed in feeds if feed.kind in kinds):
            followers[found.leaders[feed]].append(feed)
        most = self._most_bytes or math.inf
        for leaders in passes(followers, lambda f: self._width(f) ** 2 * FLOAT_BYTES, most):
            for leader, sums in self._sums(leaders, runs).items():
                sums.check(self.layers[leader][0])
                for feed in followers[leader]:
                    for layer in [] if feed in self.largest else self.layers[feed]:
                        writer.add(f"{layer}.input_typical", sums.typical)
                        if sums.hessian is not None:
                            writer.add(f"{layer}.hessian", sums.hessian)
                    self.largest[feed] = sums.largest.maximum(self.largest.get(feed, sums.largest))
                    self.reached |= {feed} if sums.count else set()

    def add_scales(self, writer: _Writer) -> None:
        """An expert that no token reached takes the largest of its siblings'."""
        of_kind: dict[str, Any] = {}
        for feed, value in self.largest.items():
            of_kind[feed.kind] = value.maximum(of_kind.get(feed.kind, value))
        for feed, own in self.largest.items():
            value = own if feed in self.reached else of_kind[feed.kind]
            for layer in self.layers[feed]:
                writer.add(f"{layer}.input_absmax", value)


def gather(
    sharded: ShardedModel, windows: list[list[int]], file: BinaryIO, most_bytes: int | None
) -> None:
    """`most_bytes` is for the Hessians that are held at once, or None if there are to be none."""
    gatherer = _Gatherer(sharded, most_bytes)
    layers, origins = gatherer.layers, _origins(sharded, gatherer.layers)
    facts = {"format": "quantd-stats", "version": "1", "tokens": str(sum(map(len, windows)))}
    parts = "hessian", "input_absmax", "input_typical"
    names = [f"{layer}.{part}" for own in layers.values() for layer in own for part in parts]
    writer = _Writer(file, names, facts | {key: entry for key, (_, entry) in origins.items()})
    with torch.no_grad(), Walk(sharded, {feed.module for feed in layers}) as walk:
        feeds_of = defaultdict(list)
        for feed in layers:
            feeds_of[walk.block_of(feed.module)].append(feed)
        runs = [walk.start(batch) for batch in batches_of(windows)]
        for block, _ in walk.blocks():
            if feeds_of[block]:
                gatherer.add_block(feeds_of[block], runs, writer)
            if block != walk.head:
                for run in runs:
                    run.advance()
    gatherer.add_scales(writer)
    seen = {key: entry for key, (feed, entry) in origins.items() if feed in gatherer.largest}
    writer.finish(facts | seen)
    if missed := [own[0] for feed, own in layers.items() if feed not in gatherer.reached]:
        say(f"warning: no token reached {len(missed)} layers, such as {missed[0]}")
