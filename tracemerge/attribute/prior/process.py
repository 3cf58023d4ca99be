"""Predict a kernel's power from its features, as a Gaussian process over the kernels that replays have measured.

It predicts the logarithm of a kernel's *load*: its power above idle, over the GPU's power cap above idle. The
covariance of two kernels is a sum of *terms*, one for each way in which they can be alike, such as doing the same
operation in a similar launch shape. Each term is

    spread² × (1 if some features are equal, else 0) × exp(−Σ (difference in another feature / its scale)² / 2)

and learning.py fits the spreads and scales. Predictions that rest on the same terms share their errors, and a kernel
that resembles no sample keeps the whole spread of every term.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.prior import PowerPrior

# The process is over ln(load + LOAD_OFFSET), so that small loads have small errors. Its mean of 0 is a load of 0.6.
LOAD_OFFSET = 0.4
_FAR = 40  # correlations stop at exp(−_FAR), which is as good as none. Smaller numbers would slow the arithmetic


class Term(NamedTuple):
    """One way in which two kernels can be alike. With no features, it is what all kernels have in common."""

    equal: tuple[str, ...] = ()  # the features in which they must be equal
    close: tuple[str, ...] = ()  # the features with whose differences the likeness fades
    only: str = ""  # if given, both must do this operation


class View(NamedTuple):
    """The process for traces with one level of detail: GPU metrics, operators' shapes, or launches alone.

    Each view is learned by itself, from the samples that have that detail.
    """

    needs: str  # a feature that is known only where the trace has that detail
    terms: Mapping[str, Term]


_SIZE = ("blocks", "threads", "brevity")
_LAUNCH = (*_SIZE, "wave_time", "block_size", "block_rate", "registers", "shared")
_UNITS = ("active", "issue", "tensor", "memory")
_RATES = ("flop_rate", "byte_rate")
_COMMON_TERMS = {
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
    # A new trace shares none of these with the samples. They add the error that no feature can predict.
    "run": Term(("run",)),
    "run by operation": Term(("run", "operation")),
    "kernel": Term(("kernel",)),
    "unknown kernel": Term(("kernel",), only="other"),
    "variant": Term(("variant",)),
}
_TILE = Term(close=("tile_short", "tile_long", "brevity"), only="tensor_product")
# The most detailed first. A kernel is predicted by the first view whose `needs` it has.
VIEWS = {
    "activity": View(
        "issue",
        _COMMON_TERMS
        | {
            "units": Term(close=_UNITS),
            "units by operation": Term(("operation",), _UNITS),
            "units by launch": Term(close=(*_UNITS, *_LAUNCH)),
        },
    ),
    "counts": View("flop_rate", _COMMON_TERMS | {"rates": Term(close=_RATES), "tile": _TILE}),
    "launch": View("brevity", _COMMON_TERMS | {"size": Term(close=_SIZE), "tile": _TILE}),
}


def closeness(kernels: pd.DataFrame, features: Sequence[str], scales: Mapping[str, float]) -> Floats:
    """Compute the squared-exponential correlation of each pair of kernels in these features, with these length scales.

    A kernel that lacks one of the features is correlated only with itself.
    """
    values = kernels[list(features)].to_numpy(float) / [scales[feature] for feature in features]
    is_known = np.isfinite(values).all(axis=1)
    values = np.where(is_known[:, None], values - values[is_known.argmax()], 0)  # centred, against rounding errors
    half_square = np.where(is_known, (values**2).sum(axis=1) / 2, _FAR)
    # One product gives −|a − b|²/2, as a·b − |a|²/2 − |b|²/2.
    ones = np.ones(len(values))
    exponent = np.c_[values, -half_square, ones] @ np.c_[values, ones, -half_square].T
    np.fill_diagonal(exponent, 0)
    return np.asarray(np.exp(np.maximum(exponent, -_FAR, out=exponent), dtype=np.float32))


def sameness(kernels: pd.DataFrame, term: Term) -> Flags:
    """Flag the pairs of kernels that a term applies to: those that agree in its `equal` features and its operation."""
    codes = np.zeros(len(kernels), int)
    for feature in term.equal:
        # Each row is a variant of its own.
        own = np.arange(len(kernels)) if feature == "variant" else pd.factorize(kernels[feature])[0]
        codes = pd.factorize(codes * len(kernels) + own)[0]
    applies = (kernels.operation == term.only).to_numpy() if term.only else True
    # Other kernels get -1 as a row and -2 as a column, so that they match nothing.
    rows, columns = np.where(applies, codes, -1).astype(np.int16), np.where(applies, codes, -2).astype(np.int16)
    return np.asarray(np.equal.outer(rows, columns))


def observations(samples: pd.DataFrame) -> tuple[Floats, Floats]:
    """Give each sample's ln(load + LOAD_OFFSET), and the variances of their errors."""
    shifted = samples.load.clip(lower=0).to_numpy() + LOAD_OFFSET
    return np.log(shifted), (samples.load_sd.to_numpy() / shifted) ** 2


def predict(prior: PowerPrior, kernels: pd.DataFrame) -> Gaussian:
    """Predict the loads of one run's variants. Each has its features, its `gpu`'s name and its `kernel`'s number."""
    kernels = kernels.assign(run=-1, kernel=-1 - kernels.kernel)  # negative, to equal no sample's
    mean, covariance = np.zeros(len(kernels)), np.zeros((len(kernels), len(kernels)))
    waiting = np.ones(len(kernels), bool)
    for name, view in VIEWS.items():
        rows = np.flatnonzero(waiting & kernels[view.needs].notna())
        if len(rows) and name in prior.spreads:
            found = _predict_in_view(prior, name, kernels.iloc[rows])
            mean[rows], covariance[np.ix_(rows, rows)], waiting[rows] = found.mean, found.covariance, False
    # From the logarithm back to the load: the mean and covariance of a log-normal distribution.
    shifted = np.exp(mean + np.diag(covariance) / 2)
    return Gaussian(shifted - LOAD_OFFSET, np.outer(shifted, shifted) * np.expm1(covariance))


def _predict_in_view(prior: PowerPrior, name: str, kernels: pd.DataFrame) -> Gaussian:
    """Build the covariance of the samples and the kernels together, and condition the kernels on the samples."""
    view, spreads = VIEWS[name], prior.spreads[name]
    samples = prior.samples[prior.samples[view.needs].notna()]
    both = pd.concat([samples, kernels], ignore_index=True)
    terms = {term: spreads[label] for label, term in view.terms.items() if label in spreads}
    covariance = np.zeros((len(both), len(both)), np.float32)
    for close in dict.fromkeys(term.close for term in terms):  # `closeness` is slow, so terms share it
        variance = np.zeros_like(covariance)
        for term, spread in terms.items():
            if term.close == close:
                variance += np.float32(spread**2) * sameness(both, term)
        covariance += variance * closeness(both, close, prior.scales[name]) if close else variance
    values, variances = observations(samples)
    process = Gaussian(np.zeros(len(both)), np.asarray(covariance, float))
    return process.condition_on_values(
        np.arange(len(samples)), values, np.diag(variances), wanted=slice(len(samples), None)
    )
