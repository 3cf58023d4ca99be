"""Files in, captures out. A format is a module with `NAME`, `recognises` and `read`, listed in READERS.

Reading has three steps: `list_files`, `grouped`, and `read_groups` for all the groups or for one host's.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tracemerge.model import text as words
from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import database, kineto, ncu, nsys, nsys_report, recording, repeats, text
from tracemerge.readers.boots import hosts_by_boot
from tracemerge.readers.checks import checked
from tracemerge.readers.listing import Listed, list_files
from tracemerge.readers.rocm import perfetto, rocpd, rocprofv3
from tracemerge.readers.source import Source, opened, peek
from tracemerge.readers.text import meter
from tracemerge.readers.text.omnistat import read_server

__all__ = ["READERS", "Group", "grouped", "list_files", "read_all", "read_file", "read_groups"]
_MOST_NAMED = 5


class Reader(Protocol):
    NAME: str

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, options: ReadOptions) -> list[Capture]:
        """One capture for each host in the file."""


READERS: tuple[Reader, ...] = (recording, nsys, nsys_report, rocpd, kineto, perfetto, rocprofv3, ncu, *text.READERS)


class Unrecognised(TracemergeError):
    """The file may be sound, but is not an input."""


@dataclass(frozen=True)
class Group:
    """Files that must be read together. Only rocprofv3 spreads a trace over several."""

    paths: tuple[Path, ...]
    named: bool  # a group that was only found in a folder may fail without failing the rest


def grouped(files: Sequence[Listed]) -> tuple[list[Group], list[Caveat]]:
    """Looks only at each file's beginning. A report whose export lies beside it is left out."""
    runs: dict[object, list[Listed]] = {}
    reports: list[tuple[Listed, str]] = []
    exports: dict[str, Listed] = {}
    for file in files:
        run: object = file.path
        with suppress(TracemergeError):  # reading it will say why
            source = peek(file.path)
            if nsys_report.recognises(source):
                reports.append((file, nsys_report.run_of(file.path)))
            elif source.head.startswith(database.MAGIC):
                exports[nsys_report.run_of(file.path)] = file
            elif rocprofv3.recognises(source):
                run = rocprofv3.run_of(file.path)
        runs.setdefault(run, []).append(file)
    caveats = []
    for report, name in reports:
        if export := exports.get(name):
            del runs[report.path]
            caveats += nsys_report.stale_export(report.path, export.path)
    return [Group(tuple(f.path for f in run), any(f.named for f in run)) for run in runs.values()], caveats


def read_groups(groups: Iterable[Group], options: ReadOptions) -> tuple[list[Capture], list[Caveat]]:
    captures: list[Capture] = []
    caveats: list[Caveat] = []
    skipped: list[Path] = []
    for group in groups:
        try:
            captures += _read(group.paths, options)
        except TracemergeError as problem:
            if group.named:
                raise
            if isinstance(problem, Unrecognised):
                skipped += group.paths
            else:
                caveats.append(Caveat("unreadable_file", f"Left out, so figures may be too low: {problem}"))
    if skipped:
        listed = ", ".join(map(str, skipped[:_MOST_NAMED])) + ", …" * (len(skipped) > _MOST_NAMED)
        message = f"Skipped {words.count(len(skipped), 'file')} of no known format: {listed}. Name one to see why."
        caveats.append(Caveat("skipped_files", message))
    captures, repeated = repeats.once(hosts_by_boot(captures))
    return captures, caveats + repeated


def read_all(paths: Iterable[Path], options: ReadOptions) -> tuple[list[Capture], list[Caveat]]:
    """Read files and folders, and the Omnistat server if the options name one."""
    files, unlisted = list_files(paths)
    groups, ungrouped = grouped(files)
    captures, unread = read_groups(groups, options)
    if options.omnistat:
        captures += map(checked, read_server(options.omnistat, options.job))
    if not captures:
        reasons = "".join(f"\n{caveat.message}" for caveat in (*unlisted, *unread))
        raise TracemergeError(f"None of the files can be merged. {_supported()}{reasons}")
    return captures, [*unlisted, *ungrouped, *unread]


def read_file(path: Path, options: ReadOptions) -> list[Capture]:
    return _read([path], options)


def _read(paths: Sequence[Path], options: ReadOptions) -> list[Capture]:
    try:
        with ExitStack() as stack:
            sources = [stack.enter_context(opened(path)) for path in paths]
            if len(sources) > 1:
                captures = rocprofv3.read_run(sources)
            elif reader := next((reader for reader in READERS if reader.recognises(sources[0])), None):
                captures = reader.read(sources[0], options)
            elif meter.named_by(sources[0], options):
                captures = meter.read(sources[0], options)
            else:
                raise Unrecognised(f"{paths[0]} is not a format that tracemerge reads. {_supported()}")
        return [checked(capture) for capture in captures]
    except OSError as problem:
        raise TracemergeError(f"Cannot read {paths[0]}: {problem.strerror or problem}. Copy it again.") from None


def _supported() -> str:
    return f"Give one of: {'; '.join(reader.NAME for reader in READERS)}."
