"""The project in docs/installing.md builds against the installed C++ client, and makes a call."""

import re

import pytest

from samples import ROOT
from tools import run

BUILD = ROOT / "build/client"
MANUAL = (ROOT / "docs/installing.md").read_text()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Is moved after the install, as a packager's is."""
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "a prefix")


def test_the_client_claims_one_name_on_the_include_path_and_refers_to_no_checkout(prefix):
    assert [path.name for path in (prefix / "include").iterdir()] == ["quantd"]
    assert (prefix / "include/quantd/v1/service.proto").is_file()
    texts = [path.read_text() for path in prefix.glob("lib*/cmake/quantd/*")]
    assert texts
    assert not [text for text in texts if str(ROOT) in text or "cuda" in text.lower()]
    assert "CMAKE_CUDA_COMPILER:" not in (BUILD / "CMakeCache.txt").read_text()


def test_a_c_project_finds_the_kernels_in_the_archive_and_needs_nothing_else(stranger, archive):
    manual = (ROOT / "docs/library.md").read_text()
    for language, name in (("cmake", "CMakeLists.txt"), ("c", "main.c")):
        (block,) = re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL)
        (stranger.home / name).write_text(block)
    build = stranger.home / "build"
    run("cmake", "-G", "Ninja", "-S", stranger.home, "-B", build, f"-DCMAKE_PREFIX_PATH={archive}")
    run("cmake", "--build", build)
    assert f"prints `{stranger.run(build / 'example').strip()}`" in manual


def test_a_separate_project_finds_the_client_and_makes_a_call(stranger, archive, prefix):
    for language, name in (("cmake", "CMakeLists.txt"), ("cpp", "main.cc")):
        (block,) = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
        (stranger.home / name).write_text(block)
    # The compiler and gRPC are the environment's.
    build = stranger.home / "build"
    run("cmake", "-G", "Ninja", "-S", stranger.home, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)

    stranger.add_to_path(archive / "bin")
    printed = stranger.run(build / "example")
    assert f"This `main.cc` prints `{printed.strip()}`" in MANUAL
