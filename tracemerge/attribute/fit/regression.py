"""Regress readings on occupancy: ridge regression under a hierarchical Gaussian prior, with Huber weights.

The unknowns are, in order: each column's power above idle, the shapes within calls, the idle power, and the relative
drift at each knot. The first two kinds are the design's coefficients.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import parameters
from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.gaussian import Gaussian, solve_non_negative

_DENSE_CELLS = 1 << 19
_SPARSE_SHARE = 0.08  # of the columns. If readings touch fewer, a sparse product is quicker


@dataclass(frozen=True)
class Prior:
    """The vague Gaussian prior of all unknowns but the drift, which treats every kernel alike."""

    name: Ints  # by column: the number of its kernel's name
    idle_w: float
    idle_sd_w: float
    mean_excess_w: float  # every column's prior mean, above idle
    least_excess_w: float  # the lower limit on a column's power above idle, which is negative
    scale: float  # a factor on the constants in parameters.py that are in watts, for a device of this size
    shapes: int = 0  # how many unknowns are shapes within calls
    peak_w: float = 0  # the most that the device is taken to draw

    def for_columns(self) -> Gaussian:
        """Give the columns' prior, in three levels: all kernels together, each name, and each column of a name."""
        shared = (self.name[:, None] == self.name) + 1.0
        covariance = parameters.CLASS_SD_W**2 * np.eye(len(self.name)) + parameters.NAME_SD_W**2 * shared
        return Gaussian(np.full(len(self.name), self.mean_excess_w), covariance * self.scale**2)

    def for_shapes_and_idle(self) -> Gaussian:
        """Give the prior of the shapes, which are in standard deviations, and of the idle power."""
        mean, sd = np.append(np.zeros(self.shapes), self.idle_w), np.append(np.ones(self.shapes), self.idle_sd_w)
        return Gaussian.independent(mean, sd)

    def gaussian(self) -> Gaussian:
        return self.for_columns().concatenate(self.for_shapes_and_idle())


@dataclass(frozen=True)
class Posterior:
    """The solution, and all that is needed to say how sure it is."""

    coefficients: Floats
    idle_w: float
    drift: Floats
    design: sparse.csr_array  # readings by all unknowns
    weights: Floats  # by reading
    covariance: Floats  # of all unknowns, were the residuals independent
    prior_precision: Floats  # Λ, the weight that the prior was given
    prior_error: Floats  # ΛΣΛ, where Σ is the prior's true covariance. It is Λ unless evidence was weighted up
    inflation: float  # of variances, for the residuals' autocorrelation
    noise_w: float
    fits_response: bool = False  # `covariance` allows for the errors of the sensor's response

    @property
    def unknowns(self) -> Floats:
        """Give all the unknowns, in the order of `covariance`."""
        return np.concatenate([self.coefficients, [self.idle_w], self.drift])

    def shift(self, change_w: Floats) -> Floats:
        """Compute how the unknowns would move if the readings changed by this much."""
        return np.asarray(self.covariance @ (self.design.T @ (self.weights * change_w)))


def solve(matrix: sparse.csr_array, watts: Floats, knots: sparse.csr_array, slope_w: Floats, prior: Prior) -> Posterior:
    """Fit by iteratively reweighted least squares. Each round estimates the noise and the drift's spread anew.

    `knots` interpolates drift to the readings. `slope_w` is how fast each reading changes, which timing errors scale.
    """
    idle_at, knot_count = matrix.shape[1], knots.shape[1]  # the idle power's position among the unknowns
    # The steady part of the design is all but the drift. Its last column, of ones, is the idle power's.
    steady = sparse.csr_array(sparse.hstack([matrix, sparse.csr_array(np.ones((len(watts), 1)))], format="csr"))
    del matrix  # the largest thing that a long run's fit holds
    steady_prior = prior.gaussian()
    drifting = np.repeat([True, False, True], [len(prior.name), prior.shapes, 1])  # all unknowns but the shapes
    guess_w = max(parameters.NOISE_GUESS * (prior.idle_w + prior.mean_excess_w), 1e-3)
    level_w, drift_sd, next_weights = watts, parameters.DRIFT_SD[0], np.full(len(watts), guess_w**-2)
    from_prior_w = watts - steady @ steady_prior.mean
    for _ in range(parameters.ROUNDS):
        weights = next_weights
        # Drift multiplies the power. Applied to the level that the last round fitted, it is linear.
        drift = sparse.csr_array(sparse.diags_array(level_w) @ knots)
        before = steady_prior.concatenate(Gaussian.independent(np.zeros(knot_count), drift_sd))
        gram = gram_matrix(weights, steady, drift)
        score = np.append(steady.T @ (weights * from_prior_w), drift.T @ (weights * from_prior_w))
        after = before.condition_on_information(gram, score)
        values, covariance = after.mean, after.covariance
        residuals = watts - steady @ values[: idle_at + 1] - drift @ values[idle_at + 1 :]
        level_w = np.maximum(steady @ (values[: idle_at + 1] * drifting), 0)
        freedom = max(len(watts) - float(np.sum(covariance * gram)), 0)  # the residuals' degrees of freedom
        variance = _noise_variance(residuals, level_w - values[idle_at], slope_w, freedom, guess_w)
        huber = np.minimum(1, parameters.HUBER_SD * np.sqrt(variance) / np.maximum(np.abs(residuals), 1e-12))
        next_weights = huber / variance
        drift_variance = (values**2 + np.diag(covariance))[idle_at + 1 :].mean()
        drift_sd = float(np.clip(np.sqrt(drift_variance), *parameters.DRIFT_SD))
    values = after.likeliest_above(prior.least_excess_w, len(prior.name))
    return Posterior(
        coefficients=values[:idle_at],
        idle_w=max(float(values[idle_at]), 0.0),
        drift=values[idle_at + 1 :],
        design=sparse.csr_array(sparse.hstack([steady, drift], format="csr")),
        weights=weights,
        covariance=covariance,
        prior_precision=before.precision,
        prior_error=before.precision,
        inflation=inflation(residuals * weights**0.5),
        noise_w=float(np.sqrt(variance.mean())) if len(watts) else guess_w,
    )


def gram_matrix(weights: Floats, *parts: sparse.csr_array) -> Floats:
    """Compute XᵀWX, where X is these parts side by side.

    Where each reading touches many columns, its neighbours touch the same. So a block of readings is then multiplied
    as a dense matrix of only those.
    """
    columns = sum(part.shape[1] for part in parts)
    touched = sum(np.diff(part.indptr).astype(float) for part in parts)
    if np.sum(touched**2) < len(weights) * (_SPARSE_SHARE * columns) ** 2:
        whole = sparse.hstack(parts, format="csr")
        return np.asarray((whole.T @ (sparse.diags_array(weights) @ whole)).toarray())

    def block_gram(rows: slice) -> tuple[Ints, Floats]:
        dense = np.hstack([part[rows].toarray() for part in parts])
        used = np.flatnonzero(dense.any(axis=0))
        dense = dense if len(used) == columns else dense[:, used]
        dense *= np.sqrt(weights[rows, None])
        return used, dense.T @ dense

    total = np.zeros((columns, columns))
    for used, gram in in_threads(block_gram, blocks(len(weights), max(_DENSE_CELLS // columns, 1))):
        total[np.ix_(used, used)] += gram
    return total


def _noise_variance(residuals: Floats, excess_w: Floats, slope_w: Floats, freedom: float, guess_w: float) -> Floats:
    """Estimate each reading's variance: a constant, a part that grows with load, and one from timing errors."""
    count, squares = len(residuals), residuals**2
    typical = np.full(count, squares.sum() / max(count, 1))
    if freedom > parameters.VARIANCE_MODEL_FREEDOM:
        terms = np.column_stack([np.ones(count), excess_w**2, slope_w**2])
        terms /= np.maximum(terms.mean(axis=0), 1e-12)
        capped = np.minimum(squares, np.quantile(squares, parameters.WINSOR_QUANTILE, method="lower"))
        typical = terms @ solve_non_negative(terms.T @ terms + 1e-6 * np.eye(3), terms.T @ capped)
        typical += parameters.CONSTANT_VARIANCE * (capped.mean() - typical)  # so that no reading weighs without limit
    # With few readings to spare the residuals say little, and the guess stands in.
    return np.asarray((typical * count + guess_w**2) / (freedom + 1))


def inflation(residuals: Floats) -> float:
    """Estimate the factor by which autocorrelation raises a mean's variance, by Geyer's initial positive sequence."""
    power, total = float(residuals @ residuals), 1.0
    for lag in range(1, min(len(residuals) // 4, parameters.MOST_LAGS), 2):
        pair = float(residuals[lag:] @ residuals[:-lag] + residuals[lag + 1 :] @ residuals[: -lag - 1])
        if pair <= 0:
            break
        total += 2 * pair / power
    return total
