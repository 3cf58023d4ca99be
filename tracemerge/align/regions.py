"""The region tree: each range's parent and path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align import regions as tasks
from tracemerge.model import limits
from tracemerge.model.capture import Capture
from tracemerge.model.columns.blocks import by_block
from tracemerge.model.columns.intervals import expand
from tracemerge.model.columns.nesting import Nesting, ancestors
from tracemerge.model.columns.tables import NONE, Flags, Ints, codes_of, group_ids, named, take
from tracemerge.model.errors import Caveat, TracemergeError

_AUTOGRAD_RANGE, _AUTOGRAD_THREAD = "autograd::engine::", "autograd"


class ThreadRanges:
    """Ranges of one role, to be looked up by thread and time."""

    def __init__(self, ranges: pd.DataFrame, role: str) -> None:
        self.rows = np.flatnonzero(ranges.role == role)
        self.pid, self.tid, self.start, self.end = (
            ranges[column].to_numpy()[self.rows] for column in ("pid", "tid", "start_ns", "end_ns")
        )
        self.lane, first = group_ids(self.pid, self.tid)
        self.lanes = {(int(self.pid[row]), int(self.tid[row])): lane for lane, row in enumerate(first)}
        self.nesting = Nesting(self.lane, self.start, self.end)

    def open_at(self, lane: Ints, times: Ints, until: Ints | None = None) -> Ints:
        return take(self.rows, self.nesting.open_at(lane, times, until))


class RegionRanges(ThreadRanges):
    """Region ranges. A helper thread continues its main thread's path, and every process continues its host's."""

    def __init__(self, ranges: pd.DataFrame, calls: pd.DataFrame, names: Mapping[tuple[int, int], str]) -> None:
        super().__init__(ranges, "region")
        autograd = ranges[named(ranges.folded, _AUTOGRAD_RANGE)]
        helpers = set(autograd[["pid", "tid"]].drop_duplicates().itertuples(index=False, name=None))
        helpers |= {key for key, name in names.items() if _AUTOGRAD_THREAD in name}
        self._host = self.lanes.get((NONE, NONE), NONE)
        ids = calls.pid.to_numpy(), calls.tid.to_numpy()
        # The thread whose id is the pid is the main one. Failing that, it is the first to open a range.
        self._main = dict.fromkeys(np.concatenate(list(by_block(_main_threads, *ids))).tolist(), NONE)
        began = pd.Series(self.start).groupby(self.lane).min()
        for (pid, tid), lane in sorted(self.lanes.items(), key=lambda item: began[item[1]]):
            if tid == pid or (pid not in self._main and (pid, tid) not in helpers):
                self._main[pid] = lane
        self.outer = np.full(len(self.lanes), self._host)
        for (pid, tid), lane in self.lanes.items():
            if (pid, tid) in helpers and tid != pid:
                self.outer[lane] = self._main_lane(pid)
        self.outer[self.outer == np.arange(len(self.outer))] = NONE

    def _main_lane(self, pid: int) -> int:
        lane = self._main.get(pid, NONE)
        return self._host if lane == NONE else lane

    def lane_of(self, pid: Ints, tid: Ints) -> Ints:
        threads, first = group_ids(pid, tid)
        keys = zip(pid[first].tolist(), tid[first].tolist(), strict=True)
        return np.array([self.lanes.get(key, self._main_lane(key[0])) for key in keys], np.int32)[threads]

    def innermost(self, lane: Ints, times: Ints, until: Ints | None = None) -> Ints:
        """Return the region open on each lane, or else on the lanes that it continues."""
        found = self.open_at(lane, times, until)
        outer = take(self.outer, lane)
        again = np.flatnonzero((found == NONE) & (outer != NONE))
        if len(again):
            found[again] = self.innermost(outer[again], times[again], None if until is None else until[again])
        return found


def _main_threads(pid: Ints, tid: Ints) -> Ints:
    return np.asarray(pd.unique(pid[pid == tid]))


@dataclass(frozen=True)
class RegionTree:
    regions: RegionRanges
    labels: ThreadRanges
    kernels: ThreadRanges
    parent: Ints  # by range
    path: Ints
    paths: pd.DataFrame
    warnings: tuple[Caveat, ...]


def build_tree(
    ranges: pd.DataFrame, calls: pd.DataFrame, thread_names: Mapping[tuple[int, int], str], source: str
) -> RegionTree:
    """Find each range's parent and path. `source` names the files, for a tree that is past the limits."""
    regions = RegionRanges(ranges, calls, thread_names)
    parent = np.full(len(ranges), NONE)
    parent[regions.rows] = take(regions.rows, regions.nesting.parents())
    if (ranges.task_mark.to_numpy()[regions.rows] != NONE).any():
        crossing = tasks.nest(ranges, regions.rows, regions.lane, parent)
    else:
        crossing = regions.rows[regions.nesting.crossing()]
    roots = np.flatnonzero(parent[regions.rows] == NONE)
    parent[regions.rows[roots]] = regions.innermost(regions.outer[regions.lane[roots]], regions.start[roots])
    path, paths = number_paths(regions.rows, parent, ranges.folded, source)
    _check_size(paths, source)

    rows = np.flatnonzero(ranges.role.isin(["kernel", "launch"]))
    timed = ranges.iloc[rows]
    lanes = regions.lane_of(timed.pid.to_numpy(), timed.tid.to_numpy())
    parent[rows] = regions.innermost(lanes, timed.start_ns.to_numpy(), timed.end_ns.to_numpy())
    path[rows] = take(path, parent[rows])
    warnings = _crossing(ranges.name.iloc[crossing])
    return RegionTree(
        regions, ThreadRanges(ranges, "label"), ThreadRanges(ranges, "kernel"), parent, path, paths, warnings
    )


def number_paths(rows: Ints, parent: Ints, folded: pd.Series, source: str) -> tuple[Ints, pd.DataFrame]:
    """Number the paths one level at a time, from the roots down."""
    by_parent = rows[np.argsort(parent[rows], kind="stable")]
    parents, names = parent[by_parent], codes_of(folded)
    path = np.full(len(parent), NONE)
    levels: list[Ints] = []
    level, known = np.array([NONE]), 0
    while True:
        first = np.searchsorted(parents, level)
        level = by_parent[expand(first, np.searchsorted(parents, level, "right") - first)[1]]
        above = np.where(parent[level] == NONE, NONE, path[parent[level]])
        ids, examples = group_ids(above, names[level])
        path[level] = known + ids
        levels.append(level[examples])
        known += len(examples)
        if not len(level):
            break
        if len(levels) > limits.DEPTH:
            raise TracemergeError(
                f"{source}: ranges nest over {limits.DEPTH:,} deep, which is past the limit, such as "
                f"{folded.iloc[level[0]][:60]!r}. A push with no pop in a loop does this. Close every range."
            )
    examples = np.concatenate(levels)
    paths = {
        "name": folded.iloc[examples].astype(str).to_numpy(),
        "parent": take(path, parent[examples]),
        "depth": np.repeat(np.arange(len(levels)), [len(level) for level in levels]),
    }
    return path, pd.DataFrame(paths)


def _check_size(paths: pd.DataFrame, source: str) -> None:
    """Refuse a tree whose paths are too large to spell out, as outputs do."""
    chars, parent, depth = np.array(paths.name.str.len(), np.int64), paths.parent.to_numpy(), paths.depth.to_numpy()
    for level in np.split(np.arange(len(paths)), np.flatnonzero(np.diff(depth)) + 1)[1:]:
        chars[level] += chars[parent[level]]
    for what, size, most in (
        ("names", (depth + 1).sum(), limits.PATH_LEVELS),
        ("characters", chars.sum(), limits.PATH_CHARS),
    ):
        if size > most:
            raise TracemergeError(
                f"{source}: the {len(paths):,} paths of its regions hold {size:,} {what}, and the limit is {most:,}. "
                "Make ranges' names shorter or alike with --rename, and close every range."
            )


def _crossing(names: pd.Series) -> tuple[Caveat, ...]:
    if not len(names):
        return ()
    message = (
        f"{text.count(len(names), 'range')} began inside another and outlasted it, such as '{names.iloc[0]}'. "
        "Work launched while both were open counts for the later one only. Nest the ranges to count it for both."
    )
    return (Caveat("crossing_ranges", message),)


def nest(ranges: pd.DataFrame, rows: Ints, lane: Ints, parent: Ints) -> Ints:
    """Correct `parent`, in place, for the regions of tasks. Return the other regions that cross one another.

    `rows` are the regions, and `lane` their threads. A task's region lies in the one that it names, or else in the
    region of its thread that holds the event loop.
    """
    pid, mark, outer, start, end = (
        ranges[column].to_numpy()[rows] for column in ("pid", "task_mark", "outer_mark", "start_ns", "end_ns")
    )
    own = mark != NONE
    threads = Nesting(lane[~own], start[~own], end[~own])
    keys, first = group_ids(np.tile(pid[own], 2), np.append(mark[own], outer[own]))
    by_key = np.full(len(first), NONE)
    by_key[keys[: own.sum()]] = rows[own]
    named = by_key[keys[own.sum() :]]
    parent[rows[own]] = np.where(named == NONE, take(rows[~own], threads.open_at(lane[own], start[own])), named)
    return take(rows[~own], threads.crossing())


def doubts(ranges: pd.DataFrame, parent: Ints, launched_in: Ints) -> tuple[Caveat, ...]:
    """Warn of work in a task's region that was open while other tasks ran: a launch names only its thread."""
    rows = np.flatnonzero(ranges.task_mark.to_numpy() != NONE)
    if not len(rows) or not len(launched_in):
        return ()
    own = ranges.iloc[rows]
    lane, start, end = group_ids(own.pid.to_numpy(), own.tid.to_numpy())[0], own.start_ns, own.end_ns
    place = np.argsort(np.lexsort((np.append(start, end), np.tile(lane, 2)))).reshape(2, -1)
    inside = np.bincount(ancestors(parent, rows)[1], minlength=len(ranges))[rows]
    shared = rows[place[1] - place[0] - 1 > 2 * inside]  # more regions opened or closed in it than its own
    if not len(unsure := launched_in[np.isin(launched_in, shared)]):
        return ()
    message = (
        f"{text.count(len(unsure), 'kernel')} began while several asyncio tasks had regions open, such as "
        f"'{ranges.name.iloc[unsure[0]]}'. A trace does not say which task launched them, so they count for the region "
        "opened last. Put a region with no `await` in it around the code that launches."
    )
    return (Caveat("overlapping_tasks", message),)


_SAME_EDGE_NS = 2 * 10**6


def _completeness(capture: Capture) -> tuple[bool, bool, int]:
    return bool(len(capture.calls)), bool(len(capture.ranges)), len(capture.work)


def single_ranges(captures: Sequence[Capture], uncertainty_ns: int) -> list[Capture]:
    """Drop markers that are also ranges of a trace. The trace's are kept, since they share the launches' clock."""
    kept = list(captures)
    ranked = sorted(
        (at for at, c in enumerate(captures) if len(c.ranges)), key=lambda at: _completeness(captures[at]), reverse=True
    )
    for fuller, lesser in combinations(ranked, 2):
        if len(kept[lesser].work):
            continue
        slack = _SAME_EDGE_NS + 3 * uncertainty_ns
        repeated = _repeated(
            kept[lesser].ranges, kept[fuller].ranges, slack, kept[lesser].format != kept[fuller].format
        )
        if repeated.any():
            kept[lesser] = replace(kept[lesser], ranges=kept[lesser].ranges[~repeated].reset_index(drop=True))
    return kept


def _repeated(ranges: pd.DataFrame, others: pd.DataFrame, slack_ns: int, any_process: bool) -> Flags:
    """Flag regions that mostly coincide with another of their name and process. One with no process matches any."""
    name = others.name.cat.categories.get_indexer(ranges.name.cat.categories)[codes_of(ranges.name)]
    mine = ranges.assign(name=name, row=np.arange(len(ranges)))[(name != NONE) & (ranges.role == "region").to_numpy()]
    theirs = others.assign(name=codes_of(others.name).astype(name.dtype))
    theirs = theirs[theirs.name.isin(mine.name.unique()) & (theirs.role == "region")]
    repeated = np.zeros(len(ranges), bool)
    unowned = ((mine.pid <= 0) | bool((theirs.pid <= 0).all())) & any_process
    for rows, by in ((mine[~unowned], ["name", "pid"]), (mine[unowned], ["name"])):
        if not len(rows) or not len(theirs):
            continue
        both = pd.concat([rows[by], theirs[by]])
        key = group_ids(*(both[column].to_numpy() for column in by))[0]
        left, right = (
            pd.DataFrame({"key": keys, "middle": part.start_ns // 2 + part.end_ns // 2, "at": np.arange(len(part))})
            for keys, part in ((key[: len(rows)], rows), (key[len(rows) :], theirs))
        )
        pairs = pd.merge_asof(
            left.sort_values("middle"), right.sort_values("middle"), on="middle", by="key", direction="nearest"
        ).dropna()
        one, other = rows.iloc[pairs.at_x.to_numpy()], theirs.iloc[pairs.at_y.to_numpy(np.int64)]
        apart = np.maximum(*(np.abs(one[edge].to_numpy() - other[edge].to_numpy()) for edge in ("start_ns", "end_ns")))
        repeated[one.row[apart <= slack_ns + (one.end_ns - one.start_ns) // 20]] = True
    return repeated
