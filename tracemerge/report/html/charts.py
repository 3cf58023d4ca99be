"""What the report's scripts draw. Figures are rounded here, so that the page has one rule for digits."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE, Floats
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.html import serving
from tracemerge.report.views import RunTotals
from tracemerge.report.views.lines import state_lines

_POINTS_PER_ROW, _SPANS_PER_ROW = 24, 8  # in proportion to the rows of the longest table
_NUMBERED_COLUMNS = 12
_LABEL_CHARS = (60, 30, 20, 12)


def of(result: Result, totals: RunTotals, most: int) -> dict[str, Any]:
    hosts = views.plotted_hosts(result)
    frames = [frame for frame in views.flame(result, most) if frame.width >= 1e-6]
    labels = _labels([frame.name for frame in frames])
    return {
        "hosts": [_host(result, host, most // len(hosts)) for host in hosts],
        "all_hosts": len(views.hosts(result)),
        "seconds": (result.end_ns - result.start_ns) / 1e9,
        "flame": [_frame(frame, totals) | {"labels": labels[frame.name]} for frame in frames],
        "kernels": _kernels(views.plottable_kernels(result)),
        "steps": _steps(result.steps, most // 2),
        "batches": serving.chart(result),
    }


def _labels(names: list[str]) -> dict[str, list[str]]:
    """Give each name labels that differ from the others', the longest first, for a script to take one that fits."""
    names = list(dict.fromkeys(names))
    cut = zip(*(views.labels(names, most) for most in _LABEL_CHARS), strict=True)
    return {name: list(dict.fromkeys(own)) for name, own in zip(names, cut, strict=True)}


def _listed(values: Any, decimals: int) -> list[float | None]:
    return [None if value != value else value for value in np.round(np.asarray(values, float), decimals).tolist()]


def _energy(row: Any) -> str:
    """Write a row's energy, as in `12 ± 3 J of work and 1 J idle`."""
    if pd.isna(row.energy_j):
        return ""
    work = f"{text.bounded(row.energy_j, row.low_j, row.high_j)} J" if row.high_j else "0 J"
    if pd.isna(idle := getattr(row, "idle_j", np.nan)):
        return work
    if not row.high_j:
        return f"{text.rounded(idle, idle / 10)} J, all of it idle"
    return f"{work} of work and {text.rounded(idle, max((row.high_j - row.low_j) / 2, idle / 100))} J idle"


def _host(result: Result, host: str, most: int) -> dict[str, Any]:
    lines = dict(list(views.power_lines(result, host).items())[: max(most // 5, 2)])
    points = max(most * _POINTS_PER_ROW // max(len(lines), 1), 2)
    spans, processes = views.on_host(result.spans, host), views.on_host(result.processes, host)
    length = np.asarray(np.maximum(spans.end_ns - spans.start_ns, spans.last_ns - spans.first_ns))
    spans = spans.iloc[np.sort(np.argsort(-length, kind="stable")[: most * _SPANS_PER_ROW])]
    path, paths = pd.factorize(spans.path)
    names = dict(zip(processes.pid, views.process_names(processes), strict=True))
    sensors = views.on_host(result.sensors, host).query("primary")
    # A call that launched nothing has a place among the device's work only if the device sat waiting for it.
    waited = (spans.first_ns == NONE) & (
        spans.idle_j > sensors.idle_w.min() / 2 * (spans.end_ns - spans.start_ns) / 1e9
    )
    spans = spans.assign(
        first_ns=spans.first_ns.mask(waited, spans.start_ns), last_ns=spans.last_ns.mask(waited, spans.end_ns)
    )
    labels = _labels([own[-1] for own in paths])
    return {
        "name": views.clipped(host),
        "lines": [_line(label, line, points) for label, line in lines.items()],
        "states": [
            _state(label, line, points // 4) for label, line in list(state_lines(result, host).items())[: len(lines)]
        ],
        "processes": [[int(pid), names.get(pid, f"pid {pid}")] for pid in np.unique(spans.pid)],
        "paths": [
            [labels[own[-1]], len(own) - 1, name] for own, name in zip(paths, views.labels(paths, 120), strict=True)
        ],
        "calls": int(views.on_host(result.process_regions, host).calls.sum()),
        "gaps": bool(views.on_host(result.sensors, host).gap_s.sum() > 0),
        "blur_s": float(np.nan_to_num((sensors.period_s + sensors.window_s + 5 * sensors.lag_s).max())),
        "spans": {
            "pid": spans.pid.tolist(),
            "path": path.tolist(),
            "energy": [_energy(row) for row in spans.itertuples()],
            "time_s": _listed(spans.time_s, 6),
            **{
                edge: _listed(((times - result.start_ns) / 1e9).where(times != NONE), 6)
                for edge in ("start", "end", "first", "last")
                for times in [spans[f"{edge}_ns"]]
            },
        },
    }


def _line(label: str, line: pd.DataFrame, points: int) -> dict[str, Any]:
    if len(line) > points:
        line = views.resampled(line, line.time_s.to_numpy()[np.linspace(0, len(line) - 1, points).astype(int)])
    fitted = line.reconstructed_w.notna().any()
    return {
        "label": label,
        "time": _listed(line.time_s, 5),
        "measured": _listed(line.measured_w, 1),
        "reconstructed": _listed(line.reconstructed_w, 1) if fitted else None,
    }


def _state(label: str, line: pd.DataFrame, points: int) -> dict[str, Any]:
    line = line.iloc[np.unique(np.linspace(0, len(line) - 1, max(points, 2)).astype(int))]
    values = {"utilization": line.utilization * 100, "temperature": line.temperature_c}
    drawn = {name: _listed(column, 0) if column.notna().all() else None for name, column in values.items()}
    return {"label": label, "time": _listed(line.time_s, 3), **drawn}


def _frame(frame: views.Frame, totals: RunTotals) -> dict[str, Any]:
    row = frame.row
    if not totals.attributed:
        short = about = text.seconds(frame.value)
    elif row is None:
        short = f"{text.rounded(frame.value, totals.total_j / 100 if frame.kind == 'untraced' else None)} J"
        about = f"{short}, {views.share(frame.value, totals.total_j)} of the run"
    else:
        half = max((row.high_j - row.low_j) / 2, frame.value / 100)
        short = f"{text.rounded(frame.value, half)} J"
        about = f"{_energy(row)}, {views.share(frame.value, totals.total_j, half)} of the run"
    return {
        "name": views.clipped(frame.name, 300),
        "kind": frame.kind,
        "unresolved": frame.unresolved,
        "short": short,
        "about": about + ". Not resolved to 10%" * frame.unresolved,
        "box": [frame.depth, round(float(frame.left), 8), round(float(frame.width), 8)],
    }


def _kernels(kernels: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {
            "name": views.clipped(row.name, 300),
            "label": label,
            "unresolved": not row.resolved,
            "time_s": row.time_s,
            "watts": _listed(np.array([row.energy_j, row.low_j, row.high_j]) / row.time_s, 1),
            "about": f"{_energy(row)} in {text.seconds(row.time_s)}, at {views.bounded_watts(row)} W",
        }
        for row, label in zip(views.each_row(kernels), views.labels(kernels.name, 30), strict=True)
    ]


def _steps(steps: pd.DataFrame, most: int) -> list[dict[str, Any]]:
    """Make the bars of steps. With many, a bar is the mean of several, under their peak; warm-up stands apart."""
    if steps.energy_j.isna().all():
        return []
    steps = steps.fillna({"energy_j": 0, "idle_j": 0}).set_index(steps.step.to_numpy())
    bins = steps.assign(cost_j=steps.energy_j + steps.idle_j).groupby(
        [~steps.skipped, steps.step // -(-len(steps) // most)]
    )
    rows = bins.agg(first=("step", "min"), last=("step", "max"), work=("energy_j", "mean"), idle=("idle_j", "mean"))
    rows = rows.assign(peak=bins.cost_j.max(), peak_step=bins.cost_j.idxmax())
    return [
        {
            "steps": [row.first, row.last],
            "joules": [row.work, row.idle, row.peak],
            "skipped": not row.Index[0],
            "about": f"{text.rounded(row.work + row.idle)} J"
            + f"; at most {text.rounded(row.peak)} J, in step {row.peak_step}" * (row.last > row.first),
        }
        for row in views.each_row(rows)
    ]


def heat(result: Result) -> dict[str, Any] | None:
    """Make the heat map for the template. A cell is (figure, tooltip, colour), and the colour runs from -1 to 1."""
    if not (found := views.heat(result)):
        return None
    columns, colours = found.values.shape[1], np.clip(np.nan_to_num(found.known_excess) / found.limit, -1, 1)
    names = views.labels([path[-1] for path in found.paths], 40)
    return {
        "processes": found.processes,
        "numbered": columns <= _NUMBERED_COLUMNS,
        "per_column": found.per_column,
        "limit": f"{found.limit:.0%}",
        "rows": [
            (names[row], len(path) - 1, [_cell(found, (row, n), colours) for n in range(columns)])
            for row, path in enumerate(found.paths)
        ],
    }


def _cell(found: views.HeatMap, at: tuple[int, int], colours: Floats) -> tuple[str, str, float]:
    value, excess, process = found.values[at], found.excess[at], found.processes[found.process[at]]
    if np.isnan(value):
        return "–", f"{process}: no figure", 0
    shown = f"{text.rounded(value, found.half_j[at])} J" if found.in_joules else text.seconds(value)
    against = "" if np.isnan(excess) else f", {excess:+.0%} against the median"
    return shown, f"{process}: {shown}{against}", colours[at]
