"""Any CSV of intervals: a start, an end or a duration, and perhaps a name."""

import re
from collections.abc import Sequence

import numpy as np

from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import WORK, Ints, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.readers.text.cells import TIME_UNITS, Times
from tracemerge.readers.text.rows import find_header_above_numbers
from tracemerge.readers.text.table import TextTable, read_table, unit_in_name, unit_symbol

_START = "(t|time)?(start|begin)(ed|s)?(time|timestamp|ns|us|ms)?|t0"
_END = "(t|time)?(end|stop|finish)(ed|s)?(time|timestamp|ns|us|ms)?|t1"
_DURATION = "duration(ns|us|ms)?|dur|elapsed"
_ABOUT_TIME = "t|ts|time|timestamp|date|datetime|at|unix|epoch|utc|local|kernel|gpu|in"
_NAMES = ("name", "kernel_name", "kernelname", "kernel", "label", "region", "phase", "event", "function")
_DEVICES = ("device", "device_id", "gpu", "gpu_id")


def recognises(source: Source) -> bool:
    """Say whether a table has columns for a start, and for an end or a duration."""
    return find_header_above_numbers(source, _fits) is not None


def _column(keys: Sequence[str], word: str) -> str | None:
    """Return the column named by this word and nothing but words for times: `start_unix_us`, but not `start_energy`."""
    for key in keys:
        rest = [w for w in key.split("_") if not re.fullmatch(_ABOUT_TIME, w) and unit_symbol(w) not in TIME_UNITS]
        if len(rest) == 1 and re.fullmatch(word, rest[0]):
            return key
    return None


def _fits(keys: Sequence[str]) -> bool:
    if {"instance", "pid", "cmd"} <= set(keys):  # the list of processes in an Omnistat export
        return False
    return bool(_column(keys, _START) and (_column(keys, _END) or _column(keys, _DURATION)))


def read_spans(rows: TextTable, start: str, end: str, unit: str | None = None) -> tuple[TextTable, Times, Ints]:
    """Return the rows that have both times in order, with their starts and ends. `end` may name a duration."""
    rows = rows.with_values_in(start, end)
    starts = rows.times(start, _unit(rows, start, end, unit))
    if _column([end], _DURATION):
        stated = rows.unit_among(end, TIME_UNITS) or _unit(rows, start, end, unit)
        if rows.has_dates(end) or not (stated := stated or unit_in_name(start, TIME_UNITS)):
            raise TracemergeError(f"{rows.source}: column '{rows.name(end)}' states no unit. Give --time-unit.")
        ends: Ints = starts.ns + rows.times(end, stated).ns
    else:
        until = rows.times(end, _unit(rows, end, start, unit))
        if until.kind != starts.kind:
            raise TracemergeError(
                f"{rows.source}: '{rows.name(start)}' and '{rows.name(end)}' are not on one clock. Write both alike."
            )
        ends = until.ns
    backwards = ends < starts.ns
    if backwards.all():
        raise TracemergeError(f"{rows.source}: every row ends before it starts. Check the columns and their units.")
    kept = Times(starts.ns[~backwards], starts.kind, starts.resolution_ns)
    return rows.without(backwards, "an end before the start"), kept, ends[~backwards]


def _unit(rows: TextTable, column: str, other: str, given: str | None) -> str | None:
    """Find a time column's unit: its own, else the option's, else the `other` column's.

    The option does not outrank the file here, since it may be meant for a meter's file in the same merge.
    """
    if rows.has_dates(column):
        return given
    stated = rows.unit_among(column, TIME_UNITS)
    return stated or given or (None if _column([other], _DURATION) else unit_in_name(other, TIME_UNITS))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read each row as a time in which a GPU was busy."""
    header = find_header_above_numbers(source, _fits)
    keys = header.keys if header else ()
    start, end = _column(keys, _START), _column(keys, _END) or _column(keys, _DURATION)
    name = next((key for key in _NAMES if key in keys), None)
    device = next((key for key in _DEVICES if key in keys), None)
    rows = read_table(source, header, unused=set(keys) - {start, end, name, device})
    rows, starts, ends = read_spans(rows, str(start), str(end), options.time_unit)
    numbers, devices = np.zeros(len(rows), np.int16), [Device()]
    if device and len((listed := rows.text(device)).categories) > 1:
        numbers = np.asarray(listed.codes)
        devices = [Device(ordinal=int(cell) if cell.isdecimal() else n) for n, cell in enumerate(listed.categories)]
    names = rows.text(name, "interval") if name else "interval"
    work = table(WORK, start_ns=starts.ns, end_ns=ends, name=names, kind="interval", device=numbers)
    return [
        Capture(source.name, "intervals", clock=starts.clock, devices=(*devices,), work=work, warnings=rows.warnings)
    ]
