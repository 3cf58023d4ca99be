"""Link each piece of device work to the call that launched it, and to the ranges that were open around that call.

Of those ranges, the innermost region gets the work's energy. The innermost label names its operator or library call.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align.names import short_names
from tracemerge.align.regions import RegionTree
from tracemerge.model.capture import Capture
from tracemerge.model.columns.blocks import blocks, in_threads, map_blocks
from tracemerge.model.columns.tables import (
    NONE,
    Flags,
    Ints,
    by_start,
    coded,
    codes_of,
    compact,
    concat,
    distinct,
    group_ids,
    named,
    take,
    with_columns,
)
from tracemerge.model.errors import Caveat
from tracemerge.model.operators import inputs_text

_CORRELATION_BITS = 40
_NESTED_NS = 10**6  # calls with one id that lie this close together are parts of one launch
_KOKKOS_PREFIX = "kokkos: "  # our connector puts it before the labels of kernels and copies in NVTX and roctx
_KOKKOS_DOMAIN = "Kokkos"
_LAUNCH_CALL = r"(cuda|cu|hip)(Ext)?(Module)?(Launch(Cooperative)?Kernel|GraphLaunch)"
# A sound trace may lack the kernels of this share or this number of launches: some fail, and the last may not have run.
_SOUND_SHARE, _SOUND_COUNT = 0.01, 2


def link_to_calls(captures: Sequence[Capture]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Join the captures' work, by start, and their calls. The work's `correlation` becomes `launch`, a row of calls."""
    parts, first_row = [], 0
    for capture in captures:
        parts.append(with_columns(capture.work, launch=_launch_rows(capture, first_row), correlation=None))
        first_row += len(capture.calls)
    work = concat(parts)
    del parts  # before the sort makes another copy
    calls = [with_columns(c.calls, correlation=None, tid=compact(c.calls.tid.to_numpy())) for c in captures]
    return by_start(work), concat(calls)


def _launch_rows(capture: Capture, first_row: int) -> Ints:
    """Find the call with each piece of work's correlation id. Ids repeat between processes, so the pid counts too."""
    work, calls = capture.work, capture.calls
    pids = np.sort(distinct(calls.pid))

    def pack(pid: Ints, correlation: Ints) -> Ints:
        process = np.searchsorted(pids, pid)
        is_known = (take(pids, np.where(process < len(pids), process, NONE)) == pid) & (correlation != NONE)
        return np.where(is_known, process << _CORRELATION_BITS | correlation & (2**_CORRELATION_BITS - 1), NONE)

    keys = map_blocks(pack, calls.pid.to_numpy(), calls.correlation.to_numpy())
    order = np.argsort(keys, kind="stable")
    keys.sort(kind="stable")
    # A call shares its id with those nested in it. An id that is used again later names no one launch.
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    start, end = calls.start_ns.to_numpy(), calls.end_ns.to_numpy()
    first, later = order[np.searchsorted(keys, keys[repeats])], order[repeats + 1]
    reused = keys[repeats[(start[later] > end[first] + _NESTED_NS) | (start[first] > end[later] + _NESTED_NS)]]

    def look_up(pid: Ints, correlation: Ints) -> Ints:
        wanted = pack(pid, correlation)
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        is_found = (take(keys, at) == wanted) & (wanted != NONE) & ~np.isin(wanted, reused)
        return np.where(is_found, take(order, at) + first_row, NONE).astype(np.int32)

    return map_blocks(look_up, work.pid.to_numpy(), work.correlation.to_numpy())


def with_origins(
    work: pd.DataFrame, calls: pd.DataFrame, ranges: pd.DataFrame, tree: RegionTree
) -> tuple[pd.DataFrame, tuple[Caveat, ...]]:
    """Add the work's `range`, `path`, `label`, `operator` and `short_name`, as `Timeline` describes them."""
    region, label = _open_ranges(work.launch.to_numpy(), calls, tree)
    region, warnings = _place_by_time(work, tree, region)
    # PyTorch's emit_nvtx writes its operators as regions.
    in_operator = take(named(ranges.folded, "aten::"), region, False)
    work = with_columns(
        work,
        short_name=short_names(work.name),
        range=region,
        path=take(tree.path.astype(np.int32), region),
        label=coded(take(codes_of(ranges.folded), label), ranges.folded.cat.categories),
        operator=np.where((label == NONE) & in_operator, region, label) if in_operator.any() else label,
    )
    return name_by_kokkos_labels(work, ranges, label), warnings


def _open_ranges(launches: Ints, calls: pd.DataFrame, tree: RegionTree) -> tuple[Ints, Ints]:
    """Find the rows of the innermost region and label that were open as each of these calls began, on its thread."""
    region, label = np.full(len(launches), NONE, np.int32), np.full(len(launches), NONE, np.int32)
    columns = [calls[name].to_numpy() for name in ("pid", "tid", "start_ns")]

    def fill(block: slice) -> None:
        rows = block.start + np.flatnonzero(launches[block] != NONE)
        pid, tid, times = (column[launches[rows]] for column in columns)
        if tree.regions.lanes:
            region[rows] = tree.regions.innermost(tree.regions.lane_of(pid, tid), times)
        for labels in (tree.labels, tree.kernels):  # a kernel that the host timed too is the closer label
            if labels.lanes:
                found = labels.open_at(labels.lane_of(pid, tid), times)
                label[rows] = np.where(found == NONE, label[rows], found)

    list(in_threads(fill, blocks(len(launches))))
    return compact(region), compact(label)


def _place_by_time(work: pd.DataFrame, tree: RegionTree, region: Ints) -> tuple[Ints, tuple[Caveat, ...]]:
    """Give the work of a process with no launches to the region that was open half-way through it."""
    unlinked = work.launch.to_numpy() == NONE
    if not tree.regions.lanes or not unlinked.any():
        return region, ()
    pid = work.pid.to_numpy()
    rows = np.flatnonzero(unlinked & ~np.isin(pid, pd.unique(pid[~unlinked])))
    pid, marked_pids = pid[rows], {owner for owner, _ in tree.regions.lanes} - {NONE}
    if len(marked_pids) == 1:  # a file that names no process gives pid 0, and can only mean this one
        pid = np.where(pid <= 0, marked_pids.pop(), pid)
    start, end = work.start_ns.to_numpy()[rows], work.end_ns.to_numpy()[rows]
    region = region.copy()
    region[rows] = tree.regions.innermost(tree.regions.lane_of(pid, pid), start + (end - start) // 2)
    if not (placed := int((region[rows] != NONE).sum())):
        return region, ()
    message = (
        f"No input says when the work was launched, so {text.count(placed, 'interval')} went to the region that was "
        "open while each ran. The bounds allow for work that a region left queued. Trace the GPU's API calls too."
    )
    return region, (Caveat("regions_by_time", message),)


def with_nvtx_arguments(ranges: pd.DataFrame) -> pd.DataFrame:
    """Fill `sequence` and `inputs` from the names that PyTorch's emit_nvtx writes: `aten::mm, seq = 5, sizes = ...`."""
    names, code = ranges.name.cat.categories, codes_of(ranges.name)
    if not names.str.contains(r", (?:seq|sizes) ?=").any():
        return ranges
    numbers = names.str.extract(r", (?:stashed )?seq ?= ?(\d{1,18})", expand=False).fillna(str(NONE)).astype("int64")
    sizes_code, sizes = pd.factorize(names.str.extract(r", sizes ?= ?(\[[\[\]\d, ]*\])", expand=False))
    known = ranges.inputs.cat.categories
    inputs = np.where(sizes_code[code] == NONE, codes_of(ranges.inputs), len(known) + sizes_code[code])
    return ranges.assign(
        sequence=np.maximum(ranges.sequence.to_numpy(), numbers.to_numpy()[code]),
        inputs=coded(inputs, [*known, *map(inputs_text, sizes)]),
    )


def with_kokkos_labels(ranges: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """Make labels of the ranges around Kokkos's launches. Where no device was `traced`, they are only launch times."""
    is_forwarded = named(ranges.name, _KOKKOS_PREFIX)  # to a profiler
    is_kokkos = is_forwarded | ((ranges.role == "launch").to_numpy() & named(ranges.domain, _KOKKOS_DOMAIN))
    if not is_kokkos.any():
        return ranges
    return ranges.assign(
        name=coded(codes_of(ranges.name), ranges.name.cat.categories.str.removeprefix(_KOKKOS_PREFIX)),
        role=_set_where(ranges.role, is_kokkos, "label" if traced else "launch"),
        domain=_set_where(ranges.domain, is_forwarded, _KOKKOS_DOMAIN),
    )


def _set_where(column: pd.Series, where: Flags, value: str) -> pd.Categorical:
    known = column.cat.categories
    return coded(np.where(where, len(known), codes_of(column).astype(np.int32)), [*known, value])


def name_by_kokkos_labels(work: pd.DataFrame, ranges: pd.DataFrame, label: Ints) -> pd.DataFrame:
    """Name each kernel that was launched under a label of Kokkos by that, in place of its template's name."""
    is_labelled = take(named(ranges.domain, _KOKKOS_DOMAIN), label, False) & (work.kind == "kernel").to_numpy()
    if not is_labelled.any():
        return work
    label_code = np.where(is_labelled, take(codes_of(ranges.folded).astype(np.int32), label), NONE)
    variant, first_rows = group_ids(codes_of(work.name), label_code)  # each name under each label
    full, short = (work[column].iloc[first_rows].tolist() for column in ("name", "short_name"))
    variants_of = Counter(full)
    for number in np.flatnonzero(is_labelled[first_rows]):
        short[number] = ranges.folded.cat.categories[label_code[first_rows[number]]]
        # Later stages tell kernels apart by full name, and one functor may run under several labels.
        if variants_of[full[number]] > 1:
            full[number] = f"{full[number]} [{short[number]}]"
    return work.assign(name=coded(variant, full), short_name=coded(variant, short))


def with_labelled_shapes(launch_shapes: pd.DataFrame, work: pd.DataFrame) -> pd.DataFrame:
    """List each launch shape once, and also under the names that `name_by_kokkos_labels` has made of its kernel's."""
    names = work.name.cat.categories
    labelled = pd.DataFrame({"labelled": names, "name": names.str.replace(r" \[.*\]$", "", regex=True)})
    if len(labelled := labelled[~labelled.labelled.isin(launch_shapes.name)]):
        labelled = labelled.merge(launch_shapes.astype({"name": str}))
        more = labelled.assign(name=labelled.labelled.astype("category"))[launch_shapes.columns]
        launch_shapes = concat([launch_shapes, more])
    return launch_shapes.drop_duplicates(["name", "shape"], ignore_index=True)


def find_lost_launches(
    work: pd.DataFrame, calls: pd.DataFrame, tree: RegionTree, host: str | None
) -> tuple[Ints, tuple[Caveat, ...]]:
    """Find the launches whose kernels the profiler lost. Return the path of each one's region, and a warning.

    Both are empty unless there are more of them than a sound trace has.
    """
    launch, is_launch = work.launch.to_numpy(), named(calls.name, _LAUNCH_CALL)
    has_work = np.zeros(len(calls) + 1, bool)
    has_work[launch] = True
    has_work = has_work[:-1]  # the extra row took NONE
    lost = np.flatnonzero(is_launch & ~has_work)
    # Each kernel that could not be linked to its launch accounts for one of these.
    unlinked = int(np.count_nonzero((launch == NONE) & named(work.kind, "kernel|graph")))
    allowed = unlinked + max(_SOUND_SHARE * is_launch.sum(), _SOUND_COUNT)
    if len(work) and len(lost) > allowed:
        lost = lost[~_is_captured_into_graph(calls, lost)]
        lost = lost[~_overlaps_linked_launch(calls, lost, has_work)]
    if not len(work) or len(lost) <= allowed:
        return np.zeros(0, np.int32), ()
    count = len(lost) - unlinked
    share = count / (count + np.count_nonzero(is_launch & has_work) + unlinked)
    message = (
        f"{count:,} launches{f' on {host}' if host else ''} ({share:.0%}) have no kernel in the trace, so the "
        "profiler lost those. Their energy is missing or has gone to other work, and the bounds are wider. "
        "Wait for the GPU before the profiler stops, and trace less or give it larger buffers."
    )
    region, _ = _open_ranges(lost, calls, tree)
    return take(tree.path.astype(np.int32), region), (Caveat("lost_events", message, "launches"),)


def _is_captured_into_graph(calls: pd.DataFrame, rows: Ints) -> Flags:
    """Flag the launches between the beginning and the end of a stream capture, which run nothing."""
    begins = named(calls.name, r".*StreamBeginCapture")
    last = _last_call_before(calls, rows, "start_ns", begins | named(calls.name, r".*StreamEndCapture"), ["pid"])
    return take(begins, last, False)


def _overlaps_linked_launch(calls: pd.DataFrame, rows: Ints, has_work: Flags) -> Flags:
    """Flag the launches inside or around one that has its kernel, as the driver's lies inside the runtime's."""
    last = _last_call_before(calls, rows, "end_ns", has_work, ["pid", "tid"])
    return np.asarray((last != NONE) & (take(calls.end_ns.to_numpy(), last) > calls.start_ns.to_numpy()[rows]))


def _last_call_before(calls: pd.DataFrame, rows: Ints, edge: str, among: Flags, same: list[str]) -> Ints:
    """Find, for each of the rows, the last call `among` those of the `same` ids that began by that row's `edge`."""
    asked = calls.iloc[rows][same].assign(time=calls[edge].to_numpy()[rows], order=np.arange(len(rows)))
    known = calls.loc[among, [*same, "start_ns"]].assign(row=np.flatnonzero(among)).sort_values("start_ns")
    found = pd.merge_asof(asked.sort_values("time"), known, left_on="time", right_on="start_ns", by=same)
    return np.asarray(found.sort_values("order").row.fillna(NONE), np.int64)
