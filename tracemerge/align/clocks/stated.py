"""Apply what the files and the options say about their clocks, before any evidence from power.

Much of that comes as clock pairs: simultaneous readings of the wall clock and of a steady one, such as the time since
boot. A recording has one every few seconds, which also shows when the wall clock stepped or drifted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from tracemerge import text
from tracemerge.align.clocks.placement import (
    EVERY_ZONE,
    Placement,
    convert_times,
    find_second_pass,
    in_zone,
    parse_zone,
)
from tracemerge.model.capture import Capture, overlap_ns
from tracemerge.model.columns.tables import NEVER, Flags, Ints
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, given_for

_STEADY_CLOCKS = ("boottime", "monotonic", "monotonic_raw")  # NTP steers the rate of all but the last
_CENTURY_S = 3.2e9
_FASTEST_SLEW = 5e-4  # the fastest that NTP steers a clock
_LEAST_STEP_NS = 10**8  # smaller jumps of the wall clock are smoothed over
_NEGLIGIBLE_NS = 2 * 10**5


def stated_clocks(captures: Sequence[Capture], options: AlignOptions) -> list[Placement]:
    """Place each capture as far as statements allow. One that they do not place is not `known`."""
    placements = [_by_own_clock(_without_foreign_pairs(capture, captures), options) for capture in captures]
    placements = [_allow_for_truncation(placement) for placement in _on_steady_clock(placements)]
    return _apply_given_offsets(placements, options.offsets)


def _pairs(capture: Capture, clock: str) -> list[Mapping[str, int]]:
    """List the pairs that tie this steady clock to the wall clock."""
    return [pair for pair in capture.clock.pairs if {clock, "realtime"} <= pair.keys()]


def _without_foreign_pairs(capture: Capture, captures: Sequence[Capture]) -> Capture:
    """Drop clock pairs that are of another boot: `rocpd convert` writes those of the machine that it runs on.

    They show by this: in time since boot the trace lies within a recording, and yet they put it outside that.
    """
    pairs, span = _pairs(capture, "boottime"), capture.traced_span
    if not capture.clock.maybe_converted or not pairs or not span:
        return capture
    for other in captures:
        since_boot = [pair["boottime"] for pair in _pairs(other, "boottime")]
        if other.clock.kind == "unix" and since_boot and min(since_boot) <= sum(span) // 2 <= max(since_boot):
            offset_ns = pairs[0]["realtime"] - pairs[0]["boottime"]
            if overlap_ns(span, other.measured_span, offset_ns) < 0:
                return replace(capture, clock=replace(capture.clock, pairs=()))
    return capture


def _by_own_clock(capture: Capture, options: AlignOptions) -> Placement:
    """Place a capture by what it says itself: Unix time, local time in --timezone, or a steady clock with pairs."""
    placement, kind = Placement(capture), capture.clock.kind
    zone = parse_zone(options.timezone) if options.timezone else None
    if kind == "unix":
        return placement
    if kind == "local":
        return in_zone(placement, zone) if zone else replace(placement, known=False, zones=EVERY_ZONE)
    if not (pairs := _pairs(capture, kind)):
        return replace(placement, known=False)
    start_ns, _ = placement.active or placement.measured or (0, 0)
    pair = min(pairs, key=lambda pair: abs(pair[kind] - start_ns))
    anchored = replace(capture, clock=replace(capture.clock, anchor_ns=pair["realtime"]))
    return Placement(anchored).with_offset(pair["realtime"] - pair[kind], "clock pairs")


def _on_steady_clock(placements: Sequence[Placement]) -> list[Placement]:
    """Correct for the wall clock's steps and drift, and place steady clocks by other files' pairs.

    Most profilers read the wall clock once, at their anchor, and count on steadily. So the common clock is steady too,
    and agrees with the wall clock at the first anchor.
    """
    clocks = [placement.capture.clock for placement in placements]
    first_anchor_ns = min((clock.anchor_ns for clock in clocks if clock.anchor_ns is not None), default=None)
    # Those that give Unix time count on with the processor's own clock, which NTP does not steer.
    is_unsteered = any(clock.kind == "unix" and clock.anchor_ns is not None for clock in clocks)
    preferred = _STEADY_CLOCKS[::-1] if is_unsteered else _STEADY_CLOCKS
    wall_clocks = []  # each after the recording whose pairs describe it
    for placement in placements:
        steady = next((name for name in preferred if _pairs(placement.capture, name)), None)
        if steady and placement.capture.clock.kind == "unix":
            wall_clocks.append((placement, _WallClock(placement.capture, steady, first_anchor_ns)))

    def correct(placement: Placement) -> Placement:
        if not placement.known:
            return _by_pairs_of_others(placement, placements, first_anchor_ns)
        if not wall_clocks:
            return placement
        anchor_ns, span = placement.capture.clock.anchor_ns, placement.active or placement.measured
        _, wall = max(wall_clocks, key=lambda entry: (entry[0] is placement, overlap_ns(span, entry[0].measured)))
        if anchor_ns is None:
            return wall.correct_every_time(placement)
        correction_ns = wall.correction_at(anchor_ns)
        return placement.with_offset(correction_ns, "clock pairs") if correction_ns else placement

    return [correct(placement) for placement in placements]


def _by_pairs_of_others(placement: Placement, others: Sequence[Placement], first_anchor_ns: int | None) -> Placement:
    """Place a steady clock by another file's clock pairs, since a host has only one of each kind."""
    kind, span = placement.capture.clock.kind, placement.active or placement.measured
    sources = [other.capture for other in others if _pairs(other.capture, kind)]
    if not sources or not span:
        return placement

    def overlap(source: Capture) -> int:
        times = [pair[kind] for pair in _pairs(source, kind)]
        return overlap_ns(span, (min(times), max(times)))

    wall = _WallClock(max(sources, key=overlap), kind, first_anchor_ns)
    return placement.with_offset(wall.offset_of_steady(span[0]), "clock pairs")


def _allow_for_truncation(placement: Placement) -> Placement:
    """Allow for times that were cut down. Readings in whole seconds were taken, on average, half a second later."""
    resolution_ns = placement.capture.clock.resolution_ns
    if resolution_ns >= 10**9 and not placement.active:
        later = placement.with_offset(resolution_ns // 2, placement.method)
        placement = replace(later, known=placement.known, zones=placement.zones)
    if any(caveat.code == "resampled" for caveat in placement.capture.warnings):
        # A value on a query's grid is the latest sample, which may be a whole step old.
        steps_ns = np.diff(np.unique(placement.capture.readings.time_ns))
        placement = placement.with_uncertainty(float(np.median(steps_ns)) / 2 if len(steps_ns) else 0)
    return placement.with_uncertainty(resolution_ns / sqrt(12))  # that of a uniform error


def _apply_given_offsets(placements: Sequence[Placement], offsets: Mapping[str, float]) -> list[Placement]:
    """Apply --offset. One with no file is for the files that have no clock, or else for those of power alone."""
    unplaced = [placement for placement in placements if not placement.known and not placement.zones]
    power = [placement for placement in placements if placement.is_power_only]
    if len(unplaced) == len(placements) > 1:  # moving them all would change nothing
        unplaced = power
    takes_default = {id(placement) for placement in unplaced or power or placements}
    placed = []
    for placement in placements:
        seconds = given_for(placement.capture.source, offsets)
        if seconds is None and id(placement) in takes_default:
            seconds = offsets.get("")
        if seconds is not None:
            if not abs(seconds) < _CENTURY_S:
                raise TracemergeError(f"--offset {seconds:g} is more than a century. Give it in seconds.")
            moved = placement.with_offset(round(seconds * 1e9), "given")
            # Local times still need their zone.
            placement = replace(moved, given=True, known=not placement.zones, zones=placement.zones)
        placed.append(placement)
    return placed


class _WallClock:
    """The wall clock during a recording, as its clock pairs show it, and the corrections that make its times steady.

    Its steps divide the recording into stretches, within which the correction is interpolated between the pairs.
    The corrected times agree with the wall clock at `agree_ns`, or else at the first pair.
    """

    def __init__(self, recording: Capture, steady: str, agree_ns: int | None) -> None:
        pairs = {pair[steady]: pair["realtime"] for pair in _pairs(recording, steady)}
        self._steady, self._wall = np.array(sorted(pairs.items()), np.int64).T
        ahead = self._wall - self._steady
        jumps, lengths = np.diff(ahead), np.diff(self._steady)
        steps = np.flatnonzero(np.abs(jumps) > _LEAST_STEP_NS + _FASTEST_SLEW * lengths)  # by the pair before each
        self._steps_ns = jumps[steps]
        # A jump too small for a step may have come at any moment between its two pairs.
        small_jumps = np.delete(np.maximum(np.abs(jumps) - _FASTEST_SLEW * lengths, 0) ** 2 * lengths, steps)
        self._sd_ns = float(np.sqrt(small_jumps.sum() / 12 / max(lengths.sum(), 1)))

        times = np.sort(recording.readings.time_ns.to_numpy()) if len(steps) else self._wall
        stepped_at = self._wall[steps] + np.array(
            [self._delay_of_step(step, times) for step in steps.tolist()], np.int64
        )
        self._pairs_of_stretch = np.split(np.arange(len(ahead)), steps + 1)
        self._stretch_starts = np.r_[self._wall[0], stepped_at + jumps[steps]]  # in wall time
        self._stretch_ends = np.r_[stepped_at, self._wall[-1]]
        self._correction = ahead[0] - ahead  # at each pair
        self._matters = bool(np.ptp(self._correction) > _NEGLIGIBLE_NS)
        if agree_ns is not None:
            self._correction = self._correction - self.correction_at(agree_ns)

    def _delay_of_step(self, pair: int, times: Ints) -> int:
        """Find how long after a pair the clock stepped: the choice that leaves the most readings a possible time."""
        length = self._steady[pair + 1] - self._steady[pair]
        delays = np.linspace(0, length, 2001).astype(np.int64)
        up_to_step = np.searchsorted(times, self._wall[pair] + delays, "right")
        from_step = len(times) - np.searchsorted(times, self._wall[pair + 1] - length + delays)
        possible = up_to_step + from_step
        best = np.flatnonzero(possible == possible.max())
        return int(delays[best[len(best) // 2]])

    def _stretches_of(self, times: Ints) -> tuple[Ints, Ints]:
        """Find the first and the last stretch in which the clock showed each time, or else the nearest."""
        first, last = np.zeros((2, len(times)), np.int32)
        nearest = np.full(len(times), NEVER)
        for stretch, (start, end) in enumerate(zip(self._stretch_starts, self._stretch_ends, strict=True)):
            distance = np.maximum(np.maximum(start - times, times - end), 0)
            first[distance < nearest] = stretch
            last[(distance < nearest) | (distance == 0)] = stretch
            nearest = np.minimum(nearest, distance)
        return first, last

    def _corrections(self, times: Ints, stretches: Ints | None = None) -> Ints:
        stretches = self._stretches_of(times)[0] if stretches is None else stretches
        found, origin = np.zeros(len(times), np.int64), self._wall[0]  # floats hold only times from an origin exactly
        for stretch, pairs in enumerate(self._pairs_of_stretch):
            own = stretches == stretch
            found[own] = np.interp(times[own] - origin, self._wall[pairs] - origin, self._correction[pairs]).round()
        return found

    def correction_at(self, wall_ns: int) -> int:
        """Return what to add to this reading of the wall clock."""
        return int(self._corrections(np.array([wall_ns], np.int64))[0]) if self._matters else 0

    def offset_of_steady(self, steady_ns: int) -> int:
        """Return what to add to this reading of the steady clock."""
        nearest = np.abs(self._steady - steady_ns).argmin()
        return int(self._wall[nearest] - self._steady[nearest] + (self._correction[nearest] if self._matters else 0))

    def correct_every_time(self, placement: Placement) -> Placement:
        """Correct a capture whose every time was read from the wall clock."""
        if not self._matters:
            return placement
        capture, readings = placement.capture, placement.capture.readings
        times = readings.time_ns.to_numpy()
        stretches, last_stretches = self._stretches_of(times)
        is_sure: Flags = stretches == last_stretches
        if len(ambiguous := np.flatnonzero(~is_sure)):
            is_second, is_sure[ambiguous] = find_second_pass(readings.iloc[ambiguous], _LEAST_STEP_NS)
            stretches[ambiguous[is_second]] = last_stretches[ambiguous[is_second]]
        readings = readings.assign(time_ns=times + self._corrections(times, stretches))[is_sure]
        start_ns = (placement.measured or placement.active or (int(self._wall[0]),))[0]
        corrected = replace(
            placement,
            capture=convert_times(capture, lambda own: own + self._corrections(own), readings),
            offset_ns=placement.offset_ns + self.correction_at(start_ns),
            method="clock pairs",
        ).with_uncertainty(self._sd_ns)
        if not len(self._steps_ns) or not capture.clock.pairs:  # only the recording that saw the steps tells of them
            return corrected
        steps = ", ".join(f"{step / 1e9:+.3f} s" for step in self._steps_ns[:4])
        message = f"The wall clock stepped by {steps} during {capture.source}, and times were corrected for it."
        if dropped := int((~is_sure).sum()):
            message += f" {text.count(dropped, 'reading')} of a time that it showed twice had to be dropped."
        return corrected.with_warning("clock_step", f"{message} Have the time service slew the clock instead.")
