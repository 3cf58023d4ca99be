"""Run the user's program, forwarding signals to it and passing on its exit status."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from types import FrameType
from typing import Any, NoReturn, Self

from tracemerge.model.errors import TracemergeError

_Process = subprocess.Popen[bytes]
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class NotStartedError(TracemergeError):
    """The program could not be run. `status` is what a shell would give."""

    def __init__(self, program: str, problem: OSError) -> None:
        self.status = 127 if isinstance(problem, FileNotFoundError) else 126
        if self.status == 126:
            remedy = "Check that it is an executable file."
        else:
            remedy = f"Write ./{program}." if "/" not in program and Path(program).exists() else "Check its path."
        super().__init__(f"Cannot run {program}: {problem.strerror}. {remedy}")


class SignalForwarder:
    """Starts programs, and while it is entered forwards signals to them instead of ending this process.

    A signal sent to the whole process group, such as Ctrl-C, has reached the program already, and a second one could
    cut its clean-up short. Nothing tells the two cases apart, so an idle shell waits in the group as a probe: if the
    signal killed it too, it went to everyone. Waiting for that takes a thread, since a handler that waited would never
    catch up with a signal that is sent again and again.
    """

    def __init__(self, always_interrupt: bool = False) -> None:
        """With `always_interrupt`, SIGINT is caught even if it was ignored, as it is in a script's background jobs."""
        self._always = (signal.SIGINT,) if always_interrupt else ()
        self.stop_signal: int | None = None  # the first signal that asked us to end
        self._program: _Process | None = None
        self._group_probe: _Process | None = None
        self._handlers: dict[int, Any] = {}  # those that ours replaced
        self._early: list[int] | None = None  # while the program is being started, the signals that come meanwhile
        # Each signal with its program, and at last None. Only this kind of queue may be used in a signal's handler.
        self._caught: SimpleQueue[tuple[int, _Process] | None] = SimpleQueue()
        self._forwarder = threading.Thread(target=self._forward_all, daemon=True)
        self._probe_lock = threading.Lock()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _FORWARDED:
                # What nohup ignores stays ignored.
                if signal.getsignal(number) not in (signal.SIG_IGN, None) or number in self._always:
                    self._handlers[number] = signal.signal(number, self._handle)
        self._forwarder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._caught.put(None)
        self._forwarder.join()
        self._stop_group_probe()

    def start(self, command: Sequence[str], environment: Mapping[str, str], **options: Any) -> int:
        """Start a program, and return its pid. The options are those of `subprocess.Popen`."""
        self._early = []
        try:
            if self._handlers:
                with self._probe_lock:
                    self._restart_group_probe()
            # Launchers hand their ranks open descriptors. Our own close on exec.
            self._program = subprocess.Popen(command, env=environment, close_fds=False, **options)
            for number in self._early:
                self._program.send_signal(number)
        finally:
            self._early = None
        return self._program.pid

    def wait(self) -> int:
        """Wait for the program. Return its exit status, or minus the signal that killed it."""
        assert self._program
        # Signals may land on a sampling thread, and their handlers run only when this one wakes.
        waiter = threading.Thread(target=self._program.wait, daemon=True)
        waiter.start()
        while waiter.is_alive():
            waiter.join(0.5)
        status, self._program = self._program.returncode, None
        return status

    def running(self) -> bool:
        return bool(self._program and self._program.poll() is None)

    def pause(self, seconds: float | None) -> None:
        """Sleep, for ever by default, unless a signal asks us to end."""
        deadline = time.monotonic() + (seconds if seconds is not None else float("inf"))
        while not self.stop_signal and (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, 0.25))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number in _ENDING:
            self.stop_signal = self.stop_signal or number
        if self._program:
            self._caught.put((number, self._program))
        elif self._early is not None:
            self._early.append(number)

    def _forward_all(self) -> None:
        """Send on each signal that the program has not had. Those that come during one wait count once."""
        while first := self._caught.get():
            sent_to_group = self._wait_for_group_signal()
            batch = [first, *(self._caught.get() for _ in range(self._caught.qsize()))]
            for number, program in dict.fromkeys(filter(None, batch)):
                with suppress(ProcessLookupError):
                    has_had_it = number == sent_to_group and os.getpgid(program.pid) == os.getpgrp()
                    if program.returncode is None and not has_had_it:
                        os.kill(program.pid, number)
            if None in batch:
                return

    def _wait_for_group_signal(self) -> int | None:
        """Return the signal that has killed the probe, or does so within a moment."""
        with self._probe_lock, suppress(subprocess.TimeoutExpired):
            if self._group_probe:
                status = self._group_probe.wait(0.1)
                self._restart_group_probe()
                return -status
        return None

    def _restart_group_probe(self) -> None:
        self._stop_group_probe()
        with suppress(OSError):  # with no shell, every signal is passed on
            self._group_probe = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def _stop_group_probe(self) -> None:
        if self._group_probe:
            self._group_probe.kill()
            self._group_probe.communicate()
            self._group_probe = None


def exit_like(status: int) -> NoReturn:
    """End this process the way that the program ended."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)
