"""Compute energy per step and per unit of work. A step has the work launched in it, and the wait before it."""

from collections.abc import Iterable
from fnmatch import translate
from re import compile as regex
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.attribute.bounds import with_bounds
from tracemerge.model.columns.intervals import overlap_groups
from tracemerge.model.columns.tables import NONE, Flags, Ints, codes_of, named, take
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import UnitOptions
from tracemerge.model.result import Detail, HostTotals, repeats, work_plus_idle
from tracemerge.model.schema.energy import PER_UNIT, STEPS
from tracemerge.model.timeline import Timeline
from tracemerge.savings.events import CountedSteps
from tracemerge.totals import parts, regions

_UPLOAD = r"(?i).*(HtoD|H2D|HOST_?TO_?DEVICE)"  # the next step's data
_MOST_CANDIDATES = 8


class HostSteps(NamedTuple):
    rows: pd.DataFrame  # one for each step
    total: pd.DataFrame  # one row: the steps that count, or with no steps all work
    parts: pd.DataFrame  # the same steps, broken down
    counted: CountedSteps | None


def steps(timeline: Timeline, assigned: HostEnergy, detail: Detail, units: UnitOptions) -> HostSteps:
    """Sum each step over processes, and the steps that count."""
    if units.step is None:
        whole = assigned.by_bundle.totals(np.zeros(len(assigned.bundles), np.int8), 1)
        return HostSteps(STEPS.empty(), whole, pd.DataFrame(), None)
    found = timeline.ranges[_is_step(timeline.ranges, units.step)].join(detail.ranges[["first_ns", "last_ns"]])
    found = found.sort_values(["start_ns", "end_ns"], ascending=[True, False])
    lives = found.groupby("pid").agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"))
    # A cohort of processes runs side by side and steps together. Later ones count on, after their own warm-up.
    lives["cohort"] = overlap_groups(lives.start_ns.to_numpy(), lives.end_ns.to_numpy())
    lives["share"] = 1 / lives.groupby("cohort").cohort.transform("size")
    item_j, item_batch = assigned.by_item.energy_j(), np.full(len(assigned.pid), NONE, np.int8)
    frames, windows, counted_edges = [STEPS.empty().assign(cohort=0)], [], {}
    for pid, own in found.groupby("pid"):
        outermost = own[own.start_ns >= own.end_ns.cummax().shift(fill_value=0)]
        # A step ends when both its range and its work have, and the next one begins there.
        ends = np.maximum.accumulate(np.maximum(outermost.end_ns.to_numpy(), outermost.last_ns.to_numpy()))
        edges = np.append(outermost.start_ns.iloc[0], ends)
        items = np.flatnonzero((assigned.pid == pid) | (pid == NONE))
        step, left_out, since, until = _place(timeline, assigned, items, outermost, edges)
        batch = np.append(np.full(min(units.skip, len(ends)), NONE), parts.batches(len(ends) - units.skip))
        item_batch[items] = np.where(left_out, NONE, take(batch, step))
        # A step's time is in two pieces, before and after any other work.
        starts, stops = np.column_stack([edges[:-1], until]).ravel(), np.column_stack([since, ends]).ravel()
        share = lives.share[lives.index == pid].item()
        if len(outermost) > units.skip:
            pieces = {"pid": pid, "batch": batch.repeat(2), "start_ns": starts, "end_ns": stops, "share": share}
            windows.append(pd.DataFrame(pieces)[2 * units.skip :])
            counted_edges[int(str(pid))] = np.append(edges[0] - 1, outermost.end_ns)[units.skip :]
        idle_j, idle_between_j = (
            regions.idle(assigned, pd.DataFrame({"pid": pid, "start_ns": start, "end_ns": end}))
            for start, end in ((edges[:-1], ends), (since, until))
        )
        work_j, between_j = (
            np.bincount(step[own] + 1, item_j[items[own]], len(ends) + 1)[1:] for own in (~left_out, left_out)
        )
        between_ns = timeline.traced_ns(until) - timeline.traced_ns(since)
        figures = {
            "step": np.arange(len(ends)),
            "time_s": (np.diff(timeline.traced_ns(edges)) - between_ns) / 1e9,
            "energy_j": work_j,
            "idle_j": idle_j - idle_between_j,
            "skipped": np.arange(len(ends)) < units.skip,
            "between_j": between_j + np.nan_to_num(idle_between_j),
            "node_j": share * parts.node_j(timeline, assigned, starts, stops).reshape(-1, 2).sum(axis=1),
            "start_ns": edges[:-1],
            "end_ns": ends,
            "cohort": lives.cohort[lives.index == pid].item(),
        }
        frames.append(pd.DataFrame(figures))
    rows = pd.concat(frames)
    earlier = (rows.groupby("cohort").step.max() + 1).cumsum().shift(fill_value=0)
    rows["step"] += earlier.reindex(rows.cohort).to_numpy()
    counts = item_batch != NONE
    by_part = parts.step_parts(timeline, assigned, item_batch, pd.concat(windows)) if windows else pd.DataFrame()
    total = assigned.by_item.totals(np.where(counts, 0, NONE), 1)
    return HostSteps(by_step(rows), total, by_part, CountedSteps(counts, counted_edges))


def _place(
    timeline: Timeline, assigned: HostEnergy, items: Ints, steps: pd.DataFrame, edges: Ints
) -> tuple[Ints, Flags, Ints, Ints]:
    """Give each item the step that it was launched in or before, and flag those that are other work between steps.

    Also return when that other work began and ended before each step. The rest of the wait is the step's own.
    """
    opens, closes = steps.start_ns.to_numpy(), steps.end_ns.to_numpy()
    start = assigned.start_ns[items]
    end = start + np.round(assigned.by_item.time_s[items] * 1e9).astype(np.int64)
    launch = timeline.work.launch.to_numpy()[items] if assigned.basis == "launches" else np.full(len(items), NONE)
    times = np.where(launch == NONE, start + (end - start) // 2, take(timeline.calls.start_ns.to_numpy(), launch))
    step = np.where(launch == NONE, np.searchsorted(edges[1:], times, "right"), np.searchsorted(closes, times, "right"))
    step[(step == len(opens)) | (times < opens[0])] = NONE
    between = (step != NONE) & (times < opens[step])

    ranges, pid = timeline.ranges, steps.pid.iloc[0]
    ranges = ranges[(ranges.role == "region") & ((ranges.pid == pid) | (pid == NONE))]
    follows = np.searchsorted(opens, ranges.start_ns.to_numpy(), "right").clip(1, len(opens)) - 1
    before = np.minimum(follows + 1, len(opens) - 1)
    inside = (ranges.start_ns.to_numpy() >= closes[follows]) & (ranges.end_ns.to_numpy() <= opens[before])
    ranges, before = ranges[inside], before[inside]
    other = between.copy()
    if assigned.basis == "launches":
        other[between] = ~named(timeline.work.name.iloc[items[between]], _UPLOAD)
    else:  # the time of a region around the steps is their wait
        held = assigned.range[items[between]]
        other[between] = np.isin(held, ranges.index) | (timeline.ranges.role.iloc[held] == "kernel").to_numpy()

    since, until = edges[1:].copy(), edges[:-1].copy()
    launched = np.sort(times[other])
    holds = np.searchsorted(launched, ranges.start_ns) < np.searchsorted(launched, ranges.end_ns)
    owner = np.append(step[other], before[holds])
    np.minimum.at(since, owner, np.append(start[other], ranges.start_ns[holds]))
    np.maximum.at(until, owner, np.append(end[other], ranges.end_ns[holds]))
    # Other work may run beside a step's own, whose time is never taken from it.
    own_first = np.where(steps.first_ns == NONE, opens, steps.first_ns)
    since = np.maximum(since, edges[:-1])
    until = np.maximum(np.minimum(until, own_first), since)
    return step, other | (between & (start >= since[step]) & (start < until[step])), since, until


def _is_step(ranges: pd.DataFrame, pattern: str) -> Flags:
    """Flag the regions that are steps. Brackets are text, as in Lightning's names, unless nothing matches so."""
    for glob in (pattern.replace("[", "[[]"), pattern):
        matches = regex(translate(glob)).match
        by_name, by_folded = (
            np.array([bool(matches(name)) for name in ranges[column].cat.categories], bool)[codes_of(ranges[column])]
            for column in ("name", "folded")
        )
        if (found := np.asarray((by_name | by_folded) & (ranges.role == "region"))).any() or "[" not in pattern:
            break
    return found


def _candidates(found: pd.DataFrame) -> str:
    """Suggest regions that could be steps: those that repeat, the longest open first."""
    rows = found.groupby([path[-1] for path in found.path])[["calls", "host_s"]].sum()
    rows = rows.assign(repeats=rows.calls > 1).sort_values(["repeats", "host_s"], ascending=False)
    if not len(rows):
        return "The inputs have no regions. Mark the steps, with NVTX, record_function or tracemerge.region."
    listed = [f"'{name}' ({text.count(calls, 'call')})" for name, calls in rows.calls.items()]
    return f"Choose from {text.listed(listed, _MOST_CANDIDATES)}; * stands for any text."


def by_step(rows: pd.DataFrame) -> pd.DataFrame:
    """Join the ranks' rows of each step: their energies add, and the slowest gives its time."""
    grouped = rows.groupby("step")
    sums = grouped[["energy_j", "idle_j", "between_j", "node_j"]].sum(min_count=1)
    sums = sums.assign(start_ns=grouped.start_ns.min(), end_ns=grouped.end_ns.max())
    return sums.assign(time_s=grouped.time_s.max(), skipped=grouped.skipped.any()).reset_index()


def require_whole_run(basis: str, units: UnitOptions, warnings: Iterable[Caveat]) -> None:
    """Refuse to divide a part of a run by all of its work. A device trace shows what is lacking, for the bounds."""
    is_cut_short = any(caveat.code in ("recording_cut_short", "duration_reached") for caveat in warnings)
    if is_cut_short and units.work and units.step is None and basis != "launches":
        raise TracemergeError(
            "--work is the work of the whole run, and the recording ended before the program did. Record all of the "
            "run, or give one step's work with --step."
        )


def per_unit(rows: HostTotals, steps: pd.DataFrame, units: UnitOptions, peak_w: float) -> pd.DataFrame:
    """Divide the cost of the steps that count, or else of the whole run, by each unit of work."""
    counted = rows.stepped.sum(min_count=1).to_frame().T
    if units.step is None:
        if not units.work:
            return PER_UNIT.empty()
        counts, spread = {unit: amount * repeats(rows) for unit, amount in units.work.items()}, np.nan
        counted, idle, seconds = _whole_run(counted, rows)
    else:
        kept = steps[~steps.skipped]
        if not len(kept):
            raise TracemergeError(
                f"--step '{units.step}' matches {text.count(len(steps), 'range')} and --skip is {units.skip}, so "
                f"no step is left. {'Skip fewer.' if len(steps) else _candidates(rows.regions)}"
            )
        counts = {"step": len(kept)} | {unit: amount * len(kept) for unit, amount in units.work.items()}
        idle, seconds = kept.idle_j.sum(min_count=1), kept.time_s.sum()
        spread = float(work_plus_idle(kept).std()) * len(kept)
    total = with_bounds(counted.assign(energy_j=work_plus_idle(counted.assign(idle_j=idle))), peak_w).iloc[0]
    figures = np.array([total.energy_j, total.low_j, total.high_j, idle, seconds, spread], float)
    return pd.DataFrame(
        [(unit, count, *figures / count) for unit, count in counts.items()], columns=list(PER_UNIT.columns)
    )


def _whole_run(work: pd.DataFrame, rows: HostTotals) -> tuple[pd.DataFrame, float, float]:
    """Total the traced work, its idle energy and its time; with no device trace, the program's or the recording's."""
    sensors = rows.sensors[rows.sensors.primary]
    if rows.basis == "launches" and sensors.traced_s.any():
        return work, sensors.idle_j.sum(), sensors.traced_s.max()
    joules, seconds = sensors.program_j.fillna(sensors.measured_j), sensors.program_s.fillna(sensors.recorded_s)
    return work.assign(energy_j=joules.sum(min_count=1)), np.nan, seconds.max()
