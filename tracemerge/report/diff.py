"""The report of a difference between two sets of runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tracemerge import text
from tracemerge.export import arrow, summary
from tracemerge.model.comparison import LESS, MORE, NODE, PARTS, REMAINDER, RUN, TOTAL, UNCLEAR, USUAL_STEP, Difference
from tracemerge.model.confidence import FLOOR
from tracemerge.model.errors import at_level
from tracemerge.model.result import Result
from tracemerge.model.schema.table import RegionPath
from tracemerge.report import figures, methods
from tracemerge.report.document import (
    DETAIL,
    USEFUL,
    Block,
    Column,
    Document,
    Figure,
    Name,
    Paragraph,
    Plot,
    Section,
    Span,
    Table,
    Warnings,
)
from tracemerge.report.names import labels, one_line, per
from tracemerge.report.render import html
from tracemerge.report.render.text import markdown

TOP, _PAGE_ROWS = 15, 1000
_MOST_NAMED = 3  # kernels or steps, in a sentence
_LEAST_PLAIN_J = 0.1  # less is written with a prefix
_WHERE = {"gpu": "on its GPUs", "node": "on the whole node", "cpu": "on its CPUs", "memory": "in its memory"}
_TOTALS = {"gpu": "GPUs", "node": "Whole node", "cpu": "CPUs", "memory": "Memory"}
_TITLES = {"region": "Regions", "module": "Modules", "operator": "Operators", "family": "Families", "kernel": "Kernels"}
COVERS = {
    "calls": "the calls in a loop, idle power included",
    "requests": "the time from the first request to the last, without the client's start-up",
    "prefill": "prefill alone, with its part of the idle energy",
    "decode": "decode alone, with its part of the idle energy",
    "steps": "the steps after the warm-up, without the program's start-up",
    "traced": "work plus idle in the traced time",
    "program": "the whole program, with its start-up",
    "recorded": "the whole recording",
}


class Change(NamedTuple):
    """A row of `Difference.rows`."""

    scope: str
    path: RegionPath
    verdict: str
    spread_known: bool
    a_runs: int
    b_runs: int
    a_cost_j: float
    b_cost_j: float
    change_j: float
    low_j: float
    high_j: float
    change_percent: float
    low_percent: float
    high_percent: float
    from_time_j: float
    from_power_j: float

    @property
    def half_width_j(self) -> float:
        """What decides the digits."""
        return max((self.high_j - self.low_j) / 2, abs(self.change_j) / 100)


def write(found: Difference, folder: Path) -> None:
    (folder / "diff.json").write_text(summary.difference_json(found), encoding="utf-8")
    (folder / "diff.md").write_text(markdown(describe(found)), encoding="utf-8")
    arrow.write_frame(found.rows, folder / "diff.csv")
    html.write_index(describe(found, _PAGE_ROWS), folder / "diff.html", images={})


def joule_unit(joules: float) -> tuple[str, float]:
    """Name the unit for figures of this size, as mJ may be for a token, and give the joules that it stands for."""
    prefix, scale = text.prefix(joules) if 0 < joules < _LEAST_PLAIN_J else ("", 1)
    return f"{prefix}J", scale


def _in_unit(found: Difference, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Give rows in the unit that suits the total, and name that."""
    unit, scale = joule_unit(found.rows.a_cost_j.iloc[0])
    return rows.assign(**{name: rows[name] / scale for name in rows.columns if name.endswith("_j")}), unit


def describe(found: Difference, top: int = TOP) -> Document:
    scaled, unit = _in_unit(found, found.rows)
    rows = figures.typed_rows(Change, scaled)
    total, each, interval = rows[0], per(found.per), "with 95% intervals"
    if not total.spread_known:
        interval += " that leave out the spread between runs, since each side ran once"
    unlike = " The sides are not alike, so no change is a saving or a loss." if found.unlike else ""
    totals = found.rows[~found.rows.scope.isin(PARTS)]
    names = {TOTAL: _TOTALS[found.scope], NODE: _TOTALS[NODE], USUAL_STEP: "Without outlying steps"}
    table = _table(found, "total", Column("Scope", [Name(names[scope]) for scope in totals.scope]), totals, totals)
    of_time, of_power = (_with_sign(joules, total.half_width_j) for joules in (total.from_time_j, total.from_power_j))
    split = f"Of the change {_WHERE[found.scope]}, {of_time} {unit} is due to time and {of_power} {unit} to power."
    opening: list[Block] = [
        Warnings(at_level(found.warnings, "warning")),
        *(Paragraph(words, "finding") for words in _outlying_steps(found, rows)),
        *(Paragraph(words, "finding") for words in _findings(found, rows, unit)),
        Paragraph(f"A: {_runs(total.a_runs, found.sources[0])}. B: {_runs(total.b_runs, found.sources[1])}."),
        replace(table, caption=f"Mean energy{each} of A and B, {interval}.{unlike}"),
        Paragraph(split, "note"),
        *(Paragraph(words, "note") for words in _coverage(found)),
        Plot("total", "sides", found, f"Each run's energy{each} {_WHERE[found.scope]}, and each side's mean.{unlike}"),
    ]
    sections = [
        _changes(found, scope, top, f"The largest changes in energy{each} from A to B by {scope}, {interval}.{unlike}")
        for scope in PARTS
    ]
    note = "Changes are B minus A, with 95% intervals."
    if len(totals) < len(rows):
        note += (
            f" Each table adds up to the total with its {REMAINDER}, such as idle time, but modules and regions "
            "include those inside them. Regions count work plus idle."
        )
    closing: list[Block] = [Paragraph(note, "note"), Warnings(at_level(found.warnings, "note"))]
    return Document(
        _verdict(found, total, next((row for row in rows if row.scope == NODE), None)),
        [Section("overview", "", opening, place="opening"), *sections, Section("notes", "", closing, place="closing")],
    )


def _verdict(found: Difference, total: Change, node: Change | None) -> str:
    energy, where = f"energy{per(found.per)}", _WHERE[found.scope]
    if found.unlike:
        return f"Cannot tell whether B uses less {energy} than A: the runs are not alike"
    lead = f"B uses {total.verdict}" if total.verdict in (LESS, MORE) else "Cannot tell whether B uses less"
    words = f"{lead} {energy} than A {where}: {_percent(total)}"
    if node and node.verdict == total.verdict:
        words += f", and {_WHERE[NODE]}: {_percent(node)}"
    elif node and node.verdict in (LESS, MORE):
        words += f", but it uses {node.verdict} {_WHERE[NODE]}: {_percent(node)}"
        if total.verdict in (LESS, MORE):  # said first, since the terminal may wrap the rest
            words = f"The node and its {_TOTALS[found.scope]} disagree. {words}"
    elif node:
        words += f", but {_WHERE[NODE]} that is not clear: {_percent(node)}"
    return words if total.spread_known else f"{words}; the spread between runs is unknown"


def _runs(number: int, sources: Sequence[str]) -> str:
    return f"{text.count(number, 'run')}, {'such as ' if len(sources) > 1 else ''}{sources[0]}"


def _coverage(found: Difference) -> Iterator[str]:
    """Say what the figures are for, and which regions were taken for the same."""
    words = f"The total covers {' or '.join(COVERS[name] for name in found.covers)}."
    if found.per not in (None, RUN):
        words += f" All figures are{per(found.per)}."
    yield words
    for a, b in found.renamed[:TOP]:
        yield f"B's region “{one_line(b)}” is compared as A's “{one_line(a)}”."


def _outlying_steps(found: Difference, rows: Sequence[Change]) -> Iterator[str]:
    """Name the steps that lie far from the others, and give the change without them."""
    for usual in (row for row in rows if row.scope == USUAL_STEP and not found.unlike):
        clauses = [
            f"step {step['step']} of {step['side'] if usual.a_runs == usual.b_runs == 1 else one_line(step['source'])} "
            f"used {text.rounded(step['energy_j'])} J in {text.seconds(step['time_s'])}, where its usual one has "
            f"{text.rounded(step['usual_j'])} J in {text.seconds(step['usual_s'])}"
            for step in found.outliers.head(_MOST_NAMED).to_dict("records")
        ]
        if more := len(found.outliers) - len(clauses):
            clauses.append(f"{more:,} more lie far out")
        outcome = f"B uses {usual.verdict}" if usual.verdict in (LESS, MORE) else "the change is not clear"
        those = "it" if len(found.outliers) == 1 else "those"
        yield f"{text.sentence_case('; '.join(clauses))}. Without {those}, {outcome}: {_percent(usual)}."


def _findings(found: Difference, rows: Sequence[Change], unit: str) -> Iterator[list[Span]]:
    """Say where the change lies, and name any larger one that is not clear."""
    why = found.explanation
    if why.culprit is not None:
        row = rows[why.culprit]
        which = "that" if len(found.outliers) else "the"
        share = f", which is {why.share:.0%} of {which} change" if 0 < why.share < 2 else ""
        words: list[Span] = [f"The {row.scope} that changed most is ", _name(row), f": {_amount(row, unit)}{share}."]
        for verb, kernels in (("went or dwindled", why.went), ("came or multiplied", why.came)):
            if kernels:
                names = text.listed((f"“{name}”" for name in labels(kernels, 60)), _MOST_NAMED)
                words.append(f" Kernels that {verb}: {names}.")
        yield words
    if why.is_idle:
        yield ["Most of the change is idle energy, drawn while the GPU had nothing to run."]
    if why.unclear is not None:
        row = rows[why.unclear]
        lead = "No part changed clearly. The most may lie" if why.culprit is None else "More may have changed"
        yield [f"{lead} in the {row.scope} ", _name(row), f": {_amount(row, unit)}. More runs or a replay would tell."]


def _name(row: Change) -> Name:
    return Name(row.path[-1], row.path[:-1])


def _amount(row: Change, unit: str) -> str:
    how = f"only in {'B' if row.b_runs else 'A'}" if min(row.a_runs, row.b_runs) == 0 else str(_percent(row))
    return f"{_with_sign(row.change_j, row.half_width_j)} {unit}, {how}"


def _changes(found: Difference, scope: str, top: int, caption: str) -> Section:
    """Show the largest changes, and then the remainder. Only the page has the groupings that explain nothing."""
    rows = found.rows[found.rows.scope == scope]
    is_small = rows[["a_cost_j", "b_cost_j"]].abs().max(axis=1) < FLOOR / 10 * found.rows.a_cost_j.iloc[0]
    rows = rows[(rows.name != REMAINDER) | ~is_small]
    largest = rows[rows.name != REMAINDER].sort_values("change_j", key=abs, ascending=False, kind="stable")
    first = (largest if top > TOP else largest[~is_small[largest.index]]).head(top)
    shown = pd.concat([first, rows[rows.name == REMAINDER]])
    if scope == "region":
        caption += " Regions count work plus idle, and include those inside them."
    title, (others, unit) = _TITLES[scope], _in_unit(found, largest.drop(first.index))
    names = Column(scope.title(), [Name(str(arrow.path_text(path))) for path in shown.path])
    table = replace(_table(found, title.lower(), names, rows, shown), caption=caption)
    if scope not in ("region", "module"):
        rest = others.change_j.sum()
        table = replace(table, others=f"The others changed by {_with_sign(rest, abs(rest) / 10)} {unit}.")
    if scope == "module" and ((rows.verdict == UNCLEAR) & (rows.low_j * rows.high_j > 0)).any() and not found.unlike:
        table = replace(table, note="A module's work may only have moved to another, such as a compiled parent.")
    plot = Plot(title.lower(), "changes", replace(found, rows=shown), f"{caption} {table.how_many}")
    culprit = found.explanation.culprit
    is_wanted = scope in ("region", "kernel") or (culprit is not None and found.rows.scope[culprit] == scope)
    return Section(title.lower(), title, [table, plot] if len(shown) else [], USEFUL if is_wanted else DETAIL)


def _with_sign(value: float, half_width: float) -> Figure:
    written = text.rounded(abs(value), half_width)
    if not math.isnan(value) and written.strip("0.,"):
        written = f"{'-' if value < 0 else '+'}{written}"
    return Figure(written, value)


def _percent(row: Change) -> Figure:
    half = (row.high_percent - row.low_percent) / 2
    if math.isnan(half) or not row.b_runs or row.path == (REMAINDER,):
        return figures.MISSING
    written = f"{_with_sign(row.change_percent, half)} ± {text.rounded(half, half)}%"
    if row.low_percent < -100:  # no more than all can be saved, so the interval is lopsided
        written = f"{_with_sign(row.change_percent, min(half, 30))}% (-100 to {_with_sign(row.high_percent, half)})"
    return Figure(written, row.change_percent, row.low_percent, row.high_percent)


def _table(found: Difference, id: str, names: Column, data: pd.DataFrame, shown: pd.DataFrame) -> Table:
    shown, unit = _in_unit(found, shown)
    rows = figures.typed_rows(Change, shown)
    digits = [row.half_width_j for row in rows]
    parts = {"Due to time": shown.from_time_j, "Due to power": shown.from_power_j}
    if (idle_j := shown.b_idle_j - shown.a_idle_j)[shown.name != REMAINDER].notna().any():
        parts |= {"Work change": shown.b_work_j - shown.a_work_j, "Idle change": idle_j}
    columns = [
        names,
        Column("Change", [_with_sign(row.change_j, row.half_width_j) for row in rows], unit),
        Column("Change", list(map(_percent, rows))),
        Column("Verdict", [row.verdict for row in rows]),
        Column("A", list(map(figures.rounded, shown.a_cost_j, digits)), unit, USEFUL),
        Column("B", list(map(figures.rounded, shown.b_cost_j, digits)), unit, USEFUL),
        *(Column(title, list(map(_with_sign, joules, digits)), unit, DETAIL) for title, joules in parts.items()),
    ]
    return Table(id, columns, data, file="diff.csv")


def statistics(found: Difference, results: Sequence[Result]) -> Iterator[str]:
    """Say, for a paper's methods, how the sides were compared."""
    (total,) = figures.typed_rows(Change, found.rows.head(1))
    yield f"The comparison rests on {text.count(total.a_runs, 'run')} of A and {text.count(total.b_runs, 'run')} of B."
    yield from _coverage(found)
    if total.spread_known:
        lone = ", where the lone run borrows the other side's spread" if min(total.a_runs, total.b_runs) == 1 else ""
        yield (
            f"Changes are B minus A. Their 95% intervals combine the spread between runs, by Welch's test{lone}, with "
            "the attribution's systematic error. They are not corrected for multiple comparisons."
        )
    else:
        yield (
            f"Changes are B minus A. Their 95% intervals cover only the measurement, at least ±{FLOOR:.0%} on each "
            f"side{', and the spread among steps' if 'steps' in found.covers else ''}, and not the spread between runs."
        )
    yield f"In each side's own figures, {methods.gain(results)}"
    yield "It scales both sides alike on one GPU, and enters a change's interval in full between GPUs."
