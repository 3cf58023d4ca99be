"""How far to trust a result: its sensors, clocks and inputs, and a paragraph of methods."""

import platform
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import scipy

from tracemerge import __version__, text
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.html import components
from tracemerge.report.html.components import Cell, Column, HtmlTable
from tracemerge.report.views import RunTotals
from tracemerge.report.views.methods import SIGNALS
from tracemerge.report.views.replayed import closure


def versions() -> str:
    libraries = {"NumPy": np, "SciPy": scipy, "pandas": pd}
    listed = ", ".join(f"{name} {module.__version__}" for name, module in libraries.items())
    return f"tracemerge {__version__}, Python {platform.python_version()}, {listed}"


def notes(result: Result, totals: RunTotals) -> list[tuple[str, str]]:
    """List what to know before trusting the figures, as (topic, text)."""
    if totals.window == "none":
        return [("Times only", "No input holds power readings. Times are the profiler's own.")]
    gain = (
        f"A sensor may read up to about {totals.gain:.0%} high or low throughout. No bound here includes that. "
        "It largely cancels between runs on one GPU, but not between GPUs."
        if totals.gain > 0
        else "How far these sensors read high or low is not known, and no bound here includes it."
    )
    if not totals.attributed:
        return [("Gain", gain)]
    found = [
        ("Bounds", "± gives a 95% interval for the split of this run's energy, and is never under 1%. It does not say "
         "how much another run would differ: repeat the run for that."),
        ("Gain", gain),
        ("Resolved", _resolved(result, totals)),
    ]  # fmt: skip
    found += [("Replay", words)] if (words := closure(result)) else []
    fitted = totals.sensors[totals.sensors.noise_w.notna() & (totals.sensors.attributed_j > 0)]
    if len(fitted):
        relative = fitted.noise_w * fitted.traced_s / (fitted.attributed_j + fitted.idle_j + fitted.foreign_j)
        worst = " on the worst sensor" * (len(fitted) > 1)
        noise_w = fitted.noise_w.iloc[int(relative.argmax())]
        fit = f"A reading typically differs from the fit by {noise_w:.2g} W{worst}, {relative.max():.1%} of mean power."
        found.append(("Fit", f"{fit} The bounds allow for it."))
    shifted = [given for given in result.inputs if given.offset_ns]
    clocks = f"Of {text.count(len(result.inputs), 'input')}, {len(shifted):,} had to be moved to the common clock."
    return found + [("Clocks", f"{clocks} The table of inputs says how.")] * bool(shifted)


def _resolved(result: Result, totals: RunTotals) -> str:
    parts, unresolved = [], False
    for noun, rows in (("region", result.regions), ("kernel", result.kernels)):
        if len(rows := rows[rows.energy_j > 0]):
            parts.append(f"{int(rows.resolved.sum()):,} of {text.count(len(rows), noun)}")
            unresolved |= not rows.resolved.all()
    advice = (
        " The others are marked “?”: they are too brief, or always run together, for the sensor to tell apart. "
        "Quote the region under “Resolved in” instead."
    )
    if not closure(result):
        advice += " On NVIDIA GPUs, `tracemerge replay` resolves kernels. Elsewhere run longer, or loop one alone."
    return f"Known to 10% or better: {' and '.join(parts) or 'nothing'}.{advice * unresolved}"


def tables(result: Result, most: int) -> dict[str, HtmlTable | None]:
    sensors = result.sensors.sort_values("primary", ascending=False, kind="stable").head(most)
    sensors = sensors.assign(outside_j=sensors.untraced_j - sensors.foreign_j)
    note = components.cut_note(len(sensors), len(result.sensors), "first", "summary.json")
    sensor = Column("Sensor", lambda row: components.name(views.sensor_name(row), row.id), words=True)
    named = [sensor, *[components.words("Host", "host")] * (result.sensors.host.nunique() > 1)]
    energy = [
        *named,
        *(_of_measured(title, field) for title, field in _BALANCE.items() if field not in _UNKNOWN[result.basis]),
        components.figure("Recorded", "recorded_s", text.seconds),
        components.figure("Idle W", "idle_w"),
        components.figure("Peak W", "peak_w"),
        components.figure("Throttled", "throttled_s", text.seconds, "At the power cap, or slowed by heat or supply."),
        Column("Role", _role, "Only primary sensors feed the headline. Nested ones are never added.", words=True),
    ]
    fit = [
        *named,
        Column("Signal", lambda row: components.name(SIGNALS.get(row.signal, row.signal)), words=True),
        components.figure("Period", "period_s", text.seconds),
        *(components.figure(title, field, _brief) for title, field in _RESPONSE.items()),
        components.words("Response is", "response_origin"),
        components.figure("Residual W", "noise_w", "{:.2g}".format, "How far a reading typically lies from the fit."),
        components.figure("Counter ratio", "counter_ratio", "{:.3f}".format, "The energy counter's joules over ours."),
        components.figure("Gaps", "gap_s", text.seconds, "Time with no readings."),
    ]
    stated = sensors.dropna(subset=["utilization_mean", "temperature_mean_c"], how="all")
    state = [
        *named,
        *(
            components.figure(f"{of.title()} utilisation", f"utilization_{of}", "{:.0%}".format)
            for of in ("mean", "peak")
        ),
        *(
            components.figure(f"{at.title()} °C", f"temperature_{at}_c", "{:.0f}".format)
            for at in ("start", "mean", "peak")
        ),
    ]
    return {
        "sensors": components.table("sensors", sensors, energy, note),
        "state": components.table("state", stated, state, note) if len(stated) else None,
        "responses": components.table("responses", sensors, fit, note),
        "inputs": _inputs(result, most),
    }


_BALANCE = {
    "Measured J": "measured_j",
    "= Work J": "attributed_j",
    "+ Idle J": "idle_j",
    "+ Untraced J": "foreign_j",
    "+ Outside J": "outside_j",
}
_UNKNOWN = {"launches": (), "spans": ("idle_j",), "none": ("attributed_j", "idle_j", "foreign_j", "outside_j")}
_RESPONSE = {"Delay": "delay_s", "Lag": "lag_s", "Window": "window_s"}


def _brief(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.2g}'):,g} ms" if seconds else "–"


def _of_measured(title: str, field: str) -> Column:
    return Column(title, lambda row: Cell(text.rounded(getattr(row, field), row.measured_j / 100), getattr(row, field)))


def _role(sensor: Any) -> Cell:
    inside = f", inside {views.clipped(sensor.inside, 30)}" if isinstance(sensor.inside, str) else ""
    return Cell(f"{sensor.kind}, {'primary' if sensor.primary else 'not added'}{inside}")


def _shift(nanoseconds: float) -> str:
    seconds = abs(nanoseconds) / 1e9
    size = f"{seconds:,.3f} s" if seconds >= 1 else text.seconds(seconds)
    return f"{'−' if nanoseconds < 0 else '+'}{size}" if nanoseconds else "none"


def _inputs(result: Result, most: int) -> HtmlTable | None:
    rows = pd.DataFrame([asdict(given) for given in result.inputs[:most]], dtype=object)
    columns = [
        Column("Input", lambda row: components.name(PurePath(row.source).name, row.source), words=True),
        components.words("Format", "format"),
        components.words("Host", "host"),
        components.figure("Clock shift", "offset_ns", _shift, "What was added to this input's times."),
        components.figure(
            "Clock error", "uncertainty_ns", lambda ns: text.seconds(ns / 1e9) if ns else "–", "One sigma."
        ),
        components.words("Clock from", "method"),
        Column(
            "SHA-256", lambda row: Cell(f"{row.sha256[:12]}…", more=row.sha256) if row.sha256 else Cell("–"), words=True
        ),
    ]
    note = components.cut_note(len(rows), len(result.inputs), "first", "summary.json")
    return components.table("inputs", rows, columns, note)
