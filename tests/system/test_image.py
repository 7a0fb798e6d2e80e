"""Builds the image with buildah, which needs no engine, and runs it as the README says.

QUANTD_IMAGE_ARGS holds more arguments for the build. By default it takes the archive in dist/.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from checks import eventually
from samples import ROOT
from tools import free_port, get, needs, run, server

pytestmark = [needs("buildah"), pytest.mark.skipif(os.getuid() != 0, reason="needs root")]

# By default buildah raises these, which takes a privilege that it may lack.
LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
# A run of buildah makes those that are missing, and removes them as it ends. With a daemon and its
# probes side by side, they would come and go.
MOUNT_POINTS = ["etc/hostname", "etc/hosts", "etc/resolv.conf", "run/.containerenv"]


class Container:
    def __init__(self, folder):
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/storage"]
        self.buildah += [f"--runroot={folder}/run"]
        self.policy = []
        prefix = Path(shutil.which("buildah")).parents[1]
        if (prefix / "conda-meta").is_dir():  # That build does not look for its own files.
            self.buildah[:0] = ["env", f"CONTAINERS_HELPER_BINARY_DIR={prefix}/lib/podman"]
            self.policy = [f"--signature-policy={prefix}/etc/containers/policy.json"]

    def build(self, base):
        options = ["--format=docker", "--isolation=chroot", f"--build-arg=BASE={base}"]
        options += shlex.split(os.environ.get("QUANTD_IMAGE_ARGS", "--build-arg=PACKAGE=archive"))
        run(*self.buildah, "build", *self.policy, *LIMITS, *options, "--tag=quantd", ROOT)
        self.name = run(*self.buildah, "from", *self.policy, *LIMITS, "quantd").strip()
        self.config = json.loads(run(*self.buildah, "inspect", self.name))["Docker"]["config"]
        self.root = Path(run(*self.buildah, "mount", self.name).strip())
        for name in MOUNT_POINTS:
            (self.root / name).touch()

    def bootstrap(self, folder):
        """Makes a base like Debian's slim image from its packages, with no registry of images."""
        run("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", folder)
        # A build from source downloads packages, and must trust whom this host trusts.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", folder / "etc/ssl/certs")
        for litter in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(folder / litter)
        name = run(*self.buildah, "from", "scratch").strip()
        run(*self.buildah, "add", name, folder, "/")
        run(*self.buildah, "commit", *self.policy, "--rm", name, "base")
        return "localhost/base"

    def command(self, *command, options=()):
        return [*self.buildah, "run", "--isolation=chroot", *options, self.name, "--", *command]

    def files(self):
        return {path: path.lstat() for path in self.root.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    base = os.environ.get("QUANTD_IMAGE_BASE")
    if not base and not shutil.which("debootstrap"):
        pytest.skip("needs debootstrap, or the full name of a Debian 12 image in QUANTD_IMAGE_BASE")
    folder = tmp_path_factory.mktemp("image")
    made = Container(folder)
    made.build(base or made.bootstrap(folder / "base"))
    yield made
    shutil.rmtree(folder)


def test_the_image_is_small_and_holds_no_compiler_driver_or_test(container):
    files = container.files()
    size = sum(status.st_size for status in files.values())
    print(f"{size / 1e6:.0f} MB unpacked")
    assert size < 400e6
    unwanted = re.compile(r"gcc|g\+\+|cc1|nvcc|cmake|python3|libcuda\.so.*|.*_test")
    assert not [path for path in files if unwanted.fullmatch(path.name)]
    assert run(*container.command("id", "-u")) == "65532\n"


def test_it_refuses_to_serve_the_network_without_credentials(container):
    command = container.command("quantd", "--metrics-listen=off")
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refusal.returncode != 0
    assert "--allow-unauthenticated" in refusal.stderr


def test_it_refuses_the_cpu_if_a_gpu_is_demanded(container):
    flags = ["--require-gpu", "--listen=127.0.0.1:0", "--metrics-listen=off"]
    command = container.command("quantd", *flags, options=["--env=CUDA_VISIBLE_DEVICES="])
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refusal.returncode != 0
    assert "--require-gpu" in refusal.stderr


def test_it_finds_a_driver_where_gke_mounts_it(container, tmp_path):
    """Any library can stand in, since the loader looks for a preload as it does for a dlopen."""
    (tmp_path / "lib64").mkdir()
    tmp_path.chmod(0o755)
    shutil.copy(
        next(container.root.glob("usr/lib*/**/libdl.so.2")), tmp_path / "lib64/libcuda.so.1"
    )
    options = [f"--volume={tmp_path}:/usr/local/nvidia:ro"]
    trace = ["env", "LD_PRELOAD=libcuda.so.1", "LD_TRACE_LOADED_OBJECTS=1", "quantd"]
    loaded = run(*container.command(*trace, options=options))
    assert "libcuda.so.1 => /usr/local/nvidia/lib64/libcuda.so.1" in loaded


def test_it_does_the_demos_job_with_the_readmes_flags_and_writes_to_its_volume_alone(
    container, tmp_path
):
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    words = shlex.split(re.search(r"^docker run .*", readme, re.MULTILINE)[0], comments=True)
    volume = words[words.index("-v") + 1].partition(":")[2]
    (store := tmp_path / "volume").mkdir()
    owner = (container.root / volume.lstrip("/")).stat()
    os.chown(store, owner.st_uid, owner.st_gid)
    # The container has the host's network, so these stand for the published ports.
    address, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    options = [f"--env=QUANTD_LISTEN={address}", f"--env=QUANTD_METRICS_LISTEN={metrics}"]
    options += [f"--volume={store}:{volume}"]

    def is_healthy():
        probe = container.command(*container.config["Healthcheck"]["Test"][1:], options=options)
        return subprocess.run(probe, capture_output=True).returncode == 0

    assert not is_healthy()
    before = {path: status.st_mtime_ns for path, status in container.files().items()}
    daemon = [*container.config["Entrypoint"], *words[words.index("quantd") + 1 :]]
    with server(tmp_path / "log", *container.command(*daemon, options=options)):
        eventually(is_healthy)
        demo = [sys.executable, ROOT / "client/examples/demo.py", "--server", address]
        report = run(*demo, "--metrics", metrics)
        print(report[report.index("in 16 bits") - 8 :])
        assert re.search(r"^\w*Gemm +[1-9]", report, re.MULTILINE)
        assert any(store.iterdir())
        during = {path: status.st_mtime_ns for path, status in container.files().items()}
    eventually(lambda: get(f"http://{metrics}/healthz") is None)
    assert during == before
