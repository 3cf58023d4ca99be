"""A result arranged for showing. The findings, the page and the plots all draw on it, and so agree."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model import text
from tracemerge.model.result import RegionPath, Result
from tracemerge.model.tables import NONE, Floats, Ints

NOUNS = {"gpu": "GPU sensor", "cpu": "CPU sensor", "memory": "memory sensor", "node": "node sensor"}
_ODD_PLURALS = ("ss", "us", "is", "ies", "ses", "xes", "hes", "ices")


@dataclass(frozen=True)
class Books:
    """The primary sensors' totals over the time that headlines are for. A figure that is not known is NaN."""

    window: str  # traced, program, recorded, or none if nothing measured power
    sensors: pd.DataFrame
    total_j: float
    seconds: float
    work_j: float = np.nan
    idle_j: float = np.nan
    untraced_j: float = np.nan

    @property
    def outside_j(self) -> float:
        return float(self.sensors.measured_j.sum()) - self.total_j

    @property
    def counted(self) -> pd.DataFrame:
        """The sensors that `total_j` sums."""
        return self.sensors[self.sensors.traced_s > 0] if self.window == "traced" else self.sensors

    @property
    def gain(self) -> float:
        return float(self.sensors.gain_uncertainty.astype(float).max())

    @property
    def attributed(self) -> bool:
        return self.window == "traced" and self.total_j > 0


def books(result: Result) -> Books:
    primary = result.sensors[result.sensors.primary]
    if not len(primary):
        return Books("none", primary, np.nan, (result.end_ns - result.start_ns) / 1e9)
    traced = primary[primary.traced_s > 0]
    if len(traced):
        work, idle, untraced = (float(traced[part].sum()) for part in ("attributed_j", "idle_j", "foreign_j"))
        known_idle = idle if result.basis == "launches" else np.nan
        return Books("traced", primary, work + idle + untraced, traced.traced_s.max(), work, known_idle, untraced)
    if (primary.program_s > 0).all():
        return Books("program", primary, primary.program_j.sum(), primary.program_s.max())
    return Books("recorded", primary, primary.measured_j.sum(), primary.recorded_s.max())


def costed(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `cost_j`, work plus idle, and `half_j`, the half-width that decides its digits."""
    cost = rows.energy_j.astype(float) + rows.idle_j.astype(float).fillna(0)
    half = np.fmax((rows.high_j - rows.low_j).astype(float) / 2, cost / 100)
    # Idle energy has no bounds, so a row of nothing else gets few digits.
    return rows.assign(cost_j=cost, half_j=np.where(rows.high_j == 0, cost / 10, half))


def clipped(name: str, most: int = 60) -> str:
    """One printable line. Templates differ at both ends, so the middle goes."""
    if len(name) > most:
        name = f"{name[: most * 2 // 3]}…{name[-(most // 3 - 1) :]}"
    return text.printable(name)


def path_name(path: Sequence[str], most: int = 80) -> str:
    """Outer regions are the first to go."""
    kept = [clipped(name, most) for name in path[-most:]]
    while len(kept) > 1 and len(" > ".join(kept)) > most:
        del kept[0]
    return " > ".join(["…"] * (len(kept) < len(path)) + kept)


def joules(value: float, low: float, high: float) -> str:
    """With its bounds, in a unit that suits a token or an instruction."""
    if np.isnan(value):
        return "–"
    thousands = min(-math.floor(math.log10(value) / 3), 5) if 0 < value < 0.1 else 0
    return f"{text.bounded(*(j * 1e3**thousands for j in (value, low, high)))} {('', *'mµnpf')[thousands]}J"


def one_of(unit: str) -> str:
    """`token` for tokens. A word whose singular is not plain is left alone."""
    if unit == "step" or (re.fullmatch(r"[a-z]{2,20}s", unit) and not unit.endswith(_ODD_PLURALS)):
        return unit.removesuffix("s")
    return f"unit of {clipped(unit, 24)}"


def share(part: float, whole: float, half: float = 0) -> str:
    """A decimal only where the half-width supports it."""
    if not whole > 0 or np.isnan(part):
        return "–"
    decimals = 0 if half >= 0.015 * whole else 1
    least = 10.0**-decimals
    return f"<{least:g}%" if 0 < 100 * part / whole < least / 2 else f"{part / whole:.{decimals}%}"


def loose(row: Any) -> bool:
    """It has energy, which is not resolved."""
    return bool(not row.resolved and row.energy_j > 0)


def watts(row: Any) -> str:
    """Mean power while a row's work ran."""
    if not row.time_s > 0:
        return "–"
    return text.rounded(row.energy_j / row.time_s, (row.high_j - row.low_j) / 2 / row.time_s)


def bounded_watts(row: Any) -> str:
    return text.bounded(*(j / row.time_s for j in (row.energy_j, row.low_j, row.high_j)))


def weighty_kernels(result: Result) -> pd.DataFrame:
    """Those whose power is worth a point in a plot. The sensor says next to nothing about the rest."""
    kernels = result.kernels[(result.kernels.energy_j > 0) & (result.kernels.time_s > 0)].head(60)
    return kernels.iloc[np.flatnonzero(kernels.resolved | (kernels.energy_j >= kernels.energy_j.max() / 50))]


def process_names(rows: pd.DataFrame) -> list[str]:
    """By rank where there is one, else by host and process id."""
    hosts = rows.host.nunique() > 1
    names = []
    for host, pid, rank in zip(rows.host, rows.pid, rows["rank"], strict=True):
        name = f"rank {int(rank)}" if pd.notna(rank) else "all processes" if pid == NONE else f"pid {pid}"
        names.append(f"{name} on {clipped(host, 40)}" if hosts and isinstance(host, str) else name)
    return names


def sensor_name(sensor: Any) -> str:
    """UUIDs are cut in the middle, since those of one machine can differ at either end."""
    label = clipped(sensor.id, 18 if sensor.id.startswith("GPU-") else 40)
    return f"{clipped(sensor.name, 40)} ({label})" if isinstance(sensor.name, str) else label


def ranked_regions(result: Result, most: int) -> pd.DataFrame:
    """The costliest regions and their ancestors, depth first. Rows up to any `priority` form a tree."""
    regions = costed(result.regions)
    priority: dict[RegionPath, int] = {}
    for path in regions.sort_values(["cost_j", "time_s", "host_s"], ascending=False).path.head(most):
        for depth in range(1, len(path) + 1):
            if len(priority) < most:
                priority.setdefault(path[:depth], len(priority))
    order = np.array([priority.get(path, NONE) for path in regions.path], int)
    return regions.assign(priority=order).iloc[np.flatnonzero(order != NONE)]


def own_idle_j(regions: pd.DataFrame) -> dict[RegionPath, float]:
    """Each region's idle energy while none of its children was open."""
    own = dict(zip(regions.path, regions.idle_j.fillna(0), strict=True))
    for path, idle in list(own.items()):
        if path[:-1] in own:
            own[path[:-1]] -= idle
    return {path: max(idle, 0) for path, idle in own.items()}


@dataclass
class Frame:
    """One box of a flame graph. `left` and `width` are fractions of the whole."""

    name: str
    kind: str  # all, region, kernel, idle or untraced
    value: float  # joules, or seconds where there are none
    row: Any = None  # of a region or a kernel
    depth: int = 0
    left: float = 0
    width: float = 1

    @property
    def loose(self) -> bool:
        return self.row is not None and loose(self.row)


def flame(result: Result, most: int) -> list[Frame]:
    """Regions by cost, each over its children, its kernels and its own idle energy. Parents come first."""
    totals, regions = books(result), ranked_regions(result, most // 2)
    below: dict[RegionPath, list[Frame]] = {}

    def add(parent: RegionPath, frame: Frame) -> None:
        if frame.value > 0:
            below.setdefault(parent, []).append(frame)

    row: Any
    for row in regions.itertuples():
        add(row.path[:-1], Frame(row.name, "region", row.cost_j if totals.attributed else row.time_s, row))
    for row in _kernels_by_region(result).head(most // 2).itertuples():
        add(row.path, Frame(row.name, "kernel", row.energy_j if totals.attributed else row.time_s, row))
    if not below:
        return []
    whole = max(result.processes.time_s.sum(), sum(frame.value for frame in below.get((), [])))
    if totals.attributed:
        whole, own = totals.total_j, own_idle_j(result.regions)
        for path in regions.path:
            add(path, Frame("idle", "idle", own[path]))
        in_regions = result.regions.idle_j[result.regions.path.map(len) == 1].sum()
        add((), Frame("idle", "idle", totals.idle_j - in_regions))
        add((), Frame("untraced", "untraced", totals.untraced_j))

    frames = [Frame("Whole run", "all", whole)]
    waiting: list[tuple[RegionPath, Frame]] = [((), frames[0])]
    while waiting:
        path, parent = waiting.pop()
        children = sorted(below.get(path, []), key=lambda frame: (frame.row is None, -frame.value))
        # Regions of different threads can be open over the same idle time, and then outgrow their parent.
        scale, left = parent.width / max(parent.value, sum(child.value for child in children)), parent.left
        for child in children:
            child.depth, child.left, child.width = parent.depth + 1, left, child.value * scale
            left += child.width
            frames.append(child)
            if child.kind == "region":
                waiting.append((child.row.path, child))
    return frames


def _kernels_by_region(result: Result) -> pd.DataFrame:
    if result.basis == "launches":
        return result.region_kernels
    # A host-timed kernel names only the region that holds all its calls, whose children may hold some of them.
    parents = {path[:-1] for path in result.regions.path}
    kernels = result.kernels.assign(path=result.kernels.region)
    placed = np.array([path not in parents for path in kernels.path], bool) | (kernels.calls == 1)
    return kernels.iloc[np.flatnonzero(placed & (kernels.kind != "launch"))]


@dataclass(frozen=True)
class Heat:
    """Regions by processes. With too many processes, a column shows the most unusual of several neighbours."""

    paths: list[RegionPath]
    processes: list[str]
    process: Ints  # whose figure each cell shows
    values: Floats  # cost in joules, or device seconds where there are none; NaN where a process lacks the region
    half_j: Floats
    excess: Floats  # relative to the region's median over processes
    per_column: int
    in_joules: bool

    @property
    def known_excess(self) -> Floats:
        """A difference within the bounds is no difference."""
        within = np.abs(self.values * self.excess) <= self.half_j * (1 + self.excess)
        return np.where(within & self.in_joules, 0, self.excess)

    @property
    def limit(self) -> float:
        """The excess that gets the deepest colour."""
        return min(max(float(np.nan_to_num(np.abs(self.known_excess)).max()), 0.2), 1)


def heat(result: Result, most_regions: int = 20, most_columns: int = 128) -> Heat | None:
    rows, paths = costed(result.process_regions), list(ranked_regions(result, most_regions).path)
    processes = rows.drop_duplicates(["host", "pid"]).sort_values(["rank", "host", "pid"])
    if len(processes) < 2 or not paths:
        return None
    keys = [pd.MultiIndex.from_arrays([table.host.fillna(""), table.pid]) for table in (processes, rows)]
    numbers = {path: number for number, path in enumerate(paths)}
    row = np.array([numbers.get(path, NONE) for path in rows.path], int)
    per_column = -(-len(processes) // most_columns)
    grids = np.full((2, len(paths), -(-len(processes) // per_column) * per_column), np.nan)
    in_joules = books(result).attributed
    figures = rows[["cost_j" if in_joules else "time_s", "half_j"]].to_numpy(float)
    grids[:, row[row != NONE], keys[0].get_indexer(keys[1])[row != NONE]] = figures[row != NONE].T
    median = pd.DataFrame(grids[0]).median(axis=1).to_numpy()[:, None]
    excess = grids[0] / np.where(median > 0, median, np.nan) - 1
    oddest = np.nan_to_num(np.abs(excess), nan=-1).reshape(len(paths), -1, per_column).argmax(axis=2)
    process = oddest + np.arange(oddest.shape[1]) * per_column
    values, half_j, excess = (np.take_along_axis(grid, process, axis=1) for grid in (*grids, excess))
    return Heat(paths, process_names(processes), process, values, half_j, excess, per_column, in_joules)


def on_host(rows: pd.DataFrame, host: str) -> pd.DataFrame:
    """A host without a name is ""."""
    return rows[rows.host.fillna("") == host]


def plotted_hosts(result: Result) -> list[str]:
    return list(dict.fromkeys([*result.power.host.fillna(""), *result.spans.host.fillna("")]))


def power_lines(result: Result, host: str) -> dict[str, pd.DataFrame]:
    """By label: `time_s` from the run's start, `measured_w`, `reconstructed_w`. The first is all primary sensors."""
    readings, sensors = on_host(result.power, host), on_host(result.sensors, host)
    readings = readings.assign(time_s=(readings.time_ns - result.start_ns) / 1e9)
    lines, primary = {}, []
    sensor: Any
    for sensor in sensors.sort_values("primary", ascending=False, kind="stable").itertuples():
        own = readings.loc[readings.sensor == sensor.id, ["time_s", "measured_w", "reconstructed_w"]]
        if len(own) > 1:
            label = sensor_name(sensor)
            lines[sensor.id if label in lines else label] = own
            primary += [own] * sensor.primary
    if len(primary) > 1 and len(total := _summed(primary)) > 1:
        return {f"Sum of {text.count(len(primary), NOUNS[sensors.kind[sensors.primary].iloc[0]])}": total} | lines
    return lines


def _summed(lines: list[pd.DataFrame]) -> pd.DataFrame:
    """On the first line's times, while all were recorded. A sensor with no trace adds what it measured."""
    times = lines[0].time_s.to_numpy()
    times = times[(times >= max(x.time_s.iloc[0] for x in lines)) & (times <= min(x.time_s.iloc[-1] for x in lines))]
    if len(times) < 2:
        return lines[0].head(0)
    fitted = any(line.reconstructed_w.notna().any() for line in lines)
    parts = [resampled(line.fillna({"reconstructed_w": line.measured_w}), times).to_numpy() for line in lines]
    summed = pd.DataFrame(np.sum(parts, axis=0), columns=lines[0].columns).assign(time_s=times)
    return summed if fitted else summed.assign(reconstructed_w=np.nan)


def resampled(line: pd.DataFrame, times: Floats) -> pd.DataFrame:
    """Mean power from each time to the next, so that the area under the line is kept."""
    columns = {"time_s": times}
    for name in ("measured_w", "reconstructed_w"):
        so_far = np.append(0, np.cumsum(line[name].to_numpy()[:-1] * np.diff(line.time_s)))
        means = np.diff(np.interp(times, line.time_s, so_far)) / np.diff(times)
        columns[name] = np.append(means, means[-1])
    return pd.DataFrame(columns)
