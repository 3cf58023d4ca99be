"""Run a program as if nothing stood between it and its caller."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Self

from tracemerge.model.errors import TracemergeError

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class NotStartedError(TracemergeError):
    """The program could not be run. `status` is what a shell would give."""

    def __init__(self, program: str, problem: OSError) -> None:
        self.status = 127 if isinstance(problem, FileNotFoundError) else 126
        remedy = f"Write ./{program}." if "/" not in program and Path(program).exists() else "Check its path."
        remedy = "Check that it is an executable file." if self.status == 126 else remedy
        super().__init__(f"Cannot run {program}: {problem.strerror}. {remedy}")


class Relay:
    """While it is entered, signals go to the program instead of ending the recorder.

    A signal sent to the whole process group, such as Ctrl-C, has reached the program already, and a second one could
    cut its clean-up short. Nothing tells the two cases apart, so a witness waits in the group: if the signal killed
    it too, it went to everyone.
    """

    def __init__(self, always_interrupt: bool = False) -> None:
        self._always = (signal.SIGINT,) if always_interrupt else ()  # scripts start background jobs with it ignored
        self.ending: int | None = None  # the first signal that asked us to end
        self._program: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []
        self._busy = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _PASSED:
                # What nohup ignores stays ignored.
                if signal.getsignal(number) not in (signal.SIG_IGN, None) or number in self._always:
                    self._handlers[number] = signal.signal(number, self._caught)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._dismiss_witness()

    def start(self, command: Sequence[str], environment: Mapping[str, str], **options: Any) -> int:
        self._busy = True
        try:
            if self._handlers:
                self._dismiss_witness()
                self._post_witness()
            # Launchers hand their ranks open descriptors. Our own close on exec.
            self._program = subprocess.Popen(command, env=environment, close_fds=False, **options)
            for number in self._waiting:  # they came before the program did
                self._program.send_signal(number)
            self._waiting.clear()
        finally:
            self._busy = False
        return self._program.pid

    def wait(self) -> int:
        """The exit status, or minus the signal that killed the program."""
        assert self._program
        # Signals may land on a sampling thread, and their handlers run only when this one wakes.
        waiter = threading.Thread(target=self._program.wait, daemon=True)
        waiter.start()
        while waiter.is_alive():
            waiter.join(0.5)
        status, self._program = self._program.returncode, None
        return status

    def pause(self, seconds: float | None) -> None:
        """Sleep, for ever by default, unless a signal asks us to end."""
        deadline = time.monotonic() + (seconds if seconds is not None else float("inf"))
        while not self.ending and (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, 0.25))

    def _caught(self, number: int, frame: FrameType | None) -> None:
        if number in _ENDING:
            self.ending = self.ending or number
        if not self._program and not self._busy:
            return
        self._waiting.append(number)
        if self._busy:
            return
        self._busy = True
        try:
            while self._waiting:
                self._pass_on(self._waiting.pop(0))
        finally:
            self._busy = False

    def _pass_on(self, number: int) -> None:
        to_all = False
        if self._witness:
            with suppress(subprocess.TimeoutExpired):
                to_all = self._witness.wait(0.1) == -number
                self._dismiss_witness()
                self._post_witness()
        with suppress(ProcessLookupError):
            program = self._program
            if program and program.returncode is None and not (to_all and os.getpgid(program.pid) == os.getpgrp()):
                os.kill(program.pid, number)

    def _post_witness(self) -> None:
        with suppress(OSError):  # with no shell, every signal is passed on
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def _dismiss_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
            self._witness = None


def exit_like(status: int) -> NoReturn:
    """End this process the way that the program ended."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)
