"""The limits of `diff --fail-above` and `--budget`. They pass only on sound, like runs."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from tracemerge.model.comparison import MORE, NODE, RUN, TOTAL, USUAL_STEP, Difference
from tracemerge.model.errors import TracemergeError

_ENERGY = {"gpu": "GPU energy", "node": "node energy", "cpu": "CPU energy", "memory": "memory energy"}
# B may be measured well, and yet not be what was to be checked.
_NOT_THE_RUNS = {"newer_recording": "a later recording lies beside B", "run_left_out": "some of B's runs failed"}


class Finding(NamedTuple):
    passes: bool
    message: str


class Gate:
    """Limits on the rise of energy in percent, in any scope that was measured, and on the joules of B's total."""

    def __init__(self, fail_above: float | None, budget_j: float | None) -> None:
        if math.isnan(fail_above or 0) or not (budget_j is None or 0 < budget_j < math.inf):
            raise TracemergeError("--fail-above takes a percentage, and --budget a positive number of joules.")
        self._fail_above, self._budget_j = fail_above, budget_j

    def judge(self, found: Difference) -> Iterator[Finding]:
        """Yield what there is to say of each limit. What cannot be judged does not pass."""
        if self._fail_above is None and self._budget_j is None:
            return
        if reason := _why_not_judged(found):
            yield Finding(False, f"the gate does not pass. {reason}")
            return
        if self._fail_above is not None:
            yield from _judge_rises(found, self._fail_above)
        if self._budget_j is not None:
            yield _judge_budget(found, self._budget_j)


def _why_not_judged(found: Difference) -> str:
    total = found.rows.iloc[0]
    if found.unlike:
        return " ".join(found.unlike)
    if not (total.a_cost_j > 0 and total.b_cost_j > 0):
        return "No energy was measured. Check the warnings."
    reasons = [f"{words} ({code})" for code, words in _NOT_THE_RUNS.items() if code in found.incomplete]
    return f"It cannot tell that B is what you meant to check, since {' and '.join(reasons)}." if reasons else ""


def _judge_rises(found: Difference, limit: float) -> Iterator[Finding]:
    """Judge the total and the node. An outlying step widens the interval, so the usual step is judged too."""
    unit = f"per {found.per or RUN}"
    subjects = {
        TOTAL: f"{_ENERGY[found.scope]} {unit}",
        NODE: f"{_ENERGY[NODE]} {unit}",
        USUAL_STEP: f"without the outlying steps, {_ENERGY[found.scope]} {unit}",
    }
    rises: list[Any] = list(
        found.rows[found.rows.scope.isin(subjects) & (found.rows.change_percent > limit)].itertuples()
    )
    # Outliers that recur in a run, as checkpoints do, are no chance, however wide they make the interval.
    outliers = found.outliers[found.outliers.side == "B"] if len(found.outliers) else found.outliers
    recur = len(outliers) > 1 and outliers.source.duplicated().any()
    clear = [row for row in rises if row.verdict == MORE or recur]
    doubt = "" if clear else ", but that is within the interval, so the gate passes. Add runs to be sure"
    for row in clear or rises:
        yield Finding(
            not clear, f"{subjects[row.scope]} rose by {row.change_percent:.1f}%, more than {limit:g}%{doubt}."
        )


def _plain(joules: float, digits: int = 6) -> str:
    """Write joules as --budget takes them: with no prefix, and no exponent."""
    return f"{Decimal(f'{joules:.{digits}g}'):,f}"


def _judge_budget(found: Difference, budget_j: float) -> Finding:
    if found.incomplete:
        codes = ", ".join(found.incomplete)
        return Finding(False, f"the budget cannot be checked on an incomplete or disturbed run ({codes}).")
    used_j = found.rows.b_cost_j.iloc[0]
    within = bool(used_j <= budget_j)
    words = (
        f"{_plain(used_j)} J per {found.per or RUN} is {'within' if within else 'over'} the budget of "
        f"{_plain(budget_j, 10)} J for {_ENERGY[found.scope]}."
    )
    for node_j in found.rows.b_cost_j[found.rows.scope == NODE]:
        words += f" The whole node used {_plain(node_j)} J. To budget that, add --scope node."
    return Finding(within, words)
