"""Score the waiting, the blame and the straggler's saving on simulated jobs, whose truth is exact.

    python -m benchmarks.waiting [CASE ...] [--seeds N] [--rows]

Each case runs with a straggler for one of four causes, balanced with jitter, and with a straggler that moves around.
Hosts' clocks are up to 5 s off and drift. The true saving is from the same job with no straggler.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import tracemerge
from tests.support import ranks
from tests.support.ranks import Job

CAUSES = ("slower_kernels", "lower_clock", "more_work", "late_host")
CASES = {
    "data": (8, ranks.data_parallel, ranks.torch),
    "data_nsys": (8, ranks.data_parallel, ranks.nsys),
    "overlapped": (8, ranks.overlapped, partial(ranks.torch, notes=("group", "number"))),
    "three_ways": (12, ranks.three_ways, ranks.torch),
    "three_ways_nsys": (12, ranks.three_ways, ranks.nsys),
    "pipeline": (4, partial(ranks.three_ways, tensor=1, stages=4), ranks.torch),
    "stencil": (8, ranks.stencil, ranks.mpi),
    "messages_only": (8, partial(ranks.stencil, sum_every=0), ranks.mpi),
    "rooted": (8, ranks.gathered, partial(ranks.mpi, from_start=False)),
}


def score(case: str, kind: str, seed: int) -> dict:
    count, program, trace = CASES[case]
    random, is_mpi = np.random.default_rng([seed, count]), getattr(trace, "func", trace) is ranks.mpi
    late, delay, cause = int(random.integers(count)), random.uniform(0.15, 0.4), CAUSES[seed % len(CAUSES)]
    turns = random.integers(count, size=100).tolist()
    slow = {"straggler": {late: delay}, "balanced": {}, "moving": lambda step: {turns[step]: delay}}[kind]
    jitter = random.uniform(0.005, 0.08 if kind == "balanced" else 0.03)
    job = program(Job(count, slow, cause, jitter, seed=seed))
    with tempfile.TemporaryDirectory() as folder:
        inputs = job.write(Path(folder, "job"), trace, min(4, count // 2), clock_error_s=5, drift=2e-5)
        result = tracemerge.merge(inputs, jobs=1)
    rows, truth = result.waiting.set_index("rank"), job.truth(is_mpi)
    named, planted = set(rows.index[rows.is_straggler]), {late} if kind == "straggler" else set()
    found = {
        "case": case,
        "kind": kind,
        "seed": seed,
        "error": rows.waited_j.sum() / truth.waited_j.sum() - 1,
        "inside": truth.waited_j.between(rows.waited_low_j.to_numpy(), rows.waited_high_j.to_numpy()).mean(),
        "width": (rows.waited_high_j.sum() - rows.waited_low_j.sum()) / 2 / truth.waited_j.sum(),
        "wrong": len(named - planted),
    }
    if planted:
        found |= {"named": late in named, "blame": rows.caused_j[late] / rows.caused_j.sum()}
        found["cause"] = rows.cause[late] == cause
        # Work that is handed over is still done.
        even = dict.fromkeys(range(count), delay / count) if cause == "more_work" else {}
        saved_j = truth.drawn_j.sum() - program(Job(count, even, cause, jitter, seed=seed)).truth(is_mpi).drawn_j.sum()
        for advice in result.advice[result.advice.code == "straggler"].itertuples():
            found |= {
                "saving": advice.saving_j / saved_j - 1,
                "saving_inside": advice.low_j <= saved_j <= advice.high_j,
            }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", action="store_true", help="print every job")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    kinds = ("straggler", "balanced", "moving")
    rows = pd.DataFrame(score(case, kind, seed) for case in given.cases for kind in kinds for seed in seeds)
    rows = rows.set_index(["case", "kind", "seed"]).astype(float)
    if given.rows:
        print(rows.round(3).to_string(na_rep=""))
    how = (
        dict.fromkeys(rows, "mean")
        | {"wrong": "sum"}
        | dict.fromkeys(rows.columns.intersection(["error", "saving"]), "median")
    )
    sizes = rows.abs()
    print(
        pd.concat([sizes.groupby("case", sort=False).agg(how), sizes.agg(how).to_frame("all").T]).round(3).to_string()
    )
    print("error and saving are median relative errors; wrong counts ranks; the others are means")


if __name__ == "__main__":
    main()
