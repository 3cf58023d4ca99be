"""Record power while a command runs. Under a profiler, go on to replay its kernels and to merge."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from tracemerge import text
from tracemerge.api import arguments
from tracemerge.api.record import Devices, device_names
from tracemerge.formats import launcher, parts
from tracemerge.model import redact
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.recorder import markers, packing, profilers
from tracemerge.recorder.program import NotStartedError, SignalForwarder
from tracemerge.recorder.session import RecordingSession
from tracemerge.recorder.settings import Settings

if TYPE_CHECKING:
    from tracemerge.api.report import Report

Say = Callable[[str], None]
_REFRESH_S = 0.1  # of the slowest sensors


@dataclass(frozen=True)
class RecordedCommand:
    """What `record_command` left.

    Attributes:
        path: The recording, or with `rotate` its folder.
        exit_code: The exit status of the program's last run, or minus the signal that ended it.
        traces: The files that a profiler wrote.
        replay: The replay's file, if one was asked for and measured anything.
        report: With `profile`, the result of merging all those. Its `folder` lies beside the recording.
        problems: What failed in tracemerge after the program had started. These are not raised.
    """

    path: Path
    exit_code: int
    traces: tuple[Path, ...] = ()
    replay: Path | None = None
    report: "Report | None" = None
    problems: tuple[str, ...] = ()


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def record_command(
    command: Sequence[str | PathLike[str]],
    output: str | PathLike[str] | None = None,
    *,
    profile: str | None = None,
    replay: bool = False,
    gpu_metrics: bool = False,
    repeat: int = 1,
    devices: Devices = None,
    interval: float | None = None,
    tail: float | None = None,
    duration: float | None = None,
    rotate: float | None = None,
    tags: Mapping[str, object] | None = None,
    activity: bool = False,
    kokkos: bool = False,
    fence: bool | None = None,
    csv: str | PathLike[str] | None = None,
    threshold: float | None = None,
    force: bool = False,
    own_process: bool = True,
    say: Callable[[str], None] = _print_to_stderr,
    progress: Callable[[str], None] = lambda stage: None,
) -> RecordedCommand:
    """Run a program and record its power, as `tracemerge record` does. With `profile`, also trace it and merge.

    Until the program ends, signals such as Ctrl-C go to it.

    Args:
        command: The program and its arguments, such as ["python", "train.py"]. If it is empty, record until a signal
            comes or `duration` is over.
        output: The file to write, or a folder that a job's ranks share. By default, power.parquet.
        profile: The profiler to run the program under: "nsys", "rocprof-sys" or "rocprofv3".
        replay: Whether to run the program once more, to measure each kernel's power. It needs profile="nsys".
        gpu_metrics: Whether nsys also samples the GPUs' activity and clocks. Where it may not, it only traces.
        repeat: How many times to run a short program.
        devices: The GPUs, as in `record`.
        interval: The seconds between polls of power. By default, each sensor's own.
        tail: The seconds to go on after the program. By default, the slowest sensor's delay.
        duration: The most seconds to record.
        rotate: The seconds after which to start a new file, as in `record`.
        tags: Labels that `compare` can group runs by.
        activity: Whether to add SM, tensor and memory activity, which needs Hopper or later.
        kokkos: Whether to record Kokkos's regions and kernels.
        fence: Whether Kokkos waits for each kernel. By default it does, unless a profiler runs.
        csv: A file to write the readings to as well.
        threshold: A power in watts. The closing lines then also give the time and energy above it.
        force: Whether to replace an existing recording and its replay, instead of taking the next free names.
        own_process: Whether to sample in a separate process, so that this one's other threads cannot delay it.
        say: Called with each line that the command would print. By default they go to stderr.
        progress: Called with the name of each stage of the replay and of the merge.

    Returns:
        The files that were written, the program's exit status and, with `profile`, the merged result.
    """
    arguments.check_types(record_command, locals())
    words = arguments.several("command", command, str, '["python", "train.py"]')
    settings = Settings(device_names(devices), interval_s=interval, tail_s=tail, duration_s=duration, activity=activity)
    settings = replace(settings, rotate_s=rotate, traced=bool(profile or kokkos or profilers.named_in(words)))
    csv_file = Path(csv) if csv else None
    _check_options(words, repeat, profile, csv_file, force)
    if rotate and profile:
        raise TracemergeError("--rotate is for runs that are too long to trace whole. Leave out --profile.")
    if fence is not None and not kokkos:
        raise TracemergeError("--fence and --no-fence are for Kokkos kernels. Add --kokkos.")
    if gpu_metrics and profile != "nsys":
        raise TracemergeError("--gpu-metrics are sampled by Nsight Systems. Add --profile nsys.")
    if replay:
        _check_replay(words, profile)
    about = {"tags": arguments.mapping("tags", tags, str, '{"mhz": 900}'), "repeat": repeat}
    if words:
        about["command"] = words

    with SignalForwarder(always_interrupt=not words) as forwarder, ExitStack() as held:
        session = RecordingSession(output, settings, about, force=force, own_process=own_process)
        try:
            if csv_file and csv_file.resolve() == session.path.resolve():
                raise TracemergeError(f"--csv would replace the recording, {session.path}. Name another file.")
            profiler = profile or profilers.named_in(words)
            variables = markers.environment(session.marks, kokkos=kokkos, fence=fence, profiler=profiler)
            expected = _expected_traces(session, words, profile)
            for line in _opening_lines(session, force):
                say(line)
            nsys_options = _nsys_options(session, gpu_metrics, held, say) if profile == "nsys" else []
            if not words:
                length = f"for {text.seconds(duration)}" if duration else "until Ctrl-C"
                say(f"Recording to {_written_to(session)} {length}.")
                say(f"For markers, start programs with {shlex.join(f'{k}={v}' for k, v in variables.items())}")
        except BaseException:
            session.abandon()
            raise
        if words:
            status = _run_program(session, forwarder, words, repeat, os.environ | variables, profile, nsys_options)
        else:
            status = 0
            forwarder.pause(duration)
        done = RecordedCommand(_written_to(session), status)
        if profile:  # before the last rank merges them
            done = _with_problems(done, _scrub_traces(session, words, nsys_options), say)
        try:
            wanted = packing.Wanted(lines=True, threshold_w=threshold, csv=str(csv_file) if csv_file else None)
            if packed := session.finish(wanted, failed=bool(status or forwarder.stop_signal), say=say):
                traces = expected.written() if expected else None
                for line in _closing_lines(session, packed, traces, merges=bool(profile and traces)):
                    say(line)
                if packed.csv_problem:
                    raise TracemergeError(f"Cannot write {csv}: {packed.csv_problem}. The recording itself is whole.")
                done = replace(done, traces=tuple(traces or ()))
        except Exception as problem:  # the program has run, and the caller needs its status whatever failed here
            message = str(problem) if isinstance(problem, TracemergeError) else f"The recorder failed: {problem!r}."
            return _with_problems(done, [message], say)

    if replay and not done.exit_code:
        done = _replay(done, words, force, say, progress)
    return _merge(done, say, progress) if profile and done.traces else done


def _with_problems(done: RecordedCommand, problems: Sequence[str], say: Say) -> RecordedCommand:
    for problem in problems:
        say(problem)
    return replace(done, problems=(*done.problems, *problems))


def _check_options(command: list[str], repeat: int, profile: str | None, csv: Path | None, force: bool) -> None:
    if repeat < 1:
        raise TracemergeError(f"--repeat {repeat} is out of range. Give 1 or more.")
    if not command and (repeat > 1 or profile):
        raise TracemergeError("--repeat and --profile need a program. Name it last: tracemerge record ... -- ./app")
    if profile:
        profilers.check(profile)
        if other := profilers.named_in(command):
            raise TracemergeError(f"The command already runs {other}. Leave out --profile.")
    if csv and csv.exists() and not force:
        raise TracemergeError(f"{csv} exists. Name another file for --csv, or add --force.")
    if csv and not csv.absolute().parent.is_dir():
        raise TracemergeError(f"The folder of {csv} does not exist. Create it first.")


def _check_replay(command: Sequence[str], profile: str | None) -> None:
    """Refuse before the first run what would keep the second from being replayed."""
    from tracemerge.replay.inject import library

    if profile != "nsys" or not command:
        raise TracemergeError(
            "--replay needs --profile nsys and a program. Add them, or run `tracemerge replay` apart."
        )
    library.require_alone(command)
    library.find_cupti(command, None)
    library.build()


def _written_to(session: RecordingSession) -> Path:
    return session.path.parent if session.rotates else session.path


def _trace_folder(session: RecordingSession) -> Path:
    return session.path.with_name(f"{session.path.stem}.trace")


def _expected_traces(
    session: RecordingSession, command: list[str], profile: str | None
) -> profilers.ExpectedTraces | None:
    """Note where the traces will appear: those of our own profiler, or of one in the command. None if there is none."""
    if profile:
        _trace_folder(session).mkdir(exist_ok=True)
        return profilers.ExpectedTraces.matching(profilers.patterns_in(profile, _trace_folder(session)))
    patterns = profilers.patterns_of(command)
    return profilers.ExpectedTraces.matching(patterns) if patterns else None


def _opening_lines(session: RecordingSession, force: bool) -> Iterator[str]:
    if session.path != session.wanted:
        if force:
            why, advice = "is still being recorded", "Give each run its own -o."
        else:
            why, advice = (
                "exists",
                "Give each run a folder of its own." if session.folder else "--force would replace it.",
            )
        yield f"{session.wanted} {why}, so this recording is {session.path}. {advice}"
    if session.rotates and (earlier := parts.of_other_recordings(session.path)):
        yield f"{earlier[0]} is of an earlier run, and would merge with this one. Give each run a folder of its own."
    for message in session.started.warnings:
        yield f"Warning: {message}"


def _nsys_options(session: RecordingSession, with_metrics: bool, held: ExitStack, say: Say) -> list[str]:
    """Give the options that depend on this nsys and its rights. The GPUs that it samples are ours while `held`."""
    from tracemerge.recorder import gpu_metrics

    options = [profilers.DISCARD, "true"] if profilers.DISCARD in profilers.ask_nsys("--help").stdout else []
    if not with_metrics:
        return options
    sampling = held.enter_context(gpu_metrics.sampling([bus for bus in session.started.visible_gpus.values() if bus]))
    if sampling.problem:
        session.warn(Caveat("no_activity", sampling.problem))
        session.started.warnings.append(sampling.problem)
        say(f"Warning: {sampling.problem}")
    return [*options, *sampling.options]


def _trace_name() -> str:
    """Name this process's traces, but for the run's number. A trace without its environment tells its rank so."""
    rank = launcher.rank(os.environ.get)
    return f"{os.getpid()}-" if rank is None else f"rank{rank}-{os.getpid()}-"


def _scrub_traces(session: RecordingSession, command: list[str], nsys_options: Sequence[str]) -> list[str]:
    """Take the environment and secrets out of this process's traces, and return what went wrong."""
    from tracemerge.recorder.scrub import scrub

    is_clean = profilers.DISCARD in nsys_options and redact.command(command) == command
    try:
        scrub(_trace_folder(session).glob(f"{_trace_name()}*"), command, keep_report=is_clean)
    except TracemergeError as problem:
        return [str(problem)]
    return []


def _run_program(
    session: RecordingSession,
    forwarder: SignalForwarder,
    command: list[str],
    repeat: int,
    environment: dict[str, str],
    profile: str | None,
    nsys_options: Sequence[str],
) -> int:
    """Run the program `repeat` times or until it fails, and return its last exit status."""
    for number in range(1, repeat + 1):
        if number > 1:  # let the readings settle, and start at a random phase of the sensor
            forwarder.pause(_REFRESH_S * (1 + os.urandom(1)[0] / 256))
            if forwarder.stop_signal:
                return -forwarder.stop_signal
        elif forwarder.stop_signal:
            session.abandon()
            raise SystemExit(128 + forwarder.stop_signal)
        words, variables = command, dict[str, str]()
        if profile:
            name = f"{_trace_name()}{number}"
            words, variables = profilers.wrap(profile, command, _trace_folder(session), name, nsys_options)
        start_ns = time.time_ns()
        try:
            pid = forwarder.start(words, environment | variables)
        except OSError as problem:
            error = NotStartedError(words[0], problem)
            if number == 1:
                session.abandon()
                raise error from None
            session.warn(Caveat("run_failed", str(error)))
            return error.status
        session.run_began(start_ns, pid, Path(words[0]).name, environment)
        session.run_ended(status := forwarder.wait())
        if status:
            which = f"Run {number} of {repeat}" if repeat > 1 else "The program"
            message = f"{which} {text.ending(status)}. Check that it did its work before using the figures."
            session.warn(Caveat("run_failed", message))
            return status
    return 0


def _closing_lines(
    session: RecordingSession, packed: packing.Packed, traces: Sequence[Path] | None, merges: bool
) -> Iterator[str]:
    """Say what was drawn, what went wrong, and how to merge. `traces` is None if no profiler was expected to run."""
    from tracemerge.formats import sweep

    yield from packed.lines
    for warning in packed.warnings:
        if warning["message"] not in session.started.warnings and warning["code"] != "run_failed":
            yield f"{warning['level'].title()}: {warning['message']}"
    if sweep.VARIABLE in os.environ:  # the sweep moves the recording, and merges it
        return
    if traces is not None and not traces:
        yield "Warning: no new trace was found. If the profiler wrote one, add it to the command below."
    if session.folder or not merges:
        outer_trace = profilers.outer_nsys_trace()
        yield f"Wrote {_written_to(session)}. Next{', when nsys has finished' if outer_trace else ''}:"
        yield f"  tracemerge merge {' '.join(_merge_arguments(session, traces or (), outer_trace))}"


def _merge_arguments(session: RecordingSession, traces: Sequence[Path], outer_trace: str | None) -> list[str]:
    """List the inputs to merge, quoted for a shell. The trace of an nsys around this process may hold a `*`."""
    words = {trace: shlex.quote(str(trace)) for trace in traces}
    if outer_trace:
        words = {Path(outer_trace): "*".join(part and shlex.quote(part) for part in outer_trace.split("*"))} | words
    if not session.folder or session.path != session.wanted:
        return [*words.values(), shlex.quote(str(session.path))]
    # The other hosts' files lie beside ours, so the whole folder is named.
    outside = [word for path, word in words.items() if not path.resolve().is_relative_to(session.folder.resolve())]
    return [*outside, shlex.quote(f"{session.folder}/")]


def _replay(done: RecordedCommand, command: list[str], force: bool, say: Say, progress: Say) -> RecordedCommand:
    """Run the program once more, under replay. An earlier file is replaced only with `force`, by new trials."""
    from tracemerge.replay.run import ReplayOptions, replay

    if not done.traces:
        return _with_problems(done, ["There is no trace to merge a replay with, so none was made."], say)
    wanted = output = done.path.with_name(f"{done.path.stem}.replay.parquet")
    if not force and os.path.lexists(wanted):
        names = (wanted.with_suffix(f".{number}.parquet") for number in count(2))
        output = next(name for name in names if not os.path.lexists(name))
        say(f"{wanted} exists, so this replay is {output}. --force would replace it.")
    say("Running the program again, to replay its kernels.")
    try:
        replayed = replay(command, ReplayOptions(output, force=force), say, progress)
    except TracemergeError as problem:
        return _with_problems(done, [str(problem)], say)
    if replayed.powers:
        say(f"Wrote {output}.")
        done = replace(done, replay=output)
    return _with_problems(replace(done, exit_code=replayed.status), replayed.problems, say)


def _merge(done: RecordedCommand, say: Say, progress: Say) -> RecordedCommand:
    from tracemerge.api.merge import merge

    inputs = [path for path in (*done.traces, done.replay, done.path) if path]
    try:
        report = merge(*inputs, output=done.path.with_name(f"{done.path.stem}.merged"), progress=progress)
    except TracemergeError as problem:
        return _with_problems(done, [f"Wrote {done.path}, but could not merge it: {problem}"], say)
    return replace(done, report=report)
