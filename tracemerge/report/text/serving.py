"""What a printed report says of an inference server: its requests, and the phases of its traced steps."""

from collections.abc import Iterator
from typing import Any

from tracemerge import text
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.text.blocks import Line, Listing, Row, Section
from tracemerge.report.views import serving


def sections(result: Result) -> Iterator[Section]:
    yield [Line(sentence) for sentence in serving.sentences(result)]
    if rows := [_phase(row) for row in views.each_row(serving.phases(result))]:
        yield [Listing("Requests", rows, ("Count",)), Line(serving.CONVENTION, "note")]
    named = zip(serving.batch_names(result.batches), views.each_row(result.batches), strict=True)
    if rows := [Row(name, {"Time": text.seconds(row.time_s)} | _per_token(row)) for name, row in named]:
        yield [Listing("Decoding at once", rows)]
    if rows := [_traced(row) for row in views.each_row(serving.traced_phases(result))]:
        yield [Listing("Phase", rows, ("Steps", "Time"))]


def _joules(row: Any) -> dict[str, str]:
    return {"Joules (95%)": text.bounded(row.energy_j, row.low_j, row.high_j)}


def _per_token(row: Any) -> dict[str, str]:
    each = views.joules(row.per_token_j, row.per_token_low_j, row.per_token_high_j)
    return {"Tokens": text.rounded(row.tokens, 3), "Per token (95%)": each}


def _phase(row: Any) -> Row:
    each = views.joules(row.each_j, row.each_low_j, row.each_high_j)
    cells = _joules(row) | {"Per": row.unit, "Count": f"{row.amount:,.0f}", "Each (95%)": each}
    return Row(row.name, {name: "? " * ("95%" in name and not row.resolved) + cell for name, cell in cells.items()})


def _traced(row: Any) -> Row:
    return Row(row.name, {"Steps": f"{row.calls:,}", "Time": text.seconds(row.time_s)} | _joules(row) | _per_token(row))
