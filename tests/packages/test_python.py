"""Each way to install the programs and the Python client runs the main job."""

import json
import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

from samples import ROOT
from tools import run

FROM_THE_HOST = re.compile(r"(ld|lib(c|m|dl|rt|pthread|resolv|mvec|nss_\w+|cuda|nvidia-.*))[-.].*")


def assert_does_the_main_job(stranger, programs):
    """`programs` is the folder whose bin/ and lib/ the daemon must have come from."""
    job = shutil.copy(Path(__file__).with_name("main_job.py"), stranger.home)
    report = json.loads(stranger.run("python", job))
    assert set(report["versions"]) == {stranger.version}
    assert Path(report["client"]).is_relative_to(stranger.home / "venv")
    code = [Path(name) for name in report["daemon"] if name.startswith("/")]
    assert programs / "bin/quantd" in code
    foreign = [path for path in code if not path.is_relative_to(programs)]
    assert [path for path in foreign if not FROM_THE_HOST.fullmatch(path.name)] == []


def test_the_archive_with_the_client_wheel(stranger, archive):
    stranger.pip_install("--only-binary=:all:", stranger.client_wheel)
    assert not shutil.which("quantd", path=stranger.home / "venv/bin")
    stranger.add_to_path(archive / "bin")
    assert_does_the_main_job(stranger, archive)


def test_the_archive_with_the_git_url(stranger, archive, tmp_path):
    # A repository of the files as they are now, committed or not.
    git = ["git", f"--git-dir={tmp_path}/quantd.git", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", tmp_path / "quantd.git")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--message=All", cwd=ROOT)
    stranger.pip_install(f"git+file://{tmp_path}/quantd.git#subdirectory=client/python")
    stranger.add_to_path(archive / "bin")
    assert_does_the_main_job(stranger, archive)


def test_the_linux_wheel_alone_which_pip_prefers(stranger):
    # Without an index, so that no other project of this name can be taken.
    both = [f"--find-links={wheel}" for wheel in (stranger.client_wheel, stranger.linux_wheel)]
    stranger.pip_install("--only-binary=:all:", stranger.client_wheel)
    stranger.pip_install("--no-index", *both, "--force-reinstall", "--no-deps", "quantd")
    (programs,) = stranger.home.glob("venv/lib/*/site-packages/quantd_programs")
    assert_does_the_main_job(stranger, programs)

    # As in a notebook, whose environment is not on PATH.
    python, commands = stranger.home / "venv/bin/python", stranger.home / "venv/bin"
    stranger.variables["PATH"] = "/usr/bin:/bin"
    stranger.run(python, "-c", "import quantd; quantd.local().close()")

    # The command is the daemon's own process, with its signals and its exit status.
    flags = ["--listen=127.0.0.1:0", "--metrics-listen=off", "--devices=cpu", "--exit-with-stdin"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": stranger.variables}
    with subprocess.Popen([commands / "quantd", *flags], **pipes) as daemon:
        assert daemon.stdout.readline().startswith(b"quantd ready")
        assert Path(f"/proc/{daemon.pid}/exe").resolve() == programs / "bin/quantd"
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(timeout=60) == 0
    assert subprocess.run([commands / "quantctl", "--nonsense"], **pipes).returncode == 2


def test_the_programs_run_on_the_glibc_that_the_wheels_tag_names(stranger, archive):
    glibc = Path(os.environ["CONDA_BUILD_SYSROOT"]) / "lib64"
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", glibc]
    assert "version 2.28" in stranger.run(*loader, glibc / "libc.so.6")
    stranger.variables["LD_BIND_NOW"] = "1"  # So that every symbol must be there.
    for program in (archive / "bin").iterdir():
        paths = re.findall(r"=> (/.*) \(", stranger.run(*loader, "--list", program))
        assert all(path.startswith((str(glibc), str(archive))) for path in paths)
        assert stranger.version in stranger.run(*loader, program, "--version")


def test_the_wheels_hold_the_whole_client_and_the_licences(stranger):
    client, linux = (
        set(zipfile.ZipFile(wheel).namelist())
        for wheel in (stranger.client_wheel, stranger.linux_wheel)
    )
    source = ROOT / "client/python"
    files = (path for path in source.glob("quantd/**/*") if path.is_file())
    package = {str(path.relative_to(source)) for path in files if path.suffix != ".pyc"}
    info = f"quantd-{stranger.version}.dist-info/"
    assert {name for name in client if not name.startswith(info)} == package
    assert f"{info}licenses/LICENSE" in client
    assert client < linux
    for library in ("libgrpc", "openssl", "cli11"):
        assert any(name.startswith(f"{info}licenses/bundled/{library}-") for name in linux)
