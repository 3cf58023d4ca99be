"""Run a program with the replay library injected, as often as is needed and allowed, and write what it measures."""

import math
import os
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tracemerge import text
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.model.replay import MOST_LONG_BURSTS, KernelPowers, Replay
from tracemerge.readers import read_file
from tracemerge.recorder.program import NotStartedError, SignalForwarder
from tracemerge.recorder.session import RecordingSession
from tracemerge.recorder.settings import Settings
from tracemerge.replay.estimate.kernels import kernel_powers
from tracemerge.replay.estimate.plan import NEVER
from tracemerge.replay.inject import library
from tracemerge.replay.inject.protocol import Listener
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.problems import KernelFailed
from tracemerge.replay.supervisor import Supervisor


@dataclass(frozen=True)
class ReplayOptions:
    """The options of `tracemerge replay`."""

    output: Path = Path("replay.parquet")
    seconds: float = 60
    restore: bool = True
    stop: bool = False
    rerun: bool = False
    start_after: float = 0
    cupti: Path | None = None
    force: bool = False
    long_bursts: int = 0

    def __post_init__(self) -> None:
        if not (1 <= self.seconds < math.inf and 0 <= self.start_after < math.inf):
            raise TracemergeError("--seconds takes 1 or more, and --start-after 0 or more.")
        if not 0 <= self.long_bursts <= MOST_LONG_BURSTS:
            raise TracemergeError(f"--long-bursts takes 0 to {MOST_LONG_BURSTS}.")


@dataclass(frozen=True)
class Replayed:
    powers: KernelPowers | None  # None if this replay measured nothing
    status: int  # the program's; 0 if it was stopped because there was enough
    problems: list[str]  # why it ended early


def replay(
    command: Sequence[str], options: ReplayOptions, say: Callable[[str], None], progress: Callable[[str], None]
) -> Replayed:
    """Measure the power of a CUDA program's kernels. `say` gets the lines for the user."""
    library.require_alone(command)
    earlier = _earlier(command, options)
    with ExitStack() as stack:
        program = stack.enter_context(SignalForwarder())
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="tracemerge-")))
        session = _recording(folder / "power.parquet")
        stack.callback(session.abandon)
        _require_nvidia(session.path)
        environment = library.environment(command, options.cupti, options.restore, NEVER)
        environment["TRACEMERGE_REPLAY_SOCKET"] = str(folder / "socket")
        listener = stack.enter_context(closing(Listener(folder / "socket")))
        if earlier.spent_s:
            say(f"Going on from {options.output}, which holds {text.seconds(earlier.spent_s)} of replay.")
        if not options.restore:
            say("Warning: with --no-restore the repeats change the program's data. Do not use this run's outputs.")
        found = Measurements(earlier, options.output, session.path, options.seconds, options.long_bursts)
        earlier_trials = found.trials
        if program.stop_signal:
            return Replayed(None, -program.stop_signal, [])
        while True:
            trials = found.trials
            supervisor = Supervisor(
                found, listener, program, say, restore=options.restore, start_after_s=options.start_after
            )
            try:
                pid = program.start(command, environment)
            except OSError as problem:
                raise NotStartedError(command[0], problem) from None
            status = supervisor.supervise(pid, options.stop, progress) or 0
            if not options.rerun or found.complete or program.stop_signal or found.time_is_up:
                break
            if isinstance(supervisor.problem, KernelFailed):
                say(f"{supervisor.problem} It is run again, and that kernel is skipped.")
            elif status or supervisor.problem or (found.trials == trials and not supervisor.observed):
                break
            else:
                say(f"Running the program again, after {text.seconds(found.spent_s)} of replay.")
        measured = found.trials > earlier_trials or (found.complete and found.trials > 0)
        if measured:
            time.sleep(session.started.tail_s + 1)  # until the recorder has written the last readings
        found.save()
        problems = [str(supervisor.problem)] if supervisor.problem else []
        same = "The same command without --force" if options.force else "The same command"
        if isinstance(supervisor.problem, KernelFailed):
            problems.append(f"What was measured is kept. {same} goes on from there, and skips that kernel.")
        if not measured:
            return Replayed(None, status, problems or [_nothing_measured(supervisor, found, status)])
        if found.too_slow_for_long_bursts:
            say("No long bursts were made: this GPU's power sensor is too slow to show how one begins.")
        if not found.complete and not problems:
            say(f"The program ended before replay had enough. {same} adds to the file, and --rerun does so.")
        return Replayed(kernel_powers(found.powers()), status, problems)


def _earlier(command: Sequence[str], options: ReplayOptions) -> Replay:
    """Open the unfinished replay of this command that the output holds, or begin a new one."""
    output = options.output
    if output.is_dir() or not os.access(output.absolute().parent, os.W_OK):
        raise TracemergeError(f"Cannot write {output}. Name a file in a folder that you can write to with -o.")
    if options.force or not output.exists():
        return Replay(tuple(command))
    try:
        earlier = read_file(output, ReadOptions())[0].replay
    except TracemergeError:
        earlier = None
    if earlier and not earlier.complete and earlier.command == tuple(command):
        return replace(earlier, sites=earlier.sites.drop(columns="shape"))
    holds = f", and holds a replay of `{shlex.join(earlier.command)}`" if earlier else ""
    raise TracemergeError(f"{output} exists{holds}. Name another file with -o, or replace it with --force.")


def _recording(path: Path) -> RecordingSession:
    try:
        return RecordingSession(path, Settings(), {})
    except TracemergeError as problem:
        raise TracemergeError(f"Replay needs an NVIDIA GPU whose power can be read. {problem}") from None


def _require_nvidia(recording: Path) -> None:
    vendors = {device.vendor for device in read_file(recording, ReadOptions())[0].devices}
    if "nvidia" not in vendors:
        raise TracemergeError(
            f"Replay works only on NVIDIA GPUs, and this host has {'AMD GPUs' if vendors else 'none'}. "
            + (
                "There, loop the kernel that you want for a few seconds under `tracemerge record --profile rocprofv3`."
                if vendors
                else "Run it on a GPU node; `tracemerge sensors` says why none was found."
            )
        )


def _nothing_measured(supervisor: Supervisor, found: Measurements, status: int) -> str:
    if status:
        why = f"The program {text.ending(status)}."
    elif found.time_is_up:
        why = "The time was up before a kernel could be repeated. Raise --seconds."
    elif found.complete:
        why = (
            "None of the program's kernels can be repeated: they communicate, use the host's memory, or are no longer "
            "launched. Loop the kernel that you want for a few seconds under `tracemerge record --profile nsys`."
        )
    elif not supervisor.connected:
        why = "The program did not start CUDA, or it cleared its environment. In a container, run replay inside it."
    elif not supervisor.traced:
        why = "CUPTI showed no work on the GPU. If the program starts a profiler of its own, switch that off."
    elif not supervisor.started:
        why = "The program's work ended before replay was to start. Lower --start-after."
    elif supervisor.observed:
        why = "The program ended before a kernel could be repeated. Add --rerun, or have it run more steps."
    else:
        why = "The program ended before its work was steady for a second. Have it run more steps."
    return f"Nothing was measured. {why}"
