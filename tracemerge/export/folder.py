"""An output folder whose files appear whole or not at all, and in which only our own files are ever replaced."""

import errno
import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tracemerge.formats import manifest
from tracemerge.formats.atomic import scratch_folder
from tracemerge.model.errors import TracemergeError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FROM_CALLBACK = "The progress callback raised this."  # a note on an exception
_SAMPLED_BYTES = 1 << 22
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def staging_folder(folder: Path, kind: str = "merge") -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files take the place of `folder`'s files of this kind."""
    with cleanup_on_signal(), writing_to(folder):
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            work = ExitStack()
            try:
                (stage := work.enter_context(scratch_folder(folder)) / "new").mkdir()
                yield stage
                with _holding_signals():
                    _publish(stage, folder, kind)
            finally:
                with _holding_signals():
                    work.close()
        finally:
            _remove_if_empty(created)


@contextmanager
def writing_to(place: Path, remedy: str = "name another folder") -> Iterator[None]:
    """Turn a failure to write in `place` into a TracemergeError. Any other OSError passes through as it is."""
    try:
        yield
    except OSError as problem:
        if problem.filename is None:  # from a file that is already open
            ours = problem.errno in (*NO_ROOM, errno.EROFS, errno.EIO, errno.ESTALE)
        else:
            file = Path(str(problem.filename))
            ours = file in (place, *place.parents) or file.resolve().is_relative_to(place.resolve())
        if not ours or FROM_CALLBACK in getattr(problem, "__notes__", ()):
            raise
        advice = f"Make room, or {remedy}" if problem.errno in NO_ROOM else f"Check it, or {remedy}"
        raise TracemergeError(f"Cannot write to {place}: {problem.strerror}. {advice}.") from None


def cleanup_on_signal() -> AbstractContextManager[None]:
    """Turn signals that would end the process on the spot into SystemExit, so that temporary files are removed."""
    fatal = [number for number in _STOPS if signal.getsignal(number) is signal.SIG_DFL]
    return _handling(fatal, lambda number: sys.exit(128 + number))


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], Any]) -> Iterator[None]:
    """Handle these signals within the block. Only the main thread can."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:  # None: set outside Python, so it could not be put back
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _: handler(number)))
        yield


@contextmanager
def _holding_signals() -> Iterator[None]:
    """Put off a signal to stop until the block has ended."""
    held: list[int] = []
    try:
        with _handling(_STOPS, held.append):
            yield
    finally:
        for number in held[:1]:
            signal.raise_signal(number)


def _publish(stage: Path, folder: Path, kind: str) -> None:
    """Move the staged files into the folder, whose manifest says which of its files are ours to replace."""
    kinds = manifest.read(folder)
    new = {str(path.relative_to(stage)): [_fingerprint(path)] for path in sorted(stage.rglob("*")) if path.is_file()}
    listed = kinds.get(kind, {})
    old = {name: marks for name, marks in listed.items() if _is_unchanged(folder, name, marks)}
    for name in new:
        if name not in old and (blocker := _in_the_way(folder, name)):
            why = "has changed since tracemerge wrote it" if name in listed else "is not this command's output"
            raise TracemergeError(f"{blocker} {why}, so it is not replaced. Move it, or name another folder.")

    # The manifest first lists the old and the new files, so that a rerun can replace either if this process is killed.
    both, final = stage.with_name("both.json"), stage.with_name("final.json")
    for path, files in ((both, {name: old.get(name, []) + new.get(name, []) for name in old | new}), (final, new)):
        manifest.write(kinds | {kind: files}, path)
    # All the old files leave before a new one arrives, so the folder never mixes two results.
    moves = [(folder / name, stage.with_name("old") / name) for name in old]
    moves += [(stage / name, folder / name) for name in new]
    try:
        with ExitStack() as undo:
            if not (folder / manifest.NAME).exists():
                undo.callback((folder / manifest.NAME).unlink, missing_ok=True)
            both.replace(folder / manifest.NAME)
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                undo.callback(target.replace, source)
            final.replace(folder / manifest.NAME)
            undo.pop_all()
    finally:
        _remove_if_empty(sorted({folder / up for name in old | new for up in Path(name).parents[:-1]}, reverse=True))


def _fingerprint(path: Path) -> str:
    """Hash a file's size and both its ends, which notices an edit without reading gigabytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SAMPLED_BYTES)
        file.seek(max(size - _SAMPLED_BYTES, len(head)))
        return f"{size}:{zlib.crc32(file.read(), zlib.crc32(head)):08x}"


def _is_unchanged(folder: Path, name: str, marks: list[str]) -> bool:
    path = folder.resolve() / name
    inside = not Path(name).is_absolute() and path.resolve() == path  # neither a link nor `..` leads elsewhere
    return inside and path.is_file() and _fingerprint(path) in marks


def _in_the_way(folder: Path, name: str) -> Path | None:
    for path in (folder / up for up in reversed(Path(name).parents[:-1])):
        if path.is_symlink() or path.is_file():
            return path
    return folder / name if os.path.lexists(folder / name) else None


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for path in folders:
        with suppress(OSError):
            path.rmdir()
