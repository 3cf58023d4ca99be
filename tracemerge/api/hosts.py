"""The work for one host: from its captures to its rows and its part of the large outputs."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tracemerge.align import align
from tracemerge.attribute.host import attribute
from tracemerge.model.capture import Capture
from tracemerge.model.options import AlignOptions
from tracemerge.model.outputs import OutputOptions, UnitOptions
from tracemerge.model.result import Rows
from tracemerge.writers import calls, perfetto

_PLOTTED_HOSTS = 4


@dataclass(frozen=True)
class Plan:
    """What every host's task is told."""

    align: AlignOptions
    units: UnitOptions
    outputs: OutputOptions
    hosts: int
    parts: Path | None  # the folder for each host's part of the trace and of the table of calls


def merge_host(host: str | None, number: int, captures: Sequence[Capture], plan: Plan) -> Rows:
    with ThreadPoolExecutor(1) as background:
        digests = {capture.source: background.submit(_digest, Path(capture.source)) for capture in captures}
        timeline = align(host, captures, plan.align)
        rows, detail = attribute(timeline, plan.units, plotted=number < _PLOTTED_HOSTS)
        warnings = list(rows.warnings)
        if plan.parts:
            calls.write_part(timeline, detail, plan.parts, number)
            warnings += perfetto.write_part(timeline, detail, plan.parts, number, plan.hosts, plan.outputs)
        inputs = [
            replace(given, sha256=digests[given.source].result()) for given in rows.inputs if given.source in digests
        ]
    return replace(rows, inputs=tuple(inputs), warnings=tuple(warnings))


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # a server, or several files
        return None
