"""How far to trust a result: its warnings, bounds, sensors, clocks and inputs, and a paragraph of methods."""

import platform
import shlex
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
import pandas as pd
import scipy

from tracemerge import text
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import at_level
from tracemerge.model.schema.sensors import SENSORS, SensorRow
from tracemerge.report import figures, methods
from tracemerge.report.document import (
    DETAIL,
    ESSENTIAL,
    FOREMOST,
    USEFUL,
    Block,
    Code,
    Column,
    Figure,
    Name,
    Paragraph,
    Section,
    Span,
    Table,
    Warnings,
)
from tracemerge.report.names import one_line, sensor_name
from tracemerge.report.sections import Run, schema_columns
from tracemerge.version import exact_version

_MOST_SHIFTS = 3
_NOTABLE_PRIOR = 0.1  # of the work's time
_STATED = ("stated", "clock pairs")  # ways to place a clock that involve no judgement
_LEAST_SHIFT_NS, _EPOCH_SHIFT_NS = 10**6, 10**18


def warnings(run: Run) -> Section:
    block = Warnings(at_level(run.result.warnings, "warning"), max(run.shown.top // 6, 1))
    return Section("warnings", "", [block], ESSENTIAL, "closing")


def notes(run: Run) -> Section:
    """Say what a reader of any form of the report needs in order to read its figures."""
    caveats, most_alike = at_level(run.result.warnings, "note"), max(run.shown.top // 6, 1)
    on_kernels = [caveat for caveat in run.result.warnings if caveat.code == "unresolved_kernels"]
    # Beside that on kernels, the note on regions says little that their marks do not.
    lesser = [caveat for caveat in caveats if on_kernels and caveat.code == "unresolved_regions"]
    blocks: list[Block] = [
        Warnings(at_level(on_kernels, "note"), most_alike, FOREMOST if _prior(run) else ESSENTIAL),
        Paragraph(_prior(run), "note", USEFUL if on_kernels else FOREMOST),
        Warnings([caveat for caveat in caveats if caveat not in (*on_kernels, *lesser)], most_alike),
        Warnings(lesser, most_alike, USEFUL),
        *(Paragraph(words, "note") for words in (*_clock_shifts(run), _sampling(run))),
        Paragraph(_replay_closure(run), "note", USEFUL),
    ]
    if run.totals.attributed or run.result.requests.energy_j.notna().any():
        blocks.append(
            Paragraph("± gives 95% bounds for this run. They leave out the sensor's own error.", "note", FOREMOST)
        )
    return Section("notes", "", blocks, ESSENTIAL, "closing")


def next_step(run: Run) -> Section:
    """Say how to get more from a run of which there is only power."""
    result, blocks = run.result, []
    if result.basis == "none" and len(result.sensors) and not len(result.requests):
        command = one_line(shlex.join(result.about.get("command") or ["./app"]), 2000)
        profiler = "rocprofv3" if result.sensors.name.astype(str).str.contains("AMD|Instinct").any() else "nsys"
        profile = "" if "nsys " in command or "rocprof" in command else f"--profile {profiler} "
        blocks.append(Paragraph("To see kernels and regions, merge a trace of the same run with its recording:"))
        blocks.append(Paragraph(f"tracemerge record {profile}-- {command}", "command"))
    return Section("next", "", blocks, ESSENTIAL, "closing")


def _clock_shifts(run: Run) -> Iterator[str]:
    """Name the clocks that were moved by an estimate, unless a warning does."""
    estimated = [given for given in run.result.inputs if given.method not in _STATED and not given.has_warning]
    moved = [given for given in estimated if abs(given.offset_ns) >= _LEAST_SHIFT_NS]
    for given in moved[:_MOST_SHIFTS]:
        error = f" ± {text.seconds(Z95 * given.uncertainty_ns / 1e9)}" if given.uncertainty_ns else ""
        how = f"shifted by {given.offset_ns / 1e9:+,.3f} s"
        if given.offset_ns > _EPOCH_SHIFT_NS:
            how = f"taken to start at {text.date(given.offset_ns)} + {given.offset_ns % 10**9 / 1e9:.3f} s"
        yield f"Clock of {given.source} {how}{error} ({given.method})."
    if len(moved) > _MOST_SHIFTS:
        yield f"and {text.count(len(moved) - _MOST_SHIFTS, 'more clock')}: see the table of inputs."


def _prior(run: Run) -> str:
    if not run.result.sensors.prior_share.max() > _NOTABLE_PRIOR:
        return ""
    return "The split among kernels rests on the prior, learned from other programs. The bounds allow for that."


def _sampling(run: Run) -> str:
    sensors = run.result.sensors
    if not (joules := sensors.sampling_j.sum()) > 0 or not run.totals.attributed:
        return ""
    half_j = Z95 * sensors.sampling_sd_j.sum()
    return (
        f"Sampling GPU metrics added about {text.bounded(joules, max(joules - half_j, 0), joules + half_j)} J "
        f"({joules / run.totals.total_j:.0%}), which the figures include."
    )


def _replay_closure(run: Run) -> str:
    replayed_j, measured_j = run.result.sensors[["replayed_j", "replayed_measured_j"]].sum()
    if not measured_j > 0:
        return ""
    return (
        f"Closure: before any scaling, the replay's kernels add up to {text.rounded(replayed_j)} J, and the run "
        f"measured {text.rounded(measured_j)} J for them ({replayed_j / measured_j - 1:+.1%})."
    )


def trust(run: Run) -> Section:
    if not run.detailed:
        return Section("trust", "", [])
    sensors = run.result.sensors.sort_values("primary", ascending=False, kind="stable")
    rows = SENSORS.rows(sensors.head(run.shown.top // 5))
    names = [
        Column("Sensor", [Name(sensor_name(row), full=row.id) for row in rows]),
        Column("Host", [Name(row.host) if row.host and len(run.hosts) > 1 else "" for row in rows]),
    ]
    balance = "Over the whole recording. “Outside” is what a sensor measured outside its traced time."
    tables = {
        "sensors": ("Sensors", _balance(run, rows), balance if run.totals.attributed else ""),
        "state": ("Utilisation and temperature", _state(rows), "Over the time that the headline is for."),
        "responses": ("Response and fit", _response(rows), ""),
    }
    libraries = f"NumPy {np.__version__}, SciPy {scipy.__version__}, pandas {pd.__version__}"
    blocks: list[Block] = [
        *_limits(run),
        *(
            Table(id, [*names, *columns], sensors, title, about, file="summary.json")
            for id, (title, columns, about) in tables.items()
            if not all(column.is_blank for column in columns)
        ),
        _inputs(run),
        Paragraph(methods.for_result(run.result), "quote", topic="Methods, to quote"),
        Paragraph(f"Written by tracemerge {exact_version()}, Python {platform.python_version()}, {libraries}.", "note"),
    ]
    return Section("trust", "How far to trust it", blocks, DETAIL)


def _limits(run: Run) -> Iterator[Paragraph]:
    totals = run.totals
    if totals.window == "none":
        yield Paragraph("No input holds power readings. Times are the profiler's own.", topic="Times only")
        return
    gain = "How far these sensors read high or low is not known, and no bound here includes it."
    if totals.gain > 0:
        gain = (
            f"A sensor may read up to about {totals.gain:.0%} high or low throughout. No bound here includes that. "
            "It largely cancels between runs on one GPU, but not between GPUs."
        )
    yield Paragraph(gain, topic="Gain")
    if not totals.attributed:
        return
    yield Paragraph(
        "± gives a 95% interval for the split of this run's energy, and is never under 1%. It does not say how much "
        "another run would differ: repeat the run for that.",
        topic="Bounds",
    )
    yield Paragraph(_resolved_counts(run), topic="Resolved")
    if len(fitted := totals.counted[totals.counted.noise_w.notna() & (totals.counted.attributed_j > 0)]):
        relative = fitted.noise_w * fitted.time_s / fitted.energy_j
        noise = (
            f"{fitted.noise_w.iloc[int(relative.argmax())]:.2g} W{' on the worst sensor' if len(fitted) > 1 else ''}"
        )
        fit = f"A reading typically differs from the fit by {noise}, {relative.max():.1%} of mean power."
        yield Paragraph(f"{fit} The bounds allow for it.", topic="Fit")


def _resolved_counts(run: Run) -> list[Span]:
    tables = {"region": run.result.regions, "kernel": run.result.kernels}
    flags = {noun: rows.resolved[rows.energy_j > 0] for noun, rows in tables.items()}
    counts = [f"{own.sum():,} of {text.count(len(own), noun)}" for noun, own in flags.items() if len(own)]
    words: list[Span] = [f"Known to 10% or better: {' and '.join(counts) or 'nothing'}."]
    if not all(own.all() for own in flags.values()):
        words.append(
            " The others are marked “?”: they are too brief, or always run together, for the sensor to tell apart. "
            "Quote the region under “Resolved in” instead."
        )
        if not _replay_closure(run):
            replay = Code("tracemerge replay")
            words += [" On NVIDIA GPUs, ", replay, " resolves kernels. Elsewhere run longer, or loop one alone."]
    return words


def _balance(run: Run, rows: list[SensorRow]) -> list[Column]:
    """Show how each sensor's energy divides, as far as the inputs can tell."""
    parts = {"Measured": [row.measured_j for row in rows]}
    if run.result.basis != "none":
        parts["= Work"] = [row.attributed_j for row in rows]
        if run.has_device_trace:
            parts["+ Idle"] = [row.idle_j for row in rows]
        parts["+ Unexplained"] = [row.foreign_j for row in rows]
        parts["+ Outside"] = [row.untraced_j - row.foreign_j for row in rows]
    digits = [row.measured_j / 100 for row in rows]
    throttled = "At the power cap, or slowed by heat or supply."
    return [
        *(Column(heading, list(map(figures.rounded, joules, digits)), "J") for heading, joules in parts.items()),
        Column("Recorded", [figures.seconds(row.recorded_s) for row in rows]),
        Column("Idle", [figures.rounded(row.idle_w) for row in rows], "W"),
        Column("Peak", [figures.rounded(row.peak_w) for row in rows], "W"),
        Column("Throttled", [figures.seconds(row.throttled_s) for row in rows], hint=throttled),
        Column("Role", list(map(_role, rows)), hint="Only primary sensors feed the headline."),
        *schema_columns(SENSORS, rows),
    ]


def _role(sensor: SensorRow) -> str:
    inside = f", inside {one_line(sensor.inside, 30)}" if sensor.inside else ""
    return f"{sensor.kind}, {'primary' if sensor.primary else 'not added'}{inside}"


def _state(rows: list[SensorRow]) -> list[Column]:
    return [
        Column("Mean utilisation", [figures.number(row.utilization_mean, ".0%") for row in rows]),
        Column("Peak utilisation", [figures.number(row.utilization_peak, ".0%") for row in rows]),
        Column("Start", [figures.number(row.temperature_start_c) for row in rows], "°C"),
        Column("Mean", [figures.number(row.temperature_mean_c) for row in rows], "°C"),
        Column("Peak", [figures.number(row.temperature_peak_c) for row in rows], "°C"),
    ]


def _response(rows: list[SensorRow]) -> list[Column]:
    def two_digits(seconds: float) -> Figure:
        return figures.seconds(float(f"{seconds:.2g}")) if seconds else figures.MISSING

    residual, ratio = "How far a reading typically lies from the fit.", "The energy counter's joules over ours."
    return [
        Column("Signal", [methods.SIGNALS.get(row.signal, row.signal) for row in rows]),
        Column("Period", [figures.seconds(row.period_s) for row in rows]),
        Column("Delay", [two_digits(row.delay_s) for row in rows]),
        Column("Lag", [two_digits(row.lag_s) for row in rows]),
        Column("Window", [two_digits(row.window_s) for row in rows]),
        Column("Response is", [row.response_origin for row in rows]),
        Column("Residual", [figures.number(row.noise_w, ".2g") for row in rows], "W", hint=residual),
        Column("Counter ratio", [figures.number(row.counter_ratio, ".3f") for row in rows], hint=ratio),
        Column("Gaps", [figures.seconds(row.gap_s) for row in rows], hint="Time with no readings."),
    ]


def _inputs(run: Run) -> Table:
    rows = run.result.inputs[: run.shown.top // 5]
    errors = [figures.seconds(row.uncertainty_ns / 1e9) if row.uncertainty_ns else figures.MISSING for row in rows]
    columns = [
        Column("Input", [Name(PurePath(row.source).name, full=row.source) for row in rows]),
        Column("Format", [row.format for row in rows]),
        Column("Host", [Name(row.host) if row.host else "" for row in rows]),
        Column("Clock shift", [_shift(row.offset_ns / 1e9) for row in rows], hint="What was added to its times."),
        Column("Clock error", errors, hint="One standard deviation."),
        Column("Clock from", [row.method for row in rows]),
        Column("SHA-256", [Name(f"{row.sha256[:12]}…", full=row.sha256) if row.sha256 else "" for row in rows]),
    ]
    sources = pd.DataFrame({"source": [row.source for row in run.result.inputs]}, dtype=object)
    return Table("inputs", columns, sources, "Inputs", file="summary.json")


def _shift(seconds: float) -> Figure:
    size = f"{abs(seconds):,.3f} s" if abs(seconds) >= 1 else text.seconds(abs(seconds))
    return Figure(f"{'−' if seconds < 0 else '+'}{size}" if seconds else "none", seconds)
