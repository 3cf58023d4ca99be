"""`diff` and `compare`, which set runs against each other. The package `study` does the work."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from tracemerge.api import arguments
from tracemerge.export import metrics
from tracemerge.export.folder import staged
from tracemerge.formats import sweep as stored_sweep
from tracemerge.model.comparison import Comparison, Difference, PerUnit
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.readers.sweeps import frontier_steps
from tracemerge.report import compare as comparison_writer
from tracemerge.report import diff as difference_writer
from tracemerge.report.render import html, text
from tracemerge.study import costs
from tracemerge.study.difference import difference
from tracemerge.study.find_runs import Given, Results, find_results
from tracemerge.study.optimum import comparison
from tracemerge.study.series import read_sweeps


@dataclass(frozen=True, repr=False, eq=False)
class DifferenceReport(Difference):
    """What `diff` found: B against A. It prints as the terminal's summary, and shows as a report in a notebook.

    Attributes:
        rows: A DataFrame of changes, each with its bounds and its `verdict`: the total, then regions, then kernels.
        runs: A DataFrame of each run's total, with its `side` and its `source`.
        sources: The sources of A's runs, and those of B's.
        warnings: What to know before using the figures, each as a `Caveat`.
        per: The unit that every figure is for, or None for a whole run.
        covers: The time that the totals are for, such as "traced" or "steps".
        unlike: The ways in which the sides differ, so that no change can be declared.
        incomplete: The codes of the warnings by which B's total is incomplete or disturbed.
        renamed: The names in A and in B of the regions that were taken for one.
    """

    def metrics(self) -> dict[str, float]:
        """Give the changes of the total and of the outer regions to an experiment tracker.

        Returns:
            A flat dictionary for `wandb.log` or `mlflow.log_metrics`, without the figures that are missing.
        """
        return metrics.for_difference(self)

    def __repr__(self) -> str:
        return text.as_text(difference_writer.describe(self))

    def _repr_html_(self) -> str:
        return html.fragment(difference_writer.describe(self))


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
    progress: Callable[[str], None] = lambda stage: None,
) -> DifferenceReport:
    """Test whether B's energy differs from A's.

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

    Returns:
        The change of the total, of each region and of each kernel, with 95% bounds and verdicts.
    """
    arguments.check_types(diff, locals())
    unit = PerUnit(per, step, skip, arguments.mapping("work", work, str, '{"tokens": 4096}'))
    before, warnings_a = find_results(_side("a", a), unit, progress)
    after, warnings_b = (before, []) if b is a else find_results(_side("b", b), unit, progress)
    found = DifferenceReport(**vars(difference(before, after, per)))
    found = replace(found, warnings=(*warnings_a, *warnings_b, *found.warnings))
    if output is not None:
        with staged(Path(output), "diff") as stage:
            difference_writer.write(found, stage)
    if paper is not None:
        from tracemerge.api.paper import as_command, write
        from tracemerge.report.paper import from_difference

        progress("Drawing")
        used = {f"A: {source}": before[source] for source in found.sources[0]}
        used |= {f"B: {source}": after[source] for source in found.sources[1]}
        command = as_command("diff", [a, b], per=per, step=step, skip=skip or None, work=work)
        write(paper, from_difference(found, list(used.values())), used, command)
    return found


def _side(name: str, given: Given | Iterable[Given]) -> list[Given]:
    runs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for run in runs:
        if not isinstance(run, str | PathLike | Result):
            raise TracemergeError(f"{name}= takes a result, a path or a glob, or a list of these, not {run!r}.")
    return runs


def compare(
    *sweeps: Given,
    by: str | None = None,
    region: str | None = None,
    alpha: float = 1,
    beta: float = 1,
    max_slowdown: float | None = None,
    baseline: str | float | None = None,
    per_node: bool = False,
    per: str | None = None,
    step: str | None = None,
    skip: int = 0,
    work: Mapping[str, float | str] | None = None,
    output: str | PathLike[str] | None = None,
    paper: str | PathLike[str] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Find the best setting of a sweep.

    Args:
        *sweeps: Sweeps, tables of runs, tagged recordings or results. Each sweep or table is one series, and single
            runs form one together. A run that is given twice counts once.
        by: The tag or column that holds the setting. Two tags, as "mhz,cap_w", are compared together. By default,
            the one or two that vary.
        region: The region to compare, as a name or a path such as "step > solve". By default, the whole run.
        alpha: The exponent of energy in the objective E^alpha t^beta.
        beta: The exponent of time in it.
        max_slowdown: Also find the best setting that is at most this many percent slower than the baseline.
        baseline: The setting that changes are measured from. By default, the fastest.
        per_node: Whether to divide energy by the number of nodes.
        per: The unit to compare per: "step", a unit of work, or "run" for runs that are each the same whole job.
        step: A glob for the ranges that are steps, in runs that are not merged yet. With per="step", by default "step".
        skip: The number of warm-up steps to leave out in those runs.
        work: The amount of each unit of work in one step, or else in a run. "{NAME}" takes it from each run's tag.
        output: The folder for the page, the plots and the tables. Without it, nothing is written.
        paper: The folder for a paper's plots, tables, methods and hashes.
        progress: Called with the name of each stage as it begins.

    Returns:
        Each setting's time and energy, and the best settings with those that cannot be told from them.
    """
    arguments.check_types(compare, locals())
    if not sweeps:
        raise TracemergeError("There is nothing to compare. Name a sweep's folder, tagged recordings or a table.")
    if not (0 <= alpha <= 10 and 0 <= beta <= 10 and alpha + beta > 0 and (max_slowdown or 0) >= 0):
        raise TracemergeError("--alpha and --beta take 0 to 10, not both 0, and --max-slowdown cannot be negative.")
    given = [item if isinstance(item, Result) else arguments.path(item) for item in sweeps]
    unit = PerUnit(per, step, skip, arguments.mapping("work", work, str, '{"tokens": 4096}'))
    series = read_sweeps(given, by, region, unit, progress)
    found = comparison(
        series,
        exponents=(alpha, beta),
        max_slowdown=max_slowdown,
        baseline=None if baseline is None else str(baseline),
        per_node=per_node,
        region=region,
        per=per,
    )
    if output is not None:
        progress("Drawing")
        with staged(Path(output), "compare") as stage:
            comparison_writer.write(found, stage)
    if paper is not None:
        from tracemerge.api.paper import as_command, write
        from tracemerge.report.paper import from_comparison

        progress("Drawing")
        results = {source: result for sweep in series for source, result in sweep.results.items()}
        used = [results[source] for source in found.runs.source[found.runs.failed.isna()].unique() if source in results]
        covers = sorted({costs.time_covered(result, per) for result in used})
        choices = {"by": by, "region": region, "max_slowdown": max_slowdown, "baseline": baseline, "per_node": per_node}
        choices |= {"per": per, "step": step, "skip": skip or None}
        if not alpha == beta == 1:
            choices |= {"alpha": alpha, "beta": beta}
        command = as_command("compare", sweeps, **choices, work=work)
        write(paper, from_comparison(found, used, covers, per_node), results, command, _other_files(given, results))
    return found


def _other_files(given: Sequence[Path | Result], results: Results) -> list[Path]:
    """List the files that a comparison read beside its results' inputs: tables, sweeps' records and Frontier's."""
    files: list[Path] = []
    for path in (item for item in given if isinstance(item, Path)):
        for step in frontier_steps(path) if path.is_dir() else []:
            files += [*sorted(step.folder.glob("*.txt")), *step.exports]
        files += [file for file in (path, path / stored_sweep.FILE) if file.is_file() and str(file) not in results]
    return files


def compare_sweep(
    record: stored_sweep.SweepRecord, folder: Path, progress: Callable[[str], None]
) -> tuple[Comparison, Path]:
    """Compare a sweep's runs as its plan says. Return the comparison, and the folder of its page and plots."""
    plan, left_out = record.plan, record.left_out()
    if not any(run.state == stored_sweep.DONE for run in record.runs):
        raise TracemergeError(f"No run counts. {left_out[0].message} {folder / stored_sweep.FILE} lists them all.")
    found = compare(
        folder,
        by=",".join(factor.name for factor in plan.factors()),
        region=plan.region,
        max_slowdown=plan.max_slowdown,
        per=plan.per,
        step=plan.step,
        skip=plan.skip,
        work=plan.work,
        progress=progress,
    )
    found = replace(found, warnings=tuple(dict.fromkeys((*left_out, *found.warnings))))
    output = Path(os.path.relpath(f"{folder.resolve()}.compared"))
    with staged(output, "compare") as stage:
        comparison_writer.write(found, stage)
    return found, output
