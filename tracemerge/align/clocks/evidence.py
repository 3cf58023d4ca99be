"""What the power says about the offset between some traces and a file of readings.

`regressions_for` pairs the traced work with the sensors that may cover it. `search_offsets` finds the offsets at which
the work explains the readings best, and `is_conclusive` says whether one of them can be relied on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import hypot
from typing import NamedTuple

import numpy as np

from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import (
    BETTER_RESPONSE,
    GOOD_FIT,
    Activity,
    OffsetRegression,
    OffsetScore,
    activity_of,
    best_of,
    choose_response,
    power_series_of,
)
from tracemerge.align.devices import Inventory, TracedDevice
from tracemerge.model.capture import Span
from tracemerge.model.columns.tables import Floats
from tracemerge.model.hardware import PRIMARY_FIRST
from tracemerge.response import Response

LARGEST_SKEW_NS = 40 * 10**9  # above TAI's 37 s. Further away, a match is likelier to be another run
_MOST_SENSORS = 16
_LONGEST_S = 3600  # of the activity that is compared
# A match may leave so much of the variance unexplained: by the least number of swings, or as one whole burst.
_MOST_UNEXPLAINED, _MOST_UNEXPLAINED_OF_BURST = {30: 0.5, 12: 0.15, 6: 0.06, 4: 0.03}, 0.06
_MOST_DIPS = 6  # that a scan passes on to be refined
_PROMINENCE = 0.02  # of a dip, in the logarithm of the unexplained share
_NEARBY_NS = 2 * 10**8
_MOST_INDEPENDENT = 40  # readings that an offset's uncertainty may rest on, since the model's errors repeat


@dataclass(frozen=True)
class Hardware:
    """The measured GPUs, and the traced devices with those that each may be."""

    inventory: Inventory
    traced: Sequence[TracedDevice]


def regressions_for(
    placements: Sequence[Placement],
    hardware: Hardware,
    traces: Sequence[int],
    power_file: int,
    near_ns: int | None,
    stretch: Span | None = None,
) -> list[OffsetRegression]:
    """Set the traces' busiest device against each sensor of the power file that may cover it.

    `near_ns` is the rough offset, if that is known. Only the work and the readings around it are then compared.
    If it is not known, `stretch` may limit the readings.
    """
    power, regressions = placements[power_file], []
    for activity, sensor_ids in _activities(placements, hardware, traces, power_file):
        work_span: Span | None = None
        readings_span = stretch
        if near_ns is not None and power.measured:
            work_span = power.measured[0] + near_ns, power.measured[1] + near_ns
            if activity.seconds > _LONGEST_S:
                activity = activity.liveliest(_LONGEST_S, work_span)
            margin_ns = LARGEST_SKEW_NS + 10**10
            readings_span = activity.window[0] - near_ns - margin_ns, activity.window[1] - near_ns + margin_ns
        for series in power_series_of(power.capture, sensor_ids, readings_span).values():
            regressions.append(OffsetRegression(activity, series, work_span))
    return regressions[:_MOST_SENSORS]


def _activities(
    placements: Sequence[Placement], hardware: Hardware, traces: Sequence[int], power_file: int
) -> list[tuple[Activity, list[str]]]:
    """Group the sensors that may cover the busiest traced device by all the work that each would then have seen."""
    sensors = placements[power_file].capture.sensors
    kind = min((sensor.kind for sensor in sensors), key=PRIMARY_FIRST.index)
    gpus_of = {  # a sensor that names no GPU is taken to cover them all
        sensor.id: set(hardware.inventory.covered(power_file, sensor)) if kind == "gpu" else set()
        for sensor in sensors
        if sensor.kind == kind
    }
    traced = [device for device in hardware.traced if any(file in traces for file, _ in device.parts)]
    if not traced:  # the traces have only ranges or requests
        return [(activity_of([(placements[file].capture, ()) for file in traces]), list(gpus_of))]
    for device in traced:
        sensors_of: dict[tuple[TracedDevice, ...], list[str]] = {}
        for sensor_id, gpus in gpus_of.items():
            if not gpus:
                sensors_of.setdefault(tuple(traced), []).append(sensor_id)
            elif gpus.intersection(device.candidates):
                seen = (one for one in traced if one is device or (one.certain and one.candidates[0] in gpus))
                sensors_of.setdefault(tuple(seen), []).append(sensor_id)
        if sensors_of:
            return [(_work_of(seen, placements, traces), sensor_ids) for seen, sensor_ids in sensors_of.items()]
    return []


def _work_of(devices: Sequence[TracedDevice], placements: Sequence[Placement], traces: Sequence[int]) -> Activity:
    numbers: dict[int, list[int]] = {}  # by file
    for file, number in (part for device in devices for part in device.parts if part[0] in traces):
        numbers.setdefault(file, []).append(number)
    return activity_of([(placements[file].capture, own) for file, own in numbers.items()])


def is_match(score: OffsetScore) -> bool:
    """Say whether the power follows closely enough. Any two runs share a rise and a fall, so few swings need more."""
    is_close = any(score.swings >= swings and score.unexplained < most for swings, most in _MOST_UNEXPLAINED.items())
    return score.follows and (is_close or (score.single_burst and score.unexplained < _MOST_UNEXPLAINED_OF_BURST))


def is_conclusive(scores: Sequence[OffsetScore]) -> bool:
    """Say whether the first score is a match, and clearly better than all the others."""
    return bool(scores) and is_match(scores[0]) and all(scores[0].beats(rival) for rival in scores[1:])


def best_near_zero(regression: OffsetRegression, good_enough: float) -> OffsetScore:
    """Find the best small offset for the likeliest response. The nearest minimum will do if it is `good_enough`."""
    response = regression.power.responses[0]
    nearest = _refine(regression, 0, response)
    if nearest.unexplained < good_enough:
        return nearest
    step_ns = round(max(regression.scan_step_s(response), 0.01) * 1e9)
    scanned = best_of(regression.score(offset, response) for offset in range(-_NEARBY_NS, _NEARBY_NS + 1, step_ns))
    other = _refine(regression, scanned.offset_ns, response)
    return other if other.beats(nearest) else nearest


class _Dip(NamedTuple):
    """A local minimum of a scan's unexplained share."""

    unexplained: float
    offset_ns: int
    response: Response
    regression: OffsetRegression


def search_offsets(regressions: Sequence[OffsetRegression], limits_ns: Span | None = None) -> list[OffsetScore]:
    """Find distinct good offsets within the limits, the best first. A periodic program gives several as good."""
    dips = [dip for regression in regressions for dip in _scan_for_dips(regression, limits_ns or regression.reach)]
    dips.sort(key=lambda dip: dip.unexplained)
    refined = [
        (_refine(dip.regression, dip.offset_ns, dip.response), dip.regression)
        for dip in dips[: _MOST_DIPS + len(regressions) - 1]
        if 1 - dip.unexplained > (1 - dips[0].unexplained) / 2  # it explains at least half as much as the best
    ]
    if not refined:
        return []
    (first, regression), *others = sorted(refined, key=lambda entry: entry[0].unexplained)
    best = choose_response(
        [
            _refine(regression, first.offset_ns + _lateness_ns(response) - _lateness_ns(first.response), response)
            for response in regression.power.responses
        ]
    )
    distinct_ns = max(3 * first.sd_s, 2 * regression.scan_step_s(first.response)) * 1e9
    rivals = [score for score, _ in others if abs(score.offset_ns - first.offset_ns) > distinct_ns]
    # Rivals were fitted with the scan's response, and would gain as much from the better one.
    gain = best.unexplained / first.unexplained
    return [best, *(replace(score, unexplained=score.unexplained * gain) for score in rivals)]


def _lateness_ns(response: Response) -> int:
    """Estimate how late a response makes the readings. Trying another response shifts the best offset by as much."""
    return round((response.delay_s + 0.7 * response.lag_s + response.window_s / 2) * 1e9)


def _scan_for_dips(regression: OffsetRegression, limits_ns: Span) -> list[_Dip]:
    """Scan the offsets with each clearly different response. Return the dips of the one that gives the deepest."""
    low_ns, high_ns = max(limits_ns[0], regression.reach[0]), min(limits_ns[1], regression.reach[1])
    if low_ns >= high_ns:
        return []
    best: list[_Dip] = []
    tried_s: list[float] = []
    for response in regression.power.responses:
        smoothing_s = response.lag_s + response.window_s + 0.02
        if any(1 / 3 < smoothing_s / other < 3 for other in tried_s):
            continue
        tried_s.append(smoothing_s)
        seconds, shares = regression.scan(low_ns, high_ns, response)
        found = islice(deepest_dips(shares), _MOST_DIPS)
        dips = [_Dip(float(shares[at]), low_ns + round(seconds[at] * 1e9), response, regression) for at in found]
        if dips and (not best or dips[0].unexplained * BETTER_RESPONSE < best[0].unexplained):
            best = dips
        if best and best[0].unexplained < GOOD_FIT:
            break
    return best


def deepest_dips(shares: Floats) -> Iterator[int]:
    """Yield the positions of the minima that a prominent rise parts from any deeper one, the deepest first.

    This is `scipy.signal.find_peaks`, which takes longer to import than most merges take to run.
    """
    level = np.log(np.r_[1, shares, 1])
    minima = np.flatnonzero((level[1:-1] < level[:-2]) & (level[1:-1] <= level[2:])) + 1
    while len(minima):
        deepest = minima[level[minima].argmin()]
        rises = np.r_[-1, np.flatnonzero(level >= level[deepest] + _PROMINENCE), len(level)]
        next_rise = np.searchsorted(rises, deepest)
        before, after = rises[next_rise - 1], rises[next_rise]
        if before >= 0 and after < len(level) and level[before:after].min() == level[deepest]:
            yield int(deepest) - 1
        minima = minima[(minima < before) | (minima > after)]


def _refine(regression: OffsetRegression, offset_ns: int, response: Response) -> OffsetScore:
    """Descend to the nearest best offset. Its uncertainty is how far it can move before the fit clearly worsens."""

    def better_side(centre_ns: int, distance_ns: int) -> OffsetScore:
        return best_of(regression.score(centre_ns + side * distance_ns, response) for side in (-1, 1))

    step_ns = round(regression.scan_step_s(response) * 1e9)
    best = regression.score(offset_ns, response)
    for _ in range(24):
        if (neighbour := better_side(best.offset_ns, step_ns)).unexplained < best.unexplained:
            best = neighbour
            continue
        step_ns //= 3
        if step_ns < regression.step_s * 3e8:  # under a third of the regression's own resolution
            break
    worse = best.unexplained * np.exp(1 / np.clip(best.evidence, 1, _MOST_INDEPENDENT))  # by one unit of chi-squared
    sd_s = regression.step_s / 2
    while sd_s < regression.activity.seconds and better_side(best.offset_ns, round(sd_s * 1e9)).unexplained < worse:
        sd_s *= 1.6
    return replace(best, sd_s=hypot(sd_s, response.delay_sd_s))
