"""What two inputs both hold is kept once: a whole run in two formats, or a range that is also a marker."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat
from tracemerge.model.tables import NONE, Flags, codes_of, group_ids

_SAME_RUN_NS = 10**9  # two formats may state the epoch a little differently
_SAME_EDGE_NS = 2 * 10**6


def single_runs(captures: Sequence[Capture]) -> list[Capture]:
    """Of two captures of the same kernels, the poorer loses its work, and whatever else the other has."""
    kept = list(captures)
    traces = [at for at, capture in enumerate(captures) if len(capture.work)]
    if len(traces) < 2:
        return kept
    prints = {at: _fingerprint(captures[at].work) for at in traces}
    for rich, poor in combinations(sorted(traces, key=lambda at: _wealth(captures[at]), reverse=True), 2):
        one, other = kept[rich], kept[poor]
        near = abs(prints[rich][0] - prints[poor][0]) <= _SAME_RUN_NS
        if not (near and prints[rich][1:] == prints[poor][1:] and len(one.work) and len(other.work)):
            continue
        if one.format == other.format and (one.devices, one.processes) != (other.devices, other.processes):
            continue
        message = f"{other.source} holds the same run as {one.source}, so it was counted once. Give only one of them."
        kept[poor] = replace(
            other,
            work=other.work.iloc[:0],
            calls=other.calls.iloc[:0],
            ranges=other.ranges.iloc[:0] if len(one.ranges) else other.ranges,
            warnings=(Caveat("repeated_run", message),),
        )
    return kept


def _fingerprint(work: pd.DataFrame) -> tuple[int, int, int, int]:
    kernels = (work.kind == "kernel").to_numpy()
    start, end = (work[edge].to_numpy()[kernels if kernels.any() else slice(None)] for edge in ("start_ns", "end_ns"))
    return int(start.min()), len(start), int(np.ptp(start)), int((end - start).sum())


def _wealth(capture: Capture) -> tuple[bool, bool, int]:
    return bool(len(capture.calls)), bool(len(capture.ranges)), len(capture.work)


def single_ranges(captures: Sequence[Capture], uncertainty_ns: int) -> list[Capture]:
    """A marker that is also an NVTX range would nest in itself. The trace's is kept: it shares the launches' clock."""
    kept = list(captures)
    ranked = sorted(
        (at for at, c in enumerate(captures) if len(c.ranges)), key=lambda at: _wealth(captures[at]), reverse=True
    )
    for rich, poor in combinations(ranked, 2):
        if len(kept[poor].work):
            continue
        slack = _SAME_EDGE_NS + 3 * uncertainty_ns
        repeated = _repeated(kept[poor].ranges, kept[rich].ranges, slack, kept[poor].format != kept[rich].format)
        if repeated.any():
            kept[poor] = replace(kept[poor], ranges=kept[poor].ranges[~repeated].reset_index(drop=True))
    return kept


def _repeated(ranges: pd.DataFrame, others: pd.DataFrame, slack_ns: int, any_process: bool) -> Flags:
    """Regions of the same name and process that mostly coincide. One that names no process may match any."""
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
