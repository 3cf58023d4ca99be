"""Operations on columns of half-open intervals."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.tables import Floats, Ints

Times = NDArray[Any]


def expand(first: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Expand each row to the `counts` numbers from `first` on: (row, number) of every one."""
    rows = np.repeat(np.arange(len(first)), counts)
    return rows, np.arange(len(rows)) + (first - np.cumsum(counts) + counts)[rows]


def cut(start: Times, end: Times, edges: Times) -> tuple[Ints, Ints, Times, Times]:
    """Cut intervals at sorted edges: (row, cell, start, end) of every piece that has a length, in no order."""
    # Most intervals lie in one cell, so each one's first piece is found for all at once, and the others follow.
    first_cell = _cells_of(edges, start)
    limit = edges[1:].take(first_cell)
    longer = np.flatnonzero(end > limit)
    stop = np.minimum(np.searchsorted(edges, end[longer]), len(edges) - 1)
    owner, later = expand(first_cell[longer] + 1, stop - first_cell[longer] - 1)
    count, owner = len(start), longer[owner]
    rows, cell = np.arange(count + len(later)), np.concatenate([first_cell, later])
    since, until = np.empty((2, len(rows)), np.result_type(start, end, edges))
    np.maximum(start, edges.take(first_cell), out=since[:count])
    np.minimum(end, limit, out=until[:count])
    rows[count:], since[count:], until[count:] = owner, edges[later], np.minimum(end[owner], edges[later + 1])
    kept = until > since
    return (rows, cell, since, until) if kept.all() else (rows[kept], cell[kept], since[kept], until[kept])


def _cells_of(edges: Times, times: Times) -> Ints:
    """Find the cell of each time, or the nearest. Sorted times far outnumber edges, so edges are sought in them."""
    inner = edges[1:-1]
    if not len(times) or np.any(times[1:] < times[:-1]):
        return np.searchsorted(inner, times, "right")
    first, last = np.searchsorted(inner, times[[0, -1]], "right")
    counts = np.diff(np.searchsorted(times, inner[first:last]), prepend=0, append=len(times))
    return np.repeat(np.arange(first, last + 1), counts)


def union(start: Times, end: Times) -> tuple[Times, Times]:
    """Return the same time as sorted, disjoint intervals."""
    order = np.argsort(start, kind="stable") if np.any(start[1:] < start[:-1]) else slice(None)
    start, reach = start[order], end[order]
    if np.any(reach[1:] < reach[:-1]):
        reach = np.maximum.accumulate(reach)
    opens = np.ones(len(start), bool)
    opens[1:] = start[1:] > reach[:-1]
    return start[opens], reach[np.roll(opens, -1)]


def overlap_groups(start: Times, end: Times) -> Ints:
    """Number the groups of intervals that overlap, in order of time."""
    return np.searchsorted(union(start, end)[0], start, "right") - 1


def covered_until(start: Floats, end: Floats, times: Floats) -> Floats:
    """Return how much of sorted, disjoint intervals lies before each time."""
    if not len(start):
        return np.zeros(times.shape)
    last = np.maximum(np.searchsorted(start, times, "right") - 1, 0)
    # Only the lengths between the intervals that are asked for are summed, since those are few.
    parts, is_cut = blocks(len(start)), np.zeros(len(start), bool)
    is_cut[last] = is_cut[[block.start for block in parts]] = True
    sums = in_threads(lambda block: np.add.reduceat(end[block] - start[block], np.flatnonzero(is_cut[block])), parts)
    before = np.cumsum(np.concatenate([[0], *sums]))[np.searchsorted(np.flatnonzero(is_cut), last)]
    covered: Floats = before + np.clip(times - start[last], 0, end[last] - start[last])
    return covered


def fair_share(start: Floats, end: Floats) -> Floats:
    """Return each interval's length, when those open at once share every instant equally. Starts are sorted."""
    rows = overlapping(start, end)
    share = np.subtract(end, start, dtype=float)
    share[rows] = _swept(start[rows], end[rows])
    return share


def overlapping(start: Times, end: Times) -> Ints:
    """List the intervals that overlap any other. Starts are sorted."""
    overlaps, reach = np.zeros(len(start) + 1, bool), start[:1]
    for block in blocks(len(start)):
        reach = np.maximum.accumulate(np.append(reach[-1:], end[block]))
        overlaps[:-1][block] = start[block] < reach[:-1]
    return np.flatnonzero(overlaps[:-1] | overlaps[1:])


def _swept(start: Floats, end: Floats) -> Floats:
    times = np.concatenate([start, end])
    order = np.argsort(times, kind="stable")
    open_now = np.cumsum(np.where(order < len(start), 1, -1))[:-1]
    earned = np.zeros(len(times))
    earned[order[1:]] = np.cumsum(np.diff(times[order]) / np.maximum(open_now, 1))
    return earned[len(start) :] - earned[: len(start)]


def binned_occupancy(
    start: Times, end: Times, column: Ints, since: float, step: float, shape: tuple[int, int]
) -> Floats:
    """Compute how many of each column's intervals are open, on average, in each bin of `step` from `since` on."""
    bins, columns = shape
    changes = np.zeros((bins + 2) * columns)
    for block in blocks(len(start)):
        for sign, edge in ((1, start), (-1, end)):  # a step at each time is shared between its bin and the next
            position = np.clip((edge[block] - since) / step, 0, bins)
            whole = position.astype(np.int64)
            late, at = position - whole, whole * columns + column[block]
            np.add.at(changes, at, sign * (1 - late))
            np.add.at(changes, at + columns, sign * late)
    return np.cumsum(changes.reshape(-1, columns)[:bins], axis=0)
