"""Score a fixed loop's whole cost with long bursts, on real readings that replay itself did not take.

python -m benchmarks.accuracy.replayed [FOLDER ...]

In `solo` each kernel runs for 1.5 s. Its first 0.9 s are read as a long burst, and its start stands for the short ones.
The kernels follow one another there, so only the first starts from idle, and only tensor_mma has a tail: the kernel
after it just waits. The others' rise goes unchecked.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import tracemerge
from benchmarks.accuracy import reference, score
from tracemerge.align import align
from tracemerge.attribute.assign.channels import channels_of
from tracemerge.model.columns.tables import table
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.replay import BURSTS, EXTENTS, LONG_BURSTS, SITES, WINDOWS, Replay
from tracemerge.readers import read_file
from tracemerge.readers.columns import launch_shape
from tracemerge.replay import file as replay_file
from tracemerge.replay.estimate import long_bursts, parameters
from tracemerge.replay.inject.records import slowing

WITH_TAIL = "tensor_mma"
SHAPES = [(blocks, 1, 1, threads, 1, 1) for blocks in range(1, 2200) for threads in (32, 64, 128, 256, 512, 1024)]


def _timeline(folder, name):
    captures = [capture for path in reference.files(folder, name) for capture in read_file(path, ReadOptions())]
    return align(None, captures, AlignOptions())


def long_bursts_of(folder):
    """Read each kernel's run in `solo` as a row of LONG_BURSTS, by its name."""
    timeline, ranges = _timeline(folder, "solo"), reference.read(folder, "solo").ranges
    (channel,), work, rows = channels_of(timeline), timeline.work, {}
    work = work[work.start_ns > work.end_ns.max() - 12.1e9]  # after the set-up
    turns = (work.short_name != work.short_name.shift()).cumsum()
    _, burst_s, trail_s = parameters.LONG_TIMING_S
    for _, own in list(work.groupby(turns))[:6]:
        name, start, end = own.short_name.iloc[0], *channel.seconds(np.array([own.start_ns.min(), own.end_ns.max()]))
        assert f"solo:{name}" in set(ranges.name)
        way = channel, channel.signal, channel.candidates[0]
        cut, whole = (
            long_bursts.read(*way, np.array([[start], [at], [at + trail_s]])) for at in (start + burst_s, end)
        )
        row = {key: values[0] for key, values in cut.items()}
        row |= {key: whole[key][0] if name == WITH_TAIL else np.nan for key in ("tail_w", "idle_w")}
        records = own[own.start_ns < own.start_ns.min() + burst_s * 1e9].assign(key=1)[["key", "start_ns"]]
        rows[name] = row | {"slowing": slowing(records.to_records(), 1, parameters.FIRST_S)}
    return pd.DataFrame(rows).T


def replay_of(folder, case, long=True):
    """Assemble the replay of a loop. Its sites are from the loop's trace, and all its power is from `solo`."""
    found, timeline = long_bursts_of(folder), _timeline(folder, case)
    work = timeline.work[timeline.work.start_ns > timeline.work.end_ns.max() - 10e9]
    seconds = ((work.end_ns - work.start_ns) / 1e9).groupby(work.short_name.astype(str))
    extents = dict(zip(launch_shape(*np.array(SHAPES).T), SHAPES, strict=True))
    shapes = work["shape"].groupby(work.short_name.astype(str)).first()[found.index]
    sites = pd.DataFrame([extents[shape] for shape in shapes], found.index, EXTENTS).assign(
        launches=seconds.size(),
        time_s=seconds.sum(),
        shortest_s=seconds.quantile(0.05),
        longest_s=seconds.quantile(0.95),
    )
    keys, idle_w, launch_s = np.arange(len(sites)) + 1, found.idle_w[WITH_TAIL], sites.time_s / sites.launches
    times = dict.fromkeys(("quiet_start_ns", "start_ns", "end_ns", "quiet_end_ns"), 0)
    energy = {"excess_j": (found.first_w - idle_w) * launch_s, "excess_sd_j": found.rise_sd_w * launch_s}
    bursts = table(
        BURSTS, key=keys, trial=keys, variant="warm", repeats=1, kernel_s=launch_s, idle_w=idle_w, **energy, **times
    )
    windows = table(WINDOWS, start_ns=[0], end_ns=10**10, busy_s=sites.time_s.sum())
    sites = table(SITES, key=keys, name=list(sites.index), **sites)
    replay = Replay(("load", case), timeline.devices[0], 700.0, sites, windows, bursts)
    return replace(replay, long_bursts=table(LONG_BURSTS, key=keys, **found, **times), long_bursts_asked=long)


def scored(folder, case, long=True):
    """Give each region's whole cost, with its error and whether its bounds reach each reference."""
    with tempfile.TemporaryDirectory() as scratch:
        replay_file.write(replay_of(folder, case, long), path := Path(scratch, "replay.parquet"))
        rows = tracemerge.merge(*reference.files(folder, case), path).regions.set_index("name")
    powers = {"alone": reference.alone(folder)}
    if reference.files(folder, "blocks")[0].exists():
        powers["among"] = reference.among_others(folder)
    rows, capture = rows[rows.index.str.startswith("do_")], reference.read(folder, case)
    cost, low, high = (
        rows.energy_j + rows.induced_j.fillna(0),
        rows.low_j + rows.induced_low_j,
        rows.high_j + rows.induced_high_j,
    )
    found = {"energy_j": rows.energy_j, "induced_j": rows.induced_j, "half_%": 100 * (high - low) / 2 / cost}
    for how, watts in powers.items():
        right = reference.reference(capture, "regions", watts).loc[rows.index]
        found[f"{how}_%"] = 100 * (cost / right.reference_j - 1)
        found[f"{how}_covered"] = (low <= right.reference_j + right.error_j) & (
            high >= right.reference_j - right.error_j
        )
    return pd.DataFrame(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[score.H100, score.HELD_OUT, score.H200])
    for folder in parser.parse_args().folders:
        print(f"{folder.name}: the long bursts\n{long_bursts_of(folder).round(4).to_string()}\n")
        for case in ("loop_slow", "loop_fast"):
            for long in (False, True) if reference.files(folder, case)[0].exists() else ():
                rows = scored(folder, case, long)
                errors = rows.filter(regex="(alone|among)_%").abs().mean().round(1).to_dict()
                print(f"{folder.name}, {case}, {'with' if long else 'without'} long bursts: mean error {errors}")
                print(f"{rows.round(1).to_string()}\n")


if __name__ == "__main__":
    main()
