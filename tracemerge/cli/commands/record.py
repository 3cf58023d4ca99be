import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import options

CONTEXT = {"allow_interspersed_args": False}  # what follows the program's name is the program's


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
    tag: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A label for `compare`.")] = None,
    repeat: Annotated[int, Option(metavar="N", help="Run a short program N times.", show_default=False)] = 1,
    threshold: Annotated[
        float | None, Option(metavar="WATTS", help="Also give the time and energy above this power.")
    ] = None,
    activity: Annotated[bool, Option("--activity", help="Add SM, tensor and memory activity (Hopper on).")] = False,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the readings as CSV.")] = None,
    profile: Annotated[
        str | None, Option(metavar="nsys|rocprof-sys|rocprofv3", help="Run under this profiler, and then merge.")
    ] = None,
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
    from tracemerge.api import record as api
    from tracemerge.recorder.program import exit_like

    try:
        run = api.run(
            command or [],
            output,
            devices=device,
            interval=interval,
            tail=tail,
            duration=duration,
            tags=options.pairs("--tag", tag),
            activity=activity,
            force=force,
            repeat=repeat,
            profile=profile,
            kokkos=kokkos,
            fence=fence,
            csv=csv,
            threshold=threshold,
            say=_say,
            standalone=True,
        )
    except api.NotStartedError as problem:
        _say(str(problem))
        sys.exit(problem.status)
    merged = _merge(*run.traces, run.path) if profile and run.traces else True
    exit_like(run.exit_code or int(not merged))


def _say(line: str) -> None:
    with suppress(OSError):  # a closed terminal must not cost the recording
        print(line if line.startswith(" ") else f"tracemerge: {line}", file=sys.stderr, flush=True)


def _merge(*inputs: Path) -> bool:
    """The report goes to stderr, since stdout is the program's."""
    from contextlib import redirect_stdout

    from tracemerge.api import merge as api
    from tracemerge.cli.console import progress, show
    from tracemerge.model.errors import TracemergeError
    from tracemerge.writers import terminal

    folder = inputs[-1].with_name(f"{inputs[-1].stem}.merged")
    try:
        with progress() as step:
            result = api.merge(*inputs, output=folder, progress=step)
    except TracemergeError as problem:
        _say(f"Wrote {inputs[-1]}, but could not merge it: {problem}")
        return False
    with redirect_stdout(sys.stderr):
        show(terminal.render(result), f"\nWrote {inputs[-1]} and {folder}/.")
    return True
