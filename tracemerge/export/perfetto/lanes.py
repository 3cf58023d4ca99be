"""Put slices that cross on different lanes of their track, since Perfetto always ends the slice begun last."""

import numpy as np

from tracemerge.model.columns.tables import Flags, Ints

_DEEPEST = 250  # the parser drops slices that are nested too deep


def arrange(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Return the order in which a track's slices begin, and each one's lane in that order. Lane 0 has all that nest."""
    lane = np.zeros(len(start), np.int64)
    if np.all(start[1:] >= np.maximum(end[:-1], start[:-1] + 1)):
        return np.arange(len(start)), lane
    order = np.lexsort((-end, start))
    start, end = start[order], end[order]
    end = np.maximum(end, start + 1)  # an instant takes a place too
    crossing = _crossing(start, end)
    nested = ~crossing
    depth = np.arange(nested.sum()) - np.searchsorted(np.sort(end[nested]), start[nested], "right")
    lane[nested] = depth // _DEEPEST
    if crossing.any():
        lane[crossing] = lane.max() + 1 + side_by_side(start[crossing], end[crossing])
    return order, lane


def _crossing(start: Ints, end: Ints) -> Flags:
    """Flag slices inside which an earlier one ends, by a range minimum of the starts over the ends that each holds."""
    by_end = np.argsort(end, kind="stable")
    ends, least = end[by_end], start[by_end]
    first, stop = np.searchsorted(ends, start, "right"), np.searchsorted(ends, end, "left")
    crossing, rows, width = np.zeros(len(start), bool), np.flatnonzero(stop > first), 1
    while len(rows):  # `least` is over `width` neighbours, and two such spans cover any shorter than twice that
        short = stop[rows] - first[rows] < 2 * width
        now, rows = rows[short], rows[~short]
        crossing[now] = np.minimum(least[first[now]], least[stop[now] - width]) < start[now]
        least, width = np.minimum(least[:-width], least[width:]), 2 * width
    return crossing


def side_by_side(start: Ints, end: Ints) -> Ints:
    """Assign the fewest lanes without overlap. With n lanes, slice n + i takes over from the i-th to end."""
    by_end, rows = np.argsort(end, kind="stable"), np.arange(len(start))
    lanes = int((rows + 1 - np.searchsorted(end[by_end], start, "right")).max())
    earlier = np.concatenate([rows[:lanes], by_end[: len(rows) - lanes]])
    while earlier.max() >= lanes:
        earlier = earlier[earlier]
    return earlier
