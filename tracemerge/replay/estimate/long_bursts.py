"""Read off a sensor how power rose within each long burst, and what it left behind."""

from math import hypot

import numpy as np

from tracemerge.attribute.assign.channels import THROTTLED, Channel
from tracemerge.model.columns.tables import Floats
from tracemerge.replay.estimate import parameters
from tracemerge.response import Response, SensorFilter, Signal

# The time around a long burst is cut into stretches, each with a power of its own, so no shape of the after-effect is
# assumed. These are the ones that are kept: its start, its settled part, its tail, and the idle power well after it.
_FIRST, _LAST, _TAIL, _IDLE = 1, 6, 8, 10
_FAR_S = 9  # the outermost stretches reach past all readings


def read(channel: Channel, signal: Signal, response: Response, times: Floats) -> dict[str, Floats]:
    """Compute the measured columns of LONG_BURSTS. `times` has rows for `start`, `end` and `quiet_end`."""
    found = np.array([[*_fit_levels(signal, response, *one), _was_throttled(channel, *one[:2])] for one in times.T])
    return dict(zip(("first_w", "last_w", "rise_sd_w", "tail_w", "idle_w", "throttled"), found.T, strict=True))


def _fit_levels(signal: Signal, response: Response, start: float, end: float, quiet_end: float) -> list[float]:
    """Fit the power at the burst's start and end, the error of their difference, the tail above idle, and idle."""
    first_s, jitter_s = parameters.FIRST_S, hypot(response.delay_sd_s, parameters.JITTER_S)
    rising = start + np.array([-_FAR_S, 0, first_s, 2 * first_s, 4 * first_s, 6 * first_s, parameters.SETTLED_S])
    edges = np.concatenate([rising, end + np.array([0, *parameters.TAIL_S]), quiet_end - np.array([0.2, -_FAR_S])])
    signal = signal.part(slice(*np.searchsorted(signal.times, [start - 0.2, quiet_end - 2 * jitter_s]).tolist()))
    stretch = np.arange(len(edges) - 1)
    if len(signal.times) < 3 * len(stretch) or (response.memory_s + signal.period_s) / 2 > parameters.FIRST_S:
        return [np.nan] * 5
    design, *shifted = (
        SensorFilter(signal, response.with_delay(shift)).dense(edges[:-1], edges[1:], stretch, len(stretch))
        for shift in (0, -jitter_s, jitter_s)
    )
    moved_w = np.abs((np.array(shifted) - design) @ np.linalg.lstsq(design, signal.watts)[0]).max(axis=0)
    weights = 1 / np.hypot(parameters.READING_SD * signal.watts.clip(1), moved_w)
    inverse = np.linalg.pinv(design * weights[:, None])
    watts = inverse @ (signal.watts * weights)
    # The start has so few readings that they may all lie on one side of a ripple, such as the settled ones show.
    ripple_w = np.std((signal.watts - design @ watts)[design[:, _LAST] > 0.9])
    rise_sd_w = hypot(np.linalg.norm(inverse[_LAST] - inverse[_FIRST]), ripple_w)
    return [watts[_FIRST], watts[_LAST], rise_sd_w, watts[_TAIL] - watts[_IDLE], max(watts[_IDLE], 1e-3)]


def _was_throttled(channel: Channel, start: float, end: float) -> bool:
    """Tell whether the GPU reported lowered clocks, or a change of its clock, during a burst."""
    (times, reasons), (clock_times, hertz) = channel.series("throttle_reasons"), channel.series("core_clock")
    # A flag that is up at the start may be the program's, since NVML's flags outlast the work.
    flagged = reasons[(times > start + parameters.SETTLED_S) & (times < end + parameters.TAIL_S[1])]
    hertz = hertz[(clock_times > start - parameters.TAIL_S[1]) & (clock_times < end)]
    changed = len(hertz) and np.ptp(hertz) > parameters.STEADY_CLOCK * hertz.max()
    return bool(changed or np.any(flagged.astype(np.int64) & THROTTLED))
