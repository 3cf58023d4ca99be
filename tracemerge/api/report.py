"""`Report`, the result as Python users get it, and `load`, which reopens one."""

import html
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tracemerge.api import arguments
from tracemerge.export import metrics
from tracemerge.export.calls import SCHEMA
from tracemerge.export.folder import staged
from tracemerge.formats import result as stored
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.report import plots
from tracemerge.report.text import markdown, terminal
from tracemerge.report.text.tables import RowFilter

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Report(Result):
    """One run's result. Its tables, such as `regions` and `kernels`, are DataFrames: see docs/python.md."""

    folder: Path | None = None  # where it is stored, if it is

    def calls(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read the table of every single kernel, copy and range from the result's folder.

        Args:
            columns: The columns to read, since the table can be large. By default, all.
        """
        if self.folder is None:
            raise TracemergeError("Single calls are kept only on disk. Merge again with output= naming a folder.")
        wanted = None if columns is None else arguments.several("columns", columns, '["name", "energy_j"]')
        if unknown := [name for name in wanted or () if name not in SCHEMA.names]:
            raise TracemergeError(f"Calls have no column {unknown[0]!r}. Choose from: {', '.join(SCHEMA.names)}.")
        return stored.read_calls(self.folder, wanted)

    @property
    def plots(self) -> list[str]:
        """The names that `plot` takes for this result."""
        return plots.available(self)

    def plot(self, name: str = "timeline") -> "Figure":
        """Draw one plot as a matplotlib figure, which a notebook shows and whose `savefig` writes a file.

        Args:
            name: One of the names in `plots`.
        """
        figure = plots.plot(self, name)
        # A notebook knows how to show a figure only once pyplot has been used.
        figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
        return figure

    def save_plots(self, folder: str | PathLike[str], form: str = "svg") -> list[Path]:
        """Save every plot, and return the files.

        Args:
            folder: Where to write them.
            form: "svg", "pdf" or "png".
        """
        if form not in plots.FORMS:
            raise TracemergeError(f"Plots are saved as svg, pdf or png, not {form}.")
        if not (names := [f"{name}.{form}" for name in self.plots]):
            raise TracemergeError("This result has nothing to plot. Merge a recording together with a trace.")
        with staged(Path(folder), f"{form} plots") as stage:
            for name in names:
                plots.save(plots.plot(self, Path(name).stem), stage / name, self.warnings)
        return [Path(folder, name) for name in names]

    def save_paper(self, folder: str | PathLike[str], top: int = RowFilter.top) -> None:
        """Write the plots, tables, methods and hashes for a paper: see docs/paper.md.

        Args:
            folder: Where to write them.
            top: The number of regions and of kernels to show, up to 24.
        """
        from tracemerge.api import paper
        from tracemerge.report.paper import report

        source = os.path.relpath(self.folder) if self.folder else None
        command = paper.command("report", [source], top=top, **self.about.get("factors", {}))
        paper.write(folder, report.of(self, RowFilter(top).top), {source or "result": self}, command)

    def markdown(self, top: int = RowFilter.top, depth: int = RowFilter.depth, match: str | None = None) -> str:
        """Return the summary as Markdown.

        Args:
            top: The number of regions and of kernels to show.
            depth: The levels of regions to show.
            match: Show only names that hold this text, in any case.
        """
        return markdown.render(self, top, depth, match)

    def metrics(self) -> dict[str, float]:
        """Return the main figures as a flat dictionary, for `wandb.log` or `mlflow.log_metrics`."""
        return metrics.flat(metrics.of_result(self))

    def __repr__(self) -> str:
        return terminal.as_text(terminal.render(self))

    def _repr_html_(self) -> str:
        """Show the whole report in a frame, which keeps its styles and scripts apart from the notebook's."""
        from tracemerge.report.html import page

        return (
            '<iframe sandbox="allow-scripts" title="Energy report" style="width:100%;height:640px;border:0" '
            f'srcdoc="{html.escape(page(self))}"></iframe>'
        )


def _png(figure: "Figure") -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def load(folder: str | PathLike[str]) -> Report:
    """Reopen a stored result. It needs none of the inputs.

    Args:
        folder: A folder that `merge` wrote.
    """
    return as_report(stored.read(Path(folder)), Path(folder))


def with_factors(result: Result, factors: Mapping[str, float]) -> Result:
    """Set the price, carbon intensity and PUE that reports convert energy by. Those not given stay as they are."""
    about = {**result.about, "factors": {**result.about.get("factors", {}), **factors}}
    return replace(result, about=about) if factors else result


def as_report(result: Result, folder: Path | None) -> Report:
    parts = {field.name: getattr(result, field.name) for field in fields(Result)}
    return Report(**parts, folder=folder and folder.absolute())
