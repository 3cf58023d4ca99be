"""The commands that measure kernels, and learn from them: replay and learn."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli.console import progress, say, show
from tracemerge.model.errors import TracemergeError


def replay(
    command: Annotated[list[str] | None, Argument(help="The CUDA program.", show_default=False)] = None,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="An unfinished one is continued.")] = Path(
        "replay.parquet"
    ),
    seconds: Annotated[float, Option(metavar="N", help="The most time to spend, after the warm-up.")] = 60,
    stop: Annotated[bool, Option("--stop", help="End the program once there is enough.")] = False,
    rerun: Annotated[bool, Option("--rerun", help="Run a short program again until there is enough.")] = False,
    restore: Annotated[
        bool, Option("--restore/--no-restore", help="--no-restore is faster, and spoils the program's outputs.")
    ] = True,
    start_after: Annotated[float, Option(metavar="SECONDS", help="Leave the program alone at least this long.")] = 0,
    long_bursts: Annotated[
        int, Option(metavar="N", help="Then make N bursts of 2 s each, which give a fixed loop its induced_j.")
    ] = 0,
    cupti: Annotated[
        Path | None, Option(metavar="DIR", help="CUPTI's folder. Default: pip's, or the toolkit's.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
    build: Annotated[bool, Option("--build", help="Only compile the library, as on a login node.")] = False,
) -> None:
    """Measure each kernel's power, by repeating its launches inside the running program.

    \b
    Example:
      tracemerge replay --stop -- python train.py
      tracemerge merge run.sqlite power.parquet replay.parquet
    """
    from tracemerge.recorder.program import exit_like
    from tracemerge.replay import run
    from tracemerge.replay.inject import library
    from tracemerge.report.inputs import describe_replay
    from tracemerge.report.render.text import Screen

    if build:
        say(f"Built {library.build()}.")
        return
    if not command:
        raise TracemergeError("Replay needs a program. Name it last: tracemerge replay -- ./app")
    options = run.ReplayOptions(
        output=output,
        seconds=seconds,
        restore=restore,
        stop=stop,
        rerun=rerun,
        start_after=start_after,
        cupti=cupti,
        force=force,
        long_bursts=long_bursts,
    )
    with progress(every_s=10) as step:
        done = run.replay(command, options, say, step)
    if done.powers:
        with redirect_stdout(sys.stderr):  # stdout is the program's
            show(Screen(describe_replay(done.powers.as_data())))
        say(f"Wrote {output}.")
    for line in done.problems:
        say(line)
    status = done.status or (1 if done.problems else 0)
    if output.exists() and not status:
        say(f"Next:\n  tracemerge merge TRACE power.parquet {shlex.quote(str(output))}")
    exit_like(status)


def learn(
    inputs: Annotated[
        list[Path], Argument(help="Replays, or folders that each hold one with its trace.", show_default=False)
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The prior to write.")] = Path(
        "prior.parquet"
    ),
    alone: Annotated[bool, Option("--alone", help="Leave out the kernels that tracemerge comes with.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Learn what kinds of kernel draw on your GPU, from your replays.

    \b
    Example:
      tracemerge learn train/ serve/ solver.parquet -o b200.parquet
      tracemerge merge run.sqlite power.parquet --prior b200.parquet
    """
    from tracemerge.api import learn as api

    with progress() as show_stage:
        prior = api.learn(inputs, output, alone=alone, force=force, progress=show_stage)
    say(f"Wrote {output}, from {len(prior.samples):,} kernels on {', '.join(prior.gpus)}.")
    say(f"Next:\n  tracemerge merge TRACE power.parquet --prior {shlex.quote(str(output))}")
