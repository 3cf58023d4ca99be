"""Take a sweep's runs. Each is recorded in a hidden folder, and moves to where `compare` looks only if it may."""

import itertools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tracemerge import text
from tracemerge.api.sweep import verify
from tracemerge.api.sweep.settings import SettingChanger
from tracemerge.formats import sweep
from tracemerge.formats.sweep import DONE, FAILED, NOT_ACHIEVED, WAITING, SweepRecord, SweepRun
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.program import NotStartedError, SignalForwarder

_HIDDEN = ".aside"


class Runner:
    def __init__(
        self,
        record: SweepRecord,
        folder: Path,
        changer: SettingChanger,
        forwarder: SignalForwarder,
        say: Callable[[str], None],
    ) -> None:
        self._record, self._plan, self._folder = record, record.plan, folder.absolute()
        self._changer, self._forwarder, self._say = changer, forwarder, say

    def run(self) -> None:
        """Take the warm-up runs, and then every run that is still waiting."""
        plan, runs = self._plan, self._record.runs
        waiting = [(number, run) for number, run in enumerate(runs, 1) if run.state == WAITING]
        for number in range(1, plan.warm_up + 1):
            self._take(replace(waiting[0][1], round=0), f"Warm-up {number} of {plan.warm_up}", "warm-up")
        for number, run in waiting:
            safe = {key: re.sub(r"[^\w.+-]", "_", v, flags=re.ASCII)[:40] for key, v in plan.values_of(run).items()}
            name = f"{number:0{len(str(len(runs)))}}" + "".join(f"-{key}={value}" for key, value in safe.items())
            if (self._folder / name).exists():  # the sweep was killed before it could note this run
                (self._folder / name).rename(self._new_folder(name))
            if not (hidden := self._take(run, f"Run {number} of {len(runs)}", name)):
                return
            checked = self._set_state(run, hidden)
            # `compare` flags a recording that holds its own failure, and so may see it.
            counts = run.state == DONE or (run.state == FAILED and checked is not None and checked.failed)
            run.folder = str((hidden.rename(self._folder / name) if counts else hidden).relative_to(self._folder))
            sweep.save(self._record, self._folder)
            if run.reason:
                self._say(f"Run {number} is left out: {run.reason}.")
            if number == len(runs) // plan.rounds and not any(earlier.state == DONE for earlier in runs):
                raise TracemergeError(f"No run of the first round counts, so the sweep stops: {run.reason}.")

    def _take(self, run: SweepRun, title: str, name: str) -> Path | None:
        """Apply the setting and record one run. Return its folder, or None if a signal came before it had ended."""
        plan, forwarder = self._plan, self._forwarder
        if forwarder.stop_signal:
            return None
        self._say(f"{title}: {plan.label(run)}")
        read, fault = self._changer.apply(plan.values_of(run))
        folder, status = self._new_folder(name), None
        if not fault:
            forwarder.pause(plan.cool_down_s if run.round else 0)
            status = None if forwarder.stop_signal else self._recorded(run, folder)
        if forwarder.stop_signal:
            return None
        run.achieved, run.reason, run.exit_code = read, fault, status
        return folder

    def _new_folder(self, name: str) -> Path:
        paths = (self._folder / _HIDDEN / (f"{name}.{n}" if n > 1 else name) for n in itertools.count(1))
        folder = next(path for path in paths if not path.exists())
        folder.mkdir(parents=True)
        return folder

    def _recorded(self, run: SweepRun, folder: Path) -> int:
        plan, values = self._plan, self._plan.values_of(run)
        tags = values | {"round": str(run.round)}
        marks = tags | {"run": str(folder)}
        options = [f"--output={folder}/", *(f"--tag={name}={value}" for name, value in tags.items())]
        options += [f"--device={device}" for device in self._changer.devices]
        recorder = [sys.executable, "-P", "-m", "tracemerge", "record", *options, "--"]
        line = [*sweep.fill_in(plan.launcher, marks), *recorder, *sweep.fill_in(plan.command, marks)]
        variables = os.environ | {sweep.VARIABLE: "1"}
        variables |= {one.name: values[one.name] for one in plan.factors() if one.through == "environment"}
        try:
            self._forwarder.start(line, variables, cwd=self._record.directory)
        except OSError as problem:
            raise NotStartedError(problem.filename or line[0], problem) from None
        return self._forwarder.wait()

    def _set_state(self, run: SweepRun, folder: Path) -> verify.RunCheck | None:
        if run.reason:
            run.state = NOT_ACHIEVED
            return None
        try:
            checked = verify.check_run(folder, self._plan.values_of(run))
        except TracemergeError as problem:
            run.state, run.reason = FAILED, str(problem).rstrip(".")
            return None
        run.achieved, run.start_temperature_c = checked.achieved or run.achieved, checked.start_temperature_c
        if status := run.exit_code:
            run.state, run.reason = FAILED, f"it {text.ending(status)}"
        elif checked.failed or checked.cut_short or not checked.hosts:
            run.state, run.reason = FAILED, "it failed on a host" if checked.failed else "it has no whole recording"
        else:
            run.state, run.reason = NOT_ACHIEVED if checked.fault else DONE, checked.fault
        return checked
