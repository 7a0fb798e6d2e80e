"""Rewrites the rows of the table of tuned plans that `quantd_bench --sweep` has timed."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).resolve().parents[1] / "kernels/cuda/plan/tuned_plans.inc"
HEADER = "// Written by `./dev tune`. Each line is a TunedPlan, and they are sorted by GPU.\n"
MAINLOOPS = ("kWarp", "kWarpgroup")
PAIRINGS = ("kNone", "kSharesTokens", "kSplitsInputs")
INVARIANT_TOKENS = 32
# A smaller gain is not worth a row.
LEAST_GAIN = 1.05


class Plan(NamedTuple):
    """A TilePlan, in the order of its fields."""

    mainloop: int
    tile_tokens: int
    tile_panels: int
    workers: int
    stages: int
    blocks: int
    stream_k: bool
    finishes_apart: bool
    token_stages: int
    pairing: int
    stages_y: bool
    splits: int
    shares_weights: bool

    def division(self) -> tuple[int, ...]:
        """What settles the order of a sum."""
        return self.tile_panels, self.workers, self.blocks, self.stream_k, self.splits

    def source(self) -> str:
        fields = {name: str(value).lower() for name, value in self._asdict().items()}
        fields["pairing"] = PAIRINGS[self.pairing]
        fields["mainloop"] = MAINLOOPS[self.mainloop]
        return ", ".join(fields.values())


class Sweep(NamedTuple):
    tokens: int
    chosen: Plan
    times: dict[Plan, float]

    def best(self, like: Plan | None = None) -> Plan:
        plans = [p for p in self.times if like is None or p.division() == like.division()]
        return min(plans, key=self.times.__getitem__)

    def is_gain(self, plan: Plan) -> bool:
        # With few tokens the model may keep a division that they alone would not list.
        chosen = self.times.get(self.chosen)
        return chosen is not None and chosen > LEAST_GAIN * self.times[plan]


def tune(sweeps: list[Sweep]) -> dict[int, Plan]:
    """The plans for one weight that beat the cost model's, by class of tokens."""
    many = [s for s in sweeps if s.tokens > INVARIANT_TOKENS]
    plans = {s.tokens: s.best() for s in many if s.is_gain(s.best())}

    # Few tokens must share a division, which the row for the most of them names.
    few = [s for s in sweeps if s.tokens <= INVARIANT_TOKENS]
    widest = next((s for s in few if s.tokens == INVARIANT_TOKENS), None)
    if widest is None:
        return plans
    swept = [{plan.division() for plan in s.times} for s in few]
    shared = [plan for plan in widest.times if all(plan.division() in of for of in swept)]
    like = min(shared, key=lambda plan: sum(s.times[s.best(plan)] for s in few))
    if any(s.is_gain(s.best(like)) for s in few):
        plans.update({s.tokens: s.best(like) for s in few})
    return plans


def rows_of(gpu: str, cells: Iterable[dict[str, Any]]) -> list[str]:
    weights: dict[tuple[Any, ...], list[Sweep]] = defaultdict(list)
    for cell in cells:
        if not cell["sweep"]:
            continue
        *weight, tokens = cell["key"]
        times = {Plan(**entry["plan"]): entry["gemm_us"] for entry in cell["sweep"]}
        weights[(cell["kernel"], *weight)].append(Sweep(tokens, Plan(**cell["plan"]), times))
    return [
        f"{{{json.dumps([gpu, *weight, tokens])[1:-1]}, {{{plan.source()}}}}},\n"
        for weight, sweeps in sorted(weights.items())
        for tokens, plan in sorted(tune(sweeps).items())
    ]


def key_of(row: str) -> list[Any]:
    """The fields before its plan."""
    return list(json.loads(f"[{row[1 : row.rindex(', {')]}]"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="JSON files of one model of GPU")
    parser.add_argument("--table", type=Path, default=TABLE)
    args = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in args.reports]
    gpus = {report["gpu"] for report in reports}
    if len(gpus) != 1:
        parser.error(f"the reports are of {sorted(gpus)}; give those of one GPU at a time")
    (gpu,) = gpus

    cells = [cell for report in reports for cell in report["cells"] if "sweep" in cell]
    swept = [[gpu, cell["kernel"], *cell["key"]] for cell in cells]
    old = [row for row in args.table.read_text().splitlines(keepends=True) if row.startswith("{")]
    new = rows_of(gpu, cells)
    kept = [row for row in old if key_of(row) not in swept]
    args.table.write_text(HEADER + "".join(sorted(kept + new, key=key_of)))
    print(f"{args.table}: {len(new)} plans for {gpu}")


if __name__ == "__main__":
    main()
