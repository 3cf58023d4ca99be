"""`merge`, which turns one run's files into its `Report`. The package `pipeline` does the work."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from os import PathLike
from pathlib import Path

from tracemerge.api import arguments
from tracemerge.api.report import Report
from tracemerge.model.errors import TracemergeError
from tracemerge.model.job import Interval
from tracemerge.model.options import AlignOptions, OutputOptions, ReadOptions, UnitOptions, factors
from tracemerge.pipeline import merge_files
from tracemerge.pipeline.plan import MergeOptions

Moment = float | str | datetime
_LONGEST_INTERVAL_S = 9e8  # any longer has one end in seconds from the run's start, and the other in Unix seconds


def merge(
    *inputs: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Collection[str] = (),
    offset: Mapping[str, float] | None = None,
    timezone: str | None = None,
    host: Mapping[str, str] | None = None,
    device_map: Mapping[str, str] | None = None,
    gpu: Mapping[str, str] | None = None,
    label: Collection[str] = (),
    omnistat: str | None = None,
    job: str | int | None = None,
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
    total_steps: int | None = None,
    between: Mapping[str, tuple[Moment, Moment]] | None = None,
    job_regions: bool = False,
    prior: str | PathLike[str] | None = None,
    window: tuple[float, float] | None = None,
    ranks: Collection[int] | None = None,
    calls_as: Collection[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Report:
    """Attribute one run's energy to its kernels and regions.

    Args:
        *inputs: The run's recordings, traces, power logs and logs of requests, or folders of them.
        output: The folder for the report, the trace and the tables. Without it, nothing is written.
        rename: Regular expressions and their replacements, applied to range names before they form paths.
        keep: Regular expressions for range names that keep their per-call text, such as ["^batch="].
        offset: Seconds to add to a file's times, by file. The key "" stands for every file that needs it.
        timezone: The zone of times that state none, such as "Europe/Paris" or "+05:30".
        host: The host that a file comes from, by file, with "" as in `offset`.
        device_map: For a trace's device, the measured GPU that it is, where the files do not tell.
        gpu: The GPUs that answered a log's requests, by file, such as {"bench.json": "0,1"}. The key "" gives the only
            GPUs to use, in any merge.
        label: Columns or attributes of the logs of requests by which to group them, such as ["tenant"].
        omnistat: The URL of an Omnistat server to read `job` from.
        job: The id of the Omnistat job to keep.
        time_column: The name of the time column of a meter's CSV.
        time_unit: Its unit, if the header has none: "s", "ms", "us" or "ns". For a log with no times, the interval
            between its readings, such as "1s".
        power_column: The name of the power column of a meter's CSV.
        power_unit: Its unit, if the header has none: "W", "mW", "uW" or "kW".
        sensor: What a meter measures, as KIND or KIND:ID. The kinds are gpu, nvml, cpu, memory and node.
        step: A glob for the ranges that are steps, such as "ProfilerStep#*".
        skip: The number of warm-up steps to leave out of the figures per step.
        work: The amount of each unit of work in one step, or else in the run, such as {"tokens": 4096}.
        price: The price of a kWh, in any currency.
        carbon: The grams of CO2e in a kWh.
        pue: The facility's power usage effectiveness, which multiplies both.
        total_steps: The number of steps in the whole job, to which the savings of the advice are projected.
        between: Intervals whose energy is wanted, by name, such as {"solve": (10, 25.5)}. Each end is seconds from the
            run's start, Unix seconds, or a time with its zone. The figures are in `about["intervals"]`.
        job_regions: Apply the regions of the lowest rank that has any to every host.
        prior: A prior on kernels' power that `tracemerge learn` wrote, in place of the one that comes with tracemerge.
        window: The start and end of the part to put in the Perfetto trace, in seconds of the traced time.
        ranks: The ranks to put in the Perfetto trace. By default, all.
        calls_as: Forms of the table of single calls to write beside Parquet: "csv", "sqlite".
        jobs: The number of hosts to merge at once. By default, what cores and memory allow.
        scheduler: The address or scheduler file of a Dask cluster to merge on.
        progress: Called with the name of each stage as it begins.

    Returns:
        The result, with its tables and its warnings.
    """
    arguments.check_types(merge, locals())
    if not inputs and not omnistat:
        raise TracemergeError("There is nothing to merge. Name a recording, a trace, or both.")
    paths = [arguments.path(given) for given in inputs]
    options = MergeOptions(
        read=ReadOptions(
            time_column=time_column,
            time_unit=time_unit,
            power_column=power_column,
            power_unit=power_unit,
            sensor=sensor,
            omnistat=omnistat,
            job=None if job is None else str(job),
            labels=tuple(dict.fromkeys(arguments.several("label", label, str, '["tenant"]'))),
        ),
        align=AlignOptions(
            offsets=arguments.mapping("offset", offset, float, '{"meter.csv": -2.5}'),
            timezone=timezone,
            hosts=arguments.mapping("host", host, str, '{"rank0.json": "node1"}'),
            device_map=arguments.mapping("device_map", device_map, str, "{0: 2}"),
            gpus=arguments.mapping("gpu", gpu, str, '{"bench.json": "0,1"}'),
            renames=tuple(arguments.mapping("rename", rename, str, '{"layer[0-9]+": "layer"}').items()),
            keep=tuple(arguments.several("keep", keep, str, '["^batch="]')),
        ),
        units=UnitOptions(step, skip, arguments.mapping("work", work, float, '{"tokens": 4096}')),
        outputs=OutputOptions(
            window_s=_window(window) if window else None,
            ranks=None if ranks is None else frozenset(arguments.several("ranks", ranks, int, "[0, 1]")),
            calls=frozenset(arguments.several("calls_as", calls_as, str, '["csv"]')),
        ),
        intervals=_intervals(between or {}),
        job_regions=bool(job_regions),
        factors=factors(price, carbon, pue, total_steps, has_steps=step is not None),
        prior=None if prior is None else Path(prior),
        jobs=jobs,
        scheduler=scheduler,
    )
    return Report(**vars(merge_files(paths, options, None if output is None else Path(output), progress)))


def _window(given: tuple[float, float]) -> tuple[float, float]:
    try:
        start_s, end_s = map(float, () if isinstance(given, str) else given)
    except (TypeError, ValueError):
        raise TracemergeError(
            f"window= takes a start and an end, in seconds, such as (2, 4.5), not {given!r}."
        ) from None
    return start_s, end_s


def _intervals(given: Mapping[str, tuple[Moment, Moment]]) -> tuple[Interval, ...]:
    try:
        intervals = tuple(Interval(str(name), *map(_seconds, ends)) for name, ends in dict(given).items())
    except (TypeError, ValueError):
        raise TracemergeError(
            "--between takes [NAME=]START,END. Each end is seconds from the run's start, Unix seconds, or a time with "
            'its zone, such as 2026-01-31T13:45:00+01:00. In Python, write between={"solve": (10, 25.5)}.'
        ) from None
    for interval in intervals:
        if not interval.start_s < interval.end_s < interval.start_s + _LONGEST_INTERVAL_S:
            raise TracemergeError(f"--between {interval.name} must end after it starts, with both ends written alike.")
    return intervals


def _seconds(moment: Moment) -> float:
    if isinstance(moment, str) and ":" in moment:
        moment = datetime.fromisoformat(moment.strip())
    if not isinstance(moment, datetime):
        return float(moment)
    if moment.tzinfo is None:
        raise ValueError("a time needs its zone")
    return moment.timestamp()
