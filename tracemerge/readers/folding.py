"""Check and fold a long recording's readings as they stream by. model/folds.py says what a fold is.

A fold keeps the integral of its series. What a mean would hide stays unfolded: the extremes of each block, the
readings on both sides of a gap, the ends of a frozen stretch, and the start of each series of power, which shows its
rate.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.columns.intervals import expand, union
from tracemerge.model.columns.tables import NONE, READINGS, Flags, Floats, Ints, coded, codes_of, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.folds import STORED, Folds, SeriesName
from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.model.power import is_frozen, is_gap
from tracemerge.readers.readings import ENERGY_SIGNALS, LogSeries, SeriesCheck

_FIRST_READINGS = 1000  # of a series of power or energy
_AROUND_GAP = 3  # readings on each side, so that the usual step stays the commonest
_FROZEN_READINGS = 400  # at the start of a frozen stretch: enough for it to show as one
_MOST_STRAY = 0.01  # of a series' readings in a block: those that may lie in time that has been folded
_LEAST_STEP_NS = 10**8  # of the wall clock, for alignment to treat it as one
_LATEST_NS = 10**9  # how much later than a moment the readings that show it may be


@dataclass(frozen=True)
class Blocks:
    """A recording's readings, in blocks that each fit in memory."""

    source: str
    sensors: Sequence[Sensor]
    count: int
    read: Callable[[int], pd.DataFrame]  # gives one block, as a table of READINGS


class _Checks:
    """The checks of all a recording's series."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._sensors = {sensor.id: sensor for sensor in sensors}
        self.by_series: dict[SeriesName, SeriesCheck] = {}

    def sound(self, series: LogSeries) -> LogSeries:
        """Give what can be true of a series' next block."""
        if series.signal not in ENERGY_SIGNALS or series.sensor not in self._sensors:
            return series.where(np.isfinite(series.values))
        new = SeriesCheck(self._sensors[series.sensor], series.signal)
        keep, values = self.by_series.setdefault((series.sensor, series.signal), new).sound(series.ns, series.values)
        sound = replace(series, ns=series.ns[keep], values=values)
        return sound if series.signal == "energy" else sound.where(values > 0)


def spans_to_keep(capture: Capture) -> tuple[Ints, Ints]:
    """Find where a recording must not be folded: at its runs' ends, and where its wall clock stepped."""
    edges = np.array(capture.about.get("runs", ()), np.int64).ravel()
    pairs = [(pair["realtime"], pair["monotonic"]) for pair in capture.clock.pairs if "monotonic" in pair]
    wall, steady = np.array(pairs, np.int64).reshape(-1, 2).T
    steps = np.flatnonzero(np.abs(np.diff(wall - steady)) > _LEAST_STEP_NS)
    since = np.append(edges, np.minimum(wall[steps], wall[steps + 1] - np.diff(steady)[steps]))
    until = np.append(edges, np.maximum(wall[steps + 1], wall[steps] + np.diff(steady)[steps]))
    return union(since, until + _LATEST_NS)


def fold_readings(blocks: Blocks, size: int, kept: tuple[Ints, Ints]) -> tuple[pd.DataFrame, Folds, list[Caveat]]:
    """Fold about `size` readings into each fold, but none within the disjoint spans `kept`."""
    checks = _Checks(blocks.sensors)
    numbers: dict[SeriesName, int] = {}
    folded_until: dict[SeriesName, int] = {}
    omitted, strays, folds_so_far = Counter[SeriesName](), 0, 0
    rows: list[tuple[Ints, Ints, Floats, Ints]] = []
    folds = [np.zeros(0, STORED)]
    for block in range(blocks.count):
        # What stays of each block lies scattered among freed ones, whose memory the heap would otherwise keep.
        pa.default_memory_pool().release_unused()
        sound = [checks.sound(stored) for stored in _series_in(blocks.read(block))]
        counted_at = _counted_around_faults(sound)
        for series in sound:
            name = series.sensor, series.signal
            if name in folded_until and (late := int(np.searchsorted(series.ns, folded_until[name], "right"))):
                _require_order(blocks.source, series, late)
                series, strays = series.where(np.arange(late, len(series.ns))), strays + late
            if not len(series.ns):
                continue
            is_kept = np.searchsorted(kept[0], series.ns, "right") > np.searchsorted(kept[1], series.ns)
            if series.signal in ENERGY_SIGNALS:
                is_kept[: 0 if name in numbers else _FIRST_READINGS] = True
                is_kept[_around(series.ns, counted_at.get(series.sensor, series.ns[:0]))] = True
            times, values, fold, own = _fold(series, size, is_kept)
            own["block"], own["series"] = block, numbers.setdefault(name, len(numbers))
            fold = np.where(fold == NONE, NONE, fold + folds_so_far)
            rows.append((times, np.full(len(times), numbers[name]), values, fold))
            omitted[name] += len(series.ns) - len(times)
            if len(own):
                folds.append(own)
                folded_until[name], folds_so_far = int(own["end_ns"][-1]), folds_so_far + len(own)
    caveats = [caveat for check in checks.by_series.values() for caveat in check.caveats(blocks.source)]
    if strays:
        message = f"{blocks.source}: dropped {text.count(strays, 'reading')} whose times are out of order."
        caveats.append(Caveat("absurd_times", f"{message} Check the clock of the host."))
    where = np.concatenate(folds)
    read = partial(_read_again, blocks)
    return _as_table(rows, list(numbers)), Folds(blocks.source, read, list(numbers), omitted, where), caveats


def _series_in(rows: pd.DataFrame) -> Iterator[LogSeries]:
    """Split a block into its series, each in order of time."""
    sensors, signals = rows.sensor.cat.categories, rows.signal.cat.categories
    key = codes_of(rows.sensor).astype(np.int32) * len(signals) + codes_of(rows.signal)
    key[(codes_of(rows.sensor) == NONE) | (codes_of(rows.signal) == NONE)] = NONE
    order = np.argsort(key.astype(np.min_scalar_type(-len(sensors) * len(signals) - 1)), kind="stable")
    times, values = rows.time_ns.to_numpy(), rows.value.to_numpy()
    for own in np.split(order, np.cumsum(np.bincount(key + 1)))[1:]:
        if len(own):
            sensor, signal = divmod(int(key[own[0]]), len(signals))
            yield _in_order(LogSeries(sensors[sensor], signals[signal], times[own], values[own]))


def _in_order(series: LogSeries) -> LogSeries:
    return series.where(np.argsort(series.ns, kind="stable")) if np.any(np.diff(series.ns) < 0) else series


def _require_order(source: str, series: LogSeries, late: int) -> None:
    if late > _MOST_STRAY * len(series.ns) + 1:
        raise TracemergeError(
            f"{source} is too long to hold in memory, and its readings of {series.sensor} are not in order of time. "
            "Sort its rows by time."
        )


def _read_again(blocks: Blocks, block: int, name: SeriesName) -> tuple[Ints, Floats]:
    rows = blocks.read(block)
    own = np.flatnonzero((rows.sensor.array == name[0]) & (rows.signal.array == name[1]))
    stored = _in_order(LogSeries(*name, rows.time_ns.to_numpy()[own], rows.value.to_numpy()[own]))
    series = _Checks(blocks.sensors).sound(stored)
    return series.ns, series.values


def _fold(series: LogSeries, size: int, is_kept: Flags) -> tuple[Ints, Floats, Ints, Any]:
    """Fold one series, but for the readings that are kept. Return its rows' times, values and folds, and the folds."""
    is_kept[[0, -1]] = True
    if series.signal == "energy":  # a counter says something only where it moves
        moved = np.diff(series.values, prepend=np.nan) != 0
        series, is_kept = series.where(moved | is_kept), is_kept[moved | is_kept]
    times, values = series.ns, series.values
    alone = is_kept | _notable(series)
    opens = (np.arange(len(times)) % size == 0) | alone | np.roll(alone, 1)
    starts, group = np.flatnonzero(opens), np.cumsum(opens) - 1
    counts = np.diff(starts, append=len(times))
    is_fold = (counts > 2) & (times[starts + counts - 1] > times[starts])
    closes = np.roll(opens, -1)
    stays = opens | closes | ~is_fold[group]
    if series.signal == "throttle_reasons":  # bits have no mean, so each value keeps its time, in one piece
        order = np.lexsort((np.where(is_fold[group] & ~closes, values, np.inf), group))
        held_ns = np.diff(times, append=times[-1])[order]
        times, values = times[0] + np.cumsum(held_ns) - held_ns, values[order]
        stays |= np.diff(values, prepend=np.nan) != 0
    elif series.signal != "energy" and is_fold.any():  # each reading stands for the time that is nearest to it
        weights, level = np.gradient((times - times[0]) / 1e9), values[starts]
        above = np.add.reduceat((values - level[group]) * weights, starts)  # so that one value stays exactly that
        means = level + above / np.maximum(np.add.reduceat(weights, starts), 1e-30)
        values = np.where(is_fold[group], means[group], values)
    folds = np.zeros(np.count_nonzero(is_fold), STORED)
    folds["start_ns"], folds["end_ns"] = series.ns[starts[is_fold]], series.ns[(starts + counts - 1)[is_fold]]
    folds["count"] = counts[is_fold]
    return times[stays], values[stays], np.where(is_fold, np.cumsum(is_fold) - 1, NONE)[group[stays]], folds


def _faults(series: LogSeries) -> tuple[Ints, Ints]:
    """Find the readings after which a gap or a frozen stretch begins or ends, and those at which one freezes."""
    seconds = (series.ns - series.ns[:1]) / 1e9
    is_power = series.signal in POWER_SIGNALS
    frozen = is_frozen(seconds, series.values, is_counter=False) if is_power else np.zeros(0, bool)
    turns = np.flatnonzero(np.diff(frozen, append=False))
    return np.append(np.flatnonzero(is_gap(np.diff(seconds))), turns), turns[::2]


def _counted_around_faults(block: Sequence[LogSeries]) -> dict[str, Ints]:
    """Find when each sensor's counter was read just before and after its power failed. It tells what that missed."""
    counters = {series.sensor: series.ns for series in block if series.signal == "energy" and len(series.ns)}
    found = {sensor: times[:0] for sensor, times in counters.items()}
    for series in block:
        if series.signal in POWER_SIGNALS and series.sensor in counters:
            before, times = _faults(series)[0], counters[series.sensor]
            ends_ns = series.ns[np.minimum(np.append(before, before + 1), len(series.ns) - 1)]
            found[series.sensor] = np.append(found[series.sensor], times[_around(times, ends_ns)])
    return found


def _around(times: Ints, moments: Ints) -> Ints:
    """List the readings on both sides of each moment."""
    after = np.searchsorted(times, moments)
    return np.append(after - 1, after).clip(0, len(times) - 1)


def _notable(series: LogSeries) -> Flags:
    """Flag the extremes, or a counter's steepest rise, and the readings around gaps and the ends of frozen time."""
    found, (steps, freezes) = np.zeros(len(series.ns), bool), _faults(series)
    if series.signal == "energy":
        rises = np.diff(series.values) / np.maximum(np.diff(series.ns), 1)
        steps = np.append(steps, np.flatnonzero(rises == rises.max(initial=0))[:1])
    else:
        found[[series.values.argmin(), series.values.argmax()]] = True
    for first, count in ((steps + 1 - _AROUND_GAP, 2 * _AROUND_GAP), (freezes, _FROZEN_READINGS)):
        found[expand(first, np.full(len(first), count))[1].clip(0, len(found) - 1)] = True
    return found


def _as_table(rows: Sequence[tuple[Ints, Ints, Floats, Ints]], names: Sequence[SeriesName]) -> pd.DataFrame:
    if not rows:
        return table(READINGS)
    times, series, values, fold = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(times, kind="stable")
    return table(
        READINGS,
        time_ns=times[order],
        sensor=coded(series[order], [sensor for sensor, _ in names]),
        signal=coded(series[order], [signal for _, signal in names]),
        value=values[order],
        fold=fold[order],
    )
