"""Times whole jobs with default settings, each beside PyTorch in 16 bits.

Without a GPU, those that need no model run at tiny sizes, which only shows that they work.
"""

import argparse
import contextlib
import importlib
import sys
import time
import traceback

import torch

import quantd
from jobs.timing import DEVICE, HEADING

# Modules are imported when they are needed, since transformers takes seconds.
JOBS = {
    "layers": ("language_model", "four_layers"),
    "experts": ("experts", "attached"),
    "experts-host": ("experts", "from_the_host"),
    "gemm": ("matrix", "gemm"),
    "quantize": ("matrix", "quantize"),
    "search": ("search", "small"),
    "search-large": ("search", "large"),
    "model": ("language_model", "whole_model"),
}


def run(names: list[str]) -> list[str]:
    """Returns those that failed. The job after such a one gets a new daemon."""
    failed, client = [], None
    with contextlib.ExitStack() as daemon, torch.no_grad():
        for name in names:
            start, (module, function) = time.perf_counter(), JOBS[name]
            try:
                client = client or daemon.enter_context(
                    quantd.local([0] if DEVICE == "cuda" else "cpu")
                )
                for line in getattr(importlib.import_module(f"jobs.{module}"), function)(client):
                    print(line, flush=True)
                torch.cuda.empty_cache()
            except Exception:
                traceback.print_exc()
                failed.append(name)
                daemon.close()
                client = None
            print(f"({name} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench --jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}")
    possible = [name for name in JOBS if DEVICE == "cuda" or JOBS[name][0] != "language_model"]
    names = parser.parse_args().jobs or possible
    if unknown := set(names) - JOBS.keys():
        parser.error(f"{min(unknown)!r} is no job; use some of {', '.join(JOBS)}")
    if left := set(names) - set(possible):
        parser.error(f"{min(left)!r} needs PyTorch with a GPU")
    torch.manual_seed(0)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU, so tiny sizes"
    print(f"{device}, torch {torch.__version__}\n\n{HEADING}", flush=True)
    if failed := run(names):
        sys.exit(f"failed: {', '.join(failed)}")


main()
