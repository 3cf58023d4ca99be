"""Learn the prior that comes with tracemerge from the captures here, or score the method on them.

    python -m benchmarks.programs.learn            writes tracemerge/formats/prior.parquet
    python -m benchmarks.programs.learn --score    scores each program with a prior that has none of its kernels
    python -m benchmarks.programs.learn --held-out scores the programs that it was not learned from, and their replays

A kernel's reference is its power in the program's replay, plus what sampling GPU metrics adds, times its traced time,
and scaled to the run's own total. The error is the sum of the kernels' absolute errors over the sum of their energies.
Covered is the share of the energy whose bounds come within 5% of the reference.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import tracemerge
from benchmarks.programs.pack import unpack
from tracemerge.api.learn import learn
from tracemerge.attribute.assign import sampling
from tracemerge.formats import prior as stored
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file
from tracemerge.replay.estimate.kernels import site_table

CAPTURES = sorted(Path(__file__).with_name("captures").glob("*/*"))
HELD_OUT = sorted(Path(__file__).with_name("held-out").iterdir())
ALLOWED = 0.05  # about the reference's own error


def replayed_watts(folder):
    """Give the GPU's model, and the power of each kernel that had a trial."""
    sites = site_table(replay := read_file(folder / "replay.parquet", ReadOptions())[0].replay)
    sums = sites.assign(energy_j=sites.power_w * sites.time_s).groupby(sites.short_name.astype(str))
    sums = sums[["energy_j", "time_s", "trials"]].sum().query("trials > 0")
    return replay.device.name, sums.energy_j / sums.time_s


def judge(kernels, watts, added_w=sampling.BUSY_W):
    alone = kernels[kernels.sharing_s < kernels.time_s / 10]  # as they were in the replay
    rows = alone.set_index("name").join(watts.rename("watts") + added_w, how="inner")
    reference = rows.watts * rows.time_s * rows.energy_j.sum() / (rows.watts @ rows.time_s)
    covered = (rows.low_j <= reference * (1 + ALLOWED)) & (reference * (1 - ALLOWED) <= rows.high_j)
    by_time = rows.time_s * reference.sum() / rows.time_s.sum()
    sums = {
        "by time": (by_time - reference).abs(),
        "error": (rows.energy_j - reference).abs(),
        "half-width": (rows.high_j - rows.low_j) / 2,
        "covered": reference.where(covered, 0),
        "resolved": reference.where(rows.resolved, 0),
    }
    return {name: 100 * joules.sum() / reference.sum() for name, joules in sums.items()}


def score(prior, folders, scratch, other_gpu):
    """Score every capture. The prior's spreads and scales, some thirty numbers for each view, stay those of all."""
    scores = {}
    for capture, with_metrics in zip(CAPTURES, folders, strict=True):
        others = [run for run, other in enumerate(CAPTURES) if other.name != capture.name]
        samples = prior.samples[prior.samples.run.isin(others)]
        gpu, watts = replayed_watts(with_metrics)
        held_out = replace(prior, samples=samples)
        if other_gpu:
            gpus = {name: model for name, model in prior.gpus.items() if name != gpu}
            held_out = replace(prior, samples=samples[samples.gpu != gpu], gpus=gpus)
        stored.write(held_out, path := scratch / "held-out.parquet")
        without = unpack(capture, scratch / "plain" / capture.parent.name / capture.name, metrics=False)
        for label, folder in (("trace alone", without), ("with GPU metrics", with_metrics)):
            result = tracemerge.merge(folder / "run.sqlite", folder / "power.parquet", prior=path)
            scores[label, capture.parent.name, capture.name] = judge(result.kernels, watts)
    scores = pd.DataFrame(scores).T.sort_index()
    print(scores.round(0).to_string(), scores.groupby(level=0).mean().round(1), sep="\n\n")


def score_held_out(folder):
    """Score one run of a capture that has no GPU metrics, and give the share that a merge with its replay resolves."""
    one_run = tracemerge.merge(folder / "run.sqlite.xz", folder / "power.parquet").kernels
    replayed = tracemerge.merge(folder).kernels
    resolved = 100 * replayed.energy_j[replayed.resolved].sum() / replayed.energy_j.sum()
    return judge(one_run, replayed_watts(folder)[1], added_w=0) | {"resolved with the replay": resolved}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--score", action="store_true")
    parser.add_argument("--other-gpu", action="store_true", help="score as if the model of GPU had not been met")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    if options.held_out:
        scores = pd.DataFrame({folder.name: score_held_out(folder) for folder in HELD_OUT})
        print(scores.assign(mean=scores.mean(axis=1)).T.round(1).to_string())
        return
    with TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        folders = [unpack(one, scratch / one.parent.name / one.name, metrics=True) for one in CAPTURES]
        if options.score:
            score(stored.read(stored.SHIPPED), folders, scratch, options.other_gpu)
        else:
            learn(folders, stored.SHIPPED, alone=True, force=True)


if __name__ == "__main__":
    main()
