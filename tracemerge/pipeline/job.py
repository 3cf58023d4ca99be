"""What belongs to a job as a whole and to no one host: shared regions, intervals, accounting and hardware counters.

Most merges have none of these, so the code for each is imported only where it is needed.
"""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.align import names
from tracemerge.formats import marks
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import NONE, RANGES, codes_of, concat, table
from tracemerge.model.counter_metrics import SEPARATOR
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.job import Accounting, Interval
from tracemerge.model.options import AlignOptions
from tracemerge.model.result import REPEATED, Result
from tracemerge.readers import Group

SHARED_REGIONS = "job-regions"  # the format of a capture whose regions hold for every host


class RankRegions(NamedTuple):
    """One rank's regions, which --job-regions may apply to every host."""

    rank: float  # infinite if it is not known
    capture: Capture


def read_job_marks(groups: Sequence[Group]) -> tuple[list[Capture], list[Caveat]]:
    """Read the regions that `tracemerge mark --job` stored."""
    captures, warnings = [], []
    for (path,) in (group.paths for group in groups):
        stored = marks.shell_marks(path)
        if unclosed := [mark.name for mark in stored if not mark.end_ns]:
            message = f"{path}: left out {text.listed(unclosed, 3)}, which never closed. Stop every mark."
            warnings.append(Caveat("unclosed_ranges", message))
        if closed := [mark for mark in stored if mark.end_ns]:
            captures.append(_as_shared_regions(str(path), pd.DataFrame(closed)))
    return captures, warnings


def regions_of_lowest_rank(capture: Capture) -> RankRegions | None:
    """Take from a file the regions of its lowest rank's main thread, and those that hold for its whole host."""
    rows = capture.ranges[(capture.ranges.role == "region") & (capture.ranges.task_mark == NONE)]
    rows = rows[(rows.pid != NONE) | (rows["name"] != REPEATED)]  # each host has its own runs of `record --repeat`
    if capture.clock.kind != "unix" or not len(rows):
        return None
    ranks = {pid: process.rank for pid, process in capture.processes.items() if process.rank is not None}
    order = rows.assign(of_host=rows.pid == NONE, rank=rows.pid.map(ranks).fillna(math.inf), side=rows.pid != rows.tid)
    first = order.sort_values(["of_host", "rank", "side", "start_ns"]).iloc[0]
    chosen = (rows.pid == NONE) | ((rows.pid == first.pid) & (rows.tid == first.tid))
    return RankRegions(float(first["rank"]), _as_shared_regions(capture.source, rows[chosen]))


def lowest_rank(candidates: Iterable[RankRegions | None]) -> Capture:
    """Choose, from all files' regions, those of the job's lowest rank."""
    lowest = min(filter(None, candidates), key=lambda regions: regions.rank, default=None)
    if lowest is None:
        raise TracemergeError("--job-regions needs regions on the wall clock, and no input has any. Leave it out.")
    return lowest.capture


def _as_shared_regions(source: str, ranges: pd.DataFrame) -> Capture:
    rows = table(RANGES, start_ns=ranges.start_ns, end_ns=ranges.end_ns, name=ranges["name"], pid=NONE, tid=NONE)
    return Capture(source, SHARED_REGIONS, ranges=rows)


def with_shared_regions(captures: Sequence[Capture], shared: Sequence[Capture]) -> list[Capture]:
    """Add the job's regions to one host's captures. They replace its own of those names, which would nest in them."""
    shared_names = [name for capture in shared for name in capture.ranges["name"].unique()]
    own = []
    for capture in captures:
        replaced = (capture.ranges.role == "region") & capture.ranges["name"].isin(shared_names)
        if replaced.any():
            capture = replace(capture, ranges=capture.ranges[~replaced].reset_index(drop=True))
        own.append(capture)
    return [*own, *shared]


def store_power(scratch: Path, number: int, host: str | None, power: pd.DataFrame) -> None:
    """Keep a host's power for `with_intervals`. Intervals count from the run's start, which no one host knows."""
    (scratch / f"power-{number}.pickle").write_bytes(pickle.dumps((host, power)))


def with_intervals(result: Result, intervals: Sequence[Interval], scratch: Path) -> Result:
    """Add the energy of the intervals that --between names."""
    if not intervals:
        return result
    from tracemerge.totals.job import interval_energies

    powers = (pickle.loads(path.read_bytes()) for path in sorted(scratch.glob("power-*.pickle")))
    energies, warnings = interval_energies(result, intervals, powers)
    return replace(result, about={**result.about, "intervals": energies}, warnings=(*result.warnings, *warnings))


def read_accounting(groups: Sequence[Group]) -> tuple[dict[str, Accounting], list[Caveat]]:
    """Read sacct's jobs, by id. A file that was only found in a folder may fail without failing the merge."""
    jobs: dict[str, Accounting] = {}
    warnings: list[Caveat] = []
    for group in groups:
        from tracemerge.readers.text import sacct

        try:
            own_jobs, own_warnings = sacct.read_jobs(group.paths[0])
        except TracemergeError as problem:
            if group.named:
                raise
            warnings.append(Caveat("skipped_files", str(problem)))
        else:
            jobs |= own_jobs
            warnings += own_warnings
    return jobs, warnings


def with_accounting(result: Result, jobs: Mapping[str, Accounting]) -> Result:
    """Set the run's energy beside the scheduler's figure for its job."""
    if not jobs or not len(result.sensors):
        return result
    from tracemerge.readers.text import sacct
    from tracemerge.totals.job import against_accounting

    own_id, first = result.about.get("job"), next(iter(jobs.values()))
    # A lone job is the run's unless both have plain numbers: an array's task is listed as 12_3, but knows another.
    if own_id in jobs or (len(jobs) == 1 and (own_id is None or not first.job.isdecimal())):
        accounting = against_accounting(result, jobs.get(str(own_id), first))
        return replace(result, about={**result.about, "accounting": accounting})
    which = f"this run is job {own_id}" if own_id else "no input says which this run is"
    message = f"{first.source} lists job {text.listed(jobs, 3)}, and {which}. Save the output of: {sacct.COMMAND}"
    return replace(result, warnings=(*result.warnings, Caveat("job_unknown", message)))


def with_counters(result: Result, captures: Sequence[Capture], options: AlignOptions) -> Result:
    """Set hardware counters, which come from runs of their own, beside the energy of the kernels of the same names."""
    if not captures:
        return result
    from tracemerge.totals.counters import join
    from tracemerge.totals.counters_alone import sum_counters

    # Each file numbers its launches from 0, so the numbers are interleaved to keep them apart.
    files = len(captures)
    rows = concat([c.counters.assign(launch=c.counters.launch * files + number) for number, c in enumerate(captures)])
    rows = rows.assign(name=names.short_names(rows.kernel), path=_region_paths(rows.region, options))
    warnings = [*result.warnings, *(caveat for capture in captures for caveat in capture.warnings)]
    if result.basis == "none" and not len(result.sensors):
        counters = sum_counters(rows.assign(**{"pass": rows.launch % files}))
    else:
        counters, join_warnings = join(result, rows)
        warnings += join_warnings
    return replace(result, counters=counters, warnings=tuple(dict.fromkeys(warnings)))


def _region_paths(stacks: pd.Series, options: AlignOptions) -> np.ndarray:
    """Turn each launch's stack of range names into a region's path, folding the names as the trace's were."""
    split: list[list[str]] = [stack.split(SEPARATOR) if stack else [] for stack in stacks.cat.categories]
    all_names = pd.Series([name for stack in split for name in stack], dtype=str).astype("category")
    folded = iter(names.fold(all_names, options.renames, options.keep))
    paths = pd.Series([tuple(next(folded) for _ in stack) for stack in split], dtype=object)
    return np.asarray(paths.to_numpy()[codes_of(stacks)])
