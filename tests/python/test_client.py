"""Connections, private daemons and transfers."""

import contextlib
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import quantd
from checks import assert_serves, eventually, fails, refused
from daemons import Daemon, Puppet
from samples import ROOT

BIG = np.ones((1100, 1024), np.float32)


def socket_of(address):
    return Path(address.removeprefix("unix:"))


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def test_a_private_daemon_is_private_and_leaves_nothing(monkeypatch, daemon):
    monkeypatch.setenv("QUANTD_LISTEN", daemon.address)
    for setting in ("TOKEN_FILE", "TLS_CERT", "STORE", "PRELOAD"):
        monkeypatch.setenv(f"QUANTD_{setting}", "/dev/null/absent")
    monkeypatch.setenv("QUANTD_METRICS_LISTEN", daemon.metrics_address)
    with quantd.local(devices="cpu") as client:
        directory = socket_of(client.address).parent
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert [device.name for device in client.info().devices] == ["cpu"]
        assert client.metrics_address is None
    assert not directory.exists()
    with fails("FAILED_PRECONDITION", "closed"):
        client.info()
    client.close()


def test_a_private_daemon_starts_under_a_temporary_folder_too_long_for_a_socket(
    monkeypatch, tmp_path
):
    (long := tmp_path / ("a b%" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with quantd.local(devices="cpu") as client:
        assert_serves(client)


def test_a_private_daemon_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(quantd.local, "cpu").result()
    with client:
        assert_serves(client)


def test_a_private_daemon_ends_when_its_parent_is_killed():
    program = "import quantd; c = quantd.local('cpu'); print(c.address, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        path = socket_of(parent.stdout.readline().strip())
        assert is_listening(path)
        parent.kill()
    eventually(lambda: not is_listening(path))
    shutil.rmtree(path.parent)


def test_a_private_daemon_that_was_killed_says_so():
    with quantd.local("cpu") as client:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(socket_of(client.address)))
            peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        os.kill(int.from_bytes(peer[:4], sys.byteorder), signal.SIGKILL)
        with fails("UNAVAILABLE", "killed by signal 9", "quantd.local()"):
            eventually(lambda: not client.info())


def test_the_local_socket_of_another_daemon_is_refused(daemon):
    with quantd.local("cpu") as other, refused("local_socket", "another daemon"):
        quantd.connect(
            daemon.address, local_socket=socket_of(other.address).with_name("local.sock")
        )


def test_a_daemon_that_cannot_start_is_an_error_with_its_reason(monkeypatch, tmp_path):
    with fails("UNAVAILABLE", "abacus"):
        quantd.local(devices="abacus")
    monkeypatch.setenv("PATH", str(tmp_path))
    with fails("UNAVAILABLE", "PATH"):
        quantd.local()


def test_an_address_where_nothing_answers_is_an_error_and_no_hang(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        for address in (f"127.0.0.1:{silent.getsockname()[1]}", f"unix:{tmp_path}/none"):
            with fails("UNAVAILABLE", address):
                quantd.connect(address, connect_timeout=0.2)
    with refused("address"):
        quantd.connect(50051)


def test_a_daemon_that_has_gone_is_unavailable():
    with Daemon("--devices", "cpu") as daemon:
        client = quantd.connect(daemon.address, retries=1)
    with client, fails("UNAVAILABLE", daemon.address):
        client.quantize(BIG, "w4a16")


def test_the_default_address_comes_from_the_environment(monkeypatch, daemon):
    monkeypatch.setenv("QUANTD_SERVER", daemon.address)
    with quantd.connect() as client:
        assert client.address == daemon.address


def test_each_thread_sees_its_own_last_run(client):
    q = client.quantize(BIG[:8], "w4a16")
    mine = client.last_run
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(lambda: (client.gemm(BIG[0], q), client.last_run)[1]).result()
    assert client.last_run is mine
    assert theirs.kernel != mine.kernel
    assert 0 < theirs.kernel_seconds <= theirs.total_seconds


@pytest.mark.parametrize("path", ["local", "grpc"])
def test_threads_share_a_client_for_every_kind_of_call(client, path):
    def work(i):
        w = BIG * i if i % 4 == 0 else BIG[:2] * i
        weight = client.put(client.quantize(w, "w16a16"), name=f"w{i}")
        sums = {client.gemm(BIG[0] * j, weight.name)[-1] / j for j in range(1, 9)}
        assert (client.fetch(weight).codes == i).all()
        client.delete(weight)
        return sums

    with quantd.local("cpu") if path == "local" else contextlib.nullcontext(client) as client:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(16))) == [{1024 * i} for i in range(16)]
        assert client.list_weights() == []


def test_closing_a_client_ends_the_calls_of_other_threads(tmp_path):
    with Puppet(tmp_path) as daemon, ThreadPoolExecutor(2) as pool:
        client = quantd.connect(daemon.address)
        q = client.quantize([[3]], "w16a16")
        matrices = [q, client.put(q)]  # A unary call, and one on a stream.
        with daemon.held():
            calls = [pool.submit(client.gemm, [2], matrix) for matrix in matrices]
            eventually(lambda: daemon.metric("quantd_queue_depth") == 2)
            client.close()
            for call in calls:
                with fails("FAILED_PRECONDITION", "closed"):
                    call.result(60)


def test_torchaos_floor_and_positive_scales_apply_only_when_asked_for(client, rng):
    q, tiny = client.quantize(np.ones((1, 16)), "w8a8"), np.full(16, 1e-6)
    assert client.gemm(tiny, q) == pytest.approx(16e-6, rel=0.01)
    assert client.gemm(tiny, q, input_scaling="torchao") == 0
    w = rng.normal(size=(32, 128))
    assert client.quantize(w, "w4a16", method="mse").scales.min() < 0
    assert client.quantize(w, "w4a16", method="mse", positive_scales=True).scales.min() > 0


def test_a_note_points_at_the_callers_line(client):
    tensors = client.pack(client.quantize(BIG[:8], "w4a16"), "awq")
    with pytest.warns(quantd.Note, match="spare") as notes:
        client.unpack(tensors | {"spare": BIG[0]}, "awq")
    assert [note.filename for note in notes] == [__file__]


def test_without_torch_its_module_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import quantd; quantd.aio; quantd.torch"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr.endswith("quantd.torch needs PyTorch; pip install torch\n")


def test_info_describes_the_daemon(client):
    info = client.info()
    assert info.version == (ROOT / "VERSION").read_text().strip()
    w4a16 = next(scheme for scheme in info.schemes if scheme.name == "w4a16")
    assert (w4a16.group_sizes[0], w4a16.sparsities) == (128, ("2:4",))
    assert "awq" in w4a16.layouts
    assert {kernel.compute_capability for kernel in info.kernels} >= {80, 89, 90, 100}
    assert info.limits.max_message_bytes >= 4 << 20


@pytest.mark.skipif(not (ROOT / "dev").exists(), reason="needs a checkout")
def test_the_packages_copy_of_the_api_is_fresh(tmp_path):
    script, package = ROOT / "scripts/generate-python-api.sh", ROOT / "client/python"
    (tmp_path / "quantd/v1").mkdir(parents=True)
    subprocess.check_call([script, tmp_path])
    fresh, kept = (folder / "quantd/v1/descriptors.binpb" for folder in (tmp_path, package))
    assert fresh.read_bytes() == kept.read_bytes(), f"run ./dev run {os.path.relpath(script, ROOT)}"
