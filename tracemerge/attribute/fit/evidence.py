"""Join a replay's evidence with the run's own readings."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit.classes import Columns, Load
from tracemerge.attribute.fit.regression import Posterior, Prior, gram_of
from tracemerge.model.columns.tables import NONE, Floats
from tracemerge.model.gaussian import Gaussian


def with_evidence(prior: Prior, load: Load, columns: Columns) -> Prior:
    """Give each column the evidence on its classes, weighted by their time."""
    if not (evidence := load.evidence):
        return prior
    time_s = np.bincount(load.class_id, load.end - load.start, len(load.name)) + 1e-15
    known = np.flatnonzero(evidence.group != NONE)
    column, group = columns.of_class[known], evidence.group[known]
    share = time_s[known] / np.bincount(columns.of_class, time_s)[column]
    shares = sparse.csr_array((share, (column, group)), (columns.count, len(evidence.excess_w)))
    own_w2 = np.bincount(column, (share * evidence.own_sd_w[group]) ** 2, columns.count)
    weights = np.array([prior.idle_sd_w, evidence.idle_sd_w]) ** -2
    return replace(
        prior,
        idle_w=float(np.average([prior.idle_w, evidence.idle_w], weights=weights)),
        idle_sd_w=float(weights.sum() ** -0.5),
        evidence_share=np.asarray(shares.sum(axis=1)),
        evidence_w=shares @ evidence.excess_w,
        evidence_covariance=shares @ (shares @ evidence.covariance).T + np.diag(own_w2),
    )


def reweighed(posterior: Posterior, prior: Prior, watts: Floats, changes: Floats) -> Posterior:
    """Solve again by generalised least squares, with the readings weighted by all that is wrong with them.

    Against a vague prior it is enough to widen the bounds afterwards. Against evidence, readings whose errors are
    correlated, or that hang on the exact response, would pull too hard. `changes` has a row for each error of the
    response: what one standard deviation does to the readings.
    """
    design, weights = posterior.design, posterior.weights / posterior.inflation
    before = Gaussian(
        np.append(prior.gaussian().mean, np.zeros(len(posterior.drift))), precision=posterior.prior_precision
    )
    residual_w, weighted = watts - design @ before.mean, changes * weights
    # The response's errors are marginalised by Woodbury's identity.
    cross, inner = design.T @ weighted.T, np.linalg.inv(np.eye(len(changes)) + weighted @ changes.T)
    score = design.T @ (weights * residual_w) - cross @ inner @ (weighted @ residual_w)
    after = before.updated(gram_of(weights, design) - cross @ inner @ cross.T, score)
    values, idle = after.likeliest_above(prior.least_excess_w, len(prior.name)), len(posterior.coefficients)
    return replace(
        posterior,
        coefficients=values[:idle],
        idle_w=max(float(values[idle]), 0.0),
        drift=values[idle + 1 :],
        covariance=after.covariance,
        has_all_errors=True,
    )
