"""What a report says, as data. All text here is plain, and each renderer escapes it in its own way."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal, TypeVar

import pandas as pd

from tracemerge.model.errors import Caveat
from tracemerge.report.moments import Moment
from tracemerge.report.names import path_name


class Importance(IntEnum):
    """How soon a reader needs a section, a block or a column."""

    FOREMOST = 0  # advice, or what the user gave an input or an option for. One screen finds room for it first
    ESSENTIAL = 1  # it answers the question that the inputs ask
    USEFUL = 2  # `report`, Markdown and a paper have it too; a column, only if there is room
    DETAIL = 3  # only the page has it


FOREMOST, ESSENTIAL, USEFUL, DETAIL = Importance


@dataclass(frozen=True)
class Code:
    """A command or an option within a sentence."""

    text: str

    def __str__(self) -> str:
        return f"`{self.text}`"


@dataclass(frozen=True)
class Name:
    """A name from the user's files, of any length. A table cuts it to fit, and a sentence quotes it."""

    text: str
    parents: tuple[str, ...] = ()  # the regions or modules that hold it, from the root down
    full: str = ""  # a longer form, which a page shows on a click

    def __str__(self) -> str:
        return f"“{path_name((*self.parents, self.text))}”"


@dataclass(frozen=True)
class Figure:
    """A number, and how it is written. `figures` has functions that make them."""

    text: str
    value: float = math.nan
    low: float = math.nan  # the ends of its 95% interval, if it has one
    high: float = math.nan
    unresolved: bool = False
    by_replay: bool = False  # it is resolved only thanks to a replay
    is_share: bool = False  # `value` is a part of 1, which a page draws as a bar
    note: str = ""  # why it is not as wrong as it may look. Every form prints that once, near the figure
    moment: Moment | None = None  # the step or request that it numbers, which a page links to its timeline

    def __str__(self) -> str:
        return self.text


Cell = Figure | Name | str
Span = str | Code | Name | Figure
Words = str | Sequence[Span]


def spans(words: Words) -> Sequence[Span]:
    return [words] if isinstance(words, str) else words


def figure_notes(figures: Iterable[Figure]) -> list[str]:
    return list(dict.fromkeys(figure.note for figure in figures if figure.note))


@dataclass(frozen=True)
class Paragraph:
    """One or more sentences. A `note` says how to read the figures, and a `quote` is for the reader to copy."""

    words: Words
    role: Literal["title", "fact", "finding", "note", "warning", "command", "quote"] = "fact"
    importance: Importance = ESSENTIAL
    topic: str = ""  # a word to set before it
    brief: Words = ""  # a shorter form, for one screen
    bar: Figure | None = None  # a page draws it beside the words, on one scale with the others of its section

    def __str__(self) -> str:
        return "".join(map(str, spans(self.words)))


@dataclass(frozen=True)
class Fact:
    """A headline figure."""

    label: str
    figure: Figure
    unit: str  # of the figure's unrounded values
    remark: str
    parts: Sequence["Fact"] = ()  # that add up to it


@dataclass(frozen=True)
class Facts:
    facts: Sequence[Fact]
    caption: str  # for a paper, where they are a table
    importance: Importance = ESSENTIAL

    @property
    def figures(self) -> list[Figure]:
        return [fact.figure for fact in self.facts]

    @property
    def notes(self) -> list[str]:
        return figure_notes(self.figures)


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    cells: Sequence[Cell]
    unit: str = ""
    importance: Importance = ESSENTIAL
    hint: str = ""  # what it means, for a tooltip
    bars: bool = False  # a page draws its figures with their bounds, on one scale with the table's others of this unit

    @property
    def title(self) -> str:
        return f"{self.heading} {self.unit}".rstrip()

    @property
    def is_numeric(self) -> bool:
        return any(isinstance(cell, Figure) for cell in self.cells)

    @property
    def is_blank(self) -> bool:
        return all(math.isnan(cell.value) if isinstance(cell, Figure) else not cell for cell in self.cells)


@dataclass(frozen=True)
class Whole:
    """What the joules in a table's second column are parts of, so that a printed table can be made to add up."""

    total_j: float
    rows_j: float = math.nan  # of all rows, shown or not. It is NaN for a tree, whose rows hold one another
    rest: str = ""  # what to call the part of the total that is in no row


@dataclass(frozen=True, eq=False)
class Table:
    """The first column names the rows. Blank columns are not shown, and nor is a table with no rows."""

    id: str
    columns: Sequence[Column]
    data: pd.DataFrame  # unrounded, and with the rows that the columns leave out
    title: str = ""  # needed only beside another table of its section
    about: str = ""  # how to read it, for a page and a paper
    caption: str = ""  # what it is, for a paper, where it stands alone
    note: str = ""  # a caution that goes wherever the table goes
    others: str = ""  # a sentence on the rows that are left out
    whole: Whole | None = None
    file: str = ""  # where all rows are stored
    importance: Importance = ESSENTIAL
    folded: bool = False  # a page opens it on a click
    first_rows: Sequence[int] = ()  # a page shows these before more rows are asked for, and by default the top ones
    ranked_rows: Sequence[int] = ()  # a page ranks these on its first screen, by the first two columns of figures
    ranked_by: str = "share of the energy"  # what the second of those is

    @property
    def row_count(self) -> int:
        return len(self.columns[0].cells)

    @property
    def left_out(self) -> int:
        return len(self.data) - self.row_count

    @property
    def how_many(self) -> str:
        """A caption's sentence on the rows that are left out, if there are any."""
        return f"{self.row_count:,} of {len(self.data):,} are shown." if self.left_out > 0 else ""

    @property
    def figures(self) -> list[Figure]:
        return [cell for column in self.columns for cell in column.cells if isinstance(cell, Figure)]

    @property
    def has_unresolved(self) -> bool:
        return any(figure.unresolved for figure in self.figures)

    @property
    def notes(self) -> list[str]:
        """The table's own note, and those of its figures."""
        return list(filter(None, [self.note, *figure_notes(self.figures)]))

    def shortened(self, most: int) -> "Table":
        """Keep the rows that a page would show first, in their order."""
        if self.row_count <= most:
            return self
        rows = sorted([*dict.fromkeys([*(self.first_rows or self.ranked_rows), *range(self.row_count)])][:most])
        columns = [replace(column, cells=[column.cells[row] for row in rows]) for column in self.columns]
        return replace(self, columns=columns, others="", first_rows=(), ranked_rows=())

    def fitted(self, fits: Callable[[Sequence[Column]], bool]) -> list[Column]:
        """Drop columns that are not essential, from the right, until the rest fit."""
        kept = list(self.columns)
        for column in reversed(self.columns):
            if column.importance > ESSENTIAL and not fits(kept):
                kept.remove(column)
        return kept


@dataclass(frozen=True, eq=False)
class Plot:
    """A picture. `kind` names the function that draws `data`: see render/plots.py, and render/charts.py for pages."""

    name: str
    kind: str
    data: Any
    caption: str  # these three as in a Table
    title: str = ""
    about: str = ""
    importance: Importance = USEFUL


@dataclass(frozen=True)
class Warnings:
    caveats: Sequence[Caveat]
    most_alike: int | None = None  # how many of one code to show, since each of a thousand hosts may give the same
    importance: Importance = ESSENTIAL

    def by_code(self) -> list[tuple[list[Caveat], int]]:
        """List the first few caveats of each code, with the number of those that are left out."""
        alike: dict[tuple[str, str], list[Caveat]] = {}
        for caveat in self.caveats:
            alike.setdefault((caveat.code, caveat.level), []).append(caveat)
        return [(shown := own[: self.most_alike], len(own) - len(shown)) for own in alike.values()]


def with_code(message: str) -> list[Span]:
    """Split a warning's message, which is stored as text with its commands between backticks."""
    parts = message.split("`")
    if len(parts) % 2 == 0 or not all(parts[1::2]):  # the backticks are no pairs, so they are part of a name
        return [message]
    return [Code(part) if number % 2 else part for number, part in enumerate(parts)]


Block = Paragraph | Facts | Table | Plot | Warnings
SomeBlock = TypeVar("SomeBlock", bound=Block)


@dataclass(frozen=True)
class Section:
    """One topic. The `closing` sections end a printed report, and follow the `opening` on a page's first screen."""

    id: str
    title: str
    blocks: Sequence[Block]
    importance: Importance = USEFUL
    place: Literal["opening", "body", "closing"] = "body"


@dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]

    def blocks(self, kind: type[SomeBlock]) -> Iterator[SomeBlock]:
        return (block for section in self.sections for block in section.blocks if isinstance(block, kind))

    @property
    def warnings(self) -> list[Caveat]:
        return [caveat for block in self.blocks(Warnings) for caveat in block.caveats]

    def down_to(self, least: Importance, plots: Callable[[Plot], bool] = lambda plot: False) -> "Document":
        """Keep what is at least this important and has something to show. `plots` says which can be drawn."""
        sections = []
        for section in self.sections:
            blocks = [_without_minor_columns(block, least) for block in section.blocks if block.importance <= least]
            blocks = [block for block in blocks if (plots(block) if isinstance(block, Plot) else _has_content(block))]
            if blocks and section.importance <= least:
                sections.append(replace(section, blocks=blocks))
        return replace(self, sections=sections)


def _has_content(block: Block) -> bool:
    if isinstance(block, Table):
        return block.row_count > 0
    if isinstance(block, Warnings):
        return bool(block.caveats)
    return not isinstance(block, Paragraph) or bool(block.words)


def _without_minor_columns(block: Block, least: Importance) -> Block:
    if not isinstance(block, Table):
        return block
    names, *others = block.columns
    return replace(block, columns=[names, *(one for one in others if one.importance <= least and not one.is_blank)])
