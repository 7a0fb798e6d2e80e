"""The metrics that come from NVML. Without a GPU, they are tried on a stand-in for that library."""

import pytest

from daemons import Daemon, Puppet
from samples import ROOT


def readings(daemon):
    samples = (sample for sample in daemon.scrape() if sample.name.startswith("quantd_gpu_"))
    return {(s.name.removeprefix("quantd_gpu_"), s.labels["device"]): s.value for s in samples}


def test_what_nvml_reports_is_shown_in_base_units_and_the_rest_is_left_out(tmp_path):
    with Puppet.with_sensors(tmp_path) as daemon:
        found = readings(daemon)
    assert found == {
        ("utilization_ratio", "puppet"): 0.75,
        ("memory_utilization_ratio", "puppet"): 0.25,
        ("power_watts", "puppet"): 312.5,
        ("temperature_celsius", "puppet"): 61,
    }
    (limited := tmp_path / "limited").mkdir()
    with Puppet.with_sensors(limited, FAKE_NVML_LIMIT="1") as daemon:
        found = readings(daemon)
    assert found["power_limit_watts", "puppet"] == 700
    if (manual := ROOT / "docs/daemon.md").exists():
        assert all(f"`quantd_gpu_{name}`" in manual.read_text() for name, _ in found)


def test_a_gpu_that_nvml_does_not_know_and_the_cpu_have_none(tmp_path):
    with Puppet.with_sensors(tmp_path, PUPPET_UUID="f" * 32) as daemon:
        assert readings(daemon) == {}
    with Daemon("--devices", "cpu", log=tmp_path / "log") as daemon:
        assert readings(daemon) == {}
    assert "no_gpu_metrics" not in (tmp_path / "log").read_text()


def test_without_a_library_the_log_says_so_once_and_the_other_metrics_stay(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("It hides any real one.")
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "PUPPET_UUID": "f" * 32}
    with Puppet(tmp_path, "--log-format=json", log=tmp_path / "log", **variables) as daemon:
        assert readings(daemon) == {}
        assert daemon.metric("quantd_device_healthy") == 1
        (line,) = daemon.events("no_gpu_metrics")
    assert "libnvidia-ml.so.1" in line["message"]


def test_a_real_gpu_reports_plausible_values(daemon, client, on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")
    device = client.info().devices[0]
    if "MIG" in device.model:
        pytest.skip("needs a whole GPU")
    found = {name: value for (name, of), value in readings(daemon).items() if of == device.name}
    assert 0 <= found["utilization_ratio"] <= 1
    assert 1 < found["power_watts"] < 2 * found["power_limit_watts"] < 5000
    assert 0 < found["temperature_celsius"] < 110
