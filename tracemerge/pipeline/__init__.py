"""The machinery of a merge: from input files to a result and its output folder.

1. `discover` finds which files belong to which host, reading as little of them as it can.
2. `per_host` merges one host: it reads the files, aligns them and attributes their energy. Each host is one task,
   which runs in a pool of `pools` or `dask`.
3. This module adds up the hosts' totals, and gives each row its bounds.
4. `job` adds what belongs to the job as a whole, and `provenance` notes how the result was made.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import gettempdir

from tracemerge import text
from tracemerge.export import calls, perfetto, summary, tables
from tracemerge.export.folder import FROM_CALLBACK, cleanup_on_signal, staging_folder, writing_to
from tracemerge.formats import prior
from tracemerge.formats.atomic import scratch_folder
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import HostTotals, Result
from tracemerge.pipeline import job, timelines
from tracemerge.pipeline.background import Background
from tracemerge.pipeline.discover import Host, find_hosts
from tracemerge.pipeline.per_host import HostOutcome, begin_host, merge_host
from tracemerge.pipeline.plan import MergeOptions, MergePlan
from tracemerge.pipeline.pools import Failure, Pool, Task, pool_for, run_tasks
from tracemerge.pipeline.provenance import with_provenance
from tracemerge.readers import find_groups
from tracemerge.readers.files import newer_recordings
from tracemerge.recorder import profilers
from tracemerge.report import result as report
from tracemerge.totals.combine import HostSum, combine
from tracemerge.totals.warnings import fleet

Progress = Callable[[str], None]  # is called with the name of each stage as it begins
_Replies = Iterator[tuple[int, tuple[HostTotals, HostOutcome] | Failure]]  # each after its host's number
_MOST_NAMED = 6  # inputs in a suggested command


def merge_files(
    paths: Sequence[Path], options: MergeOptions, output: Path | None = None, progress: Progress = lambda stage: None
) -> Result:
    """Merge one run's files and folders. With `output`, also write the report, the trace and the tables there."""
    progress = partial(_call_progress, progress)
    progress("Reading")
    if options.prior:  # a wrong file is refused now, and not by every host in turn
        prior.read(options.prior)
    groups, listing_warnings = find_groups(paths)
    accounts, accounting_warnings = job.read_accounting([group for group in groups if group.role == "accounting"])
    shared_regions, mark_warnings = job.read_job_marks([group for group in groups if group.role == "marks"])
    inputs = [group for group in groups if group.role == "input"]
    on_cluster = options.scheduler is not None
    with _working_folders(output, on_cluster) as (stage, scratch), Background() as background:
        plan = MergePlan(options, Path.cwd(), scratch, writes_output=stage is not None)
        with pool_for(inputs, options.jobs, options.scheduler, scratch) as pool:
            hosts, reading_warnings = find_hosts(inputs, plan, pool, listing_warnings)
            if options.job_regions:
                shared_regions.append(job.lowest_rank(given.regions for host in hosts for given in host.inputs))
            plan = replace(plan, shared_regions=tuple(shared_regions))
            replies = _run_hosts(hosts, plan, pool, background, progress)
            totals, merged, host_warnings = _add_up(hosts, replies, progress)
        warnings = [*listing_warnings, *accounting_warnings, *mark_warnings, *reading_warnings]
        warnings += [*newer_recordings(paths), *host_warnings]
        result = combine([totals], options.units, warnings, _replay_advice(totals, paths))
        result = timelines.with_notable(result, hosts, scratch)
        result = job.with_counters(result, [one for host in merged for one in host.counters], options.align)
        result = job.with_intervals(result, options.intervals, scratch)
        result = job.with_accounting(result, accounts)
        result = with_provenance(result, paths, groups, plan, output)
        if stage:
            progress("Writing the report")
            _write(result, [host.parts for host in merged if host.parts], plan, stage, background)
    return replace(result, folder=output.absolute()) if output else result


def _write(result: Result, parts: Sequence[Path], plan: MergePlan, stage: Path, background: Background) -> None:
    """Write all outputs side by side. `parts` are the hosts' folders, which the `background` may still be filling."""

    def join_parts() -> str:
        calls.join(parts, stage, plan.options.outputs.calls)
        perfetto.join(parts, stage, result.warnings)
        return report.packed_trace(stage)

    background.start(tables.write, tables.as_arrow(result), stage)
    joining = background.after_all(join_parts)
    summary.write(result, stage)
    report.write(result, stage, joining.result)


def _call_progress(progress: Progress, stage: str) -> None:
    """Call the user's function, and mark its errors so that none is taken for a failure to write the output."""
    try:
        progress(stage)
    except OSError as problem:
        problem.add_note(FROM_CALLBACK)
        raise


@contextmanager
def _working_folders(output: Path | None, on_cluster: bool) -> Iterator[tuple[Path | None, Path]]:
    """Yield a stage, whose files move to `output` if all goes well, and a scratch folder for what tasks hand on."""
    with cleanup_on_signal(), ExitStack() as stack:
        if output is None:
            stage, parent = None, Path.cwd() if on_cluster else Path(gettempdir())  # a cluster's workers must see it
            stack.enter_context(writing_to(parent, "name a folder with output="))
        else:
            stage = parent = stack.enter_context(staging_folder(output)).absolute()
        temporary = stack.enter_context(scratch_folder(parent))
        scratch = Path(temporary, "tasks")
        scratch.mkdir()
        # Dask cannot stop a running task, which would go on adding files while they are removed.
        stack.callback(scratch.rename, Path(temporary, "ended"))
        yield stage, scratch


def _add_up(
    hosts: Sequence[Host], replies: _Replies, progress: Progress
) -> tuple[HostTotals, list[HostOutcome], list[Caveat]]:
    """Return the sum of the hosts' totals, their outcomes and their warnings. A host that failed is left out."""
    totals = HostSum(len(hosts))
    outcomes: dict[int, HostOutcome] = {}
    failures: dict[int, Failure] = {}
    for number, reply in replies:
        if isinstance(reply, Failure):
            failures[number] = reply
            totals.add(number, None)
        else:
            host_totals, outcomes[number] = reply
            totals.add(number, host_totals)  # at once, since the tables of a thousand hosts would fill the memory
        if len(hosts) > 1:
            progress(f"Attributing energy: {len(outcomes) + len(failures):,} of {len(hosts):,} hosts")

    # If every host with a trace failed, the cause is the run's or an option's, and the rest is not what was asked for.
    needed = [host for host in hosts if host.has_trace] or hosts
    if totals.rows is None or all(host.number in failures for host in needed):
        where = f"No traced host could be merged. On {needed[0].name}: " if len(hosts) > 1 else ""
        raise TracemergeError(where + failures[needed[0].number].reason)
    merged = [outcomes[number] for number in sorted(outcomes)]
    warnings = [
        *(caveat for outcome in merged for caveat in outcome.reading_warnings),
        *fleet.folded([(hosts[n].name, [_failure_warning(hosts[n], failures[n])]) for n in sorted(failures)]),
        *fleet.missing([outcome.presence for outcome in merged]),
        *fleet.folded([(outcome.presence.host, outcome.warnings) for outcome in merged]),
    ]
    return totals.rows, merged, warnings


def _run_hosts(
    hosts: Sequence[Host], plan: MergePlan, pool: Pool, background: Background, progress: Progress
) -> _Replies:
    """Run every host's task. A lone host runs here, so its errors are raised, and its writing need not be awaited."""
    if len(hosts) == 1 and not pool.remote:
        return iter([(0, begin_host(hosts[0], plan, background, progress))])
    progress("Attributing energy")
    tasks = [Task(partial(merge_host, host, plan), sum(given.memory for given in host.inputs)) for host in hosts]
    return run_tasks(pool, tasks)


def _failure_warning(host: Host, failure: Failure) -> Caveat:
    first, *others = host.inputs
    files = f"{first.source} and {text.count(len(others), 'other file')}" if others else first.source
    message = f"{host.name} ({files}) is left out, so the totals are too low. {failure.reason}"
    return Caveat("host_failed", message, failure.cause)


def _replay_advice(totals: HostTotals, paths: Sequence[Path]) -> str:
    """Spell out the commands by which replay would resolve this run's kernels. Empty where replay cannot."""
    sensors = totals.sensors[totals.sensors.primary]
    if totals.basis != "launches" or not sensors.name.astype(str).str.contains("NVIDIA|Tesla|Quadro").any():
        return ""
    if sensors.replayed_j.notna().any():
        return "`tracemerge inspect` on the replay says which it left out and why. A longer replay narrows the rest."
    program = shlex.join(profilers.program_of(totals.about.get("command") or ["./app"]))
    inputs = shlex.join(map(str, paths)) if len(paths) <= _MOST_NAMED else "INPUTS"
    return (
        "`tracemerge replay` can resolve them. "
        f"Run `tracemerge replay -- {program}`, and then `tracemerge merge {inputs} replay.parquet`."
    )
