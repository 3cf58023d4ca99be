"""Test changes in cost: Welch's test on the runs' spread, widened by what the measurement leaves unknown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from tracemerge.model.columns.tables import Floats
from tracemerge.model.comparison import LESS, MORE, ONLY_A, ONLY_B, UNCLEAR
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat
from tracemerge.study import costs

USUAL_GAIN_ERROR = 0.05  # of a sensor whose own is not known
# On the same GPU, like work has much the same systematic error on both sides. This share of it is taken to remain,
# and more as the calls change in length.
_REMAINING_ERROR = 0.25
DIFFERENT_SENSORS = Caveat(
    "different_sensors",
    "The sides ran on different GPUs, so their gain errors do not cancel, and the intervals allow for that. "
    "Run both on the same GPUs to see small changes.",
)


def spread_unknown(covered: str, remedy: str) -> Caveat:
    return Caveat(
        "spread_unknown",
        f"With one run a side, the spread between runs is unknown, and the intervals cover only {covered}. "
        f"{remedy} to tell a change from chance.",
    )


@dataclass(frozen=True, eq=False)
class Basis:
    """What the errors of all changes between two sides depend on."""

    shares: Floats  # each sensor's share of the energy, with a column for each side
    gain_error: float  # of a sensor, relative and at 95%
    step_freedom: float = np.inf  # the degrees of freedom of the spread among steps
    step_correlation: float = 0  # between the sides' steps, taken in order
    power_j: float = 0  # what like kernels together gained or lost in power, which may all be any unresolved row's

    @property
    def has_same_sensors(self) -> bool:
        return bool(np.array_equal(self.shares[:, 0] > 0, self.shares[:, 1] > 0))


def basis_for(a: Sequence[pd.DataFrame], b: Sequence[pd.DataFrame]) -> Basis:
    """Describe the sensors, which are given as a table for each run of each side."""
    means = [pd.concat(map(costs.sensor_shares, side), axis=1).fillna(0).mean(axis=1) for side in (a, b)]
    gain_error = max(sensors.gain_uncertainty.fillna(USUAL_GAIN_ERROR).max() for sensors in (*a, *b))
    return Basis(pd.concat(means, axis=1).fillna(0).to_numpy(), gain_error)


def as_one_row(runs: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Stack the runs' totals, as rows with an empty path."""
    rows = pd.concat(runs, ignore_index=True)
    return rows.assign(path=pd.Series([()] * len(rows), dtype=object))


def stacked(runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack the runs' tables of costs. A row that a run lacks cost that run nothing."""
    paths = dict.fromkeys(path for frame in runs for path in frame.path)
    nothing = dict.fromkeys(costs.FIGURES, 0.0) | {"idle_j": np.nan, "resolved": True}
    frames = [frame[["path", *costs.FIGURES]] for frame in runs]
    for frame in runs:
        present = set(frame.path)
        if absent := [path for path in paths if path not in present]:
            frames.append(pd.DataFrame({"path": pd.Series(absent, dtype=object), **nothing}))
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def changes(runs_a: pd.DataFrame, runs_b: pd.DataFrame, basis: Basis) -> pd.DataFrame:
    """Give each path's change in cost, with its 95% interval and its verdict. A side has a row for each run and path.

    What only one side has costs the other nothing, though that side's columns stay missing.
    """
    ids, paths = pd.factorize(np.concatenate([runs_a.path.to_numpy(), runs_b.path.to_numpy()]))
    given_a, given_b = _means(runs_a, ids[: len(runs_a)], len(paths)), _means(runs_b, ids[len(runs_a) :], len(paths))
    a, b = (side.mask(side.runs == 0, 0.0) for side in (given_a, given_b))
    change = b.cost_j - a.cost_j
    # Energy is power times time. Weighted by the sides' mean power, the change splits with nothing left over.
    power_w = pd.concat([side.cost_j / side.time_s.where(side.time_s > 0) for side in (a, b)], axis=1).mean(axis=1)
    from_time = (power_w * (b.time_s - a.time_s)).where(power_w.notna(), change)
    shown = ("cost_j", "work_j", "idle_j", "time_s", "calls", "runs")
    columns = {
        "path": pd.Series(paths, dtype=object),
        "name": [path[-1] if path else "total" for path in paths],
        **{f"a_{name}": given_a[name] for name in shown},
        **{f"b_{name}": given_b[name] for name in shown},
        "change_j": change,
        **dict.fromkeys(["low_j", "high_j", "change_percent", "low_percent", "high_percent"], np.nan),
        "self_change_j": (b.self_j - a.self_j).fillna(change),
        "from_time_j": from_time,
        "from_power_j": change - from_time,
        "verdict": UNCLEAR,
        "spread_known": (a.runs > 1) | (b.runs > 1),
    }
    return with_interval(pd.DataFrame(columns), _half_width(a, b, basis))


def with_interval(rows: pd.DataFrame, half_width_j: "pd.Series | float") -> pd.DataFrame:
    """Give changes their bounds, their percentages and their verdicts."""
    joules = {"change": rows.change_j, "low": rows.change_j - half_width_j, "high": rows.change_j + half_width_j}
    to_percent = 100 / rows.a_cost_j.where(rows.a_cost_j > 0)
    cases = {ONLY_A: rows.b_runs == 0, ONLY_B: rows.a_runs == 0, LESS: joules["high"] < 0, MORE: joules["low"] > 0}
    return rows.assign(
        **{f"{name}_j": values for name, values in joules.items()},
        **{f"{name}_percent": values * to_percent for name, values in joules.items()},
        verdict=np.select(list(cases.values()), list(cases), UNCLEAR),
    )


def _means(runs: pd.DataFrame, ids: np.ndarray, count: int) -> pd.DataFrame:
    """Average each path's figures over the runs. Add the `variance` of its cost between them, and their number."""
    grouped = runs[costs.FIGURES].astype(float).groupby(ids)
    means = grouped.mean().assign(variance=grouped.cost_j.var(), runs=grouped.size()).reindex(range(count))
    return means.assign(runs=means.runs.fillna(0).astype(int))


def _half_width(a: pd.DataFrame, b: pd.DataFrame, basis: Basis) -> pd.Series:
    """Give the half-width of each change's 95% interval, from chance and from the systematic errors."""
    most_runs = np.maximum(a.runs, b.runs)
    chance = _between_runs(a, b).where(most_runs > 1, _among_steps(a, b, basis))
    half_width = np.sqrt(chance**2 + Z95**2 * _systematic_variance(a, b, basis))
    least = np.where(most_runs == 1, FLOOR, 0) * np.hypot(a.cost_j, b.cost_j)
    return pd.Series(np.maximum(half_width, least))


def _between_runs(a: pd.DataFrame, b: pd.DataFrame) -> pd.Series:
    """Give Welch's half-width. A lone run borrows the other side's spread, unless its own steps say that it is more."""
    variances = []
    for side, other in ((a, b), (b, a)):
        spread = side.variance.fillna(pd.Series(np.fmax(other.variance, side.spread_sd_j**2)))
        variances.append((np.fmax(spread, side.noise_sd_j**2) / side.runs.where(side.runs > 0)).fillna(0))
    noise_a, noise_b = variances
    noise, most_runs = noise_a + noise_b, np.maximum(a.runs, b.runs)
    # The degrees of freedom are Welch and Satterthwaite's. A borrowed spread has those of the side that lends it.
    divisor = (noise_a**2 / (a.runs - 1)).where(a.runs > 1, 0) + (noise_b**2 / (b.runs - 1)).where(b.runs > 1, 0)
    divisor = divisor.mask(np.minimum(a.runs, b.runs) == 1, noise**2 / np.maximum(most_runs - 1, 1))
    freedom = (noise**2 / divisor.where(divisor > 0)).fillna(np.inf)
    return pd.Series(stdtrit(freedom, 0.975) * np.sqrt(noise))


def _among_steps(a: pd.DataFrame, b: pd.DataFrame, basis: Basis) -> pd.Series:
    """Give the half-width with one run a side. What makes the same steps costly on both sides is no chance."""
    sd_a, sd_b = a.spread_sd_j.fillna(0), b.spread_sd_j.fillna(0)
    variance = np.maximum(sd_a**2 + sd_b**2 - 2 * basis.step_correlation * sd_a * sd_b, 0)
    by_spread = stdtrit(basis.step_freedom, 0.975) * np.sqrt(variance)
    return pd.Series(np.maximum(by_spread, Z95 * np.hypot(a.noise_sd_j, b.noise_sd_j)))


def _systematic_variance(a: pd.DataFrame, b: pd.DataFrame, basis: Basis) -> pd.Series:
    """Give the variance of each change that more runs would not reduce: of attribution, and of the sensors' gains."""
    apart = np.hypot(a.shared_sd_j, b.shared_sd_j)
    call_a_s, call_b_s = (side.time_s / side.calls.where(side.calls > 0) for side in (a, b))
    length_change = ((call_b_s - call_a_s).abs() / np.maximum(call_a_s, call_b_s)).fillna(1)
    of_power = np.where((a.resolved == 1) & (b.resolved == 1), 0, basis.power_j / Z95)
    remaining = np.hypot((_REMAINING_ERROR + 2 * length_change) * apart, b.shared_sd_j - a.shared_sd_j)
    attribution = np.minimum(np.hypot(remaining, of_power), apart) if basis.has_same_sensors else apart
    # A sensor's gain error scales only the change in what that sensor measured.
    change_by_sensor = np.outer(a.cost_j, basis.shares[:, 0]) - np.outer(b.cost_j, basis.shares[:, 1])
    of_gains = (basis.gain_error / Z95) ** 2 * (change_by_sensor**2).sum(axis=1)
    return pd.Series(attribution**2 + a.hidden_sd_j**2 + b.hidden_sd_j**2 + of_gains)
