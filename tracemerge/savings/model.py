"""Predict a change's energy and time: simulate the sampled schedule with it and without, less the profiler's overhead.

A simulation has three steps. queue.py gives each event's time at the traced clock. cap.py then gives the energy and
time of each *spell*, the tenth of a second over which the power cap's controller averages. ranks.py joins processes.

For the bounds, each assumption in `_Timing` and `_Power` is set in turn to both ends of its range, and the differences
that this makes are added in quadrature.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats, group_ids
from tracemerge.model.confidence import Z95
from tracemerge.model.result import has_foreign_load
from tracemerge.savings import cap, parameters
from tracemerge.savings.overlaps import Overlaps
from tracemerge.savings.program import Program
from tracemerge.savings.queue import Durations
from tracemerge.savings.ranks import Ranks


@dataclass(frozen=True, eq=False, kw_only=True)
class Change:
    """A change to a program. All but `waits` are factors, each one number for all events or an array by event."""

    time: Floats | float = 1  # on its work's duration
    energy: Floats | float = 1  # on its work's energy above idle
    launches: Floats | float = 1  # on the gap that the GPU leaves before its work
    host: Floats | float = 1  # on the host's own time before it
    waits: Flags | bool = True  # whether the host still waits there for the GPU


@dataclass(frozen=True)
class Estimate:
    """How energy and time would change, in one step or else in the run. A saving is negative."""

    change_j: float
    low_j: float
    high_j: float
    change_s: float


@dataclass(frozen=True)
class _Timing:
    """The assumptions about timing. The defaults are the likeliest."""

    overhead: float = 1  # a factor on the profiler's estimated overhead
    contention: float = parameters.CONTENTION
    other_waits: bool = False  # whether the host waited as in `Program.other_queue`


@dataclass(frozen=True)
class _Power:
    """The assumptions about power. The defaults are the likeliest."""

    changed: float = 0  # how far the changed work's energy is off, in half-widths
    added_w: float = 0  # to the power of all work
    idle: float = 1  # a factor on the idle power
    slowing: float = 1  # on how much time follows the clock
    held: float = 1  # on the power that the controller holds
    cap: Literal["stated", "reached", "none"] = "stated"  # `reached`: an unrecorded cap lies just above the run's power
    ranks: str = "slack"  # the rule for `Ranks.job_change`


@dataclass(frozen=True)
class _Times:
    """What the queue's simulation gives for each spell."""

    elapsed_s: Floats
    busy_s: Floats
    clocked_s: Floats  # the part of that which follows the clock


class _Difference(NamedTuple):
    """What a change does under one set of assumptions."""

    change_j: float
    change_s: float
    by_stretch_j: Floats


_UNCHANGED = Change()


class Model:
    """Predicts changes to one program. It keeps the simulations that predictions share."""

    def __init__(self, program: Program) -> None:
        self.program, events, processes = program, program.events, program.processes
        self._simulated: dict[tuple[Change, _Timing], _Times] = {}
        traced_j = np.maximum(events.excess_j.to_numpy() + self._induced_j(), 0)
        sampling_w, self._sampling_sd_w = _sampling_w(program.result.sensors)
        self._excess_j = np.maximum(traced_j - sampling_w * program.work_s * self._own_share, 0)

        # The controller's spells divide each stretch evenly.
        traced_s = program.queue.replay(program.queue.traced) * (program.weight > 0)
        self._stretch, first = group_ids(program.process, events.stretch.to_numpy())
        length_s, since_s = np.bincount(self._stretch, traced_s), np.cumsum(traced_s) - traced_s
        spells = np.maximum(np.round(length_s / parameters.CONTROL_S), 1)
        place = (since_s - since_s[first][self._stretch]) * (spells / np.maximum(length_s, 1e-12))[self._stretch]
        self._spell, first = group_ids(self._stretch, np.minimum(place.astype(np.int64), spells[self._stretch] - 1))
        self._spell_starts = first
        self._spell_process, self._spell_stretch = program.process[first], self._stretch[first]

        clock_share = events.clock_hz.to_numpy() / processes.top_clock_hz.to_numpy()[program.process]
        self._clock_bound = cap.clock_bound(program.column("operation"), program.work_s, clock_share)
        worked_s = np.maximum(self._by_spell(program.work_s), 1e-30)
        self._clock_share = self._by_spell(np.where(program.is_work, clock_share, 0) * program.work_s) / worked_s
        times = self._sum_times(traced_s, program.work_s)
        self._traced = cap.Load(times.elapsed_s, times.clocked_s, self._by_spell(traced_j))
        self._idle_w = processes.idle_w.to_numpy()[self._spell_process]
        self._cap_w = processes.power_cap_w.to_numpy()[self._spell_process]
        self._ranks = Ranks(program, self._by_process(self._traced.time_s))

    @property
    def sees_all(self) -> bool:
        """Whether the sample holds every step of every process."""
        return bool(self.program.processes.is_whole.all()) and self._ranks.energy_scale < 1.001

    @cached_property
    def energy_j(self) -> float:
        """What one step costs as it is, or else the run."""
        return float((self._traced.excess_j + self._idle_w * self._traced.time_s).sum() * self._ranks.energy_scale)

    @cached_property
    def drawn_j(self) -> Floats:
        """By event: the energy of its work with its idle part, as the tables count it, times the event's weight."""
        program = self.program
        idle_j = program.processes.idle_w.to_numpy()[program.process] * program.work_s * self._own_share
        return np.asarray((program.events.excess_j.to_numpy() + idle_j) * program.weight * self._ranks.energy_scale)

    @cached_property
    def power_error(self) -> Floats:
        """By event: the relative half-width of its family's energy."""
        groups = self.program.result.groups
        families = groups[groups.by == "family"].set_index("name")
        relative = Z95 * families.sd_j / families.energy_j.where(families.energy_j > 0)
        return np.asarray(relative.reindex(self.program.origins.family).fillna(0).to_numpy()[self.program.origin])

    def predict(self, change: Change, others: Sequence[Change] = (), power_error: Floats | None = None) -> Estimate:
        """Predict a change. The bounds reach to `others`, which are what the change may turn out to be instead."""
        error = np.minimum(self.power_error if power_error is None else power_error, 1)
        likely_j, change_s, by_stretch_j = self._difference(change, _Timing(), _Power(), error)
        # Each doubt is a list of what the change might be under one source of error.
        doubts = [[self._difference(other, _Timing(), _Power(), error).change_j for other in others]]
        doubts += [
            [self._difference(change, one, _Power(), error).change_j for one in ends]
            for ends in self._timing_extremes()
        ]
        doubts += [
            [self._difference(change, _Timing(), one, error).change_j for one in ends]
            for ends in self._power_extremes()
        ]
        gross_j = self.program.weight @ np.abs(self._excess_j * (change.energy - 1)) * self._ranks.energy_scale
        for half_j in (parameters.MODEL_ERROR * max(gross_j, abs(likely_j)), self._sample_error_j(by_stretch_j)):
            doubts.append([likely_j - half_j, likely_j + half_j])
        doubts.append([likely_j + self._ranks.withheld_j(change.time, change_s)])
        doubts.append([likely_j + self._ranks.unseen_straggler_j(change_s)])
        if has_foreign_load(self.program.result):  # what looks like waiting may be work that the trace lacks
            doubts.append([0, 2 * likely_j])
        below = np.linalg.norm([likely_j - min([likely_j, *ends]) for ends in doubts])
        above = np.linalg.norm([max([likely_j, *ends]) - likely_j for ends in doubts])
        return Estimate(
            likely_j, max(likely_j - float(below), min(-self.energy_j, likely_j)), likely_j + float(above), change_s
        )

    def predict_unsampled(self, drawn_j: float, work_s: float, power_error: float) -> Estimate:
        """Predict the effect if work that the sample lacks draws `drawn_j` more, and takes `work_s` longer.

        It may lengthen the run by all of that time or by none, and the cap may make it cost the GPU's mean power.
        """
        idle_w, busy = self.program.processes.idle_w.mean(), self.program.busy_share
        mean_w = self.energy_j / self._ranks.energy_scale / self._traced.time_s.sum()
        ends = [drawn_j, drawn_j - self._ranks.waiting_w.max() * work_s]
        likely_j = drawn_j - (1 - busy) * idle_w * work_s
        if mean_w >= parameters.NEAR_CAP * self.program.processes.power_cap_w.mean():
            ends.append(mean_w * work_s)
            likely_j = (likely_j + ends[-1]) / 2
        error_j = (parameters.MODEL_ERROR + power_error) * abs(drawn_j)
        change_s = busy * work_s / (self.program.processes_at_once * self._ranks.energy_scale)
        return Estimate(likely_j, min(ends) - error_j, max(ends) + error_j, change_s)

    def likely_j(self, change: Change) -> float:
        """Predict a change's energy with no bounds, which is much quicker."""
        return self._difference(change, _Timing(), _Power(), error=0).change_j

    def main_reason(self, change: Change) -> str:
        """Name the main reason why a change's energy differs from the change in what its work draws."""
        program, scale = self.program, self._ranks.energy_scale
        idle_w = program.processes.idle_w.to_numpy()[program.process] * program.weight * scale
        shorter_s = program.work_s * (change.time - 1)
        uncapped_j = self._difference(change, _Timing(), _Power(cap="none"), error=0).change_j
        elapsed_s = self._simulate(change, _Timing()).elapsed_s - self._simulate(_UNCHANGED, _Timing()).elapsed_s
        elapsed_j = self._idle_w @ elapsed_s * scale
        alone_j = program.weight @ (self._excess_j * (change.energy - 1)) * scale + elapsed_j
        hidden = "overlap" if np.abs(shorter_s * self._own_share).sum() < 0.85 * np.abs(shorter_s).sum() else "host"
        parts_j = {
            "power_cap": self.likely_j(change) - uncapped_j,
            hidden: elapsed_j - idle_w @ (shorter_s * self._own_share),
            "ranks": uncapped_j - alone_j,
        }
        return max(parts_j, key=lambda reason: abs(parts_j[reason]))

    def _timing_extremes(self) -> Iterator[list[_Timing]]:
        yield [_Timing(overhead=factor) for factor in parameters.OVERHEAD_BOUNDS]
        if self._overlaps is not None:
            yield [_Timing(contention=0), _Timing(contention=1)]
        if self.program.other_queue:
            yield [_Timing(other_waits=True)]

    def _power_extremes(self) -> Iterator[list[_Power]]:
        yield [_Power(changed=-1), _Power(changed=1)]
        yield [_Power(idle=1 + sign * parameters.IDLE_ERROR) for sign in (-1, 1)]
        yield [_Power(slowing=factor) for factor in parameters.SLOWING_BOUNDS]
        yield [_Power(held=1 + sign * parameters.HELD_ERROR) for sign in (-1, 1)]
        if self._sampling_sd_w:
            yield [_Power(added_w=sign * Z95 * self._sampling_sd_w) for sign in (-1, 1)]
        if np.isnan(self._cap_w).any() and self.program.busy_share > parameters.NEAR_CAP:
            yield [_Power(cap="reached")]
        if len(self.program.processes) > 1:
            yield [_Power(ranks="least"), _Power(ranks="most")]

    def _difference(self, change: Change, timing: _Timing, power: _Power, error: Floats | float) -> _Difference:
        """Simulate with a change and without. `error` is the relative half-width of each event's energy."""
        excess_j = self._excess_with_error_j(change, power.changed * error) if power.changed else self._excess_j
        controller = self._controller(power)
        outcomes = []
        for one in (_UNCHANGED, change):
            times, spell_j = self._simulate(one, timing), self._by_spell(excess_j * one.energy)
            # The run's total is measured, so what idle does not draw, the work does.
            spell_j -= np.minimum(((power.idle - 1) * self._idle_w - power.added_w) * times.busy_s, spell_j)
            clocked_s = np.minimum(times.clocked_s * power.slowing, times.busy_s)
            outcomes.append(controller.settle(cap.Load(times.elapsed_s, clocked_s, spell_j)))
        joules, seconds = np.subtract(outcomes[1], outcomes[0])
        change_s, waiting_j = self._ranks.job_change(self._by_process(seconds), power.ranks)
        scale = self._ranks.energy_scale
        change_j = float((joules.sum() + waiting_j) * scale)
        return _Difference(change_j, change_s, np.bincount(self._spell_stretch, joules) * scale)

    def _controller(self, power: _Power) -> cap.Controller:
        cap_w, clock_share = self._cap_w, self._clock_share
        if power.cap == "none":
            cap_w = np.full(len(cap_w), np.nan)
        elif power.cap == "reached":
            power_w = self._idle_w + self._traced.excess_j / np.maximum(self._traced.time_s, 1e-12)
            cap_w = np.where(np.isnan(cap_w), np.quantile(power_w, 0.9) / parameters.HELD, cap_w)
        found = cap.controller(self._traced, self._idle_w, cap_w, clock_share)
        return replace(found, idle_w=found.idle_w * power.idle, held_w=found.held_w * power.held)

    def _simulate(self, change: Change, timing: _Timing) -> _Times:
        """Run the schedule through the queue with a change, or look up the result if that has been done."""
        if (change, timing) not in self._simulated:
            queue = (timing.other_waits and self.program.other_queue) or self.program.queue
            traced, rows = queue.traced, len(self._spell)
            host_s = self.program.host_s(timing.overhead, queue)
            factor = np.broadcast_to(change.time, rows)
            if self._overlaps is not None and change is not _UNCHANGED:
                shared = np.where(factor > 0, self._overlaps.mean_of(factor), 0)
                factor = factor + timing.contention * (shared - factor)
            work_s = traced.work_s * factor
            gap_s = np.maximum(traced.gap_s * change.launches, -work_s)
            durations = Durations(host_s * change.host, work_s, gap_s, traced.waits & change.waits)
            elapsed_s = queue.replay(durations)
            if self._overlaps is not None:  # streams that come to run side by side still share the GPU
                needed_s = self._by_process(self._by_spell(traced.work_s * change.time * self._overlaps.own_share))
                ratio = needed_s / np.maximum(self._by_process(self._by_spell(elapsed_s)), 1e-30)
                elapsed_s = elapsed_s * (1 + timing.contention * np.maximum(ratio - 1, 0))[self.program.process]
            self._simulated[change, timing] = self._sum_times(elapsed_s, work_s)
        return self._simulated[change, timing]

    @cached_property
    def _overlaps(self) -> Overlaps | None:
        """The overlaps of the work that computes, or None if nearly all of that is on one stream."""
        program = self.program
        computes = program.is_work & ~program.among("operation", "host_copy", "communication")
        by_stream_s = np.bincount(program.events.queue.to_numpy()[computes], program.work_s[computes], 1)
        return Overlaps(program.events, computes) if by_stream_s.max() < 0.98 * by_stream_s.sum() else None

    @cached_property
    def _own_share(self) -> Floats | float:
        """By event: its work's part of the GPU while it runs."""
        return Overlaps(self.program.events, self.program.is_work).own_share if self.program.events.queue.max() else 1

    def _sum_times(self, elapsed_s: Floats, work_s: Floats) -> _Times:
        time_s, worked_s = self._by_spell(elapsed_s), self._by_spell(work_s)
        on_path = np.minimum(time_s / np.maximum(worked_s, 1e-30), 1)  # work that overlaps is not all in the way
        return _Times(time_s, worked_s * on_path, self._by_spell(work_s * self._clock_bound) * on_path)

    def _by_spell(self, values: Floats) -> Floats:
        return np.add.reduceat(values * self.program.weight, self._spell_starts)

    def _by_process(self, by_spell: Floats) -> Floats:
        return np.bincount(self._spell_process, by_spell)

    def _induced_j(self) -> Floats:
        """By event: what it makes the GPU draw at other times, less what others make it draw, where that is known."""
        program, kernels = self.program, self.program.result.kernels.set_index("name")
        watts = (kernels.induced_j / kernels.time_s.where(kernels.time_s > 0)).reindex(program.origins.name)
        return np.asarray(watts.fillna(0).to_numpy()[program.origin] * program.work_s)

    def _excess_with_error_j(self, change: Change, error: Floats | float) -> Floats:
        """Give the changed work's energy a relative error. The rest makes up for it, since the total is measured."""
        direction = np.sign(change.energy - np.ones(len(self._spell)))
        idle_j = self.program.processes.idle_w.to_numpy()[self.program.process] * self.program.work_s
        moved_j = np.maximum(direction * error * (self._excess_j + idle_j), -self._excess_j)
        rest_j = self._excess_j * (direction == 0)
        share = self.program.weight @ moved_j / max(self.program.weight @ rest_j, 1e-30)
        return np.asarray(self._excess_j + moved_j - np.clip(share, -1, 1) * rest_j)

    def _sample_error_j(self, by_stretch_j: Floats) -> float:
        """Give the half-width from sampling only some stretches, by how much the change varies between them."""
        stands_for = np.zeros(len(by_stretch_j))
        np.maximum.at(stands_for, self._stretch, self.program.events.weight.to_numpy())
        drawn = by_stretch_j[stands_for > 1]
        if len(drawn) < 2:
            return 0
        return float(Z95 * np.std(drawn, ddof=1) * np.sqrt(np.sum(1 - 1 / stands_for[stands_for > 1])))


def _sampling_w(sensors: pd.DataFrame) -> tuple[float, float]:
    """Give the power that the profiler added by sampling GPU metrics, and its standard deviation.

    At the cap it cost clock and not power, so it counts only for the time below.
    """
    sensors = sensors[sensors.primary & (sensors.traced_s > 0)]
    below_cap = 1 - (sensors.power_capped_s.fillna(0) / sensors.traced_s).clip(upper=1)
    traced_s = max(sensors.traced_s.sum(), 1e-30)
    return (sensors.sampling_j * below_cap).sum() / traced_s, sensors.sampling_sd_j.sum() / traced_s
