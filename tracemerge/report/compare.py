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
from tracemerge.model.comparison import CROSS, EITHER, GPU, NODE, Comparison, number
from tracemerge.model.errors import at_level
from tracemerge.report import figures, methods
from tracemerge.report.diff import joule_unit
from tracemerge.report.document import (
    DETAIL,
    USEFUL,
    Column,
    Document,
    Figure,
    Name,
    Paragraph,
    Plot,
    Section,
    Table,
    Warnings,
)
from tracemerge.report.names import labels, one_line, per
from tracemerge.report.render import html
from tracemerge.report.render.text import markdown

MOST_MAPS, _MOST_ROUNDS, _MOST_PARTS = 4, 1000, 12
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


def swept(found: Comparison, series: object) -> str:
    """Name the setting that one series swept."""
    return str(found.settings.by[found.settings.series == series].iloc[0])


def write(found: Comparison, folder: Path) -> None:
    from tracemerge.report.render import canvas, plots

    document, images = describe(found), {}
    (folder / "compare.json").write_text(summary.comparison_json(found), encoding="utf-8")
    (folder / "compare.md").write_text(markdown(document), encoding="utf-8")
    arrow.write_frame(found.settings, folder / "settings.csv")
    arrow.write_frame(found.runs, folder / "runs.csv")
    if len(found.parts):
        arrow.write_frame(found.parts, folder / "parts.csv")
    for plot in document.blocks(Plot):
        canvas.add_note(figure := canvas.new_figure(5.5, 3.7), found.warnings)  # first, since labels avoid it
        arrow.write_frame(plots.draw(plot, figure), folder / f"{plot.name}.csv")
        images[plot.name] = folder / f"{plot.name}.svg"
        for path in (images[plot.name], folder / f"{plot.name}.pdf"):
            canvas.save(figure, path, found.warnings)
    html.write_index(document, folder / "compare.html", images)


def describe(found: Comparison, most_rows: int | None = None) -> Document:
    """Describe a comparison. Longer tables than `most_rows` are thinned evenly, and keep the best settings."""
    each, subject = scope_of_figures(found), _subject(found.by)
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
        "time": f"Time{scope_of_figures(found, of_time=True)} against {subject}. {bars}",
        "energy": f"Energy{each} against {subject}. {bars}",
        "product": f"{product.capitalize()}{each} against {subject}. {bars}",
        "pareto": f"Energy{each} against time. No setting is both faster and cheaper than those on a line. {bars}",
    }
    if CROSS not in found.by:
        del captions["map"]
    plots = [Plot(name, "sweep", (found, name), caption) for name, caption in captions.items()]
    part_findings, part_tables = _parts(found)
    sections = [
        Section(
            "overview", "", [*findings, *part_findings, Warnings(at_level(found.warnings, "warning"))], place="opening"
        ),
        Section("plots", "Plots", plots),
        Section("settings", "Settings", tables),
        Section("parts", "Kernels and regions", part_tables),
        Section("notes", "", [Paragraph(_NOTE, "note"), Warnings(at_level(found.warnings, "note"))], place="closing"),
    ]
    return Document(f"The best {subject}{each.replace(' of the', ' for the', 1)}{_disagreement(found)}", sections)


def scope_of_figures(found: Comparison, of_time: bool = False) -> str:
    """Say what each figure is for, as in ` per step per node of the region “solve”`. No time is per node."""
    words = units(found, of_time)
    return f"{words} of the region “{one_line(found.region)}”" if found.region else words


def units(found: Comparison, of_time: bool = False) -> str:
    return per(found.per) + (" per node" if found.per_node and not of_time else "")


def _disagreement(found: Comparison) -> str:
    """Go on with the title, if what uses least on the GPUs clearly does not on the whole node."""
    least = found.optima[found.optima.objective == "energy"].dropna(subset="best")
    for series, rows in least.groupby("series", sort=False):
        by_scope = dict(zip(rows.scope, figures.typed_rows(Optimum, rows), strict=True))
        if len(by_scope) > 1 and by_scope[GPU].best not in (by_scope[NODE].best, *by_scope[NODE].tied):
            gpu, node = (_quote(swept(found, series), by_scope[scope].best) for scope in (GPU, NODE))
            where = f" in {one_line(str(series))}" if least.series.nunique() > 1 else ""
            return f": the GPUs use least at {gpu}{where}, but the whole node at {node}"
    return ""


def _energy_unit(found: Comparison) -> tuple[str, float]:
    return joule_unit(found.settings.energy_j.min())


def _quote(by: str, setting: str) -> str:
    name = one_line(setting_name(by, setting))
    return f"“{name}”" if CROSS in by else name  # a pair's name holds a comma


def _findings(found: Comparison, best: list[Optimum], settings: pd.DataFrame) -> Iterator[str]:
    by, names = settings.by.iloc[0], list(settings.setting)
    baseline = _quote(by, settings.setting[settings.baseline].iloc[0])
    unit, scale = _energy_unit(found)
    energy, time = _means(settings, "energy", "j", scale), _means(settings, "time", "s")
    energy_change, time_change = _changes(settings, "energy"), _changes(settings, "time")

    def with_effect_and_ties(setting: str, tied: Sequence[str], is_new: bool = True) -> str:
        at = names.index(setting)
        effect = f"energy {energy_change[at]} and time {time_change[at]} from the baseline, {baseline}"
        joules = f"{energy[at]} {unit}{units(found)} in {time[at]} s"
        words = _quote(by, setting)
        if is_new:
            words += f" ({joules}; {'the baseline' if settings.baseline.iloc[at] else effect})"
        return f"{words}, tied with {text.joined([_quote(by, one) for one in tied])}" if len(tied) else words

    if not best:
        yield "no setting can be called best, since the runs are not alike."
    for row in best:
        if row.objective == "energy" and found.max_slowdown is not None:
            pick = with_effect_and_ties(row.best_within_slowdown, row.tied_within_slowdown)
            yield f"least energy within {found.max_slowdown:g}% of the baseline's time at {pick}."
    for at, row in enumerate(best):
        pick = with_effect_and_ties(row.best, row.tied, is_new=all(row.best != one.best for one in best[:at]))
        words = f"least {objective(found.objectives[row.objective])[0]} at {pick}"
        if row.rounds_to_separate <= _MOST_ROUNDS:
            words += f"; about {row.rounds_to_separate:.0f} rounds would separate the closest"
        yield f"{words}."


def _parts(found: Comparison) -> tuple[list[Paragraph], list[Table]]:
    """Describe what a setting of its own for each kernel or region would save on the GPUs."""
    findings, tables = [], []
    unit, scale = _energy_unit(found)
    for at, ((series, part), rows) in enumerate(found.parts.groupby(["series", "part"], sort=False), 1):
        by, group, clear = swept(found, series), group_name(found, series, GPU), rows[rows.counts]
        overall = next(row.best for row in optima(found, series, GPU) if row.objective == "energy")
        if len(clear):
            own = found.settings[(found.settings.series == series) & (found.settings.scope == GPU)]
            saving = figures.bounded(clear.saving_j.sum(), clear.low_j.sum(), clear.high_j.sum(), unit, scale)
            share = saving.value / own.energy_j[own.setting == overall].iloc[0]
            named = zip(labels([path[-1] for path in clear.path], 40), clear.best, strict=True)
            picks = text.listed((f"“{name}” at {_quote(by, best)}" for name, best in named), 3)
            added = f"change the time by {'+' if clear.added_s.sum() > 0 else ''}{text.seconds(clear.added_s.sum())}"
            words = (
                f"{group}: a {_subject(by)} of its own for {text.count(len(clear), str(part))} ({picks}) would save "
                f"{saving}{units(found)} ({share:.1%}) over {_quote(by, overall)} for all, and {added}, "
                "if switching cost nothing."
            )
            findings.append(Paragraph(words, "finding"))
        shown, each = rows.head(_MOST_PARTS), f"{unit}{units(found)}"
        savings = (shown[name] / scale for name in ("saving_j", "low_j", "high_j"))
        columns = [
            Column(str(part).title(), [Name(str(arrow.path_text(path))) for path in shown.path]),
            Column("Best", [_quote(by, setting) for setting in shown.best]),
            Column("Saving", list(map(_mean, *savings)), each),
            Column("Tied with", [", ".join(tied) for tied in shown.tied], "", USEFUL),
            Column("Energy", list(map(figures.rounded, shown.energy_j / scale)), each, USEFUL),
            Column("Added time", list(map(figures.seconds, shown.added_s)), "", USEFUL),
        ]
        caption = f"Each {part}'s {_subject(by)} of least energy ({group}), and its saving over {_quote(by, overall)}."
        importance = USEFUL if len(clear) else DETAIL
        title = f"{group}: each {part} by itself"
        tables.append(
            Table(f"parts-{at}", columns, rows, title, caption=caption, file="parts.csv", importance=importance)
        )
    return findings, tables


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


def _means(rows: pd.DataFrame, name: str, unit: str, scale: float = 1) -> list[Figure]:
    return list(map(_mean, *(rows[f"{name}{end}_{unit}"] / scale for end in ("", "_low", "_high"))))


def _columns(found: Comparison, best: list[Optimum], rows: pd.DataFrame, most: int) -> tuple[list[Column], list[int]]:
    """Return the columns of a table of settings, and the positions of the baseline, the best and the tied ones."""
    picks = [(row.best, row.tied, row.objective) for row in best]
    if found.max_slowdown is not None:
        within = f"within {found.max_slowdown:g}%"
        picks[:0] = [(r.best_within_slowdown, r.tied_within_slowdown, within) for r in best if r.objective == "energy"]
    pinned = rows.baseline | rows.setting.isin([name for setting, tied, _ in picks for name in (setting, *tied)])
    if len(rows) > most:
        rows = rows[pinned | (np.arange(len(rows)) % math.ceil(len(rows) / max(most - pinned.sum(), 1)) == 0)]
    best_for = [", ".join(what for setting, _, what in picks if setting == own) for own in rows.setting]
    tied_for = [", ".join(what for _, tied, what in picks if own in tied) for own in rows.setting]
    unit, scale = _energy_unit(found)
    columns = [
        Column(CROSS.join(headings(rows.by.iloc[0])), list(map(Name, rows.setting))),
        Column("Energy change", _changes(rows, "energy")),
        Column("Time change", _changes(rows, "time")),
        Column("Best for", best_for),
        Column("Tied for", tied_for),
        Column(f"{list(found.objectives)[-1]} change", _changes(rows, "product"), "", USEFUL),
        Column("Energy", _means(rows, "energy", "j", scale), f"{unit} per node" if found.per_node else unit),
        Column("Time", _means(rows, "time", "s"), "s"),
        Column("Runs", list(map(figures.number, rows.runs)), "", USEFUL),
        Column("Pareto-optimal", ["yes" if optimal else "" for optimal in rows.pareto], "", USEFUL),
        Column("Clock", list(map(figures.number, rows.achieved_mhz)), "MHz", USEFUL),
        Column("Throttled", [figures.number(share, ".0%") for share in rows.throttled_share], "", USEFUL),
    ]
    is_best = rows.baseline | rows.setting.isin([setting for setting, _, _ in picks])
    return columns, [*np.flatnonzero(is_best).tolist(), *np.flatnonzero(pinned[rows.index] & ~is_best).tolist()]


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
    settings = len(found.settings.drop_duplicates(["by", "setting"]))
    yield f"Each of {text.count(settings, 'setting')} of the {_subject(found.by)} ran {often}."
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
        return one_line(stated[1], 30), one_line(stated[2], 8)
    if not name.islower():  # such as a variable of the environment
        return one_line(name, 30), ""
    stem, _, last = name.rpartition("_")
    words, unit = (stem, _UNITS[last]) if stem and last in _UNITS else (name, "")
    return one_line(words.replace("_", " ").capitalize(), 30), unit


def headings(by: str) -> list[str]:
    """Name each swept setting as an axis does, as in `Clock (MHz)`."""
    return [f"{words} ({unit})" if unit else words for words, unit in map(_quantity, by.split(CROSS))]


def _subject(by: str) -> str:
    """Name the swept settings within a sentence, as in `clock and power cap`."""
    words = (" and ".join(_in_sentence(_quantity(name)[0]) for name in one.split(CROSS)) for one in by.split(EITHER))
    return EITHER.join(dict.fromkeys(words))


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
