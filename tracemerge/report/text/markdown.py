"""A result as GitHub-flavoured Markdown, for a pull request or a lab book."""

import re

from tracemerge.model.result import Result
from tracemerge.report.text.blocks import Line, Listing, Section
from tracemerge.report.text.sections import report_sections
from tracemerge.report.text.tables import RowFilter
from tracemerge.text import printable

_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$@#!]|(?<=\w):(?=//)|(?<=www)\.")
_FORMS = {"title": "### {}", "finding": "- {}", "note": "{}", "fact": "{}", "warning": "> **Warning** {}"}


def render(result: Result, top: int = RowFilter.top, depth: int = RowFilter.depth, match: str | None = None) -> str:
    return of(report_sections(result, RowFilter(top, depth, match)))


def of(sections: list[Section]) -> str:
    parts = [part for section in sections for part in section]
    return "\n\n".join(_table(part) if isinstance(part, Listing) else _line(part) for part in parts) + "\n"


def _escaped(words: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(words.replace("\n", " ")))


def _line(line: Line) -> str:
    return f"    {printable(line.text)}" if line.role == "command" else _FORMS[line.role].format(_escaped(line.text))


def _table(listing: Listing) -> str:
    headings = list(dict.fromkeys(heading for row in listing.rows for heading in row.cells))
    lines = [[*map(_escaped, (listing.heading, *headings))], [":--", *["--:"] * len(headings)]]
    for row in listing.rows:
        lines.append(["&emsp;" * row.depth + _escaped(row.name), *(_escaped(row.cells.get(h, "")) for h in headings)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
