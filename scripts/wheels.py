"""The two wheels. They have one name and version, so pip takes the Linux one wherever it runs.

`python` is one that has pip, setuptools and wheel.
"""

import shutil
import subprocess
from pathlib import Path

LAUNCHERS = "quantd_programs"
ENTRY_POINTS = f"""\
[console_scripts]
quantctl = {LAUNCHERS}:quantctl
quantd = {LAUNCHERS}:quantd
"""


def run_module(python: Path, *arguments: str | Path) -> None:
    subprocess.check_call([python, "-I", "-m", *arguments], stdout=subprocess.DEVNULL)


def write_client_wheel(python: Path, root: Path, folder: Path) -> Path:
    """Builds in a copy in `folder`, since setuptools would pack what earlier builds left behind."""
    source = folder / "client"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(root / "client/python", source, ignore=litter)
    shutil.copy(root / "LICENSE", source)
    options = ["--no-deps", "--no-build-isolation", "--no-index", f"--wheel-dir={folder}"]
    run_module(python, "pip", "wheel", *options, source)
    (wheel,) = folder.glob("*-any.whl")
    return wheel


def write_linux_wheel(python: Path, client: Path, archive: Path, glibc: tuple[int, int]) -> Path:
    """Writes, beside the client's wheel, one that also has the programs of an unpacked archive."""
    folder, platform = client.parent, f"manylinux_{glibc[0]}_{glibc[1]}_x86_64"
    run_module(python, "wheel", "unpack", "--dest", folder / "linux", client)
    (tree,) = (folder / "linux").iterdir()
    (info,) = tree.glob("*.dist-info")

    shutil.copytree(folder / "client" / LAUNCHERS, tree / LAUNCHERS)
    for name in ("bin", "include", "lib"):
        shutil.copytree(archive / name, tree / LAUNCHERS / name)
    shutil.copytree(archive / "licenses", info / "licenses/bundled")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    header = (info / "WHEEL").read_text().replace("Purelib: true", "Purelib: false")
    (info / "WHEEL").write_text(header.replace("py3-none-any", f"py3-none-{platform}"))

    run_module(python, "wheel", "pack", "--dest-dir", folder, tree)
    (wheel,) = folder.glob(f"*-{platform}.whl")
    return wheel
