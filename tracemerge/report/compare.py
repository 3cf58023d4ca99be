"""The report of a comparison of settings."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.export import arrow, summary
from tracemerge.model.comparison import CROSS, Comparison, number
from tracemerge.model.errors import at_level
from tracemerge.report import figures, methods
from tracemerge.report.document import USEFUL, Column, Document, Figure, Name, Paragraph, Plot, Section, Table, Warnings
from tracemerge.report.names import clipped, labels, per
from tracemerge.report.render import html
from tracemerge.report.render.text import markdown

MOST_MAPS, _MOST_TIES, _MOST_ROUNDS = 4, 6, 1000
_SCOPES = {"gpu": "GPU", "node": "Whole node"}
_NAMES = {"mhz": ("Clock", "MHz"), "cap_w": ("Power cap", "W")}
_UNITS = {"mhz": "MHz", "ghz": "GHz", "w": "W", "s": "s", "ms": "ms"}
_NOTE = (
    "Intervals are 95%, of the mean. Changes are from the baseline. A setting is Pareto-optimal if no other is both "
    "faster and cheaper. E is energy, and t is time."
)


class Optimum(NamedTuple):
    """A row of `Comparison.optima`."""

    objective: str
    best: str
    tied: Sequence[str]
    rounds_to_separate: float
    best_within_slowdown: str
    tied_within_slowdown: Sequence[str]


def optima(found: Comparison, series: object, scope: object) -> list[Optimum]:
    """List the best setting for each objective. There are none if the settings did unequal work."""
    rows = found.optima[(found.optima.series == series) & (found.optima.scope == scope)]
    return figures.typed_rows(Optimum, rows.dropna(subset="best"))


def write(found: Comparison, folder: Path) -> None:
    from tracemerge.report.render import canvas, plots, sweep_plots

    document, images = describe(found), {}
    (folder / "compare.json").write_text(summary.comparison_json(found), encoding="utf-8")
    (folder / "compare.md").write_text(markdown(document), encoding="utf-8")
    arrow.write_frame(found.settings, folder / "settings.csv")
    arrow.write_frame(found.runs, folder / "runs.csv")
    for plot in document.blocks(Plot):
        arrow.write_frame(sweep_plots.plotted_columns(found, plot.name), folder / f"{plot.name}.csv")
        canvas.add_note(figure := canvas.new_figure(5.5, 3.7), found.warnings)  # first, since labels avoid it
        plots.draw(plot, figure)
        images[plot.name] = folder / f"{plot.name}.svg"
        for path in (images[plot.name], folder / f"{plot.name}.pdf"):
            canvas.save(figure, path, found.warnings)
    html.write_index(document, folder / "compare.html", images)


def describe(found: Comparison, per_node: bool = False, most_rows: int | None = None) -> Document:
    """Describe a comparison. Longer tables than `most_rows` are thinned evenly, and keep the best settings."""
    each, subject = scope_of_figures(found, per_node), _subject(found.by)
    groups = found.settings.groupby(["series", "scope"], sort=False)
    findings, tables = [], []
    for at, ((series, scope), settings) in enumerate(groups, 1):
        group, best = group_name(found, series, scope), optima(found, series, scope)
        own = list(_findings(found, best, settings))
        findings += [Paragraph(f"{group}: {words}", "finding") for words in own]
        caption = [f"Time and energy{each} ({group}).", _intervals(settings), *map(text.sentence_case, own)]
        columns, first_rows = _columns(found, best, settings, most_rows or len(settings))
        id = f"settings-{at}" if groups.ngroups > 1 else "settings"
        tables.append(Table(id, columns, settings, group, caption=" ".join(caption), first_rows=first_rows))
    product, bars = objective(list(found.objectives.values())[-1])[0], _intervals(found.settings)
    maps = f" {MOST_MAPS} of {groups.ngroups:,} are shown." if groups.ngroups > MOST_MAPS else ""
    captions = {
        "map": f"Mean energy{each} over {subject}.{maps}",
        "time": f"Time{each} against {subject}. {bars}",
        "energy": f"Energy{each} against {subject}. {bars}",
        "product": f"{product.capitalize()}{each} against {subject}. {bars}",
        "pareto": f"Energy against time{each}. No setting is both faster and cheaper than those on a line. {bars}",
    }
    if CROSS not in found.by:
        del captions["map"]
    plots = [Plot(name, "sweep", (found, name), caption) for name, caption in captions.items()]
    sections = [
        Section("overview", "", [*findings, Warnings(at_level(found.warnings, "warning"))], place="opening"),
        Section("plots", "Plots", plots),
        Section("settings", "Settings", tables),
        Section("notes", "", [Paragraph(_NOTE, "note"), Warnings(at_level(found.warnings, "note"))], place="closing"),
    ]
    of_region = f" for the region {found.region}" if found.region else ""
    return Document(f"The best {subject}{of_region}{per(found.per)}", sections)


def scope_of_figures(found: Comparison, per_node: bool) -> str:
    """Say what each figure is for, as in ` per step per node of the region “solve”`."""
    words = per(found.per) + (" per node" if per_node else "")
    return f"{words} of the region “{clipped(found.region)}”" if found.region else words


def _findings(found: Comparison, best: list[Optimum], settings: pd.DataFrame) -> Iterator[str]:
    changes = zip(settings.baseline, _changes(settings, "energy"), _changes(settings, "time"), strict=True)
    effects = ["the baseline" if baseline else f"energy {energy}, time {time}" for baseline, energy, time in changes]

    def with_effect_and_ties(setting: str, tied: Sequence[str]) -> str:
        names = [clipped(setting_name(found.by, one)) for one in (setting, *tied)]
        name, *ties = (f"“{one}”" if CROSS in found.by else one for one in names)  # a pair's name holds a comma
        words = f"{name} ({effects[list(settings.setting).index(setting)]})"
        return f"{words}, tied with {text.listed(ties, _MOST_TIES)}" if ties else words

    if not best:
        yield "no setting can be called best, since they did unequal work."
    for row in best:
        if row.objective == "energy" and found.max_slowdown is not None:
            pick = with_effect_and_ties(row.best_within_slowdown, row.tied_within_slowdown)
            yield f"least energy within {found.max_slowdown:g}% of the baseline's time at {pick}."
    for row in best:
        words = f"least {objective(found.objectives[row.objective])[0]} at {with_effect_and_ties(row.best, row.tied)}"
        if row.rounds_to_separate <= _MOST_ROUNDS:
            words += f"; about {row.rounds_to_separate:.0f} rounds would separate the closest"
        yield f"{words}."


def _changes(settings: pd.DataFrame, name: str) -> list[Figure]:
    """Write each setting's change from the baseline, in per cent."""
    written = []
    percents = 100 * (settings[[f"{name}_ratio", f"{name}_ratio_low", f"{name}_ratio_high"]].to_numpy() - 1)
    for is_baseline, (change, low, high) in zip(settings.baseline, percents, strict=True):
        half = (high - low) / 2
        if is_baseline:
            words = "baseline"
        elif high - change - half > 0.05 * half:
            words = f"{change:+.0f}% ({low:+.0f} to {high:+.0f})"
        else:
            words = f"{change:+.1f} ± {half:.1f}%" if half > 0 else f"{change:+.1f}%"
        written.append(Figure(words, change, low, high))
    return written


def _mean(value: float, low: float, high: float) -> Figure:
    return figures.bounded(value, low, high) if high > low else figures.rounded(value, value / 300)


def _columns(found: Comparison, best: list[Optimum], rows: pd.DataFrame, most: int) -> tuple[list[Column], list[int]]:
    """Return the columns of a table of settings, and the positions of the baseline and the best ones."""
    picks = [(row.best, row.objective) for row in best]
    if found.max_slowdown is not None:
        within = f"within {found.max_slowdown:g}%"
        picks = [(row.best_within_slowdown, within) for row in best if row.objective == "energy"] + picks
    pinned = rows.baseline | rows.setting.isin([setting for setting, _ in picks])
    if len(rows) > most:
        rows = rows[pinned | (np.arange(len(rows)) % math.ceil(len(rows) / (most - pinned.sum())) == 0)]
    best_for = [", ".join(what for setting, what in picks if setting == own) for own in rows.setting]
    columns = [
        Column(CROSS.join(headings(found.by)), list(map(Name, rows.setting))),
        Column("Energy change", _changes(rows, "energy")),
        Column("Time change", _changes(rows, "time"), "", USEFUL),
        Column(f"{list(found.objectives)[-1]} change", _changes(rows, "product"), "", USEFUL),
        Column("Best for", best_for, "", USEFUL),
        Column("Energy", list(map(_mean, rows.energy_j, rows.energy_low_j, rows.energy_high_j)), "J"),
        Column("Time", list(map(_mean, rows.time_s, rows.time_low_s, rows.time_high_s)), "s"),
        Column("Runs", list(map(figures.number, rows.runs))),
        Column("Pareto-optimal", ["yes" if optimal else "" for optimal in rows.pareto], "", USEFUL),
        Column("Clock", list(map(figures.number, rows.achieved_mhz)), "MHz", USEFUL),
        Column("Throttled", [figures.number(share, ".0%") for share in rows.throttled_share], "", USEFUL),
    ]
    return columns, np.flatnonzero(pinned[rows.index]).tolist()


def _intervals(settings: pd.DataFrame) -> str:
    repeated = settings.groupby(["series", "scope"]).runs.max() > 1
    if repeated.all():
        return "Intervals are 95%, of the mean."
    once = "each setting ran only once, any interval covers only the measurement."
    return f"Intervals are 95%, of the mean. Where {once}" if repeated.any() else f"Since {once}"


def statistics(found: Comparison) -> Iterator[str]:
    """Say, for a paper's methods, how often the settings ran and how they were compared."""
    counted, runs = found.runs[found.runs.failed.isna()], found.settings.runs
    often = "once" if runs.max() == 1 else methods.extent(runs, "times")
    if (rounds := counted["round"].nunique()) > 1:
        often += f", in {rounds:,} rounds"
    yield f"Each of {text.count(counted.setting.nunique(), 'setting')} of the {_subject(found.by)} ran {often}."
    if failed := len(found.runs) - len(counted):
        yield f"{text.count(failed, 'further run')} failed or could not be compared, and did not count."
    yield _intervals(found.settings)
    if runs.max() > 1:
        yield (
            "The mean's interval is Student's on the logarithms, and no setting's spread is taken to be below that "
            "pooled over its series. Settings are tied if the interval of their ratio includes 1, with no correction "
            "for multiple comparisons."
        )


def group_name(found: Comparison, series: object, scope: object) -> str:
    """Name a scope, and its series if there are several."""
    every, name = [str(one) for one in found.settings.series.unique()], _SCOPES[str(scope)]
    return f"{name}, {labels(every, 40)[every.index(str(series))]}" if len(every) > 1 else name


def _quantity(name: str) -> tuple[str, str]:
    """Split a tag or a column, such as `memory_mhz` or `Cap (W)`, into words and a unit."""
    if name.lower() in _NAMES:
        return _NAMES[name.lower()]
    if stated := re.fullmatch(r"(.+?) *[(\[](\w+)[)\]]", name):
        return clipped(stated[1], 30), clipped(stated[2], 8)
    if not name.islower():  # such as a variable of the environment
        return clipped(name, 30), ""
    stem, _, last = name.rpartition("_")
    words, unit = (stem, _UNITS[last]) if stem and last in _UNITS else (name, "")
    return clipped(words.replace("_", " ").capitalize(), 30), unit


def headings(by: str) -> list[str]:
    """Name each swept setting as an axis does, as in `Clock (MHz)`."""
    return [f"{words} ({unit})" if unit else words for words, unit in map(_quantity, by.split(CROSS))]


def _subject(by: str) -> str:
    """Name the swept settings within a sentence, as in `clock and power cap`."""
    return " and ".join(_in_sentence(_quantity(name)[0]) for name in by.split(CROSS))


def setting_name(by: str, setting: str) -> str:
    """Write a setting so that it stands by itself, as in `900 MHz, batch 32`."""
    values = setting.split(CROSS, by.count(CROSS))
    if set(values) == {"default"}:
        return "defaults" if len(values) > 1 else "default"
    return ", ".join(
        f"{value} {unit}" if unit and not math.isnan(number(value)) else f"{_in_sentence(words)} {value}"
        for (words, unit), value in zip(map(_quantity, by.split(CROSS)), values, strict=False)
    )


def _in_sentence(words: str) -> str:
    """Drop the capital of an ordinary word, and keep those of a name such as OMP_NUM_THREADS."""
    return words.lower() if words[1:].islower() else words


def objective(exponents: tuple[float, float]) -> tuple[str, str]:
    """Name E^alpha t^beta and its unit, as in `energy × time²` and `J·s²`."""
    marks = {1.0: "", 2.0: "²", 3.0: "³"}
    bases = zip(("energy", "time"), ("J", "s"), exponents, strict=True)
    factors = [(word, unit, marks.get(power, f"^{power:g}")) for word, unit, power in bases if power]
    return " × ".join(word + mark for word, _, mark in factors), "·".join(unit + mark for _, unit, mark in factors)
