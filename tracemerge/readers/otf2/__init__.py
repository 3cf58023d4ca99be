"""Score-P's OTF2 traces, through the optional `otf2` package: regions, kernels, MPI calls, and power and energy.

events    reads the events of some locations into columns.
host      makes a capture of one host's.
metrics   knows the names of metrics of power and energy, and makes sensors of them.
"""

import io
import re
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Clock
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import memory
from tracemerge.readers.source import MALFORMED, Source, require_rows

_END = b"\x02\x01"  # of every file of definitions or events
_UNDEFINED = 2**64 - 1
_LATEST_UNIX_NS = 4_102_444_800 * 10**9  # the year 2100
_BYTES_PER_EVENT = 20  # at least
_REMEDY = "Set SCOREP_TIMER=gettimeofday to trace by the wall clock."


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the archive of which this is the anchor file, and return one capture for each host."""
    if source.head[2:6] != b"OTF2" or source.original.suffix != ".otf2":
        raise TracemergeError(
            f"{source.name} is part of an OTF2 trace. Name its folder, or its .otf2 file as Score-P wrote it."
        )
    try:
        import _otf2
        import otf2
    except ImportError:
        raise TracemergeError(
            f"{source.name} is an OTF2 trace, which needs the otf2 package: pip install otf2"
        ) from None
    try:
        _require_whole_files(source.original)
        with redirect_stderr(io.StringIO()):  # it prints a traceback before it raises
            opened = otf2.reader.open(str(source.original))
        with opened as trace:
            return _captures(source.name, trace)
    except (_otf2.Error, otf2.error.Error, *MALFORMED) as problem:
        stem = source.original.stem
        raise TracemergeError(
            f"{source.name} is damaged or incomplete ({problem}). Copy it again, with {stem}.def and the folder {stem}."
        ) from None


def _require_whole_files(anchor: Path) -> None:
    """Raise for a file that is cut off. The library reads on past its end, and may never return."""
    folder = anchor.with_suffix("")
    for file in anchor.with_suffix(".def"), *folder.glob("*.def"), *folder.glob("*.evt"):
        with suppress(FileNotFoundError), file.open("rb") as stream:  # the library tells of one that is missing
            stream.seek(max(file.stat().st_size - len(_END), 0))
            if stream.read() != _END:
                raise ValueError(f"{file.name} is cut off")


def _captures(source: str, trace: Any) -> list[Capture]:
    from tracemerge.readers.otf2 import host, metrics
    from tracemerge.readers.otf2.events import EventReader

    definitions = trace.definitions
    events = sum(location.number_of_events for location in definitions.locations)
    require_rows(source, events)
    memory.require(source, _BYTES_PER_EVENT * events)
    by_host: dict[str | None, list[Any]] = {}
    for location in definitions.locations:
        node = host.process_of(location).system_tree_parent
        by_host.setdefault(node.name if node else None, []).append(location)
    ranks = {
        host.process_of(location): rank
        for group in definitions.groups
        if (host.word(group.group_type), host.word(group.paradigm)) == ("COMM_LOCATIONS", "MPI")
        for rank, location in enumerate(group.members)
    }
    known = {one._ref for one in definitions.metrics if any(metrics.meaning_of(m.name) for m in host.members_of(one))}
    archive = host.Archive(source, definitions, *_clock(definitions.clock_properties), ranks)
    reader = EventReader(trace, known)
    found = [host.capture_of(archive, name, own, reader.read(own)) for name, own in by_host.items()]
    if not any(len(rows) for one in found for rows in (one.work, one.ranges, one.readings)):
        raise TracemergeError(f"{source} holds no regions, kernels or power. Trace with SCOREP_ENABLE_TRACING=true.")
    if not known:
        found[0] = replace(found[0], warnings=(*found[0].warnings, *_warn_of_unknown_power(source, definitions)))
    return found


def _clock(clock: Any) -> tuple[Clock, int]:
    """Say what the trace's times count, and give that of its first tick. Score-P's default timer counts CPU cycles."""
    if clock.timer_resolution <= 0:
        raise ValueError("its clock has no resolution")
    if clock.realtime_timestamp not in (None, 0, _UNDEFINED):
        return Clock(), clock.realtime_timestamp
    first_ns = clock.global_offset * 10**9 // clock.timer_resolution
    if clock.timer_resolution in (10**6, 10**9) and EARLIEST_UNIX_NS < first_ns < _LATEST_UNIX_NS:
        return Clock(), first_ns
    return Clock("zero", remedy=_REMEDY), 0


def _warn_of_unknown_power(source: str, definitions: Any) -> list[Caveat]:
    members = definitions.metric_members
    names = [m.name for m in members if re.search("(?i)power|energy", m.name) or re.fullmatch(".?[WJ]", m.unit)]
    if not names:
        return []
    message = (
        f"{source}: left out {text.listed(names, 3)}, since the name does not say what is measured, or in which unit. "
        "Record PAPI's metrics of the GPUs, or run the program under `tracemerge record`."
    )
    return [Caveat("rows_dropped", message)]
