"""The commands `quantd` and `quantctl` of the Linux wheel, which puts bin/ and lib/ in this folder.

It is apart from the client so that a command starts without importing NumPy and gRPC.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def quantd() -> NoReturn:
    _become("quantd")


def quantctl() -> NoReturn:
    os.environ.setdefault("QUANTD_PYTHON", sys.executable)  # For evaluate, and for hub names.
    _become("quantctl")


def _become(name: str) -> NoReturn:
    """Replaces this process, so that signals and the exit status are the program's own."""
    # Python ignores these, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = Path(__file__).parent / "bin" / name
    try:
        os.execv(program, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")
