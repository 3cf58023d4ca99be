"""What `tracemerge replay` measures. docs/method.md describes how."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from tracemerge.model.columns.tables import Schema, table
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device

_UNKNOWN = ("float64", float("nan"))

# A site is a kernel in one launch shape, after two given kernels: one place in the program's step, in every layer.
# Each `key` is a hash of a kernel's name and shape. Copies or memsets of one size are one site, whatever precedes them.
SITE = ["key", "previous_key", "second_previous_key"]
_SITE: Schema = dict.fromkeys(SITE, ("int64", 0))
EXTENTS = ["grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z"]
RESOURCES = ["registers", "static_shared_bytes", "dynamic_shared_bytes"]  # of a thread, and of a block

# What the program ran while it was left alone. The reader adds `shape`, as in a capture's work.
SITES: Schema = {
    **_SITE,
    "kind": ("category", "kernel"),  # kernel, copy or memset
    "name": ("category", None),  # a copy's has its direction: memcpy DtoD
    "symbol": ("category", ""),  # a kernel's mangled name
    **dict.fromkeys(EXTENTS, ("int32", 1)),
    **dict.fromkeys(RESOURCES, _UNKNOWN),
    "bytes": _UNKNOWN,  # of a copy or a memset
    "launches": ("int64", 0),
    "time_s": ("float64", 0),
    "shortest_s": ("float64", 0),  # the 5th and 95th percentiles of one launch's duration
    "longest_s": ("float64", 0),
    "refusal": ("category", ""),  # one of SKIPS, if the library would not repeat it
}
# When it was left alone. The sites' launches are those of these windows.
WINDOWS: Schema = {
    "start_ns": ("int64", None),
    "end_ns": ("int64", None),
    "busy_s": ("float64", 0),
    "transfer_s": ("float64", 0),  # of copies and memsets
    "energy_j": _UNKNOWN,
    "clock_hz": _UNKNOWN,
    "temperature_c": _UNKNOWN,
}
# A trial holds the program once, for one burst of repeats or for three.
BURSTS: Schema = {
    **_SITE,
    "trial": ("int64", None),
    # warm: the kernel again and again.  cold: the L2 cache is evicted before each repeat.  evictions: those alone.
    "variant": ("category", None),
    "with_previous": ("bool", False),  # the kernel before it was repeated too
    "reset": ("bool", False),  # its counters were put back before each repeat
    "quiet_start_ns": ("int64", None),  # from here to `quiet_end_ns` the GPU ran nothing but the burst
    "start_ns": ("int64", None),
    "end_ns": ("int64", None),
    "quiet_end_ns": ("int64", None),
    "repeats": ("int64", 0),
    "kernel_s": ("float64", 0),  # the time of the kernel's repeats, or of the evictions where they are alone
    "reset_s": ("float64", 0),  # of the tiny operations that cleared its counters
    "other_s": ("float64", 0),  # of all else in the burst
    "excess_j": _UNKNOWN,  # above idle
    "excess_sd_j": _UNKNOWN,
    "idle_w": _UNKNOWN,
    "clock_hz": _UNKNOWN,
    "temperature_c": _UNKNOWN,
}
# A long burst is a warm one that lasts until the kernel's after-effect has built up.
LONG_BURSTS: Schema = {
    **_SITE,
    **dict.fromkeys(("quiet_start_ns", "start_ns", "end_ns", "quiet_end_ns"), ("int64", None)),
    "slowing": ("float64", 0),  # how much further apart the last repeats began than the first, relatively
    "first_w": _UNKNOWN,  # the power at its start, and once it had settled
    "last_w": _UNKNOWN,
    "rise_sd_w": _UNKNOWN,  # of their difference
    "tail_w": _UNKNOWN,  # above idle, soon after its end
    "idle_w": _UNKNOWN,
    "throttled": _UNKNOWN,  # 1 if the GPU reported lowered or changing clocks, else 0
}
MOST_BURSTS = 6000  # estimating from them takes time with the cube of their number
MOST_LONG_BURSTS = 500

Skip = Literal["communication", "waits", "partitioned", "follows", "large", "unlaunchable", "hang", "fault", "overflow"]
SKIPS: Mapping[str, str] = {
    "communication": "it communicates, or waits for flags that other blocks set",
    "waits": "it uses the memory of the host, of another GPU or of malloc()",
    "partitioned": "it runs on a part of the GPU, in a green context",
    "follows": "its inputs may come from a graph's node that cannot be repeated, such as a conditional",
    "large": "it changes more memory than what is free on the GPU could put back",
    "unlaunchable": "the driver would not launch it from a graph",
    "hang": "it hung when repeated",
    "fault": "it faulted when repeated",
    "overflow": "its repeats changed more memory than could be put back",
}


@dataclass(frozen=True)
class Replay:
    """The measurements of one program on one model of GPU, from any number of runs."""

    command: tuple[str, ...]
    device: Device = field(default_factory=Device)
    power_limit_w: float | None = None
    sites: pd.DataFrame = field(default_factory=lambda: table(SITES))
    windows: pd.DataFrame = field(default_factory=lambda: table(WINDOWS))
    bursts: pd.DataFrame = field(default_factory=lambda: table(BURSTS))
    skipped: Mapping[str, Skip] = field(default_factory=dict)  # kernels that are never repeated, by full name
    spent_s: float = 0
    complete: bool = False  # its time is used up, or more would hardly narrow its bounds
    long_bursts: pd.DataFrame = field(default_factory=lambda: table(LONG_BURSTS))
    long_bursts_asked: bool = False
    source: str = ""  # the file, if it was read from one

    @property
    def idle_w(self) -> float:
        """The idle power between bursts, or 0 until one is measured."""
        watts = self.bursts.idle_w.dropna()
        return float(watts.median()) if len(watts) else 0.0

    @property
    def clock_hz(self) -> float:
        """The mean core clock while the program ran alone, or NaN."""
        windows = self.windows.dropna(subset="clock_hz")
        return float(windows.clock_hz @ windows.busy_s / windows.busy_s.sum()) if len(windows) else float("nan")

    @property
    def burst_clock_hz(self) -> float:
        """The core clock during bursts, which are too short for the power cap to lower it, or NaN."""
        return float(self.bursts.clock_hz.quantile(0.75))


@dataclass(frozen=True)
class KernelPowers:
    """What a replay says by itself. docs/reference/outputs.md defines the columns of its tables."""

    gpu: str | None
    kernels: pd.DataFrame
    closure: float  # how far the kernels' sum lies from the measured energy, relatively
    spent_s: float
    complete: bool
    warnings: tuple[Caveat, ...]
    after_effects: pd.DataFrame | None  # None unless long bursts were asked for
    power_cap_w: float | None

    @property
    def resolved_share(self) -> float:
        return float(self.kernels.energy_j[self.kernels.resolved].sum() / self.kernels.energy_j.sum())

    def as_data(self) -> dict[str, Any]:
        """Convert to the JSON values that `inspect` gives and replay's table is printed from."""
        return {
            "gpu": self.gpu,
            "power_cap_w": self.power_cap_w,
            "spent_s": self.spent_s,
            "complete": self.complete,
            "resolved_share": self.resolved_share,
            "closure": None if pd.isna(self.closure) else self.closure,
            "kernels": _records(self.kernels),
            **({} if self.after_effects is None else {"after_effects": _records(self.after_effects)}),
            "warnings": [caveat.stored() for caveat in self.warnings],
        }


def _records(rows: pd.DataFrame) -> Any:
    return json.loads(rows.to_json(orient="records", double_precision=15))
