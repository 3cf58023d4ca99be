"""Measure one host's communication, and keep no more of its calls than the host's share of the job's."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.device_work import idle_during
from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.intervals import covered_until, fair_share
from tracemerge.model.columns.tables import NONE, Floats, Ints, group_ids, take
from tracemerge.model.job import JobSize
from tracemerge.model.result import Communication
from tracemerge.model.timeline import Timeline
from tracemerge.waiting.calls import find_calls
from tracemerge.waiting.lanes import sample, sort_into_lanes
from tracemerge.waiting.pace import (
    PACE,
    Activity,
    activity_of,
    longest_kernels,
    mean_clock_hz,
    measure_pace,
    work_spans,
)

JOB_CALLS, LEAST_HOST_CALLS = 1 << 20, 2048  # that are kept
# The relative standard deviation of an MPI call's energy. Without a device trace, the GPU may have been working.
_IDLE_SD, _UNTRACED_SD = 0.05, 0.25  # judgement


def summarise(
    timeline: Timeline, assigned: HostEnergy, work_j: Floats, job: JobSize, counted_from: dict[int, int]
) -> Communication | None:
    """Summarise a host's communication, if it has any.

    Args:
        work_j: The energy of each row of the timeline's work.
        counted_from: When each process's warm-up ended, if the run has steps.
    """
    found = find_calls(timeline)
    if not len(found.events):
        return None
    events, members = _with_members(found.events.sort_values("start_ns", kind="stable", ignore_index=True), timeline)
    events = events.join(found.variants.blocks, on="variant")
    measured, paces, kernels = [], [], []
    for number, own in events.groupby("member"):
        member: Any = members.iloc[int(str(number))]
        activity = activity_of(timeline.work, found, member)
        blocking = own[own.blocks]
        exposure = _exposure(blocking, timeline.work, activity)
        measured.append(exposure.assign(energy_j=_kernel_energy(exposure, timeline, assigned, work_j, activity)))
        pace = measure_pace(blocking, timeline, activity, counted_from.get(member.pid, 0))
        busy_s = np.sum(activity.busy[1] - activity.busy[0]) / 1e9
        pace["busy_w"] = np.nansum(work_j[activity.computing]) / busy_s if busy_s else 0
        pace["idle_w"] = _idle_w(assigned, member.device)
        paces.append(pace | {"clock_hz": mean_clock_hz(assigned, member.device, activity.busy)})
        kernels.append(longest_kernels(timeline, activity).assign(member=number))
    events = events.join(pd.concat(measured)[["exposed_s", "tail_s", "share", "energy_j"]])
    on_host = events[events.blocks & (events.item == NONE)]
    events.loc[on_host.index, "energy_j"] = _mpi_energy(on_host, timeline, assigned) * on_host.share
    events["tally"], tallies = _tallies(events, found.variants, assigned)
    calls, lanes = sort_into_lanes(events, found.variants, timeline)
    calls, lanes = sample(calls, lanes, max(JOB_CALLS // job.hosts, LEAST_HOST_CALLS))
    members = members.drop(columns=["device", "is_one_of_several"]).assign(world_size=job.ranks)
    members = members.join(pd.DataFrame(paces, columns=[*PACE, "busy_w", "idle_w", "clock_hz"], dtype=float))
    return Communication(members=members, kernels=pd.concat(kernels), tallies=tallies, lanes=lanes, calls=calls)


def _with_members(events: pd.DataFrame, timeline: Timeline) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Number the events' members, and list those. An MPI call belongs to its process's first GPU."""
    work = timeline.work
    used = work.iloc[group_ids(work.pid.to_numpy(), work.device.to_numpy())[1]].groupby("pid").device.first()
    devices = events[events.device != NONE].groupby("pid").device
    first_device = devices.min().combine_first(used).reindex(events.pid).fillna(NONE).to_numpy(np.int64)
    events = events.assign(device=np.where(events.device == NONE, first_device, events.device))
    events["member"] = events.groupby(["pid", "device"]).ngroup()
    members = events.groupby("member")[["pid", "device"]].first().reset_index(drop=True)
    ranks = pd.Series({pid: process.rank for pid, process in timeline.processes.items()}, dtype="Int64")
    return events, members.assign(
        host=timeline.host,
        rank=ranks.reindex(members.pid).array,
        gpu=members.device.map({number: device.label for number, device in enumerate(timeline.devices)}).astype(object),
        is_one_of_several=members.pid.duplicated(keep=False),
    )


def _exposure(calls: pd.DataFrame, work: pd.DataFrame, activity: Activity) -> pd.DataFrame:
    """Measure for how long one member's calls were exposed: `exposed_s` in all, and `tail_s` unbroken at their end.

    Calls that are exposed at once each have a `share` of that time. A kernel that communicates hides an MPI call.
    """
    parts = [calls.iloc[:0].assign(exposed_s=0.0, tail_s=0.0, share=0.0)]
    for is_mpi, rows in calls.groupby(calls.item == NONE):
        since, until = work_spans(work, activity.items) if is_mpi else activity.busy
        start, end = rows.start_ns.to_numpy(), rows.end_ns.to_numpy()
        # On a clock that stands still while the GPU works, a call lasts for its exposed time.
        opens, closes = (times - start[0] - covered_until(since, until, times) for times in (start, end))
        last_work = take(until, np.searchsorted(since, end) - 1, 0)
        exposed = np.maximum(closes - opens, 0)
        share = np.divide(fair_share(opens, closes), exposed, out=np.ones(len(rows)), where=exposed > 0)
        parts.append(rows.assign(exposed_s=exposed / 1e9, tail_s=(end - last_work.clip(start, end)) / 1e9, share=share))
    return pd.concat(parts)


def _idle_w(assigned: HostEnergy, device: int) -> float:
    sensors = (part for part in assigned.by_item.sensors if device in part.channel.devices)
    return next((part.diagnostics.get("idle_w", 0) / len(part.channel.devices) for part in sensors), 0)


def _kernel_energy(
    calls: pd.DataFrame, timeline: Timeline, assigned: HostEnergy, work_j: Floats, activity: Activity
) -> Floats:
    """Compute what kernels drew while they were exposed: their power above idle, and their share of the idle power."""
    energy_j, is_kernel = np.full(len(calls), np.nan), calls.item.to_numpy() != NONE
    if not is_kernel.any():
        return energy_j
    kernels, work = calls[is_kernel], timeline.work
    item, idle_w = kernels["item"].to_numpy(), _idle_w(assigned, kernels.device.iloc[0])
    start, end = (work[edge].to_numpy()[activity.items] - timeline.span[0] for edge in ("start_ns", "end_ns"))
    idle_s = fair_share(start, end)[np.searchsorted(activity.items, item)] / 1e9
    excess_w = (work_j[item] - idle_w * idle_s) / np.maximum(assigned.by_item.time_s[item], 1e-12)
    energy_j[is_kernel] = np.maximum(excess_w + idle_w * kernels.share, 0) * kernels.exposed_s
    return energy_j


def _mpi_energy(calls: pd.DataFrame, timeline: Timeline, assigned: HostEnergy) -> Floats:
    """Compute what a process's GPUs drew at idle during its calls, or with no device trace its part of all power."""
    pid, start, end = calls.pid.to_numpy(), calls.start_ns.to_numpy(), calls.end_ns.to_numpy()
    channels = [channel for channel in assigned.channels if channel.primary]
    if not len(calls) or not (assigned.by_item.sensors if assigned.basis == "launches" else channels):
        return np.full(len(calls), np.nan)
    if assigned.basis == "launches":
        return idle_during(assigned.bundles, assigned.by_item, pid, start, end)
    energy_j, everyone = np.zeros(len(calls)), set(pid.tolist())
    users = [everyone & {one for n in channel.devices for one in timeline.devices[n].pids} for channel in channels]
    for channel, own in zip(channels, users if any(users) else [everyone] * len(channels), strict=True):
        edges, joules = assigned.cells(channel)
        rows, drawn_j = np.isin(pid, list(own)), np.append(0, np.cumsum(joules))
        since, until = (np.interp(channel.seconds(t[rows]), edges, drawn_j, np.nan, np.nan) for t in (start, end))
        energy_j[rows] += (until - since) / max(len(own), 1)
    return energy_j


def _tallies(events: pd.DataFrame, variants: pd.DataFrame, assigned: HostEnergy) -> tuple[Ints, pd.DataFrame]:
    """Sum all blocking calls by member, library, kind and size. Also give each event its row, or NONE."""
    keys = ["member", "library", "kind", "up_to_bytes"]
    rows = events[events.blocks].join(variants[keys[1:]], on="variant")
    rows = rows.assign(time_s=(rows.end_ns - rows.start_ns) / 1e9, exposed_s=rows.exposed_s * rows.share)
    grouped = rows.assign(unmeasured_s=rows.exposed_s.where(rows.energy_j.isna(), 0)).groupby(keys)
    sums = grouped[["time_s", "exposed_s", "unmeasured_s", "energy_j"]].sum(min_count=1).assign(calls=grouped.size())
    tally = grouped.ngroup().reindex(events.index, fill_value=NONE).to_numpy()

    sums = sums.reset_index()
    of_mpi = _IDLE_SD if assigned.basis == "launches" else _UNTRACED_SD
    relative = pd.DataFrame({"sd": 0.0, "shared_sd": of_mpi}, sums.index)
    if (is_kernel := events.item.to_numpy() != NONE).any():
        of_item = np.full(len(assigned.by_item.time_s), NONE, np.int32)
        of_item[events.item[is_kernel]] = tally[is_kernel]
        whole = assigned.by_item.totals(of_item, len(sums))
        fitted = pd.DataFrame({"sd": whole.variance_j2**0.5, "shared_sd": whole.shared_j})
        relative = relative.mask(sums.library != "MPI", fitted.div(whole.energy_j.where(whole.energy_j > 0), axis=0))
    return tally, sums.join(relative.fillna(0))
