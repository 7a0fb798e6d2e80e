"""A quantized matrix as entries of a state_dict. All are tensors, so safetensors can hold them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from quantd._arrays import like
from quantd._errors import invalid
from quantd._messages import SCALE_FIELDS, TENSOR_FIELDS
from quantd._values import Quantized, TensorScale

DESCRIPTION = "description"
"""The entry that has the fields other than arrays, as the bytes of JSON."""

_ARRAYS = (*TENSOR_FIELDS, "bias")
ENTRIES = (DESCRIPTION, *_ARRAYS)


def to_entries(q: Quantized) -> dict[str, torch.Tensor]:
    """`q` holds NumPy arrays."""
    fields = {name: value for name, value in vars(q).items() if value is not None}
    to_torch = like(torch.empty(0, device="cpu"))
    entries = {name: to_torch(fields.pop(name)) for name in _ARRAYS if name in fields}
    text = json.dumps(fields, default=dataclasses.asdict).encode()
    return entries | {DESCRIPTION: torch.tensor(list(text), dtype=torch.uint8, device="cpu")}


def from_entries(entries: Mapping[str, torch.Tensor]) -> Quantized:
    arrays = {name: entries[name] for name in _ARRAYS if name in entries}
    try:
        fields: dict[str, Any] = json.loads(bytes(entries[DESCRIPTION].tolist()))
        fields |= {name: TensorScale(**fields[name]) for name in SCALE_FIELDS if name in fields}
        return Quantized(**fields | {"shape": tuple(fields["shape"])}, **arrays)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise invalid(f"the entries are not those that state_dict() gave: {error!r}") from None
