"""Turn each trial's bursts into the power of the launch that it repeated.

A repeat that takes as long as the original is believed. A faster one was spared some work, usually by a warm cache.
If a cold burst then takes longer, the original's energy lies between the two as its duration does. What is left of the
difference widens the error, and past a limit the trial is rejected.
"""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Ints
from tracemerge.model.replay import SITE, Replay
from tracemerge.replay.estimate import parameters

WAY = ["cold", "with_previous", "reset"]  # the columns of a trial that say how it was made


def site_of(trials: pd.DataFrame, sites: pd.DataFrame) -> Ints:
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


def trials_of(replay: Replay, sites: pd.DataFrame) -> pd.DataFrame:
    """Make a row for each trial.

    `excess_w` is the launch's power above idle, or NaN if that is not measured yet or `rejected`. `noise_w` averages
    out over trials, and `bias_w` does not. `ratio` is a warm repeat's duration over the original's, at one clock.
    """
    bursts, idle_w, clock = replay.bursts, replay.idle_w, clock_ratio(replay)
    each = bursts.assign(
        seconds=bursts.kernel_s / bursts.repeats,
        joules=(bursts.excess_j - parameters.RESET_IDLE_SHARE * idle_w * bursts.reset_s) / bursts.repeats,
        sd_j=np.hypot(bursts.excess_sd_j, parameters.BURST_SD * bursts.excess_j) / bursts.repeats,
    )
    warm = each[each.variant == "warm"]
    warm = warm.assign(site=site_of(warm, sites)).loc[lambda rows: rows.site != NONE]
    cold = each[each.variant == "cold"].set_index("trial").reindex(warm.trial).set_axis(warm.index)
    site = sites.iloc[warm.site].set_axis(warm.index)
    # Every eviction does the same work, so all of them together give its energy.
    evictions = each[each.variant == "evictions"].dropna(subset="joules")
    evicting_j = np.average(evictions.joules, weights=evictions.sd_j**-2) if len(evictions) else np.nan
    evicting_sd_j = (evictions.sd_j**-2).sum() ** -0.5 if len(evictions) else np.nan

    # At the bursts' higher clock, the original would have been faster by up to the ratio of the clocks.
    original_s = warm.seconds.clip(site.shortest_s * clock, site.longest_s)
    way = ((original_s - warm.seconds) / (cold.seconds - warm.seconds)).clip(0, 1).where(cold.seconds > warm.seconds, 0)
    seconds = warm.seconds + (way * (cold.seconds - warm.seconds)).where(way > 0, 0)
    change_j = (way * (cold.joules - evicting_j - warm.joules)).where(way > 0, 0)
    sd_j = np.hypot((1 - way) * warm.sd_j, (way * cold.sd_j).where(way > 0, 0))
    bias_j = np.hypot((1 - way) * change_j, (way * evicting_sd_j).where(way > 0, 0))

    left, companions = np.abs(np.log(seconds / original_s)), warm.other_s / (warm.kernel_s + warm.other_s)
    # With the cache ruled out, the original either drew the same power for longer, or used the same energy.
    tried_cold = cold.seconds.notna()
    not_cached = tried_cold | (seconds > original_s)
    length_s = seconds.mask(not_cached, np.sqrt(seconds * original_s))
    excess_w = (warm.joules + change_j) / length_s * (1 - companions / 2)
    unlike_w = parameters.UNLIKE_SD * excess_w.abs() + parameters.UNLIKE_IDLE_SD * idle_w
    watts = (idle_w + excess_w) * clock**parameters.CLOCK_EXPONENT
    doubts = (
        bias_j / seconds,
        left * unlike_w.mask(not_cached, parameters.OVERHEAD_SD * excess_w),
        excess_w * companions / 2,
        parameters.RESET_IDLE_SHARE * idle_w * warm.reset_s / warm.kernel_s,
        watts * np.log(clock) * parameters.CLOCK_EXPONENT_SD,
    )
    rejected = ~(seconds / original_s).between(parameters.FASTEST, parameters.SLOWEST)
    columns = {
        "site": warm.site,
        "excess_w": (watts - idle_w).mask(rejected),
        "noise_w": sd_j / seconds,
        "bias_w": np.linalg.norm(doubts, axis=0),
        "ratio": warm.seconds / original_s,
        "cold": tried_cold,
        "with_previous": warm.with_previous,
        "reset": warm.reset,
        "rejected": rejected,
    }
    return pd.DataFrame(columns).reset_index(drop=True)
