"""The terms in which `known_logs` describes a tool's power log, and the layouts that turn a log's text into a table.

Patterns for columns match whole names, as `rows.key` writes them.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.readers import documents
from tracemerge.readers.source import HEAD_BYTES, Source
from tracemerge.readers.text.cells import matches
from tracemerge.readers.text.rows import Fits, Header, find_header, rows_dropped, split
from tracemerge.readers.text.table import TextTable, read_table, table_from_columns, table_text, time_column

_CLOCK = r"\d\d:\d\d:\d\d(?:\.\d+|,\d{9})?"
_STAMP = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T _])?{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?|[12]\d{{9}}(?:\.\d+|\d{{3}}|\d{{9}})?"
_DATE = rf"[A-Z][a-z]{{2}},? [\w ]{{5,12}} {_CLOCK}[\w +-]{{0,14}}"  # as `date` prints it
_STAMPED = rf"^[ \t]*(?:(?P<alone>{_DATE})\s*$|\[?(?P<before>{_STAMP})\]?(?:[,;\s]\s*|$))"


@dataclass(frozen=True)
class Column:
    """The columns that hold one signal. In a table with a column for each GPU, the group `gpu` is its number."""

    pattern: str
    signal: str = "power"
    factor: float = 1.0  # to SI units. With none, a unit of power that the file states is followed
    sensor: Sensor | None = None  # what it measures, if not a GPU. With no id, it takes the column's name

    @property
    def is_reading(self) -> bool:
        """Whether the column holds power or energy."""
        return self.signal in (*POWER_SIGNALS, "energy")


class Layout(Protocol):
    """How a log's text becomes a table. `fits` tells the tool's header from others."""

    def recognises(self, source: Source, fits: Fits) -> bool:
        """Say whether a file is laid out this way."""

    def read(self, source: Source, fits: Fits) -> TextTable:
        """Make a table of the whole file, whose rows keep the file's own line numbers."""


@dataclass(frozen=True)
class PowerLog:
    """One tool's log, in one layout."""

    tool: str  # the `format` of its captures
    layout: Layout
    remedy: str  # a sentence on how to get a log that can be read
    marks: tuple[str, ...] = ()  # columns that together show a table to be this tool's
    columns: tuple[Column, ...] = ()  # of those that give one sensor the same signal, the first with values is read
    identity: Mapping[str, str] = field(default_factory=dict)  # columns by fact: index, uuid, bus, serial, name, driver
    vendor: str | None = None
    time: str | None = None  # the column of times, if its name is the tool's own
    time_unit: str | None = None  # of times that are not Unix times, whose size gives it
    may_lack_times: bool = False  # the tool itself writes none, and reads at a steady interval
    cap: str | None = None  # the column of the power limit
    sparse: bool = False  # rows may lack values, or repeat others' moments
    refusal: str | None = None  # why no such file can be read

    def fits(self, keys: Sequence[str]) -> bool:
        """Say whether a header is this tool's."""
        return all(column_named(keys, mark) for mark in self.marks)


def column_named(keys: Sequence[str], pattern: str | None) -> str | None:
    """Return the first column whose name matches a pattern."""
    return next((key for key in keys if pattern and match_name(pattern, key)), None)


def match_name(pattern: str, key: str) -> re.Match[str] | None:
    """Match a column's whole name, however its words are separated."""
    return re.fullmatch(pattern.replace("_", ""), key.replace("_", ""))


def _text(head: bytes) -> str:
    return "\n".join(head.decode("utf-8-sig", "replace").splitlines()) + "\n"


def _lines(text: str) -> pa.Array:
    return pc.split_pattern(pa.array([text], pa.large_string()), "\n").values


@dataclass(frozen=True)
class Table:
    """A header and rows. If it has no column of times, a shell may have put one before each line or each call."""

    rewrites: Mapping[str, str] = field(default_factory=dict)  # patterns in a line, and what makes a table of them

    def recognises(self, source: Source, fits: Fits) -> bool:
        return bool(find_header(source, fits) or find_header(_without_first_stamps(source), fits))

    def read(self, source: Source, fits: Fits) -> TextTable:
        header = find_header(source, fits)
        timed = header is not None and time_column(header.keys, strict=True) is not None
        if timed and not self.rewrites:
            return read_table(source, header)
        lines = _lines(table_text(source))
        stamps, lines = (None, lines) if timed else _split_stamps(lines)
        for pattern, replacement in self.rewrites.items():
            lines = pc.replace_substring_regex(lines, pattern, replacement)
        text = "\n".join(lines.to_pylist())
        rows = read_table(source, find_header(replace(source, head=text[:HEAD_BYTES].encode()), fits), content=text)
        if stamps is None or stamps.null_count == len(stamps):
            return rows
        return rows.with_column("timestamp", stamps.take(rows.lines - 1))


def _without_first_stamps(source: Source) -> Source:
    """Take a stamp off the first lines, where it would hide a header."""
    first = b"\n".join(source.head.splitlines()[:20]).decode("utf-8-sig", "replace")
    return replace(source, head=re.sub(_STAMPED, "", first, flags=re.MULTILINE).encode())


def _split_stamps(lines: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the time at or above each line, and the lines without those times."""
    stamps = pc.binary_join_element_wise(*pc.extract_regex(lines, _STAMPED).flatten(), pa.scalar("", lines.type))
    return pc.fill_null_forward(stamps), pc.replace_substring_regex(lines, _STAMPED, "")


@dataclass(frozen=True)
class Headerless:
    """A CSV whose cells show what its columns are."""

    first_line: str
    names: Callable[[pd.DataFrame], list[str]]  # is given the first rows

    def recognises(self, source: Source, fits: Fits) -> bool:
        return bool(re.match(self.first_line, _text(source.head[:4096]).lstrip()))

    def read(self, source: Source, fits: Fits) -> TextTable:
        lines = _text(source.head).splitlines()[: -1 if len(source.head) >= HEAD_BYTES else None]
        first = [split(line, ",") for line in lines if line.strip(", ")]
        names = self.names(pd.DataFrame([row for row in first if len(row) == len(first[0])]))
        return read_table(source, Header.from_names(names), units_row=False)


@dataclass(frozen=True)
class Lines:
    """Records in which each value stands beside its name.

    A field's pattern has one group, for the value. It also takes what ends the value, so that one cut short is missing.
    """

    signature: str  # is found among the file's first lines
    record: str = ""  # is found in a record's first line
    fields: Mapping[str, str] = field(default_factory=dict)
    continued: str | None = None  # is found in a record's further lines
    above: Mapping[str, str] = field(default_factory=dict)  # fields that hold for all records below them
    listed: str | None = None  # fields whose names vary, with {} for the name

    def recognises(self, source: Source, fits: Fits) -> bool:
        return bool(re.search(self.signature, _text(source.head[:4096]), re.MULTILINE))

    def read(self, source: Source, fits: Fits) -> TextTable:
        lines = _lines(table_text(source))
        opens = matches(lines, self.record)
        starts = np.flatnonzero(opens)
        breaks = np.cumsum(opens | ~matches(lines, self.continued)) if self.continued else np.arange(len(lines))
        record = pd.Index(breaks[starts]).get_indexer(pd.Index(breaks))
        fields = dict(self.fields)
        if self.listed:
            names = re.findall(self.listed.format(r"([A-Z]\w*)"), _text(source.head), re.MULTILINE)
            fields |= {name: self.listed.format(name) for name, *_ in names}
        columns = {name: pc.fill_null_forward(_extract(lines, one)).take(starts) for name, one in self.above.items()}
        for name, pattern in fields.items():
            values = _extract(lines, pattern)
            at = np.flatnonzero(np.asarray(values.is_valid()) & (record >= 0))
            if len(at):
                row = np.full(len(starts), -1)
                row[record[at[::-1]]] = at[::-1]  # the first in each record
                columns[name] = values.take(pa.array(row, mask=row < 0))
        return table_from_columns(source.name, starts + 1, columns, [])


def _extract(lines: pa.Array, pattern: str) -> pa.Array:
    """Return what the pattern's one group matches, or null. A date that begins with the month gets its year first."""
    values = pc.extract_regex(lines, re.sub(r"(?<!\\)\((?!\?)", "(?P<value>", pattern, count=1)).flatten()[0]
    return pc.replace_substring_regex(values, r"^(\d\d)-(\d\d)-(\d{4}) ", r"\3-\1-\2 ")


@dataclass(frozen=True)
class Json:
    """Objects, or lists of them, one after another. A column is named by the keys that lead to it."""

    signature: str
    inside: str | None = None  # the key under which some versions put the list

    def recognises(self, source: Source, fits: Fits) -> bool:
        head = _text(source.head)
        return bool(re.match(r"\s*(.{0,80}\n)?\s*[\[{]", head) and re.search(self.signature, head))

    def read(self, source: Source, fits: Fits) -> TextTable:
        text = source.text()
        opening = re.search(r"^\s*[\[{]", text, re.MULTILINE)  # a banner may stand above it
        lines, records, damaged = [], [], []
        for line, document in documents.documents(text, opening.start() if opening else 0):
            listed = document.get(self.inside, [document]) if isinstance(document, dict) else None
            if isinstance(listed, list):
                lines += [line] * len(listed)
                records += [dict(_leaves(one)) for one in listed]
            else:
                damaged.append(line)
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: pa.array([record.get(name) for record in records], pa.large_string()) for name in names}
        caveats = [rows_dropped(source.name, np.unique(damaged), "damaged or cut off")] if damaged else []
        return table_from_columns(source.name, np.array(lines, np.int64), columns, caveats)


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and "value" in value:
        yield from _leaves(value["value"], path, depth + 1)
    elif isinstance(value, dict) and depth < 4:
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}".lstrip("."), depth + 1)
    elif isinstance(value, str | int | float):
        yield ascii(path)[1:-1], ascii(str(value))[1:-1]
