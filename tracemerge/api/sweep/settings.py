"""Change settings so that they can always be put back: the record learns of each change before it is made."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracemerge.api.sweep.plans import set_by_site
from tracemerge.api.sweep.verify import agrees
from tracemerge.formats import sweep
from tracemerge.formats.sweep import SweepPlan, SweepRecord
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.control import Control, Refused, SiteCommands, controls_for


class SettingChanger:
    def __init__(self, record: SweepRecord, folder: Path, say: Callable[[str], None]) -> None:
        self._record, self._folder, self._say = record, folder, say
        self._controls: dict[str, tuple[SweepPlan, Control]] = {}  # by their keys in the record's `changed`

    @property
    def devices(self) -> list[str]:
        """The GPUs to record: those that are set, if the driver sets any."""
        driven = [control.id for factor, control in self._controls.values() if factor.through == "driver"]
        return list(dict.fromkeys(driven)) or self._record.plan.devices

    def prepare(self) -> None:
        """Find the controls, and try every value on the driver now, not hours into the sweep."""
        record, plan = self._record, self._record.plan
        record.host = os.uname().nodename
        self._controls = self._found(plan.devices or ["visible"])
        for factor, control in self._controls.values():
            for value in factor.values:
                control.check(value)
        sweep.save(record, self._folder)
        for factor in plan.factors():
            for value in factor.values if factor.through == "driver" else ():
                self.apply({factor.name: value})

    def _found(self, devices: Sequence[str]) -> dict[str, tuple[SweepPlan, Control]]:
        record, plan = self._record, self._record.plan
        # The site's one command takes all values at once, and --get answers for the first of them.
        return {
            control.id + f" {factor.name}" * (factor.name != plan.name and not plan.set_command): (factor, control)
            for factor in set_by_site(plan)[:1] or plan.factors()
            for control in controls_for(factor, record.directory, devices)
        }

    def apply(self, values: Mapping[str, str]) -> tuple[str | None, str | None]:
        """Set the values, by name. Return what was read back, and why that is not the value, if it is not."""
        changed, read, fault = self._record.changed, [], None
        for key, (factor, control) in self._controls.items():
            if (value := values.get(factor.name)) is None:
                continue
            if isinstance(control, SiteCommands):
                control.values = values
            if first := key not in changed:
                noted = changed | {key: control.state()}
                sweep.save(replace(self._record, changed=noted), self._folder)  # if this fails, nothing has changed
                changed.update(noted)
            try:
                got = control.apply(value)
            except Refused:
                if first:
                    del changed[key]
                    sweep.save(self._record, self._folder)
                raise
            if got is not None:
                read += got.splitlines()
                if not got or not all(agrees(line, value) for line in got.splitlines()):
                    fault = f"{control.label} gave {', '.join(got.splitlines()) or 'nothing'} after it was set"
        return ", ".join(dict.fromkeys(read)) or None, fault

    def restore(self) -> None:
        """Put every changed setting back. One that fails stays in the record, and does not stop the others."""
        record, faults = self._record, []
        names = " and ".join(
            factor.name
            for factor in set_by_site(record.plan) or [f for f in record.plan.factors() if f.through == "driver"]
        )
        if not record.changed:
            return
        for name, state in list(record.changed.items()):
            try:
                (self._controls or self._found([name.partition(" ")[0]]))[name][1].restore(state)
                del record.changed[name]
            except TracemergeError as problem:
                faults.append(str(problem))
        with suppress(TracemergeError):  # on a full disk the record says too much, which does no harm
            sweep.save(record, self._folder)
        if faults:
            raise TracemergeError(
                f"{names} may still be changed on {record.host}. {' '.join(faults)} "
                f"Then run there: tracemerge sweep --restore {self._folder}"
            )
        self._say(f"Restored {names}.")
