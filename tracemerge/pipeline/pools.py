"""Run a merge's tasks: in this process, or in as many worker processes as cores and memory allow.

The workers are our own, since multiprocessing would not do: forking is unsafe beside Arrow's threads, its other ways to
start run the caller's script again, and one worker that is killed for memory breaks a whole pool.
"""

import errno
import os
import pickle
import re
import selectors
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import pandas as pd

from tracemerge.export.folder import NO_ROOM
from tracemerge.formats.atomic import scratch_folder
from tracemerge.model import hide_numeric_warnings
from tracemerge.model.capture import Capture
from tracemerge.model.columns.blocks import cores
from tracemerge.model.errors import TracemergeError, is_out_of_memory
from tracemerge.readers import Group
from tracemerge.readers.memory import group_limits, machine_bytes

Value = TypeVar("Value")
# A worker takes about a second to start, so less input than this is merged sooner without any.
_FEW_FILES, _FEW_BYTES = 16, 256 << 20
_WORKER_BYTES = 300 << 20  # the memory of a process with the libraries loaded
_USABLE_SHARE = 0.8  # of the available memory
# The bytes of memory that a merge takes, set above what benchmarks/shapes.py and benchmarks/serving.py measure.
_PER_FILE_BYTE, _PER_COMPRESSED_BYTE, _PER_ROW, _PER_REQUEST = 6, 60, 300, 1500
_COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".parquet", ".nsys-rep", ".qdrep")
_SERVE = f"""
import sys
_, strings, *sys.path[:] = sys.argv
import pandas
pandas.set_option("mode.string_storage", strings)  # as in the process whose tables it gets
from {__name__} import serve
serve()
"""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Failure:
    """What a task returns in place of raising, so that the other hosts go on."""

    reason: str  # with the remedy
    cause: str = ""  # the line of code that raised, which is the same for hosts that fail alike


DIED = Failure("The process that worked on it died, most likely for lack of memory. Give it more.")


@dataclass(frozen=True)
class Task(Generic[Value]):
    work: Callable[[], Value]  # it can be pickled, and can run twice
    memory: int  # an estimate, in bytes

    def __call__(self) -> Value | Failure:
        """Run the work. Only a full disk is raised, since that is no one host's trouble."""
        try:
            return self.work()
        except Exception as problem:
            if is_out_of_memory(problem):
                return DIED
            if is_disk_full(problem):
                raise
            frame = traceback.extract_tb(problem.__traceback__)[-1]
            reason = str(problem)
            if not isinstance(problem, TracemergeError):
                reason = f"It met an unexpected {type(problem).__name__}: {problem}. Merge it alone to see where."
            return Failure(reason, cause=f"{frame.filename}:{frame.lineno}")


def is_disk_full(problem: Exception) -> bool:
    """Say whether an error means that nothing more can be written: the disk is full, or has turned read-only."""
    return isinstance(problem, OSError) and problem.errno in (*NO_ROOM, errno.EROFS)


class Pool(Protocol):
    remote: bool  # whether it runs on other machines, to which all reading should then be left
    parallel: bool  # whether it runs several tasks at once

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        """Run the tasks, and yield each one's position and what it returned, or DIED, in any order."""


def pool_for(
    groups: Sequence[Group], jobs: int | None, scheduler: str | None, scratch: Path
) -> AbstractContextManager[Pool]:
    """Choose where to merge these files, as --jobs and --scheduler say, or else by their number and size."""
    if jobs is not None and jobs < 1:
        raise TracemergeError(f"--jobs takes the number of hosts to merge at once, which is 1 or more, not {jobs}.")
    if scheduler is not None:
        if jobs is not None:
            raise TracemergeError("--jobs is for this machine, and --scheduler for a cluster. Give one of them.")
        from tracemerge.pipeline.dask import connect

        return connect(scheduler, scratch)
    return local_pool([group.paths for group in groups], jobs)


def local_pool(inputs: Sequence[Sequence[Path]], jobs: int | None = None) -> AbstractContextManager[Pool]:
    """Give a pool on this machine for these groups of files: `jobs` processes, or as many as are worth starting."""
    if jobs is None:
        is_small = len(inputs) <= _FEW_FILES and sum(map(memory_for_files, inputs)) <= _FEW_BYTES
        jobs = 1 if is_small else cores()
    return nullcontext(InProcess()) if jobs == 1 else closing(Workers(jobs, memory_budget()))


def run_tasks(pool: Pool, tasks: Sequence[Task[Value]]) -> Iterator[tuple[int, Value | Failure]]:
    """Run the tasks. One whose process died gets another try alone, since a neighbour may have taken the memory."""
    died = []
    for number, reply in pool.run(tasks):
        if reply == DIED:
            died.append(number)
        else:
            yield number, reply
    for number in sorted(died):
        for _, reply in pool.run([tasks[number]]):
            yield number, reply


def memory_for_files(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += path.stat().st_size * (_PER_COMPRESSED_BYTE if path.suffix in _COMPRESSED else _PER_FILE_BYTE)
    return total


def memory_for_capture(capture: Capture) -> int:
    rows = sum(map(len, (capture.work, capture.ranges, capture.calls, capture.readings)))
    return _PER_ROW * rows + _PER_REQUEST * len(capture.requests)


def memory_budget(root: Path = Path("/")) -> int:
    """Return the bytes that tasks may use: a share of what is available, or of what Slurm or a container allows."""
    available = machine_bytes()
    with suppress(OSError):
        if found := re.search(rb"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_bytes()):
            available = int(found[1]) << 10
    return int(_USABLE_SHARE * min([available, *group_limits(root)]))


class InProcess:
    remote = parallel = False

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        return ((number, task()) for number, task in enumerate(tasks))


class Workers:
    """At most `jobs` processes, each started when there is a task for it, that together stay within `budget` bytes."""

    remote, parallel = False, True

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
                    if (reply := worker.receive()) == DIED:
                        self._workers.remove(worker)
                        worker.close()
                    yield running.pop(worker), reply

    def _has_room(self, task: Task[Any], running: Sequence[Task[Any]]) -> bool:
        """Say whether a task fits beside those that run. One that is larger than the budget runs alone."""
        processes = max(len(self._workers), len(running) + 1)
        needed = _WORKER_BYTES * processes + task.memory + sum(other.memory for other in running)
        return not running or (len(running) < self._jobs and needed <= self._budget)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _Worker:
    """A process that runs `serve`. Tasks and replies travel as pickles through its standard input and output."""

    def __init__(self) -> None:
        self._held = ExitStack()
        temporary = self._held.enter_context(scratch_folder())  # a killed worker cannot remove what it unpacked
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, pd.get_option("mode.string_storage"), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ONE_THREAD | os.environ | {"TMPDIR": str(temporary)},
            process_group=0,  # Ctrl-C is for this process, which then ends the worker and any nsys that it started
        )
        assert self._process.stdin and self._process.stdout
        self._tasks, self.replies = self._process.stdin, self._process.stdout

    def send(self, task: Task[Any]) -> None:
        with suppress(BrokenPipeError):  # its death shows in the reply
            pickle.dump(task, self._tasks)
            self._tasks.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            return DIED
        if isinstance(reply, OSError):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process:  # leaving it closes the pipes, and waits
            pass
        self._held.close()


def serve() -> None:
    """Be a worker: run tasks until the process that sends them is gone."""
    hide_numeric_warnings()
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a library prints is no reply
        while task := pickle.load(sys.stdin.buffer):
            try:
                reply = task()
            except OSError as problem:
                reply = problem
            replies.write(pickle.dumps(reply))
            replies.flush()
