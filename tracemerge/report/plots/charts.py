"""A result's bars, points and steps. Each function draws in an empty figure, and returns what it has plotted."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tracemerge.model.result import Result, work_plus_idle
from tracemerge.report import views
from tracemerge.report.plots import layout
from tracemerge.report.plots.layout import AS_TEXT, IDLE, MEASURED, UNRESOLVED, WORK, errors, is_column, legend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NUMBERED, _MOST_VECTOR_POINTS = 8, 5000


def bars(rows: pd.DataFrame, key: str, figure: "Figure") -> pd.DataFrame:
    """Draw the energy of rows that the column `key` names. Regions have their idle energy too."""
    idle = ["idle_j"] if key == "path" and "idle_j" in rows and rows.idle_j.notna().any() else []
    rows = rows.dropna(subset="energy_j")[[key, "energy_j", "low_j", "high_j", "resolved", *idle]]
    axes, at = figure.subplots(), np.arange(len(rows))
    height = layout.named_rows(figure, axes, rows[key])
    for resolved, colour, label in ((True, WORK, "Work"), (False, UNRESOLVED, "Not resolved to 10%")):
        if (chosen := (rows.resolved == resolved).to_numpy()).any():
            axes.barh(at[chosen], rows.energy_j[chosen], height, color=colour, label=label)
    if idle:
        axes.barh(at, rows.idle_j, height, left=rows.energy_j, color=IDLE, label="Idle")
    style: dict[str, Any] = {"fmt": "none", "color": "black", "lw": 0.8, "capsize": 2, "capthick": 0.8}
    axes.errorbar(rows.energy_j, at, xerr=errors(rows.energy_j, rows.low_j, rows.high_j), label="95% bounds", **style)
    axes.set(xlabel="Energy (J)", xlim=(0, 1.03 * np.fmax(work_plus_idle(rows) if idle else 0, rows.high_j).max() or 1))
    legend(figure)
    return rows


def power(result: Result, figure: "Figure") -> pd.DataFrame:
    kernels, axes = views.plottable_kernels(result), figure.subplots()
    watts = {"power_w": kernels.energy_j, "low_w": kernels.low_j, "high_w": kernels.high_j}
    rows = kernels[["name", "resolved", "time_s"]].assign(**{name: j / kernels.time_s for name, j in watts.items()})
    for resolved, colour, label in ((False, UNRESOLVED, "Not resolved to 10%"), (True, WORK, "Resolved")):
        if len(own := rows[rows.resolved == resolved]):
            bounds = errors(own.power_w, own.low_w, own.high_w)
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
    key = [f"{n}  {name}" for n, name in enumerate(layout.fitted(figure, first.name, 2.9), 1)]
    where: Any = "outside lower left" if is_column(figure) else "outside right upper"
    style: dict[str, Any] = {"handlelength": 0, "handletextpad": 0, "labelspacing": 0.25, "borderpad": 0}
    blank = axes.plot([], [], " ") * len(key)
    for entry in figure.legend(blank, key, frameon=False, loc=where, fontsize="small", **style).get_texts():
        entry.set(**AS_TEXT)
    figure.set_figheight(figure.get_figheight() + 0.11 * len(key) * is_column(figure))
    numbers = [str(number) for number in range(1, len(key) + 1)]
    layout.name_points(
        figure, zip(numbers, first.time_s, first.power_w, strict=True), rows[["time_s", "power_w"]], len(key)
    )
    return rows


def ranks(result: Result, figure: "Figure") -> pd.DataFrame:
    heat, axes, narrow = views.heat(result), figure.subplots(), is_column(figure)
    assert heat
    limit, excess = 100 * heat.limit, 100 * heat.known_excess
    height, width = excess.shape
    layout.set_height(figure, 1.5 + 0.16 * height if narrow else 2 + 0.26 * height)
    cells = axes.pcolormesh(range(width), range(height), excess, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(facecolor="#bbbbbb", ylim=(height - 0.5, -0.5))
    columns = range(0, width, -(-width // (8 if narrow else 16)))
    names = layout.fitted(figure, [heat.processes[column * heat.per_column] for column in columns], 1 if narrow else 2)
    axes.set_xticks(columns, names, rotation=45, ha="right", rotation_mode="anchor", size="small", **AS_TEXT)
    axes.set_yticks(range(height), views.labels(heat.paths, 20 if narrow else 48), size="small", **AS_TEXT)
    beyond = [bool((excess < -limit).any()), bool((excess > limit).any())]
    extend = ("neither", "min", "max", "both")[beyond[0] + 2 * beyond[1]]
    label = f"{'Cost' if heat.in_joules else 'Time'} against the median (%)"
    figure.colorbar(cells, label=label, extend=extend, location="top" if narrow else "right")
    return pd.DataFrame(
        {
            "path": pd.Series([path for path in heat.paths for _ in range(width)], dtype=object),
            "process": np.take(heat.processes, heat.process.ravel(), mode="clip"),
            "excess_percent": excess.ravel(),
        }
    ).dropna()


def steps(result: Result, figure: "Figure") -> pd.DataFrame:
    rows, axes = result.steps.assign(step=range(len(result.steps))), figure.subplots()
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


def concurrency(result: Result, figure: "Figure") -> pd.DataFrame:
    rows, axes = result.batches, figure.subplots()
    bounds = errors(rows.per_token_j, rows.per_token_low_j, rows.per_token_high_j)
    axes.errorbar(rows.batch, rows.per_token_j, bounds, fmt="o-", color=WORK, lw=0.8, capsize=2, label="95% bounds")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := sorted({*rows.most, max(rows.most.min() // 2, 1)}), map(str, ticks))
    axes.set(xlabel="Requests decoding at once", ylabel="Decode energy per token (J)", ylim=(0, None))
    if not is_column(figure):
        legend(figure)
    return rows[["batch", "per_token_j", "per_token_low_j", "per_token_high_j"]]


def requests(result: Result, figure: "Figure") -> pd.DataFrame:
    """Draw each request's energy against its output, in the colour of its company."""
    from matplotlib.colors import LogNorm

    rows, axes = result.requests[["output_tokens", "energy_j", "concurrency"]].astype(float).dropna(), figure.subplots()
    scale = LogNorm(1, max(rows.concurrency.max(), 2), clip=True)
    style: dict[str, Any] = {"norm": scale, "linewidths": 0, "rasterized": len(rows) > _MOST_VECTOR_POINTS}
    points = axes.scatter(rows.output_tokens, rows.energy_j, 8, rows.concurrency, **style)
    ticks = 2 ** np.arange(int(np.log2(scale.vmax or 1)) + 1)
    figure.colorbar(points, label="Mean requests in flight", ticks=ticks, format="{x:g}").minorticks_off()
    axes.set(xlabel="Output tokens", ylabel="Energy of the request (J)", xlim=(0, None), ylim=(0, None))
    return rows
