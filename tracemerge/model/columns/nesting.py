"""Which interval holds which, for many threads at once and with no loop over intervals."""

import numpy as np

from tracemerge.model import limits
from tracemerge.model.columns.tables import NONE, Ints, take


class Nesting:
    """Half-open intervals on lanes. Of two that start together, the longer is the parent.

    Lanes are laid end to end on an axis of ranks, so that one sorted search serves them all.
    """

    def __init__(self, lane: Ints, start: Ints, end: Ints) -> None:
        self._order = np.lexsort((-end, start, lane))
        self._lane, self._end = lane[self._order], end[self._order]
        self._starts = np.sort(start)
        self._keys = self._key(self._lane, start[self._order])
        previous = np.where(np.diff(self._lane, prepend=NONE) == 0, np.arange(len(lane)) - 1, NONE)
        self._parent = previous
        self._climb(previous, np.maximum(self._end, start[self._order] + 1))

    def _key(self, lane: Ints, times: Ints) -> Ints:
        return lane.astype(np.int64) * (len(self._starts) + 1) + np.searchsorted(self._starts, times, "right")

    def _climb(self, at: Ints, until: Ints) -> None:
        """Move each position outwards, in place, to the first interval that lasts `until`."""
        moving = np.flatnonzero(at != NONE)
        while len(moving):
            moving = moving[self._end[at[moving]] < until[moving]]
            at[moving] = self._parent[at[moving]]
            moving = moving[at[moving] != NONE]

    def parents(self) -> Ints:
        """Give each interval the innermost one that holds it, or NONE."""
        parents = np.empty_like(self._parent)
        parents[self._order] = take(self._order, self._parent)
        return parents

    def open_at(self, lane: Ints, times: Ints, until: Ints | None = None) -> Ints:
        """Return the interval opened last among those open at each time, and still at `until` if that is given."""
        at = np.searchsorted(self._keys, self._key(lane, times), "right") - 1
        at[take(self._lane, at) != lane] = NONE
        self._climb(at, times + 1 if until is None else np.maximum(until, times + 1))
        return take(self._order, at)

    def crossing(self) -> Ints:
        """Find the intervals that open inside a sibling and outlast it."""
        by_parent = np.lexsort((self._parent, self._lane))
        earlier, later = by_parent[:-1], by_parent[1:]
        siblings = (self._parent[earlier] == self._parent[later]) & (self._lane[earlier] == self._lane[later])
        inside = self._key(self._lane[earlier], self._end[earlier] - 1) >= self._keys[later]
        return take(self._order, later[siblings & inside])


def ancestors(parent: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Pair each of the rows with each of its ancestors."""
    below, above = [rows[:0]], [rows[:0]]
    at = rows
    for _ in range(limits.DEPTH + 1):  # a damaged file may name parents in a circle
        kept = parent[at] != NONE
        rows, at = rows[kept], parent[at][kept]
        if not len(at):
            break
        below.append(rows)
        above.append(at)
    return np.concatenate(below), np.concatenate(above)
