"""Choose a recording's name, and keep what --force replaces until the new recording is whole.

A recorder holds a lock on its marks folder, which exists from before its journal until after its Parquet file. So no
other recorder takes that name meanwhile, and the kernel frees the name of one that was killed.
"""

import fcntl
import itertools
import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tracemerge.formats import journal, parts
from tracemerge.model.errors import TracemergeError

_QUIET_S = 30  # a journal grows twice a second, and a shared file system may show that late


def create(wanted: Path, force: bool, held: ExitStack) -> Path:
    """Create an empty journal at the first free name of power.parquet, power.2.parquet and so on.

    `force` frees the first name, unless it is still being recorded. The name is reserved until `held` is closed.
    """
    if wanted.exists() and not wanted.is_file():
        raise TracemergeError(f"{wanted} is not a plain file. Name a file or a folder with -o.")
    if _take(wanted, force, held):
        return wanted
    others = (wanted.with_name(f"{wanted.stem}.{number}{wanted.suffix}") for number in itertools.count(2))
    return next(path for path in others if _take(path, False, held))


def create_rotating(wanted: Path, every_s: float, held: ExitStack) -> Path:
    """Create the first part of a recording that rotates. Its name holds the time, and so is free of earlier ones'."""
    names = (wanted.with_name(parts.first_name(wanted.stem, time.time() + later_s)) for later_s in itertools.count())
    path = next(path for path in names if _take(path, False, held))
    journal.start_rotation(path, every_s)
    return path


def _take(path: Path, replaces: bool, held: ExitStack) -> bool:
    """Create the journal under this name, if the name can be had. With `replaces`, an earlier file is set aside."""
    if path.exists() and not replaces:
        return False
    marks = journal.marks_folder(path)
    marks.mkdir(exist_ok=True)
    with ExitStack() as trial:
        try:
            locked = lock(path, trial, fcntl.LOCK_EX)
        except (BlockingIOError, FileNotFoundError):  # another recorder has the name, or has just finished there
            return False
        if replaces and path.exists():
            if _may_still_grow(path, locked):
                return False
            _move(path, _backup(path, len(backups(path)) + 1))
        try:
            handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(journal.HEAD)
            for stale in marks.iterdir():  # of a killed recording that was deleted
                stale.unlink()
        except OSError:
            remove(path, replaces)
            raise
        held.push(trial.pop_all())
    return True


def lock(path: Path, held: ExitStack, how: int = fcntl.LOCK_SH) -> bool:
    """Take the lock on a name, and then share it with other ranks. False on a file system that has no locks."""
    handle = os.open(journal.marks_folder(path), os.O_RDONLY)
    held.callback(os.close, handle)
    try:
        fcntl.flock(handle, how | fcntl.LOCK_NB)
        fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    if not os.path.samestat(os.fstat(handle), journal.marks_folder(path).stat()):
        raise BlockingIOError  # the folder was removed and made again meanwhile, so this lock holds nothing
    return True


def _may_still_grow(path: Path, locked: bool) -> bool:
    """Say whether a journal may still have a writer whose lock does not show here, as on another host."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1 << 16)
        if head.startswith(journal.MAGIC) and time.time() - os.fstat(file.fileno()).st_mtime < _QUIET_S:
            return not locked or journal.first_notes(head).get("host") != os.uname().nodename
    return False


def _backup(path: Path, number: int) -> Path:
    return path.with_name(f".{path.name}.replaced.{number}" if number > 1 else f".{path.name}.replaced")


def backups(path: Path) -> list[Path]:
    """List the files that --force has set aside, oldest first. Each run that was killed leaves one more."""
    return list(itertools.takewhile(Path.exists, (_backup(path, number) for number in itertools.count(1))))


def _move(source: Path, target: Path) -> None:
    """Rename a recording, with its markers if it is still a journal. The marks folders stay, since they are locks."""
    source.replace(target)
    for file in list(journal.marks_folder(source).glob("*")):
        journal.marks_folder(target).mkdir(exist_ok=True)
        file.replace(journal.marks_folder(target) / file.name)


def remove(path: Path, replaces: bool) -> None:
    """Remove a recording that holds nothing, and put back the file that it was to replace."""
    for part in parts.existing(path) if parts.number_of(path) else [path]:
        part.unlink(missing_ok=True)
    marks = journal.marks_folder(path)
    for file in list(marks.glob("*")):
        file.unlink(missing_ok=True)
    if replaces and (older := backups(path)):
        _move(older[-1], path)
        shutil.rmtree(journal.marks_folder(older[-1]), ignore_errors=True)
    with suppress(OSError):
        marks.rmdir()


def clean_up(path: Path, replaces: bool) -> None:
    """Remove what a whole recording makes needless. The marks folder goes last, since that frees the name."""
    if replaces:
        for older in reversed(backups(path)):
            shutil.rmtree(journal.marks_folder(older), ignore_errors=True)
            older.unlink(missing_ok=True)
    shutil.rmtree(journal.marks_folder(path), ignore_errors=True)
