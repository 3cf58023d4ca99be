"""A comparison of settings, for people and for scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tracemerge import text
from tracemerge.model.comparison import CROSS, Comparison
from tracemerge.report.study import files, plots, wording
from tracemerge.report.text import markdown
from tracemerge.report.text.blocks import Line, Listing, Row, Section, warning_lines


def write(found: Comparison, folder: Path) -> None:
    (folder / "compare.json").write_text(as_json(found), encoding="utf-8")
    (folder / "compare.md").write_text(markdown.of(sections(found)), encoding="utf-8")
    files.write_csv(found.settings, folder / "settings.csv")
    files.write_csv(found.runs, folder / "runs.csv")
    figures = plots.write(found, folder)
    files.write_page(sections(found), folder / "compare.html", figures)


def as_json(found: Comparison) -> str:
    choices = {"by": found.by, "region": found.region, "per": found.per, "max_slowdown_percent": found.max_slowdown}
    alpha, beta = list(found.objectives.values())[-1]
    tables = {"optima": found.optima, "settings": found.settings, "runs": found.runs}
    return files.as_json(found.warnings, **choices, alpha=alpha, beta=beta, **tables)


def sections(found: Comparison) -> list[Section]:
    of_region = f" for the region {found.region}" if found.region else ""
    decisive, others = files.by_weight(found.warnings)
    picks: Section = []
    findings: Section = []
    tables: list[Section] = []
    for (series, scope), settings in found.settings.groupby(["series", "scope"], sort=False):
        label, indexed = wording.label(found, series, scope), settings.set_index("setting")
        optima: list[Any] = list(plots.optima(found, series, scope).dropna(subset="best").itertuples())
        findings += [Line(f"{label}: {_finding(found, row, indexed)}", "finding") for row in optima]
        best_for = [(row.best, row.objective) for row in optima]
        for row in (row for row in optima if row.objective == "energy" and found.max_slowdown is not None):
            pick = _described(found.by, row.best_within_slowdown, row.tied_within_slowdown, indexed)
            limit = f"within {found.max_slowdown:g}%"
            picks.append(Line(f"{label}: least energy {limit} of the baseline's time at {pick}.", "finding"))
            best_for.insert(0, (row.best_within_slowdown, limit))
        if not optima:
            findings.append(Line(f"{label}: no setting can be called best, since they did unequal work.", "finding"))
        rows = [_row(row, list(found.objectives)[-1], best_for) for row in settings.itertuples()]
        optional = ("Throttled", "Clock MHz", "Runs", "Pareto-optimal", "Best for", "Time s", "Time change")
        tables.append([Line(label, "title"), Listing(CROSS.join(wording.headings(found.by)), rows, optional)])
    title = Line(f"The best {wording.subject(found.by)}{of_region}{wording.per(found.per)}", "title")
    note = (
        "Intervals are 95%, of the mean. Changes are from the baseline. A setting is Pareto-optimal if no other is "
        "both faster and cheaper. E is energy, and t is time."
    )
    return [[title, *picks, *findings, *warning_lines(decisive)], *tables, [Line(note, "note"), *warning_lines(others)]]


def _finding(found: Comparison, optimum: Any, settings: pd.DataFrame) -> str:
    objective, _ = wording.objective(found.objectives[optimum.objective])
    words = f"least {objective} at {_described(found.by, optimum.best, optimum.tied, settings)}"
    if optimum.rounds_to_separate <= 1000:
        words += f"; about {optimum.rounds_to_separate:.0f} rounds would separate the closest"
    return words + "."


def _described(by: str, setting: str, tied: Sequence[str], settings: pd.DataFrame) -> str:
    """Give a setting, its effect and its ties. The two values of a pair are named, or they could be mistaken."""
    row: Any = settings.loc[setting]
    effect = "the baseline" if row.baseline else f"energy {_change(row, 'energy')}, time {_change(row, 'time')}"
    best, *ties = (f"“{wording.value(by, name)}”" if CROSS in by else name for name in (setting, *(tied or ())))
    return f"{best} ({effect})" + f", tied with {text.listed(ties, 6)}" * bool(ties)


def _change(row: Any, name: str) -> str:
    change, low, high = (100 * (getattr(row, f"{name}_ratio{end}") - 1) for end in ("", "_low", "_high"))
    half = (high - low) / 2
    if high - change - half > 0.05 * half:
        return f"{change:+.0f}% ({low:+.0f} to {high:+.0f})"
    return f"{change:+.1f}" + (f" ± {half:.1f}%" if half > 0 else "%")


def _figure(value: float, low: float, high: float) -> str:
    return text.bounded(value, low, high) if high > low else text.rounded(value, value / 300)


def _row(row: Any, product: str, best_for: Sequence[tuple[str, str]]) -> Row:
    own = cells(row, product, best_for)
    return Row(row.setting, own, pinned=bool(own["Best for"] or row.baseline))


def cells(row: Any, product: str = "Product", best_for: Sequence[tuple[str, str]] = ()) -> dict[str, str]:
    def change(name: str) -> str:
        return "baseline" if row.baseline else _change(row, name)

    found = {
        "Energy change": change("energy"),
        "Time change": change("time"),
        f"{product} change": change("product"),
        "Best for": ", ".join(what for setting, what in best_for if setting == row.setting),
        "Energy J": _figure(row.energy_j, row.energy_low_j, row.energy_high_j),
        "Time s": _figure(row.time_s, row.time_low_s, row.time_high_s),
        "Runs": str(row.runs),
        "Pareto-optimal": "yes" * bool(row.pareto),
    }
    if pd.notna(row.achieved_mhz):
        found["Clock MHz"] = f"{row.achieved_mhz:,.0f}"
    if pd.notna(row.throttled_share):
        found["Throttled"] = f"{row.throttled_share:.0%}"
    return found
