"""Measure a response freely, from readings of a load whose timing is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from tracemerge.model.columns.tables import Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.response.filter import Response, SensorFilter
from tracemerge.response.signal import Signal

Regressors = Callable[[SensorFilter], Floats]  # readings by unknowns, to which a constant is added

_DELAYS_S, _WIDTHS_S = (-0.1, 0.5), (5e-4, 3.0)
_FIRST_DELAYS_S, _FIRST_WIDTHS_S = (0.005, 0.06), (0.004, 0.015, 0.06, 0.25, 1.0)
_BOTH_IF = 0.7  # a lag and a window together must leave no more than this of the squared error of one alone
_BLOCKS = 16
_NUDGES = np.array([5e-4, 0.03])  # of the delay in seconds, and of the smoothing's logarithm


@dataclass(frozen=True)
class Identified:
    response: Response
    residual_w: float
    explained: float  # the share of the readings' variance
    support: float  # how many separate stretches of the readings, in effect, show the delay


class _Problem:
    def __init__(self, signal: Signal, regressors: Regressors) -> None:
        self.signal, self._regressors = signal, regressors
        self.weights = np.ones(len(signal.watts))

    def residuals(self, delay_s: float, lag_s: float, window_s: float) -> Floats:
        seen = self._regressors(SensorFilter(self.signal, Response(delay_s, lag_s, window_s)))
        design = np.column_stack([seen, np.ones(len(seen))]) * self.weights[:, None]
        watts, vague = self.signal.watts * self.weights, Gaussian.independent(np.zeros(design.shape[1]), 1e3)
        left: Floats = watts - design @ vague.condition_on_rows(design, watts).mean
        return left

    def error(self, at: Floats) -> float:
        return float(np.sum(self.residuals(*at) ** 2))

    def refine(self, start: Floats) -> Floats:
        """Find the best (delay, lag, window) near `start`. A lag or a window of zero stays so."""
        free = np.flatnonzero(start[1:]) + 1

        def whole(x: Floats) -> Floats:
            at = np.array([x[0], 0, 0])
            at[free] = np.exp(x[1:])
            return at

        def residuals(x: Floats) -> Floats:
            return self.residuals(*whole(x))

        bounds = np.array([_DELAYS_S, *[np.log(_WIDTHS_S)] * len(free)]).T
        first = np.clip([start[0], *np.log(start[free])], *bounds)
        scale = np.array([0.01, *[1] * len(free)])
        found = least_squares(residuals, first, bounds=tuple(bounds), x_scale=scale, ftol=1e-4, max_nfev=20)
        return whole(found.x)


def identify(signal: Signal, regressors: Regressors, smooths: bool = True) -> Identified:
    """Find the delay, and the lag or the window or both, that explain the readings best."""
    problem = _Problem(signal, regressors)
    shapes = [(1, 0), (0, 1)] if signal.opens is None else [(1, 0), (0, 0)]  # a counter's window is known
    found = []
    for lag, window in shapes if smooths else [(0, 0)]:
        starts = {(delay, lag * width, window * width) for delay in _FIRST_DELAYS_S for width in _FIRST_WIDTHS_S}
        found.append(problem.refine(min(map(np.array, sorted(starts)), key=problem.error)))
    best = min(found, key=problem.error)
    if smooths and signal.opens is None:
        both = problem.refine(np.array([best[0], found[0][1] / 2, found[1][2] * 0.7]))
        best = both if problem.error(both) < _BOTH_IF * problem.error(best) else best
    elif problem.error(best) > _BOTH_IF * problem.error(found[-1]):
        best = found[-1]
    for _ in range(2):  # a few wild readings, or a late pulse, must not steer it
        left = problem.residuals(*best) / problem.weights
        problem.weights = np.sqrt(1 / np.maximum(np.abs(left) / (3 * left.std() + 1e-9), 1))
        best = problem.refine(best)
    return _with_errors(problem, best)


def _with_errors(problem: _Problem, at: Floats) -> Identified:
    """Add standard errors. Neighbouring residuals are alike, so the spread between whole blocks counts too."""
    left = problem.residuals(*at)

    def residuals_after(delay_s: float, stretch: float) -> Floats:
        return problem.residuals(at[0] + delay_s, *(at[1:] * np.exp(stretch)))

    slopes = np.array([(residuals_after(*step) - residuals_after(*-step)) / 2 for step in np.diag(_NUDGES)])
    inverse = Gaussian.independent(np.zeros(2), 1e6).condition_on_rows(slopes.T, left).covariance
    block = np.arange(len(left)) * _BLOCKS // len(left)
    pulls = inverse @ np.array([np.bincount(block, slope * left) for slope in slopes])
    correlation = float(np.clip(left[1:] @ left[:-1] / (left @ left + 1e-12), 0, 0.9))
    plain = np.diag(inverse) * np.mean(left**2) * (1 + correlation) / (1 - correlation)
    delay_sd, shape_sd = np.sqrt(np.maximum(plain, np.sum(pulls**2, axis=1))) * _NUDGES
    shown = np.bincount(block, slopes[0] ** 2)
    delay_s, lag_s, window_s = map(float, at)
    return Identified(
        Response(delay_s, lag_s, window_s, float(delay_sd), float(shape_sd) * bool(at[1:].any()), "calibrated"),
        residual_w=float(left.std()),
        explained=1 - float(left.var() / (problem.signal.watts.var() + 1e-12)),
        support=float(shown.sum() ** 2 / (shown @ shown + 1e-24)),
    )
