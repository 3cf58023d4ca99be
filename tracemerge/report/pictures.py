"""The geometry of the flame graph, the heat map and the lines of power, which pages and plots both draw."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Floats, Ints
from tracemerge.model.result import Result, work_plus_idle
from tracemerge.model.schema.energy import KERNELS, REGION_KERNELS, REGIONS, EnergyRow
from tracemerge.model.schema.sensors import SENSORS
from tracemerge.model.schema.table import RegionPath
from tracemerge.report.figures import cost_half_width, is_unresolved
from tracemerge.report.names import process_names, sensor_count, sensor_name
from tracemerge.totals.headline import run_totals
from tracemerge.totals.plotted import notable_hosts

_HEAT_REGIONS, _HEAT_COLUMNS = 20, 128


def costliest_regions(regions: pd.DataFrame, most: int, among: list[bool] | None = None) -> pd.DataFrame:
    """Select the costliest regions, of those that `among` flags, and their ancestors. They stay depth first.

    The added column `priority` numbers the rows from the costliest, but each after its ancestors.
    """
    candidates = regions.assign(cost_j=work_plus_idle(regions))
    if among is not None:
        candidates = candidates[np.array(among, bool)]
    priority: dict[RegionPath, int] = {}
    for path in candidates.sort_values(["cost_j", "time_s", "host_s"], ascending=False).path.head(most):
        for depth in range(1, len(path) + 1):
            priority.setdefault(path[:depth], len(priority))
    order = np.array([priority.get(path, NONE) for path in regions.path], int)
    return regions.assign(priority=order).iloc[np.flatnonzero(order != NONE)]


def own_idle_j(regions: pd.DataFrame) -> dict[RegionPath, float]:
    """Return each region's idle energy while none of its children was open."""
    own = dict(zip(regions.path, regions.idle_j.fillna(0), strict=True))
    for path, idle_j in list(own.items()):
        if path[:-1] in own:
            own[path[:-1]] -= idle_j
    return {path: max(idle_j, 0) for path, idle_j in own.items()}


@dataclass
class Box:
    """One box of a flame graph. `left` and `width` are fractions of the whole."""

    name: str
    kind: str  # all, region, kernel, idle or unexplained
    value: float  # joules, or seconds where there are none
    row: EnergyRow | None = None  # of a region or a kernel
    parent: int = NONE  # the place in the list of the box that holds it
    depth: int = 0
    left: float = 0
    width: float = 1

    @property
    def unresolved(self) -> bool:
        return self.row is not None and is_unresolved(self.row)


def flame_graph(result: Result, most: int) -> list[Box]:
    """Lay out regions by cost, each over its children, its kernels and its own idle energy. Parents come first."""
    totals, regions = run_totals(result), REGIONS.rows(costliest_regions(result.regions, most // 2))
    placed = [
        (row.path[:-1], Box(row.name, "region", row.cost_j if totals.attributed else row.time_s, row))
        for row in regions
    ]
    for path, name, row in _kernels_in_regions(result, most // 2):
        placed.append((path, Box(name, "kernel", row.energy_j if totals.attributed else row.time_s, row)))
    if totals.attributed:
        whole, own = totals.total_j, own_idle_j(result.regions)
        in_regions_j = result.regions.idle_j[result.regions.path.map(len) == 1].sum()
        placed += [(row.path, Box("idle", "idle", own[row.path])) for row in regions]
        placed.append(((), Box("idle", "idle", totals.idle_j - in_regions_j)))
        placed.append(((), Box("unexplained", "unexplained", totals.foreign_j)))
    else:
        whole = max(result.processes.time_s.sum(), sum(box.value for path, box in placed if not path))
    below: dict[RegionPath, list[Box]] = {}
    for path, box in placed:
        if box.value > 0:
            below.setdefault(path, []).append(box)

    boxes = [Box("Whole run", "all", whole)]
    waiting: list[tuple[RegionPath, int]] = [((), 0)]
    while waiting:
        path, place = waiting.pop()
        parent = boxes[place]
        children = sorted(below.get(path, []), key=lambda box: (box.row is None, -box.value))
        # Regions of different threads can be open over the same idle time, and then outgrow their parent.
        full, left = max(parent.value, sum(child.value for child in children)), parent.left
        for child in children:
            child.depth, child.left, child.width = parent.depth + 1, left, parent.width * child.value / full
            child.parent, left = place, left + child.width
            if child.kind == "region":
                waiting.append(((*path, child.name), len(boxes)))
            boxes.append(child)
    return boxes


def _kernels_in_regions(result: Result, most: int) -> list[tuple[RegionPath, str, EnergyRow]]:
    if result.basis == "launches":
        return [(row.path, row.name, row) for row in REGION_KERNELS.rows(result.region_kernels.head(most))]
    # A host-timed kernel names only the region that holds all its calls, whose children may hold some of them.
    parents, kernels = {path[:-1] for path in result.regions.path}, result.kernels
    in_leaf = np.array([path not in parents for path in kernels.region], bool)
    placed = kernels[(in_leaf | (kernels.calls == 1)) & (kernels.kind != "launch")]
    return [(row.region, row.name, row) for row in KERNELS.rows(placed.head(most))]


@dataclass(frozen=True)
class HeatMap:
    """Regions by processes. With too many processes, a column shows the most unusual of several neighbours."""

    paths: list[RegionPath]
    processes: list[str]
    per_column: int  # processes
    in_joules: bool
    process: Ints  # whose figure each cell shows
    values: Floats  # the cost, or else the device's time; NaN where a process lacks the region
    half_width_j: Floats
    excess: Floats  # relative to the region's median over processes

    @property
    def known_excess(self) -> Floats:
        """The excess, or 0 where it lies within the bounds."""
        within = np.abs(self.values * self.excess) <= self.half_width_j * (1 + self.excess)
        return np.where(within & self.in_joules, 0, self.excess)

    @property
    def limit(self) -> float:
        """The excess that gets the deepest colour."""
        return min(max(float(np.nan_to_num(np.abs(self.known_excess)).max()), 0.2), 1)


def heat_map(result: Result) -> HeatMap:
    rows, paths = result.process_regions, list(costliest_regions(result.regions, _HEAT_REGIONS).path)
    processes = rows.drop_duplicates(["host", "pid"]).sort_values(["rank", "host", "pid"])
    per_column, in_joules = math.ceil(len(processes) / _HEAT_COLUMNS), run_totals(result).attributed
    numbers = {path: number for number, path in enumerate(paths)}
    rows = rows[[path in numbers for path in rows.path]]
    known, asked = (pd.MultiIndex.from_arrays([table.host.fillna(""), table.pid]) for table in (processes, rows))
    cells = [numbers[path] for path in rows.path], known.get_indexer(asked)
    values, half_width_j = np.full((2, len(paths), math.ceil(len(processes) / per_column) * per_column), np.nan)
    cost_j = work_plus_idle(rows)
    values[cells] = cost_j if in_joules else rows.time_s
    half_width_j[cells] = cost_half_width(cost_j, rows.low_j, rows.high_j)
    median = pd.DataFrame(values).median(axis=1).to_numpy()[:, None]
    excess = values / np.where(median > 0, median, np.nan) - 1
    most_unusual = np.nan_to_num(np.abs(excess), nan=-1).reshape(len(paths), -1, per_column).argmax(axis=2)
    process = most_unusual + np.arange(most_unusual.shape[1]) * per_column
    grids = (np.take_along_axis(grid, process, axis=1) for grid in (values, half_width_j, excess))
    return HeatMap(paths, process_names(processes), per_column, in_joules, process, *grids)


def waiting_bars(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """Select the rows of `waiting` to draw. With too many, each is the one of its neighbours that caused most."""
    rows = rows.reset_index(drop=True)
    chosen = rows.caused_j.fillna(-1).groupby(rows.index // math.ceil(len(rows) / most)).idxmax()
    ticks = rows["rank"] if rows["rank"].notna().all() else rows.pid
    return rows.assign(tick=ticks.astype(str)).iloc[chosen].reset_index(drop=True)


def on_host(rows: pd.DataFrame, host: str) -> pd.DataFrame:
    """Select one host's rows. A host without a name is ""."""
    return rows[rows.host.fillna("") == host]


def plotted_hosts(result: Result) -> dict[str, str]:
    """List the hosts that have a timeline, the costliest first, with the reason to look at each, if there is one."""
    hosts = dict.fromkeys([*result.power.host.fillna("").unique(), *result.spans.host.fillna("").unique()], "")
    if len(hosts) < 2:
        return hosts
    notable = {host: reason for host, reason in notable_hosts(result).items() if host in hosts}
    return notable | {host: "" for host in hosts if host not in notable}


def with_readings(power: pd.DataFrame, sensors: pd.DataFrame) -> pd.DataFrame:
    """Estimate how many readings each of one host's points stands for, if the release that stored them did not say."""
    if power.readings.notna().all():
        return power
    apart_s = power.time_ns.groupby(power.sensor).transform(lambda times: times.diff().median()) / 1e9
    periods = apart_s / power.sensor.map(dict(zip(sensors.id, sensors.period_s, strict=True)))
    return power.assign(readings=periods.fillna(1).round().clip(lower=1))


def power_lines(result: Result, host: str) -> dict[str, pd.DataFrame]:
    """Return each sensor's rows of `power`, with `time_s`, by its label. Several primary ones follow their sum."""
    readings, sensors = on_host(result.power, host), on_host(result.sensors, host)
    readings = readings.assign(time_s=(readings.time_ns - result.start_ns) / 1e9)
    lines, primary = {}, []
    for sensor in SENSORS.rows(sensors.sort_values("primary", ascending=False, kind="stable")):
        if len(own := readings[readings.sensor == sensor.id]) > 1:
            label = sensor_name(sensor)
            lines[sensor.id if label in lines else label] = own
            if sensor.primary:
                primary.append(own)
    if len(primary) > 1 and len(total := _sum_of_lines(primary)):
        return {f"Sum of {sensor_count(len(primary), sensors.kind[sensors.primary].iloc[0])}": total} | lines
    return lines


def _sum_of_lines(lines: list[pd.DataFrame]) -> pd.DataFrame:
    """Add lines up on the first one's times, while all were recorded. An untraced sensor adds what it measured."""
    times = lines[0].time_s.to_numpy()
    since, until = max(line.time_s.iloc[0] for line in lines), min(line.time_s.iloc[-1] for line in lines)
    times = times[(times >= since) & (times <= until)]
    if len(times) < 2:
        return pd.DataFrame()
    parts = [_resample(line.fillna({"reconstructed_w": line.measured_w}), times) for line in lines]
    total = sum(parts[1:], parts[0]).assign(time_s=times, utilization=np.nan, temperature_c=np.nan)
    total["readings"] = np.max([line.readings.iloc[line.time_s.searchsorted(times, "right") - 1] for line in lines], 0)
    return total if any(line.reconstructed_w.notna().any() for line in lines) else total.assign(reconstructed_w=np.nan)


def _resample(line: pd.DataFrame, times: Floats) -> pd.DataFrame:
    """Resample to the mean power from each time to the next, so that the area under the line is kept."""
    columns = {"time_s": times}
    for name in ("measured_w", "reconstructed_w"):
        so_far = np.append(0, np.cumsum(line[name].to_numpy()[:-1] * np.diff(line.time_s)))
        means = np.diff(np.interp(times, line.time_s, so_far)) / np.diff(times)
        columns[name] = np.append(means, means[-1])
    return pd.DataFrame(columns)
