"""Keep track of the trials that a process has been ordered to make, and of the one for which it is being held."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracemerge.model.replay import SITE
from tracemerge.replay.estimate.bursts import Timing
from tracemerge.replay.estimate.parameters import FIRST_S
from tracemerge.replay.estimate.plan import Trial
from tracemerge.replay.inject.protocol import WORK, Connection, Flag, Order, Records
from tracemerge.replay.inject.records import burst_times, slowing
from tracemerge.replay.problems import unable

_HANG_S = 5.0  # allowed for the repeats, beyond their planned length
_STUCK_S = 60.0  # allowed for all else in a trial, such as saving the memory
_LONGEST_TICK_S = 1.0  # in a longer one the job was suspended, or the library could not be heard


class Orders:
    """The orders that the library in one process has been given, by their number."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._count = 0
        self._cancelled: dict[int, Trial] = {}  # the library may have begun one before it heard
        self.waiting: dict[int, Trial] = {}
        self._batch_start = 0  # the number of the last order before the latest batch
        self.expired: Counter[int] = Counter()  # by key: how often its orders waited in vain

    @property
    def has_stragglers(self) -> bool:
        """Whether orders from before the latest batch still wait."""
        return any(number <= self._batch_start for number in self.waiting)

    def begin_batch(self) -> None:
        self._batch_start = self._count

    def give(self, trial: Trial, device: int, timing: Timing) -> None:
        self._count += 1
        self.waiting[self._count] = trial
        wanted = {
            Flag.COLD: trial.cold,
            Flag.WITH_PREVIOUS: trial.with_previous,
            Flag.RESET: trial.reset,
            Flag.NEEDS_MEMSET: trial.needs_memset,
            Flag.HOST_MEMORY_ALLOWED: trial.host_memory_allowed,
        }
        flags = sum(flag for flag, is_wanted in wanted.items() if is_wanted)
        order = Order(self._count, flags, *trial.site, device, skips=trial.skips, launch_s=trial.launch_s)
        self._connection.send(order._replace(**timing._asdict()))

    def take(self, number: int) -> Trial:
        """Remove the order that the library has begun."""
        return self.waiting.pop(number, None) or self._cancelled.pop(number)

    def note_expiry(self) -> None:
        self.expired.update({trial.site[0] for trial in self.waiting.values()})

    def cancel(self) -> None:
        self._connection.tell(Flag.CANCEL)
        self._cancelled |= self.waiting
        self.waiting = {}


@dataclass
class Hold:
    """One trial, from when the library stops the program until it lets it go on."""

    trial: Trial
    site: tuple[int, ...]  # where it is really made, which may be after other kernels than were ordered
    repeating: bool = False
    held_s: float = 0
    left_s: float = _STUCK_S  # on the watchdog
    records: list[Records] = field(default_factory=list)
    bursts: list[tuple[str, ...]] = field(default_factory=list)  # the fields of the `burst` events

    def begin_repeats(self, timing: Timing) -> None:
        """Set the watchdog for up to three bursts."""
        self.repeating = True
        self.left_s = _HANG_S + 3 * sum(timing) + 10 * self.trial.launch_s

    def end_repeats(self) -> None:
        self.repeating = False
        self.left_s = _STUCK_S

    def is_overdue(self, passed_s: float) -> bool:
        """Run the watchdog down by the time since the last call, and tell whether it has run out."""
        self.held_s += min(passed_s, _LONGEST_TICK_S)
        self.left_s -= min(passed_s, _LONGEST_TICK_S)
        return self.left_s < 0

    def rows(self) -> list[dict[str, Any]]:
        """Make the trial's rows of BURSTS or LONG_BURSTS, which lack its number and all that the sensor tells."""
        records = np.concatenate([np.zeros(0, WORK), *self.records])
        site = dict(zip(SITE, self.site, strict=True))
        rows = []
        for variant, after, last, quiet_start_ns, quiet_end_ns in self.bursts:
            own = records[(records["correlation"] > int(after)) & (records["correlation"] <= int(last))]
            if not len(own):
                raise unable("subscribe", "it gave no records of a burst")
            row = site | burst_times(own, self.site[0])
            row |= {"quiet_start_ns": int(quiet_start_ns), "quiet_end_ns": int(quiet_end_ns)}
            if self.trial.long:
                row["slowing"] = slowing(own, self.site[0], FIRST_S)
            else:
                row |= {"variant": variant, "with_previous": self.trial.with_previous, "reset": self.trial.reset}
            rows.append(row)
        return rows
