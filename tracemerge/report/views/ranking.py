"""Which rows are worth showing, and in what order."""

from collections import namedtuple
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE
from tracemerge.model.result import RegionPath, Result, work_plus_idle


def costed(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `cost_j`, work plus idle, and `half_j`, the half-width that decides its digits."""
    cost = work_plus_idle(rows)
    half = np.fmax((rows.high_j - rows.low_j).astype(float) / 2, cost / 100)
    # Idle energy has no bounds, so a row of nothing else gets few digits.
    return rows.assign(cost_j=cost, half_j=np.where(rows.high_j == 0, cost / 10, half))


def each_row(table: pd.DataFrame) -> list[Any]:
    """Return the rows as `itertuples` does, which is slow to begin and is called for dozens of short tables."""
    row = _row_type(tuple(table.columns))
    return [row(index, *values) for index, values in zip(table.index, table.to_numpy(object).tolist(), strict=True)]


@cache
def _row_type(columns: tuple[str, ...]) -> Any:
    return namedtuple("Row", ("Index", *columns), rename=True)


def unresolved(row: Any) -> bool:
    """Say whether a row has energy that is not known to 10%."""
    return bool(not row.resolved and row.energy_j > 0)


def plottable_kernels(result: Result) -> pd.DataFrame:
    """Select the kernels whose power is worth a point in a plot. The sensor says little about the rest."""
    kernels = result.kernels[(result.kernels.energy_j > 0) & (result.kernels.time_s > 0)].head(60)
    return kernels.iloc[np.flatnonzero(kernels.resolved | (kernels.energy_j >= kernels.energy_j.max() / 50))]


def ranked_regions(result: Result, most: int) -> pd.DataFrame:
    """Select the costliest regions and their ancestors, depth first. Rows up to any `priority` form a tree."""
    regions = costed(result.regions)
    priority: dict[RegionPath, int] = {}
    for path in regions.sort_values(["cost_j", "time_s", "host_s"], ascending=False).path.head(most):
        for depth in range(1, len(path) + 1):
            if len(priority) < most:
                priority.setdefault(path[:depth], len(priority))
    order = np.array([priority.get(path, NONE) for path in regions.path], int)
    return regions.assign(priority=order).iloc[np.flatnonzero(order != NONE)]


def own_idle_j(regions: pd.DataFrame) -> dict[RegionPath, float]:
    """Return each region's idle energy while none of its children was open."""
    own = dict(zip(regions.path, regions.idle_j.fillna(0), strict=True))
    for path, idle in list(own.items()):
        if path[:-1] in own:
            own[path[:-1]] -= idle
    return {path: max(idle, 0) for path, idle in own.items()}
