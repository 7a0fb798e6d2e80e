"""Small random models of transformers' architectures, built from their default configs."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from architectures.settings import CLASSES, SETTINGS

LANGUAGE_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
)
VOCABULARY = 512
_MOST_PARAMETERS = 60_000_000
_DEPTH = r"(n|num)_(?!dense)(\w+_)?(layers?|blocks)|\w*(en|de)coder_layers|depth|layers"
_DROPPED = "label|per_layer_config"  # The config makes these anew.
# A setting whose whole name matches is lowered to the size. The first match counts.
_SIZES = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"(moe|expert|shared_expert|moe_shared_expert)_(intermediate|ffn_hidden)_(size|dim)": 384,
    r"\w*(intermediate_(size|dim)|ffn?_(hidden_)?(dim|size)|mlp_dim)\w*|d_ff|dff|[nd]_inner": 512,
    r"hidden_size_per_layer_input|\w+_lora_rank": 128,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_(size|dim))|d_model|n_embd|dim|emb_dim": 256,
    r"lru_width|word_embed_proj_dim|projection_dim|output_dim|d_embed": 256,
    r"hidden_size_global": 256,
    r"hc_lowrank": 32,
    r"linear_num_\w+_heads|\w*(attention|key_value|kv|query)_heads|(n|num)_heads?|index_n_heads": 2,
    r"(n|num)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"chunk_size|mamba_chunk_size": 16,
    r"max_position_embeddings|n_positions": 2048,
}


def class_names(model_type: str, tasks: tuple[str, ...] = LANGUAGE_TASKS) -> list[str]:
    """The classes that transformers has for these tasks, without repeats."""
    found = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    names = [names[model_type] for names in found if model_type in names]
    if names and model_type in CLASSES:
        return [CLASSES[model_type]]
    return list(dict.fromkeys(name if isinstance(name, str) else name[0] for name in names))


def language_types() -> list[str]:
    """Every causal, image-text, sequence-to-sequence and masked architecture."""
    return sorted(name for name in transformers.CONFIG_MAPPING if class_names(name))


def _kept_layers(settings: dict[str, Any], depth: int) -> list[int]:
    """The first layer of each kind, and at least two."""
    lists = [v for k, v in settings.items() if isinstance(v, list) and len(v) == depth]
    kinds = {repr([v[i] for v in lists]): i for i in reversed(range(depth))}
    return sorted({0, 1, *sorted(kinds.values())[:4]})


def _at_most(value: Any, size: int | None) -> Any:
    if size and isinstance(value, list):
        return [_at_most(one, size) for one in value]
    return min(value, size) if size and type(value) is int else value


def _shrink(settings: dict[str, Any], tokens: dict[int, int]) -> None:
    for key in [key for key in settings if not isinstance(key, str) or re.search(_DROPPED, key)]:
        del settings[key]
    depths = {k: v for k, v in settings.items() if re.fullmatch(_DEPTH, k) and type(v) is int}
    for depth in {depth for depth in depths.values() if depth > 2}:
        kept = _kept_layers(settings, depth)
        for key, value in settings.items():
            if depths.get(key) == depth:
                settings[key] = len(kept)
            elif isinstance(value, list) and len(value) == depth and "section" not in key:
                settings[key] = [value[i] for i in kept]
    for key, value in settings.items():
        if isinstance(value, dict):
            _shrink(value, tokens)
        elif re.search(r"token_(id|index)$|^(pad|bos|eos)_index$", key):
            first = value[0] if isinstance(value, list) else value
            if isinstance(first, int) and first >= VOCABULARY:
                settings[key] = tokens.setdefault(first, VOCABULARY - 1 - len(tokens))
        elif key not in depths:
            sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
            settings[key] = _at_most(value, next(sizes, None))


def _update(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    """Changes nested settings too. Those of `text` go to the language model, wherever it is."""
    for key, value in changes.items():
        if key == "text":
            _update(settings.get("text_config") or settings, value)
        elif isinstance(value, dict) and isinstance(settings.get(key), dict):
            _update(settings[key], value)
        else:
            settings[key] = copy.deepcopy(value)


def tiny_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    try:
        settings = kind().to_dict()
    except Exception:  # It has no defaults for its parts, or its own checks refuse them.
        settings = {}
    _shrink(settings, {})
    text_type = (settings.get("text_config") or {}).get("model_type")
    for types, changes in SETTINGS.items():
        if model_type in types.split():
            _update(settings, changes)
        elif text_type in types.split():
            _update(settings, {"text": changes.get("text", changes)})
    return kind.from_dict(settings)


def skeleton(class_name: str, config: Any) -> Any:
    """A model without numbers."""
    with torch.device("meta"):
        return getattr(transformers, class_name)._from_config(copy.deepcopy(config))


def tiny_model(model_type: str, config: Any = None) -> Any:
    """In bfloat16. Every matrix is drawn anew, since some start as zeros and would hide a fault."""
    name, config = class_names(model_type)[0], config or tiny_config(model_type)
    size = sum(parameter.numel() for parameter in skeleton(name, config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim in (2, 3) and parameter.is_floating_point():
                parameter.normal_(0, 0.02)
    return model.to(torch.bfloat16).eval()
