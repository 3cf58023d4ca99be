"""A run's total energy, over the time that headlines are for, and that total as money and carbon."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.result import Result

# The time that a total covers: what was traced, else while the recorded program ran, else all that was recorded.
Window = Literal["traced", "program", "recorded", "none"]
J_PER_KWH = 3.6e6


def with_window(sensors: pd.DataFrame) -> pd.DataFrame:
    """Add to each sensor the `window` that its total is for, and its `energy_j` and `time_s` in that window."""
    traced = sensors.traced_s.to_numpy() > 0
    traced_j = np.nansum([sensors.attributed_j, sensors.idle_j, sensors.foreign_j], axis=0)
    if (sensors.program_s.to_numpy() > 0).all():
        window, energy_j, time_s = "program", sensors.program_j, sensors.program_s
    else:
        window, energy_j, time_s = "recorded", sensors.measured_j, sensors.recorded_s
    return sensors.assign(
        window=np.where(traced, "traced", window),
        energy_j=np.where(traced, traced_j, energy_j),
        time_s=np.where(traced, sensors.traced_s, time_s),
    )


@dataclass(frozen=True)
class RunTotals:
    """The primary sensors' totals. A figure that is not known is NaN."""

    window: Window  # "none" if nothing measured power
    sensors: pd.DataFrame  # all primary ones, as `with_window` gives them
    counted: pd.DataFrame  # those that the figures sum. If any sensor was traced, the untraced ones are left out
    total_j: float
    time_s: float  # the longest of any sensor
    work_j: float = math.nan
    idle_j: float = math.nan
    foreign_j: float = math.nan

    @property
    def attributed(self) -> bool:
        """Whether the energy was divided among regions or kernels."""
        return self.window == "traced" and self.total_j > 0

    @cached_property
    def gain(self) -> float:
        """How far the worst sensor's scale may be off, as a fraction."""
        return float(self.sensors.gain_uncertainty.max())


def node_sensors(result: Result) -> pd.DataFrame:
    """Select the sensors of whole nodes, without those inside another. There are none unless every host has one."""
    sensors = result.sensors
    nodes = sensors[sensors.kind == "node"]
    nodes = nodes[~nodes.inside.isin(nodes.id)]
    return nodes if nodes.host.nunique(dropna=False) == sensors.host.nunique(dropna=False) else nodes.iloc[:0]


def run_totals(result: Result) -> RunTotals:
    sensors = with_window(result.sensors[result.sensors.primary])
    if not len(sensors):
        return RunTotals("none", sensors, sensors, math.nan, (result.end_ns - result.start_ns) / 1e9)
    traced = sensors[sensors.window == "traced"]
    if not len(traced):
        return RunTotals(sensors.window.iloc[0], sensors, sensors, sensors.energy_j.sum(), sensors.time_s.max())
    return RunTotals(
        "traced",
        sensors,
        counted=traced,
        total_j=traced.energy_j.sum(),
        time_s=traced.time_s.max(),
        work_j=traced.attributed_j.sum(),
        idle_j=traced.idle_j.sum() if result.basis == "launches" else math.nan,
        foreign_j=traced.foreign_j.sum(),
    )


class Footprint(NamedTuple):
    """A figure is None if the user did not give its factor, or if no power was read."""

    energy_kwh: float | None
    facility_kwh: float | None
    cost: float | None
    carbon_g: float | None


def footprint(result: Result, totals: RunTotals) -> Footprint:
    """Convert the total by the user's own price, carbon intensity and PUE."""
    factors, kwh = result.about.get("factors", {}), float(totals.total_j) / J_PER_KWH
    facility_kwh = kwh * factors.get("pue", 1)
    figures = (
        kwh,
        kwh * factors.get("pue", math.nan),
        facility_kwh * factors.get("price", math.nan),
        facility_kwh * factors.get("carbon", math.nan),
    )
    return Footprint(*(figure if math.isfinite(figure) else None for figure in figures))
