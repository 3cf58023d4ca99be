"""From a log's series to a capture's readings: what is sound is kept, and the rest is reported."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tracemerge.model import text
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Sensor
from tracemerge.model.tables import POWER_SIGNALS, READINGS, Flags, Floats, Ints, coded, table

_UNSUPPORTED_W = (2**16 - 1, 2**32 - 1)  # what AMD's libraries give for "not supported"
_RECOVERS_IN = 3  # readings, for a counter that only stumbled
_FAULTS = {
    "missing_readings": "had missing or negative values, which were left out. Check the logger's messages",
    "frozen_sensor": "never changed. Unless the device was idle throughout, check that the sensor works",
    "counter_step": "stepped back and recovered, and those readings of the energy counter were left out. "
    "Compare the counter with the power",
    "counter_reset": "restarted counting energy. The interval of each restart was not measured, and is estimated from "
    "the one before. Do not rely on regions that short",
}


@dataclass(frozen=True)
class Series:
    sensor: str
    signal: str
    ns: Ints
    values: Floats  # in SI units, NaN where missing

    def where(self, rows: Flags | Ints) -> "Series":
        return replace(self, ns=self.ns[rows], values=self.values[rows])


def readings(source: str, found: Iterable[Series], sensors: Sequence[Sensor]) -> tuple[pd.DataFrame, list[Caveat]]:
    kinds = {sensor.id: sensor.kind for sensor in sensors}
    faults: dict[str, list[str]] = defaultdict(list)
    kept = []
    for series in found:
        sound, codes = _checked(source, series, kinds.get(series.sensor, "gpu"))
        kept.append(sound)
        for code, detail in codes.items():
            faults[code].append(f"{series.sensor} ({detail})")
    caveats = [Caveat(code, f"{source}: {_listed(names)} {_FAULTS[code]}.") for code, names in faults.items()]
    if not kept:
        return table(READINGS), caveats
    owner = np.repeat(np.arange(len(kept)), [len(series.ns) for series in kept])
    rows = table(
        READINGS,
        time_ns=np.concatenate([series.ns for series in kept]),
        sensor=coded(owner, [series.sensor for series in kept]),
        signal=coded(owner, [series.signal for series in kept]),
        value=np.concatenate([series.values for series in kept]),
    )
    return rows, caveats


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _checked(source: str, series: Series, kind: str) -> tuple[Series, dict[str, str]]:
    sound = np.isfinite(series.values)
    if series.signal not in (*POWER_SIGNALS, "energy"):
        return series.where(sound), {}
    sound &= series.values >= 0
    if series.signal != "energy":
        sound &= ~np.isin(series.values, _UNSUPPORTED_W)
    faults = {}
    # A column that is empty throughout is a signal that the device lacks.
    if not sound.all() and not np.isnan(series.values).all():
        faults["missing_readings"] = f"{(~sound).sum():,} of {text.count(len(sound), 'value')} of {series.signal}"
    series = series.where(sound)
    _require_one_run(source, series)
    series = series.where(np.argsort(series.ns, kind="stable"))
    if len(series.ns) < 2:
        return series, faults
    span_s = (series.ns[-1] - series.ns[0]) / 1e9
    if len(series.ns) >= 20 and span_s >= 5 and series.values[0] and not np.ptp(series.values) and kind == "gpu":
        faults["frozen_sensor"] = f"{series.signal}, for {text.seconds(span_s)}"
    if series.signal == "energy":
        series = _unwound(series, faults)
    return series, faults


def _require_one_run(source: str, series: Series) -> None:
    """Sorting mends rows out of order, but would shuffle together two runs that each start their clock anew."""
    back = np.flatnonzero(np.diff(series.ns) < 0) + 1
    if not 0 < len(back) <= len(series.ns) // 10:
        return
    for first, second in zip(np.split(series.ns, back), np.split(series.ns, back)[1:], strict=False):
        shared = min((second < first[-1]).sum() if second[-1] > first[0] else 0, (first > second[0]).sum())
        rows = pd.DataFrame({"ns": series.ns, "value": series.values}) if shared >= 5 else None
        if rows is not None and rows.duplicated().sum() < shared / 2:
            raise TracemergeError(
                f"{source}: the times of {series.sensor} go back by {text.seconds((first[-1] - second[0]) / 1e9)} and "
                "then repeat, as when a file holds two runs or the clocks were put back. Split the file there."
            )


def _unwound(series: Series, faults: dict[str, str]) -> Series:
    """A counter that only rises. Its range is unknown, so a wrap is treated as a restart."""
    if not (np.diff(series.values) < 0).any():
        return series
    values = pd.Series(series.values)
    before = values.shift().rolling(_RECOVERS_IN, min_periods=1).max()
    after = values[::-1].shift().rolling(_RECOVERS_IN, min_periods=1).max()[::-1]
    stumbled = ((values < before) & (after >= before)).to_numpy()
    if stumbled.any():
        faults["counter_step"] = text.count(int(stumbled.sum()), "reading")
        series = series.where(~stumbled)
    steps, lengths = np.diff(series.values), np.maximum(np.diff(series.ns), 1)
    if (restarts := steps < 0).any():
        faults["counter_reset"] = (
            f"{text.count(int(restarts.sum()), 'time')}, {text.seconds(lengths[restarts].sum() / 1e9)}"
        )
        rates = pd.Series(steps / lengths).mask(restarts).ffill().bfill().fillna(0).to_numpy()
        steps = np.where(restarts, rates * lengths, steps)
    return replace(series, values=series.values[0] + np.append(0, np.cumsum(steps)))


def interleaved(ns: Ints) -> int:
    """How many devices a log with no column for them lists in turn. Each round of them comes as a burst."""
    steps = np.diff(ns)
    for count in range(2, min(17, len(steps) // 2 + 1)):
        rounds = steps[: len(steps) // count * count].reshape(-1, count)
        if np.mean(rounds[:, -1] > 3 * rounds[:, :-1].max(axis=1)) >= 0.9:
            return count
    return 1
