"""The tables that say where a run's energy went: kernels, regions, processes, groups, modules and steps."""

import math
from dataclasses import dataclass

import pandas as pd

from tracemerge.model.schema.table import BOUNDS, RegionPath, Table, column


def _resolved_by_run(rows: pd.DataFrame) -> "pd.Series[str]":
    return pd.Series("run", rows.index).where(rows.resolved)


def _launches_from_calls(groups: pd.DataFrame) -> "pd.Series[int]":
    return groups.calls.where(groups.by != "library", 0)


class HasCost:
    """A row that has idle energy beside its work's."""

    energy_j: float
    idle_j: float

    @property
    def cost_j(self) -> float:
        """Work plus idle, where the idle energy is known."""
        return self.energy_j if math.isnan(self.idle_j) else self.energy_j + self.idle_j


@dataclass(frozen=True)
class EnergyRow:
    """The columns that every table of energy has. Do not add bounds up: a parent is often tighter than its parts."""

    calls: int = column("How often it ran")
    time_s: float = column("The time for which its work ran on the GPU, summed over processes and hosts")
    energy_j: float = column("What the GPU drew while that work ran, idle power included")
    low_j: float = column("The lower end of a 95% interval for `energy_j` in this run")
    high_j: float = column("Its upper end")
    resolved: bool = column("Whether the interval's half-width is at most 10% of `energy_j`")
    resolved_by: str | None = column(
        "`run` if the run's own readings resolve the row, `replay` if that takes a replay, `prior` if it rests on what "
        "is known of kernels of its kind, and null if it is unresolved",
        before=_resolved_by_run,
    )
    sd_j: float = column("The standard deviation behind the interval, before the interval's floor of 1%")
    shared_sd_j: float = column("The systematic part of `sd_j`, which a second run would repeat")
    unmeasured_s: float = column("The part of `time_s` with no readings. Only `high_j` allows for it")

    @property
    def half_width_j(self) -> float:
        return (self.high_j - self.low_j) / 2

    @property
    def power_w(self) -> float:
        """The mean power while its work ran."""
        return self.energy_j / self.time_s if self.time_s else math.nan


@dataclass(frozen=True)
class InducedRow(EnergyRow):
    """The columns that kernels and regions both have."""

    resolved_in: RegionPath | None = column(
        "For an unresolved row, the smallest resolved region that holds it", refers_to="regions"
    )
    induced_j: float = column(
        "What it makes the GPU draw at other times, less what others make it draw. May be negative"
    )
    induced_low_j: float = column("The lower end of its 95% interval. Add `low_j` to get that of the two together")
    induced_high_j: float = column("The upper end")
    induced_reason: str | None = column(
        "Why `induced_j` is null: the work is too brief or always runs in one order (`inseparable`), the readings are "
        "in doubt (`unexplained`) or over 0.25 s apart (`few_readings`), or clocks were lowered for over a tenth of "
        "the work (`throttled`); else `no_device_trace`, `unmeasured` or `earlier_release`",
        before="earlier_release",
    )


@dataclass(frozen=True)
class KernelRow(InducedRow):
    """One row for each kernel, and each sort of copy, the costliest first."""

    name: str = column("With no return type, namespaces or parameters. A template keeps its functor or Kokkos label")
    full_name: str = column("That of the variant that ran longest. `groups` has a row for every variant")
    kind: str = column("`kernel`, `copy`, `memset`, `graph`, `interval`; or `launch`, which was timed without a fence")
    region: RegionPath = column("The innermost region that holds every call", refers_to="regions")
    sharing_s: float = column("For how long it ran beside other work, with which it split the idle power equally")
    bound_by: str | None = column(
        "With GPU metrics: `compute` or `memory` if that unit was the busier and over half busy, and else `latency`",
        heading="Bound by",
    )
    core_clock_hz: float = column("With GPU metrics: the real core clock while it ran, which can be below NVML's")
    activity_sm: float = column("With GPU metrics: the mean share of multiprocessors that were busy")
    activity_issue: float = column("The same for the rate at which they issued instructions")
    activity_tensor: float = column("For the use of tensor cores")
    activity_memory_bandwidth: float = column("For the memory's bandwidth")


@dataclass(frozen=True)
class RegionRow(InducedRow, HasCost):
    """One row for each region, depth first. A region has the work that was launched in it or in its children."""

    path: RegionPath = column("The regions' names from the root down")
    name: str = column("The last of them")
    self_j: float = column("The part of `energy_j` that is in none of its children")
    idle_j: float = column("What its process's GPUs drew with nothing running while it was open. Needs a device trace")
    host_s: float = column("For how long it was open")
    cpu_j: float = column("What the CPU sensors measured while it was open")
    memory_j: float = column("The same for the memory sensors")
    node_j: float = column("The same for the node sensors")
    processes: int = column("The number of processes that have it")
    process_min_j: float = column("The least `energy_j + idle_j` in any of them")
    process_mean_j: float = column("The mean")
    process_max_j: float = column("The most")
    core_clock_hz: float = column("The mean core clock while its work ran")
    activity_sm: float = column("With `record --activity`: the mean share of multiprocessors that were busy meanwhile")
    activity_occupancy: float = column("The same for the share of their warps that were resident")
    activity_tensor: float = column("The same for the use of tensor cores")
    activity_fp64: float = column("Of double-precision units")
    activity_fp32: float = column("Of single-precision units")
    activity_fp16: float = column("Of half-precision units")
    activity_memory_bandwidth: float = column("Of the memory's bandwidth")


@dataclass(frozen=True)
class ProcessRow(EnergyRow, HasCost):
    """One row for each process. `calls` counts its kernels and copies."""

    host: str | None = column("The host's name")
    pid: int = column("The process's id, or −1 for regions of the whole host")
    rank: int | None = column("Its rank in the job")
    name: str | None = column("Its name")
    idle_j: float = column("What its GPUs drew with nothing running")


@dataclass(frozen=True)
class ProcessRegionRow(EnergyRow, HasCost):
    """One row for each region in each process."""

    host: str | None = column("As in `processes`")
    pid: int = column("As in `processes`")
    path: RegionPath = column("As in `regions`", refers_to="regions")
    rank: int | None = column("As in `processes`")
    host_s: float = column("As in `regions`")
    idle_j: float = column("As in `regions`")
    start_ns: int | None = column("When the process's first region opened, in Unix time")
    end_ns: int | None = column("When its last region closed")


@dataclass(frozen=True)
class RegionKernelRow(EnergyRow):
    """One row for each kernel in each innermost region that launched it."""

    path: RegionPath = column("The region", refers_to="regions")
    name: str = column("The kernel", refers_to="kernels")


@dataclass(frozen=True)
class GroupRow(EnergyRow):
    """The same work, grouped in several ways. `calls` counts a module's or operator's own calls, and else launches."""

    by: str = column(
        "`kind` (compute, communication or copy), `family`, `module` (its class), `operator`, `full_name`, a server's "
        "`phase`, or `library`, which has only the idle energy of waiting in MPI and its like. Requests are grouped by "
        "each `--label`, and by `gpu` if they are bound to several: there `calls` counts requests, and `time_s` their "
        "time in flight"
    )
    name: str = column("The group")
    launches: int = column("Its kernels and copies", before=_launches_from_calls)
    idle_j: float = column(
        "For a `library`, what the GPUs drew with nothing running while a process was inside it. For requests, "
        "their part of the idle energy between requests"
    )
    tokens: float = column("For a `phase`, the tokens that its steps state. For requests, their output tokens")
    per_token_j: float = column("`energy_j` over `tokens`")


@dataclass(frozen=True)
class ModuleRow(EnergyRow):
    """One row for each instance of a model's module, with its children, in the order of their first calls."""

    path: RegionPath = column("The instances' names from the root down")
    name: str = column("The last of them")
    module: str = column("Its class")
    launches: int = column("The kernels and copies of it and its children")
    self_j: float = column("The part of `energy_j` that is in none of its children")
    backward_j: float = column("The part in the backward pass")


@dataclass(frozen=True)
class ShapeRow(EnergyRow):
    """One row for each operator and shape of its inputs, where the trace has those."""

    name: str = column("The operator")
    inputs: str = column("Its tensors, as in `bfloat16[8192,4096], bfloat16[4096,1024]`")
    flop: float = column("The operations of all calls, at two for a multiply-add. For products and convolutions")
    flop_j: float = column("Joules per operation, idle power included")
    flop_low_j: float = column(BOUNDS)
    flop_high_j: float = column(BOUNDS)


@dataclass(frozen=True)
class StepRow(HasCost):
    """One row for each step that `--step` matches. Over ranks, energies add and the slowest gives the time."""

    step: int = column("Its number, from 0")
    time_s: float = column("From the end of the step before until both its range and its work have ended")
    energy_j: float = column("The energy of the work that was launched in it")
    idle_j: float = column("What the GPUs drew with nothing running meanwhile, as while they waited for its data")
    node_j: float = column("What the node sensors measured meanwhile")
    skipped: bool = column("Whether `--skip` leaves it out of `per_unit`")
    between_j: float = column("The energy of other work just before it, such as evaluation, which no step counts")
    start_ns: int | None = column("When the step before it ended, or else when it opened, in Unix time")
    end_ns: int | None = column("When both its range and its work had ended")


@dataclass(frozen=True)
class UnitRow:
    """One row for each unit of work. All figures but `count` are for one unit."""

    unit: str = column("`step`, a unit of `--work`, or a server's `request`, `input_token` or `output_token`")
    count: float = column("How many of them were counted")
    energy_j: float = column("All that the GPUs drew for one, so here with the time in which nothing ran")
    low_j: float = column(BOUNDS)
    high_j: float = column(BOUNDS)
    idle_j: float = column("The part that was drawn with nothing running")
    time_s: float = column("The time for one")
    spread_j: float = column("The standard deviation between steps")


@dataclass(frozen=True)
class CounterRow:
    """One row for each hardware counter of each kernel and region, from `tracemerge counters`."""

    by: str = column("`kernel`, or `region`, which includes its children")
    name: str = column("The kernel or region")
    path: RegionPath = column("A region's path", refers_to="regions")
    metric: str = column("Nsight Compute's metric, or `fp32_flop` or `fp64_flop`")
    unit: str = column("Its unit, with no prefix")
    value: float = column("A count's total over the energy run, or else the metric's mean")
    calls: int = column("Launches in the energy run")
    profiled: int = column("Launches whose counters were read")
    coverage: float = column("The share of the row's device time that `value` and `energy_j` stand for")
    time_ratio: float = column("How long a profiled launch took, over one of the energy run")
    energy_j: float = column("The energy of that share")
    per_unit_j: float = column(
        "`energy_j` over `value`, for instructions, bytes and operations done 10⁸ times a second"
    )
    per_unit_low_j: float = column(BOUNDS)
    per_unit_high_j: float = column(BOUNDS)


KERNELS = Table("kernels", KernelRow, ("name",), searched=("name", "full_name"))
REGIONS = Table("regions", RegionRow, ("path",), searched=("path",))
PROCESSES = Table("processes", ProcessRow, ("host", "pid"))
PROCESS_REGIONS = Table("process_regions", ProcessRegionRow, ("host", "pid", "path"), summary="none")
REGION_KERNELS = Table("region_kernels", RegionKernelRow, ("path", "name"), summary="none")
GROUPS = Table("groups", GroupRow, ("by", "name"), summary="some", searched=("name",))
MODULES = Table("modules", ModuleRow, ("path",), searched=("path", "module"), added_with="modules")
SHAPES = Table("shapes", ShapeRow, ("name", "inputs"), added_with="shapes")
STEPS = Table("steps", StepRow, ("step",))
PER_UNIT = Table("per_unit", UnitRow, ("unit",))
COUNTERS = Table("counters", CounterRow, summary="some")
