"""Client of quantd: quantize, pack, dequantize and multiply, on NumPy arrays or torch tensors.

>>> with quantd.local() as client:
...     q = client.quantize(w, "w4a16", group_size=128)
...     y = client.gemm(x, client.put(q))

`quantd.aio` is the same for asyncio, and `quantd.torch` moves the linear layers of a model there.
"""

import importlib
from types import ModuleType

from quantd._attached import Attached
from quantd._attached_moe import moe
from quantd._client import Client, connect
from quantd._errors import Error, Note
from quantd._info import DeviceInfo, KernelSupport, Limits, SchemeInfo, ServerInfo
from quantd._local import LocalClient, local
from quantd._masks import Mask
from quantd._values import Layer, Loss, Quantized, Run, TensorScale, Weight
from quantd._version import __version__

__all__ = [
    "Attached",
    "Client",
    "DeviceInfo",
    "Error",
    "KernelSupport",
    "Layer",
    "Limits",
    "LocalClient",
    "Loss",
    "Mask",
    "Note",
    "Quantized",
    "Run",
    "SchemeInfo",
    "ServerInfo",
    "TensorScale",
    "Weight",
    "__version__",
    "connect",
    "local",
    "moe",
]


def __getattr__(name: str) -> ModuleType:
    """Imports these on first use, so that torch stays optional."""
    if name in ("aio", "torch"):
        return importlib.import_module(f"quantd.{name}")
    raise AttributeError(f"module 'quantd' has no attribute {name!r}")
