"""Check a power file's stated clock against the traced work. A skew is an error of that clock.

The file is moved only on clear evidence. Where the evidence is thin, it stays, with a warning or with wider bounds.
"""

from collections.abc import Sequence
from dataclasses import replace

from tracemerge import text
from tracemerge.align.clocks.evidence import LARGEST_SKEW_NS, best_near_zero, is_conclusive, is_match, search_offsets
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import OffsetRegression, OffsetScore
from tracemerge.model.errors import ONE_RUN, TracemergeError
from tracemerge.response import Response

# The stated clock needs no search if it leaves less than this share unexplained: in any case, or as a local optimum.
_CONFIRMED, _CONFIRMED_AT_OPTIMUM = 0.04, 0.2
_NOTICEABLY = 1.15  # how many times more an offset must leave unexplained to count as worse
_CLEARLY = 1.6  # how many times more the stated clock must leave unexplained than the offset that replaces it
_CLEARLY_IF_SMALL = 1.4  # the same for a small skew, under any response. Simulated loops with no skew reached 1.38
_LEAST_SKEW_S = 0.004  # the fit of energies absorbs a smaller one in the sensor's delay
_LEAST_SWINGS = 6  # to show a small skew. A few edges may just be slow ones
_USUAL_DELAY_S = 0.02  # an unknown sensor may be this late with nothing amiss


def check_stated_clock(
    power: Placement, trace: Placement, regressions: Sequence[OffsetRegression], trust_delay: bool
) -> Placement:
    """Return the power file as it is, moved, or with a warning. Only with `trust_delay` can a small skew be told."""
    stated, regression = min(((one.best_score(0), one) for one in regressions), key=lambda pair: pair[0].unexplained)
    nearby = best_near_zero(regression, _CONFIRMED)
    suspects_small_skew = trust_delay and _shows_skew(nearby, stated, regression)
    if not suspects_small_skew and _is_confirmed(stated, regression):
        return power
    scores = search_offsets(regressions, (-LARGEST_SKEW_NS, LARGEST_SKEW_NS))
    if suspects_small_skew and _is_small(nearby) and not (scores and scores[0].beats(nearby)):
        is_clear = stated.unexplained > _CLEARLY_IF_SMALL * nearby.unexplained
        return _handle_small_skew(power, trace, regression.score(0, nearby.response), nearby, is_clear)

    best = scores[0] if scores and scores[0].follows and scores[0].beats(stated) else None
    if best and _is_small(best):
        # A measured sensor is not so late. In a loop, this may be what is left of a skew beyond whole kernels.
        beyond_s = abs(best.offset_ns) / 1e9 - 2 * best.response.delay_sd_s
        if trust_delay and _is_measured(best.response) and beyond_s > 2 * _LEAST_SKEW_S:
            return _handle_small_skew(power, trace, stated, best, is_clear=False)
        # This may as well be the sensor's delay. The fit of energies refines that, within the uncertainty.
        return power.with_uncertainty(best.offset_ns / 2) if beyond_s > 0 else power
    overlaps_stated = best is not None and abs(best.offset_ns) / 1e9 < regression.activity.seconds / 2
    if not (overlaps_stated and is_conclusive(scores)):
        if best and _is_local_optimum(regression, best.response):
            return power  # it fits here too: the other place is another period, or another run, with less noise
        if best and not overlaps_stated and not is_conclusive(scores) and stated.follows and not stated.both_vary:
            return power  # steady work on steady power. Many places in another program's swings fit it by chance
        if regression.activity.margin_ns:  # the GPU may have been busy before and after the trace
            inner = OffsetRegression(regression.activity.without_margin(), regression.power).best_score(0)
            stated = min(stated, inner, key=lambda score: (score.contradicts, score.unexplained))
    if best and stated.unexplained > _CLEARLY * best.unexplained:
        is_striking = best.swings >= 8 and stated.unexplained > 2 * _CLEARLY * best.unexplained
        if is_striking or is_match(best):
            return _handle_large_skew(power, trace, stated, scores, overlaps_stated)
    if not stated.contradicts:
        return power
    return replace(power, mistimed=True).with_warning(
        "power_mismatch",
        f"The power in {power.capture.source} does not follow the work in {trace.capture.source}, which explains "
        f"{1 - stated.unexplained:.0%} of its variation. Another process may share the GPU, a clock may be far off "
        f"(see --offset), or the files are of different runs. {ONE_RUN}",
    )


def _is_measured(response: Response) -> bool:
    """Say whether a sensor's response was measured, and not only guessed."""
    return response.origin in ("measured", "calibrated")


def _small_offset_s(score: OffsetScore) -> float:
    """Return the largest offset that might be the sensor's own delay, or the error of the search."""
    response = score.response
    return max(0.03 if _is_measured(response) else 0.2, 4 * score.sd_s, response.lag_s + response.window_s / 2)


def _is_small(score: OffsetScore) -> bool:
    return abs(score.offset_ns) / 1e9 <= _small_offset_s(score)


def _is_confirmed(stated: OffsetScore, regression: OffsetRegression) -> bool:
    if stated.unexplained < _CONFIRMED:
        return True
    return stated.unexplained < _CONFIRMED_AT_OPTIMUM and _is_local_optimum(regression, stated.response)


def _is_local_optimum(regression: OffsetRegression, response: Response) -> bool:
    """Say whether no offset around the stated one fits noticeably better, and at some distance both sides fit worse."""
    stated = regression.score(0, response)
    distances_ns = [round(_small_offset_s(stated) * 1e9) * factor for factor in (1, 4, 16, 64)]
    around = [min(regression.score(side * far, response).unexplained for side in (-1, 1)) for far in distances_ns]
    none_better = min(around) * _NOTICEABLY > stated.unexplained
    return stated.beats_chance and none_better and max(around) > stated.unexplained * _NOTICEABLY


def _shows_skew(nearby: OffsetScore, stated: OffsetScore, regression: OffsetRegression) -> bool:
    """Say whether a small offset is clearly better than none, and than explaining it by another response."""
    if not (nearby.follows and nearby.swings >= _LEAST_SWINGS and nearby.beats(regression.score(0, nearby.response))):
        return False
    # With a measured response, the offset need only be about as good as another response, and is surer.
    deviations, factor = (2, 1 / _NOTICEABLY) if _is_measured(nearby.response) else (4, _CLEARLY)
    is_significant = abs(nearby.offset_ns) / 1e9 > max(deviations * nearby.sd_s, _LEAST_SKEW_S)
    return is_significant and nearby.unexplained * factor < stated.unexplained


def _handle_small_skew(
    power: Placement, trace: Placement, stated: OffsetScore, nearby: OffsetScore, is_clear: bool
) -> Placement:
    """Correct a small offset, or allow for it. Other periods of a loop are no rivals: they give the same figures."""
    finding = f"{_finding(power, trace, stated, nearby)} A clock is off, or the sensor's delay is not as assumed."
    if not _is_measured(nearby.response):
        delayed = replace(power, delay_ns=-nearby.offset_ns).with_uncertainty(nearby.sd_s * 1e9)
        if 0 < delayed.delay_ns / 1e9 < _USUAL_DELAY_S:
            return delayed
        return delayed.with_warning(
            "clock_skew",
            f"{finding} It was taken for the delay, and the file's times were kept. If it is the clock's, give it with "
            "--offset.",
        )
    if power.given or trace.given:
        remedy = "It was not moved, and the bounds are wider. Add that to --offset."
    elif is_clear:
        return _move(power, finding, nearby)
    else:  # in a fixed loop, a shift by one kernel fits about as well, and gives each kernel the next one's power
        remedy = (
            "It was not moved, as the evidence is thin, and the bounds are wider. "
            f"Choose with --offset {power.name}=SECONDS, where 0 keeps the stated clocks."
        )
    # Against thin evidence, the user's word stands.
    power = replace(power, mistimed=is_clear or not (power.given or trace.given))
    return power.with_uncertainty(nearby.offset_ns).with_warning("clock_doubt", f"{finding} {remedy}")


def _handle_large_skew(
    power: Placement, trace: Placement, stated: OffsetScore, scores: Sequence[OffsetScore], overlaps_stated: bool
) -> Placement:
    """Move the file to a far better offset if that is the only one. Refuse it if there are several, or else warn."""
    best = scores[0]
    finding = _finding(power, trace, stated, best)
    # A plain burst matches any other of its length, so it counts only where it overlaps the stated one.
    may_move = is_match(best) and (best.swings >= 6 or overlaps_stated) and not power.given and not trace.given
    if may_move and is_conclusive(scores):
        return _move(power, finding, best)
    remedy = f"Choose with --offset {power.name}=SECONDS, where 0 keeps the stated clocks."
    if may_move and stated.both_vary:
        raise TracemergeError(f"{finding} Other offsets fit as well, as with a periodic program. {remedy}")
    message = f"{finding} It was not moved, and the bounds are wide. {remedy}"
    return replace(power, mistimed=True).with_warning("clock_doubt", message)


def _finding(power: Placement, trace: Placement, stated: OffsetScore, best: OffsetScore) -> str:
    return (
        f"At their stated clocks, {trace.capture.source} explains {1 - stated.unexplained:.0%} of the variation in "
        f"{power.capture.source}; with {best.offset_ns / 1e9:+.3f} s added to the latter, {1 - best.unexplained:.0%}."
    )


def _move(power: Placement, finding: str, best: OffsetScore) -> Placement:
    return power.with_offset(best.offset_ns, "correlation", best.sd_s * 1e9).with_warning(
        "clock_skew",
        f"{finding} It was moved by that, to within {text.seconds(2 * best.sd_s)}. Synchronise the clocks, or keep "
        f"the stated ones with --offset {power.name}=0.",
    )
