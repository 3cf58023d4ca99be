"""Not built yet: only the interface."""

from pathlib import Path

from tracemerge.model.result import Result


def published(result: Result, folder: Path | None) -> Result:
    return result
