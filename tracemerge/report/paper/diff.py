"""A difference's plots, tables and methods."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.comparison import LESS, MORE, ONLY_A, ONLY_B, UNCLEAR, Difference
from tracemerge.model.confidence import FLOOR
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.paper import contents
from tracemerge.report.paper.contents import DOUBT, NAME_LETTERS, Contents, Plot, Table, left_out
from tracemerge.report.plots import layout
from tracemerge.report.study import diff as writer
from tracemerge.report.study import wording
from tracemerge.report.text.blocks import Listing, Row
from tracemerge.report.views import methods

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VERDICTS = {
    LESS: ("Less", layout.WORK),
    MORE: ("More", "#c8553d"),
    UNCLEAR: ("Cannot tell", "#d9dde3"),
    ONLY_A: ("Only in A", layout.UNRESOLVED),
    ONLY_B: ("Only in B", "#f1c58a"),
}
_PLOTTED = ["path", "a_cost_j", "b_cost_j", "change_j", "low_j", "high_j", "verdict"]


def of(found: Difference, results: Sequence[Result], top: int) -> Contents:
    each, top = wording.per(found.per), min(top, contents.MOST_ROWS)
    total = found.rows.head(1)
    interval = "95% intervals" + " of the measurement alone, since each side ran once" * (not total.spread_known.all())
    unlike = " The sides are not alike, so no change is a saving or a loss." * bool(found.unlike)
    plots = [Plot("total", f"Energy{each} of each run, and each side's mean.{unlike}", partial(_runs, found))]
    tables = [_table("total", f"Mean energy{each} of A and B, with {interval}.{unlike}", "Scope", total, total)]
    for scope in ("region", "kernel"):
        if len(rows := found.rows[found.rows.scope == scope]):
            shown = writer.largest(rows, top)
            caption = f"The largest changes in {scope}s' energy{each} from A to B, with {interval}."
            caption += " Regions count work plus idle, and include those inside them." * (scope == "region")
            caption += " What only one side has is given without an interval." * bool(shown.change_j.isna().any())
            caption += unlike + left_out(len(shown), len(rows))
            plots.append(Plot(f"{scope}s", caption, partial(_changes, shown, each)))
            tables.append(_table(f"{scope}s", caption, scope.title(), shown, rows))
    sentences = [*methods.measurement(results), *_statistics(found, results), *contents.software(results)]
    return Contents(plots, tables, sentences, found.warnings, list(contents.lacking(results)), {"runs": found.runs})


def _statistics(found: Difference, results: Sequence[Result]) -> Iterator[str]:
    total = found.rows.iloc[0]
    yield f"The comparison rests on {text.count(total.a_runs, 'run')} of A and {text.count(total.b_runs, 'run')} of B."
    yield writer.covers(found)
    for a, b in found.renamed[: contents.MOST_ROWS]:
        yield f"B's region “{views.clipped(b)}” is compared as A's “{views.clipped(a)}”."
    if total.spread_known:
        lone = ", where the lone run borrows the other side's spread" * bool(min(total.a_runs, total.b_runs) == 1)
        yield (
            f"Changes are B minus A. Their 95% intervals combine the spread between runs, by Welch's test{lone}, with "
            "the attribution's systematic error. They are not corrected for multiple comparisons."
        )
    else:
        yield (
            f"Changes are B minus A. Their 95% intervals cover only the measurement, at least ±{FLOOR:.0%} on each "
            "side, and not the spread between runs."
        )
    yield f"In each side's own figures, t{methods.gain(results)[1:]}"
    yield "It scales both sides alike on one GPU, and enters a change's interval in full between GPUs."


def _table(name: str, caption: str, heading: str, shown: pd.DataFrame, figures: pd.DataFrame) -> Table:
    rows = []
    for row, label in zip(views.each_row(shown), views.labels(shown.path, NAME_LETTERS), strict=True):
        cells = writer.cells(row)
        change = cells["Change"] + DOUBT * (row.verdict == UNCLEAR)
        if row.verdict in (ONLY_A, ONLY_B):  # with no interval to support more digits
            joules = {"A J": row.a_cost_j, "B J": row.b_cost_j}
            change, cells = row.verdict, {side: text.rounded(j, j / 5) for side, j in joules.items()}
        rows.append(Row(label or "Total", {"A (J)": cells["A J"], "B (J)": cells["B J"], "Change": change}))
    caption += f" {DOUBT}No change can be told." * bool((shown.verdict == UNCLEAR).any())
    return Table(name, caption, Listing(heading, rows), figures)


def _runs(found: Difference, figure: "Figure") -> pd.DataFrame:
    rows, axes = found.runs[["side", "source", "energy_j"]], figure.subplots()
    layout.set_height(figure, 1.1)
    for at, (_, own) in enumerate(rows.groupby("side")):
        axes.barh(at, own.energy_j.mean(), 0.7, color=layout.UNRESOLVED, label="Mean")
        apart = np.linspace(-0.3, 0.3, len(own) + 2)[1:-1]
        axes.plot(own.energy_j, at + apart, "o", color="black", markersize=2, label="One run")
    axes.set_yticks([0, 1], ["A", "B"])
    axes.set_xlabel(f"Energy{wording.per(found.per)} (J)", **layout.AS_TEXT)
    axes.invert_yaxis()
    layout.legend(figure)
    return rows


def _changes(shown: pd.DataFrame, each: str, figure: "Figure") -> pd.DataFrame:
    rows = shown[_PLOTTED].assign(change_j=shown.b_cost_j.fillna(0) - shown.a_cost_j.fillna(0))
    axes, at = figure.subplots(), np.arange(len(rows))
    height = layout.named_rows(figure, axes, rows.path)
    for verdict, (label, colour) in _VERDICTS.items():
        if (chosen := (rows.verdict == verdict).to_numpy()).any():
            axes.barh(at[chosen], rows.change_j[chosen], height, color=colour, label=label)
    style: dict[str, Any] = {"fmt": "none", "color": "black", "lw": 0.8, "capsize": 2, "capthick": 0.8}
    bounds = layout.errors(rows.change_j, rows.low_j, rows.high_j)
    axes.errorbar(rows.change_j, at, xerr=bounds, label="95% interval", **style)
    axes.axvline(0, color=layout.MEASURED, lw=0.6, zorder=1)
    for row in range(len(rows)):  # leads from a name to its bar
        axes.axhline(row, color="#d9dde3", lw=0.5, zorder=0)
    axes.use_sticky_edges = False
    axes.set_xlabel(f"Change in energy{each}, B minus A (J)", **layout.AS_TEXT)
    layout.legend(figure)
    return rows
