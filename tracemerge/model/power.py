"""Check and integrate readings of power or of an energy counter. The recorder uses this too, with only NumPy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MOST_W = {"gpu": 3e3, "cpu": 5e3, "memory": 5e3, "node": 5e4}  # a GPU's is for each one that the sensor covers
_STILL_READINGS = 20  # the fewest equal readings that count as frozen
_ALWAYS_STILL_S, _STILL_S = 5, 2  # and their least duration, if the sensor never moves and if it does
_FINE_W = 0.1  # a sensor with smaller steps than this never holds still, even at idle


class PowerSteps(NamedTuple):
    """The mean power between consecutive times, which are in seconds."""

    edges: Floats
    watts: Floats

    @classmethod
    def from_power(cls, times: Floats, watts: Floats) -> "PowerSteps":
        """Join readings of power by straight lines."""
        return cls(times, (watts[1:] + watts[:-1]) / 2)

    @classmethod
    def from_counter(cls, times: Floats, joules: Floats, least_s: float = 0) -> "PowerSteps":
        """Take a counter's slope between the readings at which it rose, keeping at most one in every `least_s`."""
        kept = np.diff(np.maximum.accumulate(joules), prepend=-np.inf) > 0
        kept[kept] = np.diff(times[kept] // least_s if least_s else times[kept], prepend=-np.inf) > 0
        return cls(times[kept], np.diff(joules[kept]) / np.diff(times[kept]))

    def cumulative_j(self) -> Floats:
        """Sum the energy up to each edge."""
        return np.append(0, np.cumsum(self.watts * np.diff(self.edges)))


def is_gap(steps_s: Floats) -> NDArray[np.bool_]:
    """Flag the steps between readings of power that are too long to say what was drawn in them."""
    return np.asarray(steps_s > max(5 * float(np.median(steps_s)), 0.25) if len(steps_s) else [], bool)


def is_frozen(times: Floats, values: Floats, is_counter: bool) -> NDArray[np.bool_]:
    """Flag the readings that repeat one value throughout, or for far longer than their series otherwise does."""
    if len(times) < _STILL_READINGS or not values.any():
        return np.zeros(len(times), bool)
    is_new = np.diff(values, prepend=np.nan) != 0
    first = np.flatnonzero(is_new)  # of each stretch of equal values
    held = np.diff(first, append=len(times))
    held_s = times[first + held - 1] - times[first]
    still = (held >= _STILL_READINGS) & (held_s >= (_ALWAYS_STILL_S if len(first) == 1 else _STILL_S))
    if len(first) > 1 and still.any():
        still &= (held >= _STILL_READINGS * np.median(held)) & (len(first) >= 5)
        # In whole watts, an idle device may well hold still.
        if not is_counter and np.diff(np.unique(values)).min() > _FINE_W:
            still &= (values[first] > 1.2 * values.min()) | (values[first] == 0)
    return np.asarray(np.repeat(still, held) & ~is_new)
