"""Times whole jobs with default settings, each beside PyTorch in 16 bits."""

import argparse

import torch

import quantd
from jobs import language_model, service
from jobs.timing import HEADING

JOBS = {
    "layers": language_model.four_layers,
    "experts": service.experts,
    "search": service.search,
    "gemm": service.gemm,
    "quantize": service.quantize,
    "model": language_model.whole_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench --jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}")
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - JOBS.keys():
        parser.error(f"{min(unknown)!r} is no job; use some of {', '.join(JOBS)}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs PyTorch with a GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{HEADING}")
    with quantd.local(devices=[0]) as client, torch.no_grad():
        for name in names:
            for line in JOBS[name](client):
                print(line, flush=True)
            torch.cuda.empty_cache()


main()
