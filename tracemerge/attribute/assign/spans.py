"""Assign energy to spans of host time, where no trace shows the device. The innermost open span stands for work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import ItemEnergy, SensorEnergy, sensor_energy
from tracemerge.attribute.fit.classes import Load, own_classes
from tracemerge.model.columns.intervals import cut, union
from tracemerge.model.columns.nesting import Nesting, ancestors
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, group_ids
from tracemerge.model.timeline import Timeline


@dataclass(frozen=True)
class Segments:
    """The times in which one range is the innermost of its thread or task."""

    range: Ints
    start_ns: Ints
    end_ns: Ints


def innermost(ranges: pd.DataFrame) -> Segments:
    """Cut regions and host-timed kernels into segments."""
    rows = np.flatnonzero(ranges.role.isin(["region", "kernel"]))
    rows = rows[np.argsort((ranges.role == "kernel").to_numpy()[rows], kind="stable")]  # of equal spans, the inner
    pid, tid, start, end = (ranges[column].to_numpy()[rows] for column in ("pid", "tid", "start_ns", "end_ns"))
    lane = group_ids(pid, tid, ranges.task_mark.to_numpy()[rows])[0]  # each region of a task stands alone
    lanes, times = np.tile(lane, 2), np.concatenate([start, end])
    order = np.lexsort((times, lanes))
    lanes, times = lanes[order], times[order]
    inner = Nesting(lane, start, end).open_at(lanes[:-1], times[:-1])
    kept = np.flatnonzero((inner != NONE) & (np.diff(times) > 0))
    segments = _tasks_first(Segments(rows[inner[kept]], times[kept], times[kept + 1]), ranges, rows)
    return _host_last(segments, ranges.pid.to_numpy()[segments.range] == NONE)


def _tasks_first(segments: Segments, ranges: pd.DataFrame, rows: Ints) -> Segments:
    """Take out of each range the time in which a task's region, or a child of one, is open within it."""
    of_task = np.append(ranges.task_mark.to_numpy() != NONE, False)
    if not of_task.any():
        return segments
    parent = ranges.parent.to_numpy()
    inner, outer = ancestors(parent, rows[of_task[rows] | of_task[parent[rows]]])
    start, end = (ranges[column].to_numpy()[inner] for column in ("start_ns", "end_ns"))
    owner = np.concatenate([segments.range, segments.range, outer, outer])
    times = np.concatenate([segments.start_ns, segments.end_ns, start, end])
    # Counted so, the level is 1 just where a segment is open and nothing within its range is.
    steps = np.repeat([1, -1, -1, 1], [len(segments.range)] * 2 + [len(outer)] * 2)
    order = np.lexsort((times, owner))
    owner, times = owner[order], times[order]
    kept = np.flatnonzero((np.cumsum(steps[order])[:-1] == 1) & (np.diff(times) > 0))
    return Segments(owner[kept], times[kept], times[kept + 1])


def _host_last(segments: Segments, of_host: Flags) -> Segments:
    """Cut the host's own spans down to the time in which no process has one open."""
    if of_host.all() or not of_host.any():
        return segments
    taken = np.column_stack(union(segments.start_ns[~of_host], segments.end_ns[~of_host])).ravel()
    edges = np.concatenate([[segments.start_ns.min()], taken, [segments.end_ns.max()]])
    piece, cell, since, until = cut(segments.start_ns[of_host], segments.end_ns[of_host], edges)
    free = cell % 2 == 0
    left = segments.range[of_host][piece[free]], since[free], until[free]
    others = segments.range[~of_host], segments.start_ns[~of_host], segments.end_ns[~of_host]
    return Segments(*(np.concatenate(pair) for pair in zip(others, left, strict=True)))


def assign(timeline: Timeline, channels: Sequence[Channel], segments: Segments) -> ItemEnergy:
    """Compute the energy of each segment."""
    parts = [part for channel in channels if (part := _assign(timeline, channel, segments))]
    return ItemEnergy((segments.end_ns - segments.start_ns) / 1e9, parts)


def _draws_on(timeline: Timeline, channel: Channel, pid: Ints) -> Flags:
    """Flag the spans that draw on this sensor. A span draws on its process's devices, else on all of its host's."""
    if channel.sensor.kind != "gpu":
        return np.ones(len(pid), bool)
    placed = [user for device in timeline.devices for user in device.pids]
    here = [user for number in channel.devices for user in timeline.devices[number].pids]
    return np.isin(pid, here) | ~np.isin(pid, placed)


def _shares(cell: Ints, pid: Ints) -> Floats:
    """Share each instant equally between processes, and then between their threads and tasks."""
    owner, first = group_ids(cell, pid)
    return 1 / (np.bincount(cell[first])[cell] * np.bincount(owner)[owner])


def _assign(timeline: Timeline, channel: Channel, segments: Segments) -> SensorEnergy | None:
    """Fit one sensor. The time in which one set of spans is open is a class."""
    ranges = timeline.ranges
    items = np.flatnonzero(_draws_on(timeline, channel, ranges.pid.to_numpy()[segments.range]))
    start, end = channel.seconds(segments.start_ns[items]), channel.seconds(segments.end_ns[items])
    if not channel.signal.overlaps(start, end):
        return None
    # Between two edges the same spans are open. That set is one interval of the load, and its spans split it.
    edges = np.union1d(start, end)
    piece, cell, _, _ = cut(start, end, edges)
    rows = segments.range[items[piece]]
    share = _shares(cell, ranges.pid.to_numpy()[rows])
    cells, interval = np.unique(cell, return_inverse=True)

    def together(values: Ints) -> Ints:
        """Number the set of values in each interval."""
        total = np.zeros(len(cells), np.uint64)
        np.add.at(total, interval, pd.util.hash_array(values.astype(np.int64) + 2))
        return group_ids(total)[0]

    name, path = together(codes_of(ranges.folded)[rows]), together(ranges.path.to_numpy()[rows])
    since, until = edges[cells], edges[cells + 1]
    # A span far longer than its namesakes did something else, as a first step compiles and loads.
    length = pd.Series(until - since)
    atypical = (length > 1.5 * length.groupby([name, path]).transform("quantile", 0.8)).to_numpy()
    class_id, first = group_ids(name, path, own_classes(until - since, channel.resolution_s, atypical))
    load = Load(
        since,
        until,
        device=np.zeros(len(cells), np.int8),
        devices=1,
        class_id=class_id,
        name=name[first],
        region=path[first],
        windows=(edges[:1], edges[-1:]),
        is_work=False,
    )
    found = sensor_energy(channel, load, items[piece])
    energy_j, measured_s = found.energy_j[interval] * share, found.measured_s[interval]
    return replace(found, class_id=class_id[interval], energy_j=energy_j, measured_s=measured_s, share=share)
