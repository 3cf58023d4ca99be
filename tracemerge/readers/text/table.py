"""The table that every reader of CSV and its like works with. A column gives its values, or an error with the line.

    rows = read_table(source, find_header(source, with_names("Kernel_Name", "Start_Timestamp")))
    names, starts = rows.text("Kernel_Name"), rows.integers("Start_Timestamp")
    return [Capture(..., warnings=rows.warnings)]

Columns are given by position, or by their name in any spelling.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tracemerge.model.columns.tables import Flags, Floats, Ints, coded
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.source import HEAD_BYTES, Source
from tracemerge.readers.text import cells
from tracemerge.readers.text.cells import TIME_UNITS, Times, matches
from tracemerge.readers.text.rows import Header, Rows, key, rows_dropped

Column = str | int
WATTS = {"w": 1.0, "mw": 1e-3, "uw": 1e-6, "kw": 1e3, "megawatts": 1e6}
JOULES = {"j": 1.0, "mj": 1e-3, "uj": 1e-6, "kj": 1e3, "wh": 3600.0, "kwh": 3.6e6}
_PREFIXES = {"": "", "kilo": "k", "milli": "m", "micro": "u", "nano": "n", "m": "m", "u": "u", "n": "n"}
_SYMBOLS = {"millis": "ms", "micros": "us", "nanos": "ns"} | {
    prefix + word + plural: short + word[0]
    for prefix, short in _PREFIXES.items()
    for word in ("watt", "joule", "second", "sec")
    for plural in ("", "s")
}
_LEAST_W, _MOST_W = 0.5, 5e4  # what a device or a node can draw
_TIME_NAMES = ("timestamp", "datetime", "time", "unix", "epoch", "ts", "t", "elapsed", "seconds", "date")  # best first
_TIME_WORDS = {*_TIME_NAMES, *TIME_UNITS, "utc", "local", "iso", "wall", "sample", "stamp", "sec"}
_ISO_COMMA = re.compile(r"(\d\d:\d\d:\d\d),(?=\d{9}[+-]\d\d)")  # `date --iso-8601=ns` puts one before the fraction


def read_table(
    source: Source,
    header: Header | None,
    *,
    ragged: bool = False,
    loose: str | None = None,
    unused: Collection[str] = (),
    units_row: bool = True,
    content: str | None = None,
) -> "TextTable":
    """Read the rows below a header. There may be none.

    Args:
        ragged: Rows may be shorter than the header.
        loose: A column that its writer does not quote, and which therefore takes a row's surplus cells.
        unused: Columns that the caller ignores, so that a file which is cut off in one loses no row.
        units_row: A row of units may follow the header.
        content: The text to read in place of the file's, line for line.
    """
    if header is None:
        raise TracemergeError(f"{source.name} has no header. Add one above the data.")
    content = table_text(source) if content is None else content
    rows = Rows(source.name, content, header, ragged=ragged, loose=header.position(loose) if loose else None)
    units = rows.take_units() if units_row else []
    if header.keys[-1] not in map(key, unused):
        rows.check_last_cell()
    rows.drop_totals()
    return TextTable(source.name, header, rows.lines, rows.cells, rows.warnings, tuple(units))


def table_text(source: Source) -> str:
    """Read a table's whole text, without the comma that some `date` commands write inside a time."""
    content = source.text()
    return _ISO_COMMA.sub(r"\1.", content) if _ISO_COMMA.search(content, 0, HEAD_BYTES) else content


def table_from_columns(
    source: str, lines: Ints, columns: Mapping[str, pa.Array], warnings: list[Caveat]
) -> "TextTable":
    """Make a table of cells that were taken from a log of another layout. Null is an empty cell."""
    found = pa.table({name: column.fill_null("") for name, column in columns.items()})
    return TextTable(source, Header.from_names(list(columns)), lines, found, warnings)


def unit_symbol(word: str) -> str:
    """Write a unit as the keys of WATTS, JOULES and TIME_UNITS do: `Milliseconds` is `ms`."""
    return _SYMBOLS.get(key(word), key(word))


def unit_in_name(name: str, known: Mapping[str, float]) -> str | None:
    """Find one of the `known` units in a column's name, such as `power_mw` or `Time [seconds]`."""
    return next((unit_symbol(word) for word in key(name).split("_")[::-1] if unit_symbol(word) in known), None)


def time_column(keys: Sequence[str], strict: bool = False) -> str | None:
    """Find the column of times. If `strict`, its name must say nothing else, as `elapsed_kernel_time` does."""
    keys = [name for name in keys if not strict or _TIME_WORDS.issuperset(name.split("_"))]
    return next((name for word in _TIME_NAMES for name in keys if word in name.split("_")), None)


@dataclass(frozen=True)
class TextTable:
    """The rows of a text file, as text, with methods that read one column each."""

    source: str
    header: Header
    lines: Ints  # each row's line in the file, counted from 1
    _cells: pa.Table
    _warnings: list[Caveat]  # shared with the tables that `where` makes
    _units: tuple[str, ...] = ()  # the row of units
    _numbers: dict[int, tuple[pa.Array, str | None]] = field(default_factory=dict)  # the columns parsed so far
    _whole: pa.Table | None = None  # the cells before any rows were selected

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return self.header.position(column) is not None

    @property
    def warnings(self) -> tuple[Caveat, ...]:
        """What was left out or assumed so far. Reading a column may add to them."""
        return tuple(dict.fromkeys(self._warnings))

    def name(self, column: Column) -> str:
        """Return a column's name as the file writes it."""
        return self.header.names[self._position(column)]

    def first_present(self, *columns: str) -> str | None:
        """Return the first of these columns that the table has."""
        return next((column for column in columns if column in self), None)

    def row(self, number: int) -> list[str]:
        """Return one row's cells."""
        return [column[number].as_py().strip() for column in self._cells.columns]

    def where(self, rows: Flags | Ints | slice) -> "TextTable":
        """Select rows."""
        chosen = self._cells.take(np.arange(len(self))[rows])
        return replace(self, lines=self.lines[rows], _cells=chosen, _numbers={}, _whole=self._whole or self._cells)

    def with_column(self, name: str, values: pa.Array) -> "TextTable":
        """Add a column of text."""
        header = Header.from_names([*self.header.names, name], self.header.separator, self.header.line)
        return replace(self, header=header, _cells=self._cells.append_column(name, values.fill_null("")), _numbers={})

    def without(self, rows: Flags, why: str) -> "TextTable":
        """Leave rows out, with a warning that lists their lines."""
        if not rows.any():
            return self
        self._warnings.append(rows_dropped(self.source, self.lines[rows], why))
        return self.where(~rows)

    def with_values_in(self, *columns: Column) -> "TextTable":
        """Keep the rows that have a value in each of these columns. It is an error if no row is left."""
        if not len(self):
            raise TracemergeError(f"{self.source} has a header but no rows. Check that its writer ran to the end.")
        rows = self
        for column in columns:
            rows = rows.without(rows.missing(column), f"no {self.name(column)}")
            if not len(rows):
                raise TracemergeError(f"{self.source}: column '{self.name(column)}' is empty. Export the file again.")
        return rows

    def missing(self, column: Column) -> Flags:
        """Flag the cells that are empty, or say N/A or its like."""
        return matches(self._column(column), cells.MISSING)

    def text(self, column: Column, empty: str = "") -> pd.Categorical:
        """Read names, with `empty` for an empty cell."""
        found = self._column(column).dictionary_encode()
        names = pc.utf8_trim(pc.replace_substring(found.dictionary, "\u00a0", " "), "\0").to_pylist()
        # pyarrow 25 and older leave NFC decomposed.
        return coded(np.asarray(found.indices), [unicodedata.normalize("NFC", name or empty) for name in names])

    def numbers(self, column: Column) -> Floats:
        """Read numbers, with NaN where a value is missing."""
        values = np.array(self._plain_numbers(column)[0].cast(pa.float64()), np.float64)
        return np.where(np.isfinite(values), values, np.nan)

    def integers(self, column: str, default: int | None = None) -> Ints:
        """Read integers, exact to 63 bits. A missing cell or column is an error, unless there is a `default`."""
        if default is not None and column not in self:
            return np.full(len(self), default)
        with self.locating_errors(column):
            return cells.whole_numbers(self._complete_numbers(column, default))

    def has_dates(self, column: Column) -> bool:
        """Say whether a column holds dates or times of day, and not numbers."""
        return bool(matches(self._column(column)[:100], r"\d:\d\d").any())

    def times(self, column: str, unit: str | None = None) -> Times:
        """Read dates, or numbers in `unit`, which outranks the file's own. Unix times need no unit."""
        with self.locating_errors(column):
            if self.has_dates(column):
                written = self._column(column)
                if "date" in self and re.match(r"\d\d?:", written[0].as_py()):  # the day has a column of its own
                    written = pc.binary_join_element_wise(self._column("date"), written, pa.scalar(" ", written.type))
                return cells.times_from_dates(written)
            unit = self.unit_among(column, TIME_UNITS, unit)
            if not len(numbers := self._complete_numbers(column)):
                return Times(np.zeros(0, np.int64), "zero", 1)
            if unit is None:
                if (unit := cells.unix_unit(self.numbers(column))) is None:
                    raise cells.BadCell(0, "is a time of unknown unit. Put it in the header, or give --time-unit")
                self._assume(column, f"states no unit, and by its size was read as Unix time in {unit}")
            return cells.times_from_numbers(numbers, unit)

    def watts(self, column: str, unit: str | None = None, default: str | None = None) -> Floats:
        """Read power. `unit` outranks the file's own unit, and `default` serves where it states none."""
        if not (found := self.unit_among(column, WATTS, unit) or default):
            name = self.name(column)
            message = f"{self.source}: column '{name}' states no unit. Name it '{name} [W]', or give --power-unit."
            raise TracemergeError(message)
        values = self.numbers(column) * WATTS[found]
        if found == "mw" and unit in (None, "MW") and (values > 0).any():
            values *= self.mega_factor(column, "MW", float(np.median(values[values > 0])), unit)
        return values

    def mega_factor(self, column: str, symbol: str, typical_w: float, unit: str | None = None) -> float:
        """Return 1e9 if values that are marked `symbol`, MW or MJ, and were read as milli, are really mega. Else 1."""
        if not re.search(rf"(?<![A-Za-z]){symbol}(?![A-Za-z])", unit or f"{self.name(column)} {self.unit(column)}"):
            return 1
        if typical_w * 1e9 > _MOST_W and typical_w < _LEAST_W:
            remedy = "Give --power-unit mW or megawatts" if symbol == "MW" else "Write mJ, or convert it to J"
            raise TracemergeError(
                f"{self.source}: column '{self.name(column)}' is in {symbol}, which may be mega or milli, and its "
                f"size fits neither. {remedy}."
            )
        prefix, factor = ("milli", 1) if typical_w >= _LEAST_W else ("mega", 1e9)
        self._assume(
            column, f"is in {symbol}, and by its size was read as {prefix}{'watts' if symbol == 'MW' else 'joules'}"
        )
        return factor

    def unit(self, column: Column) -> str | None:
        """Return a column's unit as it is written: in the header's brackets, in a row of units, or in the cells."""
        position = self._position(column)
        bracket = re.search(r"[\[(]([^\[\]()]+)[\])]$", self.header.names[position])
        below = self._units[position].strip("#[]()-") if position < len(self._units) else None
        return (bracket[1].strip() if bracket else below) or self.unit_in_cells(column)

    def unit_in_cells(self, column: Column) -> str | None:
        """Return the unit that is typed beside the numbers, as in `19.5 W`."""
        return self._plain_numbers(column)[1]

    def unit_among(self, column: str, known: Mapping[str, float], given: str | None = None) -> str | None:
        """Return the key in `known`, WATTS or TIME_UNITS, of the `given` unit or else of the column's own."""
        option = "--power-unit" if known is WATTS else "--time-unit"
        if given is not None:
            if unit_symbol(given) not in known:
                raise TracemergeError(f"{option} {given} is not a unit that tracemerge knows. Give {', '.join(known)}.")
            return unit_symbol(given)
        in_cells, in_name = self.unit_in_cells(column), unit_in_name(self.name(column), known)
        stated = unit_in_name(self.unit(column) or "", known) or in_name
        if in_cells and (unit_symbol(in_cells) != stated or in_name not in (None, stated)):
            raise TracemergeError(
                f"{self.source}: the values of column '{self.name(column)}' are in '{in_cells}', which does not fit "
                f"it. Correct the file, or give {option}."
            )
        return stated

    @contextmanager
    def locating_errors(self, column: Column) -> Iterator[None]:
        """Turn a BadCell into an error that names the line, the column and the value."""
        try:
            yield
        except cells.BadCell as bad:
            value = self._column(column)[bad.row].as_py()[:60]
            raise TracemergeError(
                f"{self.source}, line {self.lines[bad.row]}: {value!r} in column '{self.name(column)}' {bad.why}."
            ) from None

    def _assume(self, column: Column, what: str) -> None:
        message = f"{self.source}: column '{self.name(column)}' {what}. To be sure, state the unit in the header."
        self._warnings.append(Caveat("unit_assumed", message))

    def _position(self, column: Column) -> int:
        if not isinstance(column, str):
            return column
        if (position := self.header.position(column)) is None:
            listed = ", ".join(self.header.names[:20])
            raise TracemergeError(f"{self.source} has no column '{column}'. Its columns are: {listed}.")
        return position

    def _column(self, column: Column) -> pa.Array:
        return pc.utf8_trim_whitespace(self._cells[self._position(column)]).combine_chunks()

    def _complete_numbers(self, column: Column, default: int | None = None) -> pa.Array:
        numbers = self._plain_numbers(column)[0]
        if default is not None:
            return numbers.fill_null(str(default))
        cells.refuse(np.asarray(numbers.is_null()), "is not a number. Fill in the cell, or remove the row")
        return numbers

    def _plain_numbers(self, column: Column) -> tuple[pa.Array, str | None]:
        position = self._position(column)
        if "\ufffd" in "".join((self.header.names[position], *self._units[position : position + 1])):
            raise TracemergeError(  # a lost µ would leave seconds
                f"{self.source} is not UTF-8, so the unit of column '{self.name(column)}' cannot be read. "
                "Save it as UTF-8."
            )
        if position not in self._numbers:
            with self.locating_errors(column):
                self._numbers[position] = cells.plain_numbers(self._column(column), self._sample)
        return self._numbers[position]

    def _sample(self) -> pa.Array:
        columns = (self._whole or self._cells)[:1000].columns
        return pc.utf8_trim_whitespace(pa.concat_arrays([column.combine_chunks() for column in columns]))
