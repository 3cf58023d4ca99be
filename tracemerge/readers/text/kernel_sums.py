"""Omnistat's sums of kernel times, as device work.

Omnistat keeps no single calls. For each GPU and kernel it adds up their number and their time, booking each call whole
to the bin in which it ended, and it writes the two totals at the end of every bin in which they changed.

So a bin's mix of kernels is off by the calls at its edges, and the readings of power fall between the bins. A fit would
take that jitter for evidence that all kernels draw the same. Only changes of the mix that last are kept here: the run
is cut into phases, and each bin of a phase gets the phase's mean mix, as one row for each kernel.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import WORK, Floats, Ints, coded, concat, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.text.prometheus import DROPPED, KERNEL_CALLS, KERNEL_TIME, Metric

_MOST_BINS, _MOST_ROWS = 20_000, 500_000  # for one GPU. Past these, bins are joined
_MOST_BACKLOG = 3  # bins of work that misplaced calls can explain


class KernelSums(NamedTuple):
    """One host's work, in which `device` is still Omnistat's number of the card."""

    work: pd.DataFrame
    bin_ns: int
    warnings: list[Caveat]


def kernel_sums(source: str, metrics: Sequence[Metric]) -> KernelSums:
    """Lay out one host's series of kernels."""
    times = [metric.ns for metric in metrics if metric.name in (KERNEL_TIME, DROPPED)]
    steps = np.diff(np.unique(np.concatenate([np.zeros(0, np.int64), *times])))
    if not len(steps) or not any(metric.name == KERNEL_TIME for metric in metrics):
        return KernelSums(table(WORK), 0, [])
    own_bin_ns = int(steps.min())
    booked = _bookings(source, metrics, own_bin_ns)
    if not len(booked):
        return KernelSums(table(WORK), 0, [])
    first, last = int(booked.start_ns.min()), int(booked.ns.max())
    most_bins = min(_MOST_BINS, max(_MOST_ROWS // booked.groupby("card").kernel.nunique().max(), 1))
    bin_ns = own_bin_ns * ceil((last - first) / own_bin_ns / most_bins)
    edges = last - bin_ns * np.arange(max(round((last - first) / bin_ns), 1), -1, -1)
    work = concat([_lay_out(own, edges) for _, own in booked.groupby("card")])
    message = (
        f"{source} holds only each kernel's time in every {text.seconds(bin_ns / 1e9)}. So kernels are told apart only "
        "where their mix changes for longer than that, and the rows of single calls, and their order, are such sums. "
        "Trace with rocprofv3 to see single calls."
    )
    return KernelSums(work, bin_ns, [Caveat("summed_kernels", message), *_warn_of_dropped(source, metrics)])


def _bookings(source: str, metrics: Sequence[Metric], bin_ns: int) -> pd.DataFrame:
    """List what each bin added to each series, with the time over which those calls most likely ran."""
    counts = {tuple(sorted(one.labels.items())): one for one in metrics if one.name == KERNEL_CALLS}
    parts = []
    for metric in (one for one in metrics if one.name == KERNEL_TIME):
        card, count = metric.labels.get("card", ""), counts.pop(tuple(sorted(metric.labels.items())), None)
        if not card.isdecimal() or len(card) > 4 or "kernel" not in metric.labels or count is None:
            raise TracemergeError(
                f"{source}: a series of {KERNEL_TIME} lacks its card, its kernel or its {KERNEL_CALLS}. "
                "Export both as they are stored, without summing."
            )
        ns, own, theirs = np.intersect1d(metric.ns, count.ns, return_indices=True)
        totals = np.array([metric.values[own], count.values[theirs]])
        sound = (np.isfinite(totals) & (totals >= 0) & (totals < 2**62)).all(axis=0)
        added = np.diff(totals[:, sound], prepend=0)
        busy_ns, calls = np.where((added < 0).any(axis=0), totals[:, sound], added)  # the collector started again
        rows = pd.DataFrame({"ns": ns[sound], "busy_ns": busy_ns, "calls": calls})
        # The first total may include time from before the range that was exported.
        if len(rows) and busy_ns[0] * (1 - 1 / max(calls[0], 1)) > 2 * bin_ns:
            rows = rows.iloc[1:]
        parts.append(rows.assign(card=int(card), kernel=metric.labels["kernel"]))
    if counts:
        raise TracemergeError(f"{source}: a series of {KERNEL_CALLS} lacks its {KERNEL_TIME}. Export both again.")
    rows = pd.concat(parts, ignore_index=True).query("busy_ns > 0 and calls > 0")
    # Calls end half-way through their bin on average, and a long one reaches back into earlier bins.
    call_ns = (rows.busy_ns / rows.calls).clip(upper=rows.ns).astype("int64")
    middle, width = rows.ns - (bin_ns + call_ns) // 2, np.maximum(call_ns, bin_ns)
    return rows.assign(start_ns=middle - width // 2, end_ns=middle + width // 2)


def _lay_out(booked: pd.DataFrame, edges: Ints) -> pd.DataFrame:
    """Make one card's rows."""
    bin_ns, kernels = int(edges[1] - edges[0]), booked.groupby("kernel")
    so_far = np.column_stack([_busy_until(own, edges) for _, own in kernels])
    so_far[0] = 0  # the first bin takes what is left before it
    knots = _phase_edges(so_far, bin_ns)
    so_far = np.column_stack([np.interp(np.arange(len(edges)), knots, column) for column in so_far[knots].T])
    so_far = so_far.round().astype(np.int64)
    lengths = np.diff(so_far, axis=0)
    calls = np.diff(np.round(so_far / np.maximum(so_far[-1], 1) * kernels.calls.sum().to_numpy()), axis=0)
    starts = _starts(lengths, edges)
    kept = np.nonzero(lengths > 0)
    return table(
        WORK,
        start_ns=starts[kept],
        end_ns=(starts + lengths)[kept],
        name=coded(kept[1], kernels.size().index),
        device=int(booked.card.iloc[0]),
        calls=calls[kept].clip(max=2**31 - 1),
    )


def _starts(lengths: Ints, edges: Ints) -> Ints:
    """Place each bin's kernels one after another. They overlap only if the GPU has more work than time for long."""
    bin_ns, before = edges[1] - edges[0], np.cumsum(lengths, axis=1) - lengths
    idle = edges[:-1] - np.append(0, np.cumsum(lengths.sum(axis=1))[:-1])
    backlog = np.maximum.accumulate(idle) - idle
    offsets = before + backlog[:, None] if backlog.max() < _MOST_BACKLOG * bin_ns else before % bin_ns
    return np.asarray(edges[:-1, None] + offsets)


def _busy_until(booked: pd.DataFrame, edges: Ints) -> Floats:
    """Sum one kernel's time up to each edge, with each booking spread evenly from its start to its end."""
    times = np.concatenate([booked.start_ns, booked.end_ns]) - edges[0]
    rate, order = (booked.busy_ns / (booked.end_ns - booked.start_ns)).to_numpy(), np.argsort(times)
    running = np.cumsum(np.concatenate([rate, -rate])[order])[:-1].clip(0)
    so_far = np.append(0, np.cumsum(running * np.diff(times[order])))
    return np.asarray(np.interp(edges - edges[0], times[order], so_far))


def _phase_edges(so_far: Floats, tolerance: float) -> Ints:
    """Find rows between which every column rises steadily, to within the tolerance, by Douglas and Peucker's method."""
    knots, pending = [0, len(so_far) - 1], [(0, len(so_far) - 1)]
    while pending:
        first, last = pending.pop()
        steady = np.linspace(so_far[first], so_far[last], last - first + 1)
        off = np.abs(so_far[first : last + 1] - steady).max(axis=1)
        if off.max() > tolerance:
            knots.append(knot := first + int(off.argmax()))
            pending += [(first, knot), (knot, last)]
    return np.sort(knots)


def _warn_of_dropped(source: str, metrics: Sequence[Metric]) -> list[Caveat]:
    dropped = sum(np.nansum(np.diff(metric.values).clip(0)) for metric in metrics if metric.name == DROPPED)
    if not 0 < dropped < np.inf:
        return []
    message = (
        f"{source}: Omnistat dropped {text.count(int(dropped), 'call')}, whose energy counts as idle or as other "
        "kernels'. Lower OMNISTAT_TRACE_MAX_INTERVAL, so that calls reach it sooner."
    )
    return [Caveat("lost_events", message)]
