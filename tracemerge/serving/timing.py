"""Estimate how much of the server's time each prompt took, which no client's log says.

A prompt holds up every request that is decoding, whether it has steps of its own or is mixed into theirs. So

    time from first token to last = steps × step time (batch, context) + Σ prefill time (prompts that ended in between)

which is linear in the parameters of both times. Unlike the time to the first token, it holds no wait in a queue.
"""

from dataclasses import dataclass

import numpy as np

from tracemerge.model.columns.intervals import covered_until, union
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.gaussian import Gaussian
from tracemerge.serving import parameters
from tracemerge.serving.traffic import Traffic, mean_open, sum_cells

_PREFILL_TERMS = 1 + len(parameters.PROMPT_KNEES)


@dataclass(frozen=True)
class Timing:
    prefill_s: Floats  # by request
    sd_s: Floats  # of the curve that gives it, and so shared by all requests
    scatter: float  # the relative standard deviation of single prompts about that curve
    step: Floats  # the coefficients of `_step_terms`
    least_step_s: float
    unlisted_stalls: float  # the hold-ups that the log does not explain, as a multiple of those that it does; or 0

    def step_s(self, batch: Floats, context: Floats) -> Floats:
        """Predict the time of a decode step for so many requests, which hold so many tokens together."""
        time_s = sum(weight * term for weight, term in zip(self.step, _step_terms(batch, context), strict=True))
        return np.asarray(np.maximum(time_s, self.least_step_s))


def _step_terms(batch: Floats, context: Floats) -> list[Floats]:
    return [np.ones(len(batch)), np.log(np.maximum(batch, 1)), batch / 64, context / 1e5]


def _prefill_terms(prompt: Floats) -> Floats:
    """With coefficients that are not negative, these give any convex curve that rises with the prompt's length."""
    return np.column_stack([np.ones(len(prompt)), *(np.maximum(prompt - n, 0) / 1e3 for n in parameters.PROMPT_KNEES)])


def estimate(traffic: Traffic) -> Timing:
    """Fit both times by Bayesian regression with Huber weights, under priors from the first tokens and the gaps."""
    terms = _prefill_terms(traffic.prompt)
    rows = np.flatnonzero((traffic.steps > 0) & (traffic.last > traffic.first))
    rows = rows[:: len(rows) // parameters.MOST_ROWS + 1]
    duration, steps = (traffic.last - traffic.first)[rows], traffic.steps[rows]
    step_s = float(np.quantile(duration / steps, 0.1)) if len(rows) else 1.0
    # Over each one's decode: the mean number of requests decoding, and the tokens that they hold.
    batch, context = (
        mean_open(traffic.first, traffic.last, weights)[rows]
        for weights in (None, traffic.prompt + traffic.decoded / 2)
    )
    per_step = np.column_stack(_step_terms(batch, context))
    # Tokens of one step reach a client at slightly different times, so half a step decides which came first.
    margin_s = np.fmin(traffic.gap[rows], step_s) / 2
    since, until = (np.searchsorted(traffic.first, at[rows] + margin_s) for at in (traffic.first, traffic.last))

    prior = _prior(traffic, terms, rows, per_step, step_s)
    # Requests that decode together share their errors, so they count as one.
    together = np.maximum(batch * len(rows) / len(traffic), 1)

    def fit(longest_s: Floats) -> tuple[float, Timing]:
        """Fit with no prefill longer than this. Also return the size of the residuals."""
        sd = np.sqrt(duration * np.median(duration)) * parameters.DURATION_SD if len(rows) else duration
        kept, huber, scatter = np.ones(len(traffic)), np.ones(len(rows)), parameters.SCATTER[1]
        for _ in range(parameters.ROUNDS):
            stalls = np.column_stack([sum_cells(term * kept, since, until) for term in terms.T])
            design, weights = np.column_stack([stalls, per_step * steps[:, None]]), huber / (sd**2 * together)
            posterior = prior.condition_on_rows(design, duration, weights)
            values = posterior.likeliest_above(0, _PREFILL_TERMS)
            curve_s = np.maximum(terms @ values[:_PREFILL_TERMS], 1e-9)
            kept = np.minimum(longest_s / curve_s, 1)
            if len(rows) > 2 * len(values):
                residuals = duration - design @ values
                sd *= np.sqrt(np.mean(huber * (residuals / sd) ** 2))
                sd = np.maximum(sd, parameters.LEAST_DURATION_SD * duration)
                huber = np.minimum(1, parameters.HUBER_SD * sd / np.maximum(np.abs(residuals), 1e-12))
                if (squares := sum_cells((curve_s * kept) ** 2, since, until).sum()) > 0:
                    scatter = float(np.clip(np.sqrt(huber @ residuals**2 / squares), *parameters.SCATTER))
        variance = np.einsum("ij,jk,ik->i", terms, posterior.covariance[:_PREFILL_TERMS, :_PREFILL_TERMS], terms)
        sd_s = np.hypot(np.sqrt(np.maximum(variance, 0)), parameters.CURVE_SD * curve_s) * kept
        unlisted = _unlisted_stalls(traffic, rows, duration - design @ values, curve_s * kept, kept)
        return float(sd.sum()), Timing(curve_s * kept, sd_s, scatter, values[_PREFILL_TERMS:], step_s / 10, unlisted)

    # A first token that came sooner than the curve allows shows a cached prefix. How much of that time was not
    # prefill depends on the server: the rest of a running step, and the decodes that share the prompt's own.
    waited_s = traffic.first - traffic.ready
    size, timing = fit(waited_s)
    plain_s = float(np.median(timing.step_s(batch, context))) if len(rows) else 0
    for overhead in parameters.OVERHEAD_STEPS:
        other = fit(np.maximum(waited_s - overhead * plain_s, waited_s / 10))
        size, timing = other if other[0] < parameters.CLEARLY_BETTER * size else (size, timing)
    return timing


def _unlisted_stalls(traffic: Traffic, rows: Ints, residuals_s: Floats, prefill_s: Floats, kept: Floats) -> float:
    """Compare the variance of the hold-ups that no listed prompt explains with that of the listed prompts' own.

    An unlisted prompt delays all who decode meanwhile, so it shows in what the residuals of overlapping requests have
    in common. A request's own noise, or its luck in speculative decoding, does not. Cached prompts, which the fit knows
    by a small share `kept` of their time, are explained less well too.
    """
    if len(rows) < parameters.LEAST_ROWS or traffic.streamed.mean() < 1 - parameters.NOTABLE:
        return 0
    first, last = traffic.first[rows], traffic.last[rows]
    overlap_s = np.maximum(np.minimum(last[1:], last[:-1]) - first[1:], 0)
    common = (residuals_s[1:] * residuals_s[:-1])[overlap_s > 0].sum()
    if common <= parameters.LEAST_STALL**2 * (overlap_s**2).sum():
        return 0
    busy_s = np.subtract(*union(traffic.ready, traffic.last)[::-1]).sum()
    ratio = float(common / max((prefill_s**2).sum() * overlap_s.sum() / busy_s, 1e-12))
    return (
        ratio if ratio > parameters.LEAST_UNLISTED + parameters.CACHED_STALLS * np.mean(kept < parameters.CACHED) else 0
    )


def _prior(traffic: Traffic, terms: Floats, rows: Ints, per_step: Floats, step_s: float) -> Gaussian:
    """Gather what the first tokens and the gaps between tokens say of the coefficients."""
    found: list[tuple[Floats, float, float]] = []  # row of the design, value, standard deviation
    no_prefill, no_step = np.zeros(_PREFILL_TERMS), np.zeros(per_step.shape[1])

    # A prefill takes some part of the time to the first token, and all together take some part of the run.
    busy_s = float(np.subtract(*union(traffic.ready, traffic.last)[::-1]).sum())
    size = traffic.prompt + traffic.prompt.mean() / 4 + 1
    most_s = np.minimum(traffic.first - traffic.ready, busy_s * size / size.sum()) + 1e-6
    groups = np.array_split(np.argsort(traffic.prompt, kind="stable"), min(len(traffic), parameters.PROMPT_GROUPS))
    for group in groups:
        limit_s = float(np.median(most_s[group]))
        sd_s = parameters.FIRST_TOKEN_SHARE[1] * limit_s * np.sqrt(len(groups))
        found.append((np.append(terms[group].mean(axis=0), no_step), parameters.FIRST_TOKEN_SHARE[0] * limit_s, sd_s))
    scales = np.append(most_s.mean() / np.maximum(terms.mean(axis=0), terms[:, 1].mean() + 1e-3), no_step + step_s)
    scales[[0, 1, _PREFILL_TERMS]] *= 3
    found += [(row, 0.0, scale) for row, scale in zip(np.eye(len(scales)), scales, strict=True)]

    # The median gap is a plain step where most steps held no prompt: few waited, or the others stand out.
    gap, duration = traffic.gap[rows], (traffic.last - traffic.first)[rows]
    waiting = union(traffic.ready, traffic.first)
    waited_s = covered_until(*waiting, traffic.last[rows]) - covered_until(*waiting, traffic.first[rows])
    plain = (gap > 0) & ((waited_s < duration / 2) | (duration > parameters.STALLED * gap * traffic.steps[rows]))
    if plain.any():
        row = np.append(no_prefill, np.average(per_step[plain], axis=0, weights=traffic.steps[rows][plain]))
        mean_s = float(np.average(gap[plain], weights=traffic.steps[rows][plain]))
        found.append((row, mean_s, parameters.GAP_SD * mean_s / np.sqrt(plain.mean())))
    design, values, sds = map(np.array, zip(*found, strict=True))
    return Gaussian.least_squares(design / sds[:, None], values / sds)
