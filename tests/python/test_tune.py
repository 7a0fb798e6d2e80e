"""The script that writes the table of tuned plans."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TUNE = Path(__file__).resolve().parents[2] / "bench/tune.py"
pytestmark = pytest.mark.skipif(not TUNE.exists(), reason="needs a checkout")


def plan(tokens, panels):
    fixed = {"workers": 4, "stages": 6, "blocks": 128, "token_stages": 6, "pairing": 2, "splits": 2}
    flags = dict.fromkeys(["stream_k", "finishes_apart", "stages_y", "shares_weights"], False)
    return {"mainloop": 1, "tile_tokens": tokens, "tile_panels": panels, **fixed, **flags}


def cell(tokens, chosen, times):
    sweep = [{"plan": plan(tokens, panels), "gemm_us": time} for panels, time in times.items()]
    key = [4224, 64, 32, tokens]
    return {"kernel": "sm90_w4a16", "key": key, "plan": plan(tokens, chosen), "sweep": sweep}


def tune(folder, gpu, cells):
    report, table = folder / "report.json", folder / "table.inc"
    report.write_text(json.dumps({"gpu": gpu, "cells": cells}))
    table.touch()
    subprocess.run([sys.executable, TUNE, report, "--table", table], check=True)
    return table.read_text().splitlines()[1:]


def row(gpu, tokens, panels):
    rest = "4, 6, 128, false, false, 6, kSplitsInputs, false, 2, false"
    start = f'"{gpu}", "sm90_w4a16", 4224, 64, 32, {tokens}'
    return f"{{{start}, {{kWarpgroup, {tokens}, {panels}, {rest}}}}},"


def test_only_a_clear_gain_gets_a_row(tmp_path):
    cells = [cell(64, 1, {1: 10, 2: 9}), cell(128, 1, {1: 10, 2: 9.6})]
    assert tune(tmp_path, "A", cells) == [row("A", 64, 2)]


def test_few_tokens_get_one_division(tmp_path):
    cells = [cell(16, 4, {1: 5, 2: 6, 4: 9}), cell(32, 4, {1: 12, 2: 7, 4: 6})]
    assert tune(tmp_path, "A", cells) == [row("A", 16, 2), row("A", 32, 2)]


def test_swept_rows_are_replaced_and_the_others_kept_in_order(tmp_path):
    tune(tmp_path, "B", [cell(64, 1, {1: 10, 2: 9})])
    tune(tmp_path, "A", [cell(tokens, 1, {1: 10, 2: 9}) for tokens in (64, 128, 256)])
    rows = tune(tmp_path, "A", [cell(64, 1, {1: 10, 4: 8}), cell(256, 1, {1: 9, 2: 10})])
    assert rows == [row("A", 64, 4), row("A", 128, 2), row("B", 64, 2)]
