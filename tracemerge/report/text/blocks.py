"""The parts of a printed report, which the terminal and Markdown each lay out in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tracemerge.model.codes import Level
from tracemerge.model.errors import Caveat

# For outputs that cannot encode these.
ASCII = {"±": "+/-", "µ": "u", "–": "-", "…": "...", "“": '"', "”": '"', "×": "x", "�": "?"}


@dataclass(frozen=True)
class Line:
    text: str
    role: Literal["title", "fact", "finding", "note", "warning", "command"] = "fact"


@dataclass(frozen=True)
class Row:
    name: str
    cells: Mapping[str, str]  # by heading
    depth: int = 0
    pinned: bool = False  # a page shows it before the other rows are asked for


@dataclass(frozen=True)
class Listing:
    heading: str
    rows: list[Row]
    optional: tuple[str, ...] = ()  # headings to drop on a narrow screen, in this order


Section = list[Line | Listing]


def caveat_line(level: Level, code: str, message: str) -> Line:
    return Line(f"[{code}] {message}", "warning") if level == "warning" else Line(f"Note [{code}] {message}", "note")


def warning_lines(warnings: Sequence[Caveat]) -> list[Line]:
    return [caveat_line(caveat.level, caveat.code, caveat.message) for caveat in warnings]
