"""The tables that only a result's folder has: its inputs, its warnings, its heading and every single call."""

from dataclasses import dataclass

from tracemerge.model.schema.table import Table, column


@dataclass(frozen=True)
class InputRow:
    """One row for each file that was read, on each host."""

    source: str = column("The file")
    format: str = column("Its format")
    host: str | None = column("The host's name")
    offset_ns: int = column("What was added to its times")
    method: str = column("How that offset was found")
    uncertainty_ns: int = column("Its standard deviation")
    sha256: str | None = column("The file's hash")


@dataclass(frozen=True)
class WarningRow:
    """One row for each warning and note."""

    code: str = column("A stable name, for scripts")
    message: str = column("What happened to which file or sensor, and the remedy")
    level: str = column("`warning` if you should act on it, and `note` if it tells you how to read the figures")


@dataclass(frozen=True)
class AboutRow:
    """The first keys of `summary.json`: the format, the version, the traced time and what is known of the run."""

    key: str = column("The key")
    value: str = column("Its value, as JSON")


@dataclass(frozen=True)
class CallRow:
    """One row for every single kernel, copy and range. Regions include their work, so filter by `kind` to sum."""

    host: str | None = column("The host's name")
    pid: int | None = column("The process")
    rank: int | None = column("Its rank")
    tid: int | None = column("The thread. For device work, the one that launched it")
    device: str | None = column("The GPU")
    stream: int | None = column("Its stream")
    kind: str = column("As in `kernels`; or `region`, `host_kernel` (timed between fences), `label` or `other`")
    name: str = column("As in the other tables")
    full_name: str = column("As in the trace")
    path: str | None = column("The region that launched it, as in `step > forward`. A region has its own path")
    operator: str | None = column("The operator or library call that launched it")
    start_ns: int = column("When it began, in Unix time")
    end_ns: int = column("When it ended")
    time_s: float = column("As in `regions`")
    energy_j: float = column("As in `regions`")
    low_j: float = column("As in `regions`")
    high_j: float = column("As in `regions`")
    idle_j: float = column("As in `regions`")
    by_class: bool | None = column(
        "It is too short for the sensor, and got the mean power of the calls that are like it"
    )
    sharing: bool | None = column("It ran beside other work on its GPU")


INPUTS = Table("inputs", InputRow)
WARNINGS = Table("warnings", WarningRow)
ABOUT = Table("about", AboutRow, ("key",))
CALLS = Table("calls", CallRow)
