"""Any CSV of requests: when each began, gave its first token and ended, and its input and output tokens."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.columns import tables
from tracemerge.model.columns.tables import NONE, Flags, Floats
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.readers.text.cells import TIME_UNITS, Times
from tracemerge.readers.text.rows import find_header_above_numbers, key
from tracemerge.readers.text.table import TextTable, read_table, unit_symbol
from tracemerge.serving.logs import capture_of, with_labels

# Each column's names, without a unit of time and without the words of _ABOUT.
_NAMES = {
    "start": "start|started|sent|arrival|",
    "end": "end|ended|finish|finished|last_token",
    "latency": "latency|duration|e2e|e2e_latency",
    "first_token": "first_token",
    "ttft": "ttft|to_first_token|first_token_latency",
    "queue": "queue",
    "input_tokens": "(input|prompt)_(tokens|len|length)",
    "output_tokens": "(output|completion|generated)_(tokens|len|length)",
    "id": "id",
    "gpu": "gpu|gpu_(id|ids|index|uuid)",
    "status": "(http_|response_)?status(_code)?|outcome|finish_reason",
    "error": "error(_code|_message|_msg|_type)?|failed|rejected",
    "success": "success|successful|succeeded|ok",
}
_ABOUT = ("request", "time", "timestamp", "unix", "at", "in", "num")
_BAD_STATUS = r"(?i)[45]\d\d\b|.*(err|fail|reject|refus|denied|time.?out|timed.?out|abort|cancel|limit|incomplete)"
_NO = r"(?i)^(0(\.0*)?|false|f|no|n)$"
_NO_ERROR = rf"{_NO}|(|-|none|null|nan|n/a|ok|200)$"


def _columns(keys: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for own in reversed(keys):
        name = "_".join(word for word in own.split("_") if word not in _ABOUT and unit_symbol(word) not in TIME_UNITS)
        if name or own.startswith("timestamp"):
            found |= {column: own for column, names in _NAMES.items() if re.fullmatch(names, name)}
    return found


def _fits(keys: Sequence[str]) -> bool:
    return {"input_tokens", "output_tokens"} <= _columns(keys).keys()


def recognises(source: Source) -> bool:
    """Say whether a table has columns of input and output tokens."""
    return find_header_above_numbers(source, _fits) is not None


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read each row as one request."""
    header = find_header_above_numbers(source, _fits)
    named = _columns(header.keys if header else ())
    if "start" not in named or not {"end", "latency"} & named.keys():
        raise TracemergeError(
            f"{source.name} does not say when each request began and ended, so it cannot be set against the power. "
            "Add the columns start_s, first_token_s and end_s, in Unix time."
        )
    used = {*named.values(), *map(key, options.labels)}
    rows = read_table(source, header, unused=set(header.keys if header else ()) - used).with_values_in()
    start_s, starts = _seconds(rows, named["start"], options.time_unit)

    def since_start(moment: str, duration: str) -> Floats:
        if moment not in named:
            return _duration(rows, named[duration], options.time_unit) if duration in named else start_s * np.nan
        seconds, times = _seconds(rows, named[moment], options.time_unit)
        if times.kind == starts.kind or not len(times.ns):
            return np.round(seconds - start_s, 6)
        raise TracemergeError(
            f"{source.name}: '{rows.name(named['start'])}' and '{rows.name(named[moment])}' are not on one clock. "
            f"Write both alike, or name a time that counts from the start '{duration}_s'."
        )

    columns = {
        "end_s": start_s + since_start("end", "latency"),
        "first_token_s": since_start("first_token", "ttft"),
        "queue_s": since_start("", "queue"),
        "name": rows.text(named["id"]) if "id" in named else "",
        "failed": _flag_failures(rows, named),
    } | {count: rows.integers(named[count], NONE) for count in ("input_tokens", "output_tokens")}
    capture = capture_of(source.name, "requests", starts.clock, rows.warnings, start_s, **columns)  # type: ignore[arg-type]
    labels: dict[str, Any] = {label: rows.text(label) for label in options.labels if label in rows}
    if "gpu" in named:
        given = rows.text(named["gpu"])
        labels["gpu"] = pd.Categorical(np.where(rows.missing(named["gpu"]), "", given))
    return [with_labels(capture, labels, options)]


def _flag_failures(rows: TextTable, columns: dict[str, str]) -> Flags:
    """Flag the requests that went wrong, by a column of statuses, of errors or of successes."""

    def matching(column: str, pattern: str, absent: bool = False) -> Flags:
        if column not in columns:
            return np.full(len(rows), absent)
        return tables.named(pd.Series(rows.text(columns[column])), pattern)

    return matching("status", _BAD_STATUS) | matching("success", _NO) | ~matching("error", _NO_ERROR, absent=True)


def _seconds(rows: TextTable, column: str, unit: str | None) -> tuple[Floats, Times]:
    """Read times, with NaN for an empty cell. The option may be meant for a meter's file, so it only fills in."""
    filled, seconds = ~rows.missing(column), np.full(len(rows), np.nan)
    known = rows.where(filled)
    stated = None if known.has_dates(column) else known.unit_among(column, TIME_UNITS)
    times = known.times(column, stated or unit)
    seconds[filled] = times.ns / 1e9
    return seconds, times


def _duration(rows: TextTable, column: str, unit: str | None) -> Floats:
    if not (unit or rows.unit_among(column, TIME_UNITS)):
        name = rows.name(column)
        raise TracemergeError(f"{rows.source}: column '{name}' states no unit. Name it '{name}_s' or '{name}_ms'.")
    return _seconds(rows, column, unit)[0]
