"""Text, tables and figures as LaTeX. It is plain ASCII, and needs only the packages graphicx and tabularx."""

import re
import unicodedata

from tracemerge import text
from tracemerge.report.paper.contents import Table

# Symbols come from the mathematical fonts. Without cm-super, pdflatex has their text forms only as Type 3 bitmaps.
_MATH = {
    "$": r"\mathdollar", "±": r"\pm", "×": r"\times", "·": r"\cdot", "°": r"^\circ", "µ": r"\mu", "−": "-",
    "†": r"^\dagger", "‡": r"^\ddagger", "²": "^2", "³": "^3", "<": "<", ">": ">", "|": "|", "\\": r"\backslash",
    "{": r"\{", "}": r"\}", "→": r"\rightarrow",
}  # fmt: skip
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_MATH |= {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.replace('mb', 'm')}"
    ): f"\\{name}"
    for name in f"{_GREEK} omega {_CAPITALS}".split()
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
_COLUMN, _DIGIT, _GAP, _LEAST_NAME = 234, 3.9, 8, 64


def escaped(words: str) -> str:
    """Write text so that it prints as it is. A letter that LaTeX's own fonts lack is given by its code point."""
    letters = unicodedata.normalize("NFC", text.printable(words))
    return "{}".join("".join(map(_letter, part)) for part in _LIGATURE.split(letters))


def prose(words: str) -> str:
    """Write sentences, in which a number stays on its unit's line."""
    return re.sub(r"(?<=\d) (?=(W|J|m?s|MHz)\b|\$\^\\circ)", "~", escaped(words))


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
    broken = [rf"{escaped(piece)}\penalty{cost}{{}}" for piece, cost in zip(pieces, penalties, strict=True)]
    return "".join([*broken[:-1], *map(escaped, pieces[-1:])]) if len(words) > 14 else escaped(words)


def _cell(words: str) -> str:
    return escaped(re.sub(r"(?<![^ (])-(?=\d)", "−", words)).replace(" $\\pm$ ", r"\,$\pm$\,")


def table(given: Table) -> str:
    """Write a table of one column's width, or of the page's if its figures leave the names no room."""
    rows = given.shown.rows
    headings = list(dict.fromkeys(heading for row in rows for heading in row.cells))
    cells = [[row.cells.get(heading, "") for heading in headings] for row in rows]
    tops, units = zip(*([*heading.rsplit(" ", 1), ""][:2] for heading in headings), strict=True)  # on two lines
    widest = [max(1.2 * len(top), *(len(row[n]) for row in cells)) for n, top in enumerate(tops)]
    names = min(
        _LEAST_NAME, 1.2 * _DIGIT * max(len(given.shown.heading), *(len(row.name) + 2 * row.depth for row in rows))
    )
    kind = "table" if names + sum(_DIGIT * letters + _GAP for letters in widest) <= _COLUMN else "table*"
    lines = [[_name(given.shown.heading), *map(escaped, tops)], *[["", *map(escaped, units)]] * any(units)]
    body = [
        [rf"\leftskip={min(row.depth, 6) * 0.7:g}em " * bool(row.depth) + _name(row.name), *map(_cell, own)]
        for row, own in zip(rows, cells, strict=True)
    ]
    return "\n".join(
        [
            rf"\begin{{{kind}}}[tp]",
            rf"\caption{{{prose(given.caption)}}}",
            rf"\label{{tab:{given.name}}}",
            rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{_GAP / 2:g}pt}}\renewcommand{{\arraystretch}}{{1.15}}",
            r"\begin{tabularx}{\linewidth}{@{}>{\raggedright\arraybackslash\hangindent=1em}X"
            + "r" * len(headings)
            + "@{}}",
            r"\hline",
            *(" & ".join(line) + r" \\" for line in lines),
            r"\hline",
            *(" & ".join(line) + r" \\" for line in body),
            r"\hline",
            r"\end{tabularx}",
            rf"\end{{{kind}}}" + "\n",
        ]
    )


def figure(name: str, caption: str) -> str:
    lines = [
        rf"\includegraphics[width=\linewidth]{{{name}}}",
        rf"\caption{{{prose(caption)}}}",
        rf"\label{{fig:{name}}}",
    ]
    return "\n".join([r"\begin{figure}[tp]", *lines, r"\end{figure}" + "\n"])
