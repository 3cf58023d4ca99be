"""Power and energy among an OTF2 trace's metrics. PAPI's have no unit in the file, so they are known by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import pandas as pd

from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device, Sensor, SensorKind
from tracemerge.readers.readings import ENERGY_SIGNALS, LogSeries, readings_table
from tracemerge.readers.rocm import second_dies

# A pattern whose group is the part's number, the part, the signal, and the factor to SI units.
_KNOWN = (
    (r"rocm_smi:::energy_count:device=(\d+)", "amd", "energy", 1e-6),
    (r"rocm_smi:::current_socket_power:device=(\d+)", "amd", "power_instant", 1e-6),
    (r"rocm_smi:::power_average:device=(\d+)", "amd", "power_average", 1e-6),
    (r"rocm_smi:::busy_percent:device=(\d+)", "amd", "utilization", 0.01),
    (r"amd_smi:::energy_consumed:device=(\d+)", "amd", "energy", 1e-6),
    (r"amd_smi:::power_current:device=(\d+)", "amd", "power_instant", 1.0),
    (r"amd_smi:::power_average:device=(\d+)", "amd", "power_average", 1.0),
    (r"nvml:::.*:device_(\d+):total_energy_consumption$", "nvidia", "energy", 1e-3),
    (r"nvml:::.*:device_(\d+):power$", "nvidia", "power", 1e-3),
    (r"^power_usage on CUDA: (\d+)", "nvidia", "power", 1e-3),  # Score-P's own plugin for NVML
    (r"rapl:::PACKAGE_ENERGY:PACKAGE(\d+)", "cpu", "energy", 1e-9),
    (r"rapl:::DRAM_ENERGY:PACKAGE(\d+)", "memory", "energy", 1e-9),
    (r"cray_pm:::PM_ENERGY:NODE()", "node", "energy", 1.0),
)
_VENDORS = ("amd", "nvidia")


class Meaning(NamedTuple):
    """What one metric measures."""

    part: str  # a vendor's GPU, or a kind of sensor
    number: int
    signal: str
    factor: float


def meaning_of(name: str) -> Meaning | None:
    """Look a metric's name up. A plugin may put something of its own before it."""
    for pattern, part, signal, factor in _KNOWN:
        if found := re.search(pattern, name):
            return Meaning(part, int(found[1][:6] or 0), signal, factor)
    return None


class Hardware(NamedTuple):
    devices: tuple[Device, ...]
    sensors: tuple[Sensor, ...]
    readings: pd.DataFrame
    warnings: list[Caveat]


def hardware(source: str, traced: Sequence[Device], series: Mapping[Meaning, tuple[Ints, Floats]]) -> Hardware:
    """Make one host's sensors and readings. Measured GPUs that ran no work are added after the `traced` ones."""
    devices, sensors, found = list(traced), [], []
    models = {device.name for device in traced if device.vendor == "amd"}
    model = (models.pop() if len(models) == 1 else None) or ""  # a node's GPUs are alike

    def position(vendor: str, index: int) -> int:
        if not (known := [n for n, one in enumerate(devices) if (one.vendor, one.index) == (vendor, index)]):
            devices.append(Device(index=index, vendor=vendor, name=model if model and vendor == "amd" else None))
        return known[0] if known else len(devices) - 1

    measured = {(key.part, key.number) for key in series if key.signal in ENERGY_SIGNALS}
    live = {
        (key.part, key.number) for key, (_, values) in series.items() if key.signal in ENERGY_SIGNALS and values.any()
    }
    live_amd = {number for part, number in live if part == "amd"}
    seconds = second_dies(live_amd, {number for part, number in measured - live if part == "amd"})
    if "MI250" in model:
        seconds |= {number + 1 for number in live_amd if number % 2 == 0}
    for part, number in sorted(measured - {("amd", number) for number in seconds}):
        if part in _VENDORS:
            dies = [number, number + 1] if part == "amd" and number + 1 in seconds else [number]
            sensor = Sensor(f"GPU {number}", devices=tuple(position(part, die) for die in dies))
        else:
            sensor = Sensor(part if part == "node" else f"{part} {number}", cast(SensorKind, part))
        sensors.append(replace(sensor, inside="node") if part != "node" and ("node", 0) in measured else sensor)
        found += [
            LogSeries(sensor.id, key.signal, ns, values * key.factor)
            for key, (ns, values) in series.items()
            if (key.part, key.number) == (part, number)
        ]
    warnings = []
    if "MI300A" in model and live_amd:
        message = (
            f"{source}: an MI300A's sensor covers its whole socket, with the CPU cores and memory. Do not add the "
            "CPU's energy to it."
        )
        warnings.append(Caveat("socket_sensor", message))
    return Hardware(tuple(devices), tuple(sensors), readings_table(source, found), warnings)
