"""Measure each GPU sensor's response and gain, from its readings and a trace, a meter, or both."""

from collections.abc import Iterator
from dataclasses import replace
from math import hypot

import numpy as np

from tracemerge.attribute.assign.channels import Channel, channels_of
from tracemerge.model.calibration import PULSE, Calibration, MeasuredResponse
from tracemerge.model.columns.tables import Floats, codes_of, group_ids
from tracemerge.model.hardware import POWER_SIGNALS, Device
from tracemerge.model.timeline import Timeline
from tracemerge.response import Response, SensorFilter, Signal, candidates, sharpest
from tracemerge.response.identify import Identified, Regressors, identify
from tracemerge.response.signal import FASTEST_S, liveliest

_FEWEST_READINGS, _MOST_READINGS, _MOST_INTERVALS, _MOST_CLASSES = 40, 1500, 20_000, 30
_MEMORY_S = 1.2  # the slowest sensors' readings depend on this much of the past
_KNOT_S = 4.0
_LEAST_EXPLAINED, _LEAST_SUPPORT = 0.9, 4
# A kernel's power is not quite square, and no fit can tell that from the sensor's own delay and smoothing.
# These are the least standard deviations of the delay and the smoothing: for our own pulses, and for a program.
_PULSES_SD, _PROGRAM_SD = (7e-4, 0.05), (1e-3, 0.12)
_WORST_DELAY_SD_S, _WORST_SHAPE_SD = 3e-3, 0.15  # what the table assumes for an unknown GPU
_Span = tuple[float, float]


def calibrations(timeline: Timeline) -> Iterator[Calibration]:
    """Calibrate each GPU's own sensor that has work or a meter to be held against."""
    gpus = [channel for channel in channels_of(timeline) if channel.sensor.kind == "gpu"]
    own = [channel for channel in gpus if not channel.sensor.external]
    for channel in own:
        # A meter that does not say which GPU it is on can only be on the only one.
        matching = (m for m in gpus if m.sensor.external and (m.sensor.devices == channel.devices or len(own) == 1))
        truth = next(matching, None)
        if truth is None and not timeline.work.device.isin(channel.devices).any():
            continue
        device = timeline.devices[channel.devices[0]] if channel.devices else Device()
        found = (_measure_signal(timeline, channel, truth, device, name) for name in (*POWER_SIGNALS, "energy"))
        known = device.uuid or (channel.sensor.id if channel.sensor.id.startswith("GPU-") else None)
        yield Calibration(channel.sensor.id, known, device.name, device.driver, tuple(filter(None, found)))


def _measure_signal(
    timeline: Timeline, channel: Channel, truth: Channel | None, device: Device, name: str
) -> MeasuredResponse | None:
    """Measure the response of one of a sensor's signals, against the meter `truth` or else against the work."""
    signal = sharpest(channel.readings[channel.readings.signal == name], channel.origin_ns)
    if signal is None or (name == "energy" and device.vendor == "nvidia"):  # polling that counter makes it read high
        return None
    true = truth and sharpest(truth.readings, channel.origin_ns)
    traced = _traced_span(timeline, channel)
    span = (true.times[0], true.times[-1]) if true else traced
    if span is None or (part := _excerpt(signal, span)) is None:
        return None
    gain: tuple[float | None, float | None] = None, None
    if true:
        fitted = _widen_if_sparse(identify(part, _meter_regressors(true)), signal)
        gain = _gain(part, true, fitted.response)
        fitted = _from_launch(fitted, timeline, channel, true, traced)
    else:
        fitted = _widen_if_sparse(identify(part, _work_regressors(timeline, channel, part)), signal)
    # Against a long mean, the shape within calls hardly matters.
    square = bool(true) or fitted.response.window_s > _MEMORY_S / 2 or bool((timeline.work.name == PULSE).all())
    least_delay_sd_s, least_shape_sd = _PULSES_SD if square else _PROGRAM_SD
    response = replace(
        fitted.response,
        delay_sd_s=hypot(
            fitted.response.delay_sd_s, least_delay_sd_s, timeline.clock_uncertainty_ns.get(channel.sensor.id, 0) / 1e9
        ),
        shape_sd=hypot(fitted.response.shape_sd, least_shape_sd),
    )
    table = candidates(replace(channel.sensor, profile={}), device, signal)
    return MeasuredResponse(
        name,
        len(part.times),
        signal.period_s,
        delay_s=response.delay_s,
        lag_s=response.lag_s,
        window_s=response.window_s,
        delay_sd_s=response.delay_sd_s,
        shape_sd=response.shape_sd,
        residual_w=fitted.residual_w,
        gain=gain[0],
        gain_sd=gain[1],
        unfit=_rejection(replace(fitted, response=response), signal, device, table, bool(traced)),
    )


def _widen_if_sparse(fitted: Identified, signal: Signal) -> Identified:
    """Widen the errors if only an edge or two pass between readings: those fit many responses equally well."""
    response = fitted.response
    if fitted.support >= _LEAST_SUPPORT or response.memory_s >= signal.period_s:
        return fitted
    delay_sd_s = hypot(response.delay_sd_s, signal.period_s / 4)
    return replace(fitted, response=replace(response, delay_sd_s=delay_sd_s, shape_sd=max(response.shape_sd, 1)))


def _traced_span(timeline: Timeline, channel: Channel) -> _Span | None:
    windows = timeline.windows[timeline.windows.device.isin(channel.devices)]
    if not len(windows):
        return None
    longest = int(np.argmax(windows.end_ns - windows.start_ns))
    return channel.seconds(windows.start_ns)[longest], channel.seconds(windows.end_ns)[longest]


def _excerpt(signal: Signal, span: _Span) -> Signal | None:
    """Take the readings that depend only on the known span; of very many, the stretch that moves most."""
    since = span[0] + min(_MEMORY_S, (span[1] - span[0]) / 25)
    first, stop = map(int, np.searchsorted(signal.times, [since, span[1]]))
    if stop - first > _MOST_READINGS:
        part = signal.part(slice(first, stop))
        return part.part(liveliest(np.abs(np.diff(part.watts, prepend=part.watts[0])), _MOST_READINGS))
    return signal.part(slice(first, stop)) if stop - first >= _FEWEST_READINGS else None


def _work_regressors(timeline: Timeline, channel: Channel, signal: Signal) -> Regressors:
    """Regress on one power for each class of work, and slow drifts of idle and busy power."""
    work = timeline.work[timeline.work.device.isin(channel.devices)]
    start, end = channel.seconds(work.start_ns), channel.seconds(work.end_ns)
    near = (end > signal.times[0] - 5) & (start < signal.times[-1] + 1)
    start, end = start[near], end[near]
    class_id = group_ids(codes_of(work.name)[near], work["shape"].to_numpy()[near])[0]
    rank = np.argsort(np.argsort(-np.bincount(class_id, end - start), kind="stable"))
    column = np.minimum(rank[class_id], _MOST_CLASSES)
    if len(start) > _MOST_INTERVALS:
        start, end, column = _coalesce(start, end, column)
    knots = np.linspace(signal.times[0], signal.times[-1], int(min(np.ptp(signal.times) / _KNOT_S, 10)) + 2)
    hats = np.column_stack([np.interp(signal.times, knots, row) for row in np.eye(len(knots))[1:]])

    def regressors(sensor: SensorFilter) -> Floats:
        seen = sensor.dense(start, end, column, int(column.max(initial=0)) + 1)
        return np.hstack([seen, hats, hats * seen.sum(axis=1, keepdims=True)])

    return regressors


def _coalesce(start: Floats, end: Floats, column: Floats) -> tuple[Floats, Floats, Floats]:
    """Join a class's calls within two milliseconds into one, which no sensor can tell from them."""
    group, first = group_ids(column, (start / FASTEST_S).astype(np.int64))
    length = np.bincount(group, end - start)
    middle = np.bincount(group, (end - start) * (start + end) / 2) / np.maximum(length, 1e-15)
    return middle - length / 2, middle + length / 2, column[first]


def _meter_regressors(true: Signal) -> Regressors:
    edges = SensorFilter(true, Response()).cell_edges()
    edges[[0, -1]] += (-10, 10)  # as if it had held its first and last values
    return lambda sensor: sensor.readings(edges[:-1], edges[1:], true.watts)[:, None]


def _gain(signal: Signal, true: Signal, response: Response) -> tuple[float | None, float | None]:
    """Divide the readings by the meter's, under load. At idle an offset of a few watts would outweigh it."""
    expected = _meter_regressors(true)(SensorFilter(signal, response))[:, 0]
    loaded = np.flatnonzero(expected >= np.quantile(expected, [0.05, 0.95]).mean())
    if len(loaded) < 10 or not expected[loaded].all():
        return None, None
    parts = [signal.watts[rows].sum() / expected[rows].sum() for rows in np.array_split(loaded, 5)]
    return float(np.mean(parts)), float(np.std(parts, ddof=1))


def _from_launch(
    fitted: Identified, timeline: Timeline, channel: Channel, true: Signal, traced: _Span | None
) -> Identified:
    """Measure the delay from the work, as merge needs it, and not from the meter, whose clock may be off."""
    if not traced or (part := _excerpt(true, traced)) is None:
        return replace(fitted, support=0) if traced else fitted
    own = identify(part, _work_regressors(timeline, channel, part), smooths=False)
    if own.explained < _LEAST_EXPLAINED / 2 or own.support < _LEAST_SUPPORT:
        return replace(fitted, support=0)
    response = fitted.response
    delay_s, sd_s = response.delay_s + own.response.delay_s, hypot(response.delay_sd_s, own.response.delay_sd_s)
    return replace(fitted, response=replace(response, delay_s=delay_s, delay_sd_s=sd_s))


def _rejection(fitted: Identified, signal: Signal, device: Device, table: list[Response], traced: bool) -> str | None:
    """Say why a response is not to be saved. It would replace the table's, so must be known better, and in any run."""
    response = fitted.response
    if fitted.explained < _LEAST_EXPLAINED:
        return (
            f"the load explains only {max(fitted.explained, 0):.0%} of its movement; use a GPU that nothing else uses"
        )
    if not traced:
        return "its delay is only known against the meter's clock; add the run's trace"
    if fitted.support < _LEAST_SUPPORT:
        return "the load switches too seldom to fix its delay; run tens of bursts of varied length"
    if signal.stale_s > (0.04 if device.vendor == "amd" else 0):
        return "it was polled too slowly to see when it refreshes; record with --interval 0.005"
    if response.delay_sd_s > _WORST_DELAY_SD_S + response.window_s / 50 or response.shape_sd > _WORST_SHAPE_SD:
        return "it is measured no better than merge assumes; run longer, with bursts of varied length"
    if response.shape_sd >= _PROGRAM_SD[1] and table[0].origin == "measured" and _alike(response, table[0]):
        return "it agrees with what merge knows of this model, which is more precise"
    if response.memory_s < signal.period_s and any(known.grid_s for known in table):
        return "its readings' age differs from run to run, and merge finds it in each"
    return None


def _alike(found: Response, known: Response) -> bool:
    return (
        abs(found.delay_s - known.delay_s) < 3 * found.delay_sd_s
        and abs(found.memory_s - known.memory_s) < 3 * found.shape_sd * known.memory_s
    )
