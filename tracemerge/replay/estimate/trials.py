"""Turn each trial's bursts into the power of the launch that it repeated.

A repeat that takes as long as the original is believed. A faster one was spared some work, usually by a warm cache.
If a cold burst then takes longer, the original's energy lies between the two as its duration does. What is left of the
difference widens the error, and past a limit the trial is rejected.
"""

import numpy as np
import pandas as pd

from tracemerge.attribute.fit.parameters import CLOCK_EXPONENT, CLOCK_EXPONENT_SD
from tracemerge.model.columns.tables import NONE, Ints
from tracemerge.model.replay import SITE, Replay
from tracemerge.replay.estimate import parameters

WAY = ["cold", "with_previous", "reset"]  # the columns of a trial that say how it was made


def find_sites(trials: pd.DataFrame, sites: pd.DataFrame) -> Ints:
    """Find each trial's row of `sites`: the one with most time of those that share the most of its predecessors."""
    found = np.full(len(trials), NONE)
    numbered = sites.assign(site=np.arange(len(sites))).sort_values("time_s", ascending=False, kind="stable")
    for keys in (SITE[:1], SITE[:2], SITE):
        matched = trials[keys].merge(numbered.drop_duplicates(keys), how="left", on=keys).site.to_numpy(float)
        found = np.where(np.isnan(matched), found, matched).astype(np.int64)
    return found


def clock_ratio(replay: Replay) -> float:
    """Divide the program's own clock by that of the bursts, which are too short for the power cap to lower it."""
    ratio = replay.clock_hz / replay.burst_clock_hz if replay.burst_clock_hz > 0 else np.nan
    return min(float(ratio), 1.0) if ratio > 0 else 1.0


def read_trials(replay: Replay, sites: pd.DataFrame) -> pd.DataFrame:
    """Make a row for each trial, with its `site`, the columns WAY, and these.

    excess_w    the launch's power above idle, at the program's clock. NaN if it is not measured yet, or is `rejected`
    noise_w     the part of its error that averages out over trials
    bias_w      the part that does not
    ratio       a warm repeat's duration over the original's
    """
    idle_w, clock = replay.idle_w, clock_ratio(replay)
    resetting_w = parameters.RESET_IDLE_SHARE * idle_w
    bursts = replay.bursts
    bursts = bursts.assign(  # for one repeat
        seconds=bursts.kernel_s / bursts.repeats,
        joules=(bursts.excess_j - resetting_w * bursts.reset_s) / bursts.repeats,
        sd_j=np.hypot(bursts.excess_sd_j, parameters.BURST_SD * bursts.excess_j) / bursts.repeats,
    )
    warm = bursts[bursts.variant == "warm"]
    warm = warm.assign(site=find_sites(warm, sites)).loc[lambda rows: rows.site != NONE]
    site = sites.iloc[warm.site].set_axis(warm.index)
    # At the bursts' higher clock, the original would have been faster by up to the ratio of the clocks.
    original_s = warm.seconds.clip(site.shortest_s * clock, site.longest_s)
    repeat = _correct_for_cache(warm, bursts, original_s)

    # Where the cache cannot explain another duration, the original drew either the same power or the same energy.
    not_from_cache = repeat.cold | (repeat.seconds > original_s)
    length_s = repeat.seconds.mask(not_from_cache, np.sqrt(repeat.seconds * original_s))
    # Whatever was repeated along with it drew between nothing and as much.
    companions = warm.other_s / (warm.kernel_s + warm.other_s)
    excess_w = repeat.joules / length_s * (1 - companions / 2)
    watts = (idle_w + excess_w) * clock**CLOCK_EXPONENT

    unlike_w = parameters.UNLIKE_SD * excess_w.abs() + parameters.UNLIKE_IDLE_SD * idle_w
    biases_w = (
        repeat.bias_j / repeat.seconds,
        np.log(repeat.seconds / original_s) * unlike_w.mask(not_from_cache, parameters.OVERHEAD_SD * excess_w),
        excess_w * companions / 2,
        resetting_w * warm.reset_s / warm.kernel_s,
        watts * np.log(clock) * CLOCK_EXPONENT_SD,
    )
    rejected = ~(repeat.seconds / original_s).between(parameters.FASTEST, parameters.SLOWEST)
    columns = {
        "site": warm.site,
        "excess_w": (watts - idle_w).mask(rejected),
        "noise_w": repeat.sd_j / repeat.seconds,
        "bias_w": np.linalg.norm(biases_w, axis=0),
        "ratio": warm.seconds / original_s,
        "cold": repeat.cold,
        "with_previous": warm.with_previous,
        "reset": warm.reset,
        "rejected": rejected,
    }
    return pd.DataFrame(columns).reset_index(drop=True)


def _correct_for_cache(warm: pd.DataFrame, bursts: pd.DataFrame, original_s: pd.Series) -> pd.DataFrame:
    """Move each warm repeat towards its trial's cold one, if it has that, until it takes as long as the original.

    Returns its `seconds`, `joules`, `sd_j` and `bias_j`, and whether there was a `cold` burst.
    """
    cold = bursts[bursts.variant == "cold"].set_index("trial").reindex(warm.trial).set_axis(warm.index)
    # Every eviction does the same work, so all of them together give its energy.
    evictions = bursts[bursts.variant == "evictions"].dropna(subset="joules")
    eviction_j, eviction_sd_j = np.nan, np.nan
    if len(evictions):
        eviction_j = np.average(evictions.joules, weights=evictions.sd_j**-2)
        eviction_sd_j = (evictions.sd_j**-2).sum() ** -0.5

    longer_s = cold.seconds - warm.seconds
    coldness = ((original_s - warm.seconds) / longer_s).clip(0, 1).where(longer_s > 0, 0)

    def weighted(of_cold: pd.Series | float) -> pd.Series:
        return (coldness * of_cold).where(coldness > 0, 0)

    added_j = weighted(cold.joules - eviction_j - warm.joules)
    columns = {
        "seconds": warm.seconds + weighted(longer_s),
        "joules": warm.joules + added_j,
        "sd_j": np.hypot((1 - coldness) * warm.sd_j, weighted(cold.sd_j)),
        "bias_j": np.hypot((1 - coldness) * added_j, weighted(eviction_sd_j)),
        "cold": cold.seconds.notna(),
    }
    return pd.DataFrame(columns)
