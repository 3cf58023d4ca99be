"""`diff`, which tests whether one set of runs used less energy than another. The package `study` does the work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from tracemerge.api import arguments
from tracemerge.api.measure import Measurement, Measurements
from tracemerge.export import metrics
from tracemerge.export.folder import staging_folder
from tracemerge.model.comparison import Difference, PerUnit, check_scope
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.report import diff as writer
from tracemerge.report.render import html, text
from tracemerge.study import paired
from tracemerge.study.difference import difference
from tracemerge.study.find_runs import Given, find_results

Runs = Given | Measurement | Sequence[Given | Measurement]


@dataclass(frozen=True, repr=False, eq=False)
class DifferenceReport(Difference):
    """What `diff` found: B against A. It prints as the terminal's summary, and shows as a report in a notebook.

    Attributes:
        rows: A DataFrame of changes, each with its bounds and its `verdict`: the total first, and then its parts.
        runs: A DataFrame of each run's total, with its `side` and its `source`.
        sources: The sources of A's runs, and those of B's.
        warnings: What to know before using the figures, each as a `Caveat`.
        per: The unit that every figure is for, or None for a whole run.
        scope: Whose energy the total is, such as "gpu" or "node".
        covers: The time that the totals are for, such as "traced" or "steps".
        unlike: The ways in which the sides differ, so that no change can be declared.
        incomplete: The codes of the warnings by which B's total is incomplete or disturbed.
        renamed: The names in A and in B of the regions that were taken for one.
        outliers: A DataFrame of the steps that lie far from their run's usual one.
        explanation: The row that is the `culprit`, and the kernels that `went` and `came` there.
    """

    def metrics(self) -> dict[str, float]:
        """Give the changes of the total, the node and the outer regions to an experiment tracker.

        Returns:
            A flat dictionary for `wandb.log` or `mlflow.log_metrics`, without the figures that are missing.
        """
        return metrics.for_difference(self)

    def __repr__(self) -> str:
        return text.as_text(writer.describe(self))

    def _repr_html_(self) -> str:
        return html.fragment(writer.describe(self))


def diff(
    a: Runs,
    b: Runs | None,
    *,
    per: str | None = None,
    step: str | None = None,
    skip: int | None = None,
    work: Mapping[str, float | str] | None = None,
    scope: str | None = None,
    output: str | PathLike[str] | None = None,
    paper: str | PathLike[str] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> DifferenceReport:
    """Test whether B's energy differs from A's.

    Args:
        a: The runs before the change: a result, a recording, a folder of them, a glob, a `Measurement`, or a list of
            these. A run that is given twice counts once.
        b: The runs after the change, in the same forms. None sets A against itself, to see if it is `incomplete`.
        per: The unit to compare per: "step", a unit of work, or "run" for runs that are each the same whole job.
        step: A glob for the ranges that are steps. With per="step", by default "step". A stored result must agree.
        skip: The number of warm-up steps to leave out. Likewise.
        work: The amount of each unit of work in one step, or else in a run. "{NAME}" takes it from each run's tag.
        scope: "gpu" or "node", to compare only that energy. By default, both where both were measured.
        output: The folder for the HTML, Markdown, JSON and CSV. Without it, nothing is written.
        paper: The folder for a paper's plots, tables, methods and hashes.
        progress: Called with the name of each stage as it begins.

    Returns:
        The change of the total and of each of its parts, with 95% bounds and verdicts.
    """
    arguments.check_types(diff, locals())
    check_scope(scope)
    unit = PerUnit(per, step, skip, arguments.mapping("work", work, str, '{"tokens": 4096}'))
    given_a = _side("a", a)
    given_b = given_a if b is None else _side("b", b)
    if any(isinstance(run, Measurement) for run in (*given_a, *given_b)):
        if unit != PerUnit() or scope or paper:
            raise TracemergeError("Measurements are compared per call, and take no option but output=.")
        found = _between_measurements(given_a, given_b)
    else:
        before, left_out_a = find_results(given_a, unit, progress)
        after, left_out_b = (before, left_out_a) if b is None else find_results(given_b, unit, progress)
        found = difference(before, after, per, scope)
        unread = {caveat.code for caveat in left_out_b} & {"run_left_out"}
        warnings = tuple(dict.fromkeys([*left_out_a, *left_out_b, *found.warnings]))
        found = replace(found, warnings=warnings, incomplete=tuple(sorted({*found.incomplete, *unread})))
    if output is not None:
        with staging_folder(Path(output), "diff") as stage:
            writer.write(found, stage)
    if paper is not None:
        from tracemerge.api.paper import as_command, write
        from tracemerge.report.paper import from_difference

        progress("Drawing")
        used = {f"A: {source}": before[source] for source in found.sources[0]}
        used |= {f"B: {source}": after[source] for source in found.sources[1]}
        command = as_command("diff", [a, b], per=per, step=step, skip=skip, work=work, scope=scope)
        write(paper, from_difference(found, list(used.values())), used, command)
    return DifferenceReport(**vars(found))


def _side(name: str, given: Runs) -> list[Any]:
    if isinstance(given, Measurements):
        raise TracemergeError(f"{name}= holds several functions. Pick one, as in found[{next(iter(given))!r}].")
    runs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not runs:
        raise TracemergeError(f"{name}= is empty. Give at least one run.")
    for run in runs:
        if not isinstance(run, str | PathLike | Result | Measurement):
            raise TracemergeError(f"{name}= takes a result, a path or a glob, or a list of these, not {run!r}.")
    return runs


def _between_measurements(a: Sequence[Measurement], b: Sequence[Measurement]) -> Difference:
    if not all(isinstance(run, Measurement) for run in (*a, *b)):
        raise TracemergeError("A Measurement is of one call, and can be set only against other Measurements.")
    found = paired.difference(*(list(dict.fromkeys(one._cost for one in side)) for side in (a, b)))
    own = (caveat for one in (*a, *b) for caveat in one.warnings)
    return replace(found, warnings=tuple(dict.fromkeys([*found.warnings, *own])))
