"""Read the energy of bursts, and of the windows in which the program ran alone, off a sensor."""

from dataclasses import replace
from math import hypot
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import long_bursts, parameters
from tracemerge.response import Response, SensorFilter, Signal

_CHOOSING_BURSTS = 40  # so many choose among the sensor's likely responses
_AVERAGED_POINTS = 50


class Timing(NamedTuple):
    """The parts of one burst."""

    lead_s: float  # idle
    burst_s: float
    trail_s: float  # idle


def timing(channel: Channel) -> Timing:
    """Choose the shortest timing that this sensor can read."""
    unit_s = max(channel.resolution_s, 2 * channel.signal.period_s, parameters.SHORTEST_UNIT_S)
    return Timing(parameters.LEAD * unit_s, parameters.BURST * unit_s, parameters.TRAIL * unit_s)


def read_energies(replay: Replay, channel: Channel) -> Replay:
    """Fill in the energy of the bursts and windows that the channel's readings cover."""
    _, limits = channel.series("power_limit")
    rows, times = _covered_bursts(replay.bursts, channel)
    signal, response = _choose_response(channel, times)
    short = _read_bursts(channel, signal, response, times) if len(rows) else {}
    long_rows, long_times = _covered_bursts(replay.long_bursts, channel)
    long = long_bursts.read(channel, signal, response, long_times[1:]) if len(long_rows) else {}
    return replace(
        replay,
        power_limit_w=float(np.median(limits)) if len(limits) else replay.power_limit_w,
        windows=_read_windows(replay.windows, channel),
        bursts=_fill(replay.bursts, rows, **short),
        long_bursts=_fill(replay.long_bursts, long_rows, **long),
    )


def _conditions(channel: Channel, start: Floats, end: Floats) -> dict[str, Floats]:
    """Average the core clock and the temperature over each interval, where they were recorded."""
    points, columns = np.linspace(start, end, _AVERAGED_POINTS), {}
    for column, signal in {"clock_hz": "core_clock", "temperature_c": "temperature"}.items():
        times, values = channel.series(signal)
        if len(times):
            columns[column] = np.interp(points, times, values).mean(axis=0)
    return columns


def _find_covered(channel: Channel, start: Floats, end: Floats) -> Ints:
    """Find the intervals that lie within the readings, and in no gap between them."""
    times, (gap_start, gap_end) = channel.signal.times, channel.signal.gaps()
    whole = np.searchsorted(gap_start, end) == np.searchsorted(gap_end, start)
    return np.flatnonzero(whole & (start > times[0]) & (end + channel.candidates[0].delay_s < times[-1]))


def _read_windows(windows: pd.DataFrame, channel: Channel) -> pd.DataFrame:
    start, end = channel.seconds(windows.start_ns), channel.seconds(windows.end_ns)
    rows = _find_covered(channel, start, end)
    edges = SensorFilter(channel.signal, channel.candidates[0]).cell_edges()
    so_far = np.append(0, np.cumsum(channel.signal.watts * np.diff(edges)))
    energy_j = np.interp(end[rows], edges, so_far) - np.interp(start[rows], edges, so_far)
    return _fill(windows, rows, energy_j=energy_j, **_conditions(channel, start[rows], end[rows]))


def _fill(table: pd.DataFrame, rows: Ints, **columns: Floats) -> pd.DataFrame:
    """Set these rows of the columns, where the new values are not NaN."""
    return table.assign(**{name: pd.Series(new, rows).combine_first(table[name]) for name, new in columns.items()})


def _covered_bursts(bursts: pd.DataFrame, channel: Channel) -> tuple[Ints, Floats]:
    """Find the bursts that the readings cover, and their four times in seconds."""
    times = np.array([channel.seconds(bursts[f"{name}_ns"]) for name in ("quiet_start", "start", "end", "quiet_end")])
    rows = _find_covered(channel, times[0], times[3])
    return rows, times[:, rows]


def _choose_response(channel: Channel, times: Floats) -> tuple[Signal, Response]:
    """Choose the readings' times and the response that explain the first bursts best."""
    if not times.size:
        return channel.signal, channel.candidates[0]
    signals, stamps = [channel.signal], np.unique(channel.series(channel.signal.name)[0])
    # A buffered reading that is stamped late was on some GPUs taken on time, and on others really taken late.
    if channel.signal.opens is None and len(stamps) == len(channel.signal.times):
        signals.append(replace(channel.signal, times=stamps))
    responses = channel.candidates[:1] if channel.candidates[0].origin == "measured" else channel.candidates

    def misfit(choice: tuple[Signal, Response]) -> float:
        misfits = _fit_bursts(*choice, times[:, :_CHOOSING_BURSTS])[3]
        return float(np.log1p(np.nan_to_num(misfits, nan=1e3)).mean())

    return min(((signal, response) for response in responses for signal in signals), key=misfit)


def _read_bursts(channel: Channel, signal: Signal, response: Response, times: Floats) -> dict[str, Floats]:
    """Compute the measured columns of BURSTS."""
    excess_w, sd_w, idle_w, _ = _fit_bursts(signal, response, times)
    length_s = times[2] - times[1]
    energy = {"excess_j": excess_w * length_s, "excess_sd_j": sd_w * length_s, "idle_w": idle_w}
    return energy | _conditions(channel, times[0], times[1])


def _fit_bursts(signal: Signal, response: Response, times: Floats) -> Floats:
    """Fit each burst's readings with three powers: of the burst, of whatever came before the quiet time, and idle.

    Returns the rows of `_fit_burst`, which are NaN where too few readings show the burst.
    """
    quiet_start, start, end, quiet_end = times
    jitter_s = hypot(response.delay_sd_s, parameters.JITTER_S)
    sensor, earlier, later = (
        SensorFilter(signal, replace(response, delay_s=response.delay_s + shift)) for shift in (0, -jitter_s, jitter_s)
    )
    during, *shifted = (one.readings(start, end, np.ones(len(start))) for one in (sensor, earlier, later))
    moved = np.abs(np.array(shifted) - during).max(axis=0)
    # Each burst is fitted to the readings of its own quiet time.
    firsts = np.searchsorted(sensor.opens, quiet_start + parameters.SETTLING_LAGS * response.lag_s)
    stops = np.searchsorted(sensor.closes, quiet_end - 2 * jitter_s)
    spans = [slice(first, stop) for first, stop in np.column_stack([firsts, stops]).tolist()]
    shown = [number for number, rows in enumerate(spans) if len(during[rows]) >= 3 and during[rows].max() > 0.3]
    found = np.full((4, len(start)), np.nan)
    if not shown:
        return found
    idle_w = max(float(np.median([signal.watts[spans[number]].min() for number in shown])), 1e-3)
    for _ in range(2):  # that first guess is too high, as the lowest readings still hold a little of what came before
        for number in shown:
            rows = spans[number]
            fading = np.exp((quiet_start[number] - sensor.closes[rows]) / max(response.lag_s, 1e-6))
            design = np.column_stack([during[rows], fading, np.ones(len(fading))])
            found[:, number] = _fit_burst(design, signal.watts[rows], moved[rows], idle_w)
        idle_w = max(float(np.nanmedian(found[2])), 1e-3)
    return found


def _fit_burst(design: Floats, watts: Floats, moved: Floats, idle_w: float) -> tuple[float, float, float, float]:
    """Return a burst's watts above idle, their standard deviation, the idle power around it, and χ² per reading.

    `moved` is how far each reading's share of the burst would change if it had been taken a little sooner or later.
    """
    during = design[:, 0]
    rough_w = max(float(watts[during.argmax()]) - idle_w, 0) / during.max()
    noise_w = np.hypot(parameters.READING_SD * watts.clip(idle_w), rough_w * moved)
    prior_sd_w = idle_w * np.array([1e3, 3, parameters.IDLE_SD])  # of the burst, of what came before it, and of idle
    prior = Gaussian.independent(np.array([0, 0, idle_w]), prior_sd_w)
    fit = prior.condition_on_rows(design, watts, noise_w**-2)
    # Readings that do not fit, as when another process uses the GPU, widen the error.
    residuals = np.append((watts - design @ fit.mean) / noise_w, (fit.mean - prior.mean) / prior_sd_w)
    misfit = float(residuals @ residuals) / (len(watts) - 2)
    return fit.mean[0], fit.sd[0] * np.sqrt(max(misfit, 1)), max(fit.mean[2], 1e-3), misfit
