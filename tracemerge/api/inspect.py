"""What one file says by itself, before any alignment."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.hardware import POWER_SIGNALS
from tracemerge.model.options import ReadOptions
from tracemerge.model.power import PowerSteps
from tracemerge.model.replay import KernelPowers
from tracemerge.readers import read_file


def inspect(path: Path, options: ReadOptions) -> dict[str, Any]:
    """Return what `tracemerge inspect --json` prints: the file's format, events, GPUs, readings and warnings."""
    captures = read_file(path, options)
    kernels = [_kernels(capture) for capture in captures]
    firsts = [_unix_ns(c, int(rows.start_ns.min())) for c, rows in zip(captures, kernels, strict=True) if len(rows)]
    return {
        "format": captures[0].format,
        "hosts": sorted({capture.host for capture in captures if capture.host}),
        "kernels": sum(len(rows) for rows in kernels),
        "kernel_ns": sum(int((rows.end_ns - rows.start_ns).sum()) for rows in kernels),
        "ranges": sum(int(capture.ranges.role.isin(["region", "label"]).sum()) for capture in captures),
        "calls": sum(len(capture.calls) for capture in captures),
        "requests": sum(len(capture.requests) for capture in captures),
        "counters": sorted({str(metric) for capture in captures for metric in capture.counters.metric.unique()}),
        "counted_launches": sum(capture.counters.launch.nunique() for capture in captures),
        "first_kernel_unix_ns": min((first for first in firsts if first is not None), default=None),
        "gpus": [gpu for capture in captures for gpu in _gpus(capture)],
        "series": [series for capture in captures for series in _series(capture)],
        **({"replay": powers.as_data()} if (powers := _kernel_powers(captures[0])) else {}),
        "warnings": [caveat.stored() for capture in captures for caveat in capture.warnings],
    }


def _kernel_powers(capture: Capture) -> KernelPowers | None:
    """Compute the table of a replay's file."""
    if not capture.replay:
        return None
    from tracemerge.replay.estimate.kernels import kernel_powers
    from tracemerge.replay.estimate.power import site_powers

    return kernel_powers(site_powers(capture.replay))


def _kernels(capture: Capture) -> pd.DataFrame:
    """Select the kernels that a GPU timed, or failing those the ones that the host timed."""
    if len(capture.work):
        return capture.work[capture.work.kind.isin(["kernel", "interval"])]
    return capture.ranges[capture.ranges.role.isin(["kernel", "launch"])]


def _unix_ns(capture: Capture, time_ns: int) -> int | None:
    """Convert a time of the file to Unix time, if the file says how."""
    clock = capture.clock
    if clock.kind == "unix":
        return time_ns
    return next((time_ns + pair["realtime"] - pair[clock.kind] for pair in clock.pairs if clock.kind in pair), None)


def _gpus(capture: Capture) -> list[dict[str, Any]]:
    counts = np.bincount(_kernels(capture).device if len(capture.work) else [], minlength=len(capture.devices))
    return [
        {"pci_bus_id": device.pci_bus_id, "uuid": device.uuid, "name": device.name, "kernels": int(count)}
        for device, count in zip(capture.devices, counts, strict=True)
    ]


def _series(capture: Capture) -> list[dict[str, Any]]:
    """Describe each signal of each sensor. Those of power or energy come with their joules."""
    found = []
    readings = capture.readings.dropna(subset="value").sort_values("time_ns", kind="stable")
    for (sensor, signal), rows in readings.groupby(["sensor", "signal"], observed=True):
        values, seconds = rows.value.to_numpy(), (rows.time_ns - rows.time_ns.iloc[0]).to_numpy() / 1e9
        integrate = PowerSteps.from_counter if signal == "energy" else PowerSteps.from_power
        joules = float(integrate(seconds, values).cumulative_j()[-1]) if signal in (*POWER_SIGNALS, "energy") else None
        count = len(rows) + (capture.folds.omitted[str(sensor), str(signal)] if capture.folds else 0)
        found.append({"host": capture.host, "device": sensor, "signal": signal, "readings": count, "energy_j": joules})
    return found
