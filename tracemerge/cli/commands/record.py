"""The commands that measure: record, mark, flags, sensors, calibrate and counters."""

import json
import shlex
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from tracemerge import text
from tracemerge.cli import options
from tracemerge.cli.console import progress, show
from tracemerge.cli.launch import launch
from tracemerge.model.errors import TracemergeError

_UNITS = {
    "power": ("W", 1),
    "energy": ("J", 1),
    "temperature": ("C", 1),
    "clock": ("MHz", 1e-6),
}


def record(
    command: Annotated[list[str] | None, Argument(help="The program. With none, record until Ctrl-C.")] = None,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE|DIR/", help="Default: power.parquet. In a job, name a folder."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing recording.")] = False,
    device: Annotated[
        list[str] | None,
        Option(metavar="GPU", help="Index, UUID, PCI address, visible or opencl:PLATFORM:DEVICE. Default: all."),
    ] = None,
    interval: Annotated[float | None, Option(metavar="SECONDS", help="Poll power this often.")] = None,
    tail: Annotated[
        float | None, Option(metavar="SECONDS", help="Go on this long after the program. Default: the sensor's delay.")
    ] = None,
    duration: Annotated[float | None, Option(metavar="SECONDS", help="Stop recording after this long.")] = None,
    rotate: Annotated[
        float | None, Option(metavar="SECONDS", help="Start a new file this often, in the folder of -o.")
    ] = None,
    tag: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A label for `compare`.")] = None,
    repeat: Annotated[int, Option(metavar="N", help="Run a short program N times.", show_default=False)] = 1,
    threshold: Annotated[
        float | None, Option(metavar="WATTS", help="Also give the time and energy above this power.")
    ] = None,
    activity: Annotated[bool, Option("--activity", help="Add the units' activity, on Hopper or later.")] = False,
    csv: Annotated[str | None, Option(metavar="FILE", help="Also write the readings as CSV.")] = None,
    profile: Annotated[
        str | None, Option(metavar="nsys|rocprof-sys|rocprofv3", help="Run under this profiler, and then merge.")
    ] = None,
    replay: Annotated[
        bool, Option("--replay", help="With --profile nsys: run it once more under `replay`, and merge that too.")
    ] = False,
    gpu_metrics: Annotated[
        bool, Option("--gpu-metrics", help="With --profile nsys: also sample each kernel's activity and clock.")
    ] = False,
    kokkos: Annotated[bool, Option("--kokkos", help="Record Kokkos regions and kernels.")] = False,
    fence: Annotated[
        bool | None,
        Option("--fence/--no-fence", help="Whether Kokkos waits for each kernel. Default: yes, if no profiler runs."),
    ] = None,
) -> None:
    """Record power while a program runs.

    \b
    Example:
      tracemerge record -- nsys profile -t cuda,nvtx --export sqlite -f true -o run ./app
      srun tracemerge record -o run/ -- ./app
    """
    launch(**locals())


class Action(StrEnum):
    start = "start"
    stop = "stop"


def mark(
    action: Annotated[Action, Argument(help="Open a region, or close the innermost.", show_default=False)],
    name: Annotated[str | None, Argument(help="The region's name. Optional for stop.", show_default=False)] = None,
    job: Annotated[Path | None, Option(metavar="FOLDER", help="Mark every host of the job that records there.")] = None,
) -> None:
    """Mark a region of a shell script.

    Regions nest, and hold whatever runs on this host meanwhile. Without --job, this does nothing when no recorder runs.

    \b
    Example, in a script that runs under `tracemerge record`:
      tracemerge mark start solve
      ./solver
      tracemerge mark stop
    """
    from tracemerge.recorder.markers import shell

    if action == Action.stop:
        shell.stop(name, job)
    elif name:
        shell.start(name, job)
    else:
        raise BadParameter("a region needs a name, as in `tracemerge mark start solve`")


def flags(
    into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Copy the library and header here, so that the program does not need your cache."),
    ] = None,
) -> None:
    """Print the flags that build a C, C++ or Fortran program with markers.

    The first call compiles the library into your cache.

    \b
    Example:
      cc app.c $(tracemerge flags)
    """
    from tracemerge.recorder import markers

    print(shlex.join(markers.flags(into)))


def sensors(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """List this host's sensors, and say why others are missing. The status is 1 if there are none.

    \b
    Example:
      tracemerge sensors
    """
    from tracemerge.recorder.sensors import list_sensors

    found = list_sensors()
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show(*_sensor_lines(found))
    raise Exit(0 if any(sensor["kind"] for sensor in found["sensors"]) else 1)


def _sensor_lines(found: dict[str, Any]) -> Iterator[str]:
    for sensor in found["sensors"]:
        facts = [f"{sensor['kind']} sensor" if sensor["kind"] else "not counted as a sensor"]
        if len(sensor["devices"]) > 1:
            facts.append(f"covers {len(sensor['devices'])} GPUs")
        if sensor["inside"]:
            facts.append(f"inside {sensor['inside']}")
        gpu = f"GPU {sensor['index']}: {sensor['name']} at {sensor['pci_bus_id']}, " if sensor["pci_bus_id"] else ""
        yield f"{gpu}{sensor['id']} ({', '.join(facts)})"
        for signal in sensor["signals"]:
            refresh = "too steady to time"
            if signal["refresh_s"]:
                refresh = f"every {text.seconds(signal['refresh_s'])}{' or faster' if signal['at_most'] else ''}"
            yield f"  {signal['signal']:<26}{_with_unit(signal['signal'], signal['value']):>16}  {refresh}"
        yield from (f"  {warning['level'].title()}: {warning['message']}" for warning in sensor["warnings"])
    if found["missing"]:
        yield "Missing:"
        yield from (f"  {entry['family']}: {entry['reason']}" for entry in found["missing"])


def _with_unit(signal: str, value: float) -> str:
    if signal == "throttle_reasons":
        return hex(int(value))
    unit, scale = next((unit for word, unit in _UNITS.items() if word in signal), ("%", 100))
    return f"{value * scale:,.0f} {unit}"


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
    reading = options.for_reading(locals())
    from tracemerge.api import calibrate as api
    from tracemerge.export.summary import calibrations_json
    from tracemerge.report.inputs import describe_calibrations
    from tracemerge.report.render.text import Screen

    with progress() as step:
        found = api.calibrate(
            *inputs or (),
            device=device,
            duration=duration,
            output=output,
            save=save,
            offset=options.offsets(offset),
            timezone=timezone,
            reading=reading,
            progress=step,
        )
    if as_json:
        print(calibrations_json(found))
    else:
        show(Screen(describe_calibrations(found)))


def counters(
    command: Annotated[list[str] | None, Argument(help="The program and its arguments.", show_default=False)] = None,
    output: Annotated[Path, Option("-o", "--output", help="The file to write.")] = Path("counters.csv"),
    metrics: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...",
            help="Nsight Compute's metrics, or the groups instructions, bytes, flops (the default three) and tensor.",
        ),
    ] = None,
    launches: Annotated[
        int | None, Option(min=1, metavar="N", help="Profile the first N launches of each kernel and shape, not all.")
    ] = None,
    region: Annotated[list[str] | None, Option(metavar="NAME", help="Profile only inside this NVTX range.")] = None,
    listing: Annotated[
        bool, Option("--list", help="Show this GPU's metrics, and which groups or --metrics can share passes.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Read hardware counters with Nsight Compute, to merge with an energy run.

    This takes a run of its own: kernels are replayed, which distorts power.

    \b
    Example:
      tracemerge counters --metrics bytes,flops -- ./app
      tracemerge merge run.sqlite power.parquet counters.csv
    """
    names = [name.strip() for given in metrics or () for name in given.split(",") if name.strip()]
    if listing:
        _list_metrics(names)
        return
    if not command:
        raise TracemergeError("Name the program to run, as in: tracemerge counters -- ./app")
    from tracemerge.api.counters import collect

    capture, status = collect(command, output, metrics=names, launches=launches, regions=region or (), force=force)
    rows = capture.counters
    what = f"{text.count(rows.metric.nunique(), 'metric')} of {text.count(rows.kernel.nunique(), 'kernel')}"
    print(
        f"Wrote {output}: {what}, "
        f"profiled {text.count(rows.launch.nunique(), 'time')}. Merge it with an energy run of the same program:\n"
        f"  tracemerge merge run.sqlite power.parquet {shlex.quote(str(output))}"
    )
    if status:
        print(f"The run ended with status {status}, so these may not be all of its launches.")
        raise Exit(status if status > 0 else 128 - status)


def _list_metrics(names: list[str]) -> None:
    from tracemerge.api import counters as api

    if not names:
        print(api.available_metrics().rstrip())
        print("\nAdd .sum to a counter's name for its total, as in --metrics dram__bytes.sum\n")
    try:
        groups = api.shared_passes(names or api.DEFAULT_GROUPS)
    except TracemergeError as problem:
        if names:
            raise
        print(f"The passes that they need could not be counted. {problem}")
        return
    print("Each kernel runs once for each pass. Those on one line share their passes:")
    for shared, passes in groups:
        print(f"  {passes} {'pass' if passes == 1 else 'passes'}: {', '.join(shared)}")
