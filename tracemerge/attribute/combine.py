"""Sum hosts' rows into one result, and turn their errors into bounds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tracemerge.attribute import activity, caveats, steps
from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.rollup import common_region
from tracemerge.model.errors import Caveat
from tracemerge.model.outputs import UnitOptions
from tracemerge.model.result import Result, Rows
from tracemerge.model.tables import group_ids

Path = tuple[str, ...]
_FIGURES = ["calls", "time_s", "energy_j", "low_j", "high_j", "resolved"]


def combine(hosts: Sequence[Rows], units: UnitOptions, warnings: Sequence[Caveat] = ()) -> Result:
    def stacked(table: str) -> pd.DataFrame:
        frames: list[pd.DataFrame] = [getattr(host, table) for host in hosts]
        return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)

    def bounded(table: str, *keys: str) -> pd.DataFrame:
        return _leading(with_bounds(_summed(stacked(table), keys), peak_w), [*keys, *_FIGURES])

    sensors = stacked("sensors")
    peak_w = float(np.nan_to_num(sensors.peak_w[sensors.primary].max()))
    process_regions = bounded("process_regions", "host", "pid", "path")
    regions = _over_processes(_means(bounded("regions", "path")), process_regions)
    regions.insert(1, "name", pd.Series([path[-1] for path in regions.path], dtype=str))
    regions = _depth_first(regions)

    kernels, by_host = bounded("kernels", "name"), stacked("kernels")
    if len(kernels) < len(by_host):
        kernels["region"] = by_host.groupby("name", sort=False).region.agg(common_region).to_numpy()
    kernels = _costliest_first(kernels)
    resolved = set(regions.path[regions.resolved])
    regions["resolved_in"] = _resolved_in(regions.path, regions.resolved, resolved)
    kernels["resolved_in"] = _resolved_in(kernels.region, kernels.resolved, resolved)

    by_step = steps.by_step(stacked("steps"))
    counted = stacked("stepped").sum(min_count=1).to_frame().T
    found = caveats.unresolved(regions, kernels, sensors.attributed_j[sensors.primary].sum())
    bases = {host.basis for host in hosts}
    return Result(
        sensors=sensors,
        regions=_leading(regions, ["path", "name", *_FIGURES, "self_j", "idle_j", "host_s"]),
        kernels=_leading(kernels, ["name", "kind"]),
        processes=bounded("processes", "host", "pid"),
        process_regions=process_regions,
        region_kernels=_costliest_first(bounded("region_kernels", "path", "name")),
        groups=_costliest_first(bounded("groups", "by", "name")).sort_values("by", kind="stable", ignore_index=True),
        steps=by_step.assign(skipped=by_step.step < units.skip),
        per_unit=steps.per_unit(by_step, counted, sensors, units, peak_w),
        runs=stacked("runs"),
        power=stacked("power"),
        spans=stacked("spans"),
        basis=next(basis for basis in ("launches", "spans", "none") if basis in bases),
        start_ns=min(host.start_ns for host in hosts),
        end_ns=max(host.end_ns for host in hosts),
        inputs=tuple(given for host in hosts for given in host.inputs),
        about={key: value for host in hosts for key, value in host.about.items()},
        warnings=tuple(dict.fromkeys([*warnings, *(caveat for host in hosts for caveat in host.warnings), *found])),
    )


def _summed(rows: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Numbers add up, and stay missing only where every host lacks them. Text is the first host's."""
    ids, first = group_ids(*(rows[key].fillna("").to_numpy() for key in keys))
    if len(first) == len(rows):
        return rows
    sums = rows.drop(columns=list(keys)).select_dtypes("number").groupby(ids).sum(min_count=1)
    return rows.iloc[first].reset_index(drop=True).assign(**{str(name): sums[name] for name in sums})


def _means(regions: pd.DataFrame) -> pd.DataFrame:
    weights = [name for name in regions.columns if name.startswith(activity.WEIGHT)]
    for weight in weights:
        regions[weight.removeprefix(activity.WEIGHT)] /= regions[weight].where(regions[weight] > 0)
    return regions.drop(columns=weights)


def _over_processes(regions: pd.DataFrame, by_process: pd.DataFrame) -> pd.DataFrame:
    """How a region's work plus idle varies over the processes that have it."""
    cost = (by_process.energy_j + by_process.idle_j.fillna(0)).groupby(by_process.path.to_numpy(), sort=False)
    figures = cost.agg(processes="size", process_min_j="min", process_mean_j="mean", process_max_j="max")
    rows = pd.Index(figures.index, tupleize_cols=False).get_indexer(pd.Index(regions.path, tupleize_cols=False))
    return regions.join(figures.iloc[rows].reset_index(drop=True))


def _costliest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values(["energy_j", "time_s", "name"], ascending=[False, False, True], ignore_index=True)


def _depth_first(regions: pd.DataFrame) -> pd.DataFrame:
    cost = regions.energy_j + regions.idle_j.fillna(0)
    ranked = regions.assign(cost=cost).sort_values(["cost", "time_s", "host_s", "name"], ascending=[False] * 3 + [True])
    children: dict[Path, list[tuple[int, Path]]] = {}
    for row, path in zip(ranked.index, ranked.path, strict=True):
        children.setdefault(path[:-1], []).append((row, path))
    order, waiting = [], children.get((), [])[::-1]
    while waiting:
        row, path = waiting.pop()
        order.append(row)
        waiting += children.get(path, [])[::-1]
    return regions.loc[order].reset_index(drop=True)


def _resolved_in(paths: pd.Series, is_resolved: pd.Series, resolved: set[Path]) -> pd.Series:
    """For each unresolved row, the smallest resolved region that holds all of it."""
    groups = [
        None if fine else next((path[:n] for n in range(len(path), 0, -1) if path[:n] in resolved), None)
        for path, fine in zip(paths, is_resolved, strict=True)
    ]
    return pd.Series(groups, paths.index, dtype=object)


def _leading(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    return rows[[*columns, *(name for name in rows.columns if name not in columns)]]
