"""What to change, and what that would save."""

from dataclasses import replace

from tracemerge import text
from tracemerge.model.result import has_foreign_load, work_plus_idle
from tracemerge.model.schema.about import Factors
from tracemerge.model.schema.savings import ADVICE, HALVED, AdviceRow, HalvedRow
from tracemerge.report import figures
from tracemerge.report.document import (
    DETAIL,
    ESSENTIAL,
    FOREMOST,
    Code,
    Column,
    Importance,
    Name,
    Paragraph,
    Section,
    Table,
    Words,
    with_code,
)
from tracemerge.report.sections import Run
from tracemerge.totals.headline import J_PER_KWH

_MOST_PRINTED = 3
# Why a change in some work's energy is not the change in what that work draws, by the model's name for the reason.
REASONS = {
    "power_cap": "at its power cap the GPU trades clock for power, so joules follow time",
    "host": "the host sets the pace there, and the GPU draws idle power while it waits",
    "overlap": "that work runs beside other work",
    "ranks": "the processes wait for one another",
}


def advice(run: Run) -> Section:
    result, rows = run.result, ADVICE.rows(run.result.advice)
    if not (len(result.sampled) or rows):
        return Section("advice", "", [])
    caution = [Paragraph(_misleading(run, row), "finding") for row in HALVED.rows(result.halved.head(1))]
    if not rows:
        why = "no known waste recurs that costs 2% of the energy"
        if has_foreign_load(result):
            why = "the GPU drew too much that the trace does not explain"
        nothing = Paragraph(f"There is no advice: {why}.", "note")
        return Section("advice", "", [*caution, nothing], ESSENTIAL, "closing")
    blocks = [Paragraph("What to change", "title")]
    blocks += [_advice(run, row, FOREMOST if number < _MOST_PRINTED else DETAIL) for number, row in enumerate(rows)]
    diff = Code("tracemerge diff BEFORE AFTER" + (" --per step" if len(result.steps) else ""))
    alone = "Each saving is for that change alone. " if len(rows) > 1 else ""
    words: Words = [f"{alone}To confirm one, merge a run with the change and use ", diff, "."]
    brief: Words = ["Savings do not add up. " if alone else "", "Confirm with ", diff, "."]
    blocks.append(Paragraph(words, "note", FOREMOST, brief=brief))
    return Section("advice", "", [*blocks, *caution], FOREMOST, "closing")


def _advice(run: Run, row: AdviceRow, importance: Importance) -> Paragraph:
    steps = run.result.steps[~run.result.steps.skipped]
    whole_j = work_plus_idle(steps).mean() if len(steps) else run.totals.total_j
    saving = figures.joules(row.saving_j, row.low_j, row.high_j)
    faster = f", and {about(row.saving_s)}" if row.saving_s > 0 else ""
    sentences = [
        f"That should save {saving}{_a_step(run)}, or {figures.share(row.saving_j, whole_j)}{faster}.",
        projection(row.saving_j, row.low_j, row.high_j, run.result.about.get("factors", {}), per_step=len(steps) > 0),
    ]
    brief = [f"{row.seen} ", *with_code(row.remedy), " ", " ".join(filter(None, sentences))]
    bar = replace(saving, text=f"{saving}{_a_step(run)}")
    return Paragraph([*brief, " ", *with_code(row.check)], "finding", importance, brief=brief, bar=bar)


def halving(run: Run) -> Table:
    """Set what halving a family's time would save beside what its energy suggests, where the two differ."""
    rows = HALVED.rows(run.result.halved)
    savings = [figures.bounded(row.saving_j, row.low_j, row.high_j) for row in rows]
    columns = [
        Column("Family", [Name(row.name) for row in rows]),
        Column("Half its energy", [figures.rounded(row.drawn_j, row.drawn_j / 20) for row in rows], "J", bars=True),
        Column("Predicted saving", savings, "J", hint="With 95% bounds.", bars=True),
    ]
    why = "; ".join(dict.fromkeys(REASONS[row.reason] for row in rows))
    about = f"{'Figures are for one step. ' if _a_step(run) else ''}The two differ because {why}."
    return Table("halved", columns, run.result.halved, "What if a family took half the time", about, importance=DETAIL)


def _misleading(run: Run, row: HalvedRow) -> Words:
    saving = figures.joules(row.saving_j, row.low_j, row.high_j)
    return [
        f"What work draws is not what a change saves here, since {REASONS[row.reason]}. Halving the family {row.name} "
        f"would save {saving}{_a_step(run)}, and not the {figures.rounded(row.drawn_j, row.drawn_j / 20, 'J')} that "
        "the tables suggest. ",
        Code("tracemerge whatif"),
        " predicts other changes.",
    ]


def about(seconds: float) -> str:
    """Write a predicted time, which has no bounds, to two digits."""
    return text.seconds(float(f"{abs(seconds):.2g}"))


def _a_step(run: Run) -> str:
    return " a step" if len(run.result.steps) else ""


def projection(joules: float, low_j: float, high_j: float, factors: Factors, *, per_step: bool) -> str:
    """Say what the energy of a step comes to over a whole job, or that of a run in money. Without factors, nothing."""
    steps = factors.get("total_steps")
    if (per_step and not steps) or not factors:
        return ""
    kwh = (steps or 1) * factors.get("pue", 1) / J_PER_KWH * (-1 if joules < 0 else 1)

    def amount(each: float) -> str:
        return text.bounded(joules * kwh * each, *sorted([low_j * kwh * each, high_j * kwh * each]))

    parts = [f"{amount(1)} kWh" + (f" at a PUE of {factors['pue']:g}" if "pue" in factors else "")]
    if "price" in factors:
        parts.append(f"a cost of {amount(factors['price'])}")
    if "carbon" in factors:
        parts.append(f"{amount(factors['carbon'] / 1000)} kg of CO2e")
    return f"{f'Over {steps:,.0f} steps that' if steps else 'That'} is {', and '.join(parts)}."
