"""Figures as a flat dictionary of numbers, as experiment trackers take them."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tracemerge.model.comparison import Difference
from tracemerge.model.result import Result
from tracemerge.report import views

_DEEPEST = 2  # levels of regions
_BOUNDED = ("energy_j", "low_j", "high_j")
_CHANGES = ("a_cost_j", "b_cost_j", "change_j", "low_j", "high_j", "change_percent", "low_percent", "high_percent")
Metric = tuple[tuple[str, ...], float]


def flat(metrics: Iterable[Metric]) -> dict[str, float]:
    """Join each name's parts by slashes, with only the characters that MLflow allows. Missing figures are left out."""
    found: dict[str, float] = {}
    for parts, value in metrics:
        if math.isfinite(value):
            found.setdefault("/".join(re.sub(r"[^\w -]", "_", part) for part in ("energy", *parts)), float(value))
    return found


def of_row(row: Any, prefix: tuple[str, ...], columns: Iterable[str]) -> Iterator[Metric]:
    return (((*prefix, column), getattr(row, column)) for column in columns)


def of_result(result: Result) -> Iterator[Metric]:
    totals = views.run_totals(result)
    yield from of_row(totals, (), ("total_j", "work_j", "idle_j", "untraced_j"))
    yield from ((("time_s",), totals.seconds), (("warnings",), len(result.warnings)))
    for row in views.each_row(result.per_unit):
        yield from of_row(row, ("per_unit", row.unit), _BOUNDED)
    for row in views.each_row(result.groups[result.groups.by.isin(["kind", "family", "phase", "module"])]):
        yield from of_row(row, (row.by, row.name), _BOUNDED)
    for row in views.each_row(result.regions[result.regions.path.map(len) <= _DEEPEST]):
        yield from of_row(row, ("region", *row.path), (*_BOUNDED, "idle_j"))


def of_difference(found: Difference) -> Iterator[Metric]:
    yield ("warnings",), len(found.warnings)
    for row in views.each_row(found.rows[found.rows.scope != "kernel"]):
        if len(row.path) <= _DEEPEST:
            yield from of_row(row, ("region", *row.path) if row.path else (), _CHANGES)
