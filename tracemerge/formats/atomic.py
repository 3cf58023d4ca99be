"""Single files that appear whole or not at all, and temporary folders that a killed process cannot leave for good."""

import fcntl
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. If the block succeeds, that is on the disk and then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder in `parent`, or else in the temporary folder. It is removed when the block ends.

    Each is locked while it is in use, so those that killed processes have left are known, and removed first. Locks may
    not reach across hosts, so only this host's are.
    """
    prefix = f"{'.partial' if parent else 'tracemerge'}-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    parent = parent or Path(tempfile.gettempdir())
    for other in parent.glob(f"{prefix}*"):
        with suppress(OSError), _try_lock(other) as is_ours:
            # One that is empty may have just been made, and be about to be locked.
            if is_ours and other.stat().st_uid == os.getuid() and any(other.iterdir()):
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder, _try_lock(Path(folder), wait=True):
        yield Path(folder)


@contextmanager
def _try_lock(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Try to lock a folder, and yield whether that succeeded. Some cluster file systems have no locks."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            is_locked = False
        else:
            is_locked = True
        yield is_locked
    finally:
        os.close(handle)
