"""Assign energy to spans of host time, where no trace shows the device. The innermost open span stands for work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import ItemEnergy, SensorEnergy, sensor_energy
from tracemerge.attribute.assign.stretches import energy_by_stretch
from tracemerge.attribute.fit.classes import Load, own_classes
from tracemerge.model.columns.intervals import cut, union
from tracemerge.model.columns.nesting import Nesting, ancestors
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, group_ids, totals_by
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


def _draws_on(timeline: Timeline, channel: Channel, pid: Ints) -> list[Flags]:
    """Flag, for each of a sensor's devices, the spans that draw on it: those of its processes, and those of no device.

    A device with no spans is left out. If all have the same spans, they count as one.
    """
    if channel.sensor.kind != "gpu" or not channel.devices:
        return [np.ones(len(pid), bool)]
    anywhere = ~np.isin(pid, [user for device in timeline.devices for user in device.pids])
    by_device = [anywhere | np.isin(pid, timeline.devices[number].pids) for number in channel.devices]
    if all(np.array_equal(own, by_device[0]) for own in by_device):
        return by_device[:1]
    return [own for own in by_device if own.any()]


def _pieces(channel: Channel, segments: Segments, by_device: Sequence[Flags]) -> pd.DataFrame:
    """Cut each device's segments wherever another of them begins or ends, and sort the pieces by time."""
    parts = []
    for device, draws in enumerate(by_device):
        items = np.flatnonzero(draws)
        start, end = channel.seconds(segments.start_ns[items]), channel.seconds(segments.end_ns[items])
        row, _, since, until = cut(start, end, np.union1d(start, end))
        parts.append(pd.DataFrame({"item": items[row], "device": device, "since": since, "until": until}))
    return pd.concat(parts).sort_values(["since", "device"], kind="stable")


def _shares(interval: Ints, pid: Ints) -> Floats:
    """Share each instant of a device equally between processes, and then between their threads and tasks."""
    owner, first = group_ids(interval, pid)
    return 1 / (np.bincount(interval[first])[interval] * np.bincount(owner)[owner])


def _sampled_edge_errors(channel: Channel, sd_s: Floats, pieces: pd.DataFrame, load: Load, class_id: Ints) -> Floats:
    """Compute each class's error from pieces whose ends were only sampled. All sensors get that wrong alike.

    The errors of one name's edges add in quadrature, and its classes share the result.
    """
    rows, signal = np.flatnonzero(sd_s), channel.signal
    edges, sd_s = pieces[["since", "until"]].to_numpy()[rows], sd_s[rows, None]
    watts = np.maximum(*(np.interp(edges + side * 2 * sd_s, signal.times, signal.watts) for side in (-1, 1)))
    variance = totals_by(class_id[rows], len(load.name), np.sum((watts * sd_s / load.devices) ** 2, axis=1))
    return np.asarray(variance / np.sqrt(np.maximum(np.bincount(load.name, variance)[load.name], 1e-30)))


def _assign(timeline: Timeline, channel: Channel, segments: Segments) -> SensorEnergy | None:
    """Fit one sensor. The time in which one set of spans is open on one of its devices is a class."""
    ranges = timeline.ranges
    by_device = _draws_on(timeline, channel, ranges.pid.to_numpy()[segments.range])
    devices_used = np.sum(by_device, axis=0)
    start, end = (channel.seconds(edge[devices_used > 0]) for edge in (segments.start_ns, segments.end_ns))
    if not channel.signal.overlaps(start, end):
        return None
    # The pieces that begin together on a device are one interval of the load, and split its energy.
    pieces = _pieces(channel, segments, by_device)
    is_first = ~pieces.duplicated(["since", "device"]).to_numpy()
    interval, items, intervals = np.cumsum(is_first) - 1, pieces["item"].to_numpy(np.int32), pieces[is_first]
    rows = segments.range[items]
    share = _shares(interval, ranges.pid.to_numpy()[rows])

    def together(values: Ints) -> Ints:
        """Number the set of values in each interval."""
        total = np.zeros(len(intervals), np.uint64)
        np.add.at(total, interval, pd.util.hash_array(values.astype(np.int64) + 2))
        return group_ids(total)[0]

    name, path = together(codes_of(ranges.folded)[rows]), together(ranges.path.to_numpy()[rows])
    since, until = intervals.since.to_numpy(), intervals.until.to_numpy()
    # A span far longer than its namesakes did something else, as a first step compiles and loads.
    length = pd.Series(until - since)
    atypical = (length > 1.5 * length.groupby([name, path]).transform("quantile", 0.8)).to_numpy()
    is_long = channel.is_long(since[0], until.max())
    own = np.zeros_like(name) if is_long else own_classes(until - since, channel.resolution_s, atypical)
    class_id, first = group_ids(name, path, own)
    load = Load(
        since,
        until,
        device=intervals.device.to_numpy(np.int8),
        devices=len(by_device),
        class_id=class_id,
        name=name[first],
        region=path[first],
        windows=(since[:1], until.max(keepdims=True)),
        is_work=False,
    )
    found = energy_by_stretch(channel, load, items, atypical) if is_long else sensor_energy(channel, load, items)
    sampled_j = _sampled_edge_errors(channel, ranges.edge_sd_s.to_numpy()[rows], pieces, load, class_id[interval])
    # A segment that draws on several devices has an entry for each, and its time counts once.
    of_sensor = share * devices_used[items]
    return replace(
        found,
        errors=replace(found.errors, doubt_j=np.hypot(found.errors.doubt_j, sampled_j)),
        class_id=class_id[interval],
        energy_j=found.energy_j[interval] * share,
        measured_s=found.measured_s[interval] / devices_used[items],
        share=1 if np.all(of_sensor == 1) else of_sensor,  # millions of ones would be kept for each sensor
    )
