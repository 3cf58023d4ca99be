"""Test whether two sets of runs differ in energy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from tracemerge.api.find_runs import Given, Progress, per_unit, results
from tracemerge.export import metrics
from tracemerge.export.folder import staged
from tracemerge.model.comparison import Difference
from tracemerge.report.html import notebook
from tracemerge.report.study import diff as writer
from tracemerge.report.text import terminal
from tracemerge.study.difference import difference


@dataclass(frozen=True, repr=False, eq=False)
class DifferenceReport(Difference):
    """A difference as Python users get it."""

    def metrics(self) -> dict[str, float]:
        """Return the changes of the total and of the outer regions as a flat dictionary."""
        return metrics.flat(metrics.of_difference(self))

    def __repr__(self) -> str:
        return terminal.as_text(terminal.Screen(writer.sections(self)))

    def _repr_html_(self) -> str:
        return notebook.fragment(writer.sections(self))


def diff(
    a: Given | Sequence[Given],
    b: Given | Sequence[Given],
    *,
    per: str | None = None,
    step: str | None = None,
    skip: int = 0,
    work: Mapping[str, float | str] | None = None,
    output: str | PathLike[str] | None = None,
    paper: str | PathLike[str] | None = None,
    progress: Progress = lambda step: None,
) -> DifferenceReport:
    """Test whether B's energy differs from A's. Return an object with `rows`, `sources` and `warnings`.

    Args:
        a: The runs before the change: a result, a recording, a folder of them, a glob, or a list of these. A run that
            is given twice counts once.
        b: The runs after the change, in the same forms.
        per: The unit to compare per: "step", a unit of work, or "run" for runs that are each the same whole job.
        step: A glob for the ranges that are steps, in runs that are not merged yet. With per="step", by default "step".
        skip: The number of warm-up steps to leave out in those runs.
        work: The amount of each unit of work in one step, or else in a run. "{NAME}" takes it from each run's tag.
        output: The folder for the HTML, Markdown, JSON and CSV. Without it, nothing is written.
        paper: The folder for a paper's plots, tables, methods and hashes.
        progress: Called with the name of each stage as it begins.
    """
    unit = per_unit(per, step, skip, work)
    before, unread_a = results(a, unit, progress)
    after, unread_b = (before, []) if b is a else results(b, unit, progress)
    plain = difference(before, after, per)
    found = replace(DifferenceReport(**vars(plain)), warnings=(*unread_a, *unread_b, *plain.warnings))
    if output is not None:
        with staged(Path(output), "diff") as folder:
            writer.write(found, folder)
    if paper is not None:
        from tracemerge.api.paper import command, write
        from tracemerge.report.paper.diff import of

        progress("Drawing")
        runs = {
            f"{label}: {s}": side[s]
            for label, side, used in zip("AB", (before, after), found.sources, strict=True)
            for s in used
        }
        words = command("diff", [a, b], per=per, step=step, skip=skip or None, work=work)
        write(paper, of(found, list(runs.values()), writer.TOP), runs, words)
    return found
