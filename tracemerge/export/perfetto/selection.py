"""What of a timeline goes in the trace: the part that was asked for, thinned if it is over the budget."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import NEVER, NONE, Flags, Ints, distinct, group_ids, take, totals_by
from tracemerge.model.options import OutputOptions
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

# Thinning keeps what lasts at least one of these. A slice's level is the position of the longest that it reaches.
_LENGTHS_NS: list[int] = [0, *(step * 10**power for power in range(18) for step in (1, 2, 5))]
_FAR_S = 1e9  # beyond any run, and within 64 bits of nanoseconds


@dataclass(frozen=True)
class Extent:
    """The time and the processes that were asked for. None is all."""

    window: tuple[int, int] | None
    pids: list[int] | None

    def holds(self, rows: pd.DataFrame) -> Flags:
        held = np.ones(len(rows), bool) if self.pids is None else np.isin(rows.pid.to_numpy(), [*self.pids, NONE])
        if self.window:
            start, end = rows.start_ns.to_numpy(), rows.end_ns.to_numpy()
            held &= (start < self.window[1]) & (np.maximum(end, start + 1) > self.window[0])
        return held


@dataclass(frozen=True)
class Selection:
    """Rows of the timeline's tables."""

    work: Ints
    runs: Ints  # positions in `work`. Each begins a slice, which holds the work up to the next.
    launch: Ints  # by slice of work: the row of the call that its flow comes from, or NONE
    calls: Ints
    ranges: Ints
    projected: pd.DataFrame
    thinned: list[str]  # what was done to fit, in words


def extent(timeline: Timeline, number: int, options: OutputOptions) -> Extent | None:
    """Return what --window and --ranks select on this host, or None if that is nothing."""
    window = pids = None
    if options.window_s:
        first, last = timeline.span
        if options.window_s[0] * 1e9 > last - first or options.window_s[1] <= 0:
            return None
        start, end = (first + round(np.clip(edge, -_FAR_S, _FAR_S) * 1e9) for edge in options.window_s)
        window = start, end
    if options.ranks is not None:
        ranks = {pid: process.rank for pid, process in timeline.processes.items() if process.rank is not None}
        active = {pid for rows in (timeline.work, timeline.ranges, timeline.calls) for pid in distinct(rows.pid)}
        everyone = (active - {NONE}) | ranks.keys() or {NONE}
        pids = [pid for pid in everyone if ranks.get(pid, number) in options.ranks]
        if not pids:
            return None
    return Extent(window, pids)


def select(timeline: Timeline, detail: Detail, part: Extent, budget: int) -> Selection:
    """Select at most `budget` slices, unless there are more streams than that."""
    work: Ints = np.arange(len(timeline.work), dtype=np.int32)[part.holds(timeline.work)]
    ranges, calls = part.holds(timeline.ranges), part.holds(timeline.calls)
    on_gpu = _project_regions(timeline, detail)
    on_gpu = on_gpu[part.holds(on_gpu)]
    if part.window:  # work in it may have been launched before
        launch = timeline.work.launch.to_numpy()[work]
        calls[launch[launch != NONE]] = True

    charged = timeline.ranges.role.isin(["region", "kernel"]).to_numpy()
    of_range, of_call, of_gpu = (_levels(rows) for rows in (timeline.ranges, timeline.calls, on_gpu))
    regions = _count_from_level(of_range[ranges & charged]) + _count_from_level(of_gpu)
    others = _count_from_level(of_range[ranges & ~charged]) + _count_from_level(of_call[calls])
    thinned = []
    level = int(np.argmax(regions <= max(budget // 2, budget - len(work) - others[0])))
    if level:
        on_gpu = on_gpu[of_gpu >= level]
        ranges &= ~charged | (of_range >= level)
        thinned.append(f"regions shorter than {text.seconds(_LENGTHS_NS[level] / 1e9)} are left out")
    room = budget - int(regions[level])
    if len(work) + others[0] <= room:
        runs: Ints = np.arange(len(work))
    else:
        work, runs, level = _StreamJoiner(timeline, detail, work).join(others, room)
        ranges &= charged | (of_range >= level)
        calls &= of_call >= level
        thinned.append(
            f"GPU work shorter than {text.seconds(_LENGTHS_NS[level] / 1e9)} is joined into slices that keep its "
            "total energy, and API calls and operators that short are left out"
        )
    launch = _launches(timeline, work, runs)
    calls[launch[launch != NONE]] = True
    return Selection(
        work=work,
        runs=runs,
        launch=launch,
        calls=np.flatnonzero(calls),
        ranges=np.flatnonzero(ranges),
        projected=on_gpu,
        thinned=thinned,
    )


class _StreamJoiner:
    """Joins short work with its neighbours on the same stream."""

    def __init__(self, timeline: Timeline, detail: Detail, rows: Ints) -> None:
        work = timeline.work
        stream, examples = group_ids(*(take(work[key].to_numpy(), rows) for key in ("device", "pid", "stream")))
        if len(examples) > 1:
            stream = stream.astype(np.min_scalar_type(len(examples)))  # narrow integers sort in linear time
            rows, stream = rows[np.argsort(stream, kind="stable")], np.sort(stream, kind="stable")
        self._rows, self._start, self._level = rows, take(work.start_ns.to_numpy(), rows), take(_levels(work), rows)
        # A sum over measured and unmeasured work would pass for the whole.
        unmeasured = take(detail.work.energy_j.isna().to_numpy(), rows)
        self._apart = (stream[1:] != stream[:-1]) | (unmeasured[1:] != unmeasured[:-1])

    def _begins(self, level: int) -> Flags:
        """Flag the rows that begin a slice, and the end. Work below this level is joined within cells of its length."""
        shortest, long = _LENGTHS_NS[level], self._level >= level
        begins = np.ones(len(long) + 1, bool)
        new_cell = map_blocks(
            lambda one, other: one // shortest != other // shortest, self._start[1:], self._start[:-1]
        )
        begins[1:-1] = self._apart | new_cell | long[1:] | long[:-1]
        return begins

    def join(self, others: Ints, room: int) -> tuple[Ints, Ints, int]:
        """Return the rows, their runs and the least level at which those fit beside the other slices."""

        def fits(level: int) -> bool:
            begins = self._begins(level)
            launches = np.count_nonzero(begins[1:] & begins[:-1])
            return bool(np.count_nonzero(begins[1:]) + launches + others[level] <= room)

        level = bisect_left(range(len(_LENGTHS_NS) - 1), True, lo=1, key=fits)
        return self._rows, np.flatnonzero(self._begins(level)[:-1]), level


def _launches(timeline: Timeline, work: Ints, runs: Ints) -> Ints:
    """Return each slice's launch: NONE for joined work, and where Perfetto would draw the arrow backwards."""
    rows = work[runs]
    launch = timeline.work.launch.to_numpy()[rows]
    in_order = take(timeline.calls.start_ns.to_numpy(), launch) <= timeline.work.start_ns.to_numpy()[rows]
    return np.where(in_order & (np.diff(runs, append=len(work)) == 1), launch, NONE)


def _levels(rows: pd.DataFrame) -> Ints:
    lengths = np.array(_LENGTHS_NS[1:])
    edges = rows.start_ns.to_numpy(), rows.end_ns.to_numpy()
    return map_blocks(lambda start, end: lengths.searchsorted(end - start, "right").astype(np.int8), *edges)


def _count_from_level(levels: Ints) -> Ints:
    """Count the rows that reach each level."""
    return np.cumsum(totals_by(levels, len(_LENGTHS_NS))[::-1])[::-1]


def _project_regions(timeline: Timeline, detail: Detail) -> pd.DataFrame:
    """Project each region onto each GPU, from the first work that it launched there to the end of the last.

    The columns are `range`, `device`, `pid`, `start_ns`, `end_ns` and `gpus`, how many it used. Parents go first.
    """
    ranges, work = timeline.ranges, timeline.work
    depth = take(timeline.paths.depth.to_numpy(), ranges.path.to_numpy())
    rows = np.flatnonzero((ranges.role == "region").to_numpy() & (detail.ranges.last_ns.to_numpy() != NONE))
    rows = rows[np.argsort(depth[rows], kind="stable")]
    devices = distinct(work.device) or [0]
    frames = []
    for device in devices:
        if len(devices) == 1:
            first, last = detail.ranges.first_ns.to_numpy(), detail.ranges.last_ns.to_numpy()
        else:
            first, last = _extents(timeline, device, np.split(rows, np.flatnonzero(np.diff(depth[rows])) + 1))
        here = rows[last[rows] != NONE]
        frames.append(pd.DataFrame({"range": here, "device": device, "start_ns": first[here], "end_ns": last[here]}))
    found = pd.concat(frames, ignore_index=True)
    owner = found["range"].to_numpy()
    return found.assign(pid=ranges.pid.to_numpy()[owner], gpus=np.bincount(owner)[owner])


def _extents(timeline: Timeline, device: int, by_depth: list[Ints]) -> tuple[Ints, Ints]:
    """Find when the work of each range and its children began and ended on one GPU."""
    work, parent = timeline.work, timeline.ranges.parent.to_numpy()
    own = np.flatnonzero(work.device.to_numpy() == device)
    first, last = np.full(len(parent) + 1, NEVER), np.full(len(parent) + 1, NONE)  # the extra row takes NONE
    for join, extent, times in ((np.minimum, first, work.start_ns), (np.maximum, last, work.end_ns)):
        join.at(extent, work["range"].to_numpy()[own], times.to_numpy()[own])
        for rows in reversed(by_depth):
            join.at(extent, parent[rows], extent[rows])
    return first, last
