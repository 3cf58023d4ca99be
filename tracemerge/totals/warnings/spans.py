"""Whether regions can be trusted with no device trace, which takes that they wait for their GPU work."""

import numpy as np

from tracemerge.attribute.assign.energy import HostEnergy, SensorEnergy
from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Timeline

_LONG_S = 5  # against the work that a program leaves queued
_MOST = 0.9  # of the regions, of their time, or of the power's variance
_BASIS = "Each region gets the energy drawn while it was open, idle included"


def caveat(timeline: Timeline, assigned: HostEnergy) -> Caveat:
    """Give a note if something shows that the regions hold their own work, and else a warning."""
    gpus = [part for part in assigned.by_item.sensors if part.channel.sensor.kind == "gpu"]
    ranges = timeline.ranges[timeline.ranges.role.isin(["region", "kernel"])]
    waited = timeline.about.get("fenced")
    if not gpus:
        reason = "No GPU's energy is divided."
    elif waited or (ranges.role == "kernel").any():
        reason = "The markers waited for the GPU."
    elif (ranges.end_ns - ranges.start_ns >= _LONG_S * 1e9).mean() >= _MOST:
        reason = "They last seconds, so work that one leaves queued for the next should be a small part of it."
    elif waited is None and all(map(_follows_spans, gpus)):
        reason = "The power changes where they do, as it does when they wait for the GPU."
    else:
        return Caveat(
            "spans",
            f"{_BASIS}. Nothing shows that these regions wait for the GPU, and one that does not leaves its energy to "
            "a later one. Wait at both ends, as `region(name, wait=torch.cuda.synchronize)` does, or add a "
            "profiler's trace.",
        )
    return Caveat("spans", f"{_BASIS}. {reason}", level="note")


def _follows_spans(part: SensorEnergy) -> bool:
    """Say whether the sensor can tell the spans apart, and one power for each explains the readings."""
    signal, (start, end) = part.channel.signal, part.working
    watts = signal.watts[(signal.times >= start[0]) & (signal.times <= end[-1])]
    seen = part.measured_s[part.measured_s >= part.channel.resolution_s].sum() >= _MOST * part.measured_s.sum()
    return bool(seen and len(watts) and part.diagnostics["noise_w"] ** 2 < (1 - _MOST) * np.var(watts))
