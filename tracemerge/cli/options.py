"""Options that several commands take, and their parsing."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tracemerge.model.errors import TracemergeError

if TYPE_CHECKING:
    from tracemerge.model.options import ReadOptions

TimeColumn = Annotated[str | None, Option(metavar="NAME", help="A meter CSV's time column.")]
TimeUnit = Annotated[
    str | None,
    Option(metavar="s|ms|us|ns", help="Its unit, if the header has none. For a log with no times, its interval: 1s."),
]
PowerColumn = Annotated[str | None, Option(metavar="NAME", help="A meter CSV's power column.")]
PowerUnit = Annotated[str | None, Option(metavar="W|mW|uW|kW", help="Its unit, if the header has none.")]
Sensor = Annotated[str | None, Option(metavar="KIND[:ID]", help="What a meter measures: gpu, nvml, cpu, memory, node.")]
Job = Annotated[str | None, Option(metavar="ID", help="The Omnistat job to keep.")]
Offset = Annotated[list[str] | None, Option(metavar="[FILE=]SECONDS", help="Add this to a file's times.")]
Price = Annotated[float | None, Option(metavar="PER_KWH", help="The price of a kWh, in any currency.")]
Carbon = Annotated[float | None, Option(metavar="G_PER_KWH", help="The grams of CO2e in a kWh.")]
Pue = Annotated[float | None, Option(metavar="RATIO", help="The facility's PUE, which multiplies cost and carbon.")]
TotalSteps = Annotated[int | None, Option(metavar="N", help="Steps in the whole job, to project savings to.")]
Timezone = Annotated[str | None, Option(metavar="ZONE", help="The zone of zoneless times: Europe/Paris, +05:30.")]
Host = Annotated[list[str] | None, Option(metavar="[FILE=]HOST", help="The host that a file comes from.")]
DeviceMap = Annotated[
    list[str] | None, Option(metavar="TRACED=MEASURED", help="The measured GPU that a trace's device is.")
]
Work = Annotated[
    list[str] | None, Option(metavar="UNIT=N", help="Work in one step, or else in a run. N may be a {TAG}.")
]
Paper = Annotated[Path | None, Option(metavar="DIR", help="Write plots, LaTeX tables and methods for a paper here.")]


def without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """Select those of a command's arguments that go on to the library under the same names."""
    return {name: value for name, value in arguments.items() if name not in names}


def for_reading(arguments: dict[str, Any]) -> "ReadOptions":
    """Collect those of a command's arguments that say how to read its files."""
    from tracemerge.model.options import ReadOptions

    return ReadOptions(**{field.name: arguments.get(field.name, field.default) for field in fields(ReadOptions)})


def pairs(option: str, given: Sequence[str] | None, form: str) -> dict[str, str]:
    """Parse KEY=VALUE options into a mapping. `form` is how a message writes that."""
    for item in given or ():
        if "=" not in item:
            raise TracemergeError(f"{option} {item} has no '='. Write it as {form}.")
    return dict(item.rsplit("=", 1) for item in given or ())


def by_file(given: Sequence[str] | None) -> dict[str, str]:
    """Parse [FILE=]VALUE options into a mapping, in which no file is the key ""."""
    return {file: value for file, _, value in (item.rpartition("=") for item in given or ())}


def gpus(given: Sequence[str] | None) -> dict[str, str]:
    """Parse [FILE=]GPUS options, joining the lists that are given for one file."""
    found: dict[str, list[str]] = {}
    for file, _, words in (item.rpartition("=") for item in given or ()):
        found.setdefault(file, []).append(words)
    return {file: ",".join(lists) for file, lists in found.items()}


def numbers(option: str, given: dict[str, str]) -> dict[str, float]:
    found = {}
    for key, value in given.items():
        try:
            found[key] = float(value)
        except ValueError:
            found[key] = math.nan
        if not math.isfinite(found[key]):
            raise TracemergeError(f"{option} takes a number, such as 2.5, not '{value}'.")
    return found


def offsets(given: Sequence[str] | None) -> dict[str, float]:
    return numbers("--offset", by_file(given))


def window(given: str | None) -> tuple[float, float] | None:
    if given is None:
        return None
    start, _, end = given.partition(":")
    edges = numbers("--window START:END", {"start": start, "end": end})
    return edges["start"], edges["end"]


def intervals(given: Sequence[str] | None) -> dict[str, tuple[str, ...]]:
    """Parse [NAME=]START,END options. One with no name is named by its ends."""
    parts = (item.rpartition("=") for item in given or ())
    return {name or ends.replace(",", " to "): tuple(ends.split(",")) for name, _, ends in parts}


def ranks(given: str | None) -> set[int] | None:
    if given is None:
        return None
    if not re.fullmatch(r"\d{1,7}(-\d{1,7})?(,\d{1,7}(-\d{1,7})?)*", given):
        raise TracemergeError(f"--ranks takes numbers and spans, such as 0,4-7, not '{given}'.")
    spans = (item.split("-") for item in given.split(","))
    return {rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)}
