"""Read sweeps into tables with one row for each run: from tagged results, a table of runs, or Frontier's folders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.align import align
from tracemerge.formats import sweep
from tracemerge.model.columns.intervals import overlap_groups
from tracemerge.model.comparison import CROSS, RUN, PerUnit, crossed, run_table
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
from tracemerge.study import costs, likeness
from tracemerge.study.find_runs import Results, add_new_runs, find_results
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


def read_sweeps(
    given: Sequence[Path | Result], by: str | None, region: str | None, per: PerUnit, progress: Progress
) -> list[Sweep]:
    """Read each path that holds several runs as a sweep. All single runs together form one more."""
    sweeps: list[Sweep] = []
    tagged: dict[str, Results] = {}
    singles: Results = {}
    warnings: list[Caveat] = []
    for number, item in enumerate(given, 1):
        if isinstance(item, Result):
            add_new_runs(singles, {f"result {number}": costs.with_work(item, per.work, f"result {number}")})
    for path in {item.resolve(): item for item in given if isinstance(item, Path)}.values():
        if foreign := _read_frontier(path, progress) if path.is_dir() else _read_table(path, by):
            if region:
                raise TracemergeError(f"{path} has only whole runs, so --region cannot apply. Leave it out.")
            if per.unit not in (None, RUN):
                raise TracemergeError(f"{path} does not count steps or work. Divide it yourself, and leave out --per.")
            sweeps.append(foreign)
            continue
        results, own_warnings = find_results([path], per, progress)
        warnings += own_warnings
        if (path / sweep.FILE).exists():
            warnings += sweep.load(path).left_out()
        if len(results) > 1:
            tagged[str(path)] = results
        else:
            add_new_runs(singles, results)
    if singles:
        tagged["runs"] = singles
    for name, results in tagged.items():
        tag = by.replace(",", CROSS, 1) if by else _varying_tag(results)
        runs = _table_of_runs(results, name, tag, region, per.unit)
        unlike = _check_likeness(runs, results, per.unit)
        sweeps.append(Sweep(runs, tag, [*warnings, *costs.inherited_warnings(results.items())], unlike, results))
        warnings = []
    return sweeps


def _tags(results: Results) -> pd.DataFrame:
    return pd.DataFrame([result.about.get("tags") or {} for result in results.values()], list(results))


def _varying_tag(results: Results) -> str:
    """Name the one tag that varies, or two that were swept together."""
    tags = _tags(results)
    varying = [str(name) for name in tags if name != _ROUND and tags[name].nunique() > 1]
    if len(varying) == 2 and crossed(tags, varying[0], varying[1]) and crossed(tags, varying[1], varying[0]):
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
    further = [tag for tag in map(str, tags) if tag not in (by, *factors, _ROUND) and crossed(tags, tag, by)]
    frames = []
    for source, result in results.items():
        own_tags, failure = tags.loc[source], costs.why_failed(result)
        has_setting = isinstance(own_tags[by], str)
        if has_setting and not failure:
            costs.require_unit(result, per, source)
        unit = per if per in costs.amounts(result) else None
        rows = _whole_run(result, unit) if region is None else _one_region(result, region, unit)
        if not has_setting:
            failure = failure or f"no tag '{by}'"
        elif rows[["gpu_j", "node_j"]].isna().all(axis=None):
            failure = failure or "no GPU or node energy" + (f" for a region '{region}'" if region else "")
        primary = result.sensors[result.sensors.primary]
        watched_s = primary.traced_s.where(primary.traced_s > 0, primary.recorded_s)
        frames.append(
            rows.assign(
                series=" ".join([name, *(f"{tag}={own_tags[tag]}" for tag in further)]),
                setting=own_tags[by] if has_setting else "",
                source=source,
                failed=failure,
                hosts=result.sensors.host.nunique(dropna=False),
                sensors=" ".join(costs.sensor_shares(result).index),
                achieved_mhz=primary.busy_clock_hz.mean() / 1e6,
                throttled_share=(primary.throttled_s / watched_s).mean(),
                start_unix_s=result.start_ns / 1e9,
                **costs.conditions(result, len(rows)),  # type: ignore[arg-type]
            )
        )
    return run_table(pd.concat(frames, ignore_index=True))


def _is_primary(result: Result, kind: str) -> bool:
    return bool((result.sensors.kind[result.sensors.primary] == kind).any())


def _whole_run(result: Result, unit: str | None) -> pd.DataFrame:
    total, of_nodes = costs.of_unit(result, unit), costs.per_unit(costs.of_runs(result, "node"), result, unit)
    node_j, part = of_nodes.cost_j, costs.served_part(result, unit)
    if part or (unit and len(result.steps)):
        # A node's energy is not split into steps or phases, so what is compared must fill nearly all its time.
        share = total.time_s / of_nodes.time_s
        node_j = (node_j * share).where(share.between(0.95, 1.05) & (part in (None, "requests"))).head(1)
        if _is_primary(result, "node"):
            node_j = total.cost_j
    gpu_j = total.cost_j if _is_primary(result, "gpu") else np.nan
    return pd.DataFrame({"time_s": total.time_s, "gpu_j": gpu_j, "gpu_sd_j": total.sd_j, "node_j": node_j})


def _one_region(result: Result, region: str, unit: str | None) -> pd.DataFrame:
    """Give the figures of a region: a name, or the end of a path `a > b`. Inside itself, the outermost counts."""
    endings = {(region,), tuple(part.strip() for part in region.split(" > "))}

    def matches(path: RegionPath) -> bool:
        return any(path[-len(ending) :] == ending for ending in endings)

    paths = result.regions.path
    chosen = np.array([matches(p) and not any(matches(p[:n]) for n in range(1, len(p))) for p in paths], bool)
    cost, rows = costs.of_regions(result)[chosen], result.regions[chosen]
    figures = {
        "time_s": _region_seconds(result, set(rows.path)) / repeats(result),
        "gpu_j": cost.cost_j.sum(min_count=1) if _is_primary(result, "gpu") else np.nan,
        "gpu_sd_j": cost.sd_j.sum(),
        "node_j": rows.node_j.sum(min_count=1) / repeats(result),
    }
    return pd.DataFrame([figures]) / (costs.amounts(result)[unit] if unit else 1)


def _region_seconds(result: Result, paths: set[RegionPath]) -> float:
    """Time the regions: as long as each is open, or as its work runs if that is longer.

    That is the mean over processes that ran side by side, and the sum over those that followed one another.
    """
    rows = result.process_regions[[path in paths for path in result.process_regions.path]]
    rows = rows[rows.calls > 0]
    side_by_side = overlap_groups(rows.start_ns.to_numpy(np.int64), rows.end_ns.to_numpy(np.int64))
    seconds = rows[["host_s", "time_s"]].max(axis=1)
    return float(seconds.groupby([rows.path.to_numpy(), side_by_side], sort=False).mean().sum(min_count=1))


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
        if codes := likeness.why_incomplete(result, list(results.values())):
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
    return Sweep(run_table(pd.DataFrame(rows)), "mhz", warnings) if rows else None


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
