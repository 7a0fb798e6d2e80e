"""Client of quantd: quantize, pack, dequantize and multiply, on NumPy arrays or torch tensors.

>>> with quantd.local() as client:
...     q = client.quantize(w, "w4a16", group_size=128)
...     y = client.gemm(x, client.put(q))
"""

from quantd._client import Client, connect
from quantd._errors import Error, Note
from quantd._info import DeviceInfo, KernelSupport, Limits, SchemeInfo, ServerInfo
from quantd._local import LocalClient, local
from quantd._values import Layer, Loss, Quantized, Run, TensorScale, Weight

__all__ = [
    "Client",
    "DeviceInfo",
    "Error",
    "KernelSupport",
    "Layer",
    "Limits",
    "LocalClient",
    "Loss",
    "Note",
    "Quantized",
    "Run",
    "SchemeInfo",
    "ServerInfo",
    "TensorScale",
    "Weight",
    "connect",
    "local",
]
