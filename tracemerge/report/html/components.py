"""What every page is made of: templates that extend base.html, and tables that sort and search."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from tracemerge import __version__, text
from tracemerge.report.views import clipped, each_row, labels

_NAME_CHARS, _FULL_CHARS = 90, 1_500


@dataclass(frozen=True)
class Cell:
    text: str
    key: float = math.nan  # what a column of numbers sorts by
    unresolved: bool = False  # not resolved to 10%
    bar: float = math.nan  # 0 to 1, drawn behind the text
    more: str = ""  # shown on a click, and searched
    above: str = ""  # the ancestors' names, shown once a tree is sorted or searched
    depth: int = 0
    uncut: str = ""  # the name that `text` was cut from


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Any], Cell]  # from one of `each_row`
    hint: str = ""
    words: bool = False  # text, and not numbers


@dataclass(frozen=True)
class HtmlTable:
    """A table of the page, which the `table` macro of parts.html draws."""

    id: str
    columns: Sequence[Column]
    rows: list[tuple[int, list[Cell]]]  # in the order given, the rows of lowest priority show first
    note: str = ""

    def labelled(self) -> list[tuple[int, list[Cell]]]:
        """Return the rows, with each column's cut names told apart."""
        rows = [(priority, list(cells)) for priority, cells in self.rows]
        for at in range(len(self.columns)):
            cut = [cells for _, cells in rows if cells[at].uncut]
            for cells, label in zip(cut, labels([cells[at].uncut for cells in cut], _NAME_CHARS), strict=True):
                cells[at] = replace(cells[at], text=label)
        return rows


def table(id: str, rows: pd.DataFrame, columns: Sequence[Column], note: str = "") -> HtmlTable | None:
    """Build a table, or None if there are no rows. Empty columns are left out. Rows may have a `priority`."""
    if not len(rows):
        return None
    records = each_row(rows)
    filled = [(column, [column.cell(row) for row in records]) for column in columns]
    filled = [(column, cells) for column, cells in filled if any(cell.text not in ("", "–") for cell in cells)]
    priorities = rows.priority if "priority" in rows else range(len(rows))
    body = [(priority, [cells[number] for _, cells in filled]) for number, priority in enumerate(priorities)]
    return HtmlTable(id, [column for column, _ in filled], body, note)


def name(short: Any, full: str = "", above: str = "", depth: int = 0) -> Cell:
    """Make a cell of text of any length, cut to fit. What is cut, or else `full`, is a click away."""
    if not isinstance(short, str):
        return Cell("–")
    shown, more = clipped(short, _NAME_CHARS), clipped(full or short, _FULL_CHARS)
    uncut = short * (len(short) > _NAME_CHARS)
    return Cell(shown or "(no name)", more=more * (more != shown), above=above, depth=depth, uncut=uncut)


def words(title: str, field: str, hint: str = "") -> Column:
    return Column(title, lambda row: name(getattr(row, field)), hint, words=True)


def figure(title: str, field: str, show: Callable[[float], str] = text.rounded, hint: str = "") -> Column:
    def cell(row: Any) -> Cell:
        value = getattr(row, field)
        return Cell("–") if pd.isna(value) else Cell(show(value), value)

    return Column(title, cell, hint)


def whole(value: float) -> str:
    return f"{value:,.0f}"


def cut_note(shown: int, total: int, which: str, file: str) -> str:
    return f"This page holds the {shown:,} {which} of {total:,}. {file} has them all." * (shown < total)


def render(template: str, **context: Any) -> str:
    """Render a template of this package. Every value is escaped; so is JSON, through `tojson`."""
    html = _environment().get_template(template).render(context)
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False, "allow_nan": False}
    environment.filters["with_code"] = _with_code
    environment.globals.update(asset=_asset, version=__version__)
    return environment


def _with_code(message: str) -> Markup:
    """Escape a message, and set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def _asset(file: str) -> Markup:
    return Markup((files(__package__) / "assets" / file).read_text(encoding="utf-8"))
