"""Gaussian conditioning, against closed forms, samples and SciPy's solvers."""

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import lsq_linear, nnls

from tracemerge.model.gaussian import Gaussian, solve_non_negative


@pytest.fixture
def prior():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(5, 5))
    return Gaussian(rng.normal(size=5), root @ root.T + np.eye(5))


def test_one_observation_gives_the_weighted_mean():
    posterior = Gaussian.independent(np.array([10.0]), 2).condition_on_rows(
        np.ones((1, 1)), np.array([20.0]), weights=1 / 16
    )
    assert (posterior.mean[0], posterior.sd[0]) == pytest.approx((12, np.sqrt(16 / 5)))


def test_both_forms_of_conditioning_agree(prior):
    which, values, sd = np.array([1, 3, 3]), np.array([2.0, -1, 0.5]), np.array([0.5, 1, 2])
    direct = prior.condition_on_values(which, values, np.diag(sd**2))
    regressed = prior.condition_on_rows(np.eye(5)[which], values, sd**-2)
    assert direct.mean == pytest.approx(regressed.mean)
    assert direct.covariance == pytest.approx(regressed.covariance)


def test_an_observed_sum_is_a_regression_on_one_row(prior):
    weights = np.array([0.5, 0, 2, 1, -1])
    direct, regressed = (
        prior.condition_on_sum(weights, 3, 0.5),
        prior.condition_on_rows(weights[None], np.array([3.0]), 4),
    )
    assert direct.mean == pytest.approx(regressed.mean) and direct.covariance == pytest.approx(regressed.covariance)


def test_the_posterior_s_errors_are_those_that_it_states(prior):
    rng = np.random.default_rng(1)
    design, truths = rng.normal(size=(3, 5)), rng.multivariate_normal(prior.mean, prior.covariance, 4000)
    found = [prior.condition_on_rows(design, design @ truth + rng.normal(0, 0.5, 3), 4) for truth in truths]
    errors = np.array([one.mean for one in found]) - truths
    assert np.cov(errors.T) == pytest.approx(found[0].covariance, abs=0.15)


def test_least_squares_agrees_with_numpy():
    rng = np.random.default_rng(2)
    design, values = rng.normal(size=(20, 3)), rng.normal(size=20)
    assert Gaussian.least_squares(design, values).mean == pytest.approx(np.linalg.lstsq(design, values)[0])


def test_joined_unknowns_stay_independent(prior):
    both = prior.concatenate(Gaussian.independent(np.array([7.0]), 3))
    total = both.transform(sparse.csr_array([[1.0, 0, 0, 0, 0, 1]]))
    assert (total.mean[0], total.sd[0] ** 2) == pytest.approx((prior.mean[0] + 7, prior.covariance[0, 0] + 9))


def test_what_is_kept_of_the_prior_s_mean(prior):
    design, values, change = np.ones((1, 5)), np.array([3.0]), np.arange(5.0)
    moved = Gaussian(prior.mean + change, prior.covariance).condition_on_rows(design, values).mean
    kept = prior.prior_influence(design.T @ design)
    assert moved - prior.condition_on_rows(design, values).mean == pytest.approx(kept @ change)


def correlated(rng):
    """A design whose columns are much alike, as those of kernels that run together are."""
    columns = rng.integers(1, 40)
    return rng.normal(size=(columns + 5, columns)) * rng.choice([1, 0.05]) + rng.normal(size=(columns + 5, 1))


def test_non_negative_least_squares_agrees_with_scipy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        design = correlated(rng)
        values = rng.normal(size=len(design))
        assert solve_non_negative(design.T @ design, design.T @ values) == pytest.approx(
            nnls(design, values)[0], abs=1e-6
        )


def test_the_bounded_optimum_agrees_with_scipy():
    rng = np.random.default_rng(1)
    for _ in range(300):
        design = correlated(rng)
        free, count = rng.normal(size=design.shape[1]), rng.integers(1, design.shape[1] + 1)
        lowest = np.where(np.arange(len(free)) < count, -0.2, -np.inf)
        expected = lsq_linear(design, design @ free, (lowest, np.inf), method="bvls", tol=1e-14, max_iter=1000).x
        found = Gaussian(free, precision=design.T @ design).likeliest_above(-0.2, count)
        assert found == pytest.approx(expected, abs=1e-6)


def test_the_mean_alone_is_that_of_the_whole_posterior():
    rng = np.random.default_rng(0)
    root, values, noise = rng.normal(size=(4, 4)), rng.normal(size=4), np.diag(rng.uniform(0.1, 1, 4))
    prior = Gaussian(rng.normal(size=4), root @ root.T)
    assert np.allclose(
        prior.mean_given_values(values, noise), prior.condition_on_values(np.arange(4), values, noise).mean
    )
