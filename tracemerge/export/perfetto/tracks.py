"""One host's tracks: its groups, processes and threads, and the counters of power and every other reading."""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from urllib.parse import quote

import numpy as np

from tracemerge.export.perfetto.packets import PacketWriter
from tracemerge.model.capture import Process
from tracemerge.model.columns.tables import NONE, Floats, Ints, compact, group_ids, take
from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

_FIRST_SPARE = 1_000_000_000  # ids in the trace have 31 bits
_EXPANDED = "^(Host|GPU|CPU|Node|Whole host|Requests|[0-9,]+ warning)"
# A parameter for the address of Perfetto's UI, which otherwise starts with every group closed.
STARTUP = "startupCommands=" + quote(json.dumps([{"id": "dev.perfetto.ExpandTracksByRegex", "args": [_EXPANDED]}]))
_POWER = {
    "measured_w": ("Measured power", "The sensor's readings, each drawn over the time that it describes."),
    "reconstructed_w": (
        "Reconstructed power",
        "The energy given to work, idle time and unexplained load, per reading.",
    ),
}
_PROMINENT = {"core_clock": "Core clock", "temperature": "Temperature", "utilization": "Utilisation"}
_METRICS = {
    "tensor": "Tensor cores",
    "issue": "Instruction issue",
    "memory": "Memory bandwidth",
    "active": "Busy multiprocessors",
    "clock_hz": "Real core clock",
}
_UNITS = dict.fromkeys((*POWER_SIGNALS, *_POWER, "power_limit"), "W")
_UNITS |= {"energy": "J", "temperature": "°C", "core_clock": "Hz", "memory_clock": "Hz", "clock_hz": "Hz"}
_KINDS = {"gpu": "GPU sensor", "cpu": "CPU", "memory": "Memory", "node": "Node"}


class TrackLayout:
    """Gives the id of each track, and describes it in the trace when it is first asked for."""

    def __init__(self, packets: PacketWriter, timeline: Timeline, number: int, hosts: int) -> None:
        self._packets, self._timeline, self._only_host = packets, timeline, hosts == 1
        self._host = timeline.host or f"#{number}"
        self._made: dict[Hashable, int] = {}
        self._taken: set[int] = set()
        self._spare = count(_FIRST_SPARE) if self._only_host else count(number + 1, hosts)

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def group(self, name: str, parent: int | None = None, description: str | None = None) -> int:
        """Return a group's track. With several hosts, each one's groups lie in a group of its own."""
        if parent is None and not self._only_host:
            parent = self._once("host", lambda: self._packets.group(f"Host {self._host}"))
        return self._once((name, parent), lambda: self._packets.group(name, parent, description))

    def track(self, name: str, parent: int, description: str | None = None) -> int:
        return self._once((name, parent), lambda: self._packets.track(name, parent, description=description))

    def gpu(self, position: int) -> int:
        device = self._timeline.devices[position]
        name = ", ".join(filter(None, (self.gpu_name(position), device.name, device.pci_bus_id)))
        return self._once(("gpu", position), lambda: self.group(name, description=device.uuid))

    def gpu_name(self, position: int) -> str:
        device = self._timeline.devices[position]
        return f"GPU {next(number for number in (device.index, device.ordinal, position) if number is not None)}"

    def owner(self, pid: int) -> str:
        rank = self._timeline.processes.get(pid, Process()).rank
        return "the host" if pid == NONE else f"pid {pid}" if rank is None else f"rank {rank}, pid {pid}"

    def thread(self, pid: int, tid: int) -> int:
        if pid == NONE:
            return self.track(self._timeline.threads.get((pid, tid), "Ranges"), self.group("Whole host"))
        return self._once(("thread", pid, tid), lambda: self._thread(pid, tid))

    def calls(self, pid: int, tid: int) -> int:
        name = self._timeline.threads.get((pid, tid))
        return self.track(f"Runtime calls of {name}" if name else "Runtime calls", self.thread(pid, tid))

    def _thread(self, pid: int, tid: int) -> int:
        self._once(("process", pid), lambda: self._process(pid))
        name, shown = self._timeline.threads.get((pid, tid), "Thread"), self._id(pid, tid)
        if shown != tid and tid > 0:
            name += f" (tid {tid})"
        thread = {"pid": self._id(pid, pid), "tid": shown, "thread_name": name}
        # Merged with the system's track of that thread, it would be drawn below its own calls.
        return self._packets.track(None, thread=thread, disallow_merging_with_system_tracks=True)

    def _process(self, pid: int) -> int:
        process, shown = self._timeline.processes.get(pid, Process()), self._id(pid, pid)
        words = (
            None if self._only_host else self._host,
            None if process.rank is None else f"rank {process.rank}",
            process.name or "Process",
            f"(pid {pid})" if shown != pid and pid > 0 else None,
        )
        return self._packets.track(None, process={"pid": shown, "process_name": " ".join(filter(None, words))})

    def _id(self, pid: int, tid: int) -> int:
        """Map a thread into Perfetto's one space of positive ids, with a spare id where its own could clash."""

        def choose() -> int:
            fits = self._only_host and 0 < tid < _FIRST_SPARE and tid not in self._taken
            self._taken.add(tid)
            return tid if fits else next(self._spare)

        return self._once(("id", pid, tid), choose)


def track_ids(track_of: Callable[..., int], *keys: Ints) -> Ints:
    """Return each row's track, asking once for each distinct key, in the keys' order."""
    ids, first = group_ids(*keys)
    distinct = list(zip(*(key[first].tolist() for key in keys), strict=True))
    found = {key: track_of(*key) for key in sorted(distinct)}
    return take(compact(np.array([found[key] for key in distinct], np.int64)), compact(ids))


@dataclass(frozen=True)
class Points:
    sensor: str
    signal: str
    times: Ints
    values: Floats
    fitted: bool = False  # a column of Detail.power
    device: int | None = None  # of a profiler's GPU metric, which belongs to no sensor


def counter_series(timeline: Timeline, detail: Detail, window: tuple[int, int] | None) -> list[Points]:
    return [series for found in _every_series(timeline, detail) if len((series := _changes(found, window)).times)]


def _every_series(timeline: Timeline, detail: Detail) -> Iterator[Points]:
    for sensor, rows in detail.power.groupby("sensor", observed=True):
        for column in _POWER:
            yield Points(str(sensor), column, rows.time_ns.to_numpy(), rows[column].to_numpy(float), fitted=True)
    readings = timeline.readings
    for (source, signal), rows in readings.groupby(["sensor", "signal"], observed=True):
        yield Points(str(source), str(signal), rows.time_ns.to_numpy(), rows.value.to_numpy())
    for device, rows in timeline.gpu_metrics.groupby("device"):
        for metric in _METRICS:
            yield Points("", metric, rows.time_ns.to_numpy(), rows[metric].to_numpy(float), device=int(str(device)))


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


def thin_series(found: list[Points], traced: tuple[int, int], budget: int) -> tuple[list[Points], list[str]]:
    """Keep about `budget` points, at least half of them for the traced time. Also say what was done."""
    total = sum(len(series.times) for series in found)
    if total <= budget:
        return found, []
    edges = [np.searchsorted(series.times, traced) for series in found]
    inside = sum(int(stop - first) for first, stop in edges)
    # Every n-th point is kept: one n within the traced time, and one outside it.
    within = max(1, math.ceil(inside / max(budget / 2, budget - (total - inside), 1)))
    outside = max(1, math.ceil((total - inside) / max(budget - inside / within, 1)))
    thinned = []
    for series, (first, stop) in zip(found, edges, strict=True):
        kept = np.zeros(len(series.times), bool)
        kept[:first:outside] = kept[first:stop:within] = kept[stop::outside] = kept[-1] = True
        thinned.append(_keep_points(series, np.flatnonzero(kept)))
    where = "counters" if within > 1 else "outside the traced time, counters"
    return thinned, [f"{where} have fewer points, between which power is the mean"]


def _keep_points(series: Points, rows: Ints) -> Points:
    """Keep these points. Power becomes the mean up to the next one that is kept, so that its area stays."""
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
            self._write(series, (_PROMINENT if series.device is None else _METRICS).get(series.signal, series.signal))

    def _write(self, series: Points, name: str, description: str | None = None) -> None:
        sensor = self._sensors.get(series.sensor)
        if series.device is not None:
            parent = self._layout.group(
                "GPU metrics", self._layout.gpu(series.device), "As shares of each unit's peak."
            )
        elif sensor is None:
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
