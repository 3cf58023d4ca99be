"""How a member spends its time beside communicating, by which it is compared with the others."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import Ints, codes_of, group_ids, take, totals_by
from tracemerge.model.timeline import Timeline
from tracemerge.waiting.calls import Calls

PARTS = [f"own_{number}" for number in range(16)]
PACE = ["elapsed_s", "own_at_first", "own", "busy", *PARTS]
_MOST_KERNELS = 32  # of each member, by which its pace is compared with the others'

Spans = tuple[Ints, Ints]


class Activity(NamedTuple):
    """What one member did beside communicating."""

    items: Ints  # all its rows of work
    computing: Ints  # those that do not communicate
    busy: Spans  # when those ran


def activity_of(work: pd.DataFrame, found: Calls, member: Any) -> Activity:
    own = work.pid.to_numpy() == member.pid
    items = np.flatnonzero(own & (work.device.to_numpy() == member.device) if member.is_one_of_several else own)
    computing = items[~found.communicates[items]]
    return Activity(items, computing, work_spans(work, computing))


def work_spans(work: pd.DataFrame, rows: Ints) -> Spans:
    return union(work.start_ns.to_numpy()[rows], work.end_ns.to_numpy()[rows])


def measure_pace(calls: pd.DataFrame, timeline: Timeline, activity: Activity, counted_ns: int) -> dict[str, float]:
    """Measure how a member spent its time from `counted_ns` on. `calls` are those of its calls that block.

    `own` is the share of the time that is not exposed communication, and `busy` that with other work on the GPU. Both
    count from the end of its first call, in which ranks wait for one another to start. `own_at_first` includes that
    call. PARTS give `own` again for equal numbers of calls, which on all ranks are the same parts of the program.
    """
    calls = calls[calls.end_ns >= counted_ns]
    ends = np.sort(calls.end_ns.to_numpy())
    if len(ends) < 2 or ends[0] == ends[-1]:
        return {}
    edges = np.unique(np.linspace(0, len(ends) - 1, len(PARTS) + 1).round().astype(int))
    times = np.append(calls.start_ns.min(), ends[edges])
    occupied = union(np.append(calls.start_ns, activity.busy[0]), np.append(calls.end_ns, activity.busy[1]))
    clocks = timeline.traced_ns(times), covered_until(*activity.busy, times), covered_until(*occupied, times)
    elapsed, busy, either = (np.diff(clock) / 1e9 for clock in clocks)
    own, after_first_s = elapsed - (either - busy), max(elapsed[1:].sum(), 1e-9)
    by_part = own[1:] * edges[-1] / np.diff(edges) / after_first_s
    return dict(zip(PARTS, by_part, strict=False)) | {
        "elapsed_s": elapsed.sum(),
        "own_at_first": own.sum() / max(elapsed.sum(), 1e-9),
        "own": own[1:].sum() / after_first_s,
        "busy": busy[1:].sum() / after_first_s,
    }


def longest_kernels(timeline: Timeline, activity: Activity) -> pd.DataFrame:
    """Sum a member's longest work, by a hash of its name, its launch shape and its operator's inputs."""
    ran = timeline.work.iloc[activity.computing]
    inputs = take(codes_of(timeline.ranges.inputs), ran.operator.to_numpy())
    kernel, first = group_ids(codes_of(ran.name), ran["shape"].to_numpy(), inputs)
    time_s = totals_by(kernel, len(first), (ran.end_ns - ran.start_ns).to_numpy() / 1e9)
    longest = np.argsort(-time_s, kind="stable")[:_MOST_KERNELS]
    examples, shapes = ran.iloc[first[longest]], [*timeline.ranges.inputs.cat.categories, ""]
    names = zip(examples.name, examples["shape"], inputs[first[longest]], strict=True)
    hashes = pd.util.hash_array(np.array([f"{name} {shape} {shapes[code]}" for name, shape, code in names], object))
    return pd.DataFrame({"kernel": hashes, "calls": totals_by(kernel, len(first))[longest], "time_s": time_s[longest]})


def mean_clock_hz(assigned: HostEnergy, device: int, busy: Spans) -> float:
    """Average a GPU's core clock over its work."""
    start, end = busy
    for channel in assigned.channels:
        if channel.sensor.kind == "gpu" and device in channel.devices and np.sum(end - start) > 0:
            times, clocks = channel.series("core_clock")
            if len(times):
                during = np.interp(channel.seconds(start + (end - start) // 2), times, clocks)
                return float(np.average(during, weights=end - start))
    return np.nan
