"""What some models need besides the inputs that `quantctl evaluate` makes up."""

import torch

from quantd._inputs import outputs_of

TOKENS = list(range(5, 37))
_COUNT = len(TOKENS)


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _further_inputs(model):
    config, ids = model.config, torch.tensor([TOKENS])
    match config.model_type:
        case "blt":
            return {"patch_lengths": torch.full((1, _COUNT // 4), 4)}
        case "diffusion_gemma" | "musicgen_melody":
            return {"decoder_input_ids": ids}
        case "gemma4_assistant" | "gemma4_unified_assistant":
            shared = {}
            for layer, kind in zip(model.model.layers, config.text_config.layer_types, strict=True):
                shared[kind] = [_noise(1, 2, _COUNT, layer.self_attn.head_dim).to(model.dtype)] * 2
            states = _noise(1, _COUNT, 2 * config.backbone_hidden_size)
            return {"inputs_embeds": states, "shared_kv_states": shared}
        case "idefics":
            mask = torch.ones(1, _COUNT, 1)
            return {"pixel_values": _noise(1, 1, 3, 224, 224), "image_attention_mask": mask}
        case "instructblipvideo":
            return {"pixel_values": _noise(1, 1, 3, 224, 224)}
        case "kosmos-2":
            mask = torch.arange(_COUNT).reshape(1, -1) < config.latent_query_num
            return {"image_embeds_position_mask": mask}
        case "kyutai_speech_to_text":
            return {"input_ids": torch.stack([ids, ids], -1)}
        case "pi0":
            actions = _noise(1, config.chunk_size, config.max_action_dim)
            inputs = {"state": _noise(1, config.max_state_dim), "timestep": torch.ones(1)}
            inputs |= {"pixel_values": _noise(1, 1, 3, 224, 224), "noise": actions}
            inputs["pixel_attention_mask"] = torch.zeros(1, 1, dtype=torch.bool)
            return inputs | {"attention_mask": torch.ones_like(ids)}
        case "udop":
            return {"bbox": torch.zeros(1, _COUNT, 4)}
        case "voxtral_realtime":
            frames = _COUNT * config.audio_length_per_tok
            return {"input_features": _noise(1, config.audio_config.num_mel_bins, frames)}
    return {}


def logits_of(model):
    inputs = _further_inputs(model)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.is_floating_point():
            inputs[name] = value.to(model.dtype)
    return outputs_of(model, TOKENS, **inputs)
