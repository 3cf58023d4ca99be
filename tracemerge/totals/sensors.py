"""Describe each sensor in one row: the split of its energy, its response, and checks on it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import POWER_CAP, THROTTLED, Channel
from tracemerge.attribute.assign.energy import HostEnergy, SensorEnergy
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.columns.tables import Floats
from tracemerge.model.hardware import sensor_label
from tracemerge.model.power import PowerSteps
from tracemerge.model.schema.sensors import RUNS, SENSORS
from tracemerge.model.timeline import Timeline

_GAIN_UNCERTAINTY = {"nvidia": 0.05}


class _Cells(NamedTuple):
    """A sensor's energy in the stretch of time that each of its readings stands for."""

    edges: Floats
    joules: Floats
    so_far: Floats  # at each edge

    def during(self, spans: Floats) -> Floats:
        """Sum the energy in each span, which is a row of start and end."""
        return np.asarray(np.diff(np.interp(spans, self.edges, self.so_far))[:, 0])


def sensors_and_runs(timeline: Timeline, assigned: HostEnergy) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make one host's tables `sensors` and `runs`."""
    rows, runs = [], []
    for channel in assigned.channels:
        edges, joules = assigned.cells(channel)
        cells = _Cells(edges, joules, np.append(0, np.cumsum(joules)))
        runs.append(_runs(timeline, channel, cells))
        rows.append(_row(timeline, assigned, channel, cells, runs[-1]))
    runs = runs or [RUNS.empty()]
    return SENSORS.conform(pd.DataFrame(rows)), pd.concat(runs, ignore_index=True)


def _runs(timeline: Timeline, channel: Channel, cells: _Cells) -> pd.DataFrame:
    """Sum all that the sensor measured during each run of the recorded program."""
    times = channel.seconds(np.array(timeline.about.get("runs", []), np.int64).reshape(-1, 2))
    where = {"host": timeline.host, "sensor": channel.sensor.id, "run": np.arange(len(times))}
    return pd.DataFrame(where | {"time_s": np.diff(times)[:, 0], "energy_j": cells.during(times)})


def _row(
    timeline: Timeline, assigned: HostEnergy, channel: Channel, cells: _Cells, program: pd.DataFrame
) -> dict[str, Any]:
    sensor, signal, fitted = channel.sensor, channel.signal, assigned.of_channel(channel)
    devices = [timeline.devices[number] for number in sensor.devices]
    response = fitted.response if fitted else channel.candidates[0]
    edges, joules = cells.edges, cells.joules
    split = {"attributed_j": 0.0, "idle_j": 0.0, "untraced_j": joules.sum(), "foreign_j": 0.0, "traced_s": 0.0}
    if fitted:
        split = _split(fitted, has_idle=assigned.basis == "launches" and channel.primary)
    traced = channel.seconds(np.column_stack(timeline.watched))
    gap_start, gap_end = signal.gaps()
    working = fitted.working if fitted else None
    return {
        "id": sensor.id,
        "label": sensor_label(sensor, timeline.devices),
        "host": timeline.host,
        "kind": sensor.kind,
        "name": next((device.name for device in devices), None),
        "driver": next((device.driver for device in devices), None),
        "devices": [device.label for device in devices],
        "inside": sensor.inside,
        "primary": channel.primary,
        "signal": signal.name,
        "gain_uncertainty": _GAIN_UNCERTAINTY.get(devices[0].vendor or "") if devices and not sensor.external else None,
        "measured_j": joules.sum(),
        **split,
        "integral_j": signal.watts @ np.diff(edges),
        **_counter(channel, cells),
        "program_j": program.energy_j.sum(min_count=1),
        "in_trace_j": cells.during(traced).sum() if len(traced) else np.nan,
        "program_s": program.time_s.sum(min_count=1),
        "recorded_s": edges[-1] - edges[0],
        "gap_s": (gap_end - gap_start).sum(),
        "power_capped_s": channel.throttled_s(POWER_CAP, working),
        "throttled_s": channel.throttled_s(THROTTLED, working),
        **_state(channel, _headline_spans(timeline, channel, fitted, edges)),
        "busy_clock_hz": _busy_clock(channel),
        "power_cap_w": np.median(caps_w) if len(caps_w := channel.series("power_limit")[1]) else np.nan,
        "peak_w": signal.watts.max(),
        "period_s": signal.period_s,
        "delay_s": response.delay_s,
        "delay_sd_s": response.delay_sd_s,
        "lag_s": response.lag_s,
        "window_s": response.window_s,
        "response_origin": response.origin,
    }


def _headline_spans(
    timeline: Timeline, channel: Channel, fitted: SensorEnergy | None, edges: Floats
) -> tuple[Floats, Floats]:
    """Return the traced time, or else the program's, or else all that was recorded."""
    if fitted:
        return fitted.split.windows
    runs = channel.seconds(np.array(timeline.about.get("runs", []), np.int64).reshape(-1, 2))
    return (runs[:, 0], runs[:, 1]) if len(runs) else (edges[:1], edges[-1:])


def _split(fitted: SensorEnergy, has_idle: bool) -> dict[str, float]:
    """Sum the parts of the sensor's energy. Between spans nothing says that the device was idle: that is untraced."""
    split, between = fitted.split, float(fitted.split.idle_j.sum())
    idle_j, unknown_j = (between, 0.0) if has_idle else (0.0, between)
    return fitted.diagnostics | {
        "attributed_j": split.work_j.sum(),
        "idle_j": idle_j,
        "untraced_j": split.untraced_j.sum() + unknown_j,
        "foreign_j": split.foreign_j.sum() + unknown_j,
        "traced_s": np.diff(covered_until(*split.windows, split.edges[[0, -1]]))[0],
        "idle_w": fitted.diagnostics["idle_w"] if has_idle else np.nan,
    }


def _counter(channel: Channel, cells: _Cells) -> dict[str, float]:
    """Total the energy counter, and divide it by our energy over the same time, once that is long enough."""
    times, joules = channel.series("energy")
    if len(times) < 2:
        return {}
    counter_j = PowerSteps.from_counter(times, joules).cumulative_j()[-1]
    return {"counter_j": counter_j, "counter_ratio": channel.counter_ratio(cells.edges, cells.joules)}


def _busy_clock(channel: Channel) -> float:
    """Find the median core clock while power was in the upper half of its range."""
    times, hertz = channel.series("core_clock")
    watts = np.interp(times, channel.signal.times, channel.signal.watts)
    return float(np.median(hertz[watts >= (watts.min() + watts.max()) / 2])) if len(times) else np.nan


def _state(channel: Channel, spans: tuple[Floats, Floats]) -> dict[str, float]:
    """Summarise the GPU's utilisation and temperature within disjoint spans of the channel's time."""
    _, used_mean, used_peak = _first_mean_peak(*channel.series("utilization"), spans)
    start_c, mean_c, peak_c = _first_mean_peak(*channel.series("temperature"), spans)
    return {
        "utilization_mean": used_mean,
        "utilization_peak": used_peak,
        "temperature_start_c": start_c,
        "temperature_mean_c": mean_c,
        "temperature_peak_c": peak_c,
    }


def _first_mean_peak(times: Floats, values: Floats, spans: tuple[Floats, Floats]) -> tuple[float, float, float]:
    """Return the first value, the mean and the peak. Each reading stands for the time that is nearest to it."""
    if len(times):
        reach = max(float(np.median(np.diff(times))), 1e-3) if len(times) > 1 else 1.0
        edges = np.concatenate([times[:1] - reach, (times[1:] + times[:-1]) / 2, times[-1:] + reach])
        if (within := (weights := np.diff(covered_until(*spans, edges))) > 1e-9).any():
            return values[within][0], float(np.average(values, weights=weights)), values[within].max()
    return np.nan, np.nan, np.nan
