"""Split a sensor's energy into each call's joules, idle energy and untraced load, so that every joule counts once.

A call gets its fitted power times its time. Each reading's residual then goes to what was running, so a long call gets
the joules measured during it and not its class's mean.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracemerge.attribute.fit import PowerModel
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.blocks import sum_blocks
from tracemerge.model.columns.intervals import covered_until, cut, union
from tracemerge.model.columns.tables import Floats, Ints


@dataclass(frozen=True, kw_only=True)
class EnergySplit:
    """One sensor's energy by cell. A cell is the stretch of true time that one reading stands for."""

    edges: Floats  # of the cells
    work_j: Floats
    idle_j: Floats
    untraced_j: Floats
    foreign_j: Floats  # the part of `untraced_j` that lies inside the traced windows
    device_idle_w: Floats  # what one device drew while it was idle
    busy: tuple[tuple[Floats, Floats], ...]  # by device: when it worked
    windows: tuple[Floats, Floats]  # when the trace was on

    def extend_to(self, edges: Floats, watts: Floats, first: int) -> "EnergySplit":
        """Add a longer recording's other cells, as untraced. Our first cell is number `first` of its cells."""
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
    """Return each call's joules, the part of each class's that comes from outlying readings, and each cell's split.

    Power between work above `most_idle_w` is untraced.
    """
    edges, length_s, idle_w = model.edges, np.diff(model.edges), model.posterior.idle_w * model.gain
    busy = _busy_by_device(load)
    outside_s = np.maximum(length_s - np.diff(covered_until(*load.windows, edges)), 0)  # of the traced windows
    busy_s = np.mean([np.diff(covered_until(*own, edges)) for own in busy], axis=0)
    idle_s = np.maximum(length_s - outside_s - busy_s, 0)
    idle_j = idle_s * idle_w

    # A reading beside a gap in the recording stands for half of it, but says nothing of what the work drew there.
    in_gap_s = np.minimum(np.diff(covered_until(*model.signal.gaps(), edges)), length_s - outside_s)
    residual_j = model.residual_w * (length_s - np.where(model.idle.untraced, 0, in_gap_s)) + outside_s * idle_w
    untraced_j = np.where(model.idle.untraced | (outside_s > 1e-9), np.maximum(residual_j, 0), 0)

    # What draws more varies more, so the rest of a cell's residual is shared in proportion to time × power².
    calls = _Calls(model, load)
    weight = idle_j * idle_w + calls.weight_by_cell()
    per_weight = np.divide(residual_j - untraced_j, weight, out=np.zeros(len(weight)), where=weight > 1e-12)
    idle_j *= np.maximum(1 + per_weight * idle_w, 0)
    call_j, work_j, outlier_j = calls.add_residuals(per_weight)

    above_idle_j = np.maximum(idle_j - most_idle_w * np.maximum(idle_s, 1e-12), 0)
    idle_j -= above_idle_j
    split = EnergySplit(
        edges=edges,
        work_j=work_j,
        idle_j=idle_j,
        untraced_j=untraced_j + above_idle_j,
        foreign_j=np.where(outside_s > 1e-9, 0, untraced_j) + above_idle_j,
        device_idle_w=np.divide(idle_j, idle_s * load.devices, out=np.zeros(len(idle_j)), where=idle_s > 1e-12),
        busy=busy,
        windows=load.windows,
    )
    return call_j, outlier_j, split


def _busy_by_device(load: Load) -> tuple[tuple[Floats, Floats], ...]:
    if load.devices > 1:
        return tuple(union(load.start[load.device == n], load.end[load.device == n]) for n in range(load.devices))
    return (load.busy,)


class _Calls:
    """The calls, cut into pieces at the cells' edges. They may be millions, so each pass cuts a block at a time."""

    def __init__(self, model: PowerModel, load: Load) -> None:
        self._model, self._cells, self._classes = model, len(model.gain), len(load.name)
        self._excess_w = model.posterior.coefficients[model.design.columns.of_class]
        self._columns = load.start, load.end, load.class_id, load.idle_share

    def weight_by_cell(self) -> Floats:
        """Sum time × power² over each cell's pieces."""

        def weigh(*columns: Any) -> Floats:
            _, cell, power, joules = self._pieces(*columns)
            return np.bincount(cell, joules * power, self._cells)

        return sum_blocks(weigh, *self._columns)

    def add_residuals(self, per_weight: Floats) -> tuple[Floats, Floats, Floats]:
        """Give each piece its part of its cell's residual, which is `per_weight` × time × power².

        Returns the joules by call, the same by cell, and by class those that came from outlying readings.
        """
        call_j, outlying = np.empty(len(self._columns[0])), self._model.outlying

        def fill(block_j: Floats, start: Floats, end: Floats, class_id: Ints, idle_share: Floats) -> Floats:
            """Fill a block of `call_j`, and return the two sums end to end."""
            call, cell, power, joules = self._pieces(start, end, class_id, idle_share)
            correction, wild = joules * np.maximum(per_weight[cell] * power, -1), np.flatnonzero(outlying[cell])
            joules += correction
            block_j[:] = np.bincount(call, joules, len(block_j))
            outlier_j = np.bincount(class_id[call[wild]], correction[wild], self._classes)
            return np.append(np.bincount(cell, joules, self._cells), outlier_j).astype(float)

        cell_j, outlier_j = np.split(sum_blocks(fill, call_j, *self._columns), [self._cells])
        return call_j, cell_j, outlier_j

    def _pieces(
        self, start: Floats, end: Floats, class_id: Ints, idle_share: Floats
    ) -> tuple[Ints, Ints, Floats, Floats]:
        """Cut a block of calls, and give each piece's call, cell, and fitted power and energy."""
        call, cell, since, until = cut(start, end, self._model.edges)
        steady_w = np.maximum(
            self._excess_w.take(class_id) + self._model.posterior.idle_w * idle_share.astype(float), 0
        )
        power = steady_w.take(call) * self._model.gain.take(cell)
        return call, cell, power, power * (until - since)
