"""Integrate the power of a recording that still runs, by following its journal."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracemerge.formats import journal
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, PRIMARY_FIRST
from tracemerge.model.power import Floats, PowerSteps

_SIGNALS = (*POWER_SIGNALS, "energy")  # the best first
_SILENT_S = 1.5  # a signal with no reading for this long gives way to the next best, or else leaves a gap
_WAIT_S = 5


class _Integral:
    """One sensor's energy, and its time in gaps, up to each reading. Times are seconds from the start."""

    def __init__(self) -> None:
        self.times, self.joules, self.gap_s = np.zeros(0), np.zeros(0), np.zeros(0)
        self._signal, self._value = _SIGNALS[-1], 0.0  # of the last reading

    def add(self, signal: str, times: Floats, values: Floats) -> None:
        """Go on with new readings of a signal. A worse signal than the last is used only once that is silent."""
        if not values.any():  # some chips give zeros for a signal that they lack
            return
        if not len(self.times):  # before its first reading, a sensor drew what that shows
            self.times, self.joules, self.gap_s = np.minimum(times[:1], 0), np.zeros(1), np.zeros(1)
            self._signal, self._value = signal, values[0]
        is_worse = _SIGNALS.index(signal) > _SIGNALS.index(self._signal)
        later = times > self.times[-1]
        if not later.any() or (is_worse and times[-1] < self.times[-1] + _SILENT_S):
            return
        # The last reading begins the new stretch, unless one of them is of power and the other of energy.
        is_same_kind = (signal == "energy") == (self._signal == "energy")
        times = np.append(self.times[-1], times[later])
        values = np.append(self._value if is_same_kind else values[later][0], values[later])
        gained = values - values[0] if signal == "energy" else PowerSteps.from_power(times, values).cumulative_j()
        steps = np.diff(times)
        self.times = np.append(self.times, times[1:])
        self.joules = np.append(self.joules, self.joules[-1] + gained[1:])
        self.gap_s = np.append(self.gap_s, self.gap_s[-1] + np.cumsum(np.where(steps > _SILENT_S, steps, 0)))
        self._signal, self._value = signal, values[-1]

    def forget(self, before_s: float) -> None:
        first = max(int(np.searchsorted(self.times, before_s)) - 1, 0)
        self.times, self.joules, self.gap_s = self.times[first:], self.joules[first:], self.gap_s[first:]


class LiveEnergy:
    """The energy of a recording's primary sensors since `start_ns`. Readings are joined by straight lines."""

    def __init__(self, path: Path, start_ns: int) -> None:
        self._path, self._start_ns, self._bytes_read = path, start_ns, 0
        self._integrals: dict[str, _Integral] = {}
        self._at_start_j: dict[str, float] = {}
        self.notes: dict[str, Any] = {}  # the journal's, so far
        self.gpus: Collection[str] = ()  # the ids of those to count; all if empty

    @property
    def sensors(self) -> dict[str, list[str]]:
        """The sensors that count, each with the GPUs that it covers."""
        known = self.notes.get("sensors", {})
        kind = next((kind for kind in PRIMARY_FIRST if any(one["kind"] == kind for one in known.values())), None)
        primary = {name: one for name, one in known.items() if one["kind"] == kind}
        return {
            name: one["devices"]
            for name, one in primary.items()
            if one["inside"] not in primary and (kind != "gpu" or not self.gpus or {*self.gpus} & {*one["devices"]})
        }

    def update(self, until_ns: int = 0) -> None:
        """Take in the new readings, waiting a few seconds at most for those up to `until_ns`."""
        deadline = time.monotonic() + _WAIT_S
        self._read()
        while self.known_until_ns() < until_ns and time.monotonic() < deadline:
            time.sleep(0.02)
            self._read()

    def known_until_ns(self) -> int:
        """Return the time that every sensor's readings have reached."""
        ends = [one.times[-1] if len(one.times) else 0 for one in map(self._integral, self.sensors)]
        return self._start_ns + int(min(ends, default=0) * 1e9)

    def joules_until(self, sensor: str, times_ns: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Return a sensor's joules from the start to each time, and how many of those seconds had no readings."""
        one, times = self._integral(sensor), (times_ns - self._start_ns) / 1e9
        if sensor not in self._at_start_j:
            return np.zeros(times.shape), times
        joules = np.interp(times, one.times, one.joules) - self._at_start_j[sensor]
        return joules, np.interp(times, one.times, one.gap_s) + np.maximum(times - one.times[-1], 0)

    def total_j(self, time_ns: int) -> float:
        """Sum the sensors' joules up to a time, and forget the readings before it."""
        self.forget(time_ns)
        return float(sum(self.joules_until(sensor, np.array([time_ns]))[0][0] for sensor in self.sensors))

    def forget(self, before_ns: int) -> None:
        """Free the readings before a time that will not be asked about again."""
        for one in self._integrals.values():
            one.forget((before_ns - self._start_ns) / 1e9)

    def _integral(self, sensor: str) -> _Integral:
        return self._integrals.setdefault(sensor, _Integral())

    def _read(self) -> None:
        """Take in the frames that the journal has gained."""
        try:
            with self._path.open("rb") as file:
                if file.read(len(journal.MAGIC)) != journal.MAGIC:
                    raise TracemergeError(f"The recording {self._path} has ended. Merge it for its energy.")
                file.seek(self._bytes_read)
                (_, _, rows), end = journal.read_on(file.read(), self.notes)
        except OSError as problem:
            raise TracemergeError(f"Cannot read {self._path}: {problem.strerror}. Record it elsewhere.") from None
        self._bytes_read += end
        series = [
            (_SIGNALS.index(signal), sensor, int(number))
            for number, (sensor, signal) in self.notes.get("series", {}).items()
            if signal in _SIGNALS
        ]
        for rank, sensor, number in sorted(series):  # the best signals first
            own, one = rows[rows["series"] == number], self._integral(sensor)
            one.add(_SIGNALS[rank], (own["time"] - self._start_ns) / 1e9, own["value"])
            if sensor not in self._at_start_j and len(one.times) and one.times[-1] >= 0:
                self._at_start_j[sensor] = float(np.interp(0, one.times, one.joules))
