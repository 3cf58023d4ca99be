"""Replay files of known bursts, and a fast loop of the same kernels for a merge."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from tests.support.files import EPOCH_NS, Nsys, write_recording
from tracemerge.model.columns.tables import table
from tracemerge.model.hardware import Device
from tracemerge.model.replay import BURSTS, SITES, WINDOWS, Replay
from tracemerge.replay import file as replay_file

IDLE_W, CLOCK_HZ, REPEATS = 100.0, 2e9, 50
# By name: watts, and seconds for each launch.
KERNELS = {"gemm": (650, 8e-4), "softmax": (400, 4e-4), "add": (250, 6e-4), "norm": (500, 2e-4)}


def burst(key, trial, watts, seconds, variant="warm", **more):
    excess_j = (watts - IDLE_W) * seconds * REPEATS
    times = dict.fromkeys(("quiet_start_ns", "start_ns", "end_ns", "quiet_end_ns"), EPOCH_NS)
    figures = {"repeats": REPEATS, "kernel_s": seconds * REPEATS, "excess_j": excess_j, "excess_sd_j": excess_j / 100}
    return (
        {"key": key, "trial": trial, "variant": variant, "idle_w": IDLE_W, "clock_hz": CLOCK_HZ}
        | times
        | figures
        | more
    )


def replay_of(kernels=KERNELS, bursts=None, clock_hz=CLOCK_HZ, **fields):
    """The program ran `kernels` while it was observed. By default each has four faithful bursts. Keys count from 1."""
    watts, seconds = np.array(list(kernels.values()), float).T
    keys = np.arange(len(kernels)) + 1
    if bursts is None:
        bursts = [burst(key, 4 * key + n, watts[key - 1], seconds[key - 1]) for key in keys for n in range(4)]
    spread = {"shortest_s": seconds * 0.99, "longest_s": seconds * 1.01}
    sites = table(SITES, key=keys, name=list(kernels), launches=1000, time_s=seconds * 1000, **spread)
    busy_s = seconds.sum() * 1000
    window = {"busy_s": busy_s, "energy_j": watts @ seconds * 1000, "clock_hz": clock_hz}
    windows = table(WINDOWS, start_ns=[EPOCH_NS], end_ns=EPOCH_NS + round(busy_s * 1e9), **window)
    made = Replay(("./app",), Device(name="NVIDIA H100"), 700.0, sites, windows, table(BURSTS, **pd.DataFrame(bursts)))
    return replace(made, **fields)


def write_replay(path="replay.parquet", *arguments, **options):
    replay_file.write(replay_of(*arguments, **options), Path(path))
    return Path(path)


def loop(kernels=KERNELS, steps=1500):
    """List (name, start, end) of a fixed sequence that begins after a second, and its watts."""
    names, (watts, seconds) = list(kernels) * steps, np.tile(np.array(list(kernels.values()), float).T, steps)
    ends = 1 + np.cumsum(seconds)
    return list(zip(names, ends - seconds, ends, strict=True)), watts


def write_power(launches, watts, path="power.parquet", clock_hz=CLOCK_HZ, limit_w=700, gpu=0, **about):
    """Record them with an H100's response, for a second longer than they last."""
    edges = np.array([0, launches[0][1], *(end for *_, end in launches), launches[-1][2] + 1])
    grid, step_s = np.arange(0, edges[-1], 1e-4), 1e-4
    joules = np.interp(grid, edges, np.append(0, np.cumsum(np.array([IDLE_W, *watts, IDLE_W]) * np.diff(edges))))
    kept = np.exp(-step_s / 0.013)
    lagged = IDLE_W + lfilter([1 - kept], [1, -kept], np.diff(joules) / step_s - IDLE_W)
    times = np.arange(0.01, edges[-1], 0.02003)
    readings = np.interp(times - 0.0041, grid[1:], lagged) + np.random.default_rng(1).normal(0, 3, len(times))
    series = {"power_sample": readings, "core_clock": clock_hz, "power_limit": limit_w}
    return write_recording({(gpu, name): (times, values) for name, values in series.items()}, path, **about)


def write_trace(launches, path="run.sqlite", grids=None, **options):
    trace = Nsys(launches[-1][2] + 0.9, **options)
    for name, start, end in launches:
        trace.kernel(name, start, end, grid=(grids or {}).get(name, 1))
    return trace.write(path)
