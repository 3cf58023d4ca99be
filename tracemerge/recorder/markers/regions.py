"""Markers for Python programs: `region`, and the files that it writes to.

Each entry into a region is a span, which goes straight into its slot in a mapped file. So there is no buffer to flush
and no thread, and what was marked outlives SIGKILL, `os._exit` and exec. `region` is written for speed, as it may run
millions of times.
"""

import atexit
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from itertools import count
from pathlib import Path
from threading import RLock, get_native_id, local
from time import time_ns
from typing import Any, NamedTuple, TypeVar, cast

from tracemerge.formats import marks

_SLOT_BITS = 13  # the file is mapped in segments of 8,192 slots
_SLOT_MASK = (1 << _SLOT_BITS) - 1
_SPAN_BYTES, _write_span = marks.SPAN.size, marks.SPAN.pack_into
_SPAN_WORDS = _SPAN_BYTES // 8  # a segment is viewed as 64-bit words, of which a span's second is its end
_SEGMENT_BYTES = marks.SPAN.size << _SLOT_BITS
_CACHED_NAMES = 65_536  # programs that put a counter in their names must not grow for ever
Function = TypeVar("Function", bound=Callable[..., Any])


class Store:
    """Writes one process's marks. `names` and `segments` are caches for the fast path, which `prepare` fills."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.names: dict[str, int] = {}
        self.segments: dict[int, memoryview] = {}
        self.slots = count(marks.HEADER.size // marks.SPAN.size)
        self._name_numbers = count()
        self._lock = RLock()
        self._spans_file = self._names_file = -1
        self._stopped = False

    def prepare(self, name: str, slot: int) -> tuple[int, memoryview] | None:
        """Return the name's number and the slot's segment, opening the files on first use. None after a failure."""
        with self._lock:
            if self._stopped:
                return None
            try:
                if self._spans_file < 0:
                    self._open()
                return self._store_name(name), self._map_segment(slot >> _SLOT_BITS)
            except OSError as problem:
                self._give_up(problem)
                return None

    def note_exit(self) -> None:
        self._write_to_header(marks.EXITED_AT, time_ns().to_bytes(8, sys.byteorder))

    def close(self) -> None:
        """Close the files. Spans that are open keep their segments, and can still be ended."""
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Close the files without taking the lock, which a forked child may have inherited held."""
        self._stopped = True
        self.names.clear()
        self.segments.clear()
        for descriptor in (self._spans_file, self._names_file):
            with suppress(OSError):
                os.close(descriptor)
        self._spans_file = self._names_file = -1

    def _open(self) -> None:
        stem = Path(self.folder) / f"{os.getpid()}-{time_ns()}"
        self._names_file = os.open(f"{stem}.names", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._spans_file = os.open(f"{stem}.spans", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        os.write(
            self._spans_file, marks.HEADER.pack(marks.MAGIC, marks.FORMAT, os.getpid(), marks.boot_id().encode(), 0, 0)
        )

    def _store_name(self, name: str) -> int:
        if name not in self.names:
            text = str(name).replace("\0", " ").encode(errors="replace") + b"\0"
            while text:
                text = text[os.write(self._names_file, text) :]
            if len(self.names) >= _CACHED_NAMES:
                self.names.clear()
            self.names[name] = next(self._name_numbers)
        return self.names[name]

    def _map_segment(self, number: int) -> memoryview:
        if number not in self.segments:
            # Claim the blocks first: on a full disk, a store into a hole would kill the program.
            os.posix_fallocate(self._spans_file, number * _SEGMENT_BYTES, _SEGMENT_BYTES)
            mapped = mmap.mmap(self._spans_file, _SEGMENT_BYTES, offset=number * _SEGMENT_BYTES)
            self.segments = {number: memoryview(mapped).cast("q")}
        return self.segments[number]

    def _write_to_header(self, offset: int, value: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._spans_file, value, offset)

    def _give_up(self, problem: OSError) -> None:
        self._write_to_header(marks.CUT_SHORT_AT, (1).to_bytes(4, sys.byteorder))
        self.abandon()
        message = f"tracemerge: cannot store markers in {self.folder} ({problem.strerror}). The program goes on.\n"
        with suppress(OSError):
            os.write(2, os.fsencode(message))


class _Thread(local):
    def __init__(self) -> None:
        self.id = get_native_id()  # kept, since it is a system call


class _TaskSpan(NamedTuple):
    store: Store
    slot: int
    segment: memoryview
    outer: "_TaskSpan | None"


# A new task starts with a copy of its creator's context, and so inside its creator's region.
_last_in_task: ContextVar[_TaskSpan | None] = ContextVar("tracemerge.region", default=None)
_thread = _Thread()
_forks = 0  # counts up in a forked child, which must leave its parent's open spans alone
# A store for each recorder that this process runs under. The last is the innermost, and gets the marks.
stores = [Store(folder)] if (folder := os.environ.get(marks.ENV)) else []


class region:
    """Mark a region, in a `with` statement or as a decorator. It does nothing when no recorder runs.

    Args:
        name: The region's name. Regions nest within each thread and each asyncio task.
        wait: Blocks until the GPU has finished, as `torch.cuda.synchronize` does. It is called before the region opens
            and before it closes, so that the region holds its own GPU work and no other.
    """

    __slots__ = ("_name", "_open", "_wait")

    def __init__(self, name: str, wait: Callable[[], object] | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f'a region needs a name, as in region("solve"), not {name!r}')
        self._name, self._wait = name, wait
        # One object may be entered many times. By task or thread, this holds the latest span that is open: its segment,
        # the word for its end, the count of forks, and the same for the span before it.
        self._open: dict[object, Any] = {}

    def __enter__(self) -> None:
        if not stores:
            return
        if self._wait:
            self._wait()
        store, thread = stores[-1], _thread.id
        slot = next(store.slots)
        try:
            name, segment = store.names[self._name], store.segments[slot >> _SLOT_BITS]
        except KeyError:
            if not (prepared := store.prepare(self._name, slot)):
                return
            name, segment = prepared
        task, role, outer = _current_task(), marks.REGION, 0
        if task is not None:
            role, outer = marks.TASK_REGION, _enter_in_task(store, slot, segment)
        slot &= _SLOT_MASK
        owner = task or thread
        self._open[owner] = segment, slot * _SPAN_WORDS + 1, _forks, self._open.get(owner)
        fence = marks.FENCED if self._wait else marks.UNSTATED
        _write_span(segment, slot * _SPAN_BYTES, time_ns(), 0, thread, name, role, fence, 0, 0, outer)

    def __exit__(self, *error: object) -> None:
        if not self._open:
            return
        if (owner := _current_task() or _thread.id) not in self._open:  # a generator may be finished by another owner
            owner = next(iter(self._open))
        segment, end, forks, earlier = self._open.pop(owner)
        if earlier:
            self._open[owner] = earlier
        if forks != _forks:  # the span is the parent's
            return
        try:
            if self._wait:
                self._wait()
        finally:
            segment[end] = time_ns()

    def __call__(self, function: Function) -> Function:
        import inspect

        name, wait = self._name, self._wait

        def marked(*arguments: Any, **options: Any) -> Any:
            with region(name, wait):
                return function(*arguments, **options)

        async def marked_coroutine(*arguments: Any, **options: Any) -> Any:
            with region(name, wait):
                return await function(*arguments, **options)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator returns before it runs: put `with region(...)` inside it, or around its loop")
        return cast("Function", wraps(function)(marked_coroutine if inspect.iscoroutinefunction(function) else marked))


def _current_task() -> object:
    """Return the running asyncio task, or the loop while it runs a callback, or else None."""
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)  # absent until it has been imported
    if running_loop is None or (loop := running_loop()) is None:
        return None
    return sys.modules["asyncio"].current_task(loop) or loop


def _enter_in_task(store: Store, slot: int, segment: memoryview) -> int:
    """Note a task's new span, and return the slot of the innermost one that is still open around it, or 0."""
    outer = _last_in_task.get()  # it may be of another recording, or have its end already
    while outer and (outer.store is not store or outer.segment[(outer.slot & _SLOT_MASK) * _SPAN_WORDS + 1]):
        outer = outer.outer
    _last_in_task.set(_TaskSpan(store, slot, segment, outer))
    return outer.slot if outer else 0


def _after_fork() -> None:
    global _thread, _forks
    _thread, _forks = _Thread(), _forks + 1
    for store in stores:
        store.abandon()
    stores[:] = [Store(store.folder) for store in stores]


def _at_exit() -> None:
    for store in stores:
        store.note_exit()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
