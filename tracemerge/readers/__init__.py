"""Files in, captures out. A format is a module with `NAME`, `recognises` and `read`, listed in READERS.

Reading has three steps: `list_files`, `grouped`, and `read_group`. readers.outline tells whose a file is.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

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

__all__ = ["READERS", "Group", "Unread", "grouped", "list_files", "read_all", "read_file", "read_group"]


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


class Unread(NamedTuple):
    group: Group
    problem: TracemergeError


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


def read_group(group: Group, options: ReadOptions, base: Path | None = None) -> list[Capture] | Unread:
    """Relative paths start at `base`, and stay relative in what is returned: a worker has its own directory."""
    relative: Callable[[str], str]
    if base is None or base == Path.cwd() or group.paths[0].is_absolute():
        base, relative = Path(), str
    else:
        relative = partial(re.compile(rf"(?<![^\s'\"(]){re.escape(str(base).rstrip('/'))}/").sub, "")
    try:
        captures = _read([base / path for path in group.paths], options)
    except TracemergeError as problem:
        return Unread(group, type(problem)(relative(str(problem))))
    return [
        replace(
            capture,
            source=relative(capture.source),
            warnings=tuple(replace(caveat, message=relative(caveat.message)) for caveat in capture.warnings),
        )
        for capture in captures
    ]


def read_omnistat(options: ReadOptions) -> list[Capture]:
    if not options.omnistat:
        return []
    from tracemerge.readers.text.omnistat.server import read_server  # no other merge should wait for HTTP and TLS

    return [checked(capture) for capture in read_server(options.omnistat, options.job)]


def left_out(failures: Iterable[Unread], strict: bool) -> list[Caveat]:
    """If `strict`, a file that was given by name must have been read."""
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


def read_all(paths: Iterable[Path], options: ReadOptions) -> tuple[list[Capture], list[Caveat]]:
    """Read files and folders, and the Omnistat server if the options name one, all into this process."""
    files, unlisted = list_files(paths)
    groups, ungrouped = grouped(files)
    read = [read_group(group, options) for group in groups]
    unread = left_out((one for one in read if isinstance(one, Unread)), strict=True)
    captures, repeated = repeats.once(hosts_by_boot([c for one in read if not isinstance(one, Unread) for c in one]))
    captures += read_omnistat(options)
    if not captures:
        raise nothing_read([*unlisted, *unread])
    return captures, [*unlisted, *ungrouped, *unread, *repeated]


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
            elif sources[0].head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise Unrecognised(f"{paths[0]} is UTF-16 text. Save it as UTF-8.")
            else:
                raise Unrecognised(f"{paths[0]} is not a format that tracemerge reads. {_supported()}")
        return [checked(capture) for capture in captures]
    except OSError as problem:
        raise TracemergeError(f"Cannot read {paths[0]}: {problem.strerror or problem}. Copy it again.") from None


def _supported() -> str:
    return f"Give one of: {'; '.join(reader.NAME for reader in READERS)}."
