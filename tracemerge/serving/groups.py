"""Sum the requests' energy by the labels of `--label`, and by their GPUs where the log names several."""

import numpy as np
import pandas as pd

from tracemerge.attribute.bounds import interval
from tracemerge.model.columns.tables import LABEL
from tracemerge.model.confidence import Z95, is_resolved

_UNLABELLED = "(none)"


def by_labels(log: pd.DataFrame, figures: pd.DataFrame) -> pd.DataFrame:
    """Make rows of `groups`, the costliest of each label first. `figures` has a row for each of the log's."""
    labels = {column.removeprefix(LABEL): log[column] for column in log.columns if column.startswith(LABEL)}
    if log.gpu[log.timed].nunique() > 1:
        labels.setdefault("gpu", log.gpu)
    if not labels:
        return pd.DataFrame()
    return pd.concat(
        [_by_label(log, figures, values).assign(by=by) for by, values in labels.items()], ignore_index=True
    )


def _by_label(log: pd.DataFrame, figures: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    measured = figures.energy_j.notna()
    # A group with requests that have no figures has none either. Those outside the recording raise its upper bound.
    withheld = (log.timed & figures.server.isna()).groupby(values, observed=True).any()
    counted = log.timed & (measured | values.map(withheld).astype(bool))
    time_s = (log.end_ns - log.start_ns).where(log.timed, 0) / 1e9
    columns = {
        "calls": counted,
        "time_s": time_s,
        "unmeasured_s": time_s * ~measured,
        "tokens": log.output_tokens * counted,
    }
    rows = pd.DataFrame(columns).groupby(values, observed=True).sum()
    rows["tokens"] = rows.tokens.mask((counted & log.output_tokens.isna()).groupby(values, observed=True).any())
    if measured.any():
        rows = rows.join(_energy(figures, values).mask(withheld, axis=0))
        rows["per_token_j"] = rows.energy_j / rows.tokens.where(rows.tokens > 0)
        rows = rows.sort_values("energy_j", ascending=False, kind="stable")
    resolved = is_resolved(rows.energy_j, rows.low_j, rows.high_j) if measured.any() else False
    return rows.assign(
        name=[name or _UNLABELLED for name in rows.index],
        launches=0,
        resolved=resolved,
        resolved_by=np.where(resolved, "run", None),  # type: ignore[call-overload]
    ).reset_index(drop=True)


def _energy(figures: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """Sum each group's energy and its errors on each server, and then over the servers.

    Energy that one request wrongly gets, another lacks. So but for the error of the server's total, a group's errors
    vanish as it comes to hold all requests. They are single requests' own (`sd_j`), the part of those that a group of
    like requests may share (`bias_j`), and that of the split between prefill and decode (`split_j`).
    """
    terms = figures[["energy_j", "cost_j", "missing_j", "unread_j", "bias_j", "split_j", "total_sd_j"]].assign(
        variance_j2=figures.sd_j**2, least_j=figures.energy_j * figures.low_factor
    )
    sums = terms.groupby([values, figures.server], observed=True).sum()
    server = sums.index.get_level_values(1)
    others = 1 - sums.energy_j / sums.energy_j.groupby(server).transform("sum").clip(lower=1e-30)
    shared_j = np.sqrt((others * sums.bias_j) ** 2 + sums.split_j**2 + sums.total_sd_j**2)
    sd_j = np.sqrt(others.clip(lower=0) * sums.variance_j2 + shared_j**2)
    low, high = interval(sums.energy_j.to_numpy(), Z95 * sd_j.to_numpy(), sums.missing_j.to_numpy())
    # No group used more than all of them.
    total_j = sums[["energy_j", "total_sd_j", "unread_j"]].groupby(server).transform("sum")
    high = np.minimum(
        high, interval(total_j.energy_j.to_numpy(), Z95 * total_j.total_sd_j.to_numpy(), total_j.unread_j.to_numpy())[1]
    )
    columns = {
        "energy_j": sums.energy_j,
        "idle_j": sums.cost_j - sums.energy_j,
        "low_j": low * sums.least_j / sums.energy_j.clip(lower=1e-30),
        "high_j": high * figures.high_factor.groupby(figures.server).max()[server].to_numpy(),
        "sd_j": sd_j,
        "shared_sd_j": shared_j,
    }
    return pd.DataFrame(columns).groupby(level=0, observed=True).sum()
