"""One list of sensors and one series for each of their signals, however many files hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align.devices import Inventory
from tracemerge.model.capture import Capture, Span
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import GPU_METRICS, READINGS, coded, codes_of, concat, table
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import POWER_SIGNALS, Sensor

_DISAGREE = 0.15
_SHARPEST = (*POWER_SIGNALS, "energy")


@dataclass(frozen=True)
class JoinedSensors:
    sensors: tuple[Sensor, ...]
    readings: pd.DataFrame
    origins: dict[str, list[int]]  # by sensor: the captures that its power comes from
    warnings: tuple[Caveat, ...]


@dataclass
class _SharedSensor:
    sensor: Sensor
    names: dict[int, str] = field(default_factory=dict)  # its id in each capture that has it


@dataclass(frozen=True)
class _Series:
    capture: int
    signal: str
    rows: pd.DataFrame
    span: Span
    resampled: bool  # onto a query's grid, which hides gaps and true times

    @property
    def period_ns(self) -> float:
        return (self.span[1] - self.span[0] + 1) / len(self.rows)


def join(captures: Sequence[Capture], inventory: Inventory, traced: Span | None) -> JoinedSensors:
    sensors = _shared_sensors(captures, inventory)
    tables, warnings = [table(READINGS)], []
    for at, capture in enumerate(captures):
        readings = capture.readings
        if shared := [entry.names[at] for entry in sensors if at in entry.names and len(entry.names) > 1]:
            readings = readings[~readings.sensor.isin(shared)]
        ids = {entry.names[at]: entry.sensor.id for entry in sensors if at in entry.names}
        names = [ids.get(name, name) for name in readings.sensor.cat.categories]
        tables.append(readings.assign(sensor=coded(codes_of(readings.sensor), names)))
    origins = {entry.sensor.id: list(entry.names) for entry in sensors}
    for entry in sensors:
        if len(entry.names) > 1 and (series := _series(captures, entry)):
            kept = _chosen(captures, series, traced)
            rows = concat([_end_to_end([one for one in kept if one.signal == name]) for name in _signals(kept)])
            tables.append(rows.assign(sensor=coded(np.zeros(len(rows), np.int8), [entry.sensor.id])))
            origins[entry.sensor.id] = [one.capture for one in kept if one.signal == _signals(kept)[0]]
            warnings += _disagreement(captures, entry.sensor, series)
    return JoinedSensors(tuple(entry.sensor for entry in sensors), concat(tables), origins, tuple(warnings))


def join_gpu_metrics(captures: Sequence[Capture]) -> pd.DataFrame:
    """Join the traces' samples of GPU metrics, by device and then by time.

    The traces of several ranks may each sample one GPU. The fullest then counts, and the others only outside its time.
    """
    series = [rows for capture in captures for _, rows in capture.gpu_metrics.groupby("device")]
    kept, covered = [table(GPU_METRICS)], list[tuple[int, int, int]]()
    for rows in sorted(series, key=len, reverse=True):
        device, first_ns, last_ns = rows.device.iloc[0], rows.time_ns.min(), rows.time_ns.max()
        for other_device, start_ns, end_ns in covered:
            if other_device == device:
                rows = rows[~rows.time_ns.between(start_ns, end_ns)]
        kept.append(rows)
        covered.append((device, first_ns, last_ns))
    return concat(kept).sort_values(["device", "time_ns"], ignore_index=True)


def _shared_sensors(captures: Sequence[Capture], inventory: Inventory) -> list[_SharedSensor]:
    sensors: list[_SharedSensor] = []
    for at, capture in enumerate(captures):
        for sensor in capture.sensors:
            sensor = replace(sensor, devices=inventory.covered(at, sensor))
            alike = [entry for entry in sensors if at not in entry.names and _same(entry.sensor, sensor)]
            entry = min(alike, key=lambda entry: entry.sensor.id != sensor.id, default=None)
            if entry is None:
                clash = any(other.sensor.id == sensor.id for other in sensors)
                sensors.append(
                    entry := _SharedSensor(replace(sensor, id=f"{sensor.id} in {capture.source}") if clash else sensor)
                )
            elif sensor.devices and sensor.id == inventory.devices[sensor.devices[0]].uuid:
                entry.sensor = replace(entry.sensor, id=sensor.id)
            entry.sensor = replace(entry.sensor, profile={**sensor.profile, **entry.sensor.profile})
            entry.names[at] = sensor.id
    ids = {(at, name): entry.sensor.id for entry in sensors for at, name in entry.names.items()}
    for entry in sensors:
        outer = (
            ids.get((at, sensor.inside), sensor.inside)
            for at, name in entry.names.items()
            for sensor in captures[at].sensors
            if sensor.id == name and sensor.inside
        )
        entry.sensor = replace(entry.sensor, inside=next(outer, None))
    # Of two sensors on one GPU the first counts, and one for that GPU alone says more than a sum over all.
    return sorted(sensors, key=lambda entry: entry.sensor.kind == "gpu" and not entry.sensor.devices)


def _same(one: Sensor, other: Sensor) -> bool:
    if (one.kind, one.external, set(one.devices)) != (other.kind, other.external, set(other.devices)):
        return False
    return one.id == other.id or (one.kind == "gpu" and not one.external)


def _series(captures: Sequence[Capture], entry: _SharedSensor) -> list[_Series]:
    found = []
    for at, name in entry.names.items():
        readings, resampled = captures[at].readings, any(one.code == "resampled" for one in captures[at].warnings)
        for signal, rows in readings[readings.sensor == name].groupby("signal", observed=True):
            if signal not in _SHARPEST or (rows.value > 0).any():
                span = int(rows.time_ns.min()), int(rows.time_ns.max())
                found.append(_Series(at, str(signal), rows, span, resampled))
    return found


def _signals(series: Sequence[_Series]) -> list[str]:
    """List the series' signals, the sharpest first."""
    return sorted({one.signal for one in series}, key=lambda name: ((*_SHARPEST, name).index(name), name))


def _chosen(captures: Sequence[Capture], series: Sequence[_Series], traced: Span | None) -> list[_Series]:
    """Choose the series to keep: all of the best format, and from other formats the signals that it lacks."""
    formats: dict[str, list[_Series]] = {}
    for one in series:
        formats.setdefault(captures[one.capture].format, []).append(one)
    since, until = traced or (min(one.span[0] for one in series), max(one.span[1] for one in series))

    def rank(group: list[_Series]) -> tuple[float, float]:
        power = [one for one in group if one.signal in _SHARPEST]
        if not power:
            return 1, 0
        start, end = union(*(np.array([one.span for one in power]) - since).T / 1e9)
        covered = np.diff(covered_until(start, end, np.array([0, until - since]) / 1e9))[0] * 1e9
        # No sensor refreshes faster than it is polled, and few faster than NVML's buffer.
        resolution_ns = min(max(one.period_ns, 2e7 if one.signal != "power_average" else 1e9) for one in power)
        return -min(covered / max(until - since, 1), 0.98), resolution_ns

    kept: list[_Series] = []
    for group in sorted(formats.values(), key=rank):
        lead = [one.span for one in kept if one.signal in _SHARPEST]
        first, last = (min(a for a, _ in lead), max(b for _, b in lead)) if lead else (-(2**62), 2**62)
        known = {one.signal for one in kept}
        for one in group:
            if one.signal not in known and len(rows := one.rows[one.rows.time_ns.between(first, last)]):
                kept.append(replace(one, rows=rows, span=(int(rows.time_ns.min()), int(rows.time_ns.max()))))
    return kept


def _end_to_end(series: Sequence[_Series]) -> pd.DataFrame:
    """Join series: the fullest, and the others only where it has nothing, so that two files never interleave."""
    parts: list[pd.DataFrame] = []
    done: list[_Series] = []
    for one in sorted(series, key=lambda one: (one.resampled, -len(one.rows))):
        times, free = one.rows.time_ns.to_numpy(), np.ones(len(one.rows), bool)
        for other in done:
            margin = int(min(other.period_ns, one.period_ns) / 2)
            free &= (times < other.span[0] - margin) | (times > other.span[1] + margin)
        parts.append(one.rows[free].assign(file=len(done)))
        done.append(one)
    rows = concat(parts).sort_values("time_ns", kind="stable", ignore_index=True)
    return (_one_counter(rows) if series[0].signal == "energy" else rows).drop(columns="file")


def _one_counter(rows: pd.DataFrame) -> pd.DataFrame:
    """Join counters that start from different zeros. Across such a seam the counter runs on at its mean rate."""
    joules, seconds = np.diff(rows.value.to_numpy()), np.diff(rows.time_ns.to_numpy()) / 1e9
    seam = np.diff(rows.file.to_numpy()) != 0
    if not seam.any() or not seconds[~seam].sum():
        return rows
    expected = np.nansum(joules[~seam]) / seconds[~seam].sum() * seconds
    reset = seam & ((joules < 0) | (joules > 10 * expected))
    return rows.assign(value=rows.value + np.r_[0, np.cumsum(np.where(reset, expected - joules, 0))])


def _disagreement(captures: Sequence[Capture], sensor: Sensor, series: Sequence[_Series]) -> list[Caveat]:
    """Warn if two files that were taken for one sensor show different powers."""
    power = sorted((one for one in series if one.signal in POWER_SIGNALS), key=lambda one: -len(one.rows))
    for first, other in ((power[0], other) for other in power if other.capture != power[0].capture):
        span = max(first.span[0], other.span[0]), min(first.span[1], other.span[1])
        watts = [one.rows.value[one.rows.time_ns.between(*span)] for one in (first, other)]
        if min(map(len, watts)) >= 30 and span[1] - span[0] > 5e9:
            mine, theirs = (float(values.mean()) for values in watts)
            if abs(mine - theirs) > _DISAGREE * max(mine, theirs):
                message = (
                    f"{captures[first.capture].source} and {captures[other.capture].source} were taken for one sensor, "
                    f"{sensor.id}, and counted once, but show {text.rounded(mine)} W and {text.rounded(theirs)} W "
                    "over the same time. If they are different GPUs, log each with its UUID or index."
                )
                return [Caveat("sensors_disagree", message)]
    return []
