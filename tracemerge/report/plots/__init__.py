"""A result's plots as matplotlib figures, which save as SVG, PDF and PNG. matplotlib loads only when one is drawn."""

from typing import TYPE_CHECKING

import pandas as pd

from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.plots import boxes, charts
from tracemerge.report.plots.layout import FORMS, new_figure, save, without_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["FORMS", "PLOTS", "available", "draw", "plot", "save"]

PLOTS = ("timeline", "regions", "kernels", "flame", "power", "ranks", "steps", "concurrency")
_BARS, _WIDTH_IN = 20, 8.0


def available(result: Result) -> list[str]:
    """List the names in PLOTS that this result has figures for."""
    has = {
        "timeline": len(result.power) > 1 or len(result.spans),
        "regions": result.regions.energy_j.notna().any(),
        "kernels": result.kernels.energy_j.notna().any(),
        "flame": views.flame(result, 2),
        "power": len(views.plottable_kernels(result)),
        "ranks": len(result.process_regions.drop_duplicates(["host", "pid"])) > 1,
        "steps": result.steps.energy_j.notna().any(),
        "concurrency": len(result.batches),
    }
    return [name for name in PLOTS if has[name]]


def plot(result: Result, name: str) -> "Figure":
    """Draw a plot as a new figure, unknown to pyplot. A name that is not `available` is refused."""
    if name not in (names := available(result)):
        why = f"This result has nothing to draw in the plot '{name}'" if name in PLOTS else f"There is no plot '{name}'"
        raise TracemergeError(f"{why}. Choose from: {', '.join(names) or 'none'}.")
    draw(result, name, figure := new_figure(_WIDTH_IN, 4), _BARS)
    without_frame(figure)
    return figure


def draw(result: Result, name: str, figure: "Figure", bars: int) -> pd.DataFrame:
    """Draw one of PLOTS in an empty figure, and return what is plotted."""
    if name == "regions":
        return charts.bars(views.ranked_regions(result, bars), "path", figure)
    if name == "kernels":
        return charts.bars(result.kernels.head(bars), "name", figure)
    others = {"timeline": boxes.timeline, "flame": boxes.flame, "power": charts.power, "ranks": charts.ranks}
    return (others | {"steps": charts.steps, "concurrency": charts.concurrency})[name](result, figure)
