"""The task of one host: from its files to its rows and its part of the large outputs."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from tracemerge.align import align
from tracemerge.align.job_regions import FORMAT, Offer, with_job_regions
from tracemerge.export import calls, perfetto
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.errors import Caveat
from tracemerge.model.options import AlignOptions, OutputOptions, ReadOptions, UnitOptions
from tracemerge.model.result import HostTotals
from tracemerge.model.timeline import Timeline
from tracemerge.pipeline.job import keep_power
from tracemerge.readers import Group, Unread, left_out, nothing_read, read_group, repeats
from tracemerge.readers.outline import world_size
from tracemerge.totals.host import attribute
from tracemerge.totals.warnings.fleet import Presence

_PLOTTED_HOSTS = 4


@dataclass(frozen=True)
class MergePlan:
    """The options and folders of a merge, which every task gets."""

    read: ReadOptions
    align: AlignOptions
    units: UnitOptions
    outputs: OutputOptions
    base: Path  # where relative paths start
    scratch: Path  # a folder that the driver and all workers see
    writes: bool  # whether parts of the trace and of the table of calls are wanted
    offers_regions: bool = False  # whether the first pass looks for regions that are to hold for every host
    job_regions: tuple[Capture, ...] = ()
    keeps_power: bool = False  # whether each host leaves its power in scratch


@dataclass(frozen=True)
class HostInput:
    """One capture of a host, and where to get it."""

    source: str
    # Files yet to be read; or, if the first pass had to read them, what it found or the file that it left that in.
    held: Group | Capture | Path
    memory: int  # the bytes that merging it may take
    host: str | None = None  # as the file, its time of boot or its repeat says
    sha256: str | None = None  # of a file that hosts share, so that each need not read it
    clock: Clock | None = None  # of such a file, where it rests on another host's
    offer: Offer | None = None  # its regions, if the plan asks for them


@dataclass(frozen=True)
class Host:
    name: str | None
    number: int
    of: int
    inputs: tuple[HostInput, ...]
    traced: bool  # whether any of its files is a trace


@dataclass(frozen=True)
class HostOutcome:
    """What a task returns. Nothing in it grows with the number of events."""

    rows: HostTotals
    presence: Presence
    unread: list[Caveat]
    counted: list[Capture]  # hardware counters, which join the run's totals
    parts: Path | None  # this attempt's own folder, so that one which died or lingers spoils nothing


def merge_host(host: Host, plan: MergePlan, progress: Callable[[str], None] = lambda step: None) -> HostOutcome:
    with ThreadPoolExecutor(1) as background:
        captures, unread = captures_of(host, plan, strict=host.of == 1)
        unknown = [given.source for given in host.inputs if not given.sha256]
        digests = {source: background.submit(digest, plan.base / source) for source in unknown}
        progress("Aligning clocks")
        captures, repeated = repeats.once(captures)
        timeline = align(host.name, with_job_regions(captures, plan.job_regions), plan.align)
        counted = [
            Capture(c.source, c.format, counters=c.counters, warnings=c.warnings) for c in captures if len(c.counters)
        ]
        everywhere = {c.source for c in captures if c.replay or len(c.requests)}  # files that every host is given
        traced, expected = _ranks(captures, timeline, plan)
        del captures
        progress("Attributing energy")
        rows, detail = attribute(timeline, plan.units, plotted=host.number < _PLOTTED_HOSTS)
        if plan.keeps_power:
            keep_power(plan.scratch, host.number, host.name, detail.power)
        warnings = [*repeated, *rows.warnings]
        parts = Path(mkdtemp(dir=plan.scratch)) if plan.writes else None
        if parts:
            progress("Writing the trace")
            writing = background.submit(calls.write_part, timeline, detail, parts, host.number)
            warnings += perfetto.write_part(timeline, detail, parts, host.number, host.of, plan.outputs)
            writing.result()
        sha256 = {given.source: given.sha256 or digests[given.source].result() for given in host.inputs}
    inputs = [replace(one, sha256=sha256[one.source]) for one in rows.inputs if one.source in sha256]
    inputs = [one for one in inputs if not host.number or one.source not in everywhere]
    inputs = [one for one in inputs if one.format != FORMAT]
    ranks = rows.processes["rank"]
    presence = Presence(
        host.name,
        rows.basis,
        measured=bool(len(rows.sensors)),
        ranks=frozenset(traced | set(map(int, ranks.dropna()))),
        unranked=int(ranks.isna().sum()),
        world_size=expected,
    )
    return HostOutcome(replace(rows, inputs=tuple(inputs), warnings=tuple(warnings)), presence, unread, counted, parts)


def captures_of(host: Host, plan: MergePlan, strict: bool) -> tuple[list[Capture], list[Caveat]]:
    """Read or fetch a host's captures. If `strict`, a file that was given by name must be read."""
    captures: list[Capture] = []
    failures = []
    for given in host.inputs:
        if isinstance(given.held, Group):
            found = read_group(given.held, plan.read, plan.base)
        elif isinstance(given.held, Path):
            with given.held.open("rb") as file:
                found = [pickle.load(file)]
        else:
            found = [given.held]
        if isinstance(found, Unread):
            failures.append(found)
        else:
            captures += [replace(capture, host=given.host, clock=given.clock or capture.clock) for capture in found]
    unread = left_out(failures, strict)
    if not captures:
        raise nothing_read(unread) if host.of == 1 else failures[0].problem
    return captures, unread


def _ranks(captures: Sequence[Capture], timeline: Timeline, plan: MergePlan) -> tuple[set[int], int]:
    """Return the ranks that were traced, with or without a GPU, and the fewest that the job can have had."""
    traces = [capture for capture in captures if capture.format != "recording"]
    traced = {process.rank for trace in traces for process in trace.processes.values() if process.rank is not None}
    seen = [process.rank + 1 for process in timeline.processes.values() if process.rank is not None]
    stated = [world_size(plan.base / trace.source) for trace in traces if trace.format == "kineto"]
    return traced, max([0, *seen, *stated])


def digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # a server, or several files
        return None
