"""A transformers model whose parameters stay in its shards until they are asked for."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import accelerate
import safetensors
import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quantd._models import CommandError, first_line, load_tokenizer, model_class

Weights = dict[str, Any]
"""The values of some parameters, by their names in the model."""
Floats = Mapping[str, Callable[[], Any] | None]
"""The tensors of a model in floats, each with what makes it unless it is stored so."""


def choose_device(name: str | None) -> Any:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:  # Each backend fails in its own way.
        raise CommandError(f"--device is {name!r}: {first_line(error)}; use cpu or cuda") from None


def _shards_in(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    files = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values()
    return [folder / name for name in sorted(set(files))]


@dataclass
class _Recipe:
    """How transformers makes a parameter, and those that come with it, from stored tensors."""

    converter: Any  # None if it only renames one.
    sources: dict[str, str] = field(default_factory=dict)  # The pattern that each tensor matches.


class ShardedModel:
    """Runs no code from the folder, and reads no pickle.

    A parameter that is not loaded has its shape, type and device, but is one NaN.
    """

    def __init__(self, folder: str, device: Any, floats: Floats | None = None) -> None:
        """A folder that is quantized needs `floats`."""
        self.folder, self.device, self._floats = folder, device, floats
        self._expanded: dict[str, Any] = {}
        self._open: dict[Path, Any] = {}
        self._recipes: dict[str, _Recipe] = {}
        self.parameter_of: dict[str, str] = {}
        """For each stored tensor that the model has a place for. If it is cut, the first piece."""
        try:
            self.model = self._skeleton()
            self.tokenizer = load_tokenizer(folder)
            self._files: dict[str, Path] = {}
            for path in _shards_in(Path(folder)):
                with safetensors.safe_open(path, "pt") as shard:
                    self._files |= dict.fromkeys(shard.keys(), path)
            if floats:  # Without those in files that transformers does not read.
                self._floats = {k: make for k, make in floats.items() if make or k in self._files}
            self._find_recipes()
            self._hollow_out()
        except CommandError:
            raise
        except Exception as error:  # A model's own code may raise anything.
            raise CommandError(f"cannot load {folder}: {first_line(error)}") from None

    def _skeleton(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if self._floats is None and getattr(config, "quantization_config", None):
            raise CommandError(f"{self.folder} is quantized already; give the original")
        if config.is_encoder_decoder:
            raise CommandError(f"{self.folder} is an encoder-decoder; give a model with one stack")
        if hasattr(config, "rescale_every"):  # RWKV would change weights that are not loaded.
            config.rescale_every = 0
        # Most CPUs emulate 16-bit products slowly.
        dtype = torch.float32 if self.device.type == "cpu" else config.dtype or torch.bfloat16
        kind = model_class(config)
        with accelerate.init_empty_weights(include_buffers=False):
            build = kind.from_config if kind is transformers.AutoModel else kind._from_config
            return build(config, dtype=dtype).eval()

    def _find_recipes(self) -> None:
        known, base = self.model.state_dict(), self.model.base_model_prefix
        mapping = get_model_conversion_mapping(self.model)
        renamings = [one for one in mapping if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in mapping if isinstance(one, loading.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        for stored in sorted(self._floats or self._files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(stored, renamings, converters, base, known)
            if name not in known and stored in known:
                name, pattern = stored, None
            if name in known:
                self.parameter_of[stored] = name
                recipe = self._recipes.setdefault(name, _Recipe(by_pattern.get(pattern)))
                recipe.sources[stored] = pattern

    def _hollow_out(self) -> None:
        wide = self.model._get_dtype_plan(self.model.dtype)

        def dtype_of(name: str, old: Any) -> Any:
            is_wide = old.is_floating_point() and any(re.search(one, name) for one in wide)
            return torch.float32 if is_wide else old.dtype

        self._parameters: dict[str, Any] = {}
        for name, old in list(self.model.named_parameters(remove_duplicate=False)):
            dtype = dtype_of(name, old)
            filler = torch.nan if dtype.is_floating_point else 0
            hollow = torch.full((), filler, dtype=dtype, device=self.device).expand(old.shape)
            module, _, own = name.rpartition(".")
            self._parameters[name] = torch.nn.Parameter(hollow, requires_grad=False)
            self.model.get_submodule(module)._parameters[own] = self._parameters[name]
        self._hollow = {name: one.data for name, one in self._parameters.items()}
        self.model.to(self.device)  # Its buffers.
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        for name in buffers.keys() & self._recipes.keys():
            value = self._convert(name, self.stored)[name]
            buffers[name].data = value.to(self.device, dtype_of(name, buffers[name]), copy=True)

    def names_in(self, module: str) -> list[str]:
        """Of the parameters of a module."""
        found = self.model.get_submodule(module).named_parameters(module, remove_duplicate=False)
        return [name for name, _ in found]

    def stored(self, tensor: str) -> Any:
        """It must not be changed. Its file or its expansion is kept until the next `drop`."""
        if self._floats and (expand := self._floats[tensor]):
            if tensor not in self._expanded:
                self._expanded[tensor] = expand()
            return self._expanded[tensor]
        if (path := self._files[tensor]) not in self._open:
            self._open[path] = safetensors.safe_open(path, "pt")
        return self._open[path].get_tensor(tensor)

    def is_as_stored(self, parameter: str) -> bool:
        return self._recipes[parameter].converter is None

    def _convert(self, name: str, read: Callable[[str], Any]) -> Weights:
        recipe = self._recipes[name]
        if recipe.converter is None:
            return {name: read(next(iter(recipe.sources)))}
        converter = copy.deepcopy(recipe.converter)
        for stored, pattern in recipe.sources.items():
            converter.add_tensor(name, stored, pattern, read(stored))
        made = converter.convert(name, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def read(self, names: Iterable[str], edited: dict[str, Any] | None = None) -> Weights:
        """Those of the parameters that the checkpoint has. `edited` stand in for stored tensors."""

        def read_one(tensor: str) -> Any:
            found = edited[tensor] if edited and tensor in edited else self.stored(tensor)
            return found.to(self.device)

        ties = self.model.all_tied_weights_keys
        stand_ins = {source: name for name, source in ties.items()} | ties
        weights: Weights = {}
        for name in names:
            if name in self._recipes:
                made = self._convert(name, read_one)
            elif (twin := stand_ins.get(name)) in self._recipes:
                made = {name: self._convert(twin, read_one)[twin]}
            else:
                continue
            for key in made.keys() & self._hollow.keys():
                like = self._hollow[key]
                if made[key].shape != like.shape:
                    raise CommandError(
                        f"{key} of {self.folder} is {list(made[key].shape)}, but config.json makes "
                        f"it {list(like.shape)}; give the config that belongs to the weights"
                    )
                is_in_file = self.device.type == "cpu"
                weights[key] = made[key].to(self.device, like.dtype, copy=is_in_file).contiguous()
        return weights

    def use(self, weights: Weights) -> None:
        for name, value in weights.items():
            self._parameters[name].data = value

    def drop(self, names: Iterable[str]) -> None:
        self.use({name: self._hollow[name] for name in names})
        self._expanded.clear()
        self._open.clear()
