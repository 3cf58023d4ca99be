"""What a merge finds. model/schema describes every table and column."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import pandas as pd

from tracemerge.model.errors import Caveat
from tracemerge.model.schema import TABLES
from tracemerge.model.schema.about import About
from tracemerge.model.schema.table import RegionPath as RegionPath
from tracemerge.model.timeline import Input

REPEATED = "run"  # the region that holds each run of `record --repeat`

_MOST_FOREIGN = 0.1  # of the energy in the traced time


@dataclass(frozen=True, eq=False)
class Detail:
    """Figures for each event of one timeline. They are large, and stay with that host's task.

    work     row for row: `energy_j`, `low_j`, `high_j`; `by_class`, too short for the sensor to see by itself;
             `sharing`, ran beside other work on its device.
    ranges   row for row, for regions and host-timed kernels: `energy_j`, `low_j`, `high_j`, `idle_j`, `time_s`;
             `first_ns` and `last_ns`, the extent of the work launched inside, or NONE.
    power    `sensor`, `time_ns`, `measured_w`, `reconstructed_w`; each value holds until that sensor's next row.
             `readings`: how many the row stands for, which is 1 unless it is folded.
    requests row for row, this host's part: `energy_j`, `low_j`, `high_j`, `prefill_j`, `decode_j`.
    """

    work: pd.DataFrame
    ranges: pd.DataFrame
    power: pd.DataFrame
    requests: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True, eq=False, kw_only=True)  # equal by identity, since DataFrames have no truth value
class Tables:
    """What one host's totals and a whole result have in common. A table that is not given is empty."""

    basis: str  # what the regions' energy rests on: launches, spans or none
    start_ns: int  # of the traced time, or else of the recorded
    end_ns: int
    inputs: tuple[Input, ...]
    about: About
    warnings: tuple[Caveat, ...]
    sensors: pd.DataFrame = field(default_factory=pd.DataFrame)
    regions: pd.DataFrame = field(default_factory=pd.DataFrame)
    kernels: pd.DataFrame = field(default_factory=pd.DataFrame)
    processes: pd.DataFrame = field(default_factory=pd.DataFrame)
    process_regions: pd.DataFrame = field(default_factory=pd.DataFrame)
    region_kernels: pd.DataFrame = field(default_factory=pd.DataFrame)
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    modules: pd.DataFrame = field(default_factory=pd.DataFrame)
    shapes: pd.DataFrame = field(default_factory=pd.DataFrame)
    steps: pd.DataFrame = field(default_factory=pd.DataFrame)
    step_parts: pd.DataFrame = field(default_factory=pd.DataFrame)
    group_kernels: pd.DataFrame = field(default_factory=pd.DataFrame)
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)
    power: pd.DataFrame = field(default_factory=pd.DataFrame)
    spans: pd.DataFrame = field(default_factory=pd.DataFrame)
    schedule: pd.DataFrame = field(default_factory=pd.DataFrame)
    origins: pd.DataFrame = field(default_factory=pd.DataFrame)
    sampled: pd.DataFrame = field(default_factory=pd.DataFrame)


class ServedPart(Protocol):
    """Some hosts' part of the energy of an inference server's requests. What it holds is the package `serving`'s."""

    def add(self, other: Self) -> Self:
        """Sum it with other hosts' part."""

    def complete(self, result: "Result") -> "Result":
        """Add the tables and the warnings of the requests, once it holds all hosts."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Communication:
    """One host's collectives and messages, in a size that is bounded. The package `waiting` explains the terms.

    members  who communicates, the shares of its time that `waiting.pace` describes, and its GPU's power and clock.
    kernels  each `member`'s longest other kernels: a hash as `kernel`, with `calls` and `time_s`.
    tallies  all calls, summed by `member`, library, kind and size, with relative errors as `sd` and `shared_sd`.
    lanes    a `member` and the fields of its channel; `is_numbered` if partners' `order` is equal; the share `kept`.
    calls    a sample, by `lane` and in `order`. An `event` on several channels has a row on each, and one that returns
             at once has no `tally`. `until_ns` is when the lane's next call began.
    """

    members: pd.DataFrame
    kernels: pd.DataFrame
    tallies: pd.DataFrame
    lanes: pd.DataFrame
    calls: pd.DataFrame


@dataclass(frozen=True, eq=False, kw_only=True)
class HostTotals(Tables):
    """One host's totals. In place of bounds, rows carry errors that add up across hosts: `variance_j2`, which
    averages out; `shared_j`, a standard deviation that does not; and `unmeasured_s`, time with no readings.
    """

    stepped: pd.DataFrame  # one row: all steps that were not skipped
    phase_steps: pd.DataFrame  # an inference server's steps, by `host`, `pid` and `name`
    served: ServedPart | None = None
    communication: tuple[Communication, ...] = ()  # of each host that has any


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(Tables):
    """One run, summed over its processes and hosts. Each table has exactly the columns and types of its schema."""

    per_unit: pd.DataFrame = field(default_factory=pd.DataFrame)
    advice: pd.DataFrame = field(default_factory=pd.DataFrame)
    halved: pd.DataFrame = field(default_factory=pd.DataFrame)
    waiting: pd.DataFrame = field(default_factory=pd.DataFrame)
    collectives: pd.DataFrame = field(default_factory=pd.DataFrame)
    counters: pd.DataFrame = field(default_factory=pd.DataFrame)
    requests: pd.DataFrame = field(default_factory=pd.DataFrame)
    batches: pd.DataFrame = field(default_factory=pd.DataFrame)
    id: str | None = None  # tells it from any other result that is merged into the same folder
    folder: Path | None = None  # where it is stored, if it is

    def __post_init__(self) -> None:
        for name, table in TABLES.items():
            object.__setattr__(self, name, table.conform(getattr(self, name)))


def work_plus_idle(rows: pd.DataFrame) -> "pd.Series[float]":
    """Add each row's idle energy, where that is known, to the energy of its work."""
    return rows.energy_j.astype(float) + rows.idle_j.astype(float).fillna(0)


def has_foreign_load(result: Result) -> bool:
    """Say whether so much of the traced time's energy is of nothing in the trace that no saving can be foreseen."""
    sums = result.sensors.loc[result.sensors.primary, ["attributed_j", "idle_j", "foreign_j"]].sum()
    return bool(sums.foreign_j > _MOST_FOREIGN * sums.sum())


def runs_of(result: Result, sensors: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `runs` that these sensors measured."""
    return result.runs.merge(sensors[["host", "id"]].rename(columns={"id": "sensor"}).astype(object))


def covered(result: Result) -> str:
    """Say which time a run's compared total is for: `traced` by a device trace, the `program`, or all `recorded`."""
    primary = result.sensors[result.sensors.primary]
    if result.basis == "launches" and (primary.traced_s > 0).any():
        return "traced"
    return "program" if len(runs_of(result, primary)) else "recorded"


def repeats(result: Tables) -> int:
    """Return how many runs of `record --repeat` the figures add up."""
    return max(int(result.runs.run.nunique()), 1) if result.about.get("repeat", 1) > 1 else 1
