"""Simulated runs of awkward shapes, for the benchmark of speed.

Each function writes a run's files into a folder, at `scale` times the size that its docstring gives, and returns the
true joules of its work.
"""

import json
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support import programs, ranks, replay_files
from tests.support.files import PID, Nsys, ns, write_recording
from tests.support.serving import Server, serve
from tests.support.simulation import IDLE_W, simulate

KERNEL_S, PITCH_S = 2e-4, 3e-4


def program(count, names=20, seed=0):
    """Short kernels whose mix changes every 200 calls, and the readings that they give."""
    rng = np.random.default_rng(seed)
    name = (rng.integers(0, names, count // 200 + 1).repeat(200)[:count] + rng.integers(0, names // 5, count)) % names
    start = (0.2 + np.arange(count) * PITCH_S).round(4)
    watts = np.random.default_rng(0).uniform(20, 400, names)[name]
    rows = pd.DataFrame({"name": name, "start": start, "end": start + KERNEL_S, "watts": watts, "stream": 7})
    return simulate(rows, start[-1] + 0.3, rng, noise_w=3)


def traced(run, trace, gpu=0):
    for kernel in run.kernels.itertuples():
        trace.kernel(
            f"void app::kernel_{kernel.name}<float>(float *)", kernel.start, kernel.end, pid=PID + gpu, device=gpu
        )
    return trace


def write(folder, trace, *runs):
    trace.write(folder / "run.sqlite")
    series = {(gpu, "power_sample"): (run.times, run.readings) for gpu, run in enumerate(runs)}
    write_recording(series, folder / "power.parquet")
    return sum(run.truth.sum() for run in runs)


def kernels(folder, scale):
    """A million kernels, in steps of a thousand."""
    run = program(int(1e6 * scale))
    trace = traced(run, Nsys(run.seconds))
    for start in run.kernels.start[::1000]:
        trace.range("step", start - 1e-5, start + 1000 * PITCH_S - 2e-5)
    return write(folder, trace, run)


def metrics(folder, scale):
    """A minute of kernels, with 20 kHz of 20 GPU metrics."""
    joules, source = kernels(folder, scale / 5), 1 << 48
    used = ["GPC Clock Frequency", "SMs Active", "SM Issue", "Tensor Active", "DRAM Read Bandwidth"]
    used += ["DRAM Write Bandwidth"]
    names = [(source, *pair) for pair in enumerate([*used, *(f"Other {number}" for number in range(14))])]
    with closing(sqlite3.connect(folder / "run.sqlite")) as db, db:
        db.execute("create table TARGET_INFO_GPU_METRICS (typeId, metricId, metricName)")
        db.executemany("insert into TARGET_INFO_GPU_METRICS values (?, ?, ?)", names)
        db.execute(f"""
            create table GPU_METRICS as
            with recursive times(at) as (select 0 union all select at + 50000 from times where at < {ns(60.5 * scale)})
            select at timestamp, typeId, metricId, iif(metricId, (at / 50000 * metricId) % 50, 1980000000) value
            from times cross join TARGET_INFO_GPU_METRICS""")
    return joules


def collectives(folder, scale):
    """8 ranks with 40,000 all-reduces each, one of them slow."""
    job = ranks.Job(8, {5: 0.2})
    for _ in job.steps(int(40_000 * scale)):
        job.compute(job.everyone, 0.004)
        job.meet(job.everyone, "allreduce", 0.001)
    job.write(folder / "job", ranks.nsys, per_host=8)


def sweep(folder, scale):
    """A sweep of 100 runs."""
    for number in range(int(100 * scale)):
        batch = 1 + number // 2
        programs.repetition(
            folder / str(number), number, 0.2 + 0.2 / batch, 200 + 4 * batch, tags={"batch": str(batch)}
        )


def ranges(folder, scale):
    """A million ranges, each with a name of its own until folded, and a kernel."""
    run = program(int(1e6 * scale))
    trace = traced(run, Nsys(run.seconds))
    for number, kernel in enumerate(run.kernels.itertuples()):
        trace.range(f"aten::op_{kernel.name}, op_id = {number}", kernel.start, kernel.start + 1e-5)
    return write(folder, trace, run)


def names(folder, scale):
    """50,000 distinct kernel names in a million calls."""
    run = program(int(1e6 * scale), int(50_000 * scale))
    return write(folder, traced(run, Nsys(run.seconds)), run)


def depth(folder, scale):
    """A million ranges nested 200 deep, with a kernel at each level."""
    run = program(int(1e6 * scale))
    trace, starts = traced(run, Nsys(run.seconds)), run.kernels.start.to_numpy().reshape(-1, 200)
    for nest in starts:
        for level, start in enumerate(nest):
            trace.range(f"level_{level}", start, nest[-1] + 1e-5 + (200 - level) * 1e-7)
    return write(folder, trace, run)


def gpus(folder, scale):
    """8 GPUs with 250,000 kernels each."""
    runs = [program(int(250_000 * scale), seed=gpu) for gpu in range(8)]
    trace = Nsys(runs[0].seconds, gpus=range(8))
    for gpu, run in enumerate(runs):
        traced(run, trace, gpu)
    return write(folder, trace, *runs)


def day(folder, scale):
    """24 hours of recording, with a trace of 10 s in its middle."""
    run, half_s = program(33_000), 43_200 * scale
    traced(run, Nsys(run.seconds)).write(folder / "run.sqlite")
    times = np.arange(-half_s, half_s, 0.02) + run.times[0]
    watts = np.interp(times, run.times, run.readings, IDLE_W, IDLE_W) + np.random.default_rng(0).normal(
        0, 0.5, len(times)
    )
    slow = {"power_instant": watts[::25], "temperature": 50, "core_clock": 2e9, "throttle_reasons": 0, "utilization": 0}
    series = {(0, "power_sample"): (times, watts)} | {(0, name): (times[::25], values) for name, values in slow.items()}
    write_recording(series, folder / "power.parquet")
    return run.truth.sum()


def modules(folder, scale):
    """100,000 module instances in 1,000 blocks, each called five times."""
    run, instances = program(int(500_000 * scale)), int(100_000 * scale)
    trace, starts = traced(run, Nsys(run.seconds)), run.kernels.start.to_numpy()
    for number, start in enumerate(starts):
        block, layer = divmod(number % instances, 100)
        trace.range(f"nn.Module: Layer{layer}_{block}", start - 1e-5, start + 1e-5)
        if not layer:
            trace.range(f"nn.Module: Block_{block}", start - 2e-5, starts[number + 99] + 2e-5)
    return write(folder, trace, run)


def replayed(folder, scale):
    """5,000 replayed kernels, in a fixed loop of 100 steps."""
    drawn = np.random.default_rng(0).uniform((150, 2e-5), (600, 2e-4), (int(5000 * scale), 2))
    kernels = {f"kernel_{number}": tuple(pair) for number, pair in enumerate(drawn)}
    launches, watts = replay_files.loop(kernels, 100)
    replay_files.write_replay(folder / "replay.parquet", kernels)
    replay_files.write_power(launches, watts, folder / "power.parquet")
    replay_files.write_trace(launches, folder / "run.sqlite")
    return 100 * drawn.prod(axis=1).sum()


def requests(folder, scale):
    """A million requests, in one simulated minute repeated, as vLLM's benchmark saves them."""
    run = serve(Server(2048), 60, users=128)
    copies, (times, watts) = -(-int(1e6 * scale) // len(run.requests)), run.readings[0, "power_sample"]
    shifts = np.arange(copies)[:, None] * len(times) * 0.02
    with chdir(folder):
        write_recording({(0, "power_sample"): ((times + shifts).ravel(), np.tile(watts, copies))})
        log = Path(run.vllm())
        lists = json.loads(log.read_text())
        with log.open("w") as file:
            file.write(f'{{"total_input_tokens": {lists.pop("total_input_tokens") * copies}')
            starts = (np.array(lists.pop("start_times")) + shifts).ravel().tolist()
            for key, values in lists.items():
                listed = json.dumps(values)[1:-1]
                file.writelines([f', "{key}": [{listed}', *[f", {listed}"] * (copies - 1), "]"])
            file.write(f', "start_times": {json.dumps(starts)}}}')
    return copies * run.energy_j.sum()
