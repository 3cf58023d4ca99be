"""What the files and the options say about their clocks, before any evidence from power."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from tracemerge import text
from tracemerge.align.clocks.placement import EVERY_ZONE, Placement, in_zone, passes, retimed, zone_of
from tracemerge.model.capture import Capture, overlap_ns
from tracemerge.model.columns.tables import NEVER, Flags, Ints
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, given_for

_STEADY = ("boottime", "monotonic", "monotonic_raw")
_COARSE_NS = 10**9
_CENTURY_S = 3.2e9


def stated_clocks(captures: Sequence[Capture], options: AlignOptions) -> list[Placement]:
    placements = [_own(_without_foreign_pairs(capture, captures), options) for capture in captures]
    placements = [_truncated(placement) for placement in _steadied(placements)]
    return _with_offsets(placements, options.offsets)


def _without_foreign_pairs(capture: Capture, captures: Sequence[Capture]) -> Capture:
    """Drop clock pairs that are of another boot: `rocpd convert` writes those of the machine that it runs on.

    They are known by putting the trace outside a recording in whose boot time it lies.
    """
    own, span = _pairs(capture, "boottime"), capture.traced_span
    if not capture.clock.maybe_converted or not own or not span:
        return capture
    for other in (other for other in captures if other.clock.kind == "unix"):
        if booted := [pair["boottime"] for pair in _pairs(other, "boottime")]:
            within = min(booted) <= (span[0] + span[1]) // 2 <= max(booted)
            if within and overlap_ns(span, other.measured_span, own[0]["realtime"] - own[0]["boottime"]) < 0:
                return replace(capture, clock=replace(capture.clock, pairs=()))
    return capture


def _own(capture: Capture, options: AlignOptions) -> Placement:
    placement, kind = Placement(capture), capture.clock.kind
    zone = zone_of(options.timezone) if options.timezone else None
    if kind == "unix":
        return placement
    if kind == "local":
        return in_zone(placement, zone) if zone else replace(placement, known=False, zones=EVERY_ZONE)
    if not (pairs := _pairs(capture, kind)):
        return replace(placement, known=False)
    start = (placement.active or placement.measured or (0, 0))[0]
    pair = min(pairs, key=lambda pair: abs(pair[kind] - start))
    anchored = replace(capture, clock=replace(capture.clock, anchor_ns=pair["realtime"]))
    return Placement(anchored).moved(pair["realtime"] - pair[kind], "clock pairs")


def _pairs(capture: Capture, clock: str) -> list[Mapping[str, int]]:
    return [pair for pair in capture.clock.pairs if {clock, "realtime"} <= pair.keys()]


def _steadied(placements: Sequence[Placement]) -> list[Placement]:
    """Correct for steps and drift. The common clock is steady, and is the wall clock when the first trace starts."""
    clocks = [placement.capture.clock for placement in placements]
    agree_ns = min((clock.anchor_ns for clock in clocks if clock.anchor_ns is not None), default=None)
    # Profilers that count from one reading of the wall clock use the processor's own, which NTP does not steer.
    unsteered = any(clock.kind == "unix" and clock.anchor_ns is not None for clock in clocks)
    walls = []
    for placement in placements:
        if placement.capture.clock.kind == "unix":
            usable = [name for name in _STEADY[:: -1 if unsteered else 1] if _pairs(placement.capture, name)]
            walls += [(placement, WallClock(placement.capture, name, agree_ns)) for name in usable[:1]]

    def steadied(placement: Placement) -> Placement:
        clock, span = placement.capture.clock, placement.active or placement.measured
        if not placement.known:
            return _by_others_pairs(placement, placements, agree_ns)
        if not walls:
            return placement
        wall = max(walls, key=lambda entry: (entry[0] is placement, overlap_ns(span, entry[0].measured)))[1]
        if clock.anchor_ns is None:
            return wall.followed(placement)
        correction = wall.correction_at(clock.anchor_ns)
        return placement.moved(correction, "clock pairs") if correction else placement

    return [steadied(placement) for placement in placements]


def _by_others_pairs(placement: Placement, others: Sequence[Placement], agree_ns: int | None) -> Placement:
    """Place a steady clock by another file's clock pairs, since a host has only one of each kind."""
    kind, span = placement.capture.clock.kind, placement.active or placement.measured
    sources = [
        (other.capture, [pair[kind] for pair in pairs]) for other in others if (pairs := _pairs(other.capture, kind))
    ]
    if not sources or not span:
        return placement
    source = max(sources, key=lambda entry: overlap_ns(span, (min(entry[1]), max(entry[1]))))[0]
    return placement.moved(WallClock(source, kind, agree_ns).from_steady(span[0]), "clock pairs")


def _truncated(placement: Placement) -> Placement:
    """Allow for times that were cut down. Readings in whole seconds were taken, on average, half a second later."""
    resolution = placement.capture.clock.resolution_ns
    if resolution >= _COARSE_NS and not placement.active:
        later = placement.moved(resolution // 2, placement.method)
        placement = replace(later, known=placement.known, zones=placement.zones)
    return placement.widened(resolution / sqrt(12))


def _with_offsets(placements: Sequence[Placement], offsets: Mapping[str, float]) -> list[Placement]:
    """Apply --offset. One with no file is for the files that have no clock, or else for those of power alone."""
    unplaced = [placement for placement in placements if not placement.known and not placement.zones]
    power = [placement for placement in placements if placement.measured and not len(placement.capture.work)]
    if len(unplaced) == len(placements) > 1:
        unplaced = power
    default = {id(placement) for placement in unplaced or power or placements}
    found = []
    for placement in placements:
        seconds = given_for(placement.capture.source, offsets)
        if seconds is None and id(placement) in default:
            seconds = offsets.get("")
        if seconds is not None:
            if not abs(seconds) < _CENTURY_S:
                raise TracemergeError(f"--offset {seconds:g} is more than a century. Give it in seconds.")
            moved = replace(placement.moved(round(seconds * 1e9), "given"), given=True)
            placement = replace(moved, known=False, zones=placement.zones) if placement.zones else moved
        found.append(placement)
    return found


_SLEW = 5e-4  # the fastest that NTP steers a clock
_STEP_NS = 10**8  # smaller jumps are smoothed over
_NEGLIGIBLE_NS = 2 * 10**5


class WallClock:
    """Turns wall times into steady ones that agree with the wall clock at one moment."""

    def __init__(self, recording: Capture, steady: str, agree_ns: int | None) -> None:
        pairs = {
            pair[steady]: pair["realtime"] for pair in recording.clock.pairs if {steady, "realtime"} <= pair.keys()
        }
        self._steady, self._wall = np.array(sorted(pairs.items()), np.int64).T
        ahead = self._wall - self._steady
        jumps, lengths = np.diff(ahead), np.diff(self._steady)
        steps = np.flatnonzero(np.abs(jumps) > _STEP_NS + _SLEW * lengths)
        self.steps_ns = jumps[steps]
        # A small jump may have come at any moment between its two pairs.
        small = np.delete(np.maximum(np.abs(jumps) - _SLEW * lengths, 0) ** 2 * lengths, steps)
        self.sd_ns = float(np.sqrt(small.sum() / 12 / max(lengths.sum(), 1)))

        times = np.sort(recording.readings.time_ns.to_numpy()) if len(steps) else self._wall
        moments = np.array([self._moment(step, times) for step in steps.tolist()], np.int64)
        self._stretches = np.split(np.arange(len(ahead)), steps + 1)
        self._since = np.r_[self._wall[0], self._wall[steps] + moments + jumps[steps]]
        self._until = np.r_[self._wall[steps] + moments, self._wall[-1]]
        self._correction = ahead[0] - ahead
        if agree_ns is not None:
            self._correction = self._correction - self.correction_at(agree_ns)

    def _moment(self, step: int, times: Ints) -> int:
        """Find how long after its first pair a step came: the choice that leaves the most readings a possible time."""
        length = self._steady[step + 1] - self._steady[step]
        moments = np.linspace(0, length, 2001).astype(np.int64)
        before = np.searchsorted(times, self._wall[step] + moments, "right")
        after = np.searchsorted(times, self._wall[step + 1] - length + moments)
        best = np.flatnonzero(before - after == (before - after).max())
        return int(moments[best[len(best) // 2]])

    def _stretch_of(self, times: Ints) -> tuple[Ints, Ints]:
        """Find the first and last stretch between steps in which the clock showed each time, or else the nearest."""
        first, last = np.zeros((2, len(times)), np.int32)
        nearest = np.full(len(times), NEVER)
        for number, (since, until) in enumerate(zip(self._since, self._until, strict=True)):
            distance = np.maximum(np.maximum(since - times, times - until), 0)
            first[distance < nearest] = number
            last[(distance < nearest) | (distance == 0)] = number
            nearest = np.minimum(nearest, distance)
        return first, last

    def _corrections(self, times: Ints, stretch: Ints | None = None) -> Ints:
        stretch = self._stretch_of(times)[0] if stretch is None else stretch
        found, origin = np.zeros(len(times), np.int64), self._wall[0]
        for number, pairs in enumerate(self._stretches):
            own = stretch == number
            found[own] = np.interp(times[own] - origin, self._wall[pairs] - origin, self._correction[pairs]).round()
        return found

    def correction_at(self, wall_ns: int) -> int:
        return int(self._corrections(np.array([wall_ns], np.int64))[0]) if self.matters else 0

    def from_steady(self, steady_ns: int) -> int:
        """Return what to add to a reading of the steady clock."""
        nearest = np.abs(self._steady - steady_ns).argmin()
        return int(self._wall[nearest] + self._correction[nearest] * self.matters - self._steady[nearest])

    @property
    def matters(self) -> bool:
        return bool(np.ptp(self._correction) > _NEGLIGIBLE_NS)

    def followed(self, placement: Placement) -> Placement:
        """Correct a capture whose every time was read from the wall clock."""
        if not self.matters:
            return placement
        capture, readings = placement.capture, placement.capture.readings
        times = readings.time_ns.to_numpy()
        stretch, last = self._stretch_of(times)
        kept: Flags = stretch == last
        if len(twice := np.flatnonzero(~kept)):
            second, kept[twice] = passes(readings.iloc[twice], _STEP_NS)
            stretch[twice[second]] = last[twice[second]]
        corrections = self._corrections(times, stretch)
        events = retimed(replace(capture, readings=readings.iloc[:0]), lambda t: t + self._corrections(t))
        start = (placement.measured or placement.active or (int(self._wall[0]),))[0]
        placed = replace(
            placement,
            capture=replace(events, readings=readings.assign(time_ns=times + corrections)[kept]),
            offset_ns=placement.offset_ns + self.correction_at(start),
            method="clock pairs",
        ).widened(self.sd_ns)
        if not len(self.steps_ns) or not capture.clock.pairs:
            return placed
        lost = f" {text.count(int((~kept).sum()), 'reading')} of a time that it showed twice had to be dropped."
        return placed.with_warning(
            "clock_step",
            f"The wall clock stepped by {', '.join(f'{step / 1e9:+.3f} s' for step in self.steps_ns[:4])} during "
            f"{capture.source}, and times were corrected for it.{lost * (not kept.all())} "
            "Have the time service slew the clock instead.",
        )
