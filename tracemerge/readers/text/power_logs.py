"""Read the power logs that `known_logs` describes: find each row's GPU, and make readings of the columns."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import Floats, Ints, group_ids
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.readers.readings import ENERGY_SIGNALS, LogSeries, devices_in_turn, readings_table
from tracemerge.readers.rocm import second_dies
from tracemerge.readers.source import Source, Unrecognised
from tracemerge.readers.text import meter
from tracemerge.readers.text.cells import SECOND, TIME_UNITS, Times
from tracemerge.readers.text.known_logs import KNOWN
from tracemerge.readers.text.log_layouts import Column, PowerLog, column_named, match_name
from tracemerge.readers.text.rows import key
from tracemerge.readers.text.table import WATTS, TextTable, time_column

_EPOCH_UNITS = {10: "s", 13: "ms", 16: "us", 19: "ns"}  # by a Unix time's digits
TOOLS = {log.tool for log in KNOWN}  # the formats of their captures
_OVER_CAP = 2  # a GPU overshoots its limit for moments, but never this far
_LAPTOP_CAP_W = 175
_IDENTIFYING = ("index", "uuid", "bus", "serial")
_ROUNDS = 20  # in fewer, a pattern may be chance
_REPEATS = 0.3  # of the rows. So many equal the one before only where one sensor is polled faster than it changes
_PAUSE = 1.3  # times the longest step within a round


@dataclass(frozen=True)
class Found:
    """A column of the file, and what the description says of it."""

    key: str
    column: Column
    gpu: int | None


def recognises(source: Source) -> bool:
    """Say whether a file is the log of a known tool."""
    return _log_of(source) is not None


def _log_of(source: Source) -> PowerLog | None:
    return next((log for log in KNOWN if log.layout.recognises(source, log.fits)), None)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each host in the log."""
    log = _log_of(source)
    assert log
    if log.refusal:
        raise TracemergeError(f"{source.name} is from {log.tool}, and {log.refusal}. {log.remedy}")
    rows = log.layout.read(source, log.fits)
    found, chosen = _find_columns(log, rows), key(options.power_column or "")
    if chosen in (one.key for one in found if one.column.is_reading):
        found = [_without_outer_sensor(one) for one in found if one.key == chosen or not one.column.is_reading]
    elif chosen and chosen in rows and meter.recognises(source, options):
        return meter.read(source, options)
    if not any(one.column.is_reading for one in found):
        if meter.recognises(source, options):  # someone's own table, which shares a name with the tool's
            with suppress(TracemergeError):
                return meter.read(source, options)
        raise Unrecognised(f"{source.name} is from {log.tool}, but has no column of power. {log.remedy}")
    time = _time_column(log, rows, options)
    rows = rows.with_values_in(*filter(None, [time, *_identifying_columns(log, rows)]))
    return [
        replace(_capture(log, part, found, time, options), host=host)
        for host, part in meter.split_by_host(rows, {one.key for one in found}).items()
    ]


def _times(log: PowerLog, rows: TextTable, column: str, options: ReadOptions) -> Times:
    whole = re.fullmatch(r"[12](\d{9,18})([.,]\d+)?", str(rows.where(slice(1)).text(column)[0]))
    unit = _EPOCH_UNITS.get(len(whole[1]) + 1 if whole else 0) or log.time_unit or options.time_unit
    return rows.times(column, unit)


def _without_outer_sensor(found: Found) -> Found:
    sensor = found.column.sensor
    return replace(found, column=replace(found.column, sensor=sensor and replace(sensor, inside=None)))


def _time_column(log: PowerLog, rows: TextTable, options: ReadOptions) -> str | None:
    keys = rows.header.keys
    if options.time_column and options.time_column in rows:
        return options.time_column
    own = (column_named(keys, name) for name in (log.time or "").split("|"))
    time = next(filter(None, own), None) or time_column(keys, strict=True)
    if time is None and not log.may_lack_times:
        raise TracemergeError(f"{rows.source} is from {log.tool}, but has no timestamp column. {log.remedy}")
    return time


def _find_columns(log: PowerLog, rows: TextTable) -> list[Found]:
    """Match the file's columns, in the order of the description. Each is taken once."""
    found: dict[str, Found] = {}
    for column in log.columns:
        for name in rows.header.keys:
            if name not in found and (match := match_name(column.pattern, name)):
                gpu = match.groupdict().get("gpu")
                found[name] = Found(name, column, None if gpu is None else int(gpu))
    return list(found.values())


def _capture(log: PowerLog, rows: TextTable, found: Sequence[Found], time: str | None, options: ReadOptions) -> Capture:
    """Make a capture of one host's rows. `time` is the column of times, if there is one."""
    times = _times(log, rows, time, options) if time else None
    values = {one.key: _values(rows, one) for one in found}
    reading = next(one.key for one in found if one.column.is_reading)
    owner, devices, caveats = _gpus_of_rows(log, rows, times.ns if times else None, values[reading])
    if times is None:
        signals = {one.column.signal: values[one.key] for one in found}
        step_ns = _given_interval_ns(options) or _interval_from_counter(log, rows.source, owner, signals, caveats)
        times = Times(pd.Series(owner).groupby(owner).cumcount().to_numpy() * step_ns, "zero", step_ns)
    caveats += _drop_strays(log, rows, found, values, np.array(["Laptop" in (d.name or "") for d in devices])[owner])

    of_gpus = [one for one in found if one.column.sensor is None]
    numbers = sorted({one.gpu for one in of_gpus if one.gpu is not None})
    if numbers or not any(one.column.is_reading for one in of_gpus):  # GPUs have columns and not rows, or are absent
        devices = [Device(index=number, vendor=log.vendor) for number in numbers]
    labels, others = _gpu_labels(devices), _other_sensors(rows, found)
    candidates = []
    for one in found:
        whole = LogSeries("", one.column.signal, times.ns, values[one.key])
        if one.key in others:
            candidates.append(replace(whole, sensor=others[one.key].id))
        elif one.gpu is not None:
            candidates.append(replace(whole, sensor=labels[numbers.index(one.gpu)]))
        else:
            candidates += [replace(whole.where(owner == n), sensor=label) for n, label in enumerate(labels)]
    series = _first_with_values(map(_once_each, candidates) if log.sparse else candidates)

    live = {one.sensor for one in series if one.signal in ENERGY_SIGNALS and (one.values > 0).any()}
    sensors = [*_gpu_sensors(devices, labels, live), *_outermost(rows.source, others.values(), caveats)]
    if others and live:  # tools that cover a whole machine log zeros for the parts that it lacks
        sensors = [sensor for sensor in sensors if sensor.id in live]
    kept = {sensor.id for sensor in sensors} | live
    return Capture(
        rows.source,
        log.tool,
        clock=times.clock,
        devices=tuple(devices) if any(sensor.devices for sensor in sensors) else (),
        sensors=tuple(sensors),
        readings=readings_table(rows.source, [s for s in series if s.sensor in kept or s.signal not in ENERGY_SIGNALS]),
        warnings=(*rows.warnings, *caveats),
    )


def _gpu_labels(devices: Sequence[Device]) -> list[str]:
    labels = [device.label for device in devices]
    if len(set(labels)) == len(labels):
        return labels
    return [f"GPU {n if device.index is None else device.index}" for n, device in enumerate(devices)]


def _first_with_values(candidates: Iterable[LogSeries]) -> list[LogSeries]:
    """Keep one series for each sensor and signal: the first that is not empty."""
    chosen: dict[tuple[str, str], LogSeries] = {}
    for series in candidates:
        if (earlier := chosen.get((series.sensor, series.signal))) is None or np.isnan(earlier.values).all():
            chosen[series.sensor, series.signal] = series
    return list(chosen.values())


def _outermost(source: str, sensors: Collection[Sensor], caveats: list[Caveat]) -> list[Sensor]:
    """Keep the sensors that lie inside no other of them. The readings of the rest are only drawn."""
    ids = {sensor.id for sensor in sensors}
    outer = list({one.id: replace(one, inside=None) for one in sensors if one.inside not in ids}.values())
    if len(rails := [sensor.id for sensor in outer if sensor.kind == "node"]) > 1:
        message = (
            f"{source} has no rail for the whole module, so the total is the sum of {text.listed(rails, 8)}. "
            "To take one alone, give --power-column."
        )
        caveats.append(Caveat("sensor_assumed", message, "rails"))
    return outer


def _values(rows: TextTable, found: Found) -> Floats:
    if found.column.signal == "throttle_reasons":
        masks = rows.text(found.key)
        bits = [int(mask, 16) if re.fullmatch("0x[0-9a-fA-F]{1,16}", mask) else np.nan for mask in masks.categories]
        return np.asarray(np.array(bits, float)[masks.codes])
    in_watts = found.column.signal in POWER_SIGNALS and found.column.factor == 1
    if in_watts and rows.unit_among(found.key, WATTS):
        return rows.watts(found.key)
    return np.asarray(rows.numbers(found.key) * found.column.factor)


def _given_interval_ns(options: ReadOptions) -> int | None:
    """Read a --time-unit such as `1s` or `250ms`, which for a log with no times is the time between its readings."""
    found = re.fullmatch(r"(\d{0,6}\.?\d{1,6}) ?([a-z]+)", options.time_unit or "")
    return round(float(found[1]) * TIME_UNITS[found[2]]) if found and found[2] in TIME_UNITS else None


def _interval_from_counter(
    log: PowerLog, source: str, owner: Ints, signals: Mapping[str, Floats], caveats: list[Caveat]
) -> int:
    """Find the nanoseconds between readings that have no times, from a counter of energy beside the power."""
    if "energy" in signals and (power := next((signals[s] for s in POWER_SIGNALS if s in signals), None)) is not None:
        joules = pd.Series(signals["energy"]).groupby(owner).diff()
        watts = (power + pd.Series(power).groupby(owner).shift()) / 2
        sound = (joules >= 0) & (watts > 0)
        if sound.any() and 0 < (interval_s := joules[sound].sum() / watts[sound].sum()) < 86400:
            message = f"{source} has no times. Its energy and power show readings {text.seconds(interval_s)} apart."
            caveats.append(Caveat("times_assumed", message))
            return int(interval_s * SECOND + 0.5)
    raise TracemergeError(
        f"{source} is from {log.tool}, and has no times. Give the interval at which it was logged, such as "
        f"--time-unit 1s for the tool's default. {log.remedy}"
    )


def _drop_strays(
    log: PowerLog, rows: TextTable, found: Sequence[Found], values: dict[str, Floats], laptop: np.ndarray
) -> list[Caveat]:
    """Replace readings far above the GPU's own limit, as laptops' drivers give, by NaN, which is then reported."""
    column = column_named(rows.header.keys, log.cap)
    cap_w = rows.watts(column, default="w") if column else np.full(len(rows), np.nan)
    cap_w = np.where(cap_w > 0, cap_w, np.where(laptop, _LAPTOP_CAP_W, np.inf))
    strays = np.zeros(len(rows), bool)
    for name in (one.key for one in found if one.column.signal in POWER_SIGNALS):
        over = values[name] > _OVER_CAP * cap_w
        values[name], strays = np.where(over, np.nan, values[name]), strays | over
    if not strays.any():
        return []
    message = (
        f"{rows.source}: left out {text.count(int(strays.sum()), 'reading')} of over twice the GPU's power limit, the "
        f"first on line {rows.lines[strays][0]}. Some drivers give such values; update yours if they are many."
    )
    return [Caveat("bad_readings", message, "over the limit")]


def _other_sensors(rows: TextTable, found: Sequence[Found]) -> dict[str, Sensor]:
    """Name the sensors that are no GPU's, by column. With no host, the file's name tells machines apart."""
    stem = "" if meter.host_column(rows, [one.key for one in found]) else Path(rows.source).name.split(".")[0]
    return {
        one.key: replace(
            sensor,
            id=f"{stem} {sensor.id or rows.name(one.key)}".strip(),
            inside=sensor.inside and f"{stem} {sensor.inside}".strip(),
        )
        for one in found
        if (sensor := one.column.sensor)
    }


def _gpu_sensors(devices: Sequence[Device], labels: Sequence[str], live: set[str]) -> list[Sensor]:
    """Give each GPU a sensor. The silent second die of an MI250 goes with the first."""
    at = {device.index: n for n, device in enumerate(devices) if device.index is not None and device.vendor == "amd"}
    drawing = {index for index, n in at.items() if labels[n] in live}
    seconds = {at[die - 1]: at[die] for die in second_dies(drawing, set(at) - drawing)}
    return [
        Sensor(label, devices=(n, seconds[n]) if n in seconds else (n,))
        for n, label in enumerate(labels)
        if n not in seconds.values()
    ]


def _once_each(series: LogSeries) -> LogSeries:
    """Keep one value for each moment."""
    series = series.where(~np.isnan(series.values))
    return series.where(np.unique(series.ns, return_index=True)[1])


def _identifying_columns(log: PowerLog, rows: TextTable) -> list[str]:
    columns = (column_named(rows.header.keys, log.identity.get(fact)) for fact in _IDENTIFYING)
    return [column for column in columns if column and not rows.missing(column).all()]


def _gpus_of_rows(
    log: PowerLog, rows: TextTable, ns: Ints | None, power: Floats
) -> tuple[Ints, list[Device], list[Caveat]]:
    """Return each row's position among the GPUs, and the GPUs."""
    columns = {
        fact: name for fact, pattern in log.identity.items() if (name := column_named(rows.header.keys, pattern))
    }
    if identifying := _identifying_columns(log, rows):
        owner, first = group_ids(*(np.asarray(rows.text(column).codes) for column in identifying))
        return owner, [_device(log, rows.where(slice(row, row + 1)), columns, n) for n, row in enumerate(first)], []
    count = _count_unnamed_gpus(log, rows.source, ns, power) if log.identity else 1
    devices = [_device(log, rows.where(slice(n, n + 1)), columns, n if count > 1 else None) for n in range(count)]
    message = f"{rows.source} names no GPU, and by its times lists {count} in turn. {log.remedy}"
    return np.arange(len(rows)) % count, devices, [Caveat("devices_assumed", message)] if count > 1 else []


def _count_unnamed_gpus(log: PowerLog, source: str, ns: Ints | None, power: Floats) -> int:
    """Count the GPUs of a log that names none. Clear bursts of rows settle it, and faint ones if the power agrees.

    One GPU's rows can come in faint bursts too, as under a coarse timer.
    """
    if ns is not None and (count := devices_in_turn(ns)) > 1:
        return count
    by_power = _power_levels_in_turn(power)
    if by_power == 1 and np.mean(np.diff(power, prepend=np.nan) == 0) > _REPEATS:
        return 1
    by_times = devices_in_turn(ns, _PAUSE) if ns is not None and len(ns) >= 2 * _ROUNDS else 1
    if by_times == by_power:
        return by_times
    sign = f"its power takes turns between {by_power} levels" if by_power > 1 else f"its rows come {by_times} at a time"
    raise TracemergeError(
        f"{source} names no GPU, and {sign}, as if the rows were of several. Add a column 'index' that says whose "
        f"each row is. {log.remedy}"
    )


def _power_levels_in_turn(power: Floats) -> int:
    """Count the devices that a log lists in turn, from its power: neighbouring rows differ, and each round repeats."""
    for count in range(2, min(17, len(power) // _ROUNDS + 1)):
        rounds = power[: len(power) // count * count].reshape(-1, count)
        spread = np.ptp(rounds[1:], axis=1)
        steady = np.abs(np.diff(rounds, axis=0)).max(axis=1) < spread / 5
        if np.mean(steady & (spread > 0.2 * rounds[1:].max(axis=1))) > 0.95:
            return count
    return 1


def _device(log: PowerLog, row: TextTable, columns: Mapping[str, str], position: int | None) -> Device:
    facts = {fact: str(row.text(column)[0]) for fact, column in columns.items() if not row.missing(column)[0]}
    index = None
    if "index" in facts:
        named = re.fullmatch(r"(?i)(?:card|gpu) ?(\d{1,4})", facts["index"])
        index = int(named[1] if named else row.integers(columns["index"])[0])
    return Device(
        uuid=canonical_uuid(facts.get("uuid")),
        pci_bus_id=canonical_bus(facts.get("bus")),
        index=index,
        ordinal=None if facts.keys() & {"index", "uuid", "bus"} else position,
        name=facts.get("name"),
        vendor=log.vendor,
        driver=facts.get("driver"),
    )
