"""The regression alone, against closed forms and SciPy's solvers."""

import numpy as np
import pytest
from scipy import sparse
from scipy.signal import lfilter

from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.regression import Prior, inflation, solve

IDLE_W, WATTS = 100.0, np.array([300.0, 150.0, 20.0])


def occupancy(rng, readings=600):
    return rng.dirichlet(np.full(len(WATTS) + 1, 0.5), readings)[:, :-1]


def fitted(matrix, watts, least_w=-np.inf):
    """With two knots of drift, at the ends."""
    position = np.linspace(0, 1, len(watts))
    knots = sparse.csr_array(np.column_stack([1 - position, position]))
    prior = Prior(np.arange(matrix.shape[1]), IDLE_W, 5.0, 150.0, least_w, scale=1.0)
    return solve(sparse.csr_array(matrix), watts, knots, np.zeros(len(watts)), prior)


def test_the_powers_and_the_noise_are_recovered():
    rng = np.random.default_rng(2)
    matrix = occupancy(rng)
    posterior = fitted(matrix, IDLE_W + matrix @ WATTS + rng.normal(0, 4, len(matrix)))
    gain = 1 + posterior.drift.mean()
    assert (posterior.coefficients + posterior.idle_w) * gain == pytest.approx(WATTS + IDLE_W, abs=1.5)
    assert posterior.noise_w == pytest.approx(4, rel=0.1)


def test_the_covariance_is_the_spread_over_repeats():
    rng = np.random.default_rng(3)
    matrix = occupancy(rng, 200)
    fits = [fitted(matrix, IDLE_W + matrix @ WATTS + rng.normal(0, 6, 200)) for _ in range(150)]
    covariance = fits[0].covariance
    from_noise = covariance - covariance @ fits[0].prior_precision @ covariance
    assert np.std([fit.coefficients for fit in fits], axis=0) == pytest.approx(np.diag(from_noise)[:3] ** 0.5, rel=0.25)


def test_wild_readings_pull_less_than_in_least_squares(monkeypatch):
    rng = np.random.default_rng(4)
    matrix = occupancy(rng)
    watts = IDLE_W + matrix @ WATTS + rng.normal(0, 3, len(matrix))
    watts[np.argsort(matrix[:, 2])[-2:]] += 2000
    assert fitted(matrix, watts).coefficients[2] == pytest.approx(WATTS[2], abs=3)
    monkeypatch.setattr(parameters, "HUBER_SD", np.inf)
    assert fitted(matrix, watts).coefficients[2] > WATTS[2] + 30


def test_drift_is_not_taken_for_a_difference_between_early_and_late_kernels():
    rng = np.random.default_rng(5)
    matrix = occupancy(rng)
    matrix = matrix[np.argsort(matrix[:, 0] + rng.normal(0, 0.3, len(matrix)))]
    posterior = fitted(matrix, (IDLE_W + matrix @ WATTS) * np.linspace(0.95, 1.05, 600) + rng.normal(0, 1, 600))
    assert np.diff(posterior.drift)[0] == pytest.approx(0.1, abs=0.005)
    assert posterior.coefficients[0] / posterior.coefficients[1] == pytest.approx(2, rel=0.005)


def test_columns_that_always_run_together_share_their_sum_and_stay_uncertain():
    rng = np.random.default_rng(6)
    matrix = np.repeat(rng.uniform(0, 0.5, (400, 1)), 2, axis=1)
    posterior = fitted(matrix, IDLE_W + matrix @ WATTS[:2] + rng.normal(0, 2, 400))
    covariance = posterior.covariance[:2, :2]
    assert posterior.coefficients == pytest.approx([225, 225], rel=0.01)
    assert np.sqrt(covariance.sum()) < 5
    prior_variance = 2 * (parameters.CLASS_SD_W**2 + parameters.NAME_SD_W**2)
    assert np.array([1, -1]) @ covariance @ [1, -1] == pytest.approx(prior_variance)


def test_no_power_lies_below_the_least():
    matrix = occupancy(np.random.default_rng(7))
    watts = IDLE_W + matrix @ [300, 150, -40]
    assert fitted(matrix, watts).coefficients[2] == pytest.approx(-40, abs=1)
    assert fitted(matrix, watts, least_w=-10).coefficients[2] == pytest.approx(-10)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8])
def test_inflation_is_that_of_an_autoregression(correlation):
    series = lfilter([1], [1, -correlation], np.random.default_rng(8).normal(size=(10, 20_000)))
    found = np.mean([inflation(residuals) for residuals in series])
    assert found == pytest.approx((1 + correlation) / (1 - correlation), rel=0.1)
