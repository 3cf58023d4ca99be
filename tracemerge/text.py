"""How figures and times are written for people."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

# How to spell these where the output cannot encode them.
ASCII = {"±": "+/-", "µ": "u", "–": "-", "…": "...", "“": '"', "”": '"', "×": "x", "·": "-", "�": "?"}


def date(unix_ns: int) -> str:
    return f"{datetime.fromtimestamp(unix_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC"


def span(start_ns: int, end_ns: int) -> str:
    return f"{date(start_ns)} for {seconds((end_ns - start_ns) / 1e9)}"


def rounded(value: float, half_width: float | None = None) -> str:
    """Round to the first digit of a half-width, or the second if it starts with 1 or 2. The default is 1%."""
    if math.isnan(value):
        return "–"
    step = abs(value) / 100 if half_width is None or math.isnan(half_width) else half_width
    if step <= 0:
        return f"{value:g}"
    decimals = -math.floor(math.log10(step / 3))
    return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"


def bounded(value: float, low: float, high: float) -> str:
    """Write a value with its bounds: `1,056 ± 11`, or `40 (0 to 130)` where they are lopsided."""
    if math.isnan(value):
        return "–"
    half = (high - low) / 2
    if abs(high - value - half) > 0.1 * half:
        below = min(half, value - low) or half  # the nearer bound decides the value's digits
        return f"{rounded(value, below)} ({rounded(low, below)} to {rounded(high, half)})"
    return f"{rounded(value, half)} ± {rounded(half, half)}"


def seconds(value: float) -> str:
    if math.isnan(value):
        return "–"
    size = abs(value)
    if size >= 0.9995 or not size:
        unit, scale = "s", 1.0
    else:
        unit, scale = ("ms", 1e3) if size >= 9.995e-4 else ("µs", 1e6)
    return f"{value * scale:,.0f} {unit}" if size * scale >= 100 else f"{value * scale + 0.0:.3g} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], most: int = 8) -> str:
    """List distinct names, as in `a, b and 3 more`."""
    unique = list(dict.fromkeys(map(str, names)))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")


def joined(parts: Iterable[str]) -> str:
    """List all distinct parts, as in `a, b and c`."""
    *first, last = dict.fromkeys(parts)
    return f"{', '.join(first)} and {last}" if first else last


def sentence_case(words: str) -> str:
    """Make the first letter a capital, and unlike `str.capitalize` leave the others alone."""
    return words[:1].upper() + words[1:]


def ending(status: int) -> str:
    """Say how a program failed, from subprocess's status."""
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"


def printable(words: str) -> str:
    """Replace what cannot be printed, so that a name from a trace cannot act as an escape sequence."""
    return words if words.isprintable() else "".join(c if c.isprintable() else "�" for c in words)


def prefix(value: float) -> tuple[str, float]:
    """Return the SI prefix that leaves one to three digits before the point, and what it stands for."""
    power = min(max(math.floor(math.log10(abs(value)) / 3), -6), 6) if value else 0
    return (*"afpnµm", "", *"kMGTPE")[power + 6], 1000.0**power
