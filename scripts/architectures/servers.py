"""What vLLM and SGLang do with an architecture, read from the source in their wheels."""

import ast
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Implementation:
    fused: dict[str, set[str]] = field(default_factory=dict)  # The parts of each fused layer.
    floats: set[str] = field(default_factory=set)  # Layers built without a quantization config.


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _plain(class_name: str) -> str:
    return class_name.replace("_", "").lower()


def _leaf(name: str) -> str:
    return name.strip(".").removesuffix(".weight").rpartition(".")[2]


def _fused_pairs(name: str, value: Any) -> Iterator[tuple[Any, Any]]:
    if name.endswith("packed_modules_mapping") and isinstance(value, dict):
        yield from ((whole, part) for whole, parts in value.items() for part in parts)
    elif name == "orig_to_new_stacked" and isinstance(value, dict):
        yield from ((place[0], part) for part, place in value.items())
    elif name.endswith("stacked_params_mapping") and isinstance(value, list):
        yield from ((entry[0], entry[1]) for entry in value if len(entry) > 1)


def _takes_config(call: ast.Call) -> bool:
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    has_unnamed = any(keyword.arg is None for keyword in call.keywords)
    return has_unnamed or any("quant" in ast.unparse(value) for value in values)


def _read(sources: list[str]) -> Implementation:
    fused, takes_config = defaultdict(set), defaultdict(list)
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if not isinstance(node, ast.Assign | ast.keyword):
            continue
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.arg or ""
        if isinstance(node.value, ast.Call) and name.startswith("self."):
            is_plain = ast.unparse(node.value.func).endswith("Linear")
            takes_config[_leaf(name)].append(not is_plain or _takes_config(node.value))
        elif "_mapping" in name or "stacked" in name:
            for whole, part in _fused_pairs(name, _literal(node.value)):
                if isinstance(whole, str) and isinstance(part, str):
                    fused[_leaf(whole)].add(_leaf(part))
    return Implementation(fused, {name for name, takes in takes_config.items() if not any(takes)})


class Server:
    def __init__(self, wheel: Path) -> None:
        self.name, self.version = wheel.name.split("-")[:2]
        self._wheel = zipfile.ZipFile(wheel)
        files = self._vllm_files() if self.name == "vllm" else self._sglang_files()
        self._files = {_plain(name): found for name, found in files}

    def implementation(self, classes: list[str]) -> Implementation | None:
        """Of transformers' classes of these names; None if the server has none of them."""
        known = [self._files[_plain(name)] for name in classes if _plain(name) in self._files]
        files = sorted({file for files in known for file in files})
        return _read([self._wheel.read(file).decode() for file in files]) if known else None

    def _vllm_files(self) -> Iterator[tuple[str, list[str]]]:
        folder = "vllm/model_executor/models/"
        names = [name for name in self._wheel.namelist() if name.endswith(".py")]
        for node in ast.walk(ast.parse(self._wheel.read(folder + "registry.py"))):
            pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else []
            for key, value in pairs:
                place = _literal(value)
                if not isinstance(key, ast.Constant) or not isinstance(place, tuple):
                    continue
                path = place[0].replace(".", "/")
                path = path if path.startswith("vllm/") else folder + path
                files = [name for name in names if name.startswith((path + ".py", path + "/"))]
                # It runs some through transformers' own modules, and has no source for them.
                yield _literal(key), [] if place[0] == "transformers" else files

    def _sglang_files(self) -> Iterator[tuple[str, list[str]]]:
        for file in self._wheel.namelist():
            if file.startswith("sglang/srt/models/") and file.endswith(".py"):
                _, found, rest = self._wheel.read(file).decode().rpartition("\nEntryClass =")
                for node in ast.walk(ast.parse(rest.lstrip()).body[0]) if found else []:
                    if isinstance(node, ast.Name):
                        yield node.id, [file]
