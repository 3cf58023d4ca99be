"""The choices that a merge takes, by the stage that reads them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeVar, cast

from tracemerge import text
from tracemerge.model.errors import TracemergeError
from tracemerge.model.schema.about import Factors

Value = TypeVar("Value")
GROUPINGS = ("kind", "family", "module", "operator", "full_name", "phase", "library")  # a trace's, in `groups.by`


@dataclass(frozen=True)
class ReadOptions:
    """What the files do not say themselves. Each reader lists those that it takes in its `OPTIONS`."""

    time_column: str | None = None
    time_unit: str | None = None
    power_column: str | None = None
    power_unit: str | None = None
    sensor: str | None = None  # KIND or KIND:ID
    omnistat: str | None = None  # the URL of a server to read
    job: str | None = None  # the Omnistat job to keep
    labels: tuple[str, ...] = ()  # the columns by which to group requests

    def __post_init__(self) -> None:
        if taken := [label for label in self.labels if label in GROUPINGS]:
            raise TracemergeError(
                f"--label {taken[0]} would mix with a trace's groups of that name. Rename the column."
            )


@dataclass(frozen=True)
class AlignOptions:
    """Mappings are by input file, and the key "" stands for every file that needs the value."""

    offsets: Mapping[str, float] = field(default_factory=dict)  # seconds to add to the file's times
    timezone: str | None = None
    hosts: Mapping[str, str] = field(default_factory=dict)
    device_map: Mapping[str, str] = field(default_factory=dict)  # a trace's device -> a sensor's
    gpus: Mapping[str, str] = field(default_factory=dict)  # that a log is bound to. Those of "" are the only ones used
    renames: tuple[tuple[str, str], ...] = ()  # (regular expression, replacement) for range names
    keep: tuple[str, ...] = ()  # regular expressions for the range names that are not folded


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


def factors(
    price: float | None, carbon: float | None, pue: float | None, total_steps: int | None, *, has_steps: bool
) -> Factors:
    """Check the user's own factors, and return those that are given, as `about` stores them."""
    wanted = {
        "price": (price, 0, "the price of a kWh, in any currency"),
        "carbon": (carbon, 0, "the grams of CO2e in a kWh"),
        "pue": (pue, 1, "the facility's energy over its computers', which is at least 1"),
        "total_steps": (total_steps, 1, "the number of steps in the whole job"),
    }
    if total_steps is not None and not has_steps:
        raise TracemergeError("--total-steps needs figures for one step. Merge with --step.")
    for name, (value, least, meaning) in wanted.items():
        if value is not None and not least <= value < math.inf:
            raise TracemergeError(f"--{name.replace('_', '-')} takes {meaning}, and not {value}.")
    return cast("Factors", {name: float(value) for name, (value, _, _) in wanted.items() if value is not None})


@dataclass(frozen=True)
class OutputOptions:
    window_s: tuple[float, float] | None = None  # the part to put in the trace, from the start of the traced time
    ranks: frozenset[int] | None = None  # the ranks to put in the trace
    calls: frozenset[str] = frozenset()  # forms of the table of calls beside Parquet: csv, sqlite

    def __post_init__(self) -> None:
        if self.window_s and self.window_s[0] >= self.window_s[1]:
            raise TracemergeError("--window ends before it starts. Write it as START:END, in seconds.")
        if unknown := self.calls - {"csv", "sqlite"}:
            raise TracemergeError(f"--calls-as takes csv or sqlite, not {min(unknown)}.")


def is_named(source: str, name: str) -> bool:
    """Say whether a name in an option is this file's path, or the end of it."""
    parts = PurePath(name).parts
    return name == source or (bool(parts) and PurePath(source).parts[-len(parts) :] == parts)


def given_for(source: str, given: Mapping[str, Value]) -> Value | None:
    """Look up the value that an option gives for this file by name. The longest name that fits wins."""
    names = [name for name in given if name and is_named(source, name)]
    return given[max(names, key=len)] if names else None


def require_known(option: str, names: Iterable[str], sources: Iterable[str]) -> None:
    """Refuse an option that names a file which is not among the inputs."""
    known = sorted(set(sources))
    for name in names:
        if name and not any(is_named(source, name) for source in known):
            raise TracemergeError(f"{option} names {name}, which is not an input. Name one of: {text.listed(known)}.")
