"""Estimate every site's power from the trials, as a Gaussian process.

Sites of one kernel draw about the same, the more so where their shapes are equal and their durations are close. So a
trial also tells about its neighbours, and a kernel's bounds allow for the sites that had none.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tracemerge.align import names
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of, group_ids
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.trials import trials_of


@dataclass(frozen=True)
class SitePowers:
    """The power of each site, in the program's own mix of kernels."""

    replay: Replay
    sites: pd.DataFrame  # the replay's, with the rare ones of each kernel joined
    trials: pd.DataFrame
    believed: pd.DataFrame  # the trials that count
    excess_w: Floats
    covariance: Floats  # of `excess_w`: the part that more trials would reduce

    @property
    def watts(self) -> Floats:
        return self.replay.idle_w + self.excess_w

    @cached_property
    def repeated(self) -> Flags:
        """By site: whether any trial of its kernel was believed."""
        kernel = self.sites.short_name
        return np.asarray(kernel.isin(kernel.iloc[self.trials.site[self.trials.excess_w.notna()]]))

    @cached_property
    def closure(self) -> tuple[float, float]:
        """How far the sites add up from what the sensor measured while they ran, and the error of that, relatively.

        What was not repeated, and the copies, count with the measured mean power. Overlapping work shares the idle.
        """
        replay, time_s, repeated = self.replay, self.sites.time_s.to_numpy(), self.repeated
        windows, busy_s = replay.windows.dropna(subset="energy_j"), replay.windows.busy_s.sum()
        if not len(windows) or not repeated.any():
            return np.nan, np.nan
        excess_j = windows.energy_j.sum() - replay.idle_w * (windows.end_ns - windows.start_ns).sum() / 1e9
        excess_j *= busy_s / windows.busy_s.sum()
        work_s = time_s[self.sites.kind == "kernel"].sum() + replay.windows.transfer_s.sum()
        others = 1 - time_s[repeated].sum() / work_s
        summed_j = time_s[repeated] @ self.excess_w[repeated] + others * excess_j
        measured_j = max(excess_j + replay.idle_w * busy_s, 1e-30)
        return (summed_j - excess_j) / measured_j, np.sqrt(max(time_s @ self.covariance @ time_s, 0)) / measured_j


def power_scale(replay: Replay) -> float:
    """Compute the factor on parameters that are in watts."""
    return (replay.power_limit_w or parameters.REFERENCE_LIMIT_W) / parameters.REFERENCE_LIMIT_W


def site_powers(replay: Replay) -> SitePowers:
    """Estimate the powers."""
    sites = _bounded(replay.sites.assign(short_name=names.short_names(replay.sites.name)))
    trials = trials_of(replay, sites)
    seen = trials.dropna(subset="excess_w")
    superseded = ~seen.cold & (seen.ratio < parameters.ALIKE) & seen.site.isin(seen.site[seen.cold])
    seen = seen[~superseded]
    scale, at = power_scale(replay), seen.site.to_numpy()
    prior, mean_w = scale**2 * _prior_covariance(sites), scale * parameters.MEAN_EXCESS_W
    # Trials of one kernel that were corrected in one way are wrong alike.
    way = group_ids(codes_of(sites.name)[at], seen.cold.to_numpy(), seen.with_previous.to_numpy())[0]
    noise_w, change_w = seen.noise_w.to_numpy(), seen.excess_w.to_numpy() - mean_w
    bias_w = seen.bias_w.groupby([way, at]).transform("median").to_numpy()
    alike = (way[:, None] == way) * np.where(at[:, None] == at, 1, parameters.BIAS_CORRELATION)
    together = prior[np.ix_(at, at)] + np.outer(bias_w, bias_w) * alike
    # A trial that lies far from the others counts for less, as under Student's t distribution.
    stated_w, freedom = noise_w, parameters.TRIAL_FREEDOM
    for _ in range(parameters.REWEIGHTINGS):
        residual_w = noise_w**2 * np.linalg.solve(together + np.diag(noise_w**2), change_w)
        noise_w = np.sqrt(np.maximum((freedom * stated_w**2 + residual_w**2) / (freedom + 1), stated_w**2))
    gain = np.linalg.solve(together + np.diag(noise_w**2), prior[at]).T
    excess_w = np.maximum(mean_w + gain @ change_w, 0)
    return SitePowers(replay, sites, trials, seen, excess_w, prior - gain @ prior[at])


def _bounded(sites: pd.DataFrame) -> pd.DataFrame:
    """Bound the number of sites: past the budget, each is counted with its kernel's largest."""
    sites = sites.sort_values("time_s", ascending=False, kind="stable", ignore_index=True)
    own = np.arange(len(sites))
    for level, column in enumerate(("key", "short_name"), 1):
        largest = sites.groupby(column, observed=True).time_s.transform("idxmax").to_numpy(np.int64)
        past = np.unique(own, return_inverse=True)[1] >= level * parameters.MOST_SITES
        own = np.where(past, largest, own)
    kept, row = np.unique(own, return_inverse=True)
    launches, time_s = np.bincount(row, sites.launches).astype(np.int64), np.bincount(row, sites.time_s)
    joined = sites.iloc[kept].reset_index(drop=True).assign(launches=launches, time_s=time_s)
    return joined.assign(short_name=joined.short_name.cat.remove_unused_categories())


def _prior_covariance(sites: pd.DataFrame) -> Floats:
    keys: tuple[Ints, ...] = codes_of(sites.short_name), codes_of(sites.name), sites.key.to_numpy()
    kernel, name, shape = (key[:, None] == key for key in keys)
    length = np.log((sites.shortest_s + sites.longest_s).to_numpy())
    apart = (length[:, None] - length) ** 2 / 2
    return np.asarray(
        parameters.ALL_SD_W**2
        + parameters.KERNEL_SD_W**2 * kernel
        + name * (parameters.NAME_SD_W**2 + parameters.SIZE_SD_W**2 * np.exp(-apart / parameters.SIZE_SCALE**2))
        + shape * (parameters.SHAPE_SD_W**2 + parameters.PROBLEM_SD_W**2 * np.exp(-apart / parameters.PROBLEM_SCALE**2))
        + parameters.SITE_SD_W**2 * np.eye(len(sites))
    )
