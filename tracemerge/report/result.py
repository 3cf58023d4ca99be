"""The report of one result: its sections, its page and its plots."""

import base64
import gzip
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tracemerge.formats.result import REPORT, TRACE
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.report.document import USEFUL, Document, Name, Paragraph, Plot, Section, Table
from tracemerge.report.sections import (
    RowFilter,
    Run,
    advice,
    counters,
    findings,
    kernels,
    machines,
    overview,
    regions,
    serving,
    steps,
    tenants,
    trust,
    waiting,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Within its place, a more important section goes before a less important one. Otherwise this is their order.
SECTIONS: list[Callable[[Run], Section]] = [
    overview.overview,
    serving.serving,
    tenants.tenants,
    machines.hosts,
    waiting.waiting,
    regions.timeline,
    regions.flame_graph,
    regions.regions,
    kernels.families,
    kernels.modules,
    kernels.kernels,
    kernels.operators,
    machines.ranks,
    steps.steps,
    counters.counters,
    steps.runs,
    trust.trust,
    findings.findings,
    trust.next_step,
    trust.notes,
    trust.warnings,
    advice.advice,
]
# These are left out by --match.
_WITHOUT_NAMES = (serving.serving, machines.hosts, waiting.waiting, steps.steps, findings.findings, advice.advice)
ANY_DEPTH = sys.maxsize
_PAGE_BYTES = 4_800_000
_PAGE_ROWS = 1_000  # of the longest table; every other limit is in proportion
_TRACE_BYTES, _PACKED_BYTES = 4_000_000, 1_000_000  # the largest trace to try packing, and to embed once packed
_BARS = 20


def describe(result: Result, shown: RowFilter | None = None, *, detailed: bool = False) -> Document:
    """Describe a result. Unless it is `detailed`, what only a page shows may be missing."""
    run = Run(result, shown or RowFilter(), detailed)
    sections = [topic(run) for topic in SECTIONS if run.shown.match is None or topic not in _WITHOUT_NAMES]
    opening, body, closing = (
        [one for one in sections if one.place == place] for place in ("opening", "body", "closing")
    )
    document = Document(overview.title(run), [*opening, *sorted(body, key=lambda one: one.importance), *closing])
    if run.shown.match is not None and not any(document.down_to(USEFUL).blocks(Table)):
        nothing = Paragraph(["No region, kernel or operator has ", Name(run.shown.match), " in its name."])
        return Document(document.title, [*opening, Section("match", "", [nothing]), *closing])
    return document


def packed_trace(folder: Path) -> str:
    """Pack the folder's trace for the page to hold, or return "" if it is too large."""
    trace, packed = folder / TRACE, b""
    if trace.exists() and trace.stat().st_size <= _TRACE_BYTES:
        packed = gzip.compress(trace.read_bytes(), compresslevel=1, mtime=0)
    return base64.b64encode(packed).decode() if len(packed) <= _PACKED_BYTES else ""


def write(result: Result, folder: Path, trace: Callable[[], str]) -> None:
    """Write report.html. `trace` gives `packed_trace`, and is called late, since the trace may still be in writing."""
    (folder / REPORT).write_text(page(result, trace), encoding="utf-8")


def page(result: Result, trace: Callable[[], str] = lambda: "") -> str:
    """Render the page, with fewer rows until it is small enough, since long names can outgrow any fixed number."""
    from tracemerge.report.render import html

    most = _PAGE_ROWS
    while True:
        rendered = html.page(describe(result, RowFilter(most, ANY_DEPTH), detailed=True), most_rows=most, trace=trace)
        if (size := len(rendered.encode())) <= _PAGE_BYTES or most <= 10:
            return rendered
        most = max(int(most * min(0.7, 0.7 * _PAGE_BYTES / size)), 10)


def plots(result: Result) -> dict[str, Plot]:
    """Return the plots that this result has figures for, by name."""
    return {plot.name: plot for plot in describe(result, RowFilter(_BARS, ANY_DEPTH)).blocks(Plot)}


def plot(result: Result, name: str) -> "Figure":
    """Draw a plot as a new figure, unknown to pyplot."""
    from tracemerge.report.render.plots import standalone

    if name not in (available := plots(result)):
        raise TracemergeError(
            f"This result has nothing to draw in a plot '{name}'. Choose from: {', '.join(available) or 'none'}."
        )
    return standalone(available[name])
