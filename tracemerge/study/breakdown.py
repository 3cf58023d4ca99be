"""Break a run's cost down by region, module, operator, family and kernel, over the very time that its total covers."""

import numpy as np
import pandas as pd

from tracemerge.model.comparison import PARTS, REMAINDER
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import at_level, by_code
from tracemerge.model.result import REPEATED, RegionPath, Result, covered, repeats, work_plus_idle
from tracemerge.study import costs

_MOST_OUTSIDE = 0.01  # of the run's work, for its own tables to stand for a part of it
# Warnings of errors that no other run repeats.
_IN_DOUBT = {"unexplained_power", "power_mismatch", "other_process", "lost_events", "spans", "device_tie"}


def parts(result: Result, unit: str | None) -> pd.DataFrame | None:
    """Give the parts' costs for one unit, with their `scope`, `path`, `host_s`, `node_j`, and work's time `busy_s`.

    None if the total covers only some of the run's work, and the result does not say which.
    """
    if costs.time_covered(result, unit) == "steps" and len(result.step_parts):
        rows, units = _of_steps(result), costs.counted(result)[str(unit)]
    else:
        rows, units = _of_whole_run(result), repeats(result) * costs.amounts(result).get(str(unit), 1)
        if costs.time_covered(result, unit) != covered(result) and not _holds_all_work(result, unit):
            return None
    primary = result.sensors[result.sensors.primary]
    idle_w = np.nan_to_num(primary.idle_w.mean())
    # A result's standard deviations leave out time with no readings. For work it shows in the upper bound.
    unseen_work_j = np.where(rows.unmeasured_s > 0, rows.high_j + rows.low_j - 2 * rows.energy_j, 0)
    unseen_idle_j = np.minimum(rows.host_s.fillna(0), costs.unseen_s(result, primary)) * idle_w
    is_in_doubt = not _IN_DOUBT.isdisjoint(by_code(at_level(result.warnings, "warning")))
    rows = rows.assign(
        cost_j=work_plus_idle(rows),
        work_j=rows.energy_j,
        busy_s=rows.time_s,
        time_s=rows.time_s + (rows.idle_j.fillna(0) / idle_w if idle_w > 0 else 0),
        noise_sd_j=np.sqrt(np.maximum(rows.sd_j**2 - rows.shared_sd_j**2, 0)),
        hidden_sd_j=np.hypot((unseen_work_j + unseen_idle_j) / Z95, rows.shared_sd_j if is_in_doubt else 0),
        resolved=rows.resolved_by.isin(["run"]),
    )
    rows = _without_repeats(rows[rows.cost_j.notna()], result)
    rows = costs.divide_costs(rows.assign(self_j=rows.self_j.mask(rows.scope == "region", _own_j(rows))), units)
    further = {name: rows[name] / units for name in ("busy_s", "host_s", "node_j")}
    return rows[["scope", "path", *costs.FIGURES]].assign(**further)


def _of_steps(result: Result) -> pd.DataFrame:
    """Give `step_parts`, where a region has its share of any doubt about whose work it holds."""
    rows, regions = result.step_parts, result.regions
    per_second = dict(zip(regions.path, regions.shared_sd_j / regions.host_s.where(regions.host_s > 0), strict=True))
    least_j = rows.host_s * [per_second.get(path, 0) for path in rows.path]
    shared_j = np.fmax(rows.shared_sd_j, least_j)
    return rows.assign(shared_sd_j=shared_j, sd_j=np.sqrt(rows.sd_j**2 - rows.shared_sd_j**2 + shared_j**2))


def _of_whole_run(result: Result) -> pd.DataFrame:
    """Give the whole run's tables the form of `step_parts`."""
    groups = result.groups[result.groups.by.isin(PARTS)]
    self_j = groups.name.map(result.modules.groupby("module").self_j.sum()).where(groups.by == "module")
    flat = [
        groups.assign(scope=groups.by, self_j=self_j.fillna(groups.energy_j), calls=groups.launches),
        result.kernels.assign(scope="kernel", self_j=result.kernels.energy_j),
    ]
    flat = [rows.assign(path=pd.Series([(name,) for name in rows.name], rows.index, object)) for rows in flat]
    frames = [rows for rows in (result.regions.assign(scope="region"), *flat) if len(rows)]
    columns = result.step_parts.columns
    return pd.concat([rows.reindex(columns=columns) for rows in frames] or [result.step_parts], ignore_index=True)


def _holds_all_work(result: Result, unit: str | None) -> bool:
    """Say whether the steps or requests of a total hold nearly all the work that the run's tables do."""
    total, work_j = costs.total(result, unit).iloc[0], costs.used_sensors(result).attributed_j.sum()
    counted_j = (total.work_j if result.basis == "launches" else total.cost_j) * costs.counted(result)[str(unit)]
    return bool(not result.steps.skipped.any() and counted_j >= (1 - _MOST_OUTSIDE) * work_j)


def _without_repeats(rows: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Give regions the same paths whether or not `record --repeat` put a region around each run."""
    if result.about.get("repeat", 1) < 2:
        return rows
    paths = [
        path[1:] if scope == "region" and path[0] == REPEATED else path
        for scope, path in zip(rows.scope, rows.path, strict=True)
    ]
    rows = rows.assign(path=pd.Series(paths, rows.index, object))
    return rows[rows.path.map(len) > 0]


def _own_j(rows: pd.DataFrame) -> list[float]:
    """Take from each row's cost that of the regions directly below its path."""
    inner_j: dict[RegionPath, float] = {}
    regions = rows[rows.scope == "region"]
    for path, cost_j in zip(regions.path, regions.cost_j, strict=True):
        inner_j[path[:-1]] = inner_j.get(path[:-1], 0) + cost_j
    return [cost_j - inner_j.get(path, 0) for path, cost_j in zip(rows.path, rows.cost_j, strict=True)]


def with_remainder(rows: pd.DataFrame, total: pd.DataFrame, gpus: int) -> pd.DataFrame:
    """Add to the parts of one scope a row for what they leave of the total, such as idle time."""
    whole = total[costs.ADDITIVE].mean()
    cost_j = whole.cost_j - rows.self_j.sum()
    outer = rows[rows.path.map(len) == 1]
    idle_j = whole.idle_j - outer.idle_j.sum()
    work_j = cost_j - np.nan_to_num(idle_j)
    own_s = (rows.time_s * rows.self_j / rows.cost_j).sum()
    # Its work is as unsure as that of the rows, and it varies among steps at most as they and the total do.
    relative_sd = outer.shared_sd_j.sum() / outer.cost_j.sum() if outer.cost_j.sum() > 0 else 0
    left = whole.to_dict() | {
        "cost_j": cost_j,
        "self_j": cost_j,
        "work_j": work_j,
        "idle_j": idle_j,
        "time_s": max(whole.time_s * gpus - own_s, 0),
        "calls": 0,
        "shared_sd_j": relative_sd * abs(work_j),
        "resolved": True,
    }
    last = pd.DataFrame([left]).assign(path=pd.Series([(REMAINDER,)], dtype=object))
    return pd.concat([rows[["path", *costs.FIGURES]], last], ignore_index=True) if len(rows) else last


def kernels_in(result: Result, scope: str, path: RegionPath) -> pd.Series:
    """Time each kernel within one part, by name. It is empty if the result does not say."""
    if scope == "region":
        rows = _without_repeats(result.region_kernels.assign(scope="region"), result)
        is_inside = np.array([own[: len(path)] == path for own in rows.path], bool)
        return rows[is_inside].groupby("name").time_s.sum()
    rows = result.group_kernels
    return rows[(rows.by == scope) & (rows.name == path[-1])].groupby("kernel").time_s.sum()
