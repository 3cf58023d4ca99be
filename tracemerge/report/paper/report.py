"""One result's plots, tables and methods."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import RESOLVED
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result, repeats
from tracemerge.report import plots, views
from tracemerge.report.paper import contents
from tracemerge.report.paper.contents import DOUBT, NAME_LETTERS, REPLAYED, Contents, Plot, Table, left_out
from tracemerge.report.plots import charts
from tracemerge.report.text.blocks import Listing, Row
from tracemerge.report.views import RunTotals, methods, models, serving
from tracemerge.report.views.footprint import footprint_words

_BOUNDS = "95% bounds within one recording"
_WINDOWS = {"traced": "the traced time", "program": "the whole program", "recorded": "the whole recording"}
_GROUPS = {"families": "Family", "modules": "Module"}
_NESTED = " A module includes those inside it."
_KEPT = ["calls", "time_s", "energy_j", "low_j", "high_j", "resolved", "resolved_by"]


def of(result: Result, top: int) -> Contents:
    totals, top = views.run_totals(result), min(top, contents.MOST_ROWS)
    if totals.window == "none":
        raise TracemergeError("This result has no energy to put in a paper. Merge its inputs with their recording.")
    groups = {"families": models.families(result), "modules": result.groups[result.groups.by == "module"]}
    groups = {name: rows for name, rows in groups.items() if rows.energy_j.notna().any()}
    tables = [
        _summary(result, totals),
        *_requests(result),
        *_regions(result, totals, top),
        *_ranked(result, "kernels", "Kernel", result.kernels, top),
        *(table for name, rows in groups.items() for table in _ranked(result, name, _GROUPS[name], rows, top)),
        *_hosts(totals, top),
    ]
    sentences = [methods.methods(result), *contents.software([result]), footprint_words(result, totals)]
    drawn = list(_plots(result, totals, groups, top))
    return Contents(drawn, tables, list(filter(None, sentences)), result.warnings, list(contents.lacking([result])))


def _plots(result: Result, totals: RunTotals, groups: dict[str, pd.DataFrame], top: int) -> Iterator[Plot]:
    def first(rows: pd.DataFrame) -> str:
        return left_out(min(top, len(rows)), len(rows))

    host = next(iter(views.plotted_hosts(result)), "")
    line = next(iter(views.power_lines(result, host)), "")
    sensors = f" The line is the {line[0].lower()}{line[1:]}." if line.startswith("Sum of") else ""
    hosts = len(views.hosts(result))
    where = f" on {views.clipped(host)}, one of {hosts:,} hosts" * (hosts > 1)
    fitted = " Reconstructed power is what the attributed energy implies." * totals.attributed
    charged = "launched in" if result.basis == "launches" else "done during"
    captions = {
        "timeline": f"Power over time{where}{', below the regions' * bool(len(result.spans))}.{sensors}{fitted}",
        "regions": f"Energy of the work {charged} the costliest regions, with {_BOUNDS}. A region includes those "
        f"inside it.{first(result.regions)}",
        "kernels": f"Energy of the costliest kernels, with {_BOUNDS}.{first(result.kernels)}",
        "flame": "Flame graph of the run. Below each region lie its parts.",
        "power": f"Mean power of the costliest kernels against their total time, with {_BOUNDS}."
        + _over_cap(result, views.plottable_kernels(result)),
        "ranks": "Each region in each process, against that region's median. Differences within the bounds count as 0.",
        "steps": "Energy of each step.",
        "concurrency": f"Energy to decode one token against the size of the batch, with {_BOUNDS}.",
    }
    for name in plots.available(result):
        yield Plot(name, captions[name], partial(plots.draw, result, name, bars=top))
    for name, rows in groups.items():
        caption = f"Energy of the kernels by {_GROUPS[name].lower()}, with {_BOUNDS}."
        caption += _NESTED * (name == "modules") + first(rows)
        yield Plot(name, caption, partial(charts.bars, rows.head(top), "name"))
    if len(result.requests.dropna(subset=["energy_j", "output_tokens", "concurrency"])):
        yield Plot("requests", "Energy of each request against its length.", partial(charts.requests, result))


def _over_cap(result: Result, rows: pd.DataFrame) -> str:
    over = (rows.low_j > rows.time_s * result.sensors.power_cap_w.astype(float).max()).any()
    return " The power cap binds a mean over time, so brief kernels can draw more." * bool(over)


def _summary(result: Result, totals: RunTotals) -> Table:
    figures = [("Energy", totals.total_j, np.nan, np.nan, "J")]
    if totals.attributed:
        parts = {"Work": totals.work_j, "Idle": totals.idle_j, "Untraced": totals.untraced_j}
        figures += [(name, joules, np.nan, np.nan, "J") for name, joules in parts.items() if pd.notna(joules)]
    rows = [
        Row(name, {"Value": f"{text.rounded(joules, totals.total_j / 100)} J"}, int(name != "Energy"))
        for name, joules, *_ in figures
    ]
    time = "Time" if totals.counted.host.nunique() < 2 else "Time on the longest host"
    figures.append((time, totals.seconds, np.nan, np.nan, "s"))
    rows.append(Row(time, {"Value": text.seconds(totals.seconds)}))
    units = serving.own_units(result).dropna(subset="energy_j")
    for row in views.each_row(units):
        figures.append((name := f"Energy per {views.one_of(row.unit)}", row.energy_j, row.low_j, row.high_j, "J"))
        rows.append(Row(name, {"Value": views.joules(row.energy_j, row.low_j, row.high_j) + _doubt(row)}))
    summed = f", summed over {repeats(result):,} runs" * (repeats(result) > 1)
    caption = f"Energy of {methods.hardware(totals.counted)} over {_WINDOWS[totals.window]}{summed}."
    caption += f" Figures per unit include idle energy, and have {_BOUNDS}." * bool(len(units))
    table = pd.DataFrame(figures, columns=["quantity", "value", "low", "high", "unit"])
    return _table("summary", caption, "Quantity", rows, table)


def _doubt(row: Any) -> str:
    return DOUBT * bool((row.high_j - row.low_j) / 2 > RESOLVED * row.energy_j)


def _table(name: str, caption: str, heading: str, rows: list[Row], figures: pd.DataFrame) -> Table:
    """Make a table whose caption explains the marks that it has."""
    marks = {DOUBT: f"Not resolved: the bounds are wider than ±{RESOLVED:.0%}.", REPLAYED: "Resolved by replay."}
    cells = "".join(cell for row in rows for cell in row.cells.values())
    caption += "".join(f" {mark}{meaning}" for mark, meaning in marks.items() if mark in cells)
    return Table(name, caption, Listing(heading, rows), figures)


def _joules(row: Any) -> str:
    if row.high_j == 0:
        return "0"
    mark = DOUBT if views.unresolved(row) else REPLAYED * (str(row.resolved_by) == "replay")
    return text.bounded(row.energy_j, row.low_j, row.high_j) + mark


def _regions(result: Result, totals: RunTotals, top: int) -> Iterator[Table]:
    if not result.regions.energy_j.notna().any():
        return
    shown, rows = views.ranked_regions(result, top), []
    has_idle = shown.idle_j.notna().any()
    for row, label in zip(views.each_row(shown), views.labels(shown.name, NAME_LETTERS), strict=True):
        cells = {"Calls": f"{row.calls:,}", "Work (J)" if has_idle else "Energy (J)": _joules(row)}
        cells |= {"Idle (J)": text.rounded(row.idle_j, max(row.half_j, row.idle_j / 30))} if has_idle else {}
        cells["Share"] = views.share(row.cost_j, totals.total_j, row.half_j)
        rows.append(Row(label, cells, len(row.path) - 1))
    idle = " Idle energy has no bounds. The share counts work plus idle." * bool(has_idle)
    caption = f"The costliest regions, with {_BOUNDS}.{idle} A region includes those inside it."
    caption += left_out(len(rows), len(result.regions))
    yield _table("regions", caption, "Region", rows, result.regions[["path", *_KEPT, "idle_j"]])


def _ranked(result: Result, name: str, heading: str, figures: pd.DataFrame, top: int) -> Iterator[Table]:
    shown, rows = figures.dropna(subset="energy_j").head(top), []
    for row, label in zip(views.each_row(shown), views.labels(shown.name, NAME_LETTERS), strict=True):
        watts = views.bounded_watts(row) if row.time_s > 0 else "–"
        rows.append(Row(label, {"Time": text.seconds(row.time_s), "Energy (J)": _joules(row), "Power (W)": watts}))
    if rows:
        caption = f"The costliest {name}{' of kernels' * (name == 'families')}, with {_BOUNDS}."
        caption += _over_cap(result, shown)
        if name == "modules":  # they nest, and so do not add up
            caption += _NESTED + left_out(len(rows), len(figures))
        elif len(rows) < len(figures):
            share = views.share(shown.energy_j.sum(), figures.energy_j.sum(), figures.energy_j.sum())
            caption += f" These {len(rows):,} of {len(figures):,} have {share} of their energy."
        names = ["name", "full_name"] if name == "kernels" else ["name"]
        yield _table(name, caption, heading, rows, figures[[*names, *_KEPT]])


def _requests(result: Result) -> Iterator[Table]:
    if len(phases := serving.phases(result)):
        rows = [
            Row(
                f"{row.name}, by {row.unit}",
                {
                    "Count": f"{row.amount:,.0f}",
                    "Each": views.joules(row.each_j, row.each_low_j, row.each_high_j) + _doubt(row),
                },
            )
            for row in views.each_row(phases)
        ]
        yield _table(
            "phases", f"Energy per token and per request, with {_BOUNDS}. {serving.CONVENTION}", "Phase", rows, phases
        )
    if len(result.batches):
        ends = {"per_token_j": "energy_j", "per_token_low_j": "low_j", "per_token_high_j": "high_j"}
        each = views.each_row(result.batches.drop(columns="energy_j").rename(columns=ends))
        rows = [
            Row(
                label,
                {"Time": text.seconds(row.time_s), "Tokens": f"{row.tokens:,.0f}"}
                | {"Per token": views.joules(row.energy_j, row.low_j, row.high_j) + _doubt(row)},
            )
            for label, row in zip(serving.batch_names(result.batches), each, strict=True)
        ]
        caption = f"Decode by the number of requests decoding at once, with {_BOUNDS}. The tokens are estimated."
        yield _table("batches", caption, "Batch", rows, result.batches)


def _hosts(totals: RunTotals, top: int) -> Iterator[Table]:
    sensors = totals.counted
    if sensors.host.nunique() < 2:
        return
    joules = {
        "traced": sensors.attributed_j + sensors.idle_j + sensors.foreign_j,
        "program": sensors.program_j,
        "recorded": sensors.measured_j,
    }
    timed = sensors.assign(energy_j=joules[totals.window], time_s=sensors[f"{totals.window}_s"])
    hosts = timed.groupby("host", as_index=False).agg(energy_j=("energy_j", "sum"), time_s=("time_s", "max"))
    hosts = hosts.sort_values("energy_j", ascending=False, kind="stable")
    shown = hosts.head(top)
    rows = [
        Row(
            label,
            {"Time": text.seconds(row.time_s), "Energy (J)": text.rounded(row.energy_j)}
            | {"Power (W)": text.rounded(row.energy_j / row.time_s) if row.time_s else "–"},
        )
        for row, label in zip(views.each_row(shown), views.labels(shown.host, NAME_LETTERS), strict=True)
    ]
    caption = (
        f"The costliest hosts over {_WINDOWS[totals.window]}. Each sensor has a gain error of its own, so small "
        f"differences need not be real.{left_out(len(rows), len(hosts))}"
    )
    yield _table("hosts", caption, "Host", rows, hosts)
