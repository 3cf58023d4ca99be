"""What a call costs, from a recording of `turns`. Functions are compared round by round, so that drift cancels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from tracemerge.model.columns.tables import Floats
from tracemerge.model.comparison import TOTAL, UNCLEAR, Difference
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import Result
from tracemerge.study import costs, likeness, soundness
from tracemerge.study.changes import DIFFERENT_SENSORS, as_one_row, basis_for, changes, spread_unknown, with_interval
from tracemerge.study.turns import FUNCTION, Schedule

# Tensor work raises the power of what follows for about 0.2 s. A Hopper's sensor gives five readings in 0.1 s.
_IN_TURN = Schedule(rounds=4, settle_s=0.25, counted_s=0.1)
_ALONE = Schedule(rounds=10, settle_s=0.4, counted_s=0.15)
_CAP_SETTLE_S = 1.5  # the power cap's controller averages over about a second
_MOST_FROM_CAP = 0.3  # of a call's energy. On an H100 it changed that of matrix products by up to 28%
_FEWEST_ROUNDS = 3
_QUANTILE = 0.99  # and not 0.975, since stopping at the first try that is precise enough favours rounds that agree
CALL = "call"  # the unit of every figure here


@dataclass(frozen=True, eq=False)
class CallCost:
    """The cost of one call, or the difference of two such costs from one recording."""

    rounds_j: Floats  # in each round
    time_s: float
    noise_sd_j: float  # of the mean, from the readings alone
    systematic_j: float  # a 95% half-width, from the sensor's response and from time with no readings
    unsettled_j: float  # signed: what the cap's controller may have added or saved, had the turns been longer
    recording: Result

    @property
    def energy_j(self) -> float:
        return float(self.rounds_j.mean())

    def __sub__(self, other: "CallCost") -> "CallCost":
        return CallCost(
            self.rounds_j - other.rounds_j,
            self.time_s - other.time_s,
            math.hypot(self.noise_sd_j, other.noise_sd_j),
            math.hypot(self.systematic_j, other.systematic_j),
            self.unsettled_j - other.unsettled_j,
            self.recording,
        )

    def half_width_j(self, scale_j: float) -> float:
        """Give the half-width of the 95% interval, which is never under FLOOR of `scale_j`."""
        rounds = len(self.rounds_j)
        scatter_j = stdtrit(rounds - 1, _QUANTILE) * self.rounds_j.std(ddof=1) / math.sqrt(rounds)
        chance_j = max(float(scatter_j), Z95 * self.noise_sd_j)  # so few rounds may agree by luck
        return max(math.hypot(chance_j, self.systematic_j, self.unsettled_j), FLOOR * abs(scale_j))


def first_schedule(call_s: Sequence[float]) -> Schedule:
    """Plan about 3 s for two functions with calls of these lengths, or 2 s for one."""
    if len(call_s) > 1:
        return _IN_TURN
    fitting = int(_ALONE.rounds * _ALONE.counted_s / call_s[0])
    return replace(_ALONE, rounds=min(max(fitting, _FEWEST_ROUNDS), _ALONE.rounds))


def next_schedule(last: Schedule, is_unsettled: bool) -> Schedule:
    """Plan a longer try: with turns in which the cap's controller settles, or else with twice the time."""
    if is_unsettled:
        return Schedule(_IN_TURN.rounds, _CAP_SETTLE_S, _CAP_SETTLE_S / 2)
    if last.counted_s < last.settle_s / 2:
        return replace(last, rounds=last.rounds + 2, counted_s=2 * last.counted_s)
    return replace(last, rounds=2 * last.rounds)


def call_costs(result: Result, calls: Sequence[int], settle_s: float) -> list[CallCost]:
    """Give each function's cost, from the number of its calls that count in a turn."""
    found = []
    for number, count in enumerate(calls):
        rows = result.regions[[path[0] == f"{FUNCTION}{number}" for path in result.regions.path]]
        if not len(rows) or not rows.energy_j.iloc[0] > 0:
            reasons = " ".join(caveat.message for caveat in result.warnings if caveat.level == "warning")
            raise TracemergeError(f"No power was recorded during the loop. {reasons or 'Check `tracemerge sensors`.'}")
        whole, rounds = rows.iloc[0], rows[rows.path.map(len) == 2].sort_values("name")
        all_calls = count * len(rounds)
        unread_j = max(whole.high_j + whole.low_j - 2 * whole.energy_j, 0)
        cost = CallCost(
            rounds_j=rounds.energy_j.to_numpy(float) / count,
            time_s=float(whole.host_s / all_calls),
            noise_sd_j=math.sqrt(max(whole.sd_j**2 - whole.shared_sd_j**2, 0)) / all_calls,
            systematic_j=math.hypot(Z95 * whole.shared_sd_j, unread_j) / all_calls,
            unsettled_j=0,
            recording=result,
        )
        found.append(cost)
    if settle_s >= _CAP_SETTLE_S:
        return found
    return [replace(cost, unsettled_j=_unsettled_j(cost)) for cost in found]


def _unsettled_j(cost: CallCost) -> float:
    """Bound what short turns get wrong at the power cap, by how far the function's power is from the cap.

    The controller lets a short turn exceed the cap, and once it has lowered the clock, it slows the next turn too.
    """
    sensors = cost.recording.sensors[cost.recording.sensors.primary]
    hottest = sensors.sort_values("peak_w").iloc[-1]
    others_w = (sensors.measured_j / sensors.recorded_s).drop(index=hottest.name).sum()
    excess_j = np.nan_to_num(cost.energy_j - (hottest.power_cap_w + others_w) * cost.time_s)
    most_j = _MOST_FROM_CAP * cost.energy_j
    return float(np.clip(excess_j, -most_j if hottest.power_capped_s > 0 else 0, most_j))


def difference(a: Sequence[CallCost], b: Sequence[CallCost]) -> Difference:
    """Test B's cost against A's: round by round if they took turns in one recording, and else as separate runs."""
    sides = {"A": a, "B": b}
    recordings = {label: [cost.recording for cost in side] for label, side in sides.items()}
    basis = basis_for(*([costs.used_sensors(one) for one in side] for side in recordings.values()))
    rows = changes(as_one_row(map(_as_costs, a)), as_one_row(map(_as_costs, b)), basis)
    if len(a) == len(b) == 1 and a[0].recording is b[0].recording:
        rows = with_interval(rows, (b[0] - a[0]).half_width_j(a[0].energy_j)).assign(spread_known=True)
    unlike = [likeness.message(found, "The sides")] if (found := likeness.hardware(recordings)) else []
    incomplete = {
        label: {c for one in side for c in soundness.why_incomplete(one)} for label, side in recordings.items()
    }
    unlike += [
        f"{label} is incomplete or disturbed ({', '.join(sorted(codes))}). Measure it again."
        for label, codes in incomplete.items()
        if codes
    ]
    warnings = [Caveat("unlike_runs", message) for message in unlike]
    if not rows.spread_known.all():
        warnings.append(spread_unknown("each measurement", "Give `measure` both functions at once"))
    if not basis.has_same_sensors:
        warnings.append(DIFFERENT_SENSORS)
    runs = pd.DataFrame(
        {"side": label, "source": f"measurement {number}", "time_s": cost.time_s, "energy_j": cost.energy_j}
        for label, side in sides.items()
        for number, cost in enumerate(side, 1)
    )
    return Difference(
        rows=(rows.assign(verdict=UNCLEAR) if unlike else rows).assign(scope=TOTAL)[["scope", *rows.columns]],
        sources=(tuple(runs.source[runs.side == "A"]), tuple(runs.source[runs.side == "B"])),
        warnings=tuple(warnings),
        per=CALL,
        covers=("calls",),
        unlike=tuple(unlike),
        incomplete=tuple(sorted(incomplete["B"])),
        runs=runs,
        scope=str(costs.primary_kind(b[0].recording)),
    )


def _as_costs(cost: CallCost) -> pd.DataFrame:
    figures = dict.fromkeys(costs.FIGURES, np.nan) | dict.fromkeys(costs.ERRORS, 0.0)
    figures |= {"cost_j": cost.energy_j, "time_s": cost.time_s, "calls": 1, "resolved": True}
    hidden_j = math.hypot(cost.systematic_j, cost.unsettled_j)
    noise_j = math.sqrt(max(cost.half_width_j(0) ** 2 - hidden_j**2, 0))
    return pd.DataFrame([figures | {"noise_sd_j": noise_j / Z95, "hidden_sd_j": hidden_j / Z95}])
