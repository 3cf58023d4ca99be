"""Fit one sensor's readings to what ran. The model, which docs/method.md gives in full:

    reading = response ∗ (idle + Σ class power × occupancy) × (1 + drift) + response ∗ shapes within calls + noise

Here ∗ is convolution, and a class's *occupancy* is how many of its calls are running. Each class has one unknown power,
which is a *column* of the design matrix. Where classes are too many, a *pool* of them shares a column.

classes.py          sorts calls into classes, and classes into columns
idle.py             estimates the idle power, and chooses the readings to fit
select_response.py  chooses the sensor's response; retime.py finds when polled readings were taken
design.py           builds the design matrix
regression.py       solves it: ridge regression with Huber weights
evidence.py         solves it again, with a replay or the learned prior in place of the vague one
check.py            tests whether the trace explains the readings
covariance.py       turns the solution's covariance into errors of energies
induced.py          adds what work makes the device draw afterwards
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Columns, Load, pool_classes
from tracemerge.attribute.fit.design import Design, build_design, drift_knots
from tracemerge.attribute.fit.idle import IdleEstimate, estimate_idle
from tracemerge.attribute.fit.regression import Posterior, Prior, solve
from tracemerge.attribute.fit.retime import retime
from tracemerge.attribute.fit.select_response import select_response
from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.response import Response, SensorFilter, Signal
from tracemerge.response.signal import FEW_READINGS

_SAMPLED_CALLS = 100_003  # enough for a mean power


@dataclass(frozen=True)
class PowerModel:
    """The fitted model of one signal."""

    signal: Signal
    response: Response
    edges: Floats  # of the cells: the stretches of true time that the readings stand for
    design: Design
    idle: IdleEstimate
    prior: Prior
    posterior: Posterior
    matrix: sparse.csr_array  # all readings by coefficients
    knots: sparse.csr_array  # all readings by knots of drift, between which that is linear

    @cached_property
    def gain(self) -> Floats:
        """By reading: 1 + drift."""
        return np.asarray(1 + self.knots @ self.posterior.drift)

    @cached_property
    def steady_w(self) -> Floats:
        """By reading: the model without drift."""
        return np.asarray(self.matrix @ self.posterior.coefficients + self.posterior.idle_w)

    @cached_property
    def residual_w(self) -> Floats:
        """By reading: measured less modelled. Drift scales the columns' and the idle power, but not the shapes."""
        levels = np.append(self.posterior.coefficients[: self.design.columns.count], np.zeros(self.prior.shapes))
        drift_w = (self.matrix @ levels + self.posterior.idle_w) * (self.gain - 1)
        return np.where(self.idle.ignored, 0, self.signal.watts - self.steady_w - drift_w)

    @property
    def outlying(self) -> Flags:
        """The readings that are too far from the model to be believed."""
        return self.idle.usable & (np.abs(self.residual_w) > parameters.OUTLIER_SD * self.posterior.noise_w)

    @cached_property
    def response_changes(self) -> tuple[Floats, ...]:
        """How the predicted readings change if the delay, or the smoothing, is one standard deviation more."""
        responses = self.response.vary(1, 0), self.response.vary(0, 1)
        return tuple(self.predict(SensorFilter(self.signal, response)) - self.steady_w for response in responses)

    def predict(self, sensor: SensorFilter) -> Floats:
        """Predict the readings, without drift, that the fitted powers give through any filter."""
        return self.design.readings(sensor, self.posterior.coefficients) + self.posterior.idle_w


def fit_power(signal: Signal, candidates: Sequence[Response], load: Load) -> PowerModel:
    """Fit the model to one sensor's readings, with the best of its candidate responses.

    A sensor that updates on a clock of its own (`grid_s`) gives values of unknown age when it is polled. A fit shows
    when they were really taken, so they are retimed and fitted again, for as long as that clearly helps.
    """
    model = polled = _fit_once(signal, candidates, load)
    if polled.response.grid_s and polled.idle.usable.sum() >= parameters.RETIMED_READINGS:
        for _ in range(parameters.RETIMINGS):
            retimed, response = retime(signal, polled.response, polled.idle.usable, model.predict)
            trial = _fit_once(retimed, [response], load)
            if trial.posterior.noise_w > parameters.RETIMED_NOISE * model.posterior.noise_w:
                break
            model = trial
    return model


def _fit_once(signal: Signal, candidates: Sequence[Response], load: Load) -> PowerModel:
    """Choose the response, find the idle power under it, and regress the readings on the load."""
    columns = pool_classes(load, parameters.COLUMN_BUDGETS)
    idle = estimate_idle(signal, candidates[0], load)
    response = select_response(signal, load, candidates, idle.usable, _vague_prior(signal, load, columns, idle))
    idle = estimate_idle(signal, response, load)
    prior = _vague_prior(signal, load, columns, idle)
    design = build_design(load, columns, prior.scale, parameters.MOST_SHAPED_COLUMNS)
    prior = replace(prior, shapes=design.shapes.shape[1])

    sensor, usable = SensorFilter(signal, response), np.flatnonzero(idle.usable)
    matrix, edges = design.matrix(sensor), sensor.cell_edges()
    knots = drift_knots((edges[1:] + edges[:-1]) / 2, load, signal.period_s)
    slope_w = np.abs(np.gradient(signal.watts)) if len(signal.watts) > 1 else signal.watts
    posterior = solve(matrix[usable], signal.watts[usable], knots[usable], slope_w[usable], prior)
    return PowerModel(
        signal=signal,
        response=response,
        edges=edges,
        design=design,
        idle=idle,
        prior=prior,
        posterior=posterior,
        matrix=matrix,
        knots=knots,
    )


def _vague_prior(signal: Signal, load: Load, columns: Columns, idle: IdleEstimate) -> Prior:
    """Centre every class on the mean power during work, and scale the prior's spread to the device's peak."""
    start, end = (times[:: len(times) // _SAMPLED_CALLS + 1] for times in (load.start, load.end))
    mean_w = float(np.average(np.interp((start + end) / 2, signal.times, signal.watts), weights=end - start + 1e-12))
    below_idle_w = (parameters.BELOW_IDLE * idle.watts + 2 * idle.sd_w) / load.devices if load.is_work else np.inf
    peak_w = max(float(np.quantile(signal.watts, 0.999)), parameters.PEAK_OVER_IDLE * idle.watts, 1.0)
    scale = peak_w / float(np.clip(peak_w, *parameters.TYPICAL_PEAK_W))
    if idle.usable.sum() < FEW_READINGS:
        scale = max(scale, parameters.FEW_READINGS_SCALE)
    return Prior(
        columns.name,
        idle.watts,
        idle.sd_w,
        mean_excess_w=max(mean_w - idle.watts, 0) / load.devices,
        least_excess_w=-min(idle.watts, below_idle_w),
        scale=scale,
        peak_w=peak_w,
    )
