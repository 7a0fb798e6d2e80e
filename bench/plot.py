"""Draws the time of each scheme against M, beside cuBLAS and the floor, from a benchmark's JSON."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

# The best rates that any library reached on Hopper, in products a microsecond.
FLOAT16, EIGHT_BITS = 807e6 / 2, 1555e6 / 2
RATES = {
    "w4a16": FLOAT16,
    "w4a16-2of4": 1142e6 / 2,
    "nvfp4a16": FLOAT16,
    "w4a8-channel": EIGHT_BITS,
    "w4a8": EIGHT_BITS,
    "w4afp8": EIGHT_BITS,
    "w8a8-2of4": 2382e6 / 2,
    "w16a16-2of4": 1142e6 / 2,
    "w16a16-block": 2 * FLOAT16,
}


def floor(cell: dict[str, Any]) -> float:
    return float(max(cell["read_us"], cell["m"] * cell["n"] * cell["k"] / RATES[cell["case"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    cases: dict[str, dict[int, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for cell in report["cells"]:
        if cell["case"] in RATES:
            cases[cell["case"]][cell["m"]].append({**cell, "floor_us": floor(cell)})

    side = math.ceil(math.sqrt(len(cases)))
    figure = Figure(figsize=(3 * side, 2.5 * side), layout="constrained")
    grid = figure.subplots(side, side, sharex=True, sharey=True, squeeze=False)
    lines = [("cublas_us", "cuBLAS float16", "C7.-"), ("gemm_us", "quantd", "C0.-")]
    for axes, (case, rows) in zip(grid.flat, cases.items(), strict=False):
        for field, label, style in [*lines, ("floor_us", "floor", "k:")]:
            times = [geometric_mean(cell[field] for cell in cells) for cells in rows.values()]
            axes.loglog(list(rows), times, style, label=label)
        axes.set_xticks(list(rows), [str(m) for m in rows])
        axes.set_yticks([10, 30, 100, 300, 1000], ["10", "30", "100", "300", "1000"])
        axes.minorticks_off()
        axes.set_title(case)
    grid[0, 0].legend(frameon=False)
    figure.suptitle(f"{report['gpu']}, geometric mean over the shapes")
    figure.supxlabel("M, rows of x")
    figure.supylabel("microseconds")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantd"}):
        figure.savefig(args.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
