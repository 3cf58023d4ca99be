"""Split a sensor's energy into each call's joules, idle energy and untraced load, so that every joule counts once.

A call gets its fitted power times its time. Each reading's residual then goes to what was running, so a long call gets
the joules measured during it and not its class's mean.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracemerge.attribute.fit import PowerModel
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.blocks import summed
from tracemerge.model.columns.intervals import covered_until, cut, union
from tracemerge.model.columns.tables import Floats, Ints


@dataclass(frozen=True)
class EnergySplit:
    """One sensor's energy by cell. A cell is the stretch of true time that one reading stands for."""

    edges: Floats
    work_j: Floats
    idle_j: Floats
    untraced_j: Floats
    foreign_j: Floats  # the part of `untraced_j` that lies inside the traced windows
    device_idle_w: Floats  # what one device drew while it was idle
    busy: tuple[tuple[Floats, Floats], ...]  # by device: when it worked
    windows: tuple[Floats, Floats]

    def padded(self, edges: Floats, watts: Floats, first: int) -> "EnergySplit":
        """Extend to a longer recording, of whose cells these are those from `first` on. The others are untraced."""
        stop = first + len(self.work_j)
        before, after = np.minimum(edges[:first], self.edges[0]), np.maximum(edges[stop + 1 :], self.edges[-1])
        edges = np.concatenate([before, self.edges, after])
        untraced = watts * np.diff(edges)
        untraced[first:stop] = self.untraced_j
        by_cell = ("work_j", "idle_j", "foreign_j", "device_idle_w")
        padded: dict[str, Any] = {name: np.pad(getattr(self, name), (first, len(watts) - stop)) for name in by_cell}
        return replace(self, edges=edges, untraced_j=untraced, **padded)

    def idle_until(self, device: int, times: Floats) -> Floats:
        """Sum a device's idle energy from the start of the recording to each time."""
        points = np.concatenate([self.edges, times])
        idle_s = covered_until(*self.windows, points) - covered_until(*self.busy[device], points)
        at_edges = np.maximum.accumulate(idle_s[: len(self.edges)])
        joules = np.append(0, np.cumsum(np.diff(at_edges) * self.device_idle_w))
        return np.asarray(np.interp(idle_s[len(self.edges) :], at_edges, joules))


def split_energy(model: PowerModel, load: Load, most_idle_w: float) -> tuple[Floats, Floats, EnergySplit]:
    """Compute each interval's joules, the part of each class's that comes from outliers, and each cell's split.

    Power between work above `most_idle_w` is untraced.
    """
    edges, count, length = model.edges, len(model.gain), np.diff(model.edges)
    excess_w, idle_w = model.posterior.coefficients[model.design.columns.of_class], model.posterior.idle_w * model.gain
    outside = np.maximum(length - np.diff(covered_until(*load.windows, edges)), 0)
    busy: tuple[tuple[Floats, Floats], ...] = (load.busy,)
    if load.devices > 1:
        busy = tuple(union(load.start[load.device == n], load.end[load.device == n]) for n in range(load.devices))
    # Work lies inside the windows, so the rest of them is idle.
    idle_time = np.maximum(length - outside - np.mean([np.diff(covered_until(*own, edges)) for own in busy], axis=0), 0)
    idle = idle_time * idle_w

    def pieces(start: Floats, end: Floats, class_id: Ints, share: Floats) -> tuple[Ints, Ints, Floats, Floats]:
        """Cut intervals at the cells' edges, and give each piece the model's power and energy."""
        rows, cell, since, until = cut(start, end, edges)
        power = (
            np.maximum(excess_w[class_id] + model.posterior.idle_w * share.astype(float), 0)[rows] * model.gain[cell]
        )
        return rows, cell, power, power * (until - since)

    def weigh(*intervals: Any) -> Floats:
        _, cell, power, joules = pieces(*intervals)
        return np.bincount(cell, joules * power, count)

    def correct(energy_j: Floats, start: Floats, end: Floats, class_id: Ints, share: Floats) -> Floats:
        """Fill `energy_j`, and sum the work by cell and the outliers' corrections by class."""
        rows, cell, power, joules = pieces(start, end, class_id, share)
        correction, wild = joules * np.maximum(per_weight[cell] * power, -1), np.flatnonzero(outlying[cell])
        joules += correction
        energy_j[:] = np.bincount(rows, joules, len(energy_j))
        outlier_j = np.bincount(class_id[rows[wild]], correction[wild], len(load.name))
        return np.append(np.bincount(cell, joules, count), outlier_j).astype(float)

    intervals = load.start, load.end, load.class_id, load.idle_share
    # A reading beside a gap stands for half of that, but says nothing of what the work drew in it.
    in_gap = np.minimum(np.diff(covered_until(*model.signal.gaps(), edges)), length - outside)
    unexplained = model.residual_w * (length - np.where(model.idle.untraced, 0, in_gap)) + outside * idle_w
    untraced = np.where(model.idle.untraced | (outside > 1e-9), np.maximum(unexplained, 0), 0)
    # What draws more varies more, so the rest is shared in proportion to power squared.
    weight = idle * idle_w + summed(weigh, *intervals)
    per_weight = np.divide(unexplained - untraced, weight, out=np.zeros(count), where=weight > 1e-12)
    idle *= np.maximum(1 + per_weight * idle_w, 0)
    energy, outlying = np.empty(len(load.start)), model.outlying
    work, outlier_j = np.split(summed(correct, energy, *intervals), [count])
    above = np.maximum(idle - most_idle_w * np.maximum(idle_time, 1e-12), 0)
    foreign, untraced, idle = np.where(outside > 1e-9, 0, untraced) + above, untraced + above, idle - above
    device_idle_w = np.divide(idle, idle_time * load.devices, out=np.zeros(count), where=idle_time > 1e-12)
    return energy, outlier_j, EnergySplit(edges, work, idle, untraced, foreign, device_idle_w, busy, load.windows)
