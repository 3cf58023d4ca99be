"""Run tasks on a Dask cluster whose workers share a file system with the driver."""

import logging
import operator
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

from tracemerge import __version__
from tracemerge.model.errors import TracemergeError
from tracemerge.pipeline.parallel.tasks import DIED, Task, cannot_write

NO_WORKER_TIMEOUT_S = 300.0  # for a cluster with no workers; under Slurm they start after the scheduler
_LOOK_EVERY_S = 1.0
_SAME_SOFTWARE = "Start the scheduler and the workers from the environment that runs the merge."


@contextmanager
def connected(address: str, scratch: Path) -> Iterator["_Cluster"]:
    """Connect to a scheduler, by its address or by the file that `dask scheduler --scheduler-file` writes."""
    try:
        from distributed import Client
    except ImportError:
        raise TracemergeError("--scheduler needs Dask. Install it with:\n  pip install 'tracemerge[cluster]'") from None
    is_file = "://" not in address and Path(address).is_file()
    if not is_file and ":" not in address:  # given no address, Dask would start a cluster; given no file, wait for one
        raise TracemergeError(f"--scheduler '{address}' is neither a scheduler file nor like tcp://HOST:8786.")
    try:
        where: dict[str, Any] = {"scheduler_file" if is_file else "address": address}
        client = Client(**where, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as problem:
        raise TracemergeError(
            f"Cannot reach a Dask scheduler at {address}: {problem}. Give the address that `dask scheduler` printed."
        ) from None
    with ExitStack() as stack:
        log = logging.getLogger("distributed.client")  # it prints tracebacks of a lost scheduler, which we report
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        stack.enter_context(client)  # closing it cancels the tasks that have not begun
        yield _Cluster(client, address, scratch)


class _Cluster:
    remote = True

    def __init__(self, client: Any, address: str, scratch: Path) -> None:
        self._client, self._address, self._scratch = client, address, scratch

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        try:
            yield from self._run(tasks)
        except Exception as problem:
            if isinstance(problem, TracemergeError) or cannot_write(problem):
                raise
            lost = isinstance(problem, CancelledError | OSError) or self._client.status != "running"
            raise TracemergeError(
                f"The Dask cluster at {self._address} failed: {' '.join(str(problem).split())}\n"
                + ("Check that it still runs." if lost else _SAME_SOFTWARE)
            ) from None

    def _run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        """Submit the tasks and yield their outcomes. Dask retries a lost worker's, up to `allowed-failures` times."""
        from distributed import KilledWorker

        name = f"tracemerge-{uuid4().hex}"  # Dask shares the results of equal keys between clients
        # In a partial, a task's arguments are not searched for futures and keys.
        calls = [partial(_on_worker, task, __version__, self._scratch) for task in tasks]
        futures = self._client.map(operator.call, calls, key=[(name, number) for number in range(len(tasks))])
        done: SimpleQueue[Any] = SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        for _ in futures:
            future = self._next(done)
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = DIED
            future.release()  # or its worker would keep the rows
            yield future.key[1], outcome

    def _next(self, done: SimpleQueue[Any]) -> Any:
        had_workers = time.monotonic()
        while True:
            try:
                return done.get(timeout=_LOOK_EVERY_S)
            except Empty:
                if self._has_workers():
                    had_workers = time.monotonic()
                elif time.monotonic() - had_workers > NO_WORKER_TIMEOUT_S:
                    raise TracemergeError(
                        f"The Dask scheduler at {self._address} has had no worker for {NO_WORKER_TIMEOUT_S:.0f} s. "
                        "Start some with `dask worker`, or merge without --scheduler."
                    ) from None

    def _has_workers(self) -> bool:
        try:
            return self._client.status == "running" and bool(self._client.nthreads())
        except (OSError, AttributeError):  # the scheduler is gone, as the futures will say
            return False


def _on_worker(task: Task[Any], version: str, scratch: Path) -> Any:
    """Run a task after checking the worker. One that is set up wrongly stops the merge, or it would lose hosts."""
    if version != __version__:
        raise TracemergeError(f"{socket.gethostname()} has tracemerge {__version__}, not {version}. {_SAME_SOFTWARE}")
    if not scratch.is_dir():
        raise TracemergeError(
            f"The Dask worker on {socket.gethostname()} cannot see {scratch}. "
            "Put the inputs and the output on a file system that all workers share."
        )
    return task()
