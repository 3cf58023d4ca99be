"""The program's regions: over time, as a flame graph and in a table."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.result import work_plus_idle
from tracemerge.model.schema.energy import REGIONS, EnergyRow, RegionRow
from tracemerge.model.schema.table import RegionPath
from tracemerge.report import figures, pictures
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Block, Column, Figure, Name, Plot, Section, Table
from tracemerge.report.names import one_line
from tracemerge.report.sections import BOUNDS, Run, cost_columns, resolution_columns, schema_columns, tree_name

_OTHER_SENSORS = {"cpu_j": "CPU", "memory_j": "Memory", "node_j": "Node"}
_ACTIVITY = [name for name in REGIONS.columns if name.startswith("activity_")]


def timeline(run: Run) -> Section:
    result = run.result
    if len(result.power) < 2 and not len(result.spans):
        return Section("timeline", "", [])
    host, caption = next(iter(pictures.plotted_hosts(result))), "Power over time"
    if len(run.hosts) > 1:
        caption += f" on {one_line(host)}, one of {len(run.hosts):,} hosts"
    caption += ", below the regions." if len(result.spans) else "."
    if (sensors := len(pictures.on_host(run.totals.sensors, host))) > 1:
        caption += f" The line is the sum of {sensors:,} sensors."
    if run.totals.attributed:
        caption += " Reconstructed power is what the attributed energy implies."
    return Section("timeline", "Timeline", [Plot("timeline", "timeline", result, caption)], ESSENTIAL)


def flame_graph(run: Run) -> Section:
    regions, kernels = run.result.regions, run.result.kernels[run.result.kernels.kind != "launch"]
    sizes = (work_plus_idle(regions), kernels.energy_j) if run.totals.attributed else (regions.time_s, kernels.time_s)
    if not any((size > 0).any() for size in sizes):
        return Section("flame", "", [])
    about = (
        f"Width is {'energy' if run.totals.attributed else 'time'}, and each box lies under the one that holds it. "
        "Left to right is by size, not by time."
    )
    plot = Plot("flame", "flame", run.result, "Flame graph of the run.", about=about)
    return Section("flame", "Flame graph", [plot], ESSENTIAL)


def shown_regions(run: Run) -> pd.DataFrame:
    """Select the regions to show. Their depth counts from the outermost name that matches."""

    def is_wanted(path: RegionPath) -> bool:
        first = next((at for at, name in enumerate(path) if run.shown.matches(name)), None)
        return first is not None and len(path) - first <= run.shown.depth

    return pictures.costliest_regions(run.result.regions, run.shown.top, list(map(is_wanted, run.result.regions.path)))


def part_of_work(row: EnergyRow, part_j: float) -> Figure:
    """Write a part of a row's energy, which is known no better than the whole."""
    if not part_j:
        return Figure("0", 0)
    return replace(figures.rounded(part_j, row.half_width_j), unresolved=figures.is_unresolved(row))


def regions(run: Run) -> Section:
    shown = shown_regions(run)
    rows = REGIONS.rows(shown)
    table = _regions(run, shown, rows)
    blocks: list[Block] = [table, _other_sensors(run, shown), _activity(shown, rows)]
    if shown.energy_j.notna().any():
        charged = "launched in" if run.has_device_trace else "done during"
        caption = f"Energy of the work {charged} the costliest regions, with {BOUNDS}. A region includes its children."
        blocks.append(Plot("regions", "bars", shown, f"{caption} {table.how_many}"))
    return Section("regions", "Regions", blocks, USEFUL if run.is_model else ESSENTIAL)


def _regions(run: Run, shown: pd.DataFrame, rows: list[RegionRow]) -> Table:
    own = "Work launched in this region itself, and not in its children."
    columns = [
        Column("Region", [tree_name(row.path) for row in rows]),
        *cost_columns(run, rows),
        Column("Self", [part_of_work(row, row.self_j) for row in rows], "J", DETAIL, own),
    ]
    if run.has_device_trace:
        opened, importance = [figures.seconds(row.host_s) for row in rows], DETAIL if run.totals.attributed else USEFUL
        columns.append(Column("Open", opened, "", importance, "How long the region was open on the host."))
    about, notes = "", ["A row includes those indented under it."] if any(len(row.path) > 1 for row in rows) else []
    if run.totals.attributed and run.has_device_trace:
        about = "A region's work is what was launched inside it, whenever that ran. Idle is the rest while it was open."
        notes.append("Cost is work plus idle.")
    elif run.totals.attributed:
        about = "A region's energy is what was drawn while it was open, idle time included."
    return Table(
        "regions",
        [*columns, *resolution_columns(rows), *schema_columns(REGIONS, rows)],
        run.result.regions if run.shown.match is None else shown,
        about=about,
        caption=f"The costliest regions, with {BOUNDS}.",
        note=" ".join(notes),
        whole=run.whole(math.nan, "outside these"),
        file="csv/regions.csv",
        first_rows=np.argsort(shown.priority.to_numpy()).tolist(),
    )


def _other_sensors(run: Run, shown: pd.DataFrame) -> Table:
    data = shown.dropna(subset=list(_OTHER_SENSORS), how="all")
    rows = data.sort_values(list(_OTHER_SENSORS), ascending=False, kind="stable").head(run.shown.few)
    columns = [
        Column("Region", [Name(" > ".join(path)) for path in rows.path]),
        *(Column(kind, list(map(figures.rounded, rows[name])), "J") for name, kind in _OTHER_SENSORS.items()),
    ]
    title, note = "Other sensors, while a region was open", "Never add these to each other, or to the GPUs' energy."
    return Table("other_sensors", columns, data, title, note=note, file="csv/regions.csv", importance=USEFUL)


def _activity(shown: pd.DataFrame, rows: list[RegionRow]) -> Table:
    if shown[["core_clock_hz", *_ACTIVITY]].isna().all(axis=None):
        shown, rows = shown.iloc[:0], []
    columns = [
        Column("Region", [tree_name(row.path) for row in rows]),
        Column("Core clock", [figures.number(row.core_clock_hz / 1e6) for row in rows], "MHz"),
    ]
    for name in _ACTIVITY:
        heading = name.removeprefix("activity_").replace("_", " ")
        columns.append(Column(heading, [figures.number(share, ".0%") for share in shown[name]]))
    about = "Means while each region's work ran. They are read slowly, so a brief region shares its neighbours' values."
    return Table("activity", columns, shown, "Clock and activity by region", about, importance=DETAIL, folded=True)
