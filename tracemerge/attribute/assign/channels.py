"""Prepare a timeline's sensors for the fit: each one's signal and likely responses, and which are primary."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, hypot

import numpy as np
import pandas as pd

from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.model.folds import Folds, unfold
from tracemerge.model.hardware import PRIMARY_FIRST, Device, Sensor
from tracemerge.model.power import PowerSteps
from tracemerge.model.timeline import Timeline
from tracemerge.response import Response, Signal, candidates, sharpest
from tracemerge.response.signal import FEW_READINGS, sources_of

# NVML's reasons for lowering clocks. Its bits for idle, a chosen clock, sync boost and displays are no throttling.
POWER_CAP = 0x4
THROTTLED = POWER_CAP | 0x8 | 0x20 | 0x40 | 0x80
_COUNTER_S = 5  # the least time over which a counter is compared with the power
_NOISY = 0.2  # a sensor is noisy if more than this share of its changes reverse the one before
_STALE_S = 0.2  # how old a reading of a counter may be
BROKEN = 3  # a counter that is so many times off has stopped, or has another unit
STRETCH_READINGS = 200_000  # the most that are fitted at once, which is 67 minutes of NVML's buffer


@dataclass(frozen=True, kw_only=True)
class Channel:
    """A sensor, with the one signal of it that is fitted. Times are in seconds since `origin_ns`.

    A long recording is *folded*: runs of readings are held as their means (model/folds.py). To *unfold* some time is to
    read its single readings from the file again.
    """

    sensor: Sensor
    devices: tuple[int, ...]  # those whose work it measures
    readings: pd.DataFrame  # of all its signals
    origin_ns: int
    signal: Signal
    candidates: tuple[Response, ...]  # the responses that it may have, the likeliest first
    counted: bool  # it adds to totals, since no sensor of its kind contains or repeats it
    primary: bool  # it is counted, measures this program, and is of the kind whose energy the tables give
    neighbours: tuple[str, ...] = ()  # untraced processes on its devices
    lost_share: float = 0  # the launches whose kernels the profiler lost, over the work that it kept
    gpu: Device = field(default_factory=Device)  # the first of its GPUs
    folds: tuple[Folds, ...] = ()  # those that `readings` may hold
    drops_frozen: bool = False  # frozen readings are left out of the signal
    _latest: list["Channel"] = field(default_factory=list, repr=False, compare=False)  # what `near` last unfolded

    @property
    def resolution_s(self) -> float:
        """The length of the shortest call that the sensor can tell from its neighbours."""
        return (self.candidates[0].memory_s + self.signal.period_s) / 2

    def seconds(self, times_ns: Ints | pd.Series) -> Floats:
        """Convert to the signal's time. Subtracting before dividing keeps every nanosecond."""
        return map_blocks(lambda times: (times - self.origin_ns) / 1e9, np.asarray(times_ns))

    def series(self, signal: str, unfolded: tuple[float, float] | None = None) -> tuple[Floats, Floats]:
        """Give the times and values of one signal, as stored. Between the times `unfold`, none is folded."""
        readings = self._unfold([signal], *np.array([unfolded]).T) if unfolded else self.readings
        times, values = readings.time_ns.to_numpy(), readings.value.to_numpy()
        rows = np.flatnonzero((readings.signal.array == signal) & np.isfinite(values))
        rows = rows[np.argsort(times[rows], kind="stable")]
        return self.seconds(times[rows]), values[rows]

    @cached_property
    def unmeasured(self) -> tuple[Floats, Floats]:
        """When the sensor was silent or frozen, as disjoint intervals."""
        times = self.signal.times
        ends = 1 + np.flatnonzero(self.signal.silences() | _frozen_for_a_time(self.signal)[1:])
        return union(times[ends - 1], times[ends])

    @cached_property
    def is_stuck(self) -> bool:
        """Whether the sensor gave one value throughout, and a steady load cannot be the reason.

        It can be for a sensor that rounds to whole watts, unless the GPU's utilisation changed meanwhile.
        """
        watts, used = self.signal.watts, self.series("utilization")[1]
        is_constant = not np.ptp(watts) and self.signal.frozen().any()
        return bool(is_constant and (watts[0] % 1 or (len(used) and np.ptp(used) > 0.5)))

    def counter_ratio(self, edges: Floats, cell_j: Floats) -> float:
        """Divide the energy counter's joules by these cells', over the time that both cover. NaN if that is short."""
        times, joules = self.series("energy")
        # A counter may be read seldom, so the time begins and ends with its own readings.
        within = (times > edges[0] - _STALE_S) & (times < edges[-1] + _STALE_S)
        times, joules = times[within], joules[within]
        if len(times) < 2 or "GH200" in (self.gpu.name or ""):  # its counter is that of its module
            return np.nan
        counter, span = PowerSteps.from_counter(times, joules), np.clip(times[[0, -1]], edges[0], edges[-1])
        cells_j = np.ptp(np.interp(span, edges, np.append(0, np.cumsum(cell_j))))
        counter_j = np.ptp(np.interp(span, counter.edges, counter.cumulative_j()))
        is_long = np.ptp(span) >= max(_COUNTER_S, FEW_READINGS * self.signal.period_s)
        return float(counter_j / cells_j) if is_long and cells_j > 0 else np.nan

    def busy_share(self) -> tuple[Floats, Floats]:
        """Give the readings of utilisation, where that is known to be the share of time in which work ran."""
        times, shares = self.series("utilization")
        is_sound = self.gpu.vendor == "nvidia" and len(shares) and (np.ptp(shares) or shares[0] == 1)
        return (times, shares) if is_sound else (times[:0], shares[:0])

    def is_long(self, since_s: float, until_s: float) -> bool:
        """Say whether this time must be fitted a stretch at a time."""
        return until_s - since_s > self._stretch_s or self.within(since_s, until_s).signal.folded is not None

    def stretch_edges(self, since_s: float, until_s: float) -> Floats:
        """Cut a time into equal stretches whose readings are few enough to be held and fitted at once."""
        return np.linspace(since_s, until_s, max(ceil((until_s - since_s) / self._stretch_s), 1) + 1)

    def within(self, since_s: float, until_s: float) -> "Channel":
        """Narrow the signal to this time, and two readings on each side."""
        first, stop = np.searchsorted(self.signal.times, [since_s, until_s])
        return replace(self, signal=self.signal.part(slice(max(first - 2, 0), stop + 2)), _latest=[])

    def unfold(self, since_s: Floats, until_s: Floats) -> "Channel":
        """Give the signal all its readings in these spans, and a few around them."""
        if self.signal.folded is None:
            return self
        reach_s = FEW_READINGS * self.signal.period_s
        rows = self._unfold(sources_of(self.signal), since_s - reach_s, until_s + reach_s)
        signal = sharpest(rows, self.origin_ns) or self.signal
        return replace(self, signal=_without_frozen(signal) if self.drops_frozen else signal, _latest=[])

    def near(self, since_s: float, until_s: float) -> "Channel":
        """Unfold the signal in this time, and narrow it to that.

        A whole stretch is unfolded and kept, so going forward in small steps costs no more than in large ones.
        """
        for channel in (*self._latest, self):
            if (narrow := channel.within(since_s, until_s)).signal.folded is None:
                return narrow
        self._latest[:] = [self.unfold(np.array([since_s]), np.array([max(until_s, since_s + self._stretch_s)]))]
        return self._latest[0].within(since_s, until_s)

    @property
    def _stretch_s(self) -> float:
        return STRETCH_READINGS * self.signal.period_s

    def _unfold(self, signals: Sequence[str], since_s: Floats, until_s: Floats) -> pd.DataFrame:
        since_ns, until_ns = self.origin_ns + (np.array([since_s, until_s]) * 1e9).astype(np.int64)
        return unfold(self.readings[self.readings.signal.isin(signals)], self.folds, since_ns, until_ns)

    def throttled_s(self, reasons: int, during: tuple[Floats, Floats] | None) -> float:
        """Sum the time with any of these reasons for lower clocks, within disjoint intervals. NaN if not recorded."""
        times, bits = self.series("throttle_reasons")
        if len(times) < 2:
            return np.nan
        steps = np.diff(covered_until(*during, times) if during else times)
        return float(steps[bits[:-1].astype(np.int64) & reasons > 0].sum())


def _frozen_for_a_time(signal: Signal) -> Flags:
    """Flag repeated readings as frozen, if the sensor is noisy at other times. A quiet one may truly repeat itself."""
    steps = np.diff(signal.watts if signal.folded is None else signal.watts[~signal.folded])
    turns = np.diff(np.sign(steps[steps != 0])) != 0
    return np.asarray(signal.frozen() & (turns.sum() > _NOISY * len(turns)))


def _without_frozen(signal: Signal) -> Signal:
    """Make a gap of the time in which a sensor of power was frozen."""
    if signal.opens is not None:
        return signal
    kept = ~_frozen_for_a_time(signal)
    kept[-1] = True
    return signal.part(kept)


def _with_counted_gaps(signal: Signal, readings: pd.DataFrame, origin_ns: int) -> Signal:
    """Put a reading just inside both ends of each gap, at the mean power that the energy counter saw in it."""
    counter = readings[readings.signal == "energy"].sort_values("time_ns")
    times, joules = (counter.time_ns.to_numpy() - origin_ns) / 1e9, counter.value.to_numpy()
    since, until = signal.gaps()
    if not len(since) or len(times) < 2:
        return signal
    ours = np.interp(times, signal.times, PowerSteps.from_power(signal.times, signal.watts).cumulative_j())
    # What the power lacks between two readings of the counter is spread over the gaps between them.
    in_gaps_s = covered_until(since, until, times)
    lacking_j = np.append(0, np.cumsum(np.where(np.diff(in_gaps_s) > 0, np.diff(joules - ours), 0)))
    gap_j = np.diff(np.interp(covered_until(since, until, np.array([since, until])), in_gaps_s, lacking_j), axis=0)[0]
    after = np.searchsorted(signal.times, until)
    level_w = (signal.watts[after - 1] + signal.watts[after]) / 2 + gap_j / (until - since)
    # A counter that stood still too, or is of something else, gives a level that this sensor never drew.
    is_sound = (level_w > signal.watts.min() / 2) & (level_w < BROKEN * signal.watts.max()) & (gap_j != 0)
    inner = np.column_stack([since + signal.period_s, until - signal.period_s])[is_sound].ravel()
    at = np.repeat(after[is_sound], 2)
    watts = np.insert(signal.watts, at, np.repeat(level_w[is_sound], 2))
    folded = None if signal.folded is None else np.insert(signal.folded, at, False)
    return replace(signal, times=np.insert(signal.times, at, inner), watts=watts, folded=folded)


def channels_of(timeline: Timeline) -> list[Channel]:
    """Make a channel of each sensor that has a usable power signal."""
    by_sensor = dict(iter(timeline.readings.groupby("sensor", observed=True)))
    kinds = {sensor.id: sensor.kind for sensor in timeline.sensors}
    # The fits of device work and of requests find frozen readings themselves.
    drops_frozen = not len(timeline.work) and not len(timeline.requests)
    found: list[Channel] = []
    for sensor in sorted(timeline.sensors, key=lambda sensor: sensor.external):
        if (readings := by_sensor.get(sensor.id)) is None:
            continue
        origin_ns = int(readings.time_ns.min())
        if (signal := sharpest(readings, origin_ns)) is None:
            continue
        if drops_frozen:
            signal = _without_frozen(signal)
            if not len(timeline.ranges):  # where there are ranges, their fit says what was drawn in the gaps
                signal = _with_counted_gaps(signal, readings, origin_ns)
        gpu = next((timeline.devices[number] for number in sensor.devices), None)
        devices = sensor.devices or tuple(range(len(timeline.devices)))
        repeats = sensor.kind == "gpu" and any(
            other.counted and other.sensor.kind == "gpu" and set(other.devices) & set(devices) for other in found
        )
        labels = (timeline.devices[number].label for number in devices)
        channel = Channel(
            sensor=sensor,
            devices=devices,
            readings=readings,
            origin_ns=origin_ns,
            signal=signal,
            candidates=_responses(timeline, sensor, gpu, signal),
            counted=kinds.get(sensor.inside or "") != sensor.kind and not repeats,
            primary=False,  # decided below, once all are known
            neighbours=tuple(dict.fromkeys(name for label in labels for name in timeline.neighbours.get(label, ()))),
            lost_share=len(timeline.lost_paths) / max(len(timeline.work), 1),
            gpu=gpu or Device(),
            folds=timeline.folds,
            drops_frozen=drops_frozen,
        )
        found.append(channel)
    kind = min((channel.sensor.kind for channel in found if channel.counted), key=PRIMARY_FIRST.index, default=None)
    return [replace(one, primary=one.counted and one.sensor.kind == kind and not one.sensor.foreign) for one in found]


def _responses(timeline: Timeline, sensor: Sensor, gpu: Device | None, signal: Signal) -> tuple[Response, ...]:
    """List the responses that a sensor may have, with the delay and the error that aligning its clock left."""
    clock_sd_s = timeline.clock_uncertainty_ns.get(sensor.id, 0) / 1e9
    late_s = timeline.delay_ns.get(sensor.id, 0) / 1e9
    return tuple(
        replace(response.with_delay(late_s), delay_sd_s=hypot(response.delay_sd_s, clock_sd_s))
        for response in candidates(sensor, gpu, signal)
    )
