"""quantize, convert, dequantize and inspect on whole model folders."""

import itertools
import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest

from models import (
    INDEX,
    config_of,
    contents,
    files_of,
    layer_of,
    linear_layers,
    llama,
    load,
    random_tensors,
    run,
    save,
    write_model,
    write_statistics,
)

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def tensors(rng):
    return llama(rng)


@pytest.fixture
def model(tmp_path, tensors):
    return write_model(tmp_path / "in", tensors, 3, model_type="llama", torch_dtype="bfloat16")


@pytest.fixture
def inputs(tensors, rng):
    """Layers that loaders fuse get the same ones, as in a model."""
    by_width = {k: rng.normal(size=(300, k)).astype("f4") for k in (128, 256)}
    return {name: by_width[tensors[name + ".weight"].shape[1]] for name in linear_layers(tensors)}


@pytest.fixture
def stats(tmp_path, inputs):
    return write_statistics(tmp_path / "stats", inputs)


def relative_error(actual, expected):
    expected = expected.astype("f8")
    return np.linalg.norm(actual.astype("f8") - expected) / np.linalg.norm(expected)


def reasons(report):
    return {t["name"]: t["left_alone"] for t in json.loads(report)["tensors"] if "left_alone" in t}


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4"], ids=["f16", "bf16", "f32"])
def test_a_sharded_folder_becomes_a_whole_folder(client, rng, tmp_path, out, dtype):
    tensors = llama(rng, dtype)
    model = write_model(tmp_path / "in", tensors, 3, model_type="llama", zeta=1, alpha=[2.5])
    report = json.loads(run("quantctl", "quantize", model, out, "--scheme", "w4a16", "--json"))

    expected = dict(tensors)
    rows = {row["name"]: row for row in report["tensors"]}
    for layer in linear_layers(tensors):
        w = expected.pop(layer + ".weight")
        q = client.quantize(w, "w4a16", method="mse", positive_scales=True)
        expected |= {f"{layer}.{n}": t for n, t in client.pack(q, "compressed_tensors").items()}
        error = relative_error(client.dequantize(q, dtype="float32"), w)
        assert rows[layer + ".weight"]["relative_rms_error"] == pytest.approx(error, rel=1e-5)
    assert contents(load(out)) == contents(expected)
    assert rows.keys() == tensors.keys()
    assert report["bytes_after"] == sum(t.nbytes for t in expected.values())
    kept = sum(t.nbytes for name, t in tensors.items() if name in expected)
    assert report["share_changed"] == pytest.approx(1 - kept / report["bytes_before"])

    index = json.loads((out / INDEX).read_text())
    assert index["metadata"]["total_size"] == report["bytes_after"]
    assert index["weight_map"] == {n: f.name for f in out.glob("*.safetensors") for n in load(f)}
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    config = json.loads((out / "config.json").read_text())
    assert list(config) == ["model_type", "zeta", "alpha", "quantization_config"]
    assert config_of(out)["ignore"] == ["lm_head"]
    assert config_of(out)["config_groups"]["group_0"]["weights"]["group_size"] == 128
    assert set(tmp_path.iterdir()) == {model, out}


def test_the_bytes_do_not_depend_on_how_the_work_overlaps(quantctl, model, tmp_path):
    ways = [["--jobs", "1"], ["--jobs", "16"], ["--max-memory", "1", "--no-fsync"]]
    for i, flags in enumerate(ways):
        quantctl("quantize", model, tmp_path / str(i), "--scheme", "nvfp4a16", *flags)
    assert files_of(tmp_path / "0") == files_of(tmp_path / "1") == files_of(tmp_path / "2")


def test_every_tensor_is_aligned_for_readers_that_map_the_file(quantctl, rng, tmp_path, out):
    odd = {
        "a": np.ones(3, "u1"),
        "b": np.ones(3, "f2"),
        "c": np.ones(3, "f4"),
        "d": np.ones(3, "i8"),
    }
    odd['"\\\n' * 99] = np.ones(0, "u1")
    source = save(odd | random_tensors(rng, {"b.x.weight": (3, 48)}), tmp_path / "in")
    quantctl("quantize", source, out, "--scheme", "nvfp4a16")
    data = out.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    result = load(out)
    for name, entry in json.loads(data[8:start]).items():
        assert (start + entry["data_offsets"][0]) % result[name].itemsize == 0
    assert contents({name: result[name] for name in odd}) == contents(odd)


@pytest.mark.parametrize(
    ("scheme", "group_size"), [("w4a16", 128), ("w4a8", 128), ("fp8", 128), ("mxfp4", 32)]
)
def test_a_matrix_that_travels_in_bands_is_that_of_one_call(
    quantctl, client, rng, tmp_path, out, scheme, group_size
):
    w = rng.standard_normal((1088, 2048), "f4") * np.linspace(0.01, 0.1, 1088, dtype="f4")[:, None]
    flags = ["--scheme", scheme, "--group-size", str(group_size), "--method", "rtn", "--json"]
    report = json.loads(quantctl("quantize", save({"weight": w}, tmp_path / "in"), out, *flags))
    q = client.quantize(w, scheme, group_size=group_size)
    assert contents(load(out)) == contents(client.pack(q, report["layout"]))
    error = q.loss.relative_rms_error
    assert report["tensors"][0]["relative_rms_error"] == pytest.approx(error, rel=1e-5)

    w[1080, 7] = np.inf
    save({"weight": w}, tmp_path / "in")
    assert "[1080, 7]" in quantctl("quantize", tmp_path / "in", out, "--force", *flags, status=1)


def form(flags, layout, scheme, **config):
    return pytest.param(flags.split(), layout, scheme, config, id=flags)


CT = "compressed_tensors"
FORMS = [
    form("w4a16 --asymmetric", CT, "w4a16 g128 asymmetric", format="pack-quantized"),
    form("w8a16 --group-size 32", CT, "w8a16 g32", format="pack-quantized"),
    form("w8a8", CT, "w8a8", format="int-quantized"),
    form("w8a8 --static-inputs", CT, "w8a8 static", format="int-quantized"),
    form("fp8", CT, "fp8 per channel", format="float-quantized"),
    form("fp8 --group-size 128", CT, "fp8 128x128", format="float-quantized"),
    form("nvfp4", CT, "nvfp4", format="nvfp4-pack-quantized"),
    form("nvfp4a16", CT, "nvfp4a16", format="nvfp4-pack-quantized"),
    form("mxfp4", CT, "mxfp4", format="mxfp4-pack-quantized"),
    form("mxfp4afp8", CT, "mxfp4afp8", format="mxfp4-pack-quantized"),
    form("mxfp4afp8 --input-group-size 128", CT, "mxfp4afp8 inputs g128"),
    form("w4a16", "awq", "w4a16 g128 asymmetric", quant_method="awq", zero_point=True, bits=4),
    form("w4a16 --group-size 64", "gptq", "w4a16 g64", group_size=64, sym=True, desc_act=False),
    form("w8a16 --asymmetric", "gptq_v2", "w8a16 g128 asymmetric", bits=8, sym=False),
    form("w4a16 --method gptq --act-order", "gptq", "w4a16 g128 act-order", desc_act=True),
    form("nvfp4 --method rtn", "modelopt", "nvfp4", quant_algo="NVFP4", ignore=["lm_head"]),
    form("fp8 --static-inputs", "modelopt", "fp8 per tensor static", quant_algo="FP8"),
    form("fp8 --method rtn", "fp8", "fp8 128x128", weight_block_size=[128, 128]),
    form("fp8 --group-size -2", "fp8", "fp8 per tensor", activation_scheme="dynamic"),
    form("w4a8", "qqq", "w4a8 g128", quant_method="qqq"),
    form("w4a16 --sparsity 2:4", "marlin_24", "w4a16 g128 2:4", checkpoint_format="marlin_24"),
    form("w4afp8", "fastdeploy", "w4afp8 g128", quant_method="quantd"),
    form("w8a8 --sparsity block", "bsr", "w8a8 block 64", quant_method="quantd"),
]


@pytest.mark.parametrize(("flags", "layout", "scheme", "config"), FORMS)
def test_what_is_written_is_recognised_loaded_and_expanded(
    quantctl, client, tensors, model, stats, out, tmp_path, flags, layout, scheme, config
):
    flags = ["--layout", layout, "--stats", stats, "--json", "--scheme", *flags]
    report = json.loads(quantctl("quantize", model, out, *flags))
    assert config.items() <= config_of(out).items()

    found = json.loads(run("quantctl", "inspect", out, "--json"))
    assert (found["family"], found["layouts"]) == ("Llama", [layout])
    assert found["parameters"] == sum(t.size for t in tensors.values())
    assert {t["name"]: t.get("scheme") for t in found["tensors"]}[UP] == scheme

    quantctl("put", out)
    assert sorted(w.name for w in client.list_weights()) == sorted(linear_layers(tensors))
    quantctl("dequantize", out, tmp_path / "floats", "--dtype", "float32")
    floats = load(tmp_path / "floats")
    assert floats.keys() == tensors.keys()
    for row in report["tensors"]:
        error = relative_error(floats[row["name"]], tensors[row["name"]])
        loss = row.get("relative_rms_error", 0)
        if "scheme" in row and scheme.startswith(("w4a8", "w4afp8")):
            # The report counts the second rounding in Gemm too, which is at most e4m3's.
            assert abs(loss**2 - error**2) < 2.0**-8
        else:
            assert error == pytest.approx(loss, rel=1e-5)
    kept = client.dequantize(client.get(UP), dtype="float32")
    np.testing.assert_array_equal(kept, floats[UP + ".weight"])
    for name in ("config.json", "tokenizer.json"):
        expected = json.loads((model / name).read_text())
        assert json.loads((tmp_path / "floats" / name).read_text()) == expected
    assert {p.name for p in (tmp_path / "floats").iterdir()} == {p.name for p in model.iterdir()}


@pytest.mark.parametrize("size", [0.02, 1e-9])
def test_w4afp8_without_a_config_expands_to_its_exact_weights(
    quantctl, client, rng, tmp_path, out, size
):
    w = rng.normal(0, size, (64, 256)).astype("f4")
    source = save({UP + ".weight": w}, tmp_path / "file")
    quantctl("quantize", source, out, "--scheme", "w4afp8")
    quantctl("put", out)
    quantctl("dequantize", out, tmp_path / "floats")
    exact = client.dequantize(client.get(UP), dtype="float32")
    assert relative_error(exact, w) < 0.15
    np.testing.assert_array_equal(load(tmp_path / "floats")[UP + ".weight"], exact, strict=True)


@pytest.mark.parametrize("as_folder", [True, False], ids=["folder", "file"])
def test_converting_there_and_back_changes_no_byte(quantctl, tensors, model, tmp_path, as_folder):
    source = model if as_folder else save(tensors, tmp_path / "file")
    steps = [tmp_path / name for name in ("first", "awq", "gptq_v2", "compressed_tensors")]
    quantctl("quantize", source, steps[0], "--scheme", "w4a16", "--asymmetric")
    for before, after in itertools.pairwise(steps):
        quantctl("convert", before, after, "--layout", after.name)
    assert UP + ".qweight" in load(steps[1])
    assert contents(load(steps[-1])) == contents(load(steps[0]))
    assert not as_folder or config_of(steps[-1]) == config_of(steps[0])


@pytest.mark.parametrize(
    ("flags", "layout", "advice"),
    [
        ("w4a16 --method gptq --act-order", "awq", "gptq"),
        ("nvfp4a16", "gptq", "modelopt"),
        ("fp8", "fp8", "compressed_tensors"),
        ("fp8 --group-size -2", "modelopt", "compressed_tensors"),
        ("w4a16", "gguf", "awq"),
    ],
)
def test_a_conversion_that_would_lose_is_refused_with_a_layout_that_would_do(
    quantctl, model, stats, out, tmp_path, flags, layout, advice
):
    quantctl("quantize", model, out, "--stats", stats, "--scheme", *flags.split())
    error = quantctl("convert", out, tmp_path / "new", "--layout", layout, status=1)
    assert advice in error.rpartition("use ")[2]
    assert set(tmp_path.iterdir()) == {model, stats, out}


def test_layers_of_several_schemes_get_a_config_group_each(quantctl, client, rng, tmp_path, out):
    w = rng.normal(size=(64, 256)).astype("f2")
    mixed = {
        f"{layer}.{name}": tensor
        for layer, scheme in {"a": "w4a16", "b": "w8a16"}.items()
        for name, tensor in client.pack(client.quantize(w, scheme), "gptq").items()
    }
    model = write_model(tmp_path / "in", mixed, 2, quantization_config={"quant_method": "gptq"})
    assert CT in quantctl("convert", model, out, "--layout", "gptq_v2", status=1)
    quantctl("convert", model, out, "--layout", CT)
    groups = config_of(out)["config_groups"].values()
    assert [(g["targets"], g["weights"]["num_bits"]) for g in groups] == [(["a"], 4), (["b"], 8)]


def test_convert_needs_no_daemon(quantctl, model, out, tmp_path):
    quantctl("quantize", model, out, "--scheme", "w4a16")
    nowhere = ["--server", f"unix:{tmp_path}/s"]
    run("quantctl", *nowhere, "convert", out, tmp_path / "gptq", "--layout", "gptq")
    assert UP + ".qweight" in load(tmp_path / "gptq")


def test_a_hub_name_is_taken_from_the_hubs_cache(quantctl, model, out, tmp_path):
    repository, commit = tmp_path / "hub/models--some-owner--model", "0" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    hub = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": "1", "QUANTD_PYTHON": sys.executable}
    quantctl("quantize", "some-owner/model", out, "--scheme", "w8a8", **hub)
    assert UP + ".weight_scale" in load(out)
    assert "some-owner/other" in quantctl("inspect", "some-owner/other", status=1, **hub)


def test_each_command_names_the_one_that_suits_its_input(quantctl, model, out, tmp_path):
    assert "quantize" in quantctl("convert", model, out, "--layout", "awq", status=1)
    assert "--scheme" in quantctl("put", model, status=1)
    quantctl("quantize", model, out, "--scheme", "w8a8")
    assert "convert" in quantctl("quantize", out, tmp_path / "new", "--scheme", "w4a16")
    assert "leave out --scheme" in quantctl("put", out, "--scheme", "w4a16", status=1)


@pytest.mark.parametrize(
    ("flags", "part", "expected"),
    [
        ("nvfp4a16", "weight_global_scale", 2688),
        ("nvfp4a16 --layout modelopt", "weight_scale_2", 1 / 2688),
        ("fp8 --group-size -2", "weight_scale", 1 / 448),
    ],
)
def test_layers_that_loaders_fuse_share_a_tensor_scale_across_shards(
    quantctl, tmp_path, out, flags, part, expected
):
    values = {"a.q_proj": 1, "a.k_proj": 0.5, "a.v_proj": 0.01, "m.gate_proj": 0.1, "m.up_proj": 1}
    values["a.o_proj"] = 0.25
    tensors = {name + ".weight": np.full((16, 64), v, "f4") for name, v in values.items()}
    quantctl("quantize", write_model(tmp_path / "in", tensors, 3), out, "--scheme", *flags.split())
    scales = {name: load(out)[f"{name}.{part}"].item() for name in values}
    assert scales.pop("a.o_proj") != scales["a.q_proj"]
    assert len(set(scales.values())) == 1
    assert scales["a.q_proj"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("as_folder", [True, False], ids=["folder", "file"])
def test_the_groups_of_gpt2_run_along_its_inputs(quantctl, client, rng, tmp_path, out, as_folder):
    shapes = {"h.0.attn.c_attn.weight": (128, 384), "h.0.attn.c_proj.weight": (128, 128)}
    tensors = random_tensors(rng, shapes | {"wte.weight": (9, 128)}, "f4")
    w = tensors["h.0.attn.c_proj.weight"]
    w *= 2.0 ** (np.arange(128) % 20)  # Each output has a size of its own.
    source = tmp_path / "in"
    write_model(source, tensors, model_type="gpt2") if as_folder else save(tensors, source)
    quantctl("quantize", source, out, "--scheme", "w4a16", "--group-size", "32", "--for=vllm")
    q = client.quantize(w.T, "w4a16", group_size=32, method="mse", positive_scales=True)
    assert contents(layer_of(load(out), "h.0.attn.c_proj")) == contents(client.pack(q, CT))

    quantctl("convert", out, tmp_path / "gptq", "--layout", "gptq", "--for=vllm")
    quantctl("dequantize", tmp_path / "gptq", tmp_path / "floats")
    floats = load(tmp_path / "floats")
    np.testing.assert_array_equal(floats["h.0.attn.c_proj.weight"], client.dequantize(q).T)
    assert floats["h.0.attn.c_attn.weight"].shape == (128, 384)
    quantctl("put", source, "--scheme", "w4a16")
    assert client.get("h.0.attn.c_attn").shape == (384, 128)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_fused_experts_are_quantized_one_by_one_and_routers_kept(
    quantctl, client, rng, tmp_path, out, model_type
):
    experts = "model.layers.0.mlp.experts"
    routers = ["model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
    shapes = {experts + ".gate_up_proj": (4, 256, 128), experts + ".down_proj": (4, 128, 128)}
    fused = random_tensors(rng, shapes)
    stored = {n: t.swapaxes(1, 2) if model_type == "llama4_text" else t for n, t in fused.items()}
    stored |= random_tensors(rng, {name + ".weight": (4, 128) for name in routers})
    model = write_model(tmp_path / "in", stored, model_type=model_type)
    # The last expert was never reached.
    inputs = {
        f"{experts}.{e}.{name}_proj": rng.normal(size=(8, 128)) * (e < 3)
        for e in range(4)
        for name in ("gate", "up", "down")
    }
    stats = write_statistics(tmp_path / "stats", inputs)
    report = quantctl(
        "quantize", model, out, "--scheme=nvfp4", "--stats", stats, "--json", "--for=vllm"
    )
    assert reasons(report) == {name + ".weight": "router" for name in routers}
    assert config_of(out)["ignore"] == [*routers, "lm_head"]

    result = load(out)
    for e in range(4):
        gate, up = np.split(fused[experts + ".gate_up_proj"][e], 2)
        pair = client.quantize([gate, up], "nvfp4", method="mse")
        down = client.quantize(fused[experts + ".down_proj"][e], "nvfp4", method="mse")
        for name, q in zip(("gate", "up", "down"), [*pair, down], strict=True):
            layer = layer_of(result, f"{experts}.{e}.{name}_proj")
            assert 0 < layer.pop("input_global_scale").item() < np.inf
            np.testing.assert_array_equal(layer["weight_packed"], q.codes)


def test_experts_that_all_stay_are_also_listed_as_one_module(quantctl, rng, tmp_path, out):
    shapes = {f"l.{i}.experts.{e}.up_proj.weight": (8, 128) for i in range(2) for e in range(2)}
    model = write_model(tmp_path / "in", random_tensors(rng, shapes), model_type="qwen3_moe")
    flags = ["--layout", "awq", "--exclude", "l.0.experts.1", "--for=vllm"]
    quantctl("quantize", model, out, "--scheme", "w4a16", *flags)
    listed = config_of(out)["modules_to_not_convert"]
    assert [name for name in listed if name.endswith("experts")] == ["l.0.experts"]


def test_an_unknown_family_is_told_what_was_assumed(quantctl, rng, tmp_path, out):
    shapes = {"mix.weight": (8, 128)}
    model = write_model(tmp_path / "in", random_tensors(rng, shapes), model_type="novel")
    report = quantctl("quantize", model, out, "--scheme", "w4a16")
    assert '"novel" is not known' in report
    assert "[outputs, inputs]" in report
    assert "Whether transformers 5" in report


def test_statistics_reach_the_daemon(quantctl, client, tensors, model, inputs, stats, out):
    quantctl("quantize", model, out, "--scheme", "w4a16", "--method", "gptq", "--stats", stats)
    hessian = load(stats)[UP + ".hessian"]
    q = client.quantize(
        tensors[UP + ".weight"], "w4a16", method="gptq", hessian=hessian, positive_scales=True
    )
    assert contents(layer_of(load(out), UP)) == contents(client.pack(q, CT))
    quantctl("quantize", model, out, "--scheme", "nvfp4", "--stats", stats, "--force")
    scale = load(out)[UP + ".input_global_scale"].item()
    assert scale == pytest.approx(2688 / np.abs(inputs[UP]).max(), rel=1e-6)


def test_what_needs_statistics_refuses_without_them(quantctl, model, inputs, out, tmp_path):
    def refusal(*flags):
        return quantctl("quantize", model, out, "--scheme", *flags, status=1)

    assert "nvfp4a16" in refusal("nvfp4")
    assert "--stats" in refusal("w4a16", "--method", "gptq")
    assert "--stats" in refusal("fp8", "--layout", "modelopt")
    assert "no statistics" in refusal("nvfp4", "--stats", next(model.glob("*.safetensors")))
    for wrong in ({}, {UP: np.ones((2, 64))}):
        others = {name: x for name, x in inputs.items() if name != UP}
        assert UP in refusal("nvfp4", "--stats", write_statistics(tmp_path / "s", others | wrong))
    assert not out.exists()


@pytest.mark.parametrize(
    "first", ["fp8 --layout fp8", "mxfp4", "w8a16 --layout gptq", "w4a16 --layout awq"]
)
def test_a_quantized_source_gives_what_its_floats_give(quantctl, model, stats, tmp_path, first):
    release, floats, direct, long = (tmp_path / name for name in "abcd")
    quantctl("quantize", model, release, "--scheme", *first.split())
    quantctl("dequantize", release, floats)
    flags = ["--scheme", "nvfp4a16", "--exclude", "o_proj"]
    assert "quantized already" in quantctl("quantize", release, direct, *flags)
    quantctl("quantize", floats, long, *flags)
    assert contents(load(direct)) == contents(load(long))
    configs = [config_of(folder) for folder in (direct, long)]
    for config in configs:
        config["ignore"].sort()
    assert configs[0] == configs[1]
    assert {path.name for path in direct.iterdir()} == {path.name for path in long.iterdir()}
    refusal = quantctl("quantize", release, tmp_path / "e", *flags, "--stats", stats, status=1)
    assert "use --calibrate" in refusal


def test_the_last_override_holds_for_its_layers_and_their_partners(quantctl, model, out, tmp_path):
    overrides = ["self_attn=fp8", "layers.1.*.k_proj=w8a16", "layers.0.*.o_proj=w4a16"]
    flags = ["--scheme", "w4a16", *(f"--override={one}" for one in overrides)]
    assert "loaders fuse with those it matches" in quantctl("quantize", model, out, *flags)
    expected = {
        "fp8": ["0.self_attn.q_proj", "1.self_attn.o_proj"],
        "w8a16": ["1.self_attn.k_proj", "1.self_attn.v_proj"],
        "w4a16": ["0.self_attn.o_proj", "1.mlp.up_proj"],
    }
    for scheme, names in expected.items():
        quantctl("quantize", model, tmp_path / scheme, "--scheme", scheme)
        for layer in (f"model.layers.{name}" for name in names):
            alone = layer_of(load(tmp_path / scheme), layer)
            assert contents(layer_of(load(out), layer)) == contents(alone)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--override self_attn", 2, "PATTERN=SCHEME"),
        ("--override attention=fp8", 1, '"attention", which matches no layer'),
        ("--override lm_head=fp8", 1, "--include adds"),
        ("--override mlp=int3", 1, '--override with "int3"'),
        ("--override mlp=w4a8", 1, "does not hold w4a8"),
        ("--override mlp=nvfp4", 1, "--calibrate DATA"),
        ("--override mlp=w8a16 --layout gptq", 1, "one scheme for all layers"),
        ("--calibrate text --method mse", 1, "uses no data"),
        ("--calibrate text --stats file", 2, "excludes"),
        ("--samples 4", 2, "--calibrate"),
        ("--bits 4.5", 2, "--calibrate"),
        ("--calibrate text --bits nan", 2, "no number from 4 to 16"),
        ("--calibrate text --bits 4", 1, "take 4.13 bits a weight"),
        ("--calibrate text --bits 5 --layout gptq", 1, "--bits is set, but a config"),
    ],
)
def test_a_bad_override_or_calibration_is_refused(quantctl, model, out, flags, status, words):
    assert words in quantctl(
        "quantize", model, out, "--scheme=w4a16", *flags.split(), status=status
    )
    assert not out.exists()


def test_include_and_exclude_choose_the_layers(quantctl, model, out):
    def plan(*flags, **options):
        return quantctl("quantize", model, out, "--scheme", "w4a16", "--json", *flags, **options)

    kept = reasons(plan("--dry-run", "--include", "mlp", "--exclude", "layers.1.*.down_proj"))
    assert kept["model.layers.1.mlp.down_proj.weight"] == "--exclude"
    assert kept["model.layers.0.self_attn.q_proj.weight"] == "not in --include"
    assert "model.layers.0.mlp.down_proj.weight" not in kept
    assert "lm_head.weight" in reasons(plan("--dry-run", "--include", "*"))
    assert "fuses" in json.loads(plan("--dry-run", "--exclude", "k_proj"))["loaders"]["vllm"]["why"]
    assert "q_prj" in plan("--exclude", "q_prj", status=1)
    assert not out.exists()
    plan("--include", "*", "--include", "lm_head", "--exclude", "down_proj")
    assert config_of(out)["ignore"] == [f"model.layers.{i}.mlp.down_proj" for i in range(2)]
    assert "lm_head.weight_packed" in load(out)


def test_a_dry_run_needs_no_daemon(model, out, tmp_path):
    command = ["quantize", model, out, "--scheme", "w4a16", "--dry-run"]
    assert "Would quantize 14 tensors" in run(
        "quantctl", "--server", f"unix:{tmp_path}/s", *command
    )
    assert list(tmp_path.iterdir()) == [model]
