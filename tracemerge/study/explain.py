"""Say where a change lies: in which part of the program, and which kernels went and came there."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.comparison import LESS, MORE, REMAINDER, TOTAL, USUAL_STEP, Explanation
from tracemerge.model.result import RegionPath, Result, repeats
from tracemerge.study import breakdown, costs

_MOST = 2 / 3  # of a change: the share that accounts for it
_SAME_SIZE = 0.1  # parts that differ by less are as deep as each other, and kernels are equal
_PREFERRED = ("module", "region", "family", "operator", "kernel")  # among parts that are as deep
_DWINDLED = 0.2  # a kernel that keeps at most this share of its time counts as gone
_LEAST_NAMED = 0.002  # of the total, for a part's change to be worth a finding
_MOST_RENAMED = 30  # unpaired sibling regions on a side. With more, two that share a child's name may do so by chance


def explain(
    rows: pd.DataFrame,
    a: Sequence[Result],
    b: Sequence[Result],
    per: str | None,
    path_in_b: Mapping[RegionPath, RegionPath],
) -> Explanation:
    """Find the smallest part that accounts for the change, or failing that for the largest clear change of any part."""
    whole = rows[rows.scope.isin([TOTAL, USUAL_STEP])].iloc[-1]
    whole_j = whole.change_j if whole.verdict in (LESS, MORE) else np.nan
    is_idle = bool((whole.b_idle_j - whole.a_idle_j) / whole_j >= _MOST)
    parts = rows[rows.scope.isin(_PREFERRED)]
    parts = parts.assign(change_j=parts.change_j * _net_shares(parts))
    parts = parts[(parts.name != REMAINDER) & (parts.change_j.abs() >= _LEAST_NAMED * whole.a_cost_j)]
    is_clear = (parts.low_j > 0) | (parts.high_j < 0)
    culprit = _deepest(parts[is_clear], whole_j)
    if culprit is None:
        culprit = _deepest(parts[is_clear], _largest(parts[is_clear]))
    if culprit is None:
        return Explanation(unclear=_deepest(parts, _largest(parts)) if pd.notna(whole_j) else None, is_idle=is_idle)
    row = rows.iloc[culprit]
    larger = parts[~is_clear & (_MOST * parts.change_j.abs() > abs(parts.change_j[culprit]))]
    before = _kernel_seconds(a, per, row.scope, row.path, rows.name[(rows.scope == "kernel") & (rows.a_runs > 0)])
    path = path_in_b.get(row.path, row.path)
    after = _kernel_seconds(b, per, row.scope, path, rows.name[(rows.scope == "kernel") & (rows.b_runs > 0)])
    both = pd.DataFrame({"before": before, "after": after}).astype(float).fillna(0)
    moved = (both.after - both.before)[both.min(axis=1) <= _DWINDLED * both.max(axis=1)]
    if (row.a_work_j > 0 and before.empty) or (row.b_work_j > 0 and after.empty):  # a result does not list them
        moved = moved.iloc[:0]
    moved = moved.drop(_equal_opposites(moved))
    return Explanation(
        culprit=culprit,
        unclear=_deepest(larger, _largest(larger)),
        share=float(row.change_j / whole_j),
        is_idle=is_idle,
        went=tuple(moved[moved < 0].sort_values().index),
        came=tuple(moved[moved > 0].sort_values(ascending=False).index),
    )


def moved_modules(rows: pd.DataFrame) -> pd.Series:
    """Flag the modules whose change may be mostly work that another took over or gave up, and so no saving or loss."""
    shares = _net_shares(rows[rows.scope == "module"])
    return (shares < 1 - _MOST).reindex(rows.index, fill_value=False)


def _largest(parts: pd.DataFrame) -> float:
    return float(max(parts.change_j, key=abs, default=np.nan))


def _deepest(parts: pd.DataFrame, change_j: float) -> int | None:
    """Find the part that costs least among those that hold most of a change."""
    holding = parts[parts.change_j / change_j >= _MOST]
    size_j = holding[["a_cost_j", "b_cost_j"]].max(axis=1)
    smallest = holding[size_j <= size_j.min() * (1 + _SAME_SIZE)]
    order = np.lexsort((size_j[smallest.index], -smallest.path.map(len), smallest.scope.map(_PREFERRED.index)))
    return int(smallest.index[order[0]]) if len(smallest) else None


def _net_shares(parts: pd.DataFrame) -> pd.Series:
    """Give the least share of each part's change that cannot have just moved within its scope.

    Work moves when a kernel is renamed or replaced, or when a compiled module takes over that of its children.
    """
    shares = pd.Series(1.0, parts.index)
    is_remainder = parts.name == REMAINDER
    has_moved = ~np.isclose(parts.a_calls.fillna(0), parts.b_calls.fillna(0), rtol=0.01, atol=0) | is_remainder
    own_j = parts.self_change_j.mask(is_remainder, parts.b_work_j - parts.a_work_j)
    for _, moved in parts[has_moved].groupby("scope"):
        leaves = moved[np.isclose(moved.self_change_j, moved.change_j, rtol=_SAME_SIZE) & (moved.name != REMAINDER)]
        swapped = _equal_opposites(leaves.b_time_s.fillna(0) - leaves.a_time_s.fillna(0))
        shares[swapped] = 0
        others_j = own_j[moved.index].drop(swapped)
        for sign in (-1, 1):
            # A part that itself went the other way is where its children's work has gone.
            alike = others_j.index[(sign * moved.change_j[others_j.index] > 0) & (sign * others_j >= 0)]
            moved_j = -sign * others_j[sign * others_j < 0].sum()
            shares[alike] = (1 - moved_j / moved.change_j[alike].abs()).clip(lower=0)
    return shares.where(shares >= _SAME_SIZE, 0)


def _equal_opposites(seconds: pd.Series) -> list[Any]:
    """Pair gains of time with losses of the same size, and list the labels of both."""
    gains, losses = seconds[seconds > 0].sort_values(), (-seconds[seconds < 0]).sort_values()
    paired: list[Any] = []
    gain = loss = 0
    while gain < len(gains) and loss < len(losses):
        ratio = gains.iloc[gain] / losses.iloc[loss]
        if abs(ratio - 1) <= _SAME_SIZE:
            paired += [gains.index[gain], losses.index[loss]]
        gain, loss = gain + (ratio <= 1 + _SAME_SIZE), loss + (ratio >= 1 - _SAME_SIZE)
    return paired


def _kernel_seconds(
    runs: Sequence[Result], per: str | None, scope: str, path: RegionPath, counted: pd.Series
) -> pd.Series:
    """Time a part's kernels for one unit, without those that ran only outside the compared time."""
    each = [breakdown.kernels_in(run, scope, path) / repeats(run) / costs.amounts(run).get(str(per), 1) for run in runs]
    seconds = pd.concat(each).groupby(level=0).sum() / len(runs)
    return pd.Series(seconds[seconds.index.isin(counted)])


def pair_renamed_regions(a: Iterable[RegionPath], b: Iterable[RegionPath]) -> dict[RegionPath, RegionPath]:
    """Map each of B's paths to A's, so that what lies beneath a renamed region is still compared.

    Two sibling regions, each on one side only, are taken for one if they alone have children of the same name.
    """
    children_a, children_b = _children(a), _children(b)
    path_in_a: dict[RegionPath, RegionPath] = {}
    waiting: list[tuple[RegionPath, RegionPath]] = [((), ())]
    while waiting:
        parent_a, parent_b = waiting.pop()
        names_a, names_b = children_a.get(parent_a, set()), children_b.get(parent_b, set())
        only_a, only_b = names_a - names_b, names_b - names_a
        pairs = []
        if max(len(only_a), len(only_b)) <= _MOST_RENAMED:
            pairs = [
                (old, new)
                for old in only_a
                for new in only_b
                if children_a.get((*parent_a, old), set()) & children_b.get((*parent_b, new), set())
            ]
        old_names = {new: old for old, new in pairs if sum(old == x or new == y for x, y in pairs) == 1}
        for name in names_b:
            path_in_a[*parent_b, name] = (*parent_a, old_names.get(name, name))
            waiting.append((path_in_a[*parent_b, name], (*parent_b, name)))
    return path_in_a


def _children(paths: Iterable[RegionPath]) -> dict[RegionPath, set[str]]:
    children: dict[RegionPath, set[str]] = {}
    for path in paths:
        children.setdefault(path[:-1], set()).add(path[-1])
    return children
