"""Sum hosts' rows into one result, and turn their errors into bounds."""

from collections.abc import Sequence
from dataclasses import fields
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.attribute.activity import bound_by
from tracemerge.attribute.bounds import with_bounds
from tracemerge.model.columns.tables import NONE, group_ids
from tracemerge.model.errors import Caveat
from tracemerge.model.options import UnitOptions
from tracemerge.model.result import HostTotals, RegionPath, Result, work_plus_idle
from tracemerge.savings.advice import with_advice
from tracemerge.totals import phases, steps
from tracemerge.totals.induced import with_induced
from tracemerge.totals.regions import WEIGHT, common_region
from tracemerge.totals.warnings.host import unresolved

# The tables whose rows add up over hosts, and the columns that tell their rows apart.
_KEYS = {"regions": ["path"], "kernels": ["name"], "region_kernels": ["path", "name"], "groups": ["by", "name"]}
_KEYS |= {"modules": ["path"], "shapes": ["name", "inputs"], "group_kernels": ["by", "name", "kernel"]}


class HostSum:
    """Sums hosts' rows as they arrive, so that few are held at once.

    Hosts are summed in blocks of neighbouring numbers, and the blocks likewise, so that rounding never depends on which
    host finished first.
    """

    _AT_ONCE = 32

    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        self._waiting: dict[tuple[int, int], dict[int, HostTotals | None]] = {}
        self.rows: HostTotals | None = None  # once every host has been added

    def add(self, number: int, rows: HostTotals | None) -> None:
        """Add host `number`, or None for a host that is left out."""
        count = self._hosts
        while count > 1:
            block = number // self._AT_ONCE
            members = self._waiting.setdefault((count, block), {})
            members[number] = rows
            if len(members) < min(self._AT_ONCE, count - block * self._AT_ONCE):
                return
            found = [one for _, one in sorted(self._waiting.pop((count, block)).items()) if one]
            number, rows, count = block, sum_hosts(found) if found else None, -(-count // self._AT_ONCE)
        self.rows = rows


def sum_hosts(hosts: Sequence[HostTotals]) -> HostTotals:
    """Sum several hosts' rows into those of one."""
    if len(hosts) == 1:
        return hosts[0]
    tables = {
        field.name: stacked([getattr(host, field.name) for host in hosts])
        for field in fields(HostTotals)
        if field.type is pd.DataFrame
    }
    regions = tables["kernels"].groupby("name", sort=False).region.agg(common_region).to_numpy()
    tables |= {name: _sum_by(tables[name], keys) for name, keys in _KEYS.items()}
    tables["kernels"]["region"] = regions
    if len(tables["step_parts"]):
        tables["step_parts"] = _sum_by(tables["step_parts"], ["scope", "path"])
    tables["steps"] = steps.by_step(tables["steps"])
    about: Any = {key: value for host in hosts for key, value in host.about.items()}
    if failed := [host.about["exit_code"] for host in hosts if host.about.get("exit_code")]:
        about["exit_code"] = failed[0]
    served = [host.served for host in hosts if host.served]
    bases = {host.basis for host in hosts}
    return HostTotals(
        **tables,
        served=reduce(lambda one, other: one.add(other), served) if served else None,
        communication=tuple(one for host in hosts for one in host.communication),
        basis=next(basis for basis in ("launches", "spans", "none") if basis in bases),
        start_ns=min(host.start_ns for host in hosts),
        end_ns=max(host.end_ns for host in hosts),
        inputs=tuple(given for host in hosts for given in host.inputs),
        about=about,
        warnings=tuple(caveat for host in hosts for caveat in host.warnings),
    )


def combine(
    hosts: Sequence[HostTotals], units: UnitOptions, warnings: Sequence[Caveat] = (), remedy: str = ""
) -> Result:
    """Sum the hosts, give every row its bounds, and sort the tables. `remedy` ends the note on unresolved rows."""
    rows = sum_hosts(hosts)

    def with_its_bounds(table: str, *keys: str) -> pd.DataFrame:
        return with_bounds(_sum_by(getattr(rows, table), keys), peak_w)

    sensors = rows.sensors
    peak_w = float(np.nan_to_num(sensors.peak_w[sensors.primary].max()))
    process_regions = with_its_bounds("process_regions", "host", "pid", "path")
    regions = _with_spread(_with_means(with_induced(with_its_bounds("regions", "path"), rows.basis)), process_regions)
    regions.insert(1, "name", pd.Series([path[-1] for path in regions.path], dtype=str))
    regions = _depth_first(regions)

    kernels = _costliest_first(_with_means(with_induced(with_its_bounds("kernels", "name"), rows.basis)))
    kernels["bound_by"] = bound_by(kernels)
    resolved = set(regions.path[regions.resolved])
    regions["resolved_in"] = _resolved_in(regions.path, regions.resolved, resolved)
    kernels["resolved_in"] = _resolved_in(kernels.region, kernels.resolved, resolved)

    groups = _costliest_first(with_its_bounds("groups", "by", "name")).sort_values(
        "by", kind="stable", ignore_index=True
    )
    by_step = steps.by_step(rows.steps)
    steps.require_whole_run(rows.basis, units, [*warnings, *rows.warnings])
    found = unresolved(regions, kernels, sensors, remedy)
    result = Result(
        sensors=sensors,
        regions=regions,
        kernels=kernels,
        processes=with_its_bounds("processes", "host", "pid"),
        process_regions=process_regions,
        region_kernels=_costliest_first(with_its_bounds("region_kernels", "path", "name")),
        groups=phases.with_tokens(groups, rows.phase_steps),
        modules=_in_tree_order(with_its_bounds("modules", "path")),
        shapes=_with_energy_per_flop(_costliest_first(with_its_bounds("shapes", "name", "inputs"))),
        steps=by_step,
        step_parts=with_bounds(rows.step_parts, peak_w) if len(rows.step_parts) else rows.step_parts,
        group_kernels=rows.group_kernels,
        per_unit=steps.per_unit(rows, by_step, units, peak_w),
        runs=rows.runs,
        power=rows.power,
        spans=rows.spans,
        schedule=rows.schedule,
        origins=rows.origins,
        sampled=rows.sampled,
        basis=rows.basis,
        start_ns=rows.start_ns,
        end_ns=rows.end_ns,
        inputs=rows.inputs,
        about=rows.about,
        warnings=tuple(dict.fromkeys([*warnings, *rows.warnings, *found])),
    )
    if rows.communication:
        from tracemerge.waiting.tables import with_waiting  # most merges have no communication

        result = with_waiting(result, rows.communication, peak_w)
    result = with_advice(result)
    return rows.served.complete(result) if rows.served else result


def stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join the rows of hosts. Those that have none do not decide the columns' types."""
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def _sum_by(rows: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Sum rows with equal keys. Numbers stay missing only where every host lacks them. Text is the first host's."""
    ids, first = group_ids(*(rows[key].fillna("").to_numpy() for key in keys))
    if len(first) == len(rows):
        return rows
    sums = rows.drop(columns=list(keys)).select_dtypes("number").groupby(ids).sum(min_count=1)
    return rows.iloc[first].reset_index(drop=True).assign(**{str(name): sums[name] for name in sums})


def _with_means(rows: pd.DataFrame) -> pd.DataFrame:
    """Divide each signal's integral by the time that it covers."""
    weights = [name for name in rows.columns if name.startswith(WEIGHT)]
    for weight in weights:
        rows[weight.removeprefix(WEIGHT)] /= rows[weight].where(rows[weight] > 0)
    return rows.drop(columns=weights)


def _with_spread(regions: pd.DataFrame, by_process: pd.DataFrame) -> pd.DataFrame:
    """Add how a region's work plus idle varies over the processes that have it."""
    of_host = by_process.pid == NONE  # a range of the whole host is no process, beside those that it holds
    by_process = by_process[~of_host | of_host.groupby(by_process.path.to_numpy(), sort=False).transform("all")]
    cost = work_plus_idle(by_process).groupby(by_process.path.to_numpy(), sort=False)
    figures = cost.agg(processes="size", process_min_j="min", process_mean_j="mean", process_max_j="max")
    rows = pd.Index(figures.index, tupleize_cols=False).get_indexer(pd.Index(regions.path, tupleize_cols=False))
    return regions.join(figures.iloc[rows].reset_index(drop=True))


def _costliest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values(["energy_j", "time_s", "name"], ascending=[False, False, True], ignore_index=True)


def _depth_first(regions: pd.DataFrame) -> pd.DataFrame:
    """Put each region's children below it, the costliest sibling first."""
    cost = work_plus_idle(regions)
    ranked = regions.assign(cost=cost).sort_values(["cost", "time_s", "host_s", "name"], ascending=[False] * 3 + [True])
    children: dict[RegionPath, list[tuple[int, RegionPath]]] = {}
    for row, path in zip(ranked.index, ranked.path, strict=True):
        children.setdefault(path[:-1], []).append((row, path))
    order, waiting = [], children.get((), [])[::-1]
    while waiting:
        row, path = waiting.pop()
        order.append(row)
        waiting += children.get(path, [])[::-1]
    return regions.loc[order].reset_index(drop=True)


def _in_tree_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Put each row's descendants below it, and leave siblings in their order, so that layers stand in theirs."""
    place = {path: number for number, path in enumerate(rows.path)}
    keys = [[place[path[:n]] for n in range(1, len(path) + 1)] for path in rows.path]
    return rows.iloc[sorted(range(len(rows)), key=keys.__getitem__)].reset_index(drop=True)


def _with_energy_per_flop(shapes: pd.DataFrame) -> pd.DataFrame:
    """Add the joules of one floating-point operation, for the rows that readings cover whole."""
    flop = shapes.flop.where(shapes.unmeasured_s == 0)
    return shapes.assign(
        flop_j=shapes.energy_j / flop, flop_low_j=shapes.low_j / flop, flop_high_j=shapes.high_j / flop
    )


def _resolved_in(paths: pd.Series, is_resolved: pd.Series, resolved: set[RegionPath]) -> pd.Series:
    """Find for each unresolved row the smallest resolved region that holds all of it."""
    groups = [
        None if fine else next((path[:n] for n in range(len(path), 0, -1) if path[:n] in resolved), None)
        for path, fine in zip(paths, is_resolved, strict=True)
    ]
    return pd.Series(groups, paths.index, dtype=object)
