"""quantctl quantize --calibrate, and --stats on the models that it once failed on."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from architectures.tiny import tiny_config, tiny_model
from calibrating import W4, WINDOWS, Job, assert_loads_as_dequantized, llama, quantized, tensors_in
from safetensors.torch import load_file, save_file
from trials import distance

from quantd import calibrate
from quantd._evaluate import load


def gather(job, *flags):
    stats = job.folder / "stats"
    calibrate.main([str(job.source), str(job.text), str(stats), *WINDOWS, *flags])
    return stats


@torch.no_grad()
def divergence_in_transformers(job, out):
    """With the activations rounded too."""
    ids = torch.tensor(job.tokens).view(-1, 64)
    log_p, log_q = (
        load(str(folder))[0](input_ids=ids).logits.float().log_softmax(-1)
        for folder in (job.source, job.folder / out)
    )
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()


@pytest.fixture
def job(tmp_path, address):
    return Job(llama(), tmp_path, address)


@pytest.mark.quick
def test_one_command_beats_gptq_on_statistics_and_reports_what_it_lost(job):
    report = job.calibrate("ours", *W4)
    assert {path.name for path in job.folder.iterdir()} == {"my model", "a text.txt", "ours"}
    job.quantize("gptq", *W4, "--method", "gptq", "--stats", gather(job))
    job.quantize("mse", *W4)
    assert job.divergence("ours") < 0.9 * job.divergence("gptq") < 0.9 * job.divergence("mse")
    assert_loads_as_dequantized(job, "ours")

    assert report["calibration"] == {
        "tokens": 1024,
        "bits_per_weight": 4.125,
        "resumed_layers": 0,
        "kept_back_tokens": 64,
        "kl_divergence": pytest.approx(job.divergence("ours", job.tokens[512:576]), rel=1e-3),
    }
    before, after = tensors_in(job.source), tensors_in(job.dequantized("ours"))
    for row in quantized(report):
        lost = distance(after[row["name"]].float(), before[row["name"]].float())
        assert row["relative_rms_error"] == pytest.approx(lost, rel=1e-4)
    # Nothing is lost before the first layer, so its inputs are the original's.
    model, name = load(str(job.source))[0].float().model, "model.layers.0.self_attn.q_proj.weight"
    ids = torch.tensor(job.tokens[:512] + job.tokens[576:])
    x = model.layers[0].input_layernorm(model.embed_tokens(ids))
    error = next(row["output_error"] for row in quantized(report) if row["name"] == name)
    lost = distance(x @ after[name].float().T, x @ before[name].float().T)
    assert error == pytest.approx(lost, rel=1e-3)


def test_rounding_errors_go_where_the_model_does_not_look(tmp_path, address):
    model = llama(layers=1)
    heeded = torch.linalg.qr(torch.randn(128, 8)).Q
    with torch.no_grad():
        model.lm_head.weight.copy_(torch.randn(256, 8) @ heeded.T / 2)
    job = Job(model, tmp_path, address)
    job.calibrate("out", *W4, "--include", "down_proj")
    name = "model.layers.0.mlp.down_proj.weight"
    lost = tensors_in(job.dequantized("out"))[name].float() - tensors_in(job.source)[name].float()
    assert (heeded.T @ lost).square().mean() < 0.6 * lost.square().mean()


def test_the_table_ends_with_the_worst_layers_and_progress_goes_to_stderr(job):
    done = job.run("out", *W4, "--calibrate", job.text, *WINDOWS)
    lines = [line for line in done.stdout.splitlines() if "  w4a16 " in line]
    errors = [float(line.split()[-1].rstrip("%")) for line in lines]
    assert len(set(errors)) > 10
    assert errors == sorted(errors)
    assert "Calibrated on 1024 tokens, at 4.12 bits a weight." in done.stdout
    assert "block 2 of 2, model.layers.1" in done.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "nvfp4",
        "w8a8 --static-inputs",
        "fp8 --method rtn --static-inputs",
        "w4a16 --asymmetric --group-size 32",
        "w8a16 --include * --include lm_head --for transformers",
    ],
)
def test_other_schemes_load_in_transformers(job, flags):
    report = job.calibrate("out", "--scheme", *flags.split())
    assert report["loaders"]["transformers"]["outcome"] == "loads"
    assert not [note for note in report["notes"] if "did not reach" in note]
    assert_loads_as_dequantized(job, "out")
    tensors, layer = tensors_in(job.folder / "out"), "model.layers.0.self_attn"
    if flags == "nvfp4":
        assert len({tensors[f"{layer}.{x}_proj.weight_global_scale"].item() for x in "qkv"}) == 1
    if "static" in flags:
        # Each scale fits what the rounded layers before it give on the windows.
        model, largest = load(str(job.dequantized("out")))[0].float(), {}
        for name, module in model.named_modules():
            if f"{name}.input_scale" in tensors:
                module.register_forward_pre_hook(
                    lambda _, x, name=name: largest.update({name: x[0].abs().max().item()})
                )
        model(torch.tensor(job.tokens[:512] + job.tokens[576:]).view(-1, 64))
        assert len(largest) >= 12
        for name, value in largest.items():
            top = 127 if "w8a8" in flags else 448
            assert tensors[f"{name}.input_scale"].item() == pytest.approx(value / top, rel=0.01)


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama4_text", "llama4", "nemotron_h", "kimi_k25", "deepseek_v4", "mixtral", "qwen3_moe"),
        *("gpt_oss", "gpt2", "gemma3n_text", "mamba", "olmo_hybrid", "albert", "opt"),
        *("rwkv", "xlm", "gpt_neox"),
    ],
)
def test_both_routes_reach_every_layer_of_an_architecture(model_type, tmp_path, address):
    job = Job(tiny_model(model_type), tmp_path, address)
    flags = ["--scheme", "mxfp4" if model_type == "gpt_oss" else "w4a16", "--for", "quantd"]
    report = job.calibrate("ours", *flags)
    stats = job.quantize("gptq", *flags, "--method", "gptq", "--stats", gather(job))
    job.quantize("mse", *flags)
    missed = [note for note in report["notes"] + stats["notes"] if "did not reach" in note]
    # Mamba multiplies by that layer's weight without calling the layer.
    names = set(re.findall(r'\.(\w+)"', " ".join(missed)))
    assert names == ({"dt_proj"} if model_type == "mamba" else set())
    assert max(job.divergence("ours"), job.divergence("gptq")) < job.divergence("mse")
    measured = job.divergence("ours", job.tokens[512:576])
    assert report["calibration"]["kl_divergence"] == pytest.approx(measured, rel=0.02)


def test_inputs_that_a_few_tokens_dwarf_get_no_static_int8_scale(tmp_path, address):
    model = llama()
    with torch.no_grad():  # One neuron fires for one token, as they do in real models.
        mlp, token = model.model.layers[0].mlp, model.model.embed_tokens.weight[7]
        token[:], model.model.embed_tokens.weight[:, 0] = 0, 0
        token[0] = 30
        for layer in mlp.gate_proj, mlp.up_proj:
            layer.weight[0], layer.weight[0, 0] = 0, 2
        mlp.down_proj.weight[:, 0] /= 100
    job = Job(model, tmp_path, address)
    for route in ["--calibrate", job.text, *WINDOWS], ["--stats", gather(job)]:
        report = job.quantize("out", "--scheme", "w8a8", "--static-inputs", *route, "--force")
        is_static = {row["name"]: "static" in row["scheme"] for row in quantized(report)}
        assert not is_static["model.layers.0.mlp.down_proj.weight"]
        assert is_static["model.layers.1.self_attn.q_proj.weight"]
        assert any("a scale for each token" in note for note in report["notes"])
        assert divergence_in_transformers(job, "out") < 0.01
        assert_loads_as_dequantized(job, "out")


@pytest.mark.parametrize(
    ("model_type", "flags", "schemes"),
    [
        ("llama", "w4a16 --override self_attn=fp8", {"o_proj": "fp8", "up_proj": "w4a16"}),
        ("llama", "w4a16 --override down_proj=nvfp4", {"down_proj": "nvfp4", "o_proj": "w4a16"}),
        ("llama", "nvfp4a16 --override v_proj=w8a16", {"q_proj": "w8a16", "o_proj": "nvfp4a16"}),
        ("mixtral", "w4a16 --override self_attn=w8a16", {"o_proj": "w8a16", "w2": "w4a16"}),
        ("mixtral", "w8a16 --override experts=w4a16", {"o_proj": "w8a16", "w2": "w4a16"}),
        ("mixtral", "w4a16 --override self_attn=fp8", {"o_proj": "fp8", "w2": "w4a16"}),
        ("mixtral", "fp8 --override self_attn=w4a16", {"o_proj": "w4a16", "w2": "fp8"}),
    ],
)
def test_mixed_schemes_load_in_transformers(model_type, flags, schemes, tmp_path, address):
    job = Job(tiny_model(model_type), tmp_path, address)
    report = job.calibrate("out", "--scheme", *flags.split(), "--for", "transformers")
    found = {(row["name"].split(".")[-2], row["scheme"].split()[0]) for row in quantized(report)}
    assert {pair for pair in found if pair[0] in schemes} == set(schemes.items())
    assert_loads_as_dequantized(job, "out")


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("llama", "fp8 --layout fp8", "w4a16 --exclude o_proj"),
        ("mixtral", "fp8", "w4a16"),
        ("gpt_oss", "mxfp4", "w4a16 --for vllm"),
        ("llama4_text", "w8a16", "nvfp4 --for quantd"),
    ],
)
def test_a_quantized_source_gives_what_its_floats_give(
    model_type, first, second, tmp_path, address
):
    job = Job(tiny_model(model_type), tmp_path, address)
    job.quantize("release", "--scheme", *first.split())
    sources = {"direct": tmp_path / "release", "long": job.dequantized("release")}
    for out, source in sources.items():
        job.source = source
        report = job.calibrate(out, "--scheme", *second.split())
        assert not [note for note in report["notes"] if "did not reach" in note]
    if report["loaders"]["transformers"]["outcome"] == "loads":
        assert_loads_as_dequantized(job, "direct")
    else:
        assert "--for" in second
    direct, long = (tensors_in(tmp_path / out) for out in ("direct", "long"))
    assert direct.keys() == long.keys()
    for name, value in long.items():
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (value, direct[name]))), name


def test_nvfp4_experts_beside_fp8_attention_are_written_for_vllm_alone(tmp_path, address):
    job = Job(tiny_model("mixtral"), tmp_path, address)
    flags = ["--scheme", "nvfp4", "--override", "self_attn=fp8"]
    refused = job.run("out", *flags, "--calibrate", job.text, *WINDOWS)
    assert "drops the tensor scales of NVFP4 experts" in refused.stderr
    report = job.calibrate("out", *flags, "--for", "vllm")
    assert {row["scheme"].split()[0] for row in quantized(report)} == {"nvfp4", "fp8"}
    assert report["loaders"]["vllm"]["outcome"] == "loads"


def test_calibrated_experts_load_in_transformers(tmp_path, address):
    job = Job(tiny_model("mixtral"), tmp_path, address)
    job.calibrate("out", *W4)
    assert_loads_as_dequantized(job, "out")


def test_many_experts_are_fitted_ahead_and_each_keeps_its_own_weights(tmp_path, address):
    config = tiny_config("mixtral")
    config.num_local_experts = 14
    job = Job(tiny_model("mixtral", config), tmp_path, address)
    report = job.calibrate("out", *W4)
    job.quantize("mse", *W4)
    assert job.divergence("out") < job.divergence("mse")
    before, after = tensors_in(job.source), tensors_in(job.dequantized("out"))
    experts = [row["name"] for row in quantized(report) if ".experts." in row["name"]]
    assert len(experts) == 3 * 14 * config.num_hidden_layers
    assert max(distance(after[name].float(), before[name].float()) for name in experts) < 0.5
    job.calibrate("again", *W4)
    again = tensors_in(job.folder / "again")
    assert all(torch.equal(t, again[name]) for name, t in tensors_in(job.folder / "out").items())


def test_a_layer_for_multi_token_prediction_is_rounded_without_data_or_stays(job):
    (file,) = job.source.glob("*.safetensors")
    tensors = load_file(file)
    extra = {k.replace("layers.1", "layers.2"): v.clone() for k, v in tensors.items() if ".1." in k}
    save_file(tensors | extra, file, {"format": "pt"})
    routes = ["--calibrate", job.text, *WINDOWS], ["--method", "gptq", "--stats", gather(job)]
    job.quantize("mse", *W4)
    for route in routes:
        report = job.quantize("out", *W4, *route, "--force")
        assert any("by mse" in note and "layers.2.mlp.up_proj" in note for note in report["notes"])
        ours, searched = tensors_in(job.folder / "out"), tensors_in(job.folder / "mse")
        for number in range(3):
            name = f"model.layers.{number}.mlp.up_proj.weight_packed"
            assert torch.equal(ours[name], searched[name]) == (number == 2)
        report = job.quantize("out", "--scheme", "nvfp4", *route, "--force")
        assert {row["name"].split(".")[2] for row in quantized(report)} == {"0", "1"}


def test_statistics_of_another_model_with_the_same_shapes_are_refused(job, tmp_path):
    other = Job(llama(seed=1), tmp_path / "other", job.address)
    done = job.run("out", *W4, "--method", "gptq", "--stats", gather(other))
    assert done.returncode == 1
    assert "which is of another model" in done.stderr
    assert not (job.folder / "out").exists()


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_an_interrupted_run_resumes_and_gives_the_same_bytes(tmp_path, address):
    job = Job(llama(layers=12), tmp_path, address)
    whole = job.calibrate("whole", *W4)
    command = job.command("out", *W4, "--calibrate", job.text, *WINDOWS)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("block 3 of 12"))
        process.send_signal(signal.SIGSTOP)
        (python,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        second = subprocess.run(command, capture_output=True, text=True)
        process.kill()
    assert "another quantctl is writing" in second.stderr
    deadline = time.monotonic() + 10
    while is_running(python):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    progress = job.folder / ".out.quantd-progress"
    assert not (job.folder / "out").exists()
    assert progress.stat().st_mode & 0o077 == 0
    saved = sorted(progress.glob("*/*.safetensors"))
    assert {key for file in saved for key in load_file(file)} == {"codes", "scales"}
    shutil.copytree(progress, job.folder / ".other.quantd-progress")
    os.truncate(saved[0], 100)

    resumed = job.calibrate("out", *W4)
    assert 11 <= resumed["calibration"]["resumed_layers"] < 84
    assert resumed["tensors"] == whole["tensors"]
    for file in (job.folder / "whole").iterdir():
        assert file.read_bytes() == (job.folder / "out" / file.name).read_bytes()
    assert not progress.exists()

    shutil.copytree(job.folder / ".other.quantd-progress", job.folder / ".twin.quantd-progress")
    twin = Job(llama(layers=12, seed=1), tmp_path / "b", address)
    for file in job.source.iterdir():
        shutil.copystat(file, twin.source / file.name)
    twin.folder = job.folder
    assert twin.calibrate("twin", *W4)["calibration"]["resumed_layers"] == 0

    job.text.write_text(job.text.read_text("utf-8").replace("wörd7", "wörd8"), "utf-8")
    assert job.calibrate("other", *W4)["calibration"]["resumed_layers"] == 0


def test_memory_does_not_grow_with_depth(tmp_path, address):
    peaks = []
    for layers in (2, 14):
        job = Job(llama(layers, hidden=512, inner=1024), tmp_path / str(layers), address)
        flags = [*W4, "--calibrate", job.text, "--samples", "2", "--length", "32"]
        # A child starts with the peak of its parent, so this one must be small.
        measure = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
        measure += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        command = [os.environ["QUANTD_PYTHON"], "-c", measure, *job.command("out", *flags)]
        peaks.append(1024 * int(subprocess.check_output(command).split()[-1]))
    more_weights = 12 * 4 * (3 * 512 * 512 + 3 * 512 * 1024)
    assert peaks[1] - peaks[0] < more_weights / 3


def test_a_fault_in_the_data_or_the_model_is_named_and_leaves_nothing(job):
    done = job.run("out", *W4, "--calibrate", job.folder / "$(absent).txt")
    assert done.returncode == 1
    assert "$(absent).txt as UTF-8 text" in done.stderr
    (file,) = job.source.glob("*.safetensors")
    tensors = load_file(file)
    tensors["model.layers.0.input_layernorm.weight"][3] = torch.inf
    save_file(tensors, file, {"format": "pt"})
    done = job.run("out", *W4, "--calibrate", job.text, *WINDOWS)
    assert "the inputs of model.layers.0.self_attn.k_proj are not finite" in done.stderr
    assert {path.name for path in job.folder.iterdir()} == {"my model", "a text.txt"}


def test_a_model_that_lacks_a_part_is_refused(job):
    (file,) = job.source.glob("*.safetensors")
    tensors = load_file(file)
    del tensors["model.norm.weight"]
    save_file(tensors, file, {"format": "pt"})
    assert (
        "lacks model.norm.weight" in job.run("out", *W4, "--calibrate", job.text, *WINDOWS).stderr
    )
    for file in job.source.glob("*token*"):
        file.unlink()
    assert "has no tokenizer" in job.run("out", *W4, "--calibrate", job.text).stderr


def test_evaluate_and_calibration_take_a_file_of_chats(job):
    words = job.text.read_text("utf-8").split()
    turns = ({"role": "user", "content": " ".join(words[i : i + 31])} for i in range(0, 310, 31))
    chats = job.folder / "chats.jsonl"
    chats.write_text("\n".join(json.dumps({"messages": [turn]}) for turn in turns))
    report = job.quantize("out", *W4, "--calibrate", chats, "--length", "32")
    assert report["calibration"]["tokens"] == 10 * 32
    report = job.quantize("few", *W4, "--calibrate", chats, "--length", "32", "--samples", "2")
    assert any("gains little" in note for note in report["notes"])
    command = ["quantctl", "evaluate", job.source, job.folder / "out", "--data", chats, "--json"]
    assert json.loads(subprocess.check_output(command))["tokens"] == 10 * 32


def test_evaluate_gives_the_standard_error_of_the_divergence_over_its_windows(job):
    job.quantize("out", *W4)
    command = ["quantctl", "evaluate", job.source, job.folder / "out", "--data", job.text, "--json"]
    command += ["--length", "64", "--samples"]
    first, both = (json.loads(subprocess.check_output([*command, count])) for count in "12")
    assert first["kl_standard_error"] is None
    # Of two values, it is the distance of either from their mean.
    half_gap = abs(both["kl_divergence"] - first["kl_divergence"])
    assert both["kl_standard_error"] == pytest.approx(half_gap, rel=1e-4)
    assert half_gap > 0
