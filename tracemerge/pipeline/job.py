"""What a merge does for the job as a whole: its regions, its intervals and its accounting."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pandas as pd

from tracemerge import text
from tracemerge.align import job_regions
from tracemerge.formats import marks
from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.job import Accounting, Interval
from tracemerge.model.result import Result
from tracemerge.readers import Group, sacct
from tracemerge.totals.job import against_accounting, interval_energies

Moment = float | str | datetime
_POWER = "power-*.pickle"


def intervals(given: Mapping[str, tuple[Moment, Moment]] | None) -> tuple[Interval, ...]:
    try:
        found = tuple(Interval(str(name), *map(_seconds, ends)) for name, ends in dict(given or {}).items())
    except (TypeError, ValueError):
        raise TracemergeError(
            "--between takes [NAME=]START,END. Each end is seconds from the run's start, Unix seconds, or a time with "
            'its zone, such as 2026-01-31T13:45:00+01:00. In Python, write between={"solve": (10, 25.5)}.'
        ) from None
    for one in found:
        if not one.start_s < one.end_s < one.start_s + 9e8:
            raise TracemergeError(f"--between {one.name} must end after it starts, with both ends written alike.")
    return found


def _seconds(moment: Moment) -> float:
    if isinstance(moment, str) and ":" in moment:
        moment = datetime.fromisoformat(moment.strip())
    if isinstance(moment, datetime) and moment.tzinfo is None:
        raise ValueError
    return moment.timestamp() if isinstance(moment, datetime) else float(moment)


def keep_power(scratch: Path, number: int, host: str | None, power: pd.DataFrame) -> None:
    """Store a host's power. Intervals count from the run's start, which is known only when all hosts are merged."""
    (scratch / _POWER.replace("*", str(number))).write_bytes(pickle.dumps((host, power)))


def _kept_powers(scratch: Path) -> Iterator[tuple[str | None, pd.DataFrame]]:
    return (pickle.loads(path.read_bytes()) for path in sorted(scratch.glob(_POWER)))


def marked_regions(groups: Sequence[Group]) -> tuple[list[Capture], list[Caveat]]:
    """Read the regions of `tracemerge mark --job`."""
    found, caveats = [], []
    for (path,) in (group.paths for group in groups):
        listed = marks.shell_marks(path)
        if unclosed := [mark.name for mark in listed if not mark.end_ns]:
            message = f"{path}: left out {text.listed(unclosed, 3)}, which never closed. Stop every mark."
            caveats.append(Caveat("unclosed_ranges", message))
        if closed := [mark for mark in listed if mark.end_ns]:
            found.append(job_regions.of_whole_host(str(path), pd.DataFrame(closed)))
    return found, caveats


def accounts(groups: Sequence[Group]) -> tuple[dict[str, Accounting], list[Caveat]]:
    """Read sacct's jobs. A file that was only found in a folder may fail without failing the merge."""
    jobs, caveats = dict[str, Accounting](), list[Caveat]()
    for group in groups:
        try:
            found, warnings = sacct.read_jobs(group.paths[0])
            jobs |= found
            caveats += warnings
        except TracemergeError as problem:
            if group.named:
                raise
            caveats.append(Caveat("skipped_files", str(problem)))
    return jobs, caveats


def with_job_figures(
    result: Result, wanted: Sequence[Interval], jobs: Mapping[str, Accounting], scratch: Path
) -> Result:
    about, caveats = dict(result.about), list[Caveat]()
    if wanted:
        about["intervals"], caveats = interval_energies(result, wanted, _kept_powers(scratch))
    if jobs and len(result.sensors):
        ours, only = about.get("job"), next(iter(jobs.values()))
        # An array's task is listed as 12_3, whereas it knows itself by another number.
        if ours in jobs or (len(jobs) == 1 and (ours is None or not only.job.isdecimal())):
            about["accounting"] = against_accounting(result, jobs.get(str(ours), only))
        else:
            which = f"this run is job {ours}" if ours else "no input says which this run is"
            message = (
                f"{only.source} lists job {text.listed(jobs, 3)}, and {which}. Save the output of: {sacct.COMMAND}"
            )
            caveats.append(Caveat("job_unknown", message))
    return replace(result, about=about, warnings=(*result.warnings, *caveats))
