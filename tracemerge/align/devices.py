"""List the GPUs that a host's sensors measure, and those of them that each traced device may be.

Files name a GPU by whatever they know: a UUID, a bus, a host-wide index, or only a process's own number for it. This
module goes by those statements and by --device-map. `device_matching` decides what they leave open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from tracemerge import text
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import totals_by
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.options import is_named
from tracemerge.model.outline import Outline


@dataclass(frozen=True)
class Inventory:
    """The measured GPUs, each once however many files hold it."""

    devices: tuple[Device, ...]
    positions: tuple[dict[int, int], ...]  # for each file: from its own number of a device to the position in `devices`

    def covered(self, file: int, sensor: Sensor) -> tuple[int, ...]:
        """Give the positions of the GPUs that a sensor of this file covers."""
        return tuple(self.positions[file][number] for number in sensor.devices)


@dataclass(frozen=True)
class TracedDevice:
    """A device that ran work, and the measured GPUs that it may be."""

    device: Device
    parts: tuple[tuple[int, int], ...]  # each file that traced it, with that file's number for it
    rows: int  # of work
    candidates: tuple[int, ...]  # positions in the inventory
    certain: bool = False  # its one candidate is stated, and not merely left over
    listed: int | None = None  # the candidate that a list of visible devices, or else the processes, point to


def inventory_of(captures: Sequence[Capture]) -> Inventory:
    measured = [sorted({number for sensor in capture.sensors for number in sensor.devices}) for capture in captures]

    def identification(file: int) -> int:
        own = (captures[file].devices[number] for number in measured[file])
        return max((4 * bool(d.uuid) + 2 * bool(d.pci_bus_id) + (d.index is not None) for d in own), default=0)

    devices: list[Device] = []
    positions: list[dict[int, int]] = [{} for _ in captures]
    # The best identified come first, so that they can join a file that has only the bus to one that has only the index.
    for file in sorted(range(len(captures)), key=identification, reverse=True):
        for number in measured[file]:
            device = captures[file].devices[number]
            free = [position for position in range(len(devices)) if position not in positions[file].values()]
            matches = [position for position in free if is_same_gpu(device, devices[position])]
            if not matches and len(measured[file]) == len(devices) == 1:  # one GPU each, and nothing tells them apart
                matches = [position for position in free if is_same_gpu(device, devices[position]) is None]
            if matches:
                devices[matches[0]] = join_facts(devices[matches[0]], device)
            else:
                devices.append(device)
            positions[file][number] = matches[0] if matches else len(devices) - 1
    return Inventory(tuple(devices), tuple(positions))


def is_same_gpu(one: Device, other: Device) -> bool | None:
    """Say whether two files mean one GPU, by the strongest fact that both have. None if they share none."""
    if one.vendor and other.vendor and one.vendor != other.vendor:
        return False
    facts = ["uuid", "pci_bus_id", "hip_index", "index"]
    if "MIG" in f"{one.name} {other.name}":  # a slice has a UUID of its own, and its GPU's bus and sensor
        facts.remove("uuid")
    for fact in facts:
        if None not in (mine := getattr(one, fact), theirs := getattr(other, fact)):
            return bool(mine == theirs)
    return None


def join_facts(known: Device, more: Device) -> Device:
    """Add to what is known of a GPU the facts that only another file has."""
    facts = {key: value for key, value in asdict(more).items() if getattr(known, key) is None}
    if known.seen and more.seen:
        facts["seen"] = known.seen + more.seen
    return replace(known, **facts, pids=tuple(dict.fromkeys(known.pids + more.pids)))


def traced_devices(
    captures: Sequence[Capture], inventory: Inventory, device_map: Mapping[str, str]
) -> list[TracedDevice]:
    """List the devices that ran work, the busiest first. One that several files traced is listed once."""
    traced: list[TracedDevice] = []
    for file, capture in enumerate(captures):
        device_of_row = capture.work.device.to_numpy()
        rows = totals_by(device_of_row, int(device_of_row.max(initial=-1)) + 1)
        for number in np.flatnonzero(rows).tolist():
            device = capture.devices[number] if capture.devices else Device()
            stated = _by_device_map(capture.source, device, device_map, captures, inventory)
            if stated is None:  # the trace may hold the device's power itself
                stated = inventory.positions[file].get(number)
            candidates, certain = _candidates(device, inventory.devices) if stated is None else ((stated,), True)
            listed = _by_visible_devices(device, [capture, *captures], inventory.devices)
            if listed not in candidates:
                listed = _least_shared(device, candidates, inventory.devices)
            new = TracedDevice(device, ((file, number),), int(rows[number]), candidates, certain, listed)
            for at, known in enumerate(traced):
                if _is_same_traced(new, known):
                    both = join_facts(known.device, device)
                    traced[at] = replace(known, device=both, parts=known.parts + new.parts, rows=known.rows + new.rows)
                    break
            else:
                traced.append(new)
    return sorted(traced, key=lambda one: -one.rows)


def _is_same_traced(new: TracedDevice, known: TracedDevice) -> bool:
    ((file, _),) = new.parts
    if new.candidates != known.candidates or any(file == other for other, _ in known.parts):
        return False
    verdict = is_same_gpu(new.device, known.device)
    return new.certain and known.certain if verdict is None else verdict


def _candidates(device: Device, measured: Sequence[Device]) -> tuple[tuple[int, ...], bool]:
    """Return the measured GPUs that a traced device may be, and whether the files state that it is that one."""
    verdicts = [is_same_gpu(device, other) for other in measured]
    if True in verdicts:
        return (verdicts.index(True),), True
    possible = tuple(position for position, verdict in enumerate(verdicts) if verdict is None)
    # A process may hold a context on GPUs that it does not compute on, so this can leave several.
    held = tuple(n for n in possible if any(pid > 0 and pid in measured[n].pids for pid in device.pids))
    return held or possible, False


def _least_shared(device: Device, candidates: Sequence[int], measured: Sequence[Device]) -> int | None:
    """Pick, of the GPUs that the device's process holds, the one that the fewest other processes hold."""
    users = {n: len(measured[n].pids) for n in candidates if set(device.pids) & set(measured[n].pids) - {0}}
    fewest = [position for position in users if users[position] == min(users.values())]
    return fewest[0] if len(fewest) == 1 else None


def _by_visible_devices(device: Device, captures: Sequence[Capture], measured: Sequence[Device]) -> int | None:
    """Pick the GPU that the process's list of visible devices names. Lists can mislead, so power may overrule it."""
    lists = (
        process.visible_devices
        for capture in captures
        for pid in device.pids
        if (process := capture.processes.get(pid)) and process.visible_devices
    )
    entries, place = next(lists, "").split(","), device.ordinal
    if device.vendor == "amd":  # AMD's profilers number all GPUs, hidden or not, so only a list of one says which it is
        place = 0 if len(entries) == 1 else None
    if place is None or not 0 <= place < len(entries):
        return None
    return listed_gpu(entries[place], measured)


def listed_gpu(entry: str, measured: Sequence[Device]) -> int | None:
    """Find the GPU that an entry of CUDA_VISIBLE_DEVICES, or of AMD's equivalents, names."""
    if entry.strip().isdecimal():
        numbers = [gpu.hip_index if gpu.vendor == "amd" else gpu.index for gpu in measured]
        found = [n for n, number in enumerate(numbers) if number == int(entry)]
    else:
        found = [n for n, gpu in enumerate(measured) if (gpu.uuid or "").startswith(canonical_uuid(entry) or "?")]
    return found[0] if len(found) == 1 else None


def check_device_map(captures: Sequence[Outline], device_map: Mapping[str, str]) -> None:
    """Refuse a key of --device-map that names no traced device on any host."""
    traced = [(c.source, device) for c in captures if "work" in c.holds or not c.sensors for device in c.devices]
    for key in device_map:
        if not any(_key_names(key, source, device) for source, device in traced):
            known = text.listed(f"{source}:{traced_name(device)}" for source, device in traced)
            remedy = f"Name one of: {known}." if known else "No input traces a device, so leave it out."
            raise TracemergeError(f"--device-map names {key}, which is no traced device. {remedy}")


def _by_device_map(
    source: str, device: Device, device_map: Mapping[str, str], captures: Sequence[Capture], inventory: Inventory
) -> int | None:
    """Return the measured GPU that the user says a traced device is: by its index, UUID or bus, or by its sensor."""
    keys = [key for key in device_map if _key_names(key, source, device)]
    if not keys:
        return None
    key = max(keys, key=len)  # one that names the file is the more specific
    wanted = device_map[key]
    found = [n for n, gpu in enumerate(inventory.devices) if wanted == str(gpu.index) or _is_bus_or_uuid(wanted, gpu)]
    found = found or [
        inventory.covered(file, sensor)[0]
        for file, capture in enumerate(captures)
        for sensor in capture.sensors
        if sensor.id == wanted and sensor.devices
    ]
    if len(set(found)) != 1:
        raise TracemergeError(
            f"--device-map {key}={wanted} does not name one measured GPU. "
            f"Give the index, UUID or bus of one of: {text.listed(map(measured_name, inventory.devices)) or 'none'}."
        )
    return found[0]


def _key_names(key: str, source: str, device: Device) -> bool:
    """Say whether [FILE:]DEVICE names this device. Both a path and a bus may hold colons, so each split is tried."""
    splits = [("", key), *((key[:at], key[at + 1 :]) for at, letter in enumerate(key) if letter == ":")]
    return any(
        (not file or is_named(source, file)) and (name == traced_name(device) or _is_bus_or_uuid(name, device))
        for file, name in splits
    )


def _is_bus_or_uuid(name: str, device: Device) -> bool:
    """Say whether a name is the device's bus, or the start of its UUID."""
    if ":" in name:
        return device.pci_bus_id is not None and canonical_bus(name) == device.pci_bus_id
    return len(name) >= 8 and (device.uuid or "").startswith(canonical_uuid(name) or name)


def traced_name(device: Device) -> str:
    """Return what --device-map calls a traced device."""
    number = device.index if device.ordinal is None else device.ordinal
    return str(device.uuid or device.pci_bus_id or 0) if number is None else str(number)


def measured_name(device: Device) -> str:
    """Return what messages call a measured GPU."""
    identity = device.uuid or device.pci_bus_id
    return f"GPU {device.index} ({identity})" if identity and device.index is not None else device.label
