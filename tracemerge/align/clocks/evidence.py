"""Find the offsets at which a sensor follows the activity best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import hypot

import numpy as np

from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import Activity, OffsetRegression, OffsetScore, activity_of, powers_of
from tracemerge.align.devices import Inventory, TracedDevice
from tracemerge.model.capture import Span
from tracemerge.model.columns.tables import Floats
from tracemerge.model.hardware import PRIMARY_FIRST
from tracemerge.response import Response

GOOD = 0.1  # an unexplained share that leaves no room for a clearly better response
_PEAKS = 6
_PROMINENCE = 0.02  # of a dip, in the logarithm of the unexplained share
_NEARBY_NS = 2 * 10**8
_BETTER_RESPONSE = 1.15  # how much better than the likeliest response another must fit
_MOST_INDEPENDENT = (
    40  # the most independent readings that an offset's uncertainty may rest on: errors of the model repeat
)


def best_at(regression: OffsetRegression, offset_ns: int) -> OffsetScore:
    """Score this offset, with any response that the sensor may have and within what is known of its delay."""
    scores = []
    for response in regression.power.responses:
        tried = [regression.at(offset_ns + round(sds * response.delay_sd_s * 1e9), response) for sds in (0, -2, 2)]
        scores.append(replace(min(tried, key=_unexplained), offset_ns=offset_ns))
        if scores[0].unexplained < GOOD:
            break
    return _preferred(scores)


def nearby(regression: OffsetRegression, good: float) -> OffsetScore:
    """Find the best offset near zero for the likeliest response. Going downhill will do if that leaves under `good`."""
    response = regression.power.responses[0]
    downhill = _refined(regression, 0, response)
    if downhill.unexplained < good:
        return downhill
    step_ns = round(max(regression.scan_step_s(response), 0.01) * 1e9)
    scanned = min((regression.at(at, response) for at in range(-_NEARBY_NS, _NEARBY_NS + 1, step_ns)), key=_unexplained)
    other = _refined(regression, scanned.offset_ns, response)
    return other if other.beats(downhill) else downhill


def search(
    regressions: Sequence[OffsetRegression], ranges: Sequence[tuple[int, int]] | None = None
) -> list[OffsetScore]:
    """Find distinct offsets within the ranges, the best first. A periodic program gives several that are as good."""
    scans = [_peaks(regression, ranges or [regression.reach]) for regression in regressions]
    peaks = [(*peak, regression) for regression, found in zip(regressions, scans, strict=True) for peak in found]
    peaks.sort(key=lambda peak: peak[0])
    scores = [
        (_refined(regression, offset, response), regression)
        for share, offset, response, regression in peaks[: _PEAKS + len(regressions) - 1]
        if 1 - share > (1 - peaks[0][0]) / 2
    ]
    if not scores:
        return []
    scores.sort(key=lambda entry: entry[0].unexplained)
    (first, regression), rest = scores[0], [score for score, _ in scores[1:]]
    best = _preferred(
        [
            _refined(regression, first.offset_ns + _lateness_ns(response) - _lateness_ns(first.response), response)
            for response in regression.power.responses
        ]
    )
    apart_ns = max(3 * first.sd_s, 2 * regression.scan_step_s(first.response)) * 1e9
    rivals = [score for score in rest if abs(score.offset_ns - first.offset_ns) > apart_ns]
    # Rivals were fitted with the scan's response, and would gain as much from the better one.
    gain = best.unexplained / first.unexplained
    return [best, *(replace(score, unexplained=score.unexplained * gain) for score in rivals)]


def _unexplained(score: OffsetScore) -> float:
    return score.unexplained


def _preferred(scores: Sequence[OffsetScore]) -> OffsetScore:
    best = min(scores, key=_unexplained)
    return best if best.unexplained * _BETTER_RESPONSE < scores[0].unexplained else scores[0]


def _lateness_ns(response: Response) -> int:
    """Estimate how late a response makes the readings, which then need less of an offset."""
    return round((response.delay_s + 0.7 * response.lag_s + response.window_s / 2) * 1e9)


def _peaks(regression: OffsetRegression, ranges: Sequence[tuple[int, int]]) -> list[tuple[float, int, Response]]:
    """(unexplained share, offset, response) of the deepest dips, for the response that gives the deepest."""
    best: list[tuple[float, int, Response]] = []
    tried: list[float] = []
    for response in regression.power.responses:
        smoothing = response.lag_s + response.window_s + 0.02
        if any(1 / 3 < smoothing / other < 3 for other in tried):
            continue
        tried.append(smoothing)
        found = []
        for low, high in ranges:
            low, high = max(low, regression.reach[0]), min(high, regression.reach[1])
            if low < high:
                seconds, shares = regression.scan(low, high, response)
                dips = islice(deepest_dips(shares), _PEAKS)
                found += [(float(shares[dip]), low + round(seconds[dip] * 1e9), response) for dip in dips]
        found.sort(key=lambda peak: peak[0])
        if found and (not best or found[0][0] * _BETTER_RESPONSE < best[0][0]):
            best = found[:_PEAKS]
        if best and best[0][0] < GOOD:
            break
    return best


def deepest_dips(shares: Floats) -> Iterator[int]:
    """Yield the positions of the minima that a prominent rise parts from any deeper one, the deepest first.

    This is `scipy.signal.find_peaks`, which takes longer to import than most merges take to run.
    """
    level = np.log(np.r_[1, shares, 1])
    left = np.flatnonzero((level[1:-1] < level[:-2]) & (level[1:-1] <= level[2:])) + 1
    while len(left):
        at = left[level[left].argmin()]
        rises = np.r_[-1, np.flatnonzero(level >= level[at] + _PROMINENCE), len(level)]
        before, after = rises[np.searchsorted(rises, at) - 1 :][:2]
        if before >= 0 and after < len(level) and level[before:after].min() == level[at]:
            yield int(at) - 1
        left = left[(left < before) | (left > after)]


def _refined(regression: OffsetRegression, offset_ns: int, response: Response) -> OffsetScore:
    """Descend to the nearest best offset, and find how far it can move before the fit worsens."""
    step = round(regression.scan_step_s(response) * 1e9)
    best = regression.at(offset_ns, response)
    for _ in range(24):
        tried = min((regression.at(best.offset_ns + way * step, response) for way in (-1, 1)), key=_unexplained)
        if tried.unexplained < best.unexplained:
            best = tried
        elif (step := step // 3) < regression.step_s * 3e8:
            break
    worse = best.unexplained * np.exp(1 / np.clip(best.evidence, 1, _MOST_INDEPENDENT))
    sd_s = regression.step_s / 2
    while sd_s < regression.activity.seconds and any(
        regression.at(best.offset_ns + round(way * sd_s * 1e9), response).unexplained < worse for way in (-1, 1)
    ):
        sd_s *= 1.6
    return replace(best, sd_s=hypot(sd_s, response.delay_sd_s))


LARGEST_SKEW_NS = 40 * 10**9  # above TAI's 37 s. Further away, a match is likelier to be another run
_MOST_SENSORS = 16
# What a match may leave unexplained: with at least so many swings, or for one burst that is seen to begin and end.
_MATCHES, _BURST = ((30, 0.5), (12, 0.15), (6, 0.06), (4, 0.03)), 0.06


@dataclass(frozen=True)
class Hardware:
    inventory: Inventory
    traced: Sequence[TracedDevice]


def regressions(
    placements: Sequence[Placement], hardware: Hardware, traces: Sequence[int], power: int, near_ns: int | None
) -> list[OffsetRegression]:
    """Set the busiest traced device against each sensor that may cover it. `near_ns` is the rough offset, if known."""
    sensed = placements[power]
    found = []
    for activity, ids in _activities(placements, hardware, traces, power):
        within: Span | None = None
        readings: Span | None = None
        if near_ns is not None and sensed.measured:
            within = sensed.measured[0] + near_ns, sensed.measured[1] + near_ns
            activity = activity.liveliest(3600, within) if activity.seconds > 3600 else activity
            reach = LARGEST_SKEW_NS + 10**10
            readings = activity.window[0] - near_ns - reach, activity.window[1] - near_ns + reach
        found += [
            OffsetRegression(activity, series, within) for series in powers_of(sensed.capture, ids, readings).values()
        ]
    return found[:_MOST_SENSORS]


def _activities(
    placements: Sequence[Placement], hardware: Hardware, traces: Sequence[int], power: int
) -> list[tuple[Activity, list[str]]]:
    sensors = placements[power].capture.sensors
    kind = min((sensor.kind for sensor in sensors), key=PRIMARY_FIRST.index)
    covers = {
        s.id: set(hardware.inventory.covered(power, s)) if kind == "gpu" else set() for s in sensors if s.kind == kind
    }
    traced = [gpu for gpu in hardware.traced if any(at in traces for at, _ in gpu.parts)]
    if not traced:
        return [(activity_of([(placements[at].capture, ()) for at in traces]), list(covers))]
    for gpu in traced:
        groups: dict[tuple[TracedDevice, ...], list[str]] = {}
        for sensor, covered in covers.items():
            if not covered or covered.intersection(gpu.candidates):
                beside = (c for c in traced if c is gpu or not covered or (c.certain and c.candidates[0] in covered))
                groups.setdefault(tuple(beside), []).append(sensor)
        if groups:
            return [(_activity(placements, traces, group), ids) for group, ids in groups.items()]
    return []


def _activity(placements: Sequence[Placement], traces: Sequence[int], traced: Sequence[TracedDevice]) -> Activity:
    devices: dict[int, list[int]] = {}
    for at, number in (part for gpu in traced for part in gpu.parts if part[0] in traces):
        devices.setdefault(at, []).append(number)
    return activity_of([(placements[at].capture, numbers) for at, numbers in devices.items()])


def is_match(score: OffsetScore) -> bool:
    """Whether the power follows closely enough. Any two runs share a rise and a fall, so fewer swings need more."""
    close = any(score.swings >= swings and score.unexplained < most for swings, most in _MATCHES)
    return score.follows and (close or (score.single_burst and score.unexplained < _BURST))


def is_conclusive(scores: Sequence[OffsetScore]) -> bool:
    return bool(scores) and is_match(scores[0]) and all(scores[0].beats(rival) for rival in scores[1:])
