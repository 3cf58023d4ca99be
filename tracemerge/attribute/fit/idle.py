"""Estimate the idle power from the readings in the trace's gaps, and find the readings that the model cannot fit."""

from dataclasses import dataclass

import numpy as np

from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.response import Response, SensorFilter, Signal


@dataclass(frozen=True)
class IdleEstimate:
    """The power with nothing running, and which readings can be fitted."""

    watts: float
    sd_w: float
    untraced: Flags  # readings that may show load from outside the trace
    usable: Flags  # readings to fit
    frozen: Flags  # readings that kept one value while the load changed
    ignored: Flags  # the frozen ones, if enough others are left to do without them
    foreign: Flags  # readings in the trace's gaps that show load
    quiet: Flags  # and those that show none


def estimate_idle(signal: Signal, response: Response, load: Load) -> IdleEstimate:
    """Find the readings that no work reaches. Their lower envelope is idle, and those well above it are foreign."""
    sensor = SensorFilter(signal, response)
    slack = min(response.delay_sd_s * 2, parameters.AWAKE_S)
    since, until = sensor.opens - 5 * response.lag_s - 1e-6, sensor.closes

    def overlap_s(spans: tuple[Floats, Floats], start: Floats, end: Floats) -> Floats:
        return np.asarray(np.diff(covered_until(*spans, np.array([start, end])), axis=0)[0])

    working = overlap_s(load.busy, since - slack, until + slack) / (until - since + 2 * slack)
    in_gap = working <= 1e-3
    awake = overlap_s(load.busy, since - parameters.AWAKE_S - signal.period_s, until + slack) > 0
    traced = overlap_s(load.windows, since, until) >= 0.999 * (until - since)
    frozen = _frozen(signal, load, working, in_gap & traced)
    ignored = frozen & (np.count_nonzero(frozen & traced) < 0.8 * np.count_nonzero(traced))
    in_gap &= ~ignored
    idle_w, sd_w = _lower_envelope(signal.watts, in_gap, awake, traced)

    margin_w = parameters.FOREIGN * idle_w + 3 * sd_w
    foreign = in_gap & traced & (signal.watts > idle_w + margin_w) & load.is_work
    # A lone high reading right after work is the work's own tail.
    foreign &= np.roll(foreign, 1) | np.roll(foreign, -1) | ~awake
    reach = response.memory_s + signal.period_s
    untraced = ~traced | (overlap_s(union(since[foreign] - reach, until[foreign] + reach), until - 1e-6, until) > 0)
    asleep = in_gap & (~awake | (signal.watts < idle_w - margin_w))
    usable, quiet = ~untraced & ~asleep & ~ignored, in_gap & (signal.watts <= idle_w + margin_w)
    return IdleEstimate(idle_w, sd_w, untraced, usable, frozen, ignored, foreign=foreign, quiet=quiet)


def _frozen(signal: Signal, load: Load, working: Floats, idle: Flags) -> Flags:
    """Flag one value that lasts through work and idle, or through changing work under a sensor that seldom repeats."""
    changed = np.diff(signal.watts, prepend=np.nan) != 0
    run, firsts = np.cumsum(changed) - 1, np.flatnonzero(changed)
    lengths = np.bincount(run)
    long = (lengths >= max(parameters.FROZEN_READINGS, parameters.FROZEN_S / signal.period_s)) & load.is_work
    frozen = long & (np.bincount(run, working > 0.9) > 0) & (np.bincount(run, idle) > 0)
    others = changed[(working > 0) & ~long[run]]
    if long.any() and len(others) >= parameters.FROZEN_READINGS and others.mean() > parameters.SELDOM_REPEATS:
        since, until = (np.searchsorted(load.start, signal.times[at]) for at in (firsts, firsts + lengths - 1))
        switches = np.append(0, np.cumsum(np.diff(load.class_id, prepend=load.class_id[0]) != 0))
        frozen |= long & (switches[until] - switches[since] > 1)
    return np.asarray(frozen[run])


def _lower_envelope(watts: Floats, in_gap: Flags, awake: Flags, traced: Flags) -> tuple[float, float]:
    """Estimate the power between kernels, and its standard deviation, from the low readings shortly after work."""
    lowest = float(np.quantile(watts[in_gap], 0.05)) if in_gap.any() else float(watts.min())
    # Outside the trace, a gap only means that we do not know. Readings far below the work's are idle all the same.
    plainly_idle = watts <= np.quantile(watts, 0.99) / 2
    for known, least_sd in zip((traced, plainly_idle), parameters.IDLE_SD, strict=True):
        if len(after_work := watts[in_gap & awake & known]) >= 3:
            low = float(np.quantile(after_work, 0.2, method="lower"))
            level = after_work[np.abs(after_work - low) <= low * parameters.FOREIGN]
            if low <= parameters.DEEPEST_SLEEP * lowest:
                return float(np.median(level)), max(float(np.hypot(np.std(level), least_sd * low)), 1e-3)
    # No gap was long enough to see. The lowest readings may be of a deeper sleep, or of load.
    guess = lowest if (in_gap & (traced | plainly_idle)).any() else parameters.UNSEEN_IDLE * lowest
    return guess, max(parameters.UNSEEN_IDLE_SD * guess, 1.0)
