"""The tables from which `diff` and `compare` break a total down."""

from dataclasses import dataclass

from tracemerge.model.schema.energy import EnergyRow
from tracemerge.model.schema.table import RegionPath, Table, column


@dataclass(frozen=True)
class StepPartRow(EnergyRow):
    """One row for each part of the steps that count, summed over those. `calls` counts launches, or a region's own."""

    scope: str = column("`region`, `module` (its class), `operator`, `family` or `kernel`")
    path: RegionPath = column("A region's path, or else the name alone")
    self_j: float = column("As in `regions`")
    idle_j: float = column("As in `regions`")
    host_s: float = column("As in `regions`")
    node_j: float = column("As in `regions`")
    spread_sd_j: float = column("The standard error of `energy_j + idle_j`, from its spread among the steps")


@dataclass(frozen=True)
class GroupKernelRow:
    """One row for each kernel in each module class, operator and family."""

    by: str = column("As in `groups`")
    name: str = column("As in `groups`")
    kernel: str = column("The kernel", refers_to="kernels")
    time_s: float = column("The time for which it ran there")


STEP_PARTS = Table("step_parts", StepPartRow, ("scope", "path"), summary="none", added_with="advice", parquet_only=True)
GROUP_KERNELS = Table(
    "group_kernels", GroupKernelRow, ("by", "name", "kernel"), summary="none", added_with="advice", parquet_only=True
)
