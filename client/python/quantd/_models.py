"""Loading transformers models and their texts, for the commands that need the extra `calibrate`."""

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


def longest_window(config: Any, tokenizer: Any, asked: int) -> int:
    text = text_config(config)
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(text, name, None) for name in names]
    limits.append(getattr(tokenizer, "model_max_length", None))
    return min([asked, *(int(limit) for limit in limits if limit and limit > 0)])
