"""Turn a column of text cells into numbers or exact times, however people and spreadsheets spell them.

A cell that could mean two things raises BadCell. Nothing is guessed.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tracemerge.model.capture import Clock
from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.tables import Flags, Floats, Ints

SECOND = 10**9
TIME_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1, "min": 60 * SECOND, "h": 3600 * SECOND}
NUMERIC = r"^[+-]?[.,]?\d"
MISSING = (
    r"(?i)^(|-+|–|n/?a( \(.*\))?|[+-]?nan|[+-]?inf(inity)?|null|none|not supported|err!|\[[a-z/ ]+\]|#[a-z/0]+[!?]?)$"
)
_WITH_UNIT = r"^(?P<number>[+-]?[.,]?\d(?:[\d.,' ]*[\d.])?(?:[eE][+-]?\d+)?) ?(?P<unit>[a-zA-Zμ%°][a-zA-Z/]*)?$"
_PLAIN = r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_NO_NUMBER = "is not a number. Correct or empty the cell"
_AMBIGUOUS = "could hold decimals or thousands. Save the file with decimal points and no thousands separators"
_EXACT_IN_FLOATS = 2**48  # below this, a float errs by under a tenth
_CELLS_AT_ONCE = 1 << 15
_DAY = 86400 * SECOND
_LAST_DAY = 84_000  # since 1970. It is in 2199, which nanoseconds still hold
_UNIX_RANGE_S = (10**9, 4 * 10**9)  # 2001 to 2096
_MOMENT = (
    r"(?i)^(?P<day>.*?)[T_, ]*(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>(?:Z|UTC|GMT)?(?:[+-]\d\d(?::?\d\d)?)?)(?P<year> \d{4})?$"
)
_ISO = "Write times as 2024-01-31 13:45:00.250"
_SPREADSHEET = "as happens in a spreadsheet. Use the file as it was first written"


class BadCell(Exception):
    """A cell that cannot be read. `why` completes the sentence "the value ...", and ends with the remedy."""

    def __init__(self, row: int, why: str) -> None:
        self.row, self.why = row, why


@dataclass(frozen=True)
class Times:
    """A column of times, and what is known of their clock."""

    ns: Ints
    kind: Literal["unix", "local", "zero"]  # as in Clock
    resolution_ns: int

    @property
    def clock(self) -> Clock:
        return Clock(self.kind, resolution_ns=self.resolution_ns)


def matches(cells: pa.Array, pattern: str) -> Flags:
    """Flag the cells in which a regular expression is found."""
    return np.array(pc.match_substring_regex(cells, pattern).fill_null(False))


def _extract(cells: pa.Array, pattern: str) -> pa.StructArray:
    """Extract a regular expression's groups. That is slow, so each distinct cell is tried once, on all cores."""
    encoded = cells.dictionary_encode()
    parts = blocks(len(encoded.dictionary), _CELLS_AT_ONCE)
    found = in_threads(lambda block: pc.extract_regex(encoded.dictionary[block], pattern), parts)
    return pa.concat_arrays(list(found)).take(encoded.indices)


def refuse(bad: Flags, why: str) -> None:
    """Raise BadCell for the first flagged row, if there is one."""
    if bad.any():
        raise BadCell(int(bad.argmax()), why)


def plain_numbers(cells: pa.Array, other_cells: Callable[[], pa.Array]) -> tuple[pa.Array, str | None]:
    """Respell numbers as a program writes them, with null for a missing one. Also return any unit typed beside them.

    `other_cells` gives a sample of the whole table, which may show whether a comma or a point marks decimals.
    """
    unit, is_plain = None, matches(cells, _PLAIN).all()
    if not is_plain:
        cells, unit = _split_unit(cells)
    decimal = _decimal_mark(cells, other_cells)
    if is_plain and decimal == ".":
        return cells, None
    thousands = "," if decimal == "." else "."
    grouped = matches(cells, rf"^-?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d*)?$")
    mixed = matches(cells, f"[{thousands}]") & ~grouped
    refuse(mixed, f"does not use the column's decimal '{decimal}'. Use one throughout")
    cells = pc.replace_substring(pc.replace_substring(cells, thousands, ""), ",", ".")
    refuse(np.asarray(cells.is_valid()) & ~matches(cells, _PLAIN), _NO_NUMBER)
    return cells, unit


def _split_unit(cells: pa.Array) -> tuple[pa.Array, str | None]:
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.if_else(matches(cells, MISSING), None, cells)
    parts = _extract(cells, _WITH_UNIT)
    refuse(np.asarray(pc.and_(cells.is_valid(), parts.is_null())), _NO_NUMBER)
    numbers, units = parts.flatten()
    named = [name for name in pc.unique(units).to_pylist() if name]
    if len(named) > 1:
        refuse(matches(units, f"^{named[1]}$"), f"is not in {named[0]}, as those above are. Use one unit")
    return pc.replace_substring_regex(numbers, r"^\+|[' ](\d{3})", r"\1"), next(iter(named), None)


def _decimal_mark(cells: pa.Array, other_cells: Callable[[], pa.Array]) -> str:
    """Find the decimal mark from the column itself, or else from the rest of the table."""
    commas, points = (np.array(pc.match_substring(cells, mark).fill_null(False)) for mark in ",.")
    if not (commas.any() or points.any()):
        return "."
    if own := next((mark for mark in ".," if _proves(cells[:1000], mark) or _proves(cells[1000:], mark)), None):
        return own
    proven = [mark for mark in ".," if _proves(other_cells(), mark)]
    if commas.any():
        refuse(commas & (points.any() or len(proven) != 1), _AMBIGUOUS)
        return proven[0]
    # 950 beside 1.020 is how a European spreadsheet writes 950 and 1020.
    beside_hundreds = not proven and matches(cells, r"^\d{3}$").any() and not matches(cells, r"\d{4}|\d{3}\.").any()
    refuse(points & (proven == [","] or beside_hundreds), _AMBIGUOUS)
    return "."


def _proves(cells: pa.Array, mark: str) -> bool:
    """Say whether some cell can only be read with this decimal mark. 1,5 proves a comma, and 1,500 nothing."""
    thousands = "," if mark == "." else "."
    marked = matches(cells, rf"^-?[\d{thousands}]*[{mark}]\d+([eE][+-]?\d+)?( ?[a-zA-Z]+)?$")
    marked &= ~matches(cells, rf"^-?[1-9]\d{{0,2}}[{mark}]\d{{3}}( ?[a-zA-Z]+)?$")
    return bool(marked.any() or matches(cells, rf"^-?[1-9]\d{{0,2}}([{thousands}]\d{{3}}){{2,}}$").any())


def whole_numbers(numbers: pa.Array) -> Ints:
    """Convert plain numbers to integers, exactly."""
    refuse(matches(numbers, r"^[1-9]\d{0,2}\.\d{3}$"), _AMBIGUOUS)
    refuse(np.asarray(numbers.cast(pa.float64())) % 1 != 0, "is not a whole number. Correct the cell")
    return _multiply(numbers, 1)


def _multiply(numbers: pa.Array, factor: int) -> Ints:
    """Multiply plain numbers by a factor, to the nearest integer. Floats would lose a Unix time's nanoseconds."""
    values = np.asarray(numbers.cast(pa.float64()))
    size = np.abs(values)
    refuse(size >= 9.2e18 / factor, "is too large for its unit. Check the unit")
    if (exponents := matches(numbers, "[eE]")).any():
        digits = pc.max(pc.count_substring_regex(pc.replace_substring_regex(numbers, "[eE].*", ""), r"\d")).as_py()
        rounded = exponents & (size * factor > SECOND * 10.0 ** max(digits, 5))
        refuse(rounded, f"has lost its last digits, {_SPREADSHEET}")
    if size.max(initial=0) * factor < _EXACT_IN_FLOATS:
        return np.asarray(np.rint(values * factor), np.int64)
    with suppress(pa.ArrowInvalid):
        numbers[:1].cast(pa.int64())  # failing takes long for each cell, so one is tried first
        return np.asarray(pc.multiply(numbers.cast(pa.int64()), factor))
    numbers = pc.replace_substring_regex(pc.if_else(size < 1e-12, "0", numbers), r"(\.\d{20})\d+", r"\1")
    exact = pc.multiply(numbers.cast(pa.decimal256(55, 35)), pa.scalar(Decimal(factor), pa.decimal256(15, 0)))
    return np.asarray(pc.round(exact).cast(pa.int64()))


def unix_unit(numbers: Floats) -> str | None:
    """Return the unit in which all these numbers are plausible Unix times, if there is one."""
    return next((unit for unit in ("s", "ms", "us", "ns") if _is_unix(numbers * (TIME_UNITS[unit] / SECOND))), None)


def _is_unix(seconds: Floats) -> bool:
    return bool(np.all((seconds >= _UNIX_RANGE_S[0]) & (seconds < _UNIX_RANGE_S[1])))


def times_from_numbers(numbers: pa.Array, unit: str) -> Times:
    """Read plain numbers as times in `unit`, a key of TIME_UNITS."""
    ns = _multiply(numbers, TIME_UNITS[unit])
    step = next(step for step in (SECOND, 10**6, 10**3, 1) if step <= TIME_UNITS[unit] and not (ns % step).any())
    return Times(ns, "unix" if _is_unix(np.median(ns, keepdims=True) / SECOND) else "zero", step)


def times_from_dates(cells: pa.Array) -> Times:
    """Parse dates. Those with no zone are read as if they were UTC, and times of day count from the first midnight."""
    found = _extract(pc.utf8_normalize(cells, "NFKC"), _MOMENT)
    refuse(np.asarray(found.is_null()), f"is not a time. {_ISO}")
    day, hour, minute, second, fraction, half, zone, year = found.flatten()
    hours, minutes, seconds = (np.asarray(pc.utf8_lpad(x, 1, "0").cast(pa.int64())) for x in (hour, minute, second))
    has_half, has_day, has_zone, has_seconds = (np.asarray(pc.binary_length(x)) > 0 for x in (half, day, zone, second))
    refuse((hours > np.where(has_half, 12, 23)) | (minutes > 59) | (seconds > 60), f"is not a time. {_ISO}")
    hours = np.where(has_half, hours % 12 + np.where(pc.is_in(pc.ascii_lower(half), pa.array(["pm"])), 12, 0), hours)
    ns = np.asarray(pc.utf8_slice_codeunits(pc.utf8_rpad(fraction, 9, "0"), 0, 9).cast(pa.int64()))
    ns = ns + (hours * 3600 + minutes * 60 + seconds) * SECOND
    step = 10 ** max(9 - pc.max(pc.utf8_length(fraction)).as_py(), 0)
    refuse(~has_day & ~has_seconds, "could be hours and minutes, or minutes and seconds. Write it as 00:12:30")
    if not has_seconds.any():
        step = 60 * SECOND
        refuse(np.append(False, np.diff(ns) == 0), f"has lost its seconds, {_SPREADSHEET}")
    refuse(has_day != has_day[0], f"differs from the first row in having a date. {_ISO}")
    refuse(has_zone != has_zone[0], "differs from the first row in having a time zone. Give every time one, or none")
    if not has_day[0]:
        midnights = np.cumsum(np.append(0, np.diff(ns) < -_DAY // 2))
        return Times(ns + midnights * _DAY, "zero", step)
    ns += _days(pc.binary_join_element_wise(day, year, pa.scalar("", day.type))) * _DAY
    zones = zone.dictionary_encode()
    ns -= np.array([_offset_s(name) for name in zones.dictionary.to_pylist()])[zones.indices] * SECOND
    return Times(ns, "unix" if has_zone[0] else "local", step)


def _offset_s(zone: str) -> int:
    found = re.search(r"([+-]\d\d):?(\d\d)?", zone)
    return int(pd.Timedelta(f"{found[1]}:{found[2] or 0}:00").total_seconds()) if found else 0


def _days(cells: pa.Array) -> Ints:
    """Return days since 1970. Day first and month first are both tried, and must not both fit with different days."""
    codes, texts = pd.factorize(cells.to_pandas())
    day_first, month_first = _parse_days(texts, "%d/%m"), _parse_days(texts, "%m/%d")
    fitting = [days for days in (day_first, month_first) if not np.isnan(days).any()]
    if not fitting:
        raise BadCell(int(np.isnan(day_first)[codes].argmax()), f"is no date. {_ISO}")
    refuse((fitting[0] != fitting[-1])[codes], f"could have the day or the month first. {_ISO}")
    return np.asarray(fitting[0][codes], np.int64)


def _parse_days(texts: pd.Index, order: str) -> Floats:
    """Return days since 1970, or NaN. `order` applies only where a year comes last and dots are not used."""
    with_month_name = texts.where(texts.str.contains("[A-Za-z]{3}") & (texts.str.count(r"\d+") == 2))
    tried = [pd.to_datetime(with_month_name, format="mixed", dayfirst=True, errors="coerce")]
    no_weekday = texts.str.replace(r"^[A-Za-z]+,? |(?<=\.) ", "", regex=True).str.replace(r"[-_ ]+", "/", regex=True)
    for form in ("%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y", f"{order}/%Y", f"{order}/%y"):
        tried.append(pd.to_datetime(no_weekday, format=form, errors="coerce"))
    days = pd.DataFrame([np.asarray(one, "datetime64[D]").view(np.int64) for one in tried])
    return days.where((days >= 0) & (days < _LAST_DAY)).bfill().iloc[0].to_numpy(float)
