"""Measure what sampling GPU metrics adds to a GPU's power.

    python -m benchmarks.programs.sampling FOLDER

A few loads below the cap take turns, while Nsight Systems samples in another process at some times and not at others.
With a FOLDER that holds such a run already, it only prints the figures.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

import tracemerge

FREQUENCIES = (20_000, 10_000, 1000, 20_000)
TURN_S, SETTLING_S, SAMPLED_S, PAUSE_S = 0.4, 0.15, 3.3, 1.0


def loads():
    import torch

    large, small = torch.randn(1 << 28, device="cuda"), torch.randn(1 << 16, device="cuda")
    square = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)

    def products():
        for _ in range(20):
            square @ square
        torch.cuda._sleep(1_000_000)

    found = {"idle": lambda: time.sleep(0.01), "tiny kernels": small.sin, "memory": large.neg, "products": products}
    return found, torch.cuda.synchronize


def sample(folder):
    """Sample at each frequency in turn. Return when nsys ran, and when its command did, which is when it sampled."""
    sessions = []
    for hertz in FREQUENCIES:
        time.sleep(PAUSE_S)
        nsys = ["nsys", "profile", "-t", "none", "-s", "none", "--cpuctxsw", "none", "-f", "true", "-o", folder / "run"]
        nsys += ["--gpu-metrics-devices", "0", "--gpu-metrics-frequency", str(hertz)]
        began, times = time.time_ns(), folder / "times"
        subprocess.run([*nsys, "sh", "-c", f"(date +%s%N; sleep {SAMPLED_S}; date +%s%N) > {times}"], check=True)
        sessions.append([hertz, began, *map(int, times.read_text().split()), time.time_ns()])
    time.sleep(2 * PAUSE_S)
    return sessions


def capture(folder):
    steps, wait = loads()
    turns = []
    with tracemerge.record(folder / "power.parquet"), ThreadPoolExecutor(1) as pool:
        sessions = pool.submit(sample, folder)
        while not sessions.done():
            for name, step in steps.items():
                began = time.time_ns()
                while time.time_ns() - began < TURN_S * 1e9:
                    step()
                    wait()
                turns.append([name, began, time.time_ns()])
    (folder / "turns.json").write_text(json.dumps({"turns": turns, "sessions": sessions.result()}))


def figures(folder):
    """Average each turn's readings, and then the turns of each load at each frequency. No sampling is 0 Hz."""
    log = json.loads((folder / "turns.json").read_text())
    readings, rows = pd.read_parquet(folder / "power.parquet").query("signal == 'power_sample'"), []
    times_ns = readings.time.astype("int64")
    for name, start, end in log["turns"]:
        watts = readings.value[times_ns.between(start + SETTLING_S * 1e9, end)].mean()
        rows += [(name, hertz, watts) for hertz, _, since, until, _ in log["sessions"] if since < start and end < until]
        if all(end < began or until + 0.5e9 < start for _, began, _, until, _ in log["sessions"]):
            rows.append((name, 0, watts))
    return pd.DataFrame(rows, columns=["load", "hertz", "watts"]).groupby(["load", "hertz"]).watts.agg(["mean", "sem"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not (folder / "turns.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        capture(folder)
    print(figures(folder).unstack().round(1))
