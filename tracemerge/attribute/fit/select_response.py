"""Choose a sensor's response from the known candidates, by how well each explains the readings, and refine it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Load, pool_classes
from tracemerge.attribute.fit.design import build_design
from tracemerge.attribute.fit.regression import Prior
from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.response import Response, SensorFilter, Signal
from tracemerge.response.signal import FEW_READINGS, liveliest


class _Excerpt:
    """The stretch of the run in which power moves most, small enough to fit many times by plain ridge regression.

    Calls that last `apart_s` or more each have a power of their own.
    """

    def __init__(
        self, signal: Signal, load: Load, usable: Flags, prior: Prior, most_shaped: int, apart_s: float = np.inf
    ) -> None:
        first, last = np.flatnonzero(usable)[[0, -1]]
        count = parameters.EXCERPT_CALLS * (last - first + 1) / len(load.start)
        rows = slice(first, last + 1)
        if last - first >= (count := int(np.clip(count, 300, parameters.EXCERPT_READINGS))):
            rows = liveliest((np.abs(np.diff(signal.watts, prepend=0)) + 1e-9) * usable, count)
        self._signal, self._usable = signal.part(rows), usable[rows]
        near = (load.end > self._signal.times[0] - 5) & (load.start < self._signal.times[-1] + 1)
        part = replace(load, **{key: getattr(load, key)[near] for key in ("start", "end", "device", "class_id")})
        most_apart = min(len(self._usable) // 4, parameters.MOST_OWN_CLASSES)
        part, self.calls_apart = _with_calls_apart(part, apart_s, most_apart)
        by_class, by_name, by_region = parameters.EXCERPT_BUDGETS
        columns = pool_classes(part, (by_class + self.calls_apart, by_name, by_region))
        self._design = build_design(part, columns, prior.scale, most_shaped)
        prior = replace(prior, name=columns.name, shapes=self._design.shapes.shape[1])
        self._prior = prior.gaussian()
        self._watts = self._signal.watts[self._usable]
        self._noise_w = max(0.02 * float(self._watts.mean()), 1e-3)
        self.evidence = min(parameters.EVIDENCE, (len(self._watts) - columns.count) / 3)

    def residuals(self, response: Response) -> Floats:
        """Fit with this response. The last residual is the prior's penalty, so that absurd powers excuse nothing."""
        design = self._design.dense(SensorFilter(self._signal, response))[self._usable]
        fitted = self._prior.condition_on_rows(design, self._watts, self._noise_w**-2).mean
        change = fitted - self._prior.mean
        return np.append(
            self._watts - design @ fitted, self._noise_w * np.sqrt(change @ self._prior.precision @ change)
        )

    def squares(self, residuals: Floats) -> float:
        """Sum the squares, with a floor: differences well below the sensor's precision are no evidence."""
        return float(residuals @ residuals) + len(residuals) * (self._noise_w / 10) ** 2

    def cost(self, residuals: Floats) -> float:
        """Compute minus the log likelihood."""
        return self.evidence / 2 * float(np.log(self.squares(residuals)))


def _with_calls_apart(load: Load, least_s: float, most: int) -> tuple[Load, int]:
    """Give the `most` longest calls that last `least_s` a class each, and count them."""
    length_s = load.end - load.start
    long = np.flatnonzero(length_s >= least_s)
    long = long[np.argsort(-length_s[long], kind="stable")[:most]]
    class_id = load.class_id.astype(np.int32)
    class_id[long] = len(load.name) + np.arange(len(long))
    former = np.append(np.arange(len(load.name)), load.class_id[long])  # by class
    return replace(load, class_id=class_id, name=load.name[former], region=load.region[former]), len(long)


def select_response(signal: Signal, load: Load, known: Sequence[Response], usable: Flags, prior: Prior) -> Response:
    """Refine the first of the `known` candidates and the two that fit best, and return the likeliest."""
    first, measured = known[0], known[0].origin == "measured"
    # To a sensor that shows edges, the steps of a shape would pass for those between calls.
    most_shaped = 0 if first.shows_edges else parameters.EXCERPT_SHAPED
    if usable.sum() < FEW_READINGS or (excerpt := _Excerpt(signal, load, usable, prior, most_shaped)).evidence < 2:
        # Nothing tells the candidates apart, so one that was not measured may be off by its whole length.
        doubt_s = 0 if measured or len(known) == 1 else first.memory_s / 2
        return replace(first, delay_sd_s=float(np.hypot(first.delay_sd_s, doubt_s)))
    odds = np.full(len(known), parameters.MEASURED_LOG_ODDS if measured else parameters.FIRST_LOG_ODDS)
    odds[0] = 0  # the others start behind the likeliest
    costs = odds + [excerpt.cost(excerpt.residuals(response)) for response in known]
    leading = (n for n in np.argsort(costs, kind="stable")[:2] if costs[n] < costs.min() + parameters.HOPELESS_LOG_ODDS)
    refined = {n: _refine(excerpt, known[n]) for n in sorted({0, *map(int, leading)})}
    best = min(refined, key=lambda n: refined[n][0] + odds[n])
    chosen = refined[best][1]
    if known[best].memory_s <= first.memory_s:
        return chosen
    # Where the calls of one class differ in power, a slow response can hide that misfit, and so seem the better one.
    apart = _Excerpt(signal, load, usable, prior, most_shaped, apart_s=2 * signal.period_s)
    if not apart.calls_apart or apart.evidence < 2:
        return chosen
    sharper = [n for n, response in enumerate(known) if response.memory_s < known[best].memory_s]
    rival = min(sharper, key=lambda n: apart.cost(apart.residuals(known[n])) + odds[n])
    (sharp_cost, sharp), (slow_cost, _) = _refine(apart, known[rival]), _refine(apart, known[best])
    return sharp if sharp_cost + parameters.FIRST_LOG_ODDS < slow_cost else chosen


def _refine(excerpt: _Excerpt, known: Response) -> tuple[float, Response]:
    """Minimise the cost over the delay and the smoothing, by Gauss-Newton. `known` and its errors are the prior."""
    at, residuals = np.zeros(2), excerpt.residuals(known)
    cost, prior = excerpt.cost(residuals), Gaussian.independent(np.zeros(2), 1)
    for _ in range(parameters.REFINEMENTS):
        nudged = [excerpt.residuals(known.vary(*(at + nudge))) for nudge in np.eye(2) * 0.05]
        slopes = (np.array(nudged) - residuals) / 0.05
        weight = excerpt.evidence / excerpt.squares(residuals)
        linearised = prior.condition_on_rows(slopes.T, at @ slopes - residuals, weight)
        step = linearised.mean - at
        step /= max(1.0, float(np.abs(step).max()) / 2)
        trial = excerpt.residuals(known.vary(*(at + step)))
        gain = cost - excerpt.cost(trial) - float((at + step) @ (at + step)) / 2
        if gain > 0:
            at, residuals, cost = at + step, trial, cost - gain
        if gain < 0.1:
            break
    before = np.array([known.delay_sd_s, known.shape_sd])
    least = parameters.LEAST_EDGE_SD if known.shows_edges else (parameters.LEAST_DELAY_SD_S, parameters.LEAST_SHAPE_SD)
    after = np.maximum(before * linearised.sd, np.minimum(before, least))
    return cost, replace(known.vary(*at), delay_sd_s=float(after[0]), shape_sd=float(after[1]))
