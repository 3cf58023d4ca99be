from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import options
from tracemerge.cli.console import progress, show


def calibrate(
    inputs: Annotated[
        list[Path] | None, Argument(help="One run's power, with its trace or a meter's CSV. With none, drive the GPU.")
    ] = None,
    device: Annotated[str | None, Option(metavar="GPU", help="The GPUs to drive. Default: each visible one.")] = None,
    duration: Annotated[float, Option(metavar="SECONDS", help="How long to drive each.")] = 20,
    output: Annotated[Path | None, Option("-o", "--output", help="Keep the pulses and the recording here.")] = None,
    save: Annotated[bool, Option("--save/--no-save", help="Keep the profile for later recordings.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    offset: options.Offset = None,
    timezone: options.Timezone = None,
    time_column: options.TimeColumn = None,
    time_unit: options.TimeUnit = None,
    power_column: options.PowerColumn = None,
    power_unit: options.PowerUnit = None,
    sensor: options.Sensor = None,
) -> None:
    """Measure a GPU's power sensor: its period, delay and smoothing, and with a meter its gain.

    \b
    Example:
      tracemerge calibrate --device 0
      tracemerge calibrate run.sqlite power.parquet meter.csv
    """
    from tracemerge.api import calibrate as api
    from tracemerge.model.options import ReadOptions
    from tracemerge.report.text import calibration, terminal

    with progress() as step:
        found = api.calibrate(
            *inputs or (),
            device=device,
            duration=duration,
            output=output,
            save=save,
            offset=options.offsets(offset),
            timezone=timezone,
            reading=ReadOptions(time_column, time_unit, power_column, power_unit, sensor),
            progress=step,
        )
    if as_json:
        print(calibration.as_json(found))
    else:
        show(terminal.Screen([calibration.section(one) for one in found]))
