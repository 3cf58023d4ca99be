"""Hardware counters, and the joules per instruction, byte and floating-point operation that follow from them."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.schema.energy import COUNTERS, CounterRow
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, ESSENTIAL, FOREMOST, USEFUL, Column, Figure, Name, Section, Table
from tracemerge.report.sections import Run, schema_columns
from tracemerge.report.sections.regions import shown_regions

_TAKES_PREFIX = ("inst", "byte", "flop", "op", "s", "Hz", "byte/s")
_ABOUT = (
    "Counters come from a separate run under Nsight Compute, joined to this one by name. Energy per unit is all of a "
    "row's energy over one count, so it means most for the work that dominates the row."
)


def counters(run: Run) -> Section:
    every, kernels = run.result.counters, run.result.kernels
    if not len(every):
        return Section("counters", "", [])
    of_kernels, of_regions = _telling(every[every.by == "kernel"]), _telling(every[every.by == "region"])
    if len(kernels):
        regions = shown_regions(run)
        names = run.shown.matching(kernels, "name", "full_name").name.tolist()
        paths = regions.path[regions.self_j > 0].tolist()
    else:
        names, paths = (
            list(run.shown.matching(of_kernels, "name").name),
            list(run.shown.matching(of_regions, "name").path),
        )
    by_kernel = _first_of_each(of_kernels, "name", names, run.shown.few)
    by_region = _first_of_each(of_regions, "path", paths, run.shown.few)
    priced_first = every.iloc[np.argsort(every.per_unit_j.isna(), kind="stable")]
    whole = _table("counters", "Every counter", "Kernel or region", priced_first, run.shown.top)
    first = _table("kernel_counters", "Counters by kernel", "Kernel", by_kernel, len(by_kernel))
    tables = [
        replace(first, about=_ABOUT, importance=FOREMOST),
        _table("region_counters", "Counters by region", "Region", by_region, len(by_region)),
        replace(whole, importance=DETAIL, folded=True),
    ]
    return Section("counters", "Counters", tables, USEFUL if len(kernels) else ESSENTIAL)


def _telling(rows: pd.DataFrame) -> pd.DataFrame:
    """Select the counters that give energy per unit, or with no energy those that counted anything."""
    part_of_flops = rows.metric.str.contains("sass_thread_inst")
    priced = rows[rows.per_unit_j.notna() & ~part_of_flops]
    if len(priced):  # joules per operation mean little for a kind of operation that the work hardly does
        return priced[priced.value >= priced.groupby(["name", "path", "unit"]).value.transform("max") / 10]
    minor = part_of_flops | (rows.value == 0)
    return (rows if minor.all() else rows[~minor]).dropna(subset="value")


def _first_of_each(rows: pd.DataFrame, key: str, wanted: list[object], most: int) -> pd.DataFrame:
    """Select the first few counters of the first few `wanted` kernels or regions that have any, in that order."""
    positions: dict[object, list[int]] = {}
    for position, value in enumerate(rows[key]):
        positions.setdefault(value, []).append(position)
    chosen = [positions[value][:most] for value in dict.fromkeys(wanted) if value in positions][:most]
    return rows.iloc[[position for own in chosen for position in own]]


def _table(id: str, title: str, heading: str, data: pd.DataFrame, most: int) -> Table:
    rows = COUNTERS.rows(data.head(most))
    joined = data.time_ratio.notna().any() or data.energy_j.notna().any()  # to a run that measured energy or time
    coverage = [figures.number(row.coverage if joined else np.nan, ".0%") for row in rows]
    columns = [
        Column(heading, [Name(" > ".join(row.path or ()) or row.name) for row in rows]),
        Column("Metric", [Name(row.metric) for row in rows]),
        Column("Energy per unit", list(map(_per_unit, rows))),
        Column("Value", list(map(_value, rows)), hint="A count's total over the energy run, or a rate's mean."),
        Column("Covers", coverage, "", USEFUL, "The share of the row's GPU time that these figures stand for."),
        Column("Profiled", [Figure(f"{row.profiled:,} of {row.calls:,}", row.profiled) for row in rows], "", USEFUL),
        *schema_columns(COUNTERS, rows),
    ]
    return Table(id, columns, data, title, file="csv/counters.csv")


def _per_unit(row: CounterRow) -> Figure:
    figure = figures.joules(row.per_unit_j, row.per_unit_low_j, row.per_unit_high_j)
    return replace(figure, text=f"{figure}/{row.unit}") if row.per_unit_j > 0 else figures.MISSING


def _value(row: CounterRow) -> Figure:
    prefix, scale = text.prefix(row.value) if row.unit in _TAKES_PREFIX and np.isfinite(row.value) else ("", 1)
    return replace(figures.rounded(row.value / scale, unit=f"{prefix}{row.unit}"), value=row.value)
