"""Check a stated clock against the power. It moves only on clear evidence."""

from collections.abc import Sequence
from dataclasses import replace

from tracemerge import text
from tracemerge.align.clocks.evidence import LARGEST_SKEW_NS, best_at, is_conclusive, is_match, nearby, search
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import OffsetRegression, OffsetScore
from tracemerge.model.errors import ONE_RUN, TracemergeError
from tracemerge.response import Response

_CONFIRMED = 0.04  # an unexplained share that needs no search
_SHARP = 0.2  # nor does this one, where the offsets around it fit worse
_PEAK = 1.15
_USUAL_DELAY_S = 0.02  # an unknown sensor may be this late with nothing amiss
_LEAST_S, _LEAST_SWINGS = 0.004, 6  # of a small skew. The fit takes less for the delay; few edges may be slow ones
_CLEAR = 1.6  # how many times more the stated clock must leave unexplained than the offset that replaces it
_CLEAR_SMALL = 1.4  # the same for a small skew, under any response. Simulated loops with no skew reached 1.38


def checked(
    power: Placement, trace: Placement, regressions: Sequence[OffsetRegression], trust_delay: bool
) -> Placement:
    """Move the power, warn, or leave it. A small skew can be told only if the sensor's assumed delay is trusted."""
    stated, regression = min(((best_at(one, 0), one) for one in regressions), key=lambda entry: entry[0].unexplained)
    close = nearby(regression, _CONFIRMED)
    slight = trust_delay and _is_skew(close, stated, regression)
    if not slight and (
        stated.unexplained < _CONFIRMED or (stated.unexplained < _SHARP and _is_peak(regression, stated.response))
    ):
        return power
    scores = search(regressions, [(-LARGEST_SKEW_NS, LARGEST_SKEW_NS)])
    if slight and abs(close.offset_ns) / 1e9 <= _least_skew_s(close) and not (scores and scores[0].beats(close)):
        clear = stated.unexplained > _CLEAR_SMALL * close.unexplained
        return _slightly_skewed(power, trace, regression.at(0, close.response), close, clear)
    best = scores[0] if scores and scores[0].follows and scores[0].beats(stated) else None
    if best and (apart_s := abs(best.offset_ns) / 1e9) <= _least_skew_s(best):
        # This may as well be the sensor's delay. The fit of the energies refines that within its uncertainty.
        return power.widened(best.offset_ns / 2) if apart_s > 2 * best.response.delay_sd_s else power
    near = best is not None and abs(best.offset_ns) / 1e9 < regression.activity.seconds / 2
    if not (near and is_conclusive(scores)):
        if best and _is_peak(regression, best.response):
            return power  # it fits here too: the other place is another period, or another run, with less noise
        if regression.activity.margin_ns:
            stated = min(
                stated, best_at(OffsetRegression(regression.activity.tight, regression.power), 0), key=_badness
            )
    if best and stated.unexplained > _CLEAR * best.unexplained:
        striking = best.swings >= 8 and stated.unexplained > 2 * _CLEAR * best.unexplained
        if striking or is_match(best):
            return _skewed(power, trace, stated, scores, near)
    if not stated.contradicts:
        return power
    return power.with_warning(
        "power_mismatch",
        f"The power in {power.capture.source} does not follow the work in {trace.capture.source}, which explains "
        f"{1 - stated.unexplained:.0%} of its variation. Another process may share the GPU, a clock may be far off "
        f"(see --offset), or the files are of different runs. {ONE_RUN}",
    )


def _is_skew(close: OffsetScore, stated: OffsetScore, regression: OffsetRegression) -> bool:
    """Whether a small offset is clearly better than none, and than another response of the sensor."""
    if not (close.follows and close.swings >= _LEAST_SWINGS and close.beats(regression.at(0, close.response))):
        return False
    sds, margin = (2, 1 / _PEAK) if _is_known(close.response) else (4, _CLEAR)
    return (
        abs(close.offset_ns) / 1e9 > max(sds * close.sd_s, _LEAST_S) and close.unexplained * margin < stated.unexplained
    )


def _is_known(response: Response) -> bool:
    return response.origin in ("measured", "calibrated")


def _finding(power: Placement, trace: Placement, stated: OffsetScore, best: OffsetScore) -> str:
    return (
        f"At their stated clocks, {trace.capture.source} explains {1 - stated.unexplained:.0%} of the variation in "
        f"{power.capture.source}; with {best.offset_ns / 1e9:+.3f} s added to the latter, {1 - best.unexplained:.0%}."
    )


def _moved(power: Placement, finding: str, best: OffsetScore) -> Placement:
    return power.moved(best.offset_ns, "correlation", best.sd_s * 1e9).with_warning(
        "clock_skew",
        f"{finding} It was moved by that, to within {text.seconds(2 * best.sd_s)}. Synchronise the clocks, or keep "
        f"the stated ones with --offset {power.name}=0.",
    )


def _slightly_skewed(
    power: Placement, trace: Placement, stated: OffsetScore, close: OffsetScore, clear: bool
) -> Placement:
    """Correct a small offset. A periodic program's other periods would give its kernels the same readings."""
    finding = f"{_finding(power, trace, stated, close)} A clock is off, or the sensor's delay is not as assumed."
    if not _is_known(close.response):
        remedy = (
            "It was taken for the delay, and the file's times were kept. If it is the clock's, give it with --offset."
        )
        delayed = replace(power, delay_ns=-close.offset_ns).widened(close.sd_s * 1e9)
        usual = 0 < delayed.delay_ns / 1e9 < _USUAL_DELAY_S
        return delayed if usual else delayed.with_warning("clock_skew", f"{finding} {remedy}")
    if power.given or trace.given:
        remedy = "It was not moved, and the bounds are wider. Add that to --offset."
    elif clear:
        return _moved(power, finding, close)
    else:  # in a fixed loop, a shift by one kernel fits about as well, and gives each kernel the next one's power
        remedy = (
            "It was not moved, as the evidence is thin, and the bounds assume that this is right. "
            f"Choose with --offset {power.name}=SECONDS, where 0 keeps the stated clocks."
        )
    return power.widened(close.offset_ns).with_warning("clock_doubt", f"{finding} {remedy}")


def _badness(score: OffsetScore) -> tuple[bool, float]:
    return score.contradicts, score.unexplained


def _least_skew_s(score: OffsetScore) -> float:
    response = score.response
    floor = 0.03 if _is_known(response) else 0.2
    return max(floor, 4 * score.sd_s, response.lag_s + response.window_s / 2)


def _is_peak(regression: OffsetRegression, response: Response) -> bool:
    """Whether the stated offset fits better than those around it."""
    stated = regression.at(0, response)
    steps = [round(_least_skew_s(stated) * 1e9) * 4**n for n in range(4)]
    beside = [min(regression.at(way * step, response).unexplained for way in (-1, 1)) for step in steps]
    return stated.is_evidence and min(beside) * _PEAK > stated.unexplained and max(beside) > stated.unexplained * _PEAK


def _skewed(
    power: Placement, trace: Placement, stated: OffsetScore, scores: Sequence[OffsetScore], near: bool
) -> Placement:
    best = scores[0]
    finding = _finding(power, trace, stated, best)
    # A plain burst matches any other of its length, so it counts only where it overlaps the stated one.
    movable = is_match(best) and (best.swings >= 6 or near) and not power.given and not trace.given
    if movable and is_conclusive(scores):
        return _moved(power, finding, best)
    remedy = f"Choose with --offset {power.name}=SECONDS, where 0 keeps the stated clocks."
    if movable and stated.both_vary:
        raise TracemergeError(f"{finding} Other offsets fit as well, as with a periodic program. {remedy}")
    return power.with_warning(
        "clock_doubt", f"{finding} It was not moved, and the bounds assume that this is right. {remedy}"
    )
