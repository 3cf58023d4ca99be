"""One host's inputs, on one clock and with one list of devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from tracemerge.model.capture import Process
from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import GPU_METRICS, LAUNCH_SHAPES, Ints, table
from tracemerge.model.errors import Caveat
from tracemerge.model.folds import Folds
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.prior import PowerPrior
from tracemerge.model.replay import Replay

# How a file was put on the common clock. These texts are stored, and docs/reference/inputs.md defines them.
Method = Literal[
    "stated", "clock pairs", "timezone", "given", "zone by correlation", "zone by overlap", "correlation", "own clock",
    "untimed",
]  # fmt: skip


@dataclass(frozen=True)
class Input:
    """One file, and how it was put on the common clock."""

    source: str
    format: str
    host: str | None
    offset_ns: int = 0  # added to its times
    method: Method = "stated"
    uncertainty_ns: int = 0  # one standard deviation
    sha256: str | None = None

    @property
    def offset_is_fitted(self) -> bool:
        """Whether the offset was fitted to the power, and so rests on the sensor's assumed delay."""
        return self.method == "correlation"

    @property
    def has_warning(self) -> bool:
        """Whether the method always comes with a warning that says how the file was placed."""
        return self.method in ("correlation", "zone by overlap")


@dataclass(frozen=True)
class Timeline:
    """Times are Unix nanoseconds. Row numbers that point nowhere are NONE.

    Beyond the columns of model.columns.tables, less `correlation`:

    work     sorted by start. `short_name`; `launch`, its row in `calls`; `range`, the row of the innermost region
             that launched it, and that region's `path`; `label`, the innermost operator or library call, or null.
             `operator`, the row of the range that is that call; `module`, a row of `modules`, and `backward`.
    ranges   `folded`, the name without per-call text. For regions `parent` (a row) and `path`. For host-timed
             kernels `parent` and the parent's `path`.
    paths    `name`, `parent`, `depth`. A parent precedes its children.
    windows  `device`, `start_ns`, `end_ns`: when a trace watched that device.
    """

    host: str | None
    devices: tuple[Device, ...]
    sensors: tuple[Sensor, ...]
    processes: Mapping[int, Process]
    threads: Mapping[tuple[int, int], str]
    work: pd.DataFrame
    ranges: pd.DataFrame
    calls: pd.DataFrame
    readings: pd.DataFrame
    requests: pd.DataFrame
    paths: pd.DataFrame
    modules: pd.DataFrame
    windows: pd.DataFrame
    inputs: tuple[Input, ...]
    clock_uncertainty_ns: Mapping[str, int]  # by sensor id: of its readings against the traces
    about: Mapping[str, Any]
    warnings: tuple[Caveat, ...]
    launch_shapes: pd.DataFrame = field(default_factory=lambda: table(LAUNCH_SHAPES))
    gpu_metrics: pd.DataFrame = field(default_factory=lambda: table(GPU_METRICS))  # sorted by device, and then by time
    prior: PowerPrior | None = None  # on kernels' power, if the user gave one
    folds: tuple[Folds, ...] = ()  # those that `readings` may hold
    replays: tuple[Replay, ...] = ()  # their sites have a `short_name`
    delay_ns: Mapping[str, int] = field(default_factory=dict)  # by sensor id: found beyond its assumed response
    neighbours: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # untraced processes, by device's label
    lost_paths: Ints = field(default_factory=lambda: np.zeros(0, np.int32))  # of each launch whose kernel was lost

    @cached_property
    def span(self) -> tuple[int, int]:
        """The traced time, or else the recorded."""
        traced = [rows for rows in (self.windows, self.ranges, self.calls, self.requests) if len(rows)]
        if traced:
            return min(int(rows.start_ns.min()) for rows in traced), max(int(rows.end_ns.max()) for rows in traced)
        return (int(self.readings.time_ns.min()), int(self.readings.time_ns.max())) if len(self.readings) else (0, 0)

    @property
    def watched(self) -> tuple[Ints, Ints]:
        """When any device was traced, as disjoint intervals."""
        return union(self.windows.start_ns.to_numpy(), self.windows.end_ns.to_numpy())

    @property
    def is_summed(self) -> bool:
        """Whether the rows of work are sums over bins of time, and not single calls."""
        return any(device.summed_ns for device in self.devices)

    def traced_ns(self, times: Ints) -> Ints:
        """Convert to a clock that stands still between a profiler's cycles."""
        start, end = self.watched
        return times - covered_until(end[:-1], start[1:], times).astype(np.int64)

    def path_names(self) -> list[tuple[str, ...]]:
        return path_names(self.paths)


def path_names(tree: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return each row of a tree as its names from the root down."""
    names: list[tuple[str, ...]] = []
    for name, parent in zip(tree.name, tree.parent, strict=True):
        names.append((*(names[parent] if parent >= 0 else ()), name))
    return names
