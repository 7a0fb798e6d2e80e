"""Calibrates a model for quantctl, each layer on what the quantized layers before it give."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any

import torch

from quantd import _row_feedback, _stream_gradients
from quantd._architectures import text_config
from quantd._cache_scales import CacheScales
from quantd._channel import Channel
from quantd._correction import Correction
from quantd._matrices import Matrix
from quantd._models import CommandError
from quantd._moments import FLOAT_BYTES, REMEDY_FOR_OVERFLOW, Moments, as_rows, passes
from quantd._overlap import Workers
from quantd._shards import ShardedModel, Weights
from quantd._sites import Feed, Rows, find_sites, watching
from quantd._trace import Residual, Trace, trace
from quantd._walk import BATCH_TOKENS, Call, Run, Walk, batches_of

_MOST_SUMS_BYTES = 8 << 30
# The daemon rounds some experts while others are sent and fetched.
_MOST_ROUNDS = 8
_MOST_ROUNDS_BYTES = 1 << 30
# Each expert costs a GPU some launches for each batch, however few of its tokens it gets.
_EXPERT_BATCH_TOKENS = 32768
_LOGIT_ROWS = 256


@dataclass
class _Group:
    """Tasks that have the same inputs. Those are several feeds only if one task needs that."""

    feeds: tuple[Feed, ...]
    tasks: list[int] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    residual: Residual | None = None


@dataclass
class _Seen:
    """Of one run of a block."""

    rows: dict[Feed, list[Rows]] = field(default_factory=lambda: defaultdict(list))
    terms: dict[Residual, list[Any]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _Round:
    """A group, and what the daemon is to round it towards."""

    group: _Group
    sources: list[Any]
    targets: list[Any]
    sums: Moments
    magnitudes: dict[str, float]  # Of the inputs, as the message names them.

    def size(self) -> int:
        k = self.group.matrices[0].k  # Sources and targets, the Hessian and the products.
        return 2 * FLOAT_BYTES * k * (k + sum(m.n for m in self.group.matrices))


class _Enough(BaseException):
    """Stops a block once it has shown what was wanted."""


def _paired(original: Rows, ours: Rows) -> tuple[Any, Any]:
    """A token that only we route to an expert has no original, and stands for itself."""
    z = as_rows(ours.x)
    if ours.tokens is None:
        return as_rows(original.x), z
    if len(original.x) == 0:
        return z, z
    places = torch.searchsorted(original.tokens[:-1], ours.tokens)
    is_shared = original.tokens.index_select(0, places) == ours.tokens
    return torch.where(is_shared[:, None], original.x.index_select(0, places), z), z


def _error_sums(source: Any, target: Any, rounded: Any, hessian: Any) -> list[Any]:
    norm, lost = torch.linalg.vector_norm, rounded - source
    sums = [norm(lost, torch.inf), *(w.square().sum().sqrt() for w in (lost, source))]
    if hessian is not None:
        sums += [hessian.trace(), *(((w @ hessian) * w).sum() for w in (rounded - target, target))]
    return sums


def _errors(largest: float, lost: float, whole: float, *powers: float) -> dict[str, float]:
    errors = {"relative_rms_error": lost / whole if whole > 0 else 0.0, "max_abs_error": largest}
    if powers and powers[0] > 0:
        _, part, output = powers
        errors["output_error"] = math.sqrt(max(part, 0) / output) if output > 0 else 0.0
    return errors


class Calibration:
    """Each batch runs through the original model and through the quantized one, side by side."""

    def __init__(self, sharded: ShardedModel, channel: Channel, plan: dict[str, Any]) -> None:
        self._sharded, self._channel = sharded, channel
        self._with_hessians, self._corrects = plan["hessians"], plan["corrects"]
        self._sites = find_sites(sharded.model)
        self._tasks = [[Matrix(**matrix) for matrix in task] for task in plan["tasks"]]
        found = enumerate([m.feed_in(sharded, self._sites) for m in task] for task in self._tasks)
        self._feeds = {i: [*filter(None, feeds)] for i, feeds in found if all(feeds)}
        self.cache = CacheScales(sharded) if plan["scales_cache"] else None
        self._pairs: list[tuple[Run, Run]] = []
        self._sketches: dict[Any, _stream_gradients.Sketch] = {}
        self._trace = Trace()
        self._workers = Workers(sharded.device)
        self._original: Weights = {}
        self._quantized: Weights = {}

    def run(self, windows: list[list[int]], kept_back: list[list[int]]) -> float | None:
        """Returns the mean divergence on the windows that were kept back, if there is one."""
        layers = {feed.module for feeds in self._feeds.values() for feed in feeds}
        divergence = None
        with torch.no_grad(), Walk(self._sharded, layers) as walk:
            tasks_of = defaultdict(list)
            for task, feeds in self._feeds.items():
                tasks_of[walk.block_of(feeds[0].module)].append(task)
            self._sketches = _stream_gradients.gather(self._sharded, walk, self._writers(), windows)
            batches = batches_of(windows, self._batch_tokens())
            self._pairs = [walk.start_pair(batch) for batch in batches]
            checks = [walk.start_pair([one]) for one in kept_back]
            for block, weights in walk.blocks():
                self._original, self._quantized = weights, dict(weights)
                if tasks_of[block]:
                    self._calibrate(tasks_of[block], (checks or self._pairs)[-1][0].next)
                if block != walk.head:
                    self._advance(checks)
                    self._advance(self._pairs, self.cache)
                elif checks:
                    divergence = sum(map(self._divergence, checks)) / len(checks)
                self._quantized.clear()
        if divergence is None or math.isfinite(divergence):
            return divergence
        if walk.missing:
            raise CommandError(f"{self._sharded.folder} lacks {walk.missing[0]}; download it again")
        raise CommandError(f"the model's outputs are not finite; {REMEDY_FOR_OVERFLOW}")

    def _writers(self) -> list[Any]:
        """The 4-bit layers whose outputs may join the residual stream.

        A model with experts has none. Those hold most of its weights, and would gain nothing.
        """
        if not self._corrects or any(
            f.expert is not None or f.kind != f.parameter for f in self._sites
        ):
            return []
        width = getattr(text_config(self._sharded.model.config), "hidden_size", None)
        return [
            self._sites[feed].module
            for task, feeds in self._feeds.items()
            for matrix, feed in zip(self._tasks[task], feeds, strict=True)
            if (matrix.bits, matrix.n) == (4, width)
            and not _row_feedback.feeds_attention(feed.module)
        ]

    def _batch_tokens(self) -> int:
        has_experts = any(feed.expert is not None for feed in self._sites)
        is_on_cpu = self._sharded.device.type == "cpu"
        return _EXPERT_BATCH_TOKENS if has_experts and not is_on_cpu else BATCH_TOKENS

    def _advance(self, pairs: list[tuple[Run, Run]], cache: CacheScales | None = None) -> None:
        self._sharded.use(self._original)
        for original, _ in pairs:
            original.advance()
        self._sharded.use(self._quantized)
        with cache.watching() if cache else contextlib.nullcontext():
            for _, ours in pairs:
                ours.advance()

    def _divergence(self, pair: tuple[Run, Run]) -> float:
        self._advance([pair])
        wanted, got = (run.result["logits"].flatten(0, -2) for run in pair)
        for run in pair:
            run.close()
        total = 0.0
        for chunks in zip(wanted.split(_LOGIT_ROWS), got.split(_LOGIT_ROWS), strict=True):
            log_p, log_q = (chunk.float().log_softmax(-1) for chunk in chunks)
            total += float((log_p.exp() * (log_p - log_q)).masked_fill(log_p.isneginf(), 0).sum())
        return max(total, 0) / len(wanted)

    def _calibrate(self, tasks: list[int], sample: Call) -> None:
        feeds = list(dict.fromkeys(feed for task in tasks for feed in self._feeds[task]))
        self._trace = trace(sample, self._sites, feeds)
        edited: dict[str, Any] = {}
        for stage in self._stages(tasks):
            # A stage that an interruption cut short is done anew, and so gives the same bytes.
            self._channel.send({"ask": "recall", "tasks": [t for g in stage for t in g.tasks]})
            if self._channel.receive()["found"]:
                for group in stage:
                    self._receive(group, edited)
            else:
                self._round_stage(stage, edited)
            names = {self._sharded.parameter_of[m.tensor] for g in stage for m in g.matrices}
            self._quantized |= self._sharded.read(names, edited)

    def _stages(self, tasks: list[int]) -> list[list[_Group]]:
        """In the order in which the block uses them, and without layers that it never does."""
        groups: dict[tuple[Feed, ...], _Group] = {}
        for task in tasks:
            feeds = tuple(dict.fromkeys(self._trace.leaders[feed] for feed in self._feeds[task]))
            group = groups.setdefault(feeds, _Group(feeds))
            group.tasks.append(task)
            group.matrices += self._tasks[task]
        stages: dict[str, list[_Group]] = {feed.kind: [] for feed in self._trace.calls}
        for group in groups.values():
            feed = group.feeds[0]
            if len(group.matrices) == 1 and self._sharded.is_as_stored(feed.parameter):
                group.residual = self._trace.residuals.get(feed)
            if feed.kind in stages:
                stages[feed.kind].append(group)
        return [stage for stage in stages.values() if stage]

    def _round_stage(self, stage: list[_Group], edited: dict[str, Any]) -> None:
        def size_of(group: _Group) -> int:
            squares = int(self._with_hessians + self._corrects)
            return squares * group.matrices[0].k ** 2 * FLOAT_BYTES

        def gather_all() -> Iterator[tuple[_Group, Moments]]:
            peaks, unreached = [torch.zeros(1, device=self._sharded.device)], []
            for groups in passes(stage, size_of, _MOST_SUMS_BYTES):
                for group, sums in self._gather(groups):
                    if sums.count == 0:
                        unreached.append(group)
                        continue
                    peaks.append(sums.largest)
                    yield group, sums
            for group in unreached:  # Experts, which take the scale of their siblings.
                sums = self._new_sums(group)
                sums.largest += torch.cat(peaks).max()
                yield group, sums

        rounds: deque[_Round] = deque()
        # Each stream keeps memory of its own, which only the many small layers of experts repay.
        has_many = len(stage) > _MOST_ROUNDS
        for fitted in (self._workers.map if has_many else starmap)(self._fit, gather_all()):
            self._start(fitted)
            rounds.append(fitted)
            while len(rounds) >= _MOST_ROUNDS or sum(r.size() for r in rounds) > _MOST_ROUNDS_BYTES:
                self._finish(rounds.popleft(), edited)
        while rounds:
            self._finish(rounds.popleft(), edited)

    def _new_sums(self, group: _Group) -> Moments:
        width, device = group.matrices[0].k, self._sharded.device
        # Experts that are modules of their own do not tell which tokens they have.
        if self._corrects and all(feed.kind == feed.parameter for feed in group.feeds):
            return Correction(width, device)
        return Moments(width, device, with_hessian=self._with_hessians)

    def _gather(self, groups: list[_Group]) -> Iterator[tuple[_Group, Moments]]:
        sums = [self._new_sums(group) for group in groups]
        compares = isinstance(sums[0], Correction)
        for original_run, our_run in self._pairs:
            original = self._watch(original_run, self._original, groups) if compares else _Seen()
            ours = self._watch(our_run, self._quantized, groups)
            for group, own in zip(groups, sums, strict=True):
                for feed in group.feeds:
                    for number, rows in enumerate(ours.rows[feed]):
                        if not isinstance(own, Correction):
                            own.add(as_rows(rows.x))
                            continue
                        x, z = _paired(original.rows[feed][number], rows)
                        if group.residual is None:
                            own.add_pair(x, z)
                        else:
                            wanted = self._stream(group, original.terms[group.residual], x)
                            got = self._stream(group, ours.terms[group.residual], z)
                            own.add_streams(wanted, got, z)
        for group in groups:
            yield group, sums.pop(0)

    def _stream(self, group: _Group, terms: list[Any], rows: Any) -> Any:
        """After the group's one layer, which is not rounded yet."""
        layer = self._sites[group.feeds[0]].module
        return sum(map(as_rows, terms), layer(rows.to(layer.weight.dtype)))

    def _watch(self, run: Run, weights: Weights, groups: list[_Group]) -> _Seen:
        """Runs the block only as far as these groups."""
        seen = _Seen()
        feeds = {feed for group in groups for feed in group.feeds}
        is_regular = all(feed.kind == feed.parameter for feed in feeds)
        left = sum(self._trace.calls[feed] for feed in feeds)

        def see(feed: Feed, rows: Rows) -> None:
            nonlocal left
            seen.rows[feed].append(rows)
            left -= 1
            if is_regular and left == 0:
                raise _Enough

        def see_term(residual: Residual, _: Any, args: Any, output: Any = None) -> None:
            seen.terms[residual].append((args[0] if output is None else output).clone())

        self._sharded.use(weights)
        with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
            for residual in {group.residual for group in groups if group.residual}:
                hook = partial(see_term, residual)
                hooks.enter_context(residual.module.register_forward_pre_hook(hook))
                if residual.beside is not None:
                    hooks.enter_context(residual.beside.register_forward_hook(hook))
            hooks.enter_context(watching(self._sites, feeds, see))
            run.next.copy().run()
        return seen

    def _fit(self, group: _Group, sums: Moments) -> _Round:
        """It must not use the channel. The block's tensors are expanded already."""
        device, matrices = self._sharded.device, group.matrices
        sums.check(matrices[0].layer)
        largest, typical = torch.cat([sums.largest, sums.typical]).tolist()
        stored = (m.within(self._sharded.stored(m.tensor)) for m in matrices)
        sources = [one.to(device, non_blocking=True).float() for one in stored]
        targets = sums.targets(sources) if isinstance(sums, Correction) else sources
        magnitudes = {"input_absmax": largest, "input_typical": typical}
        return _Round(group, sources, targets, sums, magnitudes)

    def _start(self, fitted: _Round) -> None:
        group, targets = fitted.group, fitted.targets
        gradients = self._gather_gradients(group) if isinstance(fitted.sums, Correction) else None

        has_sent = False

        def send(some: list[Any]) -> None:
            nonlocal has_sent
            self._send(fitted, some, with_hessian=self._with_hessians and not has_sent)
            has_sent = True

        def try_rounding(some: list[Any]) -> list[Any]:
            send(some)
            self._channel.send({"ask": "fetch"})
            pairs = zip(group.matrices, some, strict=True)
            return [self._receive_rows(matrix, len(rows)) for matrix, rows in pairs]

        if gradients is None:
            send(targets)
        else:
            send(_row_feedback.feed_back(targets, gradients, try_rounding))

    def _gather_gradients(self, group: _Group) -> Any:
        """None unless the rows of its layers are to make up for each other."""
        feeds = [feed for task in group.tasks for feed in self._feeds[task]]
        if len(set(feeds)) < len(feeds) or not all(
            matrix.bits == 4
            and self._trace.calls[feed] == 1
            and _row_feedback.has_own_rows(self._sharded, feed)
            for matrix, feed in zip(group.matrices, feeds, strict=True)
        ):
            return None
        layers = [self._sites[feed].module for feed in feeds]
        if len(layers) == 1 and (sketch := self._sketches.get(layers[0])):
            return sketch.expand(self._sharded.device)
        if not _row_feedback.all_feed_attention(self._sharded, feeds):
            return None
        self._sharded.use(self._original)
        return _row_feedback.gather(
            (original.next for original, _ in self._pairs),
            layers,
            [self._sites[feed].module for feed in self._trace.calls if feed.expert is None],
            sum(matrix.n for matrix in group.matrices),
        )

    def _send(self, fitted: _Round, targets: list[Any], *, with_hessian: bool) -> None:
        group = fitted.group
        pairs = zip(group.matrices, targets, strict=True)
        tensors = [target.to(getattr(torch, matrix.dtype)) for matrix, target in pairs]
        if with_hessian:
            tensors.insert(0, fitted.sums.ridged())
        layout = {"rows": [len(target) for target in targets], "hessian": with_hessian}
        self._channel.send(
            {"ask": "round", "tasks": group.tasks, **layout, **fitted.magnitudes}, tensors
        )

    def _finish(self, started: _Round, edited: dict[str, Any]) -> None:
        self._channel.send({"ask": "fetch"})
        triples = zip(
            started.sources, started.targets, self._receive(started.group, edited), strict=True
        )
        sums = [torch.stack(_error_sums(*three, started.sums.hessian)) for three in triples]
        errors = [_errors(*row) for row in torch.stack(sums).tolist()]  # A GPU is waited for once.
        self._channel.send({"ask": "keep", "errors": errors})

    def _receive_rows(self, matrix: Matrix, count: int) -> Any:
        dtype = getattr(torch, matrix.dtype)
        return self._channel.receive_tensor((count, matrix.k), dtype, self._sharded.device)

    def _receive(self, group: _Group, edited: dict[str, Any]) -> list[Any]:
        """Returns the rounded matrices, and puts them in copies of their tensors."""
        received, device = [], self._sharded.device
        for matrix in group.matrices:
            received.append(self._receive_rows(matrix, matrix.n))
            if matrix.tensor not in edited:
                stored = self._sharded.stored(matrix.tensor)
                edited[matrix.tensor] = torch.empty_like(stored, device=device)
                if stored.numel() > matrix.n * matrix.k:
                    edited[matrix.tensor].copy_(stored)
            matrix.within(edited[matrix.tensor]).copy_(received[-1])
        return received
