"""Find the readings that may not be those of what ran, and how far that puts each class's energy in doubt.

The fit's own errors assume that the trace is whole, that the GPU is the program's alone and that the sensor is sound.
Whatever speaks against that ends here, as one more error that all classes share.
"""

from typing import NamedTuple

import numpy as np

from tracemerge.attribute.assign.channels import BROKEN, THROTTLED, Channel
from tracemerge.attribute.assign.split import EnergySplit
from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.check import (
    Misfit,
    find_added_load,
    find_idle_gpu,
    find_misfit,
    find_untraced_work,
    in_long_calls,
    near_foreign_load,
)
from tracemerge.attribute.fit.classes import Load
from tracemerge.attribute.fit.covariance import unknown_j
from tracemerge.model.columns.blocks import sum_blocks
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.hardware import COUNTER_SLACK
from tracemerge.response.signal import FEW_READINGS


class Doubt(NamedTuple):
    """What speaks against one sensor's fit."""

    misfit: Misfit | None
    readings: Flags  # those that may show something other than what ran
    most_idle_w: float  # power between work above this is untraced


def find_doubt(channel: Channel, model: PowerModel, load: Load) -> Doubt:
    """Check a fit against all else that is known of its sensor."""
    everywhere = np.ones(len(model.gain), bool)
    if not load.is_checked:
        return Doubt(None, ~everywhere, np.inf)
    # Spans say too little to be checked against the readings.
    misfit = _misfit(channel, model, load) if load.is_work and channel.sensor.kind == "gpu" else None
    if channel.neighbours:
        lowest_w = float(np.quantile(channel.signal.watts, parameters.LOWEST_QUANTILE))
        return Doubt(misfit, everywhere, lowest_w if load.is_work else np.inf)
    readings = near_foreign_load(model) | (misfit.readings if misfit else False)
    if channel.sensor.doubt.mistimed:  # a long call's power may do anything, which aligning takes for a mismatch
        readings |= ~in_long_calls(model, load)
    readings |= channel.is_stuck
    return Doubt(misfit, readings, model.idle.watts + model.idle.sd_w if _may_lack_work(misfit) else np.inf)


def _may_lack_work(misfit: Misfit | None) -> bool:
    return misfit is not None and misfit.cause in ("work", "load", "unknown")


def _misfit(channel: Channel, model: PowerModel, load: Load) -> Misfit | None:
    """Check the fit of a GPU's own sensor, whose other signals say what to expect of it."""
    limits_w, busy_s = channel.series("power_limit")[1], sum_blocks(lambda start, end: np.sum(end - start), *load.busy)
    throttled = bool(channel.throttled_s(THROTTLED, load.busy) > parameters.THROTTLED_SHARE * busy_s)
    if idle := find_idle_gpu(model, load, channel.series("utilization"), float(limits_w.min()) if len(limits_w) else 0):
        return idle
    misfit = find_misfit(model, load, throttled)
    if misfit and misfit.cause == "clock":
        return misfit
    untraced = find_untraced_work(model, load, channel.busy_share())
    found = untraced.joined(misfit) if untraced and misfit else untraced or misfit
    added = find_added_load(model, load, throttled)
    return found.joined(added) if found and added else found or added


def lacking_j(doubt: Doubt, model: PowerModel, split: EnergySplit) -> Floats:
    """Estimate, for each cell, the most energy of work that the trace lacks. It is 0 where nothing suggests any."""
    shown_j = np.where(split.foreign_j > 0, split.foreign_j + split.idle_j, 0)  # work's energy includes the idle power
    if not (doubt.misfit and _may_lack_work(doubt.misfit)):
        return np.where(doubt.readings & model.idle.untraced, shown_j, 0)
    share = np.nan_to_num(doubt.misfit.untraced_share)
    traced_s = np.diff(covered_until(*split.windows, split.edges)) * doubt.readings
    # What long gaps show is known. The rest of the untraced time may have been at any power.
    unseen_s = max(share * traced_s.sum() - traced_s[model.idle.untraced].sum(), 0)
    peak_w = np.quantile(model.signal.watts, 0.99)
    return np.asarray(shown_j + peak_w * unseen_s * traced_s / max(traced_s.sum(), 1e-9))


def doubted_j(
    doubt: Doubt, channel: Channel, model: PowerModel, load: Load, energy_j: Floats, split: EnergySplit
) -> Floats:
    """Compute each class's standard deviation from all this. `energy_j` is by interval."""
    if not load.is_checked:
        return np.zeros(len(load.name))
    class_j = np.bincount(load.class_id, energy_j, len(load.name))
    # Under readings in doubt, it may have drawn whatever the sensor has read, and beside a neighbour next to nothing.
    range_sd_w, prior_sd_w = np.ptp(model.signal.watts) / Z95, parameters.NAME_SD_W * model.prior.scale
    doubt_j = unknown_j(model, load, doubt.readings) * max(range_sd_w / prior_sd_w, 1)
    if channel.neighbours:
        doubt_j = np.maximum(doubt_j, class_j / Z95)
    if load.is_work:  # it may lack calls of its own
        lost_share = channel.lost_share or lacking_j(doubt, model, split).sum() / max(class_j.sum(), 1e-9)
        doubt_j = np.maximum(doubt_j, lost_share * class_j)
    ratio = channel.counter_ratio(split.edges, split.work_j + split.idle_j + split.untraced_j)
    return np.asarray(doubt_j + _other_share(channel, ratio) * class_j / Z95 + _unmeasured_j(channel, load))


def _other_share(channel: Channel, counter_ratio: float) -> float:
    """Return the share by which the bounds reach the figures of the energy counter, or of readings that fit as well."""
    share = channel.sensor.doubt.untraced_rival
    is_notable = abs(counter_ratio - 1) > COUNTER_SLACK and channel.signal.name != "energy"
    if is_notable and 1 / BROKEN < counter_ratio < BROKEN:
        share += abs(counter_ratio - 1)
    return share + FLOOR if share else 0


def _unmeasured_j(channel: Channel, load: Load) -> Floats:
    """Take spans and long calls to have drawn anything while there were no readings. Short calls draw as elsewhere."""
    if not len(channel.unmeasured[0]):
        return np.zeros(len(load.name))

    def by_class(class_id: Ints, start: Floats, end: Floats) -> Floats:
        seconds = covered_until(*channel.unmeasured, end) - covered_until(*channel.unmeasured, start)
        is_long = end - start > (parameters.SHAPED_CALL_S[1] if load.is_work else 0)
        return np.bincount(class_id, np.where(is_long, seconds, 0), len(load.name))

    return np.asarray(_unseen_sd_w(channel) * sum_blocks(by_class, load.class_id, load.start, load.end))


def _unseen_sd_w(channel: Channel) -> float:
    """Give the error of a power that no reading shows. The bounds then span all that the device can draw."""
    limits_w = channel.series("power_limit")[1]
    usual_w = parameters.TYPICAL_PEAK_W[1] if channel.sensor.kind == "gpu" else 0
    return float(max(channel.signal.watts.max(), limits_w.max() if len(limits_w) else usual_w)) / Z95


def doubted_total_j(channel: Channel, total_j: float, counter_ratio: float) -> float:
    """Compute the standard deviation of all that a sensor measured, where nothing is traced."""
    if channel.neighbours or channel.is_stuck:
        return total_j / Z95
    unmeasured_s = float(np.sum(np.diff(channel.unmeasured, axis=0)))
    if len(channel.signal.times) < FEW_READINGS and channel.signal.opens is None:  # each says little of its period
        unmeasured_s += channel.signal.period_s * np.sqrt(len(channel.signal.times) / 3)
    return _unseen_sd_w(channel) * unmeasured_s + _other_share(channel, counter_ratio) * total_j / Z95
