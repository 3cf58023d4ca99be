"""Nsight Compute's CSV: the details page, a row for each metric, and the raw page, a column for each."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import COUNTERS, Floats, coded, group_ids, table
from tracemerge.model.counter_metrics import DURATION, SEPARATOR
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.readers.text.cells import BadCell, matches, plain_numbers
from tracemerge.readers.text.rows import Header, find_header, with_names
from tracemerge.readers.text.table import TextTable, read_table

_MOST_ABOVE = 1 << 24  # bytes above the header
_RULES = ("Rule Name", "Rule Type", "Rule Description", "Estimated Speedup Type", "Estimated Speedup")
# Every raw page lists hundreds of these, which describe the machine.
_NO_COUNTER = re.compile(r"(device__attribute_|numa__|nvlink__|c2clink__|profiler__)")
_LABELS = {
    "duration": DURATION,
    "executed instructions": "smsp__inst_executed.sum",
    "issued instructions": "smsp__inst_issued.sum",
}
_NVTX_COLUMNS = ("start_stop_range", "push_pop_range")
_MESSAGE = re.compile(r"(?s):(?:ASCII|UNICODE|REGISTERED):(.+)")  # a range with attributes repeats its name last
_NAMED = re.compile(r"(?s)(?:\d+:)?(?:<default domain>|(?:[^:]|::)*+):(.+)(?::[^:]*){6}")
_NUMBER = r"^[+\-−]?[.,]?\d[\d.,'\pZ]*([eE][+-]?\d+)?$"
_UNIT = re.compile(r"([numKMGTP]?)(byte|second|s|[hH]z|cycle|inst|sector|request)")
_PREFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BASE_NAMES = {"second": "s", "hz": "Hz"}


def recognises(source: Source) -> bool:
    """Say whether a file has Nsight Compute's columns."""
    return _header(source) is not None


def _header(source: Source) -> Header | None:
    """Find the header, also beyond the file's usual head: the program's output may stand above it, and it is long."""
    with source.path.open("rb") as file:
        start = file.read(_MOST_ABOVE)
    if (found := re.search(rb"(?i)process.id\b.*kernel.name.*", start)) and found.end() > len(source.head):
        source = replace(source, head=start[: found.end()])
    return find_header(source, with_names("ID", "Process ID", "Kernel Name"))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read each launch's counters, in base units."""
    rows = read_table(source, _header(source), ragged=True, units_row=False, unused=_RULES)
    rows, cells = _details(rows) if "Metric Name" in rows else _raw(rows)
    cells = cells.assign(shown=_numbers(rows, cells)).dropna(subset="shown")
    if not len(cells):
        raise TracemergeError(f"{source.name} holds no counters. Look in it for Nsight Compute's errors, and rerun it.")
    units = pd.Categorical(cells.unit)
    base, scale = zip(*map(_base_unit, units.categories), strict=True)
    row, scales = cells.row.to_numpy(), np.array(scale)[units.codes]
    counters = table(
        COUNTERS,
        launch=group_ids(rows.integers("Process ID"), rows.integers("ID"))[0][row],
        kernel=rows.text("Kernel Name")[row],
        region=_regions(rows)[row],
        metric=cells.metric,
        unit=coded(units.codes, base),
        value=cells.shown.to_numpy() * scales,
    )
    if (counters.unit[counters.metric == DURATION] != "s").any():
        raise TracemergeError(f"{source.name} gives no unit for its durations. Keep the units when you save it.")
    coarse = (scales > 1) & cells.shown.between(0, 0.5, "neither") & cells.metric.str.endswith(".sum")
    warnings = (*rows.warnings, *_warn_of_rounding(source, cells[coarse]))
    # One metric may be listed in several sections.
    counters = counters.drop_duplicates(["launch", "kernel", "metric", "unit"], ignore_index=True)
    return [Capture(source.name, "ncu", counters=counters, warnings=warnings)]


def _details(rows: TextTable) -> tuple[TextTable, pd.DataFrame]:
    """Return each value's `row`, `metric`, `unit` and `text`. Rows of advice name no metric."""
    rows = rows.where(~rows.missing("Metric Name")).with_values_in("ID", "Kernel Name")
    names = rows.text("Metric Name")
    metric = coded(names.codes, [_LABELS.get(name.lower(), name) for name in names.categories])
    columns = {"metric": metric, "unit": rows.text("Metric Unit"), "text": rows.text("Metric Value")}
    return rows, pd.DataFrame(columns).astype(str).assign(row=np.arange(len(rows)))


def _raw(rows: TextTable) -> tuple[TextTable, pd.DataFrame]:
    """Read a raw page. A row with no launch gives the units of those below it, which differ between joined files."""
    is_units = rows.missing("ID") & rows.missing("Kernel Name")
    units, launches = rows.where(is_units), rows.where(~is_units).with_values_in("ID", "Kernel Name")
    above = np.searchsorted(units.lines, launches.lines)
    frames = [
        pd.DataFrame(
            {
                "row": np.arange(len(launches)),
                "metric": name.lower(),
                "unit": np.array(["", *units.text(position)])[above],
                "text": np.asarray(launches.text(position)),
            }
        )
        for position, name in enumerate(rows.header.names)
        if re.fullmatch(r"[\w.]+__[\w.]+", name) and not _NO_COUNTER.match(name.lower())
    ]
    if not frames:
        raise TracemergeError(f"{rows.source} has no column of counters. Export it with `ncu --csv --page raw`.")
    return launches, pd.concat(frames, ignore_index=True)


def _numbers(rows: TextTable, cells: pd.DataFrame) -> Floats:
    """Parse the values. Settings such as `PolicySpread` are no counters, but a word with a unit is a fault."""
    texts = pa.array(cells.text.tolist(), pa.large_string())
    wanted = np.flatnonzero(matches(texts, _NUMBER) | (cells.unit != "").to_numpy())
    # A file may hold only counts such as 4,352. Its decimal mark is a point, unless a spreadsheet saved it again.
    others = pa.array(["0.5"] if rows.header.separator == "," else [], pa.large_string())
    values = np.full(len(cells), np.nan)
    try:
        plain, _ = plain_numbers(texts.take(wanted), lambda: others)
    except BadCell as bad:
        cell = cells.iloc[wanted[bad.row]]
        raise TracemergeError(
            f"{rows.source}, line {rows.lines[cell.row]}: {cell.text[:60]!r} for {cell.metric} {bad.why}."
        ) from None
    values[wanted] = np.asarray(plain.cast(pa.float64()))
    return values


def _base_unit(unit: str) -> tuple[str, float]:
    """Return a unit's base and factor: `Gbyte/s` is 1e9 `byte/s`, and `cycle/nsecond` is 1e9 `cycle/s`."""
    names, scale = [], 1.0
    for position, part in enumerate(unit.split("/")):
        found = _UNIT.fullmatch(part)
        names.append(_BASE_NAMES.get(found[2], found[2]) if found else part)
        scale *= _PREFIXES[found[1]] ** (-1 if position else 1) if found else 1
    return "/".join(names), scale


def _regions(rows: TextTable) -> pd.Categorical:
    """Name each launch's ranges. They are listed by domain and by sort, which is not always their nesting."""
    columns = [rows.text(at) for part in _NVTX_COLUMNS for at, key in enumerate(rows.header.keys) if part in key]
    if not columns:
        return coded(np.zeros(len(rows), np.int8), [""])
    stack, first = group_ids(*(column.codes for column in columns))
    return coded(stack, [SEPARATOR.join(n for column in columns for n in _range_names(column[row])) for row in first])


def _range_names(stack: str) -> Iterator[str]:
    """Parse `862 "domain:name:six:more:fields:of:the:range" "..."`, where names may hold colons and quotes."""
    for item in re.split(r'" +(?:\d+ +)?"', stack.partition('"')[2].removesuffix('"')):
        if message := _MESSAGE.search(item):
            yield message[1]
        elif named := _NAMED.fullmatch(item):
            yield named[1]


def _warn_of_rounding(source: Source, coarse: pd.DataFrame) -> Iterator[Caveat]:
    for cell in coarse.head(1).itertuples():
        yield Caveat(
            "counters_rounded",
            f"{source.name} rounds some counts to one or two digits, such as {cell.text} {cell.unit} of {cell.metric}, "
            "and the bounds do not allow for that. Export it with `--print-units base`.",
        )
