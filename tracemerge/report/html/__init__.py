"""report.html: one file that works offline, and stays small for any size of run."""

import base64
import gzip
from pathlib import Path

from tracemerge.export.perfetto.layout import STARTUP
from tracemerge.formats.result import REPORT, TRACE
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.html import charts, components, headline, overview, quality, serving, tables
from tracemerge.report.views import fleet, steps
from tracemerge.report.views.findings import findings
from tracemerge.report.views.methods import methods
from tracemerge.report.views.serving import CONVENTION

_MOST_BYTES = 4_800_000
_MOST_ROWS = 1_000  # of the longest table; every other limit is in proportion
_TRACE_BYTES, _PACKED_BYTES = 4_000_000, 1_000_000  # the largest trace to try packing, and to embed once packed


def write(result: Result, folder: Path) -> None:
    (folder / REPORT).write_text(_within_size_limit(result, _packed(folder / TRACE)), encoding="utf-8")


def page(result: Result) -> str:
    """Render the report with no trace inside. Its button asks for the trace's file."""
    return _within_size_limit(result, None)


def _packed(trace: Path) -> str | None:
    if not trace.exists() or trace.stat().st_size > _TRACE_BYTES:
        return None
    packed = gzip.compress(trace.read_bytes(), compresslevel=1, mtime=0)
    return base64.b64encode(packed).decode() if len(packed) <= _PACKED_BYTES else None


def _within_size_limit(result: Result, trace: str | None) -> str:
    """Render the page, with fewer rows until it fits, since long names can outgrow any fixed number."""
    totals, most = views.run_totals(result), _MOST_ROWS
    rankings = overview.of(result, totals)
    fixed = {
        "convention": CONVENTION,
        "basis": result.basis,
        "totals": totals,
        "head": headline.of(result, totals),
        "warned": headline.caveats(result, "warning"),
        "noted": headline.caveats(result, "note"),
        "rankings": rankings,
        "findings": findings(result, kernels_ranked=any(ranking.section == "kernels" for ranking in rankings)),
        "costliest_step": steps.costliest(result.steps),
        "host_caution": fleet.caution(totals),
        "heat": charts.heat(result),
        "notes": quality.notes(result, totals),
        "methods": methods(result),
        "versions": quality.versions(),
        "trace": trace,
        "startup": STARTUP,
    }
    while True:
        shown = tables.of(result, totals, most) | quality.tables(result, most // 5) | serving.tables(result, most)
        html = components.render("report.html", **fixed, tables=shown, data=charts.of(result, totals, most))
        if (size := len(html.encode())) <= _MOST_BYTES or most <= 10:
            return html
        most = int(most * min(0.7, 0.7 * _MOST_BYTES / size))
