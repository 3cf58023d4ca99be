"""Find the runs that a path stands for, and give each one's result."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tracemerge import text
from tracemerge.api import arguments
from tracemerge.api.report import load
from tracemerge.formats import marks
from tracemerge.formats.result import SUMMARY
from tracemerge.model.capture import Span, overlap_ns
from tracemerge.model.comparison import PerUnit
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.model.result import Result
from tracemerge.pipeline import merge
from tracemerge.readers import Unrecognised, kineto, list_files, read_file, recording
from tracemerge.readers.outline import skimmed
from tracemerge.readers.rocm import perfetto
from tracemerge.readers.source import peek
from tracemerge.readers.xla import xplane
from tracemerge.study.units import with_work

Given = str | PathLike[str] | Result
Progress = Callable[[str], None]


def results(given: Given | Sequence[Given], per: PerUnit, progress: Progress) -> tuple[dict[str, Result], list[Caveat]]:
    """Return each run's result by its source, and warnings. A run that is given twice, in any form, counts once."""
    found: dict[str, Result] = {}
    caveats: list[Caveat] = []
    for number, item in enumerate([given] if isinstance(given, str | PathLike | Result) else given, 1):
        add_new(found, {f"result {number}": item} if isinstance(item, Result) else _read(item, per, caveats, progress))
    if not found:
        raise TracemergeError(" ".join(["No run can be read.", *(caveat.message for caveat in caveats[:1])]))
    return {source: with_work(result, per.work, source) for source, result in found.items()}, caveats


def per_unit(per: str | None, step: str | None, skip: int, work: Mapping[str, float | str] | None) -> PerUnit:
    return PerUnit(per, step, skip, arguments.mapping("work", work, str, '{"tokens": 4096}'))


def add_new(found: dict[str, Result], more: Mapping[str, Result]) -> None:
    """Add the results whose runs are not there yet."""
    for source, result in more.items():
        if not any(_same_run(result, other) for other in found.values()):
            found[source] = result


def _same_run(one: Result, other: Result) -> bool:
    """Say whether two results cover the same time of the same files. Runs side by side may share only a power log."""
    if max(one.start_ns, other.start_ns) >= min(one.end_ns, other.end_ns):
        return one is other
    a, b = ({(given.format, given.sha256 or given.source) for given in result.inputs} for result in (one, other))
    x, y = ({given.host for given in result.inputs if given.host} for result in (one, other))
    alike = a <= b or b <= a or (one.start_ns, one.end_ns) == (other.start_ns, other.end_ns)
    return any(form == "recording" or (alike and (x & y or not (x and y))) for form, _ in a & b)


def _read(item: str | PathLike[str], per: PerUnit, caveats: list[Caveat], progress: Progress) -> dict[str, Result]:
    """Load or merge the runs under a path or pattern, stored results first."""
    paths = [Path(item)] if Path(item).exists() else sorted(map(Path, glob.glob(str(item))))  # noqa: PTH207
    if not (runs := [paths] if Path(item).is_file() else _runs(paths, caveats)):
        raise TracemergeError(f"{item} holds no result and no recording. Name what `merge` or `record` wrote.")
    found: dict[str, Result] = {}
    for files in sorted(runs, key=lambda files: not files[0].is_dir()):
        progress(f"Reading {files[0]}")
        try:
            found[str(files[0])] = load(files[0]) if files[0].is_dir() else _merged(files, per)
        except TracemergeError as problem:
            if len(runs) == 1:
                raise
            caveats.append(Caveat("run_left_out", f"{files[0]} is left out. {problem}"))
    return found


def _merged(files: Sequence[Path], per: PerUnit) -> Result:
    return merge(*files, step=per.pattern, skip=per.skip)


def _runs(paths: Sequence[Path], caveats: list[Caveat]) -> list[list[Path]]:
    """List the runs under the paths: for each, a stored result's folder or the files to merge."""
    files, nested = [path for path in paths if not path.is_dir()], []
    for folder in (path for path in paths if path.is_dir()):
        if (folder / SUMMARY).exists():
            nested.append([folder])
        elif inside := _runs(sorted(path for path in folder.iterdir() if not path.name.startswith(".")), caveats):
            nested += inside
        else:  # it may hold the traces of a run recorded here
            with suppress(TracemergeError):
                files += [file.path for file in list_files([folder])[0]]
    return [*_simultaneous(files, caveats), *nested]


@dataclass
class _RunFiles:
    span: Span
    tags: object
    files: list[Path]


def _simultaneous(files: Sequence[Path], caveats: list[Caveat]) -> Iterator[list[Path]]:
    """Group files into runs: recordings that overlap in time and have equal tags, and the inputs of that time."""
    recorded, others, replays = [], [], []
    for path in files:
        try:
            if not recording.recognises(peek(path)):
                others.append(path)
                continue
            if (capture := read_file(path, ReadOptions())[0]).replay:
                replays.append(path)
                continue
            recorded.append(_RunFiles(capture.measured_span or (0, 0), capture.about.get("tags"), [path]))
        except TracemergeError:
            if path.suffix == ".parquet":
                yield [path]  # so that it is named with its fault
    runs: list[_RunFiles] = []
    for one in sorted(recorded, key=lambda one: (one.span, one.files)):
        if runs and one.span[0] < runs[-1].span[1] and one.tags == runs[-1].tags:
            runs[-1].span = runs[-1].span[0], max(one.span[1], runs[-1].span[1])
            runs[-1].files += one.files
        else:
            runs.append(one)
    strays: list[Path] = []
    for path in others if runs else ():
        if len(runs) == 1 and _is_surely_input(path):
            runs[0].files.append(path)
        elif span := _span(path):
            owners = runs if len(runs) == 1 else [run for run in runs if overlap_ns(span, run.span) >= 0]
            (owners[0].files if len(owners) == 1 else strays).append(path)
    if strays:
        message = f"No one run has the times of {text.listed(strays, 5)}. Give each run a folder of its own."
        caveats.append(Caveat("skipped_files", message))
    yield from ([*run.files, *replays] for run in runs)


def _is_surely_input(path: Path) -> bool:
    """Say whether a file's first bytes show it to be a profiler's trace, or a job's marks."""
    with suppress(TracemergeError):
        source = peek(path)
        is_trace = any(reader.recognises(source) for reader in (kineto, xplane, perfetto))
        return is_trace or source.head.lstrip().startswith(marks.SHELL_HEAD)
    return False


def _span(path: Path) -> Span | None:
    """Return the time that an input covers by its own clock, or None for a file that is no input."""
    if (outline := skimmed(path, str(path))) and outline.traced_span:  # the merge will read its events
        return outline.traced_span
    try:
        return next(filter(None, (c.traced_span or c.measured_span for c in read_file(path, ReadOptions()))), None)
    except TracemergeError as problem:
        # A report with no nsys to decode it is no loss if its export is there; a damaged trace fails the run's merge.
        return None if isinstance(problem, Unrecognised) or path.suffix == ".nsys-rep" else (0, 0)
