"""Fit what work makes the device draw afterwards, as when tensor work keeps the voltage raised.

Each source of such an after-effect adds one column to a finished fit: its occupancy through a slow lag. The other
unknowns are eliminated through their covariance, so the fit itself, and every `energy_j`, stays as it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.classes import Columns, Load, pool_classes
from tracemerge.attribute.fit.covariance import ErrorModel, Pools, indicator
from tracemerge.attribute.fit.evidence import Evidence
from tracemerge.attribute.fit.regression import Posterior, inflation
from tracemerge.model.columns.blocks import in_threads
from tracemerge.model.columns.intervals import binned_occupancy
from tracemerge.model.columns.tables import NONE, Floats, Ints, group_ids, take
from tracemerge.model.gaussian import Gaussian
from tracemerge.response import Response
from tracemerge.response.signal import FEW_READINGS

_STEP_S, _BLOCK_S = 0.01, 300  # the grid on which occupancy is lagged, and how much of it is held at once


@dataclass(frozen=True)
class AfterEffect:
    """What the readings say of the sources' watts, under one assumption about how long an after-effect lasts.

    A source's watts are what it adds once it has run for long. Their log-likelihood is `pull`·a − a·`information`·a/2.
    """

    information: Floats
    pull: Floats
    absorbed: Floats  # the fit's unknowns by sources: how far a watt of after-effect has moved each
    received: Floats  # the fit's columns by sources: how much of that watt each really drew


@dataclass(frozen=True)
class Belief:
    """What is known of the sources' watts before the run's readings."""

    watts: Floats
    covariance: Floats
    assumed: Floats  # the part of `covariance` that rests on no measurement
    from_long_bursts: bool = False


@dataclass(frozen=True)
class InducedModel:
    """What each of one sensor's classes makes the device draw at other times."""

    errors: ErrorModel
    source: Ints  # by class
    prior: Floats  # the covariance of the sources' watts before any reading or replay
    belief: Belief
    pools: Pools  # the names that share a source
    effects: tuple[AfterEffect, ...]  # for each of INDUCED_LAGS_S

    def of_rows(self, fractions: sparse.csr_array) -> Floats:
        """Compute five figures for rows that each hold these fractions of each class's time.

        They are the induced joules; their variance from noise; their shared standard deviation; the part of that which
        is only assumed; and the prior's standard deviation before any reading or replay.
        """
        times = sparse.csr_array(fractions @ sparse.diags_array(self.errors.class_time))
        caused, gradient = (times @ indicator(self.source).T).toarray(), fractions @ self.errors.sensitivity
        figures, belief = [], self.belief
        for effect in self.effects:
            net_s = caused - gradient @ effect.absorbed
            # How far each row still hangs on the belief. A replay's covariance may have no inverse.
            kept = Gaussian(belief.watts, belief.covariance).prior_influence(effect.information)
            kept_s, watts = net_s @ kept, kept @ (belief.watts + belief.covariance @ effect.pull)
            # With a replay, `energy_j` rests on short bursts, which show little after-effect. So it may hold more or
            # less of the after-effects than the row really drew. That cancels in `energy_j + induced_j`, and is an
            # error of `induced_j` alone.
            due_s = caused - gradient[:, : len(effect.received)] @ effect.received
            misplaced_s = due_s / (1 - parameters.INDUCED_IN_BURST) - net_s
            spreads = (
                (kept_s @ belief.covariance, effect.information),
                (kept_s, belief.covariance),
                (kept_s, belief.assumed),
                (net_s, self.prior),
                (
                    misplaced_s if belief.from_long_bursts else np.zeros_like(net_s),
                    kept @ belief.covariance + np.outer(watts, watts),
                ),
            )
            variances = (np.sum(seconds @ spread * seconds, 1) for seconds, spread in spreads)
            figures.append([net_s @ watts, *variances])
        joules, noise, shared, left, prior, misplaced = np.mean(figures, axis=0)
        # Where the fit hardly tells classes apart, it can absorb far more than they cause, which is no measure of them.
        prior = np.minimum(prior, np.sum(caused @ self.prior * caused, 1))
        pooled, between_lags = self.errors.pooling_variance(times, self.pools), np.var(figures, axis=0)[0]
        deviations = np.sqrt(np.maximum(np.array([shared + between_lags + misplaced, left, prior]) + pooled, 0))
        return np.column_stack([joules, np.maximum(noise, 0), *deviations])

    def with_evidence(self, posterior: Posterior, replayed: Evidence | None) -> "InducedModel":
        """Carry the run's own model over to the fit that had evidence as its prior, and add a replay's long bursts.

        Evidence that is a little off would pass for an after-effect, so what the readings say of those stays.
        But where the evidence holds a power, that fit has absorbed less of them.
        """
        free = np.eye(len(posterior.covariance)) - posterior.covariance @ posterior.prior_precision
        effects = tuple(replace(one, absorbed=free @ one.absorbed) for one in self.effects)
        if not replayed or not (after := replayed.after):
            return replace(self, effects=effects)
        time_s, known = self.errors.class_time + 1e-15, replayed.group != NONE
        shares = np.zeros((len(self.prior), len(after.watts)))  # sources by groups
        np.add.at(shares, (self.source[known], replayed.group[known]), time_s[known])
        shares /= np.bincount(self.source, time_s)[:, None]
        rest = 1 - shares.sum(axis=1)
        unknown = self.prior * np.outer(rest, rest)
        covariance, assumed = (unknown + shares @ spread @ shares.T for spread in (after.covariance, after.assumed))
        belief = Belief(shares @ after.watts, covariance, assumed, from_long_bursts=True)
        return replace(self, effects=effects, belief=belief)


def fit_induced(model: PowerModel, load: Load, errors: ErrorModel) -> InducedModel | None:
    """Fit the after-effects of device work, unless the readings are too few or too far apart to show any."""
    if model.idle.usable.sum() < FEW_READINGS or model.signal.period_s > parameters.INDUCED_PERIOD_S:
        return None
    sources = _sources(load)
    name_sd_w, own_sd_w = np.multiply(parameters.INDUCED_SD_W, model.prior.scale)
    prior = name_sd_w**2 * (sources.name[:, None] == sources.name) + own_sd_w**2 * np.eye(sources.count)
    regressions = [_Regression(model, sources.count) for _ in parameters.INDUCED_LAGS_S]
    for rows, by_lag, crosses in _lagged_occupancy(model, load, sources):
        for regression, columns, cross in zip(regressions, by_lag, crosses, strict=True):
            regression.add(rows, columns, cross)
    effects = tuple(regression.solve(Gaussian(np.zeros(sources.count), prior)) for regression in regressions)
    member, first = group_ids(sources.of_class, load.name)
    pools, belief = Pools(member, sources.of_class[first], name_sd_w), Belief(np.zeros(sources.count), prior, prior)
    return InducedModel(errors, sources.of_class, prior, belief, pools, effects)


def _sources(load: Load) -> Columns:
    """Make a source of each name in each region, and pool those with the least time."""
    group, first = group_ids(load.name, load.region)
    start, end = np.zeros(len(group)), load.class_time  # one interval for each class stands for all its calls
    grouped = replace(load, start=start, end=end, class_id=group, name=load.name[first], region=load.region[first])
    columns = pool_classes(grouped, parameters.INDUCED_BUDGETS)
    return Columns(columns.of_class[group], columns.name)


class _Block(NamedTuple):
    """Some of the fitted readings. The lists have an entry for each lag."""

    rows: slice
    occupancy: list[Floats]  # of the sources, through the lag and as the sensor sees it
    crosses: list[Floats]  # XᵀWZ, as `_Regression` names it


def _lagged_occupancy(model: PowerModel, load: Load, sources: Columns) -> Iterator[_Block]:
    """Go through the fitted readings a block at a time, on all cores."""
    signal, lags, posterior = model.signal, parameters.INDUCED_LAGS_S, model.posterior
    response = replace(model.response, window_s=model.response.window_s if signal.opens is None else signal.period_s)
    times = signal.times[model.idle.usable] - response.delay_s
    firsts = np.unique((times - times[0]) // _BLOCK_S, return_index=True)[1]

    def block(rows: slice) -> _Block:
        since, until = times[rows][0] - response.memory_s - 7 * max(lags), times[rows][-1] + 2 * _STEP_S
        near = slice(np.argmax(load.end > since), np.searchsorted(load.start, until))
        intervals = load.start[near], load.end[near], take(sources.of_class, load.class_id[near])
        shape = int((until - since) / _STEP_S) + 1, sources.count
        seen = response.smooth(binned_occupancy(*intervals, since, _STEP_S, shape), _STEP_S)
        late, whole = np.modf((times[rows] - since) / _STEP_S - 0.5)
        at, by_lag = whole.astype(np.int64), (Response(lag_s=lag_s).smooth(seen, _STEP_S) for lag_s in lags)
        columns = [lagged[at] + late[:, None] * (lagged[at + 1] - lagged[at]) for lagged in by_lag]
        crosses = posterior.design[rows].T @ (np.hstack(columns) * posterior.weights[rows, None])
        return _Block(rows, columns, np.hsplit(crosses, len(lags)))

    return in_threads(block, map(slice, firsts, [*firsts[1:], len(times)]))


class _Regression:
    """Regresses a fit's residuals r on more columns Z, block by block, as if they had been part of its design X."""

    def __init__(self, model: PowerModel, count: int) -> None:
        self._posterior, self._residuals = model.posterior, model.residual_w[model.idle.usable]
        self._gram, self._pull = np.zeros((count, count)), np.zeros(count)  # ZᵀWZ and ZᵀWr
        self._cross = np.zeros((len(model.posterior.covariance), count))  # XᵀWZ
        self._columns = model.design.columns.count
        self._longest = slice(0), np.zeros((0, count))

    def add(self, rows: slice, columns: Floats, cross: Floats) -> None:
        weighted = columns * self._posterior.weights[rows, None]
        self._gram += columns.T @ weighted
        self._cross += cross
        self._pull += self._residuals[rows] @ weighted
        self._longest = max(self._longest, (rows, columns), key=lambda block: len(block[1]))

    def solve(self, prior: Gaussian) -> AfterEffect:
        """Solve twice: the fit took the after-effect for slow noise, so the noise is estimated again without it."""
        posterior, (rows, columns) = self._posterior, self._longest
        absorbed, scale = posterior.covariance @ self._cross, np.sqrt(posterior.weights[rows])
        gram, before = self._gram - self._cross.T @ absorbed, self._residuals[rows] * scale
        watts = prior.condition_on_information(gram / posterior.inflation, self._pull / posterior.inflation).mean
        after = before - (columns @ watts - posterior.design[rows] @ (absorbed @ watts)) * scale
        noise = posterior.inflation * inflation(after) / inflation(before) * (after @ after + 1) / (before @ before + 1)
        occupied = np.maximum(posterior.weights @ posterior.design, 1e-30)[: self._columns, None]
        return AfterEffect(gram / noise, self._pull / noise, absorbed, self._cross[: self._columns] / occupied)
