"""What a merge is asked to do, in the form in which every task gets it."""

from dataclasses import dataclass, field
from pathlib import Path

from tracemerge.model.capture import Capture
from tracemerge.model.job import Interval
from tracemerge.model.options import AlignOptions, OutputOptions, ReadOptions, UnitOptions
from tracemerge.model.schema.about import Factors


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    """The user's choices, as `tracemerge.merge` documents them."""

    read: ReadOptions = field(default_factory=ReadOptions)
    align: AlignOptions = field(default_factory=AlignOptions)
    units: UnitOptions = field(default_factory=UnitOptions)
    outputs: OutputOptions = field(default_factory=OutputOptions)
    intervals: tuple[Interval, ...] = ()  # --between
    job_regions: bool = False
    factors: Factors = field(default_factory=Factors)
    prior: Path | None = None  # on kernels' power
    jobs: int | None = None
    scheduler: str | None = None


@dataclass(frozen=True)
class MergePlan:
    """The options, with what tasks need to follow them in another process or on another machine."""

    options: MergeOptions
    base: Path = Path()  # where relative paths start
    scratch: Path = Path()  # a folder that this process and all workers see
    writes_output: bool = False  # whether each host is to write its part of the trace and of the table of calls
    shared_regions: tuple[Capture, ...] = ()  # regions that hold for every host
