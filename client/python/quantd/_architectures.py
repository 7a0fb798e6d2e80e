"""The table of architectures, which quantctl has too. docs/architectures.md describes its rows."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("architectures.jsonl")
ROLES = ("linear", "transposed", "embedding", "head", "router", "other")
_WRAPPERS = ("model", "language_model")


def _unwrapped(name: str, bases: Iterable[str]) -> str:
    parts, wrappers = name.split("."), {*_WRAPPERS, *bases}
    # The name before the first number is that of the list of blocks.
    end = max(next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts)) - 1, 0)
    return ".".join([*(part for part in parts[:end] if part not in wrappers), *parts[end:]])


def pattern_of(name: str, *bases: str) -> str:
    """A name as the table has it: with stars for numbers, and without wrapping modules."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", _unwrapped(name, bases))


def expand(patterns: list[str]) -> set[str]:
    """Spells out each `parent.{a,b}`."""
    split = (re.fullmatch(r"(.*?)\{?([^.{}]*)\}?", pattern) for pattern in patterns)
    return {found[1] + own for found in split if found for own in found[2].split(",")}


def text_config(config: Any) -> Any:
    """That of the language model in a config of transformers. Of two, it is the decoder's."""
    try:
        return config.get_text_config()
    except ValueError:
        return config.get_text_config(decoder=True)


class Architecture:
    """The rows of a model and of the language model within it. An unknown type has none.

    Layers are named as in a checkpoint, or as transformers names their modules.
    """

    def __init__(self, *model_types: str) -> None:
        table = map(json.loads, TABLE.read_text(encoding="utf-8").splitlines()[1:])
        self.rows: list[dict[str, Any]] = [r for r in table if r["model_type"] in model_types]
        self._bases = [row.get("base", "") for row in self.rows]
        self._roles = {
            name: role
            for row in self.rows
            for role in ROLES
            for stored in expand(row.get(role, []))
            for name in (renamed(stored, row.get("renames", {})), stored)
        }

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        """For a config of transformers."""
        return cls(config.model_type, text_config(config).model_type)

    def unwrapped(self, module: str) -> str:
        """Without modules such as `model`, as `quantctl put --json` has it."""
        return _unwrapped(module, self._bases)

    def role(self, layer: str) -> str | None:
        """One of ROLES or "tower"; None for a layer that is not listed."""
        pattern = pattern_of(layer, *self._bases)
        towers = (root for row in self.rows for root in row.get("tower", []))
        is_in_tower = any(f"{pattern}.".startswith(root + ".") for root in towers)
        return self._roles.get(pattern, "tower" if is_in_tower else None)

    def parts(self, stack: str) -> list[str]:
        """What quantctl calls the layers into which it cuts each expert of a stack."""
        pattern, own = pattern_of(stack, *self._bases), stack.rpartition(".")[2]
        listed = (row["stacks"][pattern] for row in self.rows if pattern in row.get("stacks", {}))
        usual = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
        return list(next(listed, {"parts": usual})["parts"])


def renamed(pattern: str, renames: dict[str, str]) -> str:
    """transformers' name for a layer on disk. The longest start that is listed gives it."""
    starts = [start for start in renames if f"{pattern}.".startswith(start + ".")]
    start = max(starts, key=len, default="")
    return renames.get(start, "") + pattern.removeprefix(start)
