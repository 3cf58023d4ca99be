"""Follow each wait back to the rank whose own work was late.

A rank may come last only because it had to wait for another. So a wait's cost passes on to the late rank's earlier
waits, as far as those explain the delay, and the rest stays with it. The idea is that of Böhme, Geimer, Wolf and
Arnold, "Identifying the root causes of wait states in large-scale parallel applications" (ICPP 2010).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Floats, Ints, totals_by
from tracemerge.model.result import Communication

_MOST_HOPS, _NEGLIGIBLE = 256, 1e-4  # a cost is followed so far, and until this share of it is left


class Caused(NamedTuple):
    """What each member made others spend."""

    seconds: Floats
    joules: Floats
    unfollowed_j: float  # whose cause lay too far back


def find_causes(job: Communication, waits: pd.DataFrame) -> Caused:
    """Assign the waits' `cost_s` and `cost_j` to members. `waits` is by row of calls, with `wait_s` and `late`."""
    calls, members = job.calls, len(job.members)
    member, start = calls.member.to_numpy(), calls.start_ns.to_numpy()
    spans = (
        calls.groupby("member")
        .agg(first=("start_ns", "min"), last=("end_ns", "max"))
        .reindex(range(members), fill_value=0)
    )
    first, length = spans["first"].to_numpy(), (spans["last"] - spans["first"]).to_numpy() + 1
    base = np.cumsum(length) - length

    def place(rows: Ints, times: Ints) -> Ints:
        """Lay all members' times end to end on one axis."""
        return np.asarray(base[member[rows]] + (times - first[member[rows]]).clip(0, length[member[rows]] - 1))

    in_step_ns = _last_in_step(job, waits)
    waits = waits[waits.cost_s > 0]
    middle = place(waits.index.to_numpy(), (start[waits.index] + _nanoseconds(waits.wait_s.to_numpy() / 2)))
    waits, middle = waits.iloc[np.argsort(middle, kind="stable")], np.sort(middle)
    rows, late, own_s = waits.index.to_numpy(), waits.late.to_numpy(), waits.cost_s.to_numpy()
    wait_s, total_s = waits.wait_s.to_numpy(), np.append(0, np.cumsum(own_s))

    def waits_before(ending: Ints, within_ns: Ints) -> tuple[Ints, Ints]:
        """Find the range of a member's waits in the time before one of its calls."""
        since = np.searchsorted(middle, place(ending, np.asarray(start[ending] - within_ns)))
        return since, np.searchsorted(middle, place(ending, start[ending]))

    # Since the two were last in step, the late one may have waited for longer than the other did.
    apart_ns = start[rows] - in_step_ns[rows]
    own_since, own_until = waits_before(rows, apart_ns)
    since, until = waits_before(late, apart_ns + _nanoseconds(wait_s))
    held_s = total_s[until] - total_s[since]
    passed = ((held_s - total_s[own_until] + total_s[own_since]) / wait_s).clip(0, 1)
    per_second = passed / np.maximum(held_s, 1e-12)

    def settle(cost: Floats) -> Floats:
        settled, enough = np.zeros(members), _NEGLIGIBLE * cost.sum()
        for _ in range(_MOST_HOPS):
            settled += np.bincount(member[late], cost * (1 - passed), len(settled))
            steps = (np.bincount(edge, cost * per_second, len(cost) + 1) for edge in (since, until))
            cost = np.maximum(np.cumsum(np.subtract(*steps))[:-1], 0) * own_s
            if cost.sum() <= enough:
                break
        return settled

    cost_j = np.nan_to_num(waits.cost_j.to_numpy())
    joules = settle(cost_j)
    return Caused(settle(own_s), joules, max(cost_j.sum() - joules.sum(), 0))


def _nanoseconds(seconds: Floats) -> Ints:
    return np.asarray(seconds * 1e9, np.int64)


def _last_in_step(job: Communication, waits: pd.DataFrame) -> Ints:
    """Find when each call's member was last known to be in step with its partners: at a meeting, or after a wait."""
    calls = job.calls
    lane = calls.lane.to_numpy()[waits.index]
    rows = waits.index[job.lanes.meets.to_numpy()[lane] | (waits.wait_s > 0)]
    in_step = calls.loc[rows, ["member", "end_ns"]].assign(company=waits.company).sort_values("end_ns", kind="stable")
    ends = in_step.groupby(["member", "company"]).end_ns.shift(fill_value=0).reindex(calls.index, fill_value=0)
    return np.asarray(ends.clip(calls.start_ns.groupby(calls.member).transform("min"), calls.start_ns))


def times_last(job: Communication, waits: pd.DataFrame, weight: Floats) -> Floats:
    """Count by member the calls in which others waited for it. One that returns at once counts as the next one."""
    calls = job.calls[["member", "event", "tally"]].assign(weight=weight, is_late=False)
    calls.loc[waits.late[waits.wait_s > 0].unique(), "is_late"] = True
    events = calls.groupby(["member", "event"]).max()
    blocks = events.tally.to_numpy() >= 0
    counted = np.unique(np.searchsorted(np.flatnonzero(blocks), np.flatnonzero(events.is_late)))
    last = events[blocks].iloc[counted[counted < blocks.sum()]]
    return totals_by(last.index.get_level_values("member").to_numpy(), len(job.members), last.weight.to_numpy())
