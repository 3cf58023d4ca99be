"""Each kind of plot in matplotlib. A function draws a Plot's data in an empty figure, and returns what it plotted."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tracemerge.model.columns.tables import NONE
from tracemerge.model.comparison import LESS, MORE, ONLY_A, ONLY_B, UNCLEAR, Difference
from tracemerge.model.result import Result, work_plus_idle
from tracemerge.report import pictures
from tracemerge.report.document import Plot
from tracemerge.report.names import labels, one_line, per
from tracemerge.report.render import canvas, sweep_plots
from tracemerge.report.render.canvas import AS_TEXT, BOUNDS_STYLE, error_bars, is_column, legend, set_height
from tracemerge.totals.headline import run_totals

WORK, IDLE, MEASURED, UNRESOLVED, _GREY = "#2f6fb7", "#e3a43b", "#555b66", "#a9c4e4", "#d9dde3"
_FLAME = {"all": _GREY, "region": "#a9c4e4", "kernel": "#9fd3bf", "idle": "#f1d09a", "unexplained": _GREY}
_REGIONS = ("#a9c4e4", "#f1c58a", "#9fd3bf", "#e8a9a9", "#c5b3dd", "#d8d88c")
_VERDICTS = {
    LESS: ("Less", WORK),
    MORE: ("More", "#c8553d"),
    UNCLEAR: ("Cannot tell", _GREY),
    ONLY_A: ("Only in A", UNRESOLVED),
    ONLY_B: ("Only in B", "#f1c58a"),
}
_JOINED = "Many calls"  # the name of a box that stands for them
_NUMBERED, _MOST_VECTOR_POINTS = 8, 5000
_MOST_BARS = 128
_DEPTHS, _LEAST_ROOM_IN = 8, 0.33


def draw(plot: Plot, figure: Figure) -> pd.DataFrame:
    plotted = _KINDS[plot.kind](plot.data, figure)
    canvas.remove_frame(figure)
    return plotted


def standalone(plot: Plot) -> Figure:
    """Draw a plot in a new figure, of a size for a screen."""
    draw(plot, figure := canvas.new_figure(8, 4))
    return figure


def bars(rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    """Draw the energy of some rows. Regions are named by their paths, and have their idle energy too."""
    key = "path" if "path" in rows else "name"
    idle = ["idle_j"] if key == "path" and rows.idle_j.notna().any() else []
    rows = rows.dropna(subset="energy_j")[[key, "energy_j", "low_j", "high_j", "resolved", *idle]]
    axes, at = figure.subplots(), np.arange(len(rows))
    height = canvas.named_rows(figure, axes, rows[key])
    for resolved, colour, label in ((True, WORK, "Work"), (False, UNRESOLVED, "Not resolved to 10%")):
        if (chosen := (rows.resolved == resolved).to_numpy()).any():
            axes.barh(at[chosen], rows.energy_j[chosen], height, color=colour, label=label)
    if idle:
        axes.barh(at, rows.idle_j, height, left=rows.energy_j, color=IDLE, label="Idle")
    bounds = error_bars(rows.energy_j, rows.low_j, rows.high_j)
    axes.errorbar(rows.energy_j, at, xerr=bounds, label="95% bounds", **BOUNDS_STYLE)
    axes.set(xlabel="Energy (J)", xlim=(0, 1.03 * np.fmax(work_plus_idle(rows) if idle else 0, rows.high_j).max() or 1))
    legend(figure)
    return rows


def power(kernels: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    axes = figure.subplots()
    watts = {"power_w": kernels.energy_j, "low_w": kernels.low_j, "high_w": kernels.high_j}
    rows = kernels[["name", "resolved", "time_s"]].assign(**{name: j / kernels.time_s for name, j in watts.items()})
    for resolved, colour, label in ((False, UNRESOLVED, "Not resolved to 10%"), (True, WORK, "Resolved")):
        if len(own := rows[rows.resolved == resolved]):
            bounds = error_bars(own.power_w, own.low_w, own.high_w)
            axes.errorbar(own.time_s, own.power_w, bounds, fmt="o", color=colour, lw=0.8, label=label)
    top = min(1.15 * rows.high_w.max(), 2 * rows.power_w.max())
    if rows.time_s.max() > 20 * rows.time_s.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.set(xlabel="Total time (s)", ylabel="Mean power (W)", ylim=(0, top))
    legend(figure)
    # Names would overprint, so the costliest get numbers and a key.
    first = rows.head(_NUMBERED)
    key = [f"{n}  {name}" for n, name in enumerate(canvas.fit_labels(figure, first.name, 2.9), 1)]
    where: Any = "outside lower left" if is_column(figure) else "outside right upper"
    style: dict[str, Any] = {"handlelength": 0, "handletextpad": 0, "labelspacing": 0.25, "borderpad": 0}
    blank = axes.plot([], [], " ") * len(key)
    for entry in figure.legend(blank, key, frameon=False, loc=where, fontsize="small", **style).get_texts():
        entry.set(**AS_TEXT)
    if is_column(figure):
        figure.set_figheight(figure.get_figheight() + 0.11 * len(key))
    numbers = [str(number) for number in range(1, len(key) + 1)]
    canvas.name_points(figure, numbers, first[["time_s", "power_w"]], rows[["time_s", "power_w"]])
    return rows


def heat_map(result: Result, figure: Figure) -> pd.DataFrame:
    heat, axes, narrow = pictures.heat_map(result), figure.subplots(), is_column(figure)
    limit, excess = 100 * heat.limit, 100 * heat.known_excess
    height, width = excess.shape
    set_height(figure, 1.5 + 0.16 * height if narrow else 2 + 0.26 * height)
    cells = axes.pcolormesh(range(width), range(height), excess, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(facecolor="#bbbbbb", ylim=(height - 0.5, -0.5))
    columns = range(0, width, math.ceil(width / (8 if narrow else 16)))
    names = canvas.fit_labels(
        figure, [heat.processes[column * heat.per_column] for column in columns], 1 if narrow else 2
    )
    axes.set_xticks(columns, names, rotation=45, ha="right", rotation_mode="anchor", size="small", **AS_TEXT)
    axes.set_yticks(range(height), labels(heat.paths, 20 if narrow else 48), size="small", **AS_TEXT)
    below, above = (excess < -limit).any(), (excess > limit).any()
    extend = ("both" if above else "min") if below else ("max" if above else "neither")
    label = f"{'Cost' if heat.in_joules else 'Time'} against the median (%)"
    figure.colorbar(cells, label=label, extend=extend, location="top" if narrow else "right")
    return pd.DataFrame(
        {
            "path": pd.Series([path for path in heat.paths for _ in range(width)], dtype=object),
            "process": np.take(heat.processes, heat.process.ravel(), mode="clip"),
            "excess_percent": excess.ravel(),
        }
    ).dropna()


def steps(rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    rows, axes = rows.assign(step=range(len(rows))), figure.subplots()
    edges, work = np.arange(len(rows) + 1) - 0.5, rows.energy_j.fillna(0)
    if rows.idle_j.notna().any():
        axes.stairs(work_plus_idle(rows.assign(energy_j=work)), edges, fill=True, color=IDLE, label="Idle")
    axes.stairs(work, edges, fill=True, color=WORK, label="Work")
    if skipped := int(rows.skipped.sum()):
        axes.axvspan(-0.5, skipped - 0.5, facecolor="white", edgecolor=MEASURED, alpha=0.6, hatch="//", label="Warm-up")
    axes.set(xlabel="Step", ylabel="Energy (J)", xlim=(edges[0], edges[-1]))
    axes.locator_params("x", integer=True)
    legend(figure)
    return rows[["step", "energy_j", "idle_j", "skipped"]]


def waiting(rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    bars, (above, below) = pictures.waiting_bars(rows, _MOST_BARS), figure.subplots(2, sharex=True)
    above.bar(bars.index, bars.waited_j, color=IDLE)
    below.bar(bars.index, bars.caused_j, color=np.where(bars.is_straggler, _VERDICTS[MORE][1], WORK))
    above.set_ylabel("Waited (J)")
    below.set_ylabel("Caused (J)")
    marked = bars.iloc[:: math.ceil(len(bars) / (8 if is_column(figure) else 16))]
    below.set_xticks(marked.index, marked.tick)
    below.set_xlabel("Rank" if rows["rank"].notna().all() else "Process")
    return bars[["label", "waited_j", "caused_j"]]


def concurrency(rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    axes = figure.subplots()
    bounds = error_bars(rows.per_token_j, rows.per_token_low_j, rows.per_token_high_j)
    axes.errorbar(rows.batch, rows.per_token_j, bounds, fmt="o-", color=WORK, lw=0.8, capsize=2, label="95% bounds")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := sorted({*rows.most, max(rows.most.min() // 2, 1)}), map(str, ticks))
    axes.set(xlabel="Requests decoding at once", ylabel="Decode energy per token (J)", ylim=(0, None))
    if not is_column(figure):
        legend(figure)
    return rows[["batch", "per_token_j", "per_token_low_j", "per_token_high_j"]]


def requests(rows: pd.DataFrame, figure: Figure) -> pd.DataFrame:
    """Draw each request's energy against its output, coloured by the number of requests in flight with it."""
    axes, scale = figure.subplots(), LogNorm(1, max(rows.concurrency.max(), 2), clip=True)
    style: dict[str, Any] = {"norm": scale, "linewidths": 0, "rasterized": len(rows) > _MOST_VECTOR_POINTS}
    points = axes.scatter(rows.output_tokens, rows.energy_j, 8, rows.concurrency, **style)
    ticks = 2 ** np.arange(int(np.log2(scale.vmax or 1)) + 1)
    figure.colorbar(points, label="Mean requests in flight", ticks=ticks, format="{x:g}").minorticks_off()
    axes.set(xlabel="Output tokens", ylabel="Energy of the request (J)", xlim=(0, None), ylim=(0, None))
    return rows


def _boxes(figure: Figure, axes: Axes, rows: pd.DataFrame, whole: float, width_in: float) -> None:
    """Draw boxes by their `depth`, `left`, `width`, `colour` and `pale`, and give those that have room their `name`."""
    for depth, level in rows.groupby("depth"):
        style: dict[str, Any] = {"edgecolor": "white", "linewidth": list(np.where(level.width > whole / 300, 0.5, 0))}
        style |= {"facecolors": list(zip(level.colour, np.where(level.pale, 0.4, 1), strict=True))}
        axes.broken_barh(list(zip(level.left, level.width, strict=True)), (int(str(depth)), 0.94), **style)
    named = rows.assign(room_in=rows.width / (whole or np.inf) * width_in - 0.04, middle=rows.left + rows.width / 2)
    named = named[named.room_in >= _LEAST_ROOM_IN]
    for number, (room_in, middle, level) in enumerate(named[["room_in", "middle", "depth"]].to_numpy()):
        label = canvas.fit_labels(figure, named.name, room_in)[number]
        axes.text(middle, level + 0.5, label, ha="center", va="center", size="small", **AS_TEXT)


def _patches(colours: dict[str, str]) -> list[Any]:
    return [Patch(facecolor=colour, label=label) for label, colour in colours.items()]


def _spans(result: Result, host: str) -> pd.DataFrame:
    """Place the first process's regions when their work ran."""
    spans = pictures.on_host(result.spans, host)
    spans = spans[spans.pid == spans.pid.min()]
    if (spans.first_ns != NONE).any():
        spans = spans[spans.first_ns != NONE].assign(start_ns=spans.first_ns, end_ns=spans.last_ns)
    times = {"time_s": (spans.start_ns - result.start_ns) / 1e9, "end_s": (spans.end_ns - result.start_ns) / 1e9}
    names = [path[-1] if calls == 1 else _JOINED for path, calls in zip(spans.path, spans.calls, strict=True)]
    rows = pd.DataFrame({"name": names, "depth": [len(p) - 1 for p in spans.path], **times})
    return rows[rows.depth < _DEPTHS]


def timeline(result: Result, figure: Figure) -> pd.DataFrame:
    """Draw the costliest host's power under its first process's regions."""
    host = next(iter(pictures.plotted_hosts(result)))
    spans, lines = _spans(result, host), pictures.power_lines(result, host)
    depths = int(spans.depth.max()) + 1 if len(spans) else 0
    heights = [height for height in (depths, 10 if lines else 0) if height] or [1]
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
            panels[0].set_title(f"{label} on {one_line(host)}" if host else label, size=10, **AS_TEXT)
    rows = pd.concat([part for part in plotted if len(part)] or plotted, ignore_index=True)
    rows = rows.reindex(columns=["series", "name", "depth", "time_s", "end_s", "power_w"])
    since, until = rows.time_s.min(), np.fmax(rows.time_s.max(), rows.end_s.max())
    if depths:
        length = spans.end_s - spans.time_s
        longest = length.groupby(spans.name).sum().nlargest(len(_REGIONS)).index
        colours = dict(zip(longest, _REGIONS, strict=False))
        drawn = spans.assign(left=spans.time_s, width=length, colour=spans.name.map(colours).fillna(_GREY), pale=False)
        _boxes(figure, panels[0], drawn, until - since, figure.get_figwidth() - 0.8)
        panels[0].set(ylim=(depths, 0), yticks=[])
        panels[0].spines["left"].set_visible(False)
        key = dict(zip(canvas.fit_labels(figure, longest, 1.2), colours.values(), strict=True))
        key |= {"Other regions": _GREY} if spans.name.nunique() > len(key) else {}
    panels[-1].set(xlabel="Time (s)", xlim=(since, until) if until > since else None)
    legend(figure, _patches(key))
    return rows


def flame(result: Result, figure: Figure) -> pd.DataFrame:
    boxes, axes = [box for box in pictures.flame_graph(result, 1000) if box.depth < 3 * _DEPTHS], figure.subplots()
    whole, depths = boxes[0].value, max(box.depth for box in boxes) + 1
    set_height(figure, 0.45 + 0.2 * depths if is_column(figure) else 1 + 0.28 * depths)
    data = [(box.name, box.kind, box.depth, box.left * whole, box.width * whole, box.unresolved) for box in boxes]
    rows = pd.DataFrame(data, columns=["name", "kind", "depth", "left", "width", "pale"])
    _boxes(figure, axes, rows.assign(colour=rows.kind.map(_FLAME)), whole, figure.get_figwidth() - 0.3)
    label, unit = ("Energy, work plus idle (J)", "j") if run_totals(result).attributed else ("Time (s)", "s")
    label += ". Pale: not resolved" if rows.pale.any() else ""
    axes.set(xlim=(0, whole), ylim=(depths, 0), yticks=[], xlabel=label)
    axes.spines["left"].set_visible(False)
    legend(figure, _patches({kind.title(): _FLAME[kind] for kind in list(_FLAME)[1:] if kind in set(rows.kind)}))
    return rows.rename(columns={"left": f"left_{unit}", "width": f"width_{unit}", "pale": "unresolved"})


def sides(found: Difference, figure: Figure) -> pd.DataFrame:
    rows, axes = found.runs[["side", "source", "energy_j"]], figure.subplots()
    set_height(figure, 1.1)
    for at, (_, own) in enumerate(rows.groupby("side")):
        axes.barh(at, own.energy_j.mean(), 0.7, color=UNRESOLVED, label="Mean")
        apart = np.linspace(-0.3, 0.3, len(own) + 2)[1:-1]
        axes.plot(own.energy_j, at + apart, "o", color="black", markersize=2, label="One run")
    axes.set_yticks([0, 1], ["A", "B"])
    axes.set_xlabel(f"Energy{per(found.per)} (J)", **AS_TEXT)
    axes.invert_yaxis()
    legend(figure)
    return rows


def changes(found: Difference, figure: Figure) -> pd.DataFrame:
    rows = found.rows[["path", "a_cost_j", "b_cost_j", "change_j", "low_j", "high_j", "verdict"]]
    axes, at = figure.subplots(), np.arange(len(rows))
    height = canvas.named_rows(figure, axes, rows.path)
    for verdict, (label, colour) in _VERDICTS.items():
        if (chosen := (rows.verdict == verdict).to_numpy()).any():
            axes.barh(at[chosen], rows.change_j[chosen], height, color=colour, label=label)
    bounds = error_bars(rows.change_j, rows.low_j, rows.high_j)
    axes.errorbar(rows.change_j, at, xerr=bounds, label="95% interval", **BOUNDS_STYLE)
    axes.axvline(0, color=MEASURED, lw=0.6, zorder=1)
    for row in range(len(rows)):  # leads from a name to its bar
        axes.axhline(row, color=_GREY, lw=0.5, zorder=0)
    axes.use_sticky_edges = False
    axes.set_xlabel(f"Change in energy{per(found.per)}, B minus A (J)", **AS_TEXT)
    legend(figure)
    return rows


_KINDS: dict[str, Callable[[Any, Figure], pd.DataFrame]] = {
    "bars": bars,
    "power": power,
    "heat": heat_map,
    "steps": steps,
    "waiting": waiting,
    "concurrency": concurrency,
    "requests": requests,
    "timeline": timeline,
    "flame": flame,
    "sides": sides,
    "changes": changes,
    "sweep": sweep_plots.draw,
}
