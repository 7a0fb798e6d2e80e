"""Makes a transformers model of a quantized checkpoint.

`quantctl put` reads the quantized layers into the daemon. transformers loads the rest, into a model
whose quantized layers have no weight to fill.
"""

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
from quantd._client import Client
from quantd._credentials import File
from quantd._errors import Error, bad_value, invalid, warn
from quantd._models import CommandError, first_line, model_class
from quantd._torch_linear import check_arguments, find_siblings
from quantd._torch_places import Entry, Places, can_join_experts
from quantd._values import Weight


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
    entries = _put(path, client, joins_experts=can_join_experts(skeleton))

    floats: dict[str, torch.Tensor] = {}
    for shard in _shards(path):
        floats |= safetensors.torch.load_file(shard)  # Mapped, and not read.
    for name in {name for entry in entries for name in entry["tensors"]}:
        floats.pop(name, None)

    places = Places(skeleton, entries)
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


def _load_hollow(
    kind: Any, config: Any, floats: dict[str, torch.Tensor], dtype: Any, places: Places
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
