"""Check a stated clock against the power. It moves only on clear evidence."""

from collections.abc import Sequence

from tracemerge.align.clocks.evidence import LARGEST_SKEW_NS, is_conclusive, is_match
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import Fit, Pairing, best_at, search
from tracemerge.model import text
from tracemerge.model.errors import ONE_RUN, TracemergeError

_CONFIRMED = 0.04  # an unexplained share that needs no search
_CLEAR = 1.6  # how many times more the stated clock must leave unexplained than the offset that replaces it


def checked(power: Placement, trace: Placement, pairings: Sequence[Pairing]) -> Placement:
    stated = min((best_at(pairing, 0) for pairing in pairings), key=lambda fit: fit.unexplained)
    if stated.unexplained < _CONFIRMED:
        return power
    fits = search(pairings, [(-LARGEST_SKEW_NS, LARGEST_SKEW_NS)])
    best = fits[0] if fits and fits[0].follows and fits[0].beats(stated) else None
    if best and abs(best.offset_ns) <= _least_skew_s(best) * 1e9:
        return power.widened(best.offset_ns / 2)  # this may as well be the sensor's delay, which the fit refines
    if best and is_match(best) and stated.unexplained > _CLEAR * best.unexplained:
        return _skewed(power, trace, stated, fits, pairings[0].activity.seconds)
    if not stated.contradicts:
        return power
    return power.noting(
        "power_mismatch",
        f"The power in {power.capture.source} does not follow the work in {trace.capture.source}, which explains "
        f"{1 - stated.unexplained:.0%} of its variation. Another process may share the GPU, a clock may be far off "
        f"(see --offset), or the files are of different runs. {ONE_RUN}",
    )


def _least_skew_s(fit: Fit) -> float:
    response = fit.response
    floor = 0.03 if response.origin in ("measured", "calibrated") else 0.2
    return max(floor, 4 * fit.sd_s, response.lag_s + response.window_s / 2)


def _skewed(power: Placement, trace: Placement, stated: Fit, fits: Sequence[Fit], traced_s: float) -> Placement:
    best = fits[0]
    seconds = best.offset_ns / 1e9
    finding = (
        f"At their stated clocks, {trace.capture.source} explains {1 - stated.unexplained:.0%} of the variation in "
        f"{power.capture.source}; with {seconds:+.3f} s added to the latter, {1 - best.unexplained:.0%}."
    )
    # A plain burst matches any other of its length, so it counts only where it overlaps the stated one.
    distinctive = best.swings >= 12 or abs(seconds) < traced_s / 3
    if is_conclusive(fits) and distinctive and not power.given and not trace.given:
        return power.moved(best.offset_ns, "correlation", best.sd_s * 1e9).noting(
            "clock_skew",
            f"{finding} It was moved by that, to within {text.seconds(2 * best.sd_s)}. Synchronise the clocks, or keep "
            f"the stated ones with --offset {power.name}=0.",
        )
    remedy = f"Choose with --offset {power.name}=SECONDS, where 0 keeps the stated clocks."
    if stated.contradicts and not power.given and not trace.given and best.swings >= 12:
        raise TracemergeError(f"{finding} Other offsets fit as well, as with a periodic program. {remedy}")
    return power.noting(
        "clock_doubt", f"{finding} It was not moved, and the bounds assume that this is right. {remedy}"
    )
