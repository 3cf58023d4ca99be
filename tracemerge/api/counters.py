"""Not built yet: only the interface."""

from collections.abc import Sequence

from tracemerge.model.capture import Capture
from tracemerge.model.result import Result


def with_counters(result: Result, captures: Sequence[Capture]) -> Result:
    return result
