"""Take a sweep's runs: set each value, record the program, and check that the value held.

The sweep's record, in its folder, is saved after every step. So a sweep that was stopped or killed can go on.
"""

import fcntl
import itertools
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.export.folder import writing_to
from tracemerge.formats import sweep
from tracemerge.formats.sweep import CAP, CLOCK, DONE, FAILED, NOT_ACHIEVED, WAITING, SweepPlan, SweepRecord, SweepRun
from tracemerge.model.capture import Capture
from tracemerge.model.comparison import number
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file
from tracemerge.recorder.program import NotStartedError, SignalForwarder
from tracemerge.study.sweep_settings import TOLERANCE, SettingChanger, check_plan

Say = Callable[[str], None]  # gets the lines for the user
_LOCK, _ASIDE = ".lock", ".aside"  # in the sweep's folder
_CLOCK_STEP_MHZ = 15  # drivers round a clock to steps of their own


class Outcome(NamedTuple):
    record: SweepRecord
    signal: int | None  # the one that cut the sweep short


def start(plan: SweepPlan, folder: Path, say: Say) -> Outcome:
    """Take a new sweep's runs, in a folder that is new or empty."""
    check_plan(plan)
    if (folder / sweep.FILE).exists():
        raise TracemergeError(
            f"{folder} holds a sweep. Go on with `tracemerge sweep --resume {folder}`, or name a new folder with -o."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TracemergeError(f"{folder} is not an empty folder. Name a new one with -o.")
    record, is_new = SweepRecord(plan, str(Path.cwd()), order_runs(plan)), not folder.exists()
    try:
        with _lock(folder):
            return _take_waiting_runs(record, folder, say)
    finally:
        if not record.changed and set(folder.glob("*")) <= {folder / sweep.FILE, folder / _LOCK}:
            with suppress(OSError):  # nothing ran, so the same command can be given again
                for name in (sweep.FILE, _LOCK):
                    (folder / name).unlink(missing_ok=True)
                sweep.secrets_file(record).unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()


def resume(folder: Path, say: Say) -> Outcome:
    """Take the runs that a stopped sweep has left."""
    sweep.load(folder)  # refuses a folder that holds no sweep, before a lock is made there
    with _lock(folder):
        return _take_waiting_runs(sweep.load_to_run(folder), folder, say)


def restore(folder: Path, say: Say) -> None:
    """Put back the settings that a killed sweep left changed."""
    sweep.load(folder)
    with _lock(folder), SignalForwarder():
        record = sweep.load_to_run(folder)
        if not record.changed:
            say("This sweep has left nothing changed.")
        SettingChanger(record, folder, say).restore()


def order_runs(plan: SweepPlan) -> list[SweepRun]:
    """List the runs: every value once a round, in random order, so that drift in the machine falls on all alike."""
    draw = random.Random(plan.seed)
    second_values: Sequence[str | None] = plan.second_values or (None,)
    grid = list(itertools.product(plan.values, second_values))
    return [
        SweepRun(first, round_number, second_value=second)
        for round_number in range(1, plan.rounds + 1)
        for first, second in draw.sample(grid, len(grid))
    ]


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Lock the sweep's folder. Runs inherit the lock, so none that outlives a killed sweep runs beside a new one."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TracemergeError(f"The sweep in {folder}, or one of its runs, still runs. End that first.") from None
        except OSError:  # some cluster file systems have no locks
            pass
        os.set_inheritable(handle, True)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)


def _take_waiting_runs(record: SweepRecord, folder: Path, say: Say) -> Outcome:
    # Signals only set a flag from here on, so none can fall between changing a setting and noting it.
    with SignalForwarder() as forwarder:
        changer = SettingChanger(record, folder, say)
        changer.restore()
        if any(run.state == WAITING for run in record.runs):
            try:
                changer.prepare()
                with writing_to(folder, "move it; then resume"):
                    _Runner(record, folder, changer, forwarder, say).run_all()
            finally:
                changer.restore()
    return Outcome(record, forwarder.stop_signal)


class _Runner:
    """Records each run in a hidden folder, and moves it to where `compare` looks only once it has been checked."""

    def __init__(
        self, record: SweepRecord, folder: Path, changer: SettingChanger, forwarder: SignalForwarder, say: Say
    ) -> None:
        self._record, self._plan, self._folder = record, record.plan, folder.absolute()
        self._changer, self._forwarder, self._say = changer, forwarder, say

    def run_all(self) -> None:
        """Take the warm-up runs, and then every run that is still waiting."""
        plan, runs = self._plan, self._record.runs
        waiting = [(position, run) for position, run in enumerate(runs, 1) if run.state == WAITING]
        for count in range(1, plan.warm_up + 1):
            self._take(replace(waiting[0][1], round=0), f"Warm-up {count} of {plan.warm_up}", "warm-up")
        for position, run in waiting:
            name = str(position).zfill(len(str(len(runs))))
            for key, value in plan.values_of(run).items():
                name += f"-{key}=" + re.sub(r"[^\w.+-]", "_", value, flags=re.ASCII)[:40]
            if (self._folder / name).exists():  # the sweep was killed before it could note this run
                (self._folder / name).rename(self._new_hidden_folder(name))
            if not (folder := self._take(run, f"Run {position} of {len(runs)}", name)):
                return
            if _judge_run(run, folder, plan):
                folder = folder.rename(self._folder / name)
            run.folder = str(folder.relative_to(self._folder))
            sweep.save(self._record, self._folder)
            if run.reason:
                self._say(f"Run {position} is left out: {run.reason}.")
            if position == len(runs) // plan.rounds and not any(earlier.state == DONE for earlier in runs):
                raise TracemergeError(f"No run of the first round counts, so the sweep stops: {run.reason}.")

    def _take(self, run: SweepRun, title: str, name: str) -> Path | None:
        """Apply the setting and record one run. Return its folder, or None if a signal came before it had ended."""
        plan, forwarder = self._plan, self._forwarder
        if forwarder.stop_signal:
            return None
        self._say(f"{title}: {plan.label(run)}")
        read_back, fault = self._changer.apply(plan.values_of(run))
        folder, status = self._new_hidden_folder(name), None
        if not fault:
            forwarder.pause(plan.cool_down_s if run.round else 0)
            status = None if forwarder.stop_signal else self._record_program(run, folder)
        if forwarder.stop_signal:
            return None
        run.achieved, run.reason, run.exit_code = read_back, fault, status
        return folder

    def _new_hidden_folder(self, name: str) -> Path:
        paths = (self._folder / _ASIDE / (f"{name}.{n}" if n > 1 else name) for n in itertools.count(1))
        folder = next(path for path in paths if not path.exists())
        folder.mkdir(parents=True)
        return folder

    def _record_program(self, run: SweepRun, folder: Path) -> int:
        """Run `tracemerge record` on the program, inside the launcher if there is one. Return the exit status."""
        plan, values = self._plan, self._plan.values_of(run)
        tags = values | {"round": str(run.round)}
        placeholders = tags | {"run": str(folder)}
        options = [f"--output={folder}/", *(f"--tag={name}={value}" for name, value in tags.items())]
        options += [f"--device={device}" for device in self._changer.devices]
        recorder = [sys.executable, "-P", "-m", "tracemerge", "record", *options, "--"]
        command = [*sweep.fill_in(plan.launcher, placeholders), *recorder, *sweep.fill_in(plan.command, placeholders)]
        variables = os.environ | {sweep.VARIABLE: "1"}
        variables |= {one.name: values[one.name] for one in plan.factors() if one.through == "environment"}
        try:
            self._forwarder.start(command, variables, cwd=self._record.directory)
        except OSError as problem:
            raise NotStartedError(problem.filename or command[0], problem) from None
        return self._forwarder.wait()


def _judge_run(run: SweepRun, folder: Path, plan: SweepPlan) -> bool:
    """Set a run's state from its recordings, and say whether `compare` may see them.

    It may see those of a sound run, and those that state their own failure, which it then reports.
    """
    if run.reason:  # the setting could not be applied
        run.state = NOT_ACHIEVED
        return False
    files = sorted(file for file in folder.glob("*.parquet") if not file.name.startswith("."))
    try:
        recordings = [c for file in files for c in read_file(file, ReadOptions()) if c.format == "recording"]
    except TracemergeError as problem:
        run.state, run.reason = FAILED, str(problem).rstrip(".")
        return False
    temperatures = [_by_sensor(capture, "temperature").first().max() for capture in recordings]
    run.start_temperature_c = max((float(first) for first in temperatures if not math.isnan(first)), default=None)
    checks = [_check_level(recordings, name, value) for name, value in plan.values_of(run).items()]
    run.achieved = ", ".join(level for level, _ in checks if level) or run.achieved
    states_failure = any(capture.about.get("exit_code") for capture in recordings)
    codes = {caveat.code for capture in recordings for caveat in capture.warnings}
    if run.exit_code:
        run.state, run.reason = FAILED, f"it {text.ending(run.exit_code)}"
    elif states_failure:
        run.state, run.reason = FAILED, "it failed on a host"
    elif not recordings or codes & {"recording_cut_short", "sensor_failed"}:
        run.state, run.reason = FAILED, "it has no whole recording"
    else:
        run.reason = next((fault for _, fault in checks if fault), None)
        run.state = NOT_ACHIEVED if run.reason else DONE
    return run.state == DONE or states_failure


def _check_level(recordings: Sequence[Capture], name: str, value: str) -> tuple[str | None, str | None]:
    """Return a clock's or a cap's level in the recordings, and why that is not the value, if it is not."""
    wanted, levels, fault = number(value), np.array([]), None
    if name == CLOCK and recordings:
        levels = np.concatenate([_by_sensor(c, "core_clock", while_running=True).median() for c in recordings]) / 1e6
        # A clock below its cap is the GPU's own doing, and part of what is measured.
        if (levels > wanted * (1 + TOLERANCE) + _CLOCK_STEP_MHZ).any():
            fault = f"a GPU ran at {levels.max():.0f} MHz"
    elif name == CAP and recordings:
        levels = np.concatenate([_by_sensor(c, "power_limit").agg(["min", "max"]).stack() for c in recordings])
        if len(wrong := levels[np.abs(levels - wanted) > wanted * TOLERANCE]):
            fault = f"a GPU's power cap was {wrong[0]:g} W"
    return f"{np.median(levels):.0f}" if len(levels) else None, fault


def _by_sensor(capture: Capture, signal: str, while_running: bool = False) -> "pd.api.typing.SeriesGroupBy[Any, Any]":
    """Group a signal's readings by sensor, for the GPUs that the program used, or for all if that is not known."""
    rows = capture.readings[capture.readings.signal == signal]
    pids = set(capture.processes)
    if used := [s.id for s in capture.sensors if any(pids.intersection(capture.devices[n].pids) for n in s.devices)]:
        rows = rows[rows.sensor.isin(used)]
    if while_running and (runs := capture.about.get("runs")):
        during = rows[rows.time_ns.between(runs[0][0], runs[-1][1])]
        rows = during if len(during) else rows
    return rows.groupby("sensor", observed=True).value
