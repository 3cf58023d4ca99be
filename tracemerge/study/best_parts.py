"""Find the best setting for each large kernel and region, and what it would save over the best for the whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tracemerge.model.comparison import UNCLEAR
from tracemerge.model.result import RegionPath, Result
from tracemerge.study import breakdown, costs
from tracemerge.study.changes import basis_for, changes, stacked

COLUMNS = ["part", "path", "best", "tied", "energy_j", "saving_j", "low_j", "high_j", "added_s", "counts"]
_LEAST_SHARE = 0.01  # of the total, for a part to be listed


def best_parts(by_setting: Mapping[str, Sequence[Result]], overall: str, per: str | None) -> pd.DataFrame:
    """Give a row for each part that every setting has. `overall` is the setting of least energy for the whole.

    A row `counts` towards the sum of savings if its saving is clear and no listed region lies within it.
    """
    tables = {run: breakdown.parts(run, per) for runs in by_setting.values() for run in runs}
    if any(rows is None for rows in tables.values()) or costs.sampling_differs(tables):
        return pd.DataFrame(columns=COLUMNS)
    least_j = _LEAST_SHARE * costs.total(by_setting[overall][0], per).cost_j.mean()
    found = []
    for part in ("region", "kernel"):
        own = {run: rows[rows.scope == part] for run, rows in tables.items() if rows is not None}
        first = own[by_setting[overall][0]]
        paths = set(first.path[first.cost_j >= least_j]).intersection(*(rows.path for rows in own.values()))
        if len(paths) > 1:
            kept = {run: rows[rows.path.isin(paths)] for run, rows in own.items()}
            found.append(_best_settings(by_setting, kept, overall, paths).assign(part=part))
    return pd.concat(found, ignore_index=True)[COLUMNS] if found else pd.DataFrame(columns=COLUMNS)


def _best_settings(
    by_setting: Mapping[str, Sequence[Result]],
    tables: Mapping[Result, pd.DataFrame],
    overall: str,
    paths: set[RegionPath],
) -> pd.DataFrame:
    runs = {setting: stacked([tables[run] for run in own]) for setting, own in by_setting.items()}
    sensors = {setting: [costs.used_sensors(run) for run in own] for setting, own in by_setting.items()}
    means_j = {setting: rows.groupby("path", sort=False).cost_j.mean().to_dict() for setting, rows in runs.items()}
    best = {path: min(runs, key=lambda setting: means_j[setting][path]) for path in sorted(paths)}
    # By a part's best setting and another: the change from the first to the second.
    tests = {
        (one, other): _by_path(changes(runs[one], runs[other], basis_for(sensors[one], sensors[other])))
        for one in set(best.values())
        for other in runs
    }
    rows = []
    for path, setting in best.items():
        against = {other: tests[setting, other][path] for other in runs}
        test, is_other = against[overall], setting != overall
        is_innermost = not any(len(inner) > len(path) and inner[: len(path)] == path for inner in paths)
        rows.append(
            {
                "path": path,
                "best": setting,
                "tied": [other for other, row in against.items() if other != setting and row.verdict == UNCLEAR],
                "energy_j": test.a_cost_j,
                "saving_j": test.change_j,
                "low_j": test.low_j if is_other else 0.0,
                "high_j": test.high_j if is_other else 0.0,
                "added_s": test.a_time_s - test.b_time_s,
                "counts": bool(is_innermost and test.verdict != UNCLEAR),
            }
        )
    return pd.DataFrame(rows).sort_values(["saving_j", "energy_j"], ascending=False)


def _by_path(rows: pd.DataFrame) -> dict[RegionPath, Any]:
    return dict(zip(rows.path, rows.itertuples(), strict=True))
