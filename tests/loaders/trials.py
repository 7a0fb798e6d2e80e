"""Quantizes a small model of an architecture, and sees what transformers makes of the result."""

import contextlib
import json
import re
import shutil
import subprocess
from dataclasses import dataclass

import torch
from compressed_tensors.offload import remove_dispatch
from inputs import logits_of

from quantd._architectures import Architecture
from quantd._evaluate import load
from quantd._models import CommandError

# How far from the source's they may be, by the bits of a code. Gaussian weights lose 10% and 3%.
WEIGHT_ERROR = {4: 0.15, 8: 0.04}
LOGIT_ERROR = {4: 0.5, 8: 0.2}
SAME = 0.01  # It may round a weight to bfloat16 the other way.


class DroppedError(Exception):
    """transformers made tensors up or dropped them, and went on."""


@dataclass
class Trial:
    outcome: str  # "works", "refused" or "rejected".
    why: str = ""
    share: float = 0.0  # Of the language model's linear weights, that which is quantized.
    loaders: dict | None = None
    unpacked: str = ""  # The form of the layers that transformers cannot load packed.
    alone: "Trial | None" = None  # The same with --for transformers.

    def cause(self):
        """Without the name of a layer, or the remedy."""
        text = re.sub(r"^.*?(without an error: |, since )", "", self.why)
        text = (
            re.split(r' \("|: "|, such as|; --for', text)[0]
            or "some layers are no plain linear layers"
        )
        return text[0].upper() + text[1:]


class Model:
    def __init__(self, built, folder, address):
        self.folder, self.address = folder, address
        self.source = folder / "source"
        built.save_pretrained(self.source)
        self.model, self.usual_faults = load(str(self.source))
        if self.usual_faults["missing_keys"]:
            raise DroppedError("transformers does not load what it saved")
        self.logits = logits_of(self.model.float())

    def quantctl(self, *words):
        command = ["quantctl", "--server", self.address, *map(str, words), "--no-fsync", "--json"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def has_experts(self):
        return any(type(module).__name__.endswith("Experts") for module in self.model.modules())

    def planned(self, scheme, loader):
        """The report of a dry run for one loader, or None if that is refused."""
        flags = [f"--scheme={scheme}", f"--for={loader}", "--dry-run"]
        done = self.quantctl("quantize", self.source, self.folder / "q", *flags)
        assert done.returncode in (0, 1), done.stderr
        return None if done.returncode else json.loads(done.stdout)

    def verdict_for(self, loader, scheme):
        report = self.planned(scheme, loader)
        return report and report["loaders"][loader]

    def first_block(self):
        """A pattern for --exclude."""
        report = self.planned("fp8", "quantd")
        rows = report["tensors"] if report else []
        names = [row["name"] for row in rows if "scheme" in row]
        names = [name for name in names if re.search(r"\.0\..*\.", name)]
        return names[0].partition(".0.")[0].rpartition(".")[2] + ".0" if names else "*.bias"

    def share_changed(self, other):
        """Of the language model's linear weights."""
        architecture, sizes = Architecture.of(self.model.config), {}
        for name, module in self.model.named_modules():
            kind = type(module).__name__
            is_linear = isinstance(module, torch.nn.Linear) or re.search("Conv1D$|Experts$", kind)
            if not is_linear or architecture.role(name) in ("head", "router", "tower"):
                continue
            for own, weight in module.named_parameters(recurse=False):
                if weight.ndim >= 2 and "bias" not in own:
                    changed = not torch.equal(weight, other.get_parameter(f"{name}.{own}"))
                    sizes[weight.data_ptr()] = changed, weight.numel()  # A tied one counts once.
        return sum(c * size for c, size in sizes.values()) / sum(size for _, size in sizes.values())

    def run(self, folder):
        """The model, its logits as a user gets them, and those in float32 with activations that are
        not rounded. There the order of sums flips no router."""
        model, faults = load(str(folder))
        if faults != self.usual_faults:
            raise DroppedError({key: sorted(names)[:2] for key, names in faults.items()})
        try:
            plain = self.plain_logits_of(model) if hasattr(model, "hf_quantizer") else None
            return model, plain, logits_of(widened(model))
        except Exception as error:
            raise CommandError(repr(error)) from error

    def plain_logits_of(self, model):
        """This pass expands the weights, even if the model cannot run in bfloat16."""
        try:
            return logits_of(model)
        except RuntimeError:
            source, _ = load(str(self.source))
            with contextlib.suppress(RuntimeError):
                logits_of(source)
                raise CommandError("it fails in bfloat16, unlike the source") from None
        return None

    def trial(self, flags):
        """Fails if the report says anything but what transformers then does."""
        quantized, floats = self.folder / "q", self.folder / "floats"
        try:
            return self._trial(flags.split(), quantized, floats)
        finally:
            for folder in (quantized, floats):
                shutil.rmtree(folder, ignore_errors=True)

    def _check_refusal(self, flags, quantized, floats):
        """Writes it all the same, and requires that transformers fails on it."""
        done = self.quantctl("quantize", self.source, quantized, "--for=quantd", "--scheme", *flags)
        if done.returncode:
            return
        assert self.quantctl("dequantize", quantized, floats).returncode == 0
        assert shapes_in(floats) == shapes_in(self.source)
        expected, _ = self.expected(floats, flags)
        config = json.loads((quantized / "config.json").read_text())
        config.pop("transformers_weights", None)
        (quantized / "config.json").write_text(json.dumps(config))
        with contextlib.suppress(CommandError, DroppedError):
            assert not distance(self.run(quantized)[2], expected) < SAME, "the refusal is needless"

    @torch.no_grad()
    def error_from_noise(self, model):
        """Some random models are touchy. This gives each error of a weight a random sign."""
        torch.manual_seed(0)
        for name, weight in self.model.named_parameters():
            other = model.get_parameter(name)
            other.copy_(weight + (other - weight) * torch.randn_like(weight).sign())
        return row_error(logits_of(model), self.logits)

    def expected(self, floats, flags):
        """The logits of what `dequantize` wrote, and the share that was quantized."""
        model, _, logits = self.run(floats)
        bits = 4 if "4" in flags[0] else 8
        for name, weight in self.model.named_parameters():
            assert not distance(model.get_parameter(name), weight) > WEIGHT_ERROR[bits], name
        error = row_error(logits, self.logits)
        assert error > 0
        assert error < LOGIT_ERROR[bits] or error < 3 * self.error_from_noise(model)
        return logits, self.share_changed(model)

    def _trial(self, flags, quantized, floats):
        done = self.quantctl("quantize", self.source, quantized, "--scheme", *flags)
        if done.returncode:
            assert done.returncode == 1, done.stderr
            trial = Trial("refused", done.stderr.removeprefix("quantctl: ").strip())
            if trial.why.startswith("transformers") and "--for" not in flags:
                self._check_refusal(flags, quantized, floats)
            return trial
        report = json.loads(done.stdout)
        done = self.quantctl("dequantize", quantized, floats)
        assert done.returncode == 0, done.stderr
        assert shapes_in(floats) == shapes_in(self.source) or "; stacked" in json.dumps(report)
        expected, share = self.expected(floats, flags)

        verdict = report["loaders"]["transformers"]
        why = verdict.get("why") or next((n for n in report["notes"] if "in floats for" in n), "")
        trial = Trial("works", why, share, report["loaders"])
        forms = " ".join(row.get("scheme", "") for row in report["tensors"])
        trial.unpacked = "FP8" if "weights only" in forms else "bytes" * ("in bytes" in forms)
        try:
            _, plain, logits = self.run(quantized)
        except CommandError:
            if verdict["outcome"] != "rejects":
                raise
            trial.outcome = "rejected"
            return trial
        assert distance(logits, expected) < SAME
        assert plain is None or row_error(plain, expected) < LOGIT_ERROR[4]
        assert verdict["outcome"] == "loads", "the report is too gloomy"
        return trial


def widened(model):
    """In float32, with what it has cached, and without the rounding of activations."""
    remove_dispatch(model)
    for module in model.modules():
        module.quantization_enabled = False
        for name, value in list(vars(module).items()):
            if torch.is_tensor(value) and value.is_floating_point():
                setattr(module, name, value.float())
    return torch.nn.Module.float(model)


def row_error(actual, expected):
    """The median over the tokens, since a router may send one elsewhere."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def shapes_in(folder):
    from safetensors import safe_open

    shapes = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            shapes |= {name: tensors.get_slice(name).get_shape() for name in names}
    return shapes
