"""The tables that say what a change would save, and the sample of the schedule from which that is predicted."""

from dataclasses import dataclass

from tracemerge.model.schema.table import BOUNDS, RegionPath, Table, column


@dataclass(frozen=True)
class SavingRow:
    """The columns that every predicted saving has."""

    saving_j: float = column("The energy that it would save: in one step if there are steps, and else in the run")
    low_j: float = column(BOUNDS)
    high_j: float = column(BOUNDS)
    saving_s: float = column("The time that it would save")


@dataclass(frozen=True)
class AdviceRow(SavingRow):
    """One row for each change worth trying, the largest saving first. Each is predicted alone, so do not add them."""

    code: str = column("A stable name, for scripts")
    cause: str | None = column(
        "For `gpu_waits`: `loader`, `host_code`, `synchronisation` or `launches`. For `straggler`, as in `waiting`"
    )
    seen: str = column("What the trace shows")
    remedy: str = column("What to try")
    check: str = column("What a trace of the changed program should show")


@dataclass(frozen=True)
class HalvedRow(SavingRow):
    """One row for each large family whose `energy_j` is no guide to what halving its kernels' time would save."""

    name: str = column("The family")
    drawn_j: float = column("Half of what it draws, which is what its `energy_j` would suggest")
    reason: str = column("The main reason why the two differ: `power_cap`, `host`, `overlap` or `ranks`")


@dataclass(frozen=True)
class SampledProcessRow:
    """One row for each process in `schedule`. Watts are for its GPUs together, less the part of other processes."""

    host: str | None = column("The host's name")
    pid: int = column("The process")
    start_ns: int = column("When its steps began, or else its events, in Unix time")
    end_ns: int = column("When they ended")
    idle_w: float = column("The power with nothing running")
    power_cap_w: float = column("The power cap")
    top_clock_hz: float = column("The highest core clock in the recording")
    shows_waits: bool = column("Whether its trace has any call that waits for the GPU")
    is_whole: bool = column("Whether `schedule` has all of its steps, or with no steps all of its work")


@dataclass(frozen=True)
class OriginRow:
    """One row for each sort of event in `schedule`: what it is, and where the program stood."""

    host: str | None = column("The host's name")
    origin: int = column("Its number on that host")
    kind: str = column(
        "As in `kernels`; or `wait`, a call that waits for the GPU; `call`, another slow call; or `mark`, the edge of "
        "a range within a long stretch of the host's own work"
    )
    name: str = column("The kernel or call. For a mark, the innermost operator or function that was open")
    full_name: str = column("As in the trace")
    family: str = column("As in `groups`, or empty")
    path: RegionPath = column("The regions that were open")
    operators: RegionPath = column("The operators and library calls that were open, the outermost first")
    modules: RegionPath = column("The path of its module, as in `modules`")
    backward: bool = column("Whether it is part of a backward pass")
    inputs: str = column("Its operator's, as in `shapes`, or empty")
    blocks: float = column("The blocks in a kernel's grid")
    threads: float = column("The threads in one block")


@dataclass(frozen=True)
class EventRow:
    """A sample of whole steps, with one row for each launch and wait in the host's order. `whatif` simulates it.

    Its times are in nanoseconds, on a clock that stands still between a profiler's cycles.
    """

    host: str | None = column("The host's name")
    pid: int = column("The process")
    origin: int = column("What the event is, as a row of `origins` on the same host")
    restarts: bool = column("Whether events were left out before it")
    stretch: int = column("The number of its stretch, which was sampled as a whole")
    weight: float = column("How many events it stands for. It is 0 for those that only fill the GPU's queue")
    cycle: int = column("Its step, or without several steps its twelfth of the process's launches")
    issued_ns: int = column("When the host's call began")
    returned_ns: int = column("When it returned")
    entered_ns: int = column("When the outermost operator around the call began, or else the call")
    left_ns: int = column("When that ended")
    overhead_ns: int = column("An estimate of the most that the profiler took since the event before")
    queue: int = column("The number of its work's stream among the process's, or −1 if it launched none")
    awaits: bool = column("Whether a stream was told to wait for an event since the launch before")
    start_ns: int = column("When its work began")
    end_ns: int = column("When its work ended")
    excess_j: float = column("Its work's energy above idle")
    clock_hz: float = column("The core clock meanwhile")


ADVICE = Table("advice", AdviceRow, ("code",), added_with="advice")
HALVED = Table("halved", HalvedRow, ("name",), added_with="advice")
SCHEDULE = Table("schedule", EventRow, summary="none", added_with="advice", parquet_only=True)
ORIGINS = Table("origins", OriginRow, ("host", "origin"), summary="none", added_with="advice", parquet_only=True)
SAMPLED = Table("sampled", SampledProcessRow, ("host", "pid"), summary="none", added_with="advice", parquet_only=True)
