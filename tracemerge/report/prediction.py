"""What `whatif` prints."""

import json
from dataclasses import asdict

from tracemerge import text
from tracemerge.model.schema.about import Factors
from tracemerge.report import figures
from tracemerge.report.document import Block, Code, Document, Name, Paragraph, Section, Span, Warnings, Words
from tracemerge.report.sections.advice import REASONS, about, projection
from tracemerge.savings.scaling import CALLED, Forecast, Scaled

FORMAT = 1


def as_json(found: Forecast) -> str:
    return json.dumps(
        {"format": FORMAT, **asdict(found), "warnings": [one.stored() for one in found.warnings]}, indent=1
    )


def describe(found: Forecast, factors: Factors) -> Document:
    whole = "A step" if found.per == "step" else "The run"
    if found.low_j < 0 < found.high_j:
        change = f"change by {figures.joules(found.change_j, found.low_j, found.high_j)}, which may be either way"
    else:
        size = figures.joules(abs(found.change_j), *sorted([abs(found.low_j), abs(found.high_j)]))
        share = figures.share(abs(found.change_j), found.energy_j)
        change = f"use {size} {_direction(found.change_j)}, or {share} of its {text.rounded(found.energy_j)} J"
    time = "It would take about as long."
    if abs(found.change_s) >= found.time_s / 1000:
        time = (
            f"It would take {about(found.change_s)} {_direction(found.change_s)} than its {text.seconds(found.time_s)}."
        )
    job = projection(found.change_j, found.low_j, found.high_j, factors, per_step=found.per == "step")
    blocks: list[Block] = [
        Paragraph(time),
        Paragraph(job),
        *(Paragraph(_describe_scaling(one), "finding") for one in found.scaled),
    ]
    if found.reason:
        drawn = figures.rounded(abs(found.drawn_j), abs(found.drawn_j) / 20, "J")
        words = f"What the work draws would suggest {drawn} {_direction(found.drawn_j)}."
        blocks.append(Paragraph(f"{words} But {REASONS[found.reason]}.", "finding"))
    blocks.append(Warnings(found.warnings))
    return Document(f"{whole} would {change}", [Section("prediction", "", blocks, place="opening")])


def _direction(change: float) -> str:
    return "less" if change < 0 else "more"


def _describe_scaling(one: Scaled) -> Words:
    """Say how a name was understood."""
    if one.factor == 0:
        how = "is removed"
    elif one.kind in CALLED:
        how = f"runs {one.factor:g} times as often"
    else:
        how = f"takes {one.factor:g} times as long"
    now = figures.rounded(one.energy_j, one.energy_j / 20, "J")
    words: list[Span] = [f"The {one.kind} ", Name(one.name), f", whose work now draws {now}, {how}."]
    for kind in one.also:
        words += [f" For the {kind} of that name, write ", Code(f"{kind}:{one.name}"), "."]
    return words
