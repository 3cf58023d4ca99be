"""Where the energy went among hosts, GPUs and processes."""

import numpy as np
import pandas as pd

from tracemerge.model.result import work_plus_idle
from tracemerge.model.schema.energy import PROCESSES, REGIONS
from tracemerge.model.schema.sensors import SENSORS
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Block, Column, Name, Plot, Section, Table, Whole
from tracemerge.report.names import process_names, sensor_name
from tracemerge.report.sections import WINDOWS, Run, cost_columns, schema_columns, waiting
from tracemerge.report.sections.regions import shown_regions

_UNEQUAL = 0.05  # of the median


def hosts(run: Run) -> Section:
    """Compare the hosts, or if only one counts, its sensors."""
    totals = run.totals
    if totals.counted.host.nunique() > 1:
        sensors, what = totals.counted.fillna({"host": "(no name)"}), "host"
    elif len(totals.sensors) > 1:
        sensors, what = totals.sensors, "sensor"
        names = [
            f"{row.host} {sensor_name(row)}" if len(run.hosts) > 1 and row.host else sensor_name(row)
            for row in SENSORS.rows(sensors)
        ]
        sensors = sensors.assign(sensor=names)
    else:
        return Section("hosts", "", [])
    data = _sum_by(sensors, what)
    if not run.has_device_trace:
        data["idle_j"] = np.nan
    rows = data.head(run.shown.top)
    columns = [
        Column(what.title(), list(map(Name, rows[what]))),
        Column("Energy", list(map(figures.rounded, rows.energy_j)), "J"),
        Column("Against median", list(map(figures.excess, rows.excess)), hint="Of its energy per sensor."),
        Column("Over", [WINDOWS[window] if data.window.nunique() > 1 else "" for window in rows.window]),
        Column("Power", list(map(figures.rounded, rows.power_w)), "W", hint="The mean, summed over its sensors."),
        Column("Time", list(map(figures.seconds, rows.time_s)), "", USEFUL),
        Column("Idle", list(map(figures.rounded, rows.idle_j, rows.energy_j / 100)), "J", USEFUL),
        Column("Utilisation", [figures.number(share, ".0%") for share in rows.utilization], "", USEFUL),
        Column("Peak", list(map(figures.number, rows.temperature_c)), "°C", USEFUL),
    ]
    if data.sensors.max() > 1:
        columns.append(Column("Sensors", list(map(figures.number, rows.sensors)), "", USEFUL))
    off = f"{totals.gain:.0%}" if totals.gain > 0 else "an unknown amount"
    is_telling = what == "host" or data.excess.abs().max() >= _UNEQUAL
    table = Table(
        "hosts" if what == "host" else "gpus",
        columns,
        data,
        caption=f"The costliest {what}s over {WINDOWS[totals.window]}.",
        note=f"A sensor may be off by {off}, so small differences may not be real.",
        whole=Whole(data.energy_j.sum(), data.energy_j.sum()) if data.window.nunique() == 1 else None,
        file="csv/sensors.csv",
        importance=ESSENTIAL if is_telling and not waiting.may_matter(run) else USEFUL,
        ranked_rows=range(len(rows)) if what == "host" else (),
        ranked_by="against the median",
    )
    return Section("hosts", f"{what.title()}s", [table], ESSENTIAL)


def _sum_by(sensors: pd.DataFrame, key: str) -> pd.DataFrame:
    """Sum sensors, the costliest group first. `excess` is per sensor, since hosts need not have equally many."""
    rows = sensors.groupby([key, "window"], as_index=False).agg(
        sensors=("id", "size"),
        energy_j=("energy_j", "sum"),
        idle_j=("idle_j", "sum"),
        time_s=("time_s", "max"),
        utilization=("utilization_mean", "mean"),
        temperature_c=("temperature_peak_c", "max"),
    )
    each = rows.energy_j / rows.sensors
    rows = rows.assign(
        excess=each / each.median() - 1 if rows.window.nunique() == 1 else np.nan,
        power_w=rows.energy_j / rows.time_s,
        idle_j=rows.idle_j.where(rows.window == "traced"),
    )
    return rows.sort_values("energy_j", ascending=False, kind="stable")


def ranks(run: Run) -> Section:
    result, blocks = run.result, list[Block]()
    if len(result.process_regions.drop_duplicates(["host", "pid"])) > 1:
        about = f"Each region's {'cost' if run.totals.attributed else 'time'} in each process, against its median."
        if run.totals.attributed:
            about += " A difference within the bounds counts as none."
        if run.totals.gain > 0 and len(run.totals.sensors) > 1:
            about += f" Each GPU's sensor may read {run.totals.gain:.0%} high or low."
        blocks += [Plot("ranks", "heat", result, "", about=about), _spread_over_processes(run)]
    if len(result.processes) > 1:
        blocks.append(_processes(run))
    return Section("ranks", "Ranks", blocks)


def _spread_over_processes(run: Run) -> Table:
    regions = shown_regions(run)
    data = regions[(regions.processes > 1) & regions.energy_j.notna()]
    rows = REGIONS.rows(data.loc[work_plus_idle(data).nlargest(run.shown.few).index])
    digits = [figures.cost_half_width(row.cost_j, row.low_j, row.high_j) / row.processes for row in rows]
    columns = [
        Column("Region", [Name(" > ".join(row.path)) for row in rows]),
        Column("Min", list(map(figures.rounded, [row.process_min_j for row in rows], digits)), "J"),
        Column("Mean", list(map(figures.rounded, [row.process_mean_j for row in rows], digits)), "J"),
        Column("Max", list(map(figures.rounded, [row.process_max_j for row in rows], digits)), "J"),
        Column("Processes", [figures.number(row.processes) for row in rows]),
    ]
    return Table("process_costs", columns, data, "Cost in each process", file="csv/regions.csv")


def _processes(run: Run) -> Table:
    processes = run.result.processes
    data = processes.assign(label=process_names(processes), cost_j=work_plus_idle(processes))
    shown = data.sort_values(["cost_j", "time_s"], ascending=False).head(run.shown.few)
    rows = PROCESSES.rows(shown)
    columns = [
        Column("Process", list(map(Name, shown.label))),
        *cost_columns(run, rows),
        Column("Program", [Name(row.name) if row.name else "" for row in rows]),
        *schema_columns(PROCESSES, rows),
    ]
    return Table("processes", columns, data, "By process", file="csv/processes.csv", importance=DETAIL)
