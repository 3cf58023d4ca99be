"""Decide whether any rank is to be named as a straggler, why it is late, and what mending that would save.

Some rank always comes last, and a pipeline's stages wait even when they are equal. So a rank is named only if its own
work takes longer than the others', too steadily for chance, and it causes more than its share of the waiting. The
constants are judgement.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.confidence import Z95
from tracemerge.model.result import Communication
from tracemerge.waiting.pace import PARTS

_LEAST_EXCESS = 0.03  # of the time, that a straggler's own work takes beyond the median rank's
_STANDS_OUT = 4  # times the others' standard deviation, that it takes beyond that too
_CHANCE = 0.02  # that any rank of a balanced job seems so steadily slow
_SAVING_ERROR = 0.2  # of the time that mending would save, at 95%
_LEAST_EXPLAINED = 0.6  # of a delay: if the trace shows this much of it in one cause, that is the cause


class Stragglers(NamedTuple):
    """The slow members of some that wait for one another."""

    slow: Ints  # the one that caused most comes first
    others: Ints


class Saving(NamedTuple):
    """Mean watts that the job would save over its present time, and the share of that time that it would save."""

    watts: float
    low_w: float
    high_w: float
    time_share: float


def coupled_groups(job: Communication, waits: pd.DataFrame) -> Ints:
    """Number the groups of members that wait for one another. Repeats of a run are apart, and so are replicas."""
    member, count = job.calls.member.to_numpy(), len(job.members)
    links = sparse.coo_array((np.ones(len(waits)), (member[waits.index], member[waits.late])), (count, count))
    return np.asarray(connected_components(links, directed=False)[1])


def find_stragglers(members: pd.DataFrame, group: Ints) -> Iterator[Stragglers]:
    """Yield the stragglers of each group that has any. `members` also has `caused_s`."""
    paced = members.dropna(subset="own")
    for _, rows in paced.groupby(group[paced.index]):
        shares = rows[["own", "own_at_first", *PARTS]]
        beyond = shares - shares.quantile(0.5, interpolation="lower")
        excess = beyond[["own", "own_at_first"]].min(axis=1)
        is_slow = (excess >= _LEAST_EXCESS) & (_chance(beyond[PARTS]) * len(paced) < _CHANCE)
        # Several may be about equally slow, as are the GPUs of one host. Then each comes last only some of the time.
        is_slow &= excess >= excess[is_slow].max() / 2
        slow, spread = rows[is_slow], 1.48 * (excess[~is_slow] - excess[~is_slow].median()).abs().median()
        if excess[is_slow].max() >= _STANDS_OUT * spread and slow.caused_s.mean() > rows.caused_s.mean():
            yield Stragglers(
                slow.caused_s.sort_values(ascending=False).index.to_numpy(), rows.index[~is_slow].to_numpy()
            )


def _chance(excess: pd.DataFrame) -> Floats:
    """Give each member's chance of so steady an excess over the parts of the run, or of being slowest in so many."""
    slowest = ((excess == excess.max()) & (excess >= _LEAST_EXCESS)).sum(axis=1).to_numpy()
    chances = [special.bdtrc(slowest - 1, excess.count(axis=1).to_numpy(), 1 / len(excess))]
    for joined in (1, 2, 4):  # parts that are shorter than a step differ by the program's own rhythm
        means = excess.T.groupby(np.arange(len(PARTS)) // joined).mean().T
        parts, spread = means.count(axis=1).to_numpy(), means.std(axis=1)
        spread = spread.clip(lower=max(np.nan_to_num(spread.dropna().median()), 1e-9))  # a few parts may agree by luck
        chances.append(special.stdtr(parts - 1, -(means.mean(axis=1) / spread).to_numpy() * np.sqrt(parts)))
    return np.asarray(len(chances) * np.fmin.reduce(chances))


def slower_by(members: pd.DataFrame, group: Ints) -> "pd.Series[float]":
    """Compare each member's own time with the median of its group. One that has no group has no figure."""
    by_group = members.own.groupby(group)
    usual = by_group.transform("quantile", 0.5, interpolation="lower")
    return (members.own / usual.where((usual > 0) & (by_group.transform("count") > 1)) - 1).astype(float)


def explain(job: Communication, found: Stragglers) -> Iterator[tuple[int, str | None, str | None]]:
    """Yield each straggler with its cause, and the evidence for that in words."""
    members, kernels = job.members, job.kernels
    usual = members.loc[found.others, ["own", "busy", "clock_hz"]].median()
    theirs = kernels[kernels.member.isin(found.others)]
    usual_s = (theirs.time_s / theirs.calls).groupby(theirs.kernel).median()
    for number in found.slow.tolist():
        member, ran = members.iloc[number], kernels[kernels.member == number]
        if not len(ran) or not usual.busy > 0:
            yield number, None, None
            continue
        excess, in_work = member.own - usual.own, member.busy - usual.busy
        expected_s = ran.calls * ran.kernel.map(usual_s)
        shared = ran[expected_s.notna()]
        in_pace = member.busy * (shared.time_s.sum() - expected_s.sum()) / ran.time_s.sum()
        parts = {"late_host": excess - in_work, "slower_kernels": in_pace, "more_work": in_work - in_pace}
        cause = max(parts, key=parts.__getitem__)
        longer = shared.time_s.sum() / expected_s.sum() - 1 if len(shared) else 0
        if parts[cause] < _LEAST_EXPLAINED * excess:
            yield number, None, None
        elif cause == "late_host":
            idle, usual_idle = member.own - member.busy, usual.own - usual.busy
            yield (
                number,
                cause,
                f"its GPU waits for its host {idle:.0%} of the time, against {usual_idle:.0%} on others",
            )
        elif cause == "more_work":
            yield number, cause, f"it has {parts[cause] / usual.busy:.0%} more work, in more or larger kernels"
        elif usual.clock_hz / member.clock_hz - 1 >= longer / 2:
            clocks = f"{member.clock_hz / 1e6:,.0f} MHz, against {usual.clock_hz / 1e6:,.0f} on others"
            yield number, "lower_clock", f"its GPU's clock is {clocks}, and the same kernels take {longer:.0%} longer"
        else:
            yield number, cause, f"the same kernels take {longer:.0%} longer there"


def jitter_share(job: Communication, waits: pd.DataFrame, found: Stragglers) -> float:
    """Estimate the share of the time that the others would still wait for one another, with the stragglers mended.

    The stragglers hide that. But the latest of the others is about as far behind their median as the first is ahead.
    """
    member = job.calls.member.to_numpy()[waits.index]
    is_other = np.isin(member, found.others)
    is_hidden = (waits.wait_s > 0) & job.lanes.meets.to_numpy()[job.calls.lane.to_numpy()[waits.index]]
    theirs = waits[is_other & is_hidden]
    usual_s = theirs.wait_s.groupby(job.calls.lane.to_numpy()[theirs.index]).transform("median")
    by_meeting = (theirs.wait_s - usual_s).groupby(theirs.late)
    ahead_s = by_meeting.transform("max") - by_meeting.transform("median")
    by_member = (theirs.cost_s * np.minimum(ahead_s / theirs.wait_s, 1)).groupby(member[is_other & is_hidden]).sum()
    return float(np.nan_to_num((by_member / job.members.elapsed_s).dropna().median()))


def estimate_saving(members: pd.DataFrame, found: Stragglers, cause: str | None, jitter: float) -> Saving:
    """Estimate what the job would save if the stragglers kept the others' pace.

    `members` also has its tallies' sums, `waiting_w` and `waiting_sd_w`. The others stop waiting, and the stragglers
    save their idle power, unless they hand work over. Faster kernels may take more energy above that, or less.
    """
    slow, others = members.loc[found.slow], members.loc[found.others]
    # The two are equal unless communication overlaps other work or a late host, which hides part of one of them.
    waited = members.waited_s / members.elapsed_s
    gaps = slow.own.max() - others.own.median(), waited[found.others].median() - waited[found.slow].min()
    lost = max(jitter, others.own.max() - others.own.median())
    share = max(np.nanmax(gaps) - lost, 0)
    handed_over = len(slow) / (len(slow) + len(others)) if cause == "more_work" else 0
    error = (_SAVING_ERROR + handed_over) * share + lost / 2 + (np.nanmax(gaps) - np.nanmin(gaps)) / 2
    watts = others.waiting_w.sum(min_count=1) + (0 if handed_over else slow.idle_w.sum())
    own_error_w = 0 if cause in ("late_host", "more_work") else slow.busy_w.sum() / 2
    half_w = math.hypot(error * watts, share * own_error_w, share * Z95 * others.waiting_sd_w.sum())
    # A collective that would run beside work also runs while a late host holds that up, and so hides the delay.
    hidden = (np.minimum(slow.exposed_s, slow.time_s - slow.exposed_s) / slow.elapsed_s).max()
    high_w = (share + (hidden if cause == "late_host" else 0)) * watts + half_w
    return Saving(share * watts, share * watts - half_w, high_w, share * (1 - handed_over))
