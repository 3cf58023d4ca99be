"""Assign energy to device work, from a trace that says when each piece ran."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign import kernel_sums
from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import ItemEnergy, SensorEnergy, SensorFit, energy_from, fit_sensor
from tracemerge.attribute.assign.expected import Expectation
from tracemerge.attribute.assign.sampling import sampling_cost
from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Load, own_classes
from tracemerge.attribute.fit.evidence import Evidence, unresolved_share
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.intervals import fair_share, overlapping, union
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, distinct, group_ids, take
from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Timeline


class Replayed(NamedTuple):
    """What a replay adds to one sensor's fit."""

    evidence: Evidence | None
    diagnostics: dict[str, float]  # for the sensor's row
    warnings: tuple[Caveat, ...]


# Matches replays to a fit, given a row that describes each class. It is passed in, since replay/ imports this package.
Refit = Callable[[SensorFit, pd.DataFrame], Replayed]


class _Classified(NamedTuple):
    """One sensor's work, sorted into classes."""

    load: Load
    items: Ints | None  # its rows of the timeline's work, or None if it is all of them
    classes: pd.DataFrame  # by class: `name`, `short_name`, `shape`, `kind` and `sharing`


def _rows(chosen: Flags) -> Ints | slice:
    """Index the chosen rows, with no copy if they are all."""
    return slice(None) if chosen.all() else np.flatnonzero(chosen)


def sharing(work: pd.DataFrame) -> Flags:
    """Flag the work that ran beside other work on its device, and so had under 90% of the device to itself."""
    shared, device = np.zeros(len(work), bool), work.device.to_numpy()
    for number in distinct(work.device):
        own = _rows(device == number)
        start, end = work.start_ns.to_numpy()[own], work.end_ns.to_numpy()[own]
        rows = overlapping(start, end)
        start, end, found = start[rows], end[rows], np.zeros(len(start), bool)
        found[rows] = fair_share(start, end) < 0.9 * (end - start) - 1
        shared[own] = found
    return shared


def assign(
    timeline: Timeline, channels: Sequence[Channel], shared: Flags, activity: pd.DataFrame, refit: Refit | None
) -> ItemEnergy:
    """Compute the energy of each row of the timeline's work: classify it, and fit it to each sensor's readings.

    `shared` is from `sharing`, and `activity` from `kernel_activity`.
    """
    expectation, parts = Expectation(timeline, activity), []
    for channel in channels:
        if work := _classify(timeline, channel, shared):
            parts.append(_attribute(timeline, channel, work, expectation, refit))
    edges = timeline.work.start_ns.to_numpy(), timeline.work.end_ns.to_numpy()
    return ItemEnergy(map_blocks(lambda start, end: (end - start) / 1e9, *edges), parts)


def _attribute(
    timeline: Timeline, channel: Channel, work: _Classified, expectation: Expectation, refit: Refit | None
) -> SensorEnergy:
    """Fit one sensor and give its work joules. Use any replay, and the learned prior if kernels stay unresolved."""
    fit, items, classes = fit_sensor(channel, work.load), work.items, work.classes
    if timeline.is_summed:  # replays and the learned prior know single calls
        return kernel_sums.with_doubt_of_sums(timeline, fit, energy_from(fit, items))
    replayed = refit(fit, classes) if refit else Replayed(None, {}, ())
    needs_prior = fit.channel.sensor.kind == "gpu" and unresolved_share(fit.model, fit.load) > parameters.PRIOR_FROM
    expected = expectation.evidence(fit, classes) if needs_prior else None
    if expected and replayed.evidence:  # a replay of the kernel itself is far better than what is known of its kind
        expected = replace(expected, group=np.where(replayed.evidence.group == NONE, expected.group, NONE))
    energy = energy_from(fit, items, replayed.evidence, expected)
    diagnostics = energy.diagnostics | replayed.diagnostics | sampling_cost(timeline, fit)
    return replace(energy, diagnostics=diagnostics, warnings=replayed.warnings)


def _classify(timeline: Timeline, channel: Channel, shared: Flags) -> _Classified | None:
    """Sort one sensor's work into classes: by name, launch shape and region, with concurrent and long calls apart.

    Returns None if none of it ran while the sensor was read.
    """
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
        are_calls=not timeline.is_summed,
    )
    items = None if isinstance(rows, slice) else rows.astype(np.int32)
    classes = work[["name", "short_name", "shape", "kind"]].iloc[first if items is None else items[first]]
    return _Classified(load, items, classes.assign(sharing=shared[rows][first]))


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
