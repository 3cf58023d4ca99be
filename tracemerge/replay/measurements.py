"""Gather what the runs of one replay measure, read its power as it is recorded, and keep its file up to date."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.align import align, names
from tracemerge.attribute.assign.channels import Channel, channels_of
from tracemerge.model.columns.tables import Schema, concat, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, canonical_uuid
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.replay import BURSTS, EXTENTS, LONG_BURSTS, MOST_BURSTS, SITES, WINDOWS, Replay, Skip
from tracemerge.readers import read_file
from tracemerge.readers.demangle import demangled
from tracemerge.replay import file as replay_file
from tracemerge.replay.estimate import bursts, parameters
from tracemerge.replay.estimate.kernels import kernel_powers
from tracemerge.replay.estimate.plan import COMMUNICATION, Trial, plan, plan_long
from tracemerge.replay.estimate.power import SitePowers, site_powers
from tracemerge.replay.inject.protocol import Records
from tracemerge.replay.inject.records import added_sites, window_of

_REPLAN_S = 0.5
_READ_WITHIN_NS = 1_500_000_000  # the recorder has by then written a burst's readings
_LONG_QUEUED = 2  # each long burst is chosen with the earlier ones in view
_LONG_SPARE_S = 5.0  # the time allowed for each long burst besides its own, as for saving memory and for windows


class Measurements:
    """A replay as it grows."""

    def __init__(self, replay: Replay, output: Path, recording: Path, seconds: float, long_bursts: int) -> None:
        self._replay = replace(replay, long_bursts_asked=replay.long_bursts_asked or long_bursts > 0)
        self._output, self._recording, self._seconds, self._long_bursts = output, recording, seconds, long_bursts
        self._long = False  # the short bursts are over, and the long ones have begun
        self.spent_s, self.complete, self.too_slow_for_long_bursts = 0.0, False, False
        self.gpu: str | None = None  # the digits of its UUID, once one is chosen
        self._timing = (0.0, 0.0, 0.0)  # of a short burst; set with the GPU
        self._earlier_s, self._planned_at, self._resolved = replay.spent_s, 0.0, 0.0
        self._kernels: dict[int, tuple[str, str]] = {}  # by key: its extents and its mangled name
        self._refusals: Counter[int] = Counter()

    @property
    def time_is_up(self) -> bool:
        return self.spent_s >= self._seconds or (len(self._replay.bursts) > MOST_BURSTS - 300 and not self._long)

    @property
    def observed(self) -> bool:
        return bool(len(self._replay.windows))

    @property
    def communicates(self) -> bool:
        return any(re.search(COMMUNICATION, name, re.IGNORECASE) for name in self._replay.sites.name.cat.categories)

    @property
    def trials(self) -> int:
        return int(self._replay.bursts.trial.nunique()) + len(self._replay.long_bursts)

    def timing(self, trial: Trial) -> tuple[float, float, float]:
        """Give the idle time before each of a trial's bursts, its length, and the idle time after it."""
        return parameters.LONG_TIMING_S if trial.long else self._timing

    def begin_long_bursts(self) -> bool:
        """Go on from the short bursts to the long ones, with time of their own. False if none are left to begin."""
        left = self._long_bursts - len(self._replay.long_bursts)
        if self._long or left <= 0 or not self.trials:
            return False
        self._long, self._seconds = True, self.spent_s + left * (sum(parameters.LONG_TIMING_S) + _LONG_SPARE_S)
        return True

    def spend(self, seconds: float) -> None:
        self.spent_s += seconds

    def progress(self, phase: str) -> str:
        if phase == "warming up":
            return "Waiting for the program's warm-up to end"
        if phase == "done":
            return "Waiting for the program to end"
        if self._long:
            return f"{len(self._replay.long_bursts)} of {self._long_bursts} long bursts"
        return f"{self.spent_s:.0f} of {self._seconds:g} s: {self._resolved:.0%} of the kernels' energy is resolved"

    def use_gpu(self, digits: str) -> bool:
        """Choose the GPU with this UUID, unless another was chosen: all bursts are read off one sensor."""
        if not self.gpu:
            device, channel = self._sensor(digits)
            self._require_alike(device, channel)
            self.gpu, self._timing = digits, bursts.timing(channel)
            if self._long_bursts and channel.resolution_s > parameters.FIRST_S:
                self._long_bursts, self.too_slow_for_long_bursts = 0, True
            self._replay = replace(self._replay, device=device)
        return digits == self.gpu

    def _require_alike(self, device: Device, channel: Channel) -> None:
        name, limit_w, limits = self._replay.device.name, self._replay.power_limit_w, channel.series("power_limit")[1]
        if name and name != device.name:
            unlike = f"on a {name}, not a {device.name}"
        elif limit_w and len(limits) and abs(limits[-1] - limit_w) >= 1:
            unlike = f"at a power cap of {limit_w:.0f} W, not {limits[-1]:.0f} W"
        else:
            return
        raise TracemergeError(f"{self._output} was begun {unlike}. Name another file with -o, or add --force.")

    def name_kernel(self, key: int, extents: str, mangled: str) -> None:
        self._kernels[key] = extents, mangled

    def add_window(self, records: Records) -> None:
        if not records["key"].any():
            return
        window, sites = window_of(records)
        extents, mangled = zip(*(self._kernels[key] for key in sites.key.tolist()), strict=True)
        sites[EXTENTS] = np.array([numbers.split() for numbers in extents], np.int64)
        sites = table(SITES, **sites, name=demangled(pd.Series(mangled, dtype="category"), "The program")[0])
        self._replay = replace(
            self._replay,
            sites=table(SITES, **added_sites(concat([self._replay.sites, sites]))),
            windows=_appended(self._replay.windows, WINDOWS, [window]),
        )

    def add_trial(self, trial: Trial, rows: Sequence[Mapping[str, Any]]) -> None:
        if trial.long:
            rows = [{name: row[name] for name in LONG_BURSTS if name in row} for row in rows]
            self._replay = replace(self._replay, long_bursts=_appended(self._replay.long_bursts, LONG_BURSTS, rows))
            return
        numbered = [{**row, "trial": self.trials} for row in rows]
        self._replay = replace(self._replay, bursts=_appended(self._replay.bursts, BURSTS, numbered))

    def refused(self, key: int, why: Skip) -> None:
        """Note that the library would not repeat a launch. Once may be chance, as with a stale pointer in padding."""
        self._refusals[key] += 1
        if self._refusals[key] > 1:
            self.skip(key, why)

    def skip(self, key: int, why: Skip) -> str:
        """Never repeat this kernel again, in any shape. Return its short name."""
        name = str(self._replay.sites.name[self._replay.sites.key == key].iloc[0])
        self._replay = replace(self._replay, skipped={**self._replay.skipped, name: why})
        return names.short_name(name)

    def next_trials(self, pending: Sequence[Trial], missed: Mapping[int, int], count: int) -> list[Trial] | None:
        """Plan more trials. An empty list means that there are enough, and None that it is too early to tell."""
        if time.monotonic() < self._planned_at + _REPLAN_S or not self.observed:
            return None
        self.save()
        powers = self.powers()
        self._resolved = kernel_powers(powers).resolved_share
        if self._long:
            pending = [trial for trial in pending if trial.long]
            count = min(self._long_bursts - len(self._replay.long_bursts), _LONG_QUEUED) - len(pending)
        trials = (plan_long if self._long else plan)(powers, pending, missed, count)
        self._planned_at = time.monotonic()
        unread = time.time_ns() < self._replay.bursts.end_ns.to_numpy().max(initial=0) + _READ_WITHIN_NS
        return trials if trials or not unread else None

    def save(self) -> None:
        """Read the power so far, and write the file."""
        if not self.gpu:
            return
        replay, complete = bursts.measured(self._replay, self._sensor(self.gpu)[1]), self.complete and self.trials > 0
        self._replay = replace(replay, spent_s=self._earlier_s + self.spent_s, complete=complete)
        try:
            if self.trials or replay.skipped:  # until then, an earlier file is worth more
                replay_file.write(self._replay, self._output)
        except OSError as problem:
            raise TracemergeError(f"Cannot write {self._output}: {problem.strerror}. Name another with -o.") from None

    def powers(self) -> SitePowers:
        return site_powers(names.with_short_names(self._replay))

    def _sensor(self, digits: str) -> tuple[Device, Channel]:
        wanted = canonical_uuid(str(uuid.UUID(digits)))
        timeline = align(None, read_file(self._recording, ReadOptions()), AlignOptions())
        for channel in channels_of(timeline):
            devices = [timeline.devices[number] for number in channel.devices]
            if channel.sensor.kind == "gpu" and [device.uuid for device in devices] == [wanted]:
                return devices[0], channel
        raise TracemergeError(
            f"The program's GPU, {wanted}, has no power sensor of its own, as with a MIG instance. "
            "Replay on a whole GPU that `tracemerge sensors` lists."
        )


def _appended(rows: pd.DataFrame, schema: Schema, new: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    return concat([rows, table(schema, **{name: [row[name] for row in new] for name in new[0]})]) if new else rows
