"""Files in, captures out. A format is a module with `NAME`, `recognises` and `read`, listed in READERS."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import kineto, nsys, nsys_report, recording, text
from tracemerge.readers.source import Source, opened


class Reader(Protocol):
    NAME: str

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, options: ReadOptions) -> list[Capture]:
        """One capture for each host in the file."""


READERS: tuple[Reader, ...] = (recording, nsys, nsys_report, kineto, *text.READERS)


def read_file(path: Path, options: ReadOptions) -> list[Capture]:
    with opened(path) as source:
        for reader in READERS:
            if reader.recognises(source):
                return reader.read(source, options)
    supported = "; ".join(reader.NAME for reader in READERS)
    raise TracemergeError(f"{path} is not a format that tracemerge reads. Give one of: {supported}.")


def read_all(paths: Iterable[Path], options: ReadOptions) -> tuple[list[Capture], list[Caveat]]:
    """Read each file once, in an order that does not depend on the order given."""
    unique = {path.resolve(): path for path in paths}
    return [capture for key in sorted(unique) for capture in read_file(unique[key], options)], []
