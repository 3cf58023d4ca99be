"""The Kokkos energy profiler's CSV files. Its versions differ in their headers, and in whether they fence."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import RANGES, UNNAMED, Flags, Ints, coded, group_ids, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor, SensorKind
from tracemerge.model.options import ReadOptions
from tracemerge.readers.readings import LogSeries, readings_table
from tracemerge.readers.source import Source
from tracemerge.readers.text import meter
from tracemerge.readers.text.intervals import read_spans
from tracemerge.readers.text.rows import find_header, key, with_names
from tracemerge.readers.text.table import TextTable, read_table

_PREFIXED = re.compile(
    r"(.+)-(\d{1,9})[-_](nvml|variorum|timing_data|power|kernels|regions|deepcopies|gpu_power)", re.IGNORECASE
)
_TOTALS = ("type", "name", "duration_seconds", "device_0_energy_joules")
_MS = "start_time_epoch_ms"
# By start column: its end column, and the others that show the file to be this tool's.
_EVENT_LAYOUTS = {
    _MS: ("end_time_epoch_ms", set()),
    "start_time_epoch_ns": ("end_time_epoch_ns", set()),
    "start_timestamp_epoch_ns": ("end_timestamp_epoch_ns", set()),
    "start_time_ns": ("end_time_ns", {"duration_ns"}),
    "start_ns": ("end_ns", {"id", "parent_id", "category"}),
}
_UNUSED = ("duration_ms", "duration_ns", "kernel_id", "average_power_w")
# By time column, the column of power that goes with it. A bare `timestamp` is in milliseconds.
_POWER_LAYOUTS = {
    "timestamp_epoch_ms": "power_watts",
    "timestamp_epoch_ns": "power_watts",
    "timestamp_nanoseconds": "power_watts",
    "timestamp_system_epoch_ms": "nvml_power_watts",
    "time_relative_ms": "power_watts",
    "time_epoch_ns": "power_w",
    "timestamp_ns": "power_watts",
    "timestamp": "power_watts",
}
_PER_GPU = re.compile(r"device_(\d{1,3})_power_watts")
_DOMAINS: dict[str, SensorKind] = {"gpu": "gpu", "cpu_pkg": "cpu", "cpu_dram": "memory", "node": "node"}


def recognises(source: Source) -> bool:
    """Say whether a table has one of the tool's headers."""
    return any(find_header(source, fits) for fits in (_fits_events, _fits_power, with_names(*_TOTALS)))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read one of a run's files: its events, which the host timed, or its power."""
    where = _origin(source.original)
    if find_header(source, _fits_events):
        capture = replace(_read_events(source, where.pid), processes={where.pid: Process(where.program, where.rank)})
    elif find_header(source, _fits_power):
        if where.host is None and _might_be_a_meter(source, options):
            return meter.read(source, options)
        capture = _read_power(source)
    else:
        message = (
            f"{source.name} holds no times, so its rows cannot be nested or set against power, and their sum would "
            "count nested energy twice. It was not used. Merge the run's _regions.csv with a power log."
        )
        capture = Capture(source.name, "kokkos", warnings=(Caveat("no_times", message),))
    return [replace(capture, host=where.host)]


@dataclass(frozen=True)
class _Origin:
    host: str | None = None
    pid: int = 0
    rank: int | None = None
    program: str | None = None


def _origin(path: Path) -> _Origin:
    """Find the writer from a name that begins `<host>-<pid>`, or from a `rank_<N>` folder and its metadata.json."""
    if found := _PREFIXED.match(path.name):
        return _Origin(found[1], int(found[2]))
    folder = re.fullmatch(r"rank_(\d{1,9})", path.absolute().parent.name)
    rank, host, program = int(folder[1]) if folder else None, None, None
    with suppress(OSError, ValueError, RecursionError):  # the file is optional
        about = json.loads(path.with_name("metadata.json").read_bytes())
        if isinstance(about, dict) and "spec_version" in about:
            host, program = (str(about[key]) if about.get(key) else None for key in ("hostname", "app_name"))
            rank = int(about["mpi_rank"]) if re.fullmatch(r"\d{1,9}", str(about.get("mpi_rank"))) else rank
    return _Origin(host, rank or 0, rank, program)  # with no pid on record, the rank tells processes apart


def _start(keys: Sequence[str]) -> str | None:
    return next(
        (start for start, (end, more) in _EVENT_LAYOUTS.items() if {"name", start, end, *more} <= set(keys)), None
    )


def _fits_events(keys: Sequence[str]) -> bool:
    return _start(keys) is not None


def _read_events(source: Source, pid: int) -> Capture:
    rows = read_table(source, find_header(source, _fits_events), loose="name", unused=_UNUSED)
    start = str(_start(rows.header.keys))
    file = Path(source.name).name.lower()
    if not len(rows):
        empty = Caveat("no_rows", f"{source.name} has no rows. If the program had such events, run it to its end.")
        return Capture(source.name, "kokkos", warnings=(*rows.warnings, empty))
    if "type" in rows or "category" in rows:
        rows = rows.with_values_in("type" if "type" in rows else "category")
    rows, starts, ends = read_spans(rows, start, _EVENT_LAYOUTS[start][0])
    region = _is_region(rows, file)
    # The one writer that turns fences off is also the only one that puts whole milliseconds of all types in one file.
    fenced = start != _MS or (not region.any() and ("kernels" in file or "type" not in rows))
    order, nudge = _parents_first(rows, starts.ns, ends, region, split=fenced or "type" not in rows)
    capture = Capture(
        source.name,
        "kokkos",
        clock=Clock(starts.kind if start == "start_time_ns" else "unix", resolution_ns=10**6 if start == _MS else 1),
        ranges=table(
            RANGES,
            start_ns=(starts.ns - nudge)[order],
            end_ns=(ends - nudge)[order],
            name=rows.text("name", UNNAMED)[order],
            role=coded(region[order].astype(np.int8), ["kernel" if fenced else "launch", "region"]),
            pid=pid,
            tid=pid,
        ),
    )
    if "start_energy_mj" in rows and "end_energy_mj" in rows:
        capture = _with_counter(capture, rows, np.concatenate([starts.ns, ends]))
    return replace(capture, warnings=rows.warnings)


def _is_region(rows: TextTable, file: str) -> Flags:
    for column in ("type", "category"):
        if column in rows:
            types = rows.text(column)
            return np.asarray(types.categories.str.contains("region", case=False)[types.codes], bool)
    return np.full(len(rows), "copies" not in file)


def _parents_first(rows: TextTable, start: Ints, end: Ints, region: Flags, split: bool) -> tuple[Ints, Ints]:
    """Recover from the order of rows the nesting that times in whole milliseconds have lost.

    Returns an order in which the outer of two equal spans comes first, and the nanoseconds to take off each row. That
    is 1 for a region of no length that belongs in the region which closes at its time, not in the one which opens.
    `split` says that each type of row has a file of its own, in which rows are written as they end.
    """
    position = np.arange(len(start))
    if "parent_id" in rows:
        return np.argsort(rows.integers("id"), kind="stable"), np.zeros(len(start), np.int64)
    by_start, by_end = (bool((np.diff(times[region]) >= 0).all()) for times in (start, end))
    in_end_order = split if by_start == by_end else by_end
    lasting, instant = region & (end > start), region & (end == start)
    if in_end_order:  # it was written before a region that had opened earlier was
        closing = pd.Series(position[lasting]).groupby(end[lasting]).max().reindex(start).to_numpy()
        return position[::-1], (instant & (position < closing)).astype(np.int64)
    opening = pd.Series(position[lasting]).groupby(start[lasting]).min().reindex(start).to_numpy()
    return position, (instant & (position < opening) & by_start).astype(np.int64)


def _with_counter(capture: Capture, rows: TextTable, ns: Ints) -> Capture:
    """Add GPU 0's energy counter, which this writer reads at both ends of every row. It writes 0 if that fails."""
    joules = np.concatenate([rows.numbers("start_energy_mj"), rows.numbers("end_energy_mj")]) / 1e3
    device = Device(index=0, vendor="nvidia")
    sensor = Sensor(device.label, devices=(0,))
    series = LogSeries(sensor.id, "energy", ns, np.where(joules > 0, joules, np.nan))
    readings = readings_table(rows.source, [series.where(np.argsort(ns, kind="stable"))])
    return replace(capture, devices=(device,), sensors=(sensor,), readings=readings)


def _time(keys: Sequence[str]) -> str | None:
    per_gpu = any(_PER_GPU.fullmatch(name) for name in keys)
    found = next((time for time, power in _POWER_LAYOUTS.items() if time in keys and (power in keys or per_gpu)), None)
    return None if found == "timestamp_ns" and not {"domain", "device_id"} <= set(keys) else found


def _fits_power(keys: Sequence[str]) -> bool:
    return _time(keys) is not None


def _might_be_a_meter(source: Source, options: ReadOptions) -> bool:
    """Say whether `timestamp,power_watts` may be anyone's. It is this tool's only with Unix ms and no other column."""
    rows = read_table(source, find_header(source, _fits_power))
    if _time(rows.header.keys) != "timestamp" or "power_watts" not in rows:
        return False
    if len(rows.header.keys) > 2 or rows.has_dates("timestamp") or options.sensor or options.time_unit:
        return True
    return not 1e12 <= rows.with_values_in("timestamp").numbers("timestamp")[0] < 4e12


def _read_power(source: Source) -> Capture:
    rows = read_table(
        source, find_header(source, _fits_power), unused=["energy_joules", "nvml_integrated_energy_joules"]
    )
    time = str(_time(rows.header.keys))
    rows = rows.with_values_in(time, *(column for column in ("domain", "device_id") if column in rows))
    times = rows.times(time, "ms" if time == "timestamp" else None)
    devices: list[Device] = []
    sensors, found = [], []
    for column, chosen, kind, number in _parts(rows, _POWER_LAYOUTS[time]):
        if number is None:
            sensor = Sensor("all GPUs")
        elif kind == "gpu":
            # Variorum also serves other vendors, and its files do not say which.
            devices.append(Device(index=number, vendor=None if time == "timestamp_nanoseconds" else "nvidia"))
            sensor = Sensor(devices[-1].label, devices=(len(devices) - 1,))
        else:
            sensor = Sensor("node" if kind == "node" and not number else f"{kind} {number}", kind)
        sensors.append(sensor)
        found.append(LogSeries(sensor.id, "power", times.ns, rows.watts(column)).where(chosen))
    if any(sensor.id == "node" for sensor in sensors):
        sensors = [Sensor(s.id, s.kind, s.devices, None if s.kind == "node" else "node") for s in sensors]
    is_epoch = time not in ("timestamp_nanoseconds", "time_relative_ms") and not rows.has_dates(time)
    clock = Clock("unix" if is_epoch else times.kind, resolution_ns=min(times.resolution_ns, 10**6))
    capture = Capture(source.name, "kokkos", clock=clock, devices=(*devices,), sensors=(*sensors,))
    return replace(capture, readings=readings_table(source.name, found), warnings=rows.warnings)


def _parts(rows: TextTable, column: str) -> Iterator[tuple[str, Flags, SensorKind, int | None]]:
    """Return each sensor's column, rows, kind and number."""
    everywhere = np.ones(len(rows), bool)
    if per_gpu := [found for name in rows.header.keys if (found := _PER_GPU.fullmatch(name))]:
        yield from ((found[0], everywhere, "gpu", int(found[1])) for found in per_gpu)
    elif "device_id" not in rows:
        yield column, everywhere, "gpu", None
    else:
        numbers = rows.integers("device_id")
        written = rows.text("domain") if "domain" in rows else coded(np.zeros(len(rows), np.int8), ["gpu"])
        domains = coded(np.asarray(written.codes), [key(name) for name in written.categories])
        owner, first = group_ids(numbers, np.asarray(domains.codes))
        for group, row in enumerate(first):
            if (domain := str(domains[row])) not in _DOMAINS:
                raise TracemergeError(
                    f"{rows.source}, line {rows.lines[row]}: '{written[row]}' is not a domain that tracemerge knows. "
                    f"Keep only rows of {', '.join(_DOMAINS).upper()}."
                )
            yield column, owner == group, _DOMAINS[domain], int(numbers[row])
