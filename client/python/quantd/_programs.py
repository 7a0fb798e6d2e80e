"""Finds the parts of quantd that are not Python."""

import shutil
from pathlib import Path

# Where the Linux wheel puts bin/ and lib/.
_BUNDLED = Path(__file__).absolute().parents[1] / "quantd_programs"
_LIBRARY = "libquantd_kernels.so"


def program(name: str) -> str:
    """The one that came in this package's wheel, or else a name to look for on PATH."""
    bundled = _BUNDLED / "bin" / name
    return str(bundled) if bundled.exists() else name


def kernel_library() -> str:
    """The one that came with the daemon, or else a name for the system's loader."""
    if daemon := shutil.which(program("quantd")):
        for folder in ("lib", "lib64"):
            if (path := Path(daemon).resolve().parents[1] / folder / _LIBRARY).exists():
                return str(path)
    return _LIBRARY
