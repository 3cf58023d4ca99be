"""Go from the paths that the user gives to the groups of files that are read."""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa

from tracemerge import text
from tracemerge.formats import journal, manifest, marks, recording
from tracemerge.model import limits
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers.registry import FORMATS, identify
from tracemerge.readers.source import MALFORMED, SQLITE, peek

_SPREAD = ("rocprofv3", "nsys-stats", "recording")  # formats that write one run as several files
_ROLES: dict[str, Literal["marks", "accounting"]] = {"marks": "marks", "sacct": "accounting"}
_SCOREP_FILES = ("MANIFEST.md", "scorep.cfg", "scorep.filter", "scorep.log", "profile.cubex")
_EXPORT_DELAY_S = 60  # a report may be this much newer than its export, since copying dates files in any order


@dataclass(frozen=True)
class Listed:
    """One file among the inputs."""

    path: Path
    named: bool  # given by name, and not just found in a folder


@dataclass(frozen=True)
class Group:
    """Files that are read together. Only rocprofv3, `nsys stats` and `record --rotate` write a run as several."""

    paths: tuple[Path, ...]
    named: bool  # a group that was only found in a folder may fail without failing the rest
    role: Literal["input", "marks", "accounting"] = "input"  # the last two are of the whole job, and of no host


def find_groups(paths: Iterable[Path]) -> tuple[list[Group], list[Caveat]]:
    """List and group the files under these paths. Of a run that is there in several forms, only the best is kept."""
    files, caveats = list_files(paths)
    files = _without_otf2_parts(files)
    forms = {file.path: _form(file.path) for file in files}
    nsys_repeats, notes = _nsys_repeats(forms)
    repeats = nsys_repeats | _xla_repeats(forms)
    runs: dict[object, list[Listed]] = {}
    for file in (file for file in files if file.path not in repeats):
        form = forms[file.path]
        run = (form, FORMATS[form].reader.run_name(file.path)) if form in _SPREAD else file.path
        runs.setdefault(run, []).append(file)
    groups = [
        Group(tuple(f.path for f in run), any(f.named for f in run), _ROLES.get(forms[run[0].path], "input"))
        for run in runs.values()
    ]
    return groups, [*caveats, *notes]


def _without_otf2_parts(files: list[Listed]) -> list[Listed]:
    """Leave out what is read through an OTF2 trace's anchor file, and what Score-P writes beside that."""
    archives = {file.path.absolute().with_suffix("") for file in files if file.path.suffix == ".otf2"}
    if not archives:
        return files
    beside = {archive.with_name(name) for archive in archives for name in (f"{archive.name}.def", *_SCOREP_FILES)}
    return [file for file in files if (path := file.path.absolute()) not in beside and path.parent not in archives]


def _form(path: Path) -> str:
    """Name a file's format, if it is one that bears on grouping. Otherwise return ""."""
    with suppress(TracemergeError):  # reading the file will say what is wrong
        source = peek(path)
        if source.head.startswith(SQLITE):
            return "database"
        if source.head.lstrip().startswith(marks.SHELL_HEAD):
            return "marks"
        return identify(source, ("nsys-report", "xplane", "xla-json", "sacct", *_SPREAD)) or ""
    return ""


def has_format(path: Path, *formats: str) -> bool:
    """Say whether a file's first bytes show one of these formats, which are keys of FORMATS or "marks"."""
    source = peek(path)
    is_marks = "marks" in formats and source.head.lstrip().startswith(marks.SHELL_HEAD)
    return is_marks or bool(identify(source, FORMATS.keys() & formats))


def _nsys_repeats(forms: Mapping[Path, str]) -> tuple[set[Path], list[Caveat]]:
    """Find the files that repeat a run of Nsight Systems. Its export is best, then its report, then statistics."""
    exports, reports = (
        {_without_suffixes(path): path for path, form in forms.items() if form == wanted}
        for wanted in ("database", "nsys-report")
    )
    repeats, caveats = set(), []
    for run in sorted(exports.keys() & reports.keys()):
        export, report = exports[run], reports[run]
        if report.stat().st_mtime <= export.stat().st_mtime + _EXPORT_DELAY_S:
            repeats.add(report)
        elif shutil.which("nsys"):
            repeats.add(exports.pop(run))
            caveats.append(Caveat("stale_export", f"{export} is older than {report}, so the report was read instead."))
        else:
            raise TracemergeError(
                f"{export} is older than {report}, so it may be of an earlier run, and nsys is not on the PATH to "
                f"decode the report. Export it again, or if they are one run, name {export.name} without the report."
            )
    for path in (path for path, form in forms.items() if form == "nsys-stats"):
        if whole := (reports | exports).get(FORMATS["nsys-stats"].reader.run_name(path)):
            repeats.add(path)
            caveats.append(Caveat("repeated_trace", f"Reports of `nsys stats` repeat {whole}, so only that was read."))
    return repeats, list(dict.fromkeys(caveats))


def _without_suffixes(path: Path) -> str:
    return re.sub(r"(\.(nsys-rep|qdrep|sqlite3?|db))?(\.(gz|xz|bz2|zst))*$", "", str(path.resolve()), count=1)


def _xla_repeats(forms: Mapping[Path, str]) -> set[Path]:
    """Find the HOST.trace.json.gz and perfetto_trace.json.gz that XLA's profiler derived from a HOST.xplane.pb."""
    planes = {(path.parent, path.name.partition(".xplane")[0]) for path, form in forms.items() if form == "xplane"}
    derived = planes | {(folder, "perfetto_trace") for folder, _ in planes}
    return {
        path
        for path, form in forms.items()
        if form == "xla-json" and (path.parent, re.split(r"\.trace|\.json", path.name)[0]) in derived
    }


def list_files(paths: Iterable[Path]) -> tuple[list[Listed], list[Caveat]]:
    """List each file once, in an order that does not depend on the order given."""
    found: dict[str, Listed] = {}
    caveats: list[Caveat] = []
    for path in sorted(set(paths)):
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where a parent is unreadable
            found[os.path.realpath(path)] = Listed(path, True)
            continue
        empty = True
        for file in _walk(path, caveats):
            empty = False
            found.setdefault(os.path.realpath(file), Listed(file, False))
            if len(found) > limits.FOLDER_FILES:
                raise TracemergeError(f"{path} holds over {limits.FOLDER_FILES:,} files. Name the run's own folder.")
        if empty:
            raise TracemergeError(
                f"{path} holds no inputs: it is empty or unreadable, or has only hidden files and earlier results. "
                "Name the folder with the recordings and traces."
            )
    return [found[key] for key in sorted(found)], caveats


def _walk(top: Path, caveats: list[Caveat]) -> Iterator[Path]:
    def unreadable(problem: OSError) -> None:
        message = f"Left out {problem.filename}: {problem.strerror}. Check its permissions."
        caveats.append(Caveat("unreadable_file", message))

    seen: set[str] = set()
    ours: set[Path] = set()
    for folder, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link back up
            folders.clear()
            continue
        seen.add(real)
        if manifest.NAME in files:
            ours |= _our_outputs(Path(folder))
        folders[:], files[:] = (
            sorted(name for name in names if not name.startswith(".") and Path(folder, name) not in ours)
            for names in (folders, files)
        )
        yield from (Path(folder, name) for name in files)


def _our_outputs(folder: Path) -> set[Path]:
    """List the files that a merge wrote here. Others stay, since results can be written among the inputs."""
    try:
        return {folder / name for files in manifest.read(folder).values() for name in files}
    except OSError:
        return set()


def newer_recordings(paths: Sequence[Path]) -> list[Caveat]:
    """Warn if the recording that is given has a later successor beside it, as power.parquet has in power.2.parquet.

    `record` numbers its file and never overwrites, so giving the old name is an easy mistake.
    """
    given = {path.resolve() for path in paths}
    recordings = [(span, path) for path in paths if path.is_file() and (span := _recorded_span(path))]
    if not recordings:
        return []
    (_, end_ns), path = max(recordings)
    series = re.sub(r"(\.\d+)?$", "", path.stem, count=1)
    later = [
        (span[0], other)
        for other in path.parent.glob(f"{glob.escape(series)}.*")
        if re.fullmatch(r"(\.\d+)?", other.stem.removeprefix(series)) and other.resolve() not in given
        if (span := _recorded_span(other)) and span[0] > end_ns
    ]
    if not later:
        return []
    start_ns, newest = max(later)
    message = f"{newest}, of {text.date(start_ns)}, is newer than {path}. If you meant the latest run, merge that one."
    return [Caveat("newer_recording", message)]


def _recorded_span(path: Path) -> tuple[int, int] | None:
    """Return a recording's first and last time, from its footer alone, or from a journal's first frame."""
    with suppress(TracemergeError, pa.ArrowException, OSError, *MALFORMED):
        if (head := peek(path).head).startswith(journal.MAGIC) and (began_ns := journal.began_ns(head)):
            return began_ns, max(began_ns, path.stat().st_mtime_ns)
        clocks = recording.footer(path)["clocks"]
        return clocks[0]["realtime"], clocks[-1]["realtime"]
    return None
