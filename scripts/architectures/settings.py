"""What a small model needs besides its shrunk default config, by model_type.

Settings under `text` go to the language model, also where another architecture holds it.
"""

from typing import Any

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
_GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 384}
_HALF_ROTARY = {"rope_parameters": {"partial_rotary_factor": 0.5}}

SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {1225: 128}},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "codegen": {"n_head": 4},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": 512, "pad_token_id": 1},
    "esmc": {"head_dim": 128},
    "florence2": {"vision_config": {"embed_dim": [32, 32, 32, 32], "num_groups": [4, 4, 4, 4]}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA4 | _EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "glm4v_text glm_ocr_text": _HALF_ROTARY,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense ministral": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "nemotron": {"num_key_value_heads": 2},
    "step3p5 step3p7_text": {"sliding_window": 16},
    "xlnet": {"d_head": 128},
    "xmod": {"default_language": "en_XX"},
}
