"""Not built yet: only the interface."""

from collections.abc import Collection, Sequence
from pathlib import Path

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat
from tracemerge.model.outputs import OutputOptions
from tracemerge.model.result import Detail, Result
from tracemerge.model.timeline import Timeline


def write_part(
    timeline: Timeline, detail: Detail, parts: Path, number: int, hosts: int, options: OutputOptions
) -> list[Caveat]:
    return []


def join(parts: Path, folder: Path) -> None: ...
