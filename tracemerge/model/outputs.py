"""The choices that shape a merge's figures and files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracemerge.model.errors import TracemergeError


@dataclass(frozen=True)
class UnitOptions:
    step: str | None = None  # a glob for the names of the ranges that are steps
    skip: int = 0  # steps of warm-up
    work: Mapping[str, float] = field(default_factory=dict)  # units of work in one step, or else in the run

    def __post_init__(self) -> None:
        if self.skip < 0 or (self.skip and self.step is None):
            raise TracemergeError("--skip takes a number of steps, and needs --step to say which ranges are steps.")
        if not all(0 < amount < math.inf for amount in self.work.values()) or "step" in self.work:
            raise TracemergeError("--work takes a unit other than 'step' and a positive amount, as in tokens=4096.")


@dataclass(frozen=True)
class OutputOptions:
    window_s: tuple[float, float] | None = None  # the part to put in the trace, from the start of the traced time
    ranks: frozenset[int] | None = None  # the ranks to put in the trace
    calls: frozenset[str] = frozenset()  # forms of the table of calls beside Parquet: csv, sqlite

    def __post_init__(self) -> None:
        if self.window_s and not (isinstance(self.window_s, tuple | list) and len(self.window_s) == 2):
            raise TracemergeError("window= takes a start and an end, in seconds, such as (2, 4.5).")
        if self.window_s and self.window_s[0] >= self.window_s[1]:
            raise TracemergeError("--window ends before it starts. Write it as START:END, in seconds.")
        if unknown := self.calls - {"csv", "sqlite"}:
            raise TracemergeError(f"--calls-as takes csv or sqlite, not {min(unknown)}.")
