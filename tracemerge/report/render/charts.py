"""What the page's charts draw, by the kind of plot. Figures are written here, so that there is one rule for digits.

templates/charts.html has each kind's markup, and assets/charts.js and timeline.js draw them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE, Ints
from tracemerge.model.result import Result
from tracemerge.model.schema.energy import KERNELS, STEPS, RegionRow
from tracemerge.model.schema.serving import BATCHES
from tracemerge.model.schema.waiting import WAITING
from tracemerge.report import figures, moments, pictures
from tracemerge.report.names import labels, one_line, process_names
from tracemerge.report.sections.serving import batch_name, per_token
from tracemerge.totals import plotted
from tracemerge.totals.headline import RunTotals, run_totals

Json = dict[str, Any]
_POINTS_PER_ROW, _SPANS_PER_ROW = 20, 8  # in proportion to the rows of the longest table
_NUMBERED_COLUMNS = 12
_LABEL_CHARS = (60, 40, 28, 18, 10)


def _labels(names: list[str]) -> dict[str, list[str]]:
    """Give each name labels that differ from the others', the longest first, for a script to take one that fits."""
    names = list(dict.fromkeys(names))
    cut = zip(*(labels(names, most) for most in _LABEL_CHARS), strict=True)
    return {name: list(dict.fromkeys(own)) for name, own in zip(names, cut, strict=True)}


def _numbers(values: Any, decimals: int) -> list[float | None]:
    return [None if math.isnan(value) else value for value in np.round(np.asarray(values, float), decimals).tolist()]


def _work_and_idle(energy_j: float, low_j: float, high_j: float, idle_j: float) -> str:
    """Write an energy as in `12 ± 3 J of work and 1 J idle`."""
    if math.isnan(energy_j):
        return ""
    work = f"{text.bounded(energy_j, low_j, high_j)} J" if high_j else "0 J"
    if math.isnan(idle_j):
        return work
    if not high_j:
        return f"{text.rounded(idle_j, idle_j / 10)} J, all of it idle"
    return f"{work} of work and {text.rounded(idle_j, max((high_j - low_j) / 2, idle_j / 100))} J idle"


def _timeline(result: Result, most: int) -> Json:
    hosts, times = (
        pictures.plotted_hosts(result),
        plotted.notable_times((result.start_ns, result.end_ns), result.steps, moments.timed_requests(result)),
    )
    labelled = {host: one_line(host) + (f" ({reason})" if reason else "") for host, reason in hosts.items()}
    return {
        "hosts": [_host(result, host, max(most // len(hosts), 1), times) | {"label": labelled[host]} for host in hosts],
        "all_hosts": len({given.host for given in result.inputs if given.host}),
        "seconds": (result.end_ns - result.start_ns) / 1e9,
        "start_ns": result.start_ns,
        "moments": moments.costliest(result),
    }


def _host(result: Result, host: str, most: int, times: Ints) -> Json:
    power, spans, processes, sensors = (
        pictures.on_host(rows, host) for rows in (result.power, result.spans, result.processes, result.sensors)
    )
    power = plotted.thin_power(pictures.with_readings(power, sensors), most * _POINTS_PER_ROW, times)
    lines = dict(list(pictures.power_lines(replace(result, power=power), host).items())[: max(most // 5, 2)])
    points = max(most * _POINTS_PER_ROW // max(len(lines), 1), 2)
    spans = plotted.thin_spans(spans, np.array(list(map(len, spans.path)), int), most * _SPANS_PER_ROW, times)
    primary = sensors[sensors.primary]
    # A call that launched nothing has a place among the device's work only if the device sat waiting for it.
    open_s = (spans.end_ns - spans.start_ns) / 1e9
    waited = (spans.first_ns == NONE) & (spans.idle_j > primary.idle_w.min() / 2 * open_s)
    edges = {"start": spans.start_ns, "end": spans.end_ns}
    edges |= {"first": spans.first_ns.mask(waited, spans.start_ns), "last": spans.last_ns.mask(waited, spans.end_ns)}
    path, paths = pd.factorize(spans.path)
    names, short = dict(zip(processes.pid, process_names(processes), strict=True)), _labels([own[-1] for own in paths])
    states = {label: line.dropna(subset=["utilization", "temperature_c"], how="all") for label, line in lines.items()}
    return {
        "name": one_line(host),
        "lines": [_line(label, line) for label, line in lines.items()],
        "states": [_state(label, line, points // 4) for label, line in states.items() if len(line) > 1],
        "processes": [[int(pid), names.get(pid, f"pid {pid}")] for pid in np.unique(spans.pid)],
        "paths": [[short[own[-1]], len(own) - 1, name] for own, name in zip(paths, labels(paths, 120), strict=True)],
        "lacking": int(pictures.on_host(result.process_regions, host).calls.sum() - spans.calls.sum()),
        "gaps": bool(sensors.gap_s.sum() > 0),
        "blur_s": float(np.nan_to_num((primary.period_s + primary.window_s + 5 * primary.lag_s).max())),
        "spans": {
            "pid": spans.pid.tolist(),
            "path": path.tolist(),
            "calls": spans.calls.tolist(),
            "energy": list(map(_work_and_idle, spans.energy_j, spans.low_j, spans.high_j, spans.idle_j)),
            "time_s": _numbers(spans.time_s, 6),
            **{edge: _numbers(((ns - result.start_ns) / 1e9).where(ns != NONE), 6) for edge, ns in edges.items()},
        },
    }


def _line(label: str, line: pd.DataFrame) -> Json:
    return {
        "label": label,
        "time": _numbers(line.time_s, 5),
        "readings": np.maximum(line.readings.round(), 1).astype(int).tolist(),
        "measured": _numbers(line.measured_w, 1),
        "reconstructed": _numbers(line.reconstructed_w, 1) if line.reconstructed_w.notna().any() else None,
    }


def _state(label: str, line: pd.DataFrame, points: int) -> Json:
    line = line.iloc[np.unique(np.linspace(0, len(line) - 1, max(points, 2)).astype(int))]
    values = {"utilization": line.utilization * 100, "temperature": line.temperature_c}
    drawn = {name: _numbers(column, 0) if column.notna().all() else None for name, column in values.items()}
    return {"label": label, "time": _numbers(line.time_s, 3), **drawn}


def _flame(result: Result, most: int) -> list[Json]:
    boxes, totals = pictures.flame_graph(result, most), run_totals(result)
    short = _labels([box.name for box in boxes])
    return [_box(box, totals) | {"labels": short[box.name]} for box in boxes]


def _box(box: pictures.Box, totals: RunTotals) -> Json:
    row = box.row
    if not totals.attributed:
        short = about = text.seconds(box.value)
    elif row is None:
        short = f"{text.rounded(box.value, totals.total_j / 100 if box.kind == 'unexplained' else None)} J"
        about = f"{short}, {figures.share(box.value, totals.total_j, 0)} of the run"
    else:
        half_width = max(row.half_width_j, box.value / 100)
        short = f"{text.rounded(box.value, half_width)} J"
        energy = _work_and_idle(
            row.energy_j, row.low_j, row.high_j, row.idle_j if isinstance(row, RegionRow) else np.nan
        )
        about = f"{energy}, {figures.share(box.value, totals.total_j, half_width)} of the run"
    return {
        "name": one_line(box.name, 300),
        "kind": box.kind,
        "unresolved": box.unresolved,
        "short": short,
        "about": f"{about}. Not resolved to 10%" if box.unresolved else about,
        "parent": box.parent,
        "width": float(f"{box.width:.6g}"),
    }


def _power(kernels: pd.DataFrame, most: int) -> list[Json]:
    return [
        {
            "name": one_line(row.name, 300),
            "label": label,
            "unresolved": not row.resolved,
            "time_s": row.time_s,
            "watts": _numbers(np.array([row.energy_j, row.low_j, row.high_j]) / row.time_s, 1),
            "about": f"{figures.work(row, 'J')} in {text.seconds(row.time_s)}, at {figures.power(row, 'W')}",
        }
        for row, label in zip(KERNELS.rows(kernels), labels(kernels.name, 30), strict=True)
    ]


def _steps(steps: pd.DataFrame, most: int) -> list[Json]:
    """Make the bars of steps. With many, a bar is the mean of several, under their peak. The warm-up stands apart."""
    steps = steps.fillna({"energy_j": 0, "idle_j": 0}).set_index(steps.step.to_numpy())
    per_bar = math.ceil(len(steps) / (most // 2))
    bins = steps.assign(cost_j=steps.energy_j + steps.idle_j).groupby([~steps.skipped, steps.step // per_bar])
    first, last, peak_j = bins.step.min().tolist(), bins.step.max().tolist(), bins.cost_j.max().tolist()
    work_j, idle_j, peak_step = (
        bins.energy_j.mean().tolist(),
        bins.idle_j.mean().tolist(),
        bins.cost_j.idxmax().tolist(),
    )
    peaks, bars = STEPS.rows(steps.loc[peak_step]), []
    for at, skipped in enumerate(bins.skipped.first().tolist()):
        about = f"{text.rounded(work_j[at] + idle_j[at])} J"
        if last[at] > first[at]:
            about += f"; at most {text.rounded(peak_j[at])} J, in step {peak_step[at]:,}"
        joules = [work_j[at], idle_j[at], peak_j[at]]
        bar = {"steps": [first[at], last[at]], "joules": joules, "skipped": skipped, "about": about}
        bars.append(bar | {"moment": moments.step_moment(peaks[at])})
    return bars


def _waiting(rows: pd.DataFrame, most: int) -> Json:
    shown, bars = pictures.waiting_bars(rows, max(most // 8, 1)), []
    for row, label, tick in zip(WAITING.rows(shown), shown.label, shown.tick, strict=True):
        waited = figures.bounded(row.waited_j, row.waited_low_j, row.waited_high_j, "J")
        caused = figures.bounded(row.caused_j, row.caused_low_j, row.caused_high_j, "J")
        joules, about = _numbers([row.waited_j, row.caused_j], 3), f"{label}\nwaited {waited}\ncaused {caused}"
        bars.append({"tick": tick, "joules": joules, "straggler": row.is_straggler, "about": about})
    title = "Rank" if rows["rank"].notna().all() else "Process"
    return {"bars": bars, "title": title, "per_bar": math.ceil(len(rows) / len(bars))}


def _concurrency(batches: pd.DataFrame, most: int) -> list[Json]:
    return [
        {
            "batch": row.batch,
            "joules": [row.per_token_j, row.per_token_low_j, row.per_token_high_j],
            "about": f"{batch_name(row)} at once\n{per_token(row)} a token",
        }
        for row in BATCHES.rows(batches)
    ]


def _heat(result: Result, most: int) -> Json:
    """Make the heat map. A cell is (figure, tooltip, colour), and the colour runs from -1 to 1."""
    heat = pictures.heat_map(result)
    colours = np.clip(np.nan_to_num(heat.known_excess) / heat.limit, -1, 1)

    def cell(at: tuple[int, int]) -> tuple[str, str, float]:
        value, excess, process = heat.values[at], heat.excess[at], heat.processes[heat.process[at]]
        if np.isnan(value):
            return "–", f"{process}: no figure", 0
        shown = f"{text.rounded(value, heat.half_width_j[at])} J" if heat.in_joules else text.seconds(value)
        against = "" if np.isnan(excess) else f", {excess:+.0%} against the median"
        return shown, f"{process}: {shown}{against}", colours[at]

    names, columns = labels([path[-1] for path in heat.paths], 40), range(heat.values.shape[1])
    return {
        "processes": heat.processes,
        "numbered": len(columns) <= _NUMBERED_COLUMNS,
        "per_column": heat.per_column,
        "limit": f"{heat.limit:.0%}",
        "rows": [(names[row], len(path) - 1, [cell((row, n)) for n in columns]) for row, path in enumerate(heat.paths)],
    }


DATA: dict[str, Callable[[Any, int], Any]] = {
    "timeline": _timeline,
    "flame": _flame,
    "power": _power,
    "steps": _steps,
    "waiting": _waiting,
    "concurrency": _concurrency,
    "heat": _heat,
}
