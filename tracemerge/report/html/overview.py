"""The first screen's short rankings, for a fleet or a model: which hosts, families, modules and kernels cost most."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.views import RunTotals, fleet, models

_RANKINGS, _ROWS, _NAME_CHARS = 3, 5, 46


@dataclass(frozen=True)
class Bar:
    label: str
    name: str
    figure: str
    remark: str
    length: float  # of the longest
    unresolved: bool = False


@dataclass(frozen=True)
class Ranking:
    section: str  # which has every row
    title: str
    remark: str
    bars: list[Bar]


def of(result: Result, totals: RunTotals) -> list[Ranking]:
    hosts, found = fleet.by_host(totals), []
    if len(hosts):
        found.append(Ranking("hosts", "Hosts", f"{_some(hosts)}against the median", _hosts(hosts)))
    if totals.attributed and (len(hosts) or models.is_model(result)):
        classes = result.groups[result.groups.by == "module"]
        wholes = result.modules.module[result.modules.path.map(len) == 1]
        inner = classes[~classes.name.isin(wholes)]
        for section, title, remark, rows in (
            ("groups", "Families", "share of the energy", models.families(result)),
            ("modules", "Modules", "each with its children", inner if len(inner) > 1 else classes),
            ("kernels", "Kernels", "share of the energy", result.kernels),
        ):
            if len(rows := rows[rows.energy_j > 0]) > 1:
                found.append(Ranking(section, title, _some(rows) + remark, _work(rows, totals)))
    return found[:_RANKINGS]


def _some(rows: pd.DataFrame) -> str:
    return f"{_ROWS} of {len(rows):,}; " * (len(rows) > _ROWS)


def _labelled(rows: pd.DataFrame) -> Iterator[tuple[str, Any]]:
    return zip(views.labels(rows.name.head(_ROWS), _NAME_CHARS), views.each_row(rows.head(_ROWS)), strict=True)


def _hosts(rows: pd.DataFrame) -> list[Bar]:
    longest = rows.energy_j.max() or 1
    return [
        Bar(label, row.name, f"{text.rounded(row.energy_j)} J", views.excess(row.excess), row.energy_j / longest)
        for label, row in _labelled(rows)
    ]


def _work(rows: pd.DataFrame, totals: RunTotals) -> list[Bar]:
    return [
        Bar(
            label,
            views.clipped(row.name, 300),
            views.joules(row.energy_j, row.low_j, row.high_j),
            views.share(row.energy_j, totals.total_j, totals.total_j),
            row.energy_j / rows.energy_j.max(),
            views.unresolved(row),
        )
        for label, row in _labelled(rows)
    ]
