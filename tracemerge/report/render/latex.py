"""Text, tables and figures as LaTeX. It is plain ASCII, and needs only the packages graphicx and tabularx."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from tracemerge import text
from tracemerge.model.confidence import RESOLVED
from tracemerge.report.document import Cell, Column, Fact, Facts, Figure, Name, Plot, Table
from tracemerge.report.names import labels

# Symbols come from the mathematical fonts. Without cm-super, pdflatex has their text forms only as Type 3 bitmaps.
_MATH = {
    "$": r"\mathdollar", "±": r"\pm", "×": r"\times", "·": r"\cdot", "°": r"^\circ", "µ": r"\mu", "−": "-",
    "†": r"^\dagger", "‡": r"^\ddagger", "²": "^2", "³": "^3", "<": "<", ">": ">", "|": "|", "\\": r"\backslash",
    "{": r"\{", "}": r"\}", "→": r"\rightarrow",
}  # fmt: skip
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_MATH |= {
    letter: f"\\{name}"
    for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", f"{_GREEK} omega {_CAPITALS}".split(), strict=True)
}
_LETTERS = {letter: f"${command}$" for letter, command in _MATH.items()} | {
    **{letter: f"\\{letter}" for letter in "#%&_"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # which `\\` would take for its arguments
    **{letter: rf"\texttt{{\char{ord(letter)}}}" for letter in '"^~'},
    "`": r"\`{}", "“": "``", "”": "''", "–": "{--}", "—": "{---}", "…": r"\ldots{}", "ß": r"\ss{}", "æ": r"\ae{}",
    "Æ": r"\AE{}", "ø": r"\o{}", "Ø": r"\O{}", "œ": r"\oe{}", "Œ": r"\OE{}", "ł": r"\l{}", "Ł": r"\L{}",
}  # fmt: skip
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_LIGATURE = re.compile(r"(?<=[-',])(?=[-',])")
_PIECE = re.compile(r"[A-Za-z0-9]{1,8}[_:,<(/.…]*|.", re.DOTALL)  # of a name, after which a line may end
# In points, at the size of the tables' text.
_COLUMN, _PAGE, _DIGIT, _GAP, _NAME_ROOM, _LEAST_NAME_ROOM = 234, 486, 3.9, 8, 100, 64
_MOST_LINES = 40  # that the names may fill, so that a table and its caption fit a page
_NAME_LETTERS = 64  # of a name in a table, where it wraps


def escape(words: str) -> str:
    """Write text so that it prints as it is. A letter that LaTeX's own fonts lack is given by its code point."""
    letters = unicodedata.normalize("NFC", text.printable(words))
    return "{}".join("".join(map(_letter, part)) for part in _LIGATURE.split(letters))


def prose(words: str) -> str:
    """Write sentences, in which a number stays on its unit's line."""
    return re.sub(r"(?<=\d) (?=(W|J|m?s|MHz)\b|\$\^\\circ)", "~", escape(words))


def _letter(letter: str) -> str:
    if letter in _LETTERS or letter.isascii():
        return _LETTERS.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"


def _name(words: str) -> str:
    """Write a name that can wrap, though it has no spaces. A line ends after punctuation if it can."""
    pieces = _PIECE.findall(unicodedata.normalize("NFC", words))
    penalties = [0 if not piece[-1].isalnum() else 5000 for piece in pieces]
    broken = [rf"{escape(piece)}\penalty{cost}{{}}" for piece, cost in zip(pieces, penalties, strict=True)]
    return "".join([*broken[:-1], *map(escape, pieces[-1:])]) if len(escape(words)) > 14 else escape(words)


def _mark(cell: Cell) -> tuple[str, str]:
    """Return the mark that follows a cell, and its meaning."""
    if isinstance(cell, Figure) and cell.unresolved:
        return "†", f"Not resolved: the bounds are wider than ±{RESOLVED:.0%}."
    return ("‡", "Resolved by replay.") if isinstance(cell, Figure) and cell.by_replay else ("", "")


def _texts(column: Column) -> list[str]:
    return labels(
        [cell if isinstance(cell, str) else cell.text + _mark(cell)[0] for cell in column.cells], _NAME_LETTERS
    )


def _heading(column: Column) -> list[str]:
    """Split a heading over two lines, so that it is seldom wider than its figures."""
    return [column.heading, f"({column.unit})"] if column.unit else [*column.heading.rsplit(" ", 1), ""][:2]


def _fits(columns: Sequence[Column], width: float, name_room: float) -> bool:
    """Say whether the figures leave the names this much room, or all that they need."""
    names = 1.2 * _DIGIT * max(len(columns[0].title), *map(len, _texts(columns[0])))
    letters = [max(1.2 * max(map(len, _heading(column))), *map(len, _texts(column))) for column in columns[1:]]
    return min(names, name_room) + sum(_DIGIT * count + _GAP for count in letters) <= width


def _cell(words: str) -> str:
    return escape(re.sub(r"(?<![^ (])-(?=\d)", "−", words)).replace(" $\\pm$ ", r"\,$\pm$\,")


def table(given: Table) -> str:
    """Write a table of one column's width, or of the page's if its essential figures leave the names no room."""
    kind, columns = "table", given.fitted(lambda columns: _fits(columns, _COLUMN, _NAME_ROOM))
    all_names = 1.2 * _DIGIT * sum(map(len, _texts(columns[0])))
    if not _fits(columns, _COLUMN, max(_LEAST_NAME_ROOM, all_names / _MOST_LINES)):
        kind, columns = "table*", given.fitted(lambda columns: _fits(columns, _PAGE, 2 * _NAME_ROOM))
    first, *others = columns
    tops, bottoms = zip(*map(_heading, others), strict=True)
    head = [[_name(first.title), *map(escape, tops)]]
    if any(bottoms):
        head.append(["", *map(escape, bottoms)])
    body = []
    for cell, name, *cells in zip(first.cells, *map(_texts, columns), strict=True):
        depth = len(cell.parents) if isinstance(cell, Name) else 0
        body.append([(rf"\leftskip={min(depth, 6) * 0.7:g}em " if depth else "") + _name(name), *map(_cell, cells)])
    caption = [given.caption or f"{given.title}.", given.about, *given.notes]
    if given.left_out > 0:
        caption += [given.how_many, given.others]
    caption += sorted({"".join(_mark(cell)) for column in others for cell in column.cells})
    alignment = "".join("r" if column.is_numeric else "l" for column in others)
    return "\n".join(
        [
            rf"\begin{{{kind}}}[tp]",
            rf"\caption{{{prose(' '.join(filter(None, caption)))}}}",
            rf"\label{{tab:{given.id}}}",
            rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{_GAP / 2:g}pt}}\renewcommand{{\arraystretch}}{{1.15}}",
            rf"\begin{{tabularx}}{{\linewidth}}{{@{{}}>{{\raggedright\arraybackslash\hangindent=1em}}X{alignment}@{{}}}}",
            r"\hline",
            *(" & ".join(line) + r" \\" for line in head),
            r"\hline",
            *(" & ".join(line) + r" \\" for line in body),
            r"\hline",
            r"\end{tabularx}",
            rf"\end{{{kind}}}" + "\n",
        ]
    )


def facts_as_table(block: Facts) -> Table:
    rows: list[tuple[Fact, tuple[str, ...]]] = []
    for whole in block.facts:
        rows += [(whole, ()), *((part, (whole.label,)) for part in whole.parts)]
    columns = [
        Column("Quantity", [Name(f"{fact.label} ({fact.remark})", parents) for fact, parents in rows]),
        Column("Value", [fact.figure for fact, _ in rows]),
    ]
    data = [(fact.label, fact.figure.value, fact.figure.low, fact.figure.high, fact.unit) for fact, _ in rows]
    frame = pd.DataFrame(data, columns=["quantity", "value", "low", "high", "unit"])
    return Table("summary", columns, frame, caption=block.caption)


def figure(plot: Plot) -> str:
    lines = [
        rf"\includegraphics[width=\linewidth]{{{plot.name}}}",
        rf"\caption{{{prose(f'{plot.caption.strip()} {plot.about}'.strip())}}}",
        rf"\label{{fig:{plot.name}}}",
    ]
    return "\n".join([r"\begin{figure}[tp]", *lines, r"\end{figure}" + "\n"])
