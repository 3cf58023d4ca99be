"""What a printed report says, in order."""

import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from tracemerge import text
from tracemerge.model.codes import Level
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import at_level, by_code
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.text import serving
from tracemerge.report.text import tables as listings
from tracemerge.report.text.blocks import Line, Listing, Section, caveat_line
from tracemerge.report.text.tables import OTHER_KINDS, RowFilter
from tracemerge.report.views import RunTotals, job, models, steps
from tracemerge.report.views.findings import beyond_tables
from tracemerge.report.views.footprint import footprint_words, in_kwh
from tracemerge.report.views.replayed import closure
from tracemerge.report.views.serving import own_units, per_unit, phases
from tracemerge.report.views.totals import whole_program

_MOST_SENSORS, _MOST_SHIFTS, _MOST_FINDINGS = 8, 3, 4
_STATED = ("stated", "clock pairs")  # ways to place a clock that involve no judgement
_LEAST_SHIFT_NS, _EPOCH_SHIFT_NS = 10**6, 10**18


def report_sections(result: Result, choice: RowFilter) -> list[Section]:
    totals = views.run_totals(result)
    tables = [section for section in listings.sections(result, totals, choice) if section]
    if choice.match is not None and not tables:
        tables = [[Line(f"No region, kernel or operator has “{choice.match}” in its name.")]]
    sections: list[Section] = [
        [*_totals(result, totals), *_other_sensors(result, totals), *_units(result), *_runs(result)],
        [*_replay(result)],
        [Line(words) for words in [footprint_words(result, totals)] if words],
        *(serving.sections(result) if choice.match is None else ()),
        listings.hosts(totals, choice) if choice.match is None else [],
        [Line(sentence) for sentence in job.sentences(result)],
        *tables,
        [*_findings(result, totals, choice)],
        [*_shifts(result), *_caveats(result, "note", choice), *_notes(result, totals, tables)],
        [*_caveats(result, "warning", choice)],
    ]
    return [section for section in sections if section]


def _window(sensor: Any) -> tuple[str, float, float]:
    """Return which time a sensor's headline is for, and its joules and seconds."""
    if sensor.traced_s > 0:
        return "traced", sensor.attributed_j + sensor.idle_j + sensor.foreign_j, sensor.traced_s
    if sensor.program_s > 0:
        return "program", sensor.program_j, sensor.program_s
    return "recorded", sensor.measured_j, sensor.recorded_s


def _host(sensor: Any) -> str:
    return sensor.host if isinstance(sensor.host, str) else ""


def _energy(what: str, joules: float, seconds: float) -> str:
    watts = f", {text.rounded(joules / seconds)} W" if seconds > 0 else ""
    return f"{what}: {text.rounded(joules)} J{in_kwh(joules)} in {text.seconds(seconds)}{watts}"


def _totals(result: Result, totals: RunTotals) -> Iterator[Line]:
    hosts = views.hosts(result)
    where = f" on {hosts[0] if len(hosts) == 1 else text.count(len(hosts), 'host')}" if hosts else ""
    where += f", job {result.about['job']}" if result.about.get("job") else ""
    if job.has_only_counters(result):
        yield Line("Hardware counters of the profiled launches", "title")
        return
    yield Line(f"Run of {text.span(result.start_ns, result.end_ns)}{where}", "title")
    sensors = totals.sensors
    listed = len(sensors) <= _MOST_SENSORS and totals.counted.host.nunique() < 2  # else hosts have a table
    if len(sensors) > 1:
        # Hosts need not have run at the same time, so their mean watts are not summed.
        counted = int((sensors.traced_s > 0).sum()) or len(sensors)
        noun = views.NOUNS[sensors.kind.iloc[0]]
        said = [f"{text.rounded(totals.total_j)} J{in_kwh(totals.total_j)}", job.longest_host(result, totals)]
        said += [job.state(totals.counted)] * (not listed)
        yield Line(f"{text.count(counted, noun)}, {totals.window}: {', '.join(filter(None, said))}")
    for sensor in views.each_row(sensors) if listed else ():
        host = f"{sensor.host} " if len(hosts) > 1 and isinstance(sensor.host, str) else ""
        yield Line(f"{host}{views.sensor_name(sensor)}, {_energy(*_window(sensor))}")
        if state := job.state(sensors[(sensors.id == sensor.id) & (sensors.host.fillna("") == _host(sensor))]):
            yield Line(f"  {state[0].upper()}{state[1:]}", "note")
    if not totals.attributed:
        return
    parts = {"Work": totals.work_j, "idle": totals.idle_j, "untraced": totals.untraced_j}
    shown = [
        f"{name} {text.rounded(joules, totals.total_j / 100)} J ({joules / totals.total_j:.0%})"
        for name, joules in parts.items()
        if not np.isnan(joules)
    ]
    yield Line(", ".join(shown) + ".")
    if whole := whole_program(result):
        yield Line(whole)
    kinds = models.kinds(result)
    if len(kinds := kinds[kinds.energy_j >= totals.total_j / 200]) > 1:
        figures = map(text.bounded, kinds.energy_j, kinds.low_j, kinds.high_j)
        shown = [f"{name} {joules} J" for name, joules in zip(kinds.name, figures, strict=True)]
        yield Line(f"Work by kind: {', '.join(shown)}.")


def _other_sensors(result: Result, totals: RunTotals) -> Iterator[Line]:
    sums: dict[tuple[str, str], float] = {}
    for sensor in views.each_row(views.other_sensors(result)):
        what, joules, _ = _window(sensor)
        sums[sensor.kind, what] = sums.get((sensor.kind, what), 0) + joules
    if sums:
        shown = [
            f"{OTHER_KINDS[kind]} {text.rounded(joules)} J{f' ({what})' * (what != totals.window)}"
            for (kind, what), joules in sums.items()
        ]
        yield Line(f"Other sensors, not added: {', '.join(shown)}.")


def _units(result: Result) -> Iterator[Line]:
    if served := per_unit(result):
        yield Line(f"Per {'; per '.join(f'{unit}: {joules}' for unit, joules in served)}.")
    for row in views.each_row(own_units(result)):
        joules = "no energy measured" if np.isnan(row.energy_j) else views.joules(row.energy_j, row.low_j, row.high_j)
        if row.unit != "step":
            yield Line(f"Per {views.one_of(row.unit)}: {joules}, over {row.count:,.10g}.")
            continue
        skipped = int(result.steps.skipped.sum())
        spread = f", standard deviation {text.rounded(row.spread_j, row.spread_j / 3)} J" if row.spread_j > 0 else ""
        yield Line(
            f"Per step: {joules} in {text.seconds(row.time_s)}{spread}, over {text.count(int(row.count), 'step')}"
            f"{f' after {skipped:,} of warm-up' * bool(skipped)}."
        )
        if (between_j := result.steps.between_j[~result.steps.skipped].sum()) >= row.energy_j * row.count / 200:
            yield Line(f"Other work between those steps, not counted: {text.rounded(between_j)} J.")
        yield from map(Line, filter(None, [steps.costliest(result.steps)]))


def _runs(result: Result) -> Iterator[Line]:
    each = views.runs(result)
    if len(each) > 1:
        spread = float(each.energy_j.std())
        mean, low, high = (
            text.rounded(joules, max(spread, each.energy_j.mean() / 100))
            for joules in each.energy_j.agg(["mean", "min", "max"])
        )
        yield Line(
            f"Per run: {mean} J in {text.seconds(each.time_s.mean())}, standard deviation "
            f"{text.rounded(spread, spread / 3)} J, from {low} to {high} J over {len(each):,} runs."
        )


def _findings(result: Result, totals: RunTotals, choice: RowFilter) -> Iterator[Line]:
    """Yield the findings that the lines and tables above do not give already."""
    if totals.attributed and choice.match is None:
        yield from (Line(found, "finding") for found in beyond_tables(result, totals)[:_MOST_FINDINGS])


def _replay(result: Result) -> Iterator[Line]:
    if words := closure(result):
        yield Line(words)


def _shifts(result: Result) -> Iterator[Line]:
    moved = [
        given for given in result.inputs if given.method not in _STATED and abs(given.offset_ns) >= _LEAST_SHIFT_NS
    ]
    moved = [given for given in moved if not given.has_warning]
    for given in moved[:_MOST_SHIFTS]:
        error = f" ± {text.seconds(Z95 * given.uncertainty_ns / 1e9)}" if given.uncertainty_ns else ""
        how = f"shifted by {given.offset_ns / 1e9:+,.3f} s"
        if given.offset_ns > _EPOCH_SHIFT_NS:
            how = f"taken to start at {text.date(given.offset_ns)} + {given.offset_ns % 10**9 / 1e9:.3f} s"
        yield Line(f"Clock of {given.source} {how}{error} ({given.method}).")
    if len(moved) > _MOST_SHIFTS:
        yield Line(f"and {text.count(len(moved) - _MOST_SHIFTS, 'more clock')}: see the table of inputs.", "note")


def _caveats(result: Result, level: Level, choice: RowFilter) -> Iterator[Line]:
    """Yield the first few messages of every code, since a job of many hosts may repeat one hundreds of times."""
    most = max(choice.top // 6, 1)
    for code, said in by_code(at_level(result.warnings, level)).items():
        yield from (caveat_line(level, code, message) for message in said[:most])
        if len(said) > most:
            yield caveat_line(level, code, f"and {len(said) - most:,} more like this: see the table of warnings.")


def _notes(result: Result, totals: RunTotals, tables: list[Section]) -> Iterator[Line]:
    if totals.attributed:
        if totals.outside_j > 1e-3 * totals.total_j:
            where = "the traced time" + " and GPUs" * (len(totals.counted) < len(totals.sensors))
            rest = text.rounded(totals.outside_j, totals.sensors.measured_j.sum() / 100)
            yield Line(f"The recording holds {rest} J more, outside {where}.", "note")
        rows = [row for section in tables for part in section if isinstance(part, Listing) for row in part.rows]
        unresolved = any(cell.startswith("?") for row in rows for cell in row.cells.values())
        cost = "Cost is work plus idle. " * any("Cost J" in row.cells for row in rows)
        marks = " ? marks rows not resolved to 10%." * unresolved
        yield Line(f"{cost}{totals.gain_words}{marks}", "note")
    elif result.basis == "none":
        if totals.gain > 0:
            marks = " ? marks rows not resolved to 10%." * (not phases(result).resolved.all())
            yield Line(totals.gain_words + marks, "note")
        if len(result.requests):
            return
        command = shlex.join(result.about.get("command") or ["./app"])
        profile = "" if "nsys " in command else "nsys profile -t cuda,nvtx --export sqlite -f true -o run "
        yield Line("To see kernels and regions, merge a trace of the same run with its recording:")
        yield Line(f"tracemerge record -- {profile}{command}", "command")
