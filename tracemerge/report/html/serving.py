"""The report's tables and chart of an inference server: its requests, and the phases of its traced steps."""

from typing import Any

from tracemerge import text
from tracemerge.model.confidence import RESOLVED
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.html import components
from tracemerge.report.html.components import Cell, Column, HtmlTable
from tracemerge.report.views import serving


def _bounded(title: str, value: str, low: str, high: str, hint: str = "") -> Column:
    def cell(row: Any) -> Cell:
        figures = [getattr(row, name) for name in (value, low, high)]
        return Cell(views.joules(*figures), figures[0], figures[2] - figures[1] > 2 * RESOLVED * figures[0])

    return Column(title, cell, f"With 95% bounds. {hint}".strip())


_ENERGY = _bounded("Energy", "energy_j", "low_j", "high_j")
_PER_TOKEN = _bounded("Per token", "per_token_j", "per_token_low_j", "per_token_high_j")
_TIME, _TOKENS = (
    components.figure("Time", "time_s", text.seconds),
    components.figure("Tokens", "tokens", components.whole),
)


def tables(result: Result, most: int) -> dict[str, HtmlTable | None]:
    each = _bounded("Each", "each_j", "each_low_j", "each_high_j", "Its part of the idle energy is included.")
    count, steps = (components.figure(*pair, components.whole) for pair in (("Count", "amount"), ("Steps", "calls")))
    phase, batch = components.words("Phase", "name"), components.words("Decoding at once", "name")
    batches = result.batches.assign(name=serving.batch_names(result.batches))
    return {
        "served": components.table(
            "served", serving.phases(result), [phase, _ENERGY, components.words("Per", "unit"), count, each]
        ),
        "batches": components.table("batches", batches, [batch, _TIME, _TOKENS, _PER_TOKEN]),
        "requests": _requests(result, most // 4),
        "phases": components.table(
            "phases", serving.traced_phases(result), [phase, _ENERGY, steps, _TIME, _TOKENS, _PER_TOKEN]
        ),
    }


def _requests(result: Result, most: int) -> HtmlTable | None:
    rows = result.requests.nlargest(most, "energy_j")

    def part(title: str, name: str) -> Column:
        return Column(
            title, lambda row: Cell(text.rounded(joules := getattr(row, name), (row.high_j - row.low_j) / 2), joules)
        )

    columns = [
        components.figure("Request", "request", components.whole, "Its position in its log, from 0."),
        _ENERGY,
        part("Prefill J", "prefill_j"),
        part("Decode J", "decode_j"),
        components.figure("Input tokens", "input_tokens", components.whole),
        components.figure("Output tokens", "output_tokens", components.whole),
        components.figure("In flight", "concurrency", "{:.1f}".format, "The mean number of requests, itself included."),
        _TIME,
        components.words("Id", "id"),
        *[components.words("Log", "source")] * (rows.source.nunique() > 1),
    ]
    note = components.cut_note(len(rows), len(result.requests), "costliest", "csv/requests.csv")
    return components.table("requests", rows, columns, note)


def chart(result: Result) -> list[dict[str, Any]]:
    """Make the points of energy per token against the size of the batch."""
    return [
        {"batch": row.batch, "joules": joules, "about": f"{name} at once\n{views.joules(*joules)} a token"}
        for name, row in zip(serving.batch_names(result.batches), views.each_row(result.batches), strict=True)
        for joules in [(row.per_token_j, row.per_token_low_j, row.per_token_high_j)]
    ]
