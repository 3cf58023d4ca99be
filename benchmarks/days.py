"""Pack and merge days of eight simulated GPUs at the recorder's own rates. Print each step's time, memory and error.

python -m benchmarks.days [--hours 24 168] [--work DIR] [CASE ...]

A week needs 11 GB of disk, which is freed at the end.
"""

import argparse
import json
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import measured
from tests.support import COMMAND

GPUS, ROUND_S = 8, 60
CASES = ("journal", "alone", "inspect", "between", "diff", "compare", "trace", "regions", "requests")
PACK = "import sys, pathlib; from tracemerge.recorder.packing import pack; assert pack(pathlib.Path(sys.argv[1])).whole"


def write_training(folder, rounds, marked=False, number=0):
    """Write a journal and the trace of its middle minute, and return the true figures."""
    from tests.support.long_runs import long_training

    run = long_training(rounds, ROUND_S, gpus=GPUS, tags={"run": str(number)})
    run.epoch_ns += number * run.seconds * 10**9
    run.journal(folder / "power.parquet")
    run.trace(rounds // 2, folder / "run.sqlite")
    if marked:
        run.mark(folder / "power.parquet")
    return {
        "total": GPUS * run.joules(0, run.seconds),
        "between": GPUS * run.joules(run.seconds / 2 + 3.3, run.seconds / 2 + 13.3),
        "kernel": run.run.truth["forward"],
        "region": GPUS * rounds * run.run.truth["forward"],
        "markers": rounds * len(run.run.kernels),
    }


def write_serving(folder, rounds):
    from tests.support.long_runs import long_serving

    run, energy_j = long_serving(rounds, ROUND_S, path=folder / "requests.csv", gpus=GPUS)
    run.journal(folder / "power.parquet")
    return {"requests": rounds * len(energy_j), "served": GPUS * rounds * energy_j.sum()}


def requests_j(folder):
    import tracemerge

    return tracemerge.load(folder).requests.energy_j.sum()


def apart(function, *arguments):
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
        return pool.submit(function, *arguments).result()


def written(write, folder, *arguments):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return apart(write, folder, *arguments)


def show(title, cost, found=None, true=None):
    error = "" if true is None else f", {found / true - 1:+.3%} off"
    print(f"  {title}: {cost.wall_s:.0f} s, {cost.cpu_s:.0f} s of CPU, {cost.resident_gb:.2f} GB{error}", flush=True)


def merged(folder, *arguments):
    shutil.rmtree(folder / "out", ignore_errors=True)
    cost = measured(*COMMAND, "merge", folder / "power.parquet", *arguments, "-o", folder / "out")
    return cost, json.loads((folder / "out" / "summary.json").read_text())


def energy_of(rows, name):
    return next(row["energy_j"] for row in rows if row["name"] == name)


def packed(title, folder):
    show(title, measured(sys.executable, "-c", PACK, folder / "power.parquet"))


def unmarked(cases, folder, rounds):
    true, recording = written(write_training, folder, rounds), folder / "power.parquet"
    for case in ("journal", "pack", "alone"):
        if case == "pack":
            packed("pack", folder)
        elif case in cases:
            cost, summary = merged(folder)
            show(f"merge, {case}", cost, sum(sensor["measured_j"] for sensor in summary["sensors"]), true["total"])
    if "inspect" in cases:
        show("inspect", measured(*COMMAND, "inspect", recording))
    if "between" in cases:
        cost, summary = merged(folder, "--between", f"{rounds * ROUND_S / 2 + 3.3},{rounds * ROUND_S / 2 + 13.3}")
        show("merge, 10 s by --between", cost, summary["about"]["intervals"][0]["energy_j"], true["between"])
    if "trace" in cases:
        cost, summary = merged(folder, folder / "run.sqlite")
        show("merge, with a minute's trace", cost, energy_of(summary["kernels"], "forward"), true["kernel"])
    if compared := sorted({"diff", "compare"} & cases):
        written(write_training, folder / "later", rounds, False, 1)
        measured(sys.executable, "-c", PACK, folder / "later" / "power.parquet")
    for case in compared:
        show(f"{case}, of two such runs", measured(*COMMAND, case, recording, folder / "later" / "power.parquet"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--hours", type=float, nargs="+", default=[24, 168])
    parser.add_argument("--work", type=Path, help="where the inputs are made")
    options = parser.parse_args()
    cases = set(options.cases or CASES)
    for hours in options.hours:
        print(f"{hours:g} hours", flush=True)
        with tempfile.TemporaryDirectory(dir=options.work) as scratch:
            folder, rounds = Path(scratch, "run"), round(hours * 3600 / ROUND_S)
            if cases - {"regions", "requests"}:
                unmarked(cases, folder, rounds)
            if "regions" in cases:
                true = written(write_training, folder, rounds, True)
                packed(f"pack, with {true['markers']:,} markers", folder)
                cost, summary = merged(folder)
                show("merge, with those", cost, energy_of(summary["regions"], "forward"), true["region"])
            if "requests" in cases:
                true = written(write_serving, folder, rounds)
                measured(sys.executable, "-c", PACK, folder / "power.parquet")
                cost, _ = merged(folder, folder / "requests.csv")
                served_j = apart(requests_j, folder / "out")
                show(f"merge, with {true['requests']:,} requests", cost, served_j, true["served"])


if __name__ == "__main__":
    main()
