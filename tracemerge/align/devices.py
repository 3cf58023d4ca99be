"""One list of devices and sensors for a host, however many files describe them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.errors import ONE_RUN, Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.options import AlignOptions
from tracemerge.model.tables import concat


@dataclass(frozen=True)
class Matched:
    captures: Sequence[Capture]  # with `work.device` pointing into `devices`
    devices: tuple[Device, ...]
    sensors: tuple[Sensor, ...]
    readings: pd.DataFrame
    warnings: tuple[Caveat, ...] = ()


def match(captures: Sequence[Capture], options: AlignOptions) -> Matched:
    devices: list[Device] = []
    sensors: dict[str, Sensor] = {}
    for capture in captures:
        for sensor in capture.sensors:
            covered = tuple(_place(capture.devices[number], devices) for number in sensor.devices)
            sensors.setdefault(sensor.id, replace(sensor, devices=covered))
    measured, placed, used = len(devices), [], set()
    for capture in captures:
        numbers = np.zeros(len(capture.devices), np.int16)
        for number in capture.work.device.unique():
            device = capture.devices[number]
            nameless = not (device.uuid or device.pci_bus_id)
            if nameless and measured > 1:
                raise TracemergeError(f"{capture.source} does not say which of the {measured} GPUs it ran on.")
            numbers[number] = 0 if nameless and measured else _place(device, devices)
            used.add(int(numbers[number]))
        placed.append(replace(capture, work=capture.work.assign(device=numbers[capture.work.device.to_numpy()])))
    if measured and used and min(used) >= measured:
        raise TracemergeError(
            f"The trace ran on {devices[min(used)].label}, but the power is of "
            f"{', '.join(device.label for device in devices[:measured])}. {ONE_RUN}"
        )
    readings = concat([capture.readings for capture in captures])
    return Matched(placed, tuple(devices), tuple(sensors.values()), readings)


def _place(device: Device, known: list[Device]) -> int:
    for number, other in enumerate(known):
        if _same(device, other):
            facts = {key: value for key, value in asdict(device).items() if getattr(other, key) is None}
            known[number] = replace(other, **facts)
            return number
    known.append(device)
    return len(known) - 1


def _same(one: Device, other: Device) -> bool:
    if one.uuid and other.uuid:
        return one.uuid == other.uuid
    return one.pci_bus_id is not None and one.pci_bus_id == other.pci_bus_id
