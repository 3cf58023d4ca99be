"""Fit a long load of spans a stretch at a time, and join the fits into one whose size does not grow with their number.

A stretch has classes of its own. What is kept of their errors is summed by class of the whole load. Errors from noise
are independent between stretches. Those from the prior and the response are taken to be the same in all.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.energy import SensorEnergy, sensor_energy
from tracemerge.attribute.assign.split import EnergySplit
from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Load, own_classes, pool_classes
from tracemerge.attribute.fit.covariance import ErrorModel, indicator, pools_of
from tracemerge.model.columns.intervals import covered_until
from tracemerge.model.columns.tables import Flags, Floats, Ints, group_ids
from tracemerge.response import SensorFilter

_MARGIN_S = 30  # of readings on each side of a stretch


def energy_by_stretch(channel: Channel, load: Load, items: Ints, atypical: Flags) -> SensorEnergy:
    """Compute the joules of each interval of a load that has one window, and their errors.

    The load has no classes of single calls. Each stretch gets those from `own_classes`, which takes `atypical`.
    """
    energy_j, measured_s = np.zeros((2, len(load.start)))
    cells, errors, fits = _JoinedCells(channel), _JoinedErrors(channel, load), []
    reach = np.maximum.accumulate(load.end)
    for since, until in pairwise(channel.stretch_edges(load.windows[0][0], load.windows[1][-1])):
        near = channel.near(since - _MARGIN_S, until + _MARGIN_S)
        rows = np.arange(np.searchsorted(reach, since, "right"), np.searchsorted(load.start, until))
        rows = rows[load.end[rows] > since]
        start, end = np.maximum(load.start[rows], since), np.minimum(load.end[rows], until)
        if not near.signal.overlaps(start, end):
            cells.add_unfitted(near, since, until)
            continue
        own = own_classes(end - start, channel.resolution_s, atypical[rows])
        class_id, first = group_ids(load.class_id[rows], own)
        whole_class = load.class_id[rows[first]]
        stretch = replace(
            load,
            start=start,
            end=end,
            device=load.device[rows],
            class_id=class_id,
            name=load.name[whole_class],
            region=load.region[whole_class],
            windows=(np.array([since]), np.array([until])),
        )
        part = sensor_energy(near, stretch)
        energy_j[rows] += part.energy_j
        measured_s[rows] += part.measured_s
        cells.add(part.split)
        errors.add(part.errors, whole_class)
        fits.append((len(rows), part.response, part.diagnostics))
    diagnostics = pd.DataFrame([one for _, _, one in fits])
    return SensorEnergy(
        channel=channel,
        items=items,
        class_id=load.class_id,
        energy_j=energy_j,
        measured_s=measured_s,
        split=cells.as_split(load),
        errors=errors.as_model(),
        response=max(fits, key=lambda fit: fit[0])[1],  # of the stretch with the most edges to show it
        diagnostics={str(name): float(value) for name, value in diagnostics.median().items()},
        working=load.windows,
    )


class _JoinedCells:
    """The stretches' energy over time, in the cells of the channel's own signal, which may be folded."""

    def __init__(self, channel: Channel) -> None:
        self._watts = channel.signal.watts
        self._edges = SensorFilter(channel.signal, channel.candidates[0]).cell_edges()
        self._work_j, self._between_j = np.zeros((2, len(self._watts)))

    def add(self, split: EnergySplit) -> None:
        window = split.windows[0][0], split.windows[1][-1]
        self._add_to(self._work_j, split.edges, split.work_j, *window)
        self._add_to(self._between_j, split.edges, split.idle_j + split.foreign_j, *window)

    def add_unfitted(self, near: Channel, since: float, until: float) -> None:
        """Add a stretch in which no span is open."""
        edges = SensorFilter(near.signal, near.candidates[0]).cell_edges()
        self._add_to(self._between_j, edges, near.signal.watts * np.diff(edges.clip(since, until)), since, until)

    def _add_to(self, total_j: Floats, edges: Floats, joules: Floats, since: float, until: float) -> None:
        """Spread the joules of finer cells, all drawn between two times, over ours."""
        first, last = np.searchsorted(self._edges[1:-1], [since, until], "right")
        so_far = np.append(0, np.cumsum(joules))
        inner = np.interp(self._edges[first + 1 : last + 1], edges.clip(since, until), so_far)
        total_j[first : last + 1] += np.diff(inner, prepend=0, append=so_far[-1])

    def as_split(self, load: Load) -> EnergySplit:
        outside_s = np.diff(self._edges) - np.diff(covered_until(*load.windows, self._edges))
        untraced_j, nothing = self._watts * np.maximum(outside_s, 0), np.zeros(len(self._watts))
        return EnergySplit(
            edges=self._edges,
            work_j=self._work_j,
            idle_j=self._between_j,
            untraced_j=untraced_j,
            foreign_j=nothing,
            device_idle_w=nothing,
            busy=(),
            windows=load.windows,
        )


class _JoinedErrors:
    """The stretches' errors. The unknowns are the energies of the whole load's classes, or of pools of them."""

    def __init__(self, channel: Channel, load: Load) -> None:
        self._load, self._columns = load, pool_classes(load, parameters.COLUMN_BUDGETS)
        self._scale = max(float(channel.signal.watts.max()) / parameters.TYPICAL_PEAK_W[1], 1)
        self._independent, self._shared_root = np.zeros((2, self._columns.count, self._columns.count))
        self._time_s, self._outlier_j2, self._doubt_j, self._edges_j = np.zeros((4, len(load.name)))
        self._noise_j2 = self._sampling_j2 = 0.0

    def add(self, errors: ErrorModel, whole_class: Ints) -> None:
        """Add one stretch, given the class of the whole load that each of its own classes belongs to."""
        present, column = np.unique(self._columns.of_class[whole_class], return_inverse=True)
        own, to_columns = np.ix_(present, present), indicator(column)
        gradient = (to_columns @ errors.sensitivity).toarray()
        self._independent[own] += gradient @ errors.independent @ gradient.T
        shared = gradient @ errors.shared @ gradient.T
        for member, pool, spread_w in errors.pools:
            held_s = (indicator(column, values=errors.class_time) @ indicator(member).T).toarray()
            whole_s = held_s.sum(axis=0)
            share = held_s @ indicator(pool).T / np.maximum(np.bincount(pool, whole_s), 1e-30)
            uneven_s = held_s - share[:, pool] * whole_s
            shared += spread_w**2 * uneven_s @ uneven_s.T
        # Square roots add as one error that all stretches make, and keep what cancels between classes.
        variances, axes = np.linalg.eigh(shared)
        self._shared_root[own] += axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
        np.add.at(self._time_s, whole_class, errors.class_time)
        np.add.at(self._outlier_j2, whole_class, errors.outlier_j2)
        np.add.at(self._doubt_j, whole_class, errors.doubt_j)
        np.add.at(self._edges_j, whole_class, errors.edges_j)
        self._noise_j2 += errors.noise_j2_per_s * errors.class_time.sum()
        self._sampling_j2 += errors.sampling_j2_per_s * errors.class_time.sum()

    def as_model(self) -> ErrorModel:
        column, total_s = self._columns.of_class, max(self._time_s.sum(), 1e-30)
        share = self._time_s / np.maximum(np.bincount(column, self._time_s), 1e-30)[column]
        return ErrorModel(
            class_time=self._time_s,
            sensitivity=sparse.csr_array(indicator(column, self._columns.count, share).T),
            independent=self._independent,
            shared=self._shared_root @ self._shared_root,
            pools=pools_of(self._columns, self._load, self._scale),
            noise_j2_per_s=self._noise_j2 / total_s,
            outlier_j2=self._outlier_j2,
            doubt_j=self._doubt_j,
            edges_j=self._edges_j,
            sampling_j2_per_s=self._sampling_j2 / total_s,
        )
