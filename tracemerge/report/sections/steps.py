"""What repeats: a program's steps and units of work, and its runs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.result import work_plus_idle
from tracemerge.model.schema.energy import PER_UNIT, STEPS, StepRow
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, Block, Column, Figure, Name, Plot, Section, Table, Words
from tracemerge.report.moments import step_moment
from tracemerge.report.sections import Run, schema_columns

# An outlier lies at least this far from the median: in median deviations, and as a part of the median.
_DEVIATIONS, _LEAST_PART = 7.5, 0.1
_FIRST_ROWS = 15  # that a page shows, as in tables.js


def steps(run: Run) -> Section:
    result = run.result
    units = result.per_unit
    if len(result.requests):  # their units have a section of their own
        units = units[~units.unit.isin(["request", "input_token", "output_token"])]
    blocks: list[Block] = [_units(run, units)]
    if result.steps.energy_j.notna().any():
        blocks.append(Plot("steps", "steps", result.steps, "Energy of each step."))
    if len(result.steps):
        blocks.append(_single_steps(_rank(result.steps), run.shown.top // 4))
    return Section("steps", "Steps" if len(result.steps) else "Units of work", blocks)


def _units(run: Run, units: pd.DataFrame) -> Table:
    rows = PER_UNIT.rows(units)
    spread = "The standard deviation between steps."
    columns = [
        Column("Unit", [Name(row.unit) for row in rows]),
        Column("Cost of each", [figures.joules(row.energy_j, row.low_j, row.high_j) for row in rows]),
        Column("Of which idle", [figures.number(row.idle_j / (row.energy_j or np.nan), ".1%") for row in rows]),
        Column("Spread", [figures.number(row.spread_j / (row.energy_j or np.nan), ".1%") for row in rows], hint=spread),
        Column("Time each", [figures.seconds(row.time_s) for row in rows]),
        Column("Counted", [figures.number(row.count, ",.12g") for row in rows]),
        *schema_columns(PER_UNIT, rows),
    ]
    about = "Work plus idle. A profiler slows a program, so traced steps can cost more than normal ones."
    return Table("units", columns, units, about=about if run.has_device_trace else "", importance=DETAIL)


def _rank(steps: pd.DataFrame) -> pd.DataFrame:
    """Sort steps by `cost_j`. Add its `excess` over the median, and `oddness`, which is above 1 for an outlier."""
    rows = steps.assign(cost_j=work_plus_idle(steps))
    measures = rows[["cost_j", "time_s"]]
    usual = measures[~rows.skipped].median()
    distance = (measures - usual).abs()
    limit = np.maximum(_DEVIATIONS * distance[~rows.skipped].median(), _LEAST_PART * usual)
    rows = rows.assign(excess=rows.cost_j / usual.cost_j - 1, oddness=(distance / limit).max(axis=1).fillna(0))
    return rows.sort_values(["cost_j", "time_s"], ascending=False, kind="stable")


def findings(run: Run) -> Iterator[Words]:
    """Name the costliest step after the warm-up, and the oddest outliers."""
    counted = run.result.steps[~run.result.steps.skipped]
    if len(counted) < 3 or len(rows := _rank(counted).dropna(subset="excess")) < 3:
        return
    (top,) = STEPS.rows(rows.head(1))
    odd = rows[rows.oddness > 1].sort_values("oddness", ascending=False, kind="stable").step
    if not len(odd) and not run.detailed:  # then no step needs a look
        return
    outliers = f"{'steps' if len(odd) > 1 else 'step'} {text.listed(map('{:,}'.format, odd), 3)}"
    yield [
        "The costliest step is number ",
        _number(top),
        f", at {text.rounded(top.cost_j, top.cost_j / 30)} J, {rows.excess.iloc[0]:.0%} above the median. ",
        f"Outliers in cost or time: {outliers}." if len(odd) else "None is an outlier.",
    ]


def _number(row: StepRow) -> Figure:
    return replace(figures.number(row.step), moment=step_moment(row))


def _notable(ranked: pd.DataFrame, most: int) -> pd.DataFrame:
    """Select `most` steps: the oddest outliers for up to half, and the costliest for the rest."""
    outliers = ranked[ranked.oddness > 1].nlargest(most // 2, "oddness").index
    return ranked[ranked.index.isin(outliers.append(ranked.index.drop(outliers))[:most])]


def _single_steps(ranked: pd.DataFrame, most: int) -> Table:
    shown = _notable(ranked, most)
    rows, rest = STEPS.rows(shown), ranked.drop(shown.index)
    between = [figures.rounded(row.between_j) if row.between_j > 0 else "" for row in rows]
    columns = [
        Column("Step", [_number(row) for row in rows]),
        Column("Place", [figures.number(int(at) + 1) for at in ranked.index.get_indexer(shown.index)], hint="By cost."),
        Column("Cost", [figures.rounded(row.cost_j) for row in rows], "J", hint="Work plus idle."),
        Column("Against median", list(map(figures.excess, shown.excess))),
        Column("Work", [figures.rounded(row.energy_j, row.cost_j / 100) for row in rows], "J"),
        Column("Idle", [figures.rounded(row.idle_j, row.cost_j / 100) for row in rows], "J"),
        Column("Time", [figures.seconds(row.time_s) for row in rows]),
        Column("Between", between, "J", hint="Other work before it, which is not counted."),
        Column("Remark", np.select([shown.skipped, shown.oddness > 1], ["warm-up", "outlier"], "").tolist()),
        *schema_columns(STEPS, rows),
    ]
    spread = f"cost {text.rounded(rest.cost_j.min())} to {text.rounded(rest.cost_j.max())} J each"
    if rest.cost_j.isna().all():
        spread = f"take {text.seconds(rest.time_s.min())} to {text.seconds(rest.time_s.max())} each"
    if lesser := (rest.oddness > 1).sum():
        spread += f", and {lesser:,} of them are lesser outliers"
    return Table(
        "steps",
        columns,
        ranked,
        "Single steps: the costliest, and outliers",
        "Where Place jumps, ordinary steps lie between. One step is less certain than the mean of all, and the "
        "timeline gives the bounds of its work.",
        others=f"The {len(rest):,} left out {spread}.",
        file="csv/steps.csv",
        importance=DETAIL,
        folded=True,
        first_rows=shown.index.get_indexer(_notable(shown, _FIRST_ROWS).index).tolist(),
    )


def runs(run: Run) -> Section:
    data = run.program_runs
    if len(data) < 2:
        return Section("runs", "", [])
    rows = data.nlargest(run.shown.top // 4, "energy_j").sort_index()
    columns = [
        Column("Run", list(map(figures.number, rows.run + 1))),
        Column("Energy", list(map(figures.rounded, rows.energy_j)), "J"),
        Column("Time", list(map(figures.seconds, rows.time_s)), ""),
        Column("Power", list(map(figures.rounded, rows.energy_j / rows.time_s)), "W"),
    ]
    about = "All that was drawn from the program's start to its exit, its start-up and idle time included."
    return Section("runs", "Runs", [Table("runs", columns, data, about=about, file="csv/runs.csv")], DETAIL)
