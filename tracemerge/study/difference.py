"""Did B use less energy than A? Set the sides' totals and parts against each other, if the sides are alike."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.comparison import (
    LESS,
    MORE,
    MOST_BATCHES,
    NODE,
    PARTS,
    REMAINDER,
    STEP,
    TOTAL,
    UNCLEAR,
    USUAL_STEP,
    Difference,
    Explanation,
)
from tracemerge.model.confidence import FLOOR
from tracemerge.model.errors import Caveat, TracemergeError, by_code
from tracemerge.model.result import RegionPath, Result
from tracemerge.study import breakdown, costs, likeness, soundness
from tracemerge.study.changes import DIFFERENT_SENSORS, Basis, as_one_row, basis_for, changes, spread_unknown, stacked
from tracemerge.study.explain import explain, moved_modules, pair_renamed_regions
from tracemerge.study.find_runs import is_same_run
from tracemerge.totals.headline import node_sensors

Side = Mapping[str, Result]  # by source
Tables = dict[Result, pd.DataFrame]  # of costs, for every run of both sides
_LIKE_LENGTH = 0.37  # calls that change by more share no error anyway
_FEWEST_STEPS = 5  # to tell an outlier or a correlation from
_OUTLIER_SDS, _LEAST_STEP_SD = 6, 0.02  # a step's distance from the median, in robust deviations of at least that share
_LEAST_OUTLIER_EFFECT, _MOST_OUTLIERS = 0.005, 0.15  # on the mean step; and of the steps, since more are a pattern
_MIXED_BASIS = Caveat(
    "mixed_basis",
    "Only the totals are compared, since some runs have a device trace and others only spans, which divide energy in "
    "different ways. Make both sides in the same way.",
)
_NO_BREAKDOWN = Caveat(
    "no_breakdown",
    "Only the totals are compared, since a result's regions and kernels include work that its total leaves out. If "
    "an earlier release merged its steps, merge them again.",
)
_NODE_UNKNOWN = Caveat(
    "node_unknown",
    "Only the GPUs are compared, since the whole node's energy is not known for every run and host, or cannot be "
    "divided by this unit. A slower run can save on the GPUs and lose on the node.",
)


def difference(a: Side, b: Side, per: str | None = None, scope: str | None = None) -> Difference:
    """Test the change from A to B of the total, of the whole node and of every part, per unit `per`.

    `scope` picks the GPUs or the node alone. One side may be given as both, to judge it by itself.
    """
    is_alone = a is b
    (a, failed_a), (b, failed_b) = _without_failed_runs(a, "A"), _without_failed_runs(b, "B")
    runs = [*b.items()] if is_alone else [*a.items(), *b.items()]
    for source, result in runs:
        costs.require_unit(result, per, source)
        costs.require_scope(result, per, scope, source)
    sides = _Sides(list(a.values()), list(b.values()), per)
    rows, warnings, path_in_b = sides.compare(scope)
    unlike = (*_why_unlike(a, b, per, is_alone), *([] if is_alone else _shared_runs(a, b)))
    rows.loc[rows.verdict.isin([LESS, MORE]) & (moved_modules(rows) | bool(unlike)), "verdict"] = UNCLEAR

    stale = list(_stale(b))
    incomplete = {code for result in b.values() for code in soundness.why_incomplete(result)}
    warnings = [
        *(Caveat("unlike_runs", message) for message in unlike),
        *dict.fromkeys([*failed_a, *failed_b]),
        *stale,
        *([] if is_alone else warnings),
        *costs.inherited_warnings(runs),
    ]
    totals = sides.totals(scope)
    return Difference(
        rows=rows,
        sources=(tuple(a), tuple(b)),
        warnings=tuple(warnings),
        per=per,
        covers=tuple(sorted({costs.time_covered(result, per) for _, result in runs})),
        unlike=unlike,
        incomplete=tuple(sorted(incomplete | {caveat.code for caveat in (*failed_b, *stale)})),
        renamed=tuple(sorted({(old[-1], new[-1]) for old, new in path_in_b.items() if old[-1] != new[-1]})),
        runs=pd.concat([*_run_totals(a, "A", totals), *_run_totals(b, "B", totals)], ignore_index=True),
        scope=scope or str(costs.primary_kind(sides.b[0])),
        outliers=_outliers(a, b, per, scope),
        explanation=Explanation() if unlike else explain(rows, sides.a, sides.b, per, path_in_b),
    )


class _Sides:
    """The usable runs of A and B, and the tests between them."""

    def __init__(self, a: Sequence[Result], b: Sequence[Result], per: str | None) -> None:
        self.a, self.b, self._per, self._runs = a, b, per, [*a, *b]
        self._drops_sampling = costs.sampling_differs(self._runs)
        self._nodes = {run: costs.node_total(run, per) for run in self._runs}

    def totals(self, scope: str | None) -> Tables:
        """Give each run's total: the whole node's, or else that of its primary sensors."""
        found = {run: self._nodes[run] if scope == NODE else costs.total(run, self._per) for run in self._runs}
        return {run: self._as_compared(rows, run, is_total=True) for run, rows in found.items() if rows is not None}

    def _as_compared(self, rows: pd.DataFrame, run: Result, is_total: bool = False) -> pd.DataFrame:
        return costs.without_sampling(rows, run, is_total) if self._drops_sampling else rows

    def compare(self, scope: str | None) -> tuple[pd.DataFrame, list[Caveat], dict[RegionPath, RegionPath]]:
        """Give the rows of a difference, its warnings, and B's paths of the regions by A's."""
        totals, basis = self.totals(scope), self._basis(scope)
        frames, warnings = {TOTAL: self._test_totals(totals, basis)}, list(self._warnings(basis))
        is_of_gpus = scope != NODE and all(costs.primary_kind(run) != NODE for run in self._runs)
        if scope is None and is_of_gpus:
            if len(nodes := self.totals(NODE)) == len(totals):
                frames[NODE] = self._test_totals(nodes, self._basis(NODE)).assign(name=NODE)
            elif any((run.sensors.kind == NODE).any() for run in self._runs):
                warnings.append(_NODE_UNKNOWN)
        if (usual := self._test_usual_steps(totals, basis, scope)) is not None:
            frames[USUAL_STEP] = usual.assign(name="usual step")
        path_in_b: dict[RegionPath, RegionPath] = {}
        if scope != NODE or costs.primary_kind(self.b[0]) == NODE:
            tables = {run: breakdown.parts(run, self._per) for run in self._runs}
            if len({run.basis for run in self._runs} - {"none"}) > 1:
                warnings.append(_MIXED_BASIS)
            elif any(rows is None for rows in tables.values()):
                warnings.append(_NO_BREAKDOWN)
            elif all(run.basis != "none" for run in self._runs):
                parts = {run: self._as_compared(rows, run) for run, rows in tables.items() if rows is not None}
                by_scope, path_in_b = self._test_parts(parts, totals, basis)
                frames |= by_scope
        rows = pd.concat([rows.assign(scope=name) for name, rows in frames.items()], ignore_index=True)
        rows.insert(0, "scope", rows.pop("scope"))
        return rows, warnings, path_in_b

    def _basis(self, scope: str | None) -> Basis:
        sensors: Callable[[Result], pd.DataFrame] = node_sensors if scope == NODE else costs.used_sensors
        basis = basis_for(list(map(sensors, self.a)), list(map(sensors, self.b)))
        return _with_steps(basis, *(_step_costs(side[0], self._per, scope) for side in (self.a, self.b)))

    def _test_totals(self, totals: Tables, basis: Basis) -> pd.DataFrame:
        return changes(as_one_row(totals[run] for run in self.a), as_one_row(totals[run] for run in self.b), basis)

    def _test_usual_steps(self, totals: Tables, basis: Basis, scope: str | None) -> pd.DataFrame | None:
        """Test the totals again without their outlying steps, if any run has such."""
        series = {run: _step_costs(run, self._per, scope) for run in self._runs}
        is_usual = {run: ~_is_outlier(cost_j) for run, cost_j in series.items()}
        if all(flags.all() for flags in is_usual.values()) or not all(map(len, series.values())):
            return None
        usual = {}
        for run, cost_j in series.items():
            steps, kept_j = costs.counted_steps(run, self._per)[is_usual[run]], cost_j[is_usual[run]]
            joules, idle_j = totals[run].cost_j + kept_j.mean() - cost_j.mean(), steps.idle_j.mean()
            split = {} if scope == NODE else {"work_j": joules - idle_j, "idle_j": idle_j}
            usual[run] = totals[run].assign(
                cost_j=joules, time_s=steps.time_s.mean(), spread_sd_j=kept_j.sem(), **split
            )
        return self._test_totals(usual, _with_steps(basis, *(series[s[0]][is_usual[s[0]]] for s in (self.a, self.b))))

    def _test_parts(
        self, parts: Tables, totals: Tables, basis: Basis
    ) -> tuple[dict[str, pd.DataFrame], dict[RegionPath, RegionPath]]:
        """Test each scope that every run has. With its remainder, each adds up to the total."""
        basis = replace(basis, step_freedom=min(basis.step_freedom, MOST_BATCHES - 1))
        tables = {}
        for scope in PARTS:
            own = {run: rows[rows.scope == scope] for run, rows in parts.items()}
            if all(map(len, own.values())):
                full = {
                    run: breakdown.with_remainder(rows, totals[run], len(costs.used_sensors(run)))
                    for run, rows in own.items()
                }
                tables[scope] = [stacked([full[run] for run in side]) for side in (self.a, self.b)]
        path_in_a = {}
        if "region" in tables:
            regions_a, regions_b = tables["region"]
            path_in_a = pair_renamed_regions(regions_a.path, regions_b.path)
            regions_b["path"] = pd.Series([path_in_a.get(path, path) for path in regions_b.path], dtype=object)
        if "kernel" in tables:
            kernels = changes(tables["kernel"][0], tables["kernel"][1], basis)
            basis = replace(basis, power_j=_change_of_power_j(kernels))
        found = {scope: _without_empty_remainder(changes(a, b, basis)) for scope, (a, b) in tables.items()}
        return found, {old: new for new, old in path_in_a.items()}

    def _warnings(self, basis: Basis) -> Iterator[Caveat]:
        if all(sum(len(costs.total(run, self._per)) for run in side) == 1 for side in (self.a, self.b)):
            steps = " and the spread among steps" if np.isfinite(basis.step_freedom) else ""
            yield spread_unknown(f"the measurement{steps}", "Give several runs a side")
        if not basis.has_same_sensors:
            yield DIFFERENT_SENSORS
        if self._drops_sampling:
            yield costs.SAMPLING_NOTE


def _change_of_power_j(kernels: pd.DataFrame) -> float:
    """Give what the kernels whose calls kept their length gained or lost in power, beyond what any two runs do."""
    length_ratio = (kernels.b_time_s / kernels.b_calls) / (kernels.a_time_s / kernels.a_calls)
    like = kernels[(length_ratio - 1).abs() <= _LIKE_LENGTH]
    return max(abs(like.from_power_j.sum()) - FLOOR * math.hypot(like.a_cost_j.sum(), like.b_cost_j.sum()), 0)


def _step_costs(run: Result, per: str | None, scope: str | None) -> pd.Series:
    steps = costs.counted_steps(run, per)
    return steps.node_j if scope == NODE and steps.node_j.notna().any() else steps.cost_j


def _with_steps(basis: Basis, a: pd.Series, b: pd.Series) -> Basis:
    """Add what the costs of the sides' steps say. Equally many steps are paired, since they may follow one pattern."""
    counts = [len(steps) for steps in (a, b) if len(steps) > 1]
    can_pair = len(a) == len(b) >= _FEWEST_STEPS and a.std() > 0 and b.std() > 0
    correlation = max(float(np.corrcoef(a, b)[0, 1]), 0) if can_pair else 0
    return replace(basis, step_freedom=min(counts, default=np.inf) - 1, step_correlation=correlation)


def _is_outlier(cost_j: pd.Series) -> pd.Series:
    """Flag the few steps, if any, that lie far from the others and move their mean."""
    usual_j = cost_j.median()
    distance_j = (cost_j - usual_j).abs()
    far = distance_j > _OUTLIER_SDS * max(1.48 * distance_j.median(), _LEAST_STEP_SD * usual_j)
    matters = distance_j[far].sum() > _LEAST_OUTLIER_EFFECT * cost_j.sum()
    return pd.Series(far) & (
        matters and len(cost_j) >= _FEWEST_STEPS and far.sum() <= max(1, _MOST_OUTLIERS * len(cost_j))
    )


def _outliers(a: Side, b: Side, per: str | None, scope: str | None) -> pd.DataFrame:
    """List the outlying steps with their own joules and seconds, the furthest first."""
    frames = []
    for label, side in (("A", a), ("B", b)):
        for source, run in side.items():
            unit = STEP if costs.time_covered(run, per) == "steps" else None
            steps, cost_j = costs.counted_steps(run, unit), _step_costs(run, unit, scope)
            figures = {"step": steps.step, "energy_j": cost_j, "time_s": steps.time_s}
            usual = {"usual_j": cost_j.median(), "usual_s": steps.time_s.median()}
            frames.append(pd.DataFrame({"side": label, "source": source, **figures, **usual})[_is_outlier(cost_j)])
    rows: pd.DataFrame = pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)
    order = (rows.energy_j - rows.usual_j).abs().sort_values(ascending=False).index
    return rows.reindex(order).reset_index(drop=True)


def _without_empty_remainder(rows: pd.DataFrame) -> pd.DataFrame:
    size_j = rows[["a_cost_j", "b_cost_j"]].abs().max(axis=1)
    return pd.DataFrame(rows[(rows.name != REMAINDER) | (size_j > 1e-6 * size_j.max())])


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


def _run_totals(side: Side, label: str, totals: Tables) -> Iterator[pd.DataFrame]:
    for source, result in side.items():
        rows = totals[result]
        columns = {"side": label, "source": source, "time_s": rows.time_s, "energy_j": rows.cost_j}
        yield pd.DataFrame(columns | {"start_unix_s": result.start_ns / 1e9} | costs.conditions(result, len(rows)))


def _why_unlike(a: Side, b: Side, per: str | None, is_alone: bool) -> Iterator[str]:
    groups = {"B": [*b.values()]} if is_alone else {"A": [*a.values()], "B": [*b.values()]}
    if found := likeness.differences(groups, per):
        yield likeness.message(found, "The runs" if is_alone else "The sides")
    results = [*a.values(), *b.values()]
    for label, side in () if is_alone else (("A", a), ("B", b)):
        incomplete = {
            source: codes for source, run in side.items() if (codes := soundness.why_incomplete(run, results))
        }
        if incomplete:
            named = ", ".join(sorted(set().union(*incomplete.values())))
            yield (
                f"{label} is incomplete or disturbed ({named} in {text.listed(incomplete, 3)}), and that would "
                "pass for a change, even with --per. Remove the cause that the warning names, and run it again."
            )


def _shared_runs(a: Side, b: Side) -> Iterator[str]:
    def is_same(one: Result, other: Result) -> bool:
        """One recording may hold both sides, on different GPUs."""
        joules = [costs.used_sensors(run).measured_j.sum() for run in (one, other)]
        return is_same_run(one, other) and math.isclose(*joules, rel_tol=1e-4)

    if shared := [source for source, run in b.items() if any(is_same(run, other) for other in a.values())]:
        yield (
            f"B's {text.listed(shared, 3)} is a run that A has too, so any change comes from how it was merged. Give "
            "each side runs of its own."
        )


def _stale(b: Side) -> Iterator[Caveat]:
    """Pass on that a later recording lies beside B's latest. Beside A's, that is how it should be."""
    latest = max(b.values(), key=lambda run: run.start_ns)
    for message in by_code(latest.warnings).get("newer_recording", []):
        yield Caveat("newer_recording", f"In B: {message} Otherwise give B's recording a name of its own.")
