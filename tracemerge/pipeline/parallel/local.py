"""Worker processes on this machine.

multiprocessing would not do: forking is unsafe beside Arrow's threads, its other ways to start run the caller's script
again, and one worker that is killed for memory breaks a whole pool.
"""

import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from tracemerge.pipeline.parallel.memory import WORKER_BYTES
from tracemerge.pipeline.parallel.tasks import DIED, Task

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Worker:
    def __init__(self) -> None:
        self._temporary = TemporaryDirectory(prefix="tracemerge-")  # a killed worker cannot remove what it unpacked
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ONE_THREAD | os.environ | {"TMPDIR": self._temporary.name},
            process_group=0,  # Ctrl-C is for the driver, which then ends the worker and any nsys that it started
        )
        assert self._process.stdin and self._process.stdout
        self._tasks, self.replies = self._process.stdin, self._process.stdout

    def send(self, task: Task[Any]) -> None:
        with suppress(BrokenPipeError):  # its death shows in the reply
            pickle.dump(task, self._tasks)
            self._tasks.flush()

    def receive(self) -> Any:
        try:
            outcome = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            return DIED
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process:
            pass
        self._temporary.cleanup()


class Workers:
    """At most `jobs` processes, started when there is a task for them."""

    remote = False

    def __init__(self, jobs: int, budget: int) -> None:
        self._jobs, self._budget = jobs, budget
        self._workers: list[_Worker] = []

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        waiting = deque(enumerate(tasks))
        running: dict[_Worker, int] = {}
        with selectors.DefaultSelector() as selector:
            while waiting or running:
                while waiting and self._has_room(waiting[0][1], [tasks[number] for number in running.values()]):
                    if len(running) == len(self._workers):
                        self._workers.append(_Worker())
                    worker = next(one for one in self._workers if one not in running)
                    running[worker], task = waiting.popleft()
                    worker.send(task)
                    selector.register(worker.replies, selectors.EVENT_READ, worker)
                for key, _ in selector.select():
                    worker = key.data
                    selector.unregister(worker.replies)
                    if (outcome := worker.receive()) == DIED:
                        self._workers.remove(worker)
                        worker.close()
                    yield running.pop(worker), outcome

    def _has_room(self, task: Task[Any], running: Sequence[Task[Any]]) -> bool:
        """Say whether a task fits beside those that run. One that is larger than the budget runs alone."""
        needed = WORKER_BYTES * max(len(self._workers), len(running) + 1) + sum(t.memory for t in (task, *running))
        return not running or (len(running) < self._jobs and needed <= self._budget)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


def serve() -> None:
    """Run tasks until the driver is gone."""
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a library prints is no reply
        while task := pickle.load(sys.stdin.buffer):
            try:
                outcome = task()
            except OSError as problem:
                outcome = problem
            replies.write(pickle.dumps(outcome))
            replies.flush()
