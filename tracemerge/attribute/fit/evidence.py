"""Join outside evidence on kernels' power, from a replay or a learned prior, with the run's own readings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import PowerModel, parameters
from tracemerge.attribute.fit.classes import Load
from tracemerge.attribute.fit.covariance import covariances, indicator, response_shifts
from tracemerge.attribute.fit.regression import Posterior, gram_of
from tracemerge.model.columns.tables import NONE, Floats, Ints
from tracemerge.model.confidence import RESOLVED, Z95
from tracemerge.model.gaussian import Gaussian


@dataclass(frozen=True)
class AfterEvidence:
    """What long bursts show of the after-effects of the groups of an Evidence."""

    watts: Floats
    covariance: Floats
    assumed: Floats  # the part of `covariance` that rests on no burst


@dataclass(frozen=True)
class Evidence:
    """What is known beforehand of some classes' power: a Gaussian over groups of classes."""

    group: Ints  # by class, or NONE
    excess: Gaussian  # by group: watts above idle
    own_sd_w: Floats  # by group: of one class about it
    idle: Gaussian | None = None  # the idle power
    after: AfterEvidence | None = None


def unresolved_share(model: PowerModel, load: Load) -> float:
    """Find the share of the work's time that is of kernels whose power the fit does not know to 10%."""
    columns, posterior = model.design.columns, model.posterior
    time_s = np.bincount(columns.of_class, load.class_time, columns.count) + 1e-15
    by_name = indicator(columns.name, values=time_s).toarray()
    name_s = by_name.sum(axis=1)
    gradient = np.zeros((len(by_name), len(posterior.covariance)))
    gradient[:, : columns.count] = by_name / name_s[:, None]
    gradient[:, len(posterior.coefficients)] = 1 / load.devices
    watts = gradient[:, : columns.count] @ posterior.coefficients[: columns.count] + posterior.idle_w / load.devices
    variance = np.sum(gradient @ sum(covariances(model)) * gradient, axis=1)
    return float(name_s[Z95**2 * variance > (RESOLVED * watts) ** 2].sum() / name_s.sum())


def with_evidence(
    model: PowerModel, load: Load, replayed: Evidence | None, expected: Evidence | None
) -> tuple[PowerModel, float]:
    """Solve a fit again with the evidence as its prior, and give the share of the time that `expected` was used for.

    No class may have both sorts. What is expected is dropped if the readings contradict most of it.

    The fit weighs readings as if their errors were independent, and widens its bounds afterwards. Against evidence they
    would then pull too hard, so the evidence is weighted up by the same factor. The bounds use its true covariance.
    """
    if not replayed and not expected:
        return model, 0.0
    posterior, count = model.posterior, model.design.columns.count
    sources = [(evidence, _shares(model, load, evidence)) for evidence in (replayed, expected) if evidence]
    others = _other_unknowns(model, replayed)
    true, weighted = (_columns_prior(model, sources, weight) for weight in (1, posterior.inflation))
    information, score = _likelihood(model, np.append(weighted.mean, others.mean), fits_response=bool(replayed))

    def solve(freed: Floats | float) -> Posterior:
        before = Gaussian(weighted.mean, weighted.covariance + freed).joined(others)
        after = before.updated(information, score)
        values, idle = after.likeliest_above(model.prior.least_excess_w, count), len(posterior.coefficients)
        prior_error, held = before.precision.copy(), before.precision[:count, :count]
        prior_error[:count, :count] = held @ (true.covariance + freed) @ held
        return replace(
            posterior,
            coefficients=values[:idle],
            idle_w=max(float(values[idle]), 0.0),
            drift=values[idle + 1 :],
            covariance=after.covariance,
            prior_precision=before.precision,
            prior_error=prior_error,
            fits_response=bool(replayed),
        )

    informed, freed = replace(model, posterior=solve(0)), np.zeros((count, count))
    if not expected:
        return informed, 0.0
    resting = sources[-1][1].sum(axis=1)  # how much of each column rests on what is expected
    # A kernel may be unlike its kind, and one column, such as a first call, unlike the rest of its kernel.
    tested = np.vstack([indicator(model.design.columns.name, values=resting).toarray(), np.diag(resting)])
    tested = np.unique(tested[tested.any(axis=1)], axis=0)
    for _ in range(parameters.CONFLICT_ROUNDS):
        if (more := _freed(informed, weighted.mean, tested)) is None:
            break
        freed = freed + more
        informed = replace(model, posterior=solve(freed))
    time_s = np.bincount(model.design.columns.of_class, load.class_time, count)
    if time_s @ (np.diag(freed) > 0) > time_s.sum() / 2:
        return with_evidence(model, load, replayed, None)
    return informed, float(load.class_time[expected.group != NONE].sum() / time_s.sum())


def _likelihood(model: PowerModel, mean: Floats, fits_response: bool) -> tuple[Floats, Floats]:
    """Sum up the readings as `Gaussian.updated` takes them, about a prior with this mean.

    Beside a replay, the errors of the sensor's response are fitted too, or readings that hang on them would outweigh
    it. A weaker prior cannot hold them in place: in a periodic program they would then take up every misfit.
    """
    posterior, usable = model.posterior, model.idle.usable
    design, weights = posterior.design, posterior.weights
    residual_w = model.signal.watts[usable] - design @ mean
    information, score = gram_of(weights, design), design.T @ (weights * residual_w)
    if not fits_response:
        return information, score
    # What they do to the readings depends on the powers, which the replay knows better than the fit.
    believed = replace(model, posterior=replace(posterior, coefficients=mean[: len(posterior.coefficients)]))
    changes = np.array(believed.response_changes)[:, usable]
    # They are marginalised by Woodbury's identity.
    weighted = changes * weights
    cross = design.T @ weighted.T
    inner = np.linalg.inv(posterior.inflation * np.eye(len(changes)) + weighted @ changes.T)
    return information - cross @ inner @ cross.T, score - cross @ inner @ (weighted @ residual_w)


def _shares(model: PowerModel, load: Load, evidence: Evidence) -> sparse.csr_array:
    """Build the matrix of the share of each column's time that each of the evidence's groups has."""
    of_class, time_s = model.design.columns.of_class, load.class_time + 1e-15
    known = np.flatnonzero(evidence.group != NONE)
    share = time_s[known] / np.bincount(of_class, time_s)[of_class[known]]
    shape = model.design.columns.count, len(evidence.excess.mean)
    return sparse.csr_array((share, (of_class[known], evidence.group[known])), shape)


def _columns_prior(model: PowerModel, sources: Sequence[tuple[Evidence, sparse.csr_array]], weight: float) -> Gaussian:
    """Give each column the evidence on its classes, by their shares of its time, and the vague prior for the rest."""
    vague, left = model.prior.of_columns(), 1 - sum(shares.sum(axis=1) for _, shares in sources)
    mean, covariance = vague.mean * left, vague.covariance * np.outer(left, left)
    for evidence, shares in sources:
        known, own = evidence.excess.mapped(shares), np.diag(shares.power(2) @ evidence.own_sd_w**2)
        mean, covariance = mean + known.mean, covariance + (known.covariance + own) / weight
    return Gaussian(mean, covariance)


def _other_unknowns(model: PowerModel, replayed: Evidence | None) -> Gaussian:
    """Give the prior of the shapes, the idle power and the drift: as in the fit, with a replay's idle power added."""
    prior, steady = model.prior, len(model.posterior.coefficients) + 1
    if replayed and replayed.idle:
        idle = Gaussian.independent(np.array([prior.idle_w]), prior.idle_sd_w)
        idle = idle.observed(np.array([0]), replayed.idle.mean, replayed.idle.covariance)
        prior = replace(prior, idle_w=float(idle.mean[0]), idle_sd_w=float(idle.sd[0]))
    drift_sd = np.diag(model.posterior.prior_precision)[steady:] ** -0.5
    return prior.of_shapes_and_idle().joined(Gaussian.independent(np.zeros(len(drift_sd)), drift_sd))


def _freed(model: PowerModel, expected_w: Floats, tested: Floats) -> Floats | None:
    """Test whether the readings contradict what is expected of a kernel. If so, give the covariance that frees it.

    `tested` has a row for each kernel or part of one: how much each column rests on its expectation. This is the score
    test for one more unknown, the distance from that. Kernels that always run together fail it alike, and are all
    freed, since any of them may be the odd one.
    """
    posterior, count = model.posterior, len(expected_w)
    pulled = tested @ posterior.prior_precision[:count]  # the score, as a function of the estimate
    score = pulled[:, :count] @ (posterior.coefficients[:count] - expected_w)
    # The estimate moves from the prior's mean by what the readings let through of its error, and by their own errors.
    moved = pulled @ posterior.covariance
    passed = np.pad(tested, ((0, 0), (0, moved.shape[1] - count))) - moved
    variance = np.sum(passed @ posterior.prior_error * passed, axis=1)
    variance += posterior.inflation * np.sum(moved * (pulled - moved @ posterior.prior_precision), axis=1)
    variance += np.sum((pulled @ response_shifts(model).T) ** 2, axis=1)
    deviations = np.abs(score) / np.sqrt(np.maximum(variance, 1e-30))
    if deviations.max(initial=0) < parameters.CONFLICT_SD:
        return None
    distance_w = np.abs(score) / np.maximum(np.sum(passed * pulled, axis=1), 1e-30)
    suspects = deviations >= 0.8 * deviations.max()
    freed = tested[suspects] * np.minimum(distance_w, model.prior.peak_w / 2)[suspects, None]
    return np.asarray(freed.T @ freed)
