"""Run every host's task, and gather what they return."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import HostTotals
from tracemerge.pipeline.parallel.tasks import Failure, Pool, Task, outcomes
from tracemerge.pipeline.per_host import Host, HostOutcome, MergePlan, merge_host
from tracemerge.totals.combine import HostSum
from tracemerge.totals.warnings import fleet


def merge_hosts(
    hosts: Sequence[Host], plan: MergePlan, pool: Pool, progress: Callable[[str], None]
) -> tuple[HostTotals, list[Capture], list[Caveat]]:
    """Merge every host. Return the summed rows, hardware counters and warnings; their files stay in scratch."""
    totals = HostSum(len(hosts))
    failed: dict[int, Failure] = {}
    present: dict[int, fleet.Presence] = {}
    said: dict[int, Sequence[Caveat]] = {}
    unread: dict[int, list[Caveat]] = {}
    counted: dict[int, list[Capture]] = {}
    for number, outcome in _run(hosts, plan, pool, progress):
        if isinstance(outcome, Failure):
            failed[number], said[number] = outcome, [_left_out(hosts[number], outcome)]
            totals.add(number, None)
        else:
            present[number], said[number] = outcome.presence, outcome.rows.warnings
            unread[number], counted[number] = outcome.unread, outcome.counted
            totals.add(number, replace(outcome.rows, warnings=()))
            if own := outcome.parts:
                for path in [path for path in own.rglob("*") if path.is_file()]:
                    os.renames(path, plan.scratch / path.relative_to(own))
        if len(hosts) > 1:
            progress(f"Attributing energy: {len(said):,} of {len(hosts):,} hosts")

    # With every trace lost, the cause is the run's or an option's, and what remains is not what was asked for.
    needed = [host for host in hosts if host.traced] or hosts
    if totals.rows is None or all(host.number in failed for host in needed):
        where = f"No traced host could be merged. On {needed[0].name}: " if len(hosts) > 1 else ""
        raise TracemergeError(where + failed[needed[0].number].reason)
    order = sorted(present)
    warnings = [
        *(caveat for number in order for caveat in unread[number]),
        *fleet.folded([(hosts[number].name, said[number]) for number in sorted(failed)]),
        *fleet.missing([present[number] for number in order]),
        *fleet.folded([(hosts[number].name, said[number]) for number in order]),
    ]
    return totals.rows, [capture for number in order for capture in counted[number]], warnings


def _run(
    hosts: Sequence[Host], plan: MergePlan, pool: Pool, progress: Callable[[str], None]
) -> Iterator[tuple[int, HostOutcome | Failure]]:
    if len(hosts) == 1 and not pool.remote:
        return iter([(0, merge_host(hosts[0], plan, progress))])
    progress("Attributing energy")
    tasks = [Task(partial(merge_host, host, plan), sum(given.memory for given in host.inputs)) for host in hosts]
    return outcomes(pool, tasks)


def _left_out(host: Host, failure: Failure) -> Caveat:
    first, *others = host.inputs
    files = first.source + (f" and {text.count(len(others), 'other file')}" if others else "")
    message = f"{host.name} ({files}) is left out, so the totals are too low. {failure.reason}"
    return Caveat("host_failed", message, failure.cause)
