"""CPUs and memory, through the kernel's RAPL counters, and the CPUs' temperatures."""

import re
from collections.abc import Iterator
from pathlib import Path

from tracemerge.model.hardware import SensorKind
from tracemerge.recorder.sensors import sysfs
from tracemerge.recorder.sensors.counter import Counter
from tracemerge.recorder.sensors.meter import Found, Meter, timed
from tracemerge.recorder.settings import Settings

_POLL_S = 0.05
_SLOWEST_S = 10  # a counter can go round in a few minutes
_KINDS: dict[str, SensorKind] = {"dram": "memory", "psys": "node"}
_AMD = ("ven0002", "ven0009")  # the kernel's numbers for AMD and Hygon


def probe(settings: Settings) -> Found:
    found, root = Found("RAPL"), sysfs.path("class/powercap")
    # The MMIO interface repeats packages, so it comes last and only adds what is new.
    zones = sorted(root.glob("intel-rapl*:*"), key=lambda zone: ("mmio" in zone.name, zone.name))
    meters: dict[str, Meter] = {}
    amd = any(vendor in (sysfs.optional(sysfs.path("devices/system/cpu/modalias")) or "") for vendor in _AMD)
    for zone in zones:
        try:
            meter = _meter(zone, amd, min(settings.every(_POLL_S), _SLOWEST_S))
        except PermissionError:
            found.missing = [
                f"Only root may read {zone / 'energy_uj'}. An administrator can allow it: "
                f"chmod a+r {root}/intel-rapl*/energy_uj"
            ]
        except (OSError, ValueError) as problem:
            found.missing.append(f"{zone} cannot be read ({problem}).")
        else:
            if not (amd and meter.name == "core"):  # AMD's counts one core only
                meters.setdefault(meter.id, meter)
    if not zones:
        found.missing.append(f"{root} has no zones. They need an Intel or AMD CPU outside a virtual machine.")
    packages = [meter for meter in meters.values() if re.fullmatch(r"rapl:package-[^:]+", meter.id)]
    for meter in meters.values():
        if meter.inside not in meters:
            meter.inside = None
        if meter.inside is None and meter.kind != "node" and "rapl:psys" in meters:
            meter.inside = "rapl:psys"
    for meter, file in zip(packages, _thermometers(len(packages)), strict=False):
        meter.polls.append(timed("temperature", settings.state_s, lambda file=file: int(sysfs.text(file)), 1e-3))  # type: ignore[misc]
    found.meters = [*meters.values()]
    return found


def _name(zone: Path, amd: bool) -> str:
    """Zones that repeat one counter get one name.

    Further packages may repeat the platform's as psys-N. Before Linux 6.12, AMD's dies may repeat their package's.
    """
    name = sysfs.text(zone / "name")
    if name.startswith("psys-"):
        return "psys"
    return name.partition("-die-")[0] if amd else name


def _meter(zone: Path, amd: bool, period_s: float) -> Meter:
    name, counted = _name(zone, amd), zone / "energy_uj"
    int(sysfs.text(counted))
    parent = _name(zone.with_name(zone.name.rpartition(":")[0]), amd) if zone.name.count(":") > 1 else None
    kind = _KINDS.get(name, "cpu")
    meter = Meter(f"rapl:{parent}:{name}" if parent else f"rapl:{name}", name, kind, [], delay_s=0.1)
    if parent and kind == "cpu":  # memory has its folder under the package, but is not part of it
        meter.inside = f"rapl:{parent}"
    range_uj = sysfs.optional(zone / "max_energy_range_uj") or ""
    counter = Counter(meter, int(range_uj) / 1e6 if range_uj.isdigit() else None)
    meter.polls.append(timed("energy", period_s, lambda: counter.update(int(sysfs.text(counted)) / 1e6)))
    return meter


def _thermometers(packages: int) -> list[Path]:
    """One for each package, in order, or none if they cannot be paired."""
    found = [file for _, file in sorted(_package_thermometers())]
    return found if len(found) == packages else []


def _package_thermometers() -> Iterator[tuple[str, Path]]:
    for chip in sysfs.path("class/hwmon").glob("hwmon*"):
        if sysfs.optional(chip / "name") not in ("coretemp", "k10temp"):
            continue
        for label in chip.glob("temp*_label"):
            name = sysfs.optional(label) or ""
            if name.startswith("Package id") or name == "Tctl":
                # Intel's are numbered; AMD's follow their PCI addresses.
                yield f"{name} {(chip / 'device').resolve().name}", chip / label.name.replace("label", "input")
