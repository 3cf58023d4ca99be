"""Not built yet: only the interface."""

from pathlib import Path

from tracemerge.model.result import Result


def write(result: Result, folder: Path) -> None: ...
