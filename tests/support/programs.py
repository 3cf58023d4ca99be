"""One simulated program, run again and again."""

from pathlib import Path

import numpy as np

from tests.support.files import EPOCH_NS, Nsys, write_recording
from tests.support.simulation import simulate


def program(folder, number, solve_s=0.3, solve_w=300, wait_s=0.2, extra=None, gpu=0, **about):
    """Five rounds of a wait and a solve, as run `number` of a day."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng, epoch = np.random.default_rng(number), EPOCH_NS + number * 60 * 10**9
    solve_s *= rng.normal(1, 0.003)
    starts = 0.2 + wait_s + np.arange(5) * (wait_s + solve_s)
    seconds = starts[-1] + solve_s + 0.5
    rows = [("solver", round(start, 4), round(start + solve_s, 4), solve_w, 0) for start in starts]
    rows += [(extra, seconds - 0.4, seconds - 0.3, 100, 0)] if extra else []
    sensor, trace = simulate(rows, seconds, rng, noise_w=2), Nsys(seconds, gpus=(gpu,), epoch_ns=epoch)
    for name, start, end, *_ in rows:
        trace.kernel(name, start, end).range(name.removesuffix("r"), start, end)
    for start in starts:
        trace.range("wait", round(start - wait_s, 4), round(start, 4))
    series = {(gpu, "power_sample"): (sensor.times, sensor.readings)}
    return trace.write(f"{folder}/run.sqlite"), write_recording(
        series, f"{folder}/power.parquet", epoch_ns=epoch, **about
    )
