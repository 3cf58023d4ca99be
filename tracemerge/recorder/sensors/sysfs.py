"""Sensors that Linux shows as files under /sys: RAPL's counters, HPE Cray's meters and Grace's."""

import os
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tracemerge.model.hardware import SensorKind
from tracemerge.recorder.sensors.base import EnergyCounter, LiveSensor, Poll, ProbeResult, Readings, timed_poll
from tracemerge.recorder.settings import Settings

ROOT_VARIABLE = "TRACEMERGE_SYSFS"  # for containers that mount the host's /sys elsewhere
_POLL_S = 0.05  # Cray's meters refresh at about 10 Hz, and Grace's give means over 0.05 s
_SLOWEST_RAPL_S = 10  # a counter can wrap in a few minutes
_RAPL_KINDS: dict[str, SensorKind] = {"dram": "memory", "psys": "node"}  # any other zone is a CPU's
_AMD_VENDORS = ("ven0002", "ven0009")  # the kernel's numbers for AMD and Hygon
_CRAY_COUNTER = re.compile(r"(?:(cpu|memory|accel\d+)_)?energy")
_CRAY_KINDS: dict[str, SensorKind] = {"node": "node", "cpu": "cpu", "memory": "memory"}  # any other part is a GPU
_SLEW = 0.005  # how fast a Cray meter's clock is corrected. A jump would squeeze a scan's joules into less time
# The whole socket with its memory, as Grace and Vera name it. The other meters, such as the CPU rail's, are parts.
_GRACE_SOCKET = re.compile(r"(?:Grace Power Socket|Total (?:Input )?Power in uW socket) (\d+)")


def path(relative: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "/sys", relative)


def _read(file: Path) -> str:
    """Read a short file, opening it anew, as some drivers refresh it only then. Far cheaper than `read_text`."""
    handle = os.open(file, os.O_RDONLY)
    try:
        return os.read(handle, 256).decode().strip()
    finally:
        os.close(handle)


def _read_int(file: Path) -> int:
    return int(_read(file))


def _read_or_empty(file: Path) -> str:
    try:
        return _read(file)
    except OSError:
        return ""


def numa_node(bus: str | None) -> int | None:
    """Return the NUMA node, and so the socket, that a PCI device hangs on. Virtual machines often do not say."""
    node = _read_or_empty(path(f"bus/pci/devices/{bus}/numa_node"))
    return int(node) if node.isdecimal() else None


def probe_rapl(settings: Settings) -> ProbeResult:
    """Find the energy counters of CPUs and memory, and each CPU's temperature."""
    found, root = ProbeResult("RAPL"), path("class/powercap")
    # The MMIO interface repeats packages, so it comes last and only adds what is new.
    zones = sorted(root.glob("intel-rapl*:*"), key=lambda zone: ("mmio" in zone.name, zone.name))
    is_amd = any(vendor in _read_or_empty(path("devices/system/cpu/modalias")) for vendor in _AMD_VENDORS)
    sensors: dict[str, LiveSensor] = {}
    for zone in zones:
        try:
            sensor = _rapl_sensor(zone, is_amd, min(settings.power_period_s(_POLL_S), _SLOWEST_RAPL_S))
        except PermissionError:
            found.missing = [
                f"Only root may read {zone / 'energy_uj'}. An administrator can allow it: "
                f"chmod a+r {root}/intel-rapl*/energy_uj"
            ]
        except (OSError, ValueError) as problem:
            found.missing.append(f"{zone} cannot be read ({problem}).")
        else:
            if not (is_amd and sensor.name == "core"):  # AMD's counts one core only
                sensors.setdefault(sensor.id, sensor)
    if not zones:
        found.missing.append(f"{root} has no zones. They need an Intel or AMD CPU outside a virtual machine.")
    for sensor in sensors.values():
        if sensor.inside not in sensors:
            sensor.inside = "rapl:psys" if sensor.kind != "node" and "rapl:psys" in sensors else None
    packages = [sensor for sensor in sensors.values() if re.fullmatch(r"rapl:package-[^:]+", sensor.id)]
    thermometers = sorted(_package_thermometers())
    if len(thermometers) == len(packages):  # only their order pairs them
        for sensor, (_, file) in zip(packages, thermometers, strict=True):
            sensor.polls.append(timed_poll("temperature", settings.state_period_s, partial(_read_int, file), 1e-3))
    found.sensors = list(sensors.values())
    return found


def _rapl_name(zone: Path, is_amd: bool) -> str:
    """Name a zone so that those which repeat one counter share a name.

    Further packages may repeat the platform's as psys-N. Before Linux 6.12, AMD's dies may repeat their package's.
    """
    name = _read(zone / "name")
    if name.startswith("psys-"):
        return "psys"
    return name.partition("-die-")[0] if is_amd else name


def _rapl_sensor(zone: Path, is_amd: bool, period_s: float) -> LiveSensor:
    name, energy_file = _rapl_name(zone, is_amd), zone / "energy_uj"
    _read_int(energy_file)  # raises if only root may read it
    parent = _rapl_name(zone.with_name(zone.name.rpartition(":")[0]), is_amd) if zone.name.count(":") > 1 else None
    kind = _RAPL_KINDS.get(name, "cpu")
    sensor = LiveSensor(f"rapl:{parent}:{name}" if parent else f"rapl:{name}", name, kind, delay_s=0.1)
    if parent and kind == "cpu":  # memory has its folder under the package, but is not part of it
        sensor.inside = f"rapl:{parent}"
    range_uj = _read_or_empty(zone / "max_energy_range_uj")
    counter = EnergyCounter(sensor, int(range_uj) / 1e6 if range_uj.isdigit() else None)
    sensor.polls.append(timed_poll("energy", period_s, lambda: counter.update(_read_int(energy_file) / 1e6)))
    return sensor


def _package_thermometers() -> Iterator[tuple[str, Path]]:
    """Yield each CPU package's temperature file, after a key that sorts the files in the packages' order."""
    for chip in path("class/hwmon").glob("hwmon*"):
        if _read_or_empty(chip / "name") not in ("coretemp", "k10temp"):
            continue
        for label in chip.glob("temp*_label"):
            name = _read_or_empty(label)
            if name.startswith("Package id") or name == "Tctl":
                # Intel's are numbered; AMD's follow their PCI addresses.
                yield f"{name} {(chip / 'device').resolve().name}", chip / label.name.replace("label", "input")


def probe_cray(settings: Settings) -> ProbeResult:
    """Find the meters of an HPE Cray node: of the whole node, its CPUs, its memory and its accelerators."""
    found, root = ProbeResult("Cray"), path("cray/pm_counters")
    for file in sorted(root.glob("*energy")):
        if not (match := _CRAY_COUNTER.fullmatch(file.name)):
            continue
        try:
            _read_cray(file, "J")
        except (OSError, ValueError) as problem:
            found.missing.append(f"{file} cannot be read ({problem}). Ask the system's administrators.")
            continue
        part, inside = (match[1], "cray:node") if match[1] else ("node", None)
        sensor = LiveSensor(f"cray:{part}", part, _CRAY_KINDS.get(part, "gpu"), inside=inside, delay_s=0.3)
        sensor.polls.append(Poll("energy", settings.power_period_s(_POLL_S), _CrayMeter(sensor, file).read))
        found.sensors.append(sensor)
    if not found.sensors and not found.missing:
        found.missing.append(f"{root} is not there. Only the compute nodes of HPE Cray systems have it.")
    return found


def _read_cray(file: Path, unit: str) -> tuple[int, int | None]:
    """Read the value and the time from a line such as `212 W 7810213855886 us`. Old systems leave out the time."""
    value, stated_unit, *stamp = _read(file).split()
    if stated_unit != unit:
        raise ValueError(f"its unit is {stated_unit}, not {unit}")
    return int(value), int(stamp[0]) if stamp else None


class _CrayMeter:
    """Gives one reading each time that the node's controller scans its meters, with the time of that scan.

    The file `freshness` changes with every scan, and `startup` whenever the controller restarts its counters.
    """

    def __init__(self, sensor: LiveSensor, energy_file: Path) -> None:
        self._energy_file, self._counter = energy_file, EnergyCounter(sensor, None)
        self._freshness_file, self._startup_file = energy_file.with_name("freshness"), energy_file.with_name("startup")
        power_file = energy_file.with_name(energy_file.name.replace("energy", "power"))
        self._power_file = power_file if power_file.exists() else None
        self._last_scan, self._startup = "", _read_or_empty(self._startup_file)
        self._offset_ns: int | None = None
        self._stamp_us = 0

    def read(self) -> Readings:
        for _ in range(3):
            scan = _read_or_empty(self._freshness_file)
            if scan and scan == self._last_scan:
                return ()
            joules, stamp_us = _read_cray(self._energy_file, "J")
            watts = _read_cray(self._power_file, "W")[0] if self._power_file else None
            if _read_or_empty(self._freshness_file) == scan:  # both values are of one scan
                break
        else:
            return ()
        startup = _read_or_empty(self._startup_file)
        values = {"energy": self._counter.update(joules, restarted=startup != self._startup), "power": watts}
        self._last_scan, self._startup = scan, startup
        time_ns = self._unix_ns(stamp_us)
        return [(signal, time_ns, value) for signal, value in values.items() if value is not None]

    def _unix_ns(self, stamp_us: int | None) -> int:
        """Convert a scan's stamp to Unix time, by the offset of the scan that was read soonest after it was made."""
        now_ns = time.time_ns()
        if stamp_us is None:
            return now_ns
        offset_ns = now_ns - stamp_us * 1000
        if self._offset_ns is None or abs(offset_ns - self._offset_ns) >= 3 * 10**8:
            self._offset_ns = offset_ns
        elif offset_ns < self._offset_ns:
            self._offset_ns = max(offset_ns, self._offset_ns - round(_SLEW * (stamp_us - self._stamp_us) * 1000))
        self._stamp_us = stamp_us
        return stamp_us * 1000 + self._offset_ns


def probe_grace(settings: Settings) -> ProbeResult:
    """Find the ACPI power meters of NVIDIA's Grace and Vera CPUs."""
    found = ProbeResult("Grace")
    for label in sorted(path("class/hwmon").glob("hwmon*/device/power1_oem_info")):
        if not (socket := _GRACE_SOCKET.fullmatch(_read_or_empty(label))):
            continue
        meter = label.with_name("power1_average")
        if _read_or_empty(meter).isdecimal():
            poll = timed_poll("power", settings.power_period_s(_POLL_S), partial(_read_int, meter), 1e-6)
            if all(sensor.id != f"grace:{socket[1]}" for sensor in found.sensors):  # one under each name counts once
                found.sensors.append(LiveSensor(f"grace:{socket[1]}", f"CPU socket {socket[1]}", "cpu", [poll]))
        else:
            found.missing.append(f"{meter} cannot be read. Ask the system's administrators.")
    if not found.sensors and not found.missing:
        found.missing.append("hwmon has no meter of a whole socket. On Grace or Vera, that needs acpi_power_meter.")
    return found
