"""An input file, unpacked if it was compressed, and refused if it is past the limits of size."""

import bz2
import gzip
import lzma
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tracemerge.formats import recording
from tracemerge.formats.atomic import scratch_folder
from tracemerge.model import limits
from tracemerge.model.errors import TracemergeError
from tracemerge.model.folds import MOST_READINGS
from tracemerge.readers import memory

HEAD_BYTES = 1 << 16
SQLITE = b"SQLite format 3\0"
# What Python raises where a file's values are not of the types and shapes that a reader expects.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
# The fewest bytes of memory that reading takes, so that nothing which might fit is refused.
_PER_TEXT_BYTE, _PER_ROW = 3, 40
_UNPACKING_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException)


class Unrecognised(TracemergeError):
    """The file may be sound, but is not an input."""


@dataclass(frozen=True)
class Source:
    """An input file, as readers get it."""

    name: str  # as the user gave it, for messages
    path: Path  # the plain bytes
    head: bytes  # their beginning, to recognise them by
    original: Path  # the file itself, perhaps compressed, beside which related files lie

    def text(self) -> str:
        """Read the whole file as text."""
        if (size := self.path.stat().st_size) > limits.TEXT_BYTES:
            raise TracemergeError(
                f"{self.name} holds over {limits.TEXT_BYTES >> 30} GiB of text, which is past the limit. "
                "Keep only the rows of the run's time."
            )
        memory.require(self.name, _PER_TEXT_BYTE * size)
        return self.path.read_text("utf-8-sig", "replace")


@contextmanager
def refusing_malformed(message: str) -> Iterator[None]:
    """Turn the errors that a file's unexpected values cause into a TracemergeError with this message."""
    try:
        yield
    except MALFORMED as problem:
        raise TracemergeError(message) from problem


def peek(path: Path) -> Source:
    """Read only a file's first bytes, without unpacking the rest. The source's `path` may still be compressed."""
    return Source(str(path), path, _beginning(path, str(path))[0], path)


@contextmanager
def open_source(path: Path, name: str | None = None) -> Iterator[Source]:
    """Open a file for a reader. A compressed one is unpacked to a temporary file, which lasts as long as the block."""
    name = name or str(path)
    head, layers = _beginning(path, name)
    with ExitStack() as stack:
        plain = path
        if layers:
            plain = stack.enter_context(scratch_folder()) / path.stem
            _unpack(path, layers, plain, name)
        if head.startswith(b"PAR1"):
            _check_parquet(plain, path.stat().st_size, name)
        yield Source(name, plain, head, path)


def _beginning(path: Path, name: str) -> tuple[bytes, list[bytes]]:
    """Return the first plain bytes, and the magic number of each layer of compression around them."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            kind = "a folder. Name a file in it" if path.is_dir() else "a pipe or a device. Save it to a file first"
            raise TracemergeError(f"{name} is {kind}.")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as problem:
        raise TracemergeError(f"Cannot read {name}: {problem.strerror}. Check the path and its permissions.") from None
    layers: list[bytes] = []
    while magic := next((magic for magic in _COMPRESSED if head.startswith(magic)), None):
        layers.append(magic)
        if len(layers) > limits.COMPRESSION_LAYERS:
            raise TracemergeError(f"{name} is compressed over {limits.COMPRESSION_LAYERS} times. Unpack it first.")
        with _open_packed(path, layers, name) as (stream, _):
            head = stream.read(HEAD_BYTES)
    if not head:
        raise TracemergeError(f"{name} is empty. Check that the program that writes it has finished.")
    return head, layers


@contextmanager
def _open_packed(path: Path, layers: list[bytes], name: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the plain bytes, and the file that they come from."""
    try:
        with ExitStack() as stack:
            packed = stack.enter_context(path.open("rb"))
            stream: IO[bytes] = packed
            for magic in layers:
                stream = stack.enter_context(_COMPRESSED[magic](stream))
            yield stream, packed
    except _UNPACKING_ERRORS as problem:
        full = isinstance(problem, OSError) and problem.errno
        remedy = f"Make room in {tempfile.gettempdir()}, or set TMPDIR" if full else "Copy it again"
        raise TracemergeError(f"Cannot unpack {name}: {problem}. {remedy}.") from None


def _most_unpacked(packed_bytes: int) -> int:
    return min(max(packed_bytes * limits.UNPACKED_RATIO, limits.UNPACKED_FREELY), limits.UNPACKED_BYTES)


def _unpack(path: Path, layers: list[bytes], plain: Path, name: str) -> None:
    with _open_packed(path, layers, name) as (stream, packed), plain.open("wb") as file:
        while block := stream.read(1 << 20):
            # By the part read so far, so that the refusal comes before gigabytes are written.
            if file.tell() + len(block) > (most := _most_unpacked(packed.tell())):
                raise TracemergeError(
                    f"{name} unpacks to over {most >> 20:,} MiB from its first {packed.tell():,} bytes, which is past "
                    "the limit. If it is sound, unpack it first."
                )
            file.write(block)


def _check_parquet(plain: Path, packed_bytes: int, name: str) -> None:
    """Refuse a Parquet file that is too large once unpacked, as its footer shows."""
    import pyarrow.parquet as pq

    rows = stored = 0
    is_streamed = False  # as a recording is, whatever its length
    with suppress(OSError, pa.ArrowException), plain.open("rb") as file:  # its reader will say what is damaged
        footer = pq.read_metadata(file)
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        rows, stored = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
        is_streamed = recording.KEY in (footer.metadata or {})
    if not is_streamed:
        require_rows(name, rows)
    if (size := max(rows * _PER_ROW, stored)) > _most_unpacked(packed_bytes):
        raise TracemergeError(
            f"{name} has {rows:,} rows, which unpack to over {size >> 20:,} MiB from {packed_bytes:,} bytes. That is "
            "past the limit, and no sensor's readings repeat so. Check what wrote it, or keep only the run's rows."
        )
    memory.require(name, min(size, MOST_READINGS * _PER_ROW) if is_streamed else size)


def require_rows(name: str, rows: int) -> None:
    """Refuse a file that has more rows than the limit."""
    if rows > limits.ROWS:
        raise TracemergeError(
            f"{name} has {rows:,} rows, and the limit is {limits.ROWS:,}. Trace or record less of the run."
        )
