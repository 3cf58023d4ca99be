"""Read sweeps into tables with one row for each run: from tagged results, a table of runs, or Frontier's folders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.align import align
from tracemerge.formats import sweep
from tracemerge.formats.sweep import CLOCK, SweepPlan
from tracemerge.model.columns.intervals import overlap_groups
from tracemerge.model.comparison import CROSS, GPU, NODE, RUN, PerUnit, are_crossed, run_table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.model.result import RegionPath, Result, repeats
from tracemerge.pipeline import Progress
from tracemerge.pipeline.discover import read_hosts
from tracemerge.pipeline.plan import MergeOptions
from tracemerge.readers import sweeps
from tracemerge.readers.checks import require_within_limits
from tracemerge.readers.files import has_format
from tracemerge.readers.source import open_source
from tracemerge.study import breakdown, costs, likeness, soundness
from tracemerge.study.find_runs import Results, add_new_runs, as_asked, find_results
from tracemerge.totals.host import attribute

_ROUND = "round"  # the tag that numbers a sweep's rounds, which is no setting


@dataclass(frozen=True)
class Sweep:
    """The runs of one sweep. They form one series, or several if a further tag was swept too."""

    runs: pd.DataFrame  # with the columns of model.comparison.RUN_COLUMNS
    by: str  # the name of the setting
    warnings: list[Caveat]
    unlike: Mapping[str, list[likeness.Unlike]] = field(default_factory=dict)  # by series: how its settings differ
    results: Results = field(default_factory=dict)  # other tools' files give none
    plan: SweepPlan | None = None  # if `sweep` took the runs


def read_sweeps(
    given: Sequence[Path | Result], by: str | None, region: str | None, per: PerUnit, progress: Progress
) -> list[Sweep]:
    """Read each path that holds several runs as a sweep. All single runs together form one more."""
    sweeps: list[Sweep] = []
    tagged: dict[str, Results] = {}
    plans: dict[str, SweepPlan] = {}
    singles: Results = {}
    warnings: list[Caveat] = []
    for number, item in enumerate(given, 1):
        if isinstance(item, Result):
            add_new_runs(singles, {f"result {number}": as_asked(item, per, f"result {number}")})
    for path in {item.resolve(): item for item in given if isinstance(item, Path)}.values():
        if foreign := _read_frontier(path, progress) if path.is_dir() else _read_table(path, by):
            _refuse_options(path, foreign, by, region, per)
            sweeps.append(foreign)
            continue
        results, own_warnings = find_results([path], per, progress)
        warnings += own_warnings
        if (path / sweep.FILE).exists():
            record = sweep.load(path)
            plans[str(path)], warnings = record.plan, [*warnings, *record.left_out()]
        if len(results) > 1 or str(path) in plans:
            tagged[str(path)] = results
        else:
            add_new_runs(singles, results)
    if singles:
        tagged["runs"] = singles
    for name, results in tagged.items():
        plan = plans.get(name)
        planned = CROSS.join(factor.name for factor in plan.factors()) if plan else None
        tag = by.replace(",", CROSS, 1) if by else planned or _varying_tag(results)
        runs = _table_of_runs(results, name, tag, region, per.unit)
        unlike = _check_likeness(runs, results, per.unit)
        warnings += costs.inherited_warnings(results.items())
        if costs.sampling_differs(results.values()):
            warnings.append(costs.SAMPLING_NOTE)
        sweeps.append(Sweep(runs, tag, warnings, unlike, results, plan))
        warnings = []
    return sweeps


def _refuse_options(path: Path, foreign: Sweep, by: str | None, region: str | None, per: PerUnit) -> None:
    """Refuse the options that other tools' runs cannot follow."""
    if region:
        raise TracemergeError(f"{path} has only whole runs, so --region cannot apply. Leave it out.")
    counting = {"--per": per.unit not in (None, RUN), "--step": per.step, "--work": per.work}
    if given := [option for option, value in counting.items() if value]:
        raise TracemergeError(f"{path} does not count steps or work. Divide it yourself, and leave out {given[0]}.")
    if path.is_dir() and by not in (None, foreign.by):
        raise TracemergeError(f"{path} is a sweep of {foreign.by}, so --by {by} cannot apply. Leave it out.")


def _tags(results: Results) -> pd.DataFrame:
    return pd.DataFrame([result.about.get("tags") or {} for result in results.values()], list(results))


def _varying_tag(results: Results) -> str:
    """Name the one tag that varies, or two that were swept together."""
    tags = _tags(results)
    varying = [str(name) for name in tags if name != _ROUND and tags[name].nunique() > 1]
    if len(varying) == 2 and are_crossed(tags, varying[0], varying[1]) and are_crossed(tags, varying[1], varying[0]):
        return CROSS.join(varying)
    if len(varying) != 1:
        found = f"The tags that vary are {', '.join(varying)}" if varying else "No tag varies between the runs"
        raise TracemergeError(f"{found}. Record with --tag KEY=VALUE, and name the key with --by.")
    return varying[0]


def _table_of_runs(results: Results, name: str, by: str, region: str | None, per: str | None) -> pd.DataFrame:
    """Make the table of a sweep's runs. Those that differ in a further swept tag form a series for each value."""
    tags, factors = _tags(results), by.split(CROSS)
    for factor in factors:
        if factor not in tags:
            have = f"Their tags are {', '.join(map(str, tags))}." if len(tags.columns) else "They have no tags."
            raise TracemergeError(f"No run in {name} has the tag '{factor}'. {have} Record with --tag {factor}=VALUE.")
    if len(factors) > 1:
        tags[by] = tags[factors[0]] + CROSS + tags[factors[1]]
    further = [tag for tag in map(str, tags) if tag not in (by, *factors, _ROUND) and are_crossed(tags, tag, by)]
    frames, drops_sampling = [], costs.sampling_differs(results.values())
    for source, result in results.items():
        own_tags, failure = tags.loc[source], costs.why_failed(result)
        has_setting = isinstance(own_tags[by], str)
        if has_setting and not failure:
            costs.require_unit(result, per, source)
        unit = per if per in costs.amounts(result) else None
        own, node = _whole_run(result, unit) if region is None else _one_part(result, region, unit, source)
        rows = _as_runs(result, costs.without_sampling(own, result, is_total=True) if drops_sampling else own, node)
        if not has_setting:
            failure = failure or f"no tag '{by}'"
        elif rows[["gpu_j", "node_j"]].isna().all(axis=None):
            failure = failure or "no GPU or node energy" + (f" for a region or kernel '{region}'" if region else "")
        primary = result.sensors[result.sensors.primary]
        watched_s = primary.traced_s.where(primary.traced_s > 0, primary.recorded_s)
        frames.append(
            rows.assign(
                series=" ".join([name, *(f"{tag}={own_tags[tag]}" for tag in further)]),
                setting=own_tags[by] if has_setting else "",
                source=source,
                failed=failure,
                hosts=result.sensors.host.nunique(dropna=False),
                sensors=" ".join(costs.sensor_shares(costs.used_sensors(result)).index),
                achieved_mhz=primary.busy_clock_hz.mean() / 1e6,
                throttled_share=(primary.throttled_s / watched_s).mean(),
                start_unix_s=result.start_ns / 1e9,
                **costs.conditions(result, len(rows)),  # type: ignore[arg-type]
            )
        )
    return run_table(pd.concat(frames, ignore_index=True))


def _as_runs(result: Result, own: pd.DataFrame, node: pd.DataFrame | None) -> pd.DataFrame:
    """Turn the costs of a result's primary sensors, and of its nodes, into the columns of a table of runs."""
    rows = pd.DataFrame({"time_s": own.time_s, "gpu_j": np.nan, "node_j": np.nan})
    if costs.primary_kind(result) == GPU:
        shared_j = np.hypot(own.shared_sd_j, own.hidden_sd_j)
        sd_j = np.hypot(np.fmax(own.noise_sd_j, own.spread_sd_j), shared_j)
        rows = rows.assign(gpu_j=own.cost_j, gpu_sd_j=sd_j, gpu_shared_sd_j=shared_j)
    return rows if node is None else rows.assign(node_j=node.cost_j, node_shared_sd_j=node.hidden_sd_j)


def _whole_run(result: Result, unit: str | None) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    return costs.total(result, unit), costs.node_total(result, unit)


def _one_part(result: Result, name: str, unit: str | None, source: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give the cost of a region, or failing that of a kernel, and what the nodes drew meanwhile."""
    rows = breakdown.parts(result, unit)
    if rows is None:
        raise TracemergeError(
            f"--region cannot apply per {unit} to {source}, whose regions include work that is not counted per "
            f"{unit}. If an earlier release merged its steps, merge them again."
        )
    chosen = _regions_named(rows[rows.scope == "region"], name)
    if not len(chosen):  # Kokkos names a kernel by its label, which a device trace puts in brackets
        is_named = [path[-1] == name or path[-1].endswith(f"[{name}]") for path in rows.path]
        chosen = rows[np.array(is_named, bool) & (rows.scope == "kernel")]
    own = chosen[costs.ADDITIVE].sum(min_count=1).to_frame().T.assign(time_s=_seconds(result, chosen))
    node_j = own.cost_j if costs.primary_kind(result) == NODE else chosen.node_j.sum(min_count=1)
    return own, own.assign(cost_j=node_j, hidden_sd_j=0.0)


def _regions_named(regions: pd.DataFrame, name: str) -> pd.DataFrame:
    """Select by a name, or by the end of a path `a > b`. Of a region inside itself, the outermost counts."""
    endings = {(name,), tuple(part.strip() for part in name.split(" > "))}

    def matches(path: RegionPath) -> bool:
        return any(path[-len(ending) :] == ending for ending in endings)

    return regions[
        np.array([matches(p) and not any(matches(p[:n]) for n in range(len(p))) for p in regions.path], bool)
    ]


def _seconds(result: Result, parts: pd.DataFrame) -> float:
    """Time parts: as long as each is open, or as its work runs if that is longer.

    That is the mean over processes that ran side by side, and the sum over those that followed one another.
    """
    names = {path[-1] for path in parts.path}
    rows = result.process_regions
    rows = rows[np.array([path[-1] in names for path in rows.path], bool) & (rows.calls > 0)]
    side_by_side = max(len(result.processes) / repeats(result), 1)  # a kernel is taken to run in all
    if len(rows) and (parts.scope == "region").all():
        rows = rows.drop_duplicates(["host", "pid"])
        cohorts = overlap_groups(rows.start_ns.to_numpy(np.int64), rows.end_ns.to_numpy(np.int64))
        side_by_side = len(rows) / len(set(cohorts))
    return float(parts[["host_s", "busy_s"]].max(axis=1).sum(min_count=1) / side_by_side)


def _check_likeness(runs: pd.DataFrame, results: Results, per: str | None) -> dict[str, list[likeness.Unlike]]:
    """Mark as failed, in `runs`, those that lack part of their energy. Say by series how the others still differ."""
    unlike = {}
    for series, usable in runs[runs.failed.isna()].groupby("series", sort=False):
        by_setting = {
            str(setting): {source: results[source] for source in own.source}
            for setting, own in usable.groupby("setting", sort=False)
        }
        partial = _partial_runs(by_setting)
        runs.loc[runs.source.isin(partial), "failed"] = runs.source.map(partial)
        whole = {
            setting: [result for source, result in own.items() if source not in partial]
            for setting, own in by_setting.items()
        }
        if found := likeness.differences({setting: own for setting, own in whole.items() if own}, per):
            unlike[str(series)] = found
    return unlike


def _partial_runs(by_setting: Mapping[str, Results]) -> dict[str, str]:
    """Say by source why runs would look too cheap.

    They are incomplete where other runs are whole, or they have less hardware than others of their setting.
    """
    results = {source: result for own in by_setting.values() for source, result in own.items()}
    reasons = {}
    for source, result in results.items():
        if codes := soundness.why_incomplete(result, list(results.values())):
            reasons[source] = f"incomplete or disturbed: {', '.join(codes)}"
    if len(reasons) == len(results):
        reasons = {}
    for own in by_setting.values():
        for noun, count in (("GPUs", likeness.count_gpus), ("hosts", likeness.count_hosts)):
            counts = {source: count(result) for source, result in own.items() if source not in reasons}
            most = max(counts.values(), default=0)
            reasons |= {source: f"only {n} of its setting's {most} {noun}" for source, n in counts.items() if n < most}
    return reasons


def _read_table(path: Path, by: str | None) -> Sweep | None:
    """Read a table of runs. None for a recording, and for a path that is no file."""
    if not path.is_file():
        return None
    with open_source(path) as source:
        if has_format(path, "recording"):
            return None
        if not sweeps.is_table_of_runs(source):
            raise TracemergeError(
                f"{path} is neither a recording nor a table of runs. A table has a header such as mhz,time_s,energy_j."
            )
        runs, setting, warnings = sweeps.read_runs(source, str(path), by)
    require_within_limits(runs, str(path))
    return Sweep(runs, setting, list(warnings))


def _read_frontier(root: Path, progress: Progress) -> Sweep | None:
    """Read the folders that a sweep of clocks on Frontier leaves, one for each job step. None for any other folder."""
    rows, warnings = [], []
    for step in sweeps.frontier_steps(root):
        progress(f"Reading {step.folder}")
        row: dict[str, object] = {"series": str(root), "setting": step.mhz, "source": str(step.folder)}
        row |= {"failed": step.failed, "time_s": step.time_s, "node_j": step.node_j, "hosts": step.nodes}
        if step.exports and not step.failed:
            try:
                row["gpu_j"] = _frontier_gpu_j(step)
            except TracemergeError as problem:
                warnings.append(Caveat("unreadable_file", f"{step.folder} has no GPU energy. {problem}"))
        rows.append(row)
    return Sweep(run_table(pd.DataFrame(rows)), CLOCK, warnings) if rows else None


def _frontier_gpu_j(step: sweeps.FrontierStep) -> float:
    """Estimate GPU energy as mean power times the run's time, since Omnistat's exports have a coarse grid."""
    watts = 0.0
    for host, captures in read_hosts(step.exports, MergeOptions())[0].items():
        timeline = align(host, captures, AlignOptions())
        start, end = timeline.span
        if step.unix_ns:
            start, end = max(start, step.unix_ns[0]), min(end, step.unix_ns[1])
        if start >= end:
            raise TracemergeError("Its Omnistat export is of another time than its Cray counters. Export it again.")
        totals, _ = attribute(replace(timeline, about={"runs": [[start, end]]}), UnitOptions(), plotted=False)
        sensors = totals.sensors[totals.sensors.primary]
        watts += (sensors.program_j / sensors.program_s).sum()
    return watts * (step.time_s or 0)
