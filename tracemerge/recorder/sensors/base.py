"""What all families of sensors share: the types that their probes return, and the handling of energy counters."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracemerge import text
from tracemerge.model.codes import Code
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import SensorKind

Readings = Iterable[tuple[str, int, float]]  # signal, Unix ns, value in SI units
_INTERRUPTED_NS = 15_000_000  # a call that took longer has no good time, and is made again
_NOTED = ("id", "vendor", "name", "index", "pci_bus_id", "driver", "uuid")  # of a GPU, in a journal
_MOST_W = 20_000  # more than any one sensor covers
_SLACK_S = 0.2  # a counter may move in steps this far apart


@dataclass
class Poll:
    """One call, repeated. It may raise anything: that leaves a gap."""

    name: str
    period_s: float
    read: Callable[[], Readings]


@dataclass(frozen=True)
class Gpu:
    id: str  # unique among all hosts
    vendor: str
    name: str
    index: int
    pci_bus_id: str | None
    driver: str | None
    uuid: str | None = None  # as profilers write it
    aliases: tuple[str, ...] = ()  # other names that select it, such as those of its MIG instances
    ordinal: int | None = None  # the runtime's number for it when no list hides any GPU, if that is known

    def as_notes(self) -> dict[str, Any]:
        """Describe it as a journal holds it."""
        notes = {name: getattr(self, name) for name in _NOTED}
        return notes if self.ordinal is None else notes | {"hip_index": self.ordinal}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> "Gpu":
        return cls(**{name: notes[name] for name in _NOTED}, ordinal=notes.get("hip_index"))


@dataclass
class LiveSensor:
    """A sensor of this host and how to poll it, or a GPU with no sensor of its own (`kind` is None)."""

    id: str
    name: str
    kind: SensorKind | None
    polls: list[Poll] = field(default_factory=list)
    gpu: Gpu | None = None
    covers: tuple[str, ...] = ()  # ids of GPUs
    mates: tuple[str, ...] = ()  # PCI addresses at which it may cover a GPU that only another rank sees
    inside: str | None = None  # the id of a sensor that includes this one
    delay_s: float = 0.2  # how long its readings take to follow the load
    pids: Callable[[], Iterable[int]] | None = None  # the processes that use the GPU now
    # The latest warning of each code. Polls add to it as they go.
    warnings: dict[str, Caveat] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"GPU {self.gpu.index} ({self.name})" if self.gpu else self.id

    def warn(self, code: Code, message: str) -> None:
        self.warnings[code] = Caveat(code, message)


@dataclass
class ProbeResult:
    family: str
    sensors: list[LiveSensor] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # what is not here, why, and how to get it


def timed_poll(signal: str, period_s: float, read: Callable[[], Any], scale: float = 1) -> Poll:
    """Make a poll that stamps a value with the middle of the call that read it. None is no reading."""

    def poll() -> Readings:
        for _ in range(2):
            before, value, after = time.time_ns(), read(), time.time_ns()
            if after - before < _INTERRUPTED_NS:
                break
        return () if value is None else ((signal, (before + after) // 2, value * scale),)

    return Poll(signal, period_s, poll)


class EnergyCounter:
    """Turns a raw counter, which may wrap at `range_j`, step back or start again, into a total that never falls.

    An interval whose energy cannot be known adds nothing, and gives a warning.
    """

    def __init__(self, sensor: LiveSensor, range_j: float | None, now: Callable[[], float] = time.monotonic) -> None:
        self._sensor, self._range_j, self._now = sensor, range_j, now
        self._last: tuple[float, float] | None = None  # the time and the raw joules
        self._total_j = self._lost_s = self._watts = 0.0

    def update(self, raw_j: float, restarted: bool = False) -> float | None:
        """Take a raw reading, and return the total so far, or None if the reading cannot be trusted."""
        now = self._now()
        if self._last is None:
            self._last, self._total_j = (now, raw_j), raw_j
            return self._total_j
        elapsed_s, step_j = now - self._last[0], raw_j - self._last[1]
        most_j = _MOST_W * (elapsed_s + _SLACK_S)
        if step_j < 0 and self._range_j and step_j + self._range_j <= min(most_j, self._range_j / 2):
            step_j += self._range_j  # it has wrapped
        elif -min(most_j / 10, raw_j) < step_j < 0 and elapsed_s < 1 and not restarted:
            self._sensor.warn(
                "counter_step",
                f"The energy counter of {self._sensor.label} stepped back slightly. Those readings were left out, "
                "which blurs the moments around them but loses no energy.",
            )
            return None
        self._last = now, raw_j
        # After a long silence it may have gone round unseen.
        wrapped_unseen = self._range_j and elapsed_s > 1 and self._watts * elapsed_s > self._range_j / 2
        if restarted or wrapped_unseen or not 0 <= step_j <= most_j:
            self._lost_s += elapsed_s
            self._sensor.warn(
                "counter_reset",
                f"The energy counter of {self._sensor.label} started again, jumped, or wrapped by an unknown amount. "
                f"Its energy for {text.seconds(self._lost_s)} is missing from it. Record again if that matters.",
            )
            return None
        self._total_j += step_j
        self._watts = step_j / max(elapsed_s, 2e-3)
        return self._total_j
