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


def has_tokenizer(folder: str) -> bool:
    return any(any(Path(folder).glob(name)) for name in ("*token*", "vocab.*", "*.model"))


def load_tokenizer(folder: str) -> Any:
    import transformers

    if not has_tokenizer(folder):  # transformers would make up an empty one.
        raise CommandError(f"{folder} has no tokenizer; copy its files there")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise CommandError(f"cannot load the tokenizer of {folder}: {first_line(error)}") from None


def how_to_install(error: ImportError) -> str:
    fault = "missing" if isinstance(error, ModuleNotFoundError) else "too old"
    return f"{error.name} is {fault}; pip install 'quantd[calibrate]'"


def longest_window(config: Any, tokenizer: Any, asked: int) -> int:
    text = text_config(config)
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(text, name, None) for name in names]
    limits.append(getattr(tokenizer, "model_max_length", None))
    return min([asked, *(int(limit) for limit in limits if limit and limit > 0)])
