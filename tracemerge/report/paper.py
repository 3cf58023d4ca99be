"""A folder for a paper: a document's plots and tables, the methods, and what it takes to reproduce and cite them."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tracemerge import __version__, text
from tracemerge.export.arrow import write_frame
from tracemerge.formats.sweep import CAP, CLOCK, SweepPlan
from tracemerge.model.comparison import CROSS, EITHER, RUN, Comparison, Difference
from tracemerge.model.errors import TracemergeError, at_level, effects
from tracemerge.model.result import Result
from tracemerge.report import compare, diff, methods
from tracemerge.report import result as result_report
from tracemerge.report.document import USEFUL, Document, Facts, Plot, Table
from tracemerge.report.names import one_line
from tracemerge.report.render import canvas, latex, plots
from tracemerge.report.sections import RowFilter
from tracemerge.version import exact_version

MOST_ROWS = 24  # of a table or a plot, so that it fits a page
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
HASHES, SCRIPT = "inputs.sha256", "reproduce.sh"
_SCRIPT = """#!/bin/sh
# Checks the inputs, makes this folder again, and compares the tables. Usage: sh reproduce.sh [NEW_FOLDER]
set -eu
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd -P)
new=${{1:-reproduced}}
case $new in /*) ;; *) new=$PWD/$new ;; esac
cd "$here"/{directory}
sha256sum --check --quiet "$here/{hashes}"
{commands}
for table in "$here"/*-table.tex; do cmp "$table" "$new/${{table##*/}}"; done
echo "The tables in $new are the same."
"""


class Merge(NamedTuple):
    """How a stored result is made again."""

    result: str  # its folder
    directory: str  # where the command runs
    arguments: Sequence[str]


@dataclass(frozen=True)
class Provenance:
    """Paths are as seen from where the command ran, and that `directory` is as seen from the paper's folder."""

    inputs: pd.DataFrame  # `run`, `file`, `format`, `host`, `sha256`
    checked: Mapping[str, str]  # the hashes of the files that the script starts from
    directory: str
    merges: Sequence[Merge]
    command: Sequence[str]  # empty if no command does the same
    lacks: Sequence[str]


@dataclass(frozen=True)
class Contents:
    document: Document
    methods: Sequence[str]  # sentences
    lacks: Sequence[str]  # what the author has to add
    data: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # further CSV files


def from_result(result: Result, top: int) -> Contents:
    if not result.sensors.primary.any():
        raise TracemergeError("This result has no energy to put in a paper. Merge its inputs with their recording.")
    document = result_report.describe(result, RowFilter(min(top, MOST_ROWS), result_report.ANY_DEPTH))
    sentences = [methods.for_result(result), _software([result]), methods.footprint_sentence(result)]
    return Contents(document, sentences, list(_unknown_conditions([result])))


def from_difference(found: Difference, results: Sequence[Result]) -> Contents:
    sentences = [*methods.measurement(results), *diff.statistics(found, results), _software(results)]
    return Contents(diff.describe(found), sentences, list(_unknown_conditions(results)), {"runs": found.runs})


def from_comparison(
    found: Comparison, results: Sequence[Result], covers: Sequence[str], plans: Sequence[SweepPlan | None]
) -> Contents:
    """`results` are those of the runs that count. Runs from other tools' tables and folders have none.

    `plans` has an entry for each sweep, which is None if `sweep` did not take its runs.
    """
    sentences, lacks = list(methods.measurement(results)) if results else [], list(_unknown_conditions(results))
    if others := int(found.runs.sensors[found.runs.failed.isna()].isna().sum()):
        sentences.append(
            f"The times and energies of {text.count(others, 'run')} were taken from other tools' files, and compared "
            f"with tracemerge {exact_version()}."
        )
        lacks.append(
            f"The sensor, its response and the driver are not known for {text.count(others, 'run')} from other "
            "tools. Add them to the methods yourself."
        )
    if covers and not found.region:
        sentences.append(f"A run's energy covers {' or '.join(diff.COVERS[name] for name in covers)}.")
    if found.per not in (None, RUN) or found.per_node or found.region:
        sentences.append(f"Figures are the energy and time{compare.scope_of_figures(found)}.")
    sentences += dict.fromkeys(_how_set(factor) for plan in plans if plan for factor in plan.factors())
    if not all(plans) and {CLOCK, CAP} & {*re.split(f"{CROSS}|{EITHER}", found.by)}:
        lacks.append("How the clocks or caps were set is not known. Add it to the methods yourself.")
    sentences += compare.statistics(found)
    if results:
        sentences += [text.sentence_case(methods.gain(results)), _software(results)]
    return Contents(compare.describe(found, MOST_ROWS), sentences, lacks, {"runs": found.runs})


def _how_set(plan: SweepPlan) -> str:
    """Say how a sweep applied one setting."""
    what = {CLOCK: "The core clock", CAP: "The power cap"}.get(plan.name, f"The setting {plan.name}")
    commands = [plan.set_command, plan.launcher]
    if plan.through == "driver":
        how = "capped through the GPUs' driver, with no lower limit" if plan.name == CLOCK else "set through the driver"
    elif plan.through == "environment":
        how = "set as a variable of the program's environment"
    elif words := next((one for one in commands if any(f"{{{plan.name}}}" in word for word in one)), None):
        how = f"set by the command “{one_line(shlex.join(words), 120)}”"
    else:
        how = "passed to the program"
    return f"{what} was {how}{', and checked against each recording' if plan.name in (CLOCK, CAP) else ''}."


def _software(results: Sequence[Result]) -> str:
    found = {name: methods.versions(results, name) for name in ("Python", "NumPy", "SciPy", "pandas")}
    named = [f"{name} {', '.join(versions)}" for name, versions in found.items() if versions]
    return f"The analysis ran on {text.joined(named)}." if named else ""


def _unknown_conditions(results: Sequence[Result]) -> Iterator[str]:
    """Say what a reviewer may ask for and the results do not hold."""
    gpus = [result.sensors[result.sensors.primary & (result.sensors.kind == "gpu")] for result in results]
    conditions = {
        "driver": "driver's version",
        "power_cap_w": "power cap",
        "temperature_start_c": "starting temperature",
    }
    for column, what in conditions.items():
        if number := sum(bool(own[column].isna().any()) for own in gpus):
            some = f" for {number:,} of {text.count(len(results), 'run')}" if len(results) > 1 else ""
            yield f"The {what} is not known{some}. Add it to the methods yourself."


def write(contents: Contents, origin: Provenance, folder: Path) -> None:
    document, warnings = contents.document.down_to(USEFUL, lambda plot: True), contents.document.warnings
    texts = {}
    for plot in document.blocks(Plot):
        with canvas.column_figure() as figure:
            canvas.add_note(figure, warnings)
            canvas.set_height(figure, figure.get_figheight())
            write_frame(plots.draw(plot, figure), folder / f"{plot.name}.csv")
            canvas.spell_out(figure)
            canvas.save(figure, folder / f"{plot.name}.pdf", warnings)
        texts[f"{plot.name}-figure.tex"] = latex.figure(plot)
    for table in (*map(latex.facts_as_table, document.blocks(Facts)), *document.blocks(Table)):
        texts[f"{table.id}-table.tex"] = latex.table(table)
        write_frame(table.data, folder / f"{table.id}-table.csv")
    for name, rows in {**contents.data, "inputs": origin.inputs}.items():
        write_frame(rows, folder / f"{name}.csv")
    floats = [rf"\input{{{name.removesuffix('.tex')}}}" for name in texts]
    floats[8::8] = [rf"\clearpage{line}" for line in floats[8::8]]  # LaTeX can hold back only so many
    paragraph = " ".join(filter(None, contents.methods))
    if clauses := effects(warnings):
        paragraph += f" The figures are qualified as follows: {'; '.join(clauses)}."
    cited = re.sub(r"with tracemerge( \d[\w.+]*\w)?", r"\g<0>~\\cite{tracemerge}", latex.prose(paragraph), count=1)
    texts |= {
        "paper.tex": _DOCUMENT % "\n".join(floats),
        "methods.tex": _wrap(cited),
        "methods.txt": _wrap(paragraph),
        "tracemerge.bib": _BIBTEX,
        "notes.txt": _notes(contents, origin),
        HASHES: "".join(_hash_line(file, sha256) for file, sha256 in origin.checked.items()),
    }
    if origin.command:
        texts[SCRIPT] = _script(origin)
    for name, words in texts.items():
        (folder / name).write_text(words, encoding="utf-8", errors="surrogateescape")  # a file's name may be any bytes


def _notes(contents: Contents, origin: Provenance) -> str:
    """List, for the author, what the folder cannot say and every warning in full."""
    parts = {
        "What this folder lacks": [*contents.lacks, *origin.lacks],
        "Warnings": [f"[{one.code}] {one.message}" for one in at_level(contents.document.warnings, "warning")],
        "Notes": [f"[{one.code}] {one.message}" for one in at_level(contents.document.warnings, "note")],
    }
    return "\n".join(
        f"{title}\n" + ("".join(f"- {text.printable(line)}\n" for line in lines) or "None.\n")
        for title, lines in parts.items()
    )


def _wrap(words: str) -> str:
    return textwrap.fill(words, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def _script(origin: Provenance) -> str:
    commands = []
    for merge in origin.merges:
        move = "" if merge.directory == "." else f"cd ./{shlex.quote(merge.directory)} && "
        stored = shlex.quote(f"{merge.result}/summary.json")
        commands.append(f"[ -e {stored} ] || ({move}tracemerge merge {shlex.join(merge.arguments)})")
    output = ' -o "$new/compared"' if origin.command[0] == "compare" else ""
    commands.append(f'tracemerge {shlex.join(origin.command)}{output} --paper "$new"')
    return _SCRIPT.format(directory=shlex.quote(origin.directory), hashes=HASHES, commands="\n".join(commands))


def _hash_line(file: str, sha256: str) -> str:
    """Write a line as sha256sum does, which starts it with a backslash if the name has escapes."""
    name = file.replace("\\", r"\\").replace("\n", r"\n").replace("\r", r"\r")
    return f"{sha256}  {name}\n" if name == file else f"\\{sha256}  {name}\n"
