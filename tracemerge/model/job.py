"""What belongs to a whole job, and not to one of its hosts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JobSize:
    """How large the job is, as far as one host's task knows."""

    hosts: int
    ranks: int  # at least so many


ONE_HOST = JobSize(hosts=1, ranks=0)


@dataclass(frozen=True)
class Accounting:
    """The scheduler's own figures for a job. One that it does not give is None."""

    source: str
    job: str
    energy_j: float | None
    elapsed_s: float | None
    nodes: int | None


@dataclass(frozen=True)
class Interval:
    """A stretch of time whose energy is wanted. Each end is in Unix seconds, or in seconds from the run's start."""

    name: str
    start_s: float
    end_s: float
