"""Sum one host's counted steps by region, module, operator, family and kernel, so that `diff` can explain a step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.intervals import cut
from tracemerge.model.columns.tables import NONE, Floats, Ints, codes_of
from tracemerge.model.comparison import MOST_BATCHES
from tracemerge.model.schema.parts import GROUP_KERNELS
from tracemerge.model.timeline import Timeline
from tracemerge.totals import regions


class _Scope(NamedTuple):
    """One way to divide the work. The matrices are of its rows by the bundles."""

    name: str
    paths: list[tuple[str, ...]]
    own: sparse.csr_array  # what lies in a row and in none of its children
    held: sparse.csr_array  # with its children


def _flat(name: str, labels: pd.Series) -> _Scope:
    labels = labels.cat.remove_unused_categories()
    members = indicator(codes_of(labels).astype(np.int32), len(labels.cat.categories))
    return _Scope(name, [(label,) for label in labels.cat.categories], members, members)


def _groups(timeline: Timeline, assigned: HostEnergy) -> Iterator[_Scope]:
    """Divide device work by module class, operator and family."""
    if assigned.basis != "launches":
        return
    bundles, modules = assigned.bundles, timeline.modules
    classes, instances = modules.kind.cat.categories, indicator(bundles.module.to_numpy(np.int32), len(modules))
    of_class = indicator(codes_of(modules.kind).astype(np.int32), len(classes))
    held = sparse.csr_array((of_class @ regions.descendants(modules.parent.to_numpy()) @ instances).sign())
    yield _Scope("module", [(name,) for name in classes], of_class @ instances, held)
    yield _flat("operator", bundles.operator_name)
    yield _flat("family", bundles.family)


def _kernels(assigned: HostEnergy) -> _Scope:
    bundles = assigned.bundles
    names = bundles.short_name if assigned.basis == "launches" else bundles.folded.where(bundles.role == "kernel")
    return _flat("kernel", names)


def group_kernels(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Time each kernel within each module class, operator and family."""
    kernels, frames = _kernels(assigned), []
    kernel_s = sparse.diags_array(assigned.by_bundle.time_s) @ kernels.own.T
    for scope in _groups(timeline, assigned):
        pairs = sparse.coo_array(scope.held @ kernel_s)
        names = [scope.paths[row][0] for row in pairs.row]
        held = [kernels.paths[column][0] for column in pairs.col]
        frames.append(pd.DataFrame({"by": scope.name, "name": names, "kernel": held, "time_s": pairs.data}))
    return GROUP_KERNELS.conform(pd.concat(frames, ignore_index=True)) if frames else GROUP_KERNELS.empty()


def batches(steps: int) -> Ints:
    """Put consecutive steps into batches, whose means give the spread even if neighbouring steps are alike."""
    return np.arange(steps) * min(steps, MOST_BATCHES) // max(steps, 1)


def step_parts(timeline: Timeline, assigned: HostEnergy, item_batch: Ints, windows: pd.DataFrame) -> pd.DataFrame:
    """Sum the counted steps in every scope.

    Args:
        timeline: The host's.
        assigned: Its energy.
        item_batch: Each item's batch of steps, or NONE if it does not count.
        windows: The time of the counted steps, in sorted pieces: `pid`, `batch`, `start_ns`, `end_ns`, and the
            `share` of the node that is that process's.
    """
    bundles, tree = len(assigned.bundles), regions.descendants(timeline.paths.parent.to_numpy())
    in_path = indicator(assigned.bundles.path.to_numpy(np.int32), len(timeline.paths))
    scopes = [
        _Scope("region", timeline.path_names(), in_path, tree @ in_path),
        *_groups(timeline, assigned),
        _kernels(assigned),
    ]
    held, own = (sparse.vstack([getattr(scope, side) for scope in scopes], "csr") for side in ("held", "own"))
    counts = item_batch != NONE
    weights = windows.groupby("batch").size().to_numpy() / len(windows)
    work_j = _by_bundle_and_batch(assigned, item_batch, len(weights))

    rows = assigned.by_item.totals(np.where(counts, assigned.bundle, NONE), bundles, held)
    pieces, by_batch_j = _open_regions(timeline, assigned, windows), held @ work_j
    np.add.at(by_batch_j, (pieces.path.to_numpy(), pieces.batch.to_numpy()), pieces.idle_j.fillna(0).to_numpy())
    of_regions = pieces.groupby("path")[["host_s", "idle_j", "node_j"]].sum(min_count=1)
    calls = held @ np.bincount(assigned.bundle[counts], minlength=bundles)
    calls[: len(timeline.paths)] = np.bincount(pieces.drop_duplicates("call").path, minlength=len(timeline.paths))
    rows = rows.join(of_regions).assign(
        scope=[scope.name for scope in scopes for _ in scope.paths],
        path=pd.Series([path for scope in scopes for path in scope.paths], dtype=object),
        calls=calls.astype(np.int64),
        self_j=own @ work_j.sum(axis=1),
        spread_sd_j=(by_batch_j / weights).std(axis=1) / np.sqrt(len(weights) - 1) if len(weights) > 1 else np.nan,
    )
    return rows[(rows.calls > 0) | (rows.time_s > 0)].reset_index(drop=True)


def _by_bundle_and_batch(assigned: HostEnergy, item_batch: Ints, count: int) -> Floats:
    """Sum the items' energy into a matrix of bundles by batches."""
    cell = assigned.bundle.astype(np.int64) * (count + 1) + (item_batch + 1)  # the first column takes NONE
    joules = np.bincount(cell, np.nan_to_num(assigned.by_item.energy_j()), len(assigned.bundles) * (count + 1))
    return np.asarray(joules.reshape(-1, count + 1)[:, 1:], float)


def _open_regions(timeline: Timeline, assigned: HostEnergy, windows: pd.DataFrame) -> pd.DataFrame:
    """Cut the calls of regions down to the counted steps, and give each piece its idle and node energy."""
    calls, frames = regions.unshared_calls(timeline), []
    for pid, own in windows.groupby("pid"):
        # A region of the whole host follows the steps of the first process.
        of_host = (calls.pid == NONE) & (pid == windows.pid.iloc[0])
        found = calls[(calls.pid == pid) | (pid == NONE) | of_host]
        edges = own[["start_ns", "end_ns"]].to_numpy().ravel()
        row, cell, since, until = cut(found.start_ns.to_numpy(), found.end_ns.to_numpy(), edges)
        window, parts = own.iloc[cell // 2], found.iloc[row].assign(start_ns=since, end_ns=until)
        parts = parts.assign(call=parts.index, batch=window.batch.to_numpy(), share=window.share.to_numpy())
        frames.append(parts[cell % 2 == 0])
    pieces: pd.DataFrame = pd.concat(frames, ignore_index=True)
    start, end = pieces.start_ns.to_numpy(), pieces.end_ns.to_numpy()
    return pieces.assign(
        host_s=(timeline.traced_ns(end) - timeline.traced_ns(start)) / 1e9,
        idle_j=regions.idle(assigned, pieces),
        node_j=node_j(timeline, assigned, start, end) * pieces.share.where(pieces.pid != NONE, 1),
    )


def node_j(timeline: Timeline, assigned: HostEnergy, start_ns: Ints, end_ns: Ints) -> Floats:
    """Sum what the node sensors measured in each interval, except between a profiler's cycles. NaN with none."""
    nodes = [channel for channel in assigned.channels if channel.counted and channel.sensor.kind == "node"]
    if not nodes or not len(start_ns):
        return np.full(len(start_ns), np.nan)
    pauses = np.column_stack(timeline.watched).ravel()[1:-1]
    edges = np.concatenate([[np.iinfo(np.int64).min], pauses, [np.iinfo(np.int64).max]])
    row, cell, since, until = cut(start_ns, end_ns, edges)
    total = np.zeros(len(start_ns))
    for channel in nodes:
        times, joules = assigned.cells(channel)
        so_far = np.append(0, np.cumsum(joules))
        drawn = np.interp(channel.seconds(until), times, so_far) - np.interp(channel.seconds(since), times, so_far)
        total += np.bincount(row, drawn * (cell % 2 == 0), len(total))
    return total
