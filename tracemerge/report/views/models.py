"""The parts of a model that reports show: families of kernels, operators, and joules per FLOP."""

from typing import Any

import pandas as pd

from tracemerge.model.result import Result
from tracemerge.report.views.wording import joules

_MANY = 4  # families
_NOTABLE, _NEARLY_ALL = 0.02, 0.999  # of the time


def families(result: Result) -> pd.DataFrame:
    """Select the families, unless most of the work is in none, as in a program that is no neural network."""
    rows = result.groups[result.groups.by == "family"]
    telling = len(rows) > 1 and rows.time_s[rows.name == "other"].sum() < rows.time_s.sum() / 2
    return rows if telling else rows.iloc[:0]


def is_model(result: Result) -> bool:
    """Say whether the inputs ask about kernels rather than regions: they hold a replay, modules or many families."""
    return bool((result.kernels.resolved_by == "replay").any() or len(result.modules) or len(families(result)) >= _MANY)


def operators(result: Result) -> pd.DataFrame:
    """Select the operators, unless they launched next to none of the work, as a library's few ranges do."""
    rows = result.groups[result.groups.by == "operator"]
    return rows if rows.time_s.sum() >= _NOTABLE * result.kernels.time_s.sum() else rows.iloc[:0]


def kinds(result: Result) -> pd.DataFrame:
    """Select the kinds of work, unless one is nearly all of it, or a model's families divide it more finely."""
    rows = result.groups[result.groups.by == "kind"]
    mixed = rows.time_s.max() < _NEARLY_ALL * rows.time_s.sum()
    return rows if mixed and len(families(result)) < _MANY else rows.iloc[:0]


def per_flop(row: Any) -> str:
    return joules(row.flop_j, row.flop_low_j, row.flop_high_j)
