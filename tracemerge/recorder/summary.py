"""The closing lines of `record`: what each sensor drew while the program ran. Only `merge` gives bounds.

It uses neither pandas nor the calls of pyarrow that would load it, since every recording would wait for that.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracemerge import text
from tracemerge.formats.recording import Contents
from tracemerge.model.hardware import COUNTER_SLACK, POWER_SIGNALS
from tracemerge.model.power import Floats, PowerSteps, is_gap

_COUNTER_STEP_S = 0.1  # an energy counter may be this stale at either end


class _Steps(NamedTuple):
    """The mean and the peak power between consecutive times. The mean is NaN in a gap."""

    edges: Floats
    watts: Floats
    peaks: Floats

    def seconds_in(self, windows: Floats) -> Floats:
        """Return how much of each step lies in the windows, which are rows of start and end. A gap has none."""
        edges = windows.ravel()
        lengths = np.diff(edges)
        lengths[1::2] = 0  # between the windows
        inside = np.append(0, np.cumsum(lengths))
        return np.where(np.isnan(self.watts), 0, np.diff(np.interp(self.edges, edges, inside)))

    def joules(self, seconds: Floats) -> float:
        return float(np.nansum(self.watts * seconds))


def lines(contents: Contents, threshold_w: float | None) -> Iterator[str]:
    """Yield a line for each sensor that is no part of another of its kind."""
    about, rows = contents.about, contents.readings
    if not len(rows):
        return
    times = _values(rows["time"].chunk(0), np.int64)
    seconds, values = (times - times[0]) / 1e9, _values(rows["value"].chunk(0), np.float64)
    windows = (np.array(about["runs"] or [[times[0], times[-1]]]) - times[0]) / 1e9
    devices = {device["id"]: device for device in about["devices"]}
    kinds = {sensor["id"]: sensor["kind"] for sensor in about["sensors"]}
    for sensor in about["sensors"]:
        if kinds.get(sensor["inside"]) == sensor["kind"]:
            continue
        is_own = _equals(rows["device"], sensor["id"])
        series = {
            signal: (seconds[chosen], values[chosen])
            for signal in (*POWER_SIGNALS, "energy")
            if (chosen := is_own & _equals(rows["signal"], signal)).sum() > 1
        }
        covered = [devices[name] for name in sensor["devices"] if name in devices]
        numbers = "+".join(str(gpu["pci_bus_id"] if gpu["index"] is None else gpu["index"]) for gpu in covered)
        label = f"GPU {numbers} ({covered[0]['name']})" if covered else sensor["id"]
        yield from _sensor_lines(label, series, windows, threshold_w)


def _values(array: Any, kind: Any) -> NDArray[Any]:
    """View a journal's array, which is whole and has no nulls, as NumPy."""
    return np.frombuffer(array.buffers()[1], kind, len(array))


def _equals(column: Any, name: str) -> NDArray[np.bool_]:
    """Flag the rows of a dictionary column that hold this name."""
    coded = column.chunk(0)
    names = coded.dictionary.to_pylist()
    return np.asarray(_values(coded.indices, np.int32) == (names.index(name) if name in names else -1))


def _sensor_lines(
    label: str, series: dict[str, tuple[Floats, Floats]], windows: Floats, threshold_w: float | None
) -> Iterator[str]:
    powers = [_from_power(*series[signal]) for signal in POWER_SIGNALS if signal in series and series[signal][1].any()]
    power = max(powers, key=lambda steps: np.isfinite(steps.watts).sum(), default=None)
    counter = _from_counter(*series["energy"]) if "energy" in series else None
    ratio = _counter_mismatch(series["energy"], power) if "energy" in series and power else None
    prefers_counter = counter and power and len(counter.watts) >= len(power.watts) and ratio is None
    steps = counter if prefers_counter or not power else power
    if steps is None or not (known := steps.seconds_in(windows)).sum():
        yield f"{label}: no readings of power"
        return
    joules, time_s, wanted_s = steps.joules(known), known.sum(), np.diff(windows).sum()
    line = f"{label}: {text.seconds(time_s)}, {text.rounded(joules)} J, mean {text.rounded(joules / time_s)} W"
    line += f", peak {text.rounded(steps.peaks[known > 0].max())} W"
    if len(windows) > 1:
        line += f"; {text.rounded(joules / len(windows))} J a run"
    if wanted_s - time_s > 0.2:
        line += f"; no readings for another {text.seconds(wanted_s - time_s)}"
    if threshold_w is not None:
        above = np.where(steps.watts > threshold_w, known, 0)
        line += f"; above {threshold_w:g} W: {text.seconds(above.sum())}"
        if above.any():
            line += f", {text.rounded(steps.joules(above))} J, mean {text.rounded(steps.joules(above) / above.sum())} W"
    yield line
    if ratio is not None:
        yield f"Warning: the energy counter of {label} gives {ratio:.2f} times its integrated power, which is shown."


def _from_power(times: Floats, watts: Floats) -> _Steps:
    means = PowerSteps.from_power(times, watts).watts
    return _Steps(times, np.where(is_gap(np.diff(times)), np.nan, means), np.maximum(watts[1:], watts[:-1]))


def _from_counter(times: Floats, joules: Floats) -> _Steps | None:
    edges, watts = PowerSteps.from_counter(times, joules)
    return _Steps(edges, watts, watts) if len(watts) else None


def _counter_mismatch(counter: tuple[Floats, Floats], power: _Steps) -> float | None:
    """Return the counter over integrated power, if they differ by more than their timing explains."""
    times, joules = counter
    known, span_s = power.seconds_in(times[[0, -1]]), times[-1] - times[0]
    if known.sum() < max(0.95 * span_s, 1) or not (expected := power.joules(known) * span_s / known.sum()):
        return None
    counted = joules[-1] - joules[0]
    allowed = COUNTER_SLACK * expected + 2 * _COUNTER_STEP_S * np.nanmax(power.watts)
    return float(counted / expected) if abs(counted - expected) > allowed else None
