"""Pack a journal into its Parquet file, a block at a time and in a process of its own.

So packing can run out of memory, or be killed for it, at no cost to the program or its status. The journal then stays,
and merges as well.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracemerge import text
from tracemerge.formats import journal, parts, recording
from tracemerge.formats.atomic import replacing
from tracemerge.model.errors import Caveat, TracemergeError, is_out_of_memory
from tracemerge.recorder.sampler import IGNORED_SIGNALS, python_calling

_SETTLE_S = 1  # from the end of a part's time to its packing


class Wanted(NamedTuple):
    """What to make of a recording's readings while they are at hand."""

    lines: bool = False  # the closing lines of `record`
    threshold_w: float | None = None
    csv: str | None = None


class Packed(NamedTuple):
    """What came of packing."""

    whole: bool  # the Parquet file has replaced the journal
    readings: int
    lines: list[str]
    warnings: list[dict[str, str]]  # the recording's, as stored
    csv_problem: str | None


class _NotPackedError(Exception):
    """Says why."""


def pack(path: Path, wanted: Wanted = Wanted(), earlier: Sequence[Path] = (), continued: bool = False) -> Packed:  # noqa: B008
    """Replace a journal by its Parquet file. If that cannot be done, it stays, with a warning.

    For a part of a recording, `earlier` are those before it, and `continued` says that it is not the last.
    """
    try:
        path.stat()
    except OSError as problem:
        raise TracemergeError(f"The recording {path} was lost: {problem.strerror}. Record it elsewhere.") from None
    found = Packed(False, 0, [], [], "Packing failed" if wanted.csv else None)
    try:
        with replacing(path) as partial:  # here, so that a process that outlives this one replaces nothing
            request = json.dumps([[*map(str, earlier)], str(path), str(partial), continued, wanted])
            done = subprocess.run(
                [*python_calling(serve), request],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                start_new_session=True,
                env={"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system", **os.environ},
                check=False,
            )
            if done.returncode:
                raise _NotPackedError(f"its process {text.ending(done.returncode)}")
            fields, reason = json.loads(done.stdout.splitlines()[-1])
            found = Packed(*fields) if fields else found
            if reason:
                raise _NotPackedError(reason)
    except (OSError, MemoryError, _NotPackedError) as problem:
        message = f"{path.name} could not be packed into Parquet ({_reason(problem)}). It merges as it is."
        return found._replace(whole=False, warnings=[*found.warnings, Caveat("disk_full", message).stored()])
    return found


def _reason(problem: BaseException) -> str:
    if is_out_of_memory(problem):
        return "out of memory"
    return os.strerror(problem.errno) if isinstance(problem, OSError) and problem.errno else str(problem)


def serve() -> None:
    """Be the process of `pack`: write the file, and reply with what was found and any reason for failing."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    earlier, path, partial, continued, wanted = json.loads(sys.argv[1])
    found, reason = None, None
    try:
        with Path(path).open("rb") as file:
            stored = recording.Journal(file, journal.marks_folder(Path(path)), continued)
            marks = stored.marks()
            try:
                recording.write(Path(partial), stored.about, recording.blocks_of(stored), marks)
            except OSError as problem:  # the closing lines need no room on the disk
                reason = _reason(problem)
            found = _look_through([*map(Path, earlier)], stored, Wanted(*wanted))
    except Exception as problem:
        reason = _reason(problem)
    print(json.dumps([found, reason]))


def _look_through(earlier: Sequence[Path], last: recording.Journal, wanted: Wanted) -> Packed:
    """Make what is wanted of a recording's readings."""
    from tracemerge.recorder import summary

    def all_blocks() -> Iterator[Any]:
        for path in earlier:
            with suppress(FileNotFoundError), path.open("rb") as file:  # old parts may be taken away at any time
                yield from recording.blocks_of(recording.opened(path, file))
        yield from recording.blocks_of(last)

    lines = list(summary.lines(last.about, all_blocks(), wanted.threshold_w)) if wanted.lines else []
    csv_problem = _write_csv(Path(wanted.csv), all_blocks()) if wanted.csv else None
    return Packed(True, sum(last.sizes), lines, last.about["warnings"], csv_problem)


def _write_csv(path: Path, blocks: Iterator[Any]) -> str | None:
    """Write the readings, or return why that failed."""
    import pyarrow.csv

    try:
        with replacing(path) as partial, partial.open("wb") as file:
            for number, rows in enumerate(blocks):
                pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=not number))
    except OSError as problem:
        return _reason(problem)
    return None


class PartPacker(threading.Thread):
    """Packs each part of a rotating recording once its time is over. Of several ranks, the first to claim it does."""

    def __init__(self, first: Path, rotation: parts.Rotation) -> None:
        super().__init__(name="tracemerge packer", daemon=True)
        self._first, self._rotation, self._halt = first, rotation, threading.Event()

    def run(self) -> None:
        number = self._rotation.number_now()
        while not self._halt.wait(max(self._rotation.seconds_left(number) + _SETTLE_S, 0)):
            # A part that is not packed now is tried again when the recording ends.
            with suppress(OSError, TracemergeError):
                (journal.marks_folder(self._first) / f"{number}.packing").touch(exist_ok=False)
                part = parts.sibling(self._first, number)
                with part.open("r+b") as file, journal.locked(file.fileno()):
                    pass  # any writer that still took it for the current one has finished
                pack(part, continued=True)
            number += 1

    def stop(self) -> None:
        self._halt.set()
        self.join()


def pack_parts(first: Path, wanted: Wanted) -> Packed:
    """Pack all that is left of a rotating recording that has ended."""
    *earlier, last = parts.existing(first) or [first]
    left = [pack(part, continued=True) for part in earlier if journal.is_journal(part)]
    packed = pack(last, wanted, earlier)
    return packed._replace(warnings=[*packed.warnings, *(one.warnings[-1] for one in left if not one.whole)])
