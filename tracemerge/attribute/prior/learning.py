"""Fit the hyperparameters of the process in process.py: each term's spread, and each feature's length scale."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from tracemerge.attribute.prior.process import VIEWS, Term, closeness, observations, sameness
from tracemerge.model.columns.tables import Floats
from tracemerge.model.prior import GpuModel, PowerPrior

FEWEST_SAMPLES = 30  # from which a view is learned
# Normal priors on the logarithms of the spreads and scales, so that few samples give no extreme ones.
_LOG_SPREAD, _LOG_SPREAD_SD = -3.2, 1.5
_LOG_SCALE, _LOG_SCALE_SD = 0.4, 1.0
_ITERATIONS = 60


def learn(samples: pd.DataFrame, gpus: Mapping[str, GpuModel]) -> PowerPrior:
    """Fit every view for which there are enough samples."""
    spreads, scales = {}, {}
    for name, view in VIEWS.items():
        if len(own := samples[samples[view.needs].notna()]) >= FEWEST_SAMPLES:
            spreads[name], scales[name] = _fit_view(own, view.terms)
    return PowerPrior(samples, gpus, spreads, scales)


def _fit_view(samples: pd.DataFrame, terms: Mapping[str, Term]) -> tuple[dict[str, float], dict[str, float]]:
    """Maximise the marginal likelihood of the samples over the terms' spreads and the features' scales."""
    features = sorted({feature for term in terms.values() for feature in term.close})
    values, noise = observations(samples)
    same = {label: sameness(samples, term) for label, term in terms.items()}
    squares = {name: _squared_differences(samples[name].to_numpy()) for name in features}
    centre = np.repeat([_LOG_SPREAD, _LOG_SCALE], [len(terms), len(features)])
    width = np.repeat([_LOG_SPREAD_SD, _LOG_SCALE_SD], [len(terms), len(features)])

    def unpack(logarithms: Floats) -> tuple[dict[str, float], dict[str, float]]:
        """Turn the optimiser's vector into the spreads by term and the scales by feature."""
        spreads, scales = np.split(np.exp(logarithms), [len(terms)])
        return dict(zip(terms, spreads.tolist(), strict=True)), dict(zip(features, scales.tolist(), strict=True))

    def cost(logarithms: Floats) -> tuple[float, Floats]:
        """Compute minus the log of the likelihood and the prior, and its gradient."""
        spreads, scales = unpack(logarithms)
        close = {names: closeness(samples, names, scales) for names in {term.close for term in terms.values()} if names}
        parts = {label: spreads[label] ** 2 * same[label] * close.get(term.close, 1) for label, term in terms.items()}
        covariance = np.diag(noise) + sum(parts.values())
        precision = np.linalg.inv(covariance)
        alpha = precision @ values  # as in Rasmussen and Williams, equation 5.9
        slope = precision - np.outer(alpha, alpha)  # twice the derivative by the covariance
        weighted = {term: slope * part for term, part in parts.items()}
        by_scale = [
            np.vdot(squares[feature], sum(weighted[term] for term in terms if feature in terms[term].close))
            / (2 * scales[feature] ** 2)
            for feature in features
        ]
        offset = (logarithms - centre) / width
        gradient = np.append([one.sum() for one in weighted.values()], by_scale) + offset / width
        return float(alpha @ values + np.linalg.slogdet(covariance)[1] + offset @ offset) / 2, gradient

    return unpack(minimize(cost, centre, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}).x)


def _squared_differences(values: Floats) -> Floats:
    """Square the difference of each pair. It is 0 where either is missing."""
    return np.asarray(np.nan_to_num(np.subtract.outer(values, values) ** 2))
