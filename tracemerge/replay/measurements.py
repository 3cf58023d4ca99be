"""Gather what the runs of one replay measure, read its power as it is recorded, and keep its file up to date."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from tracemerge.align import names
from tracemerge.attribute.assign.channels import Channel, channels_of
from tracemerge.model.columns.tables import Schema, concat, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, canonical_uuid
from tracemerge.model.replay import BURSTS, LONG_BURSTS, MOST_BURSTS, SITE, SITES, WINDOWS, Replay, Skip
from tracemerge.model.timeline import Timeline
from tracemerge.replay import file as replay_file
from tracemerge.replay.estimate import bursts, parameters
from tracemerge.replay.estimate.bursts import Timing
from tracemerge.replay.estimate.kernels import kernel_powers
from tracemerge.replay.estimate.plan import COLLECTIVE_LIBRARIES, Trial, plan, plan_long
from tracemerge.replay.estimate.power import SitePowers, site_powers
from tracemerge.replay.inject.protocol import Records
from tracemerge.replay.inject.records import Catalogue, join_sites, summarise_window

_REPLAN_S = 0.5
_READ_WITHIN_NS = 1_500_000_000  # the recorder has by then written a burst's readings
_SPARE_BURSTS = 300  # room in the file for the trials that are under way when it fills
_LONG_QUEUED = 2  # each long burst is chosen with the earlier ones in view
_LONG_SPARE_S = 5.0  # the time allowed for each long burst besides its own, as for saving memory and for windows


class Clock(Protocol):
    """The `time` module, or a test's clock."""

    def monotonic(self) -> float: ...

    def time_ns(self) -> int: ...


class Measurements:
    """A replay as it grows. `read_recording` gives the readings that the recorder has written so far."""

    def __init__(
        self,
        replay: Replay,
        output: Path,
        read_recording: Callable[[], Timeline],
        clock: Clock,
        *,
        seconds: float,
        long_bursts: int,
    ) -> None:
        self._replay = replace(replay, long_bursts_asked=replay.long_bursts_asked or long_bursts > 0)
        self._output, self._read_recording, self.clock = output, read_recording, clock
        self.catalogue = Catalogue()
        self._refusals: Counter[tuple[int, ...]] = Counter()  # by site

        self._earlier_s = replay.spent_s  # by the commands that began this file
        self.spent_s = 0.0
        self._allowed_s = seconds
        self.complete = False

        self.gpu: str | None = None  # the digits of its UUID, once one is chosen
        self._short_timing = Timing(0, 0, 0)  # set with the GPU
        self._planned_at = 0.0
        self._resolved_share = 0.0

        self._long_bursts_wanted = long_bursts
        self._making_long_bursts = False
        self.too_slow_for_long_bursts = False

    @property
    def left_s(self) -> float:
        return self._allowed_s - self.spent_s

    @property
    def time_is_up(self) -> bool:
        is_full = len(self._replay.bursts) > MOST_BURSTS - _SPARE_BURSTS
        return self.left_s <= 0 or (is_full and not self._making_long_bursts)

    @property
    def observed(self) -> bool:
        return bool(len(self._replay.windows))

    @property
    def observed_s(self) -> float:
        """The time of all work in the windows."""
        return float(self._replay.windows.busy_s.sum())

    def unseen_s(self, records: Records) -> float:
        """Sum the time of the program's kernels, among these records, that no window has shown in any shape."""
        seen = {None, *self._replay.sites.symbol.cat.categories}
        keys = [key for key in np.unique(records["key"]).tolist() if self.catalogue.symbol(key) not in seen]
        unseen = records[np.isin(records["key"], keys)]
        return float((unseen["end_ns"] - unseen["start_ns"]).sum() / 1e9)

    @property
    def communicates(self) -> bool:
        """Whether a library has run that exchanges data with other GPUs, perhaps through a network card."""
        kernels = self._replay.sites.name.cat.categories
        return any(re.search(COLLECTIVE_LIBRARIES, name, re.IGNORECASE) for name in kernels)

    @property
    def trials(self) -> int:
        return int(self._replay.bursts.trial.nunique()) + len(self._replay.long_bursts)

    def timing(self, trial: Trial) -> Timing:
        return Timing(*parameters.LONG_TIMING_S) if trial.long else self._short_timing

    def begin_long_bursts(self) -> bool:
        """Go on from the short bursts to the long ones, with time of their own. False if none are left to begin."""
        left = self._long_bursts_wanted - len(self._replay.long_bursts)
        if self._making_long_bursts or left <= 0 or not self.trials:
            return False
        self._making_long_bursts = True
        self._allowed_s = self.spent_s + left * (sum(parameters.LONG_TIMING_S) + _LONG_SPARE_S)
        return True

    def progress(self) -> str:
        if self._making_long_bursts:
            return f"{len(self._replay.long_bursts)} of {self._long_bursts_wanted} long bursts"
        spent = f"{self.spent_s:.0f} of {self._allowed_s:g} s"
        return f"{spent}: {self._resolved_share:.0%} of the kernels' energy is resolved"

    def use_gpu(self, digits: str) -> bool:
        """Choose the GPU with this UUID, unless another was chosen: all bursts are read off one sensor."""
        if not self.gpu:
            device, channel = self._read_sensor(digits)
            self._require_same_conditions(device, channel)
            self.gpu = digits
            self._short_timing = bursts.timing(channel)
            self._replay = replace(self._replay, device=device)
            if self._long_bursts_wanted and channel.resolution_s > parameters.FIRST_S:
                self._long_bursts_wanted = 0
                self.too_slow_for_long_bursts = True
        return digits == self.gpu

    def _require_same_conditions(self, device: Device, channel: Channel) -> None:
        name, limit_w = self._replay.device.name, self._replay.power_limit_w
        _, limits = channel.series("power_limit")
        if name and name != device.name:
            unlike = f"on a {name}, not a {device.name}"
        elif limit_w and len(limits) and abs(limits[-1] - limit_w) >= 1:
            unlike = f"at a power cap of {limit_w:.0f} W, not {limits[-1]:.0f} W"
        else:
            return
        raise TracemergeError(f"{self._output} was begun {unlike}. Name another file with -o, or add --force.")

    def add_window(self, records: Records) -> None:
        if not records["is_kernel"].any():
            return
        window, sites = summarise_window(records)
        sites = table(SITES, **sites, **self.catalogue.describe(sites.key))
        self._replay = replace(
            self._replay,
            sites=table(SITES, **join_sites(concat([self._replay.sites, sites]))),
            windows=_append(self._replay.windows, WINDOWS, [window]),
        )

    def add_trial(self, trial: Trial, rows: Sequence[Mapping[str, Any]]) -> None:
        if trial.long:
            self._replay = replace(self._replay, long_bursts=_append(self._replay.long_bursts, LONG_BURSTS, rows))
        else:
            numbered = [{**row, "trial": self.trials} for row in rows]
            self._replay = replace(self._replay, bursts=_append(self._replay.bursts, BURSTS, numbered))

    def note_refusal(self, site: tuple[int, ...], why: str) -> None:
        """Note that the library would not repeat a launch. Once may be chance, as with a stale pointer in padding."""
        self._refusals[site] += 1
        if self._refusals[site] > 1:
            sites = self._replay.sites
            refusal = sites.refusal.astype(str).mask((sites[SITE] == list(site)).all(axis=1), why)
            self._replay = replace(self._replay, sites=sites.assign(refusal=refusal.astype("category")))

    def skip(self, key: int, why: Skip) -> str:
        """Never repeat this kernel again, in any shape. Return its short name."""
        sites = self._replay.sites
        name = str(sites.name[sites.key == key].iloc[0])
        self._replay = replace(self._replay, skipped={**self._replay.skipped, name: why})
        return names.short_name(name)

    def next_trials(self, pending: Sequence[Trial], expired: Mapping[int, int], count: int) -> list[Trial] | None:
        """Plan up to `count` more trials. An empty list means that there are enough, and None that it is too early."""
        if self.clock.monotonic() < self._planned_at + _REPLAN_S or not self.observed:
            return None
        self.save()
        powers = self.powers()
        self._resolved_share = kernel_powers(powers).resolved_share
        if self._making_long_bursts:
            pending = [trial for trial in pending if trial.long]
            left = self._long_bursts_wanted - len(self._replay.long_bursts)
            trials = plan_long(powers, pending, expired, min(left, _LONG_QUEUED) - len(pending))
        else:
            trials = plan(powers, pending, expired, count)
        self._planned_at = self.clock.monotonic()
        all_read = self.clock.time_ns() >= self._replay.bursts.end_ns.to_numpy().max(initial=0) + _READ_WITHIN_NS
        return trials if trials or all_read else None

    def save(self) -> None:
        """Read the power so far, and write the file."""
        if not self.gpu:
            return
        _, channel = self._read_sensor(self.gpu)
        self._replay = replace(
            bursts.read_energies(self._replay, channel),
            spent_s=self._earlier_s + self.spent_s,
            complete=self.complete and self.trials > 0,
        )
        try:
            if self.trials or self._replay.skipped:  # until then, an earlier file is worth more
                replay_file.write(self._replay, self._output)
        except OSError as problem:
            raise TracemergeError(f"Cannot write {self._output}: {problem.strerror}. Name another with -o.") from None

    def powers(self) -> SitePowers:
        return site_powers(self._replay)

    def _read_sensor(self, digits: str) -> tuple[Device, Channel]:
        wanted = canonical_uuid(str(uuid.UUID(digits)))
        timeline = self._read_recording()
        for channel in channels_of(timeline):
            devices = [timeline.devices[number] for number in channel.devices]
            if channel.sensor.kind == "gpu" and [device.uuid for device in devices] == [wanted]:
                return devices[0], channel
        raise TracemergeError(
            f"The program's GPU, {wanted}, has no power sensor of its own, as with a MIG instance. "
            "Replay on a whole GPU that `tracemerge sensors` lists."
        )


def _append(rows: pd.DataFrame, schema: Schema, new: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Add rows to a table. Of their values, those are kept for which the schema has a column."""
    columns = {name: [row[name] for row in new] for name in schema if name in new[0]}
    return concat([rows, table(schema, **columns)])
