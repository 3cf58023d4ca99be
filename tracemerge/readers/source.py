"""An input file, unpacked if it was compressed."""

import bz2
import gzip
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracemerge.model.errors import TracemergeError

HEAD_BYTES = 1 << 16
_COMPRESSED: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it, for messages
    path: Path  # the plain bytes
    head: bytes  # their beginning, to recognise them by


@contextmanager
def opened(path: Path, name: str | None = None) -> Iterator[Source]:
    name = name or str(path)
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as problem:
        raise TracemergeError(f"Cannot read {name}: {problem.strerror}. Check the path and its permissions.") from None
    if not head:
        raise TracemergeError(f"{name} is empty. Check that the program that writes it has finished.")
    unpack = next((unpack for magic, unpack in _COMPRESSED.items() if head.startswith(magic)), None)
    if unpack is None:
        yield Source(name, path, head)
        return
    with tempfile.TemporaryDirectory(prefix="tracemerge-") as folder:
        plain = Path(folder) / path.stem
        try:
            with unpack(path) as packed, plain.open("wb") as file:
                shutil.copyfileobj(packed, file, 1 << 20)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as problem:
            raise TracemergeError(
                f"Cannot unpack {name}: {problem}. Copy it again, and check that {tempfile.gettempdir()} has room."
            ) from None
        with opened(plain, name) as source:
            yield source
