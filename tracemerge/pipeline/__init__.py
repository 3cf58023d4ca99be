"""From input files to a result and its output folder."""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from tracemerge.api import arguments
from tracemerge.api.counters import with_counters
from tracemerge.api.report import Report, as_report, with_factors
from tracemerge.export import calls, perfetto, summary, tables
from tracemerge.export.folder import FROM_CALLBACK, cleanup_on_signal, staged, writing_to
from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, OutputOptions, ReadOptions, UnitOptions, factors
from tracemerge.model.result import HostTotals
from tracemerge.pipeline import job as whole_job
from tracemerge.pipeline.discover import find_hosts
from tracemerge.pipeline.gather import merge_hosts
from tracemerge.pipeline.parallel import pool_for
from tracemerge.pipeline.per_host import Host, MergePlan
from tracemerge.pipeline.provenance import with_provenance
from tracemerge.readers import find_groups
from tracemerge.readers.siblings import newer_recordings
from tracemerge.recorder import profilers
from tracemerge.report import html
from tracemerge.totals.combine import combine

_MOST_NAMED = 6  # inputs in a suggested command


def merge(
    *inputs: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Collection[str] = (),
    offset: Mapping[str, float] | None = None,
    timezone: str | None = None,
    host: Mapping[str, str] | None = None,
    device_map: Mapping[str, str] | None = None,
    omnistat: str | None = None,
    job: str | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    power_column: str | None = None,
    power_unit: str | None = None,
    sensor: str | None = None,
    step: str | None = None,
    skip: int = 0,
    work: Mapping[str, float] | None = None,
    price: float | None = None,
    carbon: float | None = None,
    pue: float | None = None,
    between: Mapping[str, tuple[whole_job.Moment, whole_job.Moment]] | None = None,
    job_regions: bool = False,
    window: tuple[float, float] | None = None,
    ranks: Collection[int] | None = None,
    calls_as: Collection[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Attribute one run's energy to its kernels and regions, and return the `Report`.

    Args:
        *inputs: The run's recordings, traces, power logs and logs of requests, or folders of them.
        output: The folder for the report, the trace and the tables. Without it, nothing is written.
        rename: Regular expressions and their replacements, applied to range names before they form paths.
        keep: Regular expressions for range names that keep their per-call text, such as ["^batch="].
        offset: Seconds to add to a file's times, by file. The key "" stands for every file that needs it.
        timezone: The zone of times that state none, such as "Europe/Paris" or "+05:30".
        host: The host that a file comes from, by file, with "" as in `offset`.
        device_map: For a trace's device, the measured GPU that it is, where the files do not tell.
        omnistat: The URL of an Omnistat server to read `job` from.
        job: The id of the Omnistat job to keep.
        time_column: The name of the time column of a meter's CSV.
        time_unit: Its unit, if the header has none: "s", "ms", "us" or "ns".
        power_column: The name of the power column of a meter's CSV.
        power_unit: Its unit, if the header has none: "W", "mW", "uW" or "kW".
        sensor: What a meter measures, as KIND or KIND:ID. The kinds are gpu, nvml, cpu, memory and node.
        step: A glob for the ranges that are steps, such as "ProfilerStep#*".
        skip: The number of warm-up steps to leave out of the figures per step.
        work: The amount of each unit of work in one step, or else in the run, such as {"tokens": 4096}.
        price: The price of a kWh, in any currency.
        carbon: The grams of CO2e in a kWh.
        pue: The facility's power usage effectiveness, which multiplies both.
        between: Intervals whose energy is wanted, by name, such as {"solve": (10, 25.5)}. Each end is seconds from the
            run's start, Unix seconds, or a time with its zone. The figures are in `about["intervals"]`.
        job_regions: Apply the regions of the lowest rank that has any to every host.
        window: The start and end of the part to put in the Perfetto trace, in seconds of the traced time.
        ranks: The ranks to put in the Perfetto trace. By default, all.
        calls_as: Forms of the table of single calls to write beside Parquet: "csv", "sqlite".
        jobs: The number of hosts to merge at once. By default, what cores and memory allow.
        scheduler: The address or scheduler file of a Dask cluster to merge on.
        progress: Called with the name of each stage as it begins.
    """
    if not inputs and not omnistat:
        raise TracemergeError("There is nothing to merge. Name a recording, a trace, or both.")
    paths = arguments.paths(inputs)
    options = AlignOptions(
        arguments.mapping("offset", offset, float, '{"meter.csv": -2.5}'),
        timezone,
        arguments.mapping("host", host, str, '{"rank0.json": "node1"}'),
        arguments.mapping("device_map", device_map, str, "{0: 2}"),
        tuple(arguments.mapping("rename", rename, str, '{"layer[0-9]+": "layer"}').items()),
        tuple(map(str, arguments.several("keep", keep, '["^batch="]'))),
    )
    rates = factors(price, carbon, pue)
    units = UnitOptions(step, skip, arguments.mapping("work", work, float, '{"tokens": 4096}'))
    outputs = OutputOptions(
        window,
        None if ranks is None else frozenset(arguments.several("ranks", ranks, "[0, 1]")),
        frozenset(arguments.several("calls_as", calls_as, '["csv"]')),
    )
    reading = ReadOptions(time_column, time_unit, power_column, power_unit, sensor, omnistat, job)
    progress = partial(_report, progress)
    progress("Reading")
    wanted = whole_job.intervals(between)
    groups, unlisted = find_groups(paths)
    accounts, unaccounted = whole_job.accounts([group for group in groups if group.role == "accounting"])
    marked, unclosed = whole_job.marked_regions([group for group in groups if group.role == "marks"])
    listed, groups = groups, [group for group in groups if group.role == "input"]
    with ExitStack() as stack:
        stack.enter_context(cleanup_on_signal())
        folder = None if output is None else stack.enter_context(staged(Path(output))).absolute()
        inside = folder or (Path(gettempdir()) if scheduler is None else Path.cwd())  # a cluster must see it
        if folder is None:
            stack.enter_context(writing_to(inside, "name a folder with output="))
        scratch = stack.enter_context(_scratch(inside))
        plan = MergePlan(reading, options, units, outputs, Path.cwd(), scratch, writes=folder is not None)
        plan = replace(plan, offers_regions=job_regions, keeps_power=bool(wanted))
        with pool_for(groups, jobs, scheduler, scratch) as pool:
            hosts, unread = find_hosts(groups, plan, pool, unlisted)
            plan = replace(plan, job_regions=(*marked, *(_lowest_ranks_regions(hosts) if job_regions else ())))
            rows, counted, found = merge_hosts(hosts, plan, pool, progress)
        warnings = [*unlisted, *unaccounted, *unclosed, *unread, *newer_recordings(paths), *found]
        result = with_counters(combine([rows], units, warnings, _remedy(rows, paths)), counted, options)
        result = with_provenance(with_factors(result, rates), paths, listed, plan, wanted, output)
        result = whole_job.with_job_figures(result, wanted, accounts, scratch)
        if folder:
            progress("Writing the report")
            summary.write(result, folder)
            tables.write(result, folder)
            calls.join(scratch, folder, outputs.calls)
            perfetto.join(scratch, folder, result.warnings)
            html.write(result, folder)
    return as_report(result, None if output is None else Path(output))


def _lowest_ranks_regions(hosts: Sequence[Host]) -> list[Capture]:
    offers = [given.offer for host in hosts for given in host.inputs if given.offer]
    if not offers:
        raise TracemergeError("--job-regions needs regions on the wall clock, and no input has any. Leave it out.")
    return [min(offers, key=lambda offer: offer[0])[1]]


@contextmanager
def _scratch(inside: Path) -> Iterator[Path]:
    """Yield a temporary folder for the files that tasks hand on."""
    with TemporaryDirectory(prefix=".partial-", dir=inside) as outer:
        (scratch := Path(outer, "tasks")).mkdir()
        try:
            yield scratch
        finally:  # Dask cannot stop a running task, which would go on adding files while they are removed
            scratch.rename(Path(outer, "ended"))


def _report(progress: Callable[[str], None], step: str) -> None:
    """Call the user's callback, and mark its errors so that none is taken for a failure to write the output."""
    try:
        progress(step)
    except OSError as problem:
        problem.add_note(FROM_CALLBACK)
        raise


def _remedy(rows: HostTotals, paths: Sequence[Path]) -> str:
    """Spell out the commands that resolve this run's kernels, if replay can."""
    sensors = rows.sensors[rows.sensors.primary]
    if rows.basis != "launches" or not sensors.name.astype(str).str.contains("NVIDIA|Tesla|Quadro").any():
        return ""
    if sensors.replayed_j.notna().any():
        return "`tracemerge inspect` on the replay says which it left out and why. A longer replay narrows the rest."
    program = shlex.join(profilers.program_of(rows.about.get("command") or ["./app"]))
    inputs = shlex.join(map(str, paths)) if len(paths) <= _MOST_NAMED else "INPUTS"
    return (
        f"To resolve them, run `tracemerge replay -- {program}`, and then `tracemerge merge {inputs} replay.parquet`."
    )


def default_output(*inputs: Path) -> Path:
    """Name a folder in the working directory after the recording."""
    if not inputs:
        return Path("omnistat.merged")
    named = next((path for path in inputs if path.suffix == ".parquet"), inputs[0]).resolve()
    return Path(f"{(named.name if named.is_dir() else named.stem) or 'run'}.merged")
