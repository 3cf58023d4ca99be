"""A document as text: for a terminal, whose width it fits, and as GitHub's Markdown."""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from tracemerge.report import figures
from tracemerge.report.document import (
    USEFUL,
    Block,
    Cell,
    Code,
    Column,
    Document,
    Facts,
    Figure,
    Name,
    Paragraph,
    Table,
    Warnings,
    spans,
    with_code,
)
from tracemerge.report.names import labels
from tracemerge.text import ASCII, printable

_NAME_ROOM, _LEAST_NAME_ROOM, _MOST_WORDS_ROOM = 26, 12, 40
_GAP = "  "
_BOLD = Style(bold=True)
_STYLES = {"title": _BOLD, "note": Style(dim=True), "warning": Style(color="yellow")}
_LEADS = {"finding": "- ", "warning": "Warning ", "command": "  "}
_HARD_SPACE = "\ue000"  # stands for a space at which no line may break; `printable` lets none through
_QUANTITY = re.compile(r"[\d.,]+ (?:± [\d.,]+ )?[mµ]?[JWs]\b")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$@#!]|(?<=\w):(?=//)|(?<=www)\.")
_MARKDOWN_LEADS = {"title": "### ", "finding": "- ", "warning": "> **Warning** "}


def linear(document: Document) -> list[list[Paragraph | Table]]:
    """Reduce a document to paragraphs and tables, in the groups that blank lines set apart."""
    groups: list[list[Paragraph | Table]] = [[Paragraph(document.title, "title")]]
    shown = document.down_to(USEFUL)
    for section in shown.sections:
        if section.place != "opening":
            groups.append([])
        for before, block in pairwise([None, *section.blocks]):
            if isinstance(before, Table) and section.place == "body":
                groups.append([])
            groups[-1] += _parts(block)
    with_tables = [group for group in groups if any(isinstance(part, Table) for part in group)] or groups[:1]
    facts = [fact for block in shown.blocks(Facts) for fact in block.facts]
    if any(table.has_unresolved for table in shown.blocks(Table)) or any(fact.figure.unresolved for fact in facts):
        with_tables[-1].append(Paragraph("? marks figures that are not resolved to 10%.", "note"))
    return groups


def _parts(block: Block | None) -> Iterator[Paragraph | Table]:
    if isinstance(block, Paragraph):
        yield block
    elif isinstance(block, Table):
        notes = [f"{block.how_many} {block.others}".rstrip() if block.how_many else "", block.note]
        if block.title:
            yield Paragraph(block.title, "title")
        yield block
        yield from (Paragraph(note, "note") for note in notes if note)
    elif isinstance(block, Facts):
        yield from (Paragraph(f"{fact.label}: {cell_text(fact.figure)} ({fact.remark})") for fact in block.facts)
        for whole in (fact for fact in block.facts if fact.parts):
            shares = [
                f"{part.label} {part.figure} ({figures.share(part.figure.value, whole.figure.value)})"
                for part in whole.parts
            ]
            yield Paragraph(", ".join([shares[0], *(words[0].lower() + words[1:] for words in shares[1:])]) + ".")
    elif isinstance(block, Warnings):
        for caveats, left_out in block.by_code():
            messages = [caveat.message for caveat in caveats]
            if left_out:
                messages.append(f"and {left_out:,} more like this: see the table of warnings.")
            level, code = caveats[0].level, caveats[0].code
            lead = f"[{code}] " if level == "warning" else f"Note [{code}] "
            yield from (Paragraph([lead, *with_code(message)], level) for message in messages)


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Figure) and cell.unresolved:
        return f"? {cell.text}"
    return cell if isinstance(cell, str) else cell.text


def markdown(document: Document) -> str:
    parts = [part for group in linear(document) for part in group]
    return "\n\n".join(_markdown_table(p) if isinstance(p, Table) else _markdown_paragraph(p) for p in parts) + "\n"


def _escape(words: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(words.replace("\n", " ")))


def _markdown_paragraph(paragraph: Paragraph) -> str:
    if paragraph.role == "command":
        return f"    {printable(str(paragraph))}"
    words = [
        printable(str(span)) if isinstance(span, Code) and "`" not in span.text else _escape(str(span))
        for span in spans(paragraph.words)
    ]
    return _MARKDOWN_LEADS.get(paragraph.role, "") + "".join(words)


def _markdown_table(table: Table) -> str:
    columns = [
        [
            _escape(column.title),
            "--:" if column.is_numeric else ":--",
            *("&emsp;" * _depth(cell) + _escape(cell_text(cell)) for cell in column.cells),
        ]
        for column in table.columns
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def _depth(cell: Cell) -> int:
    return len(cell.parents) if isinstance(cell, Name) else 0


def as_text(document: Document, width: int = 100) -> str:
    """Lay a document out as a terminal of this width would, without colours."""
    file = io.StringIO()
    console = Console(file=file, width=width, force_terminal=True, force_jupyter=False, color_system=None)
    console.print(Screen(document), crop=False)
    return file.getvalue().rstrip("\n")


def plain(words: str, style: str = "") -> Text:
    """Wrap text for rich, so that names from traces are taken neither as markup nor as escape sequences."""
    return Text("\n".join(map(printable, words.split("\n"))), style)


@dataclass(frozen=True)
class Screen:
    """A document for rich to print."""

    document: Document

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        terminal = _Terminal(options.max_width, options.is_terminal, str.maketrans(ASCII if options.ascii_only else {}))
        for number, group in enumerate(linear(self.document)):
            if number:
                yield Segment.line()
            for part in group:
                for line, style in terminal.table(part) if isinstance(part, Table) else terminal.paragraph(part):
                    yield from (Segment(line, style), Segment.line())


@dataclass(frozen=True)
class _Terminal:
    width: int
    wraps: bool  # a pipe gets each paragraph on one line, for grep
    spelling: dict[int, str]

    def paragraph(self, paragraph: Paragraph) -> Iterator[tuple[str, Style | None]]:
        """Wrap a paragraph, but not within code or a quantity. An indented line is a command, and stays whole."""
        words = _LEADS.get(paragraph.role, "")
        for span in spans(paragraph.words):
            lines = str(span).split("\n") if paragraph.role in ("warning", "note") else [str(span)]
            shown = "\n".join(map(printable, lines))
            words += shown.replace(" ", _HARD_SPACE) if isinstance(span, Code) else shown
        for line in words.split("\n"):
            lines = [_QUANTITY.sub(lambda found: found[0].replace(" ", _HARD_SPACE), line).translate(self.spelling)]
            if self.wraps and not line.startswith("  "):
                lines = textwrap.wrap(
                    lines[0], self.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
                )
            yield from ((wrapped.replace(_HARD_SPACE, " "), _STYLES.get(paragraph.role)) for wrapped in lines)

    def table(self, table: Table) -> Iterator[tuple[str, Style | None]]:
        """Drop lesser columns until the names have room, and cut the names to what is then left."""
        first, others = table.columns[0], {column: self._column(column) for column in table.columns[1:]}
        names = [("", first.title), *(("  " * _depth(cell), cell_text(cell)) for cell in first.cells)]
        longest = max(len(indent) + self._width(name) for indent, name in names)

        def room(columns: Sequence[Column]) -> int:
            return self.width - sum(cell_len(others[column][0]) + len(_GAP) for column in columns[1:])

        kept = table.fitted(lambda columns: room(columns) >= min(longest, _NAME_ROOM))
        size = min(longest, max(room(kept), _LEAST_NAME_ROOM))
        names = [(indent[: max(size - _LEAST_NAME_ROOM, size // 2)], name) for indent, name in names]
        cut = {
            indent: iter(labels([name for own, name in names if own == indent], size - len(indent), self._width))
            for indent in dict(names)
        }
        for number, (indent, _) in enumerate(names):
            cells = [set_cell_size(indent + self._spell(next(cut[indent])), size)]
            cells += [others[column][number] for column in kept[1:]]
            yield _GAP.join(cells).rstrip(), None if number else _BOLD

    def _column(self, column: Column) -> list[str]:
        """Write a column's title and cells at one width: figures to the right, and words to the left."""
        cut = labels([column.title, *map(cell_text, column.cells)], _MOST_WORDS_ROOM, self._width)
        cells = list(map(self._spell, cut))
        width = max(map(cell_len, cells))
        return [cell.rjust(width) if column.is_numeric else set_cell_size(cell, width) for cell in cells]

    def _spell(self, words: str) -> str:
        return printable(words).translate(self.spelling)

    def _width(self, words: str) -> int:
        return cell_len(self._spell(words))
