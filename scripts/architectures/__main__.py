"""Rewrites the table of architectures from the installed transformers and the servers' wheels.

    python -m architectures VLLM_WHEEL SGLANG_WHEEL [MODEL_TYPE...]

With model types, only their rows change. The other wheels beside these two are a later transformers
and what it needs, which adds the architectures that the installed one lacks. docs/architectures.md
says how to run it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from architectures.facts import add_facts
from architectures.servers import Server
from architectures.survey import Survey
from architectures.tiny import LANGUAGE_TASKS, class_names, skeleton, tiny_config
from quantd._architectures import TABLE, expand, renamed, text_config


def _folded(patterns: Iterable[str]) -> list[str]:
    """Writes the layers of one parent as `parent.{a,b}`."""
    children = defaultdict(list)
    for pattern in sorted(patterns):
        parent, dot, own = pattern.rpartition(".")
        children[parent + dot].append(own)
    return [
        p + (own[0] if len(own) == 1 else f"{{{','.join(own)}}}") for p, own in children.items()
    ]


def _renames(survey: Survey) -> dict[str, str]:
    """The shortest starts of names whose replacement gives every module's name."""
    renames: dict[str, str] = {}
    pairs = {stored: min(names) for stored, names in survey.names.items()}
    for stored, name in pairs.items():
        old, new = stored.split("."), name.split(".")
        while old[-1] == new[-1] and min(len(old), len(new)) > 1:
            old.pop(), new.pop()
        if old != new:
            renames.setdefault(".".join(old), ".".join(new))
    renames |= {stored: name for stored, name in pairs.items() if renamed(stored, renames) != name}
    for stored, names in survey.names.items():
        if len(names) > 1 or stored.count("*") != pairs[stored].count("*"):
            survey.lists["reshaped"].add(stored)
    return {old: new for old, new in sorted(renames.items()) if old.count("*") == new.count("*")}


def _models(model_type: str, classes: list[str]) -> Iterator[Any]:
    """The default config has every kind of layer, and the small one those that it turns off."""
    for make in (tiny_config, lambda name: transformers.CONFIG_MAPPING[name]()):
        try:
            yield skeleton(classes[0], make(model_type))
        except Exception as error:  # Defaults need not make a model.
            print(f"{model_type}: {' '.join(str(error).split())[:100]}", file=sys.stderr)


def _add_servers(row: dict[str, Any], classes: list[str], servers: list[Server]) -> None:
    """A server's source gives only the last name of a layer, so one that others share is no use."""
    layers = expand(row.get("linear", []) + row.get("transposed", []))
    others = expand(row.get("head", []) + row.get("router", []))
    leaves = {layer.rpartition(".")[2] for layer in layers}
    unique = leaves - {layer.rpartition(".")[2] for layer in others}
    fused: dict[str, list[str]] = {}
    for server in servers:
        if found := server.implementation(classes):
            floats = [
                layer for layer in layers if layer.rpartition(".")[2] in found.floats & unique
            ]
            row |= {server.name: True, f"floats_in_{server.name}": _folded(floats)}
            fused |= {whole: sorted(parts & leaves) for whole, parts in found.fused.items()}
    row["fused"] = {whole: parts for whole, parts in sorted(fused.items()) if len(parts) > 1}


def _generates_in_parts(model: Any) -> bool:
    """Whether `generate` may run a part, such as the encoder, before it calls the whole model."""
    if not hasattr(model, "generate"):
        return False
    has_own = type(model).generate is not transformers.GenerationMixin.generate
    return has_own or bool(model.config.is_encoder_decoder)


def _passes_output_to_holder(model: Any) -> bool:
    """Whether `generate` passes the encoder's output to a module that has tensors of its own."""
    own = [*model.parameters(recurse=False), *model.buffers(recurse=False)]
    return bool(own) and hasattr(model, "generate") and bool(model.config.is_encoder_decoder)


def make_row(model_type: str, servers: list[Server]) -> dict[str, Any] | None:
    base = MODEL_MAPPING_NAMES.get(model_type, ())
    classes = [*class_names(model_type), *([base] if isinstance(base, str) else base)]
    models = list(_models(model_type, classes))
    if not models:
        return None
    survey = Survey(models[0].base_model_prefix)
    for model in models:
        survey.add(model)
    row: dict[str, Any] = {"model_type": model_type, "base": survey.base}
    row["renames"] = _renames(survey)
    row |= {key: _folded(patterns) for key, patterns in sorted(survey.lists.items())}
    row |= {"tower": sorted(survey.lists["tower"]), "experts": survey.experts}
    row |= {"converts_floats": survey.converts_floats, "cut_endings": sorted(survey.cut_endings)}
    row["cuts"] = dict(sorted(survey.cuts.items()))
    row["stacks"] = dict(sorted(survey.stacks.items()))
    text_type = text_config(models[0].config).model_type
    if any(server.implementation(classes) for server in servers):
        classes += class_names(text_type, LANGUAGE_TASKS[-1:])
    _add_servers(row, classes, servers)
    add_facts(row)
    row["awq_scales_activation"] = model_type in AWQ_SCALES_MAPPINGS
    row["takes_no_tokens"] = type(models[0]).main_input_name != "input_ids"
    row["generates_in_parts"] = _generates_in_parts(models[0])
    row["dispatch_breaks_generate"] = any(map(_passes_output_to_holder, models))
    return {key: value for key, value in row.items() if value}


def _run_newer(servers: list[Path], types: list[str]) -> None:
    """Runs this script again, with the other wheels ahead of what is installed."""
    with tempfile.TemporaryDirectory() as folder:
        for wheel in set(servers[0].parent.glob("*.whl")) - set(servers):
            zipfile.ZipFile(wheel).extractall(folder)
        path = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-m", "architectures", "--newer", *map(str, servers), *types]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m architectures")
    parser.add_argument("wheels", type=Path, nargs=2, metavar="WHEEL")
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--newer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    servers = [Server(wheel) for wheel in options.wheels]
    versions, *old = map(json.loads, TABLE.read_text().splitlines())
    rows = {row["model_type"]: row for row in old if options.types or options.newer}
    known = [t for t in transformers.CONFIG_MAPPING if t in MODEL_MAPPING_NAMES or class_names(t)]
    types = [t for t in options.types if t in known] if options.types else known
    for model_type in (t for t in types if options.types or t not in rows):
        try:
            if row := make_row(model_type, servers):
                rows[model_type] = row | ({"newer": True} if options.newer else {})
        except Exception as error:  # Such a model stays unknown.
            print(f"{model_type} has no row: {error!r:.200}", file=sys.stderr)
    versions["newer" if options.newer else "transformers"] = transformers.__version__
    versions |= {server.name: server.version for server in servers}
    lines = [versions, *(rows[name] for name in sorted(rows))]
    TABLE.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    left = [t for t in options.types if t not in known]
    if options.newer and left:
        sys.exit(f"no transformers has the model type {left[0]}; check its spelling")
    if not options.newer and (left or not options.types):
        _run_newer(options.wheels, left)


if __name__ == "__main__":
    main()
