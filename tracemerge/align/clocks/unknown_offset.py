"""Place the files that give no time zone, or do not say when their clock began, by where power follows work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracemerge import text
from tracemerge.align.clocks.evidence import (
    LARGEST_SKEW_NS,
    Hardware,
    is_conclusive,
    is_match,
    regressions_for,
    search_offsets,
)
from tracemerge.align.clocks.placement import Placement, zone_name
from tracemerge.align.correlation import OffsetRegression, OffsetScore, best_of
from tracemerge.model import folds
from tracemerge.model.capture import Span, overlap_ns
from tracemerge.model.errors import ONE_RUN, TracemergeError

_OVERLAP_NS = 300 * 10**9  # of stretches: the most of a trace that is compared with readings at 10 Hz
_RANGES_SD_S = 0.02  # of an offset that rests on ranges, whose edges are not those of the work in them
_LEAST_ZONE_STEP_NS = 15 * 60 * 10**9
_AS_MUCH = 0.99  # a zone in which a file overlaps this share as much as in the best may just as well be its own


def place_unknown_clocks(placements: Sequence[Placement], hardware: Hardware) -> list[Placement]:
    """Place every file that is not `known`, or raise. Each that is placed may help to place the next."""
    placed = _with_reference_clock(placements)
    while groups := _unplaced_by_clock(placed):
        searches = (search for group in groups if (search := _search_for(group, placed, hardware)))
        if search := next(searches, None):
            group, answers = search.unplaced, _find_zone(search) if search.file.zones else _find_epoch(search)
        else:
            group, answers = groups[0], [_place_without_evidence(placed[file], placed) for file in groups[0]]
        for file, answer in zip(group, answers, strict=True):
            placed[file] = answer
    return placed


def _unplaced_by_clock(placements: Sequence[Placement]) -> list[list[int]]:
    """Group the files of unknown offset by clock: a host has one boot time, but each file its own zero or zone."""
    groups: dict[str | int, list[int]] = {}
    for file, placement in enumerate(placements):
        if not placement.known:
            kind = placement.capture.clock.kind
            groups.setdefault(kind if kind in ("boottime", "monotonic") else file, []).append(file)
    return list(groups.values())


def _with_reference_clock(placements: Sequence[Placement]) -> list[Placement]:
    """Where no file states Unix time, take a clock as it is for the common one: local time, or the fullest trace's."""
    placed = list(placements)
    if any(one.known and (one.capture.clock.kind == "unix" or not one.given) for one in placed):
        return placed
    groups = _unplaced_by_clock(placed)
    if any(one.known for one in placed):  # only by --offset, which then leads onto the other files' clock
        reference = [file for group in groups for file in group]
    elif any(one.zones for one in placed):
        reference = [file for file, one in enumerate(placed) if one.zones]
    else:
        reference = max(groups, key=lambda group: sum(len(placed[file].capture.work) for file in group), default=[])
    for file in reference:
        one = placed[file]
        placed[file] = one.with_offset(one.zones[0] if one.zones else 0, "given" if one.given else "own clock")
    return placed


@dataclass(frozen=True)
class _Search:
    """The files on one unknown clock, and the traces and power files whose comparison can place them.

    Either the traces or the power files are the unplaced ones. Offsets here are those to add to the unplaced files.
    """

    placements: Sequence[Placement]
    hardware: Hardware
    unplaced: Sequence[int]
    traces: Sequence[int]
    powers: Sequence[int]

    @property
    def sign(self) -> int:
        """What converts to and from a regression's offsets. Those are added to the power, so for a trace it is -1."""
        return 1 if self.powers[0] in self.unplaced else -1

    @property
    def file(self) -> Placement:
        """The unplaced file that messages name."""
        return self.placements[self.powers[0] if self.sign > 0 else self.traces[0]]

    def describe_spans(self) -> str:
        trace, power = self.placements[self.traces[0]], self.placements[self.powers[0]]
        return f"{trace.describe(trace.active)}; {power.describe(power.measured)}"

    def regressions(self, offset_ns: int | None, stretch: Span | None = None) -> list[OffsetRegression]:
        """Pair the work with the sensors, around an offset or in a stretch of the readings if one is given."""
        near_ns = None if offset_ns is None else self.sign * offset_ns
        return [
            regression
            for file in self.powers
            for regression in regressions_for(self.placements, self.hardware, self.traces, file, near_ns, stretch)
        ]

    def scores_anywhere(self) -> list[OffsetScore]:
        """Search all offsets, the best first. A long recording is searched in stretches that overlap."""
        powers = [self.placements[file] for file in self.powers]
        folded = sum(int(one.capture.folds.stored["count"].sum()) for one in powers if one.capture.folds)
        if not folded:
            return search_offsets(self.regressions(None))
        spans = np.array([one.measured for one in powers])
        length_ns = int(np.ptp(spans)) // (folded // folds.MOST_READINGS + 1) + 1
        found: list[OffsetScore] = []
        for since in range(int(spans.min()), int(spans.max()), length_ns):
            found += search_offsets(self.regressions(None, (since - _OVERLAP_NS, since + length_ns)))
        found.sort(key=lambda score: score.unexplained)
        # Two stretches may each find the best offset.
        rivals = [one for one in found[1:] if abs(one.offset_ns - found[0].offset_ns) / 1e9 > 3 * found[0].sd_s + 0.01]
        return found[:1] + rivals

    def coverage(self, offset_ns: int) -> float:
        """Return the largest share of a trace that has power at this offset. It is negative if none overlaps."""
        spans = [span for file in self.traces if (span := self.placements[file].active)]
        return max(
            overlap_ns(span, self.placements[power].measured, -self.sign * offset_ns) / (span[1] - span[0] + 1)
            for span in spans
            for power in self.powers
        )

    def spare_ns(self) -> int:
        """Return how much longer the longest file of power is than the longest trace."""
        traces = (self.placements[file].active for file in self.traces)
        powers = (self.placements[file].measured for file in self.powers)
        longest = [max(end - start for start, end in filter(None, spans)) for spans in (traces, powers)]
        return longest[1] - longest[0]

    def unplaced_files(self) -> list[Placement]:
        return [self.placements[file] for file in self.unplaced]


def _search_for(unplaced: Sequence[int], placements: Sequence[Placement], hardware: Hardware) -> _Search | None:
    """Set unplaced power against known traces, or unplaced traces against known power. None if neither is there."""
    known = [file for file, placement in enumerate(placements) if placement.known]
    searches = []
    for trace_side, power_side in ((known, unplaced), (unplaced, known)):
        traces = [file for file in trace_side if len(placements[file].capture.work)]
        traces = traces or [file for file in trace_side if placements[file].active]
        powers = [file for file in power_side if placements[file].measured]
        if traces and powers:
            searches.append(_Search(placements, hardware, unplaced, traces, powers))
    return max(searches, key=lambda search: len(placements[search.traces[0]].capture.work), default=None)


def _place_without_evidence(placement: Placement, placements: Sequence[Placement]) -> Placement:
    """Place or refuse a file that has nothing to be correlated with."""
    source, span = placement.capture.source, placement.active or placement.measured
    if span is None:
        return placement.with_offset(0, "own clock")
    if placement.zones:
        known_spans = [other.active or other.measured for other in placements if other.known]
        overlaps = {zone: max(overlap_ns(span, other, zone) for other in known_spans) for zone in placement.zones}
        zone = max(overlaps, key=lambda zone: overlaps[zone])
        rivals = [other for other in overlaps if other != zone and overlaps[other] >= _AS_MUCH * overlaps[zone]]
        if overlaps[zone] >= 0 and not (rivals and any(other.measured for other in placements)):
            return placement.with_offset(zone, "zone by overlap").with_warning(
                "clock_zone",
                f"{source} has local times with no zone, and was given the zone in which it overlaps the other files "
                "most. State it with --timezone.",
            )
    remedy = "--timezone" if placement.zones else f"--offset {placement.name}=SECONDS"
    problem = f"{source} does not state Unix time, and only a trace beside power can show its offset."
    if any(other.measured for other in placements):  # the energies would depend on a guess
        raise TracemergeError(f"{problem} Give it with {remedy}.")
    return placement.with_offset(0, "own clock").with_warning(
        "clock_unknown", f"{problem} To line it up, use {remedy}."
    )


def _find_epoch(search: _Search) -> list[Placement]:
    """Place a clock that may have begun at any time, at the one offset where the power clearly follows the work."""
    file, scores = search.file, search.scores_anywhere()
    if not is_conclusive(scores):
        offsets = [f"{search.sign * score.offset_ns / 1e9:.3f}" for score in scores[:3] if score.follows]
        cause = "the power does not follow the trace closely enough at any offset"
        if len(offsets) > 1 and is_match(scores[0]):
            cause = f"its activity fits several offsets, as a periodic program does ({', '.join(offsets)})"
        start_ns, _ = search.placements[search.traces[0]].active or (0, 0)
        raise TracemergeError(
            f"{file.capture.source} does not say when its clock began, and {cause}. {search.describe_spans()}. Give "
            f"the seconds to add to its times with --offset {file.name}=SECONDS; the trace's activity begins at "
            f"{start_ns / 1e9:.3f} s. {file.capture.clock.remedy or ONE_RUN}"
        )
    offset_ns = search.sign * scores[0].offset_ns
    has_work = any(len(search.placements[trace].capture.work) for trace in search.traces)
    sd_s = scores[0].sd_s + (0 if has_work else _RANGES_SD_S)
    message = (
        f"{file.capture.source} does not say when its clock began. It was placed, to within {text.seconds(2 * sd_s)}, "
        f"where the trace explains {1 - scores[0].unexplained:.0%} of the power's variation. Another run of the same "
        f"program would fit too. To place it yourself, use --offset {file.name}={offset_ns / 1e9:.3f}. "
        f"{file.capture.clock.remedy}"
    ).rstrip()
    placed = (one.with_offset(offset_ns, "correlation", sd_s * 1e9) for one in search.unplaced_files())
    return [one.with_warning("clock_found", message) for one in placed]


def _find_zone(search: _Search) -> list[Placement]:
    """Choose the zone in which the power clearly follows the work, or else the only one in which it covers the work."""
    source = search.file.capture.source
    coverage = {zone: share for zone in search.file.zones if (share := search.coverage(zone)) >= 0}
    if not coverage:
        raise TracemergeError(f"The trace and the power overlap in no time zone: {search.describe_spans()}. {ONE_RUN}")
    scores = _score_zones(search, list(coverage))
    best = min(scores, key=lambda zone: scores[zone].unexplained, default=None)
    if best is not None and scores[best].follows and all(scores[best].beats(scores[z]) for z in scores if z != best):
        return [one.with_offset(best, "zone by correlation") for one in search.unplaced_files()]
    covering = list(coverage) if len(coverage) == 1 else [zone for zone, share in coverage.items() if share > _AS_MUCH]
    # A log that was stopped early covers a short trace in part in its own zone, and whole in an earlier one.
    if len(coverage) > 1 and search.spare_ns() > _LEAST_ZONE_STEP_NS:
        covering = list(coverage)
    if len(covering) != 1 or (covering[0] in scores and scores[covering[0]].contradicts):
        raise TracemergeError(
            f"{source} has local times with no zone, and the power singles out none of those in which it "
            f"overlaps the other files ({', '.join(map(zone_name, sorted(coverage, reverse=True)))}): "
            f"{search.describe_spans()}. Give the zone with --timezone. {ONE_RUN}"
        )
    (zone,) = covering
    message = (
        f"{source} has local times with no zone. They were read as UTC{zone_name(zone)}, in which the "
        f"files overlap, but the power cannot confirm it. If that is right, say --timezone {zone_name(zone)}."
    )
    placed = (one.with_offset(zone, "zone by overlap") for one in search.unplaced_files())
    return [one.with_warning("clock_zone", message) for one in placed]


def _score_zones(search: _Search, zones: Sequence[int]) -> dict[int, OffsetScore]:
    """Score the fit in each zone. If none is a match, the clock may be skewed too, so each gets its best skew."""
    regressions = {zone: own for zone in zones if (own := search.regressions(zone))}
    scores = {zone: best_of(one.best_score(search.sign * zone) for one in own) for zone, own in regressions.items()}
    if not any(map(is_match, scores.values())):
        for zone, own in regressions.items():
            centre_ns = search.sign * zone
            skewed = search_offsets(own, (centre_ns - LARGEST_SKEW_NS, centre_ns + LARGEST_SKEW_NS))
            if is_conclusive(skewed):
                scores[zone] = skewed[0]
    return scores
