"""Turn a fit's covariance into the error of any sum of calls, such as a row of a table.

The errors of kernels that run together mostly cancel in their sum, so a region can be sure when its kernels are not.
docs/method.md, under Bounds, gives the equations.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.classes import Columns, Load
from tracemerge.attribute.fit.design import drift_knots
from tracemerge.model.columns.blocks import blocks, in_threads, sum_blocks
from tracemerge.model.columns.intervals import cut
from tracemerge.model.columns.tables import Flags, Floats, Ints, group_ids, totals_by
from tracemerge.response.signal import FEW_READINGS

_UNBOUNDED_J = 1e30  # stands for an infinite error, but gives 0 when multiplied by 0
_CELLS_AT_ONCE = 1 << 18
_SHORT_SHARE = 0.1  # for a row that depends on more than this share of the unknowns, a dense product is quicker


class Pools(NamedTuple):
    """Things that the fit gives one power, though their powers may differ: classes, or kernel names, in one column."""

    member: Ints  # by class: the member that it is, or is part of
    pool: Ints  # by member
    spread_w: float  # the standard deviation of the members' powers about their pool's


@dataclass(frozen=True)
class ErrorModel:
    """What is not known about the energy of one sensor's classes."""

    class_time: Floats  # by class: its seconds within the recording
    sensitivity: sparse.csr_array  # classes by unknowns: joules per unit of each
    independent: Floats  # covariance of the unknowns from noise, which differs between sensors
    shared: Floats  # their covariance from the prior and the response, which every host gets wrong alike
    pools: tuple[Pools, ...]
    noise_j2_per_s: float  # the variance that reading noise adds to a stretch of time
    outlier_j2: Floats  # by class: the variance from outlying or frozen readings, which the fit does not see
    doubt_j: Floats  # by class: the error, shared by all, from readings that may not be those of the traced work
    edges_j: Floats  # by class: the error of reading its energy off the sensor directly, at its calls' edges
    sampling_j2_per_s: float  # the variance of that direct reading, from what happens between readings

    def for_rows(self, fractions: sparse.csr_array) -> Floats:
        """Compute the errors of rows that each hold these fractions of each class's time.

        The result's two columns are `variance_j2` and `shared_j`, which attribute/bounds.py explains.
        """
        gradient = sparse.csr_array(fractions @ self.sensitivity)
        # The fit knows only a class's total, so a row with a part of one also has the noise of that part's readings.
        split = fractions - fractions.multiply(fractions)
        independent = _quadratic(gradient, self.independent) + self.noise_j2_per_s * (split @ self.class_time)
        times = sparse.csr_array(fractions @ sparse.diags_array(self.class_time))
        shared = _quadratic(gradient, self.shared) + sum(self.pooling_variance(times, pools) for pools in self.pools)
        fitted = np.column_stack([np.maximum(independent, 0), np.sqrt(np.maximum(shared, 0))])
        # A long call gets the joules that were read during it, whatever the fit says, so only its edges are in doubt.
        # Each row takes the smaller of the two errors.
        direct = np.column_stack([self.sampling_j2_per_s * (fractions @ self.class_time), fractions @ self.edges_j])
        better = direct[:, 0] + direct[:, 1] ** 2 < fitted[:, 0] + fitted[:, 1] ** 2
        errors = np.where(better[:, None], direct, fitted)
        errors[:, 0] += fractions @ self.outlier_j2
        errors[:, 1] = np.hypot(errors[:, 1], fractions @ self.doubt_j)
        return errors

    def pooling_variance(self, times: sparse.csr_array, pools: Pools) -> Floats:
        """Compute the variance that pooling adds to rows with these seconds of each class.

        A row that holds the same share of each of a pool's members has none. Otherwise it is the spread squared, times
        Σ (the row's time in a member − its share of the pool × the member's whole time)², which is expanded below.
        """
        member, pool, spread_w = pools
        held, to_pool = sparse.csr_array(times @ indicator(member).T), indicator(pool).T
        whole = np.bincount(member, self.class_time)
        share = held @ to_pool @ sparse.diags_array(1 / np.maximum(np.bincount(pool, whole), 1e-30))
        cross = share.multiply(held @ sparse.diags_array(whole) @ to_pool).sum(axis=1)
        square = held.multiply(held).sum(axis=1) - 2 * cross + share.multiply(share) @ np.bincount(pool, whole**2)
        return np.asarray(spread_w**2 * square)


def error_model(
    model: PowerModel, load: Load, energy_j: Floats, measured_s: Floats, outlier_j: Floats, doubt_j: Floats
) -> ErrorModel:
    """Gather a fit's sources of error.

    `energy_j` and `measured_s`, the time within the recording, are by call. `outlier_j` and `doubt_j` are by class.
    """
    posterior, period_s, steps = model.posterior, model.signal.period_s, np.diff(model.residual_w[model.idle.usable])
    class_time = totals_by(load.class_id, len(load.name), measured_s)
    independent, shared = covariances(model)
    return ErrorModel(
        class_time=class_time,
        sensitivity=_sensitivity(model, load, class_time, measured_s, energy_j),
        independent=independent,
        shared=shared,
        pools=pools_of(model.design.columns, load, model.prior.scale),
        noise_j2_per_s=posterior.noise_w**2 * posterior.inflation * period_s,
        outlier_j2=outlier_j**2 + unknown_j(model, load, model.idle.frozen & ~model.idle.ignored) ** 2,
        doubt_j=doubt_j,
        edges_j=_edge_errors(model, load),
        sampling_j2_per_s=float(np.mean(steps**2) / 2) * period_s if len(steps) else 0,
    )


def _sensitivity(
    model: PowerModel, load: Load, time_s: Floats, measured_s: Floats, energy_j: Floats
) -> sparse.csr_array:
    """Differentiate each class's energy by the unknowns: its own power, the idle power and the drift."""
    classes, period_s = len(load.name), model.signal.period_s

    def by_idle(class_id: Ints, share: Floats, seconds: Floats) -> Floats:
        return np.bincount(class_id, share * seconds, classes)

    def by_drift(class_id: Ints, start: Floats, end: Floats, joules: Floats) -> sparse.csr_array:
        # Drift is averaged over long calls by Simpson's rule, and taken at the middle of short ones.
        has_long = np.any(end - start > parameters.KNOT_S / 4)
        points = ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6)) if has_long else ((0.5, 1),)
        by_class = indicator(class_id, classes, joules)
        parts = (w * (by_class @ drift_knots(start + at * (end - start), load, period_s)) for at, w in points)
        return sparse.csr_array(reduce(add, parts))

    own = indicator(model.design.columns.of_class, len(model.posterior.coefficients), time_s).T
    idle = sparse.csr_array(sum_blocks(by_idle, load.class_id, load.idle_share, measured_s)[:, None])
    drift = sum_blocks(by_drift, load.class_id, load.start, load.end, energy_j)
    return sparse.csr_array(sparse.hstack([own, idle, drift], format="csr"))


def covariances(model: PowerModel) -> tuple[Floats, Floats]:
    """Split the covariance into noise's part and the prior's. Errors of the response add to the second."""
    posterior, shifts = model.posterior, response_shifts(model)
    covariance = posterior.covariance
    from_noise = covariance - covariance @ posterior.prior_precision @ covariance
    return posterior.inflation * from_noise, covariance @ posterior.prior_error @ covariance + shifts.T @ shifts


def response_shifts(model: PowerModel) -> Floats:
    """Compute how the unknowns move if the sensor's delay, or its smoothing, is off by one standard deviation."""
    if model.posterior.fits_response:
        return np.zeros((1, len(model.posterior.covariance)))
    return np.array([model.posterior.shift(change[model.idle.usable]) for change in model.response_changes])


def pools_of(columns: Columns, load: Load, scale: float) -> tuple[Pools, ...]:
    """Describe the classes that share a column, and the names that do, with the vague prior's spread for each."""
    if columns.count == len(load.name):
        return ()
    name_in_pool, first = group_ids(columns.of_class, load.name)
    classes = Pools(np.arange(len(load.name)), columns.of_class, parameters.CLASS_SD_W * scale)
    return classes, Pools(name_in_pool, columns.of_class[first], parameters.NAME_SD_W * scale)


def unknown_j(model: PowerModel, load: Load, doubted: Flags) -> Floats:
    """Give each class's standard deviation if, during the `doubted` readings, only the vague prior is believed."""

    def doubted_s(class_id: Ints, start: Floats, end: Floats) -> Floats:
        rows, cell, since, until = cut(start, end, model.edges)
        return np.bincount(class_id[rows], doubted[cell] * (until - since), len(load.name))

    seconds = sum_blocks(doubted_s, load.class_id, load.start, load.end) if doubted.any() else np.zeros(len(load.name))
    return parameters.NAME_SD_W * model.prior.scale * seconds


def _edge_errors(model: PowerModel, load: Load) -> Floats:
    """Give each class's error if its energy is read off the sensor directly, from each call's start to its end.

    At both edges of a call the power may be wrong by its whole range, for as long as the sensor blurs it. Reading
    directly is no option for a class that runs beside other work, or if readings are few, missing or frozen.
    """
    signal, response, classes = model.signal, model.response, len(load.name)
    blur_s = (signal.period_s + response.window_s) / 2 + response.lag_s + 2 * response.delay_sd_s
    range_w = max(float(np.ptp(signal.watts)), parameters.NAME_SD_W * model.prior.scale)
    errors = totals_by(load.class_id, classes) * 2 * blur_s * range_w / np.sqrt(12)
    alone = np.bincount(load.class_id[(load.idle_share < 0.99) & (load.end > load.start)], minlength=classes) == 0
    whole = model.idle.usable.sum() >= FEW_READINGS and not len(signal.gaps()[0]) and not model.idle.frozen.any()
    return np.where(alone & whole, errors, _UNBOUNDED_J)


def _quadratic(gradient: sparse.csr_array, covariance: Floats) -> Floats:
    """Compute gᵀCg for each row g. A row of few entries, as a rare kernel's is, takes only their part of C."""
    unknowns, lengths = len(covariance), np.diff(gradient.indptr)
    lengths = np.where(lengths > _SHORT_SHARE * unknowns, unknowns, lengths)

    def for_equal_lengths(rows: Ints) -> Floats:
        if lengths[rows[0]] == unknowns:
            dense = gradient[rows].toarray()
            return np.asarray(np.vecdot(dense, dense @ covariance))
        entries = gradient.indptr[rows, None] + np.arange(lengths[rows[0]])
        at, values = gradient.indices[entries], gradient.data[entries]
        own = covariance.take(at[:, :, None] * unknowns + at[:, None, :])
        return np.asarray(np.vecdot(values, (own @ values[:, :, None])[:, :, 0]))

    parts, total = [], np.zeros(len(lengths))
    for length in np.unique(lengths[lengths > 0]).tolist():
        rows, cells = np.flatnonzero(lengths == length), unknowns if length == unknowns else length**2
        parts += [rows[block] for block in blocks(len(rows), _CELLS_AT_ONCE // cells + 1)]
    apply = in_threads if gradient.nnz > _CELLS_AT_ONCE else map
    for rows, found in zip(parts, apply(for_equal_lengths, parts), strict=True):
        total[rows] = found
    return total


def indicator(group: Ints, groups: int | None = None, values: Floats | None = None) -> sparse.csr_array:
    """Build the matrix of groups by items, which holds ones or `values`. An item whose group is NONE is in none."""
    items = np.flatnonzero(group >= 0)
    shape = (int(group.max(initial=-1)) + 1 if groups is None else groups, len(group))
    return sparse.csr_array((np.ones(len(items)) if values is None else values[items], (group[items], items)), shape)
