"""Finds where in a transformers model the daemon's weights belong, and puts them there."""

import collections
from typing import Any

import grpc
import torch
from torch import nn

from quantd._architectures import Architecture, expand, pattern_of
from quantd._client import Client
from quantd._errors import Error, invalid
from quantd._torch_experts import Expert, ExpertStack
from quantd._torch_linear import QuantizedLinear
from quantd._torch_moe import FloatStack, QuantizedExperts, stack_names
from quantd._torch_ops import Handle

# These compute what nn.Linear does.
_LINEAR_CLASSES = ("Linear", "Conv1D", "FalconLinear")
_DOWN_PARTS = ("down_proj", "w2", "output_linear")
# The part "w13" has gates in its even rows, and up projections in its odd rows.
_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)
_ROWS_OF_W13 = {"gate_up_proj": (_EVEN, _ODD), "gate_proj": (_EVEN,), "up_proj": (_ODD,)}

# One of the weights of `quantctl put --json`, with its Weight under "weight".
Entry = dict[str, Any]
# A model's modules with their names, by the names that the entries have for them.
Modules = collections.defaultdict[str, list[tuple[str, Any]]]


class Places:
    """Where in a model the daemon's weights belong.

    Attributes:
        layers: The entry for each linear layer.
        stacks: For each stack of experts, by module and attribute, the entries of each expert.
        joined: For each module of experts that came as two weights, their entries by attribute.
        others: The entries that fit nowhere.
    """

    def __init__(self, model: nn.Module, entries: list[Entry]) -> None:
        self._architecture = Architecture.of(model.config)
        self.layers: dict[str, Entry] = {}
        self.stacks: dict[tuple[str, str], dict[int, list[Entry]]] = {}
        self.joined: dict[str, dict[str, Entry]] = {}
        self.others: list[Entry] = []
        modules: Modules = collections.defaultdict(list)
        for name, module in model.named_modules():
            modules[self._architecture.unwrapped(name)].append((name, module))

        # Up comes before down.
        for entry in sorted(entries, key=lambda entry: entry.get("part", ""), reverse=True):
            if "experts" in entry:
                self._join(modules[entry["module"]], entry)
        for entry in sorted(entries, key=lambda entry: entry.get("part", "")):
            if "experts" in entry:
                continue
            is_expert = "expert" in entry
            own = ".".join(str(entry[key]) for key in ("module", "expert", "part") if key in entry)
            if len(found := modules[own]) == 1 and self._fits(found[0][1], entry):
                self.layers[found[0][0]] = entry
            elif is_expert and len(found := _holders(modules, entry)) == 1 and not modules[own]:
                self._add_to_stacks(model, found[0][0], entry)
            else:
                self.others.append(entry)
        for (name, attribute), experts in self.stacks.items():
            shape = getattr(module := model.get_submodule(name), attribute).shape
            takes_half = len(_rows_of(module, attribute, next(iter(experts.values()))[0])) == 1
            sizes = {sum(map(_size_of, parts)) // (1 + takes_half) for parts in experts.values()}
            if sorted(experts) != list(range(shape[0])) or sizes != {shape[1] * shape[2]}:
                raise invalid(
                    f"only a part of {name}.{attribute} is quantized; quantize all or none"
                )
        self._add_tied(model)

    def is_transposed(self, entry: Entry) -> bool:
        return self._architecture.role(entry["layer"]) == "transposed"

    def hollow(self, model: nn.Module) -> None:
        """Leaves the weights as tensors without memory that are no parameters."""
        places = [*((name, "weight") for name in self.layers), *self.stacks]
        for name, both in self.joined.items():
            for own, entry in both.items():
                places += [(name, own), (name, f"{own}_bias")][: 1 + entry["weight"].has_bias]
        for name, attribute in places:
            module = model.get_submodule(name)
            old = module._parameters.pop(attribute)
            vars(module)[attribute] = torch.empty_like(old, device="meta", requires_grad=False)
        gone = {f"{name}.{attribute}" for name, attribute in places}
        for target, source in list(getattr(model, "all_tied_weights_keys", {}).items()):
            if {target, source} <= gone:
                del model.all_tied_weights_keys[target]  # type: ignore[operator, union-attr, unused-ignore]

    def fill(
        self, model: nn.Module, client: Client, example: torch.Tensor, attach: bool | None
    ) -> None:
        def handle_of(entry: Entry) -> Handle:
            return Handle(client, entry["weight"], {}, owns_weight=False)

        def part_of(entry: Entry) -> QuantizedLinear:
            weight, layer = entry["weight"], nn.Linear(1, 1, bias=False, device="meta")
            if weight.has_bias:  # The module adds it, from a stack of its own.
                layer.bias = nn.Parameter(example.new_zeros(weight.shape[0]), requires_grad=False)
            QuantizedLinear._take_over(layer, handle_of(entry), example, attach)
            return layer  # type: ignore[no-any-return, return-value, unused-ignore]

        for name, entry in self.layers.items():
            QuantizedLinear._take_over(model.get_submodule(name), handle_of(entry), example, attach)
        for (name, attribute), experts in self.stacks.items():
            rows = _rows_of(model.get_submodule(name), attribute, experts[0][0])
            members = [Expert([part_of(e) for e in experts[i]], rows) for i in range(len(experts))]
            module = vars(model.get_submodule(name))
            module[attribute] = ExpertStack(members, module[attribute])
        for name, both in self.joined.items():
            handles = {own: handle_of(entry) for own, entry in both.items()}
            QuantizedExperts._take_over(model.get_submodule(name), handles, example, attach)

    def _add_to_stacks(self, model: nn.Module, name: str, entry: Entry) -> None:
        expert = entry["expert"]
        for attribute in _stacks_of(module := model.get_submodule(name), entry):
            if ".text_moe." in name and expert >= (count := len(getattr(module, attribute))):
                # Ernie-4.5-VL numbers its experts for images after those for text.
                name, expert = name.replace(".text_moe.", ".vision_moe."), expert - count
            self.stacks.setdefault((name, attribute), {}).setdefault(expert, []).append(entry)

    def _add_tied(self, model: nn.Module) -> None:
        """A checkpoint has one copy of a layer that several modules share."""
        for pair in getattr(model, "all_tied_weights_keys", {}).items():
            for known, other in (pair, pair[::-1]):
                (name, _, attribute), twin = known.rpartition("."), other.rpartition(".")[0]
                if type(model.get_submodule(name)) is not type(model.get_submodule(twin)):
                    continue
                if attribute == "weight" and name in self.layers:
                    self.layers.setdefault(twin, self.layers[name])
                if name in self.joined:
                    self.joined.setdefault(twin, self.joined[name])
                if (name, attribute) in self.stacks:
                    self.stacks.setdefault((twin, attribute), self.stacks[name, attribute])

    def _join(self, modules: list[tuple[str, Any]], entry: Entry) -> None:
        weight = entry["weight"]
        if len(modules) == 1 and (names := stack_names(module := modules[0][1])):
            own = names[entry["part"] == "down_proj"]
            stack = FloatStack(module, own)
            if (stack.shape, module.has_bias) == (weight.shape, weight.has_bias):
                self.joined.setdefault(modules[0][0], {})[own] = entry
                return
        raise Error(
            grpc.StatusCode.UNIMPLEMENTED,
            f"the model has no stack for {entry['layer']}, of shape {list(weight.shape)} and "
            f"with{'' if weight.has_bias else 'out'} a bias; dequantize it",
        )

    def _fits(self, module: nn.Module, entry: Entry) -> bool:
        rows = self._architecture.rows
        changed = {name for row in rows for name in expand(row.get("reshaped", []))}
        bases = (row.get("base", "") for row in rows)
        return (
            type(module).__name__ in _LINEAR_CLASSES
            and module.weight.numel() == _size_of(entry)
            and pattern_of(entry["layer"], *bases) not in changed
        )


def can_join_experts(model: nn.Module) -> bool:
    """Whether it has modules of experts, and `QuantizedExperts` can stand in for them all."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") or (name.endswith("_experts") and _stacks_in(module))
    }
    are_split = any(".vision_moe." in name for name in modules)
    return bool(modules) and not are_split and all(map(stack_names, modules.values()))


def _stacks_in(module: nn.Module) -> list[str]:
    return [name for name, each in module.named_parameters(recurse=False) if each.ndim == 3]


def _size_of(entry: Entry) -> int:
    n, k = entry["weight"].shape
    return int(n * k)


def _rows_of(module: nn.Module, attribute: str, entry: Entry) -> tuple[slice, ...]:
    """The rows that a stack takes of this part, in order; empty if it takes the part as it is."""
    keeps_order = entry["part"] != "w13" or not getattr(module, "is_concatenated", True)
    return () if keeps_order else _ROWS_OF_W13[attribute]


def _holders(modules: Modules, entry: Entry) -> list[tuple[str, Any]]:
    """The modules with an expert's stacks. JetMoE has a child for each, and may skip `experts`."""
    child = "output_linear" if entry["part"] in _DOWN_PARTS else "input_linear"
    own = entry["module"]
    return modules[f"{own}.{child}"] or modules[own] or modules[own.removesuffix("experts") + child]


def _stacks_of(module: nn.Module, entry: Entry) -> list[str]:
    """The parameters of a module of experts that hold this part."""
    names = _stacks_in(module)
    if entry["part"] in names:
        return [entry["part"]]
    if entry["part"] == "w13":
        return [name for name in names if name in _ROWS_OF_W13]
    if names == ["weight"]:
        return names
    names = [n for n in names if (n in _DOWN_PARTS) == (entry["part"] in _DOWN_PARTS)]
    if len(names) != 1:
        message = f"{type(module).__name__} has no stack for {entry['layer']}; dequantize it"
        raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
    return names
