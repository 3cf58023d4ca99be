"""Estimate every site's power from the trials, and check the sum against what the program drew when left alone.

The estimate is a Gaussian process. Sites of one kernel draw about the same, the more so where their shapes are equal
and their durations are close. So a trial also tells about its neighbours, and a kernel's bounds allow for the sites
that had none.

A burst is not the program's real mix of kernels. Part of the difference is each kernel's own. The rest is shared by
all, as from the chip's voltage and temperature, and a measured total removes it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.align import names
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of, group_ids
from tracemerge.model.confidence import Z95
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.trials import clock_ratio, read_trials


class Closure(NamedTuple):
    """How far replayed energy lies from the measured energy of the same work, relatively."""

    difference: float
    expected_sd: float  # from the noise on both sides, and from the errors that all kernels share

    @property
    def unexplained(self) -> float:
        """The part beyond the 95% bounds of what is expected. It may be any one kernel's fault."""
        return float(np.sqrt(np.fmax(self.difference**2 - (Z95 * self.expected_sd) ** 2, 0)))


@dataclass(frozen=True)
class SitePowers:
    """The power of each site, as its bursts show it, at the program's own clock and temperature."""

    replay: Replay
    sites: pd.DataFrame  # the replay's, with `short_name`, and with the rare ones of each kernel joined
    trials: pd.DataFrame  # from read_trials
    believed: pd.DataFrame  # those of them that count. Their `noise_w` includes the next
    scatter_w: Floats  # by site: how far single launches lie from its mean
    excess: Gaussian  # the watts above idle, with the errors that more trials would reduce

    @cached_property
    def idle_w(self) -> float:
        """The idle power while the program runs. That heats the chip more than bursts do, so more current leaks."""
        windows = self.replay.windows
        warmer_c = windows.temperature_c.mean() - self.replay.bursts.temperature_c.dropna().median()
        return self.replay.idle_w * (1 + parameters.LEAKAGE_PER_C * float(np.nan_to_num(warmer_c)))

    @property
    def watts(self) -> Floats:
        return np.asarray(self.idle_w + self.excess.mean)

    @cached_property
    def repeated(self) -> Flags:
        """By site: whether any trial of its kernel was believed."""
        kernel = self.sites.short_name
        return np.asarray(kernel.isin(kernel.iloc[self.believed.site]))

    def in_mix(self, kernel_sd: float = 0, shared_sd: float = 0) -> Gaussian:
        """Give `excess` with the errors of a burst against the real mix. The arguments add relative errors to those."""
        watts, excess_w, kernel = self.watts, self.excess.mean, codes_of(self.sites.short_name)
        # Under the cap the clock swings, and is read only a few times a second. Tensor work also runs below it.
        clock_sd = parameters.SHARED_EXPONENT_SD * np.log(clock_ratio(self.replay))
        relative = (parameters.MIX_SD**2 + kernel_sd**2) * (kernel[:, None] == kernel) + clock_sd**2 + shared_sd**2
        shared = parameters.SHARED_SD**2 * np.outer(excess_w, excess_w)
        return Gaussian(excess_w, self.excess.covariance + relative * np.outer(watts, watts) + shared)

    @cached_property
    def _measured_excess_w(self) -> tuple[float, float]:
        """The mean watts above idle of all work in the windows, as the sensor measured it, and its deviation."""
        windows = self.replay.windows.dropna(subset="energy_j")
        if not len(windows) or not len(self.believed):
            return np.nan, np.nan
        length_s = (windows.end_ns - windows.start_ns).sum() / 1e9
        # Work that overlaps counts twice. Format 1 has no sites for transfers.
        all_work_s = self.sites.time_s[self.sites.kind == "kernel"].sum() + self.replay.windows.transfer_s.sum()
        work_s = all_work_s * windows.busy_s.sum() / self.replay.windows.busy_s.sum()
        has_temperature = windows.temperature_c.notna().all()
        idle_sd = parameters.WINDOW_IDLE_SD if has_temperature else parameters.RUN_IDLE_SD
        edges_j = parameters.WINDOW_EDGE_S * self.excess.mean.max() * np.sqrt(len(windows))
        unlisted_s = work_s * (1 - self.sites.time_s.sum() / all_work_s)
        unlisted_j = unlisted_s * parameters.ALL_SD_W * power_scale(self.replay)
        sd_j = np.linalg.norm([idle_sd * self.idle_w * length_s, edges_j, unlisted_j])
        return (windows.energy_j.sum() - self.idle_w * length_s) / work_s, float(sd_j / work_s)

    @cached_property
    def closure(self) -> Closure:
        """Compare the sum over the sites with the windows' energy. What was not repeated counts as measured."""
        measured_w, measured_sd_w = self._measured_excess_w
        share = (self.sites.time_s / self.sites.time_s.sum()).to_numpy()
        difference_w = share[self.repeated] @ (self.excess.mean[self.repeated] - measured_w)
        sd_w = np.sqrt(share @ self.in_mix().covariance @ share + measured_sd_w**2)
        total_w = max(measured_w + self.idle_w, 1e-30)
        return Closure(float(difference_w / total_w), float(sd_w / total_w))

    def in_program(self) -> Gaussian:
        """Give each site's watts in the program, idle included, given also the energy that it drew in the windows."""
        unexplained = self.closure.unexplained
        excess = self.in_mix(unexplained, unexplained)
        measured_w, measured_sd_w = self._measured_excess_w
        if measured_w > 0:
            share = (self.sites.time_s / self.sites.time_s.sum()).to_numpy()
            excess = excess.condition_on_sum(share, measured_w, measured_sd_w)
        idle_sd_w = parameters.WINDOW_IDLE_SD * self.idle_w
        return Gaussian(self.idle_w + np.maximum(excess.mean, 0), excess.covariance + idle_sd_w**2)


def power_scale(replay: Replay) -> float:
    """Compute the factor on parameters that are in watts."""
    return (replay.power_limit_w or parameters.REFERENCE_LIMIT_W) / parameters.REFERENCE_LIMIT_W


def site_powers(replay: Replay) -> SitePowers:
    sites = _join_rare(replay.sites.assign(short_name=names.short_names(replay.sites.name)))
    trials = read_trials(replay, sites)
    read = trials.dropna(subset="excess_w")
    superseded = ~read.cold & (read.ratio < parameters.ALIKE) & read.site.isin(read.site[read.cold])
    believed = read[~superseded]
    scatter_w = _launch_scatter_w(sites, believed)
    believed = believed.assign(noise_w=np.hypot(believed.noise_w, scatter_w[believed.site]))
    posterior = _condition(_prior(sites, power_scale(replay)), sites, believed)
    excess = Gaussian(np.maximum(posterior.mean, 0), posterior.covariance)
    return SitePowers(replay, sites, trials, believed, scatter_w, excess)


def _launch_scatter_w(sites: pd.DataFrame, trials: pd.DataFrame) -> Floats:
    """Estimate by site how much its launches really differ, as when one layer's gradients are mostly zero.

    It is the scatter of trials about their site's mean that their noise does not explain, by Paule and Mandel's
    method, and is pooled over the sites of one kernel.
    """
    at, excess_w, noise_w2 = trials.site.to_numpy(), trials.excess_w.to_numpy(), trials.noise_w.to_numpy() ** 2 + 1e-12
    name = codes_of(sites.name)

    def by_site(values: Floats) -> Floats:
        return np.bincount(at, values, len(sites))

    def by_name(of_sites: Floats) -> Floats:
        return np.bincount(name, np.where(freedom > 0, of_sites, 0))[name]

    freedom = by_site(np.ones(len(at))) - 1
    scatter_w2 = np.zeros(len(sites))
    for _ in range(parameters.REWEIGHTINGS):
        weight = 1 / (noise_w2 + scatter_w2[at])
        weights = np.maximum(by_site(weight), 1e-30)
        mean_w = by_site(weight * excess_w) / weights
        unexplained = by_name(by_site(weight * (excess_w - mean_w[at]) ** 2) - freedom)
        sensitivity = by_name(weights - by_site(weight**2) / weights)
        scatter_w2 = np.maximum(scatter_w2 + unexplained / np.maximum(sensitivity, 1e-30), 0)
    return np.sqrt(scatter_w2)


def _condition(prior: Gaussian, sites: pd.DataFrame, trials: pd.DataFrame) -> Gaussian:
    at, excess_w, stated_w = trials.site.to_numpy(), trials.excess_w.to_numpy(), trials.noise_w.to_numpy()
    # Trials of one kernel that were corrected in one way are wrong alike.
    way, _ = group_ids(codes_of(sites.name)[at], trials.cold.to_numpy(), trials.with_previous.to_numpy())
    bias_w = trials.bias_w.groupby([way, at]).transform("median").to_numpy()
    correlation = (way[:, None] == way) * np.where(at[:, None] == at, 1, parameters.BIAS_CORRELATION)
    biases = np.outer(bias_w, bias_w) * correlation
    # A trial that lies far from the others counts for less, as under Student's t distribution.
    noiseless = Gaussian(prior.mean[at], prior.covariance[np.ix_(at, at)] + biases)
    noise_w2, freedom = stated_w**2, parameters.TRIAL_FREEDOM
    for _ in range(parameters.REWEIGHTINGS):
        residual_w = excess_w - noiseless.mean_given_values(excess_w, np.diag(noise_w2))
        noise_w2 = np.maximum((freedom * stated_w**2 + residual_w**2) / (freedom + 1), stated_w**2)
    return prior.condition_on_values(at, excess_w, biases + np.diag(noise_w2))


def _join_rare(sites: pd.DataFrame) -> pd.DataFrame:
    """Bound the number of sites. Past a budget, each is counted with the largest of its shape, or its kernel."""
    sites = sites.sort_values("time_s", ascending=False, kind="stable", ignore_index=True)
    counted_with = np.arange(len(sites))
    for level, column in enumerate(("key", "short_name"), 1):
        largest = sites.groupby(column, observed=True).time_s.transform("idxmax").to_numpy(np.int64)
        _, rank = np.unique(counted_with, return_inverse=True)
        counted_with = np.where(rank >= level * parameters.MOST_SITES, largest, counted_with)
    kept, row = np.unique(counted_with, return_inverse=True)
    launches, time_s = np.bincount(row, sites.launches).astype(np.int64), np.bincount(row, sites.time_s)
    joined = sites.iloc[kept].reset_index(drop=True).assign(launches=launches, time_s=time_s)
    return joined.assign(short_name=joined.short_name.cat.remove_unused_categories())


def _prior(sites: pd.DataFrame, scale: float) -> Gaussian:
    """Describe the sites' watts above idle before any trial."""
    keys: tuple[Ints, ...] = codes_of(sites.short_name), codes_of(sites.name), sites.key.to_numpy()
    same_kernel, same_name, same_shape = (key[:, None] == key for key in keys)
    duration_s = (sites.shortest_s + sites.longest_s).to_numpy() / 2
    apart = np.subtract.outer(np.log(duration_s), np.log(duration_s)) ** 2 / 2
    of_name = parameters.NAME_SD_W**2 + parameters.SIZE_SD_W**2 * np.exp(-apart / parameters.SIZE_SCALE**2)
    of_shape = parameters.SHAPE_SD_W**2 + parameters.PROBLEM_SD_W**2 * np.exp(-apart / parameters.PROBLEM_SCALE**2)
    covariance = (
        parameters.ALL_SD_W**2
        + np.where(same_kernel, parameters.KERNEL_SD_W**2, 0)
        + np.where(same_name, of_name, 0)
        + np.where(same_shape, of_shape, 0)
        + parameters.SITE_SD_W**2 * np.eye(len(sites))
    )
    # A launch spends its first microseconds starting up, and draws little then. So short ones also differ less.
    factor = scale * duration_s / (duration_s + parameters.STARTING_S)
    return Gaussian(parameters.MEAN_EXCESS_W * factor, covariance * np.outer(factor, factor))
