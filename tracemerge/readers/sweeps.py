"""Sweeps that other tools made: a plain table with a row for each run, and the folders of Frontier's sweep scripts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Floats
from tracemerge.model.comparison import CROSS, are_crossed, number, run_table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.source import Source
from tracemerge.readers.text.rows import find_header, key
from tracemerge.readers.text.table import TextTable, read_table

_SECONDS = {"s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "min": 60, "h": 3600}
_JOULES = {"j": 1, "joules": 1, "kj": 1e3, "wh": 3600, "kwh": 3.6e6, "mJ": 1e-3, "MJ": 1e6}
_TIME, _ENERGY = re.compile(r"duration|elapsed|time(?!stamp)|^seconds$"), re.compile("energy|joules")
_PART = re.compile("cpu|mem|dram")
_FOLDER = re.compile(r"maxsclk_(\d+)")
_COUNTER = re.compile(r"\s*(\d+) J(?: (\d+) us)?\s*")
_EPOCH_US = 10**15  # a smaller stamp counts from the node's boot


def _fits(keys: Sequence[str]) -> bool:
    return len(keys) >= 3 and any(map(_TIME.search, keys)) and any(map(_ENERGY.search, keys))


def is_table_of_runs(source: Source) -> bool:
    """Say whether a file is a table with a setting, a time and an energy."""
    return find_header(source, _fits) is not None


def read_runs(source: Source, series: str, by: str | None) -> tuple[pd.DataFrame, str, tuple[Caveat, ...]]:
    """Return a table's runs, the name of the setting that was swept, and warnings. `by` names the setting's column."""
    rows = read_table(source, find_header(source, _fits))
    keys = list(rows.header.keys)
    time = _only_column(rows, [n for n, name in enumerate(keys) if _TIME.search(name)], "time")
    energies = [n for n, name in enumerate(keys) if _ENERGY.search(name) and not _PART.search(name)]
    factors = _factors(rows, [n for n, name in enumerate(keys) if n != time and not _ENERGY.search(name)], by)
    rows = rows.with_values_in(*factors)
    columns = {"time_s": _in_base_units(rows, time, _SECONDS, "time_s")}
    for scope in ("gpu", "node"):
        if own := [n for n in energies if ("node" in keys[n]) == (scope == "node")]:
            columns[f"{scope}_j"] = _in_base_units(
                rows, _only_column(rows, own, f"{scope} energy"), _JOULES, "energy_j"
            )
    runs = pd.DataFrame(columns)
    sound = (runs.time_s > 0) & (runs.drop(columns="time_s") > 0).any(axis=1)
    runs = runs.assign(
        series=np.asarray(rows.text("series")) if "series" in rows else series,
        setting=list(map(CROSS.join, zip(*(_labels(rows, column) for column in factors), strict=True))),
        round=list(map(number, rows.text("round"))) if "round" in rows else np.nan,
        source=[f"{source.name}, line {line}" for line in rows.lines],
        failed=np.where(sound, None, "no time or no energy"),  # type: ignore[call-overload]
    )
    return run_table(runs), CROSS.join(map(rows.name, factors)), rows.warnings


def _labels(rows: TextTable, column: int) -> list[str]:
    """Read settings as text, with numbers written one way, so that 900 and 900,0 are one setting."""
    texts = rows.text(column)
    try:
        if not rows.unit_in_cells(column):  # 1k is not 1
            return [f"{value:.12g}" for value in rows.numbers(column)]
    except TracemergeError:
        if texts.categories.str.fullmatch(r"\d+([.,]\d{3})?").all():  # decimals or thousands
            raise
    return list(texts)


def _only_column(rows: TextTable, found: list[int], what: str) -> int:
    if len(found) > 1:
        names = " and ".join(f"'{rows.name(n)}'" for n in found)
        raise TracemergeError(f"{rows.source}: {names} could each be the {what}. Keep one, or rename the others.")
    return found[0]


def _factors(rows: TextTable, free: list[int], by: str | None) -> list[int]:
    """Find the setting's column, or the two that were swept together."""
    keys = rows.header.keys
    if by and "," in by and key(by) not in keys:
        return [column for name in by.split(",", 1) for column in _factors(rows, free, name.replace(",", " "))]
    if by is None:
        found = [n for n in free if keys[n] not in ("series", "round", "run", "")]
        found = [n for n in found if len(rows.text(n).categories) > 1] or found
        values = pd.DataFrame({n: np.asarray(rows.text(n)) for n in found})
        if len(found) == 2 and are_crossed(values, *found) and are_crossed(values, *found[::-1]):
            return found
    else:
        found = [n for n in free if keys[n] == key(by)] or [n for n in free if key(by) in keys[n]]
    if len(found) != 1:
        listed = ", ".join(rows.name(n) for n in free)
        raise TracemergeError(f"{rows.source}: say with --by which column is the setting, out of: {listed}.")
    return found


def _in_base_units(rows: TextTable, column: int, units: Mapping[str, float], example: str) -> Floats:
    name = rows.name(column)
    unit = rows.unit(column) or re.split(r"[\s_/.-]+|(?<=[a-z]{3})(?=[A-Z])", name.strip())[-1]
    factor = units.get(unit, units.get(unit.lower()))
    if factor is None:
        raise TracemergeError(
            f"{rows.source}: column '{name}' has no unit that is known ({', '.join(units)}). Name it like {example}."
        )
    return rows.numbers(column) * factor


@dataclass(frozen=True)
class FrontierStep:
    """One run of a sweep on Frontier."""

    folder: Path
    mhz: str
    exports: tuple[Path, ...]  # Omnistat's
    time_s: float | None = None
    node_j: float | None = None  # summed over the nodes
    nodes: int | None = None
    unix_ns: tuple[int, int] | None = None
    failed: str | None = None


def frontier_steps(root: Path) -> list[FrontierStep]:
    """Read the `maxsclk_<MHz>` folders in `root`, each of which holds Cray's energy counters for every node."""
    found = [(path, match[1]) for path in sorted(root.iterdir()) if (match := _FOLDER.fullmatch(path.name))]
    return [_step(path, mhz) for path, mhz in found if (path / "time_start.txt").exists()]


def _step(folder: Path, mhz: str) -> FrontierStep:
    step = FrontierStep(folder, mhz, tuple(sorted(folder.rglob("omnistat-rocm*.csv"))))
    nodes = sorted({path.stem.rpartition("_node_")[2] for path in folder.glob("energy_*_node_*.txt")})
    try:
        began, ended = (_time(folder / f"time_{edge}.txt") for edge in ("start", "end"))
        first, last = ([_counter(folder / f"energy_{edge}_node_{n}.txt") for n in nodes] for edge in ("start", "end"))
    except OSError as problem:
        return replace(step, failed=f"cannot read {problem.filename}: {problem.strerror}")
    except TracemergeError as problem:
        return replace(step, failed=str(problem))
    step = replace(step, time_s=(ended - began).total_seconds(), nodes=len(nodes) or None)
    used = [after[0] - before[0] for before, after in zip(first, last, strict=True)]
    if ended <= began or any(joules <= 0 for joules in used):
        return replace(step, failed="its clock or a node's energy counter did not advance")
    if nodes and min(stamp for _, stamp in first) > _EPOCH_US:
        step = replace(step, unix_ns=(min(stamp for _, stamp in first) * 1000, max(stamp for _, stamp in last) * 1000))
    return replace(step, node_j=sum(used) or None)


def _time(path: Path) -> pd.Timestamp:
    written = path.read_text("utf-8-sig", "replace").strip()
    time = pd.to_datetime(written, format="ISO8601", errors="coerce")
    if pd.isna(time):
        raise TracemergeError(f"{path} holds {written[:40]!r}, not a time")
    return time


def _counter(path: Path) -> tuple[int, int]:
    written = path.read_text("utf-8-sig", "replace")
    if not (match := _COUNTER.fullmatch(written)):
        raise TracemergeError(f"{path} holds {written[:40]!r}, not a Cray energy counter")
    return int(match[1]), int(match[2] or 0)
