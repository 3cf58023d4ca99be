"""Fit the sensors' readings to a schedule, and give each of its cells joules and errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np
from scipy import sparse

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import SensorEnergy, sensor_energy
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.tables import Flags, Floats, Ints, group_ids
from tracemerge.serving import parameters
from tracemerge.serving.schedule import Schedule
from tracemerge.serving.traffic import Traffic


@dataclass
class CellEnergy:
    """The sums over a host's sensors. Arrays are by cell of the schedule."""

    energy_j: Floats
    sd_j: Floats  # from the error of its class's power
    misfit_j: Floats  # how far the readings lie from that power
    missing_j: Floats  # the most that can have been drawn while no sensor was read
    measured_s: Floats
    errors: Floats  # `variance_j2` and `shared_j` of all prefill, of all decode, and of both
    idle_j: float = 0
    foreign_j: float = 0  # drawn above idle with no request in flight

    def add(self, part: SensorEnergy, load: Load, cells: Ints, interval: Ints, measured_s: Floats) -> None:
        """Add one fit. Each of these `cells` lies in an `interval` of the load, and was read for `measured_s`."""
        classes, errors = len(load.name), part.errors
        class_j = np.bincount(load.class_id, part.energy_j, classes)
        variance, shared = errors.for_rows(sparse.eye_array(classes, format="csr")).T
        relative = np.sqrt(variance + shared**2) / np.maximum(class_j, 1e-30)
        expected_j = (class_j / np.maximum(errors.class_time, 1e-30))[load.class_id] * part.measured_s
        share = measured_s / np.maximum(part.measured_s, 1e-30)[interval]
        self.energy_j[cells] += part.energy_j[interval] * share
        self.sd_j[cells] += (part.energy_j * relative[load.class_id])[interval] * share
        self.misfit_j[cells] += np.abs(part.energy_j - expected_j)[interval] * share
        self.measured_s[cells] = np.maximum(self.measured_s[cells], measured_s)
        self.errors += errors.for_rows(
            sparse.csr_array(np.array([load.name == 0, load.name == 1, load.name >= 0], float))
        )
        self.idle_j += float(part.split.idle_j.sum())
        self.foreign_j += float(part.split.foreign_j.sum())


def _lead_s(channel: Channel, traffic: Traffic) -> float:
    """Return what to add to the traffic's times to get the channel's."""
    return (traffic.origin_ns - channel.origin_ns) / 1e9


def cell_energy(channels: Sequence[Channel], traffic: Traffic, schedule: Schedule) -> CellEnergy:
    """Fit each sensor. A long run is fitted in parts, which bounds the memory."""
    edges, busy = schedule.edges, np.flatnonzero(schedule.is_busy)
    kind, is_decode = _kinds(traffic, schedule, busy)
    energy_j, sd_j, misfit_j, missing_j, read_s = np.zeros((5, len(edges) - 1))
    found = CellEnergy(energy_j, sd_j, misfit_j, missing_j, read_s, np.zeros((3, 2)))
    for channel in channels:
        lead_s, times = _lead_s(channel, traffic), channel.signal.times
        part_starts = np.arange(times[0], times[-1], parameters.PART_READINGS * channel.signal.period_s)
        cuts = np.searchsorted(edges[busy], part_starts[1:] - lead_s)
        cuts = np.unique([0, *cuts, len(busy)])
        limits = np.concatenate([[-np.inf], edges[busy[cuts[1:-1]]], [np.inf]])
        unread_s = np.diff(edges)[busy]
        for rows, within in zip(starmap(slice, pairwise(cuts)), pairwise(limits), strict=True):
            start, end = np.clip(traffic.windows, *within) + lead_s
            cells, windows = busy[rows], (start[end > start], end[end > start])
            load, interval = _load(edges[cells] + lead_s, edges[cells + 1] + lead_s, kind[rows], is_decode, windows)
            if channel.signal.overlaps(load.start, load.end):
                part = _fit_near(channel, load)
                measured_s = np.diff(np.clip(edges[[cells, cells + 1]] + lead_s, *part.split.edges[[0, -1]]), axis=0)[0]
                found.add(part, load, cells, interval, measured_s)
                unread_s[rows] -= measured_s
        missing_j[busy] += np.maximum(unread_s - 1e-9, 0) * channel.signal.watts.max()
    return found


def _kinds(traffic: Traffic, schedule: Schedule, cells: Ints) -> tuple[Ints, Flags]:
    """Sort cells into decode with about one batch size and prefill of about one length. Also say which are decode."""
    decode, prompts = schedule.is_decode[cells], schedule.total(traffic.prompt, schedule.prefill)[cells]
    size = np.where(decode, schedule.decode.count[cells], np.maximum(prompts, 1))
    level = np.log(size) / np.log(np.where(decode, parameters.BATCH_RATIO, parameters.PROMPT_RATIO))
    kind, first = group_ids(decode, level.round().astype(np.int16))
    return kind, decode[first]


def _load(
    start: Floats, end: Floats, kind: Ints, is_decode: Flags, windows: tuple[Floats, Floats]
) -> tuple[Load, Ints]:
    """Join neighbouring cells of one kind into the intervals of a load, named by phase, and return each cell's."""
    opens = np.append(True, (np.diff(kind) != 0) | (start[1:] > end[:-1]))
    class_id, first = group_ids(kind[opens])
    name, device = is_decode[kind[opens][first]].astype(np.int64), np.zeros(len(class_id), np.int8)
    load = Load(
        start[opens],
        end[np.roll(opens, -1)],
        device=device,
        devices=1,
        class_id=class_id,
        name=name,
        region=np.zeros_like(name),
        windows=windows,
        are_calls=False,
        is_checked=False,
    )
    return load, np.cumsum(opens) - 1


def _fit_near(channel: Channel, load: Load) -> SensorEnergy:
    """Fit only the readings around this part of the load. Any hours without requests at its end stay folded."""
    margin_s = parameters.MARGIN_S + 3 * channel.signal.period_s
    since, until = load.windows[0][0], load.windows[1][-1]
    unfolded = channel.unfold(np.array([since, until]) - margin_s, np.array([load.end[-1], until]) + margin_s)
    return sensor_energy(unfolded.within(since - margin_s, until + margin_s), load)
