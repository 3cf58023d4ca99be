"""The report's first screen: which run this is, its totals and its warnings."""

import shlex
from dataclasses import dataclass

from tracemerge import text
from tracemerge.model.codes import Level
from tracemerge.model.errors import at_level, by_code
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.views import RunTotals, job, serving
from tracemerge.report.views.footprint import footprint_words, in_kwh
from tracemerge.report.views.methods import hardware
from tracemerge.report.views.totals import whole_program

_ALIKE = 10  # warnings shown of one code; a fleet can give one for each GPU
_MESSAGE_CHARS = 1_500


@dataclass(frozen=True)
class Headline:
    title: str
    lines: list[str]  # when, where and what
    figures: list[tuple[str, str, str]]  # label, figure, remark
    split: list[tuple[str, float, str, str]]  # part, fraction, figures, meaning
    outside: str
    command: str


def of(result: Result, totals: RunTotals) -> Headline:
    if job.has_only_counters(result):
        return Headline("Hardware counters of the profiled launches", [], [], [], "", "")
    hosts = views.hosts(result)
    where = views.clipped(hosts[0]) if len(hosts) == 1 else text.count(len(hosts), "host") if hosts else ""
    command = views.clipped(shlex.join(map(str, result.about.get("command") or [])), 300)
    tags = ", ".join(f"{key}={value}" for key, value in dict(result.about.get("tags") or {}).items())
    in_job = f"job {views.clipped(str(result.about['job']))}" if result.about.get("job") else ""
    lines = [text.date(result.start_ns), in_job, hardware(totals.sensors), views.clipped(tags, 300)]
    outside = ""
    if totals.window in ("traced", "program") and totals.outside_j > 5e-3 * totals.total_j:
        scope = "the traced time" if totals.window == "traced" else "the program's runs"
        rest = text.rounded(totals.outside_j, totals.sensors.measured_j.sum() / 100)
        outside = f"The recording holds {rest} J more, outside {scope}."
    if untraced := len(totals.sensors) - len(totals.counted):
        outside += f" No trace covers {text.count(untraced, 'sensor')}, whose energy is in no figure above."
    outside = f"{whole_program(result)} {outside} {_other_sensors(result)}".strip()
    outside = f"{outside} {footprint_words(result, totals)}".strip()
    outside = " ".join([outside, *job.sentences(result)]).strip()
    what = text.count(len(result.requests), "request") if len(result.requests) else "a run"
    title = f"{'Time' if totals.window == 'none' else 'Energy'} of {what}{f' on {where}' * bool(where)}"
    figures = _figures(result, totals)
    return Headline(title, list(filter(None, lines)), figures, _split(result, totals), outside, command)


def _other_sensors(result: Result) -> str:
    parts = [
        f"{text.rounded(rows.measured_j.sum())} J by {text.count(len(rows), views.NOUNS[str(kind)])}"
        for kind, rows in views.other_sensors(result).groupby("kind")
    ]
    return f"Also measured over the whole recording, and not to be added up: {'; '.join(parts)}." * bool(parts)


def _figures(result: Result, totals: RunTotals) -> list[tuple[str, str, str]]:
    if totals.window == "none":
        figures = [("Energy", "not measured", "no input holds power"), ("Time", text.seconds(totals.seconds), "traced")]
        busy = ("Device time", text.seconds(result.kernels.time_s.sum()), "summed over kernels")
        return figures + [busy] * (result.basis == "launches")
    sensors = totals.counted
    some = f", {len(sensors):,} of {len(totals.sensors):,} sensors" * (len(sensors) < len(totals.sensors))
    kind = views.NOUNS[sensors.kind.iloc[0]].removesuffix(" sensor")
    gain = f"sensor may be {totals.gain:.0%} off" if totals.gain > 0 else "sensor error not known"
    longest = job.longest_host(result, totals)
    seconds = (result.end_ns - result.start_ns) / 1e9 if longest else totals.seconds
    mean_w = totals.total_j / seconds
    own_s = sensors[f"{totals.window}_s"].sum()
    each = f"summed; {text.rounded(totals.total_j / own_s)} W a sensor, on average" * (len(sensors) > 1)
    during = {"traced": "traced", "program": "while the program ran", "recorded": "recorded"}[totals.window]
    figures = [
        (
            f"{kind[0].upper()}{kind[1:]} energy{some}",
            f"{text.rounded(totals.total_j)} J{in_kwh(totals.total_j)}",
            gain,
        ),
        ("Time", text.seconds(seconds), f"{during}, {longest}" if longest else during),
        ("Mean power", f"{text.rounded(mean_w)} W", each or f"highest recorded {text.rounded(sensors.peak_w.max())} W"),
    ]
    for row in views.each_row(serving.own_units(result).dropna(subset="energy_j").head(3)):
        each = views.joules(row.energy_j, row.low_j, row.high_j)
        figures.append((f"Per {views.one_of(row.unit)}", each, "idle included, 95% bounds"))
    remarks = {"output token": "decode", "input token": "prefill", "request": "the mean"}
    return [(f"Per {unit}", each, f"{remarks[unit]}, with idle") for unit, each in serving.per_unit(result)] + figures


def _split(result: Result, totals: RunTotals) -> list[tuple[str, float, str, str]]:
    if not totals.attributed:
        return []
    if result.basis == "launches":
        parts = [
            ("Work", totals.work_j, "kernels and copies ran"),
            ("Idle", totals.idle_j, "nothing ran"),
            ("Untraced", totals.untraced_j, "not explained by the trace"),
        ]
    else:
        parts = [
            ("Work", totals.work_j, "a region or kernel was open"),
            ("Untraced", totals.untraced_j, "none was open"),
        ]
    total = totals.total_j
    return [
        (part, joules / total, f"{text.rounded(joules, total / 100)} J, {views.share(joules, total, total)}", meaning)
        for part, joules, meaning in parts
    ]


def caveats(result: Result, level: Level) -> list[tuple[str, list[str], int]]:
    """List each code with its first messages, and how many follow the first."""
    return [
        (code, [views.clipped(" ".join(x.split()), _MESSAGE_CHARS) for x in messages[:_ALIKE]], len(messages) - 1)
        for code, messages in by_code(at_level(result.warnings, level)).items()
    ]
