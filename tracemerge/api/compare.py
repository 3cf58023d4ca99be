"""`compare`, which finds the best setting of a sweep. The package `study` does the work."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from tracemerge.api import arguments
from tracemerge.export.folder import staging_folder
from tracemerge.formats import sweep as stored_sweep
from tracemerge.model.comparison import RUN, Comparison, PerUnit, check_scope
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.readers.sweeps import frontier_steps
from tracemerge.report import compare as writer
from tracemerge.study import costs
from tracemerge.study.find_runs import Given, Results
from tracemerge.study.optimum import comparison
from tracemerge.study.series import read_sweeps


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
    skip: int | None = None,
    work: Mapping[str, float | str] | None = None,
    scope: str | None = None,
    output: str | PathLike[str] | None = None,
    paper: str | PathLike[str] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Find the best setting of a sweep. The options that `tracemerge sweep` was given hold unless they are given anew.

    Args:
        *sweeps: Sweeps, tables of runs, tagged recordings or results. Each sweep or table is one series, and single
            runs form one together. A run that is given twice counts once.
        by: The tag or column that holds the setting. Two tags, as "mhz,cap_w", are compared together. By default,
            the one or two that vary.
        region: The region or kernel to compare, as a name or a path such as "step > solve". "" is the whole run.
        alpha: The exponent of energy in the objective E^alpha t^beta.
        beta: The exponent of time in it.
        max_slowdown: Also find the best setting that is at most this many percent slower than the baseline.
        baseline: The setting that changes are measured from. By default, the fastest.
        per_node: Whether to divide energy by the number of nodes.
        per: The unit to compare per: "step", a unit of work, or "run" for runs that are each the same whole job.
        step: A glob for the ranges that are steps. With per="step", by default "step". A stored result must agree.
        skip: The number of warm-up steps to leave out. Likewise.
        work: The amount of each unit of work in one step, or else in a run. "{NAME}" takes it from each run's tag.
        scope: "gpu" or "node", to compare only that energy. By default, both where both were measured.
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
    check_scope(scope)
    stated = {"region": region, "max_slowdown": max_slowdown, "per": per, "step": step, "skip": skip, "scope": scope}
    options = _with_sweeps_own(given, stated, arguments.mapping("work", work, str, '{"tokens": 4096}'))
    unit = PerUnit(options["per"], options["step"], options["skip"], options["work"])
    series = read_sweeps(given, by, options["region"] or None, unit, progress)
    found = comparison(
        series,
        exponents=(alpha, beta),
        max_slowdown=options["max_slowdown"],
        baseline=None if baseline is None else str(baseline),
        per_node=per_node,
        region=options["region"] or None,
        per=unit.unit,
        scope=options["scope"],
    )
    if output is not None:
        progress("Drawing")
        with staging_folder(Path(output), "compare") as stage:
            writer.write(found, stage)
    if paper is not None:
        from tracemerge.api.paper import as_command, write
        from tracemerge.report.paper import from_comparison

        progress("Drawing")
        results = {source: result for sweep in series for source, result in sweep.results.items()}
        used = [results[source] for source in found.runs.source[found.runs.failed.isna()].unique() if source in results]
        covers = sorted({costs.time_covered(result, found.per) for result in used})
        choices: dict[str, Any] = {"by": by, "baseline": baseline, "per_node": per_node, **options}
        if not alpha == beta == 1:
            choices |= {"alpha": alpha, "beta": beta}
        contents = from_comparison(found, used, covers, [sweep.plan for sweep in series])
        write(paper, contents, results, as_command("compare", sweeps, **choices), _other_files(given, results))
    return found


def _with_sweeps_own(given: Sequence[Path | Result], stated: dict[str, Any], work: dict[str, str]) -> dict[str, Any]:
    """Fill in the options that are not stated from the plans of the sweeps' folders, which must agree on them."""
    folders = [path for path in given if isinstance(path, Path) and (path / stored_sweep.FILE).is_file()]
    plans = [stored_sweep.load(folder).plan for folder in folders]

    def as_planned(option: str, values: list[Any]) -> Any:
        if len(set(values)) > 1:
            each = ", ".join(f"{folder}: {value}" for folder, value in zip(folders, values, strict=True))
            raise TracemergeError(f"The sweeps were made with different {option} ({each}). Give the one to use.")
        return next(iter(values), None)

    options = dict(stated)
    for name in (name for name, value in stated.items() if value is None):
        options[name] = as_planned(f"--{name.replace('_', '-')}", [getattr(plan, name) for plan in plans])
    if stated["skip"] is None and (not options["skip"] or options["per"] in (None, RUN)):
        options["skip"] = None
    units = dict.fromkeys(unit for plan in plans for unit in plan.work if unit not in work)
    return options | {
        "work": work | {u: as_planned(f"--work {u}", [plan.work.get(u) for plan in plans]) for u in units}
    }


def _other_files(given: Sequence[Path | Result], results: Results) -> list[Path]:
    """List the files that a comparison read beside its results' inputs: tables, sweeps' records and Frontier's."""
    files: list[Path] = []
    for path in (item for item in given if isinstance(item, Path)):
        for step in frontier_steps(path) if path.is_dir() else []:
            files += [*sorted(step.folder.glob("*.txt")), *step.exports]
        files += [file for file in (path, path / stored_sweep.FILE) if file.is_file() and str(file) not in results]
    return files
