"""Thin power and regions over time to what a plot can show."""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline
from tracemerge.totals import regions

_POINTS, _SPANS = 12_000, 5_000  # for one host
_STATE = {"utilization": "utilization", "temperature": "temperature_c"}  # signals, and their columns


def power(timeline: Timeline, detail: Detail, wanted: bool) -> pd.DataFrame:
    """Thin the power around the traced time. Neighbours are averaged, so the area under the line is kept."""
    start, end = timeline.span
    margin = (end - start) // 20
    rows = detail.power[detail.power.time_ns.between(start - margin, end + margin) & wanted]
    sensor = rows.groupby("sensor", observed=True)
    stride = -(-sensor.time_ns.transform("size") * sensor.ngroups // _POINTS)
    bins = rows.groupby([rows.sensor, (sensor.cumcount() // stride).rename("bin")], observed=True)
    thinned = bins.agg({"time_ns": "first", "measured_w": "mean", "reconstructed_w": "mean"}).reset_index()
    thinned = thinned.drop(columns="bin").astype({"sensor": str}).assign(host=timeline.host)
    return thinned.assign(**{column: _at(timeline, signal, thinned) for signal, column in _STATE.items()})


def _at(timeline: Timeline, signal: str, points: pd.DataFrame) -> np.ndarray:
    """Interpolate each sensor's readings of a signal to its points. NaN where it has none."""
    values, readings = np.full(len(points), np.nan), timeline.readings
    for sensor, rows in readings[readings.signal == signal].sort_values("time_ns").groupby("sensor", observed=True):
        own = (points.sensor == sensor).to_numpy()
        values[own] = np.interp(points.time_ns[own], rows.time_ns, rows.value)
    return values


def spans(timeline: Timeline, detail: Detail, wanted: bool) -> pd.DataFrame:
    """List the longest calls of regions: when they were open, and from `first_ns` to `last_ns` when their work ran."""
    ranges = timeline.ranges[["pid", "tid", "path", "start_ns", "end_ns"]].join(detail.ranges)
    ranges = ranges[(timeline.ranges.role == "region") & wanted]
    length = np.maximum(
        ranges.end_ns - ranges.start_ns, np.where(ranges.last_ns == NONE, 0, ranges.last_ns - ranges.first_ns)
    )
    kept = ranges.iloc[np.sort(np.argsort(-np.asarray(length), kind="stable")[:_SPANS])].reset_index(drop=True)
    return kept.assign(host=timeline.host, path=regions.path_column(timeline, kept.path.to_numpy()))
