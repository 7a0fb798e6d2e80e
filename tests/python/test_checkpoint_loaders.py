"""What is written for which loader, and what the report says of each. tests/loaders runs them."""

import json
import re

import numpy as np
import pytest

from models import (
    config_of,
    linear_layers,
    llama,
    load,
    parent,
    random_tensors,
    write_model,
    write_statistics,
)

BLOCK = "model.layers.0"
ATTENTION = {f"{BLOCK}.self_attn.{own}_proj.weight": (128, 128) for own in "qkvo"}


@pytest.fixture
def quantize(quantctl, rng, tmp_path, out):
    """Returns the report, or the refusal, for a random model of these shapes."""

    def run_it(shapes, flags, status=0, **config):
        tensors = random_tensors(rng, shapes)
        model = write_model(tmp_path / str(rng.integers(1 << 40)), tensors, **config)
        layers = {parent(name): np.ones((1, shape[-1])) for name, shape in shapes.items()}
        more = ["--force", "--json", "--stats", write_statistics(tmp_path / "stats", layers)]
        text = quantctl("quantize", model, out, *more, "--scheme", *flags.split(), status=status)
        return text if status else json.loads(text) | {"input": tensors}

    return run_it


def outcomes(report):
    return " ".join(verdict["outcome"] for verdict in report["loaders"].values())


def quantized(report):
    return {parent(row["name"]) for row in report["tensors"] if "scheme" in row}


def declares(folder, module):
    """As compressed-tensors matches names."""

    def matches(targets):
        return any(re.match(t[3:], module) if t[:3] == "re:" else t == module for t in targets)

    config = config_of(folder)
    targets = [target for group in config["config_groups"].values() for target in group["targets"]]
    assert "Linear" not in targets
    assert not (matches(targets) and matches(config["ignore"]))
    return matches(targets)


def shapes_of(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def experts_apart(blocks=1):
    names = [f"{e}.{part}_proj" for e in range(2) for part in ("gate", "up", "down")]
    return {
        f"model.layers.{i}.mlp.experts.{n}.weight": (256, 256) for i in range(blocks) for n in names
    }


def test_the_config_names_what_is_quantized_and_nothing_else(quantize, out):
    shapes = {"model.decoder.embed_tokens.weight": (512, 128)}
    shapes |= {f"model.decoder.layers.{i}.fc1.weight": (256, 128) for i in range(12)}
    report = quantize(shapes, "w4a16 --exclude layers.1", model_type="whisper")
    assert outcomes(report) == "loads loads loads"
    modules = [*map(parent, shapes), "proj_out", "model.decoder.layers.0.unheard_of"]
    assert {module for module in modules if declares(out, module)} == quantized(report)
    assert len(quantized(report)) == 11
    assert "proj_out" in config_of(out)["ignore"]


def test_the_config_survives_renaming_and_fusing(quantize, out):
    roots = ["language_model.model", "vision_tower.vision_model.encoder"]
    names = [f"layers.{i}.self_attn.{own}_proj" for i in range(2) for own in "qkv"]
    shapes = {f"{root}.{name}.weight": (128, 128) for root in roots for name in names}
    quantize(shapes, "w4a16 --exclude layers.0", model_type="llava")
    for own in ("q_proj", "qkv_proj"):
        for root in ("model.language_model", "language_model.model"):
            assert declares(out, f"{root}.layers.1.self_attn.{own}")
            assert not declares(out, f"{root}.layers.0.self_attn.{own}")
        assert not declares(out, f"model.vision_tower.encoder.layers.1.self_attn.{own}")

    quantize({"encoder.layer.0.intermediate.dense.weight": (8, 128)}, "w4a16", model_type="vit")
    assert declares(out, "vit.layers.0.mlp.fc1")


@pytest.mark.parametrize("excluded", ["experts", "shared_expert"])
def test_the_config_tells_experts_from_layers_with_their_last_names(quantize, out, excluded):
    shared = {f"{BLOCK}.mlp.shared_expert.{own}_proj.weight": (8, 128) for own in ("gate", "up")}
    shapes = shared | experts_apart()
    report = quantize(shapes, f"fp8 --exclude {excluded}", model_type="qwen2_moe")
    assert {layer for layer in map(parent, shapes) if declares(out, layer)} == quantized(report)


STACKS = {"mlp.experts.gate_up_proj": (3, 512, 128), "mlp.experts.down_proj": (3, 128, 256)}
TURNED = {name: (e, k, n) for name, (e, n, k) in STACKS.items()}
GPT_OSS = TURNED | {
    "mlp.experts.gate_up_proj_bias": (3, 512),
    "mlp.experts.down_proj_bias": (3, 128),
}
GRANITE = {
    "block_sparse_moe.input_linear.weight": (3, 512, 128),
    "block_sparse_moe.output_linear.weight": (3, 128, 256),
}


def renamed(stacks, block):
    return {name.replace("mlp.", block): shape for name, shape in stacks.items()}


@pytest.mark.parametrize(
    ("config", "stacks", "flags", "written"),
    [
        ("qwen3_5_moe", STACKS, "w8a16", "mlp.experts.2.up_proj.weight_packed"),
        (
            "llama4_text",
            renamed(TURNED, "feed_forward."),
            "w8a16",
            "feed_forward.experts.2.up_proj.weight_packed",
        ),
        ("gpt_oss", GPT_OSS, "mxfp4", "mlp.experts.gate_up_proj_blocks"),
        ("gpt_oss", GPT_OSS, "w8a16 --for vllm", "mlp.experts.2.w13_weight_packed"),
        ("qwen3_vl_moe", TURNED, "w8a16 --for sglang", "mlp.experts.2.up_proj.weight_packed"),
        ("granitemoe", GRANITE, "fp8 --for vllm", "block_sparse_moe.experts.2.up_proj.weight"),
        ("gemma4_text", renamed(STACKS, ""), "fp8 --for vllm", "experts.2.up_proj.weight"),
        ("mistral3 mistral4", STACKS, "fp8 --for vllm", "mlp.experts.2.up_proj.weight"),
        ("novel", STACKS, "fp8 --for vllm", "mlp.experts.2.up_proj.weight"),
    ],
)
def test_stacked_experts_are_quantized_and_come_back(
    quantize, quantctl, out, tmp_path, config, stacks, flags, written
):
    outer, _, inner = config.partition(" ")
    config = {"model_type": outer} | ({"text_config": {"model_type": inner}} if inner else {})
    shapes = ATTENTION | {f"{BLOCK}.{name}": shape for name, shape in stacks.items()}
    shapes[f"{BLOCK}.self_attn.q_proj.weight"] = shapes[f"{BLOCK}.self_attn.k_proj.weight"] = (
        8,
        128,
    )
    shapes[f"{BLOCK}.self_attn.v_proj.weight"] = (8, 128)
    if "--for" in flags:
        assert "--for vllm" in quantize(shapes, flags.split()[0], status=1, **config)
    report = quantize(shapes, flags, **config)
    assert report["share_changed"] > 0.9
    assert f"{BLOCK}.{written}" in load(out)

    quantctl("dequantize", out, tmp_path / "floats")
    floats = load(tmp_path / "floats")
    assert shapes_of(floats) == shapes
    assert json.loads((tmp_path / "floats/config.json").read_text()) == config
    for name, tensor in report["input"].items():
        error = np.linalg.norm(floats[name].astype("f4") - tensor) / np.linalg.norm(
            tensor.astype("f4")
        )
        assert error < (0.13 if flags == "mxfp4" else 0.03), name


def test_the_experts_of_gpt_oss_are_put_with_their_biases(quantize, quantctl, client, out):
    shapes = {f"{BLOCK}.{name}": shape for name, shape in GPT_OSS.items()}
    tensors = quantize(shapes, "w4a16 --for vllm", model_type="gpt_oss")["input"]
    quantctl("put", out)
    y = client.gemm(np.zeros((1, 256), "f4"), client.get(f"{BLOCK}.mlp.experts.2.w2"))
    np.testing.assert_array_equal(y[0], tensors[f"{BLOCK}.mlp.experts.down_proj_bias"][2])


def test_leaving_most_layers_alone_must_be_asked_for(quantize):
    shapes = ATTENTION | {f"{BLOCK}.ffn.experts.mlp.w1": (1024, 128)}
    assert "67%" in quantize(shapes, "w4a16", status=1, model_type="dbrx")
    assert len(quantized(quantize(shapes, "w4a16 --exclude experts", model_type="dbrx"))) == 4
    assert "67%" in quantize(shapes, "w4a16", status=1)
    embedded = ATTENTION | {"model.embed_tokens.weight": (4096, 128)}
    assert quantize(embedded, "w4a16", model_type="llama")["share_changed"] < 0.2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("w4a16", "loads loads loads"),
        ("fp8 --layout fp8", "loads loads loads"),
        ("fp8 --static-inputs", "loads rejects rejects"),
        ("fp8 --group-size -2", "loads rejects rejects"),
        ("fp8 --group-size -2 --static-inputs", "loads loads loads"),
        ("fp8 --layout fp8 --static-inputs", "loads rejects rejects"),
        ("w8a16 --asymmetric", "rejects rejects rejects"),
        ("w8a8 --for vllm", "rejects loads rejects"),
        ("w8a8 --static-inputs --for quantd", "rejects rejects rejects"),
        ("nvfp4a16 --for vllm", "rejects loads loads"),
        ("mxfp4 --for transformers", "loads loads misreads"),
        ("mxfp4afp8 --for vllm", "loads loads misreads"),
        ("w4a16 --exclude experts", "loads loads loads"),
        ("w4a16 --exclude layers.1 --for transformers", "loads loads loads"),
    ],
)
def test_the_report_says_where_experts_load(quantize, flags, expected):
    report = quantize(ATTENTION | experts_apart(2), flags, model_type="qwen3_moe")
    assert outcomes(report) == expected


@pytest.mark.parametrize(
    ("flags", "loader", "offer"),
    [
        ("nvfp4a16", "transformers", "--for vllm or --for sglang"),
        ("mxfp4", "SGLang", "--for transformers or --for vllm"),
        ("w4a16 --exclude layers.1", "transformers", "--for transformers stacks"),
        ("w4a16 --layout awq", "transformers", "--for vllm"),
        ("fp8 --static-inputs --for vllm", "vLLM", "--for transformers"),
    ],
)
def test_what_a_loader_would_misread_is_refused(quantize, out, flags, loader, offer):
    error = quantize(ATTENTION | experts_apart(2), flags, status=1, model_type="qwen3_moe")
    assert error.startswith(f"quantctl: {loader}")
    assert offer in error
    assert not out.exists()


def test_llama_4s_queries_and_keys_stay_unless_the_loader_reorders_all_their_tensors(quantize):
    shapes = ATTENTION | {f"{BLOCK}.feed_forward.down_proj.weight": (512, 128)}
    for flags, count in [("", 2), ("--for vllm", 5), ("--for vllm --asymmetric", 2)]:
        assert len(quantized(quantize(shapes, f"w4a16 {flags}", model_type="llama4"))) == count


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("qwen3_5", "in_proj_qkv in_proj_z"),
        ("qwen3_5", "in_proj_b in_proj_a"),
        ("", "to_q to_k to_v"),
    ],
)
def test_all_that_servers_fuse_shares_a_tensor_scale(quantize, out, model_type, parts):
    layers = [f"{BLOCK}.linear_attn.{part}" for part in parts.split()]
    quantize({layer + ".weight": (16, 128) for layer in layers}, "nvfp4a16", model_type=model_type)
    assert len({load(out)[layer + ".weight_global_scale"].item() for layer in layers}) == 1


def test_one_tiny_matrix_leaves_the_others_their_groups(quantize):
    tiny = f"{BLOCK}.altup.correction_coefs.weight"
    shapes = dict.fromkeys(ATTENTION, (128, 256)) | {tiny: (4, 4)}
    for flags in ("w4a16", "w4a16 --for quantd", "w4a16 --layout gptq --for quantd"):
        report = quantize(shapes, flags, model_type="gemma3n_text")
        schemes = {row["name"]: row.get("scheme") for row in report["tensors"]}
        assert schemes == dict.fromkeys(ATTENTION, "w4a16 g128") | {tiny: None}


def test_a_diffusers_file_keeps_its_name(quantctl, rng, tmp_path, out):
    model = write_model(tmp_path / "in", random_tensors(rng, ATTENTION))
    (model / "model.safetensors").rename(model / "diffusion_pytorch_model.safetensors")
    quantctl("quantize", model, out, "--scheme", "fp8")
    assert [file.name for file in out.glob("*.safetensors")] == [
        "diffusion_pytorch_model.safetensors"
    ]


@pytest.mark.parametrize("method", ["mse", "gptq"])
def test_no_group_scale_is_negative_unless_the_loader_reads_signs(quantize, out, method):
    for flags, has_negative in [("", False), ("--for vllm", False), ("--for transformers", True)]:
        quantize(ATTENTION, f"w4a16 --method {method} {flags}", model_type="llama")
        assert (load(out)[f"{BLOCK}.self_attn.o_proj.weight_scale"] < 0).any() == has_negative


def test_fp8_without_whole_blocks_has_the_names_of_its_loader(quantize, out):
    shapes = {f"{BLOCK}.self_attn.o_proj.weight": (576, 576)}
    for flags, name in [("", "weight_scale_inv"), ("--for vllm", "weight_scale")]:
        report = quantize(shapes, f"fp8 --layout fp8 {flags}", model_type="llama")
        assert load(out)[f"{BLOCK}.self_attn.o_proj.{name}"].shape == ()
        assert outcomes(report) == ("rejects loads loads" if flags else "loads rejects loads")
    assert "blocks" in quantize(shapes, "fp8 --layout fp8 --group-size 128", 1, model_type="llama")


def test_a_tied_head_may_be_excluded_but_not_included(quantize, rng):
    shapes = shapes_of(llama(rng, layers=1))
    del shapes["lm_head.weight"]
    config = {"model_type": "llama", "tie_word_embeddings": True}
    report = quantize(shapes, "w4a16 --exclude lm_head", **config)
    assert quantized(report) == set(linear_layers(shapes))
    assert "tied" in quantize(shapes, "w4a16 --include lm_head", status=1, **config)
    assert "embedding" in quantize(shapes, "w4a16 --include embed_tokens", status=1, **config)


def test_transformers_is_stopped_where_it_would_go_on_with_random_weights(quantize, out):
    for flags, is_stopped in [("w4afp8", True), ("w4a16", False)]:
        report = quantize(ATTENTION, flags, model_type="llama")
        assert ("transformers_weights" in (out / "config.json").read_text()) == is_stopped
        assert outcomes(report).startswith("rejects") == is_stopped


def test_layers_that_transformers_cannot_load_packed_get_fp8_weights_if_they_are_few(quantize, out):
    mixer = "backbone.layers.0.mixer"
    shapes = {f"{mixer}.in_proj.weight": (512, 128), f"{mixer}.out_proj.weight": (128, 256)}
    for scheme in ("w4a16", "nvfp4a16"):
        assert outcomes(quantize(shapes, scheme, model_type="mamba2")) == "loads loads loads"
        assert load(out)[f"{mixer}.out_proj.weight"].dtype.name == "float8_e4m3fn"
        assert f"{mixer}.in_proj.weight_packed" in load(out)
        groups = config_of(out)["config_groups"].values()
        assert [group["input_activations"] for group in groups] == [None, None]
    assert quantized(quantize(shapes, "w8a16", model_type="mamba2")) == {f"{mixer}.in_proj"}
    quantize(shapes, "w4a16 --for vllm", model_type="mamba2")
    assert f"{mixer}.out_proj.weight_packed" in load(out)


@pytest.mark.parametrize(
    ("model_type", "layer", "flags", "expands"),
    [
        ("novel", "h.0.mlp.up", "w4a16", True),
        ("novel", "h.0.mix_weight", "w4a16", False),
        ("falcon", "h.0.mlp.dense_h_to_4h", "nvfp4a16", True),
        ("falcon", "h.0.mlp.dense_h_to_4h", "fp8", False),
        ("llama", "layers.0.mlp.up_proj", "w4a16", False),
        ("whisper", "encoder.layers.0.fc1", "fp8", True),
    ],
)
def test_transformers_is_told_to_expand_as_it_loads_where_it_would_fail_otherwise(
    quantize, out, model_type, layer, flags, expands
):
    quantize({layer + ".weight": (128, 128)}, flags, model_type=model_type)
    assert config_of(out).get("dequantize", False) == expands


def test_a_mixture_of_schemes_comes_with_a_note_on_generate(quantize, out):
    shapes = {"encoder.layers.0.fc1.weight": (128, 128), "encoder.layers.0.fc2.weight": (128, 100)}
    assert "`generate`" in " ".join(quantize(shapes, "w4a16", model_type="whisper")["notes"])
    assert "dequantize" not in config_of(out)


@pytest.mark.parametrize("settings", [{"torch_dtype": "float16"}, {"dtype": "float32"}])
def test_fp4_is_declared_bfloat16_for_transformers_until_it_is_dequantized(
    quantize, quantctl, out, tmp_path, settings
):
    config = {"model_type": "llama", **settings}
    assert outcomes(quantize(ATTENTION, "mxfp4 --for vllm", **config)).startswith("rejects loads")
    assert "bfloat16" not in (out / "config.json").read_text()
    assert outcomes(quantize(ATTENTION, "nvfp4a16", **config)) == "loads loads loads"
    written = json.loads((out / "config.json").read_text())
    assert {written[key] for key in ("dtype", *settings)} == {"bfloat16"}
    quantctl("dequantize", out, tmp_path / "floats")
    assert json.loads((tmp_path / "floats/config.json").read_text()) == config
    assert {t.dtype.name for t in load(tmp_path / "floats").values()} == {*settings.values()}


def test_blocks_that_do_not_divide_the_inputs_are_said_to_be_rejected(quantize):
    shapes = {f"{BLOCK}.self_attn.o_proj.weight": (128, 576)}
    report = quantize(shapes, "fp8 --group-size 128", model_type="llama")
    assert outcomes(report) == "rejects rejects rejects"


def test_an_architecture_of_a_later_transformers_has_its_names(quantize, out):
    shapes = {f"transformer.h.0.mlp.c_fc_{i}.weight": (128, 128) for i in range(2)}
    verdict = quantize(shapes, "w4a16", model_type="exaone")["loaders"]["transformers"]
    assert (verdict["outcome"], "later" in verdict["why"]) == ("unknown", True)
    assert declares(out, "model.layers.0.mlp.gate_proj")


def test_statistics_fit_experts_whatever_their_block_is_called(quantctl, rng, tmp_path, out):
    shapes = {f"{BLOCK}.block_sparse_moe.experts.0.w1.weight": (8, 128)}
    inputs = {f"{BLOCK}.mlp.experts.0.gate_proj": np.full((1, 128), 448.0)}
    flags = ["--static-inputs", "--stats", write_statistics(tmp_path / "stats", inputs)]
    model = write_model(tmp_path / "in", random_tensors(rng, shapes))
    quantctl("quantize", model, out, "--scheme=fp8", *flags)
    assert load(out)[f"{BLOCK}.block_sparse_moe.experts.0.w1.input_scale"] == 1


def test_codes_take_a_byte_each_only_where_transformers_needs_that(
    quantize, quantctl, out, tmp_path
):
    layer = "encoder.block.0.layer.0.SelfAttention.o"
    quantize({layer + ".weight": (128, 256)}, "w4a16", model_type="t5")
    stored = load(out)
    quantctl("dequantize", out, tmp_path / "floats")
    expected = stored[layer + ".weight"].astype("f4") * stored[layer + ".weight_scale"].repeat(
        128, 1
    )
    floats = load(tmp_path / "floats")[layer + ".weight"]
    np.testing.assert_array_equal(floats, expected.astype(floats.dtype))
    quantize({layer + ".weight": (128, 256)}, "w4a16 --for quantd", model_type="t5")
    assert layer + ".weight_packed" in load(out)
