"""How much memory there is for tasks, and how much each may take."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tracemerge.model.capture import Capture
from tracemerge.readers.memory import group_limits, installed

WORKER_BYTES = 300 << 20  # a process with the libraries loaded
_SHARE = 0.8
_PER_FILE_BYTE, _PER_PACKED_BYTE, _PER_ROW = 6, 60, 300  # above what benchmarks/shapes.py measures
_PER_REQUEST = 1500  # above what benchmarks/serving.py measures
_PACKED = (".gz", ".xz", ".bz2", ".zst", ".parquet", ".nsys-rep", ".qdrep")


def for_files(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += path.stat().st_size * (_PER_PACKED_BYTE if path.suffix in _PACKED else _PER_FILE_BYTE)
    return total


def for_capture(capture: Capture) -> int:
    rows = sum(map(len, (capture.work, capture.ranges, capture.calls, capture.readings)))
    return _PER_ROW * rows + _PER_REQUEST * len(capture.requests)


def budget(root: Path = Path("/")) -> int:
    """Return the bytes that tasks may use: a share of what is available, or of what Slurm or a container allows."""
    available = installed()
    with suppress(OSError):
        if found := re.search(rb"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_bytes()):
            available = int(found[1]) << 10
    return int(_SHARE * min([available, *group_limits(root)]))
