"""What a small model needs besides its shrunk default config, by model_type.

Settings under `text` go to the language model, also where another architecture holds it.
"""

from typing import Any

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16}
_GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 384}
_HALF_ROTARY = {"rope_parameters": {"partial_rotary_factor": 0.5}}
_COMPASS_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_ASSISTANT = _GEMMA4 | {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
_ASSISTANT |= {"num_kv_shared_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_BLT_HEADS = {f"{part}_config": {"head_dim": 128} for part in ("patcher", "decoder")}
_SMALL_CODEC = {"num_filters": 2, "depths": [1] * 7}
_SMALL_VIT = {"embed_dim": 64}
# As in the real models, the shared block is small beside the many others.
_ZAMBA_LAYERS = ["linear_attention"] * 22 + ["hybrid"] * 2
_ZAMBA = {"num_hidden_layers": 24, "layers_block_type": _ZAMBA_LAYERS, "mamba_expand": 4}
_ZAMBA |= {"attention_hidden_size": 512, "attention_head_dim": 256}

# Where checkpoints have another class than the one that transformers lists for the task.
CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
    "shieldgemma2": "ShieldGemma2ForImageClassification",
}

SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {1225: 128}},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 3, "qformer_config": {"encoder_hidden_size": 256}},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False} | _BLT_HEADS,
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dia": {"decoder_config": {"num_channels": 1}, "delay_pattern": [0]},
    "diffusion_gemma": {"text": _GEMMA4 | _EXPERTS, "canvas_length": 32},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 3}, "vq_config": {"base_channels": 32}},
    "esm": {"vocab_size": 512, "pad_token_id": 1},
    "esmc": {"head_dim": 128},
    "fast_vlm": {"vision_config": {"architecture": "fastvit_t8"}},
    "florence2": {"vision_config": {"embed_dim": [32, 32, 32, 32], "num_groups": [4, 4, 4, 4]}},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 64}},
    "gemma3n": {"vision_config": {"architecture": "test_resnet"}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_assistant": {"text_config": _ASSISTANT | _NO_LAYER_INPUTS, "backbone_hidden_size": 256},
    "gemma4_text": _GEMMA4 | _EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_assistant": {"text": _ASSISTANT},
    "gemma4_unified_text": _GEMMA4,
    "glm4v_text glm_ocr_text": _HALF_ROTARY,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense ministral": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "hunyuan_vl": {"text": {"head_dim": 128, "rope_parameters": {"mrope_section": [16] * 4}}},
    "instructblip": {"image_token_index": 3},
    "instructblipvideo": {"video_token_index": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kosmos-2": {"latent_query_num": 4},
    "janus": {"vq_config": {"base_channels": 32, "num_embeddings": 512}},
    "kyutai_speech_to_text": {"num_codebooks": 1, "codec_config": {"upsample_groups": 256}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_spark": {"audio_config": {"hidden_sizes": [32, 32, 32, 32]}},
    "musicgen musicgen_melody": {"decoder": {"num_codebooks": 1}},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"d_latents": 256, "num_self_attends_per_block": 2, "max_position_embeddings": 32},
    "perception_lm": {"vision_config": {"architecture": "test_vit", "model_args": _SMALL_VIT}},
    "pix2struct": {"text_config": {"d_kv": 128}, "vision_config": {"d_kv": 128}},
    "qwen4_exp_text": _INDEXER,
    "shieldgemma2": {"yes_token_index": 3, "no_token_index": 4},
    "step3p5 step3p7_text": {"sliding_window": 16},
    "vibevoice": dict.fromkeys(("audio_config", "semantic_model_config"), _SMALL_CODEC),
    "vibevoice_asr": {
        f"{k}_tokenizer_encoder_config": _SMALL_CODEC for k in ("acoustic", "semantic")
    },
    "xlnet": {"d_head": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [22, 23], "mamba_headdim": 128},
}
