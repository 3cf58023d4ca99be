"""The first pass: which files belong to which host.

Most files say so in a footer. The others are read whole, once, and what they hold is kept for their hosts' tasks.
"""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from tracemerge import readers
from tracemerge.align import by_host
from tracemerge.align.hosts import clock_for_all
from tracemerge.align.job_regions import offered
from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import AlignOptions, OutputOptions, ReadOptions, UnitOptions
from tracemerge.pipeline.parallel import memory
from tracemerge.pipeline.parallel.tasks import Failure, Pool, Task, outcomes
from tracemerge.pipeline.per_host import Host, HostInput, MergePlan, captures_of, digest
from tracemerge.readers import Group, Unread, Unrecognised, left_out, repeats
from tracemerge.readers.boots import hosts_by_boot
from tracemerge.readers.outline import Outline, outline_of, skimmed

_NAMES_OF_ONE_HOST = 2  # a container has a name of its own
_BATCH_FILES, _BATCH_BYTES = 32, 256 << 20


class _Outlined(NamedTuple):
    outline: Outline
    given: HostInput


_Found = list[_Outlined] | Unread


def read_hosts(
    paths: Iterable[Path], reading: ReadOptions, aligning: AlignOptions
) -> tuple[dict[str | None, list[Capture]], list[Caveat]]:
    """Read files and folders into this process: each host's captures, and warnings. A named file must be read."""
    groups, warnings = readers.find_groups(paths)
    plan = MergePlan(reading, aligning, UnitOptions(), OutputOptions(), Path(), Path(), writes=False)
    hosts, unread = find_hosts(groups, plan, None, warnings)
    warnings += unread
    found = {}
    for host in hosts:
        captures, unread = captures_of(host, plan, strict=True)
        found[host.name], repeated = repeats.once(captures)
        warnings += [*unread, *repeated]
    return found, warnings


def find_hosts(
    groups: Sequence[Group], plan: MergePlan, pool: Pool | None, unlisted: Sequence[Caveat]
) -> tuple[list[Host], list[Caveat]]:
    """Sort the files into hosts, in order of name, and say what was left out. With no pool, nothing is spilled."""
    if pool is None:
        found = {group: _outlined(group, plan) for group in groups}
    else:
        sizes = {group: memory.for_files(group.paths) for group in groups}
        waiting = sorted(groups, key=sizes.__getitem__, reverse=True)
        found = {} if pool.remote else _while_one_host(waiting, plan)
        if waiting:
            found = {group: _all_spilled(seen, plan) for group, seen in found.items()}
            found |= _in_pool(waiting, sizes, plan, pool)
    results = [found[group] for group in groups]
    failures = [one for one in results if isinstance(one, Unread)]
    seen = [given for one in results if not isinstance(one, Unread) for given in one]
    seen += [_held(capture, plan) for capture in readers.read_omnistat(plan.read)]
    replays = [one.given for one in seen if one.outline.format == "replay"]
    seen = [one for one in seen if one.outline.format != "replay"]
    if replays and not seen and not failures:
        raise TracemergeError(
            f"{replays[0].source} holds only a replay. Merge it with a trace and a recording of the same program, or "
            "print its own table with `tracemerge inspect`."
        )
    if not seen:
        raise readers.nothing_read([*unlisted, *left_out(failures, strict=True)])
    if not failures:
        readers.require_options_used(plan.read, {one.outline.format for one in seen})
    try:
        hosts = _hosts(seen, plan)
    except TracemergeError:
        left_out(failures, strict=True)  # the likelier cause
        raise
    # With a file lost for every host and no trace left, as when nsys is not installed, there are no others to save.
    lost = sum(not isinstance(failure.problem, Unrecognised) for failure in failures)
    hopeless = lost >= len(hosts) and not any(host.traced for host in hosts)
    unread = left_out(failures, strict=len(hosts) == 1 or hopeless or pool is None)
    # A replay belongs to no host, so each gets it.
    hosts = [replace(host, inputs=(*host.inputs, *replays)) for host in hosts]
    if pool is not None and (pool.remote or len(hosts) > 1):
        hosts = [replace(host, inputs=tuple(_spilled(given, plan) for given in host.inputs)) for host in hosts]
    return hosts, unread


def _while_one_host(waiting: list[Group], plan: MergePlan) -> dict[Group, _Found]:
    """Take files off the list, the smallest first, until they are clearly from several hosts.

    One host's files are thus read by this process alone, and stay in its memory.
    """
    found: dict[Group, _Found] = {}
    outlines: list[Outline] = []
    while waiting and len({one.host for one in hosts_by_boot(outlines)} - {None}) <= _NAMES_OF_ONE_HOST:
        group = waiting.pop()
        seen = found[group] = _outlined(group, plan)
        if not isinstance(seen, Unread):
            outlines += [one.outline for one in seen]
    return found


def _in_pool(groups: Sequence[Group], sizes: dict[Group, int], plan: MergePlan, pool: Pool) -> dict[Group, _Found]:
    """Outline the groups in the pool. A footer takes less time to read than a task to send, so they go in batches."""
    batches: list[list[Group]] = []
    for group in groups:
        if not batches or len(batches[-1]) >= _BATCH_FILES or sum(sizes[one] for one in batches[-1]) > _BATCH_BYTES:
            batches.append([])
        batches[-1].append(group)
    found: dict[Group, _Found] = {}
    while batches:
        tasks = [Task(partial(_outlined_batch, batch, plan), max(sizes[one] for one in batch)) for batch in batches]
        again = []
        for number, outcome in outcomes(pool, tasks):
            batch = batches[number]
            if not isinstance(outcome, Failure):
                found |= zip(batch, outcome, strict=True)
            elif len(batch) > 1:
                again += [[group] for group in batch]
            else:
                problem = TracemergeError(f"Cannot read {batch[0].paths[0]}. {outcome.reason}")
                found[batch[0]] = Unread(batch[0], problem)
        batches = again
    return found


def _outlined_batch(groups: Sequence[Group], plan: MergePlan) -> list[_Found]:
    return [_all_spilled(_outlined(group, plan), plan) for group in groups]


def _outlined(group: Group, plan: MergePlan) -> _Found:
    paths = [plan.base / path for path in group.paths]
    # --device-map is checked against the devices' numbers, which only a trace's events have.
    whole = plan.align.device_map or plan.offers_regions
    if len(paths) == 1 and not whole and (outline := skimmed(paths[0], str(group.paths[0]))):
        return [_Outlined(outline, HostInput(outline.source, group, memory.for_files(paths)))]
    captures = readers.read_group(group, plan.read, plan.base)
    if isinstance(captures, Unread):
        return captures
    sha256 = digest(paths[0]) if len(paths) == 1 and len(captures) > 1 else None
    return [_held(capture, plan, sha256) for capture in captures]


def _held(capture: Capture, plan: MergePlan, sha256: str | None = None) -> _Outlined:
    offer = offered(capture) if plan.offers_regions else None
    return _Outlined(
        outline_of(capture), HostInput(capture.source, capture, memory.for_capture(capture), sha256=sha256, offer=offer)
    )


def _all_spilled(found: _Found, plan: MergePlan) -> _Found:
    return (
        found if isinstance(found, Unread) else [_Outlined(outline, _spilled(given, plan)) for outline, given in found]
    )


def _spilled(given: HostInput, plan: MergePlan) -> HostInput:
    if not isinstance(given.held, Capture):
        return given
    with NamedTemporaryFile(dir=plan.scratch, suffix=".capture", delete=False) as file:
        pickle.dump(given.held, file, pickle.HIGHEST_PROTOCOL)
    return replace(given, held=Path(file.name))


def _hosts(seen: Sequence[_Outlined], plan: MergePlan) -> list[Host]:
    """Group the inputs by host. A repeat goes with its original, since it may name no host."""
    outlines = hosts_by_boot([one.outline for one in seen])
    inputs = [replace(one.given, host=outline.host) for one, outline in zip(seen, outlines, strict=True)]
    members = {number: [number] for number in range(len(seen))}
    for repeat, first in repeats.originals(outlines, [one.outline.traits for one in seen]).items():
        members[first] += members.pop(repeat)
        outlines[first] = replace(outlines[first], host=outlines[first].host or outlines[repeat].host)
    behind = {id(outlines[first]): numbers for first, numbers in members.items()}
    grouped = by_host([outlines[first] for first in members], plan.align)
    for first in members:
        if len(grouped) > 1 and len(outlines[first].requests):
            clock = clock_for_all(outlines[first], grouped, plan.align)
            for at in members[first]:
                inputs[at] = replace(inputs[at], clock=clock)
    return [
        Host(
            name,
            number,
            len(grouped),
            tuple(inputs[at] for at in sorted(at for outline in grouped[name] for at in behind[id(outline)])),
            traced=any(len(outline.work) for outline in grouped[name]),
        )
        for number, name in enumerate(sorted(grouped, key=str))
    ]
