"""Energy by item, from one sensor and from all of a host's, and its totals and errors over any grouping.

An *item* is a piece of device work. With no device trace, it is a segment of a span: a stretch of host time in which
one range was the innermost. A *bundle* is the items that no table tells apart, such as a kernel's calls in one region.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.doubt import doubted_j, find_doubt, lacking_j
from tracemerge.attribute.assign.split import EnergySplit, split_energy
from tracemerge.attribute.bounds import ERRORS, REPLAYED, RUN_SD
from tracemerge.attribute.fit import PowerModel, fit_power
from tracemerge.attribute.fit.check import Misfit
from tracemerge.attribute.fit.classes import Load
from tracemerge.attribute.fit.covariance import ErrorModel, covariances, error_model, indicator
from tracemerge.attribute.fit.evidence import Evidence, with_evidence
from tracemerge.attribute.fit.induced import InducedModel, fit_induced
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, group_ids, take, totals_by
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.response import Response, SensorFilter
from tracemerge.response.signal import FEW_READINGS

HOST_KINDS = ("cpu", "memory", "node")  # sensors whose energy always goes to spans
_MARGIN_S = 30
_CLOCK_CALLS = 10_007  # the clock is looked up at no more calls than this


@dataclass(frozen=True)
class SensorEnergy:
    """One sensor's energy. Its arrays are by *entry*: the part of one item that lies in one class of the fit."""

    channel: Channel
    items: Ints  # the item that the entry belongs to
    class_id: Ints
    energy_j: Floats
    measured_s: Floats  # the time that the recording covers
    split: EnergySplit
    errors: ErrorModel
    response: Response
    diagnostics: dict[str, float]  # for the sensor's row
    working: tuple[Floats, Floats]  # when work ran, or with no device trace may have. Throttling counts only then
    share: Floats | float = 1  # the entry's part of the sensor, where processes share it
    run_errors: ErrorModel | None = None  # where evidence was used: the errors without it
    replayed: Flags | None = None  # by class: whether a replay measured it
    warnings: tuple[Caveat, ...] = ()
    induced: InducedModel | None = None
    misfit: Misfit | None = None
    lacking: tuple[Floats, Floats] | None = None  # the edges of cells, and their joules of work that the trace may lack

    def fractions(self, group: Ints, groups: int, members: sparse.csr_array | None = None) -> sparse.csr_array:
        """Find the fraction of each class's time that each group of items holds, or each row of `members`."""
        time_s = self.errors.class_time
        held_s = (
            indicator(group[self.items], groups, self.measured_s * self.share) @ indicator(self.class_id, len(time_s)).T
        )
        held_s = held_s if members is None else members @ held_s
        return sparse.csr_array(held_s @ sparse.diags_array(1 / np.maximum(time_s, 1e-30)))

    def half_widths(self) -> Floats:
        """Compute each entry's 95% half-width from its class's."""
        variance, shared = self.errors.for_rows(sparse.eye_array(len(self.errors.class_time), format="csr")).T
        total = totals_by(self.class_id, len(variance), self.energy_j)
        relative = Z95 * np.sqrt(variance + shared**2) / np.maximum(total, 1e-30)
        repeated = totals_by(self.class_id, len(variance)) > 1

        def half(own: Ints, energy_j: Floats, measured_s: Floats) -> Floats:
            return self.call_half_width(energy_j, np.where(repeated[own], measured_s, 0), relative[own])

        return map_blocks(half, self.class_id, self.energy_j, self.measured_s)

    def call_half_width(self, energy_j: Floats, time_s: Floats, relative: Floats) -> Floats:
        """Widen a group's relative half-width for one of its calls, by the noise of the few readings in that."""
        noise = Z95**2 * self.errors.noise_j2_per_s * time_s**2 / np.maximum(time_s, self.channel.signal.period_s)
        return np.asarray(np.sqrt((energy_j * relative) ** 2 + noise))


@dataclass(frozen=True)
class SensorFit:
    """One sensor's readings around the traced time, fitted to its load with no outside evidence."""

    channel: Channel
    load: Load
    model: PowerModel
    first_reading: int  # the model's, among the channel's

    def clock_hz(self, classes: Flags) -> float:
        """Average the GPU's core clock over the calls of these classes. NaN if it was not recorded."""
        times, hertz = self.channel.series("core_clock")
        rows = np.flatnonzero(classes[self.load.class_id[:: (step := len(self.load.start) // _CLOCK_CALLS + 1)]]) * step
        if not len(times) or not len(rows):
            return np.nan
        start, end = self.load.start[rows], self.load.end[rows]
        return max(float(np.average(np.interp(start, times, hertz), weights=end - start + 1e-12)), 1)


def fit_sensor(channel: Channel, load: Load) -> SensorFit:
    """Fit the readings that lie within a margin of the traced time."""
    signal = channel.signal
    margin = _MARGIN_S + FEW_READINGS * signal.period_s
    first, stop = np.searchsorted(signal.times, [load.windows[0][0] - margin, load.windows[1][-1] + margin])
    rows = slice(max(first - 1, 0), stop + 1)
    return SensorFit(channel, load, fit_power(signal.part(rows), channel.candidates, load), rows.start)


def sensor_energy(channel: Channel, load: Load, items: Ints | None = None) -> SensorEnergy:
    """Fit a load with no outside evidence, and compute the joules of each interval and their errors."""
    return energy_from(fit_sensor(channel, load), items)


def energy_from(
    fit: SensorFit, items: Ints | None = None, replayed: Evidence | None = None, expected: Evidence | None = None
) -> SensorEnergy:
    """Compute the joules of each interval and their errors. `items` gives each one's item, by default its own row.

    The joules use the evidence, from a replay and from the learned prior. The check of the fit never does.
    """
    channel, load, signal, alone = fit.channel, fit.load, fit.channel.signal, fit.model  # `alone` is without evidence
    model, prior_share = with_evidence(alone, load, replayed, expected)
    doubt = find_doubt(channel, alone, load)
    energy_j, outlier_j, split = split_energy(model, load, doubt.most_idle_w)
    doubt_j, lacking = doubted_j(doubt, channel, model, load, energy_j, split), lacking_j(doubt, model, split)
    if len(model.gain) < len(signal.times):
        split = split.extend_to(SensorFilter(signal, model.response).cell_edges(), signal.watts, fit.first_reading)
    since, until = model.edges[[0, -1]]
    measured_s = map_blocks(lambda start, end: end.clip(since, until) - start.clip(since, until), load.start, load.end)
    errors = error_model(model, load, energy_j, measured_s, outlier_j, doubt_j)
    induced = fit_induced(alone, load, errors) if load.is_work and load.are_calls else None
    run_errors = None
    if model is not alone:
        independent, systematic = covariances(alone)
        moved = model.posterior.unknowns - alone.posterior.unknowns  # what the evidence corrects was an error too
        run_errors = replace(errors, independent=independent, shared=systematic + np.outer(moved, moved))
        induced = induced and induced.with_evidence(model.posterior, replayed)
    frozen_s = float(np.diff(model.edges) @ model.idle.frozen)
    return SensorEnergy(
        channel=channel,
        items=np.arange(len(energy_j), dtype=np.int32) if items is None else items,
        class_id=load.class_id,
        energy_j=energy_j,
        measured_s=measured_s,
        split=split,
        errors=errors,
        response=model.response,
        diagnostics={
            "idle_w": model.posterior.idle_w,
            "noise_w": model.posterior.noise_w,
            "frozen_s": frozen_s,
            "prior_share": prior_share,
        },
        working=load.busy if load.is_work else load.windows,
        run_errors=run_errors,
        replayed=replayed.group != NONE if replayed else None,
        induced=induced,
        misfit=doubt.misfit,
        lacking=(model.edges, lacking) if lacking.any() else None,
    )


@dataclass(frozen=True)
class ItemEnergy:
    """The energy that several sensors give the same items."""

    time_s: Floats  # by item
    sensors: Sequence[SensorEnergy]

    def energy_j(self) -> Floats:
        """Sum each item's energy. It is NaN where no reading covers the item."""
        energy = self.join_sensors(np.add, [part.energy_j for part in self.sensors])
        unmeasured = (self.measured_s == 0) & ((self.time_s > 0) | (not self.sensors))
        return np.where(unmeasured, np.nan, energy) if unmeasured.any() else energy

    @cached_property
    def measured_s(self) -> Floats:
        """By item: the time that the recording covers."""
        return self.join_sensors(np.maximum, [part.measured_s for part in self.sensors])

    def join_sensors(self, join: np.ufunc, by_sensor: Sequence[Floats]) -> Floats:
        """Sum each sensor's values by item, and join the sensors. Where nothing is to sum, nothing is copied."""
        items = len(self.time_s)

        def by_item(part: SensorEnergy, values: Floats) -> Floats:
            each_once = len(values) == items and np.all(part.items[1:] > part.items[:-1])
            return values if each_once else totals_by(part.items, items, values)

        return reduce(join, map(by_item, self.sensors, by_sensor)) if self.sensors else np.zeros(items)

    def sum_bundles(self, bundle: Ints, bundles: int) -> "ItemEnergy":
        """Sum each bundle into one item, so that tables need not go through millions of calls."""
        parts = []
        for part in self.sensors:
            own = take(bundle, part.items)
            entry, first = group_ids(own, part.class_id)
            energy, measured = (totals_by(entry, len(first), values) for values in (part.energy_j, part.measured_s))
            share = part.share
            if isinstance(share, np.ndarray):
                share = totals_by(entry, len(first), part.measured_s * share) / np.maximum(measured, 1e-30)
            entries = replace(part, items=own[first], class_id=part.class_id[first], energy_j=energy)
            parts.append(replace(entries, measured_s=measured, share=share))
        return ItemEnergy(totals_by(bundle, bundles, self.time_s), parts)

    def totals(self, group: Ints, groups: int, members: sparse.csr_array | None = None) -> pd.DataFrame:
        """Sum `time_s`, `unmeasured_s`, `energy_j` and ERRORS by group, or by row of `members`, which sums groups.

        `group` has an entry for each item; NONE is in no group.
        """
        sums = sparse.eye_array(groups, format="csr") if members is None else members

        def total(ids: Ints, values: Floats) -> Floats:
            return np.asarray(sums @ totals_by(ids, groups, values))

        time, measured = total(group, self.time_s), total(group, self.measured_s)
        energy, errors = np.zeros(len(time)), np.zeros((len(time), len(ERRORS)))
        run_errors, replayed_s = errors.copy(), np.zeros(len(time))
        for part in self.sensors:
            energy += total(group[part.items], part.energy_j)
            fractions = part.fractions(group, groups, members)
            found = part.errors.for_rows(fractions)
            errors += found
            run_errors += part.run_errors.for_rows(fractions) if part.run_errors else found
            if part.replayed is not None:
                replayed_s += fractions @ np.where(part.replayed, part.errors.class_time, 0)
        energy[((measured == 0) & (time > 0)) | (not self.sensors)] = np.nan
        unmeasured = np.where(time - measured > 1e-6 * time, time - measured, 0)
        columns = {"time_s": time, "unmeasured_s": unmeasured, "energy_j": energy}
        columns |= {RUN_SD: np.sqrt(run_errors[:, 0] + run_errors[:, 1] ** 2), REPLAYED: replayed_s}
        return pd.DataFrame(columns | dict(zip(ERRORS, errors.T, strict=True)))


@dataclass(frozen=True)
class HostEnergy:
    """The energy of all of one host's sensors, from which its tables are summed."""

    basis: str  # the items are rows of the timeline's work (launches), or segments of its ranges (spans, none)
    channels: list[Channel]
    by_item: ItemEnergy  # from the primary sensors
    by_bundle: ItemEnergy  # the same
    # Items that no table tells apart: the first one's row, with their number as `calls`. Bundles of work also have
    # their `operator_name` and `family`.
    bundles: pd.DataFrame
    bundle: Ints  # by item: its row of `bundles`
    sharing: Flags  # by row of work: it ran beside other work
    by_kind: dict[str, ItemEnergy]  # from HOST_KINDS of sensor, by segment
    segment_path: Ints
    range: Ints  # by item: the innermost range that gets its energy
    path: Ints
    pid: Ints
    start_ns: Ints
    activity: pd.DataFrame  # from `kernel_activity`

    def of_channel(self, channel: Channel) -> SensorEnergy | None:
        """Find the fit of one sensor, if anything ran under it."""
        parts = (part for energy in (self.by_item, *self.by_kind.values()) for part in energy.sensors)
        return next((part for part in parts if part.channel is channel), None)

    def cells(self, channel: Channel) -> tuple[Floats, Floats]:
        """Give the edges of the time that each of a sensor's readings stands for, and the joules in each."""
        if part := self.of_channel(channel):
            return part.split.edges, part.split.work_j + part.split.idle_j + part.split.untraced_j
        edges = SensorFilter(channel.signal, channel.candidates[0]).cell_edges()
        return edges, channel.signal.watts * np.diff(edges)
