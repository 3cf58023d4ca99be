"""Build a capture's table of readings, and find its faults: impossible values, frozen sensors, broken counters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.codes import Code
from tracemerge.model.columns.tables import READINGS, Flags, Floats, Ints, coded, codes_of, group_ids, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, UNSUPPORTED, Sensor
from tracemerge.model.power import MOST_W, is_frozen

ENERGY_SIGNALS = (*POWER_SIGNALS, "energy")  # those from which energy follows
_MOST_GPUS = 16  # for a sensor that does not list them
_LEAST_W = 0.5
_RECOVERS_IN = 3  # readings, for a counter that only stumbled
_JUMP = 100  # times a counter's usual step
_MESSAGES: dict[Code, str] = {
    "frozen_sensor": "did not change. Unless the device was idle, that time's energy is not measured. "
    "Check the sensor with `tracemerge sensors`",
    "counter_step": "stepped back and recovered, and those readings of the energy counter were left out. "
    "Compare the counter with the power",
    "counter_reset": "restarted counting energy. The interval of each restart was not measured, and is estimated from "
    "the one before. Do not rely on regions that short",
}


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
        keep[own] = ~_impossible(LogSeries(sensor.id, signal, times[own], values[own]), sensor, source, caveats)
        own = own[keep[own]]
        faults = _frozen(times[own], values[own], signal)
        if signal == "energy":
            keep[own], joules, counter_faults = mend_counter(times[own], values[own], _most_w(sensor))
            values[own[keep[own]]] = joules
            faults |= counter_faults
        for code, detail in faults.items():
            caveats.append(Caveat(code, f"{source}: {sensor.id} ({detail}) {_MESSAGES[code]}.", "one series"))
    rows = rows.assign(value=values)
    return rows if keep.all() else rows[keep].reset_index(drop=True)


def _most_w(sensor: Sensor) -> float:
    gpus = (len(sensor.devices) or _MOST_GPUS) if sensor.kind == "gpu" else 1
    return MOST_W[sensor.kind] * gpus


def _impossible(series: LogSeries, sensor: Sensor, source: str, caveats: list[Caveat]) -> Flags:
    """Flag the readings of a sorted series that cannot be true."""
    values, most_w, is_counter = series.values, _most_w(sensor), series.signal == "energy"
    bad = ~np.isfinite(values) | (values < 0)
    watts = _counter_watts(series.where(~bad)) if is_counter else values[~bad]
    typical = float(np.median(watts[watts > 0])) if (watts > 0).any() else np.nan
    where = f"{source}: {series.signal} of {sensor.id}"
    remedy = "Check the unit; for a meter's CSV, give --power-unit or --sensor."
    if typical > most_w:
        message = f"{where} is typically {typical:,.0f} W, more than such hardware draws, and was dropped. {remedy}"
        caveats.append(Caveat("implausible_power", message, "too high"))
        return np.ones(len(values), bool)
    if typical < _LEAST_W:
        message = f"{where} is typically {typical:.2g} W, less than such hardware draws. {remedy}"
        caveats.append(Caveat("implausible_power", message))
    if not is_counter:
        bad |= values > most_w
    # A device that answers draws something, so a 0 among its readings is a failed one. A meter's load may be off.
    if not is_counter and typical > 0 and not sensor.external:
        bad |= values == 0
    if bad.any():
        why = "missing or negative" if is_counter else f"missing, negative, zero or over {most_w:,.0f} W"
        dropped = f"dropped {int(bad.sum()):,} of {text.count(len(values), 'reading')} for being {why}"
        caveats.append(
            Caveat("bad_readings", f"{where}: {dropped}. Check the sensor if they are many.", "out of range")
        )
    return bad


def _counter_watts(counter: LogSeries) -> Floats:
    """Return the mean power between a sorted counter's changes."""
    moved = counter.where(np.diff(counter.values, prepend=np.nan) != 0)
    return np.asarray(np.diff(moved.values) / np.maximum(np.diff(moved.ns), 1) * 1e9)


def _frozen(ns: Ints, values: Floats, signal: str) -> dict[Code, str]:
    """Report a sorted series that holds one value throughout, or for far longer than it otherwise does."""
    seconds = (ns - ns[:1]) / 1e9
    still_s = float(np.diff(seconds) @ is_frozen(seconds, values, signal == "energy")[1:])
    return {"frozen_sensor": f"{signal}, for {text.seconds(still_s)}"} if still_s else {}


def mend_counter(ns: Ints, joules: Floats, most_w: float = np.inf) -> tuple[Flags, Floats, dict[Code, str]]:
    """Make a sorted energy counter rise steadily. Return which readings to keep, their values, and the faults by code.

    The counter's range is unknown, so a wrap is treated as a restart. So is a jump that `most_w` cannot explain.
    """
    faults: dict[Code, str] = {}
    keep = np.ones(len(ns), bool)
    if (np.diff(joules) < 0).any():
        values = pd.Series(joules)
        before = values.shift().rolling(_RECOVERS_IN, min_periods=1).max()
        after = values[::-1].shift().rolling(_RECOVERS_IN, min_periods=1).max()[::-1]
        keep = ~((values < before) & (after >= before)).to_numpy()
        if not keep.all():
            faults["counter_step"] = text.count(int((~keep).sum()), "reading")
        ns, joules = ns[keep], joules[keep]
    steps, lengths = np.diff(joules), np.maximum(np.diff(ns), 1)
    restarts = steps < 0
    if len(rises := np.flatnonzero(steps > 0)):
        # A counter may be read far more often than it moves, so a step covers the time since the one before.
        since_s = np.diff(ns[np.append(0, rises + 1)]) / 1e9
        restarts[rises] = steps[rises] > np.fmax(most_w * np.maximum(since_s, 1e-9), _JUMP * np.median(steps[rises]))
    if not restarts.any():
        return keep, joules, faults
    lost = text.seconds(lengths[restarts].sum() / 1e9)
    faults["counter_reset"] = f"{text.count(int(restarts.sum()), 'time')}, {lost}"
    rates = pd.Series(steps / lengths).mask(restarts).ffill().bfill().fillna(0).to_numpy()
    return keep, joules[0] + np.append(0, np.cumsum(np.where(restarts, rates * lengths, steps))), faults
