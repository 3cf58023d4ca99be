"""Sum hosts' rows into one result, and turn their errors into bounds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tracemerge.attribute import caveats
from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.rollup import common_region
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result, Rows

Path = tuple[str, ...]
_FIGURES = ["calls", "time_s", "energy_j", "low_j", "high_j", "resolved"]


def combine(hosts: Sequence[Rows], warnings: Sequence[Caveat] = ()) -> Result:
    sensors = _stacked([host.sensors for host in hosts])
    peak_w = float(np.nan_to_num(sensors.peak_w[sensors.primary].max()))
    regions = with_bounds(_summed(_stacked([host.regions for host in hosts]), "path"), peak_w)
    regions = _depth_first(regions.assign(name=[path[-1] for path in regions.path]))

    stacked = _stacked([host.kernels for host in hosts])
    kernels = with_bounds(_summed(stacked, "name"), peak_w)
    if len(kernels) < len(stacked):
        kernels["region"] = stacked.groupby("name", sort=False).region.agg(common_region).to_numpy()
    kernels = kernels.sort_values(["energy_j", "time_s", "name"], ascending=[False, False, True], ignore_index=True)

    resolved = set(regions.path[regions.resolved])
    regions["resolved_in"] = _resolved_in(regions.path, regions.resolved, resolved)
    kernels["resolved_in"] = _resolved_in(kernels.region, kernels.resolved, resolved)
    found = caveats.unresolved(regions, kernels, sensors.attributed_j[sensors.primary].sum())
    bases = {host.basis for host in hosts}
    return Result(
        sensors=sensors,
        regions=_leading(regions, ["path", "name", *_FIGURES, "self_j", "idle_j", "host_s"]),
        kernels=_leading(kernels, ["name", "kind", *_FIGURES]),
        processes=_leading(with_bounds(_stacked([host.processes for host in hosts]), peak_w), ["host", "pid", "name"]),
        basis=next(basis for basis in ("launches", "spans", "none") if basis in bases),
        start_ns=min(host.start_ns for host in hosts),
        end_ns=max(host.end_ns for host in hosts),
        inputs=tuple(given for host in hosts for given in host.inputs),
        about={key: value for host in hosts for key, value in host.about.items()},
        warnings=tuple(dict.fromkeys([*warnings, *(caveat for host in hosts for caveat in host.warnings), *found])),
    )


def _stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def _summed(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    """Numbers add up, and stay missing only where every host lacks them. Text is the first host's."""
    ids = pd.factorize(rows[key])[0]
    sums = rows.select_dtypes("number").groupby(ids).sum(min_count=1).reset_index(drop=True)
    return rows[~pd.Index(ids).duplicated()].reset_index(drop=True).assign(**{name: sums[name] for name in sums})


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
