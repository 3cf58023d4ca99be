"""Check replay on a real NVIDIA GPU that nothing else uses, and print the figures of docs/validation.md.

python -m benchmarks.replay.check FOLDER [CHECK ...]

Run it with a Python that has tracemerge and the frameworks. A command whose log is in the folder is not run again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import tracemerge

HERE = Path(__file__).resolve().parent
NSYS = ("nsys", "profile", "-t", "cuda,nvtx", "-s", "none", "--cpuctxsw", "none", "--export", "sqlite", "-f", "true")
PROFILED = "--capture-range", "cudaProfilerApi", "--capture-range-end", "stop"  # for programs that mark their steps


def run(name, *command, **variables):
    """Run a command once, and return its log, which ends with its exit status and its time."""
    if not (log := Path(f"{name}.log")).exists():
        began = time.monotonic()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)
        log.write_text(f"{done.stdout}{done.stderr}status {done.returncode} after {time.monotonic() - began:.1f} s\n")
    return log.read_text()


def replay(name, *arguments, **variables):
    return run(f"{name}.replay", "tracemerge", "replay", "-o", f"{name}.replay.parquet", *arguments, **variables)


def record(name, *program):
    return run(name, "tracemerge", "record", "-o", f"{name}.parquet", "--", *NSYS, "-o", name, *program)


def table(name):
    found = subprocess.check_output(["tracemerge", "inspect", "--json", f"{name}.replay.parquet"])
    return json.loads(found)["replay"]


def compiled(source):
    run(source.stem, "nvcc", "-O3", "-std=c++17", "-arch=native", "-o", source.stem, source, "-ldl")
    return f"./{source.stem}"


def resolved(result):
    return result.kernels.energy_j[result.kernels.resolved].sum() / result.kernels.energy_j.sum()


def summary(name, *inputs):
    own = table(name)
    words = f"{len(own['kernels'])} kernels, {own['spent_s']:.0f} s: "
    words += f"{own['resolved_share']:.1%} resolved, closure {own['closure']:+.1%}"
    if not inputs:
        return words
    alone, both = (tracemerge.merge(*inputs, f"{name}.parquet", *more) for more in ([], [f"{name}.replay.parquet"]))
    closure = both.sensors.replayed_j.sum() / both.sensors.replayed_measured_j.sum() - 1
    moved = both.kernels.energy_j.sum() / alone.kernels.energy_j.sum() - 1
    return f"{words}. Merged: {resolved(alone):.1%} to {resolved(both):.1%}, closure {closure:+.1%}, total {moved:+.1%}"


def model(name, steps, seconds):
    record(name, "python", "models.py", name, steps)
    replay(name, "--stop", "--seconds", seconds, "python", "models.py", name, 10**6)
    return summary(name, f"{name}.sqlite")


def generate():
    command = "record", "-o", "generate.parquet", "--profile", "nsys", "--replay", "python", "generate.py", 12
    run("generate", "tracemerge", *command)
    return summary("generate", "generate.trace")


def jax():
    replay("jax", "--stop", "--seconds", 20, "python", "jax_train.py", "plain")
    return summary("jax")


def capped():
    """Two kernels at the power cap, in regions so long that the run resolves them by itself."""
    record("capped", "python", "mixed.py", 8, "capped")
    replay("capped", "--stop", "--seconds", 10, "--start-after", 6, "python", "mixed.py", 60, "capped")
    truth = watts(tracemerge.merge("capped.sqlite", "capped.parquet").kernels)
    errors = [f"{row['power_w'] / truth[row['name']] - 1:+.1%}" for row in table("capped")["kernels"]]
    return f"{summary('capped')}. Against the run's own figures: {', '.join(errors)}"


def watts(kernels):
    return (kernels.energy_j / kernels.time_s).set_axis(kernels.name)


def reference():
    """Six kernels in a loop of 7 ms, against the same in regions that the sensor resolves."""
    load = compiled(HERE.parent / "accuracy" / "load.cu")
    record("regions_short", load, 1, "regions_short")
    record("loop_fast", load, 1, "loop_fast")
    replay("loop_fast", "--stop", "--rerun", "--seconds", 15, load, 1, "loop_fast")
    own = pd.DataFrame(table("loop_fast")["kernels"]).set_index("name").head(6)
    truth = watts(tracemerge.merge("regions_short.sqlite", "regions_short.parquet").kernels)[own.index]
    merged = tracemerge.merge("loop_fast.sqlite", "loop_fast.parquet", "loop_fast.replay.parquet").kernels
    merged = merged[merged.name.isin(own.index)]
    parts = []
    for label, power_w, rows in (("Replay's table", own.power_w, own), ("Merged", watts(merged), merged)):
        errors = power_w / truth - 1
        listed = ", ".join(f"{name} {error:+.1%}" for name, error in errors.items())
        parts.append(f"{label}: {rows.resolved.sum()} of 6 resolved, mean error {errors.abs().mean():.1%} ({listed})")
    return ". ".join(parts)


def added():
    """One more operator in ResNet-50's step, against the measured change of the step."""
    log = run("added", "tracemerge", "record", "-o", "added.parquet", "python", "added.py")
    timing, readings = (
        json.loads(log.splitlines()[0]),
        pd.read_parquet("added.parquet").query("signal == 'power_sample'"),
    )
    times_ns, blocks = readings.time.astype("int64").to_numpy(), pd.DataFrame(timing["blocks"])
    so_far_j = np.append(0, np.cumsum(readings.value.to_numpy()[1:] * np.diff(times_ns) / 1e9))
    block_j = np.interp(blocks.end_ns, times_ns, so_far_j) - np.interp(blocks.start_ns, times_ns, so_far_j)
    by_round = blocks.assign(joules=block_j / timing["steps"], round=blocks.groupby("operator").cumcount())
    step_j, parts = by_round.pivot(index="round", columns="operator", values="joules"), []
    for operator, word in {"softmax": "SoftMaxForwardReg", "matmul": "_hsh_", "erfinv": "erfinv"}.items():
        replay(operator, "--stop", "--seconds", 10, "python", "added.py", operator)
        (row,) = [row for row in table(operator)["kernels"] if word in row["name"]]
        change, joules = step_j[operator] - step_j["none"], row["launch_j"] * timing["calls"]
        parts.append(
            f"{operator} {joules:.2f} J ({'resolved' if row['resolved'] else 'unresolved'}) against "
            f"{change.mean():.2f} ± {2.57 * change.sem():.2f} J: {joules / change.mean() - 1:+.1%}"
        )
    return "; ".join(parts)


def weights():
    """Training's weights without replay, with it, and with it on memory that PyTorch maps in pieces."""
    program, mapped = ("python", "training.py", 200), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    logs = record("training", *PROFILED, *program), replay("training", *program)
    logs += (replay("mapped", "--seconds", 10, *program, **mapped),)
    return f"weights {weight_hashes(logs)}; {summary('training', 'training.sqlite')}"


def weight_hashes(logs):
    return " ".join(line.split()[1][:12] for log in logs for line in log.splitlines() if line.startswith("weights"))


def full():
    """The same for a model too large for a copy, on a GPU of 80 GB."""
    program = "python", "full.py", 45
    logs = record("full", *PROFILED, *program), replay("full", "--seconds", 30, *program)
    return f"weights {weight_hashes(logs)}; {summary('full', 'full.sqlite')}"


def server():
    """Decoding from a graph, on a GPU that is 90% full. Its outputs are the same in every round."""
    log = replay("server", "--seconds", 30, "python", "generate.py", 30, 0.9)
    return f"{next(line for line in log.splitlines() if line.startswith('outputs'))}; {summary('server')}"


def rank():
    record("rank", *PROFILED, "python", "one_rank.py", "fake", 41)
    replay("rank", "--stop", "--seconds", 15, "python", "one_rank.py", "fake", 10**6)
    replay("world", "--stop", "--seconds", 5, "python", "one_rank.py", "nccl", 10**6)
    return f"one of 8: {summary('rank', 'rank.sqlite')}. A world of 1: {summary('world')}"


def duty():
    """Loops of one or two kernels, whose closure is replay's error on them."""
    closures = []
    for load in "memory", "short", "decoding", "mixed", "paused", "capped":
        replay(load, "--stop", "--seconds", 3.2, "python", "duty.py", load)
        closures.append(f"{load} {table(load)['closure']:+.1%}")
    return ", ".join(closures)


def long_bursts():
    load = compiled(HERE.parent / "accuracy" / "load.cu")
    replay("long", "--stop", "--rerun", "--seconds", 4.5, "--long-bursts", 5, load, 1, "loop_fast")
    rows = pd.DataFrame(table("long")["after_effects"]).dropna(subset="after_w")
    return ", ".join(f"{row.name} {row.after_low_w:.0f} to {row.after_high_w:.0f} W" for row in rows.itertuples())


def hazards():
    program, lines = compiled(HERE / "hazards.cu"), []
    for mode in "pinned", "threads", "graph", "green", "dependent", "pageable", "sort", "full", "full-graph":
        log = replay(f"hazard-{mode}", "--seconds", 4, program, mode, 6)
        lines.append(f"{mode}: {log.splitlines()[0]}")
    lines += replay("flag", program, "flag", 20).splitlines()[-3:]
    again = run(
        "flag.again", "tracemerge", "replay", "-o", "flag.replay.parquet", "--stop", "--seconds", 3, program, "flag", 20
    )
    return "\n  ".join([*lines, again.splitlines()[0], again.splitlines()[-1]])


CHECKS = {"resnet": partial(model, "resnet", 100, 60), "train": partial(model, "train", 100, 35)}
# Decoding needs many steps to outweigh its one prefill, which is warm-up and so is not replayed.
CHECKS |= {"decode": partial(model, "decode", 1200, 30)}
CHECKS |= {check.__name__: check for check in (generate, server, rank, jax, capped, duty, reference, added)}
CHECKS |= {check.__name__: check for check in (long_bursts, weights, full, hazards)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=f"any of: {', '.join(CHECKS)}")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for program in HERE.glob("*.py"):
        shutil.copy(program, options.folder)
    os.chdir(options.folder)
    for name in options.checks:
        print(f"{name}: {CHECKS[name]()}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
