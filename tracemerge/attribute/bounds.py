"""Turn errors into 95% bounds.

Until all hosts are summed, a row carries two errors: `variance_j2`, which is independent between sensors, and
`shared_j`, a standard deviation that they have in common. Both simply add. fit/covariance.py computes them.
"""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Floats
from tracemerge.model.confidence import FLOOR, RESOLVED, Z95, is_resolved

ERRORS = ["variance_j2", "shared_j"]
RUN_SD = "run_sd_j"  # the standard deviation from the run's own readings, without a replay or the learned prior
REPLAYED = "replayed_s"  # the time of the work that a replay measured


def half_width(rows: pd.DataFrame) -> Floats:
    """Compute the 95% half-width that ERRORS amount to. `interval` may still raise it to FLOOR."""
    return np.asarray(Z95 * np.sqrt(rows.variance_j2.to_numpy(float) + rows.shared_j.to_numpy(float) ** 2), float)


def interval(energy_j: Floats, half_j: Floats, missing_j: Floats | float = 0) -> tuple[Floats, Floats]:
    """Compute the lower and upper bounds, never within FLOOR of the energy. What may be missing raises the upper."""
    half_j = np.maximum(half_j, FLOOR * energy_j)
    low = energy_j - half_j
    high = np.add(half_j, energy_j, out=half_j)  # in place, since there may be millions of calls
    high += missing_j
    return np.maximum(low, 0, out=low), high


def with_bounds(rows: pd.DataFrame, peak_w: float) -> pd.DataFrame:
    """Replace ERRORS with `low_j`, `high_j`, `resolved` and `resolved_by`.

    Time with no readings may have drawn `peak_w`, which raises the upper bound. Two more columns are added: `sd_j`, the
    standard deviation without FLOOR, and `shared_sd_j`, the part of it that would be the same in another run.
    """
    energy, half = rows.energy_j.to_numpy(float), half_width(rows)
    low, high = interval(energy, half, rows.unmeasured_s.to_numpy(float) * peak_w)
    resolved = is_resolved(energy, low, high)
    sd, shared = np.where(np.isnan(energy), np.nan, np.array([half / Z95, rows.shared_j], float))
    run_sd_j, replayed_s = (np.asarray(rows.get(name, np.nan), float) for name in (RUN_SD, REPLAYED))
    needs_evidence = Z95 * run_sd_j > RESOLVED * energy
    by_replay = needs_evidence & (replayed_s > rows.time_s.to_numpy(float) / 2)
    source = np.select([by_replay, needs_evidence], ["replay", "prior"], "run").astype(object)
    source[~resolved] = None
    bounds = {"low_j": low, "high_j": high, "resolved": resolved, "sd_j": sd, "shared_sd_j": shared}
    added = pd.DataFrame(bounds | {"resolved_by": pd.Series(source, rows.index, str)}, rows.index)
    return pd.concat([rows.drop(columns=[*ERRORS, RUN_SD, REPLAYED], errors="ignore"), added], axis=1)
