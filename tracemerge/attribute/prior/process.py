"""Predict a kernel's power from its features, as a Gaussian process over the kernels that replays have measured.

The quantity is a kernel's *load*: its power above idle, over the GPU's power cap above idle. Causes of likeness, such
as one operation in a similar launch shape, are *terms* that add up in the logarithm of the load. Predictions that rest
on the same terms share their errors, and a kernel that resembles no sample keeps the whole spread of every term.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.prior import PowerPrior

# The process is over ln(load + OFFSET), so that small loads have small errors. A load of 0.6, its mean, then gives 0.
OFFSET = 0.4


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


class Likeness:
    """The pairwise likeness of some kernels under each term."""

    def __init__(self, kernels: pd.DataFrame) -> None:
        self._kernels = kernels
        self._squares: dict[str, Floats] = {}
        self._equals: dict[str, Floats] = {}

    def squares(self, feature: str) -> Floats:
        """Square the differences in one feature. A kernel that lacks it is infinitely far from all others."""
        if feature not in self._squares:
            values = self._kernels[feature].to_numpy(np.float32)
            squares = np.nan_to_num(np.subtract.outer(values, values) ** 2, nan=1e6, copy=False)
            np.fill_diagonal(squares, 0)
            self._squares[feature] = squares
        return self._squares[feature]

    def correlations(self, terms: Mapping[str, Term], scales: Mapping[str, float]) -> dict[str, Floats]:
        """Compute each term's matrix of correlations, given the difference in each feature over which it fades."""
        count = len(self._kernels)
        fading: dict[tuple[str, ...], Floats] = {(): np.ones((count, count), np.float32)}
        found = {}
        for name, term in terms.items():
            if term.close not in fading:
                distance = sum(self.squares(feature) * np.float32(scales[feature] ** -2) for feature in term.close)
                fading[term.close] = np.exp(distance * np.float32(-0.5))
            found[name] = fading[term.close]
            for feature in term.equal:
                found[name] = found[name] * self._equal(feature)
            if term.only:
                applies = (self._kernels.operation == term.only).to_numpy()
                found[name] = found[name] * np.outer(applies, applies)
        return found

    def _equal(self, feature: str) -> Floats:
        if feature not in self._equals:
            codes = np.arange(len(self._kernels)) if feature == "variant" else pd.factorize(self._kernels[feature])[0]
            self._equals[feature] = codes[:, None] == codes
        return self._equals[feature]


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
    terms = {term: view.terms[term] for term in spreads.keys() & view.terms.keys()}
    correlations = Likeness(both).correlations(terms, prior.scales[name])
    covariance = sum(np.float32(spreads[term] ** 2) * correlations[term] for term in sorted(terms))
    values, variances = observations(samples)
    process = Gaussian(np.zeros(len(both)), np.asarray(covariance, float))
    return process.observed(np.arange(len(samples)), values, np.diag(variances), asked=slice(len(samples), None))
