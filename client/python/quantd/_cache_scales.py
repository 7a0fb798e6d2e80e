"""The scales of a key-value cache in e4m3, under the names that compressed-tensors has for them."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from quantd._models import CommandError
from quantd._moments import REMEDY_FOR_OVERFLOW
from quantd._shards import ShardedModel

_E4M3_MAX = 448
_ARGUMENT = "past_key_values"
_PROJECTIONS = ("k_proj", "qkv_proj")


def _refusal(why: str) -> CommandError:
    return CommandError(f"--kv-cache is set, but {why}; leave it out")


def _gets_scales(module: Any) -> bool:
    """Whether transformers would look for them."""
    return (
        "attention" in type(module).__name__.lower()
        and any(hasattr(module, name) for name in (*_PROJECTIONS, "v_proj", "kv_b_proj"))
        and _ARGUMENT in inspect.signature(module.forward).parameters
    )


class _Peaks:
    """Stands in for a module's cache, and so sees the keys with their positions applied."""

    def __init__(self, name: str, projection: str) -> None:
        self.name, self.projection = name, projection
        self.largest: Any = None  # Of the keys, and of the values.
        self._cache: Any = None

    def step_in(self, _: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._cache = keywords.get(_ARGUMENT)
        return args, keywords | {_ARGUMENT: self}

    def update(self, keys: Any, values: Any, *args: Any, **keywords: Any) -> Any:
        peaks = torch.stack([keys.abs().max(), values.abs().max()]).float()
        self.largest = peaks if self.largest is None else torch.maximum(self.largest, peaks)
        cache, self._cache = self._cache, None
        return (keys, values) if cache is None else cache.update(keys, values, *args, **keywords)

    def __getattr__(self, name: str) -> Any:
        raise _refusal(f"{self.name} asks its cache for {name}, and so keeps more than keys there")


class CacheScales:
    def __init__(self, sharded: ShardedModel) -> None:
        tensor_of = {parameter: tensor for tensor, parameter in sharded.parameter_of.items()}
        self._peaks: dict[Any, _Peaks] = {}
        for name, module in sharded.model.named_modules():
            if not _gets_scales(module):
                continue
            for own in _PROJECTIONS:
                if (tensor := tensor_of.get(f"{name}.{own}.weight", "")).endswith(f".{own}.weight"):
                    self._peaks[module] = _Peaks(name, tensor)
            if module not in self._peaks:
                raise _refusal(f"the keys of {name} come from no {' or '.join(_PROJECTIONS)}")
        if not self._peaks:
            raise _refusal(f"{sharded.folder} has no attention whose cache loaders can scale")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module, own in self._peaks.items():
                hooks.enter_context(module.register_forward_pre_hook(own.step_in, with_kwargs=True))
            yield

    def scales(self) -> Iterator[dict[str, Any]]:
        """Each as CacheScale in client/checkpoint/work.h."""
        for own in self._peaks.values():
            if own.largest is None:
                raise _refusal(f"on text {own.name} caches nothing")
            if not own.largest.isfinite().all():
                raise CommandError(f"the cache of {own.name} is not finite; {REMEDY_FOR_OVERFLOW}")
            module = own.projection.rsplit(".", 2)[0]
            for part, largest in zip(("k_scale", "v_scale"), own.largest.tolist(), strict=True):
                value = largest / _E4M3_MAX or 1.0
                yield {"name": f"{module}.{part}", "beside": own.projection, "value": value}
