"""Energy counters wrap, step back and start again. Recordings hold what they counted."""

import time
from collections.abc import Callable

from tracemerge.model import text
from tracemerge.recorder.sensors.meter import Meter

_MOST_W = 20_000  # more than any one sensor covers
_SLACK_S = 0.2  # a counter may move in steps this far apart


class Counter:
    """Turns raw joules into a total that never falls. An interval that cannot be known adds nothing, and warns."""

    def __init__(self, meter: Meter, range_j: float | None, now: Callable[[], float] = time.monotonic) -> None:
        self._meter, self._range_j, self._now = meter, range_j, now
        self._last: tuple[float, float] | None = None
        self._total_j = self._lost_s = self._watts = 0.0

    def update(self, raw_j: float, restarted: bool = False) -> float | None:
        """None where there is no sound reading."""
        now = self._now()
        if self._last is None:
            self._last, self._total_j = (now, raw_j), raw_j
            return self._total_j
        elapsed_s, step_j = now - self._last[0], raw_j - self._last[1]
        most_j = _MOST_W * (elapsed_s + _SLACK_S)
        if step_j < 0 and self._range_j and step_j + self._range_j <= min(most_j, self._range_j / 2):
            step_j += self._range_j
        elif -min(most_j / 10, raw_j) < step_j < 0 and elapsed_s < 1 and not restarted:
            self._meter.warn(
                "counter_step",
                f"The energy counter of {self._meter.label} stepped back slightly. Those readings were left out, "
                "which blurs the moments around them but loses no energy.",
            )
            return None
        self._last = now, raw_j
        # After a long silence it may have gone round unseen.
        lapped = self._range_j and elapsed_s > 1 and self._watts * elapsed_s > self._range_j / 2
        if restarted or lapped or not 0 <= step_j <= most_j:
            self._lost_s += elapsed_s
            self._meter.warn(
                "counter_reset",
                f"The energy counter of {self._meter.label} started again, jumped, or wrapped by an unknown amount. "
                f"Its energy for {text.seconds(self._lost_s)} is missing from it. Record again if that matters.",
            )
            return None
        self._total_j += step_j
        self._watts = step_j / max(elapsed_s, _SLACK_S / 10)
        return self._total_j
