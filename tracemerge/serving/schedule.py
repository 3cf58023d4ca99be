"""Lay out when the server prefilled and decoded for whom, and divide any quantity over time among the requests."""

from dataclasses import dataclass

import numpy as np

from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.serving.traffic import Traffic, open_in, sum_cells


@dataclass(frozen=True)
class _Claim:
    """One interval for each request, by the numbers of its edges."""

    since: Ints
    until: Ints
    count: Ints  # by cell: the requests that share it, or 0 where an earlier claim has it

    def divide(self, values: Floats) -> Floats:
        each = np.divide(values, self.count, out=np.zeros(len(values)), where=self.count > 0)
        return sum_cells(each, self.since, self.until)


@dataclass(frozen=True)
class Schedule:
    """Time cut into cells in which nothing changes.

    A cell goes to the prompts being prefilled; if there are none, to the requests that are decoding; and failing those,
    to the requests that wait for their first token. Those that get a cell share it equally.
    """

    edges: Floats
    prefill: _Claim
    decode: _Claim
    wait: _Claim

    @property
    def is_decode(self) -> Flags:
        return self.decode.count > 0

    @property
    def is_busy(self) -> Flags:
        return self.prefill.count + self.decode.count + self.wait.count > 0

    @property
    def in_flight(self) -> Floats:
        """By cell: the requests that are waiting, being prefilled or decoding."""
        return open_in(self.wait.since, self.decode.until, len(self.edges) - 1)

    def while_in_flight(self, values: Floats) -> Floats:
        """Sum for each request the whole of the cells' values while it was in flight."""
        return sum_cells(values, self.wait.since, self.decode.until)

    def divide(self, values: Floats) -> tuple[Floats, Floats]:
        """Give each request its part of the cells' values, as prefill and as decode."""
        return self.prefill.divide(values) + self.wait.divide(values), self.decode.divide(values)

    def total(self, of_request: Floats, claim: _Claim) -> Floats:
        """Sum a figure over the requests whose claim holds each cell."""
        return open_in(claim.since, claim.until, len(claim.count), of_request)


def schedule_of(traffic: Traffic, prefill_s: Floats) -> Schedule:
    """Put each prefill as late as it can be: it ends by its first token, and before the next prefill begins."""
    prefill_s = np.clip(prefill_s, 0, traffic.first - traffic.ready)
    done_s = np.cumsum(prefill_s)
    end = np.minimum.accumulate((traffic.first - done_s)[::-1])[::-1] + done_s
    begin = np.maximum(end - prefill_s, traffic.ready)
    end = np.minimum(begin + prefill_s, traffic.first)
    # Whole microseconds make one edge of times that only rounding parted.
    times = (begin, end, traffic.first, traffic.last, traffic.ready, traffic.first)
    edges = np.unique(np.concatenate([column.round(6) for column in times[:-1]]))
    at = [np.searchsorted(edges, column.round(6)).astype(np.int32) for column in times]
    claims, free = [], np.ones(len(edges) - 1, bool)
    for since, until in zip(at[::2], at[1::2], strict=True):
        claims.append(_Claim(since, until, (open_in(since, until, len(free)) * free).astype(np.int32)))
        free &= claims[-1].count == 0
    return Schedule(edges, *claims)
