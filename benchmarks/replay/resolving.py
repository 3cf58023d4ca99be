"""How long replay needs to resolve 95% of the kernels' energy: python -m benchmarks.replay.resolving

Each held-out program's replay is cut short, as if it had been stopped, and merged with the program's run. The floor is
the time for one trial of each kernel that makes up the 95%.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tracemerge
from benchmarks.programs.learn import HELD_OUT
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file
from tracemerge.replay import file

WANTED = 0.95
SECONDS = (1, 2, 3, 5, 7, 10, 15, 20, 25, 30)


def first_trials(replay, seconds):
    ends = replay.bursts.groupby("trial").quiet_end_ns.transform("max")
    kept = (ends.max() - ends) / 1e9 >= replay.spent_s - seconds
    return replace(replay, bursts=replay.bursts[kept].reset_index(drop=True), spent_s=seconds, complete=False)


def kernels_with(replay, folder):
    with TemporaryDirectory() as scratch:
        file.write(replay, path := Path(scratch, "replay.parquet"))
        return tracemerge.merge(folder / "run.sqlite.xz", folder / "power.parquet", path).kernels.query(
            "kind == 'kernel'"
        )


def main():
    for folder in HELD_OUT:
        replay = read_file(folder / "replay.parquet", ReadOptions())[0].replay
        for seconds in SECONDS:
            if len((short := first_trials(replay, seconds)).bursts):
                kernels = kernels_with(short, folder)
                shares = kernels.energy_j / kernels.energy_j.sum()
                if (resolved := shares[kernels.resolved].sum()) >= WANTED:
                    break
        needed = 1 + (shares.sort_values(ascending=False).cumsum() < WANTED).sum()
        floor_s = needed * replay.spent_s / replay.bursts.trial.nunique()
        print(f"{folder.name}: {resolved:.1%} after {seconds} s; the floor is {floor_s:.1f} s, for {needed} kernels")


if __name__ == "__main__":
    main()
