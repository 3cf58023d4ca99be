"""The counter tracks of one host: power, and every other reading."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracemerge.export.perfetto.layout import TrackLayout
from tracemerge.export.perfetto.packets import PacketWriter
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

_POWER = {
    "measured_w": ("Measured power", "The sensor's readings, each drawn over the time that it describes."),
    "reconstructed_w": ("Reconstructed power", "The energy given to work, idle and untraced load, per reading."),
}
_PROMINENT = {"core_clock": "Core clock", "temperature": "Temperature", "utilization": "Utilisation"}
_UNITS = dict.fromkeys((*POWER_SIGNALS, *_POWER, "power_limit"), "W")
_UNITS |= {"energy": "J", "temperature": "°C", "core_clock": "Hz", "memory_clock": "Hz"}
_KINDS = {"gpu": "GPU sensor", "cpu": "CPU", "memory": "Memory", "node": "Node"}


@dataclass(frozen=True)
class Points:
    sensor: str
    signal: str
    times: Ints
    values: Floats
    fitted: bool = False  # a column of Detail.power


def gather(timeline: Timeline, detail: Detail, window: tuple[int, int] | None) -> list[Points]:
    return [series for found in _all(timeline, detail) if len((series := _changes(found, window)).times)]


def _all(timeline: Timeline, detail: Detail) -> Iterator[Points]:
    for sensor, rows in detail.power.groupby("sensor", observed=True):
        for column in _POWER:
            yield Points(str(sensor), column, rows.time_ns.to_numpy(), rows[column].to_numpy(float), fitted=True)
    readings = timeline.readings
    for (source, signal), rows in readings.groupby(["sensor", "signal"], observed=True):
        yield Points(str(source), str(signal), rows.time_ns.to_numpy(), rows.value.to_numpy())


def _changes(series: Points, window: tuple[int, int] | None) -> Points:
    """Keep the points in the window at which the value changes, and the last."""
    rows = np.flatnonzero(np.isfinite(series.values))
    rows = rows[np.argsort(series.times[rows], kind="stable")]
    if window:
        first, stop = np.searchsorted(series.times[rows], window, "right")
        rows = rows[max(first - 1, 0) : stop + 1] if stop and first < len(rows) else rows[:0]
    kept = np.ones(len(rows), bool)
    kept[1:-1] = np.diff(series.values[rows[:-1]]) != 0
    return replace(series, times=series.times[rows[kept]], values=series.values[rows[kept]])


def thin(found: list[Points], traced: tuple[int, int], budget: int) -> tuple[list[Points], list[str]]:
    """Fit about `budget` points, favouring the traced time. Also say what was done."""
    total = sum(len(series.times) for series in found)
    if total <= budget:
        return found, []
    edges = [np.searchsorted(series.times, traced) for series in found]
    inside = sum(int(stop - first) for first, stop in edges)
    within = max(1, math.ceil(inside / max(budget / 2, budget - (total - inside), 1)))
    without = max(1, math.ceil((total - inside) / max(budget - inside / within, 1)))
    thinned = []
    for series, (first, stop) in zip(found, edges, strict=True):
        kept = np.zeros(len(series.times), bool)
        kept[:first:without] = kept[first:stop:within] = kept[stop::without] = kept[-1] = True
        thinned.append(_at(series, np.flatnonzero(kept)))
    where = "counters" if within > 1 else "outside the traced time, counters"
    return thinned, [f"{where} have fewer points, between which power is the mean"]


def _at(series: Points, rows: Ints) -> Points:
    times, values = series.times[rows], series.values[rows]
    if _UNITS.get(series.signal) == "W" and len(rows) > 1:
        area = np.add.reduceat(series.values[:-1] * np.diff(series.times), rows[:-1])
        np.divide(area, np.diff(times), out=values[:-1], where=np.diff(times) > 0)
    return replace(series, times=times, values=values)


class CounterTracks:
    """Writes counter tracks. They show in the order of writing, so power precedes the slices and the rest follow."""

    def __init__(self, packets: PacketWriter, layout: TrackLayout, timeline: Timeline, found: list[Points]) -> None:
        self._packets, self._layout, self._found = packets, layout, found
        self._sensors = {sensor.id: sensor for sensor in timeline.sensors}
        self._on_gpu = Counter(sensor.devices[0] for sensor in timeline.sensors if _is_of_gpu(sensor))

    def write_power(self) -> None:
        for series in self._found:
            if series.fitted:
                self._write(series, *_POWER[series.signal])

    def write_readings(self) -> None:
        readings = [series for series in self._found if not series.fitted]
        for series in sorted(readings, key=lambda series: (series.signal not in _PROMINENT, series.signal)):
            self._write(series, _PROMINENT.get(series.signal, series.signal))

    def _write(self, series: Points, name: str, description: str | None = None) -> None:
        sensor = self._sensors.get(series.sensor)
        if sensor is None:
            parent, name = self._layout.group("Other counters"), f"{series.sensor} {series.signal}".strip()
        else:
            parent, note = self._group_of(sensor)
            name += note
            if not series.fitted and series.signal not in _PROMINENT:
                parent = self._layout.group("More readings", parent)
        counter = {"unit_name": _UNITS.get(series.signal), "y_axis_share_key": series.sensor if series.fitted else None}
        track = self._packets.track(name, parent, counter=counter, description=description)
        self._packets.counter(track, series.times, series.values)

    def _group_of(self, sensor: Sensor) -> tuple[int, str]:
        """Return the sensor's group, and what its tracks' names must add."""
        if not _is_of_gpu(sensor):
            return self._layout.group(f"{_KINDS[sensor.kind]}: {sensor.id}"), ""
        note = f" of {' + '.join(map(self._layout.gpu_name, sensor.devices))}" if len(sensor.devices) > 1 else ""
        if self._on_gpu[sensor.devices[0]] > 1:
            note += f" ({sensor.id})"
        return self._layout.gpu(sensor.devices[0]), note


def _is_of_gpu(sensor: Sensor) -> bool:
    return sensor.kind == "gpu" and bool(sensor.devices)
