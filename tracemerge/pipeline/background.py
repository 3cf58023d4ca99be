"""Run work that waits for the disk or for Arrow in threads, beside work that needs the interpreter."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

_Value = TypeVar("_Value")
_THREADS = 3  # for the calls, the trace and the tables


class Background:
    """Jobs that have all ended when the `with` block has. The first one's error is then raised."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._jobs: list[Future[Any]] = []

    def start(self, function: Callable[..., _Value], *arguments: Any) -> Future[_Value]:
        self._jobs.append(self._threads.submit(function, *arguments))
        return self._jobs[-1]

    def after_all(self, function: Callable[[], _Value]) -> Future[_Value]:
        """Start a job once all those before it have succeeded."""
        earlier = list(self._jobs)

        def wait_and_run() -> _Value:
            for job in earlier:
                job.result()
            return function()

        return self.start(wait_and_run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._threads.shutdown(cancel_futures=failure is not None)
        for job in () if failure else self._jobs:
            job.result()
