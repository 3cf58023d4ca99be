"""`Report`, the result as Python users get it, and `load`, which reopens one."""

import html
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tracemerge.api import arguments
from tracemerge.export.calls import SCHEMA
from tracemerge.export.folder import staging_folder
from tracemerge.formats import result as stored
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.report import result as report
from tracemerge.report.render import text
from tracemerge.report.sections import RowFilter

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Report(Result):
    """One run's result. It prints as the terminal's summary, and a notebook shows it as the whole report.

    It is equal only to itself. To compare two, use `diff` or their tables.

    Attributes:
        kernels: A DataFrame, as are `regions`, `sensors` and the other tables that the manual's page of columns
            describes. Paths are tuples of names, and a missing figure is NaN.
        warnings: What to know before using the figures, each as a `Caveat`.
        inputs: The input files, each with its `source`, `format`, `host` and `sha256`, and how its clock was placed.
        about: What else is known of the run, such as its `command` and its `tags`.
        basis: What the regions' energy rests on: "launches", "spans" or "none".
        start_ns: The start of the traced time, or else of the recorded, in Unix nanoseconds.
        end_ns: Its end.
        id: Tells it from other results. Merging the same files in the same way gives the same id.
        folder: Where it is stored, or None.
    """

    def calls(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read the table of single calls from the result's folder, as long as no other merge has replaced it there.

        Args:
            columns: The columns to read, since the table can be large. By default, all.

        Returns:
            A row for each kernel, copy and range. Its paths are text, such as "step > forward".
        """
        if self.folder is None:
            raise TracemergeError("Single calls are kept only on disk. Merge again with output= naming a folder.")
        wanted = None if columns is None else arguments.several("columns", columns, str, '["name", "energy_j"]')
        if unknown := [name for name in wanted or () if name not in SCHEMA.names]:
            raise TracemergeError(f"Calls have no column {unknown[0]!r}. Choose from: {', '.join(SCHEMA.names)}.")
        if not stored.is_in_its_folder(self):
            raise TracemergeError(
                f"{self.folder} no longer holds this result, and so not its calls: another merge has replaced it, or "
                "it was moved. Merge again, with a different output= for each run."
            )
        return stored.read_calls(self.folder, wanted)

    @property
    def plots(self) -> list[str]:
        """The names that `plot` takes for this result."""
        return list(report.plots(self))

    def plot(self, name: str = "timeline") -> "Figure":
        """Draw one plot.

        Args:
            name: One of the names in `plots`.

        Returns:
            A matplotlib figure, which a notebook shows and whose `savefig` writes a file.
        """
        arguments.check_types(Report.plot, locals())
        figure = report.plot(self, name)
        # A notebook knows how to show a figure only once pyplot has been used.
        figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
        return figure

    def save_plots(self, folder: str | PathLike[str], form: str = "svg") -> list[Path]:
        """Save every plot, with any warnings in a few words below it.

        Args:
            folder: Where to write them.
            form: "svg", "pdf" or "png". Only SVG shows scripts that matplotlib's font lacks.

        Returns:
            The files that were written.
        """
        arguments.check_types(Report.save_plots, locals())
        from tracemerge.report.render import canvas, plots

        if form not in canvas.FORMS:
            raise TracemergeError(f"Plots are saved as svg, pdf or png, not {form}.")
        if not (available := report.plots(self)):
            raise TracemergeError("This result has nothing to plot. Merge a recording together with a trace.")
        with staging_folder(Path(folder), f"{form} plots") as stage:
            for name, plot in available.items():
                canvas.save(plots.standalone(plot), stage / f"{name}.{form}", self.warnings)
        return [Path(folder, f"{name}.{form}") for name in available]

    def save_paper(self, folder: str | PathLike[str], top: int = RowFilter.top) -> None:
        """Write the plots, LaTeX tables, methods and hashes for a paper.

        Args:
            folder: Where to write them.
            top: The number of regions and of kernels to show, up to 24.
        """
        arguments.check_types(Report.save_paper, locals())
        from tracemerge.api import paper
        from tracemerge.report.paper import from_result

        source = os.path.relpath(self.folder) if self.folder and stored.is_in_its_folder(self) else None
        command = paper.as_command("report", [source], top=top, **self.about.get("factors", {}))
        paper.write(folder, from_result(self, top), {source or "result": self}, command)

    def markdown(self, top: int = RowFilter.top, depth: int = RowFilter.depth, match: str | None = None) -> str:
        """Write the summary as Markdown.

        Args:
            top: The number of regions and of kernels to show.
            depth: The levels of regions to show.
            match: Show only names that hold this text, in any case.

        Returns:
            The text, as for a pull request.
        """
        arguments.check_types(Report.markdown, locals())
        return text.markdown(report.describe(self, RowFilter(top, depth, match)))

    def metrics(self) -> dict[str, float]:
        """Give the main figures to an experiment tracker.

        Returns:
            A flat dictionary for `wandb.log` or `mlflow.log_metrics`, without the figures that are missing.
        """
        from tracemerge.export import metrics

        return metrics.for_result(self)

    def __repr__(self) -> str:
        return text.as_text(report.describe(self))

    def _repr_html_(self) -> str:
        """Show the whole report in a frame, which keeps its styles and scripts apart from the notebook's."""
        return (
            '<iframe sandbox="allow-scripts" title="Energy report" style="width:100%;height:640px;border:0" '
            f'srcdoc="{html.escape(report.page(self))}"></iframe>'
        )


def _png(figure: "Figure") -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def load(folder: str | PathLike[str]) -> Report:
    """Reopen a stored result, whichever release wrote it. It needs none of the inputs.

    Args:
        folder: A folder that `merge` wrote.

    Returns:
        The result, as `merge` returned it.
    """
    arguments.check_types(load, locals())
    return Report(**vars(stored.read(Path(folder))))
