"""Follow one trial while the program is held for it: time it for the watchdog, and collect its bursts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracemerge.model.replay import SITE
from tracemerge.replay.estimate.parameters import FIRST_S
from tracemerge.replay.estimate.plan import Trial
from tracemerge.replay.inject.protocol import WORK, Records
from tracemerge.replay.inject.records import burst_of, slowing
from tracemerge.replay.problems import unable

_HANG_S, _STUCK_S = 5.0, 60.0  # for the repeats, beyond their planned length; for all else in a trial
_LONGEST_TICK_S = 1.0  # in a longer one the job was suspended, or the library could not be heard


@dataclass
class Hold:
    trial: Trial
    site: tuple[int, ...]  # where it was really made
    repeating: bool = False
    left_s: float = _STUCK_S
    records: list[Records] = field(default_factory=list)
    bursts: list[tuple[str, ...]] = field(default_factory=list)  # the fields of the `burst` events

    def begin_repeats(self, burst_s: float) -> None:
        """Start the watchdog for up to three bursts, each of which takes `burst_s` with its idle times."""
        self.repeating, self.left_s = True, _HANG_S + 3 * burst_s + 10 * self.trial.launch_s

    def end_repeats(self) -> None:
        self.repeating, self.left_s = False, _STUCK_S

    def is_overdue(self, passed_s: float) -> bool:
        """Count the time that has passed since the last call."""
        self.left_s -= min(passed_s, _LONGEST_TICK_S)
        return self.left_s < 0

    def rows(self) -> list[dict[str, Any]]:
        """Make the trial's rows of BURSTS or LONG_BURSTS, which lack its number and all that the sensor tells."""
        records, rows = np.concatenate([np.zeros(0, WORK), *self.records]), []
        for variant, after, last, quiet_start_ns, quiet_end_ns in self.bursts:
            own = (records["correlation"] > int(after)) & (records["correlation"] <= int(last))
            if not (times := burst_of(records[own], None if variant == "evictions" else self.site[0])):
                raise unable("subscribe", "it gave no records of a burst")
            quiet = {"quiet_start_ns": int(quiet_start_ns), "quiet_end_ns": int(quiet_end_ns)}
            way = {"variant": variant, "with_previous": self.trial.with_previous}
            rows.append(dict(zip(SITE, self.site, strict=True)) | times | quiet | way)
            if self.trial.long:
                rows[-1]["slowing"] = slowing(records[own], self.site[0], FIRST_S)
        return rows
