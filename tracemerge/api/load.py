"""Results as Python users get them."""

from os import PathLike
from pathlib import Path

from tracemerge.model.result import Result
from tracemerge.readers import stored


def load(folder: str | PathLike[str]) -> Result:
    """Reopen the result that a merge wrote to `folder`."""
    return published(stored.read(Path(folder)), Path(folder))


def published(result: Result, folder: Path | None) -> Result:
    return result
