"""Check a sweep's settings before anything runs, and then change them so that they can always be put back."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracemerge.formats import sweep
from tracemerge.formats.sweep import CAP, CLOCK, SweepPlan, SweepRecord
from tracemerge.model.comparison import RUN, STEP, TAG, PerUnit, check_scope, number
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.control import Control, Refused, SiteCommands, controls_for

TOLERANCE = 0.01  # by which a setting may differ from its value, since drivers round


def check_plan(plan: SweepPlan) -> None:
    """Refuse now what would fail hours into the sweep, or in `compare` after its last run."""
    if fault := next(_plan_faults(plan), None):
        raise TracemergeError(fault)


def _plan_faults(plan: SweepPlan) -> Iterator[str]:
    for factor in plan.factors():
        yield from _value_faults(factor)
        yield from _command_faults(factor)
    if plan.name == plan.second_name:
        yield f"Both settings are named {plan.name}. Give each a name of its own."
    if plan.set_command and not _set_by_site(plan):
        yield f"--set does not use the value. Write {{{plan.name}}} where it belongs."
    for option, value, least, most in (
        ("--rounds", plan.rounds, 1, 10_000),
        ("--warm-up", plan.warm_up, 0, 10_000),
        ("--cool-down", plan.cool_down_s, 0, 86_400),
        ("--max-slowdown", plan.max_slowdown or 0, 0, 10_000),
    ):
        if not least <= value <= most:
            yield f"{option} {value:g} is out of range. Give {least} to {most}."
    PerUnit(plan.per, plan.step, plan.skip, plan.work)  # these raise for what `compare` would refuse
    check_scope(plan.scope)
    if plan.per not in (None, RUN, STEP, *plan.work):
        yield f"--per {plan.per} needs its amount. Add --work {plan.per}=N, where N may be {{{plan.name}}}."
    values = {factor.name: factor.values for factor in plan.factors()}
    for unit, amount in plan.work.items():
        tag = TAG.fullmatch(amount)
        if tag and not all(0 < number(value) < math.inf for value in values.get(tag[1], [""])):
            yield f"--work {unit}={amount} names no setting whose values are positive numbers. Give a number."


def _value_faults(plan: SweepPlan) -> Iterator[str]:
    if not re.fullmatch(r"[A-Za-z_]\w*", plan.name, re.ASCII) or plan.name in ("round", "run"):
        yield f"'{plan.name}' cannot name a setting. Use letters, digits and _, but not `round` or `run`."
    if len(plan.values) < 2 or len(set(plan.values)) < len(plan.values) or "" in plan.values:
        yield f"{plan.name} needs two or more different values, with commas between them."
    if plan.through != "driver":
        return
    for value in plan.values:
        if plan.name == CLOCK and not (value.isdecimal() and 0 < int(value) < 10**5):
            yield f"--clock takes whole numbers of MHz, such as 900,1200, not '{value}'."
        if plan.name == CAP and not 0 < number(value) < 10**5:
            yield f"--power-cap takes watts, such as 300,400, not '{value}'."


def _command_faults(plan: SweepPlan) -> Iterator[str]:
    placeholder, words = f"{{{plan.name}}}", (*plan.command, *plan.launcher, *plan.set_command)
    if not plan.command:
        yield "There is no program to run. Name it last: tracemerge sweep ... -- ./app"
    if bool(plan.set_command) != bool(plan.reset_command) or (plan.get_command and not plan.set_command):
        yield "--set and --reset go together, and --get needs both. Give the one that is missing."
    if plan.through == "driver" and (plan.launcher or plan.set_command):
        yield (
            "--clock and --power-cap set this node's GPUs through the driver, so they take neither --launcher nor "
            f"--set. Use --vary {plan.name}=..., and put {placeholder} into one of those."
        )
    if plan.through == "words" and not any(placeholder in word for word in words):
        yield f"Nothing uses the value. Write {placeholder} into the program's arguments, --launcher or --set."
    first = (plan.launcher or plan.command)[0]  # a launched program may exist only on the other nodes
    if "{" not in first and not shutil.which(first):
        yield f"Cannot run {first}: it is not an executable file. Check its path, and write ./ before a local one."


def _set_by_site(plan: SweepPlan) -> list[SweepPlan]:
    """List the settings whose value --set takes."""
    return [one for one in plan.factors() if any(f"{{{one.name}}}" in word for word in plan.set_command)]


class SettingChanger:
    """Changes settings. The sweep's record is saved with the way back before each first change is made."""

    def __init__(self, record: SweepRecord, folder: Path, say: Callable[[str], None]) -> None:
        self._record, self._folder, self._say = record, folder, say
        self._controls: dict[str, tuple[SweepPlan, Control]] = {}  # with their settings, by key in `record.changed`

    @property
    def devices(self) -> list[str]:
        """The GPUs to record: those that are set, if the driver sets any."""
        driven = [control.id for factor, control in self._controls.values() if factor.through == "driver"]
        return list(dict.fromkeys(driven)) or self._record.plan.devices

    def prepare(self) -> None:
        """Find the controls, and try every value on the driver now, not hours into the sweep."""
        record, plan = self._record, self._record.plan
        record.host = os.uname().nodename
        self._controls = self._find_controls(plan.devices or ["visible"])
        for factor, control in self._controls.values():
            for value in factor.values:
                control.check(value)
        sweep.save(record, self._folder)
        for factor in plan.factors():
            if factor.through == "driver":
                for value in factor.values:
                    self.apply({factor.name: value})

    def _find_controls(self, devices: Sequence[str]) -> dict[str, tuple[SweepPlan, Control]]:
        plan, controls = self._record.plan, {}
        # The site's one command takes all values at once, and --get answers for the first of them.
        for factor in _set_by_site(plan)[:1] or plan.factors():
            for control in controls_for(factor, self._record.directory, devices):
                is_second = factor.name != plan.name and not plan.set_command
                controls[f"{control.id} {factor.name}" if is_second else control.id] = factor, control
        return controls

    def apply(self, values: Mapping[str, str]) -> tuple[str | None, str | None]:
        """Set the values, by name. Return what was read back, and why that is not the value, if it is not."""
        changed, read_back, fault = self._record.changed, [], None
        for key, (factor, control) in self._controls.items():
            if (value := values.get(factor.name)) is None:
                continue
            if isinstance(control, SiteCommands):
                control.values = values
            if is_first_change := key not in changed:
                noted = changed | {key: control.state()}
                sweep.save(replace(self._record, changed=noted), self._folder)  # if this fails, nothing has changed
                changed.update(noted)
            try:
                reply = control.apply(value)
            except Refused:
                if is_first_change:
                    del changed[key]
                    sweep.save(self._record, self._folder)
                raise
            if reply is not None:
                lines = reply.splitlines()
                read_back += lines
                if not lines or not all(_agrees(line, value) for line in lines):
                    fault = f"{control.label} gave {', '.join(lines) or 'nothing'} after it was set"
        return ", ".join(dict.fromkeys(read_back)) or None, fault

    def restore(self) -> None:
        """Put every changed setting back. One that fails stays in the record, and does not stop the others."""
        record, faults = self._record, []
        if not record.changed:
            return
        for key, state in list(record.changed.items()):
            try:
                _, control = (self._controls or self._find_controls([key.partition(" ")[0]]))[key]
                control.restore(state)
                del record.changed[key]
            except TracemergeError as problem:
                faults.append(str(problem))
        with suppress(TracemergeError):  # on a full disk the record says too much, which does no harm
            sweep.save(record, self._folder)
        factors = _set_by_site(record.plan) or [one for one in record.plan.factors() if one.through == "driver"]
        names = " and ".join(factor.name for factor in factors)
        if faults:
            raise TracemergeError(
                f"{names} may still be changed on {record.host}. {' '.join(faults)} "
                f"Then run there: tracemerge sweep --restore {self._folder}"
            )
        self._say(f"Restored {names}.")


def _agrees(reply: str, wanted: str) -> bool:
    """Say whether a reply matches the wanted value. It may have a unit after its number."""
    return reply == wanted or math.isclose(number(reply.split()[0]), number(wanted), rel_tol=TOLERANCE)
