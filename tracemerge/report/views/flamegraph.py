"""The flame graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.result import RegionPath, Result
from tracemerge.report.views.ranking import each_row, own_idle_j, ranked_regions, unresolved
from tracemerge.report.views.totals import run_totals


@dataclass
class Frame:
    """One box of a flame graph. `left` and `width` are fractions of the whole."""

    name: str
    kind: str  # all, region, kernel, idle or untraced
    value: float  # joules, or seconds where there are none
    row: Any = None  # of a region or a kernel
    depth: int = 0
    left: float = 0
    width: float = 1

    @property
    def unresolved(self) -> bool:
        return self.row is not None and unresolved(self.row)


def flame(result: Result, most: int) -> list[Frame]:
    """Lay out regions by cost, each over its children, its kernels and its own idle energy. Parents come first."""
    totals, regions = run_totals(result), ranked_regions(result, most // 2)
    below: dict[RegionPath, list[Frame]] = {}

    def add(parent: RegionPath, frame: Frame) -> None:
        if frame.value > 0:
            below.setdefault(parent, []).append(frame)

    for row in each_row(regions):
        add(row.path[:-1], Frame(row.name, "region", row.cost_j if totals.attributed else row.time_s, row))
    for row in each_row(_kernels_by_region(result).head(most // 2)):
        add(row.path, Frame(row.name, "kernel", row.energy_j if totals.attributed else row.time_s, row))
    if not below:
        return []
    whole = max(result.processes.time_s.sum(), sum(frame.value for frame in below.get((), [])))
    if totals.attributed:
        whole, own = totals.total_j, own_idle_j(result.regions)
        for path in regions.path:
            add(path, Frame("idle", "idle", own[path]))
        in_regions = result.regions.idle_j[result.regions.path.map(len) == 1].sum()
        add((), Frame("idle", "idle", totals.idle_j - in_regions))
        add((), Frame("untraced", "untraced", totals.untraced_j))

    frames = [Frame("Whole run", "all", whole)]
    waiting: list[tuple[RegionPath, Frame]] = [((), frames[0])]
    while waiting:
        path, parent = waiting.pop()
        children = sorted(below.get(path, []), key=lambda frame: (frame.row is None, -frame.value))
        # Regions of different threads can be open over the same idle time, and then outgrow their parent.
        scale, left = parent.width / max(parent.value, sum(child.value for child in children)), parent.left
        for child in children:
            child.depth, child.left, child.width = parent.depth + 1, left, child.value * scale
            left += child.width
            frames.append(child)
            if child.kind == "region":
                waiting.append((child.row.path, child))
    return frames


def _kernels_by_region(result: Result) -> pd.DataFrame:
    if result.basis == "launches":
        return result.region_kernels
    # A host-timed kernel names only the region that holds all its calls, whose children may hold some of them.
    parents = {path[:-1] for path in result.regions.path}
    kernels = result.kernels.assign(path=result.kernels.region)
    placed = np.array([path not in parents for path in kernels.path], bool) | (kernels.calls == 1)
    return kernels.iloc[np.flatnonzero(placed & (kernels.kind != "launch"))]
