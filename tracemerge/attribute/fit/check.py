"""Check that the trace explains the readings, over the run and along it, and name the likeliest cause if not.

The fitted readings are cut into stretches. A stretch fails if the fit leaves most of its variation, or if it would fit
far better a little earlier or later. A fit that fails somewhere is bent elsewhere too, so milder misfits then count.
Work that the trace lacks may fit all the same, as idle power or as that of the kernels beside it. The GPU's
utilisation shows it, and failing that an idle power which is higher between kernels than in long gaps.
A load beside the work may pass for drift, and shows in a drift that no GPU has by itself.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.response import SensorFilter

# The search for a shift in time, which only decides whether a wrong clock is named as the cause of a misfit.
_SEARCHED_S, _STEP_S, _SEARCHED_STRETCHES = 2.0, 0.01, 20
_ALIKE = 0.7  # the correlation with the fit that the shifted readings must reach
# Utilisation is the busy share of a window that ends a moment before it is read. On 43 captures of H100s and H200s,
# one of 0.2 s that ends 0.1 s before, with 3 µs added to each kernel, matched the trace to 2% but in the shortest.
_BUSY_WINDOWS_S, _BUSY_LATE_S, _LAUNCH_S = (0.2, 0.5, 1.0), 0.1, 3e-6
_BUSY_READINGS = (4, 16)  # the fewest for a whole run, and those of one stretch
_BUSY_SLACK = 0.03  # how much busier than its trace a GPU may look, beyond three standard errors
# A load beside the work lifts the idle power by this share, and the fit's gain by this factor, within so many readings.
# On those captures the most was -0.02 and 1.09. An added 60 W gave at least 0.18 and 1.17 where the work varies.
_LIFT, _LIFTED_GAIN, _LIFT_READINGS = 0.15, 1.12, 100
# The most by which the gain varies over a run with no such load. On those captures it was 1.15, and 1.05 in most.
_MOST_GAIN = 1.2
_NOTABLE = 0.02  # the share of the energy from which a load outside the trace matters


@dataclass(frozen=True)
class Misfit:
    """Where, and probably why, the readings are not those of the traced work."""

    cause: Literal["idle", "clock", "work", "load", "unknown"]
    readings: Flags  # those in doubt
    during: tuple[float, float, float] = (0, 0, 0)  # their first and last time since the first work, and their length
    residual_w: float = np.nan  # their root mean square
    late_s: float = np.nan  # for a clock: how late the readings are where they fit worst
    untraced_share: float = np.nan  # for work that the trace lacks: its share of the time in doubt, if that is known

    def joined(self, other: "Misfit") -> "Misfit":
        """Put another's readings in doubt too."""
        return replace(self, readings=self.readings | other.readings)


def find_misfit(model: PowerModel, load: Load, throttled: bool) -> Misfit | None:
    """Test a fit of device work. A `throttled` GPU's controller moves the power by itself, so more is tolerated."""
    rows = np.flatnonzero(model.idle.usable)
    count = len(rows) // max(parameters.CHECK_READINGS, int(parameters.CHECK_S / model.signal.period_s))
    if not count:
        return None
    stretch = np.arange(len(rows)) * count // len(rows)
    squares, size, unexplained, late_s, by_timing = _measure_residuals(model, load, stretch)

    mild_size, large_size = parameters.MISFIT_SIZE
    mild_share, lasting_share, gross_share = parameters.MISFIT_SHARE
    mistimed = (size > mild_size) & (by_timing > parameters.MISTIMED_SHARE)
    mistimed &= np.abs(late_s) > parameters.MISTIMED_S + 2 * model.response.delay_sd_s
    # The fit fails if one stretch is hardly explained at all, or if two in a row are suspect.
    hopeless = (size > large_size) & (unexplained > gross_share)
    suspect = ((size > large_size) & (unexplained > lasting_share)) | mistimed
    if not hopeless.any() and (throttled or not (suspect[1:] & suspect[:-1]).any()):
        return None

    failed = mistimed | ((size > mild_size) & (unexplained > mild_share))
    if failed.mean() > 0.5:
        doubted = np.ones(len(model.gain), bool)
    else:  # a reading that was not fitted goes with the next that was
        doubted = failed[stretch[np.minimum(np.searchsorted(rows, np.arange(len(model.gain))), len(rows) - 1)]]
    worst = np.argsort(-np.where(failed, squares, 0))[: min((failed.sum() + 1) // 2, _SEARCHED_STRETCHES)]
    late = _lateness_s(model, [rows[stretch == number] for number in worst])
    if not late and mistimed.sum() >= failed.sum() / 4:
        late = float(late_s[np.argmax(np.abs(late_s) * mistimed)])
    edges = np.clip(model.edges, load.start[0], load.busy[1][-1]) - load.start[0]
    during = edges[:-1][doubted][0], edges[1:][doubted][-1], np.diff(edges) @ doubted
    return Misfit("clock" if late else "unknown", doubted, during, float(np.sqrt(squares[failed].mean())), late)


class _Residuals(NamedTuple):
    """How badly the model fits each stretch."""

    squares: Floats  # the residuals' mean square, less what the readings' unknown age accounts for
    size: Floats  # the root of that, over the peak power
    unexplained: Floats  # the mean square, over the stretch's variance
    late_s: Floats  # the small shift in time that would fit best
    by_timing: Floats  # the share of the residuals that this shift explains


def _measure_residuals(model: PowerModel, load: Load, stretch: Ints) -> _Residuals:
    """Sum up the residuals of each stretch. `stretch` has an entry for each reading that was fitted."""
    rows, mean = np.flatnonzero(model.idle.usable), partial(_mean_by, stretch)
    watts, residuals = model.signal.watts[rows], np.where(in_long_calls(model, load), 0, model.residual_w)[rows]
    fitted = watts - model.residual_w[rows]
    # One wild reading is no misfit, so each stretch's largest residual is dropped.
    residuals[np.lexsort((np.abs(residuals), stretch))[np.cumsum(np.bincount(stretch)) - 1]] = 0
    squares = np.maximum(mean(residuals**2 - parameters.CHECK_AGE * _from_age(model)[rows] ** 2), 1e-12)
    variation = np.maximum(*(mean(values**2) - mean(values) ** 2 for values in (watts, fitted)))
    # The shift is the residuals' regression on how the predicted readings change with the delay.
    per_second = model.response_changes[0][rows] / max(model.response.delay_sd_s, 1e-9)
    late_s = mean(residuals * per_second) / np.maximum(mean(per_second**2), 1e-12)
    return _Residuals(
        squares=squares,
        size=np.sqrt(squares) / max(float(np.quantile(watts, 0.99)), 1e-3),
        unexplained=squares / np.maximum(variation, 1e-12),
        late_s=late_s,
        by_timing=late_s * mean(residuals * per_second) / np.maximum(mean(residuals**2), 1e-12),
    )


def _mean_by(stretch: Ints, values: Floats) -> Floats:
    return np.asarray(np.bincount(stretch, values) / np.bincount(stretch))


def find_idle_gpu(model: PowerModel, load: Load, utilization: tuple[Floats, Floats], limit_w: float) -> Misfit | None:
    """Test whether the sensor's GPU did nothing. Any powers fit a flat signal, so no residual shows that."""
    watts, usable = model.signal.watts, model.idle.usable
    busy = np.diff(covered_until(*load.busy, model.edges)) / np.maximum(np.diff(model.edges), 1e-12)
    working = usable & (busy > 0.5)
    if working.sum() < parameters.CHECK_READINGS or model.idle.frozen.any():
        return None
    low, high = np.quantile(watts, [0.01, 0.99])
    times, active = utilization
    active = active[np.interp(times, model.edges[1:], working, 0, 0) > 0.5]
    unused = len(active) >= 3 and not active.any() and np.diff(model.edges) @ working > parameters.UNUSED_S
    gaps_show = np.count_nonzero(usable & (busy < 0.01)) >= parameters.CHECK_READINGS and not active.any()
    flat = high - low < parameters.FLAT * high and (gaps_show or high < parameters.IDLE_OF_LIMIT * limit_w)
    return Misfit("idle", np.ones(len(watts), bool)) if unused or flat else None


def find_untraced_work(model: PowerModel, load: Load, busy_share: tuple[Floats, Floats]) -> Misfit | None:
    """Test whether the GPU was busy in the trace's gaps: by the times and values of its `busy_share`, or by power."""
    times, excess = _busier_than_traced(load, *busy_share)
    if len(times) < _BUSY_READINGS[0]:
        idle_s = np.sum(np.diff(load.windows, axis=0)) - np.sum(np.diff(load.busy, axis=0))
        above_w = model.posterior.idle_w - model.idle.watts
        is_high = above_w > _LIFT * model.idle.watts + 3 * model.idle.sd_w
        total_j = np.diff(covered_until(*load.windows, model.edges)) @ model.signal.watts
        is_found = is_high and load.devices == 1 and above_w * idle_s > _NOTABLE * total_j
        return Misfit("work", np.ones(len(model.gain), bool)) if is_found else None

    stretch = np.arange(len(times)) * max(len(times) // _BUSY_READINGS[1], 1) // len(times)
    by_stretch = pd.Series(excess).groupby(stretch)
    failed = (by_stretch.mean() > 3 * _BUSY_SLACK + 4 * by_stretch.sem()).to_numpy()
    # A neighbour seldom comes or goes just where a stretch ends.
    doubted = (np.convolve(failed, [1, 1, 1])[1:-1] > 0)[stretch]
    # The errors of timing cancel between neighbouring readings, so whole stretches scatter far less.
    means = by_stretch.mean().to_numpy()[np.unique(stretch[~doubted])]
    rest = means if len(means) >= _BUSY_READINGS[0] else excess[~doubted]
    if len(rest) >= _BUSY_READINGS[0] and rest.mean() > _BUSY_SLACK + 3 * rest.std(ddof=1) / np.sqrt(len(rest)):
        doubted[:] = True
    if not doubted.any():
        return None
    readings = np.interp(model.edges[1:], times, doubted) > 0
    return Misfit("work", readings, untraced_share=float(excess[doubted].mean()))


def find_added_load(model: PowerModel, load: Load, throttled: bool) -> Misfit | None:
    """Test whether the same work drew far more for a while. A `throttled` GPU's controller can do that by itself.

    Utilisation does not show a load that runs during the kernels, or on a GPU that was busy already.
    """
    is_busy = np.diff(covered_until(*load.busy, model.edges)) > 0
    gain = model.gain[model.idle.usable & is_busy & ~in_long_calls(model, load)]
    is_large = len(gain) >= parameters.CHECK_READINGS and gain.max() > _MOST_GAIN * gain.min() and not throttled
    return Misfit("load", np.ones(len(model.gain), bool)) if is_large or _is_lifted(model) else None


def _is_lifted(model: PowerModel) -> bool:
    """Say whether what the fit takes for drift is, in some stretch, a steady load that also raises the idle power."""
    rows, idle = np.flatnonzero(model.idle.usable), model.idle
    if len(rows) < 2 * _LIFT_READINGS:
        return False
    stretch = np.arange(len(rows)) * (len(rows) // _LIFT_READINGS) // len(rows)
    sizes, mean = np.bincount(stretch), partial(_mean_by, stretch)

    # In each stretch, a straight line through the readings against the fitted work gives the power with no work.
    work, watts, gain = model.steady_w[rows] - model.posterior.idle_w, model.signal.watts[rows], mean(model.gain[rows])
    variance = np.maximum(mean(work**2) - mean(work) ** 2, 1e-6)
    slope = (mean(work * watts) - mean(work) * mean(watts)) / variance
    idle_w = mean(watts) - slope * mean(work)
    scatter = mean((watts - idle_w[stretch] - slope[stretch] * work) ** 2)
    error_w = np.sqrt(scatter * mean(work**2) / variance / sizes)
    is_lifted = idle_w - 3 * error_w > (1 + _LIFT) * idle.watts + 3 * idle.sd_w
    return bool((is_lifted & (gain > _LIFTED_GAIN * gain.min())).any())


def _busier_than_traced(load: Load, times: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Subtract the trace's busy share from each reading within it, over whichever window matches them best."""
    if not len(times) or load.devices > 1:
        return times[:0], shares[:0]
    busy, found = union(load.busy[0], load.busy[1] + _LAUNCH_S), []
    for window_s in _BUSY_WINDOWS_S:
        edges = times - _BUSY_LATE_S - np.array([[window_s], [0]])
        traced = np.diff(covered_until(*load.windows, edges), axis=0)[0] > 0.999 * window_s
        traced &= (edges[0] > load.start[0]) & (edges[1] < load.busy[1][-1])  # a profiler's own set-up is not traced
        if traced.sum() >= _BUSY_READINGS[0]:
            found.append((times[traced], (shares - np.diff(covered_until(*busy, edges), axis=0)[0] / window_s)[traced]))
    return min(found, key=lambda pair: float(np.std(pair[1])), default=(times[:0], shares[:0]))


def near_foreign_load(model: PowerModel) -> Flags:
    """Flag the readings between load that the trace does not show and the nearest in which the GPU was idle.

    What ran in a gap may have gone on during the work around it.
    """
    idle, joules = model.idle, model.signal.watts * np.diff(model.edges)
    above_j = (joules - idle.watts * np.diff(model.edges))[idle.foreign].sum()
    if above_j <= _NOTABLE * joules[idle.foreign | ~idle.untraced].sum():
        return np.zeros(len(joules), bool)
    shown = np.flatnonzero(idle.foreign | idle.quiet)
    return np.asarray(np.interp(np.arange(len(joules)), shown, idle.foreign[shown]) > 0)


def in_long_calls(model: PowerModel, load: Load) -> Flags:
    """Flag the readings of calls that are too long for shapes. Their power may do anything, and they get it as read."""
    long = np.flatnonzero(
        map_blocks(lambda start, end: end - start > parameters.SHAPED_CALL_S[1], load.start, load.end)
    )
    if not len(long):
        return np.zeros(len(model.gain), bool)
    return np.asarray(np.diff(covered_until(*union(load.start[long], load.end[long]), model.edges)) > 0)


def _from_age(model: PowerModel) -> Floats:
    """Estimate the residuals that a polled sensor has in any case, since its readings' age is unknown.

    They are taken to be the difference between the model, which averages over all ages, and one with a single age.
    """
    response = model.response
    if not (response.grid_s and response.sharp):
        return np.zeros(len(model.gain))
    sharp = replace(response.sharp, delay_s=response.sharp.delay_s + response.grid_s / 4)
    return model.predict(SensorFilter(model.signal, sharp)) - model.steady_w


def _lateness_s(model: PowerModel, stretches: list[Ints]) -> float:
    """Find one shift at which these stretches look like the fit, or 0 if there is none."""
    signal, step_s = model.signal, max(model.signal.period_s / 2, _STEP_S)
    shifts = np.arange(-(reach := int(_SEARCHED_S / step_s)), reach + 1) * step_s
    alike = np.zeros(len(shifts))
    for rows in stretches:
        shifted = np.interp(signal.times[rows, None] - shifts, signal.times, model.steady_w)
        shifted, own = shifted - shifted.mean(axis=0), signal.watts[rows] - signal.watts[rows].mean()
        alike += own @ shifted / (np.linalg.norm(own) * np.linalg.norm(shifted, axis=0) + 1e-9) / len(stretches)
    # A periodic program looks alike at many shifts, of which the least is the likeliest.
    best = np.argmax(alike - 0.2 * np.abs(shifts) / _SEARCHED_S)
    return float(shifts[best]) if alike[best] > _ALIKE else 0.0
