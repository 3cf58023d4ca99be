"""Predict a kernel's power from its features, as a Gaussian process over the kernels that replays have measured.

The quantity is a kernel's *load*: its power above idle, over the GPU's power cap above idle. Causes of likeness, such
as one operation in a similar launch shape, are *terms* that add up in the logarithm of the load. Predictions that rest
on the same terms share their errors, and a kernel that resembles no sample keeps the whole spread of every term.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.prior import PowerPrior

# The process is over ln(load + OFFSET), so that small loads have small errors. A load of 0.6, its mean, then gives 0.
OFFSET = 0.4
_FAR = 40  # minus the logarithm of a correlation that is as good as none. Smaller ones would slow the arithmetic


class Term(NamedTuple):
    """A cause of likeness: it is common to kernels that have the `equal` features, and fades with the `close` ones."""

    equal: tuple[str, ...] = ()
    close: tuple[str, ...] = ()
    only: str = ""  # the one operation that it applies to


class View(NamedTuple):
    """The terms for kernels of which the trace gives one more feature, `needs`. Each view is learned by itself."""

    needs: str
    terms: Mapping[str, Term]


_SIZE = ("blocks", "threads", "brevity")
_LAUNCH = (*_SIZE, "wave_time", "block_size", "block_rate", "registers", "shared")
_UNITS = ("active", "issue", "tensor", "memory")
_RATES = ("flop_rate", "byte_rate")
_ALWAYS = {
    "all": Term(),
    "launch": Term(close=_LAUNCH),
    "precision": Term(("precision",)),
    "style": Term(("operation", "style")),
    "operation by size": Term(("operation",), _SIZE),
    "operation by launch": Term(("operation",), _LAUNCH),
    "stem": Term(("stem",)),
    "stem by launch": Term(("stem",), _LAUNCH),
    "routine": Term(("routine",)),
    "routine by launch": Term(("routine",), _LAUNCH),
    "gpu": Term(("gpu",)),
    "gpu by operation": Term(("gpu", "operation")),
    "gpu by size": Term(("gpu",), _SIZE),
    # A new trace shares none of these with the samples. They stand for its data and for all that no feature tells.
    "run": Term(("run",)),
    "run by operation": Term(("run", "operation")),
    "kernel": Term(("kernel",)),
    "unknown kernel": Term(("kernel",), only="other"),
    "variant": Term(("variant",)),
}
_TILE = Term(close=("tile_short", "tile_long", "brevity"), only="tensor_product")
# The most telling first. A kernel is predicted by the first view whose feature it has.
VIEWS = {
    "activity": View(
        "issue",
        _ALWAYS
        | {
            "units": Term(close=_UNITS),
            "units by operation": Term(("operation",), _UNITS),
            "units by launch": Term(close=(*_UNITS, *_LAUNCH)),
        },
    ),
    "counts": View("flop_rate", _ALWAYS | {"rates": Term(close=_RATES), "tile": _TILE}),
    "launch": View("brevity", _ALWAYS | {"size": Term(close=_SIZE), "tile": _TILE}),
}


def closeness(kernels: pd.DataFrame, features: Sequence[str], scales: Mapping[str, float]) -> Floats:
    """Correlate kernels by how close their features are, given the difference in each over which likeness fades.

    A kernel that lacks one of the features is close only to itself.
    """
    values = kernels[list(features)].to_numpy(float) / [scales[feature] for feature in features]
    is_known = np.isfinite(values).all(axis=1)
    values = np.where(is_known[:, None], values - values[is_known.argmax()], 0)
    half_square = np.where(is_known, (values**2).sum(axis=1) / 2, _FAR)
    # One product gives −|a − b|²/2, as a·b − |a|²/2 − |b|²/2.
    ones = np.ones(len(values))
    exponent = np.c_[values, -half_square, ones] @ np.c_[values, ones, -half_square].T
    np.fill_diagonal(exponent, 0)
    return np.asarray(np.exp(np.maximum(exponent, -_FAR, out=exponent), dtype=np.float32))


def sameness(kernels: pd.DataFrame, term: Term) -> Flags:
    """Flag the pairs of kernels that a term applies to."""
    codes = np.zeros(len(kernels), int)
    for feature in term.equal:
        own = np.arange(len(kernels)) if feature == "variant" else pd.factorize(kernels[feature])[0]
        codes = pd.factorize(codes * len(kernels) + own)[0]
    applies = (kernels.operation == term.only).to_numpy() if term.only else True
    return np.asarray(np.equal.outer(*(np.where(applies, codes, apart).astype(np.int16) for apart in (-1, -2))))


def observations(samples: pd.DataFrame) -> tuple[Floats, Floats]:
    """Give the samples' loads on the process's scale, and the variances of their errors."""
    shifted = samples.load.clip(lower=0).to_numpy() + OFFSET
    return np.log(shifted), (samples.load_sd.to_numpy() / shifted) ** 2


def predict(prior: PowerPrior, kernels: pd.DataFrame) -> Gaussian:
    """Predict the loads of one run's kernels, which have features, a `gpu` and a number for each `kernel`."""
    kernels = kernels.assign(run=-1, kernel=-1 - kernels.kernel)  # the samples' numbers count from 0
    mean, covariance = np.zeros(len(kernels)), np.zeros((len(kernels), len(kernels)))
    left = np.ones(len(kernels), bool)
    for name, view in VIEWS.items():
        rows = np.flatnonzero(left & kernels[view.needs].notna())
        if len(rows) and name in prior.spreads:
            found = _predict_in_view(prior, name, kernels.iloc[rows])
            mean[rows], covariance[np.ix_(rows, rows)], left[rows] = found.mean, found.covariance, False
    # From the logarithm back to the load: the mean and covariance of a log-normal distribution.
    shifted = np.exp(mean + np.diag(covariance) / 2)
    return Gaussian(shifted - OFFSET, np.outer(shifted, shifted) * np.expm1(covariance))


def _predict_in_view(prior: PowerPrior, name: str, kernels: pd.DataFrame) -> Gaussian:
    view, spreads = VIEWS[name], prior.spreads[name]
    samples = prior.samples[prior.samples[view.needs].notna()]
    both = pd.concat([samples, kernels], ignore_index=True)
    terms = {term: spreads[label] for label, term in view.terms.items() if label in spreads}
    covariance = np.zeros((len(both), len(both)), np.float32)
    for close in dict.fromkeys(term.close for term in terms):
        variance = np.zeros_like(covariance)
        for term, spread in terms.items():
            if term.close == close:
                variance += np.float32(spread**2) * sameness(both, term)
        covariance += variance * closeness(both, close, prior.scales[name]) if close else variance
    values, variances = observations(samples)
    process = Gaussian(np.zeros(len(both)), np.asarray(covariance, float))
    return process.observed(np.arange(len(samples)), values, np.diag(variances), asked=slice(len(samples), None))
