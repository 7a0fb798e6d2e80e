"""Runs a model over many batches one block at a time.

Each batch has a thread in which the model's own forward runs, so whatever that passes from block to
block is right for every architecture. The thread pauses at each block. The caller runs the block as
often as it likes, and then lets the thread go on with an output. Only one thread runs at a time.
"""

import copy
import inspect
import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from quantd._models import CommandError, first_line
from quantd._shards import ShardedModel, Weights

BATCH_TOKENS = 4096
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "linear"}


def _own(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.clone()
    if isinstance(value, transformers.Cache):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict) else value


@dataclass(frozen=True)
class Call:
    """A block, with what the model is about to pass to it."""

    block: str
    module: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Any:
        return self.module(*self.args, **self.keywords)

    def copy(self) -> "Call":
        """For a run that does not count, since a block may change its arguments."""
        keywords = {name: _own(value) for name, value in self.keywords.items()}
        return Call(self.block, self.module, tuple(map(_own, self.args)), keywords)


class _Abandoned(BaseException):
    """Unwinds a forward whose result is not needed."""


class _ProductsInOneThread(TorchFunctionMode):  # type: ignore[misc]
    """cuBLAS takes up to 100 MB of a GPU for each thread that multiplies matrices, as models do
    outside their blocks to encode positions."""

    _thread = ThreadPoolExecutor(max_workers=1)

    @classmethod
    def prepare(cls, device: Any) -> None:
        """PyTorch warns if a product is the first thing that a thread does on a GPU."""
        cls._thread.submit(torch.zeros, 1, device=device).result()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        is_product = getattr(func, "__name__", "") in _PRODUCTS
        return self._thread.submit(call).result() if is_product else call()


class Run(threading.Thread):
    """One batch on its way through the model. `call` is None once it has a `result`."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.call: Call | None = None
        self.result: Any = None
        self._forward = forward
        self._shares_input = False
        self._outputs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stops: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self.start()
        self._wait()

    def run(self) -> None:
        try:
            with torch.no_grad(), _ProductsInOneThread():
                self.result = self._forward()
            self._stops.put(None)
        except BaseException as error:
            self._stops.put(error)

    def pause(self, call: Call) -> Any:
        """In its own thread. Returns the block's output."""
        self.call = call
        self._stops.put(None)
        output = self._outputs.get()
        self.call = None
        if output is _Abandoned:
            raise _Abandoned
        return output

    @property
    def next(self) -> Call:
        assert self.call is not None
        return self.call

    def resume(self, output: Any) -> None:
        self._outputs.put(output)
        self._wait()

    def advance(self) -> None:
        """To the next block, by the weights that are in use."""
        call = self.next
        if self._shares_input:  # A block may change its arguments.
            call = replace(call, args=(call.args[0].clone(), *call.args[1:]))
            self._shares_input = False
        self.resume(call.run())

    def share_input(self, twin: "Run") -> None:
        """Models hold on to the input of their first block, and two of one batch need only one."""
        if self.call and self.call.args and torch.is_tensor(self.call.args[0]):
            self.call.args[0].data = twin.next.args[0].data
            self._shares_input = twin._shares_input = True

    def close(self) -> None:
        self._outputs.put(_Abandoned)
        self.join()
        self.result = None

    def _wait(self) -> None:
        if error := self._stops.get():
            raise error


def _listed(name: str, module: Any) -> Iterator[str]:
    """The outermost modules that are items of a list."""
    for own, child in module.named_children():
        inner = f"{name}.{own}".lstrip(".")
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield inner
        else:
            yield from _listed(inner, child)


def batches_of(windows: list[list[int]], tokens: int = BATCH_TOKENS) -> list[list[list[int]]]:
    size = max(tokens // len(windows[0]), 1)
    return [windows[first : first + size] for first in range(0, len(windows), size)]


class Walk:
    """The blocks of a model are the items of its lists, its head, and any other of `layers`.

    The rest of it, such as its embedding, is loaded while the walk is entered.
    """

    def __init__(self, sharded: ShardedModel, layers: Iterable[str]) -> None:
        self._sharded, self._model = sharded, sharded.model
        self._runs: list[Run] = []
        self.missing: list[str] = []  # Parameters outside the blocks. The model may not need them.
        head = self._model.get_output_embeddings()
        self.head = next((name for name, one in self._model.named_modules() if one is head), None)
        self.names = {*_listed("", self._model), *filter(None, [self.head])}
        layers = list(layers)
        self.names |= {layer for layer in layers if self.block_of(layer) is None}
        self._ahead = {self.block_of(layer) for layer in layers}

    def block_of(self, name: str) -> str | None:
        """For a module or a parameter."""
        starts = itertools.accumulate(name.split("."), lambda start, part: f"{start}.{part}")
        return next((start for start in starts if start in self.names), None)

    def __enter__(self) -> "Walk":
        _ProductsInOneThread.prepare(self._sharded.device)
        rest = [name for name in self._sharded.names_in("") if self.block_of(name) is None]
        self._sharded.use(weights := self._sharded.read(rest))
        self.missing = [name for name in rest if name not in weights]
        for block in self.names:
            self._intercept(block, self._model.get_submodule(block))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for run in self._runs:
            run.close()
        if isinstance(error, Exception) and not isinstance(error, CommandError | OSError):
            remedy = "; lower --samples or --length" * isinstance(error, torch.OutOfMemoryError)
            folder = self._sharded.folder
            raise CommandError(f"cannot run {folder}: {first_line(error)}{remedy}") from error

    @staticmethod
    def _intercept(block: str, module: Any) -> None:
        forward = module.forward

        def pause_or_run(*args: Any, **keywords: Any) -> Any:
            if isinstance(run := threading.current_thread(), Run):
                return run.pause(Call(block, module, args, keywords))
            return forward(*args, **keywords)

        module.forward = pause_or_run

    def forward(self, batch: list[list[int]]) -> Any:
        inputs = {"input_ids": torch.tensor(batch, device=self._sharded.device)}
        takes = inspect.signature(self._model.forward).parameters
        flags = {"use_cache": False} if "use_cache" in takes or "kwargs" in takes else {}
        return self._model(**inputs, **flags)

    def start(self, batch: list[list[int]]) -> Run:
        self._runs.append(Run(lambda: self.forward(batch)))
        return self._runs[-1]

    def start_pair(self, batch: list[list[int]]) -> tuple[Run, Run]:
        first, second = self.start(batch), self.start(batch)
        second.share_input(first)
        return first, second

    def blocks(self) -> Iterator[tuple[str, Weights]]:
        """Each block at which the runs pause, up to the head, with its weights in use.

        The caller takes every run past it, or to its end.
        """
        start, count = time.monotonic(), len(self._ahead)
        while (call := self._runs[0].call) is not None:
            if any(run.call is None or run.call.block != call.block for run in self._runs):
                raise CommandError("the model's blocks depend on its input; leave calibration out")
            block, names = call.block, self._sharded.names_in(call.block)
            del call  # It holds activations.
            weights = self._sharded.read(names)
            if missing := [name for name in names if name not in weights]:
                if block == self.head:
                    return
                raise CommandError(f"{self._sharded.folder} lacks {missing[0]}; download it again")
            self._sharded.use(weights)
            yield block, weights
            self._sharded.drop(names)
            weights.clear()
            if block in self._ahead:
                self._ahead.remove(block)
                done = count - len(self._ahead)
                left = (time.monotonic() - start) / done * len(self._ahead)
                say(f"block {done} of {count}, {block}; {left:.0f} s left")
            if block == self.head:
                return


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
