"""Keep a long recording's readings in bounded memory: folded, until something needs them one by one.

A *fold* is a few rows of a READINGS table that stand for many consecutive readings of one series. Its first and last
row have the times of the first and last reading, and values that give the same integral. So code that weighs readings
by time need not know of folds, and clocks are corrected on them as on any rows. `unfold` reads the readings again.
readers/folding.py makes folds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracemerge.model.columns.intervals import expand, union
from tracemerge.model.columns.tables import NONE, Floats, Ints, concat
from tracemerge.model.errors import TracemergeError

MOST_READINGS = 2_000_000  # of one host that are held one by one. Eight GPUs give that many in 55 minutes
_CLOCK_RATE = 0.01  # no correction of a clock changes a fold's length by more

SeriesName = tuple[str, str]  # sensor and signal, as the file names them
# Where a fold's readings are in the file. `series` is a position among the `names`.
STORED = np.dtype([(name, np.int64) for name in ("block", "series", "start_ns", "end_ns", "count")])


@dataclass(frozen=True)
class Folds:
    """Where the readings of one recording's folds are."""

    source: str
    read: Callable[[int, SeriesName], tuple[Ints, Floats]]  # gives a series' sound readings in a block of the file
    names: Sequence[SeriesName]
    omitted: Mapping[SeriesName, int]  # how many more readings a series has than rows
    stored: NDArray[np.void]  # of STORED, by fold
    first: int = 0  # the number that rows give the first fold


def count_within(readings: pd.DataFrame, folds: Sequence[Folds], start_ns: Ints, end_ns: Ints) -> int:
    """Count the readings that `unfold` would read for these spans."""
    return sum(int(found["count"].sum()) for _, found in _touching(readings, folds, start_ns, end_ns))


def unfold(readings: pd.DataFrame, folds: Sequence[Folds], start_ns: Ints, end_ns: Ints) -> pd.DataFrame:
    """Replace the folds that touch these spans by their readings. Rows are then in no particular order."""
    parts, replaced = [], []
    for own, found in _touching(readings, folds, start_ns, end_ns):
        parts += [_readings_of(own, alike, readings) for _, alike in found.groupby(["block", "series"])]
        replaced.append(found.index.to_numpy())
    return concat([readings[~readings.fold.isin(np.concatenate(replaced))], *parts]) if parts else readings


def _touching(
    readings: pd.DataFrame, folds: Sequence[Folds], start_ns: Ints, end_ns: Ints
) -> Iterator[tuple[Folds, pd.DataFrame]]:
    """List each recording's folds that touch the spans, by number.

    Beside STORED, each has the times of its rows, `since_ns` and `until_ns`, and the position of the first, `row`.
    """
    if not folds or not len(start_ns):
        return
    rows = readings[["time_ns", "fold"]].reset_index(drop=True)
    times = rows[rows.fold != NONE].groupby("fold").time_ns
    found = pd.DataFrame({"since_ns": times.min(), "until_ns": times.max(), "row": times.idxmin()})
    start_ns, end_ns = union(start_ns, end_ns)
    found = found[np.searchsorted(start_ns, found.until_ns, "right") > np.searchsorted(end_ns, found.since_ns)]
    for own in folds:
        mine = found[(found.index >= own.first) & (found.index < own.first + len(own.stored))]
        mine = mine.join(pd.DataFrame(own.stored[mine.index - own.first], mine.index))
        stored_ns = mine.end_ns - mine.start_ns
        # A fold loses rows where another file takes over, and then stays as it is.
        yield own, mine[(mine.until_ns - mine.since_ns - stored_ns).abs() <= _CLOCK_RATE * stored_ns]


def _readings_of(folds: Folds, found: pd.DataFrame, readings: pd.DataFrame) -> pd.DataFrame:
    """Read some folds of one series in one block, and change the readings as the folds' rows have been changed."""
    start_ns, end_ns, since_ns, until_ns = found[["start_ns", "end_ns", "since_ns", "until_ns"]].to_numpy().T
    name, first_row = folds.names[found.series.iloc[0]], found.row.to_numpy()
    times, values = folds.read(int(found.block.iloc[0]), name)
    first, stop = np.searchsorted(times, [start_ns, end_ns + 1])
    counts = stop - first
    if not counts.all():
        raise TracemergeError(f"{folds.source} changed while it was being merged. Merge it again.")
    fold, rows = expand(first, counts)
    # A counter that was mended, or joined to another, has a new zero.
    added = readings.value.to_numpy()[first_row] - values[first] if name[1] == "energy" else np.zeros(len(first))
    elapsed_ns = (times[rows] - start_ns[fold]) * ((until_ns - since_ns) / (end_ns - start_ns))[fold]
    return readings.iloc[first_row[fold]].assign(
        time_ns=since_ns[fold] + elapsed_ns.round().astype(np.int64),
        value=values[rows] + added[fold],
        fold=np.int32(NONE),
    )
