"""Put a straggler into words: what the trace shows, and what to try."""

from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.model.result import Result
from tracemerge.waiting.stragglers import Saving

_MOST_NAMED = 4
_REMEDIES = {
    "slower_kernels": (
        "Check that GPU's clock, temperature and power cap, whether another process uses it, and whether the same "
        "launches get more data there. If it is slow by itself, leave its host out, as with `sbatch --exclude`."
    ),
    "lower_clock": (
        "Ask `nvidia-smi -q -d PERFORMANCE` or `amd-smi metric` why the clock is low. Have its cap, clock or cooling "
        "put right, or leave its host out, as with `sbatch --exclude`."
    ),
    "more_work": "Divide the work evenly among the ranks, by its cost and not by the number of items.",
    "late_host": (
        "See what that process does on the CPU that the others do not, such as loading data or logging, and whether it "
        "shares its cores. The trace shows that in the gaps before its kernels."
    ),
}
_UNKNOWN = "Compare its regions with the other ranks', in `process_regions` or in the trace."


def member_name(row: Any) -> str:
    """Name a row of `waiting`, as in `rank 5 on node1`."""
    who = f"process {row.pid}" if pd.isna(row.rank) else f"rank {row.rank}"
    return who if pd.isna(row.host) else f"{who} on {row.host}"


def straggler_sentence(result: Result, slow: pd.DataFrame) -> str:
    """Say who comes last, how often and why. `slow` is rows of `waiting`, the one that caused most first."""
    rows: list[Any] = list(slow.itertuples())
    first, *others = rows
    name = member_name(first)
    if (result.waiting.pid.eq(first.pid) & result.waiting.host.isin([first.host])).sum() > 1:
        name += f" ({first.gpu})"
    why = first.evidence if isinstance(first.evidence, str) else f"its own work takes {first.slower_by:.0%} longer"
    often = f"{first.came_last:,.0f} of its {first.calls:,.0f} collectives and messages"
    sentence = f"{name[0].upper()}{name[1:]} makes the others wait. It came last in {often}: {why}."
    if others:
        verb = "are" if len(others) > 1 else "is"
        sentence += f" About as slow {verb} {text.listed(map(member_name, others), _MOST_NAMED)}."
    if (ranks := result.about["ranks"]) > len(result.waiting):
        sentence += f" Only {len(result.waiting):,} of {ranks:,} ranks were traced, and another may be later still."
    return sentence


def advice_row(result: Result, slow: pd.DataFrame, saving: Saving) -> dict[str, Any]:
    """Make the row of `advice`, whose figures are for one step if there are steps."""
    step_s = result.per_unit.time_s[result.per_unit.unit == "step"]
    time_s = step_s.iloc[0] if len(step_s) else slow.elapsed_s.max()
    cause = slow.cause.iloc[0]
    all_traced = result.about["ranks"] <= len(result.waiting)
    return {
        "code": "straggler",
        "cause": cause,
        "seen": straggler_sentence(result, slow),
        "remedy": _REMEDIES.get(cause, _UNKNOWN),
        "check": "Afterwards, the ranks' `waited_j` should be small and about equal.",
        "saving_j": saving.watts * time_s,
        "low_j": (saving.low_w if all_traced else min(saving.low_w, 0)) * time_s,
        "high_j": saving.high_w * time_s * result.about["ranks"] / len(result.waiting),
        "saving_s": saving.time_share * time_s,
    }
