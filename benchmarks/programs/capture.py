"""Trace and replay programs on this machine's GPU, each into a folder of its own, from which a prior is learned.

    python -m benchmarks.programs.capture FOLDER [PROGRAM ...]

It needs nsys, and the libraries that the programs import. While one program has the GPU, the next ones load their
libraries, which would otherwise take most of the time. They wait for a file, their gate, and touch the GPU only then.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import tracemerge

PROGRAMS = [
    *(f"training.{name}" for name in ("bert", "gpt2", "gemma", "resnet", "convnext", "mobilenet", "unet", "lstm")),
    *(f"training.{name}" for name in ("recommender", "graph_network", "compiled")),
    *(f"inference.{name}" for name in ("translation", "decoding", "speech", "quantised")),
    *(f"arrays.{name}" for name in ("spectral", "dense", "pagerank", "analytics", "simulation")),
    *("xla.mixer", "kokkos.hydro", "kokkos.particles"),
]
NSYS = [
    *("nsys", "profile", "-t", "cuda,nvtx", "-s", "none", "--cpuctxsw", "none", "--cuda-graph-trace", "node"),
    *("--capture-range", "cudaProfilerApi", "--capture-range-end", "stop", "-f", "true", "-e", "OPERATORS=1"),
]
METRICS = ["--gpu-metrics-devices", "0", "--gpu-metrics-frequency", "20000"]
IDLE_S = 0.3  # recorded after the work, so that the idle power shows
PATIENCE_S = 45  # for a program, beyond its own time


def program(name, seconds, *gate):
    return [sys.executable, "-m", f"{__package__}.run", name, str(seconds), *map(str, gate)]


def start(command, log):
    with log.open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)


def admit(process, gate, seconds):
    """Open a program's gate, and wait until it has finished with the GPU."""
    gate.touch()
    end = time.monotonic() + seconds + PATIENCE_S
    while gate.exists() and process.poll() is None:
        if time.monotonic() > end:
            os.killpg(process.pid, signal.SIGKILL)
        time.sleep(0.02)
    gate.unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="*", default=PROGRAMS)
    parser.add_argument("--trace", type=float, default=1.2, help="seconds of steps to trace")
    parser.add_argument("--replay", type=float, default=10, help="seconds of replay")
    parser.add_argument("--no-metrics", action="store_true", help="trace without GPU metrics")
    parser.add_argument("--until", type=float, default=float("inf"), help="begin no program after so many seconds")
    options, began = parser.parse_intermixed_args(), time.monotonic()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    folders = [options.folder / name.partition(".")[2] for name in options.programs]

    def start_both(name, folder):
        folder.mkdir(parents=True, exist_ok=True)
        nsys = [*NSYS, *([] if options.no_metrics else METRICS), "-o", folder / "run"]
        replay = [sys.executable, "-m", "tracemerge", "replay", "--stop", "--force", "-o", folder / "replay.parquet"]
        replay += ["--seconds", str(options.replay), "--"]
        return (
            start([*nsys, *program(name, options.trace, folder / "trace.gate")], folder / "trace.log"),
            start([*replay, *program(name, 1e9, folder / "replay.gate")], folder / "replay.log"),
        )

    waiting, started = start_both(options.programs[0], folders[0]), []
    for number, folder in enumerate(folders):
        tracing, replaying = waiting
        started += waiting
        with tracemerge.record(folder / "power.parquet"):
            admit(tracing, folder / "trace.gate", options.trace)
            time.sleep(IDLE_S)
        traced_s = time.monotonic() - began
        is_last = number + 1 == len(folders) or traced_s > options.until
        if not is_last:
            waiting = start_both(options.programs[number + 1], folders[number + 1])
        admit(replaying, folder / "replay.gate", options.replay)
        print(f"{folder.name}: traced at {traced_s:.0f} s, replayed at {time.monotonic() - began:.0f} s", flush=True)
        if is_last:
            break
    for process in started:
        process.wait()


if __name__ == "__main__":
    main()
