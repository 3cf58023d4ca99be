"""Which single steps of a long run are worth showing."""

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.result import work_plus_idle

_DEVIATIONS, _LEAST = 7.5, 0.1  # an outlier's distance from the median: in median deviations, and as a part of it


def ranked(steps: pd.DataFrame) -> pd.DataFrame:
    """Sort steps by `cost_j`. Add its `excess` over the median, and `oddness`, which is above 1 for an outlier."""
    rows = steps.assign(cost_j=work_plus_idle(steps))
    figures = rows[["cost_j", "time_s"]].astype(float)
    usual = figures[~rows.skipped].median()
    distance = (figures - usual).abs()
    limit = np.maximum(_DEVIATIONS * distance[~rows.skipped].median(), _LEAST * usual)
    rows = rows.assign(excess=figures.cost_j / usual.cost_j - 1, oddness=(distance / limit).max(axis=1).fillna(0))
    return rows.sort_values(["cost_j", "time_s"], ascending=False, kind="stable")


def notable(steps: pd.DataFrame, most: int) -> pd.DataFrame:
    """Select `most` of the `ranked` steps: the oddest outliers for up to half, and the costliest for the rest."""
    outliers = steps[steps.oddness > 1].nlargest(most // 2, "oddness").index
    return steps[steps.index.isin(outliers.append(steps.index.drop(outliers))[:most])]


def costliest(steps: pd.DataFrame) -> str:
    """Name the costliest step after the warm-up, and the oddest outliers. With under three steps, say nothing."""
    rows = ranked(steps[~steps.skipped]).dropna(subset="excess") if len(steps) else steps
    if len(rows) < 3:
        return ""
    top, odd = rows.iloc[0], rows[rows.oddness > 1].sort_values("oddness", ascending=False, kind="stable").step
    named = text.listed(map("{:,}".format, odd), 3)
    return (
        f"The costliest step is number {top.step:,}, at {text.rounded(top.cost_j, top.cost_j / 30)} J, "
        f"{top.excess:.0%} above the median. "
    ) + (
        f"Outliers in cost or time: {'steps' if len(odd) > 1 else 'step'} {named}."
        if len(odd)
        else "None is an outlier."
    )
