"""Energy per step and per unit of work. Steps partition each process's device time, so idle counts once."""

from fnmatch import translate
from re import compile as regex

import numpy as np
import pandas as pd

from tracemerge.attribute import rollup
from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.ledger import Ledger
from tracemerge.model import text
from tracemerge.model.errors import TracemergeError
from tracemerge.model.outputs import UnitOptions
from tracemerge.model.result import Detail
from tracemerge.model.tables import NONE, Flags, codes_of
from tracemerge.model.timeline import Timeline

_COLUMNS = {"step": "int64", "time_s": "float64", "energy_j": "float64", "idle_j": "float64"}
UNIT_COLUMNS = ["unit", "count", "energy_j", "low_j", "high_j", "idle_j", "time_s", "spread_j"]


def steps(timeline: Timeline, ledger: Ledger, detail: Detail, units: UnitOptions) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each step, summed over processes; and one for those that count, or with no steps for all work."""
    if units.step is None:
        whole = ledger.bundled.totals(np.zeros(len(ledger.bundles), np.int8), 1)
        return pd.DataFrame(columns=list(_COLUMNS)).astype(_COLUMNS), whole
    found = timeline.ranges[_matching(timeline.ranges, units.step)].assign(last_ns=detail.ranges.last_ns)
    item_j, item_step = ledger.charges.energy_j(), np.full(len(ledger.pid), NONE)
    frames = [pd.DataFrame(columns=list(_COLUMNS)).astype(_COLUMNS)]
    for pid, own in found.sort_values(["start_ns", "end_ns"], ascending=[True, False]).groupby("pid"):
        outermost = own[own.start_ns >= own.end_ns.cummax().shift(fill_value=0)]
        # A step ends when both its range and its work have, and the next one begins there.
        ends = np.maximum.accumulate(np.maximum(outermost.end_ns.to_numpy(), outermost.last_ns.to_numpy()))
        edges = np.append(outermost.start_ns.iloc[0], ends)
        items = np.flatnonzero((ledger.pid == pid) | (pid == NONE))
        step = np.searchsorted(edges, ledger.start_ns[items], "right") - 1
        item_step[items] = step = np.where(step < len(ends), step, NONE)
        spans = pd.DataFrame({"pid": pid, "start_ns": edges[:-1], "end_ns": ends})
        figures = {
            "step": np.arange(len(ends)),
            "time_s": np.diff(edges) / 1e9,
            "energy_j": np.bincount(step + 1, item_j[items], len(ends) + 1)[1:],
            "idle_j": rollup.idle(ledger, spans),
        }
        frames.append(pd.DataFrame(figures))
    counted = ledger.charges.totals(np.where(item_step >= units.skip, 0, NONE), 1)
    return by_step(pd.concat(frames)), counted


def _matching(ranges: pd.DataFrame, pattern: str) -> Flags:
    matches = regex(translate(pattern)).match
    named = [
        np.array([bool(matches(name)) for name in ranges[column].cat.categories], bool)[codes_of(ranges[column])]
        for column in ("name", "folded")
    ]
    return np.asarray((named[0] | named[1]) & (ranges.role == "region"))


def by_step(rows: pd.DataFrame) -> pd.DataFrame:
    """Ranks take each step together: their energies add, and the slowest gives its time."""
    grouped = rows.groupby("step")
    sums = grouped[["energy_j", "idle_j"]].sum(min_count=1)
    return sums.assign(time_s=grouped.time_s.max()).reset_index()[list(_COLUMNS)]


def per_unit(
    steps: pd.DataFrame, counted: pd.DataFrame, sensors: pd.DataFrame, units: UnitOptions, peak_w: float
) -> pd.DataFrame:
    """`counted` is one row of energy with its errors: that of the steps after warm-up, or of all work."""
    if units.step is None:
        if not units.work:
            return pd.DataFrame(columns=UNIT_COLUMNS)
        counts, spread = dict(units.work), np.nan
        counted, idle, seconds = _whole_run(counted, sensors[sensors.primary])
    else:
        kept = steps[steps.step >= units.skip]
        if not len(kept):
            raise TracemergeError(
                f"--step '{units.step}' matches {text.count(len(steps), 'range')} and --skip is {units.skip}, so "
                "no step is left. Merge without --step to see the regions' names; * stands for any text."
            )
        counts = {"step": len(kept)} | {unit: amount * len(kept) for unit, amount in units.work.items()}
        idle, seconds = kept.idle_j.sum(min_count=1), kept.time_s.sum()
        spread = float((kept.energy_j + kept.idle_j.fillna(0)).std()) * len(kept)
    total = with_bounds(counted.assign(energy_j=counted.energy_j + np.nan_to_num(idle)), peak_w).iloc[0]
    figures = np.array([total.energy_j, total.low_j, total.high_j, idle, seconds, spread], float)
    return pd.DataFrame([(unit, count, *figures / count) for unit, count in counts.items()], columns=UNIT_COLUMNS)


def _whole_run(work: pd.DataFrame, sensors: pd.DataFrame) -> tuple[pd.DataFrame, float, float]:
    """The traced work, its idle energy and its time; with no trace, the program's or else the recording's."""
    if sensors.traced_s.any():
        return work, sensors.idle_j.sum(), sensors.traced_s.max()
    joules, seconds = sensors.program_j.fillna(sensors.measured_j), sensors.program_s.fillna(sensors.recorded_s)
    return work.assign(energy_j=joules.sum(min_count=1)), np.nan, seconds.max()
