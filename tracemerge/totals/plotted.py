"""Thin power and calls to what a timeline can hold, and choose the hosts that it shows.

What is left out is joined, never dropped, so that it cannot look like a pause. Near the times that a reader is most
likely to look at, such as the costliest step, every reading and call is kept.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints
from tracemerge.model.result import Detail, HostTotals, Result, work_plus_idle
from tracemerge.model.timeline import Timeline
from tracemerge.totals.headline import run_totals
from tracemerge.totals.regions import path_column

POINTS, SPANS = 12_000, 5_000  # about the most that one host keeps
HOSTS = 6  # that a result keeps them for
_STATE = {"utilization": "utilization", "temperature": "temperature_c"}  # signals, and their columns
_GAP_PERIODS = 5  # a reading that stands for longer has a gap in it


def notable_hosts(result: Result) -> dict[str, str]:
    """List all hosts with the reason to look at each, if there is one. Those come first, and then the costliest."""
    by_host = run_totals(result).counted.fillna({"host": ""}).groupby("host").energy_j.sum()
    hosts = list(by_host.sort_values(ascending=False, kind="stable").index)
    processes = result.processes[(result.processes.pid != NONE) & result.processes.energy_j.notna()]
    by_process = list(processes.host.fillna("").iloc[np.argsort(-work_plus_idle(processes), kind="stable")])
    stragglers = result.waiting[result.waiting.is_straggler].nlargest(1, "caused_s")
    reasons = {
        "costliest": hosts[:1],
        "straggler": list(stragglers.host.fillna("")),
        "cheapest": hosts[-1:],
        "costliest process": by_process[:1],
        "median": hosts[len(hosts) // 2 :][:1],
        "": [*hosts, *result.processes.host.fillna(""), *result.sensors.host.fillna("")],
    }
    notable: dict[str, str] = {}
    for reason, own in reasons.items():
        for host in own:
            notable.setdefault(host, reason)
    return notable


def notable_times(span: tuple[int, int], steps: pd.DataFrame, requests: pd.DataFrame) -> Ints:
    """Give a run's start, and the middle of the run, of its costliest and slowest steps and its costliest requests."""
    times = [span[0], sum(span) // 2]
    if len(steps):
        warm_up = steps.skipped.to_numpy(bool)
        times += _middles(steps, np.where(warm_up, np.nan, work_plus_idle(steps)), 3)
        times += _middles(steps, np.where(warm_up, np.nan, steps.time_s), 1)
    if len(requests):
        times += _middles(requests, requests.energy_j.to_numpy(float), 2)
    return np.array(times, np.int64)


def _middles(rows: pd.DataFrame, measure: Floats, count: int) -> list[int]:
    """Give the middle times of the `count` rows whose measure is largest."""
    largest = [at for at in np.argsort(-measure, kind="stable")[:count] if not np.isnan(measure[at])]
    edges = [(rows.start_ns.iloc[at], rows.end_ns.iloc[at]) for at in largest]
    return [(int(start) + int(end)) // 2 for start, end in edges if pd.notna(start)]


def _nearest(at: pd.Series, times: Ints, count: int) -> Flags:
    """Flag the `count` rows that lie nearest to any of these times."""
    distance, flags = np.full(len(at), np.iinfo(np.int64).max), np.zeros(len(at), bool)
    for time in times:
        np.minimum(distance, np.abs(at.to_numpy(np.int64) - time), out=distance)
    flags[np.argpartition(distance, count)[:count]] = True
    return flags


def with_plots(totals: HostTotals, timeline: Timeline, detail: Detail) -> HostTotals:
    """Add one host's rows of `power` and `spans`."""
    times = notable_times(timeline.span, totals.steps, detail.requests)
    return replace(totals, power=_power(timeline, detail, times), spans=_spans(timeline, detail, times))


def _power(timeline: Timeline, detail: Detail, times: Ints) -> pd.DataFrame:
    """Keep the power around the traced time."""
    start, end = timeline.span
    margin = (end - start) // 20
    rows = thin_power(detail.power[detail.power.time_ns.between(start - margin, end + margin)], POINTS, times)
    rows = rows.astype({"sensor": str}).assign(host=timeline.host)
    return rows.assign(**{column: _signal_at(timeline, signal, rows) for signal, column in _STATE.items()})


def thin_power(rows: pd.DataFrame, most: int, times: Ints) -> pd.DataFrame:
    """Average neighbours, which keeps the area under the line. Each sensor's rows are together, and in order."""
    if len(rows) <= most:
        return rows.reset_index(drop=True)
    readings = rows.readings.astype(float)
    by_sensor = readings.groupby(rows.sensor, observed=True)
    stride = np.ceil(by_sensor.transform("sum") * by_sensor.ngroups / (most / 2))
    # How long each row holds, which is NaN for a sensor's last.
    lasts = -(rows.time_ns - rows.time_ns.min()).groupby(rows.sensor, observed=True).diff(-1)
    periods = (lasts / readings) / (lasts / readings).groupby(rows.sensor, observed=True).transform("median")
    has_gap = rows.index.isin(periods[periods > _GAP_PERIODS].nlargest(most // 20).index)
    stays = _nearest(rows.time_ns, times, most // 2) | has_gap | lasts.isna().to_numpy()
    begins = stays | np.roll(stays, 1) | (((by_sensor.cumsum() - readings) // stride).diff() != 0).to_numpy()
    powers, weight = ["measured_w", "reconstructed_w"], lasts.fillna(1).clip(lower=1)
    weighted = rows[powers].mul(weight, axis=0).assign(weight=weight, readings=readings)
    sums = weighted.groupby(np.cumsum(begins) - 1).sum(min_count=1)
    means = {name: sums[name] / sums.weight for name in powers}
    firsts: pd.DataFrame = rows[begins].reset_index(drop=True)
    return firsts.assign(readings=sums.readings, **means)


def _signal_at(timeline: Timeline, signal: str, points: pd.DataFrame) -> np.ndarray:
    """Interpolate each sensor's readings of a signal to its points. NaN where it has none."""
    values, readings = np.full(len(points), np.nan), timeline.readings
    for sensor, rows in readings[readings.signal == signal].sort_values("time_ns").groupby("sensor", observed=True):
        own = (points.sensor == sensor).to_numpy()
        values[own] = np.interp(points.time_ns[own], rows.time_ns, rows.value)
    return values


def _spans(timeline: Timeline, detail: Detail, times: Ints) -> pd.DataFrame:
    ranges = timeline.ranges[["pid", "tid", "path", "start_ns", "end_ns"]].join(detail.ranges)
    ranges = ranges[timeline.ranges.role == "region"].assign(calls=1)
    kept = thin_spans(ranges, timeline.paths.depth.to_numpy()[ranges.path.to_numpy()], SPANS, times)
    return kept.assign(host=timeline.host, path=path_column(timeline, kept.path.to_numpy()))


def thin_spans(rows: pd.DataFrame, depth: Ints, most: int, times: Ints) -> pd.DataFrame:
    """Join neighbouring calls of one process and depth. Unusually long calls and pauses are kept as they are."""
    if len(rows) <= most:
        return rows.reset_index(drop=True)
    order = np.lexsort((rows.start_ns, depth, rows.pid))
    pid, start, end, first, last, calls = (
        rows[name].to_numpy(np.int64)[order] for name in ("pid", "start_ns", "end_ns", "first_ns", "last_ns", "calls")
    )
    length = np.maximum(end - start, last - first)
    # The reason to part each call from the one before it: the length of either, or of the pause between them.
    reason = np.maximum.reduce([length, np.roll(length, 1), start - np.roll(end, 1)])
    is_near = _nearest(rows.start_ns, times, most // 2)[order]
    begins = (reason > 2 * np.partition(reason, -(most // 2))[-(most // 2)]) | is_near | np.roll(is_near, 1)
    begins |= np.append(True, (np.diff(pid) != 0) | (np.diff(depth[order]) != 0))
    at = np.flatnonzero(begins)
    joined_last = np.maximum.reduceat(last, at)
    joined_first = np.minimum.reduceat(np.where(first == NONE, np.iinfo(np.int64).max, first), at)
    kept = rows.iloc[order[at]].assign(
        end_ns=np.maximum.reduceat(end, at),
        first_ns=np.where(joined_last == NONE, NONE, joined_first),
        last_ns=joined_last,
        calls=np.add.reduceat(calls, at),
    )
    kept.loc[kept.calls > 1, ["time_s", "energy_j", "low_j", "high_j", "idle_j"]] = np.nan
    # Very many processes or depths would each keep a row, so the outermost come first.
    return kept.iloc[np.argsort(depth[order[at]], kind="stable")[: 2 * most]].sort_index(ignore_index=True)
