"""Turn stored readings into one series of distinct readings, each at the time it was taken."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from tracemerge.model.columns.blocks import blocks
from tracemerge.model.columns.tables import NONE, Flags, Floats
from tracemerge.model.hardware import POWER_SIGNALS
from tracemerge.model.power import PowerSteps, is_frozen, is_gap

FASTEST_S = 2e-3  # faster series are averaged down to this: it loses no energy, and bounds the fit's size
FEW_READINGS = 10  # too few to tell anything from
SOURCES = (*POWER_SIGNALS, "energy", "firmware_time")  # the stored signals that a Signal is made from
_SLOWEST_REFRESH_S = 0.15  # values that change more rarely than this are steady, not stale
_FAST_COUNTER_S = 0.05
_TIMED_READINGS = 100  # the fewest between folds that are retimed, or show a period
_NEARBY_READINGS = 201  # among which one was fetched just after the firmware had counted it
_OLDEST_COUNT_S = 0.01  # if a tenth of a counter's readings seem older than this, the firmware's clock is not used


@dataclass(frozen=True)
class Signal:
    name: str
    times: Floats  # seconds from the origin, rising
    watts: Floats
    opens: Floats | None = None  # for a counter's slope: when each reading's interval began
    stale_s: float = 0  # a reading may be up to this much older than its time, if the sensor refreshes no faster
    folded: Flags | None = None  # by reading, in a long recording: it stands for many, as model.folds says

    @property
    def steps_s(self) -> Floats:
        return np.diff(self.times) if self.opens is None else np.asarray(self.times - self.opens)

    @cached_property
    def period_s(self) -> float:
        if self.folded is not None and (runs := _unfolded_runs(self.folded)):
            return replace(self.part(max(runs, key=lambda run: run.stop - run.start)), folded=None).period_s
        return float(np.median(self.steps_s))

    def part(self, rows: slice | Flags) -> "Signal":
        opens = None if self.opens is None else self.opens[rows]
        folded = None if self.folded is None else _if_any(self.folded[rows])
        return replace(self, times=self.times[rows], watts=self.watts[rows], opens=opens, folded=folded)

    def overlaps(self, start: Floats, end: Floats) -> bool:
        return bool(np.any((end > self.times[0] - self.period_s) & (start < self.times[-1])))

    def silences(self) -> Flags:
        """Flag the steps between readings that are far longer than usual. No fold holds or touches one."""
        found = np.ones(len(self.times[1:]), bool) if self.folded is None else ~self.folded[1:] & ~self.folded[:-1]
        found[found.copy()] = is_gap(np.diff(self.times)[found])
        return np.asarray(found)

    def gaps(self) -> tuple[Floats, Floats]:
        """Find the stretches with no reading. A counter has none, since it counts on between readings."""
        missing = np.flatnonzero(self.silences() & (self.opens is None))
        return self.times[missing], self.times[missing + 1]

    def frozen(self) -> Flags:
        """Flag the readings that `is_frozen` does. A frozen stretch begins and ends unfolded, which shows it."""
        if self.folded is None:
            return is_frozen(self.times, self.watts, is_counter=False)
        is_new, single = np.diff(self.watts, prepend=np.nan) != 0, ~self.folded
        stretch = np.cumsum(is_new)
        return np.asarray(np.isin(stretch, stretch[single][self.part(single).frozen()]) & ~is_new)


def liveliest(motion: Floats, count: int) -> slice:
    """Find the `count` consecutive rows whose `motion` sums to the most."""
    total = np.append(0, np.cumsum(motion))
    first = int(np.argmax(total[count:] - total[:-count]))
    return slice(first, first + count)


class _Stored(NamedTuple):
    """One signal's readings, in order of time."""

    times: Floats
    values: Floats
    folded: Flags

    def part(self, rows: slice | Flags) -> "_Stored":
        return _Stored(self.times[rows], self.values[rows], self.folded[rows])


def sharpest(readings: pd.DataFrame, origin_ns: int) -> Signal | None:
    """Choose the sharpest of one sensor's signals, or None if none has two sound readings."""
    sound = readings[readings.signal.isin(SOURCES) & np.isfinite(readings.value) & (readings.value >= 0)]
    found = {}
    for name, rows in sound.groupby("signal", observed=True):
        stamps, first = np.unique(rows.time_ns.to_numpy(), return_index=True)
        stored = _Stored((stamps - origin_ns) / 1e9, rows.value.to_numpy()[first], rows.fold.to_numpy()[first] != NONE)
        if len(stamps) >= 2 and stored.values.any():
            found[str(name)] = stored
    if (firmware := found.pop("firmware_time", None)) and "energy" in found:
        stamped, firmware_s, _ = firmware.part(~firmware.folded)
        retime = partial(_at_firmware_times, stamped=stamped, firmware_s=firmware_s)
        found["energy"] = _retime(found["energy"], retime) or found["energy"]
    if not found:
        return None
    longest = max(np.ptp(stored.times) for stored in found.values())
    order = [name for name in (*POWER_SIGNALS, "energy") if name in found]
    # A signal that stopped early must not hide one that lasted.
    order.sort(key=lambda name: np.ptp(found[name].times) < 0.8 * longest - 2 * np.median(np.diff(found[name].times)))
    counter = _slope(found["energy"]) if "energy" in found else None
    name = order[0]
    if name == "energy":
        return counter
    power = _power(name, found[name])
    if counter and name != "power_sample" and counter.period_s <= max(1.5 * power.period_s, _FAST_COUNTER_S):
        mean_w = np.average(power.watts, weights=None if power.folded is None else np.gradient(power.times))
        agrees = abs(np.average(counter.watts, weights=counter.steps_s) / mean_w - 1) < 0.25
        if agrees and np.ptp(counter.times) >= 0.8 * longest - 2 * counter.period_s:
            return counter
    return power


def sources_of(signal: Signal) -> list[str]:
    """List the stored signals from which `sharpest` makes this one, and no other."""
    return ["energy", "firmware_time"] if signal.name == "energy" else [signal.name]


def _power(name: str, stored: _Stored) -> Signal:
    def as_signal(readings: _Stored) -> Signal:
        return Signal(name, readings.times, readings.values, folded=_if_any(readings.folded))

    if name == "power_sample":
        return as_signal(_retime(stored, lambda times, watts: (_snap_to_grid(times), watts)) or stored)
    if refreshed := _retime(stored, _at_refreshes):
        return as_signal(refreshed)
    signal = as_signal(stored)
    if signal.period_s < FASTEST_S and not len(signal.gaps()[0]):
        joules = PowerSteps.from_power(stored.times, stored.values).cumulative_j()
        return replace(_slope(stored._replace(values=joules)) or signal, name=name)
    return replace(signal, stale_s=min(signal.period_s, _SLOWEST_REFRESH_S))


def _slope(counter: _Stored) -> Signal | None:
    """Turn a counter's readings into the mean power between them."""
    edges, watts = PowerSteps.from_counter(counter.times, counter.values, FASTEST_S)
    if not len(watts):
        return None
    folded = np.isin(edges, counter.times[counter.folded])
    return Signal("energy", edges[1:], watts, edges[:-1], folded=_if_any(folded[1:] | folded[:-1]))


def _if_any(folded: Flags) -> Flags | None:
    return folded if folded.any() else None


def _unfolded_runs(folded: Flags) -> list[slice]:
    """List the runs of single readings that are long enough to show their timing."""
    first, stop = np.flatnonzero(np.diff(folded, prepend=True, append=True)).reshape(-1, 2).T
    long = stop - first >= _TIMED_READINGS
    return [slice(*run) for run in zip(first[long], stop[long], strict=True)]


def _retime(stored: _Stored, retime: Callable[[Floats, Floats], tuple[Floats, Floats] | None]) -> _Stored | None:
    """Retime each run of single readings, and leave the folds between them. None if no run could be retimed."""
    pieces, done = [], 0
    for run in _unfolded_runs(stored.folded) if stored.folded.any() else [slice(0, len(stored.times))]:
        if retimed := retime(stored.times[run], stored.values[run]):
            pieces += [stored.part(slice(done, run.start)), _Stored(*retimed, np.zeros(len(retimed[0]), bool))]
            done = run.stop
    if not pieces:
        return None
    joined = _Stored(*map(np.concatenate, zip(*pieces, stored.part(slice(done, None)), strict=True)))
    return joined.part(np.diff(np.maximum.accumulate(joined.times), prepend=-np.inf) > 0)


def _at_firmware_times(times: Floats, joules: Floats, stamped: Floats, firmware_s: Floats) -> tuple[Floats, Floats]:
    """Move a counter's readings from when they were fetched to when they were counted, by the firmware's clock.

    No reading is fetched before it is counted, so the youngest readings nearby give the offset between the clocks.
    """
    common, own, theirs = np.intersect1d(times, stamped, assume_unique=True, return_indices=True)
    if len(common) < max(FEW_READINGS, 0.9 * len(times)) or firmware_s[-1] <= firmware_s[0]:
        return times, joules
    elapsed = firmware_s[theirs] - firmware_s[0]
    offset = pd.Series(common - elapsed * np.polyfit(elapsed, common, 1)[0])
    youngest = offset.rolling(_NEARBY_READINGS, center=True, min_periods=1).min()
    age_s = (offset - youngest.rolling(_NEARBY_READINGS, center=True, min_periods=1).mean()).to_numpy()
    if np.quantile(np.abs(age_s), 0.9) > _OLDEST_COUNT_S or np.any(np.diff(elapsed) < 0):
        return times, joules
    return common - age_s, joules[own]


def _snap_to_grid(times: Floats) -> Floats:
    """Snap buffered readings to the grid that they were taken on, since some are stamped late."""
    if len(times) < 12:
        return times
    period = np.median(times[5:] - times[:-5]) / 5
    grid = np.arange(len(times)) * period
    near = sliding_window_view(np.pad(times - grid, 5, "edge"), 11)
    snapped = grid + np.concatenate([np.sort(near[block])[:, 5] for block in blocks(len(times))])
    snapped += np.clip(times - snapped, -period / 4, period / 4).mean()  # delays are measured from the mean stamp
    regular = np.median(np.abs(snapped - times)) < period / 10 and np.all(np.diff(snapped) > 0)
    return snapped if regular else times


def _at_refreshes(polls: Floats, watts: Floats) -> tuple[Floats, Floats] | None:
    """Keep one reading per refresh, on the sensor's own grid, if a value was polled faster than it refreshes."""
    polled, changed = Signal("", polls, watts), np.flatnonzero(np.diff(watts)) + 1
    if not 8 <= len(changed) <= 0.75 * len(polled.times):
        return None
    seen = (polled.times[changed] + polled.times[changed - 1]) / 2
    steps, poll = np.diff(seen), polled.period_s
    usual = np.quantile(steps, 0.25, method="lower")
    period = steps[np.abs(steps - usual) <= max(1.2 * poll, usual / 4)].mean()
    if not 1.3 * poll < period < _SLOWEST_REFRESH_S:
        return None
    ticks = np.concatenate([[0], np.cumsum(np.maximum(np.round(steps / period), 1))])
    period = np.polyfit(ticks, seen, 1)[0]
    phase = pd.Series(seen - ticks * period).rolling(31, center=True, min_periods=1)
    offset = ((phase.quantile(0.2) + phase.quantile(0.8)) / 2).to_numpy()
    if np.quantile(np.abs(seen - ticks * period - offset), 0.75) > max(0.6 * poll, period / 10):
        return None
    # Refreshes that left the value as it was are readings too.
    before, after = (seen[0] - polled.times[0]) // period + 1, (polled.times[-1] - seen[-1]) // period
    every = np.arange(-before, ticks[-1] + after + 1)
    times = every * period + np.interp(every, ticks, offset)
    held = np.concatenate([polled.watts[:1], polled.watts[changed]])[np.searchsorted(ticks, every, "right")]
    keep = np.diff(np.maximum.accumulate(times), prepend=-np.inf) > 0
    gap_start, gap_end = polled.gaps()
    keep &= np.searchsorted(gap_start, times) == np.searchsorted(gap_end, times)
    return times[keep], held[keep]
