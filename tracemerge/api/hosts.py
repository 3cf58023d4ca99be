"""The work for one host: from its captures to its rows and its part of the large outputs."""

from collections.abc import Sequence
from pathlib import Path

from tracemerge.align import align
from tracemerge.attribute.host import attribute
from tracemerge.model.capture import Capture
from tracemerge.model.options import AlignOptions
from tracemerge.model.result import Rows


def merge_host(
    host: str | None, number: int, captures: Sequence[Capture], options: AlignOptions, folder: Path | None
) -> Rows:
    rows, _ = attribute(align(host, captures, options))
    return rows
