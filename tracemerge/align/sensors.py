"""Make one list of sensors, and one series for each of their signals, however many files hold them.

Most sensors are in one file, and their readings pass through. Where several files hold one, such as a recording and a
log of nvidia-smi, its energy must count once, and readings of different tools must never interleave.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align.devices import Inventory
from tracemerge.model.capture import Capture, Span
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import GPU_METRICS, NONE, READINGS, coded, codes_of, concat, table
from tracemerge.model.errors import Caveat
from tracemerge.model.folds import Folds
from tracemerge.model.hardware import POWER_SIGNALS, MatchDoubt, Sensor

_MOST_DISAGREEMENT = 0.15  # between the mean powers that two files give for one sensor
_ENERGY_SIGNALS = (*POWER_SIGNALS, "energy")  # those from which energy can be had, the sharpest first


@dataclass(frozen=True)
class JoinedSensors:
    sensors: tuple[Sensor, ...]
    readings: pd.DataFrame
    folds: tuple[Folds, ...]
    origins: dict[str, list[int]]  # by sensor: the files that its power comes from
    warnings: tuple[Caveat, ...]


@dataclass
class _Entry:
    """One sensor, and its id in each file that holds it."""

    sensor: Sensor
    id_in: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Series:
    """One file's readings of one signal of a sensor."""

    file: int
    signal: str
    rows: pd.DataFrame
    resampled: bool  # onto a query's grid, which hides gaps and true times
    omitted: int = 0  # how many more readings it has than rows, since they are folded

    @property
    def count(self) -> int:
        return len(self.rows) + self.omitted

    @property
    def span(self) -> Span:
        return int(self.rows.time_ns.min()), int(self.rows.time_ns.max())

    @property
    def period_ns(self) -> float:
        start, end = self.span
        return (end - start + 1) / self.count


def join_sensors(captures: Sequence[Capture], inventory: Inventory, traced: Span | None) -> JoinedSensors:
    """Join the captures' sensors and readings. Of two files of one sensor, that which covers the `traced` time wins."""
    entries, captures = _list_sensors(captures, inventory), _with_distinct_folds(captures)
    shared = [entry for entry in entries if len(entry.id_in) > 1]
    tables, warnings = [table(READINGS)], []
    for file, capture in enumerate(captures):
        readings = capture.readings
        if shared_ids := [entry.id_in[file] for entry in shared if file in entry.id_in]:
            readings = readings[~readings.sensor.isin(shared_ids)]
        new_id = {entry.id_in[file]: entry.sensor.id for entry in entries if file in entry.id_in}
        ids = [new_id.get(old, old) for old in readings.sensor.cat.categories]
        tables.append(readings.assign(sensor=coded(codes_of(readings.sensor), ids)))
    origins = {entry.sensor.id: list(entry.id_in) for entry in entries}
    for entry in shared:
        if series := _series_of(entry, captures):
            kept = _choose_series(captures, series, traced)
            others = sorted({one.signal for one in kept}.difference(_ENERGY_SIGNALS))
            by_signal = [[one for one in kept if one.signal == signal] for signal in (*_ENERGY_SIGNALS, *others)]
            by_signal = [own for own in by_signal if own]
            rows = concat([_end_to_end(own) for own in by_signal])
            tables.append(rows.assign(sensor=coded(np.zeros(len(rows), np.int8), [entry.sensor.id])))
            origins[entry.sensor.id] = [one.file for one in by_signal[0]]
            if found := _disagreement(captures, entry.sensor, series):
                warning, share = found
                warnings.append(warning)
                entry.sensor = replace(entry.sensor, doubt=MatchDoubt(untraced_rival=share))
    folds = tuple(capture.folds for capture in captures if capture.folds)
    return JoinedSensors(tuple(entry.sensor for entry in entries), concat(tables), folds, origins, tuple(warnings))


def _with_distinct_folds(captures: Sequence[Capture]) -> list[Capture]:
    """Number each long recording's folds on from those of the one before, so that they can share a table."""
    renumbered, first = [], 0
    for capture in captures:
        if folds := capture.folds:
            fold = capture.readings.fold.mask(capture.readings.fold != NONE, capture.readings.fold + first)
            capture = replace(capture, readings=capture.readings.assign(fold=fold), folds=replace(folds, first=first))
            first += len(folds.stored)
        renumbered.append(capture)
    return renumbered


def _list_sensors(captures: Sequence[Capture], inventory: Inventory) -> list[_Entry]:
    """List the distinct sensors, with their devices as positions in the inventory and with ids that are unique."""
    entries: list[_Entry] = []
    for file, capture in enumerate(captures):
        for sensor in capture.sensors:
            sensor = replace(sensor, devices=inventory.covered(file, sensor))
            same = [entry for entry in entries if file not in entry.id_in and _is_same_sensor(entry.sensor, sensor)]
            entry = min(same, key=lambda entry: entry.sensor.id != sensor.id, default=None)
            if entry is None:
                is_taken = any(other.sensor.id == sensor.id for other in entries)
                entry = _Entry(replace(sensor, id=f"{sensor.id} in {capture.source}") if is_taken else sensor)
                entries.append(entry)
            elif sensor.devices and sensor.id == inventory.devices[sensor.devices[0]].uuid:  # the best of names
                entry.sensor = replace(entry.sensor, id=sensor.id)
            entry.sensor = replace(entry.sensor, profile={**sensor.profile, **entry.sensor.profile})
            entry.id_in[file] = sensor.id
    new_id = {(file, old): entry.sensor.id for entry in entries for file, old in entry.id_in.items()}
    for entry in entries:
        outer_ids = (
            new_id.get((file, sensor.inside), sensor.inside)
            for file, old in entry.id_in.items()
            for sensor in captures[file].sensors
            if sensor.id == old and sensor.inside
        )
        entry.sensor = replace(entry.sensor, inside=next(outer_ids, None))
    # Of two sensors on one GPU the first counts, and one for that GPU alone says more than a sum over all.
    return sorted(entries, key=lambda entry: entry.sensor.kind == "gpu" and not entry.sensor.devices)


def _is_same_sensor(one: Sensor, other: Sensor) -> bool:
    """Say whether two files mean one sensor. A GPU has only one of its own, whatever they call it."""
    if (one.kind, one.external, set(one.devices)) != (other.kind, other.external, set(other.devices)):
        return False
    return one.id == other.id or (one.kind == "gpu" and not one.external)


def _series_of(entry: _Entry, captures: Sequence[Capture]) -> list[_Series]:
    """List a sensor's series in all its files, but for power or energy that is all zeros."""
    series = []
    for file, sensor_id in entry.id_in.items():
        readings, resampled = captures[file].readings, any(one.code == "resampled" for one in captures[file].warnings)
        for signal, rows in readings[readings.sensor == sensor_id].groupby("signal", observed=True):
            if signal not in _ENERGY_SIGNALS or (rows.value > 0).any():
                omitted = folds.omitted[sensor_id, str(signal)] if (folds := captures[file].folds) else 0
                series.append(_Series(file, str(signal), rows, resampled, omitted))
    return series


def _choose_series(captures: Sequence[Capture], series: Sequence[_Series], traced: Span | None) -> list[_Series]:
    """Keep all series of the best format. From other formats, keep the signals that it lacks, within its time."""
    by_format: dict[str, list[_Series]] = {}
    for one in series:
        by_format.setdefault(captures[one.file].format, []).append(one)
    wanted = traced or _whole_span(series)
    kept: list[_Series] = []
    for own in sorted(by_format.values(), key=lambda own: _badness(own, wanted)):
        leading = [one for one in kept if one.signal in _ENERGY_SIGNALS]
        known, (start, end) = {one.signal for one in kept}, _whole_span(leading or own)
        for one in own:
            if one.signal not in known and len(rows := one.rows[one.rows.time_ns.between(start, end)]):
                kept.append(replace(one, rows=rows))
    return kept


def _whole_span(series: Sequence[_Series]) -> Span:
    return min(one.span[0] for one in series), max(one.span[1] for one in series)


def _badness(series: Sequence[_Series], wanted: Span) -> tuple[float, float]:
    """Rank one format's series: first by how much of the wanted time their power covers, and then by its resolution."""
    power = [one for one in series if one.signal in _ENERGY_SIGNALS]
    if not power:
        return 1, 0
    since, until = wanted
    starts_s, ends_s = union(*(np.array([one.span for one in power]) - since).T / 1e9)
    covered_ns = np.diff(covered_until(starts_s, ends_s, np.array([0, until - since]) / 1e9))[0] * 1e9
    # No sensor refreshes faster than it is polled, and few faster than NVML's buffer.
    resolution_ns = min(max(one.period_ns, 1e9 if one.signal == "power_average" else 2e7) for one in power)
    return -min(covered_ns / max(until - since, 1), 0.98), resolution_ns


def _end_to_end(series: Sequence[_Series]) -> pd.DataFrame:
    """Join one signal's series: the fullest, and the others only where it has nothing."""
    parts: list[pd.DataFrame] = []
    taken: list[tuple[Span, float]] = []
    for one in sorted(series, key=lambda one: (one.resampled, -one.count)):
        times, is_free, period_ns = one.rows.time_ns.to_numpy(), np.ones(len(one.rows), bool), one.period_ns
        for (start, end), other_period_ns in taken:
            margin = int(min(other_period_ns, period_ns) / 2)
            is_free &= (times < start - margin) | (times > end + margin)
        parts.append(one.rows[is_free].assign(part=len(parts)))
        taken.append((one.span, period_ns))
    rows = concat(parts).sort_values("time_ns", kind="stable", ignore_index=True)
    return (_as_one_counter(rows) if series[0].signal == "energy" else rows).drop(columns="part")


def _as_one_counter(rows: pd.DataFrame) -> pd.DataFrame:
    """Join counters that start from different zeros. Across such a seam the counter runs on at its mean rate."""
    joules, seconds = np.diff(rows.value.to_numpy()), np.diff(rows.time_ns.to_numpy()) / 1e9
    is_seam = np.diff(rows.part.to_numpy()) != 0
    if not is_seam.any() or not seconds[~is_seam].sum():
        return rows
    expected_j = np.nansum(joules[~is_seam]) / seconds[~is_seam].sum() * seconds
    is_reset = is_seam & ((joules < 0) | (joules > 10 * expected_j))
    return rows.assign(value=rows.value + np.r_[0, np.cumsum(np.where(is_reset, expected_j - joules, 0))])


def _disagreement(
    captures: Sequence[Capture], sensor: Sensor, series: Sequence[_Series]
) -> tuple[Caveat, float] | None:
    """Give a warning if two files that were taken for one sensor show different powers, and by what share."""
    power = sorted((one for one in series if one.signal in POWER_SIGNALS), key=lambda one: -one.count)
    for other in (one for one in power if one.file != power[0].file):
        start, end = max(power[0].span[0], other.span[0]), min(power[0].span[1], other.span[1])
        watts = [one.rows.value[one.rows.time_ns.between(start, end)] for one in (power[0], other)]
        if min(map(len, watts)) < 30 or end - start <= 5e9:  # too little to tell
            continue
        first_w, other_w = (float(values.mean()) for values in watts)
        if abs(first_w - other_w) > _MOST_DISAGREEMENT * max(first_w, other_w):
            message = (
                f"{captures[power[0].file].source} and {captures[other.file].source} were taken for one sensor, "
                f"{sensor.id}, and counted once, but show {text.rounded(first_w)} W and {text.rounded(other_w)} W "
                "over the same time. If they are different GPUs, log each with its UUID or index."
            )
            return Caveat("sensors_disagree", message), abs(first_w - other_w) / min(first_w, other_w)
    return None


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
