"""Which call launched each piece of work, and in which region."""

from collections import Counter

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align.regions import RegionTree
from tracemerge.model.columns.blocks import blocks, in_threads, mapped
from tracemerge.model.columns.tables import (
    NONE,
    Flags,
    Ints,
    coded,
    codes_of,
    compact,
    distinct,
    group_ids,
    named,
    take,
    with_columns,
)
from tracemerge.model.errors import Caveat
from tracemerge.model.operators import inputs_text

_CORRELATION_BITS = 40
_NESTED_NS = 10**6  # calls that follow each other this closely are parts of one


def linked(work: pd.DataFrame, calls: pd.DataFrame, first_call: int) -> pd.DataFrame:
    """Replace `correlation` by `launch`. The ids repeat between files and processes, so this joins within both."""
    pids = np.sort(distinct(calls.pid))

    def keys(pid: Ints, correlation: Ints) -> Ints:
        process = np.searchsorted(pids, pid)
        known = (take(pids, np.where(process < len(pids), process, NONE)) == pid) & (correlation != NONE)
        return np.where(known, process << _CORRELATION_BITS | correlation & (2**_CORRELATION_BITS - 1), NONE)

    known = mapped(keys, calls.pid.to_numpy(), calls.correlation.to_numpy())
    order = np.argsort(known, kind="stable")
    known.sort(kind="stable")
    # A call shares its id with those nested in it. An id that is used again later names no one launch.
    same = np.flatnonzero(known[1:] == known[:-1])
    start, end = calls.start_ns.to_numpy(), calls.end_ns.to_numpy()
    first, later = order[np.searchsorted(known, known[same])], order[same + 1]
    reused = known[same[(start[later] > end[first] + _NESTED_NS) | (start[first] > end[later] + _NESTED_NS)]]

    def launch(pid: Ints, correlation: Ints) -> Ints:
        wanted = keys(pid, correlation)
        at = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        found = (take(known, at) == wanted) & (wanted != NONE) & ~np.isin(wanted, reused)
        return np.where(found, take(order, at) + first_call, NONE).astype(np.int32)

    launches = mapped(launch, work.pid.to_numpy(), work.correlation.to_numpy())
    return with_columns(work, launch=launches, correlation=None)


def origins(work: pd.DataFrame, calls: pd.DataFrame, tree: RegionTree) -> tuple[Ints, Ints]:
    """Find the rows of the innermost region and label that were open when each piece of work was launched."""
    region, label = np.empty(len(work), np.int32), np.empty(len(work), np.int32)
    launch, columns = work.launch.to_numpy(), [calls[name].to_numpy() for name in ("pid", "tid", "start_ns")]

    def find(block: slice) -> None:
        region[block], label[block] = _origins(launch[block], columns, tree)

    list(in_threads(find, blocks(len(work))))
    return compact(region), compact(label)


def _origins(launch: Ints, calls: list[Ints], tree: RegionTree) -> tuple[Ints, Ints]:
    region, label = np.full(len(launch), NONE, np.int32), np.full(len(launch), NONE, np.int32)
    rows = np.flatnonzero(launch != NONE)
    launch = launch[rows]
    pid, tid, times = (column[launch] for column in calls)
    if tree.regions.lanes:
        region[rows] = tree.regions.innermost(tree.regions.lane_of(pid, tid), times)
    for labels in (tree.labels, tree.kernels):
        if labels.lanes:
            threads, first = group_ids(pid, tid)
            lanes = [labels.lanes.get(key, NONE) for key in zip(pid[first].tolist(), tid[first].tolist(), strict=True)]
            found = labels.open_at(np.array(lanes, np.int32)[threads], times)
            label[rows] = np.where(found == NONE, label[rows], found)
    return region, label


def by_time(work: pd.DataFrame, tree: RegionTree, region: Ints) -> tuple[Ints, tuple[Caveat, ...]]:
    """Give the work of a process with no launches to the region that was open half-way through it."""
    unlinked = work.launch.to_numpy() == NONE
    if not tree.regions.lanes or not unlinked.any():
        return region, ()
    pid = work.pid.to_numpy()
    rows = np.flatnonzero(unlinked & ~np.isin(pid, pd.unique(pid[~unlinked])))
    pid, owners = pid[rows], {owner for owner, _ in tree.regions.lanes} - {NONE}
    if len(owners) == 1:  # a file that names no process gives pid 0
        pid = np.where(pid <= 0, owners.pop(), pid)
    start, end = work.start_ns.to_numpy()[rows], work.end_ns.to_numpy()[rows]
    region = region.copy()
    region[rows] = tree.regions.innermost(tree.regions.lane_of(pid, pid), start + (end - start) // 2)
    if not (placed := int((region[rows] != NONE).sum())):
        return region, ()
    message = (
        f"No input says when the work was launched, so {text.count(placed, 'interval')} went to the region that was "
        "open while each ran. That is right only if regions wait for their GPU work. Trace the GPU's API calls too."
    )
    return region, (Caveat("regions_by_time", message),)


_LAUNCHES = r"(cuda|cu|hip)(Ext)?(Module)?(Launch(Cooperative)?Kernel|GraphLaunch)"
_NOTABLE, _FEWEST = 0.01, 3  # of the launches. A launch may fail, and the last may not have run when the trace stopped


def lost_launches(work: pd.DataFrame, calls: pd.DataFrame, host: str | None) -> tuple[Ints, tuple[Caveat, ...]]:
    """List their rows in `calls`, with a warning, if they are more than a sound trace has."""
    launch = work.launch.to_numpy()
    launches, used = named(calls.name, _LAUNCHES), np.zeros(len(calls) + 1, bool)
    used[launch] = True
    used = used[:-1]  # the extra row took NONE
    lost = np.flatnonzero(launches & ~used)
    # Work that could not be linked to a launch has one among these.
    unlinked = int(np.count_nonzero((launch == NONE) & work.kind.isin(["kernel", "graph"])))
    allowed = unlinked + max(_NOTABLE * launches.sum(), _FEWEST - 1)
    if len(work) and len(lost) > allowed:
        lost = lost[~_recorded_into_graphs(calls, lost)]
        lost = lost[~_nested(calls, lost, used)]
    if not len(work) or len(lost) <= allowed:
        return lost[:0], ()
    count = len(lost) - unlinked
    message = (
        f"{count:,} launches{f' on {host}' * bool(host)} "
        f"({count / (count + np.count_nonzero(launches & used) + unlinked):.0%}) have no kernel in the trace, so the "
        "profiler lost those. Their energy is missing or has gone to other work, and the bounds are wider. "
        "Wait for the GPU before the profiler stops, and trace less or give it larger buffers."
    )
    return lost, (Caveat("lost_events", message, "launches"),)


def _previous(calls: pd.DataFrame, rows: Ints, among: Flags, by: list[str], at: str = "start_ns") -> pd.DataFrame:
    """Find for each row the last call `among` those of its process or thread that began by its time `at`."""
    asked = calls.iloc[rows][by].assign(time=calls[at].to_numpy()[rows], order=np.arange(len(rows))).sort_values("time")
    known = calls.loc[among, [*by, "start_ns"]].assign(row=np.flatnonzero(among)).sort_values("start_ns")
    return pd.merge_asof(asked, known, left_on="time", right_on="start_ns", by=by).sort_values("order")


def _recorded_into_graphs(calls: pd.DataFrame, rows: Ints) -> Flags:
    """Flag the launches between the beginning and end of a stream capture, which run nothing."""
    begins = named(calls.name, r".*StreamBeginCapture")
    last = _previous(calls, rows, begins | named(calls.name, r".*StreamEndCapture"), ["pid"]).row
    return np.asarray(last.notna().to_numpy() & begins[last.fillna(0).to_numpy(np.int64)])


def _nested(calls: pd.DataFrame, rows: Ints, used: Flags) -> Flags:
    """Flag the launches inside or around one that has its kernel, as the driver's lies inside the runtime's."""
    last = _previous(calls, rows, used, ["pid", "tid"], "end_ns").row
    ends = calls.end_ns.to_numpy()[last.fillna(0).to_numpy(np.int64)]
    return np.asarray(last.notna().to_numpy() & (ends > calls.start_ns.to_numpy()[rows]))


_PREFIX = "kokkos: "  # the connector puts it before the labels of kernels and copies in NVTX and roctx
_DOMAIN = "Kokkos"


def labelled(ranges: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """Make labels of the ranges around Kokkos's launches. Without a device trace they are only launch times."""
    names = ranges.name.cat.categories
    forwarded = named(ranges.name, _PREFIX)
    own = forwarded | ((ranges.role == "launch").to_numpy() & named(ranges.domain, _DOMAIN))
    if not own.any():
        return ranges
    return ranges.assign(
        name=coded(codes_of(ranges.name), names.str.removeprefix(_PREFIX)),
        role=_replaced(ranges.role, own, "label" if traced else "launch"),
        domain=_replaced(ranges.domain, forwarded, _DOMAIN),
    )


def renamed(work: pd.DataFrame, ranges: pd.DataFrame, label: Ints) -> pd.DataFrame:
    """Name each kernel by the label that it was launched under, in place of its template's name."""
    labels = take(named(ranges.domain, _DOMAIN), label, False) & (work.kind == "kernel").to_numpy()
    if not labels.any():
        return work
    label = np.where(labels, take(codes_of(ranges.folded).astype(np.int32), label), NONE)
    variant, first = group_ids(codes_of(work.name), label)
    full, short = (work[column].iloc[first].tolist() for column in ("name", "short_name"))
    uses = Counter(full)
    for number in np.flatnonzero(labels[first]):
        short[number] = ranges.folded.cat.categories[label[first[number]]]
        # Later stages tell kernels apart by full name, and one functor may run under several labels.
        if uses[full[number]] > 1:
            full[number] = f"{full[number]} [{short[number]}]"
    return work.assign(name=coded(variant, full), short_name=coded(variant, short))


def _replaced(column: pd.Series, where: Flags, value: str) -> pd.Categorical:
    known = column.cat.categories
    return coded(np.where(where, len(known), codes_of(column).astype(np.int32)), [*known, value])


def with_nvtx_arguments(ranges: pd.DataFrame) -> pd.DataFrame:
    """Fill `sequence` and `inputs` from the names that PyTorch's emit_nvtx writes: `aten::mm, seq = 5, sizes = ...`."""
    names, code = ranges.name.cat.categories, codes_of(ranges.name)
    if not names.str.contains(r", (?:seq|sizes) ?=").any():
        return ranges
    numbers = names.str.extract(r", (?:stashed )?seq ?= ?(\d{1,18})", expand=False).fillna(str(NONE)).astype("int64")
    size, sizes = pd.factorize(names.str.extract(r", sizes ?= ?(\[[\[\]\d, ]*\])", expand=False))
    known = ranges.inputs.cat.categories
    inputs = np.where(size[code] == NONE, codes_of(ranges.inputs), len(known) + size[code])
    return ranges.assign(
        sequence=np.maximum(ranges.sequence.to_numpy(), numbers.to_numpy()[code]),
        inputs=coded(inputs, [*known, *map(inputs_text, sizes)]),
    )


def calls_of(ranges: pd.DataFrame, region: Ints, label: Ints) -> Ints:
    """Give each piece of work its label's row, or else its region's if that is an operator, as with emit_nvtx."""
    is_operator = take(named(ranges.folded, "aten::"), region, False)
    return np.where((label == NONE) & is_operator, region, label) if is_operator.any() else label
