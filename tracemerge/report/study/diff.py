"""A difference, for people and for scripts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.export import arrow
from tracemerge.model.comparison import LESS, MORE, RUN, UNCLEAR, Difference
from tracemerge.report.study import files
from tracemerge.report.text import markdown
from tracemerge.report.text.blocks import Line, Listing, Row, Section, warning_lines
from tracemerge.report.views.wording import clipped, one_of, path_name

TOP, _PAGE_ROWS = 15, 1000
_MOST_OF = 0.8
_OPTIONAL = ("Idle change J", "Work change J", "Due to power J", "Due to time J", "A J", "B J")
COVERS = {
    "requests": "the time from the first request to the last, without the client's start-up",
    "prefill": "prefill alone, with its part of the idle energy",
    "decode": "decode alone, with its part of the idle energy",
    "steps": "the steps after the warm-up, without the program's start-up",
    "traced": "work plus idle in the traced time",
    "program": "the whole program, with its start-up",
    "recorded": "the whole recording",
}


def write(found: Difference, folder: Path) -> None:
    (folder / "diff.json").write_text(as_json(found), encoding="utf-8")
    (folder / "diff.md").write_text(markdown.of(sections(found)), encoding="utf-8")
    files.write_csv(found.rows, folder / "diff.csv")
    files.write_page(sections(found, _PAGE_ROWS), folder / "diff.html")


def as_json(found: Difference) -> str:
    about = {"per": found.per, "covers": found.covers, "comparable": not found.unlike, "renamed": found.renamed}
    return files.as_json(found.warnings, a=found.sources[0], b=found.sources[1], **about, rows=found.rows)


def sections(found: Difference, top: int = TOP) -> list[Section]:
    rows = found.rows
    total: Any = next(rows.itertuples())
    runs = [text.count(count, "run") for count in (total.a_runs, total.b_runs)]
    decisive, others = files.by_weight(found.warnings)
    opening: Section = [
        Line(_headline(found, total), "title"),
        *warning_lines(decisive),
        *(line for scope in ("region", "kernel") if not found.unlike for line in _changed_most(rows, scope)),
        Line(f"A: {runs[0]}, {_some(found.sources[0])}. B: {runs[1]}, {_some(found.sources[1])}."),
        _listing("Scope", rows.head(1)),
        Line(covers(found), "note"),
        *(
            Line(f"B's region “{clipped(b)}” is compared as A's “{clipped(a)}”.", "note")
            for a, b in found.renamed[:TOP]
        ),
    ]
    parts = [_listed(rows[rows.scope == scope], scope, top) for scope in ("region", "kernel")]
    note = Line(
        "Changes are B minus A, with 95% intervals. The total and regions count work plus idle. "
        "A change is due in part to running longer or shorter, and in part to drawing more or less power.",
        "note",
    )
    return [opening, *filter(None, parts), [note, *warning_lines(others)]]


def _changed_most(rows: pd.DataFrame, scope: str) -> Iterator[Line]:
    """Name the largest clear change. Of regions, that is the innermost which still holds most of it."""
    clear = list(rows[(rows.scope == scope) & (rows.verdict != UNCLEAR)].itertuples())
    if most := max((abs(_change_j(row)) for row in clear), default=0):
        top: Any = max(clear, key=lambda row: abs(_change_j(row)))
        holding: list[Any] = [row for row in clear if _change_j(row) / _change_j(top) >= _MOST_OF]
        row = max((row for row in holding if row.path[: len(top.path)] == top.path), key=lambda row: len(row.path))
        how = _percent(row) if row.verdict in (LESS, MORE) else row.verdict
        joules = _signed(_change_j(row), np.fmax((row.high_j - row.low_j) / 2, most / 100))
        yield Line(f"The {scope} that changed most is “{path_name(row.path)}”: {joules} J, {how}.", "finding")


def _change_j(row: Any) -> float:
    """Give the change, also of a row that one side lacks."""
    return float(np.nan_to_num(row.b_cost_j) - np.nan_to_num(row.a_cost_j))


def covers(found: Difference) -> str:
    words = f"The total covers {' or '.join(COVERS[name] for name in found.covers)}."
    if found.per not in (None, RUN):
        words += f" All figures are per {one_of(str(found.per))}."
        words += " Regions and kernels are those of the whole run, with any warm-up." * (len(found.rows) > 1)
    return words


def _some(sources: tuple[str, ...]) -> str:
    return "such as " * (len(sources) > 1) + sources[0]


def _headline(found: Difference, total: Any) -> str:
    energy = f"energy per {one_of(found.per)}" if found.per else "energy"
    if found.unlike:
        return f"Cannot tell whether B uses less {energy} than A: the runs are not alike"
    unknown = "" if total.spread_known else "; the spread between runs is unknown"
    if total.verdict not in (LESS, MORE):
        return f"Cannot tell whether B uses less {energy} than A: {_percent(total)}{unknown}"
    return f"B uses {total.verdict} {energy} than A: {_percent(total)}{unknown}"


def largest(rows: pd.DataFrame, top: int) -> pd.DataFrame:
    """Select the largest changes, the clear ones first."""
    size = (rows.b_cost_j.fillna(0) - rows.a_cost_j.fillna(0)).abs()
    return rows.iloc[np.lexsort((-size, rows.verdict == UNCLEAR))[:top]]


def _listed(rows: pd.DataFrame, scope: str, top: int) -> Section:
    shown: Section = [_listing(scope.title(), largest(rows, top))]
    more = [Line(f"and {text.count(len(rows) - top, f'more {scope}')}", "note")] if len(rows) > top else []
    return [*shown, *more] if len(rows) else []


def _signed(value: float, half: float) -> str:
    written = text.rounded(abs(value), half)
    return written if pd.isna(value) or not written.strip("0.,") else "+-"[value < 0] + written


def _percent(row: Any) -> str:
    half = (row.high_percent - row.low_percent) / 2
    if row.low_percent < -100:  # no more than all can be saved, so the interval is lopsided
        return f"{_signed(row.change_percent, min(half, 30))}% (-100 to {_signed(row.high_percent, half)})"
    return "–" if pd.isna(half) else f"{_signed(row.change_percent, half)} ± {text.rounded(half, half)}%"


def cells(row: Any, has_idle: bool = False) -> dict[str, str]:
    one_sided = pd.isna(row.change_j)
    half = abs(_change_j(row)) / 100 if one_sided else (row.high_j - row.low_j) / 2
    unsure = row.verdict in (LESS, MORE) and not row.spread_known
    found = {
        "Change J": _signed(_change_j(row), half),
        "Change": _percent(row),
        "Verdict": row.verdict + " (spread unknown)" * unsure,
        "A J": text.rounded(row.a_cost_j, half),
        "B J": text.rounded(row.b_cost_j, half),
        "Due to time J": _signed(row.from_time_j, half),
        "Due to power J": _signed(row.from_power_j, half),
    }
    if has_idle:
        found["Work change J"] = _signed(row.b_work_j - row.a_work_j, half)
        found["Idle change J"] = _signed(row.b_idle_j - row.a_idle_j, half)
    return found


def _listing(heading: str, rows: pd.DataFrame) -> Listing:
    has_idle = bool((rows.b_idle_j - rows.a_idle_j).notna().any())
    every: list[Any] = list(rows.itertuples())
    return Listing(
        heading, [Row(arrow.path_text(row.path) or "Total", cells(row, has_idle)) for row in every], _OPTIONAL
    )
