"""Makes a transformers model of a quantized checkpoint.

`quantctl put` reads the quantized layers into the daemon. transformers loads the rest, into a model
whose quantized layers have no weight to fill.
"""

import collections
import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import grpc
import torch
from torch import nn

from quantd import _hub, _programs
from quantd._architectures import Architecture, expand, pattern_of
from quantd._client import Client
from quantd._credentials import File
from quantd._errors import Error, bad_value, invalid, warn
from quantd._models import CommandError, first_line, model_class
from quantd._torch_experts import Expert, ExpertStack
from quantd._torch_linear import QuantizedLinear, check_arguments, find_siblings
from quantd._torch_moe import FloatStack, QuantizedExperts, stack_names
from quantd._torch_ops import Handle
from quantd._values import Weight

# These compute what nn.Linear does.
_LINEAR_CLASSES = ("Linear", "Conv1D", "FalconLinear")
_DOWN_PARTS = ("down_proj", "w2", "output_linear")

# One of the weights of `quantctl put --json`, with its Weight under "weight".
Entry = dict[str, Any]


def load(
    folder: File,
    client: Client,
    *,
    device: Any = None,
    dtype: torch.dtype | None = None,
    attach: bool | None = None,
) -> Any:
    """Returns the transformers model of a quantized checkpoint, with `QuantizedLinear` layers
    and `QuantizedExperts`.

    The weights stay in the daemon, under names that start with "load/". A later load of the same
    files, by any process, uses them again.

    Args:
        folder: Or a name on the hub.
        device: By default torch's GPU, or else the CPU.
        dtype: By default the checkpoint's. The type of its scales is the fastest.
        attach: As in `quantize_`.
    """
    check_arguments(client, attach)
    try:
        import safetensors.torch
        import transformers
    except ModuleNotFoundError as error:
        message = f"quantd.torch.load needs {error.name}; pip install 'quantd[calibrate]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    path = _find(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(path)
    except (OSError, ValueError) as error:
        raise invalid(
            f"transformers cannot read the config of {path}: {first_line(error)}"
        ) from None
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("transformers_weights", None)  # How quantctl keeps transformers off a file.
    kind = model_class(config)
    with torch.device("meta"):
        skeleton = kind(config) if issubclass(kind, nn.Module) else kind.from_config(config)
    entries = _put(path, client, joins_experts=_can_join_experts(skeleton))

    floats: dict[str, torch.Tensor] = {}
    for shard in _shards(path):
        floats |= safetensors.torch.load_file(shard)  # Mapped, and not read.
    for name in {name for entry in entries for name in entry["tensors"]}:
        floats.pop(name, None)

    places = _Places(skeleton, entries)
    for entry in places.others:
        weight = torch.from_numpy(client.dequantize(entry["weight"], "float32"))
        floats[f"{entry['layer']}.weight"] = weight.T if places.is_transposed(entry) else weight
    if places.others:
        names = ", ".join(entry["layer"] for entry in places.others[:3])
        warn(f"{len(places.others)} layers, such as {names}, are no linear ones and stay in floats")

    model = _load_hollow(type(skeleton), config, floats, dtype, places)
    if (path / "generation_config.json").exists() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    model.name_or_path = model.config.name_or_path = str(path)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model.to(device).requires_grad_(False)
    places.fill(model, client, torch.empty(0, dtype=model.dtype, device=device), attach)
    find_siblings(model)
    return model


class _Places:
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
        modules = collections.defaultdict(list)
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
            elif is_expert and len(found := modules[entry["module"]]) == 1 and not modules[own]:
                place = found[0][0], _stack_of(found[0][1], entry)
                self.stacks.setdefault(place, {}).setdefault(entry["expert"], []).append(entry)
            else:
                self.others.append(entry)
        for (name, attribute), experts in self.stacks.items():
            shape = getattr(model.get_submodule(name), attribute).shape
            sizes = {sum(_size_of(e) for e in parts) for parts in experts.values()}
            if sorted(experts) != list(range(shape[0])) or sizes != {shape[1] * shape[2]}:
                raise invalid(
                    f"only a part of {name}.{attribute} is quantized; quantize all or none"
                )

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
            members = [Expert([part_of(e) for e in experts[i]]) for i in range(len(experts))]
            module = vars(model.get_submodule(name))
            module[attribute] = ExpertStack(members, module[attribute])
        for name, both in self.joined.items():
            handles = {own: handle_of(entry) for own, entry in both.items()}
            QuantizedExperts._take_over(model.get_submodule(name), handles, example, attach)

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


def _can_join_experts(model: nn.Module) -> bool:
    """Whether it has modules of experts, and `QuantizedExperts` can stand in for them all."""
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    return bool(modules) and all(map(stack_names, modules))


def _size_of(entry: Entry) -> int:
    n, k = entry["weight"].shape
    return int(n * k)


def _stack_of(module: nn.Module, entry: Entry) -> str:
    """The parameter of a module of experts that holds this part."""
    names = [name for name, each in module.named_parameters(recurse=False) if each.ndim == 3]
    if entry["part"] not in names:
        names = [n for n in names if (n in _DOWN_PARTS) == (entry["part"] in _DOWN_PARTS)]
        if len(names) != 1:
            message = f"{type(module).__name__} has no stack for {entry['layer']}; dequantize it"
            raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
        return str(names[0])
    return str(entry["part"])


def _load_hollow(
    kind: Any, config: Any, floats: dict[str, torch.Tensor], dtype: Any, places: _Places
) -> Any:
    def build(self: Any, *arguments: Any, **keywords: Any) -> None:
        kind.__init__(self, *arguments, **keywords)
        places.hollow(self)

    # transformers finds a model's rules by these names.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    hollow = type(kind.__name__, (kind,), {"__init__": build, **names})
    options = {"experts_implementation": "eager"} if places.stacks else {}
    model, report = hollow.from_pretrained(  # type: ignore[attr-defined]
        None,
        config=config,
        state_dict=floats,
        dtype=dtype or "auto",
        output_loading_info=True,
        **(options if hasattr(config, "_experts_implementation") else {}),
    )
    if missing := sorted(report["missing_keys"]):
        raise invalid(
            f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        )
    model.__class__ = kind
    return model


def _find(folder: File) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise bad_value("folder", folder, "a checkpoint's folder, or its name on the hub")
    path = Path(folder)
    if isinstance(folder, str) and len(path.parts) == 2 and not Path(path.parts[0]).exists():
        try:
            path = Path(_hub.fetch(folder))
        except CommandError as error:
            raise Error(grpc.StatusCode.NOT_FOUND, str(error)) from None
    if not (path / "config.json").is_file():
        message = f"folder is {str(folder)!r}, which has no config.json; give a checkpoint's folder"
        raise Error(grpc.StatusCode.NOT_FOUND, message)
    return path.resolve()


def _shards(path: Path) -> list[Path]:
    if (index := path / "model.safetensors.index.json").exists():
        return [
            path / name for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        ]
    return (
        [single]
        if (single := path / "model.safetensors").exists()
        else sorted(path.glob("*.safetensors"))
    )


def _put(path: Path, client: Client, *, joins_experts: bool) -> list[Entry]:
    """Names the weights after what the file system knows of the files, which any write changes."""
    files = sorted(
        p for p in path.iterdir() if p.suffix in (".safetensors", ".json") and p.exists()
    )
    facts = [(str(p), s.st_ino, s.st_size, s.st_ctime_ns) for p in files for s in [p.stat()]]
    prefix = f"load/{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}/"

    connection = client._api._transport.usable_connection()
    command = [_programs.program("quantctl"), f"--server={client.address}"]
    command += ["--tls"] if connection.options.uses_tls else []
    for name in ("tls_ca", "tls_cert", "tls_key", "tls_server_name", "timeout"):
        if value := getattr(connection.options, name):
            command.append(f"--{name.replace('_', '-')}={value}")
    command += ["put", "--json", "--keep-existing", f"--prefix={prefix}", str(path)]
    command += ["--join-experts"] if joins_experts else []
    environment = {k: v for k, v in os.environ.items() if not k.startswith("QUANTD_CLIENT_")}
    environment["QUANTD_CLIENT_TOKEN"] = connection.token.get()
    try:
        done = subprocess.run(command, capture_output=True, env=environment, check=False)
    except OSError as error:
        message = f"cannot run {command[0]} ({error.strerror}); install quantd's Linux wheel"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message) from None
    if done.returncode != 0:
        raise invalid(f"cannot load {path}: {done.stderr.decode(errors='replace').strip()}")

    entries: list[Entry] = json.loads(done.stdout)["weights"]
    weights: dict[str, Weight] = {weight.id: weight for weight in client.list_weights()}
    return [
        entry | {"weight": weights.get(entry["id"]) or client.get(entry["id"])} for entry in entries
    ]
