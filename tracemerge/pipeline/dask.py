"""Run a merge's tasks on a Dask cluster whose workers share a file system with this process."""

import logging
import operator
import pickle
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

from tracemerge.model.errors import TracemergeError
from tracemerge.pipeline.pools import DIED, Task, is_disk_full
from tracemerge.version import exact_version

NO_WORKER_TIMEOUT_S = 300.0  # for a cluster with no workers; under Slurm they start after the scheduler
_LOOK_EVERY_S = 1.0
_SAME_SOFTWARE = "Start the scheduler and the workers from the environment that runs the merge."


@contextmanager
def connect(address: str, scratch: Path) -> Iterator["_Cluster"]:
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
    remote = parallel = True

    def __init__(self, client: Any, address: str, scratch: Path) -> None:
        self._client, self._address, self._scratch = client, address, scratch

    def run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        try:
            yield from self._run(tasks)
        except Exception as problem:
            if isinstance(problem, TracemergeError) or is_disk_full(problem):
                raise
            lost = isinstance(problem, CancelledError | OSError) or self._client.status != "running"
            raise TracemergeError(
                f"The Dask cluster at {self._address} failed: {' '.join(str(problem).split())}\n"
                + ("Check that it still runs." if lost else _SAME_SOFTWARE)
            ) from None

    def _run(self, tasks: Sequence[Task[Any]]) -> Iterator[tuple[int, Any]]:
        """Submit the tasks and yield their replies. Dask retries a lost worker's, up to `allowed-failures` times."""
        from distributed import KilledWorker

        name = f"tracemerge-{uuid4().hex}"  # Dask shares the results of equal keys between clients
        # In a partial, Dask does not search the arguments for futures and keys. The task travels as bytes, since a
        # worker with other code might fail to unpickle it before it could say so.
        calls = [partial(_on_worker, pickle.dumps(task), exact_version(), self._scratch) for task in tasks]
        futures = self._client.map(operator.call, calls, key=[(name, number) for number in range(len(tasks))])
        done: SimpleQueue[Any] = SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        for _ in futures:
            future = self._next_done(done)
            try:
                reply = future.result()
            except KilledWorker:
                reply = DIED
            future.release()  # or its worker would keep the rows
            yield future.key[1], reply

    def _next_done(self, done: SimpleQueue[Any]) -> Any:
        """Wait for a future to finish, but not for ever if the cluster has no worker."""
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


def _on_worker(task: bytes, version: str, scratch: Path) -> Any:
    """Check the worker, and run a task. A worker that is set up wrongly stops the merge, so that no host is lost."""
    if (own := exact_version()) != version:
        raise TracemergeError(f"{socket.gethostname()} has tracemerge {own}, not {version}. {_SAME_SOFTWARE}")
    if not scratch.is_dir():
        raise TracemergeError(
            f"The Dask worker on {socket.gethostname()} cannot see {scratch}. "
            "Put the inputs and the output on a file system that all workers share."
        )
    return pickle.loads(task)()
