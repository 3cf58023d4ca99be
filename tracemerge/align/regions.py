"""Nest a host's ranges into the tree of regions: each region's parent, and its path of names from the root.

Ranges nest by time within a lane, which is one thread of one process, or the whole host.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model import limits
from tracemerge.model.capture import Capture
from tracemerge.model.columns.blocks import by_block
from tracemerge.model.columns.intervals import expand
from tracemerge.model.columns.nesting import Nesting, ancestors
from tracemerge.model.columns.tables import NONE, Flags, Ints, codes_of, group_ids, named, take
from tracemerge.model.errors import Caveat, TracemergeError

ThreadNames = Mapping[tuple[int, int], str]  # by pid and tid
_SAME_EDGE_NS = 2 * 10**6  # how far apart two tools may time one end of a range


class ThreadRanges:
    """Some rows of the table of ranges, to be looked up by thread and time. All results are rows of the whole table."""

    def __init__(self, ranges: pd.DataFrame, rows: Ints) -> None:
        self.rows = rows
        pid, tid, self.start, end = (ranges[name].to_numpy()[rows] for name in ("pid", "tid", "start_ns", "end_ns"))
        self.lane, first = group_ids(pid, tid)  # of each of the rows
        self.lanes = {(int(pid[row]), int(tid[row])): lane for lane, row in enumerate(first)}
        self.nesting = Nesting(self.lane, self.start, end)

    def parents(self) -> Ints:
        """Find the range that holds each of the rows on its own thread."""
        return take(self.rows, self.nesting.parents())

    def lane_of(self, pid: Ints, tid: Ints) -> Ints:
        thread, first = group_ids(pid, tid)
        keys = zip(pid[first].tolist(), tid[first].tolist(), strict=True)
        return np.array([self.lanes.get(key, self._lane_of_process(key[0])) for key in keys], np.int32)[thread]

    def _lane_of_process(self, pid: int) -> int:
        """Give the lane that stands for a process's threads that have no ranges."""
        return NONE

    def open_at(self, lane: Ints, times: Ints, until: Ints | None = None) -> Ints:
        """Find the innermost range that is open on each lane at each time, and still at `until` if that is given."""
        return take(self.rows, self.nesting.open_at(lane, times, until))

    def open_at_start_of(self, events: pd.DataFrame, rows: Ints) -> Ints:
        """Find the innermost range that was open as each of these rows of events began, on its thread."""
        if not len(self.rows) or not len(rows):
            return np.full(len(rows), NONE)
        pid, tid, times = (events[name].to_numpy()[rows] for name in ("pid", "tid", "start_ns"))
        return self.open_at(self.lane_of(pid, tid), times)


class RegionRanges(ThreadRanges):
    """The regions, whose lanes lie inside one another: autograd's threads in the main thread, and all in the host."""

    def __init__(self, ranges: pd.DataFrame, calls: pd.DataFrame, thread_names: ThreadNames) -> None:
        super().__init__(ranges, np.flatnonzero(ranges.role == "region"))
        in_autograd = ranges[named(ranges.folded, "autograd::engine::")]
        autograd_threads = set(in_autograd[["pid", "tid"]].drop_duplicates().itertuples(index=False, name=None))
        autograd_threads |= {key for key, name in thread_names.items() if "autograd" in name}
        self._host_lane = self.lanes.get((NONE, NONE), NONE)

        # A process's main thread is the one whose id is the pid, even if that has only calls and no regions. Where
        # there is no such thread, it is the first to open a region.
        with_main_thread = by_block(_pids_of_main_threads, calls.pid.to_numpy(), calls.tid.to_numpy())
        self._main_lane = dict.fromkeys(np.concatenate(list(with_main_thread)).tolist(), NONE)
        first_start = pd.Series(self.start).groupby(self.lane).min()
        for (pid, tid), lane in sorted(self.lanes.items(), key=lambda item: first_start[item[1]]):
            if tid == pid or (pid not in self._main_lane and (pid, tid) not in autograd_threads):
                self._main_lane[pid] = lane

        self.outer_lane = np.full(len(self.lanes), self._host_lane)
        for (pid, tid), lane in self.lanes.items():
            if (pid, tid) in autograd_threads and tid != pid:
                self.outer_lane[lane] = self._lane_of_process(pid)
        self.outer_lane[self.outer_lane == np.arange(len(self.lanes))] = NONE

    def _lane_of_process(self, pid: int) -> int:
        lane = self._main_lane.get(pid, NONE)
        return self._host_lane if lane == NONE else lane

    def innermost(self, lane: Ints, times: Ints, until: Ints | None = None) -> Ints:
        """Find the region that is open on each lane, or else on the lanes around it."""
        found, outer = self.open_at(lane, times, until), take(self.outer_lane, lane)
        if len(again := np.flatnonzero((found == NONE) & (outer != NONE))):
            found[again] = self.innermost(outer[again], times[again], None if until is None else until[again])
        return found


def _pids_of_main_threads(pid: Ints, tid: Ints) -> Ints:
    return np.asarray(pd.unique(pid[pid == tid]))


@dataclass(frozen=True, kw_only=True)
class RegionTree:
    regions: RegionRanges
    labels: ThreadRanges
    kernels: ThreadRanges  # those that the host timed
    parent: Ints  # for each range, the row of the region that holds it
    path: Ints  # for each range, a row of `paths`. A host-timed kernel has its parent's
    paths: pd.DataFrame  # `name`, `parent` and `depth`
    warnings: tuple[Caveat, ...]


def build_tree(ranges: pd.DataFrame, calls: pd.DataFrame, thread_names: ThreadNames, source: str) -> RegionTree:
    """Find each range's parent and path. `source` names the files, for a tree that is past the limits."""
    regions = RegionRanges(ranges, calls, thread_names)
    parent = np.full(len(ranges), NONE)
    parent[regions.rows] = regions.parents()
    if (ranges.task_mark.to_numpy()[regions.rows] != NONE).any():
        crossing = _nest_tasks(ranges, regions, parent)
    else:
        crossing = regions.rows[regions.nesting.crossing()]
    roots = np.flatnonzero(parent[regions.rows] == NONE)  # of their own lanes
    parent[regions.rows[roots]] = regions.innermost(regions.outer_lane[regions.lane[roots]], regions.start[roots])
    path, paths = number_paths(regions.rows, parent, ranges.folded, source)
    _check_size(paths, source)

    rows = np.flatnonzero(ranges.role.isin(["kernel", "launch"]))
    kernels = ranges.iloc[rows]
    lanes = regions.lane_of(kernels.pid.to_numpy(), kernels.tid.to_numpy())
    parent[rows] = regions.innermost(lanes, kernels.start_ns.to_numpy(), kernels.end_ns.to_numpy())
    path[rows] = take(path, parent[rows])
    return RegionTree(
        regions=regions,
        labels=ThreadRanges(ranges, np.flatnonzero(ranges.role == "label")),
        kernels=ThreadRanges(ranges, np.flatnonzero(ranges.role == "kernel")),
        parent=parent,
        path=path,
        paths=paths,
        warnings=_crossing_warnings(ranges.name.iloc[crossing]),
    )


def number_paths(rows: Ints, parent: Ints, names: pd.Series, source: str) -> tuple[Ints, pd.DataFrame]:
    """Number the distinct paths of these rows, one level at a time from the roots down.

    Return each range's path, or NONE for those that are not among the rows, and the table of paths.
    """
    by_parent = rows[np.argsort(parent[rows], kind="stable")]
    sorted_parents, name_code = parent[by_parent], codes_of(names)
    path = np.full(len(parent), NONE)
    examples_by_level: list[Ints] = []  # one range for each path
    level, numbered = np.array([NONE]), 0
    while len(level):
        first_child = np.searchsorted(sorted_parents, level)
        children = np.searchsorted(sorted_parents, level, "right") - first_child
        level = by_parent[expand(first_child, children)[1]]
        ids, examples = group_ids(np.where(parent[level] == NONE, NONE, path[parent[level]]), name_code[level])
        path[level] = numbered + ids
        examples_by_level.append(level[examples])
        numbered += len(examples)
        if len(level) and len(examples_by_level) > limits.DEPTH:
            raise TracemergeError(
                f"{source}: ranges nest over {limits.DEPTH:,} deep, which is past the limit, such as "
                f"{names.iloc[level[0]][:60]!r}. A push with no pop in a loop does this. Close every range."
            )
    examples = np.concatenate(examples_by_level)
    paths = {
        "name": names.iloc[examples].astype(str).to_numpy(),
        "parent": take(path, parent[examples]),
        "depth": np.repeat(np.arange(len(examples_by_level)), [len(own) for own in examples_by_level]),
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


def _crossing_warnings(names: pd.Series) -> tuple[Caveat, ...]:
    if not len(names):
        return ()
    message = (
        f"{text.count(len(names), 'range')} began inside another and outlasted it, such as '{names.iloc[0]}'. "
        "Work launched while both were open counts for the later one only. Nest the ranges to count it for both."
    )
    return (Caveat("crossing_ranges", message),)


def _nest_tasks(ranges: pd.DataFrame, regions: RegionRanges, parent: Ints) -> Ints:
    """Correct `parent`, in place, for the regions of asyncio tasks, which overlap on one thread without nesting.

    Such a region lies in the one that its `outer_mark` names, or else in the plain region that holds the event loop.
    Return the plain regions that cross one another.
    """
    is_task = ranges.task_mark.to_numpy()[regions.rows] != NONE
    task_rows, plain = regions.rows[is_task], ThreadRanges(ranges, regions.rows[~is_task])
    pid, mark, outer_mark = (ranges[name].to_numpy()[task_rows] for name in ("pid", "task_mark", "outer_mark"))
    keys, first = group_ids(np.tile(pid, 2), np.append(mark, outer_mark))
    own_key, outer_key = np.split(keys, 2)
    row_of_key = np.full(len(first), NONE)
    row_of_key[own_key] = task_rows
    outer = row_of_key[outer_key]
    parent[task_rows] = np.where(outer == NONE, plain.open_at_start_of(ranges, task_rows), outer)
    return take(plain.rows, plain.nesting.crossing())


def interleaved_tasks(ranges: pd.DataFrame, parent: Ints) -> Ints:
    """List the rows of the asyncio tasks' regions that were open while other tasks ran."""
    rows = np.flatnonzero(ranges.task_mark.to_numpy() != NONE)
    if not len(rows):
        return rows
    own = ranges.iloc[rows]
    lane = group_ids(own.pid.to_numpy(), own.tid.to_numpy())[0]
    # Rank all starts and ends on each thread. More of them within a region than its descendants have are others'.
    start_rank, end_rank = np.argsort(np.lexsort((np.append(own.start_ns, own.end_ns), np.tile(lane, 2)))).reshape(
        2, -1
    )
    descendants = np.bincount(ancestors(parent, rows)[1], minlength=len(ranges))[rows]
    return np.asarray(rows[end_rank - start_rank - 1 > 2 * descendants])


def task_warnings(ranges: pd.DataFrame, parent: Ints, launched_in: Ints) -> tuple[Caveat, ...]:
    """Warn of work in a task's region that was open while other tasks ran, since a launch names only its thread."""
    if not len(launched_in) or not len(interleaved := interleaved_tasks(ranges, parent)):
        return ()
    if not len(unsure := launched_in[np.isin(launched_in, interleaved)]):
        return ()
    message = (
        f"{text.count(len(unsure), 'kernel')} began while several asyncio tasks had regions open, such as "
        f"'{ranges.name.iloc[unsure[0]]}'. A trace does not say which task launched them, so they count for the region "
        "opened last, with wide bounds. Put a region with no `await` in it around the code that launches."
    )
    return (Caveat("overlapping_tasks", message),)


def drop_duplicate_ranges(captures: Sequence[Capture], uncertainty_ns: int) -> list[Capture]:
    """Drop markers that are also ranges of a trace. The trace's are kept, since they share the launches' clock."""
    kept = list(captures)
    with_ranges = [file for file, capture in enumerate(captures) if len(capture.ranges)]
    with_ranges.sort(key=lambda file: (len(captures[file].calls) > 0, len(captures[file].work)), reverse=True)
    for fuller, lesser in combinations(with_ranges, 2):
        if len(kept[lesser].work):  # two device traces are of different processes
            continue
        is_duplicate = _find_duplicates(kept[lesser], kept[fuller], _SAME_EDGE_NS + 3 * uncertainty_ns)
        if is_duplicate.any():
            kept[lesser] = replace(kept[lesser], ranges=kept[lesser].ranges[~is_duplicate].reset_index(drop=True))
    return kept


def _find_duplicates(capture: Capture, other: Capture, slack_ns: int) -> Flags:
    """Flag a capture's regions that nearly coincide with one of the other's, of the same name and process.

    Between files of different formats, a region that names no process matches that of any.
    """
    ranges, others = capture.ranges, other.ranges
    name = others.name.cat.categories.get_indexer(ranges.name.cat.categories)[codes_of(ranges.name)]  # in their codes
    mine = ranges.assign(name=name, row=np.arange(len(ranges)))[(name != NONE) & (ranges.role == "region").to_numpy()]
    theirs = others.assign(name=codes_of(others.name).astype(name.dtype))
    theirs = theirs[theirs.name.isin(mine.name.unique()) & (theirs.role == "region")]
    any_process = ((mine.pid <= 0) | bool((theirs.pid <= 0).all())) & (capture.format != other.format)
    is_duplicate = np.zeros(len(ranges), bool)
    for rows, same in ((mine[~any_process], ["name", "pid"]), (mine[any_process], ["name"])):
        if not len(rows) or not len(theirs):
            continue
        # Pair each region with the one of theirs whose middle is nearest.
        keys = group_ids(*(np.append(rows[column], theirs[column]) for column in same))[0]
        left, right = (
            pd.DataFrame({"key": own, "middle": part.start_ns // 2 + part.end_ns // 2, "at": np.arange(len(part))})
            for own, part in ((keys[: len(rows)], rows), (keys[len(rows) :], theirs))
        )
        pairs = pd.merge_asof(
            left.sort_values("middle"), right.sort_values("middle"), on="middle", by="key", direction="nearest"
        ).dropna()
        one, twin = rows.iloc[pairs.at_x.to_numpy()], theirs.iloc[pairs.at_y.to_numpy(np.int64)]
        apart_ns = np.maximum(
            *(np.abs(one[edge].to_numpy() - twin[edge].to_numpy()) for edge in ("start_ns", "end_ns"))
        )
        is_duplicate[one.row[apart_ns <= slack_ns + (one.end_ns - one.start_ns) // 20]] = True
    return is_duplicate
