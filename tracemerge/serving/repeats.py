"""Find requests that are listed twice, in one log or in two.

Two rows alike need not be one request: a batch that was sent at once has equal times, and coarse times make others
equal by chance. So a row is dropped only if it is surely a repeat. One that may be stays, and widens the bounds.
"""

from itertools import combinations

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Ints, codes_of, group_ids
from tracemerge.serving import parameters


def find_repeats(log: pd.DataFrame) -> tuple[Flags, Flags]:
    """Flag the rows that surely repeat an earlier one, and those that may."""
    sure, possible = _equal_rows(log)
    timed = np.flatnonzero(log.timed.to_numpy() & ~sure)
    start, end = log.start_ns.to_numpy(), log.end_ns.to_numpy()
    files = [rows.to_numpy() for _, rows in pd.Series(timed).groupby(codes_of(log.source)[timed], sort=False)]
    spans = [(start[rows].min(), end[rows].max()) for rows in files]
    for (earlier, one), (later, other) in combinations(zip(files, spans, strict=True), 2):
        if (since := max(one[0], other[0])) < (until := min(one[1], other[1])):
            both = (rows[(end[rows] >= since) & (start[rows] <= until) & ~sure[rows]] for rows in (earlier, later))
            rows, are_copies = _listed_in_both(log, *both)
            possible[rows] = True
            sure[rows] = are_copies
    return sure, possible & ~sure


def _equal_rows(log: pd.DataFrame) -> tuple[Flags, Flags]:
    """Find the rows that equal an earlier one in every column, and those that share its id and its time in flight."""
    facts = [name for name in log.columns if name not in ("source", "position", "run")]
    row_id, first = group_ids(pd.util.hash_pandas_object(log[facts], index=False).to_numpy())
    original, timed, named = first[row_id], log.timed.to_numpy(), (log.name != "").to_numpy()
    equal = original != np.arange(len(log))
    # A log is in the order of starts or of ends, so the rows of one batch have only like rows between them.
    start, end = log.start_ns.to_numpy(), log.end_ns.to_numpy()
    stretch = np.append(0, np.cumsum((np.diff(start) != 0) & (np.diff(end) != 0)))
    varied = _kind(log, first).max() > len(first) / 2  # then equal tokens are no chance either
    apart = (stretch != stretch[original]) & (log.resolution_s.to_numpy() <= (parameters.FINE_S if varied else 0))

    rows = np.flatnonzero(timed & named)
    request = group_ids(codes_of(log.source)[rows], codes_of(log.name)[rows], _kind(log, rows))[0]
    order = np.lexsort((start[rows], request))
    rows, request = rows[order], request[order]
    # Users in lockstep, with equal lengths, make some rows equal at any resolution but the finest.
    by_chance = (log.resolution_s.to_numpy() > 0) & (not varied and equal.mean() < parameters.LOCKSTEP)
    possible = equal & timed & ~by_chance
    possible[rows[1:]] |= (request[1:] == request[:-1]) & (start[rows[1:]] < end[rows[:-1]])
    return equal & (named | (timed & apart)), possible


def _kind(log: pd.DataFrame, rows: Ints) -> Ints:
    """Number the combinations of tokens, in which two rows of one request agree."""
    return group_ids(*(log[count].to_numpy()[rows] for count in ("input_tokens", "output_tokens")))[0]


def _listed_in_both(log: pd.DataFrame, earlier: Ints, later: Ints) -> tuple[Ints, Flags]:
    """Find the later file's rows that the earlier lists too, if most are, and which of them are beyond doubt.

    Files of one request agree on its tokens and its length, and roughly on its start. A copy has the same length, and
    a proxy's log nearly so. The server's log may count a few more tokens too. Any two logs have some rows like that,
    as many as when one of them is shifted in time.
    """
    from scipy.spatial import KDTree  # slow to import, and only logs that overlap need it

    if not len(earlier) or not len(later):
        return later[:0], np.zeros(0, bool)
    rows = np.append(earlier, later)
    start_ns, end_ns = (log[edge].to_numpy()[rows] for edge in ("start_ns", "end_ns"))
    resolution_s = float(log.resolution_s.to_numpy()[rows].max())
    start, length = (start_ns - start_ns[0]) / 1e9, (end_ns - start_ns) / 1e9
    # Like loads on different GPUs are different requests.
    gpus = codes_of(log.gpu)[rows] if (log.gpu.iloc[rows] != "").all() else np.zeros(len(rows))
    same_tokens = [2.0 * _kind(log, rows)]
    like_tokens = [
        np.log(np.nan_to_num(log[count].to_numpy()[rows]) + least / share) / share
        for count, (least, share) in parameters.RECOUNTED.items()
    ]
    for start_s, length_s, tokens in (
        (parameters.SAME_START_S, parameters.COPY_LENGTH_S, same_tokens),
        (parameters.SAME_START_S, parameters.PROXY_LENGTH_S, same_tokens),
        (parameters.SAME_START_S, parameters.PROXY_LENGTH_S, like_tokens),
        (parameters.PROXY_START_S, parameters.PROXY_LENGTH_S, like_tokens),  # where all requests have equal lengths
    ):
        # Rows are alike if they differ by under 1 in each of these.
        times = start / (start_s + resolution_s), length / (length_s + 2 * resolution_s)
        points = np.column_stack([*times, 2 * gpus, *tokens])
        tree, sought = KDTree(points[: len(earlier)]), points[len(earlier) :]
        distance, nearest = tree.query(sought, p=np.inf, distance_upper_bound=1)
        sought[:, 0] += 2
        by_chance, _ = tree.query(sought, p=np.inf, distance_upper_bound=1)
        found = np.isfinite(distance)
        if found.sum() - np.isfinite(by_chance).sum() > min(len(earlier), len(later)) / 2:
            names, matches = codes_of(log.name), earlier[np.asarray(nearest)[found]]
            same_id = (names[later[found]] == names[matches]) & (log.name.iloc[matches] != "").to_numpy()
            is_copy = length_s == parameters.COPY_LENGTH_S and resolution_s <= parameters.FINE_S
            # Clients in lockstep match in the last way too, and may number their requests alike.
            return later[found], (same_id | is_copy) & (start_s == parameters.SAME_START_S)
    return later[:0], np.zeros(0, bool)
