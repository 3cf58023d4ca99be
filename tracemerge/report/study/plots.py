"""Plot time, energy and their product against the setting, the Pareto front, and a map of two settings."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.comparison import CROSS, Comparison, in_order, number
from tracemerge.report.plots import layout
from tracemerge.report.plots.layout import is_column, legend, save
from tracemerge.report.study import files, wording
from tracemerge.report.study.wording import label
from tracemerge.report.views import each_row, labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURES = {
    "time": ["time_s", "time_low_s", "time_high_s"],
    "energy": ["energy_j", "energy_low_j", "energy_high_j"],
    "product": ["product", "product_low", "product_high"],
}
_COLUMNS = _FIGURES | {
    "pareto": [*_FIGURES["time"], *_FIGURES["energy"], "pareto"],
    "map": [*_FIGURES["energy"], "energy_ratio", "time_ratio", "baseline"],
}
_KEYS = ["series", "scope", "setting"]
_MARKERS = "o^vPX<>p"  # so that lines differ in grey too
MOST_MAPS, _MOST_NAMED = 4, 20


class _Mark(NamedTuple):
    setting: str
    shape: str
    meaning: str


def optima(found: Comparison, series: object, scope: object) -> pd.DataFrame:
    return found.optima[(found.optima.series == series) & (found.optima.scope == scope)]


def names(found: Comparison) -> list[str]:
    return [*["map"] * (CROSS in found.by), *_FIGURES, "pareto"]


def write(found: Comparison, folder: Path) -> dict[str, Path]:
    """Return the SVG files by what they show."""
    drawn = {}
    for name in names(found):
        files.write_csv(found.settings[[*_KEYS, *_COLUMNS[name]]], folder / f"{name}.csv")
        layout.note(figure := layout.new_figure(5.5, 3.7), found.warnings)  # first, as labels avoid one another
        draw(found, name, figure)
        for form in ("svg", "pdf"):
            save(figure, folder / f"{name}.{form}", found.warnings)
        against = "time" if name == "pareto" else wording.subject(found.by)
        about = f"Map of energy over {against}" if name == "map" else f"{figure.axes[0].get_ylabel()} against {against}"
        drawn[about] = folder / f"{name}.svg"
    return drawn


def draw(found: Comparison, name: str, figure: "Figure") -> pd.DataFrame:
    """Draw one of `names` in an empty figure, and return what is plotted. `marked` says what a mark means."""
    from matplotlib import rc_context

    each, (product, unit) = wording.per(found.per), wording.objective(list(found.objectives.values())[-1])
    titles = {
        "time": f"Time{each} (s)",
        "energy": f"Energy{each} (J)",
        "product": f"{product.capitalize()}{each} ({unit})",
    }
    rows = found.settings[[*_KEYS, *_COLUMNS[name]]].assign(marked="")
    with rc_context({"text.parse_math": False}):  # a name with dollar signs is no formula
        if name == "map":
            return _maps(found, rows, figure, titles["energy"])
        axes = figure.subplots()
        layout.without_frame(figure)
        if name == "pareto":
            axes.set(xlabel=titles["time"], ylabel=titles["energy"])
            return _front(found, rows, figure)
        axes.set(xlabel=wording.headings(found.by)[0], ylabel=titles[name])
        return _against_setting(found, rows, figure, name)


def _errors(rows: pd.DataFrame, name: str) -> Any:
    return layout.errors(*(rows[column] for column in _FIGURES[name]))


def _style(line: int, scope: object) -> dict[str, Any]:
    marker, dashes = (_MARKERS[line % len(_MARKERS)], "-") if scope == "gpu" else ("s", "--")
    return {"color": f"C{line % 10}", "marker": marker, "markersize": 3.5, "linewidth": 1, "linestyle": dashes}


def _marked(found: Comparison, rows: pd.DataFrame, own: pd.DataFrame, objective: str | None) -> list[_Mark]:
    """List the settings to mark in one series and scope, and note them in `rows`.

    They are the least of the objective, and the least energy within the slowdown.
    """
    best = optima(found, own.series.iloc[0], own.scope.iloc[0]).set_index("objective")
    marks = []
    if objective:
        marks.append(_Mark(best.best[objective], "o", f"Least {wording.objective(found.objectives[objective])[0]}"))
    if found.max_slowdown is not None:
        marks.append(_Mark(best.best_within_slowdown["energy"], "D", f"Best within {found.max_slowdown:g}% slowdown"))
    for mark in marks:
        at = own.index[own.setting == mark.setting]
        rows.loc[at, "marked"] = (rows.marked[at] + f"; {mark.meaning}").str.removeprefix("; ")
    return [mark for mark in marks if pd.notna(mark.setting)]


def _mark(axes: "Axes", marks: list[_Mark], settings: pd.Series, x: pd.Series, y: pd.Series) -> None:
    style: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.8, "zorder": 3}
    for setting, shape, meaning in marks:
        at = settings == setting
        axes.scatter(x[at], y[at], 70 if shape == "o" else 42, marker=shape, label=meaning, **style)


def _ticks(figure: "Figure", axis: Any, values: list[str]) -> None:
    """Label the positions 0, 1 and so on: only as many as have room, and slanted if they are long."""
    most, letters = (10, 30) if is_column(figure) else (16, 50)
    at = range(len(values) - 1, -1, -math.ceil(len(values) / most))
    shown = labels([values[place] for place in at], 14 if is_column(figure) else 24)
    slanted = axis.axis_name == "x" and len(shown) * (max(map(len, shown)) + 1) > letters
    axis.set_ticks(at, shown, **{"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {})


def _factors(found: Comparison, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the values of `one` setting and of the `other`, which is empty in a sweep of one."""
    parts = [name.partition(CROSS)[::2] if CROSS in found.by else (name, "") for name in rows.setting]
    return rows.assign(one=[part[0] for part in parts], other=[part[1] for part in parts])


def _against_setting(found: Comparison, rows: pd.DataFrame, figure: "Figure", name: str) -> pd.DataFrame:
    if name == "time":  # the same for every scope
        rows = rows[rows.scope == rows.groupby("series").scope.transform("first")].copy()
    axes, placed = figure.axes[0], _factors(found, rows)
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
        others = in_order(own.other)
        shown = labels([wording.value(found.by.partition(CROSS)[2], other) for other in others], 30)
        for other, words in zip(others, shown, strict=True):
            line, parts = (
                own[own.other == other],
                [label(found, series, scope)] * (len(groups) > 1) + [words] * bool(other),
            )
            style = _style(lines.index((series, other)), scope)
            named = ", ".join(parts) or (label(found, series, scope) if name != "time" else None)
            axes.errorbar(line.x, line[column], _errors(line, name), capsize=2, label=named, **style)
        _mark(axes, _marked(found, rows, own, objective), own.setting, own.x, own[column])
    axes.margins(0.07)
    legend(figure)
    return rows


def _front(found: Comparison, rows: pd.DataFrame, figure: "Figure") -> pd.DataFrame:
    axes, groups = figure.axes[0], rows.copy().groupby(["series", "scope"], sort=False)
    for (series, scope), own in groups:
        style, front = _style(list(rows.series.unique()).index(series), scope), own[own.pareto].sort_values("time_s")
        faint: dict[str, Any] = {"linestyle": "", "alpha": 0.4}
        bars = _errors(own, "energy"), _errors(own, "time")
        axes.errorbar(own.time_s, own.energy_j, *bars, **style | faint)
        named = f"{label(found, series, scope)}: " * (len(groups) > 1) + "Pareto-optimal"
        axes.plot(front.time_s, front.energy_j, label=named, **style)
        _mark(axes, _marked(found, rows, own, "energy"), own.setting, own.time_s, own.energy_j)
    axes.margins(0.15)
    legend(figure)
    named_rows = pd.concat([rows[rows.marked != ""], rows[rows.pareto & (rows.marked == "")]])
    named_rows = named_rows.iloc[_thinned(len(named_rows), int((rows.marked != "").sum()))]
    shown = labels([wording.value(found.by, setting) for setting in named_rows.setting], 30)
    points = zip(shown, named_rows.time_s, named_rows.energy_j, strict=True)
    layout.name_points(figure, points, rows[["time_s", "energy_j"]], leaders=int((rows.marked != "").sum()))
    return rows


def _thinned(count: int, kept: int) -> list[int]:
    """Keep the first positions, and spread a few over the rest."""
    return [*range(kept), *range(kept, count, math.ceil(max(count - kept, 1) / _MOST_NAMED))]


def _maps(found: Comparison, rows: pd.DataFrame, figure: "Figure", title: str) -> pd.DataFrame:
    """Draw each series' energy over both settings. Cells that have room give the changes from the baseline."""
    every = list(_factors(found, rows).groupby(["series", "scope"], sort=False))
    groups, narrow = every[:MOST_MAPS], is_column(figure)
    figure.set_figheight(min(figure.get_figheight() * len(groups), 7 if narrow else np.inf))
    changes, headings = ["energy_ratio", "time_ratio", "baseline"], wording.headings(found.by)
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
        height_in = figure.get_figheight() / len(groups) - 0.9
        has_room = bool(len(across) <= (5 if narrow else 8) and len(up) <= height_in / 0.28)
        heading = [label(found, series, scope)] * (len(every) > 1 or scope != "gpu")
        axes.set_title("\n".join(heading + ["Change in energy (above) and time (below)"] * has_room), size="small")
        if not has_room:
            rows.loc[own.index, changes] = np.nan
        for column, line, row in zip(x, y, each_row(own), strict=True) if has_room else ():
            words = "base-\nline" if row.baseline else f"{row.energy_ratio - 1:+.0%}\n{row.time_ratio - 1:+.0%}"
            colour = "white" if cells.norm(row.energy_j) > 0.6 else "black"
            words = words.replace("-\n", "" if len(across) < 5 or not narrow else "‐\n").replace("-", "−")
            axes.text(column, line, words, ha="center", va="center", size="small", color=colour)
        for setting, shape, meaning in _marked(found, rows, own, "energy"):
            at, reach = own.setting == setting, 0.48 if shape == "o" else 0.44
            outline = {"linestyle": "-" if shape == "o" else "--", "color": "black" if shape == "o" else "C1"}
            corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) * reach
            axes.plot(x[at].item() + corners[0], y[at].item() + corners[1], label=meaning, lw=1.2, **outline)
    legend(figure)
    return rows.loc[[at for _, own in groups for at in own.index]]
