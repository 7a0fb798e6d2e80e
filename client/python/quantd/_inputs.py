"""Makes up the arguments of a transformers model from a run of tokens."""

import inspect
from typing import Any

import torch

from quantd._models import CommandError

_SAMPLES = 16000  # A second of sound.
_FRAMES = 200
_PATCHES = 16


def _setting(config: Any, *names: str) -> Any:
    """From the config of a model's encoder or tower, or else from its own."""
    inner = ("encoder", "encoder_config", "vision_config", "audio_config")
    configs = [*(getattr(config, key, None) for key in inner), config]
    values = (getattr(one, name, None) for one in configs for name in names)
    return next((value for value in values if value), None)


def _noise_shape(name: str, config: Any) -> tuple[int, ...]:
    if name in ("input_values", "inputs"):
        return 1, _SAMPLES
    if name == "input_features":
        widths = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        if hasattr(config, "num_mel_bins"):  # Whisper takes one length, with time last.
            return 1, config.num_mel_bins, 2 * config.max_source_positions
        if width := _setting(config, *widths):
            return 1, _FRAMES, width
    if name == "pixel_values" and (size := _setting(config, "image_size")):
        sides = (size, size) if isinstance(size, int) else size
        return 1, _setting(config, "num_channels") or 3, *sides
    raise CommandError(f"the model takes {name}, which this command cannot make up")


def _noise(name: str, model: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    if name == "flattened_patches":  # Each starts with its row and its column.
        width = _setting(model.config, "patch_embed_hidden_size")
        noise = torch.randn(1, _PATCHES, 2 + width, generator=generator)
        noise[..., :2] = 1
    else:
        noise = torch.randn(_noise_shape(name, model.config), generator=generator)
    return noise.to(model.device, model.dtype)


def outputs_of(model: Any, window: list[int], **inputs: Any) -> Any:
    """The logits for some tokens, or without a head the last hidden states, as [places, width].

    A decoder gets the tokens too. A model that needs sound or an image gets noise, the same each
    time. `inputs` replace what would be made up.
    """
    takes, main = inspect.signature(model.forward).parameters, model.main_input_name
    ids = torch.tensor([window], device=model.device)
    names = ["input_ids", "qformer_input_ids"]
    if model.config.is_encoder_decoder:
        names.append("decoder_input_ids")
    made: dict[str, Any] = {name: ids for name in names if name in takes}
    is_tokens = main in ("input_ids", "inputs") and "input_ids" in takes
    if not is_tokens and main not in inputs:
        made[main] = _noise(main, model)
    if "use_cache" in takes:
        made["use_cache"] = False
    with torch.no_grad():
        result = model(**made | inputs)
    values = result["logits"] if "logits" in result else result[0]
    return values.reshape(-1, values.shape[-1]).float()
