"""A folder for a paper: plots, tables, methods, and what it takes to reproduce and to cite them. See docs/paper.md."""

import re
import textwrap
from pathlib import Path

from tracemerge import __version__, text
from tracemerge.report.paper import latex, provenance
from tracemerge.report.paper.contents import Contents, Plot
from tracemerge.report.paper.provenance import Provenance
from tracemerge.report.plots import layout
from tracemerge.report.study.files import write_csv
from tracemerge.report.views.qualifications import qualifications

_BIBTEX = f"""@misc{{tracemerge,
  author       = {{{{The tracemerge authors}}}},
  title        = {{{{tracemerge}}: Attributing the measured energy of {{GPUs}} to kernels and code regions}},
  howpublished = {{Software, version {__version__}}}
}}
"""
_DOCUMENT = r"""%% All of this folder in one document. Copy what you need into your own.
\documentclass[twocolumn]{article}
\usepackage[textwidth=6.75in,columnsep=0.25in,vmargin=0.8in]{geometry}
\usepackage{graphicx,tabularx}
\begin{document}
\section*{Methods}
\input{methods}
%s
\bibliographystyle{plain}
\bibliography{tracemerge}
\end{document}
"""


def write(contents: Contents, origin: Provenance, folder: Path) -> None:
    texts = {f"{plot.name}-figure.tex": _figure(plot, contents, folder) for plot in contents.plots}
    for table in contents.tables:
        texts[f"{table.name}-table.tex"] = latex.table(table)
        write_csv(table.figures, folder / f"{table.name}-table.csv")
    for name, rows in {**contents.data, "inputs": origin.inputs}.items():
        write_csv(rows, folder / f"{name}.csv")
    floats = [rf"\input{{{name.removesuffix('.tex')}}}" for name in texts]
    floats[8::8] = [rf"\clearpage{line}" for line in floats[8::8]]  # LaTeX can hold back only so many
    methods = " ".join([*contents.methods, *_qualified(contents)])
    cited = re.sub(r"with tracemerge( \d[\w.]*\w)?", r"\g<0>~\\cite{tracemerge}", latex.prose(methods), count=1)
    texts |= {
        "paper.tex": _DOCUMENT % "\n".join(floats),
        "methods.tex": _wrapped(cited),
        "methods.txt": _wrapped(methods),
        "tracemerge.bib": _BIBTEX,
        "notes.txt": _notes(contents, origin),
    }
    for name, words in texts.items():
        (folder / name).write_text(words, encoding="utf-8")
    provenance.write(origin, folder)


def _figure(plot: Plot, contents: Contents, folder: Path) -> str:
    """Save a plot and its numbers, and return its LaTeX."""
    with layout.column_figure() as figure:
        layout.note(figure, contents.warnings)
        layout.set_height(figure, figure.get_figheight())
        write_csv(plot.draw(figure), folder / f"{plot.name}.csv")
        layout.without_frame(figure)
        layout.spell_out(figure)
        layout.save(figure, folder / f"{plot.name}.pdf", contents.warnings)
    return latex.figure(plot.name, plot.caption)


def _qualified(contents: Contents) -> list[str]:
    clauses = qualifications(contents.warnings)
    return [f"The figures are qualified as follows: {'; '.join(clauses)}."] * bool(clauses)


def _notes(contents: Contents, origin: Provenance) -> str:
    """List, for the author, what the folder cannot say and every warning in full."""
    parts = {
        "What this folder lacks": [*contents.lacks, *origin.lacks],
        "Warnings": [f"[{one.code}] {one.message}" for one in contents.warnings if one.level == "warning"],
        "Notes": [f"[{one.code}] {one.message}" for one in contents.warnings if one.level == "note"],
    }
    return "\n".join(
        f"{title}\n" + ("".join(f"- {text.printable(line)}\n" for line in lines) or "None.\n")
        for title, lines in parts.items()
    )


def _wrapped(words: str) -> str:
    return textwrap.fill(words, 100, break_long_words=False, break_on_hyphens=False) + "\n"
