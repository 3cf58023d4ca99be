"""What a host's task finds of one server's energy, and the sum of that over hosts."""

from dataclasses import dataclass, replace

import pandas as pd

from tracemerge.model.columns.tables import Floats
from tracemerge.model.gpu_lists import GpuName
from tracemerge.serving.check.sensors import Witnesses


@dataclass(frozen=True, eq=False)
class Server:
    """Some hosts' part of one server's energy. `missing_j` is the most that was drawn while no sensor was read."""

    requests: pd.DataFrame  # indexed as the log: `prefill_j`, `decode_j`, `sd_j`, `missing_j`
    about: pd.DataFrame  # the same rows: `phased`, its first token is well known; `shift_ns`, its clock's correction
    phases: pd.DataFrame  # by prefill, decode and both: `energy_j`, its errors as in HostTotals, `missing_j`
    batches: pd.DataFrame  # decode by log2 of the largest batch: `time_s`, `batch`, `tokens`, `energy_j`, `sd_j`
    idle_j: float  # drawn with no request in flight, within `windows`
    unread_j: float  # the part of `missing_j` that is for want of readings
    windows: tuple[Floats, Floats]  # the clients' runs, in Unix seconds
    witnesses: Witnesses
    unlisted_stalls: float  # as in timing.Timing
    found: frozenset[GpuName]  # as in binding.Binding
    pooled: bool


Servers = dict[tuple[str, ...], Server]  # by the values of `gpu` that their requests have


def add_server(one: Server, other: Server) -> Server:
    """Add up hosts that answered the same requests. They share a schedule, and so their standard deviations add."""
    witnesses, ours, theirs = one.witnesses.joined(other.witnesses)
    shared = {"witnesses": witnesses, "found": one.found | other.found, "pooled": one.pooled or other.pooled}
    if not (ours and theirs):  # such as the host of the client
        return replace(other if theirs else one, **shared)  # type: ignore[arg-type]
    joules = ["energy_j", "sd_j"]
    batches = one.batches.assign(**{name: one.batches[name] + other.batches[name] for name in joules}).dropna()
    return replace(
        one,
        requests=one.requests.add(other.requests, fill_value=0),
        phases=one.phases + other.phases,
        batches=batches if len(one.batches) and len(other.batches) else max(one.batches, other.batches, key=len),
        idle_j=one.idle_j + other.idle_j,
        unread_j=one.unread_j + other.unread_j,
        **shared,  # type: ignore[arg-type]
    )
