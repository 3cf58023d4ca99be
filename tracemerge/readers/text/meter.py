"""Any meter's CSV of time and power, gpowerSAMPLER's among them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import time_ns
from typing import cast, get_args

import numpy as np

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor, SensorKind, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.readers.readings import LogSeries, devices_in_turn, readings_table
from tracemerge.readers.source import Source
from tracemerge.readers.text.cells import SECOND, TIME_UNITS
from tracemerge.readers.text.log_layouts import Json
from tracemerge.readers.text.rows import Header, find_header_above_numbers, key
from tracemerge.readers.text.table import JOULES, WATTS, TextTable, read_table, time_column, unit_in_name

_NOT_DRAWN = {"limit", "cap", "factor", "max", "min", "peak", "reactive", "apparent", "state", "tdp"}
_RAILS = ("channel", "sensor", "domain")  # these may be parts of one GPU, so their numbers are not GPUs' indexes
_CHANNELS = ("uuid", "gpu", "gpu_id", "gpu_index", "device", "device_id", "index", "card", *_RAILS)
_YEAR_NS = 365 * 86_400 * 10**9
_FIRST_METER_NS = 40 * _YEAR_NS  # 2010
_SLOW_STEPS_S = (60, 120, 180, 300, 600)  # at which people log, unlike the 50, 100, 250 or 500 of milliseconds
_HOSTS = ("host", "hostname", "host_name", "node", "nodename", "node_name", "instance", "server")
_KINDS = {kind: kind for kind in get_args(SensorKind)} | {"package": "cpu", "pkg": "cpu", "dram": "memory"}
_NVML = "nvml"  # as a kind: a GPU's own sensor, which answers late, and not a meter beside it


@dataclass(frozen=True)
class _Subject:
    """What a series measures."""

    kind: str | None = None
    id: str | None = None


def recognises(source: Source, options: ReadOptions | None = None) -> bool:
    """Say whether a table has columns of time and power, by their names or as the options name them."""
    return bool(_header(source, options or ReadOptions()) or _is_json_lines(source, options or ReadOptions()))


def _fits(keys: Sequence[str], options: ReadOptions) -> bool:
    return bool(_time_column(keys, options) and _power_columns(keys, options))


def _is_json_lines(source: Source, options: ReadOptions) -> bool:
    """Say whether the file has a flat JSON object on each line, whose keys name a time and a power."""
    first = re.match(rb"\W*(\{[^{}\[\n]*\})\s*\{", source.head)
    return bool(
        first
        and _fits([key(name) for name in re.findall(r'"([^"]*)"\s*:', first[1].decode(errors="replace"))], options)
    )


def _header(source: Source, options: ReadOptions) -> Header | None:
    header = find_header_above_numbers(source, lambda keys: _fits(keys, options))
    if header and _is_gpower(header):
        # gpowerSAMPLER's file of utilisation has the header of its power file, but three cells a row.
        below = source.head.splitlines()[header.line + 1 : header.line + 2]
        if below and below[0].rstrip(b"; ").count(b";") == 2 and len(header.keys) == 2:
            return None
    return header


def _is_gpower(header: Header) -> bool:
    return "timestamp_us" in header.keys and any(name.startswith("power_measure") for name in header.keys)


def _time_column(keys: Sequence[str], options: ReadOptions) -> str | None:
    if options.time_column and key(options.time_column) in keys:
        return key(options.time_column)
    return time_column(keys)


def _power_columns(keys: Sequence[str], options: ReadOptions) -> list[str]:
    """List the columns of power, or failing those the counters of energy, or those named for a GPU alone."""
    if options.power_column and key(options.power_column) in keys:
        return [key(options.power_column)]
    drawn = [name for name in keys if not _NOT_DRAWN & set(name.split("_"))]
    power = [name for name in drawn if re.search("power|pwr", name) or unit_in_name(name, WATTS)]
    power = [name for name in power if not _is_energy(name)]
    energy = [name for name in drawn if "energy" in name and _is_energy(name) and "time" not in name]
    return power or energy or [name for name in keys if re.fullmatch(r"gpu_?\d+", name)]  # as a dashboard names them


def _is_energy(column: str) -> bool:
    return unit_in_name(column, JOULES) is not None


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each host in the table."""
    header = _header(source, options) or _header(source, ReadOptions())
    rows = read_table(source, header) if header else Json("").read(source, bool)
    if _is_gpower(rows.header):  # Options are meant for another file, unless they say which GPU it sampled.
        options = ReadOptions(sensor=options.sensor if _subject_of_option(options).kind in ("gpu", _NVML) else None)
    time = options.time_column or str(_time_column(rows.header.keys, options))
    rows = rows.with_values_in(time)
    used = {key(name) for name in (time, options.power_column or "")}
    return [
        replace(_capture(source, part, time, options), host=host) for host, part in split_by_host(rows, used).items()
    ]


def host_column(rows: TextTable, used: Collection[str]) -> str | None:
    """Find the column that names hosts, among those that are not `used` for something else."""
    return next((name for name in _HOSTS if name in rows and name not in used and not rows.missing(name).all()), None)


def split_by_host(rows: TextTable, used: Collection[str]) -> dict[str | None, TextTable]:
    """Split the rows by a column of hosts, if there is one besides those `used`."""
    if not (column := host_column(rows, used)):
        return {None: rows}
    rows = rows.with_values_in(column)
    hosts = rows.text(column)
    if len(hosts.categories) > max(len(rows) / 2, 1):
        raise TracemergeError(f"{rows.source}: column '{rows.name(column)}' does not hold hosts' names. Rename it.")
    return {host: rows.where(np.asarray(hosts == host)) for host in hosts.categories}


def _capture(source: Source, rows: TextTable, time: str, options: ReadOptions) -> Capture:
    gpower = _is_gpower(rows.header)
    times = rows.times(time, options.time_unit)
    if not (options.time_unit or rows.has_dates(time) or rows.unit_among(time, TIME_UNITS)):
        _require_unix_times(rows, time, times.ns)
    columns = [options.power_column] if options.power_column else _power_columns(rows.header.keys, options)
    used = {key(name) for name in (time, *columns)}
    channels, given = _channels(rows, times.ns, used), _subject_of_option(options)
    for _, chosen in channels:
        _require_one_series(rows.where(chosen), used)
    devices: list[Device] = []
    sensors, found = [], []
    for column, named in _subjects_of_columns(rows, columns).items():
        values = _values(rows, column, times.ns, [chosen for _, chosen in channels], options)
        for channel, chosen in channels:
            kind = given.kind or channel.kind or named.kind
            if kind in ("gpu", None) and (gpower or re.search("nvml|smi|draw", key(column))):
                kind = _NVML
            sensor = _sensor(_Subject(kind, channel.id or given.id or named.id), source.name, devices)
            sensors.append(replace(sensor, may_lag=kind in ("gpu", None) and given.kind is None))
            signal = "energy" if _is_energy(column) else "power"
            found.append(LogSeries(sensors[-1].id, signal, times.ns, values).where(chosen))
    unplaced = sum(sensor.kind == "gpu" and not sensor.devices for sensor in sensors)
    if len({sensor.id for sensor in sensors}) < len(sensors) or unplaced > 1:
        raise TracemergeError(
            f"{source.name} holds several series, and does not say which device each measures. Choose one with "
            "--power-column, sum those that are parts of one device, or number them by GPU in a column 'gpu'."
        )
    form = "gpowerSAMPLER" if gpower else "meter"
    warnings = list(rows.warnings)
    if any(sensor.may_lag for sensor in sensors):
        message = (
            f"{source.name} does not say what took its readings. They count as a GPU's, and any lag in them is found "
            "from the trace. Give --sensor gpu for a physical meter, nvml for the GPU's own, or cpu, memory or node."
        )
        warnings.append(Caveat("sensor_assumed", message))
    return Capture(
        source.name,
        form,
        clock=times.clock,
        devices=tuple(devices),
        sensors=tuple(sensors),
        readings=readings_table(source.name, found),
        warnings=tuple(warnings),
    )


def _require_unix_times(rows: TextTable, time: str, ns: Ints) -> None:
    """Refuse times with no unit that pass for Unix times only by their size.

    For some days after a boot, a steady clock in a finer unit has that size too. Its readings then seem to lie a
    thousand times as far apart as they do, and mostly in a year in which nobody measured them.
    """
    steps_s = np.diff(np.unique(ns)).astype(float) / SECOND
    in_microseconds = 1e15 <= rows.numbers(time)[0] < 1e16  # or in nanoseconds since boot, the commonest such clock
    if not len(steps_s) or ns[0] < EARLIEST_UNIX_NS or re.search("unix|epoch", key(time)):
        return
    step_s = float(np.median(steps_s))
    is_usual = step_s <= 5 or (not in_microseconds and (step_s <= 31 or np.isclose(step_s, _SLOW_STEPS_S, 0.02).any()))
    if not is_usual or not _FIRST_METER_NS < ns[0] < time_ns() + _YEAR_NS:
        raise TracemergeError(
            f"{rows.source}: column '{rows.name(time)}' states no unit. As Unix time, its readings would be "
            f"{text.seconds(step_s)} apart in {text.date(int(ns[0]))[:4]}, so it may count from a boot. "
            "Give --time-unit."
        )


def _channels(rows: TextTable, ns: Ints, used: Collection[str]) -> list[tuple[_Subject, Flags]]:
    """Return the rows of each device, where a column takes turns between several."""
    for column in (name for name in _CHANNELS if name in rows and name not in used):
        cells = rows.text(column)
        if 1 < len(cells.categories) <= len(rows) / 2:
            prefix = f"{column} " if column in _RAILS else ""
            named = {
                cell: _subject_in_name(cell)
                for cell in cells.categories
                if _subject_in_name(cell).kind and "-" not in cell
            }
            return [(named.get(cell, _Subject(None, prefix + cell)), cells == cell) for cell in cells.categories]
    if devices_in_turn(ns) > 1:
        raise TracemergeError(
            f"{rows.source} has several rows for each moment, and no column that tells them apart. If they are several "
            "devices, add a column 'device'. If they are one, write the times with more digits."
        )
    return [(_Subject(), np.ones(len(rows), bool))]


def _require_one_series(rows: TextTable, used: set[str]) -> None:
    """Refuse a column that goes round a few values, row by row, since it probably names several meters."""
    sample = rows.where(slice(2000))
    for position in (position for position, name in enumerate(rows.header.keys) if name not in used):
        turn = sample.text(position).codes
        count = int(turn.max()) + 1
        if 1 < count <= len(turn) / 4 and np.mean(turn[1:] != turn[:-1]) > 0.9 < np.mean(turn[count:] == turn[:-count]):
            raise TracemergeError(
                f"{rows.source}: column '{rows.name(position)}' takes turns between {count} values, as if the rows "
                "were of several meters. Name it 'device' or 'host' if they are, or else remove it."
            )


def _subject_of_option(options: ReadOptions) -> _Subject:
    if options.sensor is None:
        return _Subject()
    kind, _, name = options.sensor.partition(":")
    if kind.lower() not in (kinds := (*get_args(SensorKind), _NVML)):
        raise TracemergeError(f"--sensor {options.sensor} is no kind of sensor. Give {', '.join(kinds)}, or KIND:ID.")
    return _Subject(kind.lower(), name or None)


def _subject_in_name(name: str) -> _Subject:
    """Read from a name what it measures: `gpu1_power_w` is GPU 1's."""
    found = re.search(rf"(?:^|_)({'|'.join(_KINDS)})_?(\d{{1,3}})?(?:_|$)", key(name))
    return _Subject(_KINDS[found[1]], found[2]) if found else _Subject()


def _subjects_of_columns(rows: TextTable, columns: Sequence[str]) -> dict[str, _Subject]:
    """Say what each column measures. Several must each name a device, or they might be a total and its parts."""
    subjects = {column: _subject_in_name(column) for column in columns}
    distinct = set(subjects.values())
    total = any(one.id is None and other.id and one.kind == other.kind for one in distinct for other in distinct)
    if len(columns) > 1 and (len(distinct) < len(columns) or _Subject() in distinct or total):
        listed = ", ".join(f"'{rows.name(column)}'" for column in columns)
        raise TracemergeError(f"{rows.source} has several columns of power: {listed}. Choose with --power-column.")
    return subjects


def _values(rows: TextTable, column: str, ns: Ints, channels: Sequence[Flags], options: ReadOptions) -> Floats:
    if rows.missing(column).all():
        raise TracemergeError(f"{rows.source}: column '{rows.name(column)}' is empty. Choose with --power-column.")
    if not _is_energy(column):
        return rows.watts(column, options.power_unit)
    joules = rows.numbers(column) * JOULES[str(unit_in_name(column, JOULES))]
    if any((np.diff(joules[chosen]) < 0).sum() > max(2, chosen.sum() / 10) for chosen in channels):
        raise TracemergeError(
            f"{rows.source}: column '{rows.name(column)}' is not a running total of energy. Give a column of power."
        )
    mean_w = np.nansum(np.abs(np.diff(joules[channels[0]]))) / max(np.ptp(ns) / 1e9, 1e-9)
    return joules * rows.mega_factor(column, "MJ", mean_w)


def _sensor(subject: _Subject, source: str, devices: list[Device]) -> Sensor:
    """Make the sensor of a series. If it names a GPU, that is appended to `devices`."""
    stem, own = Path(source).name.split(".")[0], subject.kind == _NVML
    kind, name = cast(SensorKind, "gpu" if subject.kind in (None, _NVML) else subject.kind), subject.id or ""
    if kind != "gpu":
        return Sensor(name if name and not name.isdecimal() else f"{stem} {kind} {name}".strip(), kind, external=True)
    device = Device(
        uuid=canonical_uuid(name) if name.lower().startswith("gpu-") else None,
        pci_bus_id=canonical_bus(name),
        index=int(name) if name.isdecimal() else None,
    )
    if device == Device() and not own:
        return Sensor(name or stem, external=True)
    devices.append(replace(device, vendor="nvidia") if own else device)
    label = device.label if own else f"{stem} {device.label}"
    return Sensor(label, devices=(len(devices) - 1,), external=not own)
