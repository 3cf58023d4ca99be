"""Regions by processes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Floats, Ints
from tracemerge.model.result import RegionPath, Result
from tracemerge.report.views.ranking import costed, ranked_regions
from tracemerge.report.views.totals import run_totals
from tracemerge.report.views.wording import process_names


@dataclass(frozen=True)
class HeatMap:
    """Regions by processes. With too many processes, a column shows the most unusual of several neighbours."""

    paths: list[RegionPath]
    processes: list[str]
    process: Ints  # whose figure each cell shows
    values: Floats  # cost in joules, or device seconds where there are none; NaN where a process lacks the region
    half_j: Floats
    excess: Floats  # relative to the region's median over processes
    per_column: int
    in_joules: bool

    @property
    def known_excess(self) -> Floats:
        """The excess, or 0 where it lies within the bounds."""
        within = np.abs(self.values * self.excess) <= self.half_j * (1 + self.excess)
        return np.where(within & self.in_joules, 0, self.excess)

    @property
    def limit(self) -> float:
        """The excess that gets the deepest colour."""
        return min(max(float(np.nan_to_num(np.abs(self.known_excess)).max()), 0.2), 1)


def heat(result: Result, most_regions: int = 20, most_columns: int = 128) -> HeatMap | None:
    rows, paths = costed(result.process_regions), list(ranked_regions(result, most_regions).path)
    processes = rows.drop_duplicates(["host", "pid"]).sort_values(["rank", "host", "pid"])
    if len(processes) < 2 or not paths:
        return None
    keys = [pd.MultiIndex.from_arrays([table.host.fillna(""), table.pid]) for table in (processes, rows)]
    numbers = {path: number for number, path in enumerate(paths)}
    row = np.array([numbers.get(path, NONE) for path in rows.path], int)
    per_column = -(-len(processes) // most_columns)
    grids = np.full((2, len(paths), -(-len(processes) // per_column) * per_column), np.nan)
    in_joules = run_totals(result).attributed
    figures = rows[["cost_j" if in_joules else "time_s", "half_j"]].to_numpy(float)
    grids[:, row[row != NONE], keys[0].get_indexer(keys[1])[row != NONE]] = figures[row != NONE].T
    median = pd.DataFrame(grids[0]).median(axis=1).to_numpy()[:, None]
    excess = grids[0] / np.where(median > 0, median, np.nan) - 1
    most_unusual = np.nan_to_num(np.abs(excess), nan=-1).reshape(len(paths), -1, per_column).argmax(axis=2)
    process = most_unusual + np.arange(most_unusual.shape[1]) * per_column
    values, half_j, excess = (np.take_along_axis(grid, process, axis=1) for grid in (*grids, excess))
    return HeatMap(paths, process_names(processes), process, values, half_j, excess, per_column, in_joules)
