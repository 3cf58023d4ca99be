"""Turn a log of requests into times in seconds, and count what was in flight."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of, group_ids
from tracemerge.serving import parameters

_PROMPT_TOKENS_PER_STEP = 200  # only to guess when a request that was not streamed began to decode


@dataclass(frozen=True)
class Traffic:
    """The requests that have times, in the order of their first tokens. Times are seconds from `origin_ns`."""

    rows: Ints  # the log's index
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
    step_s: float  # the typical time from one token to the next
    resolution_s: float  # of the coarsest times

    def __len__(self) -> int:
        return len(self.rows)

    def concurrency(self) -> Floats:
        """Give each request the mean number of requests in flight while it was."""
        return mean_open(self.ready, self.last)


def traffic_of(log: pd.DataFrame) -> Traffic:
    """Take the requests that have times, and fill in what the log does not say of them."""
    rows = np.flatnonzero(log.timed)

    def column(name: str) -> Floats:
        return np.asarray(log[name].to_numpy()[rows])

    origin_ns, resolution_s = int(column("start_ns").min()), column("resolution_s")
    start, last = ((column(edge) - origin_ns) / 1e9 for edge in ("start_ns", "end_ns"))
    prompt, output = (or_typical(column(count)) for count in ("input_tokens", "output_tokens"))
    decoded, first_token_s = np.maximum(output - 1, 0), column("first_token_s")
    steps = np.where(column("gaps") > 0, column("gaps"), decoded)
    step_s = float(np.median((last - start - np.nan_to_num(first_token_s)) / np.maximum(steps, 1)))

    # Times that are too coarse to place a prompt would also stack many requests up, so those are spread out at random.
    coarse = resolution_s > parameters.COARSE_STEPS * step_s
    if len(rows) >= parameters.LEAST_ROWS:
        spread_s = coarse * resolution_s * np.random.default_rng(0).uniform(-0.5, 0.5, len(rows))
        start, last = start + spread_s, last + spread_s
    last = np.where(last > start, last, start + resolution_s / 3)
    ready = np.clip(start + np.nan_to_num(column("queue_s")), start, last)
    first = np.where(coarse, np.nan, start + first_token_s)
    streamed = ~np.isnan(first) | (decoded == 0)
    guess = last - (last - ready) * decoded / (decoded + 1 + prompt / _PROMPT_TOKENS_PER_STEP)
    first = np.clip(np.where(np.isnan(first), guess, first), ready, last)

    run = group_ids(codes_of(log.source)[rows], column("run"))[0]
    order = np.argsort(first, kind="stable")
    return Traffic(
        rows=log.index.to_numpy()[rows[order]],
        origin_ns=origin_ns,
        ready=ready[order],
        first=first[order],
        last=last[order],
        streamed=streamed[order],
        prompt=prompt[order],
        decoded=decoded[order],
        steps=steps[order],
        gap=column("gap_s")[order],
        windows=union(pd.Series(start).groupby(run).min().to_numpy(), pd.Series(last).groupby(run).max().to_numpy()),
        step_s=step_s,
        resolution_s=float(np.quantile(resolution_s, 1 - parameters.NOTABLE)),
    )


def or_typical(counts: Floats) -> Floats:
    """Take a request whose tokens were not counted for a typical one."""
    known = ~np.isnan(counts)
    return np.where(known, counts, np.median(counts[known]) if known.any() else 1)


def mean_open(start: Floats, end: Floats, weights: Floats | None = None) -> Floats:
    """Average, over each interval, the number or weight of those that are open. One of no length gets NaN."""
    edges = np.union1d(start, end)
    since, until, lengths = np.searchsorted(edges, start), np.searchsorted(edges, end), np.diff(edges)
    sums = sum_cells(open_in(since, until, len(lengths), weights) * lengths, since, until)
    return np.asarray(sums / np.where(end > start, end - start, np.nan))


def open_in(since: Ints, until: Ints, cells: int, weights: Floats | None = None) -> Floats:
    """Count, or weigh, the intervals that hold each cell. Intervals are given by the numbers of their edges."""
    return np.cumsum(np.bincount(since, weights, cells + 1) - np.bincount(until, weights, cells + 1))[:-1]


def sum_cells(values: Floats, since: Ints, until: Ints) -> Floats:
    """Sum the cells of each interval."""
    so_far = np.append(0, np.cumsum(values))
    return np.asarray(so_far[until] - so_far[since])
