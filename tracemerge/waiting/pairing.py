"""Find which calls of two lanes belong together, with no trust in their hosts' clocks.

The calls of one collective end together, however far apart they began. So two lanes of one group end in the same
irregular rhythm, and the offset at which their rhythms fit is that of their clocks. The constants are judgement.
"""

from typing import NamedTuple

import numpy as np

from tracemerge.model.columns.tables import Flags, Floats, Ints

SAME_CLOCK_NS = 2e6  # clocks that are known to agree may still be so far apart
_MOST_DRIFT = 2e-4  # of one clock against another
_TOGETHER_NS, _TOGETHER_SHARE = 1e5, 0.1  # ends coincide within this time plus this share of the shorter call
_LEAST_TOGETHER = 0.35  # of the calls of two lanes that share no named group. A lane may serve several groups
_NEARLY, _MOST_NEARLY = 8, 0.2  # ends that miss by up to so many times more, as a share of those that coincide
_LEAST_ORDERED = 0.8  # of the pairs that the order of calls suggests
_WINDOW, _REACH = 24, 2048  # a search fits so many ends in a row, at so many places to either side
_LEAST_FITTED = 5  # fewer ends may fit by luck
_LIKELY_OFFSET_NS = 5e8


class Lane(NamedTuple):
    """One member's calls on one channel, sorted by their ends."""

    end: Ints
    length: Ints
    order: Ints  # each call's number, which skips those that were not kept
    is_numbered: bool  # partners have the same number


class Pairs(NamedTuple):
    """Positions of calls that belong together, and how far the other lane's clock is ahead."""

    own: Ints
    other: Ints
    offset_ns: int


def pair_lanes(own: Lane, other: Lane, offset_ns: int, *, offset_is_known: bool, same_group: bool) -> Pairs | None:
    """Pair two lanes' calls, if they belong together.

    Args:
        offset_ns: How far the other's clock is thought to be ahead.
        offset_is_known: That comes from their host or from other collectives, and not just from the wall clock.
        same_group: The trace says that they are of one group. Otherwise their ends must coincide closely.
    """
    if same_group and own.is_numbered and other.is_numbered:
        mine, theirs = _by_number(own, other, 0)
        return Pairs(mine, theirs, int(np.median(other.end[theirs] - own.end[mine]))) if len(mine) else None
    if offset_is_known:
        pairs = _pair_at(own, other, offset_ns, closely=True)
        if not same_group or (pairs and len(pairs.own) == len(own.end)):
            return pairs
    found = distinct_offset(own.end, other.end, offset_ns)
    if found is not None and (pairs := _pair_at(own, other, found, closely=not same_group)):
        return pairs

    # The rhythm is too regular or too short to tell, so take the likeliest offset that fits.
    guesses = [(offset_ns, True)]
    if len(own.end) == len(other.end) and not offset_is_known:
        in_order = int(np.median(other.end - own.end))
        if abs(in_order - offset_ns) < max((own.end[-1] - own.end[0]) / 2, _LIKELY_OFFSET_NS):
            guesses.append((in_order, not same_group))
    if same_group:
        guesses.insert(0 if offset_is_known else len(guesses), (offset_ns, False))
    return next(filter(None, (_pair_at(own, other, guess, closely) for guess, closely in guesses)), None)


def distinct_offset(own: Ints, other: Ints, near_ns: int) -> int | None:
    """Find the offset at which two series of times fit clearly better than at any other, if there is one."""
    if len(own) > len(other):
        found = distinct_offset(other, own, -near_ns)
        return None if found is None else -found
    if len(own) < _LEAST_FITTED:
        return None
    margin = np.median(np.diff(other)) / 10
    for probe in dict.fromkeys([len(own) // 2, len(own) // 2 + 1, 0, 1, len(own) - 2, len(own) - 1]):
        window = own[max(min(probe - _WINDOW // 2, len(own) - _WINDOW), 0) :][:_WINDOW]
        centre = int(np.searchsorted(other, own[probe] + near_ns))
        offsets = other[max(centre - _REACH, 0) : centre + _REACH] - own[probe]
        moved = window + offsets[:, None]
        miss = other[nearest(other, moved)] - moved
        inside = (moved - other[0] >= -margin) & (moved - other[-1] <= margin)
        # Changes of the miss ignore drift. One of two is enough, since a lane may alternate between two partners.
        change = np.minimum(np.abs(miss[:, 2:] - miss[:, 1:-1]), np.abs(miss[:, 2:] - miss[:, :-2]))
        counted = inside[:, 2:] & inside[:, :-2]
        counts = np.maximum(counted.sum(axis=1), 1e-9)
        misfit = (np.log(change + 1e3) * counted).sum(axis=1) / counts
        at_worst = np.where(counts >= _LEAST_FITTED - 2, misfit + 3 / np.sqrt(counts), np.inf)
        best = at_worst.argmin()
        rivals = np.flatnonzero((np.abs(offsets - offsets[best]) > SAME_CLOCK_NS) & np.isfinite(at_worst))
        if len(rivals) and at_worst[best] < misfit[rivals[at_worst[rivals].argmin()]]:
            return int(offsets[best])
    return None


def nearest(times: Ints, wanted: Ints) -> Ints:
    """Find the position of the nearest of some sorted times."""
    return np.searchsorted(times[:-1] + np.diff(times) // 2, wanted)


def _by_number(own: Lane, other: Lane, shift: int) -> tuple[Ints, Ints]:
    theirs = np.searchsorted(other.order, own.order + shift).clip(0, len(other.order) - 1)
    mine = np.flatnonzero(other.order[theirs] == own.order + shift)
    return mine, theirs[mine]


def _pair_at(own: Lane, other: Lane, offset_ns: int, closely: bool) -> Pairs | None:
    """Pair calls at about this offset: by their order, or by time where calls were lost or have other partners."""
    theirs = nearest(other.end, own.end + offset_ns)
    miss = other.end[theirs] - own.end - offset_ns
    closest = np.argsort(np.abs(miss), kind="stable")[: len(miss) // 4 + 1]
    shifts, votes = np.unique(other.order[theirs[closest]] - own.order[closest], return_counts=True)
    ordered = _pair_by_order(own, other, shifts[votes.argmax()], offset_ns, closely)
    if ordered and len(ordered.own) == min(len(own.end), len(other.end)):
        return ordered
    timed = _pair_by_time(own, other, theirs, offset_ns, closely)
    return max(filter(None, (ordered, timed)), key=lambda pairs: len(pairs.own), default=None)


def _pair_by_order(own: Lane, other: Lane, shift: int, offset_ns: int, closely: bool) -> Pairs | None:
    mine, theirs = _by_number(own, other, shift)
    miss = other.end[theirs] - own.end[mine] - offset_ns
    drift = _drift(own.end[mine] - own.end[0], miss)
    allowed_ns = SAME_CLOCK_NS + (0 if closely else np.median(np.maximum(own.length[mine], other.length[theirs])))
    if drift.min() > allowed_ns or drift.max() < -allowed_ns:
        return None
    overlap, apart = _agreement(own, other, mine, theirs, miss - drift)
    enough = max(_LEAST_ORDERED * len(mine), min(3, len(own.end), len(other.end)))
    if (apart <= 1 if closely else overlap).sum() < enough:
        return None
    return Pairs(mine[overlap], theirs[overlap], offset_ns + int(np.median(miss)))


def _pair_by_time(own: Lane, other: Lane, theirs: Ints, offset_ns: int, closely: bool) -> Pairs | None:
    """Pair each call with the one that ends nearest to it, which `theirs` gives."""
    moved = own.end + offset_ns
    mine = np.flatnonzero(nearest(moved, other.end[theirs]) == np.arange(len(moved)))  # each is nearest to the other
    theirs = theirs[mine]
    miss = other.end[theirs] - moved[mine]
    if not len(near := miss[np.abs(miss) <= (_TOGETHER_NS if closely else SAME_CLOCK_NS)]):
        return None
    centre = int(np.median(near))
    overlap, apart = _agreement(own, other, mine, theirs, miss - centre)
    chosen = apart <= 1 if closely else overlap
    # Lanes that merely keep the same pace also end together at times, but then they nearly do so as often.
    if closely and np.count_nonzero(~chosen & (apart <= _NEARLY)) > _MOST_NEARLY * chosen.sum():
        return None
    since, until = max(moved[0], other.end[0]), min(moved[-1], other.end[-1])
    shared = max(np.count_nonzero((ends >= since) & (ends <= until)) for ends in (moved, other.end))
    if chosen.sum() < max(_LEAST_TOGETHER * shared, 3):
        return None
    return Pairs(mine[chosen], theirs[chosen], offset_ns + centre)


def _drift(times: Ints, miss: Ints) -> Floats:
    """Fit a line that is no steeper than clocks drift, through the medians of the first and the last third."""
    third = max(len(times) // 3, 1)
    rise, run = (np.median(values[-third:]) - np.median(values[:third]) for values in (miss, times))
    line = times * np.clip(rise / max(run, 1), -_MOST_DRIFT, _MOST_DRIFT)
    return np.asarray(line + np.median(miss - line))


def _agreement(own: Lane, other: Lane, mine: Ints, theirs: Ints, miss: Floats) -> tuple[Flags, Floats]:
    """Flag the pairs that overlap, as any of one collective must, and measure how far apart their ends are.

    Up to 1 they coincide, and more closely than the density of the calls would make them by chance.
    """
    own_ns, other_ns = own.length[mine], other.length[theirs]
    overlap = (miss >= -own_ns - _TOGETHER_NS) & (miss <= other_ns + _TOGETHER_NS)
    gaps = np.concatenate([[np.inf], np.diff(own.end), [np.inf]])
    by_chance = _TOGETHER_SHARE * np.minimum(gaps[mine], gaps[mine + 1])
    together_ns = np.minimum(_TOGETHER_NS + _TOGETHER_SHARE * np.minimum(own_ns, other_ns), by_chance)
    return overlap, np.abs(miss) / np.maximum(together_ns, 1)
