import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import options
from tracemerge.cli.console import show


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
    from tracemerge.api import inspect as api
    from tracemerge.model.options import ReadOptions
    from tracemerge.report.text import inspect as contents
    from tracemerge.report.text import replay, terminal

    found = api.inspect(file, ReadOptions(time_column, time_unit, power_column, power_unit, sensor, job=job))
    if as_json:
        print(json.dumps(found, indent=1))
    elif "replay" in found:
        show(terminal.Screen([replay.section(found["replay"])]))
    else:
        show(contents.render(found))
