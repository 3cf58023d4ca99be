"""Sort what ran under one sensor into classes of one unknown power each, and classes into the fit's columns."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from tracemerge.attribute.fit import parameters
from tracemerge.model.columns.blocks import map_blocks, sum_blocks
from tracemerge.model.columns.intervals import fair_share, overlapping, union
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, group_ids


@dataclass(frozen=True)
class Load:
    """What ran under one sensor: intervals in seconds, sorted by start. With a device trace, each is one call."""

    start: Floats
    end: Floats
    _: KW_ONLY
    device: Ints  # 0 to `devices` - 1
    devices: int
    class_id: Ints  # by interval
    name: Ints  # by class: classes of one name are expected to draw about the same
    region: Ints  # by class
    windows: tuple[Floats, Floats]  # when the trace was on
    is_work: bool = True  # work adds to the idle power; spans only say where a program was, and may draw less than gaps
    are_calls: bool = True  # its intervals are single calls, whose power may have a shape and an after-effect
    is_checked: bool = True  # against all else that is known of the sensor. Requests have a check of their own

    @cached_property
    def busy(self) -> tuple[Floats, Floats]:
        """When anything ran, as disjoint intervals."""
        return union(self.start, self.end)

    @cached_property
    def idle_share(self) -> Floats:
        """By interval: its share of the sensor's idle power. Devices split that equally, and then concurrent work."""

        def alone(start: Floats, end: Floats) -> Floats:
            share: Floats = np.divide(np.minimum((end - start) / 1e-12, 1), self.devices, dtype=np.float32)
            return share

        shares = map_blocks(alone, self.start, self.end)
        for device in range(self.devices):
            own = np.flatnonzero(self.device == device) if self.devices > 1 else None
            rows = (
                overlapping(self.start, self.end) if own is None else own[overlapping(self.start[own], self.end[own])]
            )
            start, end = self.start[rows], self.end[rows]
            shares[rows] = fair_share(start, end) / np.maximum(end - start, 1e-12) / self.devices
        return shares

    @cached_property
    def class_time(self) -> Floats:
        """By class: the length of its intervals."""
        classes = len(self.name)
        return sum_blocks(
            lambda own, start, end: np.bincount(own, end - start, classes), self.class_id, self.start, self.end
        )


def own_classes(duration: Floats, resolution_s: float, atypical: Flags | bool = False) -> Ints:
    """Number the calls that are long enough to be a class by themselves. The others get NONE."""
    key = np.full(len(duration), NONE, np.int32)
    long = np.flatnonzero(duration >= resolution_s)
    # If there are many, those that the sensor only just resolves are better measured together, unless `atypical`.
    if len(long) > parameters.FEW_CALLS:
        long = np.flatnonzero(duration >= resolution_s * np.where(atypical, 1, parameters.LONG_CALL))
    longest = long[np.argsort(-duration[long], kind="stable")[: parameters.MOST_OWN_CLASSES]]
    key[longest] = np.arange(len(longest))
    return key


@dataclass(frozen=True)
class Columns:
    """The unknown powers of the fit: one for each class, or for each pool of classes."""

    of_class: Ints  # by class: its column
    name: Ints  # by column; a pool of several names has a name of its own

    @property
    def count(self) -> int:
        return len(self.name)


def pool_classes(load: Load, budgets: tuple[int, int, int]) -> Columns:
    """Give columns to the classes with the most time. Pool the rest by name, then by region, then into one.

    `budgets` is the most columns for each of the first three levels.
    """
    time = load.class_time
    level, key = np.full(len(time), len(budgets)), np.zeros(len(time), np.int64)
    for number, ids in enumerate((np.arange(len(time)), load.name, load.region + 1)):
        left = level == len(budgets)
        totals = np.bincount(ids[left], time[left], ids.max() + 1)
        chosen = left & np.isin(ids, np.argsort(-totals, kind="stable")[: budgets[number]])
        level[chosen], key[chosen] = number, ids[chosen]
    of_class, first = group_ids(level, key)
    mixes_names = level[first] >= 2
    name = np.where(mixes_names, -1 - np.arange(len(first)), load.name[first])
    return Columns(of_class, group_ids(name)[0])
