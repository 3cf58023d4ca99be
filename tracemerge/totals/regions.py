"""Sum one host's energy by region and by kernel."""

from collections.abc import Collection
from functools import partial
from itertools import pairwise, product, takewhile

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign import device_work
from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import HOST_KINDS, HostEnergy, SensorEnergy
from tracemerge.model.columns.blocks import sum_blocks
from tracemerge.model.columns.tables import NONE, Floats, Ints, codes_of, group_ids, totals_by
from tracemerge.model.schema.energy import REGIONS
from tracemerge.model.timeline import Timeline
from tracemerge.totals import induced
from tracemerge.totals.queued import queued_sd_j

WEIGHT = "weight_"  # a column `x` holds a sum over time, and `weight_x` that time, until hosts are combined
# The signals that are averaged over each region's work, and their columns.
_SIGNALS = {"core_clock": "core_clock_hz"} | {name: name for name in REGIONS.columns if name.startswith("activity_")}
_METRICS = {  # the same for a profiler's GPU metrics, over each kernel
    "clock_hz": "core_clock_hz",
    "active": "activity_sm",
    "issue": "activity_issue",
    "tensor": "activity_tensor",
    "memory": "activity_memory_bandwidth",
}


def descendants(parent: Ints) -> sparse.csr_array:
    """Build the matrix of paths by paths, which is one where the column is the row itself or lies below it."""
    below = above = np.arange(len(parent))
    rows, columns = [above], [below]
    while len(above):
        kept = parent[above] != NONE
        above, below = parent[above][kept], below[kept]
        rows.append(above)
        columns.append(below)
    at = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones(len(at[0])), at), (len(parent), len(parent)))


def path_column(timeline: Timeline, paths: Ints) -> pd.Series:
    """Spell paths as tuples of names. No path is the empty tuple."""
    return pd.Series([*timeline.path_names(), ()], dtype=object).iloc[paths].reset_index(drop=True)


def region_calls(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """List the calls of regions, with `host_s`, `idle_j` and the error `queued_sd_j`.

    Idle counts once if a process has a path open twice.
    """
    unshared = unshared_calls(timeline)
    calls = unshared.assign(start_ns=timeline.ranges.start_ns[unshared.index])
    return calls.assign(
        host_s=(calls.end_ns - calls.start_ns) / 1e9,
        idle_j=idle(assigned, unshared),
        queued_sd_j=queued_sd_j(timeline, assigned, calls),
    )


def unshared_calls(timeline: Timeline) -> pd.DataFrame:
    """List the calls of regions. Each starts only once the earlier ones of its path and process have ended."""
    ranges = timeline.ranges
    calls = ranges.loc[ranges.role == "region", ["pid", "path", "start_ns", "end_ns"]].sort_values(
        "start_ns", kind="stable"
    )
    keys = [calls.pid, calls.path]
    reach = calls.end_ns.groupby(keys).cummax().groupby(keys).shift(fill_value=np.iinfo(np.int64).min)
    return calls.assign(start_ns=np.clip(reach.to_numpy(), calls.start_ns.to_numpy(), calls.end_ns.to_numpy()))


def regions(timeline: Timeline, assigned: HostEnergy, calls: pd.DataFrame) -> pd.DataFrame:
    """Sum energy by path, descendants included. `calls` is from `region_calls`."""
    count, path = len(timeline.paths), calls.path.to_numpy()
    tree = descendants(timeline.paths.parent.to_numpy())
    bundle_path = assigned.bundles.path.to_numpy()
    rows = assigned.by_bundle.totals(bundle_path, count, tree)
    rows = rows.join(induced.sums(assigned.by_bundle, bundle_path, count, tree))
    rows["shared_j"] += np.bincount(path, calls.queued_sd_j, count)
    if len(lost := timeline.lost_paths):  # a region may have lost far more than its share, or all
        each_j = np.nansum(assigned.by_bundle.energy_j()) / len(timeline.work)
        rows["shared_j"] = np.maximum(rows.shared_j, tree @ np.bincount(lost + 1, minlength=count + 1)[1:] * each_j)
    own = np.bincount(bundle_path + 1, np.nan_to_num(assigned.by_bundle.energy_j()), count + 1)[1:]
    by_kind = {
        kind: other.totals(assigned.segment_path, count, tree).energy_j for kind, other in assigned.by_kind.items()
    }
    return rows.assign(
        path=path_column(timeline, np.arange(count)),
        calls=np.bincount(path, minlength=count),
        self_j=np.where(rows.energy_j.isna(), np.nan, own),
        idle_j=calls.groupby("path").idle_j.sum(min_count=1).reindex(range(count)).to_numpy(float),
        host_s=np.bincount(path, calls.host_s, count).astype(float),
        **{f"{kind}_j": by_kind.get(kind, np.nan) for kind in HOST_KINDS},
        **_signal_sums(assigned, tree),
    )


def _signal_sums(assigned: HostEnergy, tree: sparse.csr_array) -> dict[str, Floats]:
    """Integrate a GPU's other signals, such as its SM activity or its clock, over each region's work."""
    found: dict[str, Floats] = {}
    paths = tree.shape[0]
    for part in assigned.by_item.sensors if paths else ():
        channel = part.channel
        names = [name for name in channel.readings.signal.unique() if name in _SIGNALS]
        for (stretch, rows), name in product(_by_stretch(assigned, part), names):
            times, values = channel.series(name, unfolded=stretch)
            if len(times) < 2:
                continue
            # Each reading stands for the time that is nearest to it.
            times = np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:]])
            times = times.clip(*stretch) if stretch else times
            area = np.append(0, np.cumsum(values * np.diff(times)))
            integrals = partial(_integrals, assigned, channel, times, area, paths)
            amounts = sum_blocks(integrals, part.items[rows], part.measured_s[rows])
            column = _SIGNALS[name]
            for key, amount in zip((column, WEIGHT + column), amounts, strict=True):
                found[key] = found.get(key, 0) + tree @ amount
    return found


def _by_stretch(assigned: HostEnergy, part: SensorEnergy) -> list[tuple[tuple[float, float] | None, slice]]:
    """Cut a long recording into stretches to unfold, each with a slice that holds all the entries that touch it."""
    if not part.channel.folds:
        return [(None, slice(None))]
    start = part.channel.seconds(assigned.start_ns[part.items])
    reached, to_come = np.maximum.accumulate(start + part.measured_s), np.minimum.accumulate(start[::-1])[::-1]
    return [
        ((since, until), slice(np.searchsorted(reached, since), np.searchsorted(to_come, until)))
        for since, until in pairwise(part.channel.stretch_edges(to_come[0], reached[-1]))
    ]


def _integrals(
    assigned: HostEnergy, channel: Channel, times: Floats, area: Floats, paths: int, items: Ints, measured_s: Floats
) -> Floats:
    """Sum by path a signal's area during some items, and the time that it covers."""
    start = channel.seconds(assigned.start_ns[items])
    since, until = (np.clip(edge, times[0], times[-1]) for edge in (start, start + measured_s))
    amounts = np.interp(until, times, area) - np.interp(since, times, area), until - since
    return np.array([totals_by(assigned.path[items], paths, amount) for amount in amounts])


def idle(assigned: HostEnergy, ranges: pd.DataFrame) -> Floats:
    """Sum each range's idle energy, where a device trace can tell it."""
    if assigned.basis != "launches" or not assigned.by_item.sensors:
        return np.full(len(ranges), np.nan)
    times = ranges.start_ns.to_numpy(), ranges.end_ns.to_numpy()
    return device_work.idle_during(assigned.bundles, assigned.by_item, ranges.pid.to_numpy(), *times)


def kernels(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum time, energy and errors by kernel's short name. `full_name` is that of the variant that ran longest.

    With no device trace, the kernels are ranges that the host marked. A `launch` range ends before its work does, so
    it gets no energy.
    """
    if assigned.basis == "launches":
        calls, seconds = assigned.bundles, assigned.by_bundle.time_s
        name, kind, item_name = calls.short_name, calls.kind, codes_of(calls.short_name)
    else:
        calls = timeline.ranges[timeline.ranges.role.isin(["kernel", "launch"])].assign(calls=1, sharing=False)
        seconds = (calls.end_ns.to_numpy() - calls.start_ns.to_numpy()) / 1e9
        name, kind = calls.folded, calls.role
        item_name = np.where(assigned.bundles.role == "kernel", codes_of(assigned.bundles.folded), NONE)
    code, count = codes_of(name), len(name.cat.categories)
    variant, first = group_ids(codes_of(calls.name), calls.path.to_numpy())
    variants = pd.DataFrame(
        {
            "code": code[first],
            "full_name": calls.name.iloc[first].to_numpy(str),
            "kind": kind.iloc[first].to_numpy(str),
            "region": path_column(timeline, calls.path.to_numpy()[first]),
            "seconds": np.bincount(variant, seconds),
        }
    )
    by_name = variants.sort_values("seconds", ascending=False, kind="stable").groupby("code")
    rows = assigned.by_bundle.totals(item_name, count).assign(
        name=name.cat.categories,
        calls=np.bincount(code, calls.calls, count).astype(np.int64),
        time_s=np.bincount(code, seconds, count),
        sharing_s=np.bincount(code, seconds * calls.sharing.to_numpy(), count).astype(float),
        region=common_regions(variants.code, variants.region),
    )
    rows = rows.join(induced.sums(assigned.by_bundle, item_name, count))
    rows = rows.join(by_name[["full_name", "kind"]].first(), how="inner")
    if len(assigned.activity):
        rows = rows.join(_activity_sums(assigned.activity), on="name")
    rows.loc[rows.kind == "launch", "energy_j"] = np.nan
    return rows.reset_index(drop=True)


def _activity_sums(activity: pd.DataFrame) -> pd.DataFrame:
    """Integrate each GPU metric over the time of each kernel, by short name, with the time that it covers."""
    values, time_s = activity[list(_METRICS)].rename(columns=_METRICS), activity.time_s
    sums = pd.concat([values.mul(time_s, axis=0), values.notna().mul(time_s, axis=0).add_prefix(WEIGHT)], axis=1)
    return sums.groupby(activity.short_name.astype(str)).sum()


def common_regions(keys: pd.Series, paths: pd.Series) -> pd.Series:
    """Find, by key, the deepest region that holds all of its paths."""
    held: dict[object, list[tuple[str, ...]]] = {}
    for key, path in zip(keys.tolist(), paths.tolist(), strict=True):
        held.setdefault(key, []).append(path)
    return pd.Series({key: common_region(own) for key, own in held.items()}, dtype=object)


def common_region(paths: Collection[tuple[str, ...]]) -> tuple[str, ...]:
    """Find the longest prefix of all the paths, which is that of the first and the last in sorted order."""
    levels = zip(min(paths), max(paths), strict=False)
    return tuple(name for name, _ in takewhile(lambda names: names[0] == names[1], levels))
