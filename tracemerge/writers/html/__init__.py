"""Not built yet: only the interface."""

from collections.abc import Collection, Sequence
from pathlib import Path

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat
from tracemerge.model.outputs import OutputOptions
from tracemerge.model.result import Detail, Result
from tracemerge.model.timeline import Timeline


def write(result: Result, folder: Path) -> None: ...
