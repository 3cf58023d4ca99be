"""Ways to read inputs, and to look at the captures."""

from pathlib import Path

import numpy as np

from tracemerge.model.options import ReadOptions
from tracemerge.pipeline.discover import read_hosts
from tracemerge.pipeline.plan import MergeOptions
from tracemerge.readers import read_file


def read(path="power.parquet"):
    (capture,) = read_file(Path(path), ReadOptions())
    return capture


def read_paths(*paths):
    hosts, warnings = read_hosts(map(Path, paths), MergeOptions())
    return [capture for captures in hosts.values() for capture in captures], warnings


def rows(table, *columns, since=0):
    """Sorted tuples of these columns, with times counted from `since`."""
    columns = [table[name] - since if name.endswith("_ns") else table[name] for name in columns]
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def series(recording, signal, sensor=None):
    """Times in Unix ns, and values."""
    rows = recording.readings[recording.readings.signal == signal]
    rows = rows if sensor is None else rows[rows.sensor == sensor]
    return rows.time_ns.to_numpy(), rows.value.to_numpy()


def values(capture, signal=None, sensor=None):
    rows = capture.readings
    if signal:
        rows = rows[rows.signal == signal]
    return (rows[rows.sensor == sensor] if sensor else rows).value.tolist()


def integral(times_ns, watts):
    return np.trapezoid(watts, (times_ns - times_ns[0]) / 1e9)
