"""What a paper's folder holds, as plain text and figures. Nothing here is LaTeX yet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from tracemerge import text
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result
from tracemerge.report.text.blocks import Listing
from tracemerge.report.views import methods

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOUBT, REPLAYED = "†", "‡"  # marks after a figure
NAME_LETTERS = 64  # of a name in a table, where it wraps
MOST_ROWS = 24  # of a table or a plot, so that it fits a page


class Plot(NamedTuple):
    name: str
    caption: str
    draw: Callable[["Figure"], pd.DataFrame]  # in an empty figure; returns what is plotted


class Table(NamedTuple):
    name: str
    caption: str
    shown: Listing
    figures: pd.DataFrame  # unrounded, with whole names and the rows that are left out


@dataclass(frozen=True)
class Contents:
    plots: Sequence[Plot]
    tables: Sequence[Table]
    methods: Sequence[str]  # sentences
    warnings: Sequence[Caveat]
    lacks: Sequence[str]  # what the author has to add
    data: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # further CSV files


def left_out(shown: int, of: int) -> str:
    return f" {shown:,} of {of:,} are shown." * (shown < of)


def software(results: Sequence[Result]) -> Iterator[str]:
    found = {name: methods.versions(results, name) for name in ("Python", "NumPy", "SciPy", "pandas")}
    if named := [f"{name} {', '.join(versions)}" for name, versions in found.items() if versions]:
        yield f"The analysis ran on {methods.joined(named)}."


def lacking(results: Sequence[Result]) -> Iterator[str]:
    """Say what a reviewer may ask for and the results do not hold."""
    gpus = [result.sensors[result.sensors.primary & (result.sensors.kind == "gpu")] for result in results]
    for column, what in (
        ("driver", "driver's version"),
        ("power_cap_w", "power cap"),
        ("temperature_start_c", "starting temperature"),
    ):
        if number := sum(bool(own[column].isna().any()) for own in gpus):
            some = f" for {number:,} of {text.count(len(results), 'run')}" * (len(results) > 1)
            yield f"The {what} is not known{some}. Add it to the methods yourself."
