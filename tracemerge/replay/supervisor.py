"""Supervise one run of the program: wait out its warm-up, observe it, order trials, and end it if one hangs."""

import os
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np

from tracemerge import text
from tracemerge.model.errors import TracemergeError
from tracemerge.model.replay import Skip
from tracemerge.recorder.program import SignalForwarder
from tracemerge.replay.estimate.plan import Trial
from tracemerge.replay.hold import Hold
from tracemerge.replay.inject import protocol
from tracemerge.replay.inject.protocol import Connection, Listener, Records
from tracemerge.replay.inject.records import WarmUp
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.problems import KernelFailed, RunSpoiled, unable, unrestored

_TICK_S = 0.02
_FIRST_WINDOW_S, _WINDOW_S, _BETWEEN_WINDOWS_S = 1.5, 1.0, 12.0
_SETTLING_S = 0.25  # after a trial, the clock and the caches are not yet the program's own
_QUEUED, _REPLANNED = 24, 12  # orders are planned in batches
_EXPIRY_S = 2.0  # of the program's work with no order served, after which it must have moved on
_PAUSED_S, _IDLE_S = 0.5, 2.0  # with no work, after which time is not counted, and another process may be measured
_LONGEST_TICK_S = 5.0  # in a longer one the job was suspended
_MOST_OTHERS_S = 0.1  # of other processes' kernels on the GPU, from one window to the next
_GRACE_S = 5.0  # between asking a process to end and killing it


class Supervisor:
    """One process and one of its GPUs are measured at a time: the first whose warm-up is over."""

    def __init__(
        self,
        measurements: Measurements,
        listener: Listener,
        program: SignalForwarder,
        say: Callable[[str], None],
        *,
        restore: bool,
        start_after_s: float,
    ) -> None:
        self._found, self._listener, self._program, self._say = measurements, listener, program, say
        self._restore, self._not_before = restore, time.monotonic() + start_after_s
        self.phase: Literal["warming up", "observing", "repeating", "done"] = "warming up"
        self.connected = self.traced = self.started = self.observed = False
        self.problem: TracemergeError | None = None
        self._warm_ups: dict[tuple[Connection, int], WarmUp] = defaultdict(WarmUp)
        self._uuids: dict[tuple[Connection, int], str] = {}
        self._sharing: dict[Connection, str] = {}
        self._process: Connection | None = None
        self._device = self._number = self._window_start_ns = self._undrained = 0
        self._window: list[Records] = []
        self._orders: dict[int, Trial] = {}
        self._cancelled: dict[int, Trial] = {}
        self._missed: Counter[int] = Counter()
        self._hold: Hold | None = None
        self._phase_s = self._unserved_s = self._others_s = self._active_at = 0.0

    def supervise(self, pid: int, stop: bool, progress: Callable[[str], None]) -> int | None:
        """Return the program's exit status once it has ended, or None if it was ended here."""
        before, said = time.monotonic(), False
        try:
            while self._program.running():
                self._receive(_TICK_S)
                now = time.monotonic()
                self._advance(min(now - before, _LONGEST_TICK_S))
                before = now
                progress(self._found.progress(self.phase))
                stopping = stop and self.phase == "done" and not self._hold and not self._program.stop_signal
                if stopping or isinstance(self.problem, RunSpoiled):
                    self._end(pid)
                    return None
                if self.problem and not said:
                    self._say(f"Replay has stopped, and the program runs on. {self.problem}")
                    said = True
            while self._receive(0):
                pass
            self._let_go()  # of any process that the program leaves behind
            self._close_window()
        except BaseException:
            self._end(pid)
            raise
        return self._program.wait()

    def _receive(self, timeout_s: float) -> bool:
        any_came = False
        for connection, message in self._listener.messages(timeout_s):
            any_came = True
            try:
                if isinstance(message, list):
                    self._event(connection, *message)
                else:
                    self._work(connection, message[message["end_ns"] > message["start_ns"]])
            except TracemergeError as problem:
                self._finish(problem)
        return any_came

    def _work(self, connection: Connection, records: Records) -> None:
        self.traced |= bool(len(records))
        self.started |= time.monotonic() >= self._not_before
        if connection is self._process:
            self._own_work(connection, records)
            return
        for device in np.unique(records["device"]).tolist():
            on_device, gpu = records[records["device"] == device], self._uuids.get((connection, device))
            if self.phase != "warming up":
                kernels = on_device[(on_device["key"] != 0) & (on_device["start_ns"] >= self._window_start_ns)]
                self._others_s += (kernels["end_ns"] - kernels["start_ns"]).sum() / 1e9 * (gpu == self._found.gpu)
                continue
            is_over = self._warm_ups[connection, device].is_over(on_device)
            if is_over and self.started and gpu and self._found.use_gpu(gpu):
                self._process, self._device = connection, device
                self._observe(0)

    def _own_work(self, connection: Connection, records: Records) -> None:
        own = (records["device"] == self._device) & (records["start_ns"] >= self._window_start_ns)
        if np.any((records["device"] != self._device) & (records["key"] != 0)):
            self._sharing[connection] = "other GPUs"
        self._active_at = time.monotonic() if own.any() else self._active_at
        if self._hold:
            self._hold.records.append(records)
        if own.any() and self._others_s > _MOST_OTHERS_S and self.phase != "done":
            self._window = []
            raise unable("crowded")
        if own.any() and self.phase == "observing" and not self._hold:
            self._window.append(records[own])

    def _event(self, connection: Connection, kind: str, *fields: str) -> None:
        if kind == "opened":
            self.connected = True
            if self.phase == "done":
                connection.tell(protocol.FINISH)
        elif kind == "kernel":
            self._found.name_kernel(int(fields[0]), fields[1], fields[2])
        elif kind == "device":
            self._uuids[connection, int(fields[0])] = fields[1]
        elif kind == "shared":
            self._sharing[connection] = "another process"
        elif kind == "unable":
            raise unable(*fields[:2])
        elif connection is self._process and kind == "closed":
            self._closed()
        elif connection is self._process:
            self._trial_event(kind, int(fields[0]), *fields[1:])

    def _trial_event(self, kind: str, number: int, *fields: str) -> None:
        hold = self._hold
        if kind == "holding":
            trial = self._orders.pop(number, None) or self._cancelled.pop(number)
            self._hold = Hold(trial, (trial.site[0], *map(int, fields)))
        elif not hold:  # the watchdog has ended it
            return
        elif kind == "repeating":
            hold.begin_repeats(sum(self._found.timing(hold.trial)))
        elif kind == "repeated":
            hold.end_repeats()
        elif kind == "burst":
            hold.bursts.append(fields)
        elif kind == "fault":
            self._kernel_failed("fault", f"faulted when it was repeated ({fields[0]})")
        elif kind == "unrestored":
            raise unrestored(fields[0])
        else:
            self._hold, self._unserved_s, self._active_at = None, 0, time.monotonic()
            self._released(hold, fields[0])
            if self.phase == "observing":  # the order was taken just before it was cancelled
                self._observe(_SETTLING_S)

    def _released(self, hold: Hold, outcome: str) -> None:
        if outcome == "waits" or outcome == "unlaunchable":
            self._found.refused(hold.site[0], "waits" if outcome == "waits" else "unlaunchable")
        self._undrained = self._undrained + 1 if outcome == "undrained" else 0
        if self._undrained > 1:
            raise unable("undrained")
        if self._others_s <= _MOST_OTHERS_S:
            self._found.add_trial(hold.trial, hold.rows())

    def _closed(self) -> None:
        if self._hold and self._hold.repeating and not self.problem and not self._program.stop_signal:
            name = text.printable(self._found.skip(self._hold.site[0], "fault"))
            self._say(f"The program's process died while the kernel '{name}' was repeated. It is skipped from now on.")
        self._leave_process()

    def _leave_process(self) -> None:
        """Wait for the next process whose warm-up is over."""
        self._close_window()
        self._cancel()
        self._process = self._hold = None
        self.phase = "done" if self.phase == "done" else "warming up"

    def _advance(self, passed_s: float) -> None:
        """Count the time, and move to the next phase. Time in which the GPU has no work does not count."""
        if self._hold and self._hold.is_overdue(passed_s):
            self._kernel_failed(
                "hang", "hung when it was repeated" if self._hold.repeating else "could not be repeated"
            )
        if self._program.stop_signal and self.phase != "done":  # it may need its time to save its state
            self._let_go()
        idle_s = 0 if self._hold else time.monotonic() - self._active_at
        if self.phase in ("warming up", "done"):
            return
        if idle_s > _PAUSED_S:
            if idle_s > _IDLE_S and self._others_s > _MOST_OTHERS_S:  # as when a parent waits for its child
                self._leave_process()
            return
        self._found.spend(passed_s)
        self._phase_s += passed_s
        self._unserved_s += 0 if self._hold else passed_s
        try:
            if self._found.time_is_up:
                self._close_window()
                self._enough()
            elif self.phase == "observing":
                if not self._hold and self._phase_s > (_WINDOW_S if self._found.observed else _FIRST_WINDOW_S):
                    self._close_window()
                    self.phase, self._phase_s, self._unserved_s = "repeating", 0, 0
            elif self._unserved_s > _EXPIRY_S or self._phase_s > _BETWEEN_WINDOWS_S:
                self._missed.update({trial.site[0] for trial in self._orders.values() if self._unserved_s > _EXPIRY_S})
                self._observe(_SETTLING_S)
            elif len(self._orders) <= _REPLANNED:
                self._order()
        except TracemergeError as problem:
            self._finish(problem)

    def _order(self) -> None:
        assert self._process
        peers = self._sharing.get(self._process) or ("other GPUs" if self._found.communicates else None)
        if self._restore and peers:
            raise unable("shared", peers)
        pending = [*self._orders.values(), *([self._hold.trial] if self._hold else [])]
        trials = self._found.next_trials(pending, self._missed, _QUEUED - len(self._orders))
        for trial in trials or ():
            self._number += 1
            self._orders[self._number] = trial
            flags = trial.cold * protocol.COLD | trial.with_previous * protocol.WITH_PREVIOUS
            flags |= trial.host_memory_allowed * protocol.HOST_MEMORY_ALLOWED
            seconds = trial.launch_s, *self._found.timing(trial)
            self._process.order(self._number, flags, trial.site, self._device, seconds)
        if trials == [] and not pending:
            self._enough()

    def _enough(self) -> None:
        """Go on to the long bursts if any are wanted, or else stop."""
        if self._found.begin_long_bursts():
            self._cancel()
            self.phase, self._phase_s, self._unserved_s = "repeating", 0, 0
        else:
            self._finish(None)

    def _cancel(self) -> None:
        assert self._process
        self._process.tell(protocol.CANCEL)
        self._cancelled, self._orders = self._cancelled | self._orders, {}

    def _observe(self, settling_s: float) -> None:
        self._cancel()
        self.phase, self._phase_s, self._others_s, self._window = "observing", -settling_s, 0, []
        self._window_start_ns, self._active_at = time.time_ns() + round(settling_s * 1e9), time.monotonic()

    def _close_window(self) -> None:
        if self._window:
            self._found.add_window(np.concatenate(self._window))
            self.observed = True
        self._window = []

    def _kernel_failed(self, skip: Skip, what: str) -> None:
        assert self._hold and self._process
        name = self._found.skip(self._hold.site[0], skip)
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL)
        self._hold = None
        self._finish(KernelFailed(f"The kernel '{text.printable(name)}' {what}, so the program was ended."))

    def _finish(self, problem: TracemergeError | None) -> None:
        """Stop because of a problem, or else because there is enough."""
        self.problem = problem if isinstance(problem, RunSpoiled) else self.problem or problem
        self._found.complete = self.problem is None
        self._let_go()

    def _let_go(self) -> None:
        """Leave the program alone from now on."""
        self.phase = "done"
        for connection in self._listener.connections:
            connection.tell(protocol.FINISH)

    def _end(self, pid: int) -> None:
        """End the program and its CUDA processes, which a launcher or a shell would leave running."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            for own in {*[pid] * self._program.running(), *(one.pid for one in self._listener.connections)}:
                with suppress(ProcessLookupError):
                    os.kill(own, number)
            deadline = time.monotonic() + _GRACE_S
            while (self._program.running() or self._listener.connections) and time.monotonic() < deadline:
                list(self._listener.messages(_TICK_S))
        self._program.wait()
