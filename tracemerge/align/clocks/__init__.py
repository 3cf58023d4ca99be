"""Put every capture on Unix time: by what the files state, then by correlating activity with power."""

from collections.abc import Sequence

from tracemerge.align.clocks import skew
from tracemerge.align.clocks.evidence import LARGEST_SKEW_NS, Hardware, is_conclusive, regressions, search
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.clocks.stated import stated_clocks
from tracemerge.align.clocks.unknown_offset import OffsetSearch, find_epoch, find_zone
from tracemerge.align.devices import Inventory, TracedDevice
from tracemerge.model.capture import overlap_ns
from tracemerge.model.errors import ONE_RUN, TracemergeError

__all__ = ["Placement", "resolve_clocks", "stated_clocks"]


_MOST_NAMED = 4


def resolve_clocks(
    placements: Sequence[Placement], inventory: Inventory, traced: Sequence[TracedDevice], trust_delay: bool
) -> list[Placement]:
    placed, hardware = _with_reference(placements), Hardware(inventory, traced)
    while unplaced := _unplaced(placed):
        searches = (found for group in unplaced if (found := _offset_search(placed, hardware, group)))
        if unknown := next(searches, None):
            group, answers = unknown.unplaced, (find_zone if unknown.file.zones else find_epoch)(unknown)
        else:
            group, answers = unplaced[0], [_unplaceable(placed[at], placed) for at in unplaced[0]]
        for at, answer in zip(group, answers, strict=True):
            placed[at] = answer
    placed = [_checked(placed, hardware, at, trust_delay) for at in range(len(placed))]
    _require_one_run(placed, hardware)
    return placed


def _is_power(placement: Placement) -> bool:
    """Whether a file holds power and no work. A trace's own power says nothing about other files' clocks."""
    return bool(placement.measured) and not len(placement.capture.work)


def _unplaced(placements: Sequence[Placement]) -> list[list[int]]:
    """Group the files of unknown offset by clock: a host has one boot time, but each file its own zero or zone."""
    groups: dict[str | int, list[int]] = {}
    for at, placement in enumerate(placements):
        if not placement.known:
            kind = placement.capture.clock.kind
            groups.setdefault(kind if kind in ("boottime", "monotonic") else at, []).append(at)
    return list(groups.values())


def _with_reference(placements: Sequence[Placement]) -> list[Placement]:
    """Choose a clock to stand for Unix time where no file states it: a local one, or else the trace's."""
    placed = list(placements)
    if any(one.known and not (one.given and one.capture.clock.kind != "unix") for one in placed):
        return placed
    groups = _unplaced(placed)
    if any(one.known for one in placed):  # an offset was given, and it is onto the other files' clock
        reference = [at for group in groups for at in group]
    else:
        reference = [at for at, one in enumerate(placed) if one.zones] or max(
            groups, key=lambda group: sum(len(placed[at].capture.work) for at in group), default=[]
        )
    for at in reference:
        zones = placed[at].zones
        placed[at] = placed[at].moved(zones[0] if zones else 0, "given" if placed[at].given else "own clock")
    return placed


def _traces(placements: Sequence[Placement], among: Sequence[int]) -> list[int]:
    """Select the files with device work, or failing those the files with ranges."""
    return [at for at in among if len(placements[at].capture.work)] or [at for at in among if placements[at].active]


def _offset_search(placements: Sequence[Placement], hardware: Hardware, unplaced: Sequence[int]) -> OffsetSearch | None:
    known = [at for at, placement in enumerate(placements) if placement.known]
    searches = [
        OffsetSearch(placements, hardware, unplaced, traces, powers)
        for active, measuring in ((known, unplaced), (unplaced, known))
        if (traces := _traces(placements, active)) and (powers := [at for at in measuring if placements[at].measured])
    ]
    return max(searches, key=lambda one: len(placements[one.traces[0]].capture.work), default=None)


def _unplaceable(placement: Placement, placements: Sequence[Placement]) -> Placement:
    """Place or refuse a file that has nothing to be correlated with."""
    source, span = placement.capture.source, placement.active or placement.measured
    if span is None:
        return placement.moved(0, "own clock")
    if placement.zones:
        known = [other.active or other.measured for other in placements if other.known]
        zone = max(placement.zones, key=lambda zone: max(overlap_ns(span, other, zone) for other in known))
        if any(overlap_ns(span, other, zone) >= 0 for other in known):
            return placement.moved(zone, "zone by overlap").with_warning(
                "clock_zone",
                f"{source} has local times with no zone, and was given the zone in which it overlaps the other files "
                "most. State it with --timezone.",
            )
    remedy = "--timezone" if placement.zones else f"--offset {placement.name}=SECONDS"
    problem = f"{source} does not state Unix time, and only a trace beside power can show its offset."
    if any(other.measured for other in placements):
        raise TracemergeError(f"{problem} Give it with {remedy}.")
    return placement.moved(0, "own clock").with_warning("clock_unknown", f"{problem} To line it up, use {remedy}.")


def _checked(placements: Sequence[Placement], hardware: Hardware, at: int, trust_delay: bool) -> Placement:
    """Check a power file's clock against device work. Regions cannot refute it: they may end before their work."""
    power = placements[at]
    if not _is_power(power) or all(sensor.kind in ("cpu", "memory") for sensor in power.capture.sensors):
        return power
    # Files that do not overlap are never brought together, however well they would fit: a program run again fits too.
    traces = [
        number
        for number, trace in enumerate(placements)
        if len(trace.capture.work) and overlap_ns(trace.active, power.measured) >= 0
    ]
    if not traces or any(placements[number].input.offset_is_fitted for number in (at, *traces)):
        return power
    paired = regressions(placements, hardware, traces, at, 0)
    trace = max((placements[number] for number in traces), key=lambda trace: (trace.given, len(trace.capture.work)))
    return skew.checked(power, trace, paired, trust_delay) if paired else power


def _require_one_run(placements: Sequence[Placement], hardware: Hardware) -> None:
    """Refuse a trace that overlaps no power, and power that neither overlaps a trace nor continues a file."""
    powers = [at for at, placement in enumerate(placements) if _is_power(placement)]
    traces = [at for at, placement in enumerate(placements) if placement.active and at not in powers]
    if not traces or not powers:
        return

    def meets(trace: int, power: int) -> bool:
        return overlap_ns(placements[trace].active, placements[power].measured) >= 0

    def measures(at: int) -> set[int | str]:
        sensors = placements[at].capture.sensors
        return {*hardware.inventory.positions[at].values(), *(sensor.id for sensor in sensors if not sensor.devices)}

    for trace in traces:
        if not any(meets(trace, power) for power in powers):
            raise _different_runs(placements, hardware, trace, powers)
    used = [power for power in powers if any(meets(trace, power) for trace in traces)]
    for power in powers:
        if power not in used and not any(measures(power) & measures(other) for other in used):
            raise _different_runs(placements, hardware, traces[0], [power])


def _different_runs(
    placements: Sequence[Placement], hardware: Hardware, at: int, powers: Sequence[int]
) -> TracemergeError:
    trace, power = placements[at], placements[powers[0]]
    covered = "; ".join(placements[n].covers(placements[n].measured) for n in powers[:_MOST_NAMED])
    seconds = "SECONDS"
    # A meter outside the machine has a clock of its own. The machine's own sensors share the profiler's.
    if all(sensor.external for sensor in power.capture.sensors):
        scores = search(regressions(placements, hardware, [at], powers[0], 0), [(-LARGEST_SKEW_NS, LARGEST_SKEW_NS)])
        if is_conclusive(scores):
            seconds = f"{(power.offset_ns * power.given + scores[0].offset_ns) / 1e9:.3f}"
    return TracemergeError(
        f"The trace does not overlap the power readings: {trace.covers(trace.active)}; {covered}. "
        f"If they are one run and only a clock is wrong, correct it with --offset {power.name}={seconds}. {ONE_RUN}"
    )
