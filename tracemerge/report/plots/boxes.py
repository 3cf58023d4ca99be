"""The plots of nested boxes: the timeline and the flame graph. Each returns what it has plotted."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.plots.layout import AS_TEXT, MEASURED, WORK, fitted, is_column, legend, set_height

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FLAME = {"all": "#d9dde3", "region": "#a9c4e4", "kernel": "#9fd3bf", "idle": "#f1d09a", "untraced": "#d9dde3"}
_REGIONS = ("#a9c4e4", "#f1c58a", "#9fd3bf", "#e8a9a9", "#c5b3dd", "#d8d88c")
_OTHER = "#d9dde3"
_DEPTHS, _LEAST_ROOM_IN = 8, 0.33


def _boxes(figure: "Figure", axes: "Axes", rows: pd.DataFrame, whole: float, width_in: float) -> None:
    """Draw boxes by their `depth`, `left`, `width`, `colour` and `pale`, and give those that have room their `name`."""
    for depth, level in rows.groupby("depth"):
        style: dict[str, Any] = {"edgecolor": "white", "linewidth": list(0.5 * (level.width > whole / 300))}
        style |= {"facecolors": list(zip(level.colour, np.where(level.pale, 0.4, 1), strict=True))}
        axes.broken_barh(list(zip(level.left, level.width, strict=True)), (int(str(depth)), 0.94), **style)
    named = rows.assign(room_in=rows.width / (whole or np.inf) * width_in - 0.04)
    named = named[named.room_in >= _LEAST_ROOM_IN]
    for number, row in enumerate(views.each_row(named)):
        label = fitted(figure, named.name, row.room_in)[number]
        axes.text(row.left + row.width / 2, row.depth + 0.5, label, ha="center", va="center", size="small", **AS_TEXT)


def _patches(colours: dict[str, str]) -> list[Any]:
    from matplotlib.patches import Patch

    return [Patch(facecolor=colour, label=label) for label, colour in colours.items()]


def _spans(result: Result, host: str) -> pd.DataFrame:
    """Place the first process's regions when their work ran."""
    spans = views.on_host(result.spans, host)
    spans = spans[spans.pid == spans.pid.min()]
    if (spans.first_ns != NONE).any():
        spans = spans[spans.first_ns != NONE].assign(start_ns=spans.first_ns, end_ns=spans.last_ns)
    times = {"time_s": (spans.start_ns - result.start_ns) / 1e9, "end_s": (spans.end_ns - result.start_ns) / 1e9}
    rows = pd.DataFrame({"name": [path[-1] for path in spans.path], "depth": [len(p) - 1 for p in spans.path], **times})
    return rows[rows.depth < _DEPTHS]


def timeline(result: Result, figure: "Figure") -> pd.DataFrame:
    """Draw the first host's power under its first process's regions."""
    host = views.plotted_hosts(result)[0]
    spans, lines = _spans(result, host), views.power_lines(result, host)
    depths = int(spans.depth.max()) + 1 if len(spans) else 0
    heights = [height for height in (depths, 10 * bool(lines)) if height] or [1]
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    if is_column(figure):
        set_height(figure, 0.65 + 0.135 * sum(heights))
    plotted, key = [spans.assign(series="region")], {}
    for label, line in list(lines.items())[:1]:
        for series, colour, width in (("reconstructed", WORK, 0.8), ("measured", MEASURED, 0.6)):
            if (watts := line[f"{series}_w"]).notna().any():
                panels[-1].step(line.time_s, watts, where="post", color=colour, lw=width, label=series.title())
                plotted.append(pd.DataFrame({"series": series, "name": label, "time_s": line.time_s, "power_w": watts}))
        panels[-1].set(ylabel="Power (W)", ylim=(0, None))
        if not is_column(figure):  # a caption says it
            panels[0].set_title(f"{label} on {views.clipped(host)}" if host else label, size=10, **AS_TEXT)
    rows = pd.concat([part for part in plotted if len(part)] or plotted, ignore_index=True)
    rows = rows.reindex(columns=["series", "name", "depth", "time_s", "end_s", "power_w"])
    since, until = rows.time_s.min(), np.fmax(rows.time_s.max(), rows.end_s.max())
    if depths:
        length = spans.end_s - spans.time_s
        longest = length.groupby(spans.name).sum().nlargest(len(_REGIONS)).index
        colours = dict(zip(longest, _REGIONS, strict=False))
        drawn = spans.assign(left=spans.time_s, width=length, colour=spans.name.map(colours).fillna(_OTHER), pale=False)
        _boxes(figure, panels[0], drawn, until - since, figure.get_figwidth() - 0.8)
        panels[0].set(ylim=(depths, 0), yticks=[])
        panels[0].spines["left"].set_visible(False)
        key = dict(zip(fitted(figure, longest, 1.2), colours.values(), strict=True))
        key |= {"Other regions": _OTHER} if spans.name.nunique() > len(key) else {}
    panels[-1].set(xlabel="Time (s)", xlim=(since, until) if until > since else None)
    legend(figure, _patches(key))
    return rows


def flame(result: Result, figure: "Figure") -> pd.DataFrame:
    frames, axes = [frame for frame in views.flame(result, 1000) if frame.depth < 3 * _DEPTHS], figure.subplots()
    whole, depths = frames[0].value, max(frame.depth for frame in frames) + 1
    set_height(figure, 0.45 + 0.2 * depths if is_column(figure) else 1 + 0.28 * depths)
    columns = ["name", "kind", "depth", "left", "width", "pale"]
    rows = pd.DataFrame(
        [(f.name, f.kind, f.depth, f.left * whole, f.width * whole, f.unresolved) for f in frames], columns=columns
    )
    _boxes(figure, axes, rows.assign(colour=rows.kind.map(_FLAME)), whole, figure.get_figwidth() - 0.3)
    label, unit = ("Energy, work plus idle (J)", "j") if views.run_totals(result).attributed else ("Time (s)", "s")
    axes.set(
        xlim=(0, whole), ylim=(depths, 0), yticks=[], xlabel=label + ". Pale: not resolved" * bool(rows.pale.any())
    )
    axes.spines["left"].set_visible(False)
    legend(figure, _patches({kind.title(): _FLAME[kind] for kind in list(_FLAME)[1:] if kind in set(rows.kind)}))
    return rows.rename(columns={"left": f"left_{unit}", "width": f"width_{unit}", "pale": "unresolved"})
