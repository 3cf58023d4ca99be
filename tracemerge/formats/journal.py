"""What a recording is until it ends: frames that any number of writers append to one file.

A frame holds notes, which are JSON, and readings. docs/reference/formats.md describes it. Only reading loads NumPy.
"""

import json
import os
import struct
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

MAGIC = b"tracemerge journal "
FORMAT = 1
HEAD = MAGIC + b"%d\n" % FORMAT
_SYNC = b"\xf5TMJ"
_FRAME = struct.Struct("<4sIII")  # sync, bytes of notes, bytes of readings, CRC-32 of both
_READING = struct.Struct("<qQd")  # Unix ns, series, value
_MOST_HELD_BYTES = 4 << 20  # of readings that wait for room on the disk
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
    """Return where markers go until the recording at `path` ends."""
    return path.with_name(f".{path.name}.marks")


def recording_of(folder: Path) -> Path:
    """Return the recording that a `marks_folder` belongs to."""
    return folder.with_name(folder.name.removeprefix(".").removesuffix(".marks"))


class Writer:
    """One thread's end of a journal. A write that fails is tried again at the next flush."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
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
        notes = json.dumps({**self._notes, "clock": clock_pair()}, separators=(",", ":")).encode()
        body = notes + self._readings
        frame = _FRAME.pack(_SYNC, len(notes), len(self._readings), zlib.crc32(body)) + body
        try:
            # One call, so that the frames of several writers do not mix.
            if os.write(self._file, frame) < len(frame):
                raise OSError(0, "No room left")
        except OSError as problem:
            del self._readings[_MOST_HELD_BYTES - _MOST_HELD_BYTES % _READING.size :]
            return problem
        self._notes.clear()
        self._readings.clear()
        return None

    def close(self) -> None:
        self.flush()
        os.close(self._file)


class Journal(NamedTuple):
    notes: dict[str, Any]  # the notes of all frames, later ones laid over earlier ones
    clocks: list[dict[str, int]]
    readings: Any  # a NumPy array with the fields `time`, `series` and `value`


def version(head: bytes) -> int:
    """Read the format's version from a journal's first bytes."""
    return int(head[len(MAGIC) :].split(b"\n", 1)[0])


def began_ns(head: bytes) -> int | None:
    """Return when the first frame in a journal's first bytes was written."""
    return int(notes["clock"]["realtime"]) if (notes := first_notes(head)) else None


def first_notes(head: bytes) -> dict[str, Any]:
    return next((json.loads(bytes(notes)) for notes, _, _ in _frames(head)), {})


def read(path: Path) -> Journal:
    """Read every whole frame. Torn or damaged ones are passed over."""
    return read_on(path.read_bytes(), {})[0]


def read_on(data: bytes, notes: dict[str, Any]) -> tuple[Journal, int]:
    """Read further frames, laying their notes over `notes`. Also return where the last whole frame ends."""
    import numpy as np

    clocks, readings, end = [], bytearray(), 0
    for noted, rows, end in _frames(data):  # noqa: B007
        facts = json.loads(bytes(noted))
        clocks.append(facts.pop("clock"))
        _lay_over(notes, facts)
        readings += rows
    fields = [("time", "<i8"), ("series", "<u8"), ("value", "<f8")]
    return Journal(notes, clocks, np.frombuffer(readings, fields)), end


def _frames(data: bytes) -> Iterator[tuple[memoryview, memoryview, int]]:
    """Yield each sound frame's notes and readings, and where it ends. After damage, look for the next frame."""
    view, at = memoryview(data), 0
    while 0 <= (at := data.find(_SYNC, at)) <= len(data) - _FRAME.size:
        _, notes_bytes, readings_bytes, checksum = _FRAME.unpack_from(data, at)
        body = view[at + _FRAME.size : at + _FRAME.size + notes_bytes + readings_bytes]
        if notes_bytes and len(body) == notes_bytes + readings_bytes and zlib.crc32(body) == checksum:
            at += _FRAME.size + len(body)
            yield body[:notes_bytes], body[notes_bytes:], at
        else:
            at += 1


def _lay_over(known: dict[str, Any], facts: Mapping[str, Any]) -> None:
    for key, value in facts.items():
        if isinstance(value, Mapping):
            _lay_over(known.setdefault(key, {}), value)
        else:
            known[key] = value
