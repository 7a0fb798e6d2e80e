"""`quantctl evaluate`: runs a quantized model beside its source, as transformers loads them."""

import argparse
import json
import math
import statistics
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantd._architectures import text_config
from quantd._data import read_windows
from quantd._hub import folder_of
from quantd._models import (
    CommandError,
    first_line,
    has_tokenizer,
    how_to_install,
    load_tokenizer,
    longest_window,
    model_class,
)

# Four bits cost a small model a divergence of about 0.3, and move its logits by a third. A layer
# that is misread costs several nats. Random weights all predict alike, so only logits tell there.
_MOST_DIVERGENCE = 2.0
_MOST_ERROR = 0.75
_SAMPLE = Path(__file__).with_name("sample.txt")


@dataclass
class Report:
    """Tensors count only if the source does not have the same fault."""

    missing_tensors: list[str]
    unexpected_tensors: list[str]
    tokens: int
    logit_error: float
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    top_token_agreement: float | None = None
    source_perplexity: float | None = None
    perplexity: float | None = None
    rise_standard_error: float | None = None
    faults: list[str] = field(default_factory=list)


def load(folder: str, device: str = "cpu") -> tuple[Any, dict[str, set[str]]]:
    """Returns the model, and what transformers says of its tensors. Reads no code or pickle."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, info = model_class(config).from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, device_map=device
        )
    except Exception as error:  # A model's own code may raise anything.
        raise CommandError(f"transformers cannot load {folder}: {first_line(error)}") from None
    return model.eval(), {key: set(info[key]) for key in ("missing_keys", "unexpected_keys")}


def _run(model: Any, folder: str, window: list[int]) -> Any:
    from quantd._inputs import outputs_of

    try:
        return outputs_of(model, window)
    except Exception as error:
        raise CommandError(f"transformers cannot run {folder}: {first_line(error)}") from None


def _windows(config: Any, folder: str, options: argparse.Namespace) -> list[list[int]]:
    """Without a tokenizer, the tokens are random."""
    import torch

    if has_tokenizer(folder) or options.data:
        tokenizer = load_tokenizer(folder)
        length = longest_window(config, tokenizer, options.length)
        return read_windows(options.data or str(_SAMPLE), tokenizer, options.samples, length)
    size = getattr(text_config(config), "vocab_size", 2)
    shape = 1, longest_window(config, None, min(options.length, 64))
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(size // 8, size // 2, shape, generator=generator).tolist())


def _share_made_up(source: Any, target: Any, names: set[str]) -> None:
    """A checkpoint may lack the head that its config names. Both then get the same random one."""
    ours, theirs = source.state_dict(), target.state_dict()
    for name in names & ours.keys() & theirs.keys():
        theirs[name].copy_(ours[name])


def _predicts_next(model: Any) -> bool:
    return bool(model.can_generate()) and not type(model).__name__.endswith("MaskedLM")


def evaluate(options: argparse.Namespace) -> Report:
    import torch

    folders = [folder_of(options.src), folder_of(options.dst)]
    (source, usual), (target, found) = (load(folder, options.device) for folder in folders)
    _share_made_up(source, target, usual["missing_keys"])
    windows = _windows(source.config, folders[0], options)
    has_logits = source.get_output_embeddings() is not None
    sums = torch.zeros(5, dtype=torch.float64)
    losses: list[list[float]] = []
    divergences: list[float] = []
    for window in windows:
        pair = [_run(m, f, window) for m, f in zip((source, target), folders, strict=True)]
        if pair[0].shape != pair[1].shape:
            raise CommandError(f"the outputs of {options.dst} have another shape than the source's")
        wanted, got = (v - v.mean(-1, keepdim=True) for v in pair) if has_logits else pair
        log_p, log_q = wanted.log_softmax(-1), got.log_softmax(-1)
        terms = [(got - wanted).square(), wanted.square(), log_p.exp() * (log_p - log_q)]
        terms.append(wanted.argmax(-1) == got.argmax(-1))
        sums += torch.tensor([*(term.sum().item() for term in terms), len(wanted)])
        divergences.append(terms[2].sum().item() / len(wanted))
        if has_logits and _predicts_next(source) and len(wanted) == len(window) > 1:
            places = range(len(window) - 1), window[1:]
            losses.append([-logs[places].mean().item() for logs in (log_p, log_q)])

    error, size, divergence, agreements, count = sums.tolist()
    missing, unexpected = (sorted(found[key] - usual[key]) for key in found)
    report = Report(missing, unexpected, int(count), math.sqrt(error / (size or 1)))
    if has_logits:
        report.kl_divergence, report.top_token_agreement = divergence / count, agreements / count
        if len(windows) > 1 and math.isfinite(divergence):
            report.kl_standard_error = statistics.stdev(divergences) / math.sqrt(len(windows))
    if losses and math.isfinite(error):
        before, after = (math.exp(min(statistics.fmean(c), 700)) for c in zip(*losses, strict=True))
        report.source_perplexity, report.perplexity = before, after
        if len(losses) > 1:
            spread = statistics.stdev(ours - theirs for theirs, ours in losses)
            report.rise_standard_error = after / before * spread / math.sqrt(len(losses))
    report.faults = _faults(report)
    return report


def _faults(report: Report) -> list[str]:
    checks = {
        "tensors are missing, and were made up": bool(report.missing_tensors),
        "tensors were dropped": bool(report.unexpected_tensors),
        "its outputs are not finite": not math.isfinite(report.logit_error),
        f"its outputs are off by more than {_MOST_ERROR:.0%}": report.logit_error > _MOST_ERROR,
        f"its divergence is above {_MOST_DIVERGENCE}": (report.kl_divergence or 0)
        > _MOST_DIVERGENCE,
    }
    return [fault for fault, holds in checks.items() if holds]


def _names(names: list[str]) -> str:
    return f"{len(names)}, such as {json.dumps(names[0])}" if names else "none"


def _print(report: Report) -> None:
    lines = {
        "Missing tensors": _names(report.missing_tensors),
        "Unexpected tensors": _names(report.unexpected_tensors),
        "Tokens": str(report.tokens),
        "Error of the outputs": f"{report.logit_error:.2%}",
    }
    if report.kl_divergence is not None:
        lines["KL divergence"] = f"{report.kl_divergence:.4f}"
        if report.kl_standard_error is not None:
            lines["KL divergence"] += f" +- {report.kl_standard_error:.4f}"
        lines["Same top token"] = f"{report.top_token_agreement:.1%}"
    if report.perplexity and report.source_perplexity:
        rise = f"{report.perplexity / report.source_perplexity - 1:+.1%}"
        if report.rise_standard_error is not None:
            rise += f" +- {report.rise_standard_error:.1%}"
        lines["Perplexity"] = f"{report.source_perplexity:.2f} -> {report.perplexity:.2f} ({rise})"
    for title, text in lines.items():
        print(f"{title + ':':22}{text}")


def main() -> None:
    parser = argparse.ArgumentParser()  # quantctl has checked the arguments.
    for name in ("src", "dst", "--data", "--device"):
        parser.add_argument(name)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--length", type=int)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        import accelerate  # noqa: F401
        import torch  # noqa: F401
        import transformers  # noqa: F401

        report = evaluate(options)
    except ImportError as error:
        sys.exit(f"quantctl: {how_to_install(error)}")
    except CommandError as error:
        sys.exit(f"quantctl: {error}")
    if options.json:
        fields = asdict(report).items()
        is_lost = [isinstance(value, float) and not math.isfinite(value) for _, value in fields]
        finite = {k: None if lost else v for (k, v), lost in zip(fields, is_lost, strict=True)}
        print(json.dumps(finite, indent=2))
    else:
        _print(report)
    if report.faults:
        sys.exit(f"quantctl: {options.dst} is broken in transformers: {'; '.join(report.faults)}")


if __name__ == "__main__":
    main()
