"""Small runs for the tests of stored and printed results. `python -m tests.support.results` rewrites the fixture."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import tracemerge
from tests.support import FIXTURES
from tests.support.files import Nsys, write_recording
from tests.support.simulation import simulate

STORED = FIXTURES / "formats" / "result-1"
STEPS, STEP_S = 6, 1.0
# By simulation.IDLE_W of 110: 0.3 s at 410 W, 0.4 s at 210 W, and 0.3 s idle.
HOT_J, COOL_J, IDLE_J = 123.0, 84.0, 33.0


def solver(hot="void lib::hot<float>(float *)", region="solve", host="node0", gpu=0, scale=1.0):
    """Each step runs the kernel `hot` in `region`, then `cool` in `halo`, and then waits."""
    rows, trace = [], Nsys(STEPS * STEP_S + 0.5, host=host, gpus=(gpu,))
    for step in range(STEPS):
        at = 0.25 + step * STEP_S
        rows += [(hot, at, at + 0.3, 300 * scale, 0), ("cool", at + 0.3, at + 0.7, 100, 0)]
        trace.range(f"step {step}", at, at + STEP_S).range(region, at, at + 0.3).range("halo", at + 0.3, at + 0.7)
        trace.kernel(hot, at, at + 0.3).kernel("cool", at + 0.3, at + 0.7)
    run = simulate(rows, STEPS * STEP_S + 0.5, np.random.default_rng(0), noise_w=0.5)
    power = write_recording({(gpu, "power_sample"): (run.times, run.readings)}, f"{host}.parquet", host)
    return trace.write(f"{host}.sqlite"), power


def files(folder):
    """Every file's bytes, and every folder, hidden ones too."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        tracemerge.merge(*solver(), output="out", step="step", skip=1, work={"tokens": 1000})
        shutil.rmtree(STORED, ignore_errors=True)
        shutil.copytree("out/parquet", STORED / "parquet")
        shutil.copy("out/summary.json", STORED)
