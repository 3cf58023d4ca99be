"""Turn input files into captures. `files` lists them, `registry` picks the reader, and `checks` follows it."""

import codecs
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError, is_out_of_memory
from tracemerge.model.options import ReadOptions
from tracemerge.model.outline import Outline
from tracemerge.readers.checks import check_capture
from tracemerge.readers.files import Group, find_groups, list_files
from tracemerge.readers.registry import FORMATS, identify
from tracemerge.readers.source import MALFORMED, Source, Unrecognised, open_source, peek
from tracemerge.text import count, listed, printable

__all__ = ["Group", "Unrecognised", "find_groups", "list_files"]

_REQUEST_LOGS = {"requests", "vllm_bench", "aiperf", "guidellm", "otel", "sglang_metrics"}
_METER_OPTIONS = ("time_column", "time_unit", "power_column", "power_unit", "sensor")
_SUPPORTED = f"Give one of: {'; '.join(one.name for one in FORMATS.values())}."


class Unread(NamedTuple):
    """Files that could not be read, and why."""

    group: Group
    problem: TracemergeError


def read_file(path: Path, options: ReadOptions) -> list[Capture]:
    """Read a file of any known format, and return one capture for each host in it."""
    return _read([path], options, Path())


def read_files(paths: Sequence[Path], options: ReadOptions) -> list[Capture]:
    """Read the files of one of `find_groups`' groups."""
    return _read(paths, options, Path())


def read_group(group: Group, options: ReadOptions, base: Path) -> list[Capture] | Unread:
    """Read one group of files. Relative paths start at `base`, since a worker has a directory of its own."""
    try:
        return _read(group.paths, options, base)
    except TracemergeError as problem:
        return Unread(group, problem)


def _read(paths: Sequence[Path], options: ReadOptions, base: Path) -> list[Capture]:
    try:
        with ExitStack() as stack:
            sources = [stack.enter_context(open_source(base / path, str(path))) for path in paths]
            reader = FORMATS[identify(sources[0]) or _meter_or_error(sources[0], options)].reader
            captures = reader.read_run(sources) if hasattr(reader, "read_run") else reader.read(sources[0], options)
        return [check_capture(capture) for capture in captures]
    except Exception as problem:
        if is_out_of_memory(problem):  # a reader takes its library's errors for damage, and the file would be left out
            lack = MemoryError()
            lack.add_note(f"It ran out while reading {printable(str(paths[0]))}.")
            raise lack from None
        if isinstance(problem, OSError):
            raise TracemergeError(f"Cannot read {paths[0]}: {problem.strerror or problem}. Copy it again.") from None
        raise


def _meter_or_error(source: Source, options: ReadOptions) -> str:
    """Take a file of no known format for a meter's, if the options name its columns. Else say what is wrong with it."""
    from tracemerge.readers.text.rows import why_unknown

    if FORMATS["meter"].reader.recognises(source, options):
        return "meter"
    if source.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Unrecognised(f"{source.name} is UTF-16 text. Save it as UTF-8.")
    raise Unrecognised(f"{source.name} is not a format that tracemerge reads. {why_unknown(source) or _SUPPORTED}")


def read_outline(path: Path, name: str) -> Outline | None:
    """Find whose a file is from its footer or header alone. `name` is the file's name in messages.

    Returns None if the file must be read whole: it names no host up front, or it is damaged, as reading it will tell.
    """
    with suppress(TracemergeError, pa.ArrowException, OSError, *MALFORMED):
        source = replace(peek(path), name=name)
        if (key := identify(source)) and hasattr(reader := FORMATS[key].reader, "outline"):
            found: Outline | None = reader.outline(source)
            return found if found and found.host and isinstance(found.host, str) else None
    return None


def read_omnistat(options: ReadOptions) -> list[Capture]:
    """Read a job from the Omnistat server that the options name, if they name one."""
    if not options.omnistat:
        return []
    return [check_capture(one) for one in FORMATS["omnistat"].reader.read_server(options.omnistat, options.job)]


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
        which = f"{count(len(skipped), 'file')} of no known format: {listed(skipped, 5)}"
        caveats.append(Caveat("skipped_files", f"Skipped {which}. Merge one alone to see why."))
    return caveats


def nothing_read(reasons: Iterable[Caveat]) -> TracemergeError:
    """Make the error for a merge in which no file could be read."""
    return TracemergeError("\n".join([f"None of the files can be merged. {_SUPPORTED}", *(c.message for c in reasons)]))


def require_options_used(options: ReadOptions, formats: Collection[str]) -> None:
    """Refuse an option that applies to none of the captures' formats. It is a slip, such as --job for --jobs."""
    if options.job is not None and "omnistat" not in formats:
        raise TracemergeError("--job is for Omnistat's database, and no input is that. Leave it out.")
    if options.labels and _REQUEST_LOGS.isdisjoint(formats):
        raise TracemergeError("--label groups the requests of a server's log, and no input is that. Leave it out.")
    for option in (name for name in _METER_OPTIONS if getattr(options, name) is not None):
        takers = {"meter", "gpowerSAMPLER", *FORMATS["power-log"].reader.TOOLS}
        if option == "time_unit":
            takers |= {"intervals", "requests"}
        if takers.isdisjoint(formats):
            flag = option.replace("_", "-")
            raise TracemergeError(f"--{flag} is for {FORMATS['meter'].name}, and no input is that. Leave it out.")
