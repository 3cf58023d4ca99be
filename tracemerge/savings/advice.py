"""Add two tables to a result: `advice`, the changes that would save most, and `halved`.

`halved` lists the large families of kernels whose `energy_j` is no guide to what halving their time would save.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.result import Result
from tracemerge.savings import rules
from tracemerge.savings.model import Change, Estimate, Model
from tracemerge.savings.program import Program

_WORTHWHILE, _SURE = 0.02, 0.005  # a change is advised if it likely saves the first share, and surely the second
_LARGE_FAMILY = 0.1  # the share of the energy from which a family is tried for `halved`
_MOST_FAMILIES = 3
_MISLEADING = 0.1  # the least relative difference between a saving and what the work draws that is worth telling


def with_advice(result: Result) -> Result:
    """Add to the table `advice`, and fill `halved`, from the result's sample of its schedule."""
    if not result.schedule.weight.any():
        return result
    model = Model(Program(result))
    return replace(result, advice=_advice_rows(model), halved=_halved_rows(model))


def reason_for_difference(model: Model, change: Change, estimate: Estimate, drawn_j: float) -> str | None:
    """Name the reason why a change's energy clearly differs from the change in what its work draws, if it does."""
    is_outside_bounds = not estimate.low_j <= drawn_j <= estimate.high_j
    is_large = abs(estimate.change_j - drawn_j) > _MISLEADING * abs(drawn_j)
    return model.main_reason(change) if is_outside_bounds and is_large else None


def _advice_rows(model: Model) -> pd.DataFrame:
    rows: list[Any] = model.program.result.advice.to_dict("records")
    for code, finding in rules.findings(model):
        poor, likely, best = finding.changes
        if -model.likely_j(likely) < _WORTHWHILE * model.energy_j:
            continue
        estimate = model.predict(likely, [poor, best])
        if -estimate.high_j >= _SURE * model.energy_j:
            words = {"seen": finding.seen, "remedy": finding.remedy, "check": f"Afterwards, {finding.check}"}
            rows.append({"code": code, "cause": finding.cause, **words, **_as_saving(estimate)})
    return pd.DataFrame(rows).sort_values("saving_j", ascending=False, ignore_index=True) if rows else pd.DataFrame()


def _halved_rows(model: Model) -> pd.DataFrame:
    program, rows = model.program, []
    drawn_j = pd.Series(model.drawn_j).groupby(pd.Series(program.categories("family")), observed=True).sum()
    large_j = drawn_j[(drawn_j > _LARGE_FAMILY * model.energy_j) & (drawn_j.index != "other")]
    for family, joules in large_j.nlargest(_MOST_FAMILIES).items():
        left = np.where(program.among("family", str(family)), 0.5, 1)
        change = Change(time=left, energy=left)
        if abs(model.likely_j(change) + joules / 2) <= _MISLEADING * joules / 2:
            continue
        estimate = model.predict(change)
        if reason := reason_for_difference(model, change, estimate, -joules / 2):
            rows.append({"name": family, "drawn_j": joules / 2, "reason": reason, **_as_saving(estimate)})
    return pd.DataFrame(rows)


def _as_saving(estimate: Estimate) -> dict[str, float]:
    return {
        "saving_j": -estimate.change_j,
        "low_j": -estimate.high_j,
        "high_j": -estimate.low_j,
        "saving_s": -estimate.change_s,
    }
