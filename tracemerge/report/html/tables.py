"""The report's tables of energy. Each holds its costliest rows, and says so when there are more."""

import math
from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import RESOLVED
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.html import components
from tracemerge.report.html.components import Cell, Column, HtmlTable
from tracemerge.report.views import RunTotals, fleet, models, steps
from tracemerge.report.views.serving import own_units

_FIRST_ROWS = 15  # as in tables.js
_CALLS = components.figure("Calls", "calls", components.whole)
_LAUNCHES = components.figure("Launches", "launches", components.whole, "The kernels and copies of all calls.")
_BOUNDS = "With 95% bounds, which leave out the sensor's gain error."
_IDLE = Column(
    "Idle J",
    lambda row: Cell(text.rounded(row.idle_j, row.half_j), row.idle_j),
    "Drawn with nothing running on the process's GPUs.",
)
_COST = Column("Cost J", lambda row: _joules(row, row.cost_j), "Work plus idle.")
_WATTS = Column(
    "Mean W",
    lambda row: Cell(
        views.watts(row), row.energy_j / row.time_s if row.time_s > 0 else math.nan, views.unresolved(row)
    ),
    "Mean power of one GPU while the work ran, not a sum. With no device trace, that of one process's GPUs.",
)


def of(result: Result, totals: RunTotals, most: int) -> dict[str, HtmlTable | None]:
    groups = result.groups
    return {
        "regions": _regions(result, totals, most),
        "activity": _activity(result, most // 10),
        "kernels": _kernels(result, totals, most),
        "region_kernels": _region_kernels(result, totals, most // 4),
        "kinds": _groups("kinds", "Kind", models.kinds(result), result, totals, most // 4),
        "operators": _groups("operators", "Operator", models.operators(result), result, totals, most // 4),
        "families": _groups("families", "Family", models.families(result), result, totals, most // 4),
        "classes": _groups("classes", "Class", groups[groups.by == "module"], result, totals, most // 4),
        "modules": _modules(result, totals, most),
        "shapes": _shapes(result, totals, most // 4),
        "libraries": _libraries(groups[groups.by == "library"].head(most // 10)),
        "hosts": _hosts(totals, most),
        "processes": _processes(result, totals, most // 2),
        "units": _units(own_units(result).head(most)),
        "steps": _steps(result.steps, most // 4),
        "runs": _runs(result, most // 4),
        "counters": _counters(result.counters, most),
    }


def _joules(row: Any, joules: float) -> Cell:
    return Cell(text.rounded(joules, row.half_j), joules, views.unresolved(row))


def _energy(title: str) -> Column:
    def cell(row: Any) -> Cell:
        shown = text.bounded(row.energy_j, row.low_j, row.high_j) if row.high_j else "0"
        return Cell(shown, row.energy_j, views.unresolved(row))

    return Column(title, cell, _BOUNDS)


def _share(field: str, result: Result, totals: RunTotals) -> Column:
    """Make the column of shares: of the headline's energy, or of the device time if there is no energy."""

    def cell(row: Any) -> Cell:
        part, half = (getattr(row, field), (row.high_j - row.low_j) / 2) if totals.attributed else (row.time_s, 0)
        return Cell(views.share(part, whole, half), part, bar=part / whole if whole else math.nan)

    whole = totals.total_j if totals.attributed else float(result.processes.time_s.sum())
    return Column("Share", cell, "Of the run's energy.") if totals.attributed else Column("Share of time", cell)


def _time(result: Result) -> Column:
    if result.basis == "launches":
        return components.figure("GPU time", "time_s", text.seconds, "How long the work ran, summed over devices.")
    return components.figure("Time", "time_s", text.seconds, "Summed over processes.")


def _leading(result: Result, totals: RunTotals) -> list[Column]:
    if totals.attributed and result.basis == "launches":
        return [_COST, _share("cost_j", result, totals), _energy("Work J"), _IDLE, _WATTS]
    return [_energy("Energy J"), _share("energy_j", result, totals), _WATTS]


def _region_name(row: Any) -> Cell:
    return components.name(row.name, above=views.path_name(row.path[:-1]), depth=len(row.path) - 1)


def _resolved_in(row: Any) -> Cell:
    return Cell(views.path_name(row.resolved_in or (), 28) if views.unresolved(row) else "")


_RESOLVED_IN = Column(
    "Resolved in", _resolved_in, "The smallest region that holds all of this row and is known to 10%.", words=True
)


def _resolution(rows: pd.DataFrame) -> list[Column]:
    """Choose the columns that say what resolved each row, or else what holds it."""
    hint = "Whether this run's readings alone give the row to 10%, or only with the replay."
    by = Column("Resolved by", lambda row: Cell(row.resolved_by if row.resolved else ""), hint, words=True)
    return [by, _RESOLVED_IN] if (rows.resolved_by == "replay").any() else [_RESOLVED_IN]


def _over_processes(row: Any) -> Cell:
    if not row.processes > 1 or pd.isna(row.process_mean_j):
        return Cell("–")
    half = max(row.half_j / row.processes, row.process_mean_j / 100)
    figures = (row.process_min_j, row.process_mean_j, row.process_max_j)
    return Cell(" / ".join(text.rounded(joules, half) for joules in figures), row.process_max_j - row.process_min_j)


def _regions(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    rows = views.ranked_regions(result, most)
    own = "Work launched in this region itself, and not in its children."
    opened = components.figure("Open", "host_s", text.seconds, "How long the region was open on the host.")
    others = (("CPU J", "cpu_j"), ("Memory J", "memory_j"), ("Node J", "node_j"))
    columns = [
        Column("Region", _region_name, words=True),
        *_leading(result, totals),
        Column("Self J", lambda row: _joules(row, row.self_j) if row.self_j else Cell("0", 0), own),
        _CALLS,
        _time(result),
        *[opened] * (result.basis == "launches"),
        *(components.figure(*pair, hint="Drawn while it was open. Never add it to other columns.") for pair in others),
        Column("Min / mean / max J", _over_processes, "Cost over the processes that have this region."),
        *_resolution(result.regions),
    ]
    return components.table("regions", rows, columns, _cut(rows, result.regions, "regions"))


def _cut(shown: pd.DataFrame, rows: pd.DataFrame, table: str, which: str = "costliest") -> str:
    return components.cut_note(len(shown), len(rows), which, f"csv/{table}.csv")


def _activity(result: Result, most: int) -> HtmlTable | None:
    signals = [name for name in result.regions if str(name).startswith("activity_")]
    if not signals and "core_clock_hz" not in result.regions:
        return None
    rows = views.ranked_regions(result, most).reindex(columns=["path", "name", "priority", "core_clock_hz", *signals])
    titles = [str(name).removeprefix("activity_").replace("_", " ") for name in signals]
    rows = rows.set_axis([*rows.columns[:4], *(f"signal_{n}" for n in range(len(signals)))], axis=1)
    columns = [
        Column("Region", _region_name, words=True),
        components.figure("Core clock MHz", "core_clock_hz", lambda hertz: components.whole(hertz / 1e6)),
        *(components.figure(title, f"signal_{number}", "{:.0%}".format) for number, title in enumerate(titles)),
    ]
    return components.table("activity", rows, columns, _cut(rows, result.regions, "regions"))


def _work(result: Result, totals: RunTotals) -> list[Column]:
    return [_energy("Energy J"), _share("energy_j", result, totals), _WATTS, _CALLS, _time(result)]


def _shared(row: Any) -> Cell:
    if not row.sharing_s > 0:
        return Cell("", 0)
    return Cell(views.share(row.sharing_s, row.time_s, row.time_s), row.sharing_s / row.time_s)


def _kernels(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    rows, rest = result.kernels.head(most), result.kernels.iloc[most:]
    hint = "Click a name to see it in full."
    columns = [
        Column("Kernel", lambda row: components.name(row.name, row.full_name), hint, words=True),
        *_work(result, totals),
        Column("Kind", lambda row: Cell(row.kind * (row.kind != "kernel")), "If it is no kernel.", words=True),
        Column("Shared", _shared, "The part of its time beside other work, with which it splits the idle power."),
        *_resolution(result.kernels),
    ]
    note = _cut(rows, result.kernels, "kernels")
    if note and totals.attributed:
        note += f" The others hold {views.share(rest.energy_j.sum(), totals.total_j, totals.total_j)} of the energy."
    return components.table("kernels", rows, columns, note)


def _region_kernels(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    if not len(result.regions):
        return None
    rows = result.region_kernels.head(most)
    where = Column("Launched in", lambda row: components.name(" > ".join(row.path) or "(no region)"), words=True)
    full = dict(zip(result.kernels.name, result.kernels.full_name, strict=True))
    hint = "Click a name to see in full its variant that ran longest in the whole run."
    kernel = Column("Kernel", lambda row: components.name(row.name, full.get(row.name, "")), hint, words=True)
    columns = [kernel, where, *_work(result, totals)]
    return components.table("region_kernels", rows, columns, _cut(rows, result.region_kernels, "region_kernels"))


def _groups(id: str, title: str, rows: pd.DataFrame, result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    columns = [components.words(title, "name"), *_work(result, totals)]
    if (rows.launches != rows.calls).any():
        columns.append(_LAUNCHES)
    return components.table(id, rows.head(most), columns, _cut(rows.head(most), rows, "groups"))


def _modules(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    """Tabulate the tree of instances. The outer levels show first, so that one layer stands beside the next."""
    rows = views.costed(result.modules.assign(idle_j=0.0))
    order = rows.assign(depth=rows.path.map(len)).sort_values(["depth", "cost_j"], ascending=[True, False]).index
    rows = rows.assign(priority=pd.Series(range(len(order)), order))
    rows = rows[rows.priority < most]

    def part(title: str, field: str, hint: str) -> Column:
        return Column(title, lambda row: _joules(row, getattr(row, field)) if getattr(row, field) else Cell("–"), hint)

    columns = [
        Column("Instance", _region_name, words=True),
        *_work(result, totals),
        part("Self J", "self_j", "Without its children."),
        part("Backward J", "backward_j", "The part of its energy that the backward pass used."),
    ]
    return components.table("modules", rows, columns, _cut(rows, result.modules, "modules", "outermost"))


def _shapes(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    rows = result.shapes.head(most)
    rows = rows.assign(rate=rows.flop / rows.time_s.where(rows.time_s > 0) / 1e12)
    columns = [
        components.words("Operator", "name"),
        components.words("Inputs", "inputs"),
        *_work(result, totals),
        components.figure("TFLOP/s", "rate"),
        Column("Per FLOP", lambda row: Cell(models.per_flop(row), row.flop_j, views.unresolved(row)), _BOUNDS),
    ]
    return components.table("shapes", rows, columns, _cut(rows, result.shapes, "shapes"))


def _libraries(rows: pd.DataFrame) -> HtmlTable | None:
    idle = components.figure("Idle J", "idle_j", hint="What the GPUs drew, with nothing running, during these calls.")
    time = components.figure("Time inside", "time_s", text.seconds, "Summed over processes.")
    return components.table("libraries", rows, [components.words("Library", "name"), idle, _CALLS, time])


def _hosts(totals: RunTotals, most: int) -> HtmlTable | None:
    if not len(rows := fleet.by_host(totals)):
        return None
    columns = [
        components.words("Host", "name"),
        components.figure("Energy J", "energy_j"),
        components.figure("Against median", "excess", views.excess, "Of its energy per sensor."),
        components.figure("Time", "time_s", text.seconds),
        components.figure("Mean W", "power_w", hint="Summed over its sensors."),
        Column("Idle J", lambda row: Cell(text.rounded(row.idle_j, row.energy_j / 100), row.idle_j)),
        components.figure("Utilisation", "utilization", "{:.0%}".format),
        components.figure("Peak °C", "temperature_c", "{:.0f}".format),
        *[components.figure("Sensors", "sensors", components.whole)] * int(rows.sensors.max() > 1),
    ]
    return components.table("hosts", rows.head(most), columns, _cut(rows.head(most), rows, "sensors"))


def _processes(result: Result, totals: RunTotals, most: int) -> HtmlTable | None:
    if len(result.processes) < 2:
        return None
    rows = views.costed(result.processes).assign(label=views.process_names(result.processes))
    rows = rows.sort_values(["cost_j", "time_s"], ascending=False).head(most)
    label, program = components.words("Process", "label"), components.words("Program", "name")
    columns = [label, *_leading(result, totals), _time(result), program]
    return components.table("processes", rows, columns, _cut(rows, result.processes, "processes"))


def _units(units: pd.DataFrame) -> HtmlTable | None:
    def part(row: Any, joules: float) -> Cell:
        return Cell(views.share(joules, row.energy_j), joules / row.energy_j if row.energy_j else math.nan)

    rows = units.rename(columns={"count": "amount"})
    columns = [
        components.words("Unit", "unit"),
        Column(
            "Cost of each", lambda row: Cell(views.joules(row.energy_j, row.low_j, row.high_j), row.energy_j), _BOUNDS
        ),
        Column("Of which idle", lambda row: part(row, row.idle_j)),
        Column("Spread", lambda row: part(row, row.spread_j), "The standard deviation between steps."),
        components.figure("Time each", "time_s", text.seconds),
        components.figure("Counted", "amount", lambda amount: f"{amount:,.12g}"),
    ]
    return components.table("units", rows, columns)


def _steps(given: pd.DataFrame, most: int) -> HtmlTable | None:
    every = steps.ranked(given)
    rows = steps.notable(every, most)
    # Whatever their cost, the oddest show before more rows are asked for.
    first = steps.notable(rows, _FIRST_ROWS).index
    rows = rows.assign(priority=pd.Series(range(len(rows)), first.append(rows.index.drop(first))))
    columns = [
        components.figure("Step", "step", components.whole),
        components.figure("Cost J", "cost_j", hint="Work plus idle."),
        components.figure("Against median", "excess", views.excess),
        Column("Work J", lambda row: _part(row, row.energy_j)),
        Column("Idle J", lambda row: _part(row, row.idle_j)),
        components.figure("Time", "time_s", text.seconds),
        components.figure(
            "Between J", "between_j", lambda j: text.rounded(j) * (j > 0), "Other work before it; not counted."
        ),
        Column("Remark", lambda row: Cell("warm-up" if row.skipped else "outlier" * (row.oddness > 1)), words=True),
    ]
    return components.table("steps", rows, columns, _steps_left_out(rows, every.drop(rows.index)))


def _steps_left_out(rows: pd.DataFrame, rest: pd.DataFrame) -> str:
    if not len(rest):
        return ""
    odd, least, most = int((rest.oddness > 1).sum()), rest.cost_j.min(), rest.cost_j.max()
    spread = f"cost {text.rounded(least)} to {text.rounded(most)} J each"
    if pd.isna(most):
        spread = f"take {text.seconds(rest.time_s.min())} to {text.seconds(rest.time_s.max())} each"
    return (
        f"This page holds {len(rows):,} of {len(rows) + len(rest):,} steps: the costliest, and the outliers in cost or "
        f"time. The {len(rest):,} left out {spread}{f', and {odd:,} of them are lesser outliers' * bool(odd)}. "
        "csv/steps.csv has them all."
    )


def _part(row: Any, joules: float) -> Cell:
    return Cell(text.rounded(joules, row.cost_j / 100), joules)


def _runs(result: Result, most: int) -> HtmlTable | None:
    runs = views.runs(result)
    if len(runs) < 2:
        return None
    rows = runs.assign(number=runs.run + 1, power_w=runs.energy_j / runs.time_s).nlargest(most, "energy_j").sort_index()
    columns = [
        components.figure("Run", "number", components.whole),
        components.figure("Energy J", "energy_j"),
        components.figure("Time", "time_s", text.seconds),
        components.figure("Mean W", "power_w"),
    ]
    return components.table("runs", rows, columns, _cut(rows, runs, "runs"))


def _per_unit(row: Any) -> Cell:
    if not row.per_unit_j > 0:
        return Cell("–")
    unresolved = row.per_unit_high_j - row.per_unit_low_j > 2 * RESOLVED * row.per_unit_j
    return Cell(views.joules(row.per_unit_j, row.per_unit_low_j, row.per_unit_high_j), row.per_unit_j, unresolved)


def _counters(counters: pd.DataFrame, most: int) -> HtmlTable | None:
    if not len(counters):
        return None
    rows = counters.assign(plain=counters.per_unit_j.isna())
    rows = rows.sort_values(["plain", "by", "energy_j"], ascending=[True, True, False], kind="stable").head(most)
    columns = [
        Column("Kernel or region", lambda row: components.name(" > ".join(row.path or ()) or row.name), words=True),
        components.words("Metric", "metric"),
        components.figure("Value", "value", "{:,.4g}".format, "A count's total over the energy run, or a rate's mean."),
        components.words("Unit", "unit"),
        Column("Energy per unit", _per_unit, f"All of the row's energy, divided by this count. {_BOUNDS}"),
        Column("Profiled", lambda row: Cell(f"{row.profiled:,} of {row.calls:,}", row.profiled)),
        components.figure(
            "Coverage", "coverage", "{:.0%}".format, "The share of the row's GPU time that these stand for."
        ),
        components.words("Row is a", "by"),
    ]
    return components.table("counters", rows, columns, _cut(rows, counters, "counters"))
