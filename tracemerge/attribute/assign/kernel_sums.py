"""Fit work of which only the sums over bins of time are known, as with Omnistat's kernels.

Its rows repeat from bin to bin in an order that means nothing. Any window of exactly one bin sees just their mix, so
each reading is taken for the mean over such a window.
"""

from dataclasses import replace

import numpy as np

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import SensorEnergy, SensorFit
from tracemerge.attribute.fit import PowerModel
from tracemerge.model.columns.tables import NONE, Floats, take, totals_by
from tracemerge.model.power import PowerSteps
from tracemerge.model.timeline import Timeline
from tracemerge.response import Response

_JITTER = 0.2  # the squared error of the mix, over its squared changes; judgement, on simulated runs


def with_window_of_a_bin(timeline: Timeline, channel: Channel) -> Channel:
    """Make a primary sensor's readings the mean power since the one before, with a window of one bin around that."""
    bin_s = max((timeline.devices[number].summed_ns or 0 for number in channel.devices), default=0) / 1e9
    if not bin_s or not channel.primary:
        return channel
    signal, own = channel.signal, channel.candidates[0]
    age_s = own.delay_s + own.lag_s + (own.window_s + signal.period_s) / 2
    if signal.opens is None:
        edges, watts = PowerSteps.from_power(signal.times, signal.watts)
    else:
        edges, watts = np.append(signal.opens[0], signal.times), signal.watts
    signal = replace(signal, times=edges, watts=np.append(watts[0], watts), opens=None)
    window = Response(age_s - bin_s / 2, window_s=bin_s, delay_sd_s=bin_s / np.sqrt(12), shape_sd=0)
    return replace(channel, signal=signal, candidates=(window,))


def with_doubt_of_sums(timeline: Timeline, fit: SensorFit, energy: SensorEnergy) -> SensorEnergy:
    """Widen the errors by what is not known of when the work ran."""
    errors = replace(
        energy.errors,
        shared=energy.errors.shared + _from_jitter(fit.model),
        doubt_j=np.hypot(energy.errors.doubt_j, _from_region_ends(timeline, energy)),
    )
    return replace(energy, errors=errors)


def _from_jitter(model: PowerModel) -> Floats:
    """Give the covariance of the unknowns that comes from errors in the mix of kernels.

    Wherever the mix changes, it is off by a part of a bin. Powers that only so small a change tells apart may be
    anything that the prior allows, however well they seem to fit.
    """
    posterior, count = model.posterior, model.design.columns.count
    mix = posterior.design[:, :count]
    jitter = _JITTER * (1 + (mix[1:] - mix[:-1]).power(2).sum())
    open_share = jitter * np.linalg.inv((mix.T @ mix).toarray() + jitter * np.eye(count))
    covariance = np.zeros_like(posterior.covariance)
    covariance[:count, :count] = open_share @ model.prior.gaussian().covariance[:count, :count] @ open_share
    return covariance


def _from_region_ends(timeline: Timeline, energy: SensorEnergy) -> Floats:
    """Give each class's error from the ends of its region, where up to a bin of work may lie on the wrong side."""
    paths, time_s = len(timeline.paths), energy.errors.class_time
    path = np.full(len(time_s), NONE)
    path[energy.class_id] = timeline.work.path.to_numpy()[energy.items]
    ends = 2 * totals_by(timeline.ranges.path.to_numpy(), paths)
    doubt_j = np.sqrt(ends / 6) * energy.response.window_s * np.quantile(energy.channel.signal.watts, 0.9)
    return np.asarray(take(doubt_j / np.maximum(totals_by(path, paths, time_s), 1e-30), path, 0) * time_s)
