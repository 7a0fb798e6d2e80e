"""Fixtures. Each pytest process has a daemon of its own, found on PATH."""

import os

# Several workers share the cores, and the references are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import itertools
import shutil
import subprocess
import zlib

import numpy as np
import pytest

import quantd
from daemons import Daemon
from frameworks import framework  # noqa: F401
from models import llama, run, write_model


def pytest_collection_modifyitems(items):
    """Starts the long tests first, and apart, since xdist deals tests out in pairs."""
    long = [item for item in items if {"slow", "long"} & set(item.keywords)]
    short = [item for item in items if item not in long]
    pairs = itertools.zip_longest(long, short)
    items[:] = [item for pair in pairs for item in pair if item]


@pytest.fixture(scope="session")
def daemon():
    """Has `address`, `metrics_address` and a raw `stub`. Tests share it, one at a time."""
    with Daemon() as running:
        yield running


@pytest.fixture(scope="session")
def stub(daemon):
    return daemon.stub


@pytest.fixture(scope="session")
def client(daemon):
    with quantd.connect(daemon.address, timeout=600) as connection:
        yield connection


@pytest.fixture(autouse=True)
def _delete_weights(request):
    """Deletes what a test leaves in the shared daemon, through whichever interface."""
    shared = request.getfixturevalue("client") if "daemon" in request.fixturenames else None
    yield
    for weight in shared.list_weights() if shared else ():
        shared.delete(weight)


@pytest.fixture(scope="session")
def on_gpu(client):
    return client.info().devices[0].compute_capability > 0


@pytest.fixture
def quantctl(daemon):
    return lambda *words, **options: run("quantctl", "--server", daemon.address, *words, **options)


@pytest.fixture
def model(tmp_path, rng):
    return write_model(tmp_path / "in", llama(rng), 3, model_type="llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Has NAME.crt and NAME.key, self-signed for `quantd.test`; `collector` for loopback."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("pem")
    for days, name in enumerate(["server", "renewed", "client", "stranger", "collector"], start=1):
        host = "IP:127.0.0.1" if name == "collector" else "DNS:quantd.test"
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={host}"]
        command = ["openssl", "req", "-x509", "-days", str(days), *files, *key, *names]
        subprocess.run(command, check=True, capture_output=True)
    return folder
