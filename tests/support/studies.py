"""Simulated runs of steps, for diff, compare and sweep."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from tests.support.files import EPOCH_NS, Nsys
from tests.support.simulation import IDLE_W, simulate
from tracemerge.cli import main

# The parts of a step: a region, its kernel, seconds and watts. A part with no kernel leaves the GPU idle.
STEP = (("forward", "gemm", 0.2, 400), ("update", "adam", 0.1, 200))
STEP_J = 100


def run_of_steps(folder, number, steps, between=(), rest_w=None, gpu=0, **about):
    """Write run `number` of a day. `steps` has each step's parts, and `between` those that follow each step.

    With `rest_w`, a meter reads the node, which draws that much besides the GPU.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    epoch, rows, ranges, now = EPOCH_NS + number * 60 * 10**9, [], [], 0.5
    for step in steps:
        for name, parts in (("step", step), (None, between)):
            began = now
            for region, kernel, seconds, watts in parts:
                ranges.append((region, now, end := round(now + seconds, 4)))
                rows += [(kernel, now, end, watts - IDLE_W, 0)] if kernel else []
                now = end
            ranges += [(name, began, now)] if name else []
    sensor, trace = (
        simulate(rows, now + 0.3, np.random.default_rng(number), noise_w=1),
        Nsys(now + 0.1, "node0", (gpu,), epoch),
    )
    for name, start, end in sorted(ranges, key=lambda one: (one[1], -one[2], one[0] != "step")):
        trace.range(name, start, end)
    for name, start, end, *_ in rows:
        trace.kernel(name, start, end, launch=start + 1e-6)
    trace.write(f"{folder}/run.sqlite")
    sensor.recording(f"{folder}/power.parquet", gpu, epoch_ns=epoch, **about)
    if rest_w is not None:
        node = {"time_s": epoch / 1e9 + sensor.times, "node_power_w": sensor.readings + rest_w}
        pd.DataFrame(node).to_csv(f"{folder}/node.csv", index=False)
    return folder


def gated(capsys, *arguments):
    """Run `diff` in this process, and return its exit status and all that it printed."""
    with patch.object(sys, "argv", ["tracemerge", "diff", *map(str, arguments)]):
        try:
            main()
        except SystemExit as ended:
            return ended.code or 0, "".join(capsys.readouterr())
    return 0, "".join(capsys.readouterr())
