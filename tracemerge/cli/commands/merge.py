import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tracemerge.cli import loading, options
from tracemerge.cli.console import progress, say, show


def merge(
    inputs: Annotated[list[Path] | None, Argument(help="One run's recordings and traces, or folders.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Default: named after the recording.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="REGEX=TEXT", help="Rewrite range names before they form paths.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Range names that keep per-call text, as in '^batch='.")
    ] = None,
    step: Annotated[
        str | None, Option(metavar="PATTERN", help="Ranges that are steps, as in 'ProfilerStep#*'.")
    ] = None,
    skip: Annotated[int, Option(metavar="N", help="Steps of warm-up to leave out.")] = 0,
    work: Annotated[list[str] | None, Option(metavar="UNIT=N", help="Work in one step, or else in the run.")] = None,
    price: options.Price = None,
    carbon: options.Carbon = None,
    pue: options.Pue = None,
    between: Annotated[
        list[str] | None, Option(metavar="[NAME=]START,END", help="Give this interval's energy: seconds, or times.")
    ] = None,
    job_regions: Annotated[bool, Option("--job-regions", help="Apply the lowest rank's regions to all hosts.")] = False,
    window: Annotated[str | None, Option(metavar="START:END", help="Seconds of the run to put in the trace.")] = None,
    ranks: Annotated[str | None, Option(metavar="0,4-7", help="Ranks to put in the trace.")] = None,
    calls_as: Annotated[list[str] | None, Option(metavar="csv|sqlite", help="Also write single calls so.")] = None,
    jobs: Annotated[
        int | None, Option(metavar="N", help="Hosts to merge at once. Default: what cores and memory allow.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Merge on this Dask cluster: an address or a scheduler file.")
    ] = None,
    offset: options.Offset = None,
    timezone: options.Timezone = None,
    host: options.Host = None,
    device_map: options.DeviceMap = None,
    omnistat: Annotated[str | None, Option(metavar="URL", help="Read --job from this Omnistat server.")] = None,
    job: options.Job = None,
    time_column: options.TimeColumn = None,
    time_unit: options.TimeUnit = None,
    power_column: options.PowerColumn = None,
    power_unit: options.PowerUnit = None,
    sensor: options.Sensor = None,
) -> None:
    """Attribute a run's energy to its kernels and regions.

    \b
    Example:
      tracemerge merge run.sqlite power.parquet
      tracemerge merge run/ --jobs 8
      tracemerge merge power.parquet bench.json
    """
    given: dict[str, Any] = options.without(locals(), "inputs", "output") | {
        "rename": options.pairs("--rename", rename, "REGEX=TEXT"),
        "keep": keep or (),
        "offset": options.offsets(offset),
        "host": options.by_file(host),
        "device_map": options.pairs("--device-map", device_map, "TRACED=MEASURED"),
        "work": options.numbers("--work", options.pairs("--work", work, "UNIT=N")),
        "between": options.intervals(between),
        "window": options.window(window),
        "ranks": options.ranks(ranks),
        "calls_as": calls_as or (),
    }
    with loading():
        from tracemerge import pipeline as api
        from tracemerge.formats.result import PLOTS
        from tracemerge.report.text import terminal

    inputs = inputs or []
    folder = output or api.default_output(*inputs)
    with progress() as show_step:
        result = api.merge(*inputs, **given, output=folder, progress=show_step)
    wrote = f"Wrote {folder / 'report.html'}. For the trace in Perfetto: tracemerge view {shlex.quote(str(folder))}"
    show(terminal.render(result), terminal.plain(f"\n{wrote}"))
    if (folder / PLOTS).is_dir():
        say(f"{folder / PLOTS} shows an earlier merge. Draw it again with `tracemerge report --plots`.")
