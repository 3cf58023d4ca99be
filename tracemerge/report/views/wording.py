"""Names and figures as reports write them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE

NOUNS = {"gpu": "GPU sensor", "cpu": "CPU sensor", "memory": "memory sensor", "node": "node sensor"}
_SINGULARS = (
    (r"(matr|append)ices", r"\1ix"),
    (r"(ind|vert)ices", r"\1ex"),
    (r"(.*(?:ss|us|is|series))", r"\1"),
    (r"(.{2,}[^aeiou])ies", r"\1y"),
    (r"(.*(?:ss|x|sh|[nrt]ch))es", r"\1"),
    (r"(.{2,}[^\W\d])s", r"\1"),
)


def clipped(name: str, most: int = 60) -> str:
    """Make a name one printable line. A long one loses its middle, since templates differ at both ends."""
    if len(name) > most:
        name = f"{name[: most * 2 // 3]}…{name[-(most // 3 - 1) :]}"
    return text.printable(name)


def path_name(path: Sequence[str], most: int = 80) -> str:
    """Write a path in at most `most` characters, dropping the outer regions first."""
    kept = [clipped(name, most) for name in path[-most:]]
    while len(kept) > 1 and len(" > ".join(kept)) > most:
        del kept[0]
    return " > ".join(["…"] * (len(kept) < len(path)) + kept)


def joules(value: float, low: float, high: float) -> str:
    """Write an energy with its bounds, in a unit that suits a token or an instruction."""
    if np.isnan(value):
        return "–"
    prefix, scale = text.prefix(value) if abs(value) < 0.1 else ("", 1)
    return f"{text.bounded(value / scale, low / scale, high / scale)} {prefix}J"


def one_of(unit: str) -> str:
    """Write a unit's singular, as `token` for tokens. One that is no English plural stays as it is."""
    words = unit.replace("_", " ")
    found = (match.expand(single) for plural, single in _SINGULARS if (match := re.fullmatch(plural, words)))
    return clipped(next(found, words), 24)


def excess(fraction: float) -> str:
    """Write how far a figure lies above or below another, as a signed percentage."""
    return "–" if not np.isfinite(fraction) else f"{fraction:+.0%}" if abs(fraction) > 0.005 else "0%"


def share(part: float, whole: float, half: float = 0) -> str:
    """Write a percentage, with a decimal only where the half-width supports it."""
    if not whole > 0 or np.isnan(part):
        return "–"
    decimals = 0 if half >= 0.015 * whole else 1
    least = 10.0**-decimals
    return f"<{least:g}%" if 0 < 100 * part / whole < least / 2 else f"{part / whole:.{decimals}%}"


def watts(row: Any) -> str:
    """Write the mean power while a row's work ran."""
    if not row.time_s > 0:
        return "–"
    return text.rounded(row.energy_j / row.time_s, (row.high_j - row.low_j) / 2 / row.time_s)


def bounded_watts(row: Any) -> str:
    return text.bounded(*(j / row.time_s for j in (row.energy_j, row.low_j, row.high_j)))


def process_names(rows: pd.DataFrame) -> list[str]:
    """Name processes by rank where there is one, else by host and process id."""
    hosts = rows.host.nunique() > 1
    names = []
    for host, pid, rank in zip(rows.host, rows.pid, rows["rank"], strict=True):
        name = f"rank {int(rank)}" if pd.notna(rank) else "all processes" if pid == NONE else f"pid {pid}"
        names.append(f"{name} on {clipped(host, 40)}" if hosts and isinstance(host, str) else name)
    return names


def sensor_name(sensor: Any) -> str:
    """Name a sensor. A UUID loses its middle, since those of one machine can differ at either end."""
    label = clipped(sensor.id, 18 if sensor.id.startswith("GPU-") else 40)
    return f"{clipped(sensor.name, 40)} ({label})" if isinstance(sensor.name, str) else label
