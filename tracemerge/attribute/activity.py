"""Means of a GPU's other signals, such as its SM activity or its clock, while each region's work ran."""

import numpy as np
from scipy import sparse

from tracemerge.attribute.ledger import Ledger
from tracemerge.model.tables import Floats

WEIGHT = "weight_"  # a column `x` holds a sum over time, and `weight_x` that time, until hosts are combined
_NAMES = {"core_clock": "core_clock_hz"}


def sums(ledger: Ledger, tree: sparse.csr_array) -> dict[str, Floats]:
    found: dict[str, Floats] = {}
    paths = tree.shape[0]
    for part in ledger.charges.parts if paths else ():
        meter, path = part.meter, ledger.path[part.items] + 1
        wanted = [name for name in meter.readings.signal.unique() if name.startswith("activity_") or name in _NAMES]
        start = meter.seconds(ledger.start_ns[part.items])
        for name in wanted:
            times, values = meter.series(name)
            if len(times) < 2:
                continue
            # Each reading stands for the time since the one before.
            area = np.concatenate([[0], np.cumsum(values[1:] * np.diff(times))])
            since, until = (np.clip(edge, times[0], times[-1]) for edge in (start, start + part.measured_s))
            column = _NAMES.get(name, name)
            integral = np.interp(until, times, area) - np.interp(since, times, area)
            for key, amounts in ((column, integral), (WEIGHT + column, until - since)):
                found[key] = found.get(key, 0) + tree @ np.bincount(path, amounts, paths + 1)[1:]
    return found
