"""The tables that say who waited for whom. Time counts only while a GPU has no other work, since only that costs."""

from dataclasses import dataclass

from tracemerge.model.schema.table import BOUNDS, Table, column


@dataclass(frozen=True)
class WaitedRow:
    """The columns that both tables of communication have."""

    calls: int = column("Its collectives and messages. MPI's calls that return at once are not counted")
    waited_s: float = column("For how long they waited for another rank, with no other work on the GPU")
    waited_j: float = column("What was drawn meanwhile. Null if no call's partners were found")
    waited_low_j: float = column("The lower end of its 95% interval")
    waited_high_j: float = column("The upper end, which allows for partners that were not traced or not found")
    unmatched_j: float = column("What calls drew whose partners were not found, so that they cannot be split")


@dataclass(frozen=True)
class WaitingRow(WaitedRow):
    """One row for each rank that communicates. A process that does so from several GPUs has a row for each."""

    host: str | None = column("As in `processes`")
    pid: int = column("As in `processes`")
    gpu: str | None = column("Its GPU")
    rank: int | None = column("As in `processes`")
    came_last: int = column("In how many of its calls others waited for it")
    caused_s: float = column("For how long others waited for it, or for ranks that it had held up, summed over them")
    caused_j: float = column("What they drew meanwhile")
    caused_low_j: float = column(BOUNDS)
    caused_high_j: float = column(BOUNDS)
    slower_by: float = column("How much longer its own work takes than the median rank's, as a fraction")
    is_straggler: bool = column("Whether it is slower, and causes most of the waiting, too often for chance")
    cause: str | None = column(
        "Why, if the trace shows it: `slower_kernels`, `lower_clock`, `more_work` or `late_host`"
    )
    evidence: str | None = column("That in words")


@dataclass(frozen=True)
class CollectiveRow(WaitedRow):
    """One row for each kind and size of collective or message, over all ranks, the costliest first."""

    library: str = column("`NCCL`, which includes RCCL; `MPI`; or `other` kernels that communicate")
    kind: str = column("Such as `all_reduce`, `broadcast` or `send_recv`")
    up_to_bytes: int | None = column("Their size, rounded up to a power of two, if the trace has it")
    time_s: float = column("For how long they ran")
    overlapped_s: float = column("The part of that in which the GPU had other work, or waited in another call too")
    energy_j: float = column("What was drawn in the rest: `waited_j`, `transfer_j` and `unmatched_j` together")
    low_j: float = column(BOUNDS)
    high_j: float = column(BOUNDS)
    transfer_j: float = column("What was drawn once all ranks had arrived")


WAITING = Table("waiting", WaitingRow, ("host", "pid", "gpu"), added_with="waiting")
COLLECTIVES = Table("collectives", CollectiveRow, ("library", "kind", "up_to_bytes"), added_with="waiting")
