"""Find a text table's header, and split the lines below it into cells.

Arrow parses the rows that have the header's width, and the `csv` module the few that do not. A line that is left out
is either no data, such as a comment or a repeated header, or is reported.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tracemerge import text
from tracemerge.model.columns.tables import Flags, Ints
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.source import Source
from tracemerge.readers.text.cells import MISSING, NUMERIC, matches

SPACES = " "  # as a separator, it stands for any run of white space
Fits = Callable[[Sequence[str]], bool]  # says whether a line's cells, as `key` writes them, are the wanted header
_JSON_LINE = r'\s*(\[?\{|"[^"]*"\s*:\s)'
_DATA_LINE = r'[\s"]*\d[\d./: -]*"?[,;\t]|.*[,;\t]"?\d{6}'  # begins with a number or a date, or holds a long number
_PADDING = " \t\xa0\x1a\ufeff#-"  # around the cells of comments, rules, and the headers of files joined end to end
_TOTAL = r"(?i)\s*(grand )?(totals?|sum|average|mean):?\s*"
_MOST_DAMAGED = 0.05  # of the rows. More means that the table was misunderstood


@dataclass(frozen=True)
class Header:
    """A table's line of column names."""

    line: int  # counted from 0, and -1 for a file that has no header
    separator: str
    names: tuple[str, ...]  # as written
    keys: tuple[str, ...]  # as `key` writes them

    @classmethod
    def from_names(cls, names: Sequence[str], separator: str = ",", line: int = -1) -> "Header":
        """Make the header that has these column names."""
        return cls(line, separator, tuple(names), tuple(map(key, names)))

    def position(self, column: str) -> int | None:
        """Find a column by its name in any spelling: `BeginNs` is also `Begin Ns`."""
        if (wanted := key(column)) in self.keys:
            return self.keys.index(wanted)
        return next((at for at, one in enumerate(self.keys) if _letters(one) == _letters(wanted)), None)


def key(name: str) -> str:
    """Reduce a column's name to its words: `Power.Draw [W]` and `power draw (w)` are both `power_draw_w`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold().replace("μ", "u")).strip("_")


def _letters(name_key: str) -> str:
    return name_key.replace("_", "")


def with_names(*columns: str) -> Fits:
    """Make the test for a header that has all these columns, in any spelling."""
    wanted = {_letters(key(column)) for column in columns}
    return lambda keys: wanted.issubset(map(_letters, keys))


def find_header(source: Source, fits: Fits) -> Header | None:
    """Return the first line that `fits` accepts, under any separator. Titles and other text may stand above it."""
    return next((header for header in _possible_headers(source.head) if fits(header.keys)), None)


def find_header_above_numbers(source: Source, fits: Fits) -> Header | None:
    """Find a header that has numbers below it. This is for formats with no fixed names, which a title could fit."""
    fitting = [header for header in _possible_headers(source.head) if fits(header.keys)]
    lines = source.head.rstrip().splitlines()
    for header in fitting:
        stop = min([header.line + 20, *(other.line for other in fitting if other.line > header.line)])
        only_line = len(lines) == 1 and header.separator != SPACES
        if only_line or any(_holds_numbers(line, header) for line in lines[header.line + 1 : stop]):
            return header
    return None


def _holds_numbers(line: bytes, header: Header) -> bool:
    cells = split(line.decode(errors="replace"), header.separator)
    numbers = sum(bool(re.match(r"[+-]?[.,]?\d|.*\d:\d\d", cell)) for cell in cells)
    if header.separator == SPACES:
        return len(cells) == len(header.names) and numbers >= 2
    return len(cells) >= len(header.names) and numbers >= 1


@lru_cache(maxsize=2)  # every text reader asks about the same file in turn
def _possible_headers(head: bytes) -> tuple[Header, ...]:
    found: list[Header] = []
    stated_separator = ""
    for number, data in enumerate(head.splitlines()):
        line = data.decode("utf-8-sig", "replace")
        if "\0" in line and not found:  # a binary file
            break
        if excel_hint := re.fullmatch(r'"?sep=([\t !#-/:-@|~^])"?[,;\s]*', line, re.IGNORECASE):
            stated_separator = excel_hint[1]
        elif re.search(r"[^\W\d]{2}", line) and not re.match(f"{_JSON_LINE}|{_DATA_LINE}", line):
            separators = [mark for mark in stated_separator + "\t;,|" if mark in line] or [SPACES]
            names = {mark: _trim(split(line.strip(" ").removeprefix("#"), mark)) for mark in separators}
            widest_first = sorted(names, key=lambda mark: -len(names[mark]))
            found += [Header.from_names(names[mark], mark, number) for mark in widest_first if len(names[mark]) > 1]
    return tuple(found)


def why_unknown(source: Source) -> str | None:
    """Say what keeps a text file from being recognised, if its first lines show it."""
    lines = [line for line in source.head[:4096].decode("utf-8-sig", "replace").splitlines() if line.strip()][:20]
    if not lines or b"\0" in source.head[:4096] or re.match(r"\s*[\[{]", lines[0]):
        return None
    if any(re.match(r'\s*\[?\{\s*("|$)', line) for line in lines[1:4]):
        return f"It has {lines[0][:40]!r} above its JSON. Keep only the JSON."
    if sum(bool(re.match(_DATA_LINE, line)) for line in lines) > len(lines) / 2:
        return "It has rows of figures, but no header that says what they are. Name its columns, as in time_s,power_w."
    return None


def split(line: str, separator: str) -> list[str]:
    """Split one line into its cells."""
    if separator == SPACES:
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _trim(cells: list[str], width: int = 0) -> list[str]:
    """Drop the empty cells that end a row, down to `width`."""
    while len(cells) > width and not cells[-1]:
        cells.pop()
    return cells


def rows_dropped(source: str, lines: Ints, why: str) -> Caveat:
    """Make the warning that these lines were left out."""
    listed = text.listed(lines.tolist(), 5)
    which = f"line {listed} was" if len(lines) == 1 else f"lines {listed} were"
    return Caveat("rows_dropped", f"{source}: {which} left out ({why}). Correct the file if that is data.", why)


class Rows:
    """The data below a header: its `cells` as text, each row's place in `lines`, and `warnings` of what was left out.

    `table.read_table` describes the arguments.
    """

    def __init__(self, source: str, content: str, header: Header, *, ragged: bool, loose: int | None) -> None:
        self._source, self._header = source, header
        self.warnings: list[Caveat] = []
        *above, body = content.split("\n", header.line + 1)
        if len(above) <= header.line:  # the header ends the file
            body = ""
        self._last_line = content.count("\n") + 1  # no row has this number in a file that ends with a line end
        self._ends_in_quote = body.endswith('"')
        if body[body.rfind("\n") + 1 :].count('"') % 2 and body.count('"') % 2:
            body = body[: body.rfind("\n") + 1]
            self._warn_of_cut(kept=False)
        self._parse(body, ragged, loose)
        headings = [cell for line in above for cell in split(line.lstrip("\ufeff"), header.separator)]
        self._keep(~self._made_of(cell for cell in headings if not re.match(NUMERIC, cell)))
        self._drop_misfits({line.strip() for line in above})
        if "\0" in body:
            zeroed = np.any([matches(column, r"\x00{64}") for column in self.cells.columns], axis=0)
            self._keep(~zeroed, "a block of zero bytes, where rows were lost")

    def _parse(self, body: str, ragged: bool, loose: int | None) -> None:
        """Fill `cells` and `lines`, and keep the text of the rows that cannot be given the header's width."""
        separator, width = self._header.separator, len(self._header.names)
        body = _standard_csv(body, separator, width)
        cells, irregular = _read_csv(body, separator, width)
        lines = self._first_lines(body, len(cells) + len(irregular))
        written = {row: split(words, separator) for row, words in irregular.items()}
        shortest = min((len(own) for row, own in written.items() if lines[row] < self._last_line), default=width)
        fitted = {}
        self._misfits: dict[int, str] = {}  # by line
        for row, own in written.items():
            own = _trim(own, width)
            is_cut_off = lines[row] == self._last_line and len(own) < shortest
            if loose is not None and len(own) > width:
                own = _join_surplus(irregular[row], separator, width, loose)
            elif ragged and len(own) > 1 and not is_cut_off:
                own += [""] * (width - len(own))
            if len(own) == width:
                fitted[row] = own
            else:
                self._misfits[lines[row]] = irregular[row]
        # The fitted rows go back between Arrow's.
        rows = np.append(np.delete(np.arange(len(lines)), list(irregular)), list(fitted)).astype(int)
        if fitted:
            added = pa.table(list(zip(*fitted.values(), strict=True)), schema=cells.schema)
            cells = pa.concat_tables([cells, added]).take(np.argsort(rows))
        self.cells, self.lines = cells, lines[np.sort(rows)]

    def _first_lines(self, body: str, rows: int) -> Ints:
        """Return the line on which each row begins, counted from 1. A quoted cell may span several."""
        first = self._header.line + 2
        if rows == body.count("\n"):
            return np.arange(rows) + first
        reader, lines = csv.reader(io.StringIO(body), delimiter=self._header.separator, strict=True), [first]
        try:
            lines.extend(first + reader.line_num for _ in reader)
        except csv.Error:
            message = f"{self._source}: line {lines[-1]} opens a quote that never closes. Close it."
            raise TracemergeError(message) from None
        return np.array(lines[:-1])

    def _made_of(self, words: Iterable[str]) -> Flags:
        """Flag the rows in which every cell is empty or one of these words."""
        known = pa.array({"", *(word.strip(_PADDING) for word in words)}, pa.large_string())
        found = np.ones(len(self.lines), bool)
        for column in self.cells.columns:
            found[found] = pc.is_in(pc.utf8_trim(column.filter(found), _PADDING), known).to_numpy()
        return found

    def _keep(self, rows: Flags, why_not: str | None = None) -> None:
        if why_not and not rows.all():
            self.warnings.append(rows_dropped(self._source, self.lines[~rows], why_not))
        self.cells, self.lines = self.cells.filter(rows), self.lines[rows]

    def _drop_misfits(self, headings: set[str]) -> None:
        """Report the rows of the wrong width, and refuse a table that has many. A line of one cell is only a remark."""
        separator, width = self._header.separator, len(self._header.names)
        widths = {
            line: len(split(words, separator))
            for line, words in self._misfits.items()
            if words.strip(f'{_PADDING}"{separator}')
            and words.strip("\ufeff ") not in headings
            and not re.match(r'[\s"]*(#|==)', words)  # comments, and Nsight Compute's messages
        }
        if widths.pop(self._last_line, None) is not None:
            self._warn_of_cut(kept=False)
        if not widths:
            return
        damaged = [line for line, count in widths.items() if count != 1]
        if not len(self.lines) or len(damaged) > max(1, _MOST_DAMAGED * (len(self.lines) + len(widths))):
            line = min(damaged or widths)
            unquoted = separator == "," and widths[line] > width
            remedy = "Put quotes around values that hold commas" if unquoted else "Give every row one cell per column"
            raise TracemergeError(
                f"{self._source}: line {line} has {text.count(widths[line], 'cell')}, but the header on line "
                f"{self._header.line + 1} has {width}. {remedy}."
            )
        self.warnings.append(rows_dropped(self._source, np.array([*widths]), f"not {width} cells, as the header has"))

    def _row(self, number: int) -> list[str]:
        return [column[number].as_py().strip() for column in self.cells.columns]

    def take_units(self) -> list[str]:
        """Remove and return a row of units: a first row that has words where the second has numbers."""
        if len(self.lines) < 2:
            return []
        units = self._row(0)
        above_numbers = [unit for unit, cell in zip(units, self._row(1), strict=True) if re.match(NUMERIC, cell)]
        if any(re.match(NUMERIC, unit) for unit in units) or all(re.match(MISSING, unit) for unit in above_numbers):
            return []
        self._keep(~self._made_of(units))
        return units

    def check_last_cell(self) -> None:
        """In a file with no final line end, warn if the last cell looks like the beginning of one above it."""
        if len(self.lines) < 2 or self.lines[-1] != self._last_line or self._ends_in_quote:
            return
        forms = pc.replace_substring_regex(pc.utf8_trim_whitespace(self.cells.columns[-1]), r"\d", "0")
        last, above = forms[-1].as_py(), set(pc.unique(forms[:-1]).to_pylist())
        if any(form.startswith(last) for form in above - {last}) and not (last == "" and last in above):
            # 25 may be whole among 250 and 310, but 60.7 is not among 56.25 and 61.50.
            may_be_whole = min(map(len, above)) <= len(last) or above <= {"00", "000", "0000"}
            self._keep(may_be_whole | (self.lines != self._last_line))
            self._warn_of_cut(kept=may_be_whole)

    def _warn_of_cut(self, kept: bool) -> None:
        how = "has no line end, and its last value may be cut short" if kept else "is cut off and was left out"
        message = f"{self._source}: line {self._last_line}, the last, {how}. If it is whole, end the line."
        self.warnings.append(Caveat("truncated_file", message, "kept" if kept else "left out"))

    def drop_totals(self) -> None:
        """Leave out a last row that is labelled as totals and is unlike the others. A region may be called Total."""
        if len(self.lines) < 2 or not any(re.fullmatch(_TOTAL, cell) for cell in self._row(-1)):
            return
        lacks_number, is_sum = False, []
        for column in map(pc.utf8_trim_whitespace, self.cells.columns):
            numeric = matches(column, NUMERIC)
            lacks_number |= bool(numeric[:-1].all() and not numeric[-1])
            with suppress(ValueError):
                values = np.asarray(column.cast(pa.float64()))
                is_sum.append(len(values) > 2 and np.isclose(values[-1], values[:-1].sum(), rtol=1e-9))
        if lacks_number or (is_sum and all(is_sum)):
            self._keep(self.lines != self.lines[-1], "a row of totals")


def _standard_csv(body: str, separator: str, width: int) -> str:
    """Take out the spaces and trailing separators that Arrow would take for data, and end with an empty line."""
    mark, first_row = re.escape(separator), body[: body.find("\n")]
    if separator == SPACES:
        body = re.sub(r"[ \t]+", " ", re.sub(r"(?m)^[ \t]+|[ \t]+$", "", body))
    elif len(split(first_row, separator)) > width:
        body = re.sub(rf"(?m){mark} *$", "", body)
    if re.search(f'{mark} +"', body):
        body = re.sub(rf'(?m)(^|{mark}) *("(?:[^"]|"")*")', r"\1\2", body)
    return f"{body}\n\n"  # a quote that never closes swallows that line, and so shows


def _read_csv(body: str, separator: str, width: int) -> tuple[pa.Table, dict[int, str]]:
    """Return the rows that have `width` cells, and the text of the others by their position among all rows."""
    irregular = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        irregular[row.number - 1] = row.text
        return "skip"

    data, schema = body.encode(), pa.schema([(str(position), pa.large_string()) for position in range(width)])
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=1 << 26, column_names=schema.names),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=schema),
    )
    return cells, irregular


def _join_surplus(row: str, separator: str, width: int, column: int) -> list[str]:
    """Split a row that has too many separators, leaving the surplus ones inside `column`."""
    *before, rest = row.split(separator, column)
    return [*before, *rest.rsplit(separator, width - column - 1)]
