"""Time the waits of calls that need not end together: messages, and collectives that have a root or do not block.

Such a call waited until the last time, before it ended, at which another member began a call on its channel.
"""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Floats, Ints, group_ids
from tracemerge.model.result import Communication
from tracemerge.waiting.job import Clocks, lane_edges
from tracemerge.waiting.pairing import SAME_CLOCK_NS, distinct_offset, nearest

# On clocks that were aligned, an arrival may seem to come after the end that it caused by this time and this share.
_SLACK_NS, _SLACK_SHARE = 10**5, 0.05
# To link two clocks, this share of so many calls must end as the other member begins one, to within this time.
_LEAST_ANSWERED, _ANSWERS, _LATENCY_SPREAD_NS = 0.3, 32, 60_000


def link_by_messages(job: Communication, clocks: Clocks) -> None:
    """Link the clocks that no collective has linked. A call that waits for a message ends as that is sent."""
    edges, calls = lane_edges(job), job.calls
    start, end, blocks = calls.start_ns.to_numpy(), calls.end_ns.to_numpy(), calls.tally.to_numpy() != NONE
    lanes = job.lanes[~job.lanes.meets & (job.lanes.key != "") & (np.diff(edges) > 0)]
    first = lanes.index.to_series().groupby(lanes.channel).transform("first").to_numpy()
    member, is_pairwise = job.lanes.member.to_numpy(), job.lanes.is_pairwise.to_numpy()
    for one, other in zip(lanes.index.tolist(), first.tolist(), strict=True):
        if clocks.are_linked(member[one], member[other]):
            continue
        # Two ranks that wait for a collective's root also end together.
        attempts = [(one, other, start), (other, one, start), *([] if is_pairwise[one] else [(one, other, end)])]
        for waiter, sender, times in attempts:
            own, theirs = slice(*edges[waiter : waiter + 2]), slice(*edges[sender : sender + 2])
            ends, guess = np.sort(end[own][blocks[own]]), clocks.offset_ns(member[waiter], member[sender])
            if (offset_ns := _offset(ends, np.sort(times[theirs]), guess)) is not None:
                clocks.link(member[waiter], member[sender], offset_ns)
                break


def _offset(ends: Ints, starts: Ints, guess_ns: int) -> int | None:
    """Find an offset at which many of some ends follow a start at once: by their rhythm, or else near the guess."""
    found = distinct_offset(ends, starts, guess_ns)
    offset_ns = guess_ns if found is None else found
    ends = ends[max(len(ends) - _ANSWERS, 0) // 2 :][:_ANSWERS]  # so few that the clocks hardly drift
    miss = starts[nearest(starts, ends + offset_ns)] - ends - offset_ns
    miss = np.sort(miss[np.abs(miss) < SAME_CLOCK_NS])
    alike = np.searchsorted(miss, miss + _LATENCY_SPREAD_NS) - np.arange(len(miss))
    if alike.max(initial=0) < max(_LEAST_ANSWERED * len(ends), 3):
        return None
    return offset_ns + int(miss[alike.argmax() + alike.max() // 2])


def arrival_waits(job: Communication, clocks: Clocks, ahead_ns: Ints, expected: Floats) -> pd.DataFrame:
    """Time the wait of each call during which another member of its channel was traced.

    `expected` is by lane, from `expected_members`. The columns are those of `meeting_waits`.
    """
    lanes = job.lanes
    rows = np.flatnonzero((~lanes.meets & (lanes.key != "")).to_numpy()[job.calls.lane])
    calls = job.calls.iloc[rows]
    start, end, until = (calls[name].to_numpy() - ahead_ns[rows] for name in ("start_ns", "end_ns", "until_ns"))
    member, lane = calls.member.to_numpy(), calls.lane.to_numpy()
    channel = group_ids(lanes.channel.to_numpy()[lane], clocks.linked[member])[0]
    arrivals = np.flatnonzero(calls.arrives)

    def wait_until(limit: Ints) -> tuple[Ints, Ints]:
        found = _latest(channel[arrivals], start[arrivals], channel, limit)
        late = np.append(arrivals, 0)[found]
        is_other = (found != NONE) & (member[late] != member)
        return np.where(is_other, (start[late] - start).clip(0, end - start), 0), late

    wait_ns, late = wait_until(end)
    lenient_ns, later = wait_until(end + _SLACK_NS + (_SLACK_SHARE * (end - start)).astype(np.int64))
    spans_hosts = pd.Series(clocks.host[member]).groupby(channel).transform("nunique").to_numpy() > 1
    is_missed = spans_hosts & (2 * wait_ns < end - start) & (lenient_ns > wait_ns)
    wait_ns, late = np.where(is_missed, lenient_ns, wait_ns), np.where(is_missed, later, late)

    # A lane is known from each of its calls until its next, whether or not that was kept.
    times, both = np.append(start, np.maximum(until, start)), np.tile(channel, 2)
    order = np.lexsort((times, both))
    known = np.cumsum(np.where(order < len(start), 1, -1))
    present = known[_latest(both[order], times[order], channel, start + wait_ns)]
    figures = {
        "wait_s": wait_ns / 1e9,
        "late": rows[late],
        "company": -1.0 - lane,
        "doubt_s": np.where(spans_hosts, _SLACK_NS / 1e9, 0),
        # Between hosts, a clock that has drifted may hide an arrival.
        "is_complete": (present >= expected[lane]) & ~spans_hosts,
    }
    return pd.DataFrame(figures, rows).take(np.flatnonzero((present > 1) & (calls.tally != NONE)))


def _latest(channel: Ints, time: Ints, wanted_channel: Ints, limit: Ints) -> Ints:
    """Find the position of the last time on each wanted channel that is not after its limit, or NONE."""
    known = pd.DataFrame({"channel": channel, "time": time, "row": np.arange(len(time))})
    asked = pd.DataFrame({"channel": wanted_channel, "time": limit}).sort_values("time", kind="stable")
    found = pd.merge_asof(asked, known.sort_values("time", kind="stable"), on="time", by="channel")
    rows = np.empty(len(limit), np.int64)
    rows[asked.index] = found.row.fillna(NONE)
    return rows
