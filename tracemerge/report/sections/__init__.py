"""The topics of a result's report. Each is a function from a `Run` to a `Section`, listed in `report.result.SECTIONS`.

A section need not check whether it has anything to say: empty tables, paragraphs and sections are not shown.
This module has what all of them are given, and the columns that several share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result, runs_of
from tracemerge.model.schema import table as schema
from tracemerge.model.schema.energy import EnergyRow, InducedRow, ProcessRow, RegionRow
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Cell, Column, Importance, Name, Whole
from tracemerge.report.names import path_name
from tracemerge.totals.headline import RunTotals, run_totals

BOUNDS = "95% bounds within one recording"
WINDOWS = {"traced": "the traced time", "program": "the whole program", "recorded": "the whole recording"}
MANY_FAMILIES = 4


@dataclass(frozen=True)
class RowFilter:
    """Which rows to show."""

    top: int = 12
    depth: int = 4  # levels of regions
    match: str | None = None  # text that a name must hold, in any case

    def __post_init__(self) -> None:
        if self.top < 1 or self.depth < 1:
            raise TracemergeError("--top and --depth take a number from 1 up.")

    @property
    def few(self) -> int:
        """The number of rows in the lesser tables."""
        return max(self.top // 2, 1)

    def matches(self, name: str) -> bool:
        return self.match is None or self.match.casefold() in name.casefold()

    def matching(self, rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
        """Select the rows that match in any of these columns."""
        if self.match is None:
            return rows
        return rows[np.array([any(map(self.matches, names)) for names in rows[list(columns)].to_numpy()], bool)]


@dataclass(frozen=True)
class Run:
    """A result to report on, with what several sections need to know of it."""

    result: Result
    shown: RowFilter
    detailed: bool = False  # whether DETAIL will be shown. If not, a section may spare itself the work

    @cached_property
    def totals(self) -> RunTotals:
        return run_totals(self.result)

    @cached_property
    def hosts(self) -> list[str]:
        return sorted({given.host for given in self.result.inputs if given.host})

    @property
    def has_device_trace(self) -> bool:
        return self.result.basis == "launches"

    def groups(self, by: str) -> pd.DataFrame:
        return self.result.groups[self.result.groups.by == by]

    @cached_property
    def families(self) -> pd.DataFrame:
        """The families of kernels, unless most of the work is in none, as in a program that is no neural network."""
        rows = self.groups("family")
        telling = len(rows) > 1 and rows.time_s[rows.name == "other"].sum() < rows.time_s.sum() / 2
        return rows if telling else rows.iloc[:0]

    @cached_property
    def is_model(self) -> bool:
        """Whether kernels matter more than regions, because the inputs hold a replay, modules or many families."""
        replayed = (self.result.kernels.resolved_by == "replay").any()
        return bool(replayed or len(self.result.modules) or len(self.families) >= MANY_FAMILIES)

    @cached_property
    def ranks_work(self) -> bool:
        """Whether a page's first screen ranks the families, modules and kernels."""
        return self.totals.attributed and (self.is_model or self.totals.counted.host.nunique() > 1)

    @cached_property
    def program_runs(self) -> pd.DataFrame:
        """The primary sensors' `energy_j`, and the `time_s`, of each `run` of the recorded program."""
        rows = runs_of(self.result, self.totals.sensors)
        return rows.groupby("run", as_index=False).agg(energy_j=("energy_j", "sum"), time_s=("time_s", "max"))

    @cached_property
    def device_s(self) -> float:
        return float(self.result.processes.time_s.sum())

    @cached_property
    def limits(self) -> figures.PowerLimits:
        """What a row's power may seem unable to exceed. A process's power may be that of several GPUs."""
        sensors = self.totals.sensors
        if self.watts == "W/process":
            return figures.NO_LIMITS
        return figures.PowerLimits(sensors.power_cap_w.max(), sensors.peak_w.max())

    def whole(self, rows_j: float, rest: str) -> Whole | None:
        """Say that a table's rows are parts of the run's energy, unless --match has chosen among them."""
        return Whole(self.totals.total_j, rows_j, rest) if self.totals.attributed and self.shown.match is None else None

    @cached_property
    def watts(self) -> str:
        """The unit of a row's power. Its time is summed over GPUs or processes, so its power is a mean over them."""
        if len(self.totals.sensors.devices.explode()) < 2:
            return "W"
        return "W/GPU" if self.has_device_trace else "W/process"


def tree_name(path: schema.RegionPath) -> Name:
    return Name(path[-1], path[:-1])


def work_columns(run: Run, rows: Sequence[EnergyRow]) -> list[Column]:
    """Make the columns that follow the names in a table of kernels, or of groups of them."""
    return [
        Column("Energy", [figures.work(row) for row in rows], "J", hint="With 95% bounds."),
        _share_column(run, rows, [row.energy_j for row in rows]),
        _power_column(run, rows, ESSENTIAL),
        _time_column(run, rows, ESSENTIAL),
        Column("Calls", [figures.number(row.calls) for row in rows], "", USEFUL),
    ]


def cost_columns(run: Run, rows: Sequence[RegionRow | ProcessRow]) -> list[Column]:
    """Make the same for rows that have idle energy too, if a device trace tells that from work."""
    if not run.has_device_trace:
        return work_columns(run, rows)
    # The bounds are the work's, so much idle energy calls for fewer digits.
    digits = [max(figures.cost_half_width(row.cost_j, row.low_j, row.high_j), row.idle_j / 30) for row in rows]
    costs, idle = [row.cost_j for row in rows], [row.idle_j for row in rows]
    return [
        Column("Cost", list(map(figures.rounded, costs, digits)), "J", hint="Work plus idle."),
        _share_column(run, rows, costs),
        Column("Work", [figures.work(row) for row in rows], "J", hint="With 95% bounds."),
        Column("Idle", list(map(figures.rounded, idle, digits)), "J", hint="Drawn while its GPUs ran nothing."),
        Column("Calls", [figures.number(row.calls) for row in rows], "", USEFUL),
        _time_column(run, rows, USEFUL),
        _power_column(run, rows, USEFUL),
    ]


def _share_column(run: Run, rows: Sequence[EnergyRow], parts_j: list[float]) -> Column:
    if not run.totals.attributed:
        return Column("Share of time", [figures.share(row.time_s, run.device_s, 0) for row in rows])
    shares = [
        figures.share(part_j, run.totals.total_j, figures.cost_half_width(part_j, row.low_j, row.high_j))
        for row, part_j in zip(rows, parts_j, strict=True)
    ]
    return Column("Share", shares, hint="Of the run's energy.")


def _power_column(run: Run, rows: Sequence[EnergyRow], importance: Importance) -> Column:
    hint = "The mean for one GPU while the work ran. With no device trace, that for one process's GPUs."
    return Column("Power", [figures.power(row, limits=run.limits) for row in rows], run.watts, importance, hint)


def _time_column(run: Run, rows: Sequence[EnergyRow], importance: Importance) -> Column:
    hint = "How long the work ran, summed over GPUs." if run.has_device_trace else "Summed over processes."
    return Column("Time", [figures.seconds(row.time_s) for row in rows], "", importance, hint)


def resolution_columns(rows: Sequence[InducedRow]) -> list[Column]:
    """Say what resolved each row, unless the run did all, and which resolved region holds each of the others."""
    has_evidence = any(row.resolved_by in ("replay", "prior") for row in rows)
    means = [(row.resolved_by or "") if has_evidence else "" for row in rows]
    holders = [path_name(row.resolved_in or (), 28) if figures.is_unresolved(row) else "" for row in rows]
    return [
        Column("Resolved by", means, "", USEFUL, "What gives the row to 10%: this run, a replay or the prior."),
        Column("Resolved in", holders, "", DETAIL, "The smallest region that holds all of it and is known to 10%."),
    ]


def schema_columns(table: schema.Table[schema.Row], rows: Sequence[schema.Row]) -> list[Column]:
    """Make a column for each one that the schema gives a `heading`."""
    return [
        Column(one.heading, [_cell(getattr(row, one.name), one) for row in rows], one.unit, hint=one.meaning)
        for one in table.columns.values()
        if one.heading
    ]


def _cell(value: Any, column: schema.Column) -> Cell:
    if column.kind == "number":
        return figures.rounded(value)
    if column.kind == "integer":
        return figures.number(value)
    if value is None:
        return ""
    if column.kind == "boolean":
        return "yes" if value else "no"
    return Name(value if column.kind == "text" else (" > " if column.kind == "path" else ", ").join(value))
