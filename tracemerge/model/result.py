"""What attribution finds. docs/results.md defines every column. A missing figure is NaN here and null in files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Input


@dataclass(frozen=True)
class Detail:
    """Figures for each event of one timeline. They are large, and stay with that host's task.

    work     row for row: `energy_j`, `low_j`, `high_j`; `by_class`, too short for the sensor to see by itself;
             `sharing`, ran beside other work on its device.
    ranges   row for row, for regions and host-timed kernels: `energy_j`, `low_j`, `high_j`, `idle_j`, `time_s`;
             `first_ns` and `last_ns`, the extent of the work launched inside, or NONE.
    power    `sensor`, `time_ns`, `measured_w`, `reconstructed_w`; each value holds until that sensor's next row.
    """

    work: pd.DataFrame
    ranges: pd.DataFrame
    power: pd.DataFrame


@dataclass(frozen=True)
class Rows:
    """One host's totals. In place of bounds, rows carry errors that add up across hosts: `variance_j2`, which
    averages out; `shared_j`, a standard deviation that does not; and `unmeasured_s`, time with no readings.
    """

    sensors: pd.DataFrame
    regions: pd.DataFrame
    kernels: pd.DataFrame
    processes: pd.DataFrame
    basis: str  # "launches", "spans" or "none": what the regions' energy rests on
    start_ns: int
    end_ns: int
    inputs: tuple[Input, ...]
    about: Mapping[str, Any]
    warnings: tuple[Caveat, ...]


@dataclass(frozen=True)
class Result:
    """One run, summed over its processes and hosts."""

    sensors: pd.DataFrame
    regions: pd.DataFrame  # depth first, the costliest sibling first
    kernels: pd.DataFrame  # the costliest first
    processes: pd.DataFrame
    basis: str
    start_ns: int
    end_ns: int
    inputs: tuple[Input, ...]
    about: Mapping[str, Any]
    warnings: tuple[Caveat, ...]
