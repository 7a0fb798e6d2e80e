"""What no script can derive. Each fact about a server was read in its source."""

from typing import Any

from quantd._architectures import expand

_LLAMA4_QK = ["layers.*.self_attn.{k_proj,q_proj}"]
_GPT_OSS_STACKS = {
    "layers.*.mlp.experts.down_proj": {"parts": ["w2"], "transposed": True},
    "layers.*.mlp.experts.gate_up_proj": {"parts": ["w13"], "transposed": True},
}

# By model_type. The keys replace those that were derived.
_FACTS: dict[str, dict[str, Any]] = {
    "llama llama4 llama4_text smollm3": {"family": "Llama"},
    "qwen2 qwen3 qwen2_moe qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe": {"family": "Qwen"},
    "mistral ministral mistral3 mixtral": {"family": "Mistral"},
    "gpt2 openai-gpt": {"family": "GPT-2"},
    "bert roberta xlm-roberta distilbert": {"family": "BERT"},
    # permute_qk_weight_for_rotary
    "llama4 llama4_text": {"permuted": _LLAMA4_QK},
    # Its gate and up rows alternate. vLLM takes an expert's as w13 and w2.
    "gpt_oss": {"stacks": _GPT_OSS_STACKS, "mxfp4_stacks": True},
    # Their load_weights take experts.N.gate_proj and so on.
    "gemma4 gemma4_text gpt_oss granitemoe granitemoehybrid granitemoeshared mistral4 qwen3_vl_moe "
    "qwen3_vl_moe_text": {"servers_split_stacks": True},
    # They take weight_scale_inv and activation_scale for a whole tensor.
    "mistral3": {"vllm_renames_scales": True},
    "llama mistral ministral3 mistral3": {"sglang_renames_scales": True},
    # transformers fails as it deals quantized experts out to text and vision.
    "ernie4_5_vl_moe": {"needs_float_experts": True},
    # Its layers are FalconLinear, and optimum replaces only Linear itself.
    "falcon": {"subclasses_linear": True},
    # It gives a buffer the model's type as it runs, and compressed-tensors keeps that in float32.
    "ctrl": {"recasts_buffer": True},
    # The w1 and w2 that vLLM builds in floats are those of a vision tower.
    "deepseek_v4": {"floats_in_vllm": []},
}


def add_facts(row: dict[str, Any]) -> None:
    for types, facts in _FACTS.items():
        if row["model_type"] in types.split():
            row |= facts
    # Both servers share DeepSeek's indexer among models, and fuse these two in floats.
    layers = sorted(expand(row.get("linear", [])))
    floats = [layer for layer in layers if layer.endswith(("indexer.wk", "indexer.weights_proj"))]
    for server in ("vllm", "sglang"):
        row[f"floats_in_{server}"] = row.get(f"floats_in_{server}", []) + floats
