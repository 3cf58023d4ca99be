"""A result as text for a terminal. Tables fit its width, and a command is never broken across lines."""

import io
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from tracemerge.model.result import Result
from tracemerge.report.text.blocks import ASCII, Line, Listing, Section
from tracemerge.report.text.sections import report_sections
from tracemerge.report.text.tables import RowFilter
from tracemerge.report.views import labels
from tracemerge.text import printable

_NAME_ROOM, _LEAST_NAME_ROOM = 26, 12
_GAP = "  "
_STYLES = {"title": Style(bold=True), "note": Style(dim=True), "warning": Style(color="yellow")}
_LEADS = {"finding": "- ", "warning": "Warning ", "command": "  "}
_KEEP = "\ue000"  # stands for a space at which no line may break; `printable` lets none through
_UNBROKEN = re.compile(r"`[^`]*`|[\d.,]+ (?:± [\d.,]+ )?[mµ]?[JWs]\b")


def render(
    result: Result, top: int = RowFilter.top, depth: int = RowFilter.depth, match: str | None = None
) -> RenderableType:
    return Screen(report_sections(result, RowFilter(top, depth, match)))


def as_text(shown: RenderableType, width: int = 100) -> str:
    file = io.StringIO()
    console = Console(file=file, width=width, force_terminal=True, force_jupyter=False, color_system=None)
    console.print(shown, crop=False)
    return file.getvalue().rstrip("\n")


def plain(words: str, style: str = "") -> Text:
    """Wrap text so that names from traces are taken neither as markup nor as escape sequences."""
    return Text("\n".join(map(printable, words.split("\n"))), style)


@dataclass(frozen=True)
class Screen:
    sections: list[Section]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        layout = _TextLayout(options.max_width, options.is_terminal, str.maketrans(ASCII if options.ascii_only else {}))
        for number, section in enumerate(self.sections):
            yield Segment("\n" * bool(number))
            for part in section:
                for line, style in layout.table(part) if isinstance(part, Listing) else layout.prose(part):
                    yield from (Segment(line, style), Segment.line())


@dataclass(frozen=True)
class _TextLayout:
    width: int
    wraps: bool  # a pipe gets each sentence on one line, for grep
    spelling: dict[int, str]

    def prose(self, part: Line) -> Iterator[tuple[str, Style | None]]:
        style = _STYLES.get(part.role)
        for number, given in enumerate(part.text.split("\n") if part.role in ("warning", "note") else [part.text]):
            line = _LEADS.get(part.role, "") * (not number) + printable(given)
            if self.wraps and not line.startswith("  "):
                kept = _UNBROKEN.sub(lambda found: found[0].replace(" ", _KEEP), line).translate(self.spelling)
                options = {"break_long_words": False, "break_on_hyphens": False}
                for wrapped in textwrap.wrap(kept, self.width, subsequent_indent="  ", **options):  # type: ignore[arg-type]
                    yield wrapped.replace(_KEEP, " "), style
            else:
                yield line.translate(self.spelling), style

    def table(self, listing: Listing) -> Iterator[tuple[str, Style | None]]:
        headings = dict.fromkeys(heading for row in listing.rows for heading in row.cells)
        columns = {h: [*map(self._spelled, (h, *(row.cells.get(h, "") for row in listing.rows)))] for h in headings}
        widths = {heading: max(map(cell_len, cells)) for heading, cells in columns.items()}
        names = [("", self._spelled(listing.heading))]
        names += [("  " * row.depth, self._spelled(row.name)) for row in listing.rows]
        longest = max(len(indent) + cell_len(name) for indent, name in names)

        def room() -> int:
            return self.width - sum(width + len(_GAP) for width in widths.values())

        for heading in listing.optional:
            if room() < min(longest, _NAME_ROOM):
                widths.pop(heading, None)
        size = min(longest, max(room(), _LEAST_NAME_ROOM))
        names = [(indent[: max(size - _LEAST_NAME_ROOM, size // 2)], name) for indent, name in names]
        cut = {
            indent: iter(labels([name for own, name in names if own == indent], size - len(indent), self._width))
            for indent in dict(names)
        }
        for number, (indent, _) in enumerate(names):
            cells = [columns[heading][number].rjust(width) for heading, width in widths.items()]
            first = set_cell_size(indent + self._spelled(next(cut[indent])), size)
            yield _GAP.join([first, *cells]).rstrip(), None if number else _STYLES["title"]

    def _spelled(self, words: str) -> str:
        return printable(words).translate(self.spelling)

    def _width(self, words: str) -> int:
        return cell_len(self._spelled(words))
