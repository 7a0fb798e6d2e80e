"""Loading and running transformers models, for the commands that need the extra `calibrate`."""

import inspect
from pathlib import Path
from typing import Any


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
    text = config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(text, name, None) for name in names]
    limits.append(getattr(tokenizer, "model_max_length", None))
    return min([asked, *(int(limit) for limit in limits if limit and limit > 0)])


def outputs_of(model: Any, window: list[int]) -> Any:
    """The logits for some tokens, or without a head the last hidden states, as [places, width].

    A decoder gets the tokens too. An encoder of sound or images gets noise, the same each time.
    """
    import torch

    config, ids = model.config, torch.tensor([window], device=model.device)
    takes = inspect.signature(model.forward).parameters
    inputs = {"input_ids": ids}
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs = {"decoder_input_ids": ids, model.main_input_name: ids}
    elif "input_ids" not in takes:
        inputs = {}
    if "input_ids" not in inputs:
        shape = _noise_shape(model.main_input_name, config)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        inputs[model.main_input_name] = noise.to(model.device, model.dtype)
    with torch.no_grad():
        result = model(**inputs, **({"use_cache": False} if "use_cache" in takes else {}))
    values = result["logits"] if "logits" in result else result[0]
    return values.reshape(-1, values.shape[-1]).float()


def _noise_shape(name: str, config: Any) -> tuple[int, ...]:
    if name == "input_values":
        return 1, 16000
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    if name == "input_features" and hasattr(config, "input_feat_per_channel"):
        return 1, 200, config.input_feat_per_channel
    if name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        return 1, config.num_channels, config.image_size, config.image_size
    raise CommandError(f"the model takes {name}, which this command cannot make up")
