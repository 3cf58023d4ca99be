"""What every reader returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from tracemerge.model.columns.tables import (
    CALLS,
    COUNTERS,
    GPU_METRICS,
    LAUNCH_SHAPES,
    RANGES,
    READINGS,
    REQUESTS,
    WORK,
    table,
)
from tracemerge.model.errors import Caveat
from tracemerge.model.folds import Folds
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.replay import Replay

EARLIEST_UNIX_NS = 946_684_800 * 10**9  # the year 2000. Earlier times count from a boot or a program's start

Span = tuple[int, int]


@dataclass(frozen=True)
class Clock:
    """What a capture's nanoseconds count."""

    # unix: since the epoch.  local: a zoneless time, read as if it were UTC.  zero: from an unknown moment.
    kind: Literal["unix", "boottime", "monotonic", "local", "zero"] = "unix"
    # Simultaneous readings of `realtime` and any of `monotonic`, `monotonic_raw`, `boottime`.
    pairs: tuple[Mapping[str, int], ...] = ()
    # Set where a profiler read the wall clock once, at this Unix time, and counted on with a steady clock.
    anchor_ns: int | None = None
    resolution_ns: int = 1  # times were cut down to a multiple of this
    maybe_converted: bool = False  # the pairs may be those of a machine that only converted the file
    remedy: str = ""  # a sentence on how to get a clock whose start is known


@dataclass(frozen=True)
class Process:
    name: str | None = None
    rank: int | None = None
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES or its like
    own: bool = False  # it is known to be part of the recorded program
    started: bool = False  # `record` started it, or ran in it


@dataclass(frozen=True)
class Capture:
    """What one file says about one host, on that file's own clock. model.columns.tables describes the tables."""

    source: str
    format: str
    host: str | None = None
    clock: Clock = Clock()
    window: Span | None = None  # when tracing was on, if the file says
    devices: tuple[Device, ...] = ()
    sensors: tuple[Sensor, ...] = ()
    processes: Mapping[int, Process] = field(default_factory=dict)
    threads: Mapping[tuple[int, int], str] = field(default_factory=dict)  # names by (pid, tid)
    work: pd.DataFrame = field(default_factory=lambda: table(WORK))
    launch_shapes: pd.DataFrame = field(default_factory=lambda: table(LAUNCH_SHAPES))
    gpu_metrics: pd.DataFrame = field(default_factory=lambda: table(GPU_METRICS))
    ranges: pd.DataFrame = field(default_factory=lambda: table(RANGES))
    calls: pd.DataFrame = field(default_factory=lambda: table(CALLS))
    readings: pd.DataFrame = field(default_factory=lambda: table(READINGS))
    folds: Folds | None = None  # of a recording that is too long to hold
    counters: pd.DataFrame = field(default_factory=lambda: table(COUNTERS))
    replay: Replay | None = None  # evidence on kernels' powers, which belongs to no host and no clock
    requests: pd.DataFrame = field(default_factory=lambda: table(REQUESTS))
    world_size: int = 0  # how many ranks the job had, if the file says
    # JSON values that are fit to publish, such as a recording's `command` and `tags`. Never the environment.
    about: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[Caveat, ...] = ()

    @cached_property
    def traced_span(self) -> Span | None:
        """The window, stretched to hold every event."""
        tables = self.work, self.ranges, self.calls, self.requests
        spans = [(int(rows.start_ns.min()), int(rows.end_ns.max())) for rows in tables if len(rows)]
        if not spans:
            return None
        starts, ends = zip(*spans, self.window or spans[0], strict=True)
        return min(starts), max(ends)

    @property
    def measured_span(self) -> Span | None:
        times = self.readings.time_ns
        return (int(times.min()), int(times.max())) if len(times) else None


def overlap_ns(one: Span | None, other: Span | None, shift_ns: int = 0) -> int:
    """Return how long two spans overlap, negative if they lie apart. `shift_ns` is added to the first."""
    return min(one[1] + shift_ns, other[1]) - max(one[0] + shift_ns, other[0]) if one and other else -(2**62)
