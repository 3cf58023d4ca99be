"""Figures as a flat dictionary of numbers, as experiment trackers take them."""

import math
import re
from collections.abc import Iterable, Mapping

import pandas as pd

from tracemerge.model.comparison import NODE, TOTAL, Difference
from tracemerge.model.result import Result
from tracemerge.totals.headline import run_totals

_DEEPEST = 2  # levels of regions
_BOUNDED = ["energy_j", "low_j", "high_j"]
_CHANGES = ["a_cost_j", "b_cost_j", "change_j", "low_j", "high_j", "change_percent", "low_percent", "high_percent"]


def flatten(figures: Mapping[str, float], prefix: Iterable[str] = ()) -> dict[str, float]:
    """Name figures `energy/PREFIX/NAME`, with only the characters that MLflow allows. Missing ones are left out."""
    folder = "/".join(re.sub(r"[^\w -]", "_", part) for part in ("energy", *prefix))
    return {f"{folder}/{name}": float(value) for name, value in figures.items() if math.isfinite(value)}


def _by_row(rows: pd.DataFrame, prefixes: Iterable[Iterable[str]]) -> dict[str, float]:
    """Flatten each row. Of rows whose names become the same, the first is kept."""
    found: dict[str, float] = {}
    for prefix, values in zip(prefixes, rows.to_numpy(float), strict=True):
        for name, value in flatten(dict(zip(rows.columns, values, strict=True)), prefix).items():
            found.setdefault(name, value)
    return found


def for_result(result: Result) -> dict[str, float]:
    totals = run_totals(result)
    figures = {name: getattr(totals, name) for name in ("total_j", "work_j", "idle_j", "foreign_j", "time_s")}
    groups = result.groups[result.groups.by.isin(["kind", "family", "phase", "module"])]
    regions = result.regions[result.regions.path.map(len) <= _DEEPEST]
    return (
        flatten(figures | {"warnings": len(result.warnings)})
        | _by_row(result.per_unit[_BOUNDED], (("per_unit", unit) for unit in result.per_unit.unit))
        | _by_row(groups[_BOUNDED], zip(groups.by, groups.name, strict=True))
        | _by_row(regions[[*_BOUNDED, "idle_j"]], (("region", *path) for path in regions.path))
    )


def for_difference(found: Difference) -> dict[str, float]:
    rows = found.rows[found.rows.scope.isin([TOTAL, NODE, "region"]) & (found.rows.path.map(len) <= _DEEPEST)]
    prefixes = (() if scope == TOTAL else (scope, *path) for scope, path in zip(rows.scope, rows.path, strict=True))
    return flatten({"warnings": len(found.warnings)}) | _by_row(rows[_CHANGES], prefixes)
