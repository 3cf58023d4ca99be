"""Count an AMD GPU once when it is split into partitions, each of which reports the power of the whole socket."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import Floats
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.readers.readings import ENERGY_SIGNALS

_SIZES = (8, 6, 4, 3, 2)  # the partitions that an MI300X or an MI300A can have
_MOST_SOCKETS = 8  # in a node
_SAME_W = 2  # partitions are read moments apart, so they differ by a watt or two. Separate GPUs differ by more
_SAME_C, _WANDER = 1, 5  # the same for temperatures, and how many times _SAME_W a shared power must move
_MANY = 6  # fewer separate GPUs are often equal by chance
_UNPARTITIONED = r"MI[12]\d\d|Radeon"
_ALIKE = 0.02  # of the mean power


def join_partitions(capture: Capture) -> Capture:
    """Give the partitions of each socket one sensor, with the readings of the first."""
    of_amd = {(number,) for number, device in enumerate(capture.devices) if device.vendor == "amd"}
    own = [sensor for sensor in capture.sensors if sensor.devices in of_amd and not sensor.external]
    if len(own) < 2:
        return capture
    buses = [capture.devices[sensor.devices[0]].pci_bus_id or "" for sensor in own]
    # Partitions differ only in the function number that ends their PCI address.
    sockets = [bus.rpartition(".")[0] for bus in buses] if all(buses) else _sockets_by_power(capture, own)
    groups: dict[object, list[Sensor]] = {}
    for socket, sensor in zip(sockets, own, strict=True):
        groups.setdefault(socket, []).append(sensor)
    if len(groups) == len(own):
        return capture
    covered = {group[0].id: tuple(sensor.devices[0] for sensor in group) for group in groups.values()}
    repeats = {sensor.id for sensor in own} - covered.keys()
    sensors = [replace(s, devices=covered.get(s.id, s.devices)) for s in capture.sensors if s.id not in repeats]
    rows = capture.readings
    rows = rows[~(rows.sensor.isin(repeats) & rows.signal.isin(ENERGY_SIGNALS))].reset_index(drop=True)
    message = (
        f"{capture.source} lists {len(own)} GPUs that, by their {'buses' if all(buses) else 'equal power'}, are "
        f"partitions of {len(groups)}. The power of each socket counts once."
    )
    note = Caveat("devices_assumed", message, "partitions")
    return replace(capture, sensors=tuple(sensors), readings=rows, warnings=(*capture.warnings, note))


def _sockets_by_power(capture: Capture, sensors: Sequence[Sensor]) -> Sequence[object]:
    """Number each sensor's socket. Partitions are listed one after another, and their power is equal at any load."""
    watts = _side_by_side(capture.readings, sensors, POWER_SIGNALS)
    separate = range(len(sensors))
    if watts is None:
        return separate
    too_many = len(sensors) > _MOST_SOCKETS
    spreads = {size: _spread(watts, size) for size in _SIZES if len(sensors) % size == 0}
    size = next((size for size, spread in spreads.items() if spread <= _SAME_W), 0)
    sockets = [number // size for number in separate] if size else separate
    if too_many:
        is_unclear = not size and min(spreads.values(), default=np.inf) < _ALIKE * watts.mean()
    elif not size or np.ptp(watts, axis=1).max() >= watts.max() / 4:
        is_unclear = False
    # At one steady load, as at idle or at the power cap, separate GPUs can be equal too. Their temperatures are not.
    elif (degrees := _side_by_side(capture.readings, sensors, ["temperature"])) is not None:
        return sockets if size >= _MANY and _spread(degrees, size) <= _SAME_C else separate
    elif size < _MANY or any(re.search(_UNPARTITIONED, device.name or "") for device in capture.devices):
        return separate
    else:  # unless they wander together
        is_unclear = np.ptp(watts.mean(axis=0)) < _WANDER * _SAME_W
    if is_unclear:
        raise TracemergeError(
            f"{capture.source} lists {len(sensors)} GPUs with nearly equal power, which may be partitions that each "
            "report their whole socket. Log their PCI buses too, or keep only the first GPU of each socket."
        )
    return sockets


def _spread(values: Floats, size: int) -> float:
    """Return how far the rows within a group of this size usually differ, in the group where that is most."""
    return float(np.quantile(np.ptp(values.reshape(-1, size, values.shape[1]), axis=1), 0.9, axis=1).max())


def _side_by_side(readings: pd.DataFrame, sensors: Sequence[Sensor], signals: Sequence[str]) -> Floats | None:
    """Return a row for each sensor, at the first one's times, of the first of these signals that all have."""
    for signal in signals:
        found = dict(iter(readings[readings.signal == signal].sort_values("time_ns").groupby("sensor", observed=True)))
        if all(sensor.id in found for sensor in sensors):
            times = found[sensors[0].id].time_ns
            return np.array([np.interp(times, found[s.id].time_ns, found[s.id].value) for s in sensors])
    return None
