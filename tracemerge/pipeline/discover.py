"""Find which files belong to which host, so that each host can be merged as a task of its own.

That takes only an outline of each file: its host, its GPUs and its times, without its events. Most formats give this
in a header or a footer. Other files are read whole, once, and their captures are kept for the hosts' tasks: in memory
while there is one host, and otherwise spilled to the scratch folder.
"""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from tracemerge import readers
from tracemerge.align.hosts import by_host, clock_for_all
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.outline import Outline
from tracemerge.pipeline import job
from tracemerge.pipeline.chosen_gpus import hosts_with_gpus
from tracemerge.pipeline.plan import MergeOptions, MergePlan
from tracemerge.pipeline.pools import Failure, Pool, Task, memory_for_capture, memory_for_files, run_tasks
from tracemerge.pipeline.provenance import sha256_of
from tracemerge.readers import Group, Unread, Unrecognised, left_out, repeats
from tracemerge.readers.repeats import name_hosts, outline_of

_NAMES_OF_ONE_HOST = 2  # a container has a name of its own
_BATCH_FILES, _BATCH_BYTES = 32, 256 << 20


@dataclass(frozen=True)
class HostInput:
    """One capture of a host, and where its task gets it."""

    source: str
    content: Group | Capture | Path  # files that are yet to be read, the capture itself, or the file it was spilled to
    memory: int  # the bytes that merging it may take
    host: str | None = None  # as the file, its time of boot or a copy of it says
    sha256: str | None = None  # of a file that several hosts share, so that each need not hash it
    clock: Clock | None = None  # of a log of requests, where that rests on another host's recording
    regions: job.RankRegions | None = None  # for --job-regions


@dataclass(frozen=True)
class Host:
    name: str | None
    number: int  # its position among all hosts, in order of name
    count: int  # of all hosts
    inputs: tuple[HostInput, ...]
    has_trace: bool


class _Entry(NamedTuple):
    outline: Outline
    input: HostInput


_Entries = list[_Entry] | Unread  # what one group of files gave: an entry for each of its captures, or an error


def find_hosts(
    groups: Sequence[Group], plan: MergePlan, pool: Pool | None, listing_warnings: Sequence[Caveat]
) -> tuple[list[Host], list[Caveat]]:
    """Sort the files into hosts, and warn of those that cannot be read.

    With no pool, everything stays in this process's memory. `listing_warnings` go into the error if no file is read.
    """
    outlined = {group: _outline(group, plan) for group in groups} if pool is None else _outline_all(groups, plan, pool)
    results = [outlined[group] for group in groups]
    failures = [result for result in results if isinstance(result, Unread)]
    entries = [entry for result in results if not isinstance(result, Unread) for entry in result]
    entries += [_entry_for(capture, plan) for capture in readers.read_omnistat(plan.options.read)]
    replays = [entry.input for entry in entries if entry.outline.format == "replay"]
    entries = [entry for entry in entries if entry.outline.format != "replay"]
    if replays and not entries and not failures:
        raise TracemergeError(
            f"{replays[0].source} holds only a replay. Merge it with a trace and a recording of the same program, or "
            "print its own table with `tracemerge inspect`."
        )
    if not entries:
        raise readers.nothing_read([*listing_warnings, *left_out(failures, strict=True)])
    if not failures:
        readers.require_options_used(plan.options.read, {entry.outline.format for entry in entries})
    try:
        hosts = _group_by_host(entries, plan)
    except TracemergeError:
        left_out(failures, strict=True)  # raises for a file that cannot be read, which is the likelier cause
        raise

    # An unreadable file is only a warning if that saves other hosts. It saves none if each host has lost a file and
    # no trace is left, as when nsys is not installed.
    damaged = sum(not isinstance(failure.problem, Unrecognised) for failure in failures)
    all_lost = damaged >= len(hosts) and not any(host.has_trace for host in hosts)
    warnings = left_out(failures, strict=len(hosts) == 1 or all_lost or pool is None)
    hosts = [replace(host, inputs=(*host.inputs, *replays)) for host in hosts]  # a replay is for every host
    if pool is not None and (pool.remote or len(hosts) > 1):
        hosts = [replace(host, inputs=tuple(_spill(given, plan) for given in host.inputs)) for host in hosts]
    return hosts, warnings


def read_captures(host: Host, plan: MergePlan, strict: bool) -> tuple[list[Capture], list[Caveat]]:
    """Read or fetch a host's captures, each once. If `strict`, an unreadable file that the user named is an error."""
    captures: list[Capture] = []
    failures = []
    for given in host.inputs:
        if isinstance(given.content, Group):
            found = readers.read_group(given.content, plan.options.read, plan.base)
        elif isinstance(given.content, Path):
            with given.content.open("rb") as file:
                found = [pickle.load(file)]
        else:
            found = [given.content]
        if isinstance(found, Unread):
            failures.append(found)
        else:
            captures += [replace(capture, host=given.host, clock=given.clock or capture.clock) for capture in found]
    warnings = left_out(failures, strict)
    if not captures:
        raise readers.nothing_read(warnings) if host.count == 1 else failures[0].problem
    return captures, warnings


def read_hosts(paths: Iterable[Path], options: MergeOptions) -> tuple[dict[str | None, list[Capture]], list[Caveat]]:
    """Read files and folders into this process, without merging them. Return each host's captures, and warnings."""
    groups, warnings = readers.find_groups(paths)
    plan = MergePlan(options)
    hosts, reading_warnings = find_hosts(groups, plan, None, warnings)
    warnings += reading_warnings
    by_name = {}
    for host in hosts:
        captures, reading_warnings = read_captures(host, plan, strict=True)
        by_name[host.name], repeat_warnings = repeats.drop_repeats(captures)
        warnings += [*reading_warnings, *repeat_warnings]
    return by_name, warnings


def _outline_all(groups: Sequence[Group], plan: MergePlan, pool: Pool) -> dict[Group, _Entries]:
    """Outline the files in this process, the smallest first, until they prove to be of several hosts. Then the pool
    takes over. So the merge of one host starts no worker and spills nothing.
    """
    sizes = {group: memory_for_files(group.paths) for group in groups}
    waiting = sorted(groups, key=lambda group: sizes[group], reverse=True)
    outlined: dict[Group, _Entries] = {}
    outlines: list[Outline] = []
    while waiting and not pool.remote:
        if len({outline.host for outline in name_hosts(outlines)} - {None}) > _NAMES_OF_ONE_HOST:
            break
        group = waiting.pop()
        entries = outlined[group] = _outline(group, plan)
        if not isinstance(entries, Unread):
            outlines += [entry.outline for entry in entries]
    if not waiting:
        return outlined
    outlined = {group: _spill_all(entries, plan) for group, entries in outlined.items()}
    return outlined | _outline_in_pool(waiting, sizes, plan, pool)


def _outline_in_pool(
    groups: Sequence[Group], sizes: dict[Group, int], plan: MergePlan, pool: Pool
) -> dict[Group, _Entries]:
    """Outline the files in batches, since reading a footer takes less time than sending a task."""
    batches: list[list[Group]] = []
    for group in groups:
        if not batches or len(batches[-1]) >= _BATCH_FILES or sum(sizes[one] for one in batches[-1]) > _BATCH_BYTES:
            batches.append([])
        batches[-1].append(group)
    outlined: dict[Group, _Entries] = {}
    while batches:
        tasks = [Task(partial(_outline_batch, batch, plan), max(sizes[one] for one in batch)) for batch in batches]
        retries = []
        for number, reply in run_tasks(pool, tasks):
            batch = batches[number]
            if not isinstance(reply, Failure):
                outlined |= zip(batch, reply, strict=True)
            elif len(batch) > 1:  # try its files one by one, to find that which is to blame
                retries += [[group] for group in batch]
            else:
                problem = TracemergeError(f"Cannot read {batch[0].paths[0]}. {reply.reason}")
                outlined[batch[0]] = Unread(batch[0], problem)
        batches = retries
    return outlined


def _outline_batch(groups: Sequence[Group], plan: MergePlan) -> list[_Entries]:
    return [_spill_all(_outline(group, plan), plan) for group in groups]


def _outline(group: Group, plan: MergePlan) -> _Entries:
    """Outline a group of files from its header or footer if that is enough, and otherwise read it whole."""
    paths = [plan.base / path for path in group.paths]
    # --device-map is checked against the devices' numbers, which only a trace's events have.
    needs_events = plan.options.align.device_map or plan.options.job_regions
    if len(paths) == 1 and not needs_events and (outline := readers.read_outline(paths[0], str(group.paths[0]))):
        return [_Entry(outline, HostInput(outline.source, group, memory_for_files(paths)))]
    captures = readers.read_group(group, plan.options.read, plan.base)
    if isinstance(captures, Unread):
        return captures
    sha256 = sha256_of(paths[0]) if len(paths) == 1 and len(captures) > 1 else None
    return [_entry_for(capture, plan, sha256) for capture in captures]


def _entry_for(capture: Capture, plan: MergePlan, sha256: str | None = None) -> _Entry:
    regions = job.regions_of_lowest_rank(capture) if plan.options.job_regions else None
    given = HostInput(capture.source, capture, memory_for_capture(capture), sha256=sha256, regions=regions)
    return _Entry(outline_of(capture), given)


def _spill_all(entries: _Entries, plan: MergePlan) -> _Entries:
    if isinstance(entries, Unread):
        return entries
    return [_Entry(outline, _spill(given, plan)) for outline, given in entries]


def _spill(given: HostInput, plan: MergePlan) -> HostInput:
    """Move a capture that is held in memory to the scratch folder, where any worker can fetch it."""
    if not isinstance(given.content, Capture):
        return given
    with NamedTemporaryFile(dir=plan.scratch, suffix=".capture", delete=False) as file:
        pickle.dump(given.content, file, pickle.HIGHEST_PROTOCOL)
    return replace(given, content=Path(file.name))


def _group_by_host(entries: Sequence[_Entry], plan: MergePlan) -> list[Host]:
    outlines = name_hosts([entry.outline for entry in entries])
    inputs = [replace(entry.input, host=outline.host) for entry, outline in zip(entries, outlines, strict=True)]

    # A trace may be given twice, as in two formats. The repeat goes with its original, since it may name no host.
    copies = {number: [number] for number in range(len(entries))}  # by original: itself and its repeats
    for repeat, original in repeats.find_repeats(outlines).items():
        copies[original] += copies.pop(repeat)
        outlines[original] = replace(outlines[original], host=outlines[original].host or outlines[repeat].host)
    grouped = by_host([outlines[original] for original in copies], plan.options.align)
    grouped = hosts_with_gpus(grouped, plan.options.align.gpus)

    for original, numbers in copies.items():
        if len(grouped) > 1 and "requests" in outlines[original].holds:
            clock = clock_for_all(outlines[original], grouped, plan.options.align)
            for number in numbers:
                inputs[number] = replace(inputs[number], clock=clock)

    copies_of = {id(outlines[original]): numbers for original, numbers in copies.items()}
    hosts: list[Host] = []
    for name in sorted(grouped, key=str):
        numbers = sorted(number for outline in grouped[name] for number in copies_of[id(outline)])
        has_trace = any("work" in outline.holds for outline in grouped[name])
        hosts.append(Host(name, len(hosts), len(grouped), tuple(inputs[number] for number in numbers), has_trace))
    return hosts
