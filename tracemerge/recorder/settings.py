"""What to record."""

import math
from dataclasses import dataclass

from tracemerge.model.errors import TracemergeError

FASTEST_S = 1e-3


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...] = ()  # as --device takes them; none means all
    interval_s: float | None = None  # by default each sensor's own
    tail_s: float | None = None  # by default the slowest sensor's delay
    duration_s: float | None = None
    rotate_s: float | None = None  # how often to start a new file
    activity: bool = False
    traced: bool = False  # single kernels are timed, so a sensor that can tell them apart is read faster

    def __post_init__(self) -> None:
        for name, value, least in (
            ("interval", self.interval_s, FASTEST_S),
            ("tail", self.tail_s, 0),
            ("duration", self.duration_s, FASTEST_S),
            ("rotate", self.rotate_s, 1),
        ):
            if value is not None and not (math.isfinite(value) and value >= least):
                raise TracemergeError(f"--{name} {value:g} is out of range. Give seconds, at least {least:g}.")

    def power_period_s(self, default_s: float) -> float:
        """Return the polling period for a signal of power or energy."""
        return self.interval_s or default_s

    @property
    def state_period_s(self) -> float:
        """The period for temperature, clocks and the like, which cost more to read and change slowly."""
        return min(max(self.interval_s or 0.25, 0.1), 60)
