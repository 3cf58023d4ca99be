"""Steps and requests as stretches of time, which a page can show in its timeline."""

from typing import NamedTuple

import pandas as pd

from tracemerge.model.result import Result, work_plus_idle
from tracemerge.model.schema.energy import STEPS, StepRow
from tracemerge.model.schema.serving import REQUESTS, RequestRow


class Moment(NamedTuple):
    name: str
    start_ns: int  # in Unix time
    end_ns: int


def step_moment(row: StepRow) -> Moment | None:
    """Place a step. Results of 0.1.0 do not say when theirs ran."""
    return (
        None if row.start_ns is None or row.end_ns is None else Moment(f"Step {row.step:,}", row.start_ns, row.end_ns)
    )


def request_moment(row: RequestRow) -> Moment | None:
    if row.start_ns is None or not row.time_s > 0:
        return None
    return Moment(f"Request {row.request:,}", row.start_ns, row.start_ns + round(row.time_s * 1e9))


def timed_requests(result: Result) -> pd.DataFrame:
    """Select the requests that have a time and an energy, and add their `end_ns`."""
    if not len(result.requests):
        return result.requests
    rows = result.requests.dropna(subset=["start_ns", "time_s", "energy_j"])
    return rows.assign(end_ns=rows.start_ns + (rows.time_s * 1e9).astype("int64"))


def costliest(result: Result) -> list[tuple[str, Moment]]:
    """Name and place the costliest step after the warm-up, and the costliest request."""
    found = []
    if len(result.steps):
        top = work_plus_idle(result.steps).mask(result.steps.skipped).dropna().nlargest(1).index
        found += [("Costliest step", step_moment(row)) for row in STEPS.rows(result.steps.loc[top])]
    if len(result.requests):
        rows = REQUESTS.rows(timed_requests(result).nlargest(1, "energy_j"))
        found += [("Costliest request", request_moment(row)) for row in rows]
    return [(label, moment) for label, moment in found if moment]
