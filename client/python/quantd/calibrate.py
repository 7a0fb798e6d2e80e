"""Gathers what `quantctl quantize --stats` needs from a transformers model and a text file.

    python -m quantd.calibrate MODEL TEXT OUT

docs/quantizing.md describes the file. This command needs torch and transformers; the rest of the
package does not.
"""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from quantd._models import CommandError, longest_window, model_class, read_windows

if TYPE_CHECKING:
    from quantd._observers import Site

_FLOAT_BYTES = 4


def load_model(source: str, device: str) -> tuple[Any, Any]:
    """Returns a model and its tokenizer. Runs no code from the folder, and reads no pickle."""
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise CommandError(f"{source} is an encoder-decoder; give a model with one stack")
        kind = model_class(config)
        # Most CPUs emulate 16-bit products slowly.
        dtype = torch.float32 if torch.device(device).type == "cpu" else "auto"
        model = kind.from_pretrained(source, dtype=dtype, use_safetensors=True).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise CommandError(f"cannot load {source} on {device}: {error}") from None
    return model.eval(), tokenizer


def _passes(sites: "list[Site]", most_bytes: float) -> "Iterator[list[Site]]":
    """Splits the sites into runs whose Hessians fit in memory together."""
    run: list[Site] = []
    size = 0
    for site in sites:
        own = sum(k * k * _FLOAT_BYTES for k in site.widths.values())
        if run and size + own > most_bytes:
            yield run
            run, size = [], 0
        run.append(site)
        size += own
    yield run


def _header(shapes: dict[str, list[int]], tokens: int) -> bytes:
    """That of a safetensors file. The library would need every tensor in memory at once."""
    metadata = {"format": "quantd-stats", "version": "1", "tokens": str(tokens)}
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * _FLOAT_BYTES
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_floats(file: BinaryIO, layer: str, tensor: Any) -> None:
    if not tensor.isfinite().all():
        raise CommandError(f"the inputs of {layer} are not finite; try --device cpu")
    file.write(tensor.cpu().numpy().astype("<f4", copy=False).data)


def _siblings(layer: str) -> str:
    """The same for one projection of all the experts of a layer."""
    return re.sub(r"(?<=experts\.)\d+", "*", layer)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def gather(
    model: Any, windows: list[list[int]], file: BinaryIO, *, with_hessians: bool, most_bytes: float
) -> None:
    """Runs the model over the windows, and writes the statistics of its layers to `file`."""
    import torch

    from quantd._observers import Observer, find_sites

    sites, unknown = find_sites(model)
    if not sites:
        raise CommandError("the model has no linear layers that this command knows")
    for name in unknown:
        _say(f"warning: the experts {name} have an unknown form, and get no statistics")
    widths = {name: k for site in sites for name, k in site.widths.items()}
    shapes = {f"{name}.hessian": [k, k] for name, k in widths.items() if with_hessians}
    shapes |= {f"{name}.input_absmax": [1] for name in widths}
    file.write(_header(shapes, sum(map(len, windows))))

    largest: dict[str, Any] = {}
    rows: dict[str, int] = {}
    passes = list(_passes(sites, most_bytes if with_hessians else math.inf))
    for number, run in enumerate(passes, 1):
        _say(f"pass {number} of {len(passes)}: {len(windows)} windows")
        with (
            torch.inference_mode(),
            Observer(run, model.device, with_hessians=with_hessians) as seen,
        ):
            for window in windows:
                model.base_model(torch.tensor([window], device=model.device))
        while seen.hessians:
            name = next(iter(seen.hessians))
            _write_floats(file, name, seen.hessians.pop(name))
        largest |= seen.largest
        rows |= seen.rows

    of_siblings: dict[str, Any] = {}
    for name, value in largest.items():
        of_siblings[_siblings(name)] = torch.maximum(value, of_siblings.get(_siblings(name), value))
    for name in widths:
        _write_floats(file, name, largest[name] if rows[name] else of_siblings[_siblings(name)])
    if unreached := [name for name in widths if not rows[name]]:
        _say(f"warning: no token reached {len(unreached)} layers, such as {unreached[0]}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m quantd.calibrate",
        description="Gathers statistics of a model's activations for quantctl quantize --stats.",
    )
    add = parser.add_argument
    add("model", help="a Hugging Face model folder or name")
    add("text", type=Path, help="a UTF-8 sample of what the model will see")
    add("out", type=Path, help="the .safetensors file to write")
    add("--samples", type=_positive, default=128, help="the most windows of text (128)")
    add("--length", type=_positive, default=2048, help="the most tokens in a window (2048)")
    add("--device", default="cpu", help="a torch device, such as cuda (cpu)")
    add("--memory", type=_positive, default=8192, metavar="MIB", help="for Hessians at once (8192)")
    add("--no-hessians", action="store_true", help="only what static input scales need")
    add("--force", action="store_true", help="replace OUT if it exists")
    return parser.parse_args(arguments)


def _run(options: argparse.Namespace, file: BinaryIO) -> None:
    model, tokenizer = load_model(options.model, options.device)
    if getattr(model.config, "quantization_config", None):
        raise CommandError(f"{options.model} is quantized already; give the original")
    length = longest_window(model.config, tokenizer, options.length)
    windows = read_windows(options.text, tokenizer, options.samples, length)
    gather(
        model, windows, file, with_hessians=not options.no_hessians, most_bytes=options.memory << 20
    )
    _say(f"{options.out}: {file.tell() / 2**20:.1f} MiB from {sum(map(len, windows))} tokens")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    out: Path = options.out
    if out.is_dir() or (out.exists() and not options.force):
        sys.exit(f"error: {out} exists; name a new file, or replace one with --force")
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        partial.touch(0o600 | out.stat().st_mode & 0o666 if out.exists() else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            _run(options, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(out)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing; pip install torch transformers")
    except CommandError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write {out}: {error.strerror}")
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
