"""Find how far a log's clock is from the power's, at each moment of the run.

Each stretch of the log is correlated with the power at many lags, and the best path through those lags is found by
dynamic programming. Small changes of lag cost little and jumps cost much, so one search finds a constant offset, a
drift and a clock that was set during the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.serving import parameters
from tracemerge.serving.check.pattern import (
    STRETCH_STEPS,
    Agreement,
    Pattern,
    Readings,
    blocks_of,
    correlations,
    grain_of,
)


@dataclass(frozen=True)
class Skew:
    """How far one file's clock is off."""

    origin_ns: int
    times: Floats  # of the log, in seconds from the origin
    offsets_s: Floats  # what to add to each of them
    # A skew that is not large may as well be the way from the GPU to the client, or a prompt's place in its step.
    is_large: bool = False

    def at(self, times: Floats) -> Floats:
        return np.asarray(np.interp(times, self.times, self.offsets_s))

    def correct_times(self, log: pd.DataFrame) -> pd.DataFrame:
        """Move the times of the file's requests."""
        start, end = ((log[edge].to_numpy() - self.origin_ns) / 1e9 for edge in ("start_ns", "end_ns"))
        first = start + log.first_token_s.to_numpy()
        start_ns, end_ns = (
            log[edge] + (self.at(at) * 1e9).astype(np.int64) for edge, at in (("start_ns", start), ("end_ns", end))
        )
        first_token_s = np.maximum(log.first_token_s + self.at(first) - self.at(start), 0)
        return log.assign(start_ns=start_ns, end_ns=np.maximum(end_ns, start_ns + 1000), first_token_s=first_token_s)


def find_skew(pattern: Pattern, sensors: Sequence[Readings]) -> Skew | None:
    """Search for the offsets of one file's requests. Return them only if they clearly explain more than none."""
    traffic = pattern.traffic
    sensors, grain_s = [one.for_traffic(traffic) for one in sensors], grain_of(traffic, sensors)
    skew, delay_sd_s = _best_path(pattern, sensors, grain_s), max(one.response.delay_sd_s for one in sensors)
    if np.mean(np.abs(skew.offsets_s) > parameters.LEAST_SKEW_GRAINS * grain_s + delay_sd_s) < parameters.NOTABLE:
        return None
    stated, moved = ([Agreement() for _ in sensors] for _ in range(2))
    for block in blocks_of(traffic, grain_s):
        for readings, before, after in zip(sensors, stated, moved, strict=True):
            terms = pattern.seen(block, readings.response)
            before.add(block, terms, *readings.on_grid(block.middles, block.step_s))
            after.add(block, terms, *readings.on_grid(block.middles + skew.at(block.middles), block.step_s))
    guessed_s = np.mean((traffic.first - traffic.ready) * ~traffic.streamed)
    is_large = bool(np.abs(skew.offsets_s).mean() > parameters.LARGE_SKEW_GRAINS * (grain_s + guessed_s) + delay_sd_s)
    found = any(_is_match(*pair, parameters.KEPT_ENERGY[is_large]) for pair in zip(stated, moved, strict=True))
    better = sum(one.explained for one in moved) > parameters.BETTER_CLOCK * sum(one.explained for one in stated)
    return replace(skew, is_large=is_large) if found and better else None


def _is_match(stated: Agreement, moved: Agreement, kept: float) -> bool:
    """Test a sensor at the offsets found. The search tried thousands, so chance reaches further than at one.

    A periodic load also fits a period earlier or later. But one of its ends then lies on idle power, or on no readings,
    so that less than the share `kept` of its energy is left.
    """
    few_or_like = moved.stretches < parameters.LEAST_STRETCHES or moved.sds > parameters.FOLLOWS_SDS
    closely = few_or_like and moved.follows and 1 - moved.explained < (1 - stated.explained) / 3
    return (moved.sds > parameters.MOVED_SDS or closely) and moved.energy_j > kept * stated.energy_j


def _best_path(pattern: Pattern, sensors: Sequence[Readings], grain_s: float) -> Skew:
    """Follow the offset from block to block, each searched around where the last one ended."""
    reach, times, offsets_s = parameters.SEARCHED_STEPS, list[Floats](), [np.zeros(1)]
    for block in blocks_of(pattern.traffic, grain_s):
        offset_s = offsets_s[-1][-1]
        each = (correlations(pattern, one, block, offset_s, reach) for one in sensors)
        scores = np.asarray(sum(np.maximum(found, 0) ** 2 for found in each))
        lags = _viterbi(scores / max(np.max(scores), 1), is_first=not times) - reach
        firsts = np.arange(len(lags)) * STRETCH_STEPS
        times.append(block.start_s + (firsts + np.minimum(firsts + STRETCH_STEPS, block.steps)) / 2 * block.step_s)
        offsets_s.append(offset_s + lags * block.step_s)
    return Skew(pattern.traffic.origin_ns, np.concatenate(times), np.concatenate(offsets_s[1:]))


def _viterbi(scores: Floats, is_first: bool) -> Ints:
    """Choose a lag for each stretch, starting from the middle one, for the most score less the cost of changes."""
    lags, most = np.arange(scores.shape[1]), parameters.DRIFT_STEPS
    # In a periodic load many lags fit alike, of which the least is the likeliest.
    distance = np.abs(lags - len(lags) // 2)
    start_cost = parameters.FIRST_OFFSET_COST if is_first else parameters.JUMP_COST
    totals = [scores[0] - start_cost * distance / (distance + STRETCH_STEPS / 10)]
    for row in scores[1:]:
        last = totals[-1]
        best = np.maximum(last, last.max() - parameters.JUMP_COST)
        for change in range(1, most + 1):
            np.maximum(best[change:], last[:-change] - parameters.DRIFT_COST * change, out=best[change:])
            np.maximum(best[:-change], last[change:] - parameters.DRIFT_COST * change, out=best[:-change])
        totals.append(best + row)
    path = [int(np.argmax(totals[-1]))]
    for total in totals[-2::-1]:
        changes = np.abs(lags - path[-1])
        costs = np.where(changes <= most, parameters.DRIFT_COST * changes, parameters.JUMP_COST)
        path.append(int(np.argmax(total - costs)))
    return np.array(path[::-1])
