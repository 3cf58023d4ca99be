"""Allow for work that may belong to another region than the one that it is counted for.

A GPU runs work some time after its launch. Where no trace links the two, energy goes to the region that is open
meanwhile, or to none. A region may then lack what ran just after it, and hold what an earlier one left in the queue.
Work that the trace lacks may likewise be any region's that was open then.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.align.regions import interleaved_tasks
from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import HostEnergy, SensorEnergy
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, totals_by
from tracemerge.model.confidence import RESOLVED, Z95
from tracemerge.model.result import REPEATED
from tracemerge.model.timeline import Timeline

NOTABLE = 0.02  # of the device time. Sound traces have a little work whose launch came before them
_QUEUE_NS, _QUEUE_LAUNCHES = 10**9, 1024  # how much a program is taken to leave queued, by time and by count
_DRAINED_NS = 6_000  # a GPU that pauses for this long has nothing queued
_LONG_S = 5  # a region this long dwarfs the work that it may leave queued
_MOST = 0.9  # of the regions, of their time, or of the power's variance


class Waiting(NamedTuple):
    """What shows that the spans of a run with no device trace hold their own work."""

    reason: str | None  # None unless it is shown for all regions
    unsure: Flags  # by path: nothing shows it for that region


def find_waiting(timeline: Timeline, assigned: HostEnergy) -> Waiting:
    gpus = [part for part in assigned.by_item.sensors if part.channel.sensor.kind == "gpu"]
    ranges, paths = timeline.ranges[timeline.ranges.role.isin(["region", "kernel"])], len(timeline.paths)
    reason = None
    if not gpus:
        reason = "No GPU's energy is divided."
    elif timeline.about.get("fenced") or (ranges.role == "kernel").any():
        reason = "The markers waited for the GPU."
    elif ((ranges.pid == NONE) & (ranges["name"] == REPEATED)).all():
        reason = "Each is a whole run of the program, which leaves no work queued."
    elif (ranges.end_ns - ranges.start_ns >= _LONG_S * 1e9).mean() >= _MOST:
        reason = "They last seconds, so work that one leaves queued for the next should be a small part of it."
    if reason or not all(_follows_spans(part, assigned) for part in gpus):
        return Waiting(reason, np.full(paths, not reason))
    all_s = sum(totals_by(assigned.path[part.items], paths, part.measured_s) for part in gpus)
    unseen_s = sum(totals_by(assigned.path[part.items], paths, part.measured_s * _is_unseen(part)) for part in gpus)
    unsure = np.asarray(unseen_s > (1 - _MOST) * all_s)
    evidence = "The power changes where they do, as it does when they wait for the GPU."
    return Waiting(None if unsure.any() else evidence, unsure)


def _is_unseen(part: SensorEnergy) -> Flags:
    """Flag the spans that are too brief for the sensor, unless their many calls show their power."""
    classes = len(part.errors.class_time)
    variance, shared = part.errors.for_rows(sparse.eye_array(classes, format="csr")).T
    is_open = Z95 * np.sqrt(variance + shared**2) > RESOLVED * totals_by(part.class_id, classes, part.energy_j)
    return np.asarray(is_open[part.class_id] & (part.measured_s < part.channel.resolution_s))


def _follows_spans(part: SensorEnergy, assigned: HostEnergy) -> bool:
    """Say whether one power for each span explains the readings."""
    edges = part.channel.stretch_edges(part.working[0][0], part.working[1][-1])
    since, until = edges[len(edges) // 2 - 1 :][:2]  # a long run is judged by its middle
    signal = part.channel.near(since, until + max(part.response.delay_s, 0)).signal
    watts = signal.watts[(signal.times >= since) & (signal.times <= until)]
    if not (len(watts) and part.diagnostics["noise_w"] ** 2 < (1 - _MOST) * np.var(watts)):
        return False
    # The fit lets a span's power have a shape, which can also pass for work that runs on from another.
    opens = part.channel.seconds(assigned.start_ns[part.items])
    order = np.argsort(opens, kind="stable")
    entry = order[np.maximum(np.searchsorted(opens[order], signal.times, "right") - 1, 0)]
    age_s = signal.times - part.response.delay_s - opens[entry]
    is_inner = (age_s > 2 * part.channel.resolution_s) & (age_s < part.measured_s[entry])
    inner = pd.Series(signal.watts[is_inner])
    scatter = inner - inner.groupby(entry[is_inner]).transform("mean")
    return not (scatter**2).mean() > (1 - _MOST) * np.var(watts)


def queued_sd_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """Give each call of a region the standard deviation that this adds. `calls` are rows of the ranges, by start."""
    if not len(calls) or not assigned.by_item.sensors:
        return np.zeros(len(calls))
    causes = (_unwaited_j,) if assigned.basis == "spans" else (_untraced_j, _unlinked_j, _other_tasks_j)
    return np.asarray(sum(cause(timeline, assigned, calls) for cause in (*causes, _unclosed_j)) / Z95)


def _for_each_process(calls: pd.DataFrame, joules: Callable[[pd.DataFrame], Floats]) -> Floats:
    """Apply a function that gives the whole host's joules to each process's calls, and share those equally."""
    processes, found = calls.groupby("pid").indices, np.zeros(len(calls))
    for rows in processes.values():
        found[rows] = joules(calls.iloc[rows]) / len(processes)
    return found


def _unwaited_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """With no device trace: what regions that may not wait for their work leave to each other."""
    if not (unsure := find_waiting(timeline, assigned).unsure).any():
        return np.zeros(len(calls))
    measured_until = _measured_until(assigned)
    moved_j = _for_each_process(calls, lambda own: _moved_j(own, measured_until, lambda times: times + _QUEUE_NS))
    return np.where(unsure[calls.path.to_numpy()], moved_j, 0)


def _untraced_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """Work that the trace lacks, unless launches that have lost their kernels say whose it is."""
    lacking = [(part.channel, *part.lacking) for part in assigned.by_item.sensors if part.lacking]
    if not lacking or len(timeline.lost_paths):
        return np.zeros(len(calls))
    lacking_until = _cells_until(lacking)
    return _for_each_process(calls, lambda own: _launchable_j(own, lacking_until))


def _unlinked_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """Work that has no launch, and so went to the region that was open while it ran, or to none."""
    found, unlinked, time_s = np.zeros(len(calls)), timeline.work.launch.to_numpy() == NONE, assigned.by_item.time_s
    if time_s[unlinked].sum() <= NOTABLE * time_s.sum() or timeline.is_summed:  # sums have a doubt of their own
        return found
    work = timeline.work.assign(energy_j=np.nan_to_num(assigned.by_item.energy_j()))[unlinked]
    for pid, rows in calls.groupby("pid").indices.items():
        own = work if pid == NONE else work[work.pid.isin([pid, 0])]
        if (own.path != NONE).any():
            found[rows] = _moved_j(calls.iloc[rows], _work_until(own), _drained(own))
        elif len(own):
            found[rows] = _launchable_j(calls.iloc[rows], _work_until(own))
    return found


def _other_tasks_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """Work that was launched while several asyncio tasks had regions open, which may be any of theirs."""
    interleaved = interleaved_tasks(timeline.ranges, timeline.ranges.parent.to_numpy())
    if not len(interleaved):
        return np.zeros(len(calls))
    rows = np.flatnonzero(np.isin(assigned.range, interleaved) & (timeline.work.launch.to_numpy() != NONE))
    launched = timeline.calls.start_ns.to_numpy()[timeline.work.launch.to_numpy()[rows]]
    joules = np.nan_to_num(assigned.by_item.energy_j()[rows])
    launched_until = _work_until(pd.DataFrame({"start_ns": launched, "end_ns": launched, "energy_j": joules}))
    during_j = launched_until(calls.end_ns.to_numpy()) - launched_until(calls.start_ns.to_numpy())
    return np.where(calls.index.isin(interleaved), during_j, 0)


def _unclosed_j(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> Floats:
    """The rest of the run, for a call that was left open, to judge by its namesakes that were closed."""
    if all(caveat.code != "unclosed_ranges" for caveat in timeline.warnings):
        return np.zeros(len(calls))
    names, length = timeline.paths.name.to_numpy()[calls.path], calls.end_ns - calls.start_ns
    is_open = calls.end_ns == calls.groupby("pid").end_ns.transform("max")
    usual_ns = length.mask(is_open).groupby(names).transform("max")
    # With none to judge by, one that is opened again and again should have closed before the next.
    until_next_ns = -calls.start_ns.groupby([names, calls.pid]).diff(-1)
    closes = calls.start_ns + usual_ns.fillna(until_next_ns).fillna(length).clip(upper=length).astype(np.int64)
    measured_until = _measured_until(assigned)
    rest_j = measured_until(calls.end_ns.to_numpy()) - measured_until(closes.to_numpy())
    return np.where(is_open, rest_j / calls.pid.nunique(), 0)


def _launchable_j(calls: pd.DataFrame, joules_until: Callable[[Ints], Floats]) -> Floats:
    """Sum the energy of no region that each call may have launched: what ran during it, or just after."""
    until = np.minimum(calls.end_ns.to_numpy() + _QUEUE_NS, _next_opening(calls))
    return joules_until(until) - joules_until(calls.start_ns.to_numpy())


def _moved_j(calls: pd.DataFrame, joules_until: Callable[[Ints], Floats], drained: Callable[[Ints], Ints]) -> Floats:
    """Bound what each of one process's calls may have left to later times, or taken over from earlier regions.

    `drained` gives the time by which all that was queued at a moment has run. Time outside the regions, or in one
    around them, is taken to launch nothing, so steps that follow each other lose only what runs between them.
    """
    opens, closes = calls.start_ns.to_numpy(), calls.end_ns.to_numpy()
    left_j = joules_until(np.minimum(drained(closes), _next_opening(calls))) - joules_until(closes)
    ends = np.append(opens[0], np.sort(closes))
    last_end = pd.Series(ends[np.searchsorted(ends[1:], opens, "right")], calls.index)
    is_others = last_end > calls.groupby("path").end_ns.shift(fill_value=opens[0])
    other_end = last_end.where(is_others, 0).groupby(calls.path).cummax().to_numpy()
    taken_j = joules_until(np.clip(np.where(other_end, drained(other_end), 0), opens, closes)) - joules_until(opens)
    return np.asarray(np.maximum(left_j, taken_j))


def _next_opening(calls: pd.DataFrame) -> Ints:
    """Return when each call's region next opens, and no earlier than the call closes."""
    later = calls.groupby("path").start_ns.shift(-1, fill_value=np.iinfo(np.int64).max)
    return np.maximum(later.to_numpy(), calls.end_ns.to_numpy())


def _cells_until(cells: Sequence[tuple[Channel, Floats, Floats]]) -> Callable[[Ints], Floats]:
    """Sum up to a time the joules in some sensors' cells, which are given with their edges."""
    totals = [(channel, edges, np.append(0, np.cumsum(joules))) for channel, edges, joules in cells]
    return lambda times: np.sum([np.interp(one.seconds(times), edges, so_far) for one, edges, so_far in totals], axis=0)


def _measured_until(assigned: HostEnergy) -> Callable[[Ints], Floats]:
    return _cells_until([(part.channel, *assigned.cells(part.channel)) for part in assigned.by_item.sensors])


def _work_until(work: pd.DataFrame) -> Callable[[Ints], Floats]:
    """Sum the work that is half done by a time, which is how it is placed."""
    middles = work.start_ns.to_numpy() + (work.end_ns - work.start_ns).to_numpy() // 2
    order = np.argsort(middles, kind="stable")
    middles, so_far = middles[order], np.append(0, np.cumsum(work.energy_j.to_numpy()[order]))
    return lambda times: so_far[np.searchsorted(middles, times)]


def _drained(work: pd.DataFrame) -> Callable[[Ints], Ints]:
    """Find the GPU's next pause after a time, or else the end of a full queue."""
    starts, ends = work.start_ns.to_numpy(), work.end_ns.to_numpy()
    since, until = union(starts, ends + _DRAINED_NS)

    def drained(times: Ints) -> Ints:
        stretch = np.searchsorted(since, times, "right") - 1
        pause = np.where(stretch < 0, times, until[stretch] - _DRAINED_NS)
        full = ends[np.minimum(np.searchsorted(starts, times) + _QUEUE_LAUNCHES, len(ends) - 1)]
        return np.maximum(times, np.minimum(pause, full))

    return drained
