"""Gathers what `quantctl quantize --stats` needs from a transformers model and some text.

    python -m quantd.calibrate MODEL DATA OUT

docs/calibration.md describes the file. This command needs torch and transformers; the rest of the
package does not.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from quantd._data import read_windows
from quantd._hub import folder_of
from quantd._models import CommandError, how_to_install, longest_window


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
    add("data", help="a text, a .jsonl of chats or a data set, like what the model will see")
    add("out", type=Path, help="the .safetensors file to write")
    add("--samples", type=_positive, default=128, help="the most windows of text (128)")
    add("--length", type=_positive, default=2048, help="the most tokens in a window (2048)")
    add("--device", default="cpu", help="a torch device, such as cuda (cpu)")
    add("--memory", type=_positive, default=8192, metavar="MIB", help="for Hessians at once (8192)")
    add("--no-hessians", action="store_true", help="only what static input scales need")
    add("--force", action="store_true", help="replace OUT if it exists")
    return parser.parse_args(arguments)


def _run(options: argparse.Namespace, file: BinaryIO) -> None:
    import torch  # noqa: F401

    from quantd._shards import ShardedModel, choose_device
    from quantd._statistics import gather
    from quantd._walk import say

    sharded = ShardedModel(folder_of(options.model), choose_device(options.device))
    length = longest_window(sharded.model.config, sharded.tokenizer, options.length)
    windows = read_windows(options.data, sharded.tokenizer, options.samples, length)
    gather(sharded, windows, file, None if options.no_hessians else options.memory << 20)
    size = file.seek(0, os.SEEK_END)
    say(f"{options.out}: {size / 2**20:.1f} MiB from {sum(map(len, windows))} tokens")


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
    except ImportError as error:
        sys.exit(f"error: {how_to_install(error)}")
    except CommandError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write {out}: {error.strerror}")
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
