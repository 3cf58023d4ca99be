"""Gather the calls of each collective into a *meeting*. They end together, so the shortest one came last."""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Floats, Ints, totals_by
from tracemerge.model.result import Communication
from tracemerge.waiting.job import Clocks, lane_edges
from tracemerge.waiting.pairing import Lane, pair_lanes

_MOST_TRIED = 8  # of the lanes on its own host with which a lane is compared, and as many on others
_RHYTHM = 8  # a lane's first so many gaps say which lanes on other hosts are worth comparing
_DRIFT_KNOTS = 16


def find_meetings(job: Communication, clocks: Clocks) -> Ints:
    """Give each call the row of its meeting's first call, which may be its own, and link the members' clocks."""
    edges, meeting = lane_edges(job), np.arange(len(job.calls))
    lanes = job.lanes.assign(calls=np.diff(edges))
    lanes = lanes[lanes.meets & (lanes.calls > 0) & (lanes["size"] != 1)]
    # The surest evidence links clocks first: named groups, then pairs, then what is rare and so probably spans hosts.
    lanes = lanes.assign(most=lanes.groupby("channel").calls.transform("max"))
    lanes = lanes.sort_values(
        ["is_stated", "is_pairwise", "most", "member", "calls"], ascending=[False, False, True, True, True]
    )
    end, order = job.calls.end_ns.to_numpy(), job.calls.order.to_numpy()
    length = end - job.calls.start_ns.to_numpy()

    def gather(channel: pd.DataFrame) -> int:
        """Gather one channel's calls, and count the clocks among its members that are still apart."""
        rows, members = [slice(edges[lane], edges[lane + 1]) for lane in channel.index], channel.member.to_numpy()
        numbered = zip(rows, channel.is_numbered, strict=True)
        series = [Lane(end[own], length[own], order[own], is_numbered) for own, is_numbered in numbered]
        # More members than the group has are of several runs, or of groups with one name.
        same_group = channel.is_stated.iloc[0] and not 0 < channel["size"].iloc[0] < len(channel)
        firsts = _gather(series, edges[channel.index], members, clocks, bool(same_group))
        for own, first in zip(rows, firsts, strict=True):
            meeting[own] = first
        return len(np.unique(clocks.linked[members]))

    for channel, apart in [(channel, gather(channel)) for _, channel in lanes.groupby("channel", sort=False)]:
        if len(np.unique(clocks.linked[channel.member])) < apart:  # a later channel has linked what this could not
            gather(channel)
    return meeting


def _gather(lanes: list[Lane], first_rows: Ints, members: Ints, clocks: Clocks, same_group: bool) -> list[Ints]:
    """Have each lane of a channel join the meetings of earlier lanes. One with calls left over leads new meetings."""
    meetings = [first + np.arange(len(lane.end)) for lane, first in zip(lanes, first_rows, strict=True)]
    rhythms = np.array([np.resize(np.diff(lane.end[: _RHYTHM + 1]), _RHYTHM) for lane in lanes])
    leaders, followers = np.zeros(0, np.int64), np.zeros(len(lanes), np.int64)
    for number, (lane, member) in enumerate(zip(lanes, members.tolist(), strict=True)):
        others = leaders[members[leaders] != member]
        is_near = clocks.host[members[others]] == clocks.host[member]
        unlike = np.abs(rhythms[others] - rhythms[number]).sum(axis=1)
        near, far = (others[own][np.argsort(unlike[own], kind="stable")[:_MOST_TRIED]] for own in (is_near, ~is_near))
        # The largest group goes first, or a group that spans many hosts would fall into pieces.
        largest = others[~is_near][followers[others[~is_near]] == followers.max()][:1]
        is_alone = np.ones(len(lane.end), bool)
        for leader in dict.fromkeys([*near, *largest, *far]):
            other = members[leader]
            known, offset_ns = clocks.are_linked(member, other), clocks.offset_ns(member, other)
            if pairs := pair_lanes(lane, lanes[leader], offset_ns, offset_is_known=known, same_group=same_group):
                clocks.link(member, other, pairs.offset_ns)
                joins = is_alone[pairs.own]
                meetings[number][pairs.own[joins]] = meetings[leader][pairs.other[joins]]
                is_alone[pairs.own] = False
                followers[leader] += 1
                if not is_alone.any():
                    break
        if is_alone.any():
            leaders = np.append(leaders, number)
    return meetings


def clock_errors_ns(job: Communication, clocks: Clocks, meeting: Ints) -> Ints:
    """Estimate how far ahead each call's clock was at its time, drift included, from the ends of its meetings."""
    member = job.calls.member.to_numpy()
    ahead_ns = clocks.ahead_ns[member]
    end = job.calls.end_ns.to_numpy() - ahead_ns
    host = clocks.host[member]
    spans_hosts = (totals_by(meeting, len(meeting), host != host[meeting]) > 0)[meeting]
    rows = np.flatnonzero(spans_hosts)
    if not len(rows):
        return ahead_ns
    miss = pd.Series(end[rows] - end[meeting[rows]])
    seen = pd.DataFrame({"host": host[rows], "time": (end[rows] - end[0]).astype(float)})
    seen["miss"] = miss - miss.groupby(meeting[rows]).transform("median")
    knot = (seen.groupby("host").time.rank(pct=True) * _DRIFT_KNOTS * 0.999).astype(int)
    knots = seen.groupby(["host", knot.rename("knot")]).median()
    of_host = pd.Series(host).groupby(host).indices
    for number, own in knots.groupby("host"):
        calls = of_host[number]
        ahead_ns[calls] += np.interp(end[calls] - end[0], own.time, own.miss).astype(np.int64)
    return ahead_ns


def meeting_waits(job: Communication, meeting: Ints, ahead_ns: Ints, expected: Floats) -> pd.DataFrame:
    """Time the wait of each call that met another. `expected` is by lane, from `expected_members`.

    Returns:
        By row of calls: `wait_s`; `late`, the row that came last; `doubt_s`, how far apart their ends are;
        `is_complete`, whether no member can be missing who came later still; and `company`, which is equal for
        calls with the same partners.
    """
    calls = job.calls
    present = totals_by(meeting, len(meeting))[meeting]
    length = (calls.end_ns - calls.start_ns).to_numpy()
    shortest = np.full(len(calls), np.iinfo(np.int64).max)
    np.minimum.at(shortest, meeting, length)
    last = np.full(len(calls), NONE)
    candidates = np.flatnonzero(length == shortest[meeting])
    last[meeting[candidates]] = candidates
    rows = np.flatnonzero(present > 1)
    late, end = last[meeting[rows]], calls.end_ns.to_numpy() - ahead_ns
    tokens = np.random.default_rng(0).integers(1, 2**32, len(job.members))  # whose sum tells sets of members apart
    figures = {
        "wait_s": (length[rows] - length[late]) / 1e9,
        "late": late,
        "company": totals_by(meeting, len(meeting), tokens[calls.member])[meeting[rows]],
        "doubt_s": np.abs(end[rows] - end[late]) / 1e9,
        "is_complete": present[rows] >= expected[calls.lane.to_numpy()[rows]],
    }
    return pd.DataFrame(figures, rows)


def expected_members(job: Communication, all_traced: bool) -> Floats:
    """Say for each lane how many members it takes to be sure that none of its group is missing."""
    lanes = job.lanes
    traced = lanes.groupby("channel").member.transform("size").where(lanes.is_stated, len(job.members))
    return np.where(lanes["size"] > 0, lanes["size"], traced if all_traced else np.inf)
