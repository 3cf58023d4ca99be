"""The closing lines of `record`: what each sensor drew while the program ran. Only `merge` gives bounds.

It uses neither pandas nor the calls of pyarrow that would load it, since every recording would wait for that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracemerge import text
from tracemerge.formats.recording import series_in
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


@dataclass
class _Series:
    """One signal's figures within the windows, summed over the blocks so far."""

    first: tuple[float, float]  # the time and the value of a reading
    last: tuple[float, float]
    stepped_s: float  # the time at which the next step begins
    steps: int = 0  # anywhere but in a gap
    highest_w: float = 0  # of those
    time_s: float = 0
    joules: float = 0
    peak_w: float = 0
    above_s: float = 0
    above_j: float = 0
    compared_s: float = 0  # while the sensor's counter was read, in or out of the windows
    compared_j: float = 0

    def next_steps(self, times: Floats, values: Floats, is_counter: bool) -> _Steps:
        """Go on with a block's readings."""
        times, values = np.append(self.stepped_s, times), np.append(self.last[1], values)
        steps = _from_counter(times, values) if is_counter else _from_power(times, values)
        self.last, self.stepped_s = (times[-1], values[-1]), steps.edges[-1]
        return steps

    def add(self, steps: _Steps, windows: Floats, threshold_w: float, counted: Floats) -> None:
        known, compared = steps.seconds_in(windows), steps.seconds_in(counted)
        above = np.where(steps.watts > threshold_w, known, 0)
        self.steps += int(np.isfinite(steps.watts).sum())
        self.highest_w = float(np.nanmax(steps.watts, initial=self.highest_w))
        self.peak_w = float(steps.peaks[known > 0].max(initial=self.peak_w))
        self.time_s += known.sum()
        self.joules += steps.joules(known)
        self.above_s += above.sum()
        self.above_j += steps.joules(above)
        self.compared_s += compared.sum()
        self.compared_j += steps.joules(compared)


def lines(about: Mapping[str, Any], blocks: Iterable[Any], threshold_w: float | None) -> Iterator[str]:
    """Yield a line for each sensor that is no part of another of its kind. `blocks` are the recording's readings."""
    origin_ns = about["clocks"][0]["realtime"] if about["clocks"] else 0
    runs = (np.array(about["runs"]) - origin_ns) / 1e9 if about["runs"] else None
    found: dict[str, dict[str, _Series]] = defaultdict(dict)
    for block in blocks:
        counters_first = sorted(series_in(block, (*POWER_SIGNALS, "energy")), key=lambda one: one[1] != "energy")
        for sensor, signal, times_ns, values in counters_first:
            times, own = (times_ns - origin_ns) / 1e9, found[sensor]
            if signal not in own:
                own[signal] = _Series((times[0], values[0]), (times[0], values[0]), times[0])
                times, values = times[1:], values[1:]
            steps = own[signal].next_steps(times, values, signal == "energy")
            counted = np.array([own["energy"].first[0], own["energy"].last[0]] if "energy" in own else [0, 0])
            windows = steps.edges[[0, -1]] if runs is None else runs
            own[signal].add(steps, windows, np.inf if threshold_w is None else threshold_w, counted)
    devices = {device["id"]: device for device in about["devices"]}
    kinds = {sensor["id"]: sensor["kind"] for sensor in about["sensors"]}
    for sensor in about["sensors"] if found else ():
        if kinds.get(sensor["inside"]) == sensor["kind"]:
            continue
        covered = [devices[name] for name in sensor["devices"] if name in devices]
        numbers = "+".join(str(gpu["pci_bus_id"] if gpu["index"] is None else gpu["index"]) for gpu in covered)
        label = f"GPU {numbers} ({covered[0]['name']})" if covered else sensor["id"]
        yield from _sensor_lines(label, found[sensor["id"]], runs, threshold_w)


def _sensor_lines(
    label: str, series: Mapping[str, _Series], runs: Floats | None, threshold_w: float | None
) -> Iterator[str]:
    powers = [series[signal] for signal in POWER_SIGNALS if signal in series and series[signal].highest_w]
    power, counter = max(powers, key=lambda one: one.steps, default=None), series.get("energy")
    ratio = _counter_mismatch(counter, power) if counter and power else None
    prefers_counter = counter and power and counter.steps >= power.steps and ratio is None
    best = counter if prefers_counter or not power else power
    if best is None or not best.time_s:
        yield f"{label}: no readings of power"
        return
    joules, time_s = best.joules, best.time_s
    wanted_s = best.last[0] - best.first[0] if runs is None else np.diff(runs).sum()
    line = f"{label}: {text.seconds(time_s)}, {text.rounded(joules)} J, mean {text.rounded(joules / time_s)} W"
    line += f", peak {text.rounded(best.peak_w)} W"
    if runs is not None and len(runs) > 1:
        line += f"; {text.rounded(joules / len(runs))} J a run"
    if wanted_s - time_s > 0.2:
        line += f"; no readings for another {text.seconds(wanted_s - time_s)}"
    if threshold_w is not None:
        line += f"; above {threshold_w:g} W: {text.seconds(best.above_s)}"
        if best.above_s:
            line += f", {text.rounded(best.above_j)} J, mean {text.rounded(best.above_j / best.above_s)} W"
    yield line
    if ratio is not None:
        yield f"Warning: the energy counter of {label} gives {ratio:.2f} times its integrated power, which is shown."


def _from_power(times: Floats, watts: Floats) -> _Steps:
    means = PowerSteps.from_power(times, watts).watts
    return _Steps(times, np.where(is_gap(np.diff(times)), np.nan, means), np.maximum(watts[1:], watts[:-1]))


def _from_counter(times: Floats, joules: Floats) -> _Steps:
    edges, watts = PowerSteps.from_counter(times, joules)
    return _Steps(edges, watts, watts)


def _counter_mismatch(counter: _Series, power: _Series) -> float | None:
    """Return the counter over integrated power, if they differ by more than their timing explains."""
    span_s, counted = np.subtract(counter.last, counter.first)
    if power.compared_s < max(0.95 * span_s, 1) or not (expected := power.compared_j * span_s / power.compared_s):
        return None
    allowed = COUNTER_SLACK * expected + 2 * _COUNTER_STEP_S * power.highest_w
    return float(counted / expected) if abs(counted - expected) > allowed else None
