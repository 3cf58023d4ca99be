"""A result's totals, over the time that headlines are for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.result import Result, covered, repeats, runs_of


@dataclass(frozen=True)
class RunTotals:
    """The primary sensors' totals over the time that headlines are for. A figure that is not known is NaN."""

    window: str  # traced, program, recorded, or none if nothing measured power
    sensors: pd.DataFrame
    total_j: float
    seconds: float
    work_j: float = np.nan
    idle_j: float = np.nan
    untraced_j: float = np.nan

    @property
    def outside_j(self) -> float:
        return float(self.sensors.measured_j.sum()) - self.total_j

    @property
    def counted(self) -> pd.DataFrame:
        """The sensors that `total_j` sums."""
        return self.sensors[self.sensors.traced_s > 0] if self.window == "traced" else self.sensors

    @cached_property
    def watts(self) -> str:
        """The heading of a column of watts. It divides by time summed over GPUs or processes, so it is no sum."""
        if len(self.sensors.devices.explode()) < 2:
            return "W"
        return "W/process" if np.isnan(self.idle_j) else "W/GPU"

    @property
    def gain(self) -> float:
        return float(self.sensors.gain_uncertainty.astype(float).max())

    @property
    def gain_words(self) -> str:
        """Say what no figure or bound allows for."""
        by = f"by up to {self.gain:.0%}" if self.gain > 0 else "by an unknown amount"
        return f"The sensor itself may read high or low {by}, which the figures do not allow for."

    @property
    def attributed(self) -> bool:
        return self.window == "traced" and self.total_j > 0


def run_totals(result: Result) -> RunTotals:
    primary = result.sensors[result.sensors.primary]
    if not len(primary):
        return RunTotals("none", primary, np.nan, (result.end_ns - result.start_ns) / 1e9)
    traced = primary[primary.traced_s > 0]
    if len(traced):
        work, idle, untraced = (float(traced[part].sum()) for part in ("attributed_j", "idle_j", "foreign_j"))
        known_idle = idle if result.basis == "launches" else np.nan
        return RunTotals("traced", primary, work + idle + untraced, traced.traced_s.max(), work, known_idle, untraced)
    if (primary.program_s > 0).all():
        return RunTotals("program", primary, primary.program_j.sum(), primary.program_s.max())
    return RunTotals("recorded", primary, primary.measured_j.sum(), primary.recorded_s.max())


def hosts(result: Result) -> list[str]:
    return sorted({given.host for given in result.inputs if given.host})


def other_sensors(result: Result) -> pd.DataFrame:
    """Select sensors of other kinds than the headline's, except those inside another of their own kind."""
    sensors = result.sensors.assign(host=result.sensors.host.fillna(""))
    kinds = dict(zip(zip(sensors.host, sensors.id, strict=True), sensors.kind, strict=True))
    outer = [kinds.get(key) for key in zip(sensors.host, sensors.inside, strict=True)]
    return sensors[(sensors.kind != outer) & ~sensors.primary & (sensors.kind != "gpu")]


def runs(result: Result) -> pd.DataFrame:
    """Sum the primary sensors' `energy_j`, with `time_s`, for each `run` of the recorded program."""
    primary = runs_of(result, result.sensors[result.sensors.primary])
    return primary.groupby("run").agg(energy_j=("energy_j", "sum"), time_s=("time_s", "max")).reset_index()


def whole_program(result: Result) -> str:
    """Give the total that diff and compare use, where the headline covers only the time of the regions."""
    totals, what = run_totals(result), covered(result)
    if totals.window != "traced" or what == "traced":
        return ""
    joules, seconds = (f"{what}_j", f"{what}_s") if what == "program" else ("measured_j", "recorded_s")
    whole = "program, with its start-up," if what == "program" else "recording"
    each = f" ({text.rounded(totals.sensors[joules].sum() / repeats(result))} J a run)" * (repeats(result) > 1)
    return (
        f"The traced time runs from the first region to the last. The whole {whole} used "
        f"{text.rounded(totals.sensors[joules].sum())} J in {text.seconds(totals.sensors[seconds].max())}{each}, "
        "which is the total that diff and compare use."
    )
