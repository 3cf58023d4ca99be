"""Which setting of a sweep is best? Means with their intervals, optima and their ties, and the Pareto front."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from tracemerge import text
from tracemerge.model.comparison import CROSS, EITHER, GPU, SCOPES, Comparison, in_order
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.study import likeness
from tracemerge.study.best_parts import COLUMNS as PART_COLUMNS
from tracemerge.study.best_parts import best_parts
from tracemerge.study.changes import USUAL_GAIN_ERROR
from tracemerge.study.series import Sweep

Exponents = tuple[float, float]  # alpha and beta, of an objective E^alpha t^beta that is to be least
_STANDARD_OBJECTIVES: dict[str, Exponents] = {"energy": (1, 0), "E·t": (1, 1), "E·t²": (1, 2)}
_NO_OPTIMUM: dict[str, Any] = {
    "best": None,
    "tied": [],
    "rounds_to_separate": np.nan,
    "best_within_slowdown": None,
    "tied_within_slowdown": [],
}
_POWER_Z = 0.84  # the normal quantile at which a test finds a real difference four times in five


def comparison(
    sweeps: Sequence[Sweep],
    *,
    exponents: Exponents,
    max_slowdown: float | None,
    baseline: str | None,
    per_node: bool,
    region: str | None,
    per: str | None,
    scope: str | None,
) -> Comparison:
    """Compare the settings of each series, by GPU and by node energy. `tracemerge.compare` explains the options."""
    runs = pd.concat([sweep.runs for sweep in sweeps], ignore_index=True)
    swept = {series: sweep.by for sweep in sweeps for series in sweep.runs.series}
    scopes = [scope] if scope else SCOPES
    unlike = {series: found for sweep in sweeps for series, found in sweep.unlike.items()}
    if per_node:
        _divide_by_hosts(runs)
    names = {pair: name for name, pair in _STANDARD_OBJECTIVES.items()}
    objectives = {name: pair for name, pair in _STANDARD_OBJECTIVES.items() if pair != exponents}
    objectives[names.get(exponents, "E^{:g}·t^{:g}".format(*exponents))] = exponents
    by_weight_of_time = sorted(objectives, key=lambda name: objectives[name][1] / max(objectives[name][0], 1e-9))

    settings, optima = [], []
    for series, rows in runs[runs.failed.isna()].groupby("series", sort=False):
        work_differs = any(one.certain for one in unlike.get(str(series), ()))
        own_baseline = _baseline(baseline, swept[series], set(swept.values()))
        for kind in scopes:
            if not len(usable := rows[(rows[f"{kind}_j"] > 0) & (rows.time_s > 0)]):
                continue
            statistics, where = _Series(usable, kind, own_baseline), {"series": series, "scope": kind}
            settings.append(pd.DataFrame(where | statistics.settings(exponents) | {"by": swept[series]}))
            for name in by_weight_of_time:
                optimum = _NO_OPTIMUM if work_differs else statistics.optimum(objectives[name], max_slowdown)
                optima.append(where | {"objective": name} | optimum)
    if not settings:
        why = "".join(f" {row.source}: {row.failed}." for row in runs.head(3).itertuples() if pd.notna(row.failed))
        energy = f"{scope} energy" if scope else "an energy"
        raise TracemergeError(f"No run has both a time and {energy}, so there is nothing to compare.{why}")

    table = pd.concat(settings, ignore_index=True)
    warnings = (
        *(Caveat("unlike_runs", likeness.message(own, f"The settings of {series}")) for series, own in unlike.items()),
        *(caveat for sweep in sweeps for caveat in sweep.warnings),
        *_warnings(runs, table, scopes),
    )
    return Comparison(
        by=EITHER.join(dict.fromkeys(table.by)),
        region=region,
        objectives=objectives,
        max_slowdown=max_slowdown,
        runs=runs,
        settings=table,
        optima=pd.DataFrame(optima),
        warnings=tuple(dict.fromkeys(warnings)),
        per=per,
        per_node=per_node,
        parts=_parts([] if region else sweeps, pd.DataFrame(optima), per, per_node),
    )


def _baseline(given: str | None, by: str, all_swept: set[str]) -> str | None:
    """Read a baseline written as 900, as mhz=900, or for two settings as mhz=900,cap_w=300.

    None if it names a setting that only other series swept.
    """
    if given is None:
        return None
    names, _, values = zip(*(part.rpartition("=") for part in given.split(",", by.count(CROSS))), strict=True)
    if CROSS.join(names) in all_swept - {by}:
        return None
    return CROSS.join(values[::-1] if CROSS.join(names[::-1]) == by else values)


def _parts(sweeps: Sequence[Sweep], optima: pd.DataFrame, per: str | None, per_node: bool) -> pd.DataFrame:
    """Give `Comparison.parts`, for the series that have results and a setting of least GPU energy."""
    least = optima[(optima.scope == GPU) & (optima.objective == "energy")].dropna(subset="best")
    overall, frames = dict(zip(least.series, least.best, strict=True)), []
    for sweep in sweeps:
        runs = sweep.runs[sweep.runs.failed.isna() & sweep.runs.source.isin(sweep.results) & (sweep.runs.gpu_j > 0)]
        for series, own in runs[runs.series.isin(overall)].groupby("series", sort=False):
            sources = {setting: own.source[own.setting == setting].unique() for setting in in_order(own.setting)}
            by_setting = {setting: [sweep.results[one] for one in names] for setting, names in sources.items()}
            rows = best_parts(by_setting, overall[series], per).assign(series=series)
            if per_node:
                rows = rows.assign(
                    **{name: rows[name] / own.hosts.mean() for name in PART_COLUMNS if name.endswith("_j")}
                )
            frames += [rows] if len(rows) else []
    return (pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()).reindex(
        columns=["series", *PART_COLUMNS]
    )


def _divide_by_hosts(runs: pd.DataFrame) -> None:
    if len(uncounted := runs.series[runs.hosts.isna() & runs.failed.isna()]):
        raise TracemergeError(
            f"{uncounted.iloc[0]} does not say how many nodes ran. Divide it yourself, and leave out --per-node."
        )
    energies = [name for name in runs.columns if name.endswith("_j")]
    runs[energies] = runs[energies].div(runs.hosts, axis=0)


class _Series:
    """The statistics of one series' usable runs, for GPU or for node energy.

    Errors are relative, and are taken on logarithms, so that they carry over to products and ratios.
    """

    def __init__(self, runs: pd.DataFrame, scope: str, baseline: str | None) -> None:
        self._runs, self._energy_j = runs, runs[f"{scope}_j"]
        self._order = pd.Index(in_order(runs.setting))
        self._count = runs.groupby("setting").size().reindex(self._order)
        self._freedom = int((self._count - 1).sum())  # 0 with one run of each setting
        self._quantile = float(stdtrit(self._freedom, 0.975)) if self._freedom else Z95
        # The relative errors of each run's own measurement, which are known only for our own figures.
        shared_sd = (runs[f"{scope}_shared_sd_j"] / self._energy_j).fillna(0)
        variance = (runs.gpu_sd_j / runs.gpu_j).fillna(0) ** 2 if scope == GPU else shared_sd**2
        if not self._freedom:  # with no spread to go by, each of our own figures keeps the floor of its bounds
            variance = variance.clip(lower=np.where(runs.sensors.notna(), (FLOOR / Z95) ** 2, 0))
        self._noise_sd = (variance - shared_sd**2).clip(lower=0) ** 0.5
        self._shared_sd = np.hypot(self._mean(shared_sd), self._gain_sd())
        self._time_s = self._mean(runs.time_s)
        if baseline is not None and baseline not in self._order:
            known = ", ".join(map(str, self._order))
            raise TracemergeError(f"--baseline {baseline} is not among the settings: {known}.")
        # Of settings that are equally fast, the last is the least restricted.
        self._baseline = str(self._time_s[::-1].idxmin()) if baseline is None else baseline

    def _mean(self, values: pd.Series) -> pd.Series:
        return values.groupby(self._runs.setting).mean().reindex(self._order)

    def _gain_sd(self) -> pd.Series:
        """Give each setting's relative error from its sensors' gains, which cancels only if all had the same."""
        sensors = self._runs.sensors.fillna("").groupby(self._runs.setting).agg(" ".join).reindex(self._order)
        used = sensors.map(lambda names: frozenset(names.split()))
        return (USUAL_GAIN_ERROR / Z95 if used.nunique() > 1 else 0) / used.map(len).clip(lower=1) ** 0.5

    def _objective(self, alpha: float, beta: float) -> tuple[pd.Series, pd.Series]:
        """Return each setting's mean E^alpha t^beta, and its relative standard error, or NaN if none is known."""
        values = self._energy_j**alpha * self._runs.time_s**beta
        variance = np.log(values).groupby(self._runs.setting).var().reindex(self._order)
        # A few runs can agree by luck, so no setting's spread is taken to be below the pooled one.
        pooled = (variance * (self._count - 1)).sum() / self._freedom if self._freedom else 0
        variance = np.maximum(np.fmax(variance, pooled), self._mean((alpha * self._noise_sd) ** 2))
        error = np.sqrt(variance / self._count + (alpha * self._shared_sd * Z95 / self._quantile) ** 2)
        return self._mean(values), error if self._freedom else error.where(error > 0)

    def settings(self, exponents: Exponents) -> dict[str, Any]:
        """Give the columns of `Comparison.settings`: each figure, and its ratio to the baseline's, with bounds."""
        columns: dict[str, Any] = {"setting": self._order, "runs": self._count}
        is_baseline = self._order == self._baseline

        def add(name: str, unit: str, value: pd.Series, error: pd.Series) -> None:
            columns[f"{name}{unit}"] = value
            columns[f"{name}_low{unit}"] = value * np.exp(-self._quantile * error)
            columns[f"{name}_high{unit}"] = value * np.exp(self._quantile * error)

        for name, unit, pair in (("time", "_s", (0, 1)), ("energy", "_j", (1, 0)), ("product", "", exponents)):
            mean, error = self._objective(*pair)
            add(name, unit, mean, error)
            ratio_error = np.hypot(error, error[self._baseline]) * np.where(is_baseline, 0, 1)
            add(f"{name}_ratio", "", mean / mean[self._baseline], ratio_error)
        time_s, energy_j = columns["time_s"].to_numpy(), columns["energy_j"].to_numpy()
        no_worse = (time_s[:, None] <= time_s) & (energy_j[:, None] <= energy_j)  # the row's than the column's
        columns["pareto"] = ~(no_worse & ~no_worse.T).any(axis=0)
        columns["baseline"] = is_baseline
        columns |= {name: self._mean(self._runs[name]) for name in ("achieved_mhz", "throttled_share")}
        return {name: np.asarray(values) for name, values in columns.items()}

    def optimum(self, exponents: Exponents, max_slowdown: float | None) -> dict[str, Any]:
        """Give a row of `Comparison.optima`: the best setting, those tied with it, and the rounds to part them."""
        mean, error = self._objective(*exponents)
        gaps, gap_errors = self._ties(mean, error)
        row = _NO_OPTIMUM | {"best": str(mean.idxmin()), "tied": list(gaps.index)}
        if self._freedom and len(gaps) and gaps.min() > 2 * Z95 * exponents[0] * self._shared_sd.max():
            rival = str(gaps.idxmin())
            times_as_many = ((Z95 + _POWER_Z) * gap_errors[rival] / gaps[rival]) ** 2
            row["rounds_to_separate"] = np.ceil(self._count[rival] * times_as_many)
        if max_slowdown is not None:
            fast = mean[self._time_s <= self._time_s[self._baseline] * (1 + max_slowdown / 100 + 1e-12)]
            gaps, _ = self._ties(fast, error[fast.index])
            row |= {"best_within_slowdown": fast.idxmin(), "tied_within_slowdown": list(gaps.index)}
        return row

    def _ties(self, mean: pd.Series, error: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Find the settings that cannot be told from the best. Return their log ratios to it, and the errors."""
        best = str(mean.idxmin())
        gaps = np.log(mean / mean[best]).drop(best)
        gap_errors = (error**2 + error[best] ** 2).pow(0.5).fillna(0).drop(best)
        return gaps[gaps <= self._quantile * gap_errors], gap_errors


def _warnings(runs: pd.DataFrame, settings: pd.DataFrame, scopes: Sequence[str]) -> Iterator[Caveat]:
    if len(failed := runs[runs.failed.notna()]):
        named = "; ".join(f"{row.source} ({row.failed})" for row in failed.head(5).itertuples())
        yield Caveat("run_left_out", f"Left out {text.count(len(failed), 'run')}: {named}. Run those settings again.")
    usable = runs[runs.failed.isna()]
    for scope in scopes:
        has = usable[f"{scope}_j"] > 0
        if len(lacking := usable.source[~has & has.groupby(usable.series).transform("any")]):
            yield Caveat(
                "run_left_out",
                f"The {scope} figures leave out {text.listed(lacking, 5)}, for lack of that energy. Run them again.",
            )
    if (settings.groupby(["series", "scope"]).runs.max() == 1).any():
        yield Caveat(
            "spread_unknown",
            "With one run of each setting, the spread between runs is unknown, so other settings may be as good as "
            "the best. Repeat the sweep for several rounds.",
        )
    if (usable.groupby("series").sensors.nunique() > 1).any():
        yield Caveat(
            "different_sensors",
            "Settings of one sweep ran on different GPUs, whose gains differ by some percent. The intervals and ties "
            "allow for that. Run every setting on the same GPUs to see small differences.",
        )
