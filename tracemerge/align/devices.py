"""The GPUs that a host's sensors measure."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.options import is_named


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...]
    positions: tuple[dict[int, int], ...]  # by capture: its measured devices' positions in `devices`

    def covered(self, capture: int, sensor: Sensor) -> tuple[int, ...]:
        return tuple(self.positions[capture][number] for number in sensor.devices)


def inventory_of(captures: Sequence[Capture]) -> Inventory:
    measured = [sorted({number for sensor in capture.sensors for number in sensor.devices}) for capture in captures]
    devices: list[Device] = []
    positions: list[dict[int, int]] = [{} for _ in captures]
    # The best identified come first, so that they can join a file that has only the bus to one that has only the index.
    for at in sorted(
        range(len(captures)), key=lambda n: -max((_facts(captures[n].devices[d]) for d in measured[n]), default=0)
    ):
        for number in measured[at]:
            device = captures[at].devices[number]
            others = [n for n in range(len(devices)) if n not in positions[at].values()]
            found = [n for n in others if same(device, devices[n])]
            if not found and len(measured[at]) == len(devices) == 1:
                found = [n for n in others if same(device, devices[n]) is None]
            if found:
                devices[found[0]] = joined(devices[found[0]], device)
            else:
                devices.append(device)
            positions[at][number] = found[0] if found else len(devices) - 1
    return Inventory(tuple(devices), tuple(positions))


def same(one: Device, other: Device) -> bool | None:
    """Whether two files mean one GPU, by the strongest fact that both have. None if they share none."""
    if one.vendor and other.vendor and one.vendor != other.vendor:
        return False
    sliced = "MIG" in f"{one.name} {other.name}"  # a slice has a UUID of its own, and its GPU's bus and sensor
    for fact in ("uuid", "pci_bus_id", "hip_index", "index")[sliced:]:
        if None not in (mine := getattr(one, fact), theirs := getattr(other, fact)):
            return bool(mine == theirs)
    return None


def joined(known: Device, more: Device) -> Device:
    facts = {key: value for key, value in asdict(more).items() if getattr(known, key) is None}
    return replace(known, **facts, pids=tuple(dict.fromkeys(known.pids + more.pids)))


def _facts(device: Device) -> int:
    return 4 * bool(device.uuid) + 2 * bool(device.pci_bus_id) + (device.index is not None)


def require_mapped(captures: Sequence[Capture], device_map: Mapping[str, str]) -> None:
    """Refuse a key of --device-map that names no traced device on any host."""
    traced = [(c.source, device) for c in captures if len(c.work) or not c.sensors for device in c.devices]
    for key in device_map:
        if not any(_is_traced(key, source, device) for source, device in traced):
            known = text.listed(f"{source}:{number_of(device)}" for source, device in traced)
            raise TracemergeError(
                f"--device-map names {key}, which is no traced device. "
                + (f"Name one of: {known}." if known else "No input traces a device, so leave it out.")
            )


def mapped(
    source: str, device: Device, device_map: Mapping[str, str], captures: Sequence[Capture], inventory: Inventory
) -> int | None:
    """Return the measured GPU that the user says this is."""
    keys = [key for key in device_map if _is_traced(key, source, device)]
    if not keys:
        return None
    key = max(keys, key=len)  # one that names the file is the more specific
    wanted = device_map[key]
    found = [n for n, other in enumerate(inventory.devices) if wanted == str(other.index) or _names(wanted, other)]
    found = found or [
        position
        for at, capture in enumerate(captures)
        for sensor in capture.sensors
        if sensor.id == wanted
        for position in inventory.covered(at, sensor)[:1]
    ]
    if len(set(found)) != 1:
        raise TracemergeError(
            f"--device-map {key}={wanted} does not name one measured GPU. "
            f"Give the index, UUID or bus of one of: {text.listed(map(described, inventory.devices)) or 'none'}."
        )
    return found[0]


def number_of(device: Device) -> str:
    """Return what --device-map calls a traced device."""
    number = device.index if device.ordinal is None else device.ordinal
    return str(device.uuid or device.pci_bus_id or 0) if number is None else str(number)


def described(device: Device) -> str:
    identity = device.uuid or device.pci_bus_id
    return f"GPU {device.index} ({identity})" if identity and device.index is not None else device.label


def _is_traced(key: str, source: str, device: Device) -> bool:
    """Whether [FILE:]DEVICE names this device. Both a path and a bus may hold colons."""
    cuts = [("", key), *((key[:at], key[at + 1 :]) for at, letter in enumerate(key) if letter == ":")]
    return any(
        (not file or is_named(source, file)) and (name == number_of(device) or _names(name, device))
        for file, name in cuts
    )


def _names(name: str, device: Device) -> bool:
    """Whether this is the device's bus, or the start of its UUID."""
    if ":" in name:
        return device.pci_bus_id is not None and canonical_bus(name) == device.pci_bus_id
    return len(name) >= 8 and (device.uuid or "").startswith(canonical_uuid(name) or name)


@dataclass(frozen=True)
class TracedDevice:
    device: Device
    parts: tuple[tuple[int, int], ...]  # (capture, its device): one process may write several traces
    rows: int
    candidates: tuple[int, ...]  # positions in the inventory
    certain: bool = False  # its one option is stated, not merely left over
    listed: int | None = None  # the option that the processes or a list of visible devices point to


def traced_devices(
    captures: Sequence[Capture], inventory: Inventory, device_map: Mapping[str, str]
) -> list[TracedDevice]:
    """List the devices that ran work, the busiest first, each with the measured GPUs that it may be."""
    traced: list[TracedDevice] = []
    for at, capture in enumerate(captures):
        rows = np.bincount(capture.work.device.to_numpy())
        for number in np.flatnonzero(rows).tolist():
            device = capture.devices[number] if capture.devices else Device()
            stated = mapped(capture.source, device, device_map, captures, inventory)
            stated = inventory.positions[at].get(number) if stated is None else stated
            candidates, certain = ((stated,), True) if stated is not None else _candidates(device, inventory.devices)
            listed = _listed(device, [capture, *captures], inventory.devices)
            listed = listed if listed in candidates else _least_shared(device, candidates, inventory.devices)
            gpu = TracedDevice(device, ((at, number),), int(rows[number]), candidates, certain, listed)
            twin = next((n for n, other in enumerate(traced) if _is_one(gpu, other)), None)
            if twin is None:
                traced.append(gpu)
            else:
                known = traced[twin]
                both = joined(known.device, device)
                traced[twin] = replace(known, device=both, parts=known.parts + gpu.parts, rows=known.rows + gpu.rows)
    return sorted(traced, key=lambda gpu: -gpu.rows)


def _is_one(gpu: TracedDevice, other: TracedDevice) -> bool:
    if gpu.candidates != other.candidates or gpu.parts[0][0] in (at for at, _ in other.parts):
        return False
    one, two = gpu.device, other.device
    if (identical := same(one, two)) is not None:
        return identical
    return gpu.certain and other.certain


def _candidates(device: Device, measured: Sequence[Device]) -> tuple[tuple[int, ...], bool]:
    verdicts = [same(device, other) for other in measured]
    if True in verdicts:
        return (verdicts.index(True),), True
    possible = tuple(n for n, verdict in enumerate(verdicts) if verdict is None)
    # A process may hold a context on GPUs that it does not compute on, so this can leave several.
    used = tuple(n for n in possible if any(pid > 0 and pid in measured[n].pids for pid in device.pids))
    return used or possible, False


def _least_shared(device: Device, candidates: Sequence[int], measured: Sequence[Device]) -> int | None:
    """Pick, of the GPUs that a process holds, the one that the fewest other processes hold."""
    users = {n: len(measured[n].pids) for n in candidates if set(device.pids) & set(measured[n].pids) - {0}}
    fewest = [n for n in users if users[n] == min(users.values())]
    return fewest[0] if len(fewest) == 1 else None


def _listed(device: Device, captures: Sequence[Capture], measured: Sequence[Device]) -> int | None:
    """Pick the GPU that the process's list of visible devices names. Lists can mislead, so power may overrule it."""
    masks = (
        process.visible_devices
        for capture in captures
        for pid in device.pids
        if (process := capture.processes.get(pid)) and process.visible_devices
    )
    entries = next(masks, "").split(",")
    # AMD's profilers number all GPUs, hidden or not, so their number is no place in the list, which is in HIP's order.
    amd = device.vendor == "amd"
    place = (0 if len(entries) == 1 else None) if amd else device.ordinal
    if place is None or not 0 <= place < len(entries):
        return None
    entry = entries[place].strip()
    if entry.isdecimal():
        found = [n for n, other in enumerate(measured) if (other.hip_index if amd else other.index) == int(entry)]
    else:
        found = [n for n, other in enumerate(measured) if (other.uuid or "").startswith(canonical_uuid(entry) or "?")]
    return found[0] if len(found) == 1 else None
