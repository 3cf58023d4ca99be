"""The energy of an inference server's requests, arranged for showing."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import RESOLVED
from tracemerge.model.result import Result
from tracemerge.report.views.wording import joules

UNITS = {"request": "request", "input_token": "input token", "output_token": "output token"}
_PARTS = {"input_token": "Prefill", "output_token": "Decode", "request": "All requests"}
CONVENTION = "A decode step is shared equally among its requests. Figures per unit include their part of the idle."


def phases(result: Result) -> pd.DataFrame:
    """List prefill, decode and their sum: the `name`, the work's joules, and as `each_j` the cost of one `unit`."""
    units = result.per_unit.set_index("unit").reindex(list(_PARTS)).dropna(subset="energy_j")
    units = units if len(result.requests) else units.iloc[:0]
    bounds = ("energy_j", "low_j", "high_j")
    rows = pd.DataFrame({name: (units[name] - units.idle_j) * units["count"] for name in bounds})
    return rows.assign(
        name=[_PARTS[unit] for unit in units.index],
        unit=[UNITS[unit] for unit in units.index],
        amount=units["count"],
        each_j=units.energy_j,
        each_low_j=units.low_j,
        each_high_j=units.high_j,
        resolved=(rows.high_j - rows.low_j) / 2 <= RESOLVED * rows.energy_j,
    )


def own_units(result: Result) -> pd.DataFrame:
    """Select the rows of `per_unit` that are not shown with the requests."""
    return result.per_unit[~result.per_unit.unit.isin(list(UNITS) if len(result.requests) else [])]


def sentences(result: Result) -> Iterator[str]:
    """Say what all requests used, and how single ones differ."""
    rows = result.requests.dropna(subset="energy_j")
    if not len(rows):
        yield from [f"{text.count(len(result.requests), 'request')}, with no energy measured."] * bool(
            len(result.requests)
        )
        return
    work_j, cost_j, tokens = rows.energy_j.sum(), rows.cost_j.sum(), rows.output_tokens.sum()
    yield (
        f"{text.count(len(rows), 'request')} used {text.rounded(work_j)} J, and "
        f"{text.rounded(max(cost_j - work_j, 0), cost_j / 1000)} J more were idle with none in flight."
    )
    if len(rows) > 1:
        half = float(np.median((rows.high_j - rows.low_j) / 2 / rows.energy_j.clip(lower=1e-30)))
        low, median, high = (text.rounded(j, j / 10) for j in rows.energy_j.quantile([0.05, 0.5, 0.95]))
        yield f"The median request used {median} J; 90% used {low} to {high} J. Each is known to about {half:.0%}."
    if tokens and rows.output_tokens.notna().all():
        each = text.rounded(cost_j / tokens)
        yield f"Counting prefill too, as other tools do, gives {each} J per output token."


def batching(result: Result) -> Iterator[str]:
    """Say what larger batches save, where the bounds show it."""
    rows = result.batches.dropna(subset="per_token_j")
    if len(rows) > 1 and rows.per_token_high_j.iloc[-1] < rows.per_token_low_j.iloc[0]:
        few, many = map(joules, *(rows[f"per_token{end}_j"].iloc[[0, -1]] for end in ("", "_low", "_high")))
        names = batch_names(rows)
        yield f"Decoding a token takes {few} in a batch of {names[0]}, and {many} in one of {names[-1]}."


def per_unit(result: Result) -> list[tuple[str, str]]:
    """List the cost of an output token, an input token and a request, each after its name."""
    rows = phases(result).reindex(["output_token", "input_token", "request"]).dropna(subset="each_j")
    return list(zip(rows.unit, map(joules, rows.each_j, rows.each_low_j, rows.each_high_j), strict=True))


def batch_names(batches: pd.DataFrame) -> list[str]:
    return [
        f"{most}" if least == most else f"{least} to {most}"
        for least, most in zip(batches.least, batches.most, strict=True)
    ]


def traced_phases(result: Result) -> pd.DataFrame:
    """Select the phases of a trace's steps, with the bounds of `per_token_j`."""
    rows = result.groups[result.groups.by == "phase"]
    return rows.assign(per_token_low_j=rows.low_j / rows.tokens, per_token_high_j=rows.high_j / rows.tokens)
