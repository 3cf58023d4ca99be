"""The commands for one run's files: merge, report, view and inspect."""

import json
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tracemerge.cli import importing, options
from tracemerge.cli.console import progress, show, wrote_paper

if TYPE_CHECKING:
    from tracemerge.api.report import Report


def merge(
    inputs: Annotated[list[Path] | None, Argument(help="One run's recordings and traces, or folders.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Default: named after the recording.")] = None,
    full: Annotated[bool, Option("--full", help="Print all that `report` does, and not just one screen.")] = False,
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
    total_steps: options.TotalSteps = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="[FILE=]0,1", help="Use only these GPUs, or bind a log's requests to them.")
    ] = None,
    label: Annotated[list[str] | None, Option(metavar="COLUMN", help="Group requests by this, such as tenant.")] = None,
    between: Annotated[
        list[str] | None, Option(metavar="[NAME=]START,END", help="Give this interval's energy: seconds, or times.")
    ] = None,
    job_regions: Annotated[bool, Option("--job-regions", help="Apply the lowest rank's regions to all hosts.")] = False,
    prior: Annotated[Path | None, Option(metavar="FILE", help="A prior on kernels' power, from `learn`.")] = None,
    window: Annotated[str | None, Option(metavar="START:END", help="Seconds of the run to put in the trace.")] = None,
    ranks: Annotated[str | None, Option(metavar="0,4-7", help="Ranks to put in the trace.")] = None,
    calls_as: Annotated[
        list[str] | None, Option(metavar="csv|sqlite", help="More forms of the table of calls.")
    ] = None,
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
    given: dict[str, Any] = options.without(locals(), "inputs", "output", "full") | {
        "rename": options.pairs("--rename", rename, "REGEX=TEXT"),
        "keep": keep or (),
        "offset": options.offsets(offset),
        "host": options.by_file(host),
        "device_map": options.pairs("--device-map", device_map, "TRACED=MEASURED"),
        "gpu": options.gpus(gpu),
        "label": label or (),
        "work": options.numbers("--work", options.pairs("--work", work, "UNIT=N")),
        "between": options.intervals(between),
        "window": options.window(window),
        "ranks": options.ranks(ranks),
        "calls_as": calls_as or (),
    }
    with importing(for_cluster=scheduler is not None):
        from tracemerge.api import merge as api

    inputs = inputs or []
    folder = output or _default_output(inputs)
    with progress() as show_stage:
        result = api.merge(*inputs, **given, output=folder, progress=show_stage)
    show_merged(result, folder, full=full)


def _default_output(inputs: list[Path]) -> Path:
    """Name a folder in the working directory after the recording."""
    if not inputs:
        return Path("omnistat.merged")
    named = next((path for path in inputs if path.suffix == ".parquet"), inputs[0]).resolve()
    return Path(f"{(named.name if named.is_dir() else named.stem) or 'run'}.merged")


def show_merged(result: "Report", folder: Path, *, full: bool = False, lines_said: int = 0) -> None:
    """Print a new result's summary, and where to find the rest. One screen leaves room for the lines said before."""
    from tracemerge.formats.result import PLOTS, REPORT
    from tracemerge.report.document import Code, Paragraph, Section, Span
    from tracemerge.report.render.one_screen import LINES, OneScreen
    from tracemerge.report.render.text import Screen
    from tracemerge.report.result import describe

    words: list[Span] = [f"Wrote {folder / REPORT}. "]
    if not full:
        report = Code(f"tracemerge report {shlex.quote(str(folder))}")
        words += [report, " or ", Code("merge --full"), " prints the rest. "]
    last = [Paragraph([*words, Code("tracemerge view"), " opens the trace in Perfetto."])]
    if (folder / PLOTS).is_dir():
        again = Code("tracemerge report --plots")
        last.append(Paragraph([f"{folder / PLOTS} shows an earlier merge. Draw it again with ", again, "."]))
    document = describe(result)
    if full:
        show(Screen(replace(document, sections=[*document.sections, Section("last", "", last, place="closing")])))
    else:
        show(OneScreen(document, last, LINES - lines_said))


def report(
    folder: Annotated[Path, Argument(help="A folder that merge wrote.", show_default=False)],
    top: Annotated[int, Option(min=1, metavar="N", help="Regions and kernels to show.")] = 12,
    depth: Annotated[int, Option(min=1, metavar="N", help="Levels of regions to show.")] = 4,
    match: Annotated[str | None, Option(metavar="TEXT", help="Show only names that hold this, in any case.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    plots: Annotated[
        list[str] | None, Option(metavar="svg|pdf|png", help="Also save the plots in FOLDER/plots.")
    ] = None,
    paper: options.Paper = None,
    price: options.Price = None,
    carbon: options.Carbon = None,
    pue: options.Pue = None,
    total_steps: options.TotalSteps = None,
) -> None:
    """Print a saved result again, or save its plots.

    \b
    Example:
      tracemerge report power.merged --top 30 --match gemm
      tracemerge report power.merged --paper figures/
    """
    with importing():
        from tracemerge.api.report import load
    from tracemerge.formats.result import PLOTS
    from tracemerge.model.options import factors
    from tracemerge.report.render import text
    from tracemerge.report.result import describe
    from tracemerge.report.sections import RowFilter

    result = load(folder)
    if given := factors(price, carbon, pue, total_steps, has_steps=len(result.steps) > 0):
        # Those that are not given stay as they were merged.
        result = replace(result, about={**result.about, "factors": result.about.get("factors", {}) | given})
    saved = [path for form in plots or () for path in result.save_plots(folder / PLOTS, form.lower())]
    if paper:
        result.save_paper(paper, top)
    document = describe(result, RowFilter(top, depth, match))
    show(text.markdown(document).rstrip() if markdown else text.Screen(document))
    if saved:
        print(f"Wrote {', '.join(path.name for path in saved)} to {saved[0].parent}", file=sys.stderr)
    wrote_paper(paper)


def view(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that merge wrote.")],
    ui: Annotated[str, Option(metavar="URL", help="Where Perfetto's UI is.")] = "https://ui.perfetto.dev",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, show_default=False, help="Default: a free one.")] = 0,
) -> None:
    """Open a merged trace in Perfetto.

    \b
    Example:
      tracemerge view power.merged
    """
    import socket
    import threading
    import webbrowser

    from tracemerge.api.view import Viewer
    from tracemerge.export.folder import cleanup_on_signal

    with (
        Viewer(folder, ui, port) as server,
        cleanup_on_signal(),
        server.opener() as opener,
        suppress(KeyboardInterrupt),
    ):
        port = server.server_port
        print(
            f"Open {server.url}\n"
            "If your browser is on another machine, first run this there:\n"
            f"  ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}\n"
            "The trace goes to your browser and no further. Ctrl-C stops serving it.",
            flush=True,
        )
        # With no display, Python would start a text browser in this terminal.
        if sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
            threading.Thread(target=webbrowser.open, args=(opener,), daemon=True).start()  # it can block
        server.serve_forever()


def inspect(
    file: Annotated[Path, Argument(help="A recording, trace or power log.", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    time_column: options.TimeColumn = None,
    time_unit: options.TimeUnit = None,
    power_column: options.PowerColumn = None,
    power_unit: options.PowerUnit = None,
    sensor: options.Sensor = None,
    job: options.Job = None,
) -> None:
    """Say what a file holds.

    \b
    Example:
      tracemerge inspect run.sqlite
    """
    reading = options.for_reading(locals())
    with importing():
        from tracemerge.api import inspect as api
    from tracemerge.report.inputs import describe_file
    from tracemerge.report.render.text import Screen

    found = api.inspect(file, reading)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show(Screen(describe_file(found)))
