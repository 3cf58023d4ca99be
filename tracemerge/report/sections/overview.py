"""How a report opens: which run this is, its headline figures, and what they leave out."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS
from tracemerge.model.result import covered, repeats
from tracemerge.model.schema.about import AccountedEnergy, IntervalEnergy
from tracemerge.model.schema.energy import PER_UNIT
from tracemerge.model.schema.sensors import SENSORS
from tracemerge.report import figures, methods
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Block, Code, Fact, Facts, Paragraph, Section
from tracemerge.report.names import KINDS, one_line, per, sensor_count, sensor_name
from tracemerge.report.sections import BOUNDS, WINDOWS, Run
from tracemerge.totals.headline import J_PER_KWH, node_sensors, with_window

_LEAST_MENTIONED = 0.005  # of the figure that it is set beside
_LEAST_IN_KWH_J = J_PER_KWH / 100
_SERVED = {"output_token": "decode", "input_token": "prefill", "request": "the mean"}
_MEASURED = {"gpu": "GPUs", "cpu": "CPUs", "memory": "memory", "rest_of_nodes": "nodes, beyond their other sensors"}


def title(run: Run) -> str:
    if _has_only_counters(run):
        return "Hardware counters of the profiled launches"
    what = text.count(len(run.result.requests), "request") if len(run.result.requests) else "a run"
    words = f"{'Time' if run.totals.window == 'none' else 'Energy'} of {what}"
    if len(run.hosts) == 1:
        return f"{words} on {one_line(run.hosts[0])}"
    return f"{words} on {len(run.hosts):,} hosts" if run.hosts else words


def overview(run: Run) -> Section:
    about, blocks = run.result.about, list[Block]()
    if not _has_only_counters(run):
        command = one_line(shlex.join(map(str, about.get("command") or [])), 300)
        job = [methods.footprint_sentence(run.result), *map(_interval, about.get("intervals", ()))]
        if accounting := about.get("accounting"):
            job += _accounting(accounting)
        blocks = [
            Paragraph(_when_and_where(run), "note"),
            Paragraph([Code(command)] if command else "", "note", DETAIL),
            _facts(run),
            Paragraph(_per_step(run), "note", USEFUL),
            Paragraph(_whole_program(run), "note"),
            Paragraph(_outside(run), "note", USEFUL),
            Paragraph(_other_sensors(run), "note"),
            Paragraph(_state(run.totals.counted), "note", USEFUL),
            *map(Paragraph, job),
        ]
    return Section("overview", "", blocks, ESSENTIAL, "opening")


def _has_only_counters(run: Run) -> bool:
    return bool(len(run.result.counters)) and run.result.basis == "none" and not len(run.result.sensors)


def _when_and_where(run: Run) -> str:
    about, sensors = run.result.about, run.totals.sensors
    parts = [
        text.date(run.result.start_ns) if run.result.start_ns >= EARLIEST_UNIX_NS else "",
        f"job {one_line(str(about['job']))}" if about.get("job") else "",
        sensor_name(SENSORS.rows(sensors)[0]) if len(sensors) == 1 else methods.hardware(sensors),
        one_line(", ".join(f"{key}={value}" for key, value in (about.get("tags") or {}).items()), 300),
    ]
    return " · ".join(filter(None, parts))


def _facts(run: Run) -> Facts:
    result, totals = run.result, run.totals
    if totals.window == "none":
        facts = [
            Fact("Energy", replace(figures.MISSING, text="not measured"), "J", "no input holds power"),
            Fact("Time", figures.seconds(totals.time_s), "s", "traced"),
        ]
        if run.has_device_trace:
            facts.append(Fact("Device time", figures.seconds(result.kernels.time_s.sum()), "s", "summed over kernels"))
        return Facts(facts, "")
    served, others = dict[str, Fact](), list[Fact]()
    units = {row.unit: row for row in PER_UNIT.rows(result.per_unit)}
    for unit, row in units.items():
        figure, label = figures.joules(row.energy_j, row.low_j, row.high_j), text.sentence_case(per(unit).lstrip())
        if len(result.requests) and unit in _SERVED:
            served[unit] = Fact(label, figure, "J", f"{_SERVED[unit]}, idle included")
        else:
            over = f"in {text.seconds(row.time_s)}" if unit == "step" else f"over {row.count:,.10g}"
            others.append(Fact(label, figure, "J", f"{over}, idle included"))
    caption = f"Energy of {methods.hardware(totals.counted)} over {WINDOWS[totals.window]}"
    caption += f", summed over {repeats(result):,} runs." if repeats(result) > 1 else "."
    if units:
        caption += f" Figures per unit have {BOUNDS}."
    first = [served[unit] for unit in _SERVED if unit in served]
    return Facts([*first, _energy(run), *_node_energy(run), *_time_and_power(run), *others], caption)


def _energy(run: Run) -> Fact:
    totals, counted = run.totals, run.totals.counted
    label = text.sentence_case(f"{KINDS[counted.kind.iloc[0]]} energy")
    if len(counted) < len(totals.sensors):
        label += f", {len(counted):,} of {len(totals.sensors):,} sensors"
    total = figures.rounded(totals.total_j, unit="J")
    if totals.total_j >= _LEAST_IN_KWH_J:
        total = replace(total, text=f"{total} ({methods.roughly(totals.total_j / J_PER_KWH)} kWh)")
    if not totals.attributed:
        parts = []
    elif run.has_device_trace:
        parts = [
            ("Work", totals.work_j, "kernels and copies ran"),
            ("Idle", totals.idle_j, "nothing ran"),
            ("Unexplained", totals.foreign_j, "not in the trace"),
        ]
    else:
        parts = [("Work", totals.work_j, "a region or kernel was open"), ("Unexplained", totals.foreign_j, "none was")]
    split = [Fact(name, figures.rounded(j, totals.total_j / 100, "J"), "J", meaning) for name, j, meaning in parts]
    gain = f"sensor may be {totals.gain:.0%} off" if totals.gain > 0 else "sensor's error not known"
    is_shared = any(caveat.code == "other_process" for caveat in run.result.warnings)
    return Fact(label, total, "J", f"may include other processes; {gain}" if is_shared else gain, split)


def _node_energy(run: Run) -> list[Fact]:
    """Set the whole nodes' energy beside the GPUs', over the same time."""
    nodes = with_window(node_sensors(run.result))
    joules = nodes.in_trace_j if run.totals.window == "traced" and run.has_device_trace else nodes.energy_j
    if not joules.sum() > 0 or nodes.primary.any():
        return []
    total = figures.rounded(joules.sum(), unit="J")
    return [Fact("Node energy", total, "J", f"{run.totals.total_j / total.value:.0%} of it is the GPUs'")]


def _time_and_power(run: Run) -> list[Fact]:
    totals, sensors = run.totals, run.totals.counted
    seconds, during = totals.time_s, "while the program ran" if totals.window == "program" else str(totals.window)
    first_to_last_s = (run.result.end_ns - run.result.start_ns) / 1e9
    if sensors.host.nunique() > 1 and first_to_last_s > 1.01 * seconds:  # the hosts started at different times
        seconds, during = first_to_last_s, f"{during}, at most {text.seconds(seconds)} on one host"
    remark = f"highest recorded {text.rounded(sensors.peak_w.max())} W"
    if len(sensors) > 1 and seconds > 0:
        remark = f"summed; {text.rounded(totals.total_j / sensors.time_s.sum())} W a sensor, on average"
    watts = figures.rounded(totals.total_j / seconds, unit="W") if seconds > 0 else figures.MISSING
    if len(sensors) == 1:  # whose peak is shown
        watts = replace(watts, note=run.limits.explained(figures.rounded(sensors.peak_w.max())).note)
    return [Fact("Time", figures.seconds(seconds), "s", during), Fact("Mean power", watts, "W", remark)]


def _per_step(run: Run) -> str:
    steps, units = run.result.steps, run.result.per_unit
    for row in PER_UNIT.rows(units[(units.unit == "step") & units.energy_j.notna()]):
        words = f"A step's figure is the mean of {text.count(int(row.count), 'traced step')}"
        if steps.skipped.any():
            words += f" after {steps.skipped.sum():,} of warm-up"
        if row.spread_j > 0:
            words += f", with a standard deviation of {text.rounded(row.spread_j, row.spread_j / 3)} J between steps"
        if (between_j := steps.between_j[~steps.skipped].sum()) >= _LEAST_MENTIONED * row.energy_j * row.count:
            words += f". Other work between those steps, not counted: {text.rounded(between_j)} J"
        return f"{words}."
    return ""


def _whole_program(run: Run) -> str:
    """Give the total that diff and compare use, where the headline covers only the time of the regions."""
    sensors, window = run.totals.sensors, covered(run.result)
    if run.totals.window != "traced" or window == "traced":
        return ""
    if window == "program":
        whole, joules, seconds = "program, with its start-up,", sensors.program_j.sum(), sensors.program_s.max()
    else:
        whole, joules, seconds = "recording", sensors.measured_j.sum(), sensors.recorded_s.max()
    each = f" ({text.rounded(joules / repeats(run.result))} J a run)" if repeats(run.result) > 1 else ""
    return (
        f"The traced time spans the regions. The whole {whole} used {text.rounded(joules)} J in "
        f"{text.seconds(seconds)}{each}, which diff and compare use."
    )


def _outside(run: Run) -> str:
    totals, sentences = run.totals, []
    measured_j = totals.counted.measured_j.sum()
    if (outside_j := measured_j - totals.total_j) > _LEAST_MENTIONED * totals.total_j:
        scope = "the traced time" if totals.window == "traced" else "the program's runs"
        sentences.append(f"The recording holds {text.rounded(outside_j, measured_j / 100)} J more, outside {scope}.")
    if untraced := len(totals.sensors) - len(totals.counted):
        sentences.append(f"No trace covers {text.count(untraced, 'sensor')}, whose energy is in no figure above.")
    return " ".join(sentences)


def _other_sensors(run: Run) -> str:
    """Sum the sensors of other kinds than the headline's, except those that lie inside another of their own kind."""
    sensors = run.result.sensors.fillna({"host": ""})
    kinds = dict(zip(zip(sensors.host, sensors.id, strict=True), sensors.kind, strict=True))
    outer = [kinds.get(key) for key in zip(sensors.host, sensors.inside, strict=True)]
    parts, in_headline = [], ["gpu", "node"] if _node_energy(run) else ["gpu"]
    for kind, own in sensors[(sensors.kind != outer) & ~sensors.primary & ~sensors.kind.isin(in_headline)].groupby(
        "kind"
    ):
        for window, joules in with_window(own).groupby("window").energy_j.sum().items():
            over = "" if window == run.totals.window else f" over {WINDOWS[str(window)]}"
            parts.append(f"{KINDS[str(kind)]} {text.rounded(joules)} J{over}")
    return f"Other sensors, not added: {', '.join(parts)}." if parts else ""


def _state(sensors: pd.DataFrame) -> str:
    """Give the GPUs' mean utilisation and temperature, with the highest peak of any."""
    parts = []
    if (mean := sensors.utilization_mean.mean()) >= 0:
        parts.append(f"utilisation {mean:.0%} (peak {sensors.utilization_peak.max():.0%})")
    if pd.notna(mean := sensors.temperature_mean_c.mean()):
        start, peak = sensors.temperature_start_c.mean(), sensors.temperature_peak_c.max()
        parts.append(f"temperature {mean:.0f} °C (start {start:.0f}, peak {peak:.0f})")
    return f"{text.sentence_case(', '.join(parts))}." if parts else ""


def _interval(row: IntervalEnergy) -> str:
    where, joules = f"Interval {row['name']}, {sensor_count(row['sensors'], row['kind'])}", row["energy_j"]
    if joules is None:
        return f"{where}: no readings."
    seconds = (row["end_s"] - row["start_s"]) * row["coverage"]
    watts = f"{text.rounded(joules / seconds)} W{' summed' if row['sensors'] > 1 else ''}"
    words = f"{where}: {text.rounded(joules)} J in {text.seconds(seconds)}, {watts}."
    if (edge_j := row["edge_j"] or 0) > _LEAST_MENTIONED * joules:
        words += f" Its ends may be off by {text.rounded(edge_j, edge_j)} J."
    return words


def _accounting(found: AccountedEnergy) -> Iterator[str]:
    """Set Slurm's energy for the job beside ours, and explain the gap."""
    total, parts = found["energy_j"], found["parts_j"]
    if total is None:
        yield f"Slurm has no energy for job {found['job']}: the job still runs, or this cluster does not gather it."
        return

    def joules(value: float) -> str:
        return f"{text.rounded(value, total / 100)} J"

    elapsed = f" in {text.seconds(found['elapsed_s'])}" if found["elapsed_s"] else ""
    measured = ", ".join(f"{name} {joules(parts[part])}" for part, name in _MEASURED.items() if parts[part])
    yield (
        f"Slurm counts {joules(total)}{elapsed} for job {found['job']}. The whole recording has "
        f"{joules(found['measured_j'])} ({found['measured_j'] / total:.0%}) "
        f"in {text.seconds(found['recorded_s'])}: {measured}."
    )
    reasons = {
        "the time that was not recorded, at the recorded power": parts["unrecorded_time"],
        f"{text.count((found['nodes'] or 0) - found['hosts'], 'node')} with no readings": parts["unrecorded_nodes"],
    }
    least, left = _LEAST_MENTIONED * total, found["unexplained_j"] or 0
    gap = [f"about {joules(value)} for {reason}" for reason, value in reasons.items() if value >= least]
    if left < -least:
        cause = "Slurm may count only the CPUs, or the unrecorded time drew less"
        gap.append(f"{joules(-left)} by which Slurm's figure is the lower ({cause})")
    elif left >= least:
        unseen = "no sensor here covers whole nodes, with their fans and supplies"
        gap.append(f"{joules(left)} not accounted for ({'the meters differ' if found['whole_nodes'] else unseen})")
    if gap:
        yield f"The gap: {'; '.join(gap)}."
