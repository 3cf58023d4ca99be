"""Not built yet: only the interface."""

from collections.abc import Collection
from pathlib import Path

from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline


def write_part(timeline: Timeline, detail: Detail, parts: Path, number: int) -> None: ...
def join(parts: Path, folder: Path, forms: Collection[str]) -> None: ...
