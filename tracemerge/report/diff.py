"""The report of a difference between two sets of runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.export import arrow, summary
from tracemerge.model.comparison import LESS, MORE, RUN, UNCLEAR, Difference
from tracemerge.model.confidence import FLOOR
from tracemerge.model.errors import at_level
from tracemerge.model.result import Result
from tracemerge.model.schema.table import RegionPath
from tracemerge.report import figures, methods
from tracemerge.report.document import (
    USEFUL,
    Block,
    Column,
    Document,
    Figure,
    Name,
    Paragraph,
    Plot,
    Section,
    Table,
    Warnings,
)
from tracemerge.report.names import clipped, per
from tracemerge.report.render import html
from tracemerge.report.render.text import markdown

TOP, _PAGE_ROWS = 15, 1000
_MOST_OF = 0.8
COVERS = {
    "requests": "the time from the first request to the last, without the client's start-up",
    "prefill": "prefill alone, with its part of the idle energy",
    "decode": "decode alone, with its part of the idle energy",
    "steps": "the steps after the warm-up, without the program's start-up",
    "traced": "work plus idle in the traced time",
    "program": "the whole program, with its start-up",
    "recorded": "the whole recording",
}


class Change(NamedTuple):
    """A row of `Difference.rows`."""

    path: RegionPath
    verdict: str
    spread_known: bool
    a_runs: int
    b_runs: int
    a_cost_j: float
    b_cost_j: float
    low_j: float
    high_j: float
    change_percent: float
    low_percent: float
    high_percent: float

    @property
    def change_j(self) -> float:
        """The change, also of a row that one side lacks."""
        return float(np.nan_to_num(self.b_cost_j) - np.nan_to_num(self.a_cost_j))

    @property
    def half_width_j(self) -> float:
        """What decides the digits. A row that one side lacks has no interval, and gets few."""
        return abs(self.change_j) / 5 if math.isnan(self.low_j) else (self.high_j - self.low_j) / 2


def write(found: Difference, folder: Path) -> None:
    (folder / "diff.json").write_text(summary.difference_json(found), encoding="utf-8")
    (folder / "diff.md").write_text(markdown(describe(found)), encoding="utf-8")
    arrow.write_frame(found.rows, folder / "diff.csv")
    html.write_index(describe(found, _PAGE_ROWS), folder / "diff.html", images={})


def describe(found: Difference, top: int = TOP) -> Document:
    (total,) = figures.typed_rows(Change, found.rows.head(1))
    each, interval = per(found.per), "95% intervals"
    if not total.spread_known:
        interval += " of the measurement alone, since each side ran once"
    unlike = " The sides are not alike, so no change is a saving or a loss." if found.unlike else ""
    table = _table("total", "Scope", found.rows.head(1), found.rows.head(1))
    findings: list[Block] = []
    sections = []
    for scope in ("region", "kernel"):
        rows = found.rows[found.rows.scope == scope]
        if not found.unlike:
            findings += _largest_change(rows, scope)
        caption = f"The largest changes in {scope}s' energy{each} from A to B, with {interval}.{unlike}"
        sections.append(_changes(found, scope, rows, top, caption))
    opening: list[Block] = [
        Warnings(at_level(found.warnings, "warning")),
        *findings,
        Paragraph(f"A: {_runs(total.a_runs, found.sources[0])}. B: {_runs(total.b_runs, found.sources[1])}."),
        replace(table, caption=f"Mean energy{each} of A and B, with {interval}.{unlike}"),
        *(Paragraph(words, "note") for words in _coverage(found)),
        Plot("total", "sides", found, f"Energy{each} of each run, and each side's mean.{unlike}"),
    ]
    note = (
        "Changes are B minus A, with 95% intervals. The total and regions count work plus idle. "
        "A change is due in part to running longer or shorter, and in part to drawing more or less power."
    )
    closing: list[Block] = [Paragraph(note, "note"), Warnings(at_level(found.warnings, "note"))]
    return Document(
        _verdict(found, total),
        [Section("overview", "", opening, place="opening"), *sections, Section("notes", "", closing, place="closing")],
    )


def _verdict(found: Difference, total: Change) -> str:
    energy = f"energy{per(found.per)}"
    if found.unlike:
        return f"Cannot tell whether B uses less {energy} than A: the runs are not alike"
    unknown = "" if total.spread_known else "; the spread between runs is unknown"
    if total.verdict not in (LESS, MORE):
        return f"Cannot tell whether B uses less {energy} than A: {_percent(total)}{unknown}"
    return f"B uses {total.verdict} {energy} than A: {_percent(total)}{unknown}"


def _runs(number: int, sources: Sequence[str]) -> str:
    return f"{text.count(number, 'run')}, {'such as ' if len(sources) > 1 else ''}{sources[0]}"


def _coverage(found: Difference) -> Iterator[str]:
    """Say what the figures are for, and which regions were taken for the same."""
    words = f"The total covers {' or '.join(COVERS[name] for name in found.covers)}."
    if found.per not in (None, RUN):
        words += f" All figures are{per(found.per)}."
        if len(found.rows) > 1:
            words += " Regions and kernels are those of the whole run, with any warm-up."
    yield words
    for a, b in found.renamed[:TOP]:
        yield f"B's region “{clipped(b)}” is compared as A's “{clipped(a)}”."


def _largest_change(rows: pd.DataFrame, scope: str) -> Iterator[Paragraph]:
    """Name the largest clear change. Of regions, that is the innermost which still holds most of it."""
    clear = [row for row in figures.typed_rows(Change, rows[rows.verdict != UNCLEAR]) if row.change_j]
    if not clear:
        return
    top = max(clear, key=lambda row: abs(row.change_j))
    inside = [row for row in clear if row.path[: len(top.path)] == top.path and row.change_j / top.change_j >= _MOST_OF]
    row = max(inside, key=lambda row: len(row.path))
    how = _percent(row) if row.verdict in (LESS, MORE) else row.verdict
    joules = _with_sign(row.change_j, max(row.half_width_j, abs(top.change_j) / 100))
    name = Name(row.path[-1], row.path[:-1])
    yield Paragraph([f"The {scope} that changed most is ", name, f": {joules} J, {how}."], "finding")


def _changes(found: Difference, scope: str, rows: pd.DataFrame, top: int, caption: str) -> Section:
    """Show the largest changes, the clear ones first."""
    size = (rows.b_cost_j.fillna(0) - rows.a_cost_j.fillna(0)).abs()
    shown = rows.iloc[np.lexsort((-size, rows.verdict == UNCLEAR))[:top]]
    if scope == "region":
        caption += " Regions count work plus idle, and include those inside them."
    if shown.change_j.isna().any():
        caption += " What only one side has is given without an interval."
    table = replace(_table(f"{scope}s", scope.title(), rows, shown), caption=caption)
    plot = Plot(f"{scope}s", "changes", replace(found, rows=shown), f"{caption} {table.how_many}")
    return Section(f"{scope}s", f"{scope.title()}s", [table, plot] if len(rows) else [])


def _with_sign(value: float, half_width: float) -> Figure:
    written = text.rounded(abs(value), half_width)
    if not math.isnan(value) and written.strip("0.,"):
        written = f"{'-' if value < 0 else '+'}{written}"
    return Figure(written, value)


def _percent(row: Change) -> Figure:
    half = (row.high_percent - row.low_percent) / 2
    if math.isnan(half):
        return figures.MISSING
    written = f"{_with_sign(row.change_percent, half)} ± {text.rounded(half, half)}%"
    if row.low_percent < -100:  # no more than all can be saved, so the interval is lopsided
        written = f"{_with_sign(row.change_percent, min(half, 30))}% (-100 to {_with_sign(row.high_percent, half)})"
    return Figure(written, row.change_percent, row.low_percent, row.high_percent)


def _table(id: str, heading: str, data: pd.DataFrame, shown: pd.DataFrame) -> Table:
    rows = figures.typed_rows(Change, shown)
    digits = [row.half_width_j for row in rows]
    verdicts = [
        f"{row.verdict} (spread unknown)" if row.verdict in (LESS, MORE) and not row.spread_known else row.verdict
        for row in rows
    ]
    parts = {"Due to time": shown.from_time_j, "Due to power": shown.from_power_j}
    if (idle_j := shown.b_idle_j - shown.a_idle_j).notna().any():
        parts |= {"Work change": shown.b_work_j - shown.a_work_j, "Idle change": idle_j}
    columns = [
        Column(heading, [Name(arrow.path_text(row.path) or "Total") for row in rows]),
        Column("Change", [_with_sign(row.change_j, row.half_width_j) for row in rows], "J", USEFUL),
        Column("Change", list(map(_percent, rows))),
        Column("Verdict", verdicts),
        Column("A", list(map(figures.rounded, shown.a_cost_j, digits)), "J"),
        Column("B", list(map(figures.rounded, shown.b_cost_j, digits)), "J"),
        *(Column(title, list(map(_with_sign, joules, digits)), "J", USEFUL) for title, joules in parts.items()),
    ]
    return Table(id, columns, data, file="diff.csv")


def statistics(found: Difference, results: Sequence[Result]) -> Iterator[str]:
    """Say, for a paper's methods, how the sides were compared."""
    (total,) = figures.typed_rows(Change, found.rows.head(1))
    yield f"The comparison rests on {text.count(total.a_runs, 'run')} of A and {text.count(total.b_runs, 'run')} of B."
    yield from _coverage(found)
    if total.spread_known:
        lone = ", where the lone run borrows the other side's spread" if min(total.a_runs, total.b_runs) == 1 else ""
        yield (
            f"Changes are B minus A. Their 95% intervals combine the spread between runs, by Welch's test{lone}, with "
            "the attribution's systematic error. They are not corrected for multiple comparisons."
        )
    else:
        yield (
            f"Changes are B minus A. Their 95% intervals cover only the measurement, at least ±{FLOOR:.0%} on each "
            "side, and not the spread between runs."
        )
    yield f"In each side's own figures, {methods.gain(results)}"
    yield "It scales both sides alike on one GPU, and enters a change's interval in full between GPUs."
