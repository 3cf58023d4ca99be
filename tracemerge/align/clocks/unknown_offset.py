"""Find a missing zone or epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemerge import text
from tracemerge.align.clocks.evidence import (
    LARGEST_SKEW_NS,
    Hardware,
    best_at,
    is_conclusive,
    is_match,
    regressions,
    search,
)
from tracemerge.align.clocks.placement import Placement, zone_name
from tracemerge.align.correlation import OffsetRegression, OffsetScore
from tracemerge.model.capture import Span, overlap_ns
from tracemerge.model.errors import ONE_RUN, TracemergeError

_SPANS_SD_S = 0.02  # a region's edges are not those of the work in it


@dataclass(frozen=True)
class OffsetSearch:
    """Files on one unknown clock, and the known files that can place them."""

    placements: Sequence[Placement]
    hardware: Hardware
    unplaced: Sequence[int]
    traces: Sequence[int]
    powers: Sequence[int]

    @property
    def sign(self) -> int:
        """Fits move the power, and a lost trace moves the other way."""
        return 1 if self.powers[0] in self.unplaced else -1

    @property
    def file(self) -> Placement:
        return self.placements[self.powers[0] if self.sign > 0 else self.traces[0]]

    @property
    def spans(self) -> str:
        trace, power = self.placements[self.traces[0]], self.placements[self.powers[0]]
        return f"{trace.covers(trace.active)}; {power.covers(power.measured)}"

    def regressions(self, offset_ns: int | None) -> list[OffsetRegression]:
        near = None if offset_ns is None else self.sign * offset_ns
        return [one for at in self.powers for one in regressions(self.placements, self.hardware, self.traces, at, near)]

    def coverage(self, offset_ns: int) -> float:
        """Return the largest share of a trace that has power, or negative if none overlaps."""
        return max(
            _share(self.placements[trace].active, self.placements[power].measured, -self.sign * offset_ns)
            for trace in self.traces
            for power in self.powers
        )


def _share(active: Span | None, measured: Span | None, shift_ns: int) -> float:
    return overlap_ns(active, measured, shift_ns) / (active[1] - active[0] + 1) if active else -1


def find_epoch(unknown: OffsetSearch) -> list[Placement]:
    file, paired = unknown.file, unknown.regressions(None)
    scores = search(paired)
    if not is_conclusive(scores):
        offsets = [f"{unknown.sign * score.offset_ns / 1e9:.3f}" for score in scores[:3] if score.follows]
        cause = (
            f"its activity fits several offsets, as a periodic program does ({', '.join(offsets)})"
            if len(offsets) > 1 and is_match(scores[0])
            else "the power does not follow the trace closely enough at any offset"
        )
        trace = unknown.placements[unknown.traces[0]]
        raise TracemergeError(
            f"{file.capture.source} does not say when its clock began, and {cause}. {unknown.spans}. Give the seconds "
            f"to add to its times with --offset {file.name}=SECONDS; the trace's activity begins at "
            f"{(trace.active or (0,))[0] / 1e9:.3f} s. {file.capture.clock.remedy or ONE_RUN}"
        )
    offset_ns = unknown.sign * scores[0].offset_ns
    sd_s = scores[0].sd_s + _SPANS_SD_S * (not paired[0].activity.is_work)
    message = (
        f"{file.capture.source} does not say when its clock began. It was placed, to within {text.seconds(2 * sd_s)}, "
        f"where the trace explains {1 - scores[0].unexplained:.0%} of the power's variation. Another run of the same "
        f"program would fit too. To place it yourself, use --offset {file.name}={offset_ns / 1e9:.3f}. "
        f"{file.capture.clock.remedy}"
    ).rstrip()
    return [
        unknown.placements[at].moved(offset_ns, "correlation", sd_s * 1e9).with_warning("clock_found", message)
        for at in unknown.unplaced
    ]


def find_zone(unknown: OffsetSearch) -> list[Placement]:
    file = unknown.file
    coverage = {zone: share for zone in file.zones if (share := unknown.coverage(zone)) >= 0}
    if not coverage:
        raise TracemergeError(f"The trace and the power overlap in no time zone: {unknown.spans}. {ONE_RUN}")
    scores = _zone_scores(unknown, list(coverage))
    best = min(scores, key=lambda zone: scores[zone].unexplained, default=None)
    whole = list(coverage) if len(coverage) == 1 else [zone for zone, share in coverage.items() if share > 0.99]
    if best is not None and scores[best].follows and all(scores[best].beats(scores[z]) for z in scores if z != best):
        return [unknown.placements[at].moved(best, "zone by correlation") for at in unknown.unplaced]
    if len(whole) != 1 or (whole[0] in scores and scores[whole[0]].contradicts):
        raise TracemergeError(
            f"{file.capture.source} has local times with no zone, and the power singles out none of those in which it "
            f"overlaps the other files ({', '.join(map(zone_name, sorted(coverage, reverse=True)))}): "
            f"{unknown.spans}. Give the zone with --timezone. {ONE_RUN}"
        )
    message = (
        f"{file.capture.source} has local times with no zone. They were read as UTC{zone_name(whole[0])}, in which the "
        f"files overlap, but the power cannot confirm it. If that is right, say --timezone {zone_name(whole[0])}."
    )
    placed = (unknown.placements[at].moved(whole[0], "zone by overlap") for at in unknown.unplaced)
    return [placement.with_warning("clock_zone", message) for placement in placed]


def _zone_scores(unknown: OffsetSearch, zones: Sequence[int]) -> dict[int, OffsetScore]:
    """Return the fit in each zone; or, if none is good, the best that a skew within it would give."""
    paired = {zone: found for zone in zones if (found := unknown.regressions(zone))}
    scores = {
        zone: min((best_at(one, unknown.sign * zone) for one in found), key=lambda score: score.unexplained)
        for zone, found in paired.items()
    }
    if not any(map(is_match, scores.values())):
        for zone, found in paired.items():
            centre = unknown.sign * zone
            skewed = search(found, [(centre - LARGEST_SKEW_NS, centre + LARGEST_SKEW_NS)])
            if is_conclusive(skewed):
                scores[zone] = skewed[0]
    return scores
