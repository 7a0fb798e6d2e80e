"""quantctl bench and quantd_call_bench: what they report, and never how fast the machine is."""

import json
import re
import signal
import subprocess

import pytest

from checks import eventually
from daemons import Daemon

SMALL = ["--shape", "64,128", "--seconds", "0.2"]


def bench(daemon, *words, status=0):
    command = ["quantctl", "--server", daemon.address, "bench", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(("flags", "rpc"), [([], "StreamGemm"), (["--unary"], "Gemm")])
def test_a_sweep_reports_the_calls_that_the_daemon_saw(client, daemon, flags, rpc):
    before = daemon.metric("quantd_calls_total", rpc=rpc, status="OK")
    lines = bench(daemon, *SMALL, *flags, "--concurrency", "1,3", "--json").splitlines()
    steps = list(map(json.loads, lines))
    assert [step["concurrency"] for step in steps] == [1, 3]
    # One call tries the weight, and each caller makes one before the clock starts.
    made = sum(step["calls"] for step in steps) + 1 + 4
    eventually(lambda: daemon.metric("quantd_calls_total", rpc=rpc, status="OK") == before + made)
    for step in steps:
        latency, parts = step["latency_seconds"], step["mean_seconds"]
        assert latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["p99.9"]
        assert min(parts["client"], parts["wire"], parts["kernel"]) > 0 == parts["late"]
        assert sum(parts.values()) * step["calls"] <= step["seconds"] * step["concurrency"]
    assert client.list_weights() == []


def test_calls_at_a_rate_are_made_or_counted_as_unsent(daemon):
    step = json.loads(bench(daemon, *SMALL, "--rate", "5000", "--concurrency", "2", "--json"))
    # Five standard deviations of 1000 random arrivals.
    assert step["calls"] + step["unsent"] == pytest.approx(1000, abs=160)


def test_a_named_weight_is_measured_and_kept(client, daemon):
    weight = client.put(client.quantize([[1, 2], [3, 4]], "w16a16"), name="w")
    table = bench(daemon, "--concurrency", "2", "w", "--top-k", "1", "--seconds", "0.1")
    assert "W is w16a16 [2, 2]" in table
    titles, cells = (line.split() for line in table.splitlines()[-2:])
    assert dict(zip(titles, cells, strict=True)).items() >= {"CALLERS": "2", "FAILED": "0"}.items()
    assert client.list_weights() == [weight]


def test_an_interrupted_sweep_deletes_its_weight(client, daemon):
    command = ["quantctl", "--server", daemon.address, "bench", "--shape=64,128", "--seconds=600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        eventually(client.list_weights)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 1
    assert client.list_weights() == []


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["--rate", "nan"], 2, "--rate"),
        (["--concurrency", "0"], 2, "--concurrency"),
        (["--shape", "0,8"], 2, "--shape"),
        (["w", "--scheme", "w8a8"], 2, "excludes"),
        (["--rate", "1", "--concurrency", "1,2"], 1, "give one"),
        (["missing"], 1, "missing"),
        (["--shape", "4,128", "--top-k", "1025"], 2, "top-k"),
    ],
)
def test_bad_arguments_are_refused_by_name(client, daemon, words, status, complaint):
    assert complaint in bench(daemon, *words, status=status)
    assert client.list_weights() == []


def test_a_token_file_opens_a_daemon_that_asks_for_one(tmp_path):
    (tmp_path / "tokens").write_text(f"read-write {'t' * 32}\n")
    (tmp_path / "token").write_text(f"{'t' * 32}\n")
    with Daemon("--token-file", tmp_path / "tokens") as daemon:
        assert "token" in bench(daemon, *SMALL, status=1)
        bench(daemon, *SMALL, "--concurrency=1", "--token-file", tmp_path / "token")


@pytest.mark.slow
def test_the_call_benchmark_fills_its_table_with_checked_results():
    command = ["quantd_call_bench", "--device=cpu", "--shrink=16", "--seconds=0.1"]
    table = subprocess.check_output(command, text=True)
    assert len(re.findall(r"\| (yes|NO) \|$", table, re.MULTILINE)) == 11
