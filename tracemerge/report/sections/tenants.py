"""A shared server: its requests' energy by tenant, model or any other label of `--label`, and by GPU."""

import pandas as pd

from tracemerge import text
from tracemerge.model.options import GROUPINGS
from tracemerge.model.schema.energy import GROUPS, GroupRow
from tracemerge.report import figures
from tracemerge.report.document import (
    ESSENTIAL,
    FOREMOST,
    USEFUL,
    Block,
    Column,
    Figure,
    Name,
    Plot,
    Section,
    Table,
    Whole,
)
from tracemerge.report.sections import BOUNDS, Run

_NOTE = "These figures count prefill and decode together, and leave out the idle energy between requests."


def tenants(run: Run) -> Section:
    groups, blocks = run.result.groups, list[Block]()
    for number, (by, rows) in enumerate(groups[~groups.by.isin(GROUPINGS)].groupby("by", sort=False), start=1):
        data, label = run.shown.matching(rows, "name"), text.printable(str(by))
        caption = f"Energy of the requests by {label}, with {BOUNDS}."
        blocks.append(_table(f"label{number}", label, data, rows.energy_j.sum(), run.shown.top, caption))
        if data.energy_j.count() > 1:
            blocks.append(Plot(f"label{number}", "bars", data.head(run.shown.top), caption))
    return Section("tenants", "Who used the energy", blocks, ESSENTIAL)


def _table(id: str, label: str, data: pd.DataFrame, total_j: float, most: int, caption: str) -> Table:
    rows = GROUPS.rows(data.head(most))
    shares = [figures.share(row.energy_j, total_j, row.half_width_j) for row in rows]
    idle = [figures.rounded(row.idle_j, row.half_width_j) for row in rows]
    columns = [
        Column(label, [Name(row.name) for row in rows]),
        Column("Energy", [figures.work(row) for row in rows], "J", hint="With 95% bounds.", bars=True),
        Column("Share", shares, hint="Of all requests' energy."),
        Column("Per request", [_each(row, row.calls) for row in rows]),
        Column("Per output token", [_each(row, row.tokens) for row in rows], bars=True),
        Column("Requests", [figures.number(row.calls) for row in rows], importance=USEFUL),
        Column("Idle", idle, "J", USEFUL, "Its part of the idle energy between requests, in proportion."),
    ]
    ranked = range(len(rows)) if data.energy_j.notna().all() else ()
    return Table(
        id,
        columns,
        data,
        f"By {label}",
        caption=caption,
        note=_NOTE,
        whole=Whole(total_j, data.energy_j.sum(), "not matched") if total_j > 0 else None,
        file="csv/groups.csv",
        importance=FOREMOST,
        ranked_rows=ranked,
        ranked_by=f"by {label}",
    )


def _each(row: GroupRow, count: float) -> Figure:
    return figures.joules(row.energy_j / count, row.low_j / count, row.high_j / count) if count > 0 else figures.MISSING
