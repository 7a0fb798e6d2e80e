"""Writes dist/quantd-VERSION-linux-x86_64.tar.xz from a build. Run by ./dev package."""

import argparse
import json
import lzma
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(os.environ["CONDA_PREFIX"])
DOCUMENTS = ["LICENSE", "README.md", "VERSION", "docs", "proto/quantd"]
TEST_FILES = [
    "client/python",
    "client/examples",
    "tests/data",
    "tests/python",
    "tests/system",
    "bench/checkpoint.py",
    "bench/cpu.py",
]
GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread|resolv|util|mvec)|ld-linux-x86-64)\.so\.\d+")
# The window spans several programs, so the kernels that they all link are stored once.
XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 128 << 20}]


def libraries_of(program: Path) -> dict[str, Path]:
    """Returns the shared libraries that `program` loads, but for glibc's, by name."""
    listing = subprocess.check_output(["ldd", program], env={"PATH": os.defpath}, text=True)
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE)
    return {name: Path(path).resolve() for name, path in found if not GLIBC.search(name)}


def copy_binary(source: Path, target: Path, search_path: str) -> None:
    target.parent.mkdir(exist_ok=True)
    subprocess.check_call([os.environ["STRIP"], "--strip-unneeded", "-o", target, source])
    target.chmod(0o755)
    subprocess.check_call(["patchelf", "--force-rpath", "--set-rpath", search_path, target])


def copy_licences(libraries: set[Path], target: Path) -> None:
    """Copies the licence of each package that one of `libraries` came from."""
    names = {str(path.relative_to(PREFIX.resolve())) for path in libraries}
    for path in PREFIX.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if names.isdisjoint(record["files"]):
            continue
        folder = target / f"{record['name']}-{record['version']}"
        folder.mkdir(parents=True)
        (folder / "SPDX").write_text(f"{record['license']}\n")
        texts = Path(record.get("extracted_package_dir", "")) / "info/licenses"
        if texts.is_dir():
            shutil.copytree(texts, folder, dirs_exist_ok=True)


def assemble(built: Path, tree: Path, with_tests: bool) -> None:
    programs = [built / "quantd", built / "quantctl"]
    if with_tests:
        programs += [*built.glob("quantd_*"), *built.glob("*_test")]
        shutil.copy(ROOT / "scripts/run-tests.sh", tree / "run-tests")

    libraries: dict[str, Path] = {}
    for program in programs:
        libraries |= libraries_of(program)
        copy_binary(program, tree / "bin" / program.name, "$ORIGIN/../lib")
    for name, path in libraries.items():
        copy_binary(path, tree / "lib" / name, "$ORIGIN")
    for program in (tree / "bin").iterdir():
        for name, path in libraries_of(program).items():
            if not path.is_relative_to(tree):
                raise SystemExit(f"{program.name} would load {name} from outside the package")
    copy_licences(set(libraries.values()), tree / "licenses")

    for name in DOCUMENTS + (TEST_FILES if with_tests else []):
        if (ROOT / name).is_dir():
            litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
            shutil.copytree(ROOT / name, tree / name, ignore=litter)
        elif (ROOT / name).exists():
            (tree / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, tree / name)


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_dir", type=Path)
    parser.add_argument("--with-tests", action="store_true")
    arguments = parser.parse_args()

    name = f"quantd-{(ROOT / 'VERSION').read_text().strip()}-linux-x86_64"
    archive = ROOT / "dist" / f"{name}.tar.xz"
    archive.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        tree, draft = Path(scratch).resolve() / name, Path(scratch) / archive.name
        tree.mkdir()
        assemble(arguments.build_dir / "bin", tree, arguments.with_tests)
        with (
            lzma.open(draft, "wb", filters=XZ_FILTERS) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as tar,
        ):
            tar.add(tree, name, filter=without_owner)
        draft.replace(archive)
    print(f"{archive} ({archive.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
