"""Sort one host's calls into lanes, and sample those."""

import numpy as np
import pandas as pd

from tracemerge.model.columns.intervals import expand
from tracemerge.model.columns.tables import NONE, group_ids, named
from tracemerge.model.timeline import Timeline
from tracemerge.waiting.calls import Channel

_BLOCK = 16  # a sample keeps so many of a lane's collectives in a row
_STRETCHES = 4  # and its messages in so many stretches of time
_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples are spread evenly, whatever period a program has
_TYPES = dict.fromkeys(["lane", "event", "tally"], "int32") | {"arrives": "bool"}
_TYPES |= dict.fromkeys(["order", "start_ns", "end_ns", "until_ns"], "int64")
_TYPES |= dict.fromkeys(["exposed_s", "tail_s", "share"], "float32")
_AT_ONCE = 0.02  # of a call's length: the next one follows at once if it begins within this


def sort_into_lanes(
    events: pd.DataFrame, variants: pd.DataFrame, timeline: Timeline
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give each event a row on each of its channels, and number the rows of each lane in order."""
    counts, variant = variants.channels.map(len).to_numpy(), events.variant.to_numpy()
    event, part = expand((np.cumsum(counts) - counts)[variant], counts[variant])
    parts = pd.DataFrame([channel for own in variants.channels for channel in own], columns=list(Channel._fields))
    rows = events.assign(blocks_here=events.blocks & (counts[variant] == 1)).iloc[event].assign(event=event)
    # Where the trace names no group, a stream is the best sign of one.
    stream = np.where(parts.is_stated.to_numpy()[part], 0, rows.stream)
    rows["lane"], first = group_ids(rows.member.to_numpy(), pd.factorize(parts.key)[0][part], stream)
    lanes = parts.iloc[part[first]].reset_index(drop=True).assign(member=rows.member.to_numpy()[first])
    meets = lanes.meets.to_numpy()[rows.lane]
    rows = rows.iloc[np.lexsort((np.where(meets, rows.end_ns, rows.start_ns), rows.lane))].reset_index(drop=True)
    by_lane = rows.groupby("lane")

    # Ranks agree on a call's number if the library gives it, or if they count from the program's start.
    rises = (rows.sequence != NONE) & (rows.sequence > by_lane.sequence.shift(fill_value=NONE))
    has_sequence = rises.groupby(rows.lane).all().to_numpy() & ~lanes.is_pairwise.to_numpy()
    started = timeline.ranges.pid[named(timeline.ranges.name, "(?i)P?MPI_Init")]
    from_start = (by_lane.pid.first().isin(started) & (by_lane.item.first() == NONE)).to_numpy()
    lanes["is_numbered"] = lanes.is_stated & (has_sequence | from_start)
    rows["order"] = np.where(has_sequence[rows.lane], rows.sequence, by_lane.cumcount())

    rows["until_ns"] = by_lane.start_ns.shift(-1, fill_value=NONE)
    rows["until_ns"] = rows.until_ns.where(rows.until_ns != NONE, rows.groupby("member").end_ns.transform("max") + 1)
    # A call that follows at once on the one before is not late, though it may begin before a peer has left that one.
    before = by_lane[["start_ns", "end_ns"]].shift(fill_value=0)
    follows = rows.start_ns - before.end_ns < _AT_ONCE * (before.end_ns - before.start_ns)
    rows["arrives"] = ~(follows & by_lane.blocks_here.shift(fill_value=False))
    return rows[list(_TYPES)].astype(_TYPES), lanes


def sample(calls: pd.DataFrame, lanes: pd.DataFrame, most: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keep about `most` calls, chosen so that other hosts keep their partners without knowing this one's clock.

    Each call has a `draw` from 0 to 1, and is kept if that is below its lane's share, `kept`. Short lanes are kept
    whole. A member's messages are sampled together, since one call may wait for several.
    """
    meets, member = lanes.meets.to_numpy(), lanes.member.to_numpy()
    stratum = group_ids(np.where(meets, lanes.index, NONE), member)[0]
    counts = np.bincount(stratum[calls.lane])
    ordered = np.sort(counts)
    allowed = (most - np.cumsum(ordered) + ordered) / np.arange(len(counts), 0, -1)  # if all shorter ones are whole
    kept = np.minimum(allowed.max() / counts, 1)[stratum]
    by_member = calls.groupby(member[calls.lane])
    first, last = by_member.start_ns.transform("min"), by_member.end_ns.transform("max")
    position = (calls.start_ns - first) / np.maximum(last - first, 1)
    draw = np.where(meets[calls.lane], calls.order // _BLOCK * _GOLDEN, position * _STRETCHES) % 1 * (1 - 1e-6)
    calls = calls.assign(draw=draw.astype(np.float32))[draw < kept[calls.lane]]
    used, lane = np.unique(calls.lane, return_inverse=True)
    return calls.assign(lane=lane.astype(np.int32)), lanes.assign(kept=kept).iloc[used]
