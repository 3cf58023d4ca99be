"""Supervise one run of the program: choose the process to measure, pass its messages on, and end it if need be."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tracemerge import text
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.program import SignalForwarder
from tracemerge.replay.inject.protocol import Connection, Flag, Listener, Records
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.orders import Orders
from tracemerge.replay.problems import Reached, RunSpoiled, unable
from tracemerge.replay.target import Process, Target

_TICK_S = 0.02
_LONGEST_TICK_S = 5.0  # in a longer one the job was suspended
_PAUSED_S = 0.5  # with no work, after which time is not counted
_IDLE_S = 2.0  # with no work, after which another process may be measured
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
        self._measurements, self._listener, self._program, self._say = measurements, listener, program, say
        self._clock, self._restore = measurements.clock, restore
        self._not_before = self._clock.monotonic() + start_after_s

        self._processes: dict[Connection, Process] = {}
        self._target: Target | None = None
        self._done = False  # the program is left alone from now on
        self.problem: TracemergeError | None = None  # why it is, unless there is enough
        self.reached = Reached.NOTHING

    def supervise(self, pid: int, stop: bool, progress: Callable[[str], None]) -> int | None:
        """Return the program's exit status once it has ended, or None if it was ended here.

        With `stop`, it is ended as soon as replay is done with it.
        """
        before, has_said = self._clock.monotonic(), False
        try:
            while self._program.running():
                self._receive(_TICK_S)
                now = self._clock.monotonic()
                self._advance(min(now - before, _LONGEST_TICK_S))
                before = now
                progress(self._progress())
                if isinstance(self.problem, RunSpoiled) or (stop and self._can_stop()):
                    self._end(pid)
                    return None
                if self.problem and not has_said:
                    self._say(f"Replay has stopped, and the program runs on. {self.problem}")
                    has_said = True
            while self._receive(0):
                pass
            self._let_go()  # of any process that the program leaves behind
            self._leave_target()
        except BaseException:
            self._end(pid)
            raise
        return self._program.wait()

    def _can_stop(self) -> bool:
        return self._done and not (self._target and self._target.hold) and not self._program.stop_signal

    def _progress(self) -> str:
        if self._done:
            return "Waiting for the program to end"
        return self._measurements.progress() if self._target else "Waiting for the program's warm-up to end"

    def _receive(self, timeout_s: float) -> bool:
        """Handle the messages that have arrived. Return whether there were any."""
        any_came = False
        for connection, message in self._listener.messages(timeout_s):
            any_came = True
            if connection not in self._processes:
                self._processes[connection] = Process(connection, Orders(connection))
            try:
                if isinstance(message, list):
                    self._take_event(self._processes[connection], *message)
                else:
                    self._take_work(self._processes[connection], message[message["end_ns"] > message["start_ns"]])
            except TracemergeError as problem:
                self._stop_for(problem)
        return any_came

    def _take_work(self, process: Process, records: Records) -> None:
        may_start = self._clock.monotonic() >= self._not_before
        if len(records):
            self.reached = max(self.reached, Reached.START if may_start else Reached.WORK)
        if self._target and self._target.process is process:
            self._target.take_work(records)
            return
        for device in np.unique(records["device"]).tolist():
            on_device, gpu = records[records["device"] == device], process.uuids.get(device)
            if self._target:
                if gpu == self._measurements.gpu and not self._done:
                    self._target.take_others_work(on_device)
            elif not self._done:
                is_warm = process.warm_ups[device].is_over(on_device)
                if is_warm and may_start and gpu and self._measurements.use_gpu(gpu):
                    self._target = Target(process, device, self._measurements, self._restore)
                    self.reached = Reached.STEADY_WORK

    def _take_event(self, process: Process, kind: str, *fields: str) -> None:
        target = self._target if self._target and self._target.process is process else None
        if kind == "opened":
            self.reached = max(self.reached, Reached.CUDA)
            if self._done:
                process.connection.tell(Flag.FINISH)
        elif kind == "kernel":
            self._measurements.catalogue.add_kernel(*fields)
        elif kind == "transfer":
            self._measurements.catalogue.add_transfer(*fields)
        elif kind == "device":
            process.uuids[int(fields[0])] = fields[1]
        elif kind == "shared":
            process.shares_with = "another process"
        elif kind == "unable":
            raise unable(*fields[:2])
        elif target and kind == "closed":
            if target.hold and target.hold.repeating and not self.problem and not self._program.stop_signal:
                name = text.printable(target.give_up("fault"))
                self._say(
                    f"The program's process died while the kernel '{name}' was repeated. It is skipped from now on."
                )
            self._leave_target()
        elif target:
            target.take_event(kind, int(fields[0]), *fields[1:])

    def _leave_target(self) -> None:
        if self._target:
            self._target.close_window()
            self._target.process.orders.cancel()
        self._target = None

    def _advance(self, passed_s: float) -> None:
        """Let the time since the last call pass. Time in which the GPU has no work is not spent."""
        if self._program.stop_signal and not self._done:  # it may need its time to save its state
            self._let_go()
        if not (target := self._target):
            return
        try:
            target.run_watchdog(passed_s)
            if self._done:
                return
            if target.idle_s > _IDLE_S and target.has_company:  # as when a parent waits for its child
                self._leave_target()
            elif target.idle_s <= _PAUSED_S and target.advance(passed_s):
                self._measurements.complete = True
                self._let_go()
        except TracemergeError as problem:
            self._stop_for(problem)

    def _stop_for(self, problem: TracemergeError) -> None:
        is_spoiled = isinstance(problem, RunSpoiled)
        if is_spoiled and self._target:  # at once, lest a handler for SIGTERM save its spoiled state
            _send(signal.SIGKILL, self._target.process.connection.pid)
        if is_spoiled or not self.problem:
            self.problem = problem
        self._measurements.complete = False
        self._let_go()

    def _let_go(self) -> None:
        self._done = True
        for connection in self._listener.connections:
            connection.tell(Flag.FINISH)

    def _end(self, pid: int) -> None:
        """End the program and its CUDA processes, which a launcher or a shell would leave running."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            pids = {connection.pid for connection in self._listener.connections}
            for own in pids | {pid} if self._program.running() else pids:
                _send(number, own)
            deadline = self._clock.monotonic() + _GRACE_S
            while (self._program.running() or self._listener.connections) and self._clock.monotonic() < deadline:
                list(self._listener.messages(_TICK_S))
        self._program.wait()


def _send(number: signal.Signals, pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
