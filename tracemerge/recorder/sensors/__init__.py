"""Find this host's sensors. Each family of sensors has a function that probes for them, listed in FAMILIES."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from typing import Any

from tracemerge.recorder.sensors.base import LiveSensor, Poll, ProbeResult
from tracemerge.recorder.settings import Settings

# Each family's module and function. They are imported as they are probed, since a vendor's bindings may be broken.
FAMILIES = {
    "NVIDIA": ("nvidia", "probe"),
    "AMD": ("amd", "probe"),
    "RAPL": ("sysfs", "probe_rapl"),
    "Cray": ("sysfs", "probe_cray"),
    "Grace": ("sysfs", "probe_grace"),
}
GPU_FAMILIES = ("NVIDIA", "AMD")
_Series = list[tuple[int, float]]  # Unix ns, and the value
_WATCH_S = 1.0


def probe(settings: Settings) -> list[ProbeResult]:
    """Return, for each family, the sensors that can be read and why the others cannot."""
    families = []
    for family, (module, function) in FAMILIES.items():
        try:
            families.append(getattr(import_module(f"{__name__}.{module}"), function)(settings))
        except Exception as problem:  # one vendor's fault must not cost the other sensors
            families.append(ProbeResult(family, missing=[f"Probing failed ({problem!r}). Please report this."]))
    _nest_families({result.family: result.sensors for result in families})
    return families


def missing_gpus(families: Sequence[ProbeResult]) -> list[tuple[str, str]]:
    """List the reasons why GPUs cannot be read, each after the name of its family."""
    return [(one.family, reason) for one in families if one.family in GPU_FAMILIES for reason in one.missing]


def _nest_families(sensors: dict[str, list[LiveSensor]]) -> None:
    """Mark the sensors that repeat, or lie inside, those of another family, so that no energy is added twice."""
    cray = sensors["Cray"]
    node = next((sensor.id for sensor in cray if sensor.kind == "node"), None)
    socket = next((sensor.id for sensor in sensors["AMD"] if "MI300A" in sensor.name and sensor.kind), None)
    for sensor in (*sensors["RAPL"], *sensors["Grace"]):
        same_kind = next((other.id for other in cray if other.kind == sensor.kind), None)
        sensor.inside = sensor.inside or same_kind or socket or node
    gpus = [sensor for family in GPU_FAMILIES for sensor in sensors[family] if sensor.kind]
    for sensor in gpus:
        sensor.inside = sensor.inside or node
    # Cray does not say which GPUs an accelerator's sensor covers, and the vendor's sensor is sharper.
    for sensor in cray:
        if gpus and sensor.kind == "gpu":
            sensor.kind = None


def list_sensors() -> dict[str, Any]:
    """Watch every sensor for a second, and return what `tracemerge sensors --json` prints."""
    families = probe(Settings(activity=True))
    sensors = [sensor for family in families for sensor in family.sensors]
    readings: dict[str, dict[str, _Series]] = {sensor.id: {} for sensor in sensors}
    deadline = time.monotonic() + _WATCH_S
    watchers = [
        threading.Thread(target=_watch, args=(poll, readings[sensor.id], deadline), daemon=True)
        for sensor in sensors
        for poll in sensor.polls
    ]
    for watcher in watchers:
        watcher.start()
    for watcher in watchers:
        watcher.join(max(0, deadline + 2 - time.monotonic()))
    return {
        "format": 1,
        "sensors": [_describe(sensor, readings[sensor.id]) for sensor in sensors],
        "missing": [{"family": family.family, "reason": reason} for family in families for reason in family.missing],
    }


def _watch(poll: Poll, by_signal: dict[str, _Series], deadline: float) -> None:
    """Repeat a poll until the deadline, quickly enough to see each refresh of its signals."""
    pauses_s = {"power_sample": 0.1, "power": 5e-4, "power_instant": 5e-4, "energy": 5e-4}
    while time.monotonic() < deadline:
        with suppress(Exception):  # a signal that never answers is not listed
            for signal, time_ns, value in poll.read():
                by_signal.setdefault(signal, []).append((time_ns, value))
        time.sleep(pauses_s.get(poll.name, 0.02))


def _describe(sensor: LiveSensor, by_signal: dict[str, _Series]) -> dict[str, Any]:
    return {
        "id": sensor.id,
        "name": sensor.name,
        "kind": sensor.kind,
        "index": sensor.gpu.index if sensor.gpu else None,
        "pci_bus_id": sensor.gpu.pci_bus_id if sensor.gpu else None,
        "devices": list(sensor.covers),
        "inside": sensor.inside,
        "signals": [
            {"signal": signal, "value": series[-1][1], **_refresh_period(signal, series)}
            for signal, series in sorted(by_signal.items())
        ],
        "warnings": [caveat.stored() for caveat in sensor.warnings.values() if caveat.code != "no_activity"],
    }


def _refresh_period(signal: str, series: _Series) -> dict[str, Any]:
    """Estimate the usual time between a signal's changes. If nearly every poll saw one, that is an upper bound."""
    import statistics  # too slow to load at the start of every recording

    buffered = signal == "power_sample"  # each of the driver's samples is a refresh
    changes = [time_ns for (_, before), (time_ns, value) in pairwise(series) if buffered or value != before]
    steps = sorted(after - before for before, after in pairwise(changes))
    if len(steps) < 3:
        return {"refresh_s": None, "at_most": False}
    # A refresh may leave the value as it was, so the long steps are multiples.
    usual_ns = statistics.median(step for step in steps if step <= 1.6 * steps[len(steps) // 3])
    return {"refresh_s": usual_ns / 1e9, "at_most": not buffered and len(changes) > 0.8 * len(series)}
