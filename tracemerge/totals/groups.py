"""Sum one host's energy by process, by kind and family of work, by operator, and by kernel within region."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import NONE, Ints, codes_of, group_ids, named
from tracemerge.model.confidence import Z95
from tracemerge.model.timeline import Timeline
from tracemerge.totals import models, regions

_KINDS = ("compute", "communication", "copy")


def _identities(timeline: Timeline, pids: Ints) -> dict[str, Any]:
    ranks = pd.Series({pid: process.rank for pid, process in timeline.processes.items()}, dtype="Int64")
    return {"host": timeline.host, "pid": pids, "rank": ranks.reindex(pids).array}


def _work(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Return the bundles if they are of device work. With no device trace, return an empty table of work."""
    if assigned.basis == "launches":
        return assigned.bundles
    return timeline.work.assign(operator_name=timeline.work.name, family=timeline.work.name)


def _totals(assigned: HostEnergy, group: Ints, groups: int) -> pd.DataFrame:
    """Sum bundles by group, with `calls`. An empty `group` leaves out every bundle."""
    group = group if len(group) else np.full(len(assigned.bundles), NONE)
    calls = np.bincount(group + 1, assigned.bundles.calls, groups + 1)[1:]
    return assigned.by_bundle.totals(group, groups).assign(calls=calls.astype(np.int64))


def _with_swapped_gpus(rows: pd.DataFrame, assigned: HostEnergy, pids: Ints) -> pd.DataFrame:
    """Widen the rows of processes that may have run on each other's GPUs. No sum over processes is affected."""
    apart = np.zeros(len(rows))
    for part in assigned.by_bundle.sensors:
        if rival := part.channel.sensor.doubt.traced_rival:
            apart[np.isin(pids, assigned.bundles.pid.to_numpy()[part.items])] = rival
    return rows.assign(shared_j=rows.shared_j + apart * rows.energy_j.fillna(0) / Z95)


def processes(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum each process's work, and the idle energy of its devices."""
    group, first = group_ids(assigned.bundles.pid.to_numpy())
    pids, names = (
        assigned.bundles.pid.to_numpy()[first],
        pd.Series({pid: known.name for pid, known in timeline.processes.items()}, dtype=object),
    )
    whole = pd.DataFrame({"pid": pids, "start_ns": timeline.span[0], "end_ns": timeline.span[1]})
    return _with_swapped_gpus(_totals(assigned, group, len(first)), assigned, pids).assign(
        **_identities(timeline, pids),
        name=names.reindex(pids).to_numpy(),
        idle_j=regions.idle(assigned, whole),
    )


def process_regions(timeline: Timeline, assigned: HostEnergy, opened: pd.DataFrame) -> pd.DataFrame:
    """Sum by process each path that it opened or launched work in, and their ancestors. `opened` is `region_calls`."""
    pid, path = np.append(assigned.bundles.pid, opened.pid), np.append(assigned.bundles.path, opened.path)
    pair, first = group_ids(pid, path)
    known = first[path[first] != NONE]
    above = sparse.coo_array(regions.descendants(timeline.paths.parent.to_numpy()).tocsc()[:, path[known]])
    row, examples = group_ids(pid[known][above.col], above.row)
    members = sparse.csr_array((above.data, (row, pair[known][above.col])), (len(examples), len(first)))
    pids, paths = pid[known][above.col[examples]], above.row[examples]
    own = opened.groupby(["pid", "path"]).agg(
        calls=("host_s", "size"), host_s=("host_s", "sum"), idle_j=("idle_j", "sum"), queued=("queued_sd_j", "sum")
    )
    lives = opened.groupby("pid").agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"))
    lives = lives.astype("Int64").reindex(pids).reset_index(drop=True)
    own = own.reindex(pd.MultiIndex.from_arrays([pids, paths]), fill_value=0).reset_index(drop=True)
    if opened.idle_j.isna().all():
        own["idle_j"] = np.nan
    rows = assigned.by_bundle.totals(pair[: len(assigned.bundles)], len(first), members)
    rows = _with_swapped_gpus(rows.assign(shared_j=rows.shared_j + own.pop("queued")), assigned, pids)
    return rows.assign(**_identities(timeline, pids), path=regions.path_column(timeline, paths)).join([own, lives])


def region_kernels(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum each kernel within each innermost region."""
    work = _work(timeline, assigned)
    group, first = group_ids(work.path.to_numpy(), codes_of(work.short_name))
    rows = _totals(assigned, group, len(first))
    paths = regions.path_column(timeline, work.path.to_numpy()[first])
    return rows.assign(path=paths, name=work.short_name.iloc[first].to_numpy(str))


def groups(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum the work by kind, family, operator, full name and module class, and the idle energy by library."""
    work, ranges = _work(timeline, assigned), timeline.ranges
    name, names = codes_of(ranges.folded), ranges.folded.cat.categories
    family = work.family
    kind = np.select(
        [work.kind.isin(["copy", "memset"]), family == "communication"], ["copy", "communication"], "compute"
    )
    labels = {
        "kind": pd.Categorical(kind, _KINDS),
        "family": family,
        "operator": work.operator_name,
        "full_name": work.name,
    }
    frames = {
        by: _sum_by_label(assigned, by, pd.Series(one).cat.remove_unused_categories()) for by, one in labels.items()
    }
    calls = np.bincount(name[models.operator_calls(timeline)], minlength=len(names))
    frames["operator"]["calls"] = calls[names.get_indexer(pd.Index(frames["operator"].name))]
    return pd.concat(
        [*frames.values(), models.classes(timeline, assigned), _waits(timeline, assigned)], ignore_index=True
    )


def _sum_by_label(assigned: HostEnergy, by: str, labels: pd.Series) -> pd.DataFrame:
    codes, names = codes_of(labels).astype(np.int32), labels.cat.categories
    rows = _totals(assigned, codes, len(names))
    return rows.assign(by=by, name=names, idle_j=np.nan, launches=rows.calls)


def _waits(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum what the devices drew at idle while their process was inside a library, such as MPI."""
    ranges = timeline.ranges
    inside = ranges[(ranges.role == "label") & named(ranges.domain, r"(?i)mpi|nccl|rccl|ucx|nvshmem")]
    rows = []
    for (domain, pid), calls in inside.groupby(["domain", "pid"], observed=True):
        start, end = union(calls.start_ns.to_numpy(), calls.end_ns.to_numpy())
        idle = regions.idle(assigned, pd.DataFrame({"pid": pid, "start_ns": start, "end_ns": end}))
        rows.append((domain, len(calls), (end - start).sum() / 1e9, idle.sum()))
    waits = pd.DataFrame(rows, columns=["name", "calls", "time_s", "idle_j"])
    numbers = {"calls": "int64", "time_s": "float64", "idle_j": "float64"}
    waits = waits.astype(numbers).assign(by="library", launches=0)
    return waits.assign(energy_j=np.nan, unmeasured_s=0.0, variance_j2=0.0, shared_j=0.0)
