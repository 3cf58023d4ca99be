"""Find the runs that a path stands for, and give each one's result."""

import glob
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path

from tracemerge.api.load import load
from tracemerge.api.merge import merge
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.model.result import Result
from tracemerge.model.stored import SUMMARY
from tracemerge.readers import Unrecognised, read_file, recording
from tracemerge.readers.source import peek

Given = str | PathLike[str] | Result
Progress = Callable[[str], None]


def results(given: Given | Sequence[Given], progress: Progress) -> tuple[dict[str, Result], list[Caveat]]:
    """By source. A run that is there both as a result and as its inputs counts once."""
    found: dict[str, Result] = {}
    caveats: list[Caveat] = []
    items = [given] if isinstance(given, str | PathLike | Result) else given
    for item in items:
        if isinstance(item, Result):
            found[f"result {len(found) + 1}"] = item
            continue
        paths = [Path(item)] if Path(item).exists() else sorted(map(Path, glob.glob(str(item))))  # noqa: PTH207
        runs = [paths] if Path(item).is_file() else list(_runs(paths))
        if not runs:
            raise TracemergeError(f"{item} holds no result and no recording. Name what `merge` or `record` wrote.")
        for files in sorted(runs, key=lambda files: not files[0].is_dir()):
            source = str(files[0])
            progress(f"Reading {source}")
            try:
                result = load(files[0]) if files[0].is_dir() else merge(*files)
            except TracemergeError as problem:
                if len(runs) == 1:
                    raise
                caveats.append(Caveat("run_left_out", f"{source} is left out. {problem}"))
                continue
            if not any(_same_run(result, other) for other in found.values()):
                found[source] = result
    if not found:
        raise TracemergeError(" ".join(["No run can be read.", *(caveat.message for caveat in caveats[:1])]))
    return found, caveats


def _same_run(one: Result, other: Result) -> bool:
    def recorded(result: Result) -> set[str | None]:
        return {given.sha256 for given in result.inputs if given.format == "recording"} - {None}

    return bool(recorded(one) & recorded(other)) and one.start_ns < other.end_ns and other.start_ns < one.end_ns


def _runs(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """A stored result's folder, or the files to merge, for each run."""
    yield from _simultaneous([path for path in paths if not path.is_dir()])
    for folder in (path for path in paths if path.is_dir()):
        if (folder / SUMMARY).exists():
            yield [folder]
        else:
            yield from _runs(sorted(path for path in folder.iterdir() if not path.name.startswith(".")))


def _simultaneous(files: Sequence[Path]) -> Iterator[list[Path]]:
    """Recordings that overlap in time with equal tags are one run's hosts. Other inputs join a folder's only run."""
    groups: list[tuple[int, object, list[Path]]] = []
    spans, others = [], []
    for path in files:
        try:
            if not recording.recognises(peek(path)):
                others.append(path)
                continue
            capture = read_file(path, ReadOptions())[0]
            spans.append((capture.measured_span or (0, 0), path, capture.about.get("tags")))
        except TracemergeError:
            if path.suffix == ".parquet":
                yield [path]  # so that it is named with its fault
    for (start, end), path, tags in sorted(spans, key=lambda span: span[:2]):
        if groups and start < groups[-1][0] and tags == groups[-1][1]:
            groups[-1] = (max(end, groups[-1][0]), tags, [*groups[-1][2], path])
        else:
            groups.append((end, tags, [path]))
    if len(groups) == 1:
        groups[0][2].extend(path for path in others if _is_trace(path))
    yield from (recordings for _, _, recordings in groups)


def _is_trace(path: Path) -> bool:
    try:
        return any(capture.traced_span for capture in read_file(path, ReadOptions()))
    except TracemergeError as problem:
        # A report with no nsys to decode it is no loss if its export is there; a damaged trace fails the run's merge.
        return not isinstance(problem, Unrecognised) and path.suffix != ".nsys-rep"
