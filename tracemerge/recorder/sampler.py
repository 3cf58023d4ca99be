"""Poll the sensors into a journal: in this process's threads, or in a process of its own.

Each family of sensors has a thread, so that one that hangs stops no other.
"""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tracemerge import text
from tracemerge.formats import journal, launcher, profile
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.recorder import processes, selection
from tracemerge.recorder.rank_locks import RankLocks
from tracemerge.recorder.sensors import GPU_FAMILIES, missing_gpus, probe
from tracemerge.recorder.sensors.base import LiveSensor, Poll, ProbeResult, Readings
from tracemerge.recorder.settings import Settings

_FLUSH_S = 0.5
_PIDS_S = 1
_TIMEOUT_S = 5  # for a driver that does not answer
_EXIT_S = 15  # for a sampler's process to end
# A scheduler sends these to every process of a job. A sampler's process ends with the ranks instead.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class SamplerStatus(NamedTuple):
    """What a sampler reports once it has started."""

    tail_s: float  # how long to go on after the program, so that the readings catch up
    visible_gpus: dict[str, str | None]  # those that a program of this environment may use: the bus, by the id
    warnings: list[str]


class Sampler:
    """Appends to a journal from construction until `stop`. `claim` says whether a sensor is ours to read.

    `recorder` is the process that runs the program, or is it.
    """

    def __init__(
        self, path: Path, settings: Settings, recorder: int, claim: Callable[[str], bool] = lambda name: True
    ) -> None:
        families = probe(settings)
        here = [sensor for family in families for sensor in family.sensors]
        chosen = _choose_sensors(families, here, settings)
        ours = [sensor for sensor in chosen if claim(sensor.id)]
        self._stop = threading.Event()
        self.threads = [
            _SamplingThread(path, sensors, self._stop, recorder)
            for family in families
            if (sensors := [sensor for sensor in family.sensors if sensor in ours])
        ]
        for thread in self.threads:
            thread.start()
        # Where a vendor's module has no cached bytecode, compiling it leaves 15 MB behind.
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)
        for thread in self.threads:
            thread.ready.wait(_TIMEOUT_S)
        # Another rank may see a card's other die, which only the end of the recording shows.
        postponed = ("shared_sensor", "no_sensor") if launcher.ranks_here(os.environ.get) > 1 else ()
        caveats = [caveat for sensor in ours for caveat in list(sensor.warnings.values())]  # polls add more
        self.started = SamplerStatus(
            tail_s=max(sensor.delay_s for sensor in chosen) if settings.tail_s is None else settings.tail_s,
            visible_gpus={
                gpu.id: gpu.pci_bus_id for gpu in selection.visible([one.gpu for one in here if one.gpu], os.environ)
            },
            warnings=[caveat.message for caveat in caveats if caveat.code not in postponed],
        )

    def stop(self) -> None:
        self._stop.set()
        for thread in self.threads:
            thread.join(_TIMEOUT_S)


def _choose_sensors(families: Sequence[ProbeResult], here: list[LiveSensor], settings: Settings) -> list[LiveSensor]:
    """Select the sensors to read, and warn through them of GPUs that cannot be. Raise if there is nothing to read."""
    # A rank that sees only an MI250's second die relies on the rank that sees the first.
    if not any(sensor.kind or launcher.ranks_here(os.environ.get) > 1 for sensor in here):
        tried = [f"{family.family}: {reason}" for family in families for reason in family.missing]
        tried += [caveat.message for sensor in here for caveat in sensor.warnings.values()]
        raise TracemergeError("\n  ".join(["No power sensor was found, so nothing was started. Tried:", *tried]))
    chosen = selection.select(here, settings.devices)
    if not any(sensor.gpu for sensor in here):
        reasons = " ".join(f"{family}: {reason}" for family, reason in missing_gpus(families))
        chosen[0].warn("no_gpu_sensor", f"No GPU's own sensor was read. {reasons}".strip())
    for family in families:
        own = [sensor for sensor in family.sensors if sensor in chosen]
        if family.family in GPU_FAMILIES and family.missing and own:
            own[0].warn("gpu_missing", " ".join(family.missing))
    return chosen


class _ScheduledPoll:
    def __init__(self, sensor: LiveSensor, poll: Poll) -> None:
        self.sensor, self.poll = sensor, poll
        self.turn = -1  # the last multiple of its period at which it ran
        self.period_s = poll.period_s  # that `turn` counts in. A sensor may change the poll's own


class _SamplingThread(threading.Thread):
    def __init__(self, path: Path, sensors: list[LiveSensor], stop: threading.Event, recorder: int) -> None:
        super().__init__(name="tracemerge", daemon=True)
        self.ready, self._halt, self._sensors = threading.Event(), stop, sensors
        self._journal = journal.Writer(path)
        self._journal.note(reading={sensor.id: True for sensor in sensors})
        self._tasks = [_ScheduledPoll(sensor, poll) for sensor in sensors for poll in sensor.polls]
        self._failing: dict[str, tuple[int, list[str]]] = {}  # by sensor: since when, and which polls
        self._noted_warnings: set[Caveat] = set()
        self._look_up = partial(processes.look_up, recorder=recorder, marks_folder=journal.marks_folder(path))
        self._on_gpu: dict[str, dict[int, bool]] = {}  # by sensor: each process seen so far, and if it is still there
        for sensor in sensors:
            self._journal.note(**_journal_notes(sensor))
            if sensor.pids:
                poll = Poll("processes", _PIDS_S, partial(self._note_processes, sensor))
                self._tasks.append(_ScheduledPoll(sensor, poll))

    def run(self) -> None:
        """Make each poll at the multiples of its period, so that delays never add up, and all once more at the end."""
        with suppress(OSError):  # a rank is often bound to one core, which this thread would share with it
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
        origin, flushed = time.monotonic(), -1
        while True:
            is_last, now = self._halt.is_set(), time.monotonic() - origin
            due = math.inf
            for task in self._tasks:
                period_s = task.poll.period_s
                if is_last or now >= (task.turn + 1) * task.period_s or period_s != task.period_s:
                    self._read(task)
                    task.turn, task.period_s = int(now / period_s + 1e-9), period_s
                due = min(due, (task.turn + 1) * period_s)
            if is_last or now >= (flushed + 1) * _FLUSH_S:
                self._flush()
                flushed = int(now / _FLUSH_S)
                self.ready.set()
            if is_last:
                self._journal.note(reading={sensor.id: False for sensor in self._sensors})
                self._journal.close()
                return
            self._halt.wait(min(due, (flushed + 1) * _FLUSH_S) - (time.monotonic() - origin))

    def _read(self, task: _ScheduledPoll) -> None:
        sensor = task.sensor
        try:
            for name, time_ns, value in task.poll.read():
                self._journal.add(sensor.id, name, time_ns, value)
        except Exception as problem:  # whatever a driver raises, the other sensors go on
            since_ns, names = self._failing.setdefault(sensor.id, (time.time_ns(), []))
            if task.poll.name not in names:
                names.append(task.poll.name)
                sensor.warn(
                    "sensor_failed",
                    f"Reading {sensor.label} failed at {text.date(since_ns)} ({problem}), which leaves a gap in its "
                    f"{', '.join(names)}. Check the device with `tracemerge sensors`.",
                )

    def _note_processes(self, sensor: LiveSensor) -> Readings:
        """Note the processes that have come to a GPU, or left it. As a poll, it gives no readings."""
        with suppress(Exception):  # many containers and drivers do not tell
            present, now_ns = {pid for pid in sensor.pids() if pid > 0} if sensor.pids else set(), time.time_ns()
            known, changes = self._on_gpu.setdefault(sensor.id, {}), dict[str, Any]()
            for pid in sorted(present - known.keys()):
                changes[str(pid)], known[pid] = {"first_ns": now_ns, "gone_ns": None}, True
                self._journal.note(pids={sensor.id: {str(pid): True}})
                if facts := self._look_up(pid):
                    self._journal.note(processes={str(pid): facts})
            for pid in [pid for pid, was_there in known.items() if was_there != (pid in present)]:
                changes[str(pid)], known[pid] = {"gone_ns": None if pid in present else now_ns}, pid in present
            if changes:
                self._journal.note(seen={sensor.id: changes})
        return ()

    def _flush(self) -> None:
        for sensor in self._sensors:
            for caveat in sensor.warnings.values():
                if caveat not in self._noted_warnings:
                    self._journal.note(warnings={f"{caveat.code} {sensor.id}": caveat.stored()})
        self._noted_warnings = {caveat for sensor in self._sensors for caveat in sensor.warnings.values()}
        if (problem := self._journal.flush()) and "disk_full" not in self._sensors[0].warnings:
            self._sensors[0].warn(
                "disk_full",
                f"The recording could not be written from {text.date(time.time_ns())} ({problem.strerror}), so "
                "readings may be missing. Record to a file system that has room.",
            )


def _journal_notes(sensor: LiveSensor) -> dict[str, Any]:
    """Describe a sensor, and its GPU with any calibrated profile, as a journal holds them."""
    notes: dict[str, Any] = {}
    if sensor.kind:
        facts = {"id": sensor.id, "kind": sensor.kind, "devices": sensor.covers, "inside": sensor.inside}
        notes["sensors"] = {sensor.id: facts | ({"mates": sensor.mates} if sensor.mates else {})}
    if sensor.gpu:
        device, notes["seen"] = sensor.gpu.as_notes(), {sensor.id: {}}
        try:
            if calibrated := profile.load(sensor.id):
                device["profile"] = calibrated
        except TracemergeError as problem:
            sensor.warn("profile_ignored", str(problem))
        notes["devices"] = {sensor.id: device}
    return notes


def python_calling(function: Callable[[], None]) -> list[str]:
    """Give the command that calls a function in a new Python, with our search path: we may not be installed."""
    name = function.__name__
    code = f"import sys; sys.path[:] = {[*map(str, sys.path)]!a}; from {function.__module__} import {name}; {name}()"
    return [sys.executable, "-c", code]


class SamplerProcess:
    """A sampler in a process of its own, where it holds nobody's interpreter lock and can outlive its rank."""

    def __init__(self, path: Path, settings: Settings, locks: RankLocks | None) -> None:
        self._locks = locks
        request = json.dumps([str(path), asdict(settings), locks and str(locks.name)])
        # It holds none of our streams, for which a launcher would wait.
        self._process = subprocess.Popen(
            [*python_calling(serve), request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdout
        with self._process.stdout as replies:
            line = replies.readline()
        reply = json.loads(line) if line else f"The sampler crashed with status {self._process.wait()} while probing."
        if isinstance(reply, str):
            self._process.communicate()
            raise TracemergeError(reply)
        self.started = SamplerStatus(*reply)

    def stop(self) -> None:
        if self._locks:
            self._locks.release_rank()
            self._locks.wait_for_samplers()
        assert self._process.stdin
        # A byte as well as the end of the pipe, which forked workers may hold open.
        with suppress(BrokenPipeError), self._process.stdin as orders:
            orders.write(b"\n")
        try:
            self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()


def serve() -> None:
    """Be a `SamplerProcess`: reply with the status or an error, and sample until told to stop or no rank is left."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    path, fields, locks_file = json.loads(sys.argv[1])
    settings, locks = Settings(**fields), RankLocks(Path(locks_file)) if locks_file else None
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # vendors' libraries print
        try:
            sampler = Sampler(Path(path), settings, os.getppid(), locks.claim if locks else lambda name: True)
        except (TracemergeError, OSError) as problem:
            print(json.dumps(str(problem)), file=replies)
            return
        print(json.dumps(sampler.started), file=replies)
    if sampler.threads:  # there are none if other ranks have claimed every sensor
        waiting = threading.Thread(target=locks.wait_for_ranks if locks else lambda: os.read(0, 1), daemon=True)
        waiting.start()
        waiting.join(settings.duration_s)
        sampler.stop()
