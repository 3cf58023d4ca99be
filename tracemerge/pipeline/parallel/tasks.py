"""Tasks, and what becomes of those that fail, wherever they run."""

import errno
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tracemerge.export.folder import NO_ROOM
from tracemerge.model.errors import TracemergeError, is_out_of_memory

Value = TypeVar("Value")


@dataclass(frozen=True)
class Failure:
    reason: str  # with the remedy
    died: bool = False  # the process that ran the task
    cause: str = ""  # the statement that raised, which is the same for hosts that fail alike


DIED = Failure("The process that worked on it died, most likely for lack of memory. Give it more.", died=True)


@dataclass(frozen=True)
class Task(Generic[Value]):
    work: Callable[[], Value]  # can be pickled, and can run twice
    memory: int  # an estimate, in bytes

    def __call__(self) -> Value | Failure:
        """Run the work. An error becomes a Failure, so that other hosts go on; only a full disk is raised."""
        try:
            return self.work()
        except Exception as problem:
            if is_out_of_memory(problem):
                return DIED
            if isinstance(problem, TracemergeError):
                return Failure(str(problem), cause=_raised_at(problem))
            if cannot_write(problem):
                raise
            reason = f"It met an unexpected {type(problem).__name__}: {problem}. Merge it alone to see where."
            return Failure(reason, cause=_raised_at(problem))


def _raised_at(problem: Exception) -> str:
    frame = traceback.extract_tb(problem.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"


def cannot_write(problem: Exception) -> bool:
    return isinstance(problem, OSError) and problem.errno in (*NO_ROOM, errno.EROFS)


class Pool(Protocol):
    remote: bool  # whether the driver should leave all reading to it

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        """Run the tasks, and yield each one's position and what it returned, or DIED, in any order."""


class InProcess:
    remote = False

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        return ((number, task()) for number, task in enumerate(tasks))


def outcomes(pool: Pool, tasks: Sequence[Task[Value]]) -> Iterator[tuple[int, Value | Failure]]:
    """Run the tasks. One whose process died gets another try alone, since a neighbour may have taken the memory."""
    lost = []
    for number, outcome in pool.run(tasks):
        if isinstance(outcome, Failure) and outcome.died:
            lost.append(number)
        else:
            yield number, outcome
    for number in sorted(lost):
        yield from ((number, outcome) for _, outcome in pool.run([tasks[number]]))
