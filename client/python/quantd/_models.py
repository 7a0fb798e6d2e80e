"""Loading transformers models and their texts, for the commands that need the extra `calibrate`."""

from pathlib import Path
from typing import Any

from quantd._architectures import text_config


class CommandError(Exception):
    """A fault in a command's input, with its remedy."""


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def model_class(config: Any) -> Any:
    """The checkpoint's own class, which has all of its layers."""
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = transformers.PreTrainedModel in getattr(kind, "__mro__", ())
    return kind if is_model else transformers.AutoModel


def read_windows(path: Path, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Returns up to `count` runs of `length` tokens that do not overlap, spread over a text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CommandError(f"cannot read {path} as UTF-8 text: {error}") from None
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if not tokens:
        raise CommandError(f"{path} holds no text; give a sample of what the model will see")
    count = max(min(count, len(tokens) // length), 1)
    return [
        tokens[start : start + length] for start in (i * len(tokens) // count for i in range(count))
    ]


def longest_window(config: Any, tokenizer: Any, asked: int) -> int:
    text = text_config(config)
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(text, name, None) for name in names]
    limits.append(getattr(tokenizer, "model_max_length", None))
    return min([asked, *(int(limit) for limit in limits if limit and limit > 0)])
