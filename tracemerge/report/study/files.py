"""What the outputs of diff and compare share."""

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tracemerge import __version__
from tracemerge.export import arrow, summary
from tracemerge.model.errors import Caveat, at_level
from tracemerge.report.html import components
from tracemerge.report.text.blocks import Listing, Section

FORMAT = 1
_NUMBER = re.compile(r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?")
_UNITS = {" ms": 1e-3, " µs": 1e-6}


def by_weight(warnings: Sequence[Caveat]) -> tuple[list[Caveat], list[Caveat]]:
    """Split warnings into those that belong beside the verdict, and the rest."""
    return at_level(warnings, "warning"), at_level(warnings, "note")


def as_json(warnings: Sequence[Caveat], **parts: Any) -> str:
    document = {"format": FORMAT, "version": __version__}
    for name, part in parts.items():
        document[name] = summary.records(part) if isinstance(part, pd.DataFrame) else part
    document["warnings"] = [caveat.stored() for caveat in warnings]
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write_csv(rows: pd.DataFrame, path: Path) -> None:
    arrow.write_csv([arrow.flattened(arrow.arrow(rows))], path)


def write_page(sections: Sequence[Section], page: Path, figures: Mapping[str, Path] | None = None) -> None:
    """Write the first section, the figures by their descriptions, the other sections, and links to the files beside."""
    numbered = iter(range(sum(map(len, sections))))
    shown = [[_table(part, next(numbered)) if isinstance(part, Listing) else part for part in s] for s in sections]
    images = {about: base64.b64encode(path.read_bytes()).decode() for about, path in (figures or {}).items()}
    beside = sorted(path.name for path in page.parent.glob("[!.]*"))
    page.write_text(components.render("study.html", sections=shown, images=images, beside=beside), encoding="utf-8")


def _table(listing: Listing, number: int) -> components.HtmlTable:
    headings = list(dict.fromkeys(heading for row in listing.rows for heading in row.cells))
    texts = [[row.cells.get(heading, "") for heading in headings] for row in listing.rows]
    numeric = [any(_NUMBER.match(cells[n]) for cells in texts) for n in range(len(headings))]
    kinds = zip([listing.heading, *headings], [False, *numeric], strict=True)
    columns = [components.Column(heading, components.name, words=not is_number) for heading, is_number in kinds]
    rows = [
        [components.name(row.name, depth=row.depth), *(components.Cell(cell, _sort_key(cell)) for cell in cells)]
        for row, cells in zip(listing.rows, texts, strict=True)
    ]
    first = sorted(range(len(rows)), key=lambda at: not listing.rows[at].pinned)
    priority = {at: place for place, at in enumerate(first)}
    return components.HtmlTable(str(number), columns, [(priority[at], cells) for at, cells in enumerate(rows)])


def _sort_key(cell: str) -> float:
    found = _NUMBER.match(cell)
    scale = next((scale for unit, scale in _UNITS.items() if unit in cell), 1)
    return float(found[0].replace(",", "")) * scale if found else math.nan
