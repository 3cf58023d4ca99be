"""A document as text: for a terminal, whose width it fits, and as GitHub's Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from tracemerge import text
from tracemerge.model.errors import Caveat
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
    Section,
    Table,
    Warnings,
    figure_notes,
    spans,
    with_code,
)
from tracemerge.report.names import labels
from tracemerge.text import ASCII, printable

_NAME_ROOM, _LEAST_NAME_ROOM = 32, 12
_WORDS_ROOMS = (40, 24, 12)  # for another column of words: the first that leaves the names room
_LEAST_REST = 0.005  # of the total, to get a row
_GAP = "  "
_ASCII = str.maketrans(ASCII)
_BOLD = Style(bold=True)
_STYLES = {"title": _BOLD, "note": Style(dim=True), "warning": Style(color="yellow")}
_LEADS = {"finding": "- ", "warning": "Warning ", "command": "  "}
_HARD_SPACE = "\ue000"  # stands for a space at which no line may break; `printable` lets none through
_QUANTITY = re.compile(r"[\d.,]+(?: (?:±|\+/-) [\d.,]+| \([\d.,]+ to [\d.,]+\))?(?: (?:[pnµumkM]?[JWs]|kWh|MHz)\b)?")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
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
    printed = [figure for block in shown.blocks(Facts) for figure in block.figures]
    printed += [figure for table in shown.blocks(Table) for figure in table.figures]
    with_tables[-1] += [Paragraph(note, "note") for note in figure_notes(printed)]
    if any(figure.unresolved for figure in printed):
        with_tables[-1].append(Paragraph("? marks figures that are not resolved to 10%.", "note"))
    return groups


def _parts(block: Block | None) -> Iterator[Paragraph | Table]:
    if isinstance(block, Paragraph):
        yield block
    elif isinstance(block, Table):
        has_row_for_others = block.whole and block.whole.rows_j >= 0
        others = f"{block.how_many} {block.others}" if block.how_many and not has_row_for_others else ""
        if block.title:
            yield Paragraph(block.title, "title")
        yield _with_the_rest(block)
        if note := f"{others.rstrip()} {block.note}".strip():
            yield Paragraph(note, "note")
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
            yield from map(caveat_paragraph, caveats)
            if left_out:
                more = f"and {left_out:,} more like this: see the table of warnings."
                yield caveat_paragraph(replace(caveats[0], message=more))


def caveat_paragraph(caveat: Caveat) -> Paragraph:
    lead = f"[{caveat.code}] " if caveat.level == "warning" else f"Note [{caveat.code}] "
    return Paragraph([lead, *with_code(caveat.message)], caveat.level)


def _with_the_rest(table: Table) -> Table:
    """Add a row for the rows that are left out, and one for the rest of the total. They have no bounds."""
    if not (whole := table.whole):
        return table
    names, joules = table.columns[:2]
    outermost = [cell for name, cell in zip(names.cells, joules.cells, strict=True) if not _depth(name)]
    shown_j = sum(cell.value for cell in outermost if isinstance(cell, Figure) and cell.value > 0)
    rows = {}
    if table.left_out > 0 and whole.rows_j >= 0:
        rows[text.count(table.left_out, "other")] = max(whole.rows_j - shown_j, 0)
    if (rest_j := whole.total_j - shown_j - sum(rows.values())) >= _LEAST_REST * whole.total_j:
        rows[whole.rest] = rest_j

    def cell(column: Column, name: str, row_j: float) -> Cell:
        if column is names:
            return Name(f"({name})")
        if column is joules:
            return Figure(f"~ {text.rounded(row_j, max(row_j / 10, min(row_j, whole.total_j / 100)))}", row_j)
        return figures.share(row_j, whole.total_j) if column.heading == "Share" else ""

    columns = [replace(one, cells=[*one.cells, *(cell(one, *row) for row in rows.items())]) for one in table.columns]
    return replace(table, columns=columns)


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
    return "\n".join(line for line, _ in Terminal(width).lines(document))


@dataclass(frozen=True)
class Screen:
    """A document for rich to print."""

    document: Document

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        terminal = Terminal(options.max_width, options.ascii_only)
        for line, style in terminal.lines(self.for_terminal(terminal)):
            yield from (Segment(line, style), Segment.line())

    def for_terminal(self, terminal: "Terminal") -> Document:
        """Choose what to print, once the width is known."""
        return self.document


def plain(words: str) -> Screen:
    """Make some sentences fit the terminal, after an empty line."""
    return Screen(Document("", [Section("plain", "", [Paragraph(words.strip())], place="opening")]))


@dataclass(frozen=True)
class Terminal:
    """Lays text out in lines, none of which is wider than `width`."""

    width: int
    ascii_only: bool = False

    def lines(self, document: Document) -> Iterator[tuple[str, Style | None]]:
        for number, group in enumerate(linear(document)):
            if number:
                yield "", None
            for part in group:
                if isinstance(part, Table):
                    heading, *rows = self.table(part)
                    yield from ((heading, _BOLD), *((row, None) for row in rows))
                else:
                    yield from ((line, _STYLES.get(part.role)) for line in self.paragraph(part))

    def paragraph(self, paragraph: Paragraph) -> list[str]:
        """Wrap a paragraph, but if possible not within code or a quantity. An indented line is a command."""
        words = _LEADS.get(paragraph.role, "")
        for span in spans(paragraph.words):
            given = str(span).split("\n") if paragraph.role in ("warning", "note") else [str(span)]
            shown = "\n".join(map(self._spell, given))
            stays_whole = isinstance(span, Code) and cell_len(shown) < self.width - 2 * len(_GAP)
            words += shown.replace(" ", _HARD_SPACE) if stays_whole else shown
        lines = []
        for line in words.split("\n"):
            if line.startswith(_GAP):
                lines += self._command(line)
            else:
                joined = _QUANTITY.sub(lambda found: found[0].replace(" ", _HARD_SPACE), line)
                lines += _wrap_lines(joined.split(" "), self.width)
        return [line.replace(_HARD_SPACE, " ") for line in lines]

    def _command(self, line: str) -> list[str]:
        """Continue a long command with backslashes, so that it can still be copied into a shell."""
        if cell_len(line) <= self.width:
            return [line]
        *first, last = _wrap_lines(_SHELL_WORD.findall(line), self.width - len(_GAP) - len(" \\"))
        return [*(f"{_GAP}{part} \\" for part in first), _GAP + last]

    def table(self, table: Table) -> list[str]:
        """Make room for the names: drop lesser columns, then cut other words, and at last drop any column."""
        first = table.columns[0]
        names = [("", first.title), *((_GAP * _depth(cell), cell_text(cell)) for cell in first.cells)]
        longest = max(len(indent) + self._width(name) for indent, name in names)
        others: dict[Column, list[str]] = {}

        def room(columns: Sequence[Column]) -> int:
            return self.width - sum(cell_len(others[column][0]) + len(_GAP) for column in columns[1:])

        for words_room in _WORDS_ROOMS:
            others.update({column: self._column(column, words_room) for column in table.columns[1:]})
            kept = table.fitted(lambda columns: room(columns) >= min(longest, _NAME_ROOM))
            if room(kept) >= min(longest, words_room // 2 + _LEAST_NAME_ROOM // 2):
                break
        while len(kept) > 1 and room(kept) < min(longest, _LEAST_NAME_ROOM):
            kept.pop()
        size = min(longest, room(kept))
        names = [(indent[: max(size - _LEAST_NAME_ROOM, size // 2)], name) for indent, name in names]
        cut = {
            indent: iter(labels([name for own, name in names if own == indent], size - len(indent), self._width))
            for indent in dict(names)
        }
        firsts = [set_cell_size(indent + self._spell(next(cut[indent])), size) for indent, _ in names]
        return [_GAP.join(cells).rstrip() for cells in zip(firsts, *(others[one] for one in kept[1:]), strict=True)]

    def _column(self, column: Column, words_room: int) -> list[str]:
        """Write a column's title and cells at one width: figures to the right, and words to the left."""
        cells = [column.title, *map(cell_text, column.cells)]
        if any(isinstance(cell, Name) for cell in column.cells):
            cells = labels(cells, words_room, self._width)
        cells = list(map(self._spell, cells))
        width = max(map(cell_len, cells))
        return [cell.rjust(width) if column.is_numeric else set_cell_size(cell, width) for cell in cells]

    def _spell(self, words: str) -> str:
        return printable(words).translate(_ASCII) if self.ascii_only else printable(words)

    def _width(self, words: str) -> int:
        return cell_len(self._spell(words))


def _wrap_lines(words: Sequence[str], width: int) -> list[str]:
    """Fill lines with words, and indent all but the first. Unlike textwrap, this knows that some letters are wide."""
    lines: list[str] = []
    for word in words:
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            for piece in chop_cells(word, max(width - len(_GAP), 2)):
                lines.append(_GAP + piece if lines else piece)
    return lines or [""]
