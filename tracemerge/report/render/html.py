"""A document as one page that loads nothing, or as a fragment for a notebook. The templates escape every value."""

import base64
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tracemerge import __version__
from tracemerge.export.perfetto.tracks import STARTUP
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, Cell, Column, Document, Figure, Name, Plot, Table, spans, with_code
from tracemerge.report.names import labels, one_line, path_name
from tracemerge.report.render import charts, text

_NAME_CHARS, _FULL_CHARS = 90, 1_500
_RANKED_ROWS, _RANKED_CHARS = 5, 126  # the letters are shared by the rankings that stand side by side


def page(document: Document, most_rows: int, trace: Callable[[], str]) -> str:
    """Render a result's page. Its charts hold points in proportion to `most_rows`, and `trace` gives it packed."""
    shown = document.down_to(DETAIL, lambda plot: plot.kind in charts.DATA)
    data = {plot.kind: charts.DATA[plot.kind](plot.data, most_rows) for plot in shown.blocks(Plot)}
    return _render("page.html", document=shown, charts=data, perfetto={"trace": trace, "startup": STARTUP})


def write_index(document: Document, path: Path, images: Mapping[str, Path]) -> None:
    """Write a page that links to the other files of its folder. `images` are SVG files, by their plots' names."""
    shown = document.down_to(DETAIL, lambda plot: plot.name in images)
    encoded = {name: base64.b64encode(file.read_bytes()).decode() for name, file in images.items()}
    beside = sorted(file.name for file in path.parent.glob("[!.]*"))
    path.write_text(_render("page.html", document=shown, images=encoded, beside=beside), encoding="utf-8")


def fragment(document: Document) -> str:
    """Render paragraphs and tables plainly, for the notebook to style."""
    return _render("notebook.html", parts=[part for group in text.linear(document) for part in group])


def _render(template: str, **context: Any) -> str:
    html = (
        _environment()
        .get_template(template)
        .render({"charts": {}, "images": {}, "perfetto": {}, "beside": []} | context)
    )
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template is compiled to be used about once
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False, "allow_nan": False}
    environment.filters.update(
        type=lambda value: type(value).__name__,
        spans=spans,
        with_code=with_code,
        one_line=lambda message: one_line(" ".join(message.split()), _FULL_CHARS),
        cell_text=text.cell_text,
        share=figures.share,
        rows=_rows,
        reach=_reach,
        reaches=_reaches,
        ranking=_ranking,
    )
    environment.globals.update(asset=_asset, version=__version__)
    return environment


def _asset(file: str) -> Markup:
    return Markup((files(__package__) / "assets" / file).read_text(encoding="utf-8"))


class _Words(NamedTuple):
    """A cell of text."""

    label: str
    more: str  # shown on a click, and searched
    above: str  # its parents, shown once a tree is sorted or searched
    depth: int
    is_name: bool


def _words(cells: Sequence[Cell]) -> list[_Words]:
    names = [cell if isinstance(cell, Name) else Name(str(cell)) for cell in cells]
    found = []
    for cell, name, label in zip(cells, names, labels([name.text for name in names], _NAME_CHARS), strict=True):
        more = one_line(name.full or name.text, _FULL_CHARS)
        shown = label or ("(no name)" if isinstance(cell, Name) else "")
        above = path_name(name.parents) if name.parents else ""
        found.append(_Words(shown, "" if more == label else more, above, len(name.parents), isinstance(cell, Name)))
    return found


def _figures(column: Column) -> list[Figure]:
    return [cell if isinstance(cell, Figure) else Figure(str(cell)) for cell in column.cells]


def _rows(table: Table) -> list[tuple[int, Sequence[Figure | _Words]]]:
    """List each row's cells after its priority, which is its place in the order in which rows are revealed."""
    columns = [_figures(column) if column.is_numeric else _words(column.cells) for column in table.columns]
    priority = {row: place for place, row in enumerate(dict.fromkeys([*table.first_rows, *range(table.row_count)]))}
    return [(priority[row], cells) for row, cells in enumerate(zip(*columns, strict=True))]


def _reach(drawn: Iterable[Figure]) -> float:
    """Find where the scale of these figures' bars ends, so that it holds all their bounds."""
    return max([0, *(end for figure in drawn for end in (figure.value, figure.high) if math.isfinite(end))])


def _reaches(table: Table) -> list[float]:
    """Give each column the end of its scale, or 0 if it has no bars. One bar alone would show nothing."""
    by_unit: dict[str, list[Figure]] = {}
    for column in table.columns:
        if column.bars:
            by_unit.setdefault(column.unit, []).extend(_figures(column))
    return [_reach(by_unit[one.unit]) if one.bars and len(by_unit[one.unit]) > 1 else 0 for one in table.columns]


def _ranking(table: Table, rankings: int) -> list[tuple[str, str, Figure, Figure, float]]:
    """List the first ranked rows: a label, the name, two figures, and the first figure as a part of the largest."""
    rows = table.ranked_rows[:_RANKED_ROWS]
    every = list(map(text.cell_text, table.columns[0].cells))
    names = [every[row] for row in rows]
    short = labels(names, _RANKED_CHARS // min(max(rankings, 2), 3), among=every)
    energy, remark = (_figures(column) for column in table.columns[1:3])
    largest = max(energy[row].value for row in rows) or 1
    return [
        (label, one_line(name, 300), energy[row], remark[row], energy[row].value / largest)
        for row, name, label in zip(rows, names, short, strict=True)
    ]
