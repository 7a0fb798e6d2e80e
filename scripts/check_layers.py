"""Fails if a C++ or CUDA file includes a header of a layer that it must not know."""

import re
import sys
from pathlib import Path

CUDA = "kernels/cuda"
# What each folder may include besides itself, and besides what those may.
USES = {
    "formats": [],
    "ops": ["formats"],
    "kernels/reference": ["ops"],
    "kernels/cpu": ["ops"],
    f"{CUDA}/common": ["ops"],
    f"{CUDA}/layout": [f"{CUDA}/common"],
    f"{CUDA}/plan": [f"{CUDA}/layout"],
    f"{CUDA}/gemm": [f"{CUDA}/plan"],
    f"{CUDA}/chain": [f"{CUDA}/plan"],
    f"{CUDA}/quantize": [f"{CUDA}/common"],
    CUDA: [f"{CUDA}/gemm", f"{CUDA}/chain", f"{CUDA}/quantize"],
    "devices": [CUDA, "kernels/cpu", "kernels/reference"],
    "library": ["devices", "wire"],
    "wire": ["formats"],
    "server/store": ["formats"],
    "server": ["devices", "server/store", "wire"],
    "client": ["server/store", "wire"],
}
# These drive every layer.
FREE = ("bench/", "tests/", "cmake/")
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def layer_of(path: str) -> str | None:
    return max((layer for layer in USES if path.startswith(f"{layer}/")), key=len, default=None)


def known_to(layer: str) -> set[str]:
    return {layer}.union(*map(known_to, USES[layer]))


def faults(path: str, text: str) -> list[str]:
    if path.startswith(FREE):
        return []
    if (layer := layer_of(path)) is None:
        return [f"{path} is in no layer; add its folder to scripts/check_layers.py"]
    allowed = {None, *known_to(layer)}
    return [
        f"{path} includes {header}, but {layer} may not know {layer_of(header)}"
        for header in INCLUDE.findall(text)
        if layer_of(header) not in allowed and header != f"{layer}.h"
    ]


if __name__ == "__main__":
    found = [line for path in sys.argv[1:] for line in faults(path, Path(path).read_text())]
    sys.exit("\n".join(found) or None)
