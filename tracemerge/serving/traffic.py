"""Turn a log of requests into times in seconds, and count what was in flight."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of, group_ids

_PROMPT_TOKENS_PER_STEP = 200  # only to guess when a request that was not streamed began to decode


@dataclass(frozen=True)
class Traffic:
    """The requests that have times, in the order of their first tokens. Times are seconds from `origin_ns`."""

    rows: Ints  # in the log
    origin_ns: int
    ready: Floats  # the earliest that its prefill can have begun
    first: Floats
    last: Floats
    streamed: Flags  # if not, `first` is a guess
    prompt: Floats  # tokens
    decoded: Floats  # tokens after the first
    steps: Floats  # of decode. A speculative step gives several tokens
    gap: Floats  # the median time between its tokens, or NaN
    windows: tuple[Floats, Floats]  # each run of a client, from its first request to the end of its last

    def __len__(self) -> int:
        return len(self.rows)


def traffic_of(log: pd.DataFrame) -> Traffic:
    """Take the requests that have times, and fill in what the log does not say of them."""
    rows = np.flatnonzero(log.timed)
    origin_ns = int(log.start_ns.to_numpy()[rows].min())
    start, last = ((log[edge].to_numpy()[rows] - origin_ns) / 1e9 for edge in ("start_ns", "end_ns"))
    prompt, output = (_or_typical(log[count].to_numpy()[rows]) for count in ("input_tokens", "output_tokens"))
    decoded, gaps = np.maximum(output - 1, 0), log.gaps.to_numpy()[rows]
    ready = np.clip(start + np.nan_to_num(log.queue_s.to_numpy()[rows]), start, last)
    first = start + log.first_token_s.to_numpy()[rows]
    streamed = ~np.isnan(first) | (decoded == 0)
    guess = last - (last - ready) * decoded / (decoded + 1 + prompt / _PROMPT_TOKENS_PER_STEP)
    first = np.clip(np.where(np.isnan(first), guess, first), ready, last)

    run = group_ids(codes_of(log.source)[rows], log.run.to_numpy()[rows])[0]
    windows = union(pd.Series(start).groupby(run).min().to_numpy(), pd.Series(last).groupby(run).max().to_numpy())
    order = np.argsort(first, kind="stable")
    columns = ready, first, last, streamed, prompt, decoded, np.where(gaps > 0, gaps, decoded)
    ready, first, last, streamed, prompt, decoded, steps = (column[order] for column in columns)
    gap = log.gap_s.to_numpy()[rows[order]]
    return Traffic(
        rows=rows[order],
        origin_ns=origin_ns,
        ready=ready,
        first=first,
        last=last,
        streamed=streamed,
        prompt=prompt,
        decoded=decoded,
        steps=steps,
        gap=gap,
        windows=windows,
    )


def _or_typical(counts: Floats) -> Floats:
    """Take a request whose tokens were not counted for a typical one."""
    known = ~np.isnan(counts)
    return np.where(known, counts, np.median(counts[known]) if known.any() else 1)


def open_in(since: Ints, until: Ints, cells: int, weights: Floats | None = None) -> Floats:
    """Count, or weigh, the intervals that hold each cell. Intervals are given by the numbers of their edges."""
    return np.cumsum(np.bincount(since, weights, cells + 1) - np.bincount(until, weights, cells + 1))[:-1]


def sum_cells(values: Floats, since: Ints, until: Ints) -> Floats:
    """Sum the cells of each interval."""
    so_far = np.append(0, np.cumsum(values))
    return np.asarray(so_far[until] - so_far[since])
