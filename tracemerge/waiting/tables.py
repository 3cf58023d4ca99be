"""Match the whole job's calls, and add the tables `waiting` and `collectives` to its result, and advice."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.confidence import Z95
from tracemerge.model.result import Communication, Result
from tracemerge.model.schema.waiting import COLLECTIVES, WAITING
from tracemerge.waiting import blame, costs, stragglers
from tracemerge.waiting.advice import advice_row
from tracemerge.waiting.arrivals import arrival_waits, link_by_messages
from tracemerge.waiting.job import Clocks, joined
from tracemerge.waiting.meetings import clock_errors_ns, expected_members, find_meetings, meeting_waits


def with_waiting(result: Result, hosts: Sequence[Communication], peak_w: float) -> Result:
    """Add what the hosts' communication shows. Time with no readings may have drawn `peak_w`."""
    job = joined(hosts)
    ranks = max(job.members.world_size.max(), job.lanes["size"].max())
    waits = _find_waits(job, all_traced=len(job.members) >= ranks)
    by_time, by_number = costs.weights(job)
    tallies, waits = costs.split_tallies(job, waits, by_time)
    caused, group = blame.find_causes(job, waits), stragglers.coupled_groups(job, waits)

    rows = job.members.join(costs.sum_tallies(tallies, ["member"], peak_w))
    rows = _with_caused(rows, caused).assign(
        calls=rows.calls.fillna(0),
        came_last=blame.times_last(job, waits, by_number).round(),
        slower_by=stragglers.slower_by(job.members, group),
        is_straggler=False,
        cause=None,
        evidence=None,
    )
    found = list(stragglers.find_stragglers(rows, group))
    for number, cause, evidence in (one for each in found for one in stragglers.explain(job, each)):
        rows.loc[number, ["is_straggler", "cause", "evidence"]] = True, cause, evidence
    waiting = rows[list(WAITING.columns)].sort_values(["rank", "host", "pid"], ignore_index=True)
    about = result.about | {"ranks": int(max(ranks, len(rows)))}
    result = replace(result, waiting=waiting, collectives=_collectives(tallies, peak_w), about=about)
    if not found:
        return result

    worst = max(found, key=lambda each: rows.caused_s[each.slow].sum())
    waiting_s = rows.waited_s.clip(1e-12)
    powers = rows.assign(waiting_w=rows.waited_j / waiting_s, waiting_sd_w=rows.half_j / Z95 / waiting_s)
    jitter = stragglers.jitter_share(job, waits, worst)
    saving = stragglers.estimate_saving(powers, worst, rows.cause[worst.slow[0]], jitter)
    if not saving.watts > 0:
        return result
    return replace(result, advice=pd.DataFrame([advice_row(result, rows.loc[worst.slow], saving)]))


def _find_waits(job: Communication, all_traced: bool) -> pd.DataFrame:
    """Time the wait of every call whose partners can be found. The columns are those of `meeting_waits`."""
    clocks = Clocks(job.members)
    meeting = find_meetings(job, clocks)
    link_by_messages(job, clocks)
    ahead_ns, expected = clock_errors_ns(job, clocks, meeting), expected_members(job, all_traced)
    parts = meeting_waits(job, meeting, ahead_ns, expected), arrival_waits(job, clocks, ahead_ns, expected)
    return costs.one_for_each_call(job, pd.concat(parts))


def _with_caused(rows: pd.DataFrame, caused: blame.Caused) -> pd.DataFrame:
    """Bound what each member caused by the job's relative errors. Any member may have caused what was not followed."""
    waited_j = max(rows.waited_j.sum(), 1e-12)
    is_known = rows.waited_s.notna()
    caused_j = pd.Series(caused.joules).where(is_known & bool(rows.waited_j.notna().any()))
    beyond_j = (rows.waited_high_j - rows.waited_j.fillna(0) - rows.half_j).fillna(0)
    return rows.assign(
        caused_s=pd.Series(caused.seconds).where(is_known),
        caused_j=caused_j,
        caused_low_j=caused_j * rows.waited_low_j.sum() / waited_j,
        caused_high_j=caused_j * (1 + rows.half_j.sum() / waited_j) + beyond_j.sum() - beyond_j + caused.unfollowed_j,
    )


def _collectives(tallies: pd.DataFrame, peak_w: float) -> pd.DataFrame:
    rows = costs.sum_tallies(tallies, costs.CLASS, peak_w).reset_index()
    rows = rows.assign(
        up_to_bytes=rows.up_to_bytes.astype("Int64").where(rows.up_to_bytes > 0),
        overlapped_s=(rows.time_s - rows.exposed_s).clip(0),
        transfer_j=np.maximum(rows.energy_j - rows.waited_j - rows.unmatched_j, 0),
    )
    return rows.sort_values(["energy_j", "time_s"], ascending=False, ignore_index=True)[list(COLLECTIVES.columns)]
