"""Find the best setting of one or more sweeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tracemerge.align import align
from tracemerge.api import arguments
from tracemerge.api.find_runs import Given, Progress, add_new, per_unit, results
from tracemerge.export.folder import staged
from tracemerge.formats import sweep as sweep_record
from tracemerge.model.comparison import CROSS, RUN, Comparison, PerUnit, run_table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions, UnitOptions
from tracemerge.model.result import Result
from tracemerge.pipeline.discover import read_hosts
from tracemerge.readers import recording
from tracemerge.readers.checks import require_within_limits
from tracemerge.readers.source import opened
from tracemerge.readers.sweeps import frontier, table
from tracemerge.report.study import compare as writer
from tracemerge.study import costs, runs, sweep, units
from tracemerge.study.runs import Doubts
from tracemerge.totals.host import attribute


class _Series(NamedTuple):
    runs: pd.DataFrame
    by: str
    warnings: list[Caveat]
    doubts: Doubts
    results: Mapping[str, Result]  # by source; other tools' files give none


def compare(
    *sweeps: Given,
    by: str | None = None,
    region: str | None = None,
    alpha: float = 1,
    beta: float = 1,
    max_slowdown: float | None = None,
    baseline: str | None = None,
    per_node: bool = False,
    per: str | None = None,
    step: str | None = None,
    skip: int = 0,
    work: Mapping[str, float | str] | None = None,
    output: str | PathLike[str] | None = None,
    paper: str | PathLike[str] | None = None,
    progress: Progress = lambda step: None,
) -> Comparison:
    """Find the best setting of a sweep. Return an object with `runs`, `settings`, `optima` and `warnings`.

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
    """
    if not sweeps:
        raise TracemergeError("There is nothing to compare. Name a sweep's folder, tagged recordings or a table.")
    if not (0 <= alpha <= 10 and 0 <= beta <= 10 and alpha + beta > 0 and (max_slowdown or 0) >= 0):
        raise TracemergeError("--alpha and --beta take 0 to 10, not both 0, and --max-slowdown cannot be negative.")
    found = _all_series(sweeps, by, region, per_unit(per, step, skip, work), progress)
    rows = pd.concat([series.runs for series in found], ignore_index=True)
    if per_node and (uncounted := rows.series[rows.hosts.isna() & rows.failed.isna()]).size:
        raise TracemergeError(
            f"{uncounted.iloc[0]} does not say how many nodes ran. Divide it yourself, and leave out --per-node."
        )
    if per_node:
        rows[["gpu_j", "gpu_sd_j", "node_j"]] = rows[["gpu_j", "gpu_sd_j", "node_j"]].div(rows.hosts, axis=0)
    warnings = [caveat for series in found for caveat in series.warnings]
    doubts = {name: unlike for series in found for name, unlike in series.doubts.items()}
    parts = str(baseline).split(",", found[0].by.count(CROSS))
    value = None if baseline is None else CROSS.join(part.rpartition("=")[2] for part in parts)
    comparison = sweep.comparison(rows, found[0].by, region, (alpha, beta), max_slowdown, value, warnings, per, doubts)
    if output is not None:
        progress("Drawing")
        with staged(Path(output), "compare") as folder:
            writer.write(comparison, folder)
    if paper is not None:
        progress("Drawing")
        choices = {"by": by, "region": region, "max_slowdown": max_slowdown, "baseline": baseline, "per_node": per_node}
        choices |= {"per": per, "step": step, "skip": skip or None}
        exponents = {} if alpha == beta == 1 else {"alpha": alpha, "beta": beta}
        _write_paper(paper, comparison, found, sweeps, {**choices, **exponents, "work": work})
    return comparison


def _write_paper(
    folder: str | PathLike[str],
    comparison: Comparison,
    found: Sequence[_Series],
    sweeps: Sequence[Given],
    keywords: Mapping[str, object],
) -> None:
    from tracemerge.api import paper
    from tracemerge.report.paper.compare import of

    every = {source: result for series in found for source, result in series.results.items()}
    counted = [
        every[source] for source in comparison.runs.source[comparison.runs.failed.isna()].unique() if source in every
    ]
    others: list[Path] = []
    for path in (Path(given) for given in sweeps if not isinstance(given, Result)):
        steps = frontier.steps(path) if path.is_dir() else []
        others += [file for step in steps for file in (*sorted(step.folder.glob("*.txt")), *step.exports)]
        others += [file for file in (path, path / sweep_record.FILE) if file.is_file() and str(file) not in every]
    covers = sorted({units.covers(result, comparison.per) for result in counted})
    contents = of(comparison, counted, covers, bool(keywords["per_node"]))
    paper.write(folder, contents, every, paper.command("compare", sweeps, **keywords), others)


def _all_series(
    sweeps: Sequence[Given], by: str | None, region: str | None, per: PerUnit, progress: Progress
) -> list[_Series]:
    found: list[_Series] = []
    tagged: dict[str, dict[str, Result]] = {}
    singles: dict[str, Result] = {}
    unread: list[Caveat] = []
    paths = {path.resolve(): path for path in arguments.paths(one for one in sweeps if not isinstance(one, Result))}
    given = {f"result {number}": one for number, one in enumerate(sweeps, 1) if isinstance(one, Result)}
    add_new(singles, {source: units.with_work(result, per.work, source) for source, result in given.items()})
    for path in paths.values():
        foreign = _frontier(path, progress) if path.is_dir() else _table(path, by)
        if foreign and region:
            raise TracemergeError(f"{path} has only whole runs, so --region cannot apply. Leave it out.")
        if foreign and per.unit not in (None, RUN):
            raise TracemergeError(f"{path} does not count steps or work. Divide it yourself, and leave out --per.")
        if foreign:
            found.append(foreign)
            continue
        own, caveats = results(path, per, progress)
        unread += caveats
        if (path / sweep_record.FILE).exists():
            unread += sweep_record.load(path).left_out()
        if len(own) > 1:
            tagged[str(path)] = own
        else:
            add_new(singles, own)
    for series, own in (tagged | ({"runs": singles} if singles else {})).items():
        tag = by.replace(",", CROSS, 1) if by else runs.varying_tag(own)
        rows, doubts = runs.runs(own, series, tag, region, per.unit)
        found.append(_Series(rows, tag, [*unread, *costs.inherited(own.items())], doubts, own))
        unread = []
    return found


def _table(path: Path, by: str | None) -> _Series | None:
    if not path.is_file():
        return None
    with opened(path) as source:
        if recording.recognises(source):
            return None
        if not table.recognises(source):
            raise TracemergeError(
                f"{path} is neither a recording nor a table of runs. A table has a header such as mhz,time_s,energy_j."
            )
        rows, name, warnings = table.read(source, str(path), by)
    require_within_limits(rows, str(path))
    return _Series(rows, name, list(warnings), {}, {})


def _frontier(root: Path, progress: Progress) -> _Series | None:
    rows, warnings = [], []
    for step in frontier.steps(root):
        progress(f"Reading {step.folder}")
        row: dict[str, object] = {"series": str(root), "setting": step.mhz, "source": str(step.folder)}
        row |= {"failed": step.failed, "time_s": step.time_s, "node_j": step.node_j, "hosts": step.nodes}
        if step.exports and not step.failed:
            try:
                row["gpu_j"] = _gpu_energy(step)
            except TracemergeError as problem:
                warnings.append(Caveat("unreadable_file", f"{step.folder} has no GPU energy. {problem}"))
        rows.append(row)
    return _Series(run_table(pd.DataFrame(rows)), "mhz", warnings, {}, {}) if rows else None


def _gpu_energy(step: frontier.Step) -> float:
    """Estimate GPU energy as mean power times the run's time, since Omnistat's exports have a coarse grid."""
    watts = 0.0
    for host, captures in read_hosts(step.exports, ReadOptions(), AlignOptions())[0].items():
        timeline = align(host, captures, AlignOptions())
        start, end = timeline.span
        if step.unix_ns:
            start, end = max(start, step.unix_ns[0]), min(end, step.unix_ns[1])
        if start >= end:
            raise TracemergeError("Its Omnistat export is of another time than its Cray counters. Export it again.")
        sensors = attribute(replace(timeline, about={"runs": [[start, end]]}), UnitOptions(), False)[0].sensors
        watts += (sensors.program_j / sensors.program_s)[sensors.primary].sum()
    return watts * (step.time_s or 0)
