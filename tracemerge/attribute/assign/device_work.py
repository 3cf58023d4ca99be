"""Assign energy to device work, from a trace that says when each piece ran."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import ItemEnergy, SensorEnergy, sensor_energy
from tracemerge.attribute.fit.classes import Load, own_classes
from tracemerge.model.columns.blocks import mapped
from tracemerge.model.columns.intervals import fair_share, overlapping, union
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, distinct, group_ids, take
from tracemerge.model.timeline import Timeline

# Improves on a sensor's fit with outside evidence, given the fit, its load, and a row that describes each class.
Refit = Callable[[SensorEnergy, Load, pd.DataFrame], SensorEnergy]


def _rows(chosen: Flags) -> Ints | slice:
    """Index the chosen rows, with no copy if they are all."""
    return slice(None) if chosen.all() else np.flatnonzero(chosen)


def sharing(work: pd.DataFrame) -> Flags:
    """Flag the work that ran beside other work on its device for a good part of its time."""
    shared, device = np.zeros(len(work), bool), work.device.to_numpy()
    for number in distinct(work.device):
        own = _rows(device == number)
        start, end = work.start_ns.to_numpy()[own], work.end_ns.to_numpy()[own]
        rows = overlapping(start, end)
        start, end, found = start[rows], end[rows], np.zeros(len(start), bool)
        found[rows] = fair_share(start, end) < 0.9 * (end - start) - 1
        shared[own] = found
    return shared


def assign(timeline: Timeline, channels: Sequence[Channel], shared: Flags, refit: Refit | None) -> ItemEnergy:
    """Compute the energy of each row of the timeline's work. `shared` is from `sharing`."""
    parts = [part for channel in channels if (part := _assign(timeline, channel, shared, refit))]
    edges = timeline.work.start_ns.to_numpy(), timeline.work.end_ns.to_numpy()
    return ItemEnergy(mapped(lambda start, end: (end - start) / 1e9, *edges), parts)


def _assign(timeline: Timeline, channel: Channel, shared: Flags, refit: Refit | None) -> SensorEnergy | None:
    """Fit one sensor. Work of one name, launch shape and region is a class; concurrent and long calls are apart."""
    work = timeline.work
    rows = _rows(take(np.isin(np.arange(len(timeline.devices)), channel.devices), work.device.to_numpy()))
    start, end = channel.seconds(work.start_ns.to_numpy()[rows]), channel.seconds(work.end_ns.to_numpy()[rows])
    if not channel.signal.overlaps(start, end):
        return None
    position = np.zeros(len(timeline.devices), np.int8)
    position[list(channel.devices)] = range(len(channel.devices))
    name, path, shape = codes_of(work.name)[rows], work.path.to_numpy()[rows], work["shape"].to_numpy()[rows]
    class_id, first = group_ids(name, shape, path, shared[rows], own_classes(end - start, channel.resolution_s))
    traced = timeline.windows[timeline.windows.device.isin(channel.devices)]
    windows = union(channel.seconds(traced.start_ns), channel.seconds(traced.end_ns))
    device = take(position, work.device.to_numpy()[rows])
    load = Load(
        start,
        end,
        device=device,
        devices=len(channel.devices),
        class_id=class_id,
        name=name[first],
        region=path[first],
        windows=windows,
    )
    alone = sensor_energy(channel, load, None if isinstance(rows, slice) else rows.astype(np.int32))
    if refit is None:
        return alone
    classes = work[["name", "short_name", "shape", "kind"]].iloc[alone.items[first]].assign(sharing=shared[rows][first])
    classes = classes.merge(timeline.launch_shapes.drop_duplicates(["name", "shape"]), "left", ["name", "shape"])
    return refit(alone, load, classes)


def idle_during(work: pd.DataFrame, energy: ItemEnergy, pid: Ints, start_ns: Ints, end_ns: Ints) -> Floats:
    """Sum the idle energy of each process's devices in each interval. Processes on one device split it equally."""
    idle = np.zeros(len(pid))
    users = work[["device", "pid"]].iloc[group_ids(work.device.to_numpy(), work.pid.to_numpy())[1]]
    for part in energy.sensors:
        for position, device in enumerate(part.channel.devices):
            pids = users.pid[users.device == device].to_numpy()
            share = np.where(pid == NONE, 1, np.isin(pid, pids) / max(len(pids), 1))
            rows = np.flatnonzero(share)
            times = part.channel.seconds(np.concatenate([start_ns[rows], end_ns[rows]]))
            since, until = part.split.idle_until(position, times).reshape(2, -1)
            idle[rows] += share[rows] * np.maximum(until - since, 0)
    measured = users.pid[users.device.isin([device for part in energy.sensors for device in part.channel.devices])]
    return np.where(np.isin(pid, users.pid) & ~np.isin(pid, measured), np.nan, idle)
