"""Compute one host's part of each request's energy, in a form that adds up over hosts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result
from tracemerge.model.timeline import Input, Timeline
from tracemerge.serving import tables
from tracemerge.serving.binding import bind
from tracemerge.serving.check.clock import Skew
from tracemerge.serving.divide import divide_energy
from tracemerge.serving.outcomes import with_outcomes
from tracemerge.serving.repeats import find_repeats
from tracemerge.serving.server import Servers, add_server


@dataclass(frozen=True, eq=False)
class Served:
    """Some hosts' part of all servers' energy."""

    log: pd.DataFrame  # the timeline's requests without repeats, with `may_repeat` and the columns of outcomes.py
    servers: Servers

    def add(self, other: "Served") -> "Served":
        """Sum it with other hosts' part."""
        servers = dict(self.servers)
        for gpus, server in other.servers.items():
            servers[gpus] = add_server(servers[gpus], server) if gpus in servers else server
        return Served(self.log, servers)

    def complete(self, result: Result) -> Result:
        """Add the tables and the warnings of the requests, once it holds all hosts."""
        return tables.with_requests(result, self.log, self.servers)

    def requests(self) -> pd.DataFrame:
        """Give the log's requests at their corrected times, with these hosts' part of their energy."""
        return tables.request_figures(self.log, self.servers)


def serve(timeline: Timeline, channels: Sequence[Channel]) -> tuple[Served, tuple[Input, ...], list[Caveat]]:
    """Compute this host's part of each server's energy. Also return its inputs, with the logs' clocks as corrected."""
    log, caveats = _without_repeats(timeline.requests)
    log = with_outcomes(log)
    span_ns = np.array([[log.start_ns.min()], [log.end_ns.max()]])
    read = [one for one in channels if one.primary and one.signal.overlaps(*map(one.seconds, span_ns))]
    servers, skews = {}, dict[str, Skew]()
    for binding in bind(log, timeline, read):
        servers[binding.gpus], found = divide_energy(timeline, binding, log[log.timed & log.gpu.isin(binding.gpus)])
        skews |= found
    inputs = list(timeline.inputs)
    for at, given in enumerate(inputs):
        if skew := skews.get(given.source):
            caveats.append(_skew_caveat(given, skew, timeline.host))
            if given.method != "given":
                offset_ns = given.offset_ns + round(np.median(skew.offsets_s) * 1e9)
                inputs[at] = replace(given, offset_ns=offset_ns, method="correlation")
    return Served(log, servers), tuple(inputs), caveats


def _without_repeats(log: pd.DataFrame) -> tuple[pd.DataFrame, list[Caveat]]:
    sure, possible = find_repeats(log)
    log = log.assign(may_repeat=possible)
    if not sure.any():
        return log, []
    files = text.listed(log.source[sure].unique(), 3)
    message = f"{files} repeats {text.count(int(sure.sum()), 'request')} from earlier rows or files. Each counts once."
    return log[~sure], [Caveat("repeated_trace", message, "requests")]


def _skew_caveat(log: Input, skew: Skew, host: str | None) -> Caveat:
    offsets_s, where = skew.offsets_s, f" on {host}" if host else ""
    amount = f"{np.median(offsets_s):+.3f} s"
    if np.ptp(offsets_s) > abs(np.median(offsets_s)) / 2:
        amount = f"between {offsets_s.min():+.3f} and {offsets_s.max():+.3f} s"
    finding = f"The requests in {log.source} fit the power{where} with {amount} added to their times."
    if log.method == "given":
        remedy = (
            "They were not moved, and the bounds reach what that would give. Add it to --offset, or leave that out."
        )
        return Caveat("clock_doubt", f"{finding} {remedy}", "requests")
    remedy = f"They were moved by that. Synchronise the clocks, or keep the stated ones with --offset {log.source}=0."
    return Caveat("clock_skew", f"{finding} {remedy}", "requests")
