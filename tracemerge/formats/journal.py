"""What a recording is until it ends: frames that any number of writers append to one file.

The file begins with the line HEAD. Each frame is one write: a `_FRAME`, its notes, and any number of `_READING`s. A
reader passes over a damaged frame. Notes are JSON, laid over earlier notes key by key, and their `series` gives each
series number its [device, signal]. In a rotating recording each frame goes whole to one part, and each part begins with
all the notes so far.

Only reading loads NumPy.
"""

import fcntl
import io
import json
import os
import struct
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tracemerge.formats import parts

MAGIC = b"tracemerge journal "
FORMAT = 1
HEAD = MAGIC + b"%d\n" % FORMAT
_SYNC = b"\xf5TMJ"
_FRAME = struct.Struct("<4sIII")  # sync, bytes of notes, bytes of readings, CRC-32 of both
_READING = struct.Struct("<qQd")  # Unix ns, series, value
_MOST_HELD_BYTES = 4 << 20  # of readings that wait for room on the disk
_MOST_FRAME_BYTES = 256 << 20  # a greater length is damage
_SEARCHED_BYTES = 1 << 16  # at a time, for the next frame after damage
BLOCK_READINGS = 1 << 20  # about as many are in memory at a time, however long the recording
NOTES_FILE = "notes"  # in the marks folder of a rotating recording: a journal of all its notes, and no readings
_STEADY = {"monotonic": "CLOCK_MONOTONIC", "monotonic_raw": "CLOCK_MONOTONIC_RAW", "boottime": "CLOCK_BOOTTIME"}


def clock_pair() -> dict[str, int]:
    """Read the clocks at one moment, and again if that was interrupted."""
    for _ in range(3):
        before = time.time_ns()
        steady = {name: time.clock_gettime_ns(getattr(time, clock)) for name, clock in _STEADY.items()}
        if (after := time.time_ns()) - before < 50_000:
            break
    return {"realtime": (before + after) // 2, **steady}


def marks_folder(path: Path) -> Path:
    """Return where markers go until the recording at `path` ends. All its parts share that."""
    return path.with_name(f".{parts.sibling(path, 1).name}.marks")


def recording_of(folder: Path) -> Path:
    """Return the recording that a `marks_folder` belongs to, or its first part."""
    return folder.with_name(folder.name.removeprefix(".").removesuffix(".marks"))


def start_rotation(path: Path, every_s: float) -> None:
    """Have all writers of this new journal, a first part, move on to the next part every so many seconds."""
    rotation = parts.Rotation(time.monotonic_ns(), round(every_s * 1e9))
    notes = {"rotation": rotation, "part": {"recording": os.urandom(8).hex()}}
    (marks_folder(path) / NOTES_FILE).write_bytes(HEAD + _frame(notes, b""))


def rotation_of(path: Path) -> parts.Rotation | None:
    """Return the rotation of a recording that still runs, if it has one."""
    return parts.Rotation(*notes_of(path)["rotation"]) if (marks_folder(path) / NOTES_FILE).exists() else None


def notes_of(path: Path) -> dict[str, Any]:
    """Read all notes of a recording that still runs."""
    notes: dict[str, Any] = {}
    of_all_parts = marks_folder(path) / NOTES_FILE
    with (of_all_parts if of_all_parts.exists() else path).open("rb") as file:
        for noted, _, _ in _frames(file, 0):
            _take_notes(notes, noted)
    return notes


@contextmanager
def locked(handle: int) -> Iterator[None]:
    """Hold a part's lock. Writers check the time under it, so whoever gets it after a part's time sees all frames."""
    with suppress(OSError):  # some file systems have no locks, and there the packer's delay has to do
        fcntl.flock(handle, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)


class Writer:
    """One thread's end of a journal. A write that fails is tried again at the next flush.

    If the recording rotates, each frame goes whole to the part whose time it is, so none is lost or doubled.
    """

    def __init__(self, path: Path) -> None:
        rotation = rotation_of(path)
        self._file = os.open(marks_folder(path) / NOTES_FILE if rotation else path, os.O_WRONLY | os.O_APPEND)
        self._parts = _PartWriter(path, rotation) if rotation else None
        self._first_series = int.from_bytes(os.urandom(6)) << 16  # so that writers need not agree on numbers
        self._series: dict[tuple[str, str], int] = {}
        self._notes: dict[str, Any] = {}
        self._readings = bytearray()

    def add(self, device: str, signal: str, time_ns: int, value: float) -> None:
        if (series := self._series.get((device, signal))) is None:
            series = self._series[device, signal] = self._first_series + len(self._series)
            self.note(series={str(series): [device, signal]})
        self._readings += _READING.pack(time_ns, series, value)

    def note(self, **facts: Any) -> None:
        """Add facts to the next frame. A mapping is laid over what earlier frames said under its key."""
        _lay_over(self._notes, facts)

    def flush(self) -> OSError | None:
        """Append what has been added as one frame, with a clock pair. Return the error if that fails."""
        try:
            if self._parts:
                if self._notes:
                    _append(self._file, _frame(self._notes, b""))
                self._parts.append(self._notes, self._readings)
            else:
                _append(self._file, _frame(self._notes, self._readings))
        except OSError as problem:
            del self._readings[_MOST_HELD_BYTES - _MOST_HELD_BYTES % _READING.size :]
            return problem
        self._notes.clear()
        self._readings.clear()
        return None

    def close(self) -> None:
        self.flush()
        os.close(self._file)
        if self._parts:
            self._parts.close()


class _PartWriter:
    """Appends to whichever part of a rotating recording is current."""

    def __init__(self, path: Path, rotation: parts.Rotation) -> None:
        self._path, self._rotation = path, rotation
        self._file: int | None = None
        self._number = self._noted_in = 0  # the part that is open, and the last that was given all notes

    def append(self, notes: Mapping[str, Any], readings: bytearray) -> None:
        """Append a frame. The first in each part holds all notes so far, so that a part can be read alone."""
        while True:
            with locked(file := self._open()):
                if self._rotation.number_now() != self._number:
                    continue
                if not os.fstat(file).st_size:
                    _append(file, HEAD)
                if self._noted_in != self._number:
                    notes = notes_of(self._path)
                    _lay_over(notes, {"part": {"number": self._number}})
                _append(file, _frame(notes, readings))
                self._noted_in = self._number
                return

    def _open(self) -> int:
        if (number := self._rotation.number_now()) != self._number or self._file is None:
            self.close()
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._file, self._number = os.open(parts.sibling(self._path, number), flags, 0o666), number
        return self._file

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _frame(notes: Mapping[str, Any], readings: bytes | bytearray) -> bytes:
    noted = json.dumps({**notes, "clock": clock_pair()}, separators=(",", ":")).encode()
    body = noted + readings
    return _FRAME.pack(_SYNC, len(noted), len(readings), zlib.crc32(body)) + body


def _append(handle: int, data: bytes) -> None:
    """Write in one call, so that the frames of several writers do not mix."""
    if os.write(handle, data) < len(data):
        raise OSError(0, "No room left")


def is_journal(path: Path) -> bool:
    """Say whether a recording has not been packed yet."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def version(head: bytes) -> int:
    """Read the format's version from a journal's first bytes."""
    return int(head[len(MAGIC) :].split(b"\n", 1)[0])


def began_ns(head: bytes) -> int | None:
    """Return when the first frame in a journal's first bytes was written."""
    return int(notes["clock"]["realtime"]) if (notes := first_notes(head)) else None


def first_notes(head: bytes) -> dict[str, Any]:
    return next((json.loads(bytes(notes)) for notes, _, _ in _frames(io.BytesIO(head), 0)), {})


class Block(NamedTuple):
    """Consecutive frames."""

    clocks: list[dict[str, int]]
    readings: Any  # a NumPy array with the fields `time`, `series` and `value`
    end: int  # of the last frame, in the file


def blocks(file: IO[bytes], notes: dict[str, Any], start: int = 0) -> Iterator[Block]:
    """Read the frames from `start` on, and lay their notes over `notes`. Torn or damaged ones are passed over."""
    clocks, readings, end = [], bytearray(), start
    for noted, rows, end in _frames(file, start):
        clocks.append(_take_notes(notes, noted))
        readings += rows
        if len(readings) >= BLOCK_READINGS * _READING.size:
            yield Block(clocks, _as_array(readings), end)
            clocks, readings = [], bytearray()
    if clocks:
        yield Block(clocks, _as_array(readings), end)


def readings_between(file: IO[bytes], start: int, end: int) -> Any:
    """Read the readings of one of `blocks` again."""
    readings = bytearray()
    for _, rows, reached in _frames(file, start):
        readings += rows
        if reached >= end:
            break
    return _as_array(readings)


def _as_array(readings: bytearray) -> Any:
    import numpy as np

    return np.frombuffer(readings, [("time", "<i8"), ("series", "<u8"), ("value", "<f8")])


def _frames(file: IO[bytes], at: int) -> Iterator[tuple[memoryview, memoryview, int]]:
    """Yield each sound frame's notes and readings, and where it ends. After damage, look for the next frame."""
    while True:
        file.seek(at)
        if len(head := file.read(_FRAME.size)) < _FRAME.size:
            return
        sync, notes_bytes, readings_bytes, checksum = _FRAME.unpack(head)
        length = notes_bytes + readings_bytes
        body = memoryview(file.read(length) if sync == _SYNC and length <= _MOST_FRAME_BYTES else b"")
        if notes_bytes and len(body) == length and zlib.crc32(body) == checksum:
            at += _FRAME.size + length
            yield body[:notes_bytes], body[notes_bytes:], at
        else:
            file.seek(at + 1)
            searched = file.read(_SEARCHED_BYTES)
            at += 1 + (searched.index(_SYNC) if _SYNC in searched else len(searched) - len(_SYNC))


def _take_notes(notes: dict[str, Any], noted: memoryview) -> dict[str, int]:
    """Lay a frame's notes over the earlier ones, and return its clock pair."""
    facts = json.loads(bytes(noted))
    clock: dict[str, int] = facts.pop("clock")
    _lay_over(notes, facts)
    return clock


def _lay_over(known: dict[str, Any], facts: Mapping[str, Any]) -> None:
    for key, value in facts.items():
        if isinstance(value, Mapping):
            _lay_over(known.setdefault(key, {}), value)
        else:
            known[key] = value
