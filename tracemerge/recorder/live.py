"""Integrate the power of a recording that still runs, by following its journal.

Readings are checked as a merge checks them. Time for which a sensor has no sound reading is counted apart, so that no
figure rests on it.
"""

import math
import time
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tracemerge.formats import journal, parts, recording
from tracemerge.model.confidence import FLOOR
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, PRIMARY_FIRST
from tracemerge.model.power import MOST_W, Floats, PowerSteps, is_frozen

_SIGNALS = (*POWER_SIGNALS, "energy")  # the best first
_SILENT_S, _SILENT_PERIODS = 1.5, 2.5  # a signal with no reading for the longer of these has stopped
_RECENT = 1000  # readings, in which a frozen value shows
_LONGEST_WAIT_S = 5
# The recorder's warnings about a sensor that also bear on its live figures.
_PASSED_ON = ("counter_reset", "shared_sensor", "socket_sensor", "no_gpu_sensor", "gpu_missing")


class RecordingEndedError(TracemergeError):
    """The journal has been packed, so there is nothing to follow."""


class _Series:
    """The checks of one signal of one sensor."""

    def __init__(self, is_counter: bool) -> None:
        self._is_counter, self._times, self._values = is_counter, np.zeros(0), np.zeros(0)
        self._frozen = np.zeros(0, bool)
        self.silent_s = _SILENT_S

    def sound(self, times: Floats, values: Floats, most_w: float) -> tuple[Floats, Floats]:
        """Take new readings, and return the recent ones that can be true. Chips give zeros for what they lack."""
        possible = (values > 0) & (np.isfinite(values) if self._is_counter else values <= most_w)
        times, values = times[possible], values[possible]
        if not len(times):
            return times, values
        stuck_at = self._values[-1] if self._frozen[-1:].any() else math.nan
        self._times, self._values = np.append(self._times[-_RECENT:], times), np.append(self._values[-_RECENT:], values)
        if len(self._times) > 1:
            self.silent_s = max(_SILENT_S, _SILENT_PERIODS * float(np.median(np.diff(self._times))))
        frozen = values == stuck_at
        if np.ptp(self._values) or values[0] % 1 or self._is_counter:  # in whole watts, a load may well be steady
            frozen |= is_frozen(self._times, self._values, self._is_counter)[-len(times) :]
        self._frozen = np.append(self._frozen[-_RECENT:], frozen)
        return self._times[~self._frozen], self._values[~self._frozen]


class _Integral:
    """One sensor's energy, and its time in gaps, up to each reading. Times are seconds from the start."""

    def __init__(self) -> None:
        self.times, self.joules, self.gap_s = np.zeros(0), np.zeros(0), np.zeros(0)
        self._series = {signal: _Series(signal == "energy") for signal in _SIGNALS}
        self._signal, self._value = _SIGNALS[-1], 0.0  # of the last reading

    @property
    def overdue_s(self) -> float:
        """The time from which the next reading is so late that the sensor has stopped."""
        return float(self.times[-1] if len(self.times) else 0) + self._series[self._signal].silent_s

    def add(self, signal: str, times: Floats, values: Floats, most_w: float) -> None:
        """Go on with new readings of a signal. A worse signal than the last is used only once that is silent."""
        times, values = self._series[signal].sound(times, values, most_w)
        if not len(times):
            return
        if not len(self.times):  # before its first reading, a sensor drew what that shows
            self.times, self.joules, self.gap_s = np.minimum(times[:1], 0), np.zeros(1), np.zeros(1)
            self._signal, self._value = signal, values[0]
        is_worse = _SIGNALS.index(signal) > _SIGNALS.index(self._signal)
        later = times > self.times[-1]
        if not later.any() or (is_worse and times[-1] < self.overdue_s):
            return
        # The last reading begins the new stretch, unless one of them is of power and the other of energy.
        is_same_kind = (signal == "energy") == (self._signal == "energy")
        times = np.append(self.times[-1], times[later])
        values = np.append(self._value if is_same_kind else values[later][0], values[later])
        gained = values - values[0] if signal == "energy" else PowerSteps.from_power(times, values).cumulative_j()
        steps = np.diff(times)
        is_gap = steps > self._series[signal].silent_s
        is_gap[0] |= not is_same_kind and signal == "energy"
        self.times = np.append(self.times, times[1:])
        self.joules = np.append(self.joules, self.joules[-1] + gained[1:])
        self.gap_s = np.append(self.gap_s, self.gap_s[-1] + np.cumsum(np.where(is_gap, steps, 0)))
        self._signal, self._value = signal, values[-1]

    def forget(self, before_s: float) -> None:
        first = max(int(np.searchsorted(self.times, before_s)) - 1, 0)
        self.times, self.joules, self.gap_s = self.times[first:], self.joules[first:], self.gap_s[first:]


class LiveEnergy:
    """The energy of a recording's primary sensors since `start_ns`. Readings are joined by straight lines."""

    def __init__(self, path: Path, start_ns: int) -> None:
        self._path, self._start_ns, self._bytes_read = path, start_ns, 0
        self._part = 1  # that is being read, if the recording rotates
        self._needed_ns = start_ns  # earlier readings are forgotten as they come
        self._integrals: dict[str, _Integral] = {}
        self._at_start_j: dict[str, float] = {}
        self._counted_j: dict[str, float] = {}  # by sensor: its joules when `total_j` was last asked
        self._total_j, self._said = 0.0, set[str]()
        self.notes: dict[str, Any] = {}  # the journal's, so far
        self.gpus: Collection[str] = ()  # the ids of those to count; all if empty

    @property
    def sensors(self) -> dict[str, list[str]]:
        """The sensors that count, each with the GPUs that it covers. A GPU with no sensor stands in for one."""
        known = self.notes.get("sensors", {})
        kind = next((kind for kind in PRIMARY_FIRST if any(one["kind"] == kind for one in known.values())), None)
        primary = {name: one for name, one in known.items() if one["kind"] == kind}
        counted = {
            name: one["devices"]
            for name, one in primary.items()
            if one["inside"] not in primary and (kind != "gpu" or not self.gpus or {*self.gpus} & {*one["devices"]})
        }
        # Another rank may see the die of an MI250 that has the sensor.
        buses = {bus for one in primary.values() for bus in one.get("mates", ())}
        covered = {gpu for gpus in counted.values() for gpu in gpus}
        covered |= {gpu for gpu, device in self.notes.get("devices", {}).items() if device["pci_bus_id"] in buses}
        return counted | {gpu: [gpu] for gpu in self.gpus if gpu not in covered and kind == "gpu"}

    def own_gpus(self, visible: Collection[str]) -> Collection[str]:
        """List the GPUs that the user chose, or else that the program has used so far, or else that it sees."""
        if self.notes.get("chosen"):
            return ()
        own = {pid for pid, process in self.notes.get("processes", {}).items() if process.get("own")}
        return [gpu for gpu, pids in self.notes.get("pids", {}).items() if own & pids.keys()] or visible

    def update(self, until_ns: int = 0) -> None:
        """Take in the new readings, waiting for those up to `until_ns` unless a sensor has stopped."""
        deadline = time.monotonic() + _LONGEST_WAIT_S
        self._read()
        while self.known_until_ns() < until_ns and time.monotonic() < deadline:
            time.sleep(0.02)
            self._read()
        for key, caveat in self.notes.get("warnings", {}).items():
            if caveat["code"] in _PASSED_ON and key.partition(" ")[2] in self.sensors:
                self._warn_once(key, caveat["message"])

    def known_until_ns(self) -> int:
        """Return the time that the readings have reached, of every sensor that has not stopped."""
        now_s = (time.time_ns() - self._start_ns) / 1e9
        running = [one for one in map(self._integral, self.sensors) if now_s < one.overdue_s]
        ends = [one.times[-1] if len(one.times) else 0 for one in running]
        return self._start_ns + int(min(ends, default=now_s) * 1e9)

    def joules_until(self, sensor: str, times_ns: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Return a sensor's joules from the start to each time, and how many of those seconds had no readings."""
        one, times = self._integral(sensor), (times_ns - self._start_ns) / 1e9
        if sensor not in self._at_start_j:
            return np.zeros(times.shape), times
        joules = np.interp(times, one.times, one.joules) - self._at_start_j[sensor]
        return joules, np.interp(times, one.times, one.gap_s) + np.maximum(times - one.times[-1], 0)

    def is_whole(self, gap_s: Floats, times_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Flag the times until which a sensor's gaps are too short to matter to its total."""
        return np.asarray(gap_s <= FLOOR * (times_ns - self._start_ns) / 1e9)

    def total_j(self, time_ns: int) -> float:
        """Sum the joules up to a time, and forget the readings before it. NaN, with a warning, if some are lacking.

        Each call adds what the sensors that now count have measured since the last, so the total never falls.
        """
        self.forget(time_ns)
        times_ns, counted, lacking = np.array([max(time_ns, self._start_ns)]), self.sensors, []
        for sensor in self.notes.get("sensors", {}).keys() | counted.keys():
            (joules,), gap_s = self.joules_until(sensor, times_ns)
            if sensor in counted:
                self._total_j += joules - self._counted_j.get(sensor, 0)
                if not self.is_whole(gap_s, times_ns)[0]:
                    lacking.append(sensor)
            self._counted_j[sensor] = joules
        if not lacking:
            return float(self._total_j)
        message = f"{', '.join(sorted(lacking))} gave no sound readings for some of the time, so the energy is NaN."
        self._warn_once("lacking", f"{message} Merge {self._path} to see why.")
        return math.nan

    def forget(self, before_ns: int) -> None:
        """Free the readings before a time that will not be asked about again."""
        self._needed_ns = max(self._needed_ns, before_ns)
        for one in self._integrals.values():
            one.forget((before_ns - self._start_ns) / 1e9)

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            warnings.warn(f"tracemerge: {message}", stacklevel=4)

    def _integral(self, sensor: str) -> _Integral:
        return self._integrals.setdefault(sensor, _Integral())

    def _read(self) -> None:
        """Take in the frames that the journal has gained, and any later parts."""
        try:
            if rotation := journal.rotation_of(self._path):
                self._read_parts(rotation)
            elif parts.number_of(self._path) or not journal.is_journal(self._path):
                raise RecordingEndedError(f"The recording {self._path} has ended. Merge it for its energy.")
            else:
                with self._path.open("rb") as file:
                    self._read_frames(file)
        except OSError as problem:
            raise TracemergeError(f"Cannot read {self._path}: {problem.strerror}. Record it elsewhere.") from None

    def _read_parts(self, rotation: parts.Rotation) -> None:
        """Read on to the current part. Those before it may have been packed since, or taken away."""
        while True:
            is_over, path = self._part < rotation.number_now(), parts.sibling(self._path, self._part)
            with suppress(FileNotFoundError), path.open("rb") as file:
                if file.read(len(recording.PARQUET)) == recording.PARQUET:
                    self.notes = journal.notes_of(self._path)
                    for block in recording.blocks_of(recording.opened(path, file)):
                        self._add(recording.series_in(block, _SIGNALS))
                else:
                    self._read_frames(file)
            if not is_over:
                return
            self._part, self._bytes_read = self._part + 1, 0

    def _read_frames(self, file: IO[bytes]) -> None:
        for block in journal.blocks(file, self.notes, self._bytes_read):
            found = []
            for number, (sensor, signal) in self.notes.get("series", {}).items():
                if signal in _SIGNALS:
                    own = block.readings[block.readings["series"] == int(number)]
                    found.append((sensor, signal, own["time"], own["value"]))
            self._add(found)
            self._bytes_read = block.end

    def _add(self, series: Iterable[tuple[str, str, NDArray[np.int64], Floats]]) -> None:
        """Take in a block's readings, the best signals first."""
        for sensor, signal, times_ns, values in sorted(series, key=lambda one: _SIGNALS.index(one[1])):
            one, facts = (
                self._integral(sensor),
                self.notes.get("sensors", {}).get(sensor, {"kind": "gpu", "devices": ()}),
            )
            most_w = MOST_W[facts["kind"]] * max(len(facts["devices"]), 1)
            one.add(signal, (times_ns - self._start_ns) / 1e9, values, most_w)
            if sensor not in self._at_start_j and len(one.times) and one.times[-1] >= 0:
                self._at_start_j[sensor] = float(np.interp(0, one.times, one.joules))
        self.forget(self._needed_ns)
