"""The tables of a printed report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import RegionPath, Result
from tracemerge.report import views
from tracemerge.report.text.blocks import Line, Listing, Row, Section
from tracemerge.report.views import RunTotals, fleet, models

OTHER_KINDS = {"cpu": "CPU", "memory": "Memory", "node": "Node"}


@dataclass(frozen=True)
class RowFilter:
    """Which rows to show."""

    top: int = 12
    depth: int = 4
    match: str | None = None  # text that a name must hold, in any case

    def __post_init__(self) -> None:
        if self.top < 1 or self.depth < 1:
            raise TracemergeError("--top and --depth take a number from 1 up.")

    @property
    def few(self) -> int:
        """The number of rows in the lesser tables."""
        return max(self.top // 2, 1)

    def fits(self, name: str) -> bool:
        return self.match is None or self.match.casefold() in name.casefold()

    def among(self, *columns: pd.Series) -> np.ndarray:
        return np.array([any(map(self.fits, names)) for names in zip(*columns, strict=True)], bool)


def sections(result: Result, totals: RunTotals, choice: RowFilter) -> Iterator[Section]:
    regions = _chosen_regions(result, choice)
    kernels = result.kernels[choice.among(result.kernels.name, result.kernels.full_name)]
    of_regions = [
        _regions(regions, totals, len(result.regions) * (choice.match is None)),
        _over_ranks(regions, choice),
        _other_sensors(regions, choice),
    ]
    of_model = [
        _ranked(heading, rows[choice.among(rows.name)], totals, choice.top)
        for heading, rows in (("Family", models.families(result)), ("Module", _group(result, "module")))
    ]
    heading = "Kernel launch" if (kernels.kind == "launch").all() else "Kernel"
    of_kernels = _ranked(heading, kernels, totals, choice.top)
    yield from (*of_model, of_kernels, *of_regions) if models.is_model(result) else (*of_regions, of_kernels, *of_model)
    operators = models.operators(result) if choice.match is None else _group(result, "operator")
    yield _ranked("Operator", operators[choice.among(operators.name)], totals, choice.few)
    yield _per_flop(result.shapes[choice.among(result.shapes.name, result.shapes.inputs)], choice)
    if len(result.counters) and not len(result.kernels):
        named = result.counters[choice.among(result.counters.name)]
        yield _counters(named, "kernel", list(dict.fromkeys(named.name)), choice)
        yield _counters(named, "region", list(dict.fromkeys(named.path)), choice)
    elif len(result.counters):
        yield _counters(result.counters, "kernel", list(kernels.name.head(choice.top)), choice)
        yield _counters(result.counters, "region", list(regions[regions.self_j > 0].path), choice)


def hosts(totals: RunTotals, choice: RowFilter) -> Section:
    table, rows = fleet.by_host(totals), []
    for row in views.each_row(table.head(choice.top)):
        cells = {"Sensors": f"{row.sensors:,}"} if table.sensors.max() > 1 else {}
        cells |= {"Joules": text.rounded(row.energy_j), "Against median": views.excess(row.excess)}
        cells |= {"Time": text.seconds(row.time_s), "W": text.rounded(row.power_w)}
        cells |= {"Idle J": text.rounded(row.idle_j, row.energy_j / 100)} if pd.notna(row.idle_j) else {}
        cells |= {"Utilisation": f"{row.utilization:.0%}"} if pd.notna(row.utilization) else {}
        cells |= {"Peak °C": f"{row.temperature_c:.0f}"} if pd.notna(row.temperature_c) else {}
        rows.append(Row(row.name, cells))
    listing = Listing("Host", rows, ("Peak °C", "Utilisation", "Idle J", "Sensors", "Time"))
    return [listing, *_more(len(table) - len(rows), "host"), Line(fleet.caution(totals), "note")] if rows else []


def _group(result: Result, by: str) -> pd.DataFrame:
    return result.groups[result.groups.by == by]


def _chosen_regions(result: Result, choice: RowFilter) -> pd.DataFrame:
    """Select the costliest regions and their ancestors. Depth counts from the outermost name that matches."""
    regions = views.costed(result.regions)
    below = [next((len(path) - n for n, name in enumerate(path) if choice.fits(name)), 0) for path in regions.path]
    near = regions[np.array([0 < levels <= choice.depth for levels in below], bool)]
    wanted: set[RegionPath] = set()
    for path in near.sort_values(["cost_j", "time_s", "host_s"], ascending=False).path.head(choice.top):
        wanted.update(path[:n] for n in range(1, len(path) + 1))
    return regions[np.array([path in wanted for path in regions.path], bool)]


def _joules(row: Any) -> str:
    if row.high_j == 0:
        return "0"
    return ("" if row.resolved or pd.isna(row.energy_j) else "? ") + text.bounded(row.energy_j, row.low_j, row.high_j)


def _more(number: int, noun: str) -> Section:
    return [Line(f"and {text.count(number, f'more {noun}')}", "note")] if number > 0 else []


def _regions(regions: pd.DataFrame, totals: RunTotals, of: int) -> Section:
    has_idle, rows = regions.idle_j.notna().any(), []
    for row in views.each_row(regions):
        cells = {"Calls": f"{row.calls:,}", "Time": text.seconds(row.time_s)}
        if not totals.attributed:
            cells["Open"] = text.seconds(row.host_s)
        else:
            half = max(row.half_j, row.idle_j / 30) if has_idle else row.half_j  # idle has no bounds of its own
            cells |= {"Cost J": text.rounded(row.cost_j, half)} if has_idle else {}
            cells["Share"] = views.share(row.cost_j, totals.total_j, row.half_j)
            cells |= {"Work J (95%)" if has_idle else "Joules (95%)": _joules(row), totals.watts: views.watts(row)}
            cells |= {"Idle J": text.rounded(row.idle_j, half)} if has_idle else {}
        rows.append(Row(row.name, cells, len(row.path) - 1))
    return (
        [Listing("Region", rows, ("Calls", totals.watts, "Time", "Idle J")), *_more(of - len(rows), "region")]
        if rows
        else []
    )


def _ranked(heading: str, table: pd.DataFrame, totals: RunTotals, most: int) -> Section:
    rows, charged = [], totals.attributed and table.energy_j.notna().any()
    by_replay = (table.resolved_by == "replay").any()
    for row in views.each_row(table.head(most)):
        cells = {"Calls": f"{row.calls:,}", "Time": text.seconds(row.time_s)}
        if charged:
            share = views.share(row.energy_j, totals.total_j, (row.high_j - row.low_j) / 2)
            cells |= {"Share": share, "Joules (95%)": _joules(row), totals.watts: views.watts(row)}
        cells |= {"Resolved by": row.resolved_by if row.resolved else ""} if by_replay else {}
        rows.append(Row(row.name, cells))
    more = _more(len(table) - most, heading.split()[0].lower().replace("family", "row"))
    return [Listing(heading, rows, ("Calls", "Resolved by", totals.watts, "Time")), *more] if rows else []


def _per_flop(shapes: pd.DataFrame, choice: RowFilter) -> Section:
    rows = []
    for row in views.each_row(shapes[(shapes.flop_j > 0) & (shapes.time_s > 0)].head(choice.few)):
        cells = {"Calls": f"{row.calls:,}", "TFLOP/s": text.rounded(row.flop / row.time_s / 1e12)}
        cells |= {"Joules (95%)": _joules(row), "Per FLOP": "? " * (not row.resolved) + models.per_flop(row)}
        rows.append(Row(f"{row.name} {row.inputs}", cells))
    return [Listing("Operator and shape", rows, ("Calls", "TFLOP/s", "Joules (95%)"))] if rows else []


def _over_ranks(regions: pd.DataFrame, choice: RowFilter) -> Section:
    rows = []
    for row in views.each_row(regions[regions.processes > 1].dropna(subset="cost_j").nlargest(choice.few, "cost_j")):
        figures = {"Min J": row.process_min_j, "Mean J": row.process_mean_j, "Max J": row.process_max_j}
        cells = {name: text.rounded(joules, row.half_j / row.processes) for name, joules in figures.items()}
        rows.append(Row(" > ".join(row.path), {"Processes": f"{row.processes:,}"} | cells))
    return [Listing("Cost in each process", rows)] if rows else []


def _other_sensors(regions: pd.DataFrame, choice: RowFilter) -> Section:
    kinds = {f"{label} J": f"{kind}_j" for kind, label in OTHER_KINDS.items() if regions[f"{kind}_j"].notna().any()}
    if not kinds:
        return []
    rows = [
        Row(" > ".join(row["path"]), {label: text.rounded(row[column]) for label, column in kinds.items()})
        for row in regions.nlargest(choice.few, list(kinds.values())).to_dict("records")
    ]
    return [Listing("Other sensors, while open", rows)]


def _counters(counters: pd.DataFrame, by: str, shown: list[Any], choice: RowFilter) -> Section:
    counters = counters[counters.by == by]
    # Joules per operation mean little for a kind of operation that the work hardly does.
    useful = counters[counters.per_unit_j.notna() & ~counters.metric.str.contains("sass_thread_inst")]
    most = useful.groupby([useful.name, useful.path, useful.unit]).value.transform("max")
    useful = useful[useful.value >= most / 10] if len(useful) else _plain(counters)
    keys, rows = (useful.name if by == "kernel" else useful.path), []
    for key in [key for key in shown if key in set(keys)][: choice.few]:
        rows.append(Row(key if by == "kernel" else " > ".join(key), {}))
        for row in views.each_row(useful[np.array([key == other for other in keys], bool)].head(choice.few)):
            cells = {"Value": _scaled(row.value, row.unit), "Covers": f"{row.coverage:.0%}"}
            cells |= {"Energy per unit (95%)": _per_unit(row)}
            alone = {"Value": cells["Value"], "Launches": f"{row.calls:,}"}
            rows.append(
                Row(
                    row.metric,
                    cells if counters.time_ratio.notna().any() or counters.energy_j.notna().any() else alone,
                    1,
                )
            )
    return [Listing(f"Counters by {by}", rows)] if rows else []


def _plain(counters: pd.DataFrame) -> pd.DataFrame:
    """Leave out the instructions that flops sum up, and counts of nothing, unless there is nothing else."""
    minor = counters.metric.str.contains("sass_thread_inst") | (counters.value == 0)
    return counters[~minor | bool(minor.all())].dropna(subset="value")


def _scaled(value: float, unit: str) -> str:
    prefix, scale = text.prefix(value) if unit in ("inst", "byte", "flop", "op", "s", "Hz", "byte/s") else ("", 1)
    return f"{text.rounded(value / scale, abs(value) / scale / 100)} {prefix}{unit}".rstrip()


def _per_unit(row: Any) -> str:
    if pd.isna(row.per_unit_j):
        return "–"
    prefix, scale = text.prefix(row.per_unit_j)
    value, low, high = (joules / scale for joules in (row.per_unit_j, row.per_unit_low_j, row.per_unit_high_j))
    figure = f"? {text.rounded(value, value / 10)}" if pd.isna(low) else text.bounded(value, low, high)
    return f"{figure} {prefix}J/{row.unit}"
