"""Files in, captures out. A format is a module with `NAME`, `recognises` and `read`, listed in READERS.

`find_groups` lists the files and `read_group` reads them. api.merge.discover does both for a whole set of inputs.
"""

import codecs
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from tracemerge import text as words
from tracemerge.formats import marks
from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError, is_out_of_memory
from tracemerge.model.options import ReadOptions
from tracemerge.readers import database, kineto, ncu, nsys, proton, recording, sacct, text, unitrace
from tracemerge.readers.checks import checked
from tracemerge.readers.listing import Listed, list_files
from tracemerge.readers.nsys import report as nsys_report
from tracemerge.readers.nsys import stats as nsys_stats
from tracemerge.readers.rocm import perfetto, rocpd, rocprof, rocprofv3, rocprofv3_json
from tracemerge.readers.source import Source, Unrecognised, opened, peek
from tracemerge.readers.text import meter
from tracemerge.readers.text.header import why_unknown
from tracemerge.readers.xla import chrome, xplane
from tracemerge.replay import reader as replay
from tracemerge.serving import logs as requests

__all__ = ["READERS", "Group", "Unread", "Unrecognised", "find_groups", "list_files", "read_file", "read_group"]


class Reader(Protocol):
    """A reader that takes any ReadOptions also has `OPTIONS`: their names, by the `format` of its captures."""

    NAME: str

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, options: ReadOptions) -> list[Capture]:
        """Return one capture for each host in the file."""


READERS: tuple[Reader, ...] = (
    replay,
    recording,
    nsys,
    nsys_report,
    rocpd,
    rocprof,
    rocprofv3_json,
    proton,
    unitrace,
    kineto,
    xplane,
    chrome,
    perfetto,
    rocprofv3,
    nsys_stats,
    ncu,
    *requests.READERS,
    *text.READERS,
)


@dataclass(frozen=True)
class Group:
    """Files that must be read together. Only rocprofv3 and `nsys stats` spread a trace over several."""

    paths: tuple[Path, ...]
    named: bool  # a group that was only found in a folder may fail without failing the rest
    role: Literal["input", "marks", "accounting"] = "input"  # the last two are of the whole job, and of no host


class Unread(NamedTuple):
    group: Group
    problem: TracemergeError


def find_groups(paths: Iterable[Path]) -> tuple[list[Group], list[Caveat]]:
    """List the files, and group them by their first bytes. Of a run in two forms, only the better is kept."""
    files, caveats = list_files(paths)
    runs: dict[object, list[Listed]] = {}
    reports: list[tuple[Listed, str]] = []
    exports: dict[str, Listed] = {}
    planes: set[Path] = set()
    derived: list[Path] = []
    stats: dict[str, object] = {}
    roles: dict[object, Literal["marks", "accounting"]] = {}
    for file in files:
        run: object = file.path
        with suppress(TracemergeError):  # reading it will say why
            source = peek(file.path)
            if nsys_report.recognises(source):
                reports.append((file, nsys_report.run_of(file.path)))
            elif source.head.startswith(database.MAGIC):
                exports[nsys_report.run_of(file.path)] = file
            elif xplane.recognises(source):
                planes.add(file.path)
            elif chrome.recognises(source):
                derived.append(file.path)
            elif source.head.lstrip().startswith(marks.SHELL_HEAD):
                roles[file.path] = "marks"
            elif sacct.recognises(source):
                roles[file.path] = "accounting"
            elif rocprofv3.recognises(source):
                run = rocprofv3.run_of(file.path)
            elif nsys_stats.recognises(source):
                export_path = nsys_stats.export_of(file.path)
                run = stats[nsys_report.run_of(export_path)] = (export_path,)
        runs.setdefault(run, []).append(file)
    for path in derived:
        if chrome.derived_from(path, planes):
            del runs[path]
    for report, name in reports:
        if export := exports.get(name):
            del runs[report.path]
            caveats += nsys_report.stale_export(report.path, export.path)
    for name, whole in ({name: report for report, name in reports} | exports).items():
        if name in stats:
            message = f"{runs.pop(stats[name])[0].path} was made from {whole.path}, so only that was read."
            caveats.append(Caveat("repeated_trace", message))
    return [
        Group(tuple(f.path for f in run), any(f.named for f in run), roles.get(key, "input"))
        for key, run in runs.items()
    ], caveats


def read_group(group: Group, options: ReadOptions, base: Path) -> list[Capture] | Unread:
    """Read one group. Relative paths start at `base`, since a worker has its own directory, but keep their names."""
    try:
        return _read(group.paths, options, base)
    except TracemergeError as problem:
        return Unread(group, problem)


def read_omnistat(options: ReadOptions) -> list[Capture]:
    if not options.omnistat:
        return []
    from tracemerge.readers.text.omnistat.server import read_server  # no other merge should wait for HTTP and TLS

    return [checked(capture) for capture in read_server(options.omnistat, options.job)]


def left_out(failures: Iterable[Unread], strict: bool) -> list[Caveat]:
    """Warn of the files that were not read. If `strict`, one that was given by name is an error."""
    caveats: list[Caveat] = []
    skipped: list[Path] = []
    for group, problem in failures:
        if group.named and strict:
            raise problem
        if isinstance(problem, Unrecognised):
            skipped += group.paths
        else:
            caveats.append(Caveat("unreadable_file", f"Left out, so figures may be too low: {problem}"))
    if skipped:
        listed = words.listed(skipped, 5)
        message = (
            f"Skipped {words.count(len(skipped), 'file')} of no known format: {listed}. Merge one alone to see why."
        )
        caveats.append(Caveat("skipped_files", message))
    return caveats


def nothing_read(reasons: Iterable[Caveat]) -> TracemergeError:
    return TracemergeError(
        "\n".join([f"None of the files can be merged. {_supported()}", *(c.message for c in reasons)])
    )


def require_options_used(options: ReadOptions, formats: Collection[str]) -> None:
    """Refuse an option that none of the formats read takes. It is a slip, such as --job for --jobs."""
    takers: dict[str, dict[str, Reader]] = {}
    for reader in reversed(READERS):
        for form, names in getattr(reader, "OPTIONS", {}).items():
            for name in names:
                takers.setdefault(name, {})[form] = reader
    for name, readers in takers.items():
        if getattr(options, name) is not None and readers.keys().isdisjoint(formats):
            flag, reader = name.replace("_", "-"), next(iter(readers.values()))
            raise TracemergeError(f"--{flag} is for {reader.NAME}, and no input is that. Leave it out.")


def read_file(path: Path, options: ReadOptions) -> list[Capture]:
    return _read([path], options, Path())


def _read(paths: Sequence[Path], options: ReadOptions, base: Path) -> list[Capture]:
    try:
        with ExitStack() as stack:
            sources = [stack.enter_context(opened(base / path, str(path))) for path in paths]
            if len(sources) > 1:
                captures = (rocprofv3 if rocprofv3.recognises(sources[0]) else nsys_stats).read_run(sources)
            elif sacct.recognises(sources[0]):
                raise TracemergeError(f"{paths[0]} is from sacct, and has no readings. Merge it with the job's files.")
            elif reader := next((reader for reader in READERS if reader.recognises(sources[0])), None):
                captures = reader.read(sources[0], options)
            elif meter.named_by(sources[0], options):
                captures = meter.read(sources[0], options)
            elif sources[0].head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise Unrecognised(f"{paths[0]} is UTF-16 text. Save it as UTF-8.")
            else:
                advice = why_unknown(sources[0]) or _supported()
                raise Unrecognised(f"{paths[0]} is not a format that tracemerge reads. {advice}")
        return [checked(capture) for capture in captures]
    except Exception as problem:
        if is_out_of_memory(problem):  # a reader takes its library's errors for damage, and the file would be left out
            lack = MemoryError()
            lack.add_note(f"It ran out while reading {words.printable(str(paths[0]))}.")
            raise lack from None
        if isinstance(problem, OSError):
            raise TracemergeError(f"Cannot read {paths[0]}: {problem.strerror or problem}. Copy it again.") from None
        raise


def _supported() -> str:
    return f"Give one of: {'; '.join(reader.NAME for reader in READERS)}."
