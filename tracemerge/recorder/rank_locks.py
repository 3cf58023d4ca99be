"""How the ranks of one host share a recording: through locks on one small file in memory.

The kernel drops a dead process's locks, so no rank ever waits for one that was killed. The file is on the host
itself, because parallel file systems often have no locks. It holds the recording's path and how many ranks have joined,
and each lock is on one of its bytes:

    _MUTEX      exclusive, while a rank joins or leaves.
    _RANKS      shared by all ranks that record. Whoever can take it alone is the only one.
    _SAMPLERS   shared by all samplers that run.
    _SENSORS    and the bytes after it: exclusive, one for each sensor, held by the sampler that reads it.
"""

import fcntl
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tracemerge.model.errors import TracemergeError

_MUTEX, _RANKS, _SAMPLERS, _SENSORS = range(4)
LATE_RANK_S = 15  # how much later than another a rank may start, and still share a short run's recording
_SAMPLER_S = 15  # how long to wait for the samplers to end


def _hash(text: str) -> int:
    """Hash to 62 bits, alike in every process, and without loading hashlib."""
    return zlib.crc32(os.fsencode(text)) << 30 ^ zlib.adler32(os.fsencode(text))


def name_for(output: Path) -> Path:
    """Name the file of locks for this user, host and recording."""
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    return Path(folder, f"tracemerge-{os.getuid()}-{_hash(f'{os.uname().nodename} {output.resolve()}'):x}")


class RankLocks:
    """One process's hold on the file of locks."""

    def __init__(self, name: Path) -> None:
        self.name, self._since = name, time.monotonic()
        self._open()

    def _open(self) -> None:
        self._file = os.open(self.name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(self._file).st_uid != os.getuid():
            raise TracemergeError(f"{self.name} belongs to another user. Name another output with -o.")

    def _lock(self, byte: int, how: int) -> None:
        fcntl.lockf(self._file, how, 1, byte)

    def _try_lock(self, byte: int) -> bool:
        try:
            self._lock(byte, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._lock(_MUTEX, fcntl.LOCK_EX)
        while not os.fstat(self._file).st_nlink:  # its recording ended while we waited
            os.close(self._file)
            self._open()
            self._lock(_MUTEX, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(_MUTEX, fcntl.LOCK_UN)

    def _path_and_count(self) -> tuple[str, int]:
        path, joined = json.loads(os.pread(self._file, 1 << 16, 0))
        return path, joined

    def join(self, create: Callable[[], Path]) -> Path:
        """Join the host's recording and return its path. The first rank calls `create` to make it."""
        with self._exclusive():
            if self._try_lock(_RANKS):
                self._lock(_RANKS, fcntl.LOCK_UN)
                self.wait_for_samplers()  # of a job that was killed
                try:
                    path, joined = str(create().absolute()), 0
                except BaseException:
                    self.name.unlink()
                    raise
            else:
                path, joined = self._path_and_count()
            self._lock(_RANKS, fcntl.LOCK_SH)
            os.ftruncate(self._file, os.pwrite(self._file, json.dumps([path, joined + 1]).encode(), 0))
        return Path(path)

    @contextmanager
    def leave(self, expected: int, may_come: Callable[[], bool] = lambda: True) -> Iterator[bool]:
        """Leave the recording, and yield whether this rank is the last. If so, nobody joins until the block ends.

        While fewer than `expected` ranks have joined, it waits for a time, and for as long as the others `may_come`.
        """
        deadline = self._since + LATE_RANK_S
        while True:
            with self._exclusive():
                last = self._try_lock(_RANKS)
                awaits_others = last and self._path_and_count()[1] < expected and time.monotonic() <= deadline
                if not (awaits_others and may_come()):
                    try:
                        yield last
                    finally:
                        self.release_rank()
                        if last:
                            self.name.unlink(missing_ok=True)
                    break
                self._lock(_RANKS, fcntl.LOCK_SH)
            time.sleep(0.05)
        os.close(self._file)

    def release_rank(self) -> None:
        """Drop this rank's lock. Samplers stop when no rank holds one."""
        self._lock(_RANKS, fcntl.LOCK_UN)

    def wait_for_samplers(self) -> None:
        deadline = time.monotonic() + _SAMPLER_S
        while not self._try_lock(_SAMPLERS) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._lock(_SAMPLERS, fcntl.LOCK_UN)

    def claim(self, sensor: str) -> bool:
        """Claim a sensor for this sampler, and say whether that succeeded. Each rank may see different GPUs."""
        self._lock(_SAMPLERS, fcntl.LOCK_SH)
        return self._try_lock(_SENSORS + _hash(sensor))

    def wait_for_ranks(self) -> None:
        """Block a sampler until no rank is left, then remove the lock file, which a killed rank cannot do."""
        self._lock(_RANKS, fcntl.LOCK_EX)
        self._lock(_RANKS, fcntl.LOCK_UN)
        if self._try_lock(_MUTEX):
            if self._try_lock(_RANKS) and os.fstat(self._file).st_nlink:
                self.name.unlink()
            self._lock(_RANKS, fcntl.LOCK_UN)
            self._lock(_MUTEX, fcntl.LOCK_UN)
