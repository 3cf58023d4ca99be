"""Check whether a run was measured whole and undisturbed. Only then can its energy pass a gate or win a sweep."""

from collections.abc import Sequence

import pandas as pd

from tracemerge.model.codes import LOSSES, OMISSIONS
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import by_code
from tracemerge.model.result import Result
from tracemerge.study import costs
from tracemerge.totals.headline import node_sensors

_MOST_HIDDEN = 0.04  # of a figure: what its upper bound may have to allow for
_READ_UP_TO_A_CUT = ("kineto", "rocprof")  # a cut-off trace of these formats loses much, and a log only its last line
_HIDE_ENERGY = ("unmeasured_work", "frozen_sensor", "untraced_load", "sensor_failed", "gap")  # the likeliest first
# Faults of a sensor, where the result may not say how much they took.
_OF_ONE_SENSOR = ("frozen_sensor", "sensor_failed", "counter_reset", "implausible_power", "unusable_sensor")


def why_incomplete(result: Result, others: Sequence[Result] = ()) -> list[str]:
    """Give the codes of the warnings by which a run's total is incomplete or disturbed.

    An omission that all of `others` share is left out, since it favours none of them.
    """
    own = set(by_code(result.warnings))
    shared = own.intersection(*(by_code(other.warnings) for other in others)) if others else set()
    codes = (own & LOSSES) | ((own & OMISSIONS) - shared) | _unbounded_faults(result)
    if "truncated_file" in own and any(given.format.startswith(_READ_UP_TO_A_CUT) for given in result.inputs):
        codes.add("truncated_file")
    if _hidden_share(result) > _MOST_HIDDEN:
        codes.add(next((code for code in _HIDE_ENERGY if code in own), "gap"))
    return sorted(codes)


def _hidden_share(result: Result) -> float:
    """Find the largest share of the total, or of any figure per unit, that may be missing from it."""
    total, units = costs.whole_runs(result).mean(), result.per_unit
    lopsided = (units.high_j + units.low_j - 2 * units.energy_j) / units.energy_j
    of_total = Z95 * total.hidden_sd_j / total.cost_j if total.cost_j > 0 else 0
    return float(pd.Series([of_total, *lopsided[units.low_j > 0]]).max())


def _unbounded_faults(result: Result) -> set[str]:
    """Find the faults that no bound allows for, unless they are plainly of a sensor that is not compared."""
    compared = {*costs.used_sensors(result).id, *node_sensors(result).id}
    others = set(result.sensors.id) - compared
    found = {
        code
        for code in _OF_ONE_SENSOR
        for message in by_code(result.warnings).get(code, [])
        if any(name in message for name in compared) or not any(name in message for name in others)
    }
    is_timed = result.sensors[["frozen_s", "gap_s"]].sum().sum() > 0  # then `_hidden_share` judges it
    return found - {"frozen_sensor"} if is_timed else found
