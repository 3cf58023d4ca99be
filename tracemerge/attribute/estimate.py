"""One sensor's readings and load in; each interval's energy, and the errors of their sums, out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from tracemerge.attribute import books, choice, quiet, regression
from tracemerge.attribute.bounds import Errors, indicator
from tracemerge.attribute.design import Design, design
from tracemerge.attribute.load import Columns, Load, pooled
from tracemerge.attribute.regression import Fit, Prior
from tracemerge.attribute.response import Observer, Response, Signal
from tracemerge.attribute.retime import retimed
from tracemerge.model.intervals import cut, fair_share
from tracemerge.model.tables import Floats, Ints, blocks, group_ids

_KNOT_S, _KNOT_READINGS, _MOST_KNOTS = 1.0, 25, 200  # drift is slower than this
Windows = tuple[Floats, Floats]
_MOST_SHAPED, _SAMPLED = 40, 100_003
_RETIMED_READINGS, _RETIMINGS, _CLEARLY_BETTER = 60, 4, 0.85
_PEAK_IDLES = 4  # brief work never shows its power in a reading, so the peak is taken to be at least this times idle
_OUTLYING, _FEW_READINGS, _UNBOUNDED_J = 8, 10, 1e30
_MARGIN_S = 30
_BELOW_IDLE = 0.1  # work cannot draw less than idle, but idle is known only so well


@dataclass(frozen=True)
class Estimate:
    books: books.Books
    errors: Errors
    response: Response
    measured_s: Floats  # by interval: how much of it the recording covers
    idle_w: float
    noise_w: float
    frozen_s: float


@dataclass(frozen=True)
class Model:
    """One fit of one signal."""

    signal: Signal
    response: Response
    observer: Observer
    design: Design
    calm: quiet.Quiet
    prior: Prior
    fit: Fit
    gain: Floats  # by reading: the drift
    steady_w: Floats  # by reading: the model before drift
    level_w: Floats  # and without the shapes within calls, which is what drifts

    def readings(self, observer: Observer) -> Floats:
        return self.design.readings(observer, self.fit.of_load) + self.fit.idle_w


def estimate(signal: Signal, candidates: Sequence[Response], load: Load, windows: Windows) -> Estimate:
    """Of a long recording, only the readings around the traced time are fitted."""
    margin = _MARGIN_S + _FEW_READINGS * signal.period_s
    first, stop = np.searchsorted(signal.times, [windows[0][0] - margin, windows[1][-1] + margin])
    rows = slice(max(first - 1, 0), stop + 1)
    found = _estimate(signal.part(rows), candidates, load, windows)
    if len(found.books.work_j) == len(signal.times):
        return found
    edges = Observer(signal, found.response).cell_edges()
    return replace(found, books=found.books.within(edges, signal.watts, rows.start))


def _estimate(signal: Signal, candidates: Sequence[Response], load: Load, windows: Windows) -> Estimate:
    model = polled = _model(signal, candidates, load, windows)
    if polled.response.grid_s and polled.calm.usable.sum() >= _RETIMED_READINGS:
        for _ in range(_RETIMINGS):
            taken, sharp = retimed(signal, polled.response, polled.calm.usable, model.readings)
            trial = _model(taken, [sharp], load, windows)
            if trial.fit.noise_w > _CLEARLY_BETTER * model.fit.noise_w:
                break
            model = trial
    fit, columns, edges = model.fit, model.design.columns, model.observer.cell_edges()
    residual = signal.watts - model.steady_w - model.level_w * (model.gain - 1)
    residual[model.calm.stale] = 0
    cells = books.Cells(edges, fit.idle_w * model.gain, model.gain, residual, model.calm.open)
    idle_share = _idle_shares(load)
    watts = fit.of_load[columns.of_class][load.kind] + fit.idle_w * idle_share
    settled = books.settle(load, np.maximum(watts, 0, out=watts), cells, windows)
    del watts

    measured = np.maximum(np.minimum(load.end, edges[-1]) - np.maximum(load.start, edges[0]), 0)
    class_time = np.bincount(load.kind, measured, len(load.name))
    errors = Errors(
        _sensitivity(load, model, class_time, idle_share * measured, settled.energy_j),
        *_covariances(model),
        class_time,
        _pools(load, columns, model.prior.scale),
        fit.noise_w**2 * fit.inflation * signal.period_s,
        _oddities(load, model, residual),
        _edge_errors(load, model, idle_share),
        float(np.mean(np.diff(residual[model.calm.usable]) ** 2) / 2) * signal.period_s
        if model.calm.usable.sum() > 1
        else 0,
    )
    frozen_s = float(np.diff(edges) @ model.calm.frozen)
    return Estimate(settled, errors, model.response, measured, fit.idle_w, fit.noise_w, frozen_s)


def _model(signal: Signal, candidates: Sequence[Response], load: Load, windows: Windows) -> Model:
    columns = pooled(load)
    calm = quiet.survey(signal, candidates[0], load, windows)
    response = choice.choose(signal, load, candidates, calm.usable, _prior(signal, load, columns, calm))
    calm = quiet.survey(signal, response, load, windows)
    prior = _prior(signal, load, columns, calm)
    unknowns = design(load, columns, prior.scale, _MOST_SHAPED)
    prior = replace(prior, shapes=unknowns.shapes.shape[1])

    observer, usable = Observer(signal, response), np.flatnonzero(calm.usable)
    seen, edges = unknowns.matrix(observer), observer.cell_edges()
    knots = _knots((edges[1:] + edges[:-1]) / 2, load, signal.period_s)
    edginess = np.abs(np.gradient(signal.watts)) if len(signal.watts) > 1 else signal.watts
    fit = regression.solve(seen[usable], signal.watts[usable], knots[usable], edginess[usable], prior)
    steady, level = (
        seen @ (fit.of_load * (np.arange(fit.columns) < n)) + fit.idle_w for n in (fit.columns, columns.count)
    )
    return Model(signal, response, observer, unknowns, calm, prior, fit, 1 + knots @ fit.drift, steady, level)


def _prior(signal: Signal, load: Load, columns: Columns, calm: quiet.Quiet) -> Prior:
    start, end = (times[:: len(times) // _SAMPLED + 1] for times in (load.start, load.end))
    mean = float(np.average(np.interp((start + end) / 2, signal.times, signal.watts), weights=end - start + 1e-12))
    below_idle = (_BELOW_IDLE * calm.idle_w + 2 * calm.idle_sd_w) / load.devices if load.is_work else np.inf
    peak = max(float(np.quantile(signal.watts, 0.999)), _PEAK_IDLES * calm.idle_w)
    return Prior(
        columns.family,
        calm.idle_w,
        calm.idle_sd_w,
        mean_excess_w=max(mean - calm.idle_w, 0) / load.devices,
        least_excess_w=-min(calm.idle_w, below_idle),
        scale=max(regression.prior_scale(peak), 1.5 * (calm.usable.sum() < _FEW_READINGS)),
    )


def _knots(times: Floats, load: Load, period_s: float) -> sparse.csr_array:
    """Times by knots: linear interpolation between knots spread evenly over the load."""
    first, length = load.start[0], max(float(load.busy[1][-1] - load.start[0]), 1e-9)
    steps = int(np.clip(length / max(_KNOT_S, _KNOT_READINGS * period_s), 1, _MOST_KNOTS))
    position = np.clip((times - first) / length, 0, 1) * steps
    left = np.minimum(position.astype(np.int32), steps - 1)
    weights, at = np.column_stack([left + 1 - position, position - left]), np.column_stack([left, left + 1])
    return sparse.csr_array((weights.ravel(), at.ravel(), np.arange(len(times) + 1) * 2), (len(times), steps + 1))


def _idle_shares(load: Load) -> Floats:
    """How much of the sensor's idle power each interval carries."""
    shares = np.empty(len(load.start))
    for device in range(load.devices):
        own = load.device == device if load.devices > 1 else slice(None)
        start, end = load.start[own], load.end[own]
        shares[own] = fair_share(start, end) / np.maximum(end - start, 1e-12) / load.devices
    return shares


def _covariances(model: Model) -> tuple[Floats, Floats]:
    """The unknowns' covariance from noise; and from the prior, and from responses one standard deviation away."""
    fit, expected = model.fit, model.steady_w
    others = (choice.varied(model.response, 1, 0), choice.varied(model.response, 0, 1))
    changes = [model.readings(Observer(model.signal, other)) - expected for other in others]
    wrong = np.array([fit.shift(change[model.calm.usable]) for change in changes])
    from_prior = fit.inverse @ fit.precision @ fit.inverse
    return fit.inflation * (fit.inverse - from_prior), from_prior + wrong.T @ wrong


def _sensitivity(load: Load, model: Model, class_time: Floats, idle_s: Floats, energy_j: Floats) -> sparse.csr_array:
    classes, period_s = len(load.name), model.signal.period_s
    own = sparse.csr_array(
        (class_time, (np.arange(classes), model.design.columns.of_class)), (classes, model.fit.columns)
    )
    idle = sparse.csr_array(np.bincount(load.kind, idle_s, classes)[:, None])
    drift = sparse.csr_array((classes, len(model.fit.drift)))
    for block in blocks(len(energy_j)):
        start, end, by_class = load.start[block], load.end[block], indicator(load.kind[block], classes, energy_j[block])
        # Simpson's rule, where calls span knots.
        rule = ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6)) if np.any(end - start > _KNOT_S / 4) else ((0.5, 1),)
        for at, weight in rule:
            drift += weight * (by_class @ _knots(start + at * (end - start), load, period_s))
    return sparse.csr_array(sparse.hstack([own, idle, drift], format="csr"))


def _oddities(load: Load, model: Model, residual: Floats) -> Floats:
    """By class: the variance from readings that are not to be believed, but whose energy the books still give it."""
    calm, edges = model.calm, model.observer.cell_edges()
    outlying = np.flatnonzero(calm.usable & (np.abs(residual) > _OUTLYING * model.fit.noise_w))
    frozen = np.flatnonzero(calm.frozen & ~calm.stale)
    if not len(outlying) and not len(frozen):
        return np.zeros(len(load.name))
    doubt_w = np.zeros((2, len(residual)))
    doubt_w[0, outlying], doubt_w[1, frozen] = residual[outlying], regression.NAME_SD_W * model.prior.scale
    joules = np.zeros((2, len(load.name)))
    for block in blocks(len(load.start)):
        rows, cell, since, until = cut(load.start[block], load.end[block], edges)
        joules += [
            np.bincount(load.kind[block][rows], watts[cell] * (until - since), len(load.name)) for watts in doubt_w
        ]
    return np.asarray((joules**2).sum(axis=0))


def _edge_errors(load: Load, model: Model, idle_share: Floats) -> Floats:
    """By class: each edge of each call may be wrong by the whole range of power, for as long as the sensor blurs it."""
    signal, response = model.signal, model.response
    blur_s = (signal.period_s + response.window_s) / 2 + response.lag_s + 2 * response.delay_sd_s
    range_w = max(float(np.ptp(signal.watts)), regression.NAME_SD_W * model.prior.scale)
    errors = np.bincount(load.kind, minlength=len(load.name)) * 2 * blur_s * range_w / np.sqrt(12)
    alone = np.bincount(load.kind[(idle_share < 0.99) & (load.end > load.start)], minlength=len(load.name)) == 0
    whole = model.calm.usable.sum() >= _FEW_READINGS and not len(signal.gaps()[0]) and not model.calm.frozen.any()
    return np.where(alone & whole, errors, _UNBOUNDED_J)


def _pools(load: Load, columns: Columns, scale: float) -> tuple[tuple[Ints, Ints, float], ...]:
    if columns.count == len(load.name):
        return ()
    name_in_pool, first = group_ids(columns.of_class, load.name)
    return (
        (np.arange(len(load.name)), columns.of_class, regression.CLASS_SD_W * scale),
        (name_in_pool, columns.of_class[first], regression.NAME_SD_W * scale),
    )
