"""Did B use less energy than A? Welch's test on the runs' spread, widened by what the measurement leaves unknown."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from tracemerge import text
from tracemerge.model.columns.tables import Floats
from tracemerge.model.comparison import LESS, MORE, ONLY_A, ONLY_B, RUN, UNCLEAR, Difference
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import REPEATED, RegionPath, Result
from tracemerge.study import costs, likeness

Side = Mapping[str, Result]  # by source
_USUAL_GAIN_ERROR = 0.05  # of a sensor whose own is not known
# On the same GPU, a resolved row's systematic error is much the same on both sides. This share of it is taken to
# remain, and more as the row's calls change in length.
_REMAINING_ERROR = 0.25
_MOST_RENAMED = 30  # unpaired sibling regions on a side. With more, two that share a child's name may do so by chance


def difference(a: Side, b: Side, per: str | None = None) -> Difference:
    """Test the change from A to B of the total, of each region and of each kernel, per unit `per`."""
    (a, failed_a), (b, failed_b) = _without_failed_runs(a, "A"), _without_failed_runs(b, "B")
    for source, result in (*a.items(), *b.items()):
        costs.require_unit(result, per, source)
    results = (*a.values(), *b.values())
    shares = pd.concat([_mean_sensor_shares(a), _mean_sensor_shares(b)], axis=1).fillna(0).to_numpy()
    gain_error = max(result.sensors.gain_uncertainty.fillna(_USUAL_GAIN_ERROR).max() for result in results)

    scopes = {"total": _total_cost, "region": _region_costs, "kernel": _kernel_costs}
    tables = {scope: (_stack(a, table, per), _stack(b, table, per)) for scope, table in scopes.items()}
    regions_a, regions_b = tables["region"]
    path_in_a = _pair_renamed_regions(regions_a.path, regions_b.path)
    regions_b["path"] = pd.Series([path_in_a.get(path, path) for path in regions_b.path], dtype=object)
    frames = [changes(*sides, shares, gain_error).assign(scope=scope) for scope, sides in tables.items()]
    rows = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    rows.insert(0, "scope", rows.pop("scope"))
    if unlike := tuple(_why_unlike(a, b, per)):
        rows.loc[rows.verdict.isin([LESS, MORE]), "verdict"] = UNCLEAR

    warnings = (
        *(Caveat("unlike_runs", message) for message in unlike),
        *failed_a,
        *failed_b,
        *_warnings(results, shares, rows),
        *costs.inherited_warnings([*a.items(), *b.items()]),
    )
    return Difference(
        rows=rows,
        sources=(tuple(a), tuple(b)),
        warnings=warnings,
        per=per,
        covers=tuple(sorted({costs.time_covered(result, per) for result in results})),
        unlike=unlike,
        incomplete=tuple(sorted({code for result in b.values() for code in likeness.why_incomplete(result)})),
        renamed=tuple(sorted({(old[-1], new[-1]) for new, old in path_in_a.items() if old[-1] != new[-1]})),
        runs=pd.concat([*_run_totals(a, "A", per), *_run_totals(b, "B", per)], ignore_index=True),
    )


def _without_failed_runs(side: Side, label: str) -> tuple[Side, list[Caveat]]:
    failed = {source: why for source, result in side.items() if (why := costs.why_failed(result))}
    usable = {source: result for source, result in side.items() if source not in failed}
    if not usable:
        example = min(failed)
        raise TracemergeError(f"Every run of {label} failed, such as {example}: {failed[example]}. Run it again.")
    for source, result in usable.items():
        if not result.sensors.primary.any():
            raise TracemergeError(f"{source} has no power readings. Merge it with its recording, and diff the result.")
    warnings = [Caveat("run_left_out", f"{source} is left out: {why}. Run it again.") for source, why in failed.items()]
    return usable, warnings


def _mean_sensor_shares(side: Side) -> pd.Series:
    return pd.concat([costs.sensor_shares(result) for result in side.values()], axis=1).fillna(0).mean(axis=1)


def _total_cost(result: Result, per: str | None) -> pd.DataFrame:
    rows = costs.of_unit(result, per)
    return rows.assign(path=pd.Series([()] * len(rows), dtype=object))


def _region_costs(result: Result, per: str | None) -> pd.DataFrame:
    """Give the regions' costs, under the same paths whether or not `record --repeat` put a region around each run."""
    rows = costs.per_unit(costs.of_regions(result), result, per)
    if result.about.get("repeat", 1) < 2:
        return rows
    rows = rows.assign(path=pd.Series([path[1:] if path[0] == REPEATED else path for path in rows.path], dtype=object))
    return rows[rows.path.map(len) > 0]


def _kernel_costs(result: Result, per: str | None) -> pd.DataFrame:
    return costs.per_unit(costs.of_kernels(result), result, per)


def _stack(side: Side, table: Callable[[Result, str | None], pd.DataFrame], per: str | None) -> pd.DataFrame:
    """Stack the runs' tables of costs. A row that a run lacks cost that run nothing."""
    frames = [table(result, per) for result in side.values()]
    paths = dict.fromkeys(path for frame in frames for path in frame.path)
    nothing = dict.fromkeys(costs.FIGURES, 0.0) | {"idle_j": np.nan, "resolved": True}
    fillers = []
    for frame in frames:
        present = set(frame.path)
        if absent := [path for path in paths if path not in present]:
            fillers.append(pd.DataFrame({"path": pd.Series(absent, dtype=object), **nothing}))
    return pd.concat([*frames, *fillers], ignore_index=True)


def _pair_renamed_regions(a: Iterable[RegionPath], b: Iterable[RegionPath]) -> dict[RegionPath, RegionPath]:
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


def changes(runs_a: pd.DataFrame, runs_b: pd.DataFrame, shares: Floats, gain_error: float) -> pd.DataFrame:
    """Give each path's change in cost, with its 95% interval and its verdict.

    Args:
        runs_a: A's costs, with a row for each run and `path`.
        runs_b: B's.
        shares: Each sensor's share of the energy, with a column for each side.
        gain_error: The relative error of a sensor's gain, at 95%.
    """
    ids, paths = pd.factorize(np.concatenate([runs_a.path.to_numpy(), runs_b.path.to_numpy()]))
    a, b = _means(runs_a, ids[: len(runs_a)], len(paths)), _means(runs_b, ids[len(runs_a) :], len(paths))
    change = b.cost_j - a.cost_j
    half_width = _half_width(a, b, shares, gain_error)
    low, high, to_percent = change - half_width, change + half_width, 100 / a.cost_j.where(a.cost_j > 0)
    # Energy is power times time. Weighted by the sides' mean power, the change splits with nothing left over.
    power_w = pd.concat([side.cost_j / side.time_s.where(side.time_s > 0) for side in (a, b)], axis=1).mean(axis=1)
    from_time = (power_w * (b.time_s - a.time_s)).where(power_w.notna(), change)
    shown = ("cost_j", "work_j", "idle_j", "time_s", "calls", "runs")
    columns = {
        "path": pd.Series(paths, dtype=object),
        "name": [path[-1] if path else "total" for path in paths],
        **{f"a_{name}": a[name] for name in shown},
        **{f"b_{name}": b[name] for name in shown},
        "change_j": change,
        "low_j": low,
        "high_j": high,
        "change_percent": change * to_percent,
        "low_percent": low * to_percent,
        "high_percent": high * to_percent,
        "from_time_j": from_time,
        "from_power_j": change - from_time,
        "verdict": np.select([b.runs == 0, a.runs == 0, high < 0, low > 0], [ONLY_A, ONLY_B, LESS, MORE], UNCLEAR),
        "spread_known": (a.runs > 1) | (b.runs > 1),
    }
    return pd.DataFrame(columns)


def _means(runs: pd.DataFrame, ids: np.ndarray, count: int) -> pd.DataFrame:
    """Average each path's figures over the runs. Add the `variance` of its cost between them, and their number."""
    grouped = runs[costs.FIGURES].astype(float).groupby(ids)
    means = grouped.mean().assign(variance=grouped.cost_j.var(), runs=grouped.size()).reindex(range(count))
    return means.assign(runs=means.runs.fillna(0).astype(int))


def _half_width(a: pd.DataFrame, b: pd.DataFrame, shares: Floats, gain_error: float) -> pd.Series:
    """Give the half-width of each change's 95% interval, from the runs' spread and the systematic errors."""
    # A lone run borrows the other side's spread. No spread is less than the readings' own noise.
    noise_a, noise_b = (
        np.maximum(side.variance.fillna(other.variance).fillna(0), side.sd_j**2 - side.shared_sd_j**2) / side.runs
        for side, other in ((a, b), (b, a))
    )
    noise, most_runs = noise_a + noise_b, np.maximum(a.runs, b.runs)
    # The degrees of freedom are Welch and Satterthwaite's. A borrowed spread has those of the side that lends it.
    divisor = (noise_a**2 / (a.runs - 1)).where(a.runs > 1, 0) + (noise_b**2 / (b.runs - 1)).where(b.runs > 1, 0)
    is_borrowed = (np.minimum(a.runs, b.runs) == 1) & (most_runs > 1)
    divisor = divisor.mask(is_borrowed, noise**2 / np.maximum(most_runs - 1, 1))
    freedom = (noise**2 / divisor.where(divisor > 0)).fillna(np.inf)
    half_width = np.sqrt(stdtrit(freedom, 0.975) ** 2 * noise + Z95**2 * _systematic_variance(a, b, shares, gain_error))
    least = np.where(most_runs == 1, FLOOR, 0) * np.hypot(a.cost_j, b.cost_j)
    return pd.Series(np.maximum(half_width, least))


def _systematic_variance(a: pd.DataFrame, b: pd.DataFrame, shares: Floats, gain_error: float) -> pd.Series:
    """Give the variance of each change that more runs would not reduce: of attribution, and of the sensors' gains."""
    call_a_s, call_b_s = (side.time_s / side.calls.where(side.calls > 0) for side in (a, b))
    length_change = ((call_b_s - call_a_s).abs() / np.maximum(call_a_s, call_b_s)).fillna(1)
    cancels = (a.resolved == 1) & (b.resolved == 1) & _has_same_sensors(shares)
    remaining = np.where(cancels, np.minimum(_REMAINING_ERROR + 2 * length_change, 1), 1)
    # A sensor's gain error scales only the change in what that sensor measured.
    change_by_sensor = np.outer(a.cost_j, shares[:, 0]) - np.outer(b.cost_j, shares[:, 1])
    of_gains = (gain_error / Z95) ** 2 * (change_by_sensor**2).sum(axis=1)
    return pd.Series(remaining**2 * (a.shared_sd_j**2 + b.shared_sd_j**2) + of_gains)


def _has_same_sensors(shares: Floats) -> bool:
    return bool(np.array_equal(shares[:, 0] > 0, shares[:, 1] > 0))


def _run_totals(side: Side, label: str, per: str | None) -> Iterator[pd.DataFrame]:
    for source, result in side.items():
        rows = costs.of_unit(result, per)
        columns = {"side": label, "source": source, "time_s": rows.time_s, "energy_j": rows.cost_j}
        yield pd.DataFrame(columns | {"start_unix_s": result.start_ns / 1e9} | costs.conditions(result, len(rows)))


def _why_unlike(a: Side, b: Side, per: str | None) -> Iterator[str]:
    if found := likeness.differences({"A": [*a.values()], "B": [*b.values()]}, per):
        yield likeness.message(found, "The sides")
    results = [*a.values(), *b.values()]
    for label, side in {"A": a, "B": b}.items():
        incomplete = {source: codes for source, run in side.items() if (codes := likeness.why_incomplete(run, results))}
        if incomplete:
            named = ", ".join(sorted(set().union(*incomplete.values())))
            yield (
                f"{label} is incomplete or disturbed ({named} in {text.listed(incomplete, 3)}), and that would "
                "pass for a change, even with --per. Remove the cause that the warning names, and run it again."
            )


def _warnings(results: Iterable[Result], shares: Floats, rows: pd.DataFrame) -> Iterator[Caveat]:
    if not rows.spread_known.all():
        yield Caveat(
            "spread_unknown",
            "With one run a side, the spread between runs is unknown, and the intervals cover only the measurement. "
            "Give several runs a side to tell a change from chance.",
        )
    if not _has_same_sensors(shares):
        yield Caveat(
            "different_sensors",
            "The sides ran on different GPUs, so their gain errors do not cancel, and the intervals allow for that. "
            "Run both on the same GPUs to see small changes.",
        )
    if len(bases := sorted({result.basis for result in results})) > 1:
        kinds = " and ".join(basis.replace("none", "a recording alone") for basis in bases)
        yield Caveat(
            "mixed_basis",
            f"These results come from {kinds}, which count different things: a span gets all that was drawn while it "
            "was open, and a launch gets its own work. Make both sides in the same way.",
        )


class Finding(NamedTuple):
    passes: bool
    message: str


class Gate:
    """The limits of `diff --fail-above` and `--budget`: on the total's rise in percent, and on B's joules."""

    def __init__(self, fail_above: float | None, budget_j: float | None) -> None:
        if math.isnan(fail_above or 0) or not (budget_j is None or 0 < budget_j < math.inf):
            raise TracemergeError("--fail-above takes a percentage, and --budget a positive number of joules.")
        self._fail_above, self._budget_j = fail_above, budget_j

    def judge(self, found: Difference) -> Iterator[Finding]:
        """Yield what there is to say of each limit. What cannot be judged does not pass."""
        limit, budget_j = self._fail_above, self._budget_j
        if limit is None and budget_j is None:
            return
        total, unit = found.rows.iloc[0], f"per {found.per or RUN}"
        if found.unlike:
            yield Finding(False, f"the gate does not pass. {' '.join(found.unlike)}")
        elif not (total.a_cost_j > 0 and total.b_cost_j > 0):
            yield Finding(False, "the gate does not pass, since no energy was measured. Check the warnings.")
        elif limit is not None and total.change_percent > limit:
            clear = total.verdict == MORE
            doubt = "" if clear else ", but that is within the interval, so the gate passes. Add runs to be sure"
            what = f"energy {unit}" if found.per else "the total"
            yield Finding(not clear, f"{what} rose by {total.change_percent:.1f}%, more than {limit:g}%{doubt}.")
        if budget_j is not None and found.incomplete:
            codes = ", ".join(found.incomplete)
            yield Finding(False, f"the budget cannot be checked on an incomplete or disturbed run ({codes}).")
        elif budget_j is not None and total.b_cost_j > 0:
            within = bool(total.b_cost_j <= budget_j)
            side = "within" if within else "over"
            yield Finding(within, f"{total.b_cost_j:,.6g} J {unit} is {side} the budget of {budget_j:,.10g} J.")
