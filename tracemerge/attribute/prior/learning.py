"""Learn how far each term of the process spreads, and over what differences it fades, from measured kernels."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from tracemerge.attribute.prior.process import VIEWS, Term, closeness, observations, sameness
from tracemerge.model.columns.tables import Floats
from tracemerge.model.prior import GpuModel, PowerPrior

FEWEST_SAMPLES = 30  # for a view
# The logarithms of a spread and of a scale are drawn towards these, so that few samples give no extreme ones.
_LOG_SPREAD, _LOG_SPREAD_SD = -3.2, 1.5
_LOG_SCALE, _LOG_SCALE_SD = 0.4, 1.0
_ITERATIONS = 60


def learn(samples: pd.DataFrame, gpus: Mapping[str, GpuModel]) -> PowerPrior:
    """Fit every view for which there are enough samples."""
    spreads, scales = {}, {}
    for name, view in VIEWS.items():
        if len(own := samples[samples[view.needs].notna()]) >= FEWEST_SAMPLES:
            spreads[name], scales[name] = _likeliest(own, view.terms)
    return PowerPrior(samples, gpus, spreads, scales)


def _likeliest(samples: pd.DataFrame, terms: Mapping[str, Term]) -> tuple[dict[str, float], dict[str, float]]:
    """Maximise the marginal likelihood of the samples over the terms' spreads and the features' scales."""
    features = sorted({feature for term in terms.values() for feature in term.close})
    values, noise = observations(samples)
    same = {label: sameness(samples, term) for label, term in terms.items()}
    squares = {name: np.nan_to_num(np.subtract.outer(*[samples[name].to_numpy()] * 2) ** 2) for name in features}
    centre = np.repeat([_LOG_SPREAD, _LOG_SCALE], [len(terms), len(features)])
    width = np.repeat([_LOG_SPREAD_SD, _LOG_SCALE_SD], [len(terms), len(features)])

    def named(logarithms: Floats) -> tuple[dict[str, float], dict[str, float]]:
        spreads, scales = np.split(np.exp(logarithms), [len(terms)])
        return dict(zip(terms, spreads.tolist(), strict=True)), dict(zip(features, scales.tolist(), strict=True))

    def cost(logarithms: Floats) -> tuple[float, Floats]:
        """Compute minus the log of the likelihood and the prior, and its gradient."""
        spreads, scales = named(logarithms)
        close = {names: closeness(samples, names, scales) for names in {term.close for term in terms.values()} if names}
        parts = {label: spreads[label] ** 2 * same[label] * close.get(term.close, 1) for label, term in terms.items()}
        covariance = np.diag(noise) + sum(parts.values())
        precision = np.linalg.inv(covariance)
        pull = precision @ values
        slope = precision - np.outer(pull, pull)  # twice the derivative by the covariance
        weighted = {term: slope * part for term, part in parts.items()}
        by_scale = [
            np.vdot(squares[feature], sum(weighted[term] for term in terms if feature in terms[term].close))
            / (2 * scales[feature] ** 2)
            for feature in features
        ]
        offset = (logarithms - centre) / width
        gradient = np.append([one.sum() for one in weighted.values()], by_scale) + offset / width
        return float(pull @ values + np.linalg.slogdet(covariance)[1] + offset @ offset) / 2, gradient

    return named(minimize(cost, centre, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}).x)
