"""Fetches a model for quantctl, which reads its folder from stdout."""

import sys
from pathlib import Path

from quantd._models import CommandError

# Weights in other formats, and whole second copies.
_UNUSED = "*.bin *.pt *.pth *.ckpt *.gguf *.h5 *.msgpack *.onnx* *.ot *.tflite"
_UNUSED_FOLDERS = "original/* onnx/* openvino/* coreml/* metal/*"
_MISTRALS_COPY = "consolidated*"


def fetch(name: str) -> str:
    """Returns the model's folder in the usual cache."""
    try:
        import huggingface_hub
    except ModuleNotFoundError:
        raise CommandError("hub names need huggingface_hub; pip install 'quantd[hub]'") from None
    try:
        unused = f"{_UNUSED} {_UNUSED_FOLDERS}".split()
        folder = huggingface_hub.snapshot_download(name, ignore_patterns=[*unused, _MISTRALS_COPY])
        if not any(Path(folder).glob("*.safetensors")):  # Some releases have no other.
            folder = huggingface_hub.snapshot_download(name, ignore_patterns=unused)
        return str(folder)
    except Exception as error:  # Its own, and those of its HTTP library.
        raise CommandError(f"cannot fetch {name}: {error}") from None


def folder_of(source: str) -> str:
    """A path that exists, or else a model's name."""
    return source if Path(source).exists() else fetch(source)


if __name__ == "__main__":
    try:
        print(fetch(sys.argv[1]), end="")
    except CommandError as failure:
        sys.exit(f"quantctl: {failure}")
