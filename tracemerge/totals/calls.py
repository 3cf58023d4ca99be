"""Compute the figures of each single call and range, and power over time."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.attribute.bounds import half_width, interval
from tracemerge.model.columns.blocks import blocks
from tracemerge.model.columns.tables import NEVER, NONE, Floats, take
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline
from tracemerge.totals.regions import idle


def detail(timeline: Timeline, assigned: HostEnergy, regions: pd.DataFrame, kernels: pd.DataFrame) -> Detail:
    """Give every call and range its figures. `regions` and `kernels` are the host's totals, which bound the ranges."""
    energy = assigned.by_item.energy_j()
    work = _work(assigned, energy if assigned.basis == "launches" else np.zeros(0))
    return Detail(work, _ranges(timeline, assigned, energy, regions, kernels), _power(assigned))


def _work(assigned: HostEnergy, energy: Floats) -> pd.DataFrame:
    """Bound each piece of device work, whose joules are `energy`."""
    parts, by_class = assigned.by_item.sensors if len(energy) else (), np.zeros(len(energy), bool)
    half = (
        assigned.by_item.join_sensors(np.add, [part.half_widths() for part in parts])
        if parts
        else np.zeros(len(energy))
    )
    for part in parts:
        by_class[part.items] = part.measured_s < part.response.memory_s + part.channel.signal.period_s
    low, high = np.empty(len(energy)), half
    for block in blocks(len(energy)):
        low[block], high[block] = interval(energy[block], half[block])
    columns = {"energy_j": energy, "low_j": low, "high_j": high, "by_class": by_class, "sharing": assigned.sharing}
    return pd.DataFrame(columns, copy=False)


def _ranges(
    timeline: Timeline, assigned: HostEnergy, item_j: Floats, regions: pd.DataFrame, kernels: pd.DataFrame
) -> pd.DataFrame:
    """Sum the work launched in each range and its children. A range is as sure, relatively, as its region's total."""
    ranges, work = timeline.ranges, timeline.work
    parent, path = ranges.parent.to_numpy(), ranges.path.to_numpy()
    is_region, is_kernel = (ranges.role == "region").to_numpy(), (ranges.role == "kernel").to_numpy()
    depth = np.where(is_region | is_kernel, take(timeline.paths.depth.to_numpy(), path) + is_kernel, NONE)
    order = np.argsort(-depth, kind="stable")
    levels = [rows[parent[rows] != NONE] for rows in np.split(order, np.flatnonzero(np.diff(depth[order])) + 1)]

    def roll_up(join: np.ufunc, values: NDArray[Any], empty: Any) -> NDArray[Any]:
        """Join items' values into their ranges, and from there into the parents, the deepest first."""
        joined = np.full(len(ranges) + 1, empty, values.dtype)
        join.at(joined, assigned.range, values)
        for rows in levels:
            join.at(joined, parent[rows], joined[rows])
        return joined[:-1]

    time = roll_up(np.add, assigned.by_item.time_s, 0)
    energy = roll_up(np.add, np.nan_to_num(item_j) if np.isnan(item_j.sum()) else item_j, 0)
    unmeasured = (roll_up(np.add, assigned.by_item.measured_s, 0) == 0) & (time > 0)
    has_energy = is_region | (is_kernel & (assigned.basis == "spans"))
    energy[unmeasured | ~has_energy | (not assigned.by_item.sensors)] = np.nan

    by_name = pd.Series(_relative_half_width(kernels), kernels.name).reindex(ranges.folded.cat.categories).to_numpy()
    relative = np.where(is_region, take(_relative_half_width(regions), path), by_name[ranges.folded.cat.codes])
    half = energy * relative
    repeated = ~is_region | (take(regions.calls.to_numpy(), path) > 1)  # a region's only call is as sure as the region
    for part in assigned.by_item.sensors:
        half = np.where(repeated, np.maximum(half, part.call_half_width(energy, time, relative)), half)
    low, high = interval(energy, half)
    first = last = np.full(len(ranges), NONE)
    if assigned.basis == "launches":
        last = roll_up(np.maximum, work.end_ns.to_numpy(), NONE)
        first = np.where(last == NONE, NONE, roll_up(np.minimum, work.start_ns.to_numpy(), NEVER))
    idle_j = np.full(len(ranges), np.nan)
    idle_j[is_region] = idle(assigned, ranges.loc[is_region, ["pid", "start_ns", "end_ns"]])
    figures = {"energy_j": energy, "low_j": low, "high_j": high, "idle_j": idle_j, "time_s": time}
    return pd.DataFrame(figures | {"first_ns": first, "last_ns": last})


def _relative_half_width(rows: pd.DataFrame) -> Floats:
    return np.asarray(half_width(rows) / np.maximum(rows.energy_j.to_numpy(float), 1e-30))


def _power(assigned: HostEnergy) -> pd.DataFrame:
    """List each reading over the time that it describes, beside the power that is attributed to that time."""
    figures = dict.fromkeys(("measured_w", "reconstructed_w", "readings"), np.zeros(0))
    frames = [pd.DataFrame({"sensor": [], "time_ns": np.zeros(0, np.int64), **figures})]
    for channel in assigned.channels:
        edges, joules = assigned.cells(channel)
        kept = np.flatnonzero(np.diff(edges) > 1e-9)
        folded = False if channel.signal.folded is None else channel.signal.folded[kept]
        columns = {
            "sensor": channel.sensor.id,
            "time_ns": channel.origin_ns + np.round(edges[kept] * 1e9).astype(np.int64),
            "measured_w": channel.signal.watts[kept],
            "reconstructed_w": joules[kept] / np.diff(edges)[kept] if assigned.of_channel(channel) else np.nan,
            "readings": np.where(folded, np.diff(edges)[kept] / channel.signal.period_s, 1).astype(np.float32),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames[1:] or frames, ignore_index=True).astype({"sensor": "category"})
