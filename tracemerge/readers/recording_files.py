"""Open a recording's files, journals or packed, and read their readings a block at a time."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge.formats import journal, recording, validate
from tracemerge.model.columns.tables import READINGS, concat, table
from tracemerge.model.errors import TracemergeError, is_out_of_memory
from tracemerge.readers.source import MALFORMED, Source, open_source

_FULL = 0.5  # of a journal's block: a smaller one is joined to the next
_BLOCKS_KEPT = 6


class Files:
    """A recording's files, whose readings are read a block at a time. It can be pickled, and opens them as needed."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = [replace(source, head=b"", original=source.original.absolute()) for source in sources]
        self._blocks: list[list[tuple[int, int]]] = []  # each of some files' own, by the file's number and theirs
        self.count = 0  # of readings
        self._last_size = 0
        self._open: tuple[int, recording.Stored, Callable[[], object]] | None = None  # with what closes it
        self._recent: dict[int, pd.DataFrame] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None, "_recent": {}}

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, number: int) -> recording.Stored:
        """Open the next file, and list its blocks. Small ones are joined."""
        stored = self.open(number)
        for own, size in enumerate(stored.sizes):
            if not self._blocks or self._last_size >= journal.BLOCK_READINGS * _FULL:
                self._blocks.append([])
                self._last_size = 0
            self._blocks[-1].append((number, own))
            self._last_size, self.count = self._last_size + size, self.count + size
        return stored

    def open(self, number: int) -> recording.Stored:
        """Open one file, and close the one before."""
        if self._open and self._open[0] == number:
            return self._open[1]
        self.close()
        source = self._sources[number]
        with naming_damage(source, len(self._sources) > 1), ExitStack() as stack:
            if not source.path.exists():  # it was unpacked only for a while, or this is another working directory
                source = stack.enter_context(open_source(source.original, source.name))
            stored = _open_stored(source, stack.enter_context(source.path.open("rb")))
            self._open = number, stored, weakref.finalize(self, stack.pop_all().close)
        return stored

    def close(self) -> None:
        if self._open:
            self._open[2]()
        self._open = None

    def read(self, block: int) -> pd.DataFrame:
        """Give one block as a table of READINGS. The latest few are kept, since each series asks for the same."""
        if (rows := self._recent.pop(block, None)) is None:
            rows = concat([self._read_own(*own) for own in self._blocks[block]])
        self._recent = dict([*self._recent.items(), (block, rows)][-_BLOCKS_KEPT:])
        return rows

    def _read_own(self, number: int, block: int) -> pd.DataFrame:
        with naming_damage(self._sources[number], len(self._sources) > 1):
            rows = self.open(number).block(block)
            return table(
                READINGS,
                time_ns=unix_ns(rows["time"]),
                sensor=rows["device"].to_pandas(),
                signal=rows["signal"].to_pandas(),
                value=np.asarray(rows["value"]),
            )


@contextmanager
def naming_damage(source: Source, is_part: bool = False) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, *MALFORMED) as problem:
        if is_out_of_memory(problem):
            raise MemoryError from None
        remedy = "Copy it again, or merge the other files without it" if is_part else "Copy it again"
        raise TracemergeError(f"{source.name} is damaged or cut off ({problem}). {remedy}.") from None


def _open_stored(source: Source, file: IO[bytes]) -> recording.Stored:
    stored: recording.Stored
    if (head := file.read(len(journal.HEAD) + 8)).startswith(journal.MAGIC):
        _check_format(source, journal.version(head), journal.FORMAT)
        stored = recording.Journal(file, journal.marks_folder(source.original.resolve()))
    elif (about := recording.footer(source.path)) is None:
        raise TracemergeError(f"{source.name} is Parquet, but not a recording. Make one with `tracemerge record`.")
    else:
        _check_format(source, about["format"], recording.FORMAT)
        stored = recording.Packed(file, about)
    validate.check(stored.about, recording.ABOUT)
    if not all("realtime" in pair for pair in stored.about.get("clocks", ())):
        raise ValueError("one of its `clocks` lacks `realtime`")
    return stored


def _check_format(source: Source, found: int, newest: int) -> None:
    if found > newest:
        raise TracemergeError(
            f"{source.name} is a recording of format {found}, and this version reads up to {newest}. "
            "Upgrade tracemerge."
        )


def unix_ns(times: pa.ChunkedArray) -> Any:
    return np.asarray(times.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()))
