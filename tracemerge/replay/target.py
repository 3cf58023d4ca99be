"""Measure one process on one GPU: observe it as it runs by itself, order trials, and observe it again."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tracemerge.model.replay import SKIPS, Skip
from tracemerge.replay.estimate.plan import Trial
from tracemerge.replay.inject.protocol import Connection, Records
from tracemerge.replay.inject.records import WarmUp
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.orders import Hold, Orders
from tracemerge.replay.problems import kernel_failed, restore_failed, unable

_FIRST_WINDOW_S, _WINDOW_S, _BETWEEN_WINDOWS_S = 1.5, 1.0, 12.0
_SETTLING_S = 0.25  # after a trial, the clock and the caches are not yet the program's own
_MOST_WAITING, _FEW_WAITING = 24, 12  # orders are planned in batches
_FIRST_TRIAL_S = 0.15  # a guess, until some have been made
_STRAGGLING_S = 0.5  # of the program's work, for which new orders wait until old ones have been served
_MOST_UNSEEN = 0.03  # of the time in the windows: kernels that ran only outside them, from which another is opened
_LONGEST_WINDOW_S = 4.0
_EXPIRY_S = 2.0  # of the program's work with no order served, after which it must have moved on to other kernels
_MOST_OTHERS_S = 0.1  # of other processes' kernels on the GPU, from one window to the next


@dataclass
class Process:
    """One of the program's processes that has loaded the library. Its devices are known by their ordinal."""

    connection: Connection
    orders: Orders
    uuids: dict[int, str] = field(default_factory=dict)
    warm_ups: dict[int, WarmUp] = field(default_factory=lambda: defaultdict(WarmUp))
    shares_with: str | None = None  # who else can write to its GPU memory


@dataclass
class Round:
    """A window in which the program runs by itself, and the trials from then until the next window."""

    start_ns: int  # of the window
    window_s: float
    window: list[Records] | None = field(default_factory=list)  # the work in it. None once it has closed
    phase_s: float = 0  # since the window opened, or since it closed
    unserved_s: float = 0  # since the last trial
    unseen_s: float = 0  # of kernels that no window has shown
    others_s: float = 0  # of other processes' kernels on the GPU


class Target:
    """The process and the GPU that are being measured. Its methods raise a TracemergeError if that cannot go on."""

    def __init__(self, process: Process, device: int, measurements: Measurements, restore: bool) -> None:
        self.process, self._device, self._measurements, self._restore = process, device, measurements, restore
        self._clock = measurements.clock
        self._round = Round(self._clock.time_ns(), _WINDOW_S if measurements.observed else _FIRST_WINDOW_S)
        self._active_at = self._clock.monotonic()  # when work or a trial last ended
        self._failed_to_drain = False  # in the last trial
        self._trial_s = _FIRST_TRIAL_S  # how long the last few have held the program
        self.hold: Hold | None = None

    @property
    def idle_s(self) -> float:
        return 0 if self.hold else self._clock.monotonic() - self._active_at

    @property
    def has_company(self) -> bool:
        """Whether other processes of the program have used the GPU in this round."""
        return self._round.others_s > _MOST_OTHERS_S

    def take_work(self, records: Records) -> None:
        if np.any((records["device"] != self._device) & (records["is_kernel"] > 0)):
            self.process.shares_with = "other GPUs"
        if self.hold:
            self.hold.records.append(records)
        own = records[(records["device"] == self._device) & (records["start_ns"] >= self._round.start_ns)]
        if not len(own):
            return
        self._active_at = self._clock.monotonic()
        if self.has_company:
            self._round.window = None
            raise unable("crowded")
        if self._round.window is not None and not self.hold:
            self._round.window.append(own)
        elif self._round.window is None:
            self._round.unseen_s += self._measurements.unseen_s(own)

    def take_others_work(self, records: Records) -> None:
        """Count what another process ran on the same GPU."""
        kernels = records[(records["is_kernel"] > 0) & (records["start_ns"] >= self._round.start_ns)]
        self._round.others_s += (kernels["end_ns"] - kernels["start_ns"]).sum() / 1e9

    def take_event(self, kind: str, number: int, *fields: str) -> None:
        """Follow a trial. inject/protocol.py lists the events."""
        hold = self.hold
        if kind == "holding":
            trial = self.process.orders.take(number)
            self.hold = Hold(trial, (trial.site[0], *map(int, fields)))
        elif not hold:  # the watchdog has given it up
            return
        elif kind == "repeating":
            hold.begin_repeats(self._measurements.timing(hold.trial))
        elif kind == "repeated":
            hold.end_repeats()
        elif kind == "burst":
            hold.bursts.append(fields)
        elif kind == "fault":
            raise kernel_failed(self.give_up("fault"), f"faulted when it was repeated ({fields[0]})")
        elif kind == "overflow":
            what = "changed far more memory when it was repeated than before, and more than could be put back"
            raise kernel_failed(self.give_up("overflow"), what)
        elif kind == "unrestored":
            raise restore_failed(fields[0])
        elif kind == "released":
            self._end_trial(hold, fields[0])

    def _end_trial(self, hold: Hold, outcome: str) -> None:
        self.hold = None
        self._round.unserved_s = 0
        self._active_at = self._clock.monotonic()
        if outcome == "undrained" and self._failed_to_drain:
            raise unable("undrained")
        self._failed_to_drain = outcome == "undrained"
        if outcome == "measured" and not self.has_company:
            self._measurements.add_trial(hold.trial, hold.rows())
            self._trial_s += (hold.held_s - self._trial_s) / 4
        elif outcome == "surveyed":
            self._order(hold.trial)
        elif outcome in SKIPS:
            self._measurements.note_refusal(hold.trial.site, outcome)
        if self._round.window is not None:  # the library began the order just before it was cancelled
            self._begin_round()

    def run_watchdog(self, passed_s: float) -> None:
        if self.hold and self.hold.is_overdue(passed_s):
            what = "hung when it was repeated" if self.hold.repeating else "could not be repeated"
            raise kernel_failed(self.give_up("hang"), what)

    def give_up(self, why: Skip) -> str:
        """Drop the current trial, and never repeat its kernel again. Return that kernel's short name."""
        assert self.hold
        key, self.hold = self.hold.site[0], None
        return self._measurements.skip(key, why)

    def advance(self, passed_s: float) -> bool:
        """Count time in which the program was at work, and take the next step. Return whether there is enough."""
        current, measurements = self._round, self._measurements
        measurements.spent_s += passed_s
        current.phase_s += passed_s
        if not self.hold:
            current.unserved_s += passed_s
        if measurements.time_is_up:
            self.close_window()
            return not self._begin_long_bursts()
        if current.window is not None:
            if not self.hold and current.phase_s > current.window_s:
                self.close_window()
        elif current.unserved_s > _EXPIRY_S:
            self.process.orders.note_expiry()
            self._begin_round()
        elif current.unseen_s > _MOST_UNSEEN * measurements.observed_s and measurements.left_s > 3 * current.window_s:
            self._begin_round(min(2 * current.window_s, _LONGEST_WINDOW_S))  # it was shorter than the program's step
        elif current.phase_s > _BETWEEN_WINDOWS_S and measurements.left_s > 3 * _WINDOW_S:
            self._begin_round()
        elif self._wants_orders() and not self._order_more():
            return not self._begin_long_bursts()
        return False

    def _wants_orders(self) -> bool:
        """A model's first layers would serve new orders without end, and the program never reach its optimizer."""
        orders = self.process.orders
        is_straggling = orders.has_stragglers and self._round.unserved_s < _STRAGGLING_S
        return len(orders.waiting) <= min(_FEW_WAITING, self._most_waiting() - 1) and not is_straggling

    def _most_waiting(self) -> int:
        """Orders are served as the program comes to them, not the most useful first, so all must fit in the time."""
        return min(_MOST_WAITING, math.ceil(self._measurements.left_s / self._trial_s) + 1)

    def _order_more(self) -> bool:
        """Give the next orders. Return False once all trials that are worth making have been made."""
        peers = self.process.shares_with or ("other GPUs" if self._measurements.communicates else None)
        if self._restore and peers:
            raise unable("shared", peers)
        orders = self.process.orders
        pending = list(orders.waiting.values())
        if self.hold:
            pending.append(self.hold.trial)
        trials = self._measurements.next_trials(pending, orders.expired, self._most_waiting() - len(orders.waiting))
        if trials:
            orders.begin_batch()
        for trial in trials or ():
            self._order(trial)
        return trials is None or bool(trials or pending)

    def _order(self, trial: Trial) -> None:
        self.process.orders.give(trial, self._device, self._measurements.timing(trial))

    def _begin_long_bursts(self) -> bool:
        if not self._measurements.begin_long_bursts():
            return False
        self.process.orders.cancel()
        self._round.phase_s = self._round.unserved_s = 0
        return True

    def _begin_round(self, window_s: float = _WINDOW_S) -> None:
        self.process.orders.cancel()
        self._round = Round(self._clock.time_ns() + round(_SETTLING_S * 1e9), window_s, phase_s=-_SETTLING_S)
        self._active_at = self._clock.monotonic()

    def close_window(self) -> None:
        if self._round.window:
            self._measurements.add_window(np.concatenate(self._round.window))
        self._round.window = None
        self._round.phase_s = self._round.unserved_s = 0
