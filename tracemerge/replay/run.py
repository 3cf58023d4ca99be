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
from tracemerge.align import align, unfolding
from tracemerge.model import redact
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.replay import MOST_LONG_BURSTS, SITES, KernelPowers, Replay
from tracemerge.model.timeline import Timeline
from tracemerge.readers import read_file
from tracemerge.recorder.program import NotStartedError, SignalForwarder
from tracemerge.recorder.session import RecordingSession
from tracemerge.recorder.settings import Settings
from tracemerge.replay.estimate.kernels import kernel_powers
from tracemerge.replay.estimate.plan import COMMUNICATION
from tracemerge.replay.inject import library
from tracemerge.replay.inject.protocol import Listener
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.problems import KernelFailed, Reached, nothing_measured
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
    earlier = _open_unfinished(command, options)
    with ExitStack() as stack:
        program = stack.enter_context(SignalForwarder())
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="tracemerge-")))
        session = _start_recording(folder / "power.parquet")
        stack.callback(session.abandon)
        _require_nvidia(session.path)
        environment = library.environment(command, options.cupti, options.restore, COMMUNICATION)
        environment["TRACEMERGE_REPLAY_SOCKET"] = str(folder / "socket")
        listener = stack.enter_context(closing(Listener(folder / "socket")))
        if earlier.spent_s:
            say(f"Going on from {options.output}, which holds {text.seconds(earlier.spent_s)} of replay.")
        if not options.restore:
            say("Warning: with --no-restore the repeats change the program's data. Do not use this run's outputs.")
        if program.stop_signal:
            return Replayed(None, -program.stop_signal, [])

        def read_recording() -> Timeline:
            timeline = align(None, read_file(session.path, ReadOptions()), AlignOptions())
            return unfolding.unfold(timeline, [timeline.span])  # bursts may lie anywhere in it

        measurements = Measurements(
            earlier, options.output, read_recording, time, seconds=options.seconds, long_bursts=options.long_bursts
        )
        earlier_trials = measurements.trials
        while True:
            supervisor = Supervisor(
                measurements, listener, program, say, restore=options.restore, start_after_s=options.start_after
            )
            try:
                pid = program.start(command, environment)
            except OSError as problem:
                raise NotStartedError(command[0], problem) from None
            status = supervisor.supervise(pid, options.stop, progress) or 0
            if not options.rerun or measurements.complete or measurements.time_is_up or program.stop_signal:
                break
            if isinstance(supervisor.problem, KernelFailed):
                say(f"{supervisor.problem} It is run again, and that kernel is skipped.")
            elif status or supervisor.problem or supervisor.reached < Reached.STEADY_WORK:
                break
            else:
                say(f"Running the program again, after {text.seconds(measurements.spent_s)} of replay.")
        has_measured = measurements.trials > (0 if measurements.complete else earlier_trials)
        if has_measured:
            time.sleep(session.started.tail_s + 1)  # until the recorder has written the last readings
        measurements.save()

    problems = [str(supervisor.problem)] if supervisor.problem else []
    same = "The same command without --force" if options.force else "The same command"
    if isinstance(supervisor.problem, KernelFailed):
        problems.append(f"What was measured is kept. {same} goes on from there, and skips that kernel.")
    if not has_measured:
        why = nothing_measured(
            status, supervisor.reached, time_is_up=measurements.time_is_up, complete=measurements.complete
        )
        return Replayed(None, status, problems or [why])
    if measurements.too_slow_for_long_bursts:
        say("No long bursts were made: this GPU's power sensor is too slow to show how one begins.")
    if not measurements.complete and not problems:
        say(f"The program ended before replay had enough. {same} adds to the file, and --rerun does so.")
    return Replayed(kernel_powers(measurements.powers()), status, problems)


def _open_unfinished(command: Sequence[str], options: ReplayOptions) -> Replay:
    """Open the unfinished replay of this command that the output holds, or begin a new one."""
    output = options.output
    if output.is_dir() or not os.access(output.absolute().parent, os.W_OK):
        raise TracemergeError(f"Cannot write {output}. Name a file in a folder that you can write to with -o.")
    stored = tuple(redact.command(command))
    if options.force or not output.exists():
        return Replay(stored)
    try:
        earlier = read_file(output, ReadOptions())[0].replay
    except TracemergeError:
        earlier = None
    if earlier and not earlier.complete and earlier.command == stored:
        return replace(earlier, sites=earlier.sites[list(SITES)])
    holds = f", and holds a replay of `{shlex.join(earlier.command)}`" if earlier else ""
    raise TracemergeError(f"{output} exists{holds}. Name another file with -o, or replace it with --force.")


def _start_recording(path: Path) -> RecordingSession:
    try:
        return RecordingSession(path, Settings(), {})
    except TracemergeError as problem:
        raise TracemergeError(f"Replay needs an NVIDIA GPU whose power can be read. {problem}") from None


def _require_nvidia(recording: Path) -> None:
    vendors = {device.vendor for device in read_file(recording, ReadOptions())[0].devices}
    if "nvidia" in vendors:
        return
    if vendors:
        found = (
            "AMD GPUs. There, loop the kernel that you want for a few seconds under "
            "`tracemerge record --profile rocprofv3`."
        )
    else:
        found = "none. Run it on a GPU node; `tracemerge sensors` says why none was found."
    raise TracemergeError(f"Replay works only on NVIDIA GPUs, and this host has {found}")
