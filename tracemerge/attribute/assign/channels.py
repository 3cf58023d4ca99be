"""Prepare a timeline's sensors for the fit: each one's signal and likely responses, and which are primary."""

from dataclasses import dataclass, replace
from math import hypot

import numpy as np
import pandas as pd

from tracemerge.model.columns.blocks import mapped
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.hardware import PRIMARY_FIRST, Sensor
from tracemerge.model.timeline import Timeline
from tracemerge.response import Response, Signal, candidates, sharpest

# NVML's reasons for lowering clocks. Its bits for idle, a chosen clock, sync boost and displays are no throttling.
POWER_CAP = 0x4
THROTTLED = POWER_CAP | 0x8 | 0x20 | 0x40 | 0x80


@dataclass(frozen=True)
class Channel:
    """A sensor, with the one signal of it that is fitted."""

    sensor: Sensor
    devices: tuple[int, ...]  # those whose work it measures
    readings: pd.DataFrame
    origin_ns: int
    signal: Signal
    candidates: tuple[Response, ...]
    counted: bool  # no sensor of its kind contains or repeats it
    primary: bool  # counted, the program's, and of the kind whose energy the tables give
    neighbours: tuple[str, ...] = ()  # untraced processes on its devices
    lost_share: float = 0  # the launches whose kernels the profiler lost, over the work that it kept

    @property
    def resolution_s(self) -> float:
        """The length from which the sensor tells one call from the next."""
        return (self.candidates[0].memory_s + self.signal.period_s) / 2

    def seconds(self, times_ns: Ints | pd.Series) -> Floats:
        """Convert to the signal's time. Subtracting before dividing keeps every nanosecond."""
        return mapped(lambda times: (times - self.origin_ns) / 1e9, np.asarray(times_ns))

    def series(self, signal: str) -> tuple[Floats, Floats]:
        """Give the times and values of one signal, as stored."""
        times, values = self.readings.time_ns.to_numpy(), self.readings.value.to_numpy()
        rows = np.flatnonzero((self.readings.signal.array == signal) & np.isfinite(values))
        rows = rows[np.argsort(times[rows], kind="stable")]
        return self.seconds(times[rows]), values[rows]

    def throttled_s(self, reasons: int, during: tuple[Floats, Floats] | None) -> float:
        """Sum the time with any of these reasons for lower clocks, within disjoint intervals. NaN if not recorded."""
        times, bits = self.series("throttle_reasons")
        if len(times) < 2:
            return np.nan
        steps = np.diff(covered_until(*during, times) if during else times)
        return float(steps[bits[:-1].astype(np.int64) & reasons > 0].sum())


def channels_of(timeline: Timeline) -> list[Channel]:
    """Make a channel of each sensor that has a usable power signal."""
    by_sensor = dict(iter(timeline.readings.groupby("sensor", observed=True)))
    kinds = {sensor.id: sensor.kind for sensor in timeline.sensors}
    found: list[Channel] = []
    for sensor in sorted(timeline.sensors, key=lambda sensor: sensor.external):
        if (readings := by_sensor.get(sensor.id)) is None:
            continue
        origin_ns = int(readings.time_ns.min())
        if (signal := sharpest(readings, origin_ns)) is None:
            continue
        clock_sd_s = timeline.clock_uncertainty_ns.get(sensor.id, 0) / 1e9
        late_s = timeline.delay_ns.get(sensor.id, 0) / 1e9
        responses = tuple(
            replace(response.delayed(late_s), delay_sd_s=hypot(response.delay_sd_s, clock_sd_s))
            for response in candidates(sensor, next((timeline.devices[n] for n in sensor.devices), None), signal)
        )
        devices = sensor.devices or tuple(range(len(timeline.devices)))
        repeats = sensor.kind == "gpu" and any(
            other.counted and other.sensor.kind == "gpu" and set(other.devices) & set(devices) for other in found
        )
        counted = kinds.get(sensor.inside or "") != sensor.kind and not repeats
        channel = Channel(sensor, devices, readings, origin_ns, signal, responses, counted, primary=False)
        labels = (timeline.devices[number].label for number in devices)
        neighbours = tuple(dict.fromkeys(name for label in labels for name in timeline.neighbours.get(label, ())))
        lost_share = len(timeline.lost_paths) / max(len(timeline.work), 1)
        found.append(replace(channel, neighbours=neighbours, lost_share=lost_share))
    widest = min((channel.sensor.kind for channel in found if channel.counted), key=PRIMARY_FIRST.index, default=None)
    return [replace(one, primary=one.counted and one.sensor.kind == widest and not one.sensor.foreign) for one in found]
