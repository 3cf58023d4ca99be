"""Give kernels and regions their induced energy: what they make the device draw at other times, less what they get."""

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.channels import THROTTLED
from tracemerge.attribute.assign.energy import ItemEnergy
from tracemerge.attribute.fit import parameters
from tracemerge.model.columns.tables import Ints
from tracemerge.model.confidence import Z95

# Until all hosts are summed, a row carries these, which add. InducedModel.of_rows explains the first five.
_SUMS = [
    f"induced_{name}"
    for name in ("sum_j", "variance_j2", "shared_j", "left_j", "prior_j", "doubted_s", "unfitted_s", "throttled_s")
]
_DOUBTED, _UNFITTED, _THROTTLED = 5, 6, 7  # the positions of the last three: times for which there is no figure


def sums(energy: ItemEnergy, group: Ints, groups: int, members: sparse.csr_array | None = None) -> pd.DataFrame:
    """Sum one host's induced energy and its errors, for the rows that `ItemEnergy.totals` gives."""
    rows = np.zeros((groups if members is None else members.shape[0], len(_SUMS)))
    for part in energy.sensors:
        fractions = part.fractions(group, groups, members)
        time_s = part.errors.class_time
        if part.errors.doubt_j.any():
            rows[:, _DOUBTED] += fractions @ time_s
        # A controller that holds the power down makes up for what work draws, and that would pass for an after-effect.
        if part.channel.throttled_s(THROTTLED, part.working) > parameters.THROTTLED_SHARE * time_s.sum():
            rows[:, _THROTTLED] += fractions @ time_s
        elif part.induced:
            rows[:, :_DOUBTED] += part.induced.of_rows(fractions)
        else:
            rows[:, _UNFITTED] += fractions @ time_s
    return pd.DataFrame(rows, columns=_SUMS)


def with_induced(rows: pd.DataFrame, basis: str) -> pd.DataFrame:
    """Replace the hosts' sums with `induced_j` and its bounds, or with `induced_reason` where it is null.

    For an inseparable row the bounds stay: they then say what the prior allows, as if unresolved.
    """
    joules, variance, shared, left, prior, doubted_s, unfitted_s, throttled_s = (
        rows[name].to_numpy(float) for name in _SUMS
    )
    energy, half = rows.energy_j.to_numpy(float), Z95 * np.sqrt(variance + shared**2)
    reasons = {
        "unmeasured": np.isnan(energy),
        "no_device_trace": np.full(len(rows), basis != "launches"),
        "unexplained": doubted_s > 0,
        "throttled": throttled_s > 0,
        "few_readings": unfitted_s > 0,
        "inseparable": left > np.maximum(parameters.INDUCED_LEFT * prior, parameters.INDUCED_NEGLIGIBLE * energy),
    }
    reason = pd.Series(np.select(list(reasons.values()), list(reasons), ""), rows.index, str)
    bounded = reason.isin(["", "inseparable"])
    return rows.drop(columns=_SUMS).assign(
        induced_j=np.where(reason == "", np.maximum(joules, -energy), np.nan),
        induced_low_j=np.where(bounded, np.maximum(joules - half, -energy), np.nan),
        induced_high_j=np.where(bounded, np.maximum(joules + half, -energy), np.nan),
        induced_reason=reason.where(reason != ""),
    )
