"""A sweep's plots: time, energy and their product against the setting, the Pareto front, and a map of two settings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracemerge.model.comparison import CROSS, Comparison, in_order, number
from tracemerge.report import compare
from tracemerge.report.names import labels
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
_MOST_NAMED = 20  # of the other points on the front
_LIMIT_STYLE: dict[str, Any] = {"color": "#555b66", "linestyle": ":", "linewidth": 1, "zorder": 1}


class _Mark(NamedTuple):
    settings: Sequence[str]
    shape: str
    meaning: str
    is_tie: bool = False


def draw(subject: tuple[Comparison, str], figure: Figure) -> pd.DataFrame:
    """Draw a comparison's plot of this name, and return what is plotted. Its column `marked` explains the marks."""
    found, name = subject
    each, (product, unit) = compare.units(found), compare.objective(list(found.objectives.values())[-1])
    titles = {
        "time": f"Time{compare.units(found, of_time=True)} (s)",
        "energy": f"Energy{each} (J)",
        "product": f"{product.capitalize()}{each} ({unit})",
    }
    rows = found.settings[["series", "scope", "by", "setting", *_COLUMNS[name]]].assign(marked="")
    with rc_context({"text.parse_math": False}):  # a name with dollar signs is no formula
        if name == "map":
            rows = _maps(found, rows[rows.by.str.contains(CROSS)].copy(), figure, titles["energy"])
        elif name == "pareto":
            figure.subplots().set(xlabel=titles["time"], ylabel=titles["energy"])
            rows = _front(found, rows, figure)
        else:  # each swept quantity has an axis of its own
            panels = rows.groupby(rows.by.map(lambda by: compare.headings(by)[0]), sort=False)
            every = figure.subplots(1, panels.ngroups, sharey=True, squeeze=False)[0]
            drawn = []
            for axes, (heading, own) in zip(every, panels, strict=True):
                axes.set_xlabel(str(heading))
                drawn.append(_against_setting(found, own.copy(), axes, name))
            every[0].set_ylabel(titles[name])
            rows = pd.concat(drawn)
            legend(figure)
    return rows.assign(per=each.removeprefix(" per ") if name != "time" else found.per or "")


def _error_bars(rows: pd.DataFrame, name: str) -> Any:
    return canvas.error_bars(*(rows[column] for column in _FIGURES[name]))


def _style(line: int, scope: object) -> dict[str, Any]:
    marker, dashes = (_MARKERS[line % len(_MARKERS)], "-") if scope == "gpu" else ("s", "--")
    return {"color": f"C{line % 10}", "marker": marker, "markersize": 3.5, "linewidth": 1, "linestyle": dashes}


def _choose_marks(found: Comparison, rows: pd.DataFrame, own: pd.DataFrame, objective: str | None) -> list[_Mark]:
    """List the settings to mark in `own`, which is one series and scope, and note them in `rows`.

    They are the least of the objective and the least energy within the slowdown, each with those tied with it.
    """
    optima = {row.objective: row for row in compare.optima(found, own.series.iloc[0], own.scope.iloc[0])}
    marks = []
    if objective in optima:
        row, least = optima[objective], compare.objective(found.objectives[objective])[0]
        marks += [_Mark([row.best], "o", f"Least {least}"), _Mark(row.tied, "o", f"Tied for least {least}", True)]
    if optima and found.max_slowdown is not None:
        row, within = optima["energy"], f"within {found.max_slowdown:g}% slowdown"
        marks.append(_Mark([row.best_within_slowdown], "D", f"Best {within}"))
        marks.append(_Mark(row.tied_within_slowdown, "D", f"Tied {within}", is_tie=True))
    for mark in marks:
        at = own.index[own.setting.isin(mark.settings)]
        rows.loc[at, "marked"] = (rows.marked[at] + f"; {mark.meaning}").str.removeprefix("; ")
    return [mark for mark in marks if len(mark.settings)]


def _draw_marks(axes: Axes, marks: list[_Mark], settings: pd.Series, x: pd.Series, y: pd.Series) -> None:
    for mark in marks:
        at, size = settings.isin(mark.settings), 80 if mark.shape == "o" else 28
        style: dict[str, Any] = {"edgecolors": "black", "linewidths": 1.1}
        if mark.is_tie:
            style = {"edgecolors": "#555b66", "linewidths": 0.6, "linestyles": (0, (2.5, 1.5))}
        axes.scatter(x[at], y[at], size, marker=mark.shape, label=mark.meaning, facecolors="none", zorder=3, **style)


def _limit_s(found: Comparison, own: pd.DataFrame) -> float:
    """Give the longest time that the limit on slowdown allows in one series and scope. NaN with no limit."""
    settings = found.settings.loc[own.index]
    slowdown = np.nan if found.max_slowdown is None else found.max_slowdown
    return float(settings.time_s[settings.baseline].iloc[0] * (1 + slowdown / 100))


def _draw_limit(found: Comparison, axes: Axes, own: pd.DataFrame, name: str) -> None:
    """Draw the limit on slowdown: as a line where time is an axis, and else by hollow markers on slower settings."""
    if math.isnan(limit_s := _limit_s(found, own)):
        return
    slowdown = f"{found.max_slowdown:g}% slowdown"
    if name in ("time", "pareto"):
        (axes.axhline if name == "time" else axes.axvline)(limit_s, label=f"Limit of {slowdown}", **_LIMIT_STYLE)
    elif len(slow := own[found.settings.time_s[own.index] > limit_s * (1 + 1e-12)]):
        style: dict[str, Any] = {"facecolors": "white", "edgecolors": _LIMIT_STYLE["color"], "zorder": 2.5}
        axes.scatter(slow.x, slow[_FIGURES[name][0]], 20, label=f"Over {slowdown}", **style)


def _ticks(axis: Any, values: list[str]) -> None:
    """Label the positions 0, 1 and so on: only as many as have room, and slanted if they are long."""
    figure = axis.get_figure()
    most, letters = (10, 30) if is_column(figure) else (16, 50)
    at = range(len(values) - 1, -1, -math.ceil(len(values) / most))
    shown = labels([values[place] for place in at], 14 if is_column(figure) else 24)
    slanted = axis.axis_name == "x" and len(shown) * (max(map(len, shown)) + 1) > letters
    axis.set_ticks(at, shown, **{"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {})


def _split_settings(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the values of `one` swept setting and of the `other`, which is empty if only one was swept."""
    parts = [
        name.partition(CROSS)[::2] if CROSS in by else (name, "")
        for by, name in zip(rows.by, rows.setting, strict=True)
    ]
    return rows.assign(one=[part[0] for part in parts], other=[part[1] for part in parts])


def _against_setting(found: Comparison, rows: pd.DataFrame, axes: Axes, name: str) -> pd.DataFrame:
    if name == "time":  # the same for every scope
        rows = rows[rows.scope == rows.groupby("series").scope.transform("first")].copy()
    placed, every = _split_settings(rows), _split_settings(found.settings)
    placed = placed.assign(x=placed.one.map(number))
    if not np.isfinite(placed.x).all():
        values = in_order(placed.one)
        placed = placed.assign(x=placed.one.map(values.index))
        _ticks(axes.xaxis, values)
    elif (placed.x % 1 == 0).all():
        axes.locator_params("x", integer=True, nbins=6)
    objective = {"energy": "energy", "product": list(found.objectives)[-1]}.get(name)
    lines: list[tuple[object, str]] = [
        (series, other) for series, own in every.groupby("series", sort=False) for other in in_order(own.other)
    ]
    is_one_of_several = len(groups := placed.groupby(["series", "scope"], sort=False)) > 1 or every.series.nunique() > 1
    column = _FIGURES[name][0]
    for (series, scope), own in groups:
        others, group = in_order(own.other), compare.group_name(found, series, scope)
        shown = labels([compare.setting_name(own.by.iloc[0].partition(CROSS)[2], other) for other in others], 30)
        for other, words in zip(others, shown, strict=True):
            line, style = own[own.other == other], _style(lines.index((series, other)), scope)
            if other:
                label = f"{group}, {words}" if is_one_of_several else words
            else:
                label = group if is_one_of_several or name != "time" else ""
            axes.errorbar(line.x, line[column], _error_bars(line, name), capsize=2, label=label, **style)
        _draw_marks(axes, _choose_marks(found, rows, own, objective), own.setting, own.x, own[column])
        _draw_limit(found, axes, own, name)
    axes.margins(0.07)
    return rows


def _front(found: Comparison, rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    axes, groups = figure.axes[0], rows.copy().groupby(["series", "scope"], sort=False)
    lines = []
    for (series, scope), own in groups:
        style, front = _style(list(rows.series.unique()).index(series), scope), own[own.pareto].sort_values("time_s")
        faint: dict[str, Any] = {"linestyle": "", "alpha": 0.4}
        axes.errorbar(own.time_s, own.energy_j, _error_bars(own, "energy"), _error_bars(own, "time"), **style | faint)
        group = f"{compare.group_name(found, series, scope)}: " if len(groups) > 1 else ""
        axes.plot(front.time_s, front.energy_j, label=f"{group}Pareto-optimal", **style)
        lines += [front[["time_s", "energy_j"]].to_numpy()] if len(front) > 1 else []
        _draw_marks(axes, _choose_marks(found, rows, own, "energy"), own.setting, own.time_s, own.energy_j)
        _draw_limit(found, axes, own, "pareto")
    axes.margins(0.15)
    legend(figure)
    limits_s = {_limit_s(found, own) for _, own in groups} if found.max_slowdown is not None else set()
    lines += [np.column_stack([[limit_s] * 2, axes.get_ylim()]) for limit_s in sorted(limits_s)]
    marked, others = rows[rows.marked != ""], rows[(rows.pareto | (len(rows) <= _MOST_NAMED)) & (rows.marked == "")]
    marked = marked.sort_values("marked", key=lambda words: ~words.str.contains("Least|Best"), kind="stable")
    named = pd.concat([marked, others.iloc[:: math.ceil(max(len(others), 1) / _MOST_NAMED)]])
    shown = labels(map(compare.setting_name, named.by, named.setting), 30)
    canvas.name_points(figure, shown, named[["time_s", "energy_j"]], rows[["time_s", "energy_j"]], lines)
    return rows


def _maps(found: Comparison, rows: pd.DataFrame, figure: Figure, title: str) -> pd.DataFrame:
    """Draw each series' energy over both settings. Cells that have room give the changes from the baseline."""
    every = list(_split_settings(rows).groupby(["series", "scope"], sort=False))
    groups, narrow = every[: compare.MOST_MAPS], is_column(figure)
    figure.set_figheight(min(figure.get_figheight() * len(groups), 7 if narrow else np.inf))
    changes = ["energy_ratio", "time_ratio", "baseline"]
    rows = rows.drop(columns=_FIGURES["energy"][1:]).astype({"baseline": "boolean"})
    for axes, ((series, scope), own) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        across, up, headings = in_order(own.one), in_order(own.other), compare.headings(own.by.iloc[0])
        x, y = own.one.map(across.index), own.other.map(up.index)
        joules = np.full((len(up), len(across)), np.nan)
        joules[y, x] = own.energy_j
        cells = axes.pcolormesh(range(len(across)), range(len(up)), joules, cmap="Blues", edgecolors="white", lw=0.5)
        figure.colorbar(cells, ax=axes, label=title)
        axes.set(xlabel=headings[0], ylabel=headings[1], facecolor="#bbbbbb")
        _ticks(axes.xaxis, across)
        _ticks(axes.yaxis, up)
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
        for mark in _choose_marks(found, rows, own, "energy"):
            reach, colour = (0.48, "black") if mark.shape == "o" else (0.42, "C1")
            outline = {"linestyle": ":" if mark.is_tie else "-", "color": colour, "lw": 1.2, "label": mark.meaning}
            corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) * reach
            for at in own.index[own.setting.isin(mark.settings)]:
                axes.plot(x[at] + corners[0], y[at] + corners[1], **outline)
        if len(slow := own.index[found.settings.time_s[own.index] > _limit_s(found, own) * (1 + 1e-12)]):
            label = f"Over {found.max_slowdown:g}% slowdown"
            axes.scatter(x[slow] + 0.33, y[slow] + 0.3, 14, marker="x", color="C3", linewidths=0.9, label=label)
    legend(figure)
    return rows.loc[[at for _, own in groups for at in own.index]]
