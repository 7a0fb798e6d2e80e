"""A stranger's machine: an empty folder, a bare environment, and the files in dist/."""

import os
import re
import tarfile

import pytest

from samples import ROOT
from tools import run

VERSION = (ROOT / "VERSION").read_text().strip()
# How this host reaches its index of Python packages.
NETWORK_SETTING = re.compile(r"PIP_\w+|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE", re.IGNORECASE)


class Stranger:
    """Has nothing of the checkout or its environment, on PATH or anywhere else."""

    version = VERSION
    client_wheel = ROOT / f"dist/quantd-{VERSION}-py3-none-any.whl"
    linux_wheel = ROOT / f"dist/quantd-{VERSION}-py3-none-manylinux_2_28_x86_64.whl"

    def __init__(self, home):
        self.home = home
        self.variables = {"HOME": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            self.variables["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]

    def run(self, *command):
        return run(*command, cwd=self.home, env=self.variables)

    def add_to_path(self, folder):
        self.variables["PATH"] = f"{folder}:{self.variables['PATH']}"

    def pip_install(self, *arguments):
        """Installs into a new virtual environment, and activates that."""
        python, venv = os.environ["QUANTD_WHEELS_PYTHON"], self.home / "venv"
        self.run(python, "-m", "venv", "--without-pip", venv)
        self.add_to_path(venv / "bin")
        network = {k: v for k, v in os.environ.items() if NETWORK_SETTING.fullmatch(k)}
        # With the real home, pip finds its configuration and its cache.
        variables = self.variables | network | {"HOME": os.environ["HOME"]}
        pip = [python, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile"]
        run(*pip, *arguments, cwd=self.home, env=variables)


@pytest.fixture
def stranger(tmp_path):
    (home := tmp_path / "a home").mkdir()
    return Stranger(home)


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """The folder that the archive unpacks to."""
    folder, name = (
        tmp_path_factory.mktemp("archive") / "any folder",
        f"quantd-{VERSION}-linux-x86_64",
    )
    with tarfile.open(ROOT / f"dist/{name}.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder / name
