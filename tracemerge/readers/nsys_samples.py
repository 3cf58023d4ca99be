"""The series that an Nsight Systems export may hold: its plugin's power, and its samples of GPU metrics."""

import re
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import GPU_METRICS, READINGS, concat, table
from tracemerge.model.hardware import Device, Sensor
from tracemerge.readers.database import Database

_SIGNALS = {"Power": "power_instant", "Temperature": "temperature"}
# Patterns for the names of the metrics that make each column of GPU_METRICS. They differ by version and by chip.
_METRICS = {
    "clock_hz": "GPC Clock Frequency",
    "active": "SMs? Active",
    "issue": "SM Issue",
    "tensor": r"Tensor Active( / FP16 Active)?",
    "memory": "(DRAM|VRAM) (Read|Write) (Bandwidth|Throughput)",
}
_TABLES = {"GENERIC_EVENTS", "GENERIC_EVENT_DATA", "GENERIC_EVENT_TYPE_FIELDS", "StringIds"}


def power(
    db: Database, devices: tuple[Device, ...], shift_ns: int
) -> tuple[tuple[Device, ...], tuple[Sensor, ...], pd.DataFrame]:
    """Read what `nsys profile --enable nvml_metrics` stores. A series may not say its GPU, so devices may be added."""
    if not db.tables >= _TABLES:
        return devices, (), table(READINGS)
    fields = db.rows("select typeId, fieldIdx, value from GENERIC_EVENT_TYPE_FIELDS join StringIds on id = fieldNameId")
    types = sorted({number for number, _, name in fields if name == "Power"})
    sensors, parts = [], [table(READINGS)]
    for index, number in enumerate(types):
        if len(types) == len(devices) == 1:
            sensor = Sensor(devices[0].label, devices=(0,))
        else:  # the plugin goes through the GPUs in NVML's order
            devices = (*devices, Device(index=index, vendor="nvidia"))
            sensor = Sensor(devices[-1].label, devices=(len(devices) - 1,))
        series = [
            _series(db, number, field, sensor.id, _SIGNALS[name], shift_ns)
            for owner, field, name in fields
            if owner == number and name in _SIGNALS
        ]
        if any(len(rows) for rows in series):
            sensors.append(sensor)
            parts += series
    return devices, tuple(sensors), concat(parts)


def gpu_metrics(db: Database, shift_ns: int) -> pd.DataFrame:
    """Read the samples of `nsys profile --gpu-metrics-devices`. `device` is a position in TARGET_INFO_GPU."""
    positions = {gpu: number for number, (gpu,) in enumerate(db.select("TARGET_INFO_GPU", "id"))}
    wanted = {
        (source, metric): column
        for source, metric, name in db.select("TARGET_INFO_GPU_METRICS", "typeId", "metricId", "metricName")
        for column, pattern in _METRICS.items()
        if re.fullmatch(rf"{pattern}( \[(MHz|Throughput %)\])?", name) and source & 0xFF in positions
    }
    if not wanted or "GPU_METRICS" not in db.tables:
        return table(GPU_METRICS)
    ids = ", ".join({str(int(metric)) for _, metric in wanted})
    dtypes = {"timestamp": "int64", "typeId": "int64", "metricId": "int32", "value": "float64"}
    rows = db.long_columns(dtypes, {"GPU_METRICS": list(dtypes)}, f"metricId in ({ids})")
    parts = []
    for source in sorted({source for source, _ in wanted}):
        own = rows["typeId"] == source
        times, sample = np.unique(rows["timestamp"][own], return_inverse=True)
        metrics, values, found = rows["metricId"][own], rows["value"][own], dict[str, Any]()
        for metric, column in ((metric, column) for (owner, metric), column in wanted.items() if owner == source):
            series, chosen = np.full(len(times), np.nan), metrics == metric
            # The clock is in Hz, whatever its name says, and some versions let it overflow 32 signed bits.
            series[sample[chosen]] = values[chosen] % 2**32 if column == "clock_hz" else values[chosen] / 100
            found[column] = found.get(column, 0) + series
        parts.append(table(GPU_METRICS, time_ns=times + shift_ns, device=positions[source & 0xFF], **found))
    return concat(parts)


def _series(db: Database, number: int, field: int, sensor: str, signal: str, shift_ns: int) -> pd.DataFrame:
    rows = db.arrays(
        f"""select timestamp, cast(coalesce(uintVal, intVal, doubleVal, floatVal) as real) value
        from GENERIC_EVENT_DATA join GENERIC_EVENTS using (genericEventId)
        where typeId = {int(number)} and fieldIdx = {int(field)} and value is not null order by timestamp"""
    )
    return table(READINGS, time_ns=rows["timestamp"] + shift_ns, sensor=sensor, signal=signal, value=rows["value"])
