"""Writes the archive and the wheels in dist/ from a build. Run by ./dev package."""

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

from wheels import write_client_wheel, write_linux_wheel

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(os.environ["CONDA_PREFIX"])
DOCUMENTS = [
    "CHANGELOG.md",
    "LICENSE",
    "README.md",
    "VERSION",
    "client/examples",
    "deploy",
    "docs",
    "proto/quantd",
]
TEST_FILES = [
    "client/python",
    "library/include",
    "tests/data",
    "tests/python",
    "tests/system",
    "bench/calibration.py",
    "bench/checkpoint.py",
    "bench/cpu.py",
    "bench/jobs",
    "scripts/sanitize-gpu.sh",
]
KERNELS = "libquantd_kernels.so"
GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread|resolv|util|mvec)|ld-linux-x86-64)\.so\.\d+")
# That of the sysroot in environment.yml.
OLDEST_GLIBC = (2, 28)
# The packages whose code is inside the programs, and not in lib/.
COMPILED_IN = {"cli11", "cpp-httplib", "nlohmann_json"}
COMPILED_IN_WITH_CUDA = {"cuda-cccl_linux-64", "cuda-cudart-static_linux-64", "cutlass"}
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


def check_portable(tree: Path) -> None:
    """Fails unless the programs need only OLDEST_GLIBC of a host, as the wheel's tag says."""
    programs = [*tree.glob("bin/*"), tree / "lib" / KERNELS]
    for program in programs:
        for name, path in libraries_of(program).items():
            if not path.is_relative_to(tree):
                raise SystemExit(f"{program.name} would load {name} from outside the package")
    for binary in [*programs, *tree.glob("lib/*")]:
        listing = subprocess.check_output([os.environ["READELF"], "-V", "-W", binary], text=True)
        for major, minor in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", listing):
            if (int(major), int(minor)) > OLDEST_GLIBC:
                raise SystemExit(f"{binary.name} needs glibc {major}.{minor}, which is too new")


def copy_licences(libraries: set[Path], packages: set[str], target: Path) -> None:
    """Copies the licences of `packages`, and of those that `libraries` came from."""
    names = {str(path.relative_to(PREFIX.resolve())) for path in libraries}
    for path in PREFIX.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if record["name"] not in packages and names.isdisjoint(record["files"]):
            continue
        folder = target / f"{record['name']}-{record['version']}"
        folder.mkdir(parents=True)
        (folder / "SPDX").write_text(f"{record['license']}\n")
        texts = Path(record.get("extracted_package_dir", "")) / "info/licenses"
        if texts.is_dir():
            shutil.copytree(texts, folder, dirs_exist_ok=True)


def copy_kernel_interface(build_dir: Path, tree: Path) -> None:
    """What a C program needs besides the library: its header, and CMake's files."""
    shutil.copytree(ROOT / "library/include", tree / "include")
    (package := tree / "lib/cmake/quantd").mkdir(parents=True)
    for path in build_dir.glob("quantd-config*.cmake"):
        shutil.copy(path, package)


def linked_files() -> list[str]:
    """What the manual links to, so that its links also work in the archive."""
    return [
        os.path.relpath(page.parent / link, ROOT)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]


def assemble(build_dir: Path, tree: Path, with_tests: bool) -> None:
    built = build_dir / "bin"
    programs = [built / "quantd", built / "quantctl"]
    if with_tests:
        programs += [*built.glob("quantd_*"), *built.glob("*_test"), built / "fake_nvml.so"]
        shutil.copy(ROOT / "scripts/run-tests.sh", tree / "run-tests")

    libraries = libraries_of(kernels := build_dir / "lib" / KERNELS) | {KERNELS: kernels.resolve()}
    for program in programs:
        libraries |= libraries_of(program)
        copy_binary(program, tree / "bin" / program.name, "$ORIGIN/../lib")
    for name, path in libraries.items():
        copy_binary(path, tree / "lib" / name, "$ORIGIN")
    del libraries[KERNELS]
    check_portable(tree)
    copy_kernel_interface(build_dir, tree)
    has_cuda = re.search(r"QUANTD_CUDA_ARCHS:\w+=\w", (build_dir / "CMakeCache.txt").read_text())
    packages = COMPILED_IN | (COMPILED_IN_WITH_CUDA if has_cuda else set())
    copy_licences(set(libraries.values()), packages, tree / "licenses")

    for name in {*DOCUMENTS, *linked_files(), *(TEST_FILES if with_tests else [])}:
        if (ROOT / name).is_dir():
            litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
            shutil.copytree(ROOT / name, tree / name, ignore=litter, dirs_exist_ok=True)
        elif (ROOT / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(tree: Path) -> Path:
    archive = tree.with_name(f"{tree.name}.tar.xz")
    with (
        lzma.open(archive, "wb", filters=XZ_FILTERS) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        tar.add(tree, tree.name, filter=without_owner)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_dir", type=Path)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--with-tests", action="store_true")
    kind.add_argument("--wheels", type=Path, metavar="PYTHON", help="write them with this Python")
    arguments = parser.parse_args()

    name = f"quantd-{(ROOT / 'VERSION').read_text().strip()}-linux-x86_64"
    (dist := ROOT / "dist").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=dist) as scratch:
        tree = Path(scratch).resolve() / name
        tree.mkdir()
        assemble(arguments.build_dir, tree, arguments.with_tests)
        drafts = [write_archive(tree)]
        if python := arguments.wheels:
            client = write_client_wheel(python, ROOT, tree.parent)
            drafts += [client, write_linux_wheel(python, client, tree, OLDEST_GLIBC)]
        for draft in drafts:
            package = draft.replace(dist / draft.name)
            print(f"{package} ({package.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    main()
