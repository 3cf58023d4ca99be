"""Settings, scopes and objectives in words, with their units."""

import re

from tracemerge.model.comparison import CROSS, Comparison, number
from tracemerge.report.views import clipped, labels, one_of

_SCOPES = {"gpu": "GPU", "node": "Whole node"}
_NAMES = {"mhz": ("Clock", "MHz"), "cap_w": ("Power cap", "W")}
_UNITS = {"mhz": "MHz", "ghz": "GHz", "w": "W", "s": "s", "ms": "ms"}


def label(found: Comparison, series: object, scope: object) -> str:
    every = [str(name) for name in found.settings.series.unique()]
    return _SCOPES[str(scope)] + (f", {labels(every, 40)[every.index(str(series))]}" if len(every) > 1 else "")


def per(unit: str | None) -> str:
    return f" per {one_of(unit)}" if unit else ""


def _quantity(name: str) -> tuple[str, str]:
    """Split a tag or a column, such as `memory_mhz` or `Cap (W)`, into words and a unit."""
    if name.lower() in _NAMES:
        return _NAMES[name.lower()]
    if stated := re.fullmatch(r"(.+?) *[(\[](\w+)[)\]]", name):
        return clipped(stated[1], 30), clipped(stated[2], 8)
    if not name.islower():  # such as a variable of the environment
        return clipped(name, 30), ""
    stem, _, last = name.rpartition("_")
    words, unit = (stem, _UNITS[last]) if stem and last in _UNITS else (name, "")
    return clipped(words.replace("_", " ").capitalize(), 30), unit


def headings(by: str) -> list[str]:
    """Name each swept setting as an axis does, as in `Clock (MHz)`."""
    return [words + f" ({unit})" * bool(unit) for words, unit in map(_quantity, by.split(CROSS))]


def subject(by: str) -> str:
    """Name the swept settings within a sentence, as in `clock and power cap`."""
    return " and ".join(_lowered(_quantity(name)[0]) for name in by.split(CROSS))


def value(by: str, setting: str) -> str:
    """Write a setting so that it stands by itself, as in `900 MHz, batch 32`."""
    parts = []
    if set(setting.split(CROSS)) == {"default"}:
        return "default" + "s" * (CROSS in setting)
    for (words, unit), part in zip(
        map(_quantity, by.split(CROSS)), setting.split(CROSS, by.count(CROSS)), strict=False
    ):
        numeric = number(part) == number(part)
        parts.append(f"{part} {unit}" if unit and numeric else f"{_lowered(words)} {part}")
    return ", ".join(parts)


def _lowered(words: str) -> str:
    return words.lower() if words[1:].islower() else words


def objective(exponents: tuple[float, float]) -> tuple[str, str]:
    """Name E^alpha t^beta and its unit, as in `energy × time²` and `J·s²`."""
    raised = [{1: "", 2: "²", 3: "³"}.get(power, f"^{power:g}") for power in exponents]  # type: ignore[call-overload]
    words, units = (
        [base + mark for base, mark, power in zip(bases, raised, exponents, strict=True) if power]
        for bases in (("energy", "time"), ("J", "s"))
    )
    return " × ".join(words), "·".join(units)
