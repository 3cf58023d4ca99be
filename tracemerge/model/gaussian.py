"""The multivariate normal distribution, and how observations change it. Every linear fit in tracemerge uses this."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tracemerge.model.columns.tables import Floats, Ints

if TYPE_CHECKING:
    from scipy import sparse


class Gaussian:
    """What is known of some unknowns: their mean, and either their covariance or its inverse, the precision.

    The matrix that is not given is computed when it is first needed. No method changes a Gaussian: each
    `condition_on_…` returns the posterior, and they differ only in the form in which they take the observations.
    """

    def __init__(self, mean: Floats, covariance: Floats | None = None, *, precision: Floats | None = None) -> None:
        self.mean = mean
        if covariance is not None:
            self.covariance = covariance
        elif precision is not None:
            self.precision = precision
        else:
            raise TypeError("a Gaussian needs a covariance or a precision")

    @classmethod
    def independent(cls, mean: Floats, sd: Floats | float) -> "Gaussian":
        """Describe independent unknowns. An infinite `sd` means that nothing is known."""
        return cls(mean, precision=np.diag(np.broadcast_to(np.asarray(sd, float) ** -2, len(mean))))

    @classmethod
    def least_squares(cls, design: Floats, values: Floats) -> "Gaussian":
        """Fit `values = design @ unknowns + noise` with no prior. Rows must be scaled to a noise of 1."""
        return cls.independent(np.zeros(design.shape[1]), np.inf).condition_on_rows(design, values)

    @cached_property
    def covariance(self) -> Floats:
        return np.linalg.inv(self.precision)

    @cached_property
    def precision(self) -> Floats:
        return np.linalg.inv(self.covariance)

    @property
    def sd(self) -> Floats:
        """The standard deviation of each unknown."""
        return np.asarray(np.sqrt(np.maximum(np.diag(self.covariance), 0)))

    def concatenate(self, other: "Gaussian") -> "Gaussian":
        """Append other unknowns, which are independent of these."""
        count, mean = len(self.mean), np.append(self.mean, other.mean)
        precision = np.zeros((len(mean), len(mean)))
        precision[:count, :count], precision[count:, count:] = self.precision, other.precision
        return Gaussian(mean, precision=precision)

    def transform(self, matrix: "Floats | sparse.csr_array") -> "Gaussian":
        """Give the distribution of `matrix @ unknowns`. The matrix may be sparse."""
        return Gaussian(matrix @ self.mean, matrix @ (matrix @ self.covariance).T)

    def condition_on_information(self, information: Floats, score: Floats) -> "Gaussian":
        """Condition on observations `y = X @ unknowns + noise` with weights W, given in information form.

        `information` is XᵀWX, and `score` is XᵀW(y − X @ mean). This form suits many observations of few unknowns.
        """
        posterior = Gaussian(self.mean, precision=self.precision + information)
        posterior.mean = self.mean + posterior.covariance @ score
        return posterior

    def condition_on_rows(self, design: Floats, values: Floats, weights: Floats | float = 1) -> "Gaussian":
        """Condition on `values = design @ unknowns + noise`. Each weight is one over its value's noise variance."""
        weighted = design.T * weights
        return self.condition_on_information(weighted @ design, weighted @ (values - design @ self.mean))

    def condition_on_values(
        self, which: Ints, values: Floats, noise: Floats, wanted: slice = slice(None)
    ) -> "Gaussian":
        """Condition on direct observations of the unknowns `which`, whose errors have the covariance `noise`.

        This form suits few observations of many unknowns, as in a Gaussian process. It needs no precision.
        The result describes only the unknowns in `wanted`, which saves computing the rest.
        """
        cross = self.covariance[which]
        gain = np.linalg.solve(cross[:, which] + noise, cross[:, wanted]).T
        mean = self.mean[wanted] + gain @ (values - self.mean[which])
        return Gaussian(mean, self.covariance[wanted, wanted] - gain @ cross[:, wanted])

    def mean_given_values(self, values: Floats, noise: Floats) -> Floats:
        """Give only the mean of `condition_on_values`, where every unknown is observed. That is far quicker."""
        return np.asarray(self.mean + self.covariance @ np.linalg.solve(self.covariance + noise, values - self.mean))

    def condition_on_sum(self, weights: Floats, value: float, noise_sd: float) -> "Gaussian":
        """Condition on one observation of `weights @ unknowns`. This too needs no precision."""
        cross = self.covariance @ weights
        gain = cross / (weights @ cross + noise_sd**2)
        return Gaussian(self.mean + gain * (value - weights @ self.mean), self.covariance - np.outer(gain, cross))

    def prior_influence(self, information: Floats) -> Floats:
        """Compute how far this prior still decides the posterior, after observations with this `information` (XᵀWX).

        The result K is the derivative of the posterior's mean by the prior's. The posterior's covariance is K times the
        prior's, and this holds even where that has no inverse.
        """
        return np.linalg.inv(np.eye(len(self.mean)) + self.covariance @ information)

    def likeliest_above(self, least: float, count: int) -> Floats:
        """Find the likeliest point whose first `count` values are at least `least`, by solving the dual problem."""
        multipliers = solve_non_negative(self.covariance[:count, :count], least - self.mean[:count])
        return np.asarray(self.mean + self.covariance[:, :count] @ multipliers)


def solve_non_negative(normal: Floats, target: Floats) -> Floats:
    """Minimise ½xᵀAx − bᵀx over x ≥ 0, for a positive definite A, by block principal pivoting.

    This is `scipy.optimize.nnls` on the normal equations, without an import that would slow every small merge.
    """
    free, fewest, tolerance = np.zeros(len(target), bool), np.inf, 1e-10 * np.abs(target).max(initial=0)
    for _ in range(100 * len(target) + 1):  # only rounding errors could make it cycle
        x = np.zeros(len(target))
        x[free] = np.linalg.solve(normal[np.ix_(free, free)], target[free])
        if not len(wrong := np.flatnonzero(np.where(free, x < 0, target - normal @ x > tolerance))):
            break
        # Exchanging all is fast. Once that stops helping, exchanging only the last is sure to end.
        free[wrong if len(wrong) < fewest else wrong[-1]] ^= True
        fewest = min(fewest, len(wrong))
    return np.maximum(x, 0)
