"""Join outside evidence on kernels' power with the run's own readings.

A first fit knows only the readings, under a vague prior, so it cannot tell apart kernels that always run together.
Here it is solved again with a better prior, from either or both of two sources: `replayed` is what a replay measured
of these very kernels, and `expected` is what the learned prior predicts from similar ones. A prediction can be wrong,
so its variance is widened wherever the readings contradict it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.classes import Load
from tracemerge.attribute.fit.covariance import covariances, indicator, response_shifts
from tracemerge.attribute.fit.regression import gram_matrix
from tracemerge.model.columns.tables import NONE, Floats, Ints
from tracemerge.model.confidence import RESOLVED, Z95
from tracemerge.model.gaussian import Gaussian


@dataclass(frozen=True)
class AfterEvidence:
    """What a replay's long bursts show of after-effects, for each group of an Evidence. Only induced.py uses it."""

    watts: Floats
    covariance: Floats
    assumed: Floats  # the part of `covariance` that is assumed, and that no burst measured


@dataclass(frozen=True)
class Evidence:
    """What is known beforehand of some classes' power. It is known by group, such as one kernel in all its regions."""

    group: Ints  # by class: its group, or NONE if nothing is known of it
    excess: Gaussian  # by group: watts above idle
    own_sd_w: Floats  # by group: how far one of its classes may lie from the group's power
    idle: Gaussian | None = None  # the idle power
    after: AfterEvidence | None = None


def unresolved_share(model: PowerModel, load: Load) -> float:
    """Find the share of the work's time that goes to kernels whose power the fit does not know to 10%."""
    columns, posterior = model.design.columns, model.posterior
    time_s = np.bincount(columns.of_class, load.class_time, columns.count) + 1e-15
    by_name = indicator(columns.name, values=time_s).toarray()
    name_s = by_name.sum(axis=1)
    # A kernel's power is the mean of its columns, by time, plus one device's idle power.
    gradient = np.zeros((len(by_name), len(posterior.covariance)))
    gradient[:, : columns.count] = by_name / name_s[:, None]
    gradient[:, len(posterior.coefficients)] = 1 / load.devices
    watts = gradient[:, : columns.count] @ posterior.coefficients[: columns.count] + posterior.idle_w / load.devices
    variance = np.sum(gradient @ sum(covariances(model)) * gradient, axis=1)
    return float(name_s[Z95**2 * variance > (RESOLVED * watts) ** 2].sum() / name_s.sum())


def with_evidence(
    model: PowerModel, load: Load, replayed: Evidence | None, expected: Evidence | None
) -> tuple[PowerModel, float]:
    """Solve a fit again with the evidence as its prior. Also give the share of the work's time that `expected` covers.

    No class may be in a group of both. `expected` is dropped if the readings contradict it for most of the time.
    """
    if not replayed and not expected:
        return model, 0.0
    refit = _Refit(model, load, replayed, expected)
    if not expected:
        return refit.solve(widening=0), 0.0
    informed, widening = _solve_and_widen(refit, _group_shares(model, load, expected).sum(axis=1))
    time_s = np.bincount(model.design.columns.of_class, load.class_time, model.design.columns.count)
    contradicted_s = time_s @ (np.diag(widening) > 0)
    if contradicted_s > time_s.sum() / 2:
        return with_evidence(model, load, replayed, None)
    return informed, float(load.class_time[expected.group != NONE].sum() / time_s.sum())


class _Refit:
    """A fit's readings and its new prior, prepared once so that solving several times is cheap.

    The fit weighs readings as if their errors were independent, and multiplies its variances by `inflation` afterwards.
    Against evidence the readings would then pull too hard, so the evidence is weighted up by the same factor.
    The bounds use its true covariance.
    """

    def __init__(self, model: PowerModel, load: Load, replayed: Evidence | None, expected: Evidence | None) -> None:
        self.model, self._fits_response = model, replayed is not None
        sources = [(evidence, _group_shares(model, load, evidence)) for evidence in (replayed, expected) if evidence]
        self.columns = _columns_prior(model, sources, weight=model.posterior.inflation)
        self._true_covariance = _columns_prior(model, sources, weight=1).covariance
        self._others = _others_prior(model, replayed)
        mean = np.append(self.columns.mean, self._others.mean)
        self._information, self._score = _likelihood(model, mean, self._fits_response)

    def solve(self, widening: Floats | float) -> PowerModel:
        """Solve with `widening` added to the covariance of the columns' prior."""
        model, count = self.model, self.model.design.columns.count
        before = Gaussian(self.columns.mean, self.columns.covariance + widening).concatenate(self._others)
        after = before.condition_on_information(self._information, self._score)
        values = after.likeliest_above(model.prior.least_excess_w, count)
        prior_error, precision = before.precision.copy(), before.precision[:count, :count]
        prior_error[:count, :count] = precision @ (self._true_covariance + widening) @ precision
        idle_at = len(model.posterior.coefficients)
        posterior = replace(
            model.posterior,
            coefficients=values[:idle_at],
            idle_w=max(float(values[idle_at]), 0.0),
            drift=values[idle_at + 1 :],
            covariance=after.covariance,
            prior_precision=before.precision,
            prior_error=prior_error,
            fits_response=self._fits_response,
        )
        return replace(model, posterior=posterior)


def _solve_and_widen(refit: _Refit, expected_share: Floats) -> tuple[PowerModel, Floats]:
    """Solve, widen the prior where the readings contradict it, and repeat. Return the fit and all the widening.

    `expected_share` is, by column, the share of its time whose prior is the learned one.
    """
    # A kernel may be unlike its kind, and one column, such as a first call, unlike the rest of its kernel.
    by_kernel = indicator(refit.model.design.columns.name, values=expected_share).toarray()
    tested = np.vstack([by_kernel, np.diag(expected_share)])
    tested = np.unique(tested[tested.any(axis=1)], axis=0)
    informed, widening = refit.solve(widening=0), np.zeros_like(refit.columns.covariance)
    for _ in range(parameters.CONFLICT_ROUNDS):
        if (more := _conflict_covariance(informed, refit.columns.mean, tested)) is None:
            break
        widening = widening + more
        informed = refit.solve(widening)
    return informed, widening


def _likelihood(model: PowerModel, mean: Floats, fits_response: bool) -> tuple[Floats, Floats]:
    """Give the readings' information and score, for `Gaussian.condition_on_information` on a prior with this mean.

    With `fits_response`, the errors of the sensor's delay and smoothing are two more unknowns. A replay needs that, or
    readings that depend on those would outweigh it. The learned prior alone is too weak for it: in a periodic program
    the two would absorb every misfit.
    """
    posterior, usable = model.posterior, model.idle.usable
    design, weights = posterior.design, posterior.weights
    residual_w = model.signal.watts[usable] - design @ mean
    information, score = gram_matrix(weights, design), design.T @ (weights * residual_w)
    if not fits_response:
        return information, score
    # What those two errors do to the readings depends on the powers, which the replay knows better than the fit.
    believed = replace(model, posterior=replace(posterior, coefficients=mean[: len(posterior.coefficients)]))
    changes = np.array(believed.response_changes)[:, usable]
    # The two unknowns are marginalised out by Woodbury's identity.
    weighted = changes * weights
    cross = design.T @ weighted.T
    inner = np.linalg.inv(posterior.inflation * np.eye(len(changes)) + weighted @ changes.T)
    return information - cross @ inner @ cross.T, score - cross @ inner @ (weighted @ residual_w)


def _group_shares(model: PowerModel, load: Load, evidence: Evidence) -> sparse.csr_array:
    """Build the matrix of the fit's columns by the evidence's groups: each group's share of each column's time."""
    of_class, time_s = model.design.columns.of_class, load.class_time + 1e-15
    known = np.flatnonzero(evidence.group != NONE)
    share = time_s[known] / np.bincount(of_class, time_s)[of_class[known]]
    shape = model.design.columns.count, len(evidence.excess.mean)
    return sparse.csr_array((share, (of_class[known], evidence.group[known])), shape)


def _columns_prior(model: PowerModel, sources: Sequence[tuple[Evidence, sparse.csr_array]], weight: float) -> Gaussian:
    """Give each column the evidence on its classes, by their shares of its time, and the vague prior for the rest.

    Each source comes with its `_group_shares`. Its covariance is divided by `weight`.
    """
    vague, rest = model.prior.for_columns(), 1 - sum(shares.sum(axis=1) for _, shares in sources)
    mean, covariance = vague.mean * rest, vague.covariance * np.outer(rest, rest)
    for evidence, shares in sources:
        known, own = evidence.excess.transform(shares), np.diag(shares.power(2) @ evidence.own_sd_w**2)
        mean, covariance = mean + known.mean, covariance + (known.covariance + own) / weight
    return Gaussian(mean, covariance)


def _others_prior(model: PowerModel, replayed: Evidence | None) -> Gaussian:
    """Give the prior of the shapes, the idle power and the drift: as in the fit, with a replay's idle power added."""
    prior, drift_at = model.prior, len(model.posterior.coefficients) + 1
    if replayed and replayed.idle:
        idle = Gaussian.independent(np.array([prior.idle_w]), prior.idle_sd_w)
        idle = idle.condition_on_values(np.array([0]), replayed.idle.mean, replayed.idle.covariance)
        prior = replace(prior, idle_w=float(idle.mean[0]), idle_sd_w=float(idle.sd[0]))
    drift_sd = np.diag(model.posterior.prior_precision)[drift_at:] ** -0.5
    return prior.for_shapes_and_idle().concatenate(Gaussian.independent(np.zeros(len(drift_sd)), drift_sd))


def _conflict_covariance(model: PowerModel, expected_w: Floats, tested: Floats) -> Floats | None:
    """Test whether the readings contradict the learned prior, and if so give the covariance to add to it.

    Each row of `tested` is one hypothesis: that these columns, in these proportions, lie some distance from their
    prior mean `expected_w`. This is the score test for that distance. A row that fails gets its square as a variance.
    Kernels that always run together fail alike, and all get it, since any of them may be the odd one.
    """
    posterior, count = model.posterior, len(expected_w)
    by_estimate = tested @ posterior.prior_precision[:count]  # the score's derivative by the estimate
    score = by_estimate[:, :count] @ (posterior.coefficients[:count] - expected_w)
    # Of a watt of distance, the estimate keeps the part `hidden` as an error, and the readings correct the rest.
    hidden = by_estimate @ posterior.covariance
    shown = np.pad(tested, ((0, 0), (0, hidden.shape[1] - count))) - hidden
    # The score's variance comes from the prior's error, the readings' noise, and the sensor's response.
    variance = np.sum(shown @ posterior.prior_error * shown, axis=1)
    variance += posterior.inflation * np.sum(hidden * (by_estimate - hidden @ posterior.prior_precision), axis=1)
    variance += np.sum((by_estimate @ response_shifts(model).T) ** 2, axis=1)
    deviations = np.abs(score) / np.sqrt(np.maximum(variance, 1e-30))
    if deviations.max(initial=0) < parameters.CONFLICT_SD:
        return None
    distance_w = np.abs(score) / np.maximum(np.sum(shown * by_estimate, axis=1), 1e-30)
    suspects = deviations >= 0.8 * deviations.max()
    offsets_w = tested[suspects] * np.minimum(distance_w, model.prior.peak_w / 2)[suspects, None]
    return np.asarray(offsets_w.T @ offsets_w)
