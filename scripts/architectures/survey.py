"""What the layers of a transformers model are, and what transformers does as it loads them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from quantd._architectures import pattern_of, text_config

_HEAD = r"(^|\.)(\w*lm_heads?|cls|pooler|classifier|score|head|output_projection|proj_out)(\.|$)"
_ROUTER = r"(^|\.)(\w*router|gate|shared_expert_gate)(\.|$)"
_TOWER = r"vis|image|img|video|audio|speech|sound|vq|protein|codec|acoustic|semantic"
# Subclasses of Linear that compute what it does.
_PLAIN_CLASSES = {"FalconLinear"}

# The layers into which each kind of stack is cut. Interleaved rows stay together.
_PARTS = {
    "gate_up_proj input_linear fc1": ["gate_proj", "up_proj"],
    "down_proj output_linear fc2 w2_weight": ["down_proj"],
    "gate_proj": ["gate_proj"],
    "up_proj": ["up_proj"],
    "w13_weight": ["w13"],
}


class Survey:
    """Gathers a row of the table from one or more models without numbers."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.lists: dict[str, set[str]] = defaultdict(set)
        self.names: dict[str, set[str]] = defaultdict(set)  # Of modules, for each name on disk.
        self.stacks: dict[str, dict[str, Any]] = {}
        self.cuts: dict[str, list[str]] = {}  # The modules that share the rows of a layer.
        self.experts = ""
        self.converts_floats = False
        self.cut_endings: set[str] = set()

    def add(self, model: Any) -> None:
        towers = sorted(_towers(model))
        places = list(_places(model))
        initialized, overwritten = _initialized(model), _overwritten(model)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.cut_endings.update(_cut_endings(model))
        for stored, shape, name, converter in places:
            sources = converter.source_patterns if converter else []
            is_converted = any(map(_is_layers_weight, sources))
            layer, module_name = self._pattern(stored), self._pattern(name)
            module = model.get_submodule(name.rpartition(".")[0])
            if tower := next((t for t in towers if name.startswith(t + ".")), None):
                self._add_tower(self._pattern(tower), layer, module_name)
            elif model.get_parameter(name).ndim == 3:
                self._add_experts(model, name, stored, shape)
            elif len(shape) == 2 and stored.endswith(".weight"):
                role = _role(model, name.rpartition(".")[0], module)
                is_converted &= role != "linear"
                self.lists[role].add(layer)
                self.names[layer].add(module_name)
                if role == "linear" and converter and _cuts_rows(converter):
                    first, *_ = targets = converter.target_patterns
                    self.cuts[layer] = [self._pattern(name.replace(first, t)) for t in targets]
                traits = {
                    "tied": name in tied,
                    "initialized": _shape_of(name) in initialized,
                    "overwritten": _shape_of(name) in overwritten,
                    "joined": len(sources) > 1,
                    "reshaped": len(sources) == 1 and layer not in self.cuts,
                }
                for trait in (trait for trait, holds in traits.items() if holds):
                    if role in ("linear", "head"):
                        self.lists[trait].add(layer)
            self.converts_floats |= is_converted and len(converter.target_patterns) == 1

    def _pattern(self, tensor: str) -> str:
        return pattern_of(tensor.removesuffix(".weight"), self.base)

    def _add_tower(self, root: str, layer: str, module_name: str) -> None:
        self.lists["tower"].add(root)
        if not f"{layer}.".startswith(root + "."):
            root = layer.partition(".")[0]
            self.lists["tower"].add(root)
        if layer != module_name:
            self.lists["reshaped"].add(root)

    def _add_experts(self, model: Any, name: str, stored: str, shape: Any) -> None:
        layer, parent = self._pattern(stored), name.rpartition(".")[0]
        module = model.get_submodule(parent)
        if not re.search("Experts|Expert$", type(module).__name__):
            return
        if len(shape) == 2:
            self.experts = "merged"
            self.lists["linear"].add(layer)
            self.names[layer.rpartition(".*.")[0]].add(self._pattern(parent))
            return
        is_patched = type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION
        self.experts = self.experts or ("sequential" if is_patched else "stacked")
        is_turned = shape[1:] != model.get_parameter(name).shape[1:] and shape[1] != shape[2]
        is_turned &= sorted(shape) == sorted(model.get_parameter(name).shape)
        own = layer.rpartition(".")[2].removeprefix("shared_")
        self.stacks[pattern_of(stored, self.base)] = {
            "parts": next(parts for names, parts in _PARTS.items() if own in names.split()),
            "transposed": getattr(module, "is_transposed", is_patched) != is_turned,
        }


def _cuts_rows(converter: Any) -> bool:
    kinds = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return kinds in ([("Chunk", 0)], [("Split", 0)])


def _is_layers_weight(pattern: str) -> bool:
    return pattern.endswith(".weight") and "experts.*" not in pattern


def _cut_endings(model: Any) -> Iterator[str]:
    """How the name of the first piece ends, for each rule that cuts a `weight`. The model need not
    have that tensor."""
    for entry in get_model_conversion_mapping(model):
        sources, targets = entry.source_patterns, entry.target_patterns
        cuts = isinstance(entry, WeightConverter) and len(sources) == 1 < len(targets)
        if cuts and _is_layers_weight(sources[0]):
            yield targets[0].removesuffix(".weight")


def _shape_of(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _places(model: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """For one matrix of each kind: its name and shape on disk, its parameter, and if transformers
    cuts, joins or reorders it on the way there, the converter that does."""
    firsts: dict[str, tuple[str, Any]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.ndim >= 2:
            firsts.setdefault(re.sub(r"\.\d+\.", ".", name, count=1), (name, parameter.data))
    state, known = dict(firsts.values()), model.state_dict()
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    for stored, tensor in revert_weight_conversion(model, state).items():
        name, source = rename_source_key(
            stored, renamings, converters, model.base_model_prefix, known
        )
        if name in known or stored in known:
            converter = next((c for c in converters if source in c.source_patterns), None)
            yield stored, tensor.shape, name if name in known else stored, converter


def _towers(model: Any) -> Iterator[str]:
    """The modules that bring other senses to a language model."""
    text = text_config(model.config)
    is_composite = type(text) is not type(model.config)
    parts = [(n, m) for n, m in model.named_modules() if n and hasattr(m, "config")]
    language = [n for n, m in parts if is_composite and type(m.config) is type(text)]
    speaks = model.main_input_name == "input_ids" and hasattr(text, "vocab_size")

    def siblings(prefix: str, module: Any) -> Iterator[str]:
        for own, child in module.named_children():
            name = prefix + own
            if any(inner.startswith(name + ".") for inner in language) and name not in language:
                yield from siblings(name + ".", child)
            elif (
                name not in language and not re.search(_HEAD + "|^(en|de)coder$|embed_tokens", own)
            ) or (own == "encoder" and not model.config.is_encoder_decoder):
                yield name

    if language:
        yield from siblings("", model)
    for name, _ in model.named_modules():
        if speaks and name.count(".") < 3 and re.search(rf"(^|\.)({_TOWER})[^.]*$", name):
            yield name


def _role(model: Any, name: str, module: Any) -> str:
    kind = type(module)
    in_block = re.search(r"\.\d+\.", f".{name}.")
    if isinstance(module, torch.nn.Embedding) or "Embedding" in kind.__name__:
        return "embedding"
    if module is model.get_output_embeddings() or re.search(r"lm_heads?\.", name):
        return "head"
    if not in_block and (re.search(_HEAD, name) or module not in set(model.base_model.modules())):
        return "head"
    siblings = dict(model.get_submodule(name.rpartition(".")[0]).named_children())
    if re.search("Router|Gating", kind.__name__) or "router" in name:
        return "router"
    if re.search(_ROUTER, name) and "experts" in siblings:
        return "router"
    if kind is transformers.pytorch_utils.Conv1D:
        return "transposed"
    computes_alike = kind.forward is torch.nn.Linear.forward or kind.__name__ in _PLAIN_CLASSES
    return "linear" if isinstance(module, torch.nn.Linear) and computes_alike else "other"


def _initialize(model: Any) -> None:
    for module in model.modules():
        module._is_hf_initialized = False
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def _linear_layers(model: Any) -> dict[str, Any]:
    return {f"{n}.weight": m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


def _initialized(model: Any) -> set[str]:
    """After loading, transformers initializes the model. That fails if these are packed."""
    layers = _linear_layers(model)
    found: set[str] = set()
    weights = {name: layer._parameters.pop("weight", None) for name, layer in layers.items()}
    while True:
        try:
            _initialize(model)
            break
        except AttributeError as error:
            kinds = {_shape_of(name) for name, layer in layers.items() if layer is error.obj}
            if kinds <= found:
                raise
            found |= kinds
            for name in (name for name in layers if _shape_of(name) in kinds):
                layers[name].weight = weights[name]
    for name, layer in layers.items():
        with contextlib.suppress(KeyError):
            layer.register_parameter("weight", weights[name])
    return found


def _overwritten(model: Any) -> set[str]:
    """The weights that it then changes, although they were loaded."""
    layers = _linear_layers(model)
    versions = {name: layer.weight._version for name, layer in layers.items()}
    _initialize(model)
    return {_shape_of(n) for n, layer in layers.items() if layer.weight._version != versions[n]}
