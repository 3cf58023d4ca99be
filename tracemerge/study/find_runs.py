"""Find the runs that paths stand for, and load or merge each one's result."""

import glob
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

from tracemerge import text
from tracemerge.formats import result as stored
from tracemerge.model.capture import Span, overlap_ns
from tracemerge.model.columns.blocks import cores
from tracemerge.model.comparison import PerUnit
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions, UnitOptions
from tracemerge.model.result import Result
from tracemerge.pipeline import Progress, merge_files
from tracemerge.pipeline.plan import MergeOptions
from tracemerge.pipeline.pools import Failure, Task, local_pool, memory_for_files, run_tasks
from tracemerge.readers import Unrecognised, list_files, read_file, read_files, read_outline
from tracemerge.readers.files import has_format
from tracemerge.readers.recording import grouped
from tracemerge.study.costs import with_work
from tracemerge.study.likeness import merged_with

Given = str | PathLike[str] | Result  # runs as the user gives them
Results = dict[str, Result]  # by source: the stored result's folder, the run's first file, or "result N"


def find_results(given: Sequence[Given], per: PerUnit, progress: Progress) -> tuple[Results, list[Caveat]]:
    """Give the result of each run in these results, files, folders and globs. A run that is given twice counts once."""
    results: Results = {}
    warnings: list[Caveat] = []
    for number, item in enumerate(given, 1):
        if isinstance(item, Result):
            add_new_runs(results, {f"result {number}": item})
        else:
            add_new_runs(results, _load_or_merge(item, per, warnings, progress))
    if not results:
        raise TracemergeError(" ".join(["No run can be read.", *(caveat.message for caveat in warnings[:1])]))
    return {source: as_asked(result, per, source) for source, result in results.items()}, warnings


def as_asked(result: Result, per: PerUnit, source: str) -> Result:
    """Apply the amounts of work to a result, and refuse one whose steps were counted otherwise than is asked."""
    if option := _conflict(result, per):
        raise TracemergeError(
            f"{option} cannot apply to {source}, which was merged otherwise. Merge its inputs again with that option, "
            "or give them in its place."
        )
    return with_work(result, per.work, source)


def _conflict(result: Result, per: PerUnit) -> str | None:
    if per.step is not None and merged_with(result, "--step") != per.step:
        return f"--step {shlex.quote(per.step)}"
    if per.skip is not None and result.steps.skipped.cumprod().sum() != per.skip:
        return f"--skip {per.skip}"
    return None


def add_new_runs(results: Results, more: Mapping[str, Result]) -> None:
    """Add to `results` those of `more` whose runs are not there yet."""
    for source, result in more.items():
        if not any(is_same_run(result, other) for other in results.values()):
            results[source] = result


def is_same_run(one: Result, other: Result) -> bool:
    """Say whether two results cover the same time of the same files."""
    if max(one.start_ns, other.start_ns) >= min(one.end_ns, other.end_ns):
        return one is other
    files, other_files = ({(i.format, i.sha256 or i.source) for i in result.inputs} for result in (one, other))
    shared_formats = {form for form, _ in files & other_files}
    if "recording" in shared_formats:
        return True
    # Different runs side by side may share a site's power log, so another shared file needs more evidence.
    hosts, other_hosts = ({given.host for given in result.inputs if given.host} for result in (one, other))
    hosts_agree = not hosts or not other_hosts or not hosts.isdisjoint(other_hosts)
    same_time = (one.start_ns, one.end_ns) == (other.start_ns, other.end_ns)
    return bool(shared_formats) and hosts_agree and (files <= other_files or other_files <= files or same_time)


def _load_or_merge(item: str | PathLike[str], per: PerUnit, warnings: list[Caveat], progress: Progress) -> Results:
    """Give the results of the runs under a path or a glob. Of several runs, one that fails is added to `warnings`."""
    paths = [Path(item)] if Path(item).exists() else sorted(map(Path, glob.glob(str(item))))  # noqa: PTH207
    runs = [paths] if Path(item).is_file() else _list_runs(paths, warnings)
    if not runs:
        raise TracemergeError(f"{item} holds no result and no recording. Name what `merge` or `record` wrote.")
    options = MergeOptions(units=UnitOptions(per.pattern, per.skip or 0))
    progress(f"Reading {item}")
    if len(runs) == 1:
        return {str(runs[0][0]): _result_of(runs[0], options)}
    runs.sort(key=lambda files: not files[0].is_dir())
    results: Results = {}
    for files, reply in zip(runs, _side_by_side(runs, options, progress), strict=True):
        if isinstance(reply, Failure):
            warnings.append(Caveat("run_left_out", f"{files[0]} is left out. {reply.reason}"))
        else:
            results[str(files[0])] = reply
    # Stored results come first, and so stand for their runs if the recordings are there too, unless they do not suit.
    return dict(sorted(results.items(), key=lambda item: bool(_conflict(item[1], per))))


def _result_of(files: Sequence[Path], options: MergeOptions) -> Result:
    return stored.read(files[0]) if files[0].is_dir() else merge_files(files, options)


def _side_by_side(runs: Sequence[Sequence[Path]], options: MergeOptions, progress: Progress) -> list[Result | Failure]:
    """Load or merge each run. The cores go to the runs if there are enough of them, and else to each one's hosts."""
    replies = {}
    with local_pool(runs, jobs=None if len(runs) >= cores() else 1) as pool:
        if pool.parallel:
            options = replace(options, jobs=1)
        tasks = [Task(partial(_result_of, files, options), memory_for_files(files)) for files in runs]
        for number, reply in run_tasks(pool, tasks):
            replies[number] = reply
            progress(f"Read {len(replies):,} of {len(runs):,} runs")
    return [replies[number] for number in range(len(runs))]


def _list_runs(paths: Sequence[Path], warnings: list[Caveat]) -> list[list[Path]]:
    """List the runs under the paths: for each, a stored result's folder or the files to merge."""
    files, nested = [path for path in paths if not path.is_dir()], []
    for folder in (path for path in paths if path.is_dir()):
        if (folder / stored.SUMMARY).exists():
            nested.append([folder])
        elif inside := _list_runs(sorted(path for path in folder.iterdir() if not path.name.startswith(".")), warnings):
            nested += inside
        else:  # with no recording of its own, it may hold the traces of a run that was recorded beside it
            with suppress(TracemergeError):
                files += [file.path for file in list_files([folder])[0]]
    return [*_group_into_runs(files, warnings), *nested]


@dataclass
class _RunFiles:
    span: Span
    tags: object
    files: list[Path]


def _group_into_runs(files: Sequence[Path], warnings: list[Caveat]) -> Iterator[list[Path]]:
    """Group files into runs: recordings that overlap in time and have equal tags, with the other inputs of that time.

    A replay belongs to every run.
    """
    recordings, others, replays = [], [], []
    for path, *later in grouped(files):
        try:
            capture = read_files([path, *later], ReadOptions())[0] if has_format(path, "recording") else None
        except TracemergeError:
            if path.suffix == ".parquet":
                yield [path, *later]  # as a run of its own, whose merge will say what is wrong with it
            continue
        if capture is None:
            others.append(path)
        elif capture.replay:
            replays.append(path)
        else:
            recordings.append(_RunFiles(capture.measured_span or (0, 0), capture.about.get("tags"), [path, *later]))

    runs: list[_RunFiles] = []
    for one in sorted(recordings, key=lambda one: (one.span, one.files)):
        if runs and one.span[0] < runs[-1].span[1] and one.tags == runs[-1].tags:
            runs[-1].span = runs[-1].span[0], max(one.span[1], runs[-1].span[1])
            runs[-1].files += one.files
        else:
            runs.append(one)
    if not runs:
        return

    strays: list[Path] = []
    for path in others:
        if len(runs) == 1 and _is_trace_or_marks(path):
            runs[0].files.append(path)
        elif span := _time_span(path):
            owners = runs if len(runs) == 1 else [run for run in runs if overlap_ns(span, run.span) >= 0]
            (owners[0].files if len(owners) == 1 else strays).append(path)
    if strays:
        message = f"No one run has the times of {text.listed(strays, 5)}. Give each run a folder of its own."
        warnings.append(Caveat("skipped_files", message))
    yield from ([*run.files, *replays] for run in runs)


def _is_trace_or_marks(path: Path) -> bool:
    """Say whether a file's first bytes show it to be a profiler's trace, or a job's marks. That spares reading it."""
    with suppress(TracemergeError):
        return has_format(path, "kineto", "xplane", "perfetto", "marks")
    return False


def _time_span(path: Path) -> Span | None:
    """Return the time that an input covers by its own clock, or None for a file that is no input."""
    if (outline := read_outline(path, str(path))) and outline.traced_span:  # the merge will read its events
        return outline.traced_span
    try:
        return next(filter(None, (c.traced_span or c.measured_span for c in read_file(path, ReadOptions()))), None)
    except TracemergeError as problem:
        # A report with no nsys to decode it is no loss if its export is there; a damaged trace fails the run's merge.
        return None if isinstance(problem, Unrecognised) or path.suffix == ".nsys-rep" else (0, 0)
