"""A sweep's plots: time, energy and their product against the setting, the Pareto front, and a map of two settings."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracemerge.model.comparison import CROSS, Comparison, in_order, number
from tracemerge.report import compare
from tracemerge.report.names import labels, per
from tracemerge.report.render import canvas
from tracemerge.report.render.canvas import is_column, legend

_FIGURES = {
    "time": ["time_s", "time_low_s", "time_high_s"],
    "energy": ["energy_j", "energy_low_j", "energy_high_j"],
    "product": ["product", "product_low", "product_high"],
}
_COLUMNS = _FIGURES | {
    "pareto": [*_FIGURES["time"], *_FIGURES["energy"], "pareto"],
    "map": [*_FIGURES["energy"], "energy_ratio", "time_ratio", "baseline"],
}
_MARKERS = "o^vPX<>p"  # so that lines differ in grey too
_MOST_NAMED = 20


class _Mark(NamedTuple):
    setting: str
    shape: str
    meaning: str


def plotted_columns(found: Comparison, name: str) -> pd.DataFrame:
    return found.settings[["series", "scope", "setting", *_COLUMNS[name]]]


def draw(subject: tuple[Comparison, str], figure: Figure) -> pd.DataFrame:
    """Draw a comparison's plot of this name, and return what is plotted. Its column `marked` explains the marks."""
    found, name = subject
    each, (product, unit) = per(found.per), compare.objective(list(found.objectives.values())[-1])
    titles = {
        "time": f"Time{each} (s)",
        "energy": f"Energy{each} (J)",
        "product": f"{product.capitalize()}{each} ({unit})",
    }
    rows = plotted_columns(found, name).assign(marked="")
    with rc_context({"text.parse_math": False}):  # a name with dollar signs is no formula
        if name == "map":
            return _maps(found, rows, figure, titles["energy"])
        axes = figure.subplots()
        if name == "pareto":
            axes.set(xlabel=titles["time"], ylabel=titles["energy"])
            return _front(found, rows, figure)
        axes.set(xlabel=compare.headings(found.by)[0], ylabel=titles[name])
        return _against_setting(found, rows, figure, name)


def _error_bars(rows: pd.DataFrame, name: str) -> Any:
    return canvas.error_bars(*(rows[column] for column in _FIGURES[name]))


def _style(line: int, scope: object) -> dict[str, Any]:
    marker, dashes = (_MARKERS[line % len(_MARKERS)], "-") if scope == "gpu" else ("s", "--")
    return {"color": f"C{line % 10}", "marker": marker, "markersize": 3.5, "linewidth": 1, "linestyle": dashes}


def _choose_marks(found: Comparison, rows: pd.DataFrame, own: pd.DataFrame, objective: str | None) -> list[_Mark]:
    """List the settings to mark in `own`, which is one series and scope, and note them in `rows`.

    They are the least of the objective, and the least energy within the slowdown.
    """
    optima = {row.objective: row for row in compare.optima(found, own.series.iloc[0], own.scope.iloc[0])}
    marks = []
    if objective in optima:
        marks.append(_Mark(optima[objective].best, "o", f"Least {compare.objective(found.objectives[objective])[0]}"))
    if optima and found.max_slowdown is not None:
        marks.append(_Mark(optima["energy"].best_within_slowdown, "D", f"Best within {found.max_slowdown:g}% slowdown"))
    for mark in marks:
        at = own.index[own.setting == mark.setting]
        rows.loc[at, "marked"] = (rows.marked[at] + f"; {mark.meaning}").str.removeprefix("; ")
    return marks


def _draw_marks(axes: Axes, marks: list[_Mark], settings: pd.Series, x: pd.Series, y: pd.Series) -> None:
    style: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.8, "zorder": 3}
    for setting, shape, meaning in marks:
        at = settings == setting
        axes.scatter(x[at], y[at], 70 if shape == "o" else 42, marker=shape, label=meaning, **style)


def _ticks(figure: Figure, axis: Any, values: list[str]) -> None:
    """Label the positions 0, 1 and so on: only as many as have room, and slanted if they are long."""
    most, letters = (10, 30) if is_column(figure) else (16, 50)
    at = range(len(values) - 1, -1, -math.ceil(len(values) / most))
    shown = labels([values[place] for place in at], 14 if is_column(figure) else 24)
    slanted = axis.axis_name == "x" and len(shown) * (max(map(len, shown)) + 1) > letters
    axis.set_ticks(at, shown, **{"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {})


def _split_settings(found: Comparison, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the values of `one` swept setting and of the `other`, which is empty if only one was swept."""
    parts = [name.partition(CROSS)[::2] if CROSS in found.by else (name, "") for name in rows.setting]
    return rows.assign(one=[part[0] for part in parts], other=[part[1] for part in parts])


def _against_setting(found: Comparison, rows: pd.DataFrame, figure: Figure, name: str) -> pd.DataFrame:
    if name == "time":  # the same for every scope
        rows = rows[rows.scope == rows.groupby("series").scope.transform("first")].copy()
    axes, placed = figure.axes[0], _split_settings(found, rows)
    placed = placed.assign(x=placed.one.map(number))
    if not np.isfinite(placed.x).all():
        values = in_order(placed.one)
        placed = placed.assign(x=placed.one.map(values.index))
        _ticks(figure, axes.xaxis, values)
    elif (placed.x % 1 == 0).all():
        axes.locator_params("x", integer=True, nbins=6)
    objective = {"energy": "energy", "product": list(found.objectives)[-1]}.get(name)
    lines = [(series, other) for series in rows.series.unique() for other in in_order(placed.other)]
    groups, column = placed.groupby(["series", "scope"], sort=False), _FIGURES[name][0]
    for (series, scope), own in groups:
        others, group = in_order(own.other), compare.group_name(found, series, scope)
        shown = labels([compare.setting_name(found.by.partition(CROSS)[2], other) for other in others], 30)
        for other, words in zip(others, shown, strict=True):
            line, style = own[own.other == other], _style(lines.index((series, other)), scope)
            if other:
                label = f"{group}, {words}" if len(groups) > 1 else words
            else:
                label = group if len(groups) > 1 or name != "time" else ""
            axes.errorbar(line.x, line[column], _error_bars(line, name), capsize=2, label=label, **style)
        _draw_marks(axes, _choose_marks(found, rows, own, objective), own.setting, own.x, own[column])
    axes.margins(0.07)
    legend(figure)
    return rows


def _front(found: Comparison, rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    axes, groups = figure.axes[0], rows.copy().groupby(["series", "scope"], sort=False)
    for (series, scope), own in groups:
        style, front = _style(list(rows.series.unique()).index(series), scope), own[own.pareto].sort_values("time_s")
        faint: dict[str, Any] = {"linestyle": "", "alpha": 0.4}
        axes.errorbar(own.time_s, own.energy_j, _error_bars(own, "energy"), _error_bars(own, "time"), **style | faint)
        group = f"{compare.group_name(found, series, scope)}: " if len(groups) > 1 else ""
        axes.plot(front.time_s, front.energy_j, label=f"{group}Pareto-optimal", **style)
        _draw_marks(axes, _choose_marks(found, rows, own, "energy"), own.setting, own.time_s, own.energy_j)
    axes.margins(0.15)
    legend(figure)
    marked, others = rows[rows.marked != ""], rows[rows.pareto & (rows.marked == "")]
    named = pd.concat([marked, others.iloc[:: math.ceil(max(len(others), 1) / _MOST_NAMED)]])
    shown = labels([compare.setting_name(found.by, setting) for setting in named.setting], 30)
    points = zip(shown, named.time_s, named.energy_j, strict=True)
    canvas.name_points(figure, points, rows[["time_s", "energy_j"]], leaders=len(marked))
    return rows


def _maps(found: Comparison, rows: pd.DataFrame, figure: Figure, title: str) -> pd.DataFrame:
    """Draw each series' energy over both settings. Cells that have room give the changes from the baseline."""
    every = list(_split_settings(found, rows).groupby(["series", "scope"], sort=False))
    groups, narrow = every[: compare.MOST_MAPS], is_column(figure)
    figure.set_figheight(min(figure.get_figheight() * len(groups), 7 if narrow else np.inf))
    changes, headings = ["energy_ratio", "time_ratio", "baseline"], compare.headings(found.by)
    rows = rows.drop(columns=_FIGURES["energy"][1:]).astype({"baseline": "boolean"})
    for axes, ((series, scope), own) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        across, up = in_order(own.one), in_order(own.other)
        x, y = own.one.map(across.index), own.other.map(up.index)
        joules = np.full((len(up), len(across)), np.nan)
        joules[y, x] = own.energy_j
        cells = axes.pcolormesh(range(len(across)), range(len(up)), joules, cmap="Blues", edgecolors="white", lw=0.5)
        figure.colorbar(cells, ax=axes, label=title)
        axes.set(xlabel=headings[0], ylabel=headings[1], facecolor="#bbbbbb")
        _ticks(figure, axes.xaxis, across)
        _ticks(figure, axes.yaxis, up)
        heading = [compare.group_name(found, series, scope)] if len(every) > 1 or scope != "gpu" else []
        height_in = figure.get_figheight() / len(groups) - 0.9
        if len(across) <= (5 if narrow else 8) and len(up) <= height_in / 0.28:
            heading.append("Change in energy (above) and time (below)")
            baseline = "base‐\nline" if narrow and len(across) >= 5 else "baseline"
            for at in own.index:
                words = f"{own.energy_ratio[at] - 1:+.0%}\n{own.time_ratio[at] - 1:+.0%}".replace("-", "−")
                colour = "white" if cells.norm(own.energy_j[at]) > 0.6 else "black"
                words = baseline if own.baseline[at] else words
                axes.text(x[at], y[at], words, ha="center", va="center", size="small", color=colour)
        else:
            rows.loc[own.index, changes] = np.nan
        axes.set_title("\n".join(heading), size="small")
        for setting, shape, meaning in _choose_marks(found, rows, own, "energy"):
            cell, reach = own.setting == setting, 0.48 if shape == "o" else 0.44
            outline = {"linestyle": "-" if shape == "o" else "--", "color": "black" if shape == "o" else "C1"}
            corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) * reach
            axes.plot(x[cell].item() + corners[0], y[cell].item() + corners[1], label=meaning, lw=1.2, **outline)
    legend(figure)
    return rows.loc[[at for _, own in groups for at in own.index]]
