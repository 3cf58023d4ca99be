"""An inference server: the energy of its requests and tokens, and the phases of its traced steps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.schema.energy import GROUPS, PER_UNIT
from tracemerge.model.schema.serving import BATCHES, REQUESTS, BatchRow
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Block, Column, Figure, Name, Plot, Section, Table
from tracemerge.report.moments import request_moment
from tracemerge.report.sections import BOUNDS, Run, schema_columns

_PHASES = {"input_token": "Prefill", "output_token": "Decode", "request": "All requests"}
_CONVENTION = "A decode step is shared equally among its requests. Figures per unit include their part of the idle."


def serving(run: Run) -> Section:
    result, blocks = run.result, list[Block]()
    if len(result.batches):
        caption = f"Energy to decode one token against the size of the batch, with {BOUNDS}."
        title = "Decode energy per token against concurrency"
        blocks += [Plot("concurrency", "concurrency", result.batches, caption, title), _batches(result.batches)]
    if len(result.requests):
        blocks = [_phases(result.per_unit), *blocks, _requests(result.requests, run.shown.top // 4)]
        if len(known := result.requests[["output_tokens", "energy_j", "concurrency"]].astype(float).dropna()):
            blocks.append(Plot("requests", "requests", known, "Energy of each request against its length."))
    if len(traced := run.groups("phase")):
        blocks.append(_traced_phases(traced))
    return Section("requests", "Requests" if len(result.requests) else "Phases", blocks, ESSENTIAL)


def _phases(per_unit: pd.DataFrame) -> Table:
    """Tabulate prefill, decode and their sum: the energy of all their work, and the cost of one token or request."""
    units = per_unit.set_index("unit").reindex(list(_PHASES)).dropna(subset="energy_j").reset_index()
    data = pd.DataFrame(
        {name: (units[name] - units.idle_j) * units["count"] for name in ("energy_j", "low_j", "high_j")}
    )
    works = list(map(figures.joules, data.energy_j, data.low_j, data.high_j))
    data = data.assign(name=units.unit.map(_PHASES), unit=units.unit.str.replace("_", " "), amount=units["count"])
    data = data.assign(each_j=units.energy_j, each_low_j=units.low_j, each_high_j=units.high_j)
    rows = PER_UNIT.rows(units)
    columns = [
        Column("Phase", [f"{name}, by {unit}" for name, unit in zip(data.name, data.unit, strict=True)]),
        Column("Each", [figures.joules(row.energy_j, row.low_j, row.high_j) for row in rows]),
        Column("Count", [figures.number(row.count) for row in rows]),
        Column("Work", works, importance=USEFUL, hint="Of all of them, without idle energy."),
        *schema_columns(PER_UNIT, rows),
    ]
    data = data.assign(resolved=[not work.unresolved for work in works])
    return Table("phases", columns, data, caption=f"Energy per token and per request, with {BOUNDS}.", note=_CONVENTION)


def batch_name(row: BatchRow) -> str:
    return f"{row.most}" if row.least == row.most else f"{row.least} to {row.most}"


def per_token(row: BatchRow) -> Figure:
    return figures.joules(row.per_token_j, row.per_token_low_j, row.per_token_high_j)


def _batches(batches: pd.DataFrame) -> Table:
    rows = BATCHES.rows(batches)
    columns = [
        Column("Decoding at once", [batch_name(row) for row in rows]),
        Column("Per token", [per_token(row) for row in rows]),
        Column("Tokens", [figures.number(row.tokens) for row in rows], hint="Estimated from the steps' times."),
        Column("Time", [figures.seconds(row.time_s) for row in rows], importance=USEFUL),
        *schema_columns(BATCHES, rows),
    ]
    caption = f"Decode by the number of requests decoding at once, with {BOUNDS}. The tokens are estimated."
    return Table("batches", columns, batches, caption=caption, importance=USEFUL)


def _requests(requests: pd.DataFrame, most: int) -> Table:
    rows = REQUESTS.rows(requests.nlargest(most, "energy_j"))
    several_logs = len({row.source for row in rows}) > 1
    numbers = [replace(figures.number(row.request), moment=request_moment(row)) for row in rows]
    in_flight = "The mean number of requests, itself included."
    columns = [
        Column("Request", numbers, hint="Its position in its log, from 0."),
        Column("Energy", [figures.joules(row.energy_j, row.low_j, row.high_j) for row in rows]),
        Column("Prefill", [figures.rounded(row.prefill_j, (row.high_j - row.low_j) / 2) for row in rows], "J"),
        Column("Decode", [figures.rounded(row.decode_j, (row.high_j - row.low_j) / 2) for row in rows], "J"),
        Column("Input tokens", [figures.number(row.input_tokens) for row in rows]),
        Column("Output tokens", [figures.number(row.output_tokens) for row in rows]),
        Column("In flight", [figures.number(row.concurrency, ".1f") for row in rows], hint=in_flight),
        Column("Time", [figures.seconds(row.time_s) for row in rows]),
        Column("Id", [Name(row.id) if row.id else "" for row in rows]),
        Column("Log", [Name(row.source) if several_logs else "" for row in rows]),
        *schema_columns(REQUESTS, rows),
    ]
    title = "Request by request, the costliest first"
    return Table("requests", columns, requests, title, file="csv/requests.csv", importance=DETAIL, folded=True)


def _traced_phases(phases: pd.DataFrame) -> Table:
    rows = GROUPS.rows(phases)
    ends = zip(phases.per_token_j, phases.low_j / phases.tokens, phases.high_j / phases.tokens, strict=True)
    columns = [
        Column("Phase", [Name(row.name) for row in rows]),
        Column("Energy", [figures.work(row) for row in rows], "J"),
        Column("Per token", [figures.joules(*figure) for figure in ends]),
        Column("Tokens", [figures.number(row.tokens) for row in rows], importance=USEFUL),
        Column("Steps", [figures.number(row.calls) for row in rows], importance=USEFUL),
        Column("Time", [figures.seconds(row.time_s) for row in rows], importance=USEFUL),
        *schema_columns(GROUPS, rows),
    ]
    about = "The work launched inside the server's steps, without idle energy."
    return Table("traced_phases", columns, phases, "Traced steps by phase", about)


def findings(run: Run) -> Iterator[str]:
    """Say what all requests used, how single ones differ, and what larger batches save."""
    rows = run.result.requests.dropna(subset="energy_j")
    if not len(rows):
        if len(run.result.requests):
            yield f"{text.count(len(run.result.requests), 'request')}, with no energy measured."
        return
    work_j, cost_j, tokens = rows.energy_j.sum(), rows.cost_j.sum(), rows.output_tokens.sum()
    yield (
        f"{text.count(len(rows), 'request')} used {text.rounded(work_j)} J, and "
        f"{text.rounded(max(cost_j - work_j, 0), cost_j / 1000)} J more were idle with none in flight."
    )
    if len(rows) > 1:
        known_to = float(np.median((rows.high_j - rows.low_j) / 2 / rows.energy_j.clip(lower=1e-30)))
        low, median, high = (text.rounded(j, j / 10) for j in rows.energy_j.quantile([0.05, 0.5, 0.95]))
        yield f"The median request used {median} J; 90% used {low} to {high} J. Each is known to about {known_to:.0%}."
    if tokens and rows.output_tokens.notna().all():
        yield f"Counting prefill too, as other tools do, gives {text.rounded(cost_j / tokens)} J per output token."
    batches = BATCHES.rows(run.result.batches.dropna(subset="per_token_j"))
    if len(batches) > 1 and batches[-1].per_token_high_j < batches[0].per_token_low_j:
        few, many = batches[0], batches[-1]
        yield (
            f"Decoding a token takes {per_token(few)} in a batch of {batch_name(few)}, "
            f"and {per_token(many)} in one of {batch_name(many)}."
        )
