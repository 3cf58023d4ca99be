"""As much of a document as fits one screen, which is what a merge prints.

The screen starts with only the title and the last words. The blocks then take turns to ask for room, and get it while
there is some. Warnings ask first. A table asks for a few rows at first, and for more in later turns.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from tracemerge.model.errors import Caveat
from tracemerge.report.document import (
    ESSENTIAL,
    FOREMOST,
    USEFUL,
    Block,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
    Warnings,
)
from tracemerge.report.names import one_line
from tracemerge.report.render.text import Screen, Terminal, caveat_paragraph

LINES = 45
_TABLES = 2
_ROWS = (3, 5, 6, 7, 8, 10, 12)  # that a table asks for in its turns
_FIRST_FACTS = 8
_SHORT_CAVEAT, _LONG_CAVEAT = 160, 320  # characters. A warning gets the second if there is room
_LONGEST_WORD = 32  # in a warning that is too long, as a file's path may be
_MARKED = ("unresolved_kernels", "unresolved_regions")  # the tables' marks say the rest of these warnings
# The order within a turn.
_HEADLINE, _WARNING, _FOREMOST, _FIRST_TABLE, _MORE_ADVICE, _TABLE, _OTHER = range(7)


@dataclass(frozen=True)
class OneScreen(Screen):
    """A document for rich to print in at most so many lines. The `last` words end it, and say where the rest is."""

    last: Sequence[Paragraph] = ()
    lines: int = LINES

    def for_terminal(self, terminal: Terminal) -> Document:
        document = self.document.down_to(USEFUL)
        # The advice follows the headline here. A longer report ends with it, since its end is what stays in sight.
        sections = [replace(one, place="body") if one.importance == FOREMOST else one for one in document.sections]
        sections.sort(key=lambda one: (one.place != "opening", one.importance != FOREMOST))
        document = replace(document, sections=list(map(_one_block_for_each_code, sections)))
        granted: dict[_Place, Block] = {}
        refused: set[tuple[int, int]] = set()
        for wish in sorted(_wishes(document, terminal), key=lambda wish: (wish.turn, wish.order)):
            kind = (wish.place.section, wish.order)  # within a section, nothing overtakes a block of its own kind
            if kind not in refused:
                tried = granted | {wish.place: wish.block}
                if len(list(terminal.lines(self._with_blocks(document, tried)))) <= self.lines:
                    granted = tried
                else:
                    refused.add(kind)
        return self._with_blocks(document, granted)

    def _with_blocks(self, document: Document, granted: "dict[_Place, Block]") -> Document:
        """Keep the granted blocks with their titles, and the codes of the warnings that found no room."""
        sections: list[Section] = []
        for number, section in enumerate(document.sections):
            blocks: list[Block] = []
            unsaid: list[str] = []
            for at, block in enumerate(section.blocks):
                if _Place(number, at) in granted:
                    blocks.append(granted[_Place(number, at)])
                elif _is_title(block) and _Place(number, at + 1) in granted:
                    blocks.append(block)
                elif isinstance(block, Warnings) and block.caveats[0].level == "warning":
                    unsaid.append(f"[{block.caveats[0].code}]")
            if unsaid:
                blocks.append(Paragraph(" ".join(unsaid), "warning"))
            if sections and sections[-1].place == "closing" and not any(map(_is_title, blocks)):  # spares an empty line
                blocks = [*sections.pop().blocks, *blocks]
            sections.append(replace(section, blocks=blocks))
        return replace(document, sections=[*sections, Section("last", "", self.last, place="closing")])


class _Place(NamedTuple):
    section: int
    block: int


class _Wish(NamedTuple):
    """A form of the block at some place, which replaces any that it was granted in an earlier turn."""

    turn: int
    order: int
    place: _Place
    block: Block


def _one_block_for_each_code(section: Section) -> Section:
    blocks: list[Block] = []
    for block in section.blocks:
        if isinstance(block, Warnings):
            blocks += [replace(block, caveats=alike) for alike, _ in replace(block, most_alike=None).by_code()]
        else:
            blocks.append(block)
    return replace(section, blocks=blocks)


def _is_title(block: Block) -> bool:
    return isinstance(block, Paragraph) and block.role == "title"


def _is_finding(block: Block) -> bool:
    return isinstance(block, Paragraph) and block.role == "finding"


def _wishes(document: Document, terminal: Terminal) -> Iterator[_Wish]:
    for nth, (place, table) in enumerate(_chosen_tables(document)):
        for turn, rows in enumerate(_ROWS):
            is_one_short = rows + 1 == len(table.data)  # the row for the others would take as much room
            order = _FIRST_TABLE if turn == nth == 0 else _TABLE
            yield _Wish(turn, order, place, table.shortened(rows + 1 if is_one_short else rows))
    for number, section in enumerate(document.sections):
        turns = count()  # each section offers one paragraph a turn
        for at, block in enumerate(section.blocks):
            place = _Place(number, at)
            if max(section.importance, block.importance) > ESSENTIAL or _is_title(block) or isinstance(block, Table):
                continue
            if isinstance(block, Facts):
                yield _Wish(0, _HEADLINE, place, replace(block, facts=block.facts[:_FIRST_FACTS]))
                yield _Wish(1, _HEADLINE, place, block)
            elif isinstance(block, Warnings) and block.caveats[0].level == "warning":
                yield _Wish(0, _WARNING, place, _short_form(block, terminal))
                if block.caveats[0].code not in _MARKED:
                    yield _Wish(1, _WARNING, place, _short_caveat(block.caveats, terminal, _LONG_CAVEAT))
            elif block.importance == FOREMOST and _is_finding(block) and any(map(_is_finding, section.blocks[:at])):
                yield _Wish(0, _MORE_ADVICE, place, _short_form(block, terminal))
            elif block.importance == FOREMOST or section.place == "opening":
                yield _Wish(0, _FOREMOST, place, _short_form(block, terminal))
            else:
                yield _Wish(next(turns), _OTHER, place, _short_form(block, terminal))


def _chosen_tables(document: Document) -> list[tuple[_Place, Table]]:
    """Choose the most important tables. Among equals, the first table of a section goes before any second one."""
    ranked = []
    for number, section in enumerate(document.sections):
        tables = [(at, block) for at, block in enumerate(section.blocks) if isinstance(block, Table)]
        for nth, (at, table) in enumerate(tables):
            importance = FOREMOST if table.importance == FOREMOST else max(section.importance, table.importance)
            ranked.append((importance, nth, _Place(number, at), table))
    return [(place, table) for _, _, place, table in sorted(ranked)[:_TABLES]]


def _short_form(block: Block, terminal: Terminal) -> Block:
    if isinstance(block, Warnings):
        return _short_caveat(block.caveats, terminal, _SHORT_CAVEAT)
    return replace(block, words=block.brief) if isinstance(block, Paragraph) and block.brief else block


def _short_caveat(alike: Sequence[Caveat], terminal: Terminal, most: int) -> Paragraph:
    """Give as many sentences of the first caveat as fit the lines that `most` characters take, or cut the first."""
    most_lines = math.ceil(most / terminal.width)
    more = f" ({len(alike) - 1:,} more like it)" if len(alike) > 1 else ""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", alike[0].message.partition("\n")[0])
    words = [one_line(word, _LONGEST_WORD) for word in sentences[0].split()][: terminal.width]
    forms = [" ".join(sentences[:number]) for number in range(len(sentences), 0, -1)]
    forms += [" ".join(words), *(" ".join(words[:number]) + " …" for number in range(len(words) - 1, 0, -1))]
    for form in forms:
        paragraph = caveat_paragraph(replace(alike[0], message=form + more))
        if not form.endswith(":") and len(terminal.paragraph(paragraph)) <= most_lines:
            break
    return paragraph
