"""Build a capture's table of readings, and find its faults: impossible values, frozen sensors, broken counters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import READINGS, Flags, Floats, Ints, coded, codes_of, group_ids, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, UNSUPPORTED, Sensor
from tracemerge.model.power import MOST_W, is_frozen

ENERGY_SIGNALS = (*POWER_SIGNALS, "energy")  # those from which energy follows
_MOST_GPUS = 16  # for a sensor that does not list them
_LEAST_W = 0.5
_RECOVERS_IN = 3  # readings, for a counter that only stumbled
_JUMP = 100  # times a counter's usual step
_REMEMBERED_CHANGES = 100  # of a series, against which its next block is checked for a frozen value


@dataclass(frozen=True)
class LogSeries:
    """One signal of one sensor, in the order of a log's rows."""

    sensor: str
    signal: str
    ns: Ints
    values: Floats  # in SI units, NaN where missing

    def where(self, rows: Flags | Ints) -> "LogSeries":
        """Select readings."""
        return replace(self, ns=self.ns[rows], values=self.values[rows])


def readings_table(source: str, found: Sequence[LogSeries]) -> pd.DataFrame:
    """Join a log's series into a table of READINGS, each in order of time.

    A missing power or energy stays in as NaN, so that `sound_readings` reports it.
    """
    parts = []
    for series in found:
        unsupported = np.isin(series.values, np.array(UNSUPPORTED, float)) & (series.signal in POWER_SIGNALS)
        series = replace(series, values=np.where(unsupported, np.nan, series.values))
        present = series.where(np.isfinite(series.values))
        if series.signal in ENERGY_SIGNALS and len(present.ns):  # a column with no values is a signal that is lacking
            _require_one_run(source, present)
        else:
            series = present
        parts.append(series.where(np.argsort(series.ns, kind="stable")))
    if not parts:
        return table(READINGS)
    owner = np.repeat(np.arange(len(parts)), [len(series.ns) for series in parts])
    return table(
        READINGS,
        time_ns=np.concatenate([series.ns for series in parts]),
        sensor=coded(owner, [series.sensor for series in parts]),
        signal=coded(owner, [series.signal for series in parts]),
        value=np.concatenate([series.values for series in parts]),
    )


def _require_one_run(source: str, series: LogSeries) -> None:
    """Refuse two runs that each start their clock anew, which sorting would shuffle together."""
    back = np.flatnonzero(np.diff(series.ns) < 0) + 1
    if not 0 < len(back) <= len(series.ns) // 10:
        return
    copied = pd.DataFrame({"ns": series.ns, "value": series.values}).duplicated().sum()
    stretches = np.split(series.ns, back)
    for first, second in pairwise(stretches):
        overlap = min((second < first[-1]).sum() if second[-1] > first[0] else 0, (first > second[0]).sum())
        if overlap >= 5 and copied < overlap / 2:
            raise TracemergeError(
                f"{source}: the times of {series.sensor} go back by {text.seconds((first[-1] - second[0]) / 1e9)} and "
                "then repeat, as when a file holds two runs or the clocks were put back. Split the file there."
            )


def devices_in_turn(ns: Ints, pause: float = 3) -> int:
    """Count the devices that a log lists in turn, from its times alone.

    Each round of them comes as a burst, and the step to the next round is over `pause` times any step within one.
    """
    steps = np.abs(np.diff(ns))  # the newest may come first
    for count in range(2, min(_MOST_GPUS, len(steps) // 2) + 1):
        rounds = steps[: len(steps) // count * count].reshape(-1, count)
        if np.mean(rounds[:, -1] > pause * rounds[:, :-1].max(axis=1)) >= 0.9:
            return count
    return 1


def sound_readings(rows: pd.DataFrame, sensors: Sequence[Sensor], source: str, caveats: list[Caveat]) -> pd.DataFrame:
    """Drop the readings that cannot be true and mend energy counters. What was found is added to `caveats`."""
    times, values = rows.time_ns.to_numpy(), rows.value.to_numpy(copy=True)
    keep, by_id = np.isfinite(values), {sensor.id: sensor for sensor in sensors}
    measured = np.flatnonzero(rows.signal.isin(ENERGY_SIGNALS) & rows.sensor.isin(list(by_id)))
    series, first = group_ids(codes_of(rows.sensor)[measured], codes_of(rows.signal)[measured])
    members = np.split(measured[np.argsort(series, kind="stable")], np.cumsum(np.bincount(series))[:-1])
    for row, own in zip(measured[first], members, strict=False):
        sensor, signal = by_id[rows.sensor.iloc[row]], rows.signal.iloc[row]
        own = own[np.argsort(times[own], kind="stable")]
        check = SeriesCheck(sensor, signal)
        keep[own], sound = check.sound(times[own], values[own])
        values[own[keep[own]]] = sound
        caveats += check.caveats(source)
    rows = rows.assign(value=values)
    return rows if keep.all() else rows[keep].reset_index(drop=True)


class SeriesCheck:
    """Checks one series of power or energy, whole or a block at a time, and sums up its faults."""

    def __init__(self, sensor: Sensor, signal: str) -> None:
        self._sensor, self._signal, self._is_counter = sensor, signal, signal == "energy"
        gpus = (len(sensor.devices) or _MOST_GPUS) if sensor.kind == "gpu" else 1
        self._most_w = MOST_W[sensor.kind] * gpus
        self._may_be_off = sensor.external or sensor.kind not in ("gpu", "node")  # and so draw next to nothing
        self._readings = self._dropped = self._zeros = self._stumbles = self._restarts = 0
        self._frozen_s = self._restarts_s = 0.0
        self._too_high_w = self._too_low_w = 0.0  # the typical power of a block, where that cannot be true
        nothing: tuple[Ints, Floats] = np.zeros(0, np.int64), np.zeros(0)
        self._changes = nothing  # the times and values of the latest ones
        self._last = nothing  # a counter's latest reading, as stored
        self._added_j = 0.0  # to that reading, by mending

    def sound(self, ns: Ints, values: Floats) -> tuple[Flags, Floats]:
        """Take the next readings, in order of time. Return which to keep, and those ones' values."""
        self._readings += len(ns)
        keep = ~self._impossible(ns, values)
        ns, values = ns[keep], values[keep]
        if values.any():
            self._add_frozen(ns, values)
        if self._is_counter and len(ns):
            keep[keep.copy()], values = self._mend_counter(ns, values)
        return keep, values

    def caveats(self, source: str) -> Iterator[Caveat]:
        """Report what was found so far."""
        where = f"{source}: {self._signal} of {self._sensor.id}"
        remedy = "Check the unit; for a meter's CSV, give --power-unit or --sensor."
        if self._too_high_w:
            found = f"{where} is typically {self._too_high_w:,.0f} W, more than such hardware draws, and was dropped."
            yield Caveat("implausible_power", f"{found} {remedy}", "too high")
        if self._too_low_w:
            found = f"{where} is typically {self._too_low_w:.2g} W, less than such hardware draws"
            found += "." if self._may_be_off else ", and was dropped."
            yield Caveat("implausible_power", f"{found} {remedy}")
        # A signal that is zero throughout is one that the chip lacks.
        if dropped := self._dropped + (self._zeros if self._zeros + self._dropped < self._readings else 0):
            why = f"missing, negative, zero or over {self._most_w:,.0f} W"
            found = f"dropped {dropped:,} of {text.count(self._readings, 'reading')}"
            found += f" for being {'missing or negative' if self._is_counter else why}"
            yield Caveat("bad_readings", f"{where}: {found}. Check the sensor if they are many.", "out of range")
        where = f"{source}: {self._sensor.id}"
        if self._frozen_s:
            message = (
                f"{where} ({self._signal}, for {text.seconds(self._frozen_s)}) did not change. Unless the device was "
                "idle, that time's energy is not measured. Check the sensor with `tracemerge sensors`."
            )
            yield Caveat("frozen_sensor", message, "one series")
        if self._stumbles:
            message = (
                f"{where} ({text.count(self._stumbles, 'reading')}) stepped back and recovered, and those readings of "
                "the energy counter were left out. Compare the counter with the power."
            )
            yield Caveat("counter_step", message, "one series")
        if self._restarts:
            message = (
                f"{where} ({text.count(self._restarts, 'time')}, {text.seconds(self._restarts_s)}) restarted counting "
                "energy. The interval of each restart was not measured, and is estimated from the one before. Do not "
                "rely on regions that short."
            )
            yield Caveat("counter_reset", message, "one series")

    def _impossible(self, ns: Ints, values: Floats) -> Flags:
        bad = ~np.isfinite(values) | (values < 0)
        watts = _counter_watts(ns[~bad], values[~bad]) if self._is_counter else values[~bad]
        typical = float(np.median(watts[watts > 0])) if (watts > 0).any() else np.nan
        if typical > self._most_w:
            self._too_high_w = typical
            return np.ones(len(values), bool)
        if typical < _LEAST_W:
            self._too_low_w = typical
            if not self._may_be_off:
                return np.ones(len(values), bool)
        if not self._is_counter:
            bad |= values > self._most_w
        # A device that answers draws something, so a 0 among its readings is a failed one. A meter's load may be off.
        if not self._is_counter and not self._sensor.external:
            if typical > 0:
                bad |= values == 0
            else:
                self._zeros += int(np.count_nonzero(values == 0))
        self._dropped += int(bad.sum())
        return bad

    def _add_frozen(self, ns: Ints, values: Floats) -> None:
        """Count the time in which the series holds one value throughout, or for far longer than it otherwise does."""
        earlier = len(self._changes[0])
        ns, values = np.append(self._changes[0], ns), np.append(self._changes[1], values)
        seconds = (ns - ns[:1]) / 1e9
        frozen = is_frozen(seconds, values, self._is_counter)
        self._frozen_s += float(np.diff(seconds[earlier:]) @ frozen[earlier + 1 :])
        changes = np.flatnonzero(np.diff(values, prepend=np.nan))[-_REMEMBERED_CHANGES:]
        self._changes = ns[changes], values[changes]

    def _mend_counter(self, ns: Ints, joules: Floats) -> tuple[Flags, Floats]:
        """Make the counter rise steadily. Return which readings to keep, and their values.

        The counter's range is unknown, so a wrap is treated as a restart. So is a jump that no power can explain.
        """
        earlier = len(self._last[0])
        ns, joules = np.append(self._last[0], ns), np.append(self._last[1], joules)
        keep = np.ones(len(ns), bool)
        if (np.diff(joules) < 0).any():
            values = pd.Series(joules)
            before = values.shift().rolling(_RECOVERS_IN, min_periods=1).max()
            after = values[::-1].shift().rolling(_RECOVERS_IN, min_periods=1).max()[::-1]
            keep = ~((values < before) & (after >= before)).to_numpy()
            self._stumbles += int((~keep).sum())
            ns, joules = ns[keep], joules[keep]
        steps, lengths = np.diff(joules), np.maximum(np.diff(ns), 1)
        restarts, mended = steps < 0, joules + self._added_j
        if len(rises := np.flatnonzero(steps > 0)):
            # A counter may be read far more often than it moves, so a step covers the time since the one before.
            most_j = self._most_w * np.maximum(np.diff(ns[np.append(0, rises + 1)]) / 1e9, 1e-9)
            restarts[rises] = steps[rises] > np.fmax(most_j, _JUMP * np.median(steps[rises]))
        if restarts.any():
            self._restarts += int(restarts.sum())
            self._restarts_s += lengths[restarts].sum() / 1e9
            rates = pd.Series(steps / lengths).mask(restarts).ffill().bfill().fillna(0).to_numpy()
            mended = mended[0] + np.append(0, np.cumsum(np.where(restarts, rates * lengths, steps)))
        self._last, self._added_j = (ns[-1:].copy(), joules[-1:].copy()), float(mended[-1] - joules[-1])
        return keep[earlier:], mended[earlier:]


def _counter_watts(ns: Ints, joules: Floats) -> Floats:
    """Return the mean power between a sorted counter's changes."""
    moved = np.diff(joules, prepend=np.nan) != 0
    return np.asarray(np.diff(joules[moved]) / np.maximum(np.diff(ns[moved]), 1) * 1e9)
